"""The learned prior: the stages of a `Denoiser`, alone or alternated with a data step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.transforms.lowpass import smooth_tikhonov
from fastsep.banks.dense import DenseBank
from fastsep.restoration.color import from_opponent, to_opponent
from fastsep.restoration.constant_regions import limit_overshoot
from fastsep.restoration.denoiser import Denoiser
from fastsep.restoration.inverse.splitting import Iteration, run_splitting
from fastsep.restoration.local_filters import fill_unknown, filter_planes, subtract_local_mean
from fastsep.restoration.network import compute_final_estimate, compute_local_estimate
from fastsep.restoration.outliers import compute_robust_range
from fastsep.restoration.planes import Planes, select_pixels
from fastsep.restoration.priors.biharmonic import interpolate_holes, normalize_planes
from fastsep.restoration.priors.protocol import PriorInputs
from fastsep.restoration.stages import compute_smooth_part

_MAX_HIGHPASS = 1e4  # in sigmas; the stages see detail clipped to this, since float32 would lose the noise beside it
_LAPLACIAN = DenseBank([[[0, 1, 0], [1, -4, 1], [0, 1, 0]]])
_NOISE_ENERGY = 0.52  # the mean of min(z^2, 1) for a standard normal z
_MIN_ENERGY = 0.2  # that mean for a deviation of about one half
# Chosen on the Kodak photographs.
_INPAINTING_SIGMAS = (0.31, 0.19, 0.1)
_INPAINTING_RELAXATION = 2.3
_REGIONAL_SMOOTHING_WEIGHT = 1000.0
_FLUX_WINDOW_LENGTH = 49
_MAX_ENERGY_RATIO = 8  # between the local and the regional energy of the Laplacian


@lru_cache(maxsize=16)
def _compute_edge_gain(length: int) -> Array:
    """Reflection repeats the noise near an edge, which raises its apparent level by about this factor."""
    distance = np.minimum(np.arange(length), np.arange(length)[::-1])
    gain = 1 + 0.18 * np.exp(-distance / 3)
    return np.maximum(gain, np.sqrt(5 / length)).astype(np.float32)  # a very short axis repeats it many times


def _limit_sigma(stack: Array, sigma: float, known: Array | None) -> float | Array:
    """Sigma, or a map that lowers it where `(planes, H, W)` varies less than such noise alone would.

    The stages are unstable on input with less than a third of the noise that they expect, and emit patterns.
    """
    # The energy is the squared difference of neighbours over its variance, capped so that edges count little.
    if stack.shape[2] < min(stack.shape[1], 8):
        transposed = _limit_sigma(stack.mT, sigma, None if known is None else known.mT)
        return sigma if np.ndim(transposed) == 0 else np.asarray(transposed).mT
    energy = np.zeros(stack.shape, stack.dtype)
    np.subtract(stack[..., 1:], stack[..., :-1], out=energy[..., 1:])
    energy[..., 0] = energy[..., min(1, stack.shape[2] - 1)]
    with np.errstate(over="ignore"):
        energy *= math.sqrt(0.5) / sigma
        np.minimum(np.square(energy, out=energy), 1, out=energy)
    if known is not None:
        energy[~(known & np.roll(known, 1, axis=2))] = _NOISE_ENERGY
    energy = compute_smooth_part(energy)
    return sigma if energy.min() >= _MIN_ENERGY else sigma * np.sqrt((energy / _MIN_ENERGY).clip(0, 1))


def _divide_by_sigma(values: Array, sigma: float | Array) -> Array:
    """As float32 within `_MAX_HIGHPASS`. `values` is overwritten."""
    with np.errstate(over="ignore"):
        values /= sigma
    return values.clip(-_MAX_HIGHPASS, _MAX_HIGHPASS, out=values).astype(np.float32, copy=False)


def _estimate_noise(
    model: Denoiser, opponent: Array, sigmas: Sequence[float | Array], white_sigma: float | None = None
) -> Array:
    """The noise of centred luminance and chrominances, with a number or an `(images, H, W)` map for each channel.

    `white_sigma` is the level of white noise that `sigmas` were derived from. Without it, the local stages alone apply.
    """
    height, width = opponent.shape[2:]
    edge_gain = np.multiply(_compute_edge_gain(height)[:, None], _compute_edge_gain(width), dtype=opponent.dtype)
    sigma_maps = np.empty(opponent.shape, opponent.dtype)
    for channel, sigma in enumerate(sigmas):
        np.multiply(sigma, edge_gain, out=sigma_maps[:, channel])
    sigma_maps += np.finfo(opponent.dtype).tiny
    smooth = compute_smooth_part(opponent)
    highpass = _divide_by_sigma(np.subtract(opponent, smooth, order="C"), sigma_maps)
    if white_sigma is None:
        estimate = compute_local_estimate(model.local_model or model, highpass).estimate
    else:
        # A map of sigma would turn an offset of the smooth part into structure.
        estimate = compute_final_estimate(model, highpass, _divide_by_sigma(smooth, white_sigma))
    sigma_maps *= np.subtract(highpass, estimate, out=estimate)
    return sigma_maps


def _compute_inpainting_sigma(estimate: Array, known_fraction: Array) -> Array:
    """An interpolation's error follows the curvature, so this map follows the Laplacian, locally and regionally."""
    laplacian = filter_planes(estimate, _LAPLACIAN)
    local_energy = compute_smooth_part(np.square(laplacian).mean(axis=1))
    local_energy += 1e-30
    regional_energy = smooth_tikhonov(local_energy.copy(), _REGIONAL_SMOOTHING_WEIGHT)
    # The bounds keep one extreme pixel from raising sigma at a distance.
    np.maximum(regional_energy, local_energy / _MAX_ENERGY_RATIO, out=regional_energy)
    np.minimum(regional_energy, local_energy * _MAX_ENERGY_RATIO, out=regional_energy)
    sigma = regional_energy**0.15 * (local_energy + 0.05 * regional_energy) ** 0.35
    sigma /= np.sqrt(np.minimum(2 * known_fraction.mean(axis=1), 1))[:, None, None]
    # Where the Laplacian is itself smooth, the interpolation is already accurate. In photographs this ratio is 2 to 20.
    roughness = compute_smooth_part(np.square(filter_planes(laplacian, _LAPLACIAN)).mean(axis=1)) / local_energy
    sigma *= np.minimum(roughness, 1, out=roughness)
    return sigma


