"""The smoothness prior: interpolation that minimises the squared Laplacian."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.linalg.biharmonic import interpolate_biharmonic
from fastsep.backends.cpu.transforms.lowpass import smooth_normalized
from fastsep.restoration.chunks.statistics import PlaneStatistics
from fastsep.restoration.outliers import compute_robust_range
from fastsep.restoration.planes import Planes
from fastsep.restoration.priors.protocol import PriorInputs

_SMOOTHING_WEIGHTS = (40.0, 0.3)  # Tikhonov weights; the first applies where the second finds no known pixel


class Normalization(NamedTuple):
    """The map of each image of a chunk to zero median and a largest magnitude of one."""

    offset: Array  # for each plane
    scale: Array  # for each image

    def denormalize_values(self, values: Array) -> Array:
        """In place."""
        values *= self.scale
        values += self.offset
        return values


def center_planes(planes: Planes, statistics: PlaneStatistics) -> tuple[Planes, Array]:
    """The planes less an offset, and that offset: the median, or the whole plane's mean if no pixel is known."""
    assert planes.known is not None
    offset = planes.broadcast_per_plane(
        np.where(planes.known.any(planes.spatial_axes), compute_robust_range(planes).median, statistics.mean)
    )
    values = planes.values - offset
    values *= planes.known
    return Planes(values, planes.known), offset


def normalize_planes(planes: Planes, statistics: PlaneStatistics) -> tuple[Planes, Normalization]:
    (values, known), offset = center_planes(planes, statistics)
    axes = (1, *planes.spatial_axes)
    scale = np.maximum(values.max(axes, keepdims=True), -values.min(axes, keepdims=True))
    values /= np.where(scale > 0, scale, 1)
    return Planes(values, known), Normalization(offset, scale)


def interpolate_holes(planes: Planes) -> Array:
    """Minimise each normalised plane's squared Laplacian over its holes, starting from normalised convolutions."""
    assert planes.known is not None
    stack = planes.values.reshape(-1, *planes.values.shape[2:])
    known = planes.known.reshape(stack.shape)
    weights = known.astype(stack.dtype)
    estimate = np.zeros((), stack.dtype)
    for smoothing_weight in _SMOOTHING_WEIGHTS:
        estimate = smooth_normalized(stack, weights, smoothing_weight, estimate, 1e-3)
    estimate *= ~known
    estimate += stack
    interpolate_biharmonic(estimate, known)
    return estimate.reshape(planes.values.shape)


class BiharmonicPrior:
    ndim = 2
    halo_width = 64

    def estimate_parameters(self, inputs: PriorInputs) -> PlaneStatistics:
        assert inputs.statistics is not None
        return inputs.statistics

    def inpaint_chunk(self, planes: Planes, parameters: PlaneStatistics) -> Array:
        normalized, normalization = normalize_planes(planes, parameters)
        return normalization.denormalize_values(interpolate_holes(normalized))
