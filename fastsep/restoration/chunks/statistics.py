"""The statistics of each plane, computed chunk by chunk."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.chunks.layout import ChunkLayout
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.planes import Planes, compute_safe_scale

_MAX_CONSTANT_DISTANCE = 15  # of a constant chunk from the mean, in pairs of standard deviations


class PlaneStatistics(NamedTuple):
    """Of the known pixels, as float64 arrays of shape `(images, channels)`. A plane without any has zeros."""

    known_fraction: Array  # of the pixels of the whole plane
    mean: Array
    deviation: Array

    def pool_deviation(self, *, include_means: bool = False) -> Array:
        """The `(images, 1)` root mean square over the channels, optionally with the deviation of their means."""
        terms = (
            [self.deviation, self.mean - self.mean.mean(axis=1, keepdims=True)] if include_means else [self.deviation]
        )
        return np.hypot.reduce(np.hstack(terms) / math.sqrt(self.mean.shape[1]), axis=1, keepdims=True)


def compute_plane_statistics(planes: Planes, layout: ChunkLayout) -> PlaneStatistics:
    """Of the core of one chunk, without its outliers."""
    planes = exclude_outliers(planes)
    values = planes.values.reshape(*planes.values.shape[:2], -1)
    if (scale := compute_safe_scale(values)) != 1:
        values = values * scale
    if planes.known is None:
        counts = np.full(values.shape[:2], values.shape[2])
        origin = values[..., :1]
        offsets = values - origin
    else:
        known = planes.known.reshape(values.shape)
        counts = np.array([[np.count_nonzero(plane) for plane in image] for image in known])
        origin = np.take_along_axis(values, known.argmax(axis=2, keepdims=True), 2)
        offsets = (values - origin) * known
    # Offsets from a known pixel keep the precision beside a large mean, and the mean of a constant exact.
    offsets = offsets.astype(float, copy=False)
    mean_offset = offsets.sum(axis=2) / np.maximum(counts, 1)
    variance = np.einsum("icp,icp->ic", offsets, offsets) / np.maximum(counts, 1) - mean_offset**2
    known_fraction = counts / math.prod(layout.axes.spatial_shape)
    return PlaneStatistics(
        known_fraction, (origin[..., 0] + mean_offset) / scale, np.sqrt(np.maximum(variance, 0)) / scale
    )


def merge_plane_statistics(parts: Sequence[PlaneStatistics], layout: ChunkLayout) -> PlaneStatistics:
    """Merge the statistics of all chunks, which come in the order of `layout.chunk_indices`."""
    if len(parts) == 1:
        return parts[0]
    known_fraction, mean, deviation = np.zeros((3, *layout.shape[:2]))
    image_slices = [layout.get_chunk(chunk_index).core[0] for chunk_index in layout.chunk_indices]
    # A chunk of nothing but a no-data value cannot tell that it is one. So constant chunks are merged last,
    # and only if they are near the others.
    for merges_constant in False, True:
        for images, part in zip(image_slices, parts, strict=True):
            half_difference = part.mean / 2 - mean[images] / 2  # halved, so that it cannot overflow
            is_near = (np.abs(half_difference) / _MAX_CONSTANT_DISTANCE <= deviation[images]) | (deviation[images] == 0)
            is_merged = (part.deviation == 0) & is_near if merges_constant else part.deviation > 0
            part_fraction = part.known_fraction * is_merged
            known_fraction[images] += part_fraction
            weight = part_fraction / np.where(part_fraction > 0, known_fraction[images], 1)
            within_parts = np.hypot(np.sqrt(1 - weight) * deviation[images], np.sqrt(weight) * part.deviation)
            deviation[images] = np.hypot(within_parts, 2 * np.sqrt(weight * (1 - weight)) * half_difference)
            mean[images] = (1 - weight) * mean[images] + weight * part.mean
    return PlaneStatistics(known_fraction, mean, deviation)
