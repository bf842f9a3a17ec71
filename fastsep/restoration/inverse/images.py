"""The images of a chunk, one at a time and in safe units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.color import find_color_images
from fastsep.restoration.local_filters import fill_unknown
from fastsep.restoration.outliers import compute_robust_range
from fastsep.restoration.planes import Planes, compute_safe_scale


class CenteredImage(NamedTuple):
    """Three colours or one other channel, as `scale * pixels - offset`. Unknown pixels are interpolated."""

    region: tuple[slice, slice]  # in the chunk's images and channels
    planes: Planes
    scale: float
    offset: Array

    def restore_units(self, values: Array) -> Array:
        """Infinite where the result exceeds the range of the dtype."""
        with np.errstate(over="ignore"):
            return (values + self.offset) / self.scale


def _center_image(planes: Planes, index: tuple[slice, slice]) -> CenteredImage:
    known = None if planes.known is None or planes.known[index].all() else planes.known[index]
    scale = compute_safe_scale(planes.values[index])
    scaled = Planes(planes.values[index] * scale, known)
    offset = scaled.broadcast_per_plane(compute_robust_range(scaled).median)
    centered = scaled.values - offset
    return CenteredImage(
        index, Planes(centered if known is None else fill_unknown(centered, known), known), scale, offset
    )


def iterate_centered_images(planes: Planes) -> Iterator[CenteredImage]:
    image_count, channel_count = planes.values.shape[:2]
    is_joint = np.ones(image_count, bool)
    if channel_count > 1:
        is_joint = find_color_images(Planes(planes.values * compute_safe_scale(planes.values), planes.known))
    for image_index in range(image_count):
        group_size = channel_count if is_joint[image_index] else 1
        for channel in range(0, channel_count, group_size):
            yield _center_image(planes, (slice(image_index, image_index + 1), slice(channel, channel + group_size)))
