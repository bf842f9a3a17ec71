"""Reducing noise of any model to the white noise of unit variance that a prior removes.

The variance is stabilised, colours are decorrelated, and the spectrum is whitened. The estimate of the noise is
transformed back in the reverse order.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.chunks.statistics import PlaneStatistics
from fastsep.restoration.color import OPPONENT, find_color_images, from_opponent, mix_channels, to_opponent
from fastsep.restoration.constant_regions import restore_constant_regions
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.stabilization import ANSCOMBE_SHIFT, Stabilizer
from fastsep.restoration.noise.whitening import estimate_correlated_noise, fold_spectrum
from fastsep.restoration.outliers import compute_robust_range
from fastsep.restoration.pipeline import apply_prior
from fastsep.restoration.planes import Planes, compute_safe_scale, find_nearest_known, select_pixels
from fastsep.restoration.priors.protocol import Prior, PriorInputs

_MIN_RELATIVE_SIGMA = 1e-12  # over the largest magnitude of a plane
_MIN_MAGNITUDE = 1e-24  # which keeps that sigma within the range of float32
_MIN_COMPONENT_VARIANCE = 1e-4  # of a luminance or chrominance, over that of a colour
_SMOOTHING_LENGTH = 15  # of the part of an image that only the regional mean of a map of sigma scales
_TREND_LENGTH = 49  # of the part of an image that the prior does not see, with a map of sigma
_MIN_MAP_SIGMA = 0.001  # over the mean of the map; pixels with less are left unchanged


class _Components(NamedTuple):
    """The channels that the prior sees: the planes themselves, or a luminance and two chrominances."""

    transform: Array | None  # from the channels, to noise of unit variance
    spectra: Array | None  # folded: (images or 1, channels or 1, rows, columns)


def _create_stabilizer(planes: Planes, noise: Noise, channel_indices: Array, scale: float) -> Stabilizer:
    """For planes that have been multiplied by `scale`."""
    median = compute_robust_range(planes).median.astype(float)
    sigma, gain, offset = (
        scale * (value[channel_indices] if np.ndim(value) else np.full(median.shape, value))
        for value in (noise.sigma, noise.gain, noise.offset)
    )
    magnitude = np.maximum(planes.values.max(planes.spatial_axes), -planes.values.min(planes.spatial_axes))
    magnitude = magnitude.astype(float) + _MIN_MAGNITUDE
    variance = gain * (median - offset) + np.square(np.minimum(sigma, magnitude / _MIN_RELATIVE_SIGMA))
    reference = median - np.divide(variance, gain, out=np.zeros_like(gain), where=variance < 0)
    sigma = np.sqrt(np.maximum(variance, 0) + ANSCOMBE_SHIFT * gain**2)
    sigma = np.maximum(sigma, _MIN_RELATIVE_SIGMA * magnitude)
    return Stabilizer(*map(planes.broadcast_per_plane, (reference, sigma, gain / sigma)))


def _rotate_to_luminance(grey: Array) -> Array:
    """The rotation of the opponent basis whose first row is along `grey`, the direction in which colours vary most."""
    basis, triangle = np.linalg.qr(np.column_stack([grey, *OPPONENT[1:]]))
    return np.asarray((basis * np.copysign(1, triangle.diagonal())).T)


def _select_color_components(noise: Noise, stabilizer: Stabilizer) -> _Components:
    transform = OPPONENT
    if not noise.correlation and (np.ndim(noise.sigma) or np.ndim(noise.gain)):
        transform = _rotate_to_luminance(1 / stabilizer.sigma.mean(axis=0, dtype=float).ravel())
    spectra = None
    if noise.spectrum is not None or noise.chroma_spectrum is not None:
        spectra = fold_spectrum(noise.spectrum)
        spectra = np.tensordot(transform**2, np.broadcast_to(spectra, (len(transform), *spectra.shape[-2:])), 1)[None]
        if noise.chroma_spectrum is not None:
            spectra[0, 1:] = fold_spectrum(noise.chroma_spectrum)
    variances = np.maximum(1 + noise.correlation * np.array([2, -1, -1]), _MIN_COMPONENT_VARIANCE)
    return _Components(transform / np.sqrt(variances)[:, None], spectra)


def _select_grey_components(noise: Noise, channel_indices: Array) -> _Components:
    if noise.spectrum is None and noise.chroma_spectrum is None:
        return _Components(None, None)
    spectra = fold_spectrum(noise.spectrum)
    if noise.chroma_spectrum is not None:
        luminance_share = (1 + 2 * noise.correlation) / 3
        spectra = luminance_share * spectra + (1 - luminance_share) * fold_spectrum(noise.chroma_spectrum)
    return _Components(None, spectra[channel_indices] if spectra.ndim == 3 else spectra[None, None])


def _fill_unknown(values: Array, known: Array) -> None:
    """In place, with the nearest known pixel, so that linear transforms spread no edge of a hole."""
    for index in np.ndindex(values.shape[:2]):
        if known[index].any() and not known[index].all():
            values[index] = values[index][find_nearest_known(known[index])]


def _estimate_white_noise(prior: Prior[Any], parameters: Any, known: Array | None, components: Array) -> Array:
    """The noise of unit variance in `components`. `known` applies unless these have been resized."""
    planes = Planes(from_opponent(components))
    if known is not None and known.shape == components.shape:
        planes = planes.exclude_pixels(~known)
    noise = planes.values - prior.denoise_chunk(planes, parameters)
    return to_opponent(noise if planes.known is None else select_pixels(planes.known, noise))


def _normalize_statistics(statistics: PlaneStatistics | None, sigma: Array) -> PriorInputs:
    """The prior's inputs for planes that have been centred and divided by about `sigma`."""
    if statistics is not None:
        statistics = statistics._replace(mean=0 * statistics.mean, deviation=statistics.deviation / sigma)
    return PriorInputs(statistics, 1.0, None)


