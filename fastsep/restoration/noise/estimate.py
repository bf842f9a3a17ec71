"""Estimating the noise model of an image."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import ChannelAxis, has_trailing_channels, read_axes
from fastsep._types import Array
from fastsep.backends.common.workers import limit_workers
from fastsep.restoration.arrays import read_float_image, read_input
from fastsep.restoration.color import COLOR_CHANNEL_COUNT, OPPONENT
from fastsep.restoration.noise.blocks import Blocks, measure_blocks
from fastsep.restoration.noise.channel_fit import NO_NOISE, ChannelFit, fit_channels
from fastsep.restoration.noise.hot_pixels import MIN_PLANE_LENGTH, find_hot_pixels
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.sampling import plan_sample
from fastsep.restoration.noise.stripes import estimate_row_offsets, estimate_stripe_sigma
from fastsep.restoration.noise.white import estimate_white_level

_MAX_SPATIAL_NDIM = 3
_UNIT_SAMPLE_SIZE = 512  # of each channel
_MAX_MAGNITUDE = 1e8  # in the unit of the fit, so that powers stay within the range of float32
_MIN_LEVEL_TOLERANCE = 0.15  # logarithmic, between the variances of channels that share a model
_LEVEL_STANDARD_ERRORS = 5.0  # added to that
_MAX_GROUP_BLOCK_COUNT = 4096
_MIN_CORRELATION = 0.12
_MIN_CHROMINANCE_VARIANCE = 1e-4  # over that of the luminance; less is the rounding of grey pixels


class NoiseEstimate(NamedTuple):
    noise: Noise
    mean_sigmas: Array  # for each channel: the deviation at its mean signal, without stripes

    @property
    def pooled_sigma(self) -> float:
        return float(np.hypot.reduce(self.mean_sigmas / math.sqrt(len(self.mean_sigmas))))


class _ColorFit(NamedTuple):
    """Of the opponent components of colours that are scaled to unit variance."""

    luminance: ChannelFit
    chrominance: ChannelFit


def _normalize_sample(sample: Array) -> tuple[Array, int]:
    """A copy in a unit near its typical magnitude, and the binary exponent of that unit."""
    values = sample.reshape(len(sample), -1)
    values = np.abs(values[:, :: max(values.shape[1] // _UNIT_SAMPLE_SIZE, 1) | 1])
    levels = np.unique(values[values > 0])  # a no-data value counts once
    magnitude = levels[int(0.9 * (len(levels) - 1))] if len(levels) else np.fmax.reduce(np.abs(sample), None, initial=0)
    _, exponent = math.frexp(magnitude)
    with np.errstate(over="ignore"):
        normalized = np.ldexp(sample, -exponent) if abs(exponent) > 100 else sample * 2.0**-exponent
    return normalized.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE, out=normalized), exponent


def _remove_stripes(sample: Array) -> Array:
    """In place. Returns the `(2, channels)` deviations of the offsets of rows and of columns."""
    sigmas = []
    for planes in sample, sample.mT:
        sigmas.append(estimate_stripe_sigma(planes))
        if sigmas[-1].any():
            planes -= estimate_row_offsets(planes, sigmas[-1][:, None, None, None])
    return np.array(sigmas)


def _group_channels(blocks: Blocks) -> list[Array]:
    """The indices of channels whose levels agree within their errors. A joint fit is faster and more accurate."""
    if len(blocks.means) == 1:
        return [np.zeros(1, int)]
    level = estimate_white_level(blocks, np.square(blocks.coefficients), blocks.is_usable)
    tolerance = math.exp(_MIN_LEVEL_TOLERANCE + _LEVEL_STANDARD_ERRORS * min(np.median(level.relative_error), 0.15))
    order = level.variance.argsort()
    variances = level.variance[order]
    groups = []
    start = 0
    while start < len(order):
        stop = int(np.searchsorted(variances, variances[start] * tolerance, "right")) if variances[start] else start + 1
        groups.append(np.sort(order[start:stop]))
        start = stop
    return groups


def _are_correlated(luminance_variance: float, chrominance_variance: float) -> bool:
    difference = abs(luminance_variance - chrominance_variance)
    return difference > _MIN_CORRELATION * (luminance_variance + 2 * chrominance_variance)


def _fit_colors(blocks: Blocks, fits: list[ChannelFit]) -> _ColorFit | None:
    """None unless the noise of three channels is correlated."""
    if len(fits) != COLOR_CHANNEL_COUNT or blocks.known_fraction < 1 or not all(fit.variance for fit in fits):
        return None
    is_usable = np.tile(blocks.is_usable.all(axis=0), (len(fits), 1))
    variances = [fit.variance * fit.line.evaluate_at(means) for fit, means in zip(fits, blocks.means, strict=True)]
    scales = np.where(is_usable, np.array(variances) ** -0.5, 0).astype(np.float32)
    transform = OPPONENT.astype(np.float32)
    coefficients = transform @ (blocks.coefficients * scales)
    luminance, *chrominances = estimate_white_level(blocks, np.square(coefficients), is_usable).variance
    if not _are_correlated(luminance, sum(chrominances) / 2):
        return None
    # The Anscombe transform of the means.
    centers, center_sigmas = np.array([(fit.line.center, math.sqrt(fit.variance)) for fit in fits]).T[..., None]
    stabilized_means = 2 * (blocks.means - centers) / (np.sqrt(variances) + center_sigmas)
    components = blocks._replace(
        means=transform @ np.where(is_usable, stabilized_means, 0),
        is_clipped=~is_usable,
        pixels=transform @ (blocks.pixels * scales),
        coefficients=coefficients,
        is_varying=is_usable,
        is_rough=is_usable,
        is_usable=is_usable,
    )
    fit = _ColorFit(*(fit_channels(components.select_channels(np.array(group)), None) for group in ([0], [1, 2])))
    if fit.chrominance.variance < _MIN_CHROMINANCE_VARIANCE * fit.luminance.variance:
        fit = fit._replace(chrominance=NO_NOISE._replace(spectrum=fit.luminance.spectrum))
    is_white = fit.luminance.spectrum is None and fit.chrominance.spectrum is None
    if not fit.luminance.variance or (
        is_white and not _are_correlated(fit.luminance.variance, fit.chrominance.variance)
    ):
        return None
    return fit


def _collapse_equal(values: Any) -> Any:
    """The value of all channels if they are equal, and else the array."""
    values = np.asarray(values)
    return values[0] if (values == values[0]).all() else values


def _stack_spectra(spectra: list[Array | None]) -> Array | None:
    shapes = [spectrum.shape for spectrum in spectra if spectrum is not None]
    if not shapes:
        return None
    return np.asarray(_collapse_equal([np.ones(shapes[0]) if spectrum is None else spectrum for spectrum in spectra]))


def _replace_hot_pixels(sample: Array, fit: ChannelFit) -> float:
    """In place. Returns their fraction."""
    if not fit.variance or min(sample.shape[2:]) < MIN_PLANE_LENGTH:
        return 0.0
    hot_pixels = find_hot_pixels(sample.reshape(-1, *sample.shape[2:]), Noise(*fit.get_variance_parameters()))
    if not hot_pixels.are_evident:
        return 0.0
    plane_indices, *pixel_indices = hot_pixels.indices
    sample[*np.divmod(plane_indices, sample.shape[1]), *pixel_indices] = hot_pixels.replacements
    return len(plane_indices) / sample.size


def _fit_group(blocks: Blocks, sample: Array) -> tuple[ChannelFit, float]:
    """The fit, and the fraction of hot pixels. These resemble texture, so the fit is repeated without them."""
    fit = fit_channels(blocks, sample)
    hot_fraction = _replace_hot_pixels(sample, fit)
    return fit_channels(measure_blocks(sample), sample) if hot_fraction else fit, hot_fraction


def estimate_from_sample(sample: Array, *, discounts_texture: bool = False) -> NoiseEstimate:
    """From a sample of `sampling`. If `discounts_texture`, it is only the noise that is safe to remove."""
    sample, exponent = _normalize_sample(sample)
    row_sigmas, column_sigmas = _remove_stripes(sample)
    blocks = measure_blocks(sample)
    fits = [NO_NOISE] * len(sample)
    hot_fractions = np.zeros(len(sample))
    for group in _group_channels(blocks):
        selected = group[:: max(len(group) * blocks.means.shape[1] // _MAX_GROUP_BLOCK_COUNT, 1)]
        group_sample = sample if len(selected) == len(sample) else sample[selected]
        fit, hot_fractions[group] = _fit_group(blocks.select_channels(selected), group_sample)
        for channel in group:
            fits[channel] = fit

    parameters: dict[str, Any] = {"spectrum": _stack_spectra([fit.spectrum for fit in fits])}
    if color_fit := _fit_colors(blocks, fits):
        luminance, chrominance = color_fit
        mean_variance = (luminance.variance + 2 * chrominance.variance) / COLOR_CHANNEL_COUNT
        fits = [fit._replace(variance=fit.variance * mean_variance) for fit in fits]
        parameters["correlation"] = max(1 - chrominance.variance / mean_variance, -0.5)
        spectra = _stack_spectra([luminance.spectrum, chrominance.spectrum])
        if spectra is not None and spectra.ndim == 3:
            parameters["chroma_spectrum"] = spectra[1]
        parameters["spectrum"] = luminance.spectrum
    if discounts_texture:
        fits = [fit._replace(variance=fit.variance * fit.discount) for fit in fits]
    sigmas, gains, offsets = np.transpose([fit.get_variance_parameters() for fit in fits])
    values = {"sigma": sigmas, "gain": gains, "offset": offsets, "row_sigma": row_sigmas, "column_sigma": column_sigmas}
    parameters |= {name: _collapse_equal(np.ldexp(value, exponent)) for name, value in values.items()}
    noise = Noise(hot_fraction=_collapse_equal(hot_fractions), **parameters)
    return NoiseEstimate(noise, np.ldexp(np.sqrt([fit.variance for fit in fits]), exponent))


def estimate_image(image: Any, channel_axis: ChannelAxis) -> NoiseEstimate:
    source = read_input(image)
    shape = source.data.shape
    channel_ndim = int(has_trailing_channels(shape)) if channel_axis is None else np.size(channel_axis)
    axes = read_axes(shape, min(max(len(shape) - channel_ndim, 1), _MAX_SPATIAL_NDIM), channel_axis)
    sample = plan_sample(axes).read_sample(source)
    with limit_workers(None):
        return estimate_from_sample(sample)


def estimate_noise(image: Any, channel_axis: ChannelAxis = None) -> Noise:
    """The noise of an image, volume or signal, from its pixels alone. Clean text and graphics give ``Noise(sigma=0)``.

    Parameters
    ----------
    image : array
        Only a sample of it is read, so it may be a memmap or a Dask array. NaN and masked pixels are ignored.
    channel_axis : int or tuple of int, optional
        The axes of colours or of a stack. Each index of the last of them has noise of its own, up to 512.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> photons = np.random.default_rng(0).poisson(camera() / 4)
    >>> round(fs.estimate_noise(4.0 * photons).gain)
    4
    """
    return estimate_image(image, channel_axis).noise


def estimate_sigma(image: Any, *, channel_axis: ChannelAxis = None) -> float:
    """The standard deviation of the noise that `estimate_noise` finds, at the mean signal and without stripes.

    Parameters
    ----------
    image : array
        A signal, image or volume. NaN and masked pixels are ignored.
    channel_axis : int or tuple of int, optional
        The axes of colours or of a stack. The result is the root mean square over the channels.
    """
    return estimate_image(read_float_image(image, "image"), channel_axis).pooled_sigma
