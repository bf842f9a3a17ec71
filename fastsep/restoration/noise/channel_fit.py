"""The fit of one noise model to the blocks of one channel, or of several with equal noise."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.noise.blocks import BLOCK_SHAPE, Blocks
from fastsep.restoration.noise.flat_blocks import score_blocks
from fastsep.restoration.noise.gain import VarianceLine, fit_variance_line
from fastsep.restoration.noise.spectrum import fit_spectrum
from fastsep.restoration.noise.texture import DIAGONAL_BAND_WEIGHTS, measure_band_cues, separate_noise
from fastsep.restoration.noise.white import estimate_white_level, find_photon_step, measure_cell_variances

_MIN_USABLE_FRACTION = 0.85  # of the varying blocks; with fewer, the image may be graphics or low counts
_MIN_ROUGH_FRACTION = 0.5  # of the varying blocks, in an image that is noisy throughout
_MIN_INTERIOR_COUNT = 12  # of rough blocks with only rough neighbours, in an image with a noisy region
_MIN_MODEL_BLOCK_COUNT = 72  # below which the noise is taken to be white and uniform
_MIN_SEPARATED_BLOCK_COUNT = 18
_MAX_WHITE_DISAGREEMENT = 1.3  # between the variance of the high bands and that of `separate_noise`
_MIN_DOMINANCE = 0.35
_FLAT_BLOCK_QUANTILE = 0.1
_MIN_NOISE_SHARE = 0.42  # of the power of those blocks
_CELL_QUANTILE = 0.15
_LOW_CELL_QUANTILE = 0.05
_FLAT_CELL_FRACTIONS = (0.35, 0.6)  # their range in text
_CHI_SQUARE_LOWER_QUARTILE = 0.1015  # of one degree of freedom
_MAX_CELL_RATIO = 1.4  # the variance of white noise over that of 2x2 cells
_MAX_GRAPHICS_CELL_RATIO = 3.0  # the same, from which an image with constant windows is clean
_SPECKLE_CHORD_END = 1.6  # over the mean signal; the bright regions hold most of the noise
_CONSTANT_LINE = VarianceLine(0.0, 0.0)
_MAX_ROUNDING_VARIANCE = 1 / 6  # over the squared step between values


class VarianceParameters(NamedTuple):
    sigma: float
    gain: float
    offset: float


class ChannelFit(NamedTuple):
    """The variance is `variance * (1 + line.slope * (signal - line.center))`."""

    variance: float
    line: VarianceLine = _CONSTANT_LINE
    spectrum: Array | None = None
    discount: float = 1.0  # the share of `variance` that is safe to remove

    def get_variance_parameters(self) -> VarianceParameters:
        """Those of `Noise`. An image does not tell an offset from read noise, so one of the two is zero."""
        gain = self.variance * self.line.slope
        intercept = self.variance - gain * self.line.center
        return VarianceParameters(max(intercept, 0) ** 0.5, gain, -intercept / gain if intercept < 0 else 0.0)


NO_NOISE = ChannelFit(0.0)


def _has_noisy_region(blocks: Blocks) -> bool:
    """In text and graphics, the few blocks without a constant window are scattered."""
    if np.count_nonzero(blocks.is_rough) > _MIN_ROUGH_FRACTION * np.count_nonzero(blocks.is_varying):
        return True
    is_interior = blocks.is_rough & (blocks.sum_neighbors(blocks.is_rough.astype(np.int8)) == 8)
    return bool(np.count_nonzero(is_interior) >= _MIN_INTERIOR_COUNT * blocks.overlap_factor**2)


def _count_complete_blocks(blocks: Blocks) -> int:
    """The usable ones that have all bands, discounted for their overlap."""
    is_complete = blocks.pixels.shape[:2] == BLOCK_SHAPE and blocks.known_fraction == 1
    return is_complete * int(np.count_nonzero(blocks.is_usable)) // blocks.overlap_factor


def supports_model(blocks: Blocks) -> bool:
    """Whether there are enough complete blocks to estimate more than the level of white noise."""
    return _count_complete_blocks(blocks) >= _MIN_MODEL_BLOCK_COUNT


def _fit_white_variance(blocks: Blocks, powers: Array) -> float:
    return float(estimate_white_level(blocks, powers[:, None], blocks.is_usable.reshape(1, -1)).variance[0])


def _fit_small_image(blocks: Blocks, powers: Array) -> float:
    """The variance of white noise. Such an image may have no flat block, so `separate_noise` may lower it."""
    variance = _fit_white_variance(blocks, powers)
    if _count_complete_blocks(blocks) < _MIN_SEPARATED_BLOCK_COUNT:
        return variance
    noise = separate_noise(measure_band_cues(blocks, powers, score_blocks(blocks, powers), np.ones(powers.shape[1])))
    return min(variance, (_MAX_WHITE_DISAGREEMENT * noise.white_variance * variance) ** 0.5)


def _compute_texture_discount(blocks: Blocks, powers: Array, variance: float) -> float:
    """Below 1 if texture dominates even the flattest blocks: it inflates `variance`, and denoising gains little."""
    flat_power = np.quantile(powers[1:].mean(axis=0)[blocks.is_usable.ravel()], _FLAT_BLOCK_QUANTILE)
    min_variance = _MIN_NOISE_SHARE * float(flat_power)
    return variance / min_variance if variance < min_variance else 1.0


def _fit_model(blocks: Blocks, powers: Array, fits_gain: bool) -> ChannelFit:
    scores = score_blocks(blocks, powers)
    noise = separate_noise(measure_band_cues(blocks, powers, scores, np.ones(powers.shape[1])))
    line = _CONSTANT_LINE
    if fits_gain and (candidate := fit_variance_line(blocks, powers, scores, noise.powers)):
        relative_variances = np.where(blocks.is_usable, candidate.evaluate_at(blocks.means), 1).ravel()
        normalized = powers / relative_variances.astype(np.float32)
        cues = measure_band_cues(blocks, normalized, score_blocks(blocks, normalized), relative_variances)
        if (normalized_noise := separate_noise(cues)).dominance > _MIN_DOMINANCE:  # else the line describes texture
            line = candidate
            noise = normalized_noise
            powers = normalized
    if not noise.is_white:
        spectrum = fit_spectrum(noise.powers)
        # Correlated noise that dominates no band is doubtful, and its removal gains little.
        confidence = min(noise.dominance / _MIN_DOMINANCE, 1) ** 2
        variance = float(spectrum.mean())
        discount = _compute_texture_discount(blocks, powers, variance)
        return ChannelFit(confidence * variance, line, spectrum / variance, discount)
    # The level of the high bands is the more precise, unless texture fills them.
    bounds = noise.white_variance / _MAX_WHITE_DISAGREEMENT, noise.white_variance * _MAX_WHITE_DISAGREEMENT
    variance = float(np.clip(_fit_white_variance(blocks, powers), *bounds))
    return ChannelFit(variance, line, discount=_compute_texture_discount(blocks, powers, variance) ** 2)


def _find_value_step(blocks: Blocks) -> float:
    """The smallest difference between pixels of a block."""
    return float(blocks.pixels.min(initial=np.inf, where=blocks.pixels > 0))


def _limit_by_cells(blocks: Blocks, powers: Array, fit: ChannelFit) -> ChannelFit:
    """Text and patterns fill every block, but leave flat 2x2 cells. If so, these cells show the noise."""
    relative_variances = fit.line.evaluate_at(blocks.means.ravel())
    (cell_variance,) = measure_cell_variances(blocks, [_LOW_CELL_QUANTILE], relative_variances)
    block_variances = np.sort((DIAGONAL_BAND_WEIGHTS @ powers / relative_variances)[blocks.is_usable.ravel()])
    excess = block_variances[int(_LOW_CELL_QUANTILE * len(block_variances))] / _MAX_CELL_RATIO - cell_variance
    if excess <= 0 or excess <= (2 * _find_value_step(blocks)) ** 2:  # rounding also makes cells flat
        return fit
    variance = float(np.clip(fit.variance, *(cell_variance * fraction for fraction in _FLAT_CELL_FRACTIONS)))
    # The crests of a wave are flat cells too, but unlike noise it leaves most bands empty.
    band_variance = np.quantile(powers[:, blocks.is_usable.ravel()], 0.25) / _CHI_SQUARE_LOWER_QUARTILE
    return ChannelFit(min(variance, float(band_variance), _fit_white_variance(blocks, powers)))


def _fit_discrete_levels(blocks: Blocks, sample: Array) -> ChannelFit | None:
    """The fit of a binary image or of low photon counts; None for any other image."""
    levels = np.unique(sample[~np.isnan(sample)])
    if len(levels) <= 2:
        return NO_NOISE
    if not (step := find_photon_step(levels, blocks)):
        return None
    center = float(blocks.means[blocks.is_varying].mean())
    brightness = center - float(levels[0])
    return ChannelFit(step * brightness, VarianceLine(1 / brightness, center))


def _measure_cell_variance(blocks: Blocks) -> float:
    if min(blocks.pixels.shape[:2]) < 2 or blocks.known_fraction < 1:
        return np.inf
    return float(measure_cell_variances(blocks, [_CELL_QUANTILE], np.ones(blocks.means.size))[0])


def _is_only_rounded(blocks: Blocks, fit: ChannelFit) -> bool:
    """Whether the variance is about that of rounding to the smallest difference between pixels."""
    return blocks.known_fraction == 1 and fit.variance < _MAX_ROUNDING_VARIANCE * _find_value_step(blocks) ** 2


def fit_channels(blocks: Blocks, sample: Array | None) -> ChannelFit:
    """Without the `sample` of the blocks, the variance is taken to be independent of the signal."""
    varying_count = np.count_nonzero(blocks.is_varying)
    has_ties = np.count_nonzero(blocks.is_usable & ~blocks.is_clipped) < _MIN_USABLE_FRACTION * varying_count
    if has_ties and sample is not None and (discrete_fit := _fit_discrete_levels(blocks, sample)):
        return discrete_fit
    if not (blocks.is_usable.any() and _has_noisy_region(blocks)):
        return NO_NOISE
    powers = np.square(blocks.coefficients).reshape(len(blocks.coefficients), -1)
    has_constant_windows = np.count_nonzero(blocks.is_rough) < _MIN_USABLE_FRACTION * varying_count
    cell_variance = _measure_cell_variance(blocks) if has_ties or not supports_model(blocks) else np.inf
    if not cell_variance:
        return NO_NOISE
    if has_constant_windows and _fit_white_variance(blocks, powers) > _MAX_GRAPHICS_CELL_RATIO * cell_variance:
        return NO_NOISE
    if supports_model(blocks):
        fit = _fit_model(blocks, powers, fits_gain=sample is not None)
        fit = fit if has_ties else _limit_by_cells(blocks, powers, fit)
        if fit.line.is_squared:  # `Noise` has only lines, so the parabola is replaced by a chord from its vertex
            fit = fit._replace(variance=_SPECKLE_CHORD_END * fit.variance, line=fit.line._replace(is_squared=False))
    else:
        fit = ChannelFit(min(_fit_small_image(blocks, powers), _MAX_CELL_RATIO * cell_variance))
    return NO_NOISE if has_constant_windows and _is_only_rounded(blocks, fit) else fit
