"""ADMM between the working set and a data term that kernels do not know, such as the absolute loss.

The data term `f` gets its own copy `v` of the synthesis `x = D u`. With a step `1 / rho`, one iteration is

    1. v = prox_f(x - e, step), where `e` is the residual of the inner problem and `e / step` the multiplier;
    2. the inner target becomes `x + (v - x + e)`, so that its residual is `step` times minus a subgradient of `f`;
    3. a few sweeps on `1/2 |target - D u|^2 + step * regularizer(u)`.

After 2 the inner residual is a dual point of `f`, so the scan that lists new codes also yields the duality gap.
"""

from typing import NamedTuple, Protocol

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.working_set import RECOMPUTE_INTERVAL
from fastsep.losses import compute_dual_objective, compute_objective

_SWEEP = SweepSettings(epoch_count=2, relaxation=1.2)
_SWEEP_COUNT = 2
_OUTER_RELAXATION = 1.6
_MAX_DATA_GAP = 0.01  # times the root of `tol`: the fraction of the objective that `fenchel_gap` may be at the end


class DualStep(NamedTuple):
    """Steps 1 and 2. The sums have an entry for each independent problem, which is a run of consecutive images."""

    inner_residual: Array  # `step * g`
    value: Array  # f(x)
    linear_term: Array  # -f*(-s g) is at least `s * linear_term - s^2 * quadratic_term / 2` for s from 0 to 1
    quadratic_term: Array
    fenchel_gap: Array  # f(x) + f*(-g) + <g, x>: the part of the duality gap that is due to the data term
    outlier_value: Array | float = 0.0  # the part of `value` that does not affect the minimiser


class DataTerm(Protocol):
    steps: Array  # on the host, with as many entries as the sums of a `DualStep`

    def take_dual_step(self, synthesis: Array, inner_residual: Array) -> DualStep: ...

    def adapt_steps(self, iteration: int, data_gaps: Array, penalty_gaps: Array) -> Array:
        """Change `steps` from the two parts of the relative duality gap, and return the factors."""


