"""The whole cost of the codes, as solvers and back ends read it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from fastsep._types import Array
from fastsep.penalties.base import Penalty
from fastsep.penalties.l1 import L1
from fastsep.penalties.quadratic import Quadratic


class GroupNorm(NamedTuple):
    """`weight` times the sum of the l2 norms across each run of `size` consecutive images of the stack."""

    weight: float
    size: int


@runtime_checkable
class ProximalTerm(Protocol):
    """A function of all maps, which are NumPy arrays."""

    def compute_value(self, maps: Array) -> float: ...

    def apply_prox(self, maps: Array, step: float) -> Array:
        """The `x` that minimises `sum((x - maps)^2) / 2 + step * compute_value(x)`."""


@dataclass(frozen=True, eq=False)
class Regularizer:
    """The sum over the codes `u` of `penalty` at `|u|` and `lam * l1_weights`, plus the terms of the last three fields.

    With `positive`, `u >= 0`. `PenaltySum.create_regularizer` builds one from the `penalty` of a public function.
    """

    lam: float
    penalty: Penalty = field(default_factory=L1)
    l1_weights: Array | None = None  # broadcasts to (K, *stack_shape), and has that many axes
    positive: bool = False
    quadratic: Quadratic | None = None
    group_norm: GroupNorm | None = None
    proximal_terms: tuple[ProximalTerm, ...] = ()

    @cached_property
    def has_free_codes(self) -> bool:
        """Whether some codes are in no norm, so that a dual point must be orthogonal to their atoms."""
        return self.group_norm is None and self.l1_weights is not None and not self.l1_weights.all()

    @property
    def has_dual(self) -> bool:
        return not self.proximal_terms and self.penalty.has_method("compute_dual_scale")

    @property
    def couples_codes(self) -> bool:
        """Whether a code's cost depends on its neighbours or on other channels."""
        return self.group_norm is not None or (self.quadratic is not None and bool(self.quadratic.smoothness.any()))

    @property
    def ridge(self) -> float:
        return 0.0 if self.quadratic is None else self.quadratic.ridge

    def get_magnitudes(self) -> list[float]:
        """The numbers whose squares and products kernels form, which decide whether float32 will do."""
        squares = [self.lam]
        if self.quadratic is not None:
            squares += [self.quadratic.ridge, float(self.quadratic.smoothness.max())]
        if self.group_norm is not None:
            squares.append(self.group_norm.weight)
        return [1.0 if self.l1_weights is None else float(self.l1_weights.max()), *map(math.sqrt, squares)]

    def add_quadratic(self, ridge: float, smoothness: Array) -> Regularizer:
        if self.quadratic is not None:
            ridge += self.quadratic.ridge
            smoothness = smoothness + self.quadratic.smoothness
        return replace(self, quadratic=Quadratic(ridge, smoothness)) if ridge or np.any(smoothness) else self

    def select_image(self, image_index: int) -> Regularizer:
        """For a regularizer that does not couple the images."""
        if self.l1_weights is None or self.l1_weights.shape[1] == 1:
            return self
        return replace(self, l1_weights=self.l1_weights[:, image_index : image_index + 1])
