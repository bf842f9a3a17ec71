"""Adapts any object with a value and a proximal operator in NumPy."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar

import numpy as np

from fastsep import _checks
from fastsep._types import Array
from fastsep.penalties.additive import AdditivePenalty, Capability, CodeLayout
from fastsep.penalties.regularizer import ProximalTerm, Regularizer


@dataclass(frozen=True, repr=False)
class UserDefined(AdditivePenalty):
    """Adds ``term.compute_value(u)``, for maps in the caller's axis order and units."""

    term: ProximalTerm
    capability: ClassVar[Capability] = Capability.PROXIMAL_TERMS

    @property
    def name(self) -> str:
        return type(self.term).__name__

    def __repr__(self) -> str:
        """The class and its numeric attributes. Ranks and checkpoints compare it, so it holds no address."""
        attributes = getattr(self.term, "__dict__", {})
        return f"{self.name}({ {name: float(value) for name, value in attributes.items() if isinstance(value, Real)} })"

    def add_to(self, regularizer: Regularizer, layout: CodeLayout) -> Regularizer:
        return replace(regularizer, proximal_terms=(*regularizer.proximal_terms, _StackTerm(self.term, layout)))


@dataclass(frozen=True)
class _StackTerm:
    """The term for the solver's maps. It checks what the user's methods return."""

    term: ProximalTerm
    layout: CodeLayout

    def _copy_for_caller(self, maps: Array) -> Array:
        scale = self.layout.scale
        return self.layout.axes.maps.from_stack(maps.copy() if scale == 1 else maps.astype(np.float64) * scale)

    def compute_value(self, maps: Array) -> float:
        name = f"the result of {type(self.term).__name__}.compute_value"
        value = _checks.as_real_array(self.term.compute_value(self._copy_for_caller(maps)), name)
        if value.shape or not np.isfinite(value):
            found = f"an array of shape {value.shape}" if value.shape else value
            raise ValueError(f"{name} must be one finite number, not {found}; for a constraint, return 0")
        return float(value) / self.layout.scale / self.layout.scale

    def apply_prox(self, maps: Array, step: float) -> Array:
        name = f"the result of {type(self.term).__name__}.apply_prox"
        argument = self._copy_for_caller(maps)
        result = _checks.check_finite(_checks.as_real_array(self.term.apply_prox(argument, step), name), name)
        if result.shape != argument.shape:
            raise ValueError(f"{name} has shape {result.shape}, but the maps have shape {argument.shape}")
        return np.ascontiguousarray(self.layout.axes.maps.to_stack(result) / self.layout.scale, maps.dtype)
