"""Finds the channels of a recording that hold only strong noise of their own, as a loose electrode does."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.sampling import get_sample_positions

_MIN_NOISE_RATIO = 2.5  # of a bad channel's median magnitude over that of the median channel
_MAX_RMS_PER_MEDIAN = 3  # Gaussian noise has 1.5, and a channel that events dominate has more
_MAX_CORRELATION = 0.5  # with each channel that is not noisy
_MAX_BAD_FRACTION = 0.25  # more noisy channels than this are another type of sensor


def find_bad_channels(high: Array, weights: Array | None, channel_count: int) -> Array:
    """Mark rows of `(rows, samples)` without drift, of which each `channel_count` consecutive ones are a recording."""
    is_bad = np.zeros((len(high) // channel_count, channel_count), bool)
    if _MAX_BAD_FRACTION * channel_count < 1:
        return is_bad.ravel()
    positions = get_sample_positions(high.shape[1])
    samples = high[:, positions].astype(float) * (True if weights is None else weights[:, positions] > 0)
    samples = samples.reshape(*is_bad.shape, -1)
    medians = np.median(np.abs(samples), axis=2)
    is_noisy = medians > _MIN_NOISE_RATIO * np.median(medians, axis=1, keepdims=True)
    is_noisy &= np.count_nonzero(is_noisy, axis=1, keepdims=True) <= _MAX_BAD_FRACTION * np.count_nonzero(
        medians, axis=1, keepdims=True
    )
    for index in np.flatnonzero(is_noisy.any(axis=1)):
        norms = np.linalg.norm(samples[index], axis=1)
        units = samples[index] / np.where(norms > 0, norms, 1)[:, None]
        correlations = np.einsum("ns,cs->nc", units[is_noisy[index]], units[~is_noisy[index]])
        is_bad[index, is_noisy[index]] = np.abs(correlations).max(axis=1) < _MAX_CORRELATION
        is_bad[index] &= norms < _MAX_RMS_PER_MEDIAN * medians[index] * len(positions) ** 0.5
    return is_bad.ravel()
