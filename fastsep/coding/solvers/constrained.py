"""The working set under a constraint: a root in lam, as in van den Berg and Friedlander's SPGL1.

No lam is solved to the end. Each iteration scans, takes a damped Newton step on lam, and sweeps at the new lam.
The codes that are reported are the current ones times the factor that puts them on the constraint's boundary.
At an optimum of the l1 problem that direction is tangent to the Pareto curve, so its cost is of second order.
"""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.duality_gap import CONVERGENCE, Certificate, StoppingCriterion
from fastsep.backends.common.schedule import create_schedule, plan_iteration
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.coding.constraints import Constraint, Iterate, divide_or_zero
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.working_set import CONTINUATION_START, RECOMPUTE_INTERVAL, get_sweep_settings

_MARGIN = 64  # rounding errors of the dtype, by which the codes stay inside the constraint
_LAM_FACTOR_RANGE = (0.7, 2.0)  # of one step
_LARGE_CHANGE = 0.1  # of lam: beyond it, lam is expected to keep falling, and the next scan lists more codes
_CONVERGED_CHANGE = 0.2  # times `tol` to allow corrections, and times its root to allow the end
# Newton's slope is its lower bound |u|_1^2 / |D u|^2 times a damping factor, which rises if the steps alternate.
_INITIAL_DAMPING = 2.5
_DAMPING_INCREASE = 1.5
_DAMPING_DECREASE = 1.25  # its exponent falls with each alternation, so that no cycle can last
_MAX_STALLED_PROGRESS = 0.02  # of the residual's excess at the least lam, in one interval of:
_STALL_INTERVAL = 25  # iterations


class _LamSearch:
    """The lam of each image. From `max_lams` on, the optimal codes are zero."""

    def __init__(self, lams: Array, max_lams: Array, resolution: float) -> None:
        self.min_lams = resolution * max_lams
        self.lams = lams.clip(self.min_lams, max_lams)
        self.changes = np.full_like(lams, _LAM_FACTOR_RANGE[0] - 1)  # relative, of the last step
        self._max_lams = max_lams
        self._damping = np.full_like(lams, _INITIAL_DAMPING)
        self._alternation_counts = np.zeros_like(lams)

    def propose_lams(self, constraint: Constraint, iterate: Iterate) -> Array:
        slopes = self._damping * divide_or_zero(iterate.l1_norm**2, iterate.squared_synthesis)
        has_slope = slopes > 0
        lams = has_slope * constraint.predict_lams(iterate, self.lams, np.where(has_slope, slopes, 1))
        lower = np.maximum(_LAM_FACTOR_RANGE[0] * self.lams, self.min_lams)
        upper = np.minimum(_LAM_FACTOR_RANGE[1] * self.lams, (self.lams + self._max_lams) / 2)
        return lams.clip(lower, upper)

    def accept_lams(self, lams: Array) -> None:
        changes = lams / self.lams - 1
        has_alternated = changes * self.changes < 0
        is_slow = (np.abs(self.changes) / 2 < np.abs(changes)) & (np.abs(changes) < 2 * _LARGE_CHANGE)
        self._alternation_counts += has_alternated
        decrease = _DAMPING_DECREASE ** (is_slow / (1 + self._alternation_counts / 8))
        self._damping = np.maximum(self._damping * np.where(has_alternated, _DAMPING_INCREASE, 1 / decrease), 1)
        self.lams = lams
        self.changes = changes