def _expand_to_images(values: Array, problem: CodingProblem) -> Array:
    return values.repeat(len(problem.images) // len(values))


def expand_to_stack(values: Array, problem: CodingProblem) -> Array:
    """One number for each independent problem, as an array that broadcasts to the images."""
    images = problem.images
    return _expand_to_images(values, problem).reshape(-1, *(1,) * (images.ndim - 1)).astype(images.dtype)


def sum_groups(stack: Array, group_count: int) -> Array:
    return stack.reshape(group_count, -1).sum(axis=1, dtype=float)


class _InnerProblem:
    """The working set of step 3. The step is a factor on lam for the l1 norm, and else a weight on the loss."""

    def __init__(self, problem: CodingProblem, steps: Array, target: Array, codes: SparseCodes | None) -> None:
        self._problem = problem
        self._scales_lam = problem.regularizer.quadratic is None and problem.regularizer.group_norm is None
        self.target = target
        self._create_working_set(steps, codes)

    def _create_working_set(self, steps: Array, codes: SparseCodes | None) -> None:
        problem = self._problem
        self._weights = None if self._scales_lam else expand_to_stack(1 / steps, problem)
        weights = self._weights
        if weights is not None:
            weights = np.broadcast_to(weights, self.target.shape)
        self.working_set = problem.backend.create_working_set(
            problem.operator, WeightedImages(self.target, weights), problem.boundary, problem.regularizer
        )
        if codes is not None:
            self.working_set.set_codes(codes)
            self.working_set.recompute_residual()
        self._set_schedule(steps)

    def _set_schedule(self, steps: Array) -> None:
        lam = self._problem.regularizer.lam
        self._lam_factors = _expand_to_images(steps, self._problem) if self._scales_lam else 1.0
        self._schedule = create_schedule(len(self.target), lam, _SWEEP)
        self._schedule["lam"] = lam * self._lam_factors
        self._schedule["scan_lam"] = self._schedule["lam"]

    def set_steps(self, steps: Array) -> None:
        if self._scales_lam:
            self._set_schedule(steps)
        else:
            self._create_working_set(steps, self.working_set.get_codes())

    def set_target(self, target: Array) -> None:
        self.target = target
        self.working_set.set_target(target)

    def get_residual(self) -> Array:
        residual = np.stack(self.working_set.get_residuals())
        return residual if self._weights is None else residual / self._weights

    def scan_residual(self) -> Array:
        """`IMAGE_STATISTICS` for the residual over the step, whose `squared_residual` is `u^T Q u` alone."""
        self.working_set.scan_residual(self._schedule)
        statistics = self.working_set.get_statistics()
        statistics["peak_correlation"] /= self._lam_factors
        if self._problem.regularizer.quadratic is None:
            statistics["squared_residual"] = 0
        else:
            weighted_residual = np.stack(self.working_set.get_residuals(), dtype=float)
            statistics["squared_residual"] -= sum_groups(weighted_residual**2 / self._weights, len(statistics))
        return statistics

    def sweep_codes(self, is_active: Array) -> None:
        self._schedule["sweep_count"] = _SWEEP_COUNT * _expand_to_images(is_active, self._problem)
        self.working_set.sweep_codes(self._schedule)


class SplittingSolver:
    """A `Solver` for `data_term(D u) + regularizer(u)`."""

    def __init__(
        self,
        data_term: DataTerm,
        problem: CodingProblem,
        initial_codes: SparseCodes | None,
        tol: float,
    ) -> None:
        self._problem = problem
        self._tol = tol
        self._data_term = data_term
        zeros = np.zeros_like(problem.images)
        self._inner = _InnerProblem(problem, self._data_term.steps, zeros, initial_codes)
        self._synthesis = -self._inner.get_residual()
        self._inner_residual = zeros
        self._lower_bounds = np.zeros(len(self._data_term.steps))
        self._iteration = 0

    def _compute_lower_bounds(self, dual: DualStep, statistics: Array) -> Array:
        """The dual objective at the best feasible multiple of the dual point."""
        lam = self._problem.regularizer.lam
        max_scales = lam / np.maximum(statistics["peak_correlation"].max(axis=1), lam)
        quadratic_term = dual.quadratic_term + statistics["squared_residual"].sum(axis=1)
        best_scales = np.divide(
            dual.linear_term, quadratic_term, out=np.ones_like(max_scales), where=quadratic_term > 0
        )
        scales = best_scales.clip(0, max_scales)
        return compute_dual_objective(quadratic_term, dual.linear_term, scales)

    def compute_certificate(self, is_final: bool) -> Certificate:
        dual = self._data_term.take_dual_step(self._synthesis, self._inner_residual)
        self._inner.set_target(self._synthesis + dual.inner_residual)
        statistics = self._inner.scan_residual().reshape(len(dual.value), -1)
        objectives = dual.value + compute_objective(statistics["squared_residual"], statistics["penalty_value"]).sum(
            axis=1
        )
        lower_bounds = self._compute_lower_bounds(dual, statistics)
        self._dual = dual
        self._lower_bounds = np.maximum(self._lower_bounds, lower_bounds)
        denominators = np.where(objectives > 0, objectives, 1)
        self._gaps = np.maximum(objectives - self._lower_bounds, 0) / denominators

        # Large outliers inflate the objective, and must loosen neither the steps nor the accuracy of the rest.
        inlier_objectives = objectives - dual.outlier_value
        self._penalty_gaps = (objectives - lower_bounds - dual.fenchel_gap) / denominators
        self._data_gaps = dual.fenchel_gap / np.where(inlier_objectives > 0, inlier_objectives, 1)
        self._is_premature = self._data_gaps > _MAX_DATA_GAP * self._tol**0.5
        return Certificate(float(objectives.sum()), float(self._gaps.max()), bool(self._is_premature.any()))

    def run_iteration(self, min_gap: float) -> None:
        inner = self._inner
        inner_residual = self._inner_residual + _OUTER_RELAXATION * (self._dual.inner_residual - self._inner_residual)
        inner.set_target(self._synthesis + inner_residual)
        inner.sweep_codes((self._gaps >= min_gap) | self._is_premature)
        self._iteration += 1
        if self._iteration % RECOMPUTE_INTERVAL == 0:
            inner.working_set.recompute_residual()
        self._inner_residual = inner.get_residual()
        self._synthesis = inner.target - self._inner_residual

        factors = self._data_term.adapt_steps(self._iteration, self._data_gaps, self._penalty_gaps)
        if (factors != 1).any():
            self._inner_residual *= expand_to_stack(factors, self._problem)  # the multiplier stays
            inner.set_steps(self._data_term.steps)

    def get_codes(self) -> SparseCodes:
        return self._inner.working_set.get_codes()
