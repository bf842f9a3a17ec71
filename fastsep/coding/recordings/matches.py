"""The correlation of filters with an excerpt, and its peaks."""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.coding.recordings.excerpt import Excerpt

MEDIAN_MAGNITUDE_OF_NORMAL = 0.6745
_NOISE_SAMPLE_COUNT = 2048
_MAX_SAMPLED_CHANNELS = 16
_NOISE_TAIL_RATIO = 4.5  # of the 99th percentile of the magnitudes over their median; Gaussian noise has 3.8
_MIN_NOISE_SHARE = 0.3


class Peaks(NamedTuple):
    """Each is `(rows, blocks)`, with the largest value of each block."""

    positions: Array
    heights: Array  # zero unless the value is also above those of both neighbouring blocks


def correlate_excerpt(bank: Bank, values: Array) -> Array:
    """The `(K, samples)` correlations with `(C, samples)` values."""
    if bank.n_channels is None:
        return bank.correlate(values[0], "constant")
    return bank.correlate(values, "constant", channel_axis=0)


def find_peaks(rows: Array, block_length: int) -> Peaks:
    """For non-negative `rows`. Two peaks are more than `block_length` apart."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block_length))).reshape(len(rows), -1, block_length)
    offsets = blocks.argmax(axis=2)
    heights = np.take_along_axis(blocks, offsets[:, :, None], axis=2)[:, :, 0]
    padded = np.pad(heights, ((0, 0), (1, 1)))
    is_peak = (heights > padded[:, :-2]) & (heights >= padded[:, 2:])
    return Peaks(offsets + block_length * np.arange(blocks.shape[1]), heights * is_peak)


def estimate_deviations(rows: Array, is_typical: Array) -> Array:
    """The standard deviation of each row's noise, from its median magnitude, which sparse events do not change."""
    positions = np.flatnonzero(is_typical)
    if not len(positions):
        return np.zeros(len(rows))
    positions = positions[:: len(positions) // _NOISE_SAMPLE_COUNT | 1]
    return np.asarray(np.median(np.abs(rows[:, positions]), axis=1) / MEDIAN_MAGNITUDE_OF_NORMAL, float)


def sample_typical_values(excerpt: Excerpt) -> Array:
    """The typical samples of a few channels."""
    return excerpt.values[:: math.ceil(len(excerpt.values) / _MAX_SAMPLED_CHANNELS)].compress(
        excerpt.is_typical, axis=1
    )


def estimate_noise_share(excerpt: Excerpt) -> float:
    """The fraction of `estimate_deviations` that is due to noise, and not to events that follow without a pause.

    The increments of noise are Gaussian whatever its spectrum, and those of an electrocardiogram have heavy tails.
    """
    increments = np.abs(np.diff(sample_typical_values(excerpt)))
    if not increments.size:
        return 1.0
    increments = np.sort(increments[:, :: increments.shape[1] // _NOISE_SAMPLE_COUNT | 1])
    medians = increments[:, increments.shape[1] // 2]
    tails = increments[:, int(0.99 * increments.shape[1])]
    share = _NOISE_TAIL_RATIO * np.median(np.divide(medians, tails, out=np.ones_like(tails), where=tails > 0))
    return min(max(float(share), _MIN_NOISE_SHARE), 1.0)
