"""The pixels of a chunk, with the mask of those that are known."""

import math
import sys
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep._types import Array

_MAX_EXPONENT = 40  # binary; within this range of magnitudes, squares and their sums are normal float32 numbers


def select_pixels(mask: Array, selected: Array, others: Array | None = None) -> Array:
    """`np.where(mask, selected, others or 0)` for one dtype. Integer arithmetic is faster where a mask is irregular."""
    if selected.itemsize > 8:
        return np.where(mask, selected, 0 if others is None else others)
    bits = np.dtype(f"u{selected.itemsize}")
    result = selected.view(bits) * mask
    if others is not None:
        result |= others.view(bits) * ~mask
    return result.view(selected.dtype)


class Planes(NamedTuple):
    """`(images, channels, *spatial_shape)` values. Unknown pixels hold zero; `known` is None if there are none."""

    values: Array
    known: Array | None = None

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        return tuple(range(2, self.values.ndim))

    def broadcast_per_plane(self, per_plane: Array) -> Array:
        """An `(images, channels or 1)` array in the dtype of the values, shaped to broadcast against them."""
        return per_plane.reshape(per_plane.shape + (1,) * (self.values.ndim - 2)).astype(self.values.dtype)

    def select_images(self, index: Array, channel_count: int) -> Planes:
        """Some images, with their planes regrouped into images of `channel_count` channels."""
        shape = (-1, channel_count, *self.values.shape[2:])
        known = None if self.known is None else self.known[index].reshape(shape)
        return Planes(self.values[index].reshape(shape), known)

    def mark_unknown(self) -> Array:
        """The values with NaN at the unknown pixels; not a copy if there are none."""
        return self.values if self.known is None else np.where(self.known, self.values, np.nan)

    def exclude_pixels(self, excluded: Array) -> Planes:
        """These planes with more pixels unknown."""
        known = ~excluded if self.known is None else self.known & ~excluded
        return Planes(select_pixels(known, self.values), known)


def compute_safe_scale(values: Array) -> float:
    """A power of two that brings extreme magnitudes into a safe range; 1 for ordinary ones."""
    _, exponent = math.frexp(max(values.max(), -values.min()))
    safe_exponent = min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    return 2.0 ** min(safe_exponent - exponent, sys.float_info.max_exp - 1)


def find_nearest_known(known: Array) -> tuple[Array, ...]:
    """For each pixel of one plane, the index of the nearest known pixel."""
    with LoadingGuard():
        from scipy.ndimage import distance_transform_edt

    return tuple(distance_transform_edt(~known, return_distances=False, return_indices=True))


def get_compute_dtype(image: Array) -> np.dtype:
    """float64 for float64, and for integers that float32 would round; else float32."""
    return np.dtype(float) if image.dtype.kind in "iu" and image.itemsize > 2 else _checks.get_working_dtype(image)


def read_planes(block: Array, *masks: Array) -> Planes:
    """A pixel is unknown if it is NaN or non-zero in any mask. The values may share memory with `block`."""
    planes = Planes(block.astype(get_compute_dtype(block), copy=False))
    unknown = None
    for mask in masks:
        is_masked = mask if mask.dtype == bool else _checks.as_non_negative_array(mask, "mask") != 0
        unknown = is_masked if unknown is None else unknown | is_masked
    if unknown is not None and unknown.any():
        planes = planes.exclude_pixels(unknown)
    if block.dtype.kind == "f" and not np.isfinite(planes.values).all():
        if np.isinf(planes.values).any():
            raise ValueError("image holds infinity; mark unknown pixels with NaN or a mask")
        planes = planes.exclude_pixels(np.isnan(planes.values))
    return planes