class ConstrainedSolver:
    """A `Solver` whose images and constraint were divided by `scale`. The regularizer's lam has no effect."""

    def __init__(
        self,
        constraint: Constraint,
        scale: float,
        problem: CodingProblem,
        initial_codes: SparseCodes | None,
        tol: float,
    ) -> None:
        self._constraint = constraint
        self._scale = scale
        self._problem = problem
        self._tol = tol
        self._resolution = float(np.finfo(problem.images.dtype).eps)
        self._is_cold_start = initial_codes is None
        self._iteration = 0
        data = WeightedImages(problem.images, problem.loss.weights)
        self._working_set = problem.backend.create_working_set(
            problem.operator, data, problem.boundary, problem.regularizer
        )
        settings = get_sweep_settings(0, is_cold_start=False)
        self._break_even_density = self._working_set.estimate_break_even_density(settings.epoch_count)
        self._schedule = create_schedule(len(problem.images), problem.regularizer.lam, settings)
        self._convergence = np.zeros(len(problem.images), CONVERGENCE)
        self._checked_excess = np.full(len(problem.images), np.inf)

        self._working_set.scan_residual(self._schedule)
        self._squared_targets = self._working_set.get_statistics()["squared_residual"]
        peaks = self._read_iterate().peak_correlation
        max_lams = np.where(peaks > 0, peaks, problem.regularizer.lam)
        lams = CONTINUATION_START * max_lams
        if initial_codes is not None:
            self._working_set.set_codes(initial_codes)
            iterate = self._measure_exactly()
            multipliers = divide_or_zero(iterate.residual_dot_synthesis, iterate.l1_norm)  # lam, at an optimum
            lams = np.where(multipliers > 0, multipliers, lams)
        self._search = _LamSearch(lams, max_lams, self._resolution)
        self._schedule["scan_lam"] = self._search.lams
        self._iterate = self._read_iterate()

    @property
    def lams(self) -> Array:
        """For each image, the lam at which the l1 problem has the same codes."""
        return self._search.lams

    def _read_iterate(self) -> Iterate:
        statistics = self._working_set.get_statistics()
        self._statistics = statistics
        squared_residual = statistics["squared_residual"]
        residual_dot_synthesis = statistics["residual_dot_target"] - squared_residual
        # A scan keeps a tag in the last bits of a correlation, so it reports zero as a subnormal number.
        is_correlated = statistics["peak_correlation"] >= np.finfo(self._problem.images.dtype).tiny
        return Iterate(
            l1_norm=statistics["penalty_value"] / self._problem.regularizer.lam,
            squared_residual=squared_residual,
            squared_synthesis=self._squared_targets - squared_residual - 2 * residual_dot_synthesis,
            residual_dot_synthesis=residual_dot_synthesis,
            peak_correlation=statistics["peak_correlation"] * is_correlated,
        )

    def _measure_exactly(self) -> Iterate:
        self._working_set.recompute_residual()
        self._working_set.measure_residual()
        return self._read_iterate()

    def _check_feasibility(self, is_feasible: Array) -> None:
        """Raise if an image's residual has stopped falling at the least lam that rounding allows."""
        norms = np.sqrt(self._iterate.squared_residual)
        excess = norms - self._constraint.limit
        is_at_least_lam = self._search.lams <= self._search.min_lams
        is_stalled = is_at_least_lam & (excess > (1 - _MAX_STALLED_PROGRESS) * self._checked_excess)
        self._checked_excess = np.where(is_at_least_lam, excess, np.inf)
        for index in np.flatnonzero(~is_feasible & (is_stalled | (self._iterate.peak_correlation == 0))).tolist():
            subject = "the image" if len(norms) == 1 else f"image {index} of the stack"
            raise ValueError(
                f"max_residual={self._constraint.limit * self._scale:.6g} is infeasible: the least residual norm that "
                f"these filters reach for {subject} in {self._problem.images.dtype} is about "
                f"{norms[index] * self._scale:.4g}"
            )

    def compute_certificate(self, is_final: bool) -> Certificate:
        constraint = self._constraint
        state = self._convergence
        previous = self._iterate
        needs_scan = not is_final or self._iteration == 0
        if needs_scan:
            self._working_set.scan_residual(self._schedule)
        else:
            self._working_set.measure_residual()
        iterate = self._read_iterate()
        self._iterate = iterate
        if needs_scan:
            state["lower_bound"] = np.maximum(state["lower_bound"], constraint.compute_lower_bound(iterate))

        factors = constraint.find_feasible_factors(iterate, _MARGIN * self._resolution)
        is_feasible = ~np.isnan(factors)
        if self._iteration % _STALL_INTERVAL == 0:
            self._check_feasibility(is_feasible)
        self._factors = np.where(is_feasible, factors, 1)
        objectives = constraint.compute_objective(iterate, self._factors, _MARGIN * self._resolution)
        gaps = divide_or_zero((objectives - state["lower_bound"]).clip(0), objectives)
        state["gap"] = np.where(is_feasible, gaps, np.inf)
        state["objective_change"] = np.abs(objectives - state["objective"])
        state["objective"] = objectives
        lams = self._search.lams
        state["increase_count"] += iterate.compute_lagrangian(lams) > (1 + 1e-6) * previous.compute_lagrangian(lams)

        self._next_lams = self._search.propose_lams(constraint, iterate)
        state["is_premature"] = (gaps > 0) & (np.abs(self._next_lams / lams - 1) > _CONVERGED_CHANGE * self._tol**0.5)
        objective = float(objectives.sum()) * self._scale ** (constraint.objective_degree - 2)
        return Certificate(objective, float(state["gap"].max()), bool(state["is_premature"].any()))

    def run_iteration(self, min_gap: float) -> None:
        search = self._search
        state = self._convergence
        iterate = self._iterate
        if self._iteration > 0:
            is_active = (state["gap"] >= min_gap) | state["is_premature"]
            search.accept_lams(np.where(is_active, self._next_lams, search.lams))

        # The `max_violation` of `certify_images`, for the gap of the constrained problem.
        complementarity_gap = (1 - divide_or_zero(iterate.residual_dot_synthesis, iterate.l1_norm * search.lams)).clip(
            0
        )
        max_violation = (
            divide_or_zero(self._tol, self._constraint.compute_sensitivity(iterate, search.lams)) - complementarity_gap
        )
        state["max_violation"] = max_violation * (np.abs(search.changes) < _CONVERGED_CHANGE * self._tol)

        # The iteration is planned in units of each image's lam.
        self._statistics["peak_correlation"] /= search.lams
        plan_iteration(
            self._statistics,
            state,
            StoppingCriterion(1.0, float(self._tol), has_free_codes=False),
            get_sweep_settings(self._iteration, self._is_cold_start),
            np.ones_like(search.lams),
            1 + search.changes * (search.changes < -_LARGE_CHANGE),
            min_gap,
            self._break_even_density,
            self._schedule,
        )
        for name in "lam", "scan_lam", "skip_threshold":
            self._schedule[name] *= search.lams
        self._working_set.sweep_codes(self._schedule)
        self._iteration += 1
        if self._iteration % RECOMPUTE_INTERVAL == 0:
            self._working_set.recompute_residual()

    def get_codes(self) -> SparseCodes:
        """They are feasible for a residual without the rounding errors of the sweeps."""
        factors = self._constraint.find_feasible_factors(self._measure_exactly(), _MARGIN * self._resolution)
        factors = np.where(np.isnan(factors), self._factors, factors)
        codes = self._working_set.get_codes()
        values = codes.values * factors[codes.positions // int(self._statistics["pixel_count"][0])]
        values = values.astype(codes.values.dtype)
        is_nonzero = values != 0
        return SparseCodes(codes.filters[is_nonzero], codes.positions[is_nonzero], values[is_nonzero])
