"""The method of multipliers around the working set, for codes that are dense.

The more codes are non-zero, the more combinations of their atoms nearly cancel. Along those only the l1 term drives
coordinate descent, at a speed that is proportional to lam. With the split `z = D u` and a penalty parameter of
`1 / (scale - 1)`, the update of `u` is the same problem at a higher lam, for a shifted target:

    u     <- argmin 1/2 |b + shift - D u|^2 + scale * lam * |u|_1        (a few sweeps)
    shift <- (1 - 1 / scale) * (b + shift - D u)

At the fixed point that residual is `scale * (b - D u)`, so `u` is optimal for `b` and lam. At any time the residual
over `scale` is a dual point, so the scans that list codes also give the duality gap.

The scale starts at 1, which is the plain solver. Once the codes are dense it grows as the continuation lowers lam, so
that the sweeps keep their threshold, up to a limit. It returns to 1 when the objective has converged. The plain
solver then closes the gap of the residual itself, so that the codes alone certify the result.
"""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel

# How the method stands for one image.
AUGMENTATION = np.dtype(
    [
        ("scale", np.float64),
        ("lam_ratio", np.float64),  # of the next lam of the continuation to the current one
        ("squared_residual", np.float64),  # of the unshifted target
        ("increase_count", np.int64),  # as in CONVERGENCE, when the scale was last updated
    ],
    align=True,
)
SHIFT_DAMPING = 0.85  # of each update of the shift; with 1 it oscillates, since the sweeps overshoot
MIN_DENSITY = 0.15  # non-zeros a pixel; photographs at the default lam stay below it during their continuation
_MAX_SCALE = 12.0  # a weak code needs about that many iterations to enter, until the shift has grown
_MOMENTUM = 0.55  # of the sweeps, for a large scale
_EPOCH_COUNT = 2
_SCALE_DECAY = 0.9  # for each increase of the objective at the final lam
_GAIN_FACTOR = 1.4  # times the root of the scale: the objective's distance from the optimum, over its last change
_CONVERGED_GAIN = 1 / 60  # of `tol`: the fraction of the objective that may be left to gain
_MIN_CONVERGED_GAIN = 3e-5


@compile_kernel
def rescale_statistics(states: Array, statistics: Array, convergence: Array) -> None:
    """Make `statistics` those of the dual point, and record in `convergence` how the objective differs from them."""
    for image_index in range(len(states)):
        state = states[image_index]
        measured = statistics[image_index]
        measured.squared_residual /= state.scale**2
        measured.residual_dot_target /= state.scale
        measured.peak_correlation /= state.scale
        is_augmented = state.scale > 1
        excess = (state.squared_residual - measured.squared_residual) / 2
        convergence[image_index].objective_offset = is_augmented * excess
        convergence[image_index].is_augmented = is_augmented


@compile_kernel
def scale_schedule(states: Array, schedule: Array) -> None:
    """Turn a schedule for the problem into one for the update of the codes."""
    for image_index in range(len(states)):
        state = states[image_index]
        plan = schedule[image_index]
        state.lam_ratio = min(plan.scan_lam / plan.lam, 1.0)
        plan.lam *= state.scale
        plan.skip_threshold *= state.scale
        if state.scale > 1:
            plan.momentum = min(plan.momentum, _MOMENTUM * np.sqrt(1 - 1 / state.scale))
            plan.epoch_count = min(plan.epoch_count, _EPOCH_COUNT)


@compile_kernel
def update_scales(
    states: Array, statistics: Array, convergence: Array, tol: float, schedule: Array, fractions: Array
) -> bool:
    """After the sweeps: fill in the `fractions` of `shift_target`, and return whether any image needs that call."""
    is_needed = False
    for image_index in range(len(states)):
        state = states[image_index]
        progress = convergence[image_index]
        plan = schedule[image_index]
        was_augmented = state.scale > 1
        is_swept = plan.sweep_count > 0 and not plan.is_correction
        if is_swept and state.lam_ratio < 1:
            if statistics[image_index].listed_count > MIN_DENSITY * statistics[image_index].pixel_count:
                state.scale = min(state.scale / state.lam_ratio, _MAX_SCALE)
        elif is_swept and was_augmented:
            if progress.increase_count > state.increase_count:
                state.scale = max(_SCALE_DECAY * state.scale, 1.0)
            remaining_gain = _GAIN_FACTOR * np.sqrt(state.scale) * progress.objective_change
            if remaining_gain < max(_CONVERGED_GAIN * tol, _MIN_CONVERGED_GAIN) * progress.objective:
                state.scale = 1.0
            if state.scale == 1:
                progress.lower_bound = 0.0
                progress.increase_count = 0  # those increases say nothing about the plain solver's momentum
                progress.correction_iterations = 1  # so that corrections follow at once
        state.increase_count = progress.increase_count
        plan.scan_lam *= state.scale
        is_shifted = was_augmented or state.scale > 1
        fractions[image_index] = 1 - 1 / state.scale if is_swept and is_shifted else -1.0
        is_needed |= is_shifted
    return is_needed
