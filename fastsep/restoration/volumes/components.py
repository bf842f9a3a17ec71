"""Denoising the principal components of slices that are mixtures of a few images, as spectral bands are."""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.inverse.splitting import NoisePredictor
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.volumes.orthogonal_planes import predict_plane_noise

_EDGE_MARGIN = 1.05  # over the largest variance that noise alone gives a component
_TRANSIENT_WINDOW_LENGTHS = (1, 3, 7)
_MIN_TRANSIENT_SCORE = 5.0  # in standard deviations of a window's mean


class Components(NamedTuple):
    variances: Array  # ascending
    basis: Array  # (D, D), with a component in each column


def compute_components(slices: Array) -> Components:
    """Of `(D, H, W)`."""
    variances, basis = np.linalg.eigh(np.atleast_2d(np.cov(slices.reshape(len(slices), -1), bias=True)))
    return Components(variances, basis.astype(slices.dtype))


def _extract_transients(residual: Array) -> Array:
    """The parts of a `(channels, D, H, W)` residual that are too strong for unit noise, such as a brief flash."""
    transients = np.zeros_like(residual)
    for length in _TRANSIENT_WINDOW_LENGTHS:
        means = average_locally(residual - transients, length, "constant")
        is_significant = np.abs(means) > _MIN_TRANSIENT_SCORE / length
        if is_significant.any():
            is_near = average_locally(is_significant.astype(residual.dtype), length, "constant") > 0.5 / length**2
            transients += is_near * average_locally(residual - transients, length // 2 | 1)
    return transients


def denoise_components(predict_noise: NoisePredictor, volume: Array) -> Array:
    """Denoise `(channels, D, H, W)` with unit noise, as luminance and chrominances if there are three channels.

    Each channel keeps the components whose variance exceeds the edge of the Marchenko-Pastur distribution.
    """
    _, depth, height, width = volume.shape
    means = volume.mean(axis=(2, 3), keepdims=True)
    estimate = np.empty_like(volume)
    for channel, slices in enumerate(volume - means):
        variances, basis = compute_components(slices)
        basis = basis[:, variances > _EDGE_MARGIN * (1 + math.sqrt(depth / (height * width))) ** 2]
        components = np.tensordot(basis.T, slices, 1)[None]
        components -= predict_plane_noise(predict_noise, components, 1.0, 0)
        estimate[channel] = means[channel] + np.tensordot(basis, components[0], 1)
    return estimate + _extract_transients(volume - estimate)
