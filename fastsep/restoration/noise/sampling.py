"""The pixels from which the noise is estimated. They depend on the shape alone, and not on any division into chunks.

A *sample* has the shape `(channels, planes, rows, columns)`, with NaN at unknown pixels. A plane of a large image is
a mosaic of evenly spread tiles, and a signal is a plane of one row.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import AxisLayout
from fastsep._types import Array
from fastsep.restoration.arrays import InputImage
from fastsep.restoration.chunks.layout import Chunk
from fastsep.restoration.planes import Planes, read_planes

_TILE_LENGTH = 32
_JPEG_BLOCK_LENGTH = 8
_MIN_SHIFTED_LENGTH = 100  # of an axis whose tiles straddle JPEG's blocks, in which the noise is quantised
_PIXEL_COUNT = 3 << 16  # of a channel
_TOTAL_PIXEL_COUNT = 3 << 17
_MIN_PIXEL_COUNT = 1 << 12  # of a channel
_MAX_CHANNEL_COUNT = 512  # more are the frames of a stack, and share one model
_MIN_PLANE_COUNT = 16


class SamplePart(NamedTuple):
    """The part of a sample that lies in one chunk."""

    region: tuple[slice, ...]
    values: Array


class SamplePlan(NamedTuple):
    """The sample is the Cartesian product of ascending indices along each axis."""

    axes: AxisLayout
    indices: tuple[Array, ...]  # in the order of `axes.stack_order`
    channel_count: int  # 1 if all channels share one model

    def _arrange_sample(self, stack: Array) -> Array:
        plane_shape = stack.shape[-2:] if len(self.axes.spatial_axes) > 1 else (1, stack.shape[-1])
        channels = stack.reshape(-1, self.channel_count, *stack.shape[1:]).swapaxes(0, 1)
        return channels.reshape(self.channel_count, -1, *plane_shape)

    def _get_stack_indices(self) -> list[Array]:
        """The indices along each axis of `axes.stack_shape`."""
        stack_ndim = len(self.axes.stack_axes)
        image_indices = np.zeros(1, int)
        for axis, indices in zip(self.axes.stack_axes, self.indices[:stack_ndim], strict=True):
            image_indices = np.add.outer(image_indices * self.axes.shape[axis], indices).ravel()
        return [image_indices, *self.indices[stack_ndim:]]

    def read_sample(self, source: InputImage) -> Array:
        """Of NumPy or Dask arrays, of which nothing else is read."""
        blocks = [
            np.asarray(_take_product(array.transpose(self.axes.stack_order), self.indices))
            for array in (source.data, *source.masks)
        ]
        values = read_planes(*blocks).mark_unknown()
        return self._arrange_sample(values.reshape(-1, *values.shape[len(self.axes.stack_axes) :]))

    def sample_chunk(self, chunk: Chunk, planes: Planes) -> SamplePart:
        """`planes` holds the chunk's core."""
        channel_count = planes.values.shape[1]
        core = [slice(chunk.core[0].start * channel_count, chunk.core[0].stop * channel_count), *chunk.core[2:]]
        region = []
        local_indices = []
        for indices, bounds in zip(self._get_stack_indices(), core, strict=True):
            region.append(slice(*np.searchsorted(indices, [bounds.start, bounds.stop])))
            local_indices.append(indices[region[-1]] - bounds.start)
        stack = planes.mark_unknown().reshape(-1, *planes.values.shape[2:])
        return SamplePart(tuple(region), np.array(_take_product(stack, local_indices)))

    def merge_parts(self, parts: Sequence[SamplePart]) -> Array:
        stack = np.empty([len(indices) for indices in self._get_stack_indices()], parts[0].values.dtype)
        for part in parts:
            stack[part.region] = part.values
        return self._arrange_sample(stack)


def _take_product(array: Any, indices: Sequence[Array]) -> Any:
    """`array[np.ix_(*indices)]`, also for Dask. The most selective axis comes first, which bounds the memory."""
    for axis in sorted(range(array.ndim), key=lambda axis: len(indices[axis]) / array.shape[axis]):
        selected = indices[axis]
        is_range = len(selected) and selected[-1] - selected[0] < len(selected)
        array = array[(slice(None),) * axis + (slice(selected[0], selected[-1] + 1) if is_range else selected,)]
    return array


def _spread_indices(length: int, count: int) -> Array:
    """The centres of `count` equal intervals."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


def _spread_tiles(length: int, max_count: int) -> Array:
    """The indices of evenly spread tiles: at most `max_count`, or one tile."""
    shift = _JPEG_BLOCK_LENGTH // 2 if length >= _MIN_SHIFTED_LENGTH else 0
    if length - shift <= max(max_count, _TILE_LENGTH):
        return np.arange(shift, length)
    tile_indices = _spread_indices((length - shift) // _TILE_LENGTH, max(max_count // _TILE_LENGTH, 1))
    return (shift + _TILE_LENGTH * tile_indices[:, None] + np.arange(_TILE_LENGTH)).ravel()


@lru_cache(maxsize=16)
def plan_sample(axes: AxisLayout) -> SamplePlan:
    channel_count = axes.channel_count if axes.channel_count <= _MAX_CHANNEL_COUNT else 1
    pixel_count = min(max(_TOTAL_PIXEL_COUNT // channel_count, _MIN_PIXEL_COUNT), _PIXEL_COUNT)
    plane_axes = axes.spatial_axes[-2:]
    plane_area = math.prod(axes.shape[axis] for axis in plane_axes)
    plane_count = max(pixel_count // plane_area, min(_MIN_PLANE_COUNT, pixel_count // _MIN_PIXEL_COUNT))
    indices = {}
    for axis in axes.stack_order[: -len(plane_axes)]:
        if axis == axes.channel_axis and channel_count > 1:
            indices[axis] = np.arange(channel_count)
            continue
        count = min(axes.shape[axis], plane_count)
        indices[axis] = _spread_indices(axes.shape[axis], count)
        plane_count //= count
        pixel_count //= count
    if len(plane_axes) == 2:
        row_count = max(math.isqrt(pixel_count), pixel_count // axes.shape[plane_axes[1]])
        indices[plane_axes[0]] = _spread_tiles(axes.shape[plane_axes[0]], row_count)
        pixel_count //= len(indices[plane_axes[0]])
    indices[plane_axes[-1]] = _spread_tiles(axes.shape[plane_axes[-1]], pixel_count)
    return SamplePlan(axes, tuple(indices[axis] for axis in axes.stack_order), channel_count)
