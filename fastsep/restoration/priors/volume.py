"""The prior of volumes, time-lapses and spectral bands: the learned denoiser of planes, applied across slices too."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from fastsep._types import Array
from fastsep.restoration.color import from_opponent, to_opponent
from fastsep.restoration.inverse.splitting import NoisePredictor
from fastsep.restoration.local_filters import fill_unknown
from fastsep.restoration.outliers import compute_robust_range
from fastsep.restoration.planes import Planes
from fastsep.restoration.priors.protocol import PriorInputs, predict_white_noise
from fastsep.restoration.priors.unrolled import UnrolledPrior
from fastsep.restoration.volumes.block_wiener import compute_wiener_correction
from fastsep.restoration.volumes.components import denoise_components
from fastsep.restoration.volumes.motion import extend_periodically, shift_frames
from fastsep.restoration.volumes.orthogonal_planes import (
    predict_plane_noise,
    predict_volume_noise,
)
from fastsep.restoration.volumes.selection import Strategy, select_strategy
from fastsep.restoration.volumes.slice_noise import estimate_slice_sigmas

_WIENER_WEIGHT = 0.3
_MAX_FLOAT32_RANGE = 1e4  # in sigmas; beyond it, the rounding errors of float32 transforms approach the noise
_MAX_RANGE = 1e11  # the same for float64


def _denoise_across_slices(predict_noise: NoisePredictor, volume: Array, displacements: Array | None) -> Array:
    if displacements is None:
        estimate = volume - predict_volume_noise(predict_noise, volume, 1.0)
    else:
        aligned = shift_frames(extend_periodically(volume), -displacements)
        estimate = shift_frames(aligned - predict_volume_noise(predict_noise, aligned, 1.0), displacements)
        estimate = estimate[..., : volume.shape[2], : volume.shape[3]]
    opponent_pairs = zip(to_opponent(volume[None])[0], to_opponent(estimate[None])[0], strict=True)
    correction = np.stack([compute_wiener_correction(*pair) for pair in opponent_pairs])
    return estimate + _WIENER_WEIGHT * from_opponent(correction[None])[0]


def _apply_strategy(strategy: Strategy, prior: UnrolledPrior, volume: Array) -> Array:
    """Denoise `(channels, D, H, W)` with unit noise, whose slices lie along `D`."""
    predict_noise = partial(predict_white_noise, prior)
    match strategy.kind:
        case "slices":
            return volume - predict_plane_noise(predict_noise, volume, 1.0, 0)
        case "components":
            return from_opponent(denoise_components(predict_noise, to_opponent(volume[None])[0])[None])[0]
        case "orthogonal planes":
            return _denoise_across_slices(prior.predict_local_noise, volume, strategy.displacements)


@dataclass(frozen=True)
class VolumePrior:
    plane_prior: UnrolledPrior
    is_sigma_estimated: bool  # if so, slices with more noise than the estimate get their own
    ndim = 3
    halo_width = 8
    needs_statistics = False

    def estimate_parameters(self, inputs: PriorInputs) -> PriorInputs:
        return inputs

    def _predict_volume_noise(self, volume: Array) -> Array:
        """Of centred `(channels, D, H, W)` with unit noise."""
        value_range = np.abs(volume).max()
        volume = volume.astype(np.float32 if value_range < _MAX_FLOAT32_RANGE else float, copy=False)
        strategy = (
            select_strategy(to_opponent(volume[None])[0, 0]) if value_range < _MAX_RANGE else Strategy("slices", 0)
        )
        slices = np.moveaxis(volume, strategy.slice_axis + 1, 1)
        noise = slices - _apply_strategy(strategy, self.plane_prior, slices)
        return np.moveaxis(noise, 1, strategy.slice_axis + 1)

    def _predict_unequal_noise(self, volume: Array) -> Array:
        sigmas = estimate_slice_sigmas(to_opponent(volume[None])[0, 0]) if self.is_sigma_estimated else None
        return (
            self._predict_volume_noise(volume)
            if sigmas is None
            else sigmas * self._predict_volume_noise(volume / sigmas)
        )

    def denoise_chunk(self, planes: Planes, parameters: PriorInputs) -> Array:
        assert parameters.sigma is not None
        centered = planes.values - planes.broadcast_per_plane(compute_robust_range(planes).median)
        if planes.known is not None:
            centered = fill_unknown(centered, planes.known)
        sigma = max(parameters.sigma, float(np.abs(centered).max()) * 1e-30)  # so that no quotient overflows
        centered /= sigma
        noise = np.stack([self._predict_unequal_noise(volume) for volume in centered])
        return planes.values - (sigma * noise).astype(planes.values.dtype, copy=False)
