"""Denoising the three families of planes of a volume in turn."""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.inverse.splitting import NoisePredictor

MIN_PLANE_LENGTH = 6  # below which a plane is mostly boundary
_BATCH_PIXEL_COUNT = 1 << 20  # of one call of the denoiser, which needs about 60 bytes for each


class _Pass(NamedTuple):
    sigma_factor: float  # of the input's sigma
    relaxation: float


# Fitted on synthetic cells, an MRI template and panned photographs. A pass removes only part of the noise, since
# the remainder is then nearly white in the next family of planes.
_ROW_PASS = _Pass(0.81, 0.8)
_COLUMN_PASS = _Pass(0.46, 1.14)
_SLICE_PASS = _Pass(0.23, 0.9)


def predict_plane_noise(predict_noise: NoisePredictor, volume: Array, sigma: float | Array, axis: int) -> Array:
    """Apply a predictor to the planes of `(channels, D, H, W)` across the spatial `axis`, with a `(D, H, W)` map."""
    planes = np.moveaxis(volume, axis + 1, 0)
    noise = np.empty_like(planes)
    batch_size = max(_BATCH_PIXEL_COUNT // math.prod(planes.shape[2:]), 1)
    for start in range(0, len(planes), batch_size):
        batch = slice(start, start + batch_size)
        batch_sigma = np.moveaxis(sigma, axis, 0)[batch] if isinstance(sigma, np.ndarray) else sigma
        noise[batch] = predict_noise(np.ascontiguousarray(planes[batch]), batch_sigma)
    return np.moveaxis(noise, 0, axis + 1)


def _predict_noise_of_slice_pairs(predict_noise: NoisePredictor, volume: Array, sigma: float | Array) -> Array:
    """For noise that is smooth along the first axis, at half the cost: predict it in the means of pairs of slices."""
    depth = volume.shape[1]
    means = (volume[:, ::2] + volume[:, np.minimum(np.arange(1, depth + 1, 2), depth - 1)]) / 2
    pair_noise = predict_plane_noise(predict_noise, means, sigma[::2] if isinstance(sigma, np.ndarray) else sigma, 0)
    indices = np.arange(depth)
    second_nearest = (indices // 2 + 2 * (indices % 2) - 1).clip(0, means.shape[1] - 1)
    return 0.75 * pair_noise[:, indices // 2] + 0.25 * pair_noise[:, second_nearest]


def predict_volume_noise(predict_noise: NoisePredictor, volume: Array, sigma: float | Array) -> Array:
    """Of `(channels, D, H, W)`. If an axis is shorter than `MIN_PLANE_LENGTH`, only the planes across it are used."""
    if min(volume.shape[1:]) < MIN_PLANE_LENGTH:
        return predict_plane_noise(predict_noise, volume, sigma, int(np.argmin(volume.shape[1:])))
    noise = np.zeros_like(volume)
    for axis, (sigma_factor, relaxation) in (1, _ROW_PASS), (2, _COLUMN_PASS):
        noise += relaxation * predict_plane_noise(predict_noise, volume - noise, sigma_factor * sigma, axis)
    slice_noise = _predict_noise_of_slice_pairs(predict_noise, volume - noise, _SLICE_PASS.sigma_factor * sigma)
    return noise + _SLICE_PASS.relaxation * slice_noise
