"""The level of white noise, from the high bands of the blocks whose low bands are weakest.

White noise in different bands is independent, so the selection of blocks does not bias the estimate.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.restoration.noise.blocks import Blocks, get_band_orders

_FLATTEST_FRACTION = 0.2  # of the blocks
_MIN_FLATTEST_COUNT = 100
_TEXTURE_PER_DECAY = 2.0  # a texture's power in the high bands, over its decay from their lower half to their upper
_MIN_STANDARD_SCORE = 2.5  # of a decay
_MAX_CELL_BLOCK_COUNT = 512
_MAX_MEAN_COUNT = 8  # of photons, above which equal neighbours are rare
_MAX_COUNT_VARIANCE_ERROR = 0.25  # logarithmic


class _BandGroups(NamedTuple):
    """A value for each group of bands."""

    low: Array
    high: Array
    high_lower_half: Array
    high_upper_half: Array


class WhiteLevel(NamedTuple):
    """A value for each channel."""

    variance: Array
    relative_error: Array  # the standard error of the variance's logarithm


@lru_cache(maxsize=8)
def _get_band_masks(block_shape: Shape) -> Array:
    orders = get_band_orders(block_shape)
    is_high = orders > 0.55 * orders.max(initial=0)
    is_highest = orders > 0.75 * orders.max(initial=0)
    return np.array(_BandGroups(~is_high, is_high, is_high & ~is_highest, is_highest))


def _average_band_groups(powers: Array, block_shape: Shape) -> Array:
    masks = _get_band_masks(block_shape)
    weights = masks / np.maximum(masks.sum(axis=1, keepdims=True), 1)
    return np.tensordot(weights.astype(np.float32), powers, 1)


def estimate_white_level(blocks: Blocks, powers: Array, is_usable: Array) -> WhiteLevel:
    """From `(bands, channels, blocks)` powers. The variance is zero for a channel without a usable block."""
    sizes = _BandGroups(*_get_band_masks(blocks.pixels.shape[:2]).sum(axis=1))
    group_powers = _average_band_groups(powers, blocks.pixels.shape[:2])
    usable_counts = is_usable.sum(axis=1)
    counts = np.maximum(_FLATTEST_FRACTION * usable_counts, _MIN_FLATTEST_COUNT * blocks.overlap_factor)
    counts = np.maximum(np.minimum(counts, usable_counts).astype(int), 1)
    ranking = np.where(is_usable, _BandGroups(*group_powers).low, np.inf)
    is_flat = is_usable & (ranking <= np.take_along_axis(np.sort(ranking), counts[:, None] - 1, 1))
    counts = np.maximum(is_flat.sum(axis=1), 1)
    power = _BandGroups(*(np.einsum("gcb,cb->gc", group_powers, is_flat) / counts))
    independent_counts = counts * blocks.known_fraction / blocks.overlap_factor**2
    variance = power.high
    if sizes.high_lower_half:  # texture decays with frequency and noise does not, so a significant decay is texture
        decay_error = variance * np.sqrt((2 / sizes.high_upper_half + 2 / sizes.high_lower_half) / independent_counts)
        decay = power.high_lower_half - power.high_upper_half - _MIN_STANDARD_SCORE * decay_error
        variance = np.maximum(variance - _TEXTURE_PER_DECAY * np.maximum(decay, 0), power.high_upper_half / 4)
    return WhiteLevel(variance, np.sqrt(2 / np.maximum(sizes.high, 1) / independent_counts))


def measure_cell_variances(blocks: Blocks, quantiles: Sequence[float], relative_variances: Array) -> Array:
    """For each quantile of the slopes of 2x2 cells, the variance of the white noise that explains it.

    Text has no flat block, but it has flat cells. So these are upper bounds, and the lowest is zero on clean graphics.
    """
    indices = np.flatnonzero(blocks.is_usable)
    indices = indices[:: math.ceil(len(indices) / _MAX_CELL_BLOCK_COUNT)]
    pixels = blocks.pixels.reshape(*blocks.pixels.shape[:2], -1).take(indices, 2)
    energies = np.square(pixels[:-1:2, :-1:2] - pixels[1::2, 1::2])
    energies += np.square(pixels[:-1:2, 1::2] - pixels[1::2, :-1:2])
    energies /= relative_variances[indices].astype(np.float32)
    ranks = (np.array(quantiles) * energies.size).astype(int)
    # For white noise, the energy is exponentially distributed with a mean of four times the variance.
    return np.asarray(np.sort(energies, None)[ranks] / (-4 * np.log1p(np.negative(quantiles))))


def find_photon_step(levels: Array, blocks: Blocks) -> float:
    """The value of one photon, if three or more distinct `levels` are low Poisson counts; else zero.

    Such counts have as many equal neighbours as graphics. But they are white, and their variance equals their mean.
    """
    if blocks.known_fraction < 1:
        return 0.0
    step = float(levels[1] - levels[0])
    mean_count = (blocks.means[blocks.is_varying].mean() - levels[0]) / step
    if not 0 < mean_count <= _MAX_MEAN_COUNT:
        return 0.0
    powers = np.square(blocks.coefficients[:, blocks.is_varying]).mean(axis=1)
    power = _BandGroups(*_average_band_groups(powers, blocks.pixels.shape[:2]))
    ratios = np.array([power.high, power.low]) / step / step / mean_count
    tolerances = np.exp(_MAX_COUNT_VARIANCE_ERROR * np.array([1, 2]))
    return step if ((ratios < tolerances) & (ratios * tolerances > 1)).all() else 0.0
