"""The projections onto unit-norm filters, which for a separable bank also have rank one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fastsep._types import Array
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.base import Bank
from fastsep.banks.dense import DenseBank
from fastsep.banks.factoring import contract_factors, fit_rank_one
from fastsep.banks.separable import SeparableBank
from fastsep.learning.constraints.taps import TapConstraints

# Gives the feasible bank nearest to dense filters. The second argument is a warm start.
type Projection = Callable[[Array, Bank | None], Bank]

UNIT_NORM_KINDS = ("separable", "dense")
_COLD_SWEEP_COUNT = 20  # of power iterations over all factors
_WARM_SWEEP_COUNT = 2


@dataclass(frozen=True)
class UnitNormProjection:
    """A `Projection`. The channels of a separable filter are its first factor."""

    kind: str
    channel_count: int | None = None
    constraints: TapConstraints = field(default_factory=TapConstraints)

    def __call__(self, filters: Array, warm_start: Bank | None) -> Bank:
        has_channels = self.channel_count is not None
        if self.kind != "separable":
            return DenseBank(self.constraints.project_filters(filters, self.channel_count or 1), has_channels)
        factors = None
        if isinstance(warm_start, SeparableBank):
            factors = [factor for factor in (warm_start.channels, *warm_start.factors) if factor is not None]
        factors = (self._fit_constrained_factors if self.constraints.get_names() else fit_rank_one)(filters, factors)
        return SeparableBank(*factors[has_channels:], channels=factors[0] if has_channels else None)

    def _run_power_iterations(self, filters: Array, start: list[Array] | None, zero_mean_axis: int) -> list[Array]:
        """As `fit_rank_one`, with each factor projected onto its own constraints."""
        nonnegative = self.constraints.nonnegative
        has_channels = self.channel_count is not None
        factor_constraints = [TapConstraints(nonnegative=nonnegative)] if has_channels else []
        for axis in range(filters.ndim - 1 - has_channels):
            support = self.constraints.get_axis_support(axis)
            factor_constraints.append(TapConstraints(axis == zero_mean_axis, nonnegative, support))
        sweep_count = _COLD_SWEEP_COUNT if start is None else _WARM_SWEEP_COUNT
        if start is None:
            feasible = filters
            for axis, constraints in enumerate(factor_constraints, 1):
                lines = np.moveaxis(feasible, axis, -1)
                feasible = np.moveaxis(constraints.project_filters(lines, lines[0, ..., 0].size), -1, axis)
            start = [np.abs(factor) if nonnegative else factor for factor in fit_rank_one(feasible)]
        factors = list(start)
        for axis in [*range(len(factors))] * sweep_count:
            factors[axis] = factor_constraints[axis].project_filters(contract_factors(filters, factors, axis))
        return factors

    def _fit_constrained_factors(self, filters: Array, start: list[Array] | None) -> list[Array]:
        """An outer product sums to zero exactly if one spatial factor does, so each axis is tried as that one."""
        if not self.constraints.zero_mean:
            return self._run_power_iterations(filters, start, -1)
        size = filters.shape[1 if self.channel_count is None else 2 :]
        candidates = []
        scores = []
        for axis, length in enumerate(size):
            factors = self._run_power_iterations(filters, start, axis)
            support = self.constraints.get_axis_support(axis)
            is_feasible = length > 1 if support is None else support.sum(axis=1) > 1
            inner_products = (multiply_factors(factors) * filters).reshape(len(filters), -1).sum(axis=1)
            candidates.append(factors)
            scores.append(np.where(is_feasible, inner_products, -np.inf))
        best_axes = np.argmax(scores, axis=0)[:, None]
        return [np.choose(best_axes, choices) for choices in zip(*candidates, strict=True)]
