"""What a penalty provides."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Protocol

import numpy as np


class PenaltyParameters(Protocol):
    """A `NamedTuple` of numbers whose methods act on the magnitude of one code.

    Kernels inline the methods, for scalars and for SIMD vectors alike. They may therefore use arithmetic
    operators, `min`, `max`, `math.sqrt`, `math.asinh` and `soft_threshold`, and must not branch on an argument.
    `lam` is the problem's lam times the code's l1 weight, and may be zero. Scaling `magnitude` and `lam` by
    one factor must scale the cost by its square, since images in extreme units are normalised.

    Only a norm may also have `compute_dual_scale(peak_correlation, lam)`, since the dual objective has no
    conjugate term. It is the largest factor, up to one, by which such a residual is feasible for the dual problem.
    """

    def __len__(self) -> int: ...

    def compute_value(self, magnitude: Any, lam: Any) -> Any:
        """The cost of a code, which is zero for a `magnitude` of zero."""

    def apply_prox(self, magnitude: Any, lam: Any, step: Any) -> Any:
        """The x >= 0 that minimises `(x - magnitude)^2 / 2 + step * cost(x)`. `magnitude` may be negative."""


class Penalty(ABC):
    """A cost on the magnitude of each code. Subclasses are frozen dataclasses that validate their arguments."""

    max_step: ClassVar[float] = math.inf  # the longest step for which `apply_prox` holds

    @abstractmethod
    def get_parameters(self, dtype: np.dtype) -> PenaltyParameters:
        """The record that kernels receive, with its numbers cast to `dtype`."""

    def has_method(self, name: str) -> bool:
        """Whether the record has this method."""
        return hasattr(self.get_parameters(np.dtype(float)), name)


def soft_threshold(magnitude: Any, threshold: Any) -> Any:
    zero = threshold - threshold  # the literal 0 would widen float32
    return max(magnitude - threshold, zero)
