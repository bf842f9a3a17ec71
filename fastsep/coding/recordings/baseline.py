"""The smooth part of a recording: its drift, without the slow part of its waveforms.

A smoothing spline is fitted to the means of short blocks. The blocks that stand out from it hold events, and get less
weight in the next fit. Unlike the Tikhonov filter, the spline follows a slope up to the ends of an epoch.
"""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.backends.common.smoothing_spline import fit_smoothing_splines

_BLOCKS_PER_LENGTH = 4  # of the smoothing
_MIN_BLOCK_LENGTH = 8
_REFIT_COUNT = 4
_EVENT_DEVIATIONS = 4  # standard deviations by which a block's squared deviation exceeds that of noise
_EVENT_WEIGHT = 0.01
_MAX_PULL = 0.1  # of any block: its weight times its deviation, in units of the threshold
_UNKNOWN_WEIGHT = 1e-9
_WINDOW_LENGTH = 256  # in blocks; each window has its own estimate of the noise
_MEDIAN_OF_SQUARED_NORMAL = 0.455


class _Blocks(NamedTuple):
    """Each is `(rows, blocks)`. The samples after the last whole block are left out."""

    means: Array
    weights: Array


def _choose_block_length(smoothing_length: float) -> int:
    return max(round(smoothing_length / _BLOCKS_PER_LENGTH), _MIN_BLOCK_LENGTH)


def find_baseline_extent(samples: slice, smoothing_length: float, length: int) -> slice:
    """The part of a recording of this `length` whose baseline at `samples` is that of the whole."""
    window_length = _WINDOW_LENGTH * _choose_block_length(smoothing_length)
    start = (samples.start // window_length - 1) * window_length
    stop = (math.ceil(samples.stop / window_length) + 1) * window_length
    return slice(max(start, 0), min(stop, length))


def _average_blocks(stack: Array, weights: Array | None, block_length: int) -> _Blocks:
    def sum_blocks(array: Array) -> Array:
        blocks = array[:, : array.shape[1] // block_length * block_length].reshape(len(array), -1, block_length)
        return np.asarray(np.einsum("rbt->rb", blocks, dtype=float))

    if weights is None:
        means = sum_blocks(stack) / block_length
        return _Blocks(means, np.ones_like(means))
    weight_sums = sum_blocks(weights)
    sums = sum_blocks(stack * weights.astype(float))
    row_means = sums.sum(axis=1) / np.maximum(weight_sums.sum(axis=1), np.finfo(float).tiny)
    means = np.divide(sums, weight_sums, out=row_means[:, None] + np.zeros_like(sums), where=weight_sums > 0)
    # Relative to their own mean, so that samples that are missing at random do not stiffen the spline.
    typical_sums = weight_sums.sum(axis=1) / np.maximum(np.count_nonzero(weight_sums, axis=1), 1)
    return _Blocks(
        means, np.maximum(weight_sums / np.where(typical_sums > 0, typical_sums, 1)[:, None], _UNKNOWN_WEIGHT)
    )


def _estimate_variances(squared_deviations: Array, is_varying: Array) -> Array:
    """Of each block's noise, from the median over those of its window that are not padding; else infinity."""
    block_count = squared_deviations.shape[1]
    window_length = min(_WINDOW_LENGTH, block_count)
    starts = np.minimum(np.arange(0, block_count, window_length), block_count - window_length)
    windows = np.where(is_varying, squared_deviations, np.inf).take(starts[:, None] + np.arange(window_length), axis=1)
    windows.sort()
    medians = np.take_along_axis(windows, np.isfinite(windows).sum(axis=2, keepdims=True) // 2, axis=2)[:, :, 0]
    variances = np.where(medians > 0, medians / _MEDIAN_OF_SQUARED_NORMAL, np.inf)
    return variances.repeat(window_length, axis=1)[:, :block_count]


def _weigh_events(blocks: _Blocks, splines: Array, channel_count: int) -> Array:
    """A `(recordings, blocks)` weight, which is below one at and beside the events."""
    squared_deviations = blocks.weights * np.square(blocks.means - splines)
    is_varying = np.diff(blocks.means, append=blocks.means[:, -1:]) != 0
    scores = squared_deviations / _estimate_variances(squared_deviations, is_varying)
    scores = scores.reshape(-1, channel_count, scores.shape[1]).mean(axis=1)
    scores[:, 1:] = np.maximum(scores[:, 1:], scores[:, :-1])
    scores[:, :-1] = np.maximum(scores[:, :-1], scores[:, 1:])
    scores[:, [0, -1]] = 0  # the spline is least exact at the ends, and would be extrapolated without them
    threshold = 1 + _EVENT_DEVIATIONS * math.sqrt(2 / channel_count)
    ratios = threshold / np.maximum(scores, threshold)
    # The second term removes the drift from a long stretch of events, and bounds the pull of an artefact.
    return np.asarray(np.maximum(ratios**4, np.minimum(_EVENT_WEIGHT, _MAX_PULL * np.sqrt(ratios))))


def _fit_splines(blocks: _Blocks, stiffness: float, channel_count: int) -> Array:
    """Iteratively reweighted least squares."""
    offsets = blocks.means[:, :1]  # subtracting them keeps a constant exact
    blocks = blocks._replace(means=blocks.means - offsets)
    splines = np.empty_like(blocks.means)
    factors = np.empty((2, splines.shape[1]))
    fit_smoothing_splines(blocks.means, blocks.weights, stiffness, splines, factors)
    for _ in range(_REFIT_COUNT):
        event_weights = _weigh_events(blocks, splines, channel_count)
        if event_weights.min() == 1:
            break
        weights = np.maximum(blocks.weights * event_weights.repeat(channel_count, axis=0), _UNKNOWN_WEIGHT)
        fit_smoothing_splines(blocks.means, weights, stiffness, splines, factors)
    return np.asarray(splines + offsets)


def _interpolate_blocks(splines: Array, block_length: int, baseline: Array) -> None:
    """Fill `baseline` with the quadratic B-spline of the blocks' values, which is extended linearly."""
    block_count = splines.shape[1]
    padded = np.pad(splines, ((0, 0), (1, 2)), "reflect", reflect_type="odd")
    centers = padded[:, 1:-1]
    coefficients = np.stack([centers, padded[:, :-2] - centers, padded[:, 2:] - centers], axis=2, dtype=baseline.dtype)
    phases = (np.arange(block_length) + 0.5) / block_length
    basis = np.array([np.ones(block_length), (1 - phases) ** 2 / 2, phases**2 / 2], baseline.dtype)
    whole_blocks, remainder = np.split(baseline, [block_count * block_length], axis=1)
    with limit_blas_threads():
        np.matmul(coefficients[:, :-1], basis, out=whole_blocks.reshape(len(splines), block_count, -1, copy=False))
        np.matmul(coefficients[:, -1], basis[:, : remainder.shape[1]], out=remainder)


def compute_baseline(stack: Array, smoothing_length: float, weights: Array | None, channel_count: int) -> Array:
    """For `(rows, samples)` on the host, of which each `channel_count` consecutive rows share their events."""
    block_length = min(_choose_block_length(smoothing_length), stack.shape[1])
    blocks = _average_blocks(stack, weights, block_length)
    splines = _fit_splines(blocks, (smoothing_length / block_length) ** 4, channel_count)
    baseline = np.empty_like(stack)
    _interpolate_blocks(splines, block_length, baseline)
    return baseline
