"""The denoiser's data flow: a pilot estimate, a second scale, a non-local step, and the stages that combine them.

Images are float32 `(images, channels, H, W)` in units of sigma, with one channel or with a luminance and two
chrominances. `highpass` is an image less its `smooth` part, and every estimate is one of the high-pass image.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.denoiser.patch_groups import PATCH_SIZE, compute_unexplained_part
from fastsep.backends.cpu.denoiser.unrolled import run_stages
from fastsep.backends.cpu.denoiser.wiener import apply_wiener_step
from fastsep.restoration.denoiser import Denoiser
from fastsep.restoration.local_filters import filter_planes
from fastsep.restoration.stages import FEATURE_COUNT, compute_smooth_part, create_gaussian_bank

RESIDUAL_FRACTION = 0.6  # of the pilot's residual, in the signal of the non-local step
_MIN_REFINED_SIZE = 2 * PATCH_SIZE  # a shorter side has too few patches for a group
_UPSAMPLING_FILTER = create_gaussian_bank(1.7, 9)


class LocalEstimate(NamedTuple):
    estimate: Array
    contexts: list[Array]  # for each channel, the context that its last stage read


class Pilot(NamedTuple):
    """The input of the refinement."""

    estimate: Array
    contexts: list[Array]
    features: Array  # (FEATURE_COUNT, images, channels, H, W): residual, coarse correction and unexplained part


def _get_channel(images: Array, channel: int) -> Array:
    return np.ascontiguousarray(images[:, channel])


def compute_local_estimate(model: Denoiser, highpass: Array) -> LocalEstimate:
    """The result of the grey and colour stages alone. Iterative methods use it as their fast prior."""
    states = [run_stages(model.packed_grey, _get_channel(highpass, 0))]
    for channel in range(1, highpass.shape[1]):
        context = states[0].context if model.colour else None
        states.append(run_stages(model.packed_colour or model.packed_grey, _get_channel(highpass, channel), context))
    return LocalEstimate(np.stack([state.estimate for state in states], axis=1), [state.context for state in states])


def _downsample_images(images: Array) -> Array:
    """Half the sum of each 2x2 cell, which keeps the noise white and its variance. An odd row or column is dropped."""
    rows = images[..., :-1:2, :] + images[..., 1::2, :]
    return 0.5 * (rows[..., :-1:2] + rows[..., 1::2])


def _compute_coarse_correction(model: Denoiser, noisy: Array, residual: Array) -> Array:
    """The low frequencies of the difference between the estimate at half resolution and that at full resolution."""
    coarse = _downsample_images(noisy)
    coarse -= compute_smooth_part(coarse)
    coarse_residual = coarse - compute_local_estimate(model, coarse).estimate
    correction = 0.5 * (_downsample_images(residual) - coarse_residual)
    for axis in 3, 2:
        indices = np.minimum(np.arange(noisy.shape[axis]) // 2, correction.shape[axis] - 1)
        correction = correction.take(indices, axis)
    return filter_planes(correction, _UPSAMPLING_FILTER)


def compute_pilot(model: Denoiser, highpass: Array, smooth: Array) -> Pilot:
    estimate, contexts = compute_local_estimate(model, highpass)
    features = np.empty((FEATURE_COUNT, *highpass.shape), highpass.dtype)
    residual, coarse_correction, unexplained_part = features
    np.subtract(highpass, estimate, out=residual)
    coarse_correction[:] = _compute_coarse_correction(model, highpass + smooth, residual)
    estimate += coarse_correction
    residual -= coarse_correction
    guide = estimate + smooth
    unexplained_part[:] = compute_unexplained_part(guide, guide + RESIDUAL_FRACTION * residual)
    return Pilot(estimate, contexts, features)


def compute_final_estimate(model: Denoiser, highpass: Array, smooth: Array) -> Array:
    if not model.refinements or min(highpass.shape[2:]) < _MIN_REFINED_SIZE:
        estimate = compute_local_estimate(model.local_model or model, highpass).estimate
        plane_shape = (-1, *highpass.shape[2:])
        return apply_wiener_step(highpass.reshape(plane_shape), estimate.reshape(plane_shape)).reshape(highpass.shape)

    pilot = compute_pilot(model, highpass, smooth)
    for channel, context in enumerate(pilot.contexts):
        index = min(channel, len(model.refinements) - 1)
        weights = model.refinements[index].feature_weights
        first_estimate, *increments = np.einsum("sf,f...->s...", weights, pilot.features[:, :, channel])
        first_estimate += pilot.estimate[:, channel]
        stages = model.packed_refinements[index]
        state = run_stages(stages, _get_channel(highpass, channel), context, first_estimate, increments)
        pilot.estimate[:, channel] = state.estimate
    return pilot.estimate
