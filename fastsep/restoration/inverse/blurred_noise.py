"""Checking an estimated noise model against a known blur.

Blurred texture resembles correlated noise, and the estimator does not know the PSF. So the mean periodogram of the
flatter tiles is fitted by blurred power laws, white noise and the estimated noise. If the fit needs much less noise
than was estimated, or more white noise, its noise replaces the estimate.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.restoration.inverse.frequencies import compute_radii, sample_noise_spectrum
from fastsep.restoration.inverse.psf import Psf
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.whitening import fold_spectrum
from fastsep.restoration.planes import compute_safe_scale

_TILE_LENGTH = 32
_OVERSAMPLING = 3  # of the models' frequencies, before the window smooths them
_GRID_SHAPE = (_OVERSAMPLING * _TILE_LENGTH,) * 2
_GRID_DEPTH = 16  # of a volume's spectrum, which is averaged over the first axis
_WINDOW = np.outer(*[np.sin(np.pi * (np.arange(_TILE_LENGTH) + 0.5) / _TILE_LENGTH) ** 3] * 2)
_EXPONENTS = (-2, -1, 0, 1, 3)  # of the power laws, in addition to the number of axes
_MIN_WIDTH = 0.95  # of the PSF; under a narrower blur, texture cannot be told from demosaiced noise
_MIN_MISFIT_DECREASE = 0.06  # for which the fit includes correlated noise
_MIN_FREQUENCY = 0.07  # in cycles per pixel; lower ones are affected by the removal of a tile's mean
_MIN_NEEDED_FRACTION = 0.4  # of the estimated variance
_MAX_WHITE_RATIO = 1.15  # of the fitted white noise to that variance; the deblurring would amplify any excess


class _Fit(NamedTuple):
    weights: Array
    misfit: float  # the mean squared relative error


def _select_flat_tiles(planes: Array) -> Array:
    """The flatter half of the complete tiles of `(planes, rows, columns)` that are not constant."""
    windows = np.lib.stride_tricks.sliding_window_view(planes, _WINDOW.shape, (1, 2))
    tiles = windows[:, ::_TILE_LENGTH, ::_TILE_LENGTH].reshape(-1, *_WINDOW.shape).astype(float)
    roughness = np.abs(np.diff(tiles, axis=1)).mean(axis=(1, 2)) + np.abs(np.diff(tiles, axis=2)).mean(axis=(1, 2))
    usable = np.flatnonzero(roughness > 0)
    return tiles[usable[roughness[usable].argsort()[: max(len(usable) // 2, 8)]]]


def _compute_expected_periodogram(spectrum: Array) -> Array:
    """Of a windowed tile, for a spectrum on the finer grid."""
    window_correlation = np.fft.irfft2(np.square(np.abs(np.fft.rfft2(_WINDOW, _GRID_SHAPE))))
    periodogram = np.fft.rfft2(np.fft.irfft2(spectrum.astype(float)) * window_correlation).real
    return np.asarray(periodogram[::_OVERSAMPLING, ::_OVERSAMPLING] / window_correlation[0, 0])


def _create_signal_models(psf: Psf) -> list[Array]:
    grid_shape = (_GRID_DEPTH, *_GRID_SHAPE)[-psf.taps.ndim :]
    blur_power = np.square(np.abs(psf.compute_response(grid_shape, np.dtype(float))))
    radii = compute_radii(grid_shape) + _MIN_FREQUENCY / 2
    periodograms = []
    for exponent in _EXPONENTS:
        spectrum = blur_power * radii ** -(psf.taps.ndim + exponent)
        periodograms.append(_compute_expected_periodogram(spectrum.reshape(-1, *spectrum.shape[-2:]).mean(axis=0)))
    return periodograms


def _fit_periodogram(periodogram: Array, models: list[Array]) -> _Fit:
    """The non-negative combination of the `models` with the least relative error."""
    is_used = compute_radii(_WINDOW.shape) >= _MIN_FREQUENCY
    columns = np.stack([model[is_used] / periodogram[is_used] for model in models], axis=1)
    norms = np.linalg.norm(columns, axis=0)
    weights, residual_norm = load_module("scipy.optimize").nnls(columns / norms, np.ones(len(columns)))
    return _Fit(weights / norms, residual_norm**2 / len(columns))


def _fit_channel_noise(planes: Array, noise: Noise, channel_index: int, signal_models: list[Array]) -> Noise | None:
    """The noise that fits one channel, unless the estimated one does."""
    scale = compute_safe_scale(np.nan_to_num(planes))
    tiles = _select_flat_tiles(planes * scale)
    if not len(tiles):
        return None
    means = np.tensordot(tiles, _WINDOW / _WINDOW.sum())
    variance = np.square(noise.select_channel(channel_index, scale).compute_sigma(means)).mean()
    spectra = np.fft.rfft2((tiles - means[:, None, None]) * _WINDOW)
    periodogram = np.square(np.abs(spectra)).mean(axis=0) / np.square(_WINDOW).sum()
    periodogram += 1e-14 * periodogram.max()
    models = [*signal_models, np.ones(periodogram.shape)]
    fit = _fit_periodogram(periodogram, models)
    if (folded_spectrum := fold_channel_spectrum(noise, channel_index)) is not None:
        models.append(_compute_expected_periodogram(sample_noise_spectrum(folded_spectrum, _GRID_SHAPE, floor=0)))
        correlated_fit = _fit_periodogram(periodogram, models)
        if fit.misfit - correlated_fit.misfit > _MIN_MISFIT_DECREASE:
            fit = correlated_fit
    # Relative errors bias the fit to a mean of n periodograms by the factor (n - 2) / n.
    weights = fit.weights[len(signal_models) :] * len(tiles) / max(len(tiles) - 2, 1)
    if weights.sum() >= _MIN_NEEDED_FRACTION * variance and weights[0] <= _MAX_WHITE_RATIO * variance:
        return None
    spectrum = weights[0] + weights[1] * _get_channel_spectrum(noise, channel_index) if weights[1:].any() else None
    return Noise(weights.sum() ** 0.5 / scale, spectrum=spectrum)


def _get_channel_spectrum(noise: Noise, channel_index: int) -> Any:
    return noise.spectrum[channel_index] if np.ndim(noise.spectrum) == 3 else noise.spectrum


def fold_channel_spectrum(noise: Noise, channel_index: int) -> Array | None:
    return None if noise.spectrum is None else fold_spectrum(_get_channel_spectrum(noise, channel_index))


def revise_noise(noise: Noise, sample: Array, psf: Psf) -> Noise:
    """`noise`, or the fitted noise if every channel of the `sample` that it was estimated from refutes it."""
    if min(sample.shape[2:]) < _TILE_LENGTH or psf.measure_widths()[-2:].max() < _MIN_WIDTH:
        return noise
    signal_models = _create_signal_models(psf)
    fits = []
    for channel_index, planes in enumerate(sample):
        if (fit := _fit_channel_noise(planes, noise, channel_index, signal_models)) is None:
            return noise
        fits.append(fit)
    if len(fits) == 1:
        return fits[0]
    spectra = np.broadcast_arrays(*(1.0 if fit.spectrum is None else fit.spectrum for fit in fits))
    return Noise([fit.sigma for fit in fits], spectrum=np.stack(spectra) if spectra[0].ndim else None)
