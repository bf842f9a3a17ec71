"""The working-set solver: coordinate descent on a short list of codes, which scans keep complete."""

from typing import cast

import numpy as np

from fastsep.backends.common.duality_gap import CONVERGENCE, Certificate, StoppingCriterion, certify_images
from fastsep.backends.common.penalty_methods import get_kernel_parameters
from fastsep.backends.common.schedule import SweepSettings, create_schedule, plan_iteration
from fastsep.backends.protocol import ShiftableWorkingSet, SparseCodes, WeightedImages
from fastsep.coding.continuation import Continuation
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.multipliers import MultiplierMethod

CONTINUATION_START = 0.2  # of a cold start, as a fraction of the largest correlation
_CONTINUATION_DECAY = 0.75
_INITIAL_SWEEP = SweepSettings(epoch_count=3, relaxation=1.2, max_sweep_count=1)
_INITIAL_ITERATIONS = 3  # of a cold start
_SWEEP = SweepSettings(epoch_count=2, relaxation=1.2, momentum=0.7)
_STRONGLY_CONVEX_SWEEP = SweepSettings(epoch_count=2, relaxation=1.0)
_INITIAL_STRONGLY_CONVEX_SWEEP = _STRONGLY_CONVEX_SWEEP._replace(max_sweep_count=1)
_ILL_CONDITIONED_SWEEP = SweepSettings(epoch_count=4, relaxation=1.2, momentum=0.93)
_WELL_CONDITIONED_ITERATIONS = 20  # a solve that takes more is ill-conditioned
RECOMPUTE_INTERVAL = 50  # iterations, after which the residual's rounding errors are removed


def get_sweep_settings(iteration: int, is_cold_start: bool, is_strongly_convex: bool = False) -> SweepSettings:
    if iteration >= _WELL_CONDITIONED_ITERATIONS:
        return _ILL_CONDITIONED_SWEEP
    if is_cold_start and iteration < _INITIAL_ITERATIONS:
        return _INITIAL_STRONGLY_CONVEX_SWEEP if is_strongly_convex else _INITIAL_SWEEP
    return _STRONGLY_CONVEX_SWEEP if is_strongly_convex else _SWEEP


class WorkingSetSolver:
    """One iteration scans for codes that violate optimality, lists them, and sweeps over the list.

    Conjugate gradients on the converged support are no faster: their steps cross zero too often. For dense codes,
    a hand-over to ADMM is slower than the `MultiplierMethod`, and needs dense maps.
    """

    def __init__(
        self, problem: CodingProblem, initial_codes: SparseCodes | None, tol: float, *, bounds_violations: bool = False
    ) -> None:
        """With `bounds_violations`, as with free codes, no correlation may exceed lam by more than `tol` times lam."""
        regularizer = problem.regularizer
        data = WeightedImages(problem.images, problem.loss.weights)
        self._working_set = problem.backend.create_working_set(problem.operator, data, problem.boundary, regularizer)
        if initial_codes is not None:
            self._working_set.set_codes(initial_codes)
            self._working_set.recompute_residual()
        self._is_cold_start = initial_codes is None
        self._criterion = StoppingCriterion(
            regularizer.lam, float(tol), regularizer.has_free_codes or bounds_violations
        )
        self._penalty = get_kernel_parameters(regularizer.penalty, np.dtype(float))
        self._break_even_density = self._working_set.estimate_break_even_density(_SWEEP.epoch_count)
        self._schedule = create_schedule(len(problem.images), regularizer.lam, _SWEEP)
        self._convergence = np.zeros(len(problem.images), CONVERGENCE)
        self._iteration = 0
        self._is_lam_final = False
        self._multipliers = None
        is_lasso = regularizer.quadratic is None and regularizer.group_norm is None
        needs_residual_as_dual = self._criterion.has_free_codes
        if is_lasso and not needs_residual_as_dual and hasattr(self._working_set, "shift_target"):
            self._multipliers = MultiplierMethod(
                cast(ShiftableWorkingSet, self._working_set), self._convergence, float(tol)
            )
        self._is_strongly_convex = regularizer.quadratic is not None and regularizer.quadratic.is_strong(
            problem.bank.typical_norm**2 * problem.loss.lipschitz_constant
        )

    def compute_certificate(self, is_final: bool) -> Certificate:
        needs_scan = not is_final or self._iteration == 0
        if needs_scan:
            self._working_set.scan_residual(self._schedule)
        else:
            self._working_set.measure_residual()
        self._statistics = self._working_set.get_statistics()
        if self._multipliers is not None:
            self._multipliers.rescale_statistics(self._statistics)
        return Certificate(
            *certify_images(self._statistics, self._criterion, self._penalty, needs_scan, self._convergence)
        )

    def run_iteration(self, min_gap: float) -> None:
        if self._iteration == 0:
            start_lams = CONTINUATION_START * self._is_cold_start * self._statistics["peak_correlation"]
            self._continuation = Continuation(start_lams, self._criterion.lam, _CONTINUATION_DECAY)
            self._lams = self._continuation.lam
        lams = self._lams
        is_lam_final = self._is_lam_final or self._continuation.is_finished
        if not is_lam_final:
            self._continuation.decrease_lam()
            self._lams = self._continuation.lam
        self._is_lam_final = is_lam_final
        plan_iteration(
            self._statistics,
            self._convergence,
            self._criterion,
            get_sweep_settings(self._iteration, self._is_cold_start, self._is_strongly_convex),
            lams,
            self._lams,
            min_gap,
            self._break_even_density,
            self._schedule,
        )
        if self._multipliers is None:
            self._working_set.sweep_codes(self._schedule)
        else:
            self._multipliers.sweep_codes(self._schedule, is_lam_final)
        self._iteration += 1
        if self._iteration % RECOMPUTE_INTERVAL == 0:
            self._working_set.recompute_residual()

    def get_codes(self) -> SparseCodes:
        return self._working_set.get_codes()
