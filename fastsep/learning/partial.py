"""Online learning from images that arrive one call at a time."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.banks.base import Bank
from fastsep.coding.default_lam import LAM_PER_RMS
from fastsep.coding.target import Lowpass, has_waveforms, is_safe_in_float32, resolve_lowpass, uses_baseline
from fastsep.learning.alternation import LAST_REPAIR_ITERATION, repair_filters
from fastsep.learning.communicator import Communicator
from fastsep.learning.constraints.unit_norm import UnitNormProjection
from fastsep.learning.data.normalization import MAX_AMPLITUDE_RATIO, Normalization, choose_scale
from fastsep.learning.data.preprocessing import Preprocessor
from fastsep.learning.data.source import Source
from fastsep.learning.data.stream import Stream
from fastsep.learning.initialization import create_random_bank
from fastsep.learning.methods.online import OnlineLearner
from fastsep.learning.options import ProblemOptions
from fastsep.learning.problem import DEFAULT_BATCH_PIXELS, LearningProblem
from fastsep.learning.recordings import choose_start
from fastsep.penalties.regularizer import Regularizer

# The default lam is that of the first call, until a majority of later calls differs from it by this factor.
_LAM_MISMATCH_RATIO = 4
_MAX_LAM_VOTES = 3


class Progress(NamedTuple):
    """What one call passes to the next. Pickles hold the fields by position, so new ones go last, with a default."""

    bank: Bank
    lam: float
    iteration_count: int
    state: dict[str, Any] | None = None  # of the online learner; None if `learn` made the bank
    seen_pixels: float | None = None  # in all iterations so far; None if they count as batches of the next size
    batch_pixels: float | None = None  # in the last iteration
    lam_votes: float = math.inf  # the calls that agreed with the default lam, less those that did not
    first_iteration: int = 0  # with the current lam
    scale: float = 1.0  # of `state`, as in `LearningProblem`


def _vote_on_lam(previous: Progress, batch_lam: float, batch_pixels: int) -> Progress:
    """A majority vote (Boyer and Moore). If the batch wins, learning restarts from the current filters with its lam.

    A lam that is fully confirmed never falls, since a long weak stretch holds nothing to learn.
    """
    if math.isinf(previous.lam_votes):
        return previous
    mean_batch_pixels = (previous.seen_pixels or batch_pixels) / (previous.iteration_count - previous.first_iteration)
    vote = min(batch_pixels / mean_batch_pixels, 1)
    if 1 / _LAM_MISMATCH_RATIO < batch_lam / previous.lam < _LAM_MISMATCH_RATIO:
        return previous._replace(lam_votes=min(previous.lam_votes + vote, _MAX_LAM_VOTES))
    if batch_lam < previous.lam and previous.lam_votes == _MAX_LAM_VOTES:
        return previous
    if vote <= previous.lam_votes + 0.5:
        return previous._replace(lam_votes=previous.lam_votes - vote)
    iteration = previous.iteration_count
    return Progress(previous.bank, batch_lam, iteration, seen_pixels=0, lam_votes=0, first_iteration=iteration)


def _adapt_normalization(normalization: Normalization, previous: Progress, has_default_lam: bool) -> Normalization:
    """A batch is strong relative to the history, and keeps the history's scale where that is safe."""
    history_rms = previous.lam / LAM_PER_RMS
    if has_default_lam and normalization.typical_rms > MAX_AMPLITUDE_RATIO * history_rms:
        normalization = normalization._replace(
            scale=choose_scale(history_rms), default_lam=previous.lam, typical_rms=history_rms, max_rms=history_rms
        )
    if is_safe_in_float32(max(normalization.typical_rms, history_rms) / previous.scale):
        return normalization._replace(scale=previous.scale)
    return normalization._replace(scale=choose_scale(max(normalization.typical_rms, history_rms)))