@dataclass(frozen=True)
class UnrolledPrior:
    model: Denoiser
    ndim = 2
    halo_width = 64
    needs_statistics = False

    def estimate_parameters(self, inputs: PriorInputs) -> PriorInputs:
        return inputs

    def denoise_chunk(self, planes: Planes, parameters: PriorInputs) -> Array:
        assert parameters.sigma is not None
        # Centring keeps the precision beside an offset, and a constant exact.
        centered = planes.values - planes.broadcast_per_plane(compute_robust_range(planes).median)
        known = None
        if planes.known is not None:
            centered = fill_unknown(centered, planes.known)
            known = planes.known.any(axis=1)
        opponent = to_opponent(centered)
        sigmas = [_limit_sigma(stack, parameters.sigma, known) for stack in opponent.swapaxes(0, 1)]
        return planes.values - from_opponent(_estimate_noise(self.model, opponent, sigmas, parameters.sigma))

    def predict_artifacts(self, values: Array, sigma: float | Array) -> Array:
        """A `NoisePredictor` for centred values whose error is not white noise, so that the stages alone apply."""
        return from_opponent(_estimate_noise(self.model, to_opponent(values), [sigma] * values.shape[1]))

    def inpaint_chunk(self, planes: Planes, parameters: PriorInputs) -> Array:
        """Interpolate, then denoise the unknown pixels at a decreasing sigma, with over-relaxation."""
        assert parameters.statistics is not None and planes.known is not None
        normalized, normalization = normalize_planes(planes, parameters.statistics)
        interpolated = interpolate_holes(normalized)
        sigma_map = _compute_inpainting_sigma(interpolated, parameters.statistics.known_fraction)
        restore_known = partial(select_pixels, planes.known, interpolated)
        iterations = (
            Iteration(sigma * sigma_map, restore_known, _INPAINTING_RELAXATION) for sigma in _INPAINTING_SIGMAS
        )
        estimate = run_splitting(interpolated, self.predict_artifacts, iterations)
        # The stages remove isolated peaks, which in sparse counts are the flux.
        estimate = interpolated + subtract_local_mean(estimate - interpolated, ~planes.known, _FLUX_WINDOW_LENGTH)
        return normalization.denormalize_values(limit_overshoot(normalized, estimate))

    def predict_local_noise(self, values: Array, sigma: float | Array) -> Array:
        """A `NoisePredictor` for centred values and a number `sigma`: the stages alone, which are the fastest."""
        return self.predict_artifacts(values, _limit_sigma(to_opponent(values)[:, 0], float(sigma), None))