def _denoise_group(
    prior: Prior[Any], planes: Planes, noise: Noise, channel_indices: Array, inputs: PriorInputs
) -> Array:
    """For images that are all colours, or all of one channel."""
    scale = compute_safe_scale(planes.values)
    if scale != 1:
        planes = Planes(planes.values * scale, planes.known)
    stabilizer = _create_stabilizer(planes, noise, channel_indices, scale)
    sigma = stabilizer.sigma.reshape(channel_indices.shape).astype(float)
    parameters = prior.estimate_parameters(_normalize_statistics(inputs.scale_inputs(scale).statistics, sigma))
    estimate_white_noise = partial(_estimate_white_noise, prior, parameters, planes.known)
    if planes.values.shape[1] == 1:
        transform, spectra = _select_grey_components(noise, channel_indices)
    else:
        transform, spectra = _select_color_components(noise, stabilizer)

    stabilized = stabilizer.stabilize_values(planes.values)
    if planes.known is not None:
        _fill_unknown(stabilized, planes.known)
    components = stabilized if transform is None else mix_channels(transform, stabilized)
    if spectra is None:
        estimate = estimate_white_noise(components)
    else:
        spectra = np.expand_dims(spectra, planes.spatial_axes[:-2])
        estimate = estimate_correlated_noise(components, spectra, estimate_white_noise)
    if transform is not None:
        estimate = mix_channels(np.linalg.inv(transform), estimate)
    result = stabilizer.subtract_noise(planes.values, stabilized, estimate)
    # A spot of photons on a dark background is no graphic.
    result = restore_constant_regions(planes, result, keeps_graphics=not np.any(noise.gain))
    with np.errstate(over="ignore"):
        return result if scale == 1 else result / scale


def remove_noise(prior: Prior[Any], planes: Planes, noise: Noise, channel_indices: Array, inputs: PriorInputs) -> Array:
    """`channel_indices` gives the channel of `noise` for each of the `(images, channels)` planes."""
    is_noisy = np.logical_or(noise.sigma, noise.gain)
    is_noisy = is_noisy[channel_indices] if is_noisy.ndim else np.full(channel_indices.shape, is_noisy)
    is_color = np.zeros(len(is_noisy), bool)
    if planes.values.shape[1] > 1 and is_noisy.all():
        is_color = find_color_images(Planes(planes.values * compute_safe_scale(planes.values), planes.known))
    result = planes.values.copy()
    for selected, channel_count in (is_color, result.shape[1]), (is_noisy & ~is_color[:, None], 1):
        if selected.any():
            group = planes.select_images(selected, channel_count)
            group_indices = channel_indices[selected].reshape(-1, channel_count)
            restored = _denoise_group(prior, group, noise, group_indices, inputs.select_images(selected, channel_count))
            result[selected] = restored.reshape(-1, *result.shape[selected.ndim :])
    return result


def remove_mapped_noise(prior: Prior[Any], planes: Planes, sigma: Array, inputs: PriorInputs) -> Array:
    """White noise with a deviation at each pixel. Only the detail is divided by it, so that its edges add none."""
    scale = compute_safe_scale(planes.values)
    scaled = Planes(planes.values * scale, planes.known)
    values = scaled.values - planes.broadcast_per_plane(compute_robust_range(scaled).median)
    if planes.known is not None:
        _fill_unknown(values, planes.known)
    magnitude = float(np.abs(values).max()) + _MIN_MAGNITUDE
    sigma = np.minimum(sigma.astype(float) * scale, magnitude / _MIN_RELATIVE_SIGMA).astype(values.dtype)
    # Weighted by the variance, since the noisiest pixels dominate the error.
    weights = np.square(sigma, dtype=float) + _MIN_MAGNITUDE**2
    mean_sigma = np.maximum(np.average(sigma, planes.spatial_axes, weights), _MIN_RELATIVE_SIGMA * magnitude)
    reference_sigma = planes.broadcast_per_plane(mean_sigma)
    min_sigma = _MIN_MAP_SIGMA * reference_sigma
    is_noisy = sigma > min_sigma if planes.known is None else (sigma > min_sigma) & planes.known
    if not is_noisy.any():
        return planes.values.copy()
    smooth = average_locally(average_locally(values, _SMOOTHING_LENGTH), _SMOOTHING_LENGTH)
    # The prior compares the smooth parts of patches, so their scale must be local: `mean_sigma` depends on the chunk.
    trend = average_locally(smooth, _TREND_LENGTH)
    regional_sigma = np.maximum(average_locally(average_locally(sigma, _TREND_LENGTH), _SMOOTHING_LENGTH), min_sigma)
    normalized = Planes((values - smooth) / np.maximum(sigma, min_sigma) + (smooth - trend) / regional_sigma)
    if not is_noisy.all():
        normalized = normalized.exclude_pixels(~is_noisy)
    inputs = _normalize_statistics(inputs.scale_inputs(scale).statistics, mean_sigma)
    noise = sigma * (normalized.values - apply_prior(prior, prior.denoise_chunk, normalized, inputs))
    estimate = restore_constant_regions(Planes(scaled.values, normalized.known), scaled.values - is_noisy * noise)
    with np.errstate(over="ignore"):
        return np.where(is_noisy, estimate / scale, planes.values)
