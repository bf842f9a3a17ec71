"""The dependence of the noise's variance on the signal: a line through the variances in bins of intensity.

A bin may have no flat block. So its variance is measured twice, in the bands with the least texture and in those with
the most. The difference predicts the texture in the first measure, and how far to trust the bin.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.noise.blocks import Blocks
from fastsep.restoration.noise.flat_blocks import MEASURED_BANDS

_MAX_BIN_COUNT = 16
_MIN_BIN_COUNT = 4
_MIN_BIN_SIZE = 40  # in blocks
_FLAT_FRACTION = 0.3  # of a bin
_TEXTURED_FRACTION = 0.8  # the blocks between the two fractions show the spectrum of the texture
_MAX_LEAKAGE = 0.5  # of texture into the first measure, relative to the second
_TEXTURE_ERROR = 0.7  # of the logarithmic correction for texture, relative to it
_MODEL_ERROR = 0.05  # logarithmic
# Candidates for the variance at the brightest block over that at the darkest. The first is a constant.
_VARIANCE_RATIOS = np.r_[1, np.geomspace(1.3, 300, 48), np.geomspace(1 / 1.5, 1 / 100, 32)]
_SIGMA_GROWTHS = np.geomspace(2, 1000, 48)  # candidates for speckle: sigma's ratio between those blocks, less one
_MIN_IMPROVEMENT = 15.0  # of chi squared, over a constant
_UNUSUAL_LINE_COST = 15.0  # in chi squared, for a negative gain or a positive offset, which texture often imitates
_MIN_RELATIVE_VARIANCE = 0.02  # of a block, against the mean over the bins


class VarianceLine(NamedTuple):
    """The variance is proportional to `1 + slope * (signal - center)`, or for speckle to its square."""

    slope: float
    center: float
    is_squared: bool = False

    def evaluate_at(self, signal: Array) -> Array:
        values = np.maximum(1 + self.slope * (signal - self.center), _MIN_RELATIVE_VARIANCE)
        return np.square(values) if self.is_squared else values


class _BinVariances(NamedTuple):
    logarithms: Array
    weights: Array  # the inverse squares of their errors


def _measure_bins(powers: Array, ranked_bins: Array, band_noise: Array, overlap_factor: int) -> _BinVariances:
    """`ranked_bins` holds `(2, bins, blocks)` indices, in the order of each row of the scores."""
    bin_size = ranked_bins.shape[2]
    flat_indices = ranked_bins[..., : int(_FLAT_FRACTION * bin_size)]
    textured_indices = ranked_bins[..., int(_FLAT_FRACTION * bin_size) : int(_TEXTURED_FRACTION * bin_size)]
    bin_count = ranked_bins.shape[1]
    averages = np.zeros((2, 2 * bin_count, powers.shape[1]), np.float32)
    bin_indices = np.arange(bin_count)[:, None]
    for half, half_averages in enumerate(averages):
        half_averages[bin_indices, flat_indices[half]] = 1 / flat_indices.shape[2]
        half_averages[bin_count + bin_indices, textured_indices[half]] = 1 / textured_indices.shape[2]
    relative_powers = np.where(MEASURED_BANDS[0], *(averages @ powers.T)) / band_noise + 1e-9
    flat_powers, textured_powers = np.split(relative_powers, 2)

    totals = flat_powers.mean(axis=1, keepdims=True)
    texture = np.maximum(((textured_powers - flat_powers) / totals).mean(axis=0), 0)
    texture = texture / (texture.mean() + 1e-9) + 0.05
    noise_weights = 1 / (1 + np.square(texture / np.sort(texture)[len(texture) // 2]))
    noise_weights /= noise_weights.sum()
    texture_weights = np.minimum(texture, np.sort(texture)[-8])
    texture_weights /= texture_weights.sum()
    leakage = min(texture @ noise_weights / (texture @ texture_weights), _MAX_LEAKAGE)
    noise_levels = flat_powers @ noise_weights
    ratios = flat_powers @ texture_weights / noise_levels
    texture_shares = np.maximum(ratios / min(np.sort(ratios)[bin_count // 4], 1) - 1, 0) * leakage / (1 - leakage)
    corrections = np.log1p(texture_shares + np.square(texture_shares))
    sampling_variance = 2 * np.square(noise_weights).sum() * overlap_factor / flat_indices.shape[2]
    weights = 1 / (sampling_variance + _MODEL_ERROR**2 + np.square(_TEXTURE_ERROR * corrections))
    return _BinVariances(np.log(noise_levels) - corrections, weights)


def _compute_costs(log_models: Array, variances: _BinVariances) -> Array:
    """For each row of models, chi squared at its best scale, with less weight on outliers."""
    errors = variances.logarithms - log_models
    errors -= (errors @ variances.weights / variances.weights.sum())[:, None]
    return 4 * np.log1p(np.square(errors) * variances.weights / 4).sum(axis=1)


def _is_significant(cost: float, constant_cost: float, bin_count: int) -> bool:
    return constant_cost - cost >= _MIN_IMPROVEMENT * max(cost / bin_count, 0.5)


def fit_variance_line(blocks: Blocks, powers: Array, scores: Array, band_noise: Array) -> VarianceLine | None:
    """None unless a line fits significantly better than a constant. `band_noise` is the noise's power in each band."""
    indices = np.flatnonzero(blocks.is_usable)
    bin_count = min(len(indices) // (_MIN_BIN_SIZE * blocks.overlap_factor), _MAX_BIN_COUNT)
    means = blocks.means.ravel()
    indices = indices[means[indices].argsort()]
    darkest = means[indices[0]]
    signal_range = means[indices[-1]] - darkest
    if bin_count < _MIN_BIN_COUNT or not (signal_range > 0 and band_noise.all()):
        return None
    bin_size = len(indices) // bin_count
    bins = indices[np.linspace(0, len(indices) - bin_size, bin_count).astype(int)[:, None] + np.arange(bin_size)]
    ranked_bins = np.take_along_axis(bins[None], scores[:, bins].argsort(), 2)
    variances = _measure_bins(powers, ranked_bins, band_noise, blocks.overlap_factor)
    positions = (means[ranked_bins[..., : int(_FLAT_FRACTION * bin_size)]].mean(axis=(0, 2)) - darkest) / signal_range
    positions = positions.clip(0, 1)

    costs = _compute_costs(np.log1p(np.outer(_VARIANCE_RATIOS - 1, positions)), variances)
    is_unusual = (_VARIANCE_RATIOS < 1) | ((_VARIANCE_RATIOS - 1) * darkest > 1.2 * signal_range)
    costs += _UNUSUAL_LINE_COST * is_unusual
    is_squared = not _is_significant(costs.min(), costs[0], bin_count)
    growth = _VARIANCE_RATIOS[costs.argmin()] - 1
    if is_squared:  # the variance of speckle is a parabola, which no line fits in the dark bins
        speckle_costs = _compute_costs(2 * np.log1p(np.outer(_SIGMA_GROWTHS, positions)), variances)
        if not _is_significant(speckle_costs.min() + _UNUSUAL_LINE_COST, costs[0], bin_count):
            return None
        growth = _SIGMA_GROWTHS[speckle_costs.argmin()]
    center = positions.mean()
    return VarianceLine(growth / (1 + growth * center) / signal_range, darkest + center * signal_range, is_squared)
