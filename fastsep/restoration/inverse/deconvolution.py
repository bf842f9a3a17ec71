"""Deblurring one image: the schedule of the splitting, in the units of the error that a linear filter would leave."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.restoration.color import from_opponent, to_opponent
from fastsep.restoration.inverse.blur import BlurOperator
from fastsep.restoration.inverse.contrast import SpectralModel
from fastsep.restoration.inverse.psf import Psf
from fastsep.restoration.inverse.splitting import Iteration, run_splitting
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.planes import Planes
from fastsep.restoration.priors.unrolled import UnrolledPrior
from fastsep.restoration.volumes.orthogonal_planes import predict_volume_noise

_MAX_DENOISED_MARGIN = 12  # beyond the frame; farther pixels hardly affect those in it
_ERROR_EXPONENT = 0.8
_NOISE_WEIGHT = 0.3
_SMOOTHING_LENGTH = 3  # of the first estimate, which must not keep the noise that no data step can remove
_DETAIL_LENGTH = 9
_ENERGY_LENGTH = 9
_MAX_ENERGY = 0.25  # of the detail of one pixel, in squared sigmas, so that edges count little
_MIN_ENERGY = 0.1
_MAX_FLOAT32_RANGE = 3000  # of the pixels, in sigmas


class _Step(NamedTuple):
    """A denoising and the data step after it. The first two are in units of the image's error scale."""

    sigma: float
    deviation: float  # of the error that the data step assumes
    dual_weight: float


class _Schedule(NamedTuple):
    first_deviation: float  # of a data step from the blurred image
    first_relaxation: float
    steps: tuple[_Step, ...]


# By the number of spatial axes. Fitted on the Kodak photographs, and on synthetic cells and MRI.
_SCHEDULES = {
    2: _Schedule(6.5, 1.45, (_Step(3.6, 2.75, 0.35), _Step(1.6, 1.65, 0.55), _Step(1.15, 0.25, 0.0))),
    3: _Schedule(6.5, 1.45, (_Step(3.6, 2.75, 0.35), _Step(1.6, 1.65, 0.55), _Step(1.15, 0.25, 0.0))),
}


class BlurNoise(NamedTuple):
    """The noise of one image, with an entry for each channel."""

    sigmas: Array  # at the mean signal
    spectra: list[Array | None]  # folded
    is_opponent: bool  # whether the channels are a luminance and two chrominances, in place of the colours
    relative_sigma: Array | None  # at each pixel of each colour, if the noise depends on the signal
    min_relative_sigma: float  # over the contrast


class _Scales(NamedTuple):
    sigmas: Array
    error: float


def _estimate_scales(psf: Psf, block_shape: Shape, differences: Array, noise: BlurNoise) -> _Scales:
    """The error scale is a weighted geometric mean of the contrast and the Wiener error, or a part of sigma."""
    model = SpectralModel(psf, block_shape, noise.spectra[0])
    contrast = model.estimate_contrast(
        math.sqrt(np.square(differences).mean()), math.sqrt(np.square(noise.sigmas).mean())
    )
    sigmas = np.maximum(noise.sigmas, noise.min_relative_sigma * contrast)
    sigma = math.sqrt(np.square(sigmas).mean())
    error = contrast ** (1 - _ERROR_EXPONENT) * model.compute_wiener_error(contrast, sigma) ** _ERROR_EXPONENT
    return _Scales(sigmas, math.hypot(error, _NOISE_WEIGHT * sigma))


def _select_denoised_region(operator: BlurOperator, psf: Psf) -> tuple[Any, ...]:
    """The frame with a margin. It is symmetric on the grid, so it holds for a flipped estimate too."""
    region = []
    for bounds, tap_count, length in zip(operator.frame, psf.taps.shape, operator.grid_shape, strict=True):
        start = bounds.start - min(tap_count // 2, _MAX_DENOISED_MARGIN)
        region.append(slice(start, length - start))
    return ..., *region


def _limit_sigma(values: Array, sigma: float | Array) -> Array:
    """A map that is lower where the values vary far less than `sigma`: the denoiser would emit patterns there."""
    detail = (values - average_locally(values, _DETAIL_LENGTH)) / np.expand_dims(sigma, 1 if np.ndim(sigma) else ())
    energy = np.minimum(np.square(detail), _MAX_ENERGY).mean(axis=1, keepdims=True)
    energy = average_locally(average_locally(energy, _ENERGY_LENGTH), _ENERGY_LENGTH)[:, 0]
    return np.asarray(sigma * np.sqrt((energy / _MIN_ENERGY).clip(0, 1)), values.dtype)


def _predict_grid_noise(
    prior: UnrolledPrior, region: tuple[Any, ...], noise: BlurNoise, estimate: Array, sigma: float | Array
) -> Array:
    """Zero outside `region`."""
    values = from_opponent(estimate[region]) if noise.is_opponent else estimate[region]
    sigma = _limit_sigma(values, sigma[region] if isinstance(sigma, np.ndarray) else sigma)
    if values.ndim == 4:
        removed = prior.predict_artifacts(values, sigma)
    else:
        removed = predict_volume_noise(prior.predict_artifacts, values[0], sigma[0])[None]
    prediction = np.zeros_like(estimate)
    prediction[region] = to_opponent(removed) if noise.is_opponent else removed
    return prediction


def deconvolve_image(
    prior: UnrolledPrior, planes: Planes, psf: Psf, block_shape: Shape, differences: Array, noise: BlurNoise
) -> Array:
    """For one centred image. `differences` are those of `DetailStatistics`, for blocks of `block_shape`."""
    if not (planes.values.any() and (differences.any() or noise.sigmas.any())):
        return planes.values
    scales = _estimate_scales(psf, block_shape, differences, noise)
    dtype = np.float32 if np.abs(planes.values).max() < _MAX_FLOAT32_RANGE * scales.sigmas.min() else float
    observed = Planes((planes.values / scales.error).astype(dtype, copy=False), planes.known)
    if noise.is_opponent:
        known = (
            None if planes.known is None else np.broadcast_to(planes.known.all(1, keepdims=True), planes.known.shape)
        )
        observed = Planes(to_opponent(observed.values), known)
    operator = BlurOperator(observed, psf, scales.sigmas / scales.error, noise.spectra)
    region = _select_denoised_region(operator, psf)
    relative_sigma: float | Array = 1.0
    if noise.relative_sigma is not None:
        relative_sigma = operator.extend_frame(noise.relative_sigma.mean(axis=1).astype(dtype), "edge")

    schedule = _SCHEDULES[psf.taps.ndim]
    estimate = operator.extend_frame(average_locally(observed.values, _SMOOTHING_LENGTH), "edge")
    estimate += schedule.first_relaxation * (operator.apply_data_step(schedule.first_deviation, estimate) - estimate)
    iterations = (
        Iteration(step.sigma * relative_sigma, partial(operator.apply_data_step, step.deviation), 1.0, step.dual_weight)
        for step in schedule.steps
    )
    estimate = run_splitting(estimate, partial(_predict_grid_noise, prior, region, noise), iterations)
    estimate = estimate[:, :, *operator.frame]
    return scales.error * (from_opponent(estimate) if noise.is_opponent else estimate)
