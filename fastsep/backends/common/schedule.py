"""What an iteration of the working-set solver does for each image.

An image is swept until its objective has converged. Its gap, which follows the worst single code, may
then still be wide, and each sweep causes new violations. So it gets *correction sweeps* instead: they
reduce only the correlations that keep the gap open, and move nothing else.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel, compile_subroutine
from fastsep.backends.common.duality_gap import StoppingCriterion
from fastsep.backends.protocol import MAX_SWEEP_COUNT, SCHEDULE

_CONVERGED_FRACTION = 1 / 80  # of `tol`: the fraction of the objective that sweeps may have left to gain
# Fractions of `max_violation`: the excess over lam at which a tile is swept, at which it is corrected, and to which.
_SWEEP_EXCESS = 0.5
_CORRECTION_EXCESS = 0.9
_CORRECTED_EXCESS = 0.3
_EXTRA_CORRECTIONS = 6  # in a row, besides one for each iteration of sweeps
_CORRECTION_EPOCHS = 2
_MOMENTUM_DECAY = 0.8  # for each increase of the objective
_NO_SKIPPING = -1.0  # a threshold below every peak correlation


class SweepSettings(NamedTuple):
    epoch_count: int
    relaxation: float
    momentum: float = 0.0
    max_sweep_count: int = MAX_SWEEP_COUNT


def create_schedule(image_count: int, lam: float, settings: SweepSettings) -> Array:
    """One scan and one sweep of every tile, at this lam."""
    schedule = np.zeros(image_count, SCHEDULE)
    schedule["lam"] = lam
    schedule["scan_lam"] = lam
    schedule["skip_threshold"] = _NO_SKIPPING
    schedule["sweep_count"] = 1
    schedule["epoch_count"] = settings.epoch_count
    schedule["relaxation"] = settings.relaxation
    schedule["momentum"] = settings.momentum
    return schedule


@compile_subroutine
def _needs_correction(state: Any, criterion: StoppingCriterion, peak_correlation: float, density: float) -> bool:
    if state.is_augmented:
        return False
    # An estimate, in which denser codes converge more slowly.
    remaining_gain = state.objective_change * (1 + state.sweep_iterations * density)
    has_converged = remaining_gain < _CONVERGED_FRACTION * criterion.tol * state.objective
    may_start = has_converged and state.sweep_iterations > state.next_correction + 1
    can_close_gap = criterion.lam < criterion.lam + _CORRECTION_EXCESS * state.max_violation < peak_correlation
    is_within_budget = state.correction_iterations < state.sweep_iterations + _EXTRA_CORRECTIONS
    return can_close_gap and is_within_budget and (may_start or state.correction_iterations > 0)


@compile_kernel
def plan_iteration(
    statistics: Array,
    convergence: Array,
    criterion: StoppingCriterion,
    settings: SweepSettings,
    lams: Array,
    next_lams: Array,
    min_gap: float,
    break_even_density: float,
    schedule: Array,
) -> None:
    """Fill `schedule`; an image's record depends on no other image.

    `lams` and `next_lams` are each image's lam in this iteration and the next. An image whose gap is
    below `min_gap` is left alone.
    """
    for image_index in range(len(schedule)):
        state = convergence[image_index]
        plan = schedule[image_index]
        peak_correlation = statistics[image_index].peak_correlation
        density = statistics[image_index].listed_count / statistics[image_index].pixel_count
        plan.scan_lam = next_lams[image_index]
        plan.relaxation = settings.relaxation
        plan.is_correction = _needs_correction(state, criterion, peak_correlation, density)
        if plan.is_correction:
            state.correction_iterations += 1
            state.next_correction = 1.5 * state.sweep_iterations
            plan.lam = criterion.lam + _CORRECTED_EXCESS * state.max_violation
            plan.skip_threshold = criterion.lam + _CORRECTION_EXCESS * state.max_violation
            plan.sweep_count = 1
            plan.epoch_count = _CORRECTION_EPOCHS
            plan.momentum = 0.0
        else:
            state.correction_iterations = 0
            state.sweep_iterations += lams[image_index] <= criterion.lam
            plan.lam = lams[image_index]
            # Tiles are skipped only if those above the threshold are what keeps the gap open.
            threshold = criterion.lam + _SWEEP_EXCESS * state.max_violation
            plan.skip_threshold = threshold if criterion.lam < threshold < peak_correlation else _NO_SKIPPING
            # The sparser the codes, the more sweeps fit into the time of one scan.
            plan.sweep_count = int(min(2 + break_even_density / max(3 * density, 1e-9), settings.max_sweep_count))
            plan.epoch_count = settings.epoch_count
            plan.momentum = settings.momentum * _MOMENTUM_DECAY ** float(state.increase_count)
        if state.gap < min_gap and not state.is_premature:
            plan.sweep_count = 0
