"""The outer loop of every learner."""

from collections.abc import Callable

import numpy as np

from fastsep._monitor import Monitor
from fastsep._types import Array
from fastsep.backends.filter_structure import ChainFilters
from fastsep.banks.base import Bank
from fastsep.learning.checkpoint import Checkpoint
from fastsep.learning.initialization import (
    center_waveforms,
    draw_windowed_noise,
    find_duplicate_filters,
    recenter_filters,
    sample_residual_patches,
)
from fastsep.learning.methods.base import Learner
from fastsep.learning.methods.iterate import project_iterate
from fastsep.learning.problem import LearningProblem, RandomStream

_WARMUP_ITERATIONS = 3  # of the codes alone, before the caller's initial filters move
_REPAIR_INTERVAL = 4
_MAX_SHORT_LENGTH = 8  # up to which a shift replaces a whole edge of a filter, so that most would be reversed
_LAST_EARLY_ITERATION = 12  # after which the filters have their shapes, and a shift delays convergence
LAST_REPAIR_ITERATION = 36
_DUPLICATE_CHECK_ITERATIONS = (1, 24)
# Between two waveforms at their best shift: from which one is re-seeded, and from which a seed would become a copy.
_DUPLICATE_WAVEFORM_CORRELATION = 0.9
_MAX_SEED_CORRELATION = 0.6


def _replace_similar_seeds(
    filters: Array, is_reseeded: Array, learner: Learner, problem: LearningProblem, rng: np.random.Generator
) -> None:
    """The residual holds what the shrinkage left of each event, so its strongest patch may be a known waveform."""
    order = np.argsort(is_reseeded, kind="stable")
    is_similar = np.empty_like(is_reseeded)
    is_similar[order] = find_duplicate_filters(
        project_iterate(problem.project, filters.copy(), learner.iterate).taps[order],
        1,
        ignore_sign=not problem.regularizer.positive,
        min_correlation=_MAX_SEED_CORRELATION,
    )
    is_replaced = is_similar & is_reseeded
    filters[is_replaced] = draw_windowed_noise(int(is_replaced.sum()), problem, rng)


def repair_filters(learner: Learner, problem: LearningProblem, iteration: int, *, recenter: bool) -> None:
    """In the iterations that are due, re-seed unused and duplicate filters, and recentre truncated ones."""
    is_early = iteration <= _LAST_EARLY_ITERATION
    interval = _REPAIR_INTERVAL // 2 if is_early and recenter and learner.converges_early else _REPAIR_INTERVAL
    is_strict = learner.converges_early and (not is_early or min(problem.size) <= _MAX_SHORT_LENGTH)
    if not 0 < iteration <= LAST_REPAIR_ITERATION or (iteration > 1 and iteration % interval):
        return
    filters = learner.iterate.taps.copy()
    ndim = len(problem.size)
    is_reseeded = np.zeros(len(filters), bool)
    ignore_sign = not problem.regularizer.positive
    if problem.is_recording:
        is_reseeded |= find_duplicate_filters(
            filters, ndim, ignore_sign=ignore_sign, min_correlation=_DUPLICATE_WAVEFORM_CORRELATION
        )
    elif iteration in _DUPLICATE_CHECK_ITERATIONS:
        is_reseeded |= find_duplicate_filters(filters, ndim, ignore_sign=ignore_sign)
    shifts = np.zeros((len(filters), ndim), np.int64)
    if not isinstance(learner.iterate.structure, ChainFilters):  # their supports suit neither a shift nor a patch
        is_reseeded |= learner.map_energies == 0
        if recenter and problem.constraints.support is None:
            if problem.is_recording:
                shifts = center_waveforms(filters)
            else:
                shifts = recenter_filters(filters, ndim, is_strict=is_strict)
    filters, shifts, is_reseeded = problem.communicator.broadcast_value((filters, shifts, is_reseeded))
    if is_reseeded.any():
        rng = problem.create_rng(RandomStream.RESEEDING, iteration)
        filters[is_reseeded] = sample_residual_patches(int(is_reseeded.sum()), learner.get_residuals(), problem, rng)
        if problem.is_recording:
            _replace_similar_seeds(filters, is_reseeded, learner, problem, rng)
        shifts[is_reseeded] = 0
    is_changed = is_reseeded | shifts.any(axis=1)
    if is_changed.any():
        iterate = problem.communicator.broadcast_value(project_iterate(problem.project, filters, learner.iterate))
        learner.replace_filters(iterate, is_changed, shifts)


def run_alternation(
    create_learner: Callable[[Bank], Learner],
    create_initial_bank: Callable[[], Bank],
    problem: LearningProblem,
    monitor: Monitor,
    checkpoint: Checkpoint,
    phase: str,
    *,
    is_warm_start: bool,
    has_default_tol: bool,
) -> Learner:
    """Iterate until `monitor` stops the run, from the checkpoint if it is of this `phase`."""
    if checkpoint.saved_run and checkpoint.saved_run.phase == phase:
        learner = create_learner(checkpoint.saved_run.bank)
        checkpoint.restore_learner(learner)
        monitor.resume_from(checkpoint.saved_run.steps)
    else:
        learner = create_learner(problem.communicator.broadcast_value(create_initial_bank()))
        for _ in range(_WARMUP_ITERATIONS if is_warm_start else 0):
            learner.refine_codes()
    objectives = [step.objective for step in monitor.steps]
    base_tol = monitor.tol
    while True:
        iteration = len(objectives)
        objective = objectives[-1] if objectives else np.inf
        change = learner.measure_change(objectives)
        if has_default_tol:
            monitor.tol = learner.adjust_default_tol(base_tol)
        should_stop = monitor.should_stop(iteration, objective, change, learner.has_unread_images)
        should_stop = problem.communicator.reduce_any(should_stop)
        checkpoint.save_learner(learner, phase, problem.seed, monitor, force=should_stop)
        if should_stop:
            return learner
        repair_filters(learner, problem, iteration, recenter=not is_warm_start)
        objectives.append(learner.run_iteration() * problem.scale**2)
