"""The repair of stripes and hot pixels, which precedes the denoising."""

import numpy as np

from fastsep._types import Array
from fastsep.restoration.constant_regions import find_constant_regions
from fastsep.restoration.noise.hot_pixels import MIN_PLANE_LENGTH, find_hot_pixels
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.stripes import estimate_row_offsets
from fastsep.restoration.planes import Planes, compute_safe_scale, select_pixels


def _repair_planes(planes: Array, noise: Noise, is_constant: Array | bool) -> None:
    """In place, for `(planes, rows, columns)` of one channel with NaN, at a safe scale."""
    for view, sigma in (planes, noise.row_sigma), (planes.mT, noise.column_sigma):
        if sigma:
            offsets = estimate_row_offsets(view, np.full((1, 1, 1), sigma))
            np.subtract(
                planes, offsets if view is planes else offsets.mT, out=planes, where=np.logical_not(is_constant)
            )
    if noise.hot_fraction and min(planes.shape[1:]) >= MIN_PLANE_LENGTH:
        hot_pixels = find_hot_pixels(planes, noise)
        planes[hot_pixels.indices] = hot_pixels.replacements


def repair_defects(planes: Planes, noise: Noise, channel_indices: Array) -> Planes:
    """`channel_indices` gives the channel of `noise` for each of the `(images, channels)` planes."""
    if not noise.has_defects:
        return planes
    scale = compute_safe_scale(planes.values)
    values = planes.mark_unknown() * scale
    is_constant = find_constant_regions(planes)
    stack_shape = (-1, *values.shape[-2:])
    for index in np.ndindex(channel_indices.shape):
        _repair_planes(
            values[index].reshape(stack_shape),
            noise.select_channel(int(channel_indices[index]), scale),
            False if is_constant is None else is_constant[index].reshape(stack_shape),
        )
    values /= scale
    return Planes(values if planes.known is None else select_pixels(planes.known, values), planes.known)
