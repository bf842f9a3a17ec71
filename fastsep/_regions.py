"""Boxes in an array: reading an index, adding margins, and dividing an array into chunks."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsep._axes import AxisLayout, ImageAxes
from fastsep._types import Shape

# A slice for each axis, with a start, a stop and no step. On a periodic axis it may extend beyond the array.
type Region = tuple[slice, ...]


def get_whole_region(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def get_region_shape(region: Region) -> Shape:
    return tuple(interval.stop - interval.start for interval in region)


def locate_region(inner: Region, outer: Region) -> Region:
    """`inner` as an index into the block that `outer` selects."""
    return tuple(
        slice(part.start - whole.start, part.stop - whole.start) for part, whole in zip(inner, outer, strict=True)
    )


def expand_index(index: Any, ndim: int, name: str) -> list[Any]:
    """An entry for each axis: an ellipsis and missing trailing entries become whole slices."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipsis_axis = next((axis for axis, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    del entries[ellipsis_axis : ellipsis_axis + 1]
    if len(entries) > ndim:
        raise IndexError(f"{name} has {len(entries)} entries, but there are {ndim} axes")
    entries[ellipsis_axis:ellipsis_axis] = [slice(None)] * (ndim - len(entries))
    return entries


def resolve_index_entry(entry: Any, length: int, name: str) -> range:
    """The one or more indices that a slice or an integer selects on an axis of this `length`."""
    if isinstance(entry, slice):
        if not (indices := range(length)[entry]):
            raise IndexError(f"{name} holds {entry}, which selects nothing on an axis of length {length}")
        return indices
    if isinstance(entry, bool) or not hasattr(entry, "__index__") or np.ndim(entry) > 0:
        raise TypeError(f"{name} takes slices and integers on the image's axes, not {type(entry).__name__}")
    index = operator.index(entry)
    if not -length <= index < length:
        raise IndexError(f"{name} holds {index}, which is out of range for an axis of length {length}")
    return range(index % length, index % length + 1)


def spread_over_axes(spatial_values: Sequence[int], axes: AxisLayout) -> Shape:
    """A value for each axis: these on the spatial axes, and zero on the others."""
    values = dict(zip(axes.spatial_axes, spatial_values, strict=True))
    return tuple(values.get(axis, 0) for axis in range(len(axes.shape)))


def compute_margins(size: Shape, axes: AxisLayout) -> Shape:
    """For each axis, how far a filter of this `size` extends from its origin."""
    return spread_over_axes([taps // 2 for taps in size], axes)


def convert_to_map_region(image_region: Region, axes: ImageAxes) -> Region:
    return tuple(interval for axis, interval in enumerate(image_region) if axis != axes.bank_channel_axis)


def convert_to_image_region(map_region: Region, axes: ImageAxes, channels: slice | None = None) -> Region:
    """If the filters span the channels, the region gets the interval `channels` of them, by default all."""
    if (axis := axes.bank_channel_axis) is None:
        return map_region
    return *map_region[:axis], channels or slice(0, axes.image.channel_count), *map_region[axis:]


def dilate_region(region: Region, margins: Shape, shape: Shape, *, is_periodic: bool = False) -> Region:
    """The region with a margin on each side, clipped to `shape`.

    If `is_periodic`, an interval is not clipped; one that would overlap itself becomes the whole axis.
    """
    intervals = []
    for interval, margin, length in zip(region, margins, shape, strict=True):
        start = interval.start - margin
        stop = interval.stop + margin
        if not is_periodic or stop - start >= length:
            start = 0 if is_periodic else max(start, 0)
            stop = length if is_periodic else min(stop, length)
        intervals.append(slice(start, stop))
    return tuple(intervals)


def choose_chunk_shape(axes: AxisLayout, max_size: int, min_lengths: Shape) -> Shape:
    """A nearly cubic chunk of at most `max_size` values, unless `min_lengths`, one for each axis, require more.

    The spatial axes are filled first, so that a stack of small images is divided only between images.
    """
    lengths = [min(max(min_length, 1), length) for min_length, length in zip(min_lengths, axes.shape, strict=True)]
    spatial_axes = sorted(axes.spatial_axes, key=lambda axis: axes.shape[axis])
    for index, axis in enumerate(spatial_axes):
        open_axes = spatial_axes[index:]
        closed_size = math.prod(length for other, length in enumerate(lengths) if other not in open_axes)
        side = int((max_size / closed_size) ** (1 / len(open_axes)) + 1e-6)
        lengths[axis] = min(max(side, lengths[axis]), axes.shape[axis])
    for axis in reversed(axes.stack_axes):
        lengths[axis] = min(lengths[axis] * max(max_size // math.prod(lengths), 1), axes.shape[axis])
    return tuple(lengths)


def split_axis(length: int, max_length: int) -> list[slice]:
    """The fewest intervals of at most `max_length`, with nearly equal lengths."""
    count = math.ceil(length / max_length)
    return [slice(index * length // count, (index + 1) * length // count) for index in range(count)]
