"""The duality gap, which certifies how far codes are from the optimum.

It is compiled because on a small image, array operations would cost more than the solve.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel, make_jitable
from fastsep.backends.common.penalty_methods import compute_dual_scale
from fastsep.losses import compute_dual_objective, compute_objective

make_jitable(compute_objective)
make_jitable(compute_dual_objective)

# How the solve of one image stands.
CONVERGENCE = np.dtype(
    [
        ("objective", np.float64),
        ("is_augmented", np.bool_),  # the statistics are of the dual point of `augmented_lagrangian`, not the residual
        ("objective_offset", np.float64),  # what the objective then exceeds the one that they imply by
        ("objective_change", np.float64),  # its magnitude in the last iteration
        ("increase_count", np.int64),  # iterations in which the objective rose, which only momentum can cause
        ("lower_bound", np.float64),
        ("gap", np.float64),
        ("max_violation", np.float64),  # by how much a correlation may exceed lam before it keeps the gap above `tol`
        ("is_premature", np.bool_),  # `is_augmented`, or the complementarity gap is far below zero, as for a higher lam
        ("sweep_iterations", np.int64),  # at the final lam; this and the next two belong to `schedule`
        ("correction_iterations", np.int64),  # since the last of those
        ("next_correction", np.float64),  # the `sweep_iterations` after which corrections may start again
    ],
    align=True,
)
# Times the root of `tol`: the fraction of the objective by which <u, D^T r> may exceed the penalty.
_MAX_COMPLEMENTARITY_GAP = 0.045


class StoppingCriterion(NamedTuple):
    lam: float
    tol: float
    has_free_codes: bool


class Certificate(NamedTuple):
    """The objective, summed over the images, and the largest relative bound on one's distance from its optimum."""

    objective: float
    gap: float
    is_premature: bool = False  # whether to continue, though the gap may be within the tolerance


@make_jitable
def update_lower_bound(
    previous_bound: float,
    criterion: StoppingCriterion,
    penalty: Any,
    squared_residual: float,
    residual_dot_target: float,
    peak_correlation: float,
) -> float:
    """A lower bound on the optimum from any residual: the dual objective at its best feasible multiple."""
    scale = 0.0
    if squared_residual > 0:
        max_scale = compute_dual_scale(penalty, peak_correlation, criterion.lam)
        scale = min(max(residual_dot_target / squared_residual, 0.0), max_scale)
    bound = compute_dual_objective(squared_residual, residual_dot_target, scale)
    return bound if criterion.has_free_codes else max(bound, previous_bound)


@make_jitable
def compute_relative_gap(
    criterion: StoppingCriterion, objective: float, lower_bound: float, peak_correlation: float
) -> float:
    gap = max(objective - lower_bound, 0.0) / objective if objective > 0 else 0.0
    # With free codes this only measures stationarity; `coding.solvers.free_codes` computes the bound.
    return max(gap, peak_correlation / criterion.lam - 1) if criterion.has_free_codes else gap


@compile_kernel
def certify_images(
    statistics: Array, criterion: StoppingCriterion, penalty: Any, has_current_peaks: bool, convergence: Array
) -> tuple[float, float, bool]:
    """Update each image's `CONVERGENCE` from its `IMAGE_STATISTICS`, and return the fields of a `Certificate`."""
    total_objective = 0.0
    max_gap = 0.0
    is_premature = False
    for image_index in range(len(statistics)):
        measured = statistics[image_index]
        state = convergence[image_index]
        objective = compute_objective(measured.squared_residual, measured.penalty_value) + state.objective_offset
        state.increase_count += objective > (1 + 1e-6) * state.objective > 0
        state.objective_change = abs(state.objective - objective)
        state.objective = objective
        if has_current_peaks:
            state.lower_bound = update_lower_bound(
                state.lower_bound,
                criterion,
                penalty,
                measured.squared_residual,
                measured.residual_dot_target,
                measured.peak_correlation,
            )
        state.gap = compute_relative_gap(criterion, objective, state.lower_bound, measured.peak_correlation)

        # To first order the gap is penalty - <u, D^T r>, plus the penalty times the worst relative violation.
        complementarity_gap = objective - compute_dual_objective(
            measured.squared_residual, measured.residual_dot_target, 1.0
        )
        state.is_premature = -complementarity_gap > _MAX_COMPLEMENTARITY_GAP * criterion.tol**0.5 * objective
        state.is_premature |= state.is_augmented
        state.max_violation = 0.0
        if measured.penalty_value > 0:
            state.max_violation = (
                criterion.lam * (criterion.tol * objective - max(complementarity_gap, 0.0)) / measured.penalty_value
            )
        if criterion.has_free_codes:
            state.max_violation = min(state.max_violation, criterion.lam * criterion.tol)

        total_objective += objective
        max_gap = max(max_gap, state.gap)
        is_premature |= state.is_premature
    return total_objective, max_gap, is_premature