def learn_incrementally(
    previous: Progress | None,
    images: list[Array],
    n_filters: int,
    size: Shape,
    options: ProblemOptions,
    lowpass: Lowpass,
    seed: int,
) -> Progress:
    """One pass of the online learner over `images`, which count in proportion to their pixels.

    If `options.multichannel`, their first axis holds the channels.
    """
    if previous and (len(previous.bank), previous.bank.size) != (n_filters, size):
        raise ValueError(f"n_filters and size cannot change after {previous.bank} was begun; clone the estimator")
    communicator = Communicator()
    backend = get_backend()
    source = Source(
        images, None, size, 0 if options.multichannel else None, communicator, multichannel=options.multichannel
    )
    channel_count = source.channel_count
    if previous and previous.bank.n_channels != channel_count:
        raise ValueError(f"multichannel cannot change after {previous.bank} was begun; clone the estimator")
    preprocessor = Preprocessor(
        resolve_lowpass(lowpass, size),
        backend,
        is_recording=has_waveforms(size),
        uses_baseline=uses_baseline(lowpass, size),
    )
    data = Stream(source, preprocessor, options.lam, communicator)
    batch_lam = data.normalization.default_lam
    problem = LearningProblem(
        size=size,
        project=UnitNormProjection(options.kind, channel_count),
        regularizer=Regularizer(batch_lam, positive=options.positive),
        boundary=options.boundary,
        communicator=communicator,
        backend=backend,
        seed=seed,
        scale=data.normalization.scale,
        channel_count=channel_count,
        is_recording=has_waveforms(size),
    )
    initial_bank = None
    if problem.is_recording and (previous is None or options.lam is None):
        initial_bank, batch_lam = choose_start(
            problem, data, n_filters, options.kind, previous.bank if previous else None
        )
    if previous is None:
        previous = Progress(
            initial_bank or create_random_bank(problem, n_filters, data.dtype), options.lam or batch_lam, 0
        )
    if data.normalization.is_blank:  # it gives no gradient, and must not set lam
        return previous

    pixel_count = sum(image.size for image in images) // (channel_count or 1)
    batch_pixels = min(pixel_count, DEFAULT_BATCH_PIXELS)
    if options.lam:
        previous = previous._replace(lam=options.lam)
    elif previous.iteration_count == 0:
        previous = previous._replace(lam=batch_lam, lam_votes=0)
    else:
        previous = _vote_on_lam(previous, batch_lam, batch_pixels)
        if problem.is_recording and previous.seen_pixels == 0:  # a restart, whose filters may not match the events
            previous = previous._replace(lam=choose_start(problem, data, n_filters, options.kind, None).default_lam)
    data.normalization = _adapt_normalization(data.normalization, previous, options.lam is None)
    scale = data.normalization.scale
    state = previous.state if scale == previous.scale else None

    iteration = previous.iteration_count
    seen_pixels = iteration * batch_pixels if previous.seen_pixels is None else previous.seen_pixels
    problem = replace(problem, regularizer=replace(problem.regularizer, lam=previous.lam / scale), scale=scale)
    learner = OnlineLearner(replace(problem, seed=seed + iteration), data, previous.bank)
    learner.load_state({**(state or learner.get_state()), "learner.round": iteration})
    learner.resize_batches(seen_pixels / batch_pixels, batch_pixels / (previous.batch_pixels or batch_pixels))
    # A batch that is small or weak beside the history cannot show that a filter is unused.
    is_representative = (
        seen_pixels <= LAST_REPAIR_ITERATION * batch_pixels and batch_lam > previous.lam / _LAM_MISMATCH_RATIO
    )
    while learner.has_unread_images:
        has_seen_codes = state is not None or iteration > previous.iteration_count
        if has_seen_codes and is_representative:
            repair_filters(learner, problem, iteration - previous.first_iteration, recenter=True)
        learner.run_iteration()
        iteration += 1
    return previous._replace(
        bank=learner.bank,
        iteration_count=iteration,
        state=dict(learner.get_state()),
        seen_pixels=seen_pixels + pixel_count,
        batch_pixels=batch_pixels,
        scale=scale,
    )
