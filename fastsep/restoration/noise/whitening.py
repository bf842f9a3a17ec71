"""Removing spatially correlated noise with a denoiser of white noise, along the last two axes.

The planes are whitened most of the way, since a sharpened image is still an image to the denoiser. Their lowest
frequencies are averaged with the result at half the size, where such noise is whiter.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array, Shape
from fastsep.backends.common.workers import get_worker_count

_FREQUENCIES = np.linspace(0, 0.5, 33)  # of a folded spectrum, in cycles per pixel
_MIN_HALVED_LENGTH = 32
_MIN_POWER = 1e-9  # of a spectrum whose mean is one

type NoiseEstimator = Callable[[Array], Array]  # from planes with white noise of unit variance, to that noise


class _Band(NamedTuple):
    max_frequency: float
    sigma_factor: float  # the level that the denoiser assumes, over that of the whitened noise


# Chosen on the Kodak photographs.
_FULL_BAND = _Band(0.5, 0.96)
_HALF_BAND = _Band(0.25, 1.15)
_HALF_BAND_WEIGHT = 0.55
_SPECTRUM_FLOOR = 0.1  # over the mean; it limits the whitening
_RETENTION = 0.2  # over the floor: the power at which half of the estimated noise is subtracted


def _create_resampling_matrix(targets: Array, sources: Array, radius: float) -> Array:
    weights = np.maximum(1 - np.abs(targets[:, None] - sources) / radius, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def fold_spectrum(spectrum: Array | None) -> Array:
    """A spectrum on any DFT grid, averaged over the signs of the frequencies on a fixed grid. None is white."""
    if spectrum is None:
        return np.ones((len(_FREQUENCIES),) * 2)
    rows, columns = (
        _create_resampling_matrix(_FREQUENCIES, np.abs(np.fft.fftfreq(length)), max(1 / length, _FREQUENCIES[1]))
        for length in spectrum.shape[-2:]
    )
    return np.asarray(rows @ spectrum @ columns.T)


@lru_cache(maxsize=16)
def _get_interpolation_matrix(length: int, max_frequency: float, dtype: np.dtype) -> Array:
    frequencies = max_frequency * np.arange(length) / length
    return _create_resampling_matrix(frequencies, _FREQUENCIES, _FREQUENCIES[1]).astype(dtype)


def _interpolate_folded(max_frequency: float, shape: Shape, dtype: np.dtype, values: Array) -> Array:
    rows, columns = (_get_interpolation_matrix(length, max_frequency, dtype) for length in shape)
    return np.asarray(rows @ values.astype(dtype) @ columns.T)


def _transform_planes(planes: Array, *, inverse: bool = False) -> Array:
    fft = load_module("scipy.fft")
    return np.asarray(
        (fft.idctn if inverse else fft.dctn)(planes, axes=(-2, -1), norm="ortho", workers=get_worker_count())
    )


def _estimate_band_noise(coefficients: Array, spectra: Array, band: _Band, estimate: NoiseEstimator) -> Array:
    """The noise in the DCT `coefficients` of the frequencies of `band`."""
    count = np.count_nonzero(band.max_frequency >= _FREQUENCIES)
    in_band = np.s_[..., :count, :count]
    spectra = spectra + _MIN_POWER
    floor = _SPECTRUM_FLOOR * spectra[in_band].mean(axis=(-2, -1), keepdims=True)
    gains = 1 / np.sqrt(spectra + floor)
    variances = np.average((spectra * gains**2)[in_band], (-2, -1), spectra[in_band], keepdims=True)
    gains /= band.sigma_factor * np.sqrt(variances)
    # The denoiser also removes detail at frequencies without noise, and that is not subtracted.
    inverse_gains = spectra / (spectra + _RETENTION * floor) / gains
    interpolate = partial(_interpolate_folded, band.max_frequency, coefficients.shape[-2:], coefficients.dtype)
    whitened = _transform_planes(coefficients * interpolate(gains), inverse=True)
    return np.asarray(_transform_planes(estimate(whitened)) * interpolate(inverse_gains))


def estimate_correlated_noise(planes: Array, spectra: Array, estimate: NoiseEstimator) -> Array:
    """The noise of `planes`, whose variance at each frequency is given by folded `spectra` that broadcast to them."""
    coefficients = _transform_planes(planes)
    noise = _estimate_band_noise(coefficients, spectra, _FULL_BAND, estimate)
    height, width = planes.shape[-2:]
    if min(height, width) >= _MIN_HALVED_LENGTH:
        low = np.s_[..., : height // 2, : width // 2]
        row_weights, column_weights = (np.linspace(2, 0, length // 2).clip(max=1) for length in (height, width))
        weights = (_HALF_BAND_WEIGHT * np.outer(row_weights, column_weights)).astype(planes.dtype)
        noise[low] += weights * (_estimate_band_noise(coefficients[low], spectra, _HALF_BAND, estimate) - noise[low])
    return _transform_planes(noise, inverse=True)
