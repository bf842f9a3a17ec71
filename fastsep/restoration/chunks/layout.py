"""The division of an array into chunks with halos. It depends on the shape alone."""

import copy
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import AxisLayout, resize_spatial_axes
from fastsep._types import Array, Shape
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.denoiser.wiener import WIENER_STRIDE
from fastsep.restoration.color import COLOR_CHANNEL_COUNT

_MAX_CORE_LENGTH = {1: 1 << 21, 2: 1400, 3: 192}  # along each axis, by the number of spatial axes
_HALOS_PER_CORE = 6  # the limit on a core's length is at least this many halo widths
_ALIGNMENT = {1: WIENER_STRIDE, 2: WIENER_STRIDE, 3: 8}  # of cores and halos, by the number of spatial axes
_BATCH_PIXEL_COUNT = 1 << 17  # of a chunk of small images

type Region = tuple[slice, ...]


class Chunk(NamedTuple):
    """Slices of `(images, channels, *spatial_shape)`."""

    core: Region
    extent: Region  # the core and its halo
    core_in_extent: Region


def _split_axis(length: int, part_count: int, alignment: int) -> list[int]:
    """The boundaries of nearly equal parts."""
    return [*(round(index * length / part_count / alignment) * alignment for index in range(part_count)), length]


class ChunkLayout:
    """An array viewed as `(images, channels, *spatial_shape)`.

    A channel axis that may hold colours stays whole in each chunk; any other is merged into `images`.
    Cores and halos start on the grid of the Wiener step's blocks. The result is `scale_factors` times as long along
    each spatial axis, and `output_layout` divides it into the corresponding chunks.
    """

    def __init__(self, axes: AxisLayout, halo_width: int, scale_factors: Shape | None = None) -> None:
        spatial_ndim = len(axes.spatial_shape)
        alignment = _ALIGNMENT[spatial_ndim]
        self.axes = axes
        self.halo_widths = (round_up(halo_width, alignment),) * spatial_ndim
        self.scale_factors = scale_factors or (1,) * spatial_ndim
        channel_count = axes.channel_count if axes.channel_count == COLOR_CHANNEL_COUNT else 1
        image_count = axes.image_count // channel_count
        self.shape = (image_count, channel_count, *axes.spatial_shape)
        batch_size = max(_BATCH_PIXEL_COUNT // math.prod(axes.spatial_shape + self.scale_factors), 1)
        self.boundaries = [_split_axis(image_count, math.ceil(image_count / batch_size), 1), [0, channel_count]]
        for length, factor, width in zip(axes.spatial_shape, self.scale_factors, self.halo_widths, strict=True):
            max_length = max(_MAX_CORE_LENGTH[spatial_ndim] // factor, _HALOS_PER_CORE * width)
            self.boundaries.append(_split_axis(length, math.ceil(length / max_length), alignment))

    @property
    def output_layout(self) -> ChunkLayout:
        if max(self.scale_factors) == 1:
            return self
        factors = (1, 1, *self.scale_factors)
        scaled = copy.copy(self)
        scaled.scale_factors = (1,) * len(self.scale_factors)
        scaled.shape = tuple(np.multiply(self.shape, factors).tolist())
        scaled.axes = resize_spatial_axes(self.axes, scaled.shape[2:])
        scaled.halo_widths = tuple(np.multiply(self.halo_widths, self.scale_factors).tolist())
        scaled.boundaries = [np.multiply(*pair).tolist() for pair in zip(self.boundaries, factors, strict=True)]
        return scaled

    @property
    def chunk_indices(self) -> list[Shape]:
        return list(itertools.product(*(range(len(boundaries) - 1) for boundaries in self.boundaries)))

    def get_halo_width(self, axis: int) -> int:
        """Only a spatial axis that is split has a halo."""
        return self.halo_widths[axis - 2] if axis >= 2 and len(self.boundaries[axis]) > 2 else 0

    def get_chunk(self, chunk_index: Shape) -> Chunk:
        core = []
        extent = []
        core_in_extent = []
        for axis, index in enumerate(chunk_index):
            start, stop = self.boundaries[axis][index : index + 2]
            halo_width = self.get_halo_width(axis)
            halo_start = max(start - halo_width, 0)
            core.append(slice(start, stop))
            extent.append(slice(halo_start, min(stop + halo_width, self.shape[axis])))
            core_in_extent.append(slice(start - halo_start, stop - halo_start))
        return Chunk(tuple(core), tuple(extent), tuple(core_in_extent))

    def get_channel_indices(self, chunk: Chunk) -> Array:
        """The index along the channel axis of each of the chunk's `(images, channels)` planes."""
        images = chunk.core[0]
        plane_count = self.shape[1]
        plane_indices = np.arange(images.start * plane_count, images.stop * plane_count)
        return plane_indices.reshape(-1, plane_count) % self.axes.channel_count

    def read_region(self, array: Array, region: Region) -> Array:
        view, index = self._locate_region(array, region)
        return np.ascontiguousarray(view[index])

    def write_region(self, array: Array, region: Region, values: Array) -> None:
        view, index = self._locate_region(array, region)
        view[index] = values

    def _locate_region(self, array: Array, region: Region) -> tuple[Array, tuple[Any, ...]]:
        """A view of the array, and the region's index in it. A reshape could copy the whole array."""
        view = array.transpose(self.axes.stack_order)
        if self.shape[1] == 1:
            view = view[(slice(None),) * len(self.axes.stack_axes) + (None,)]
        batch_shape = view.shape[: -len(self.axes.spatial_axes) - 1]
        if len(batch_shape) < 2:
            return (view if batch_shape else view[None]), region
        image_indices = np.arange(region[0].start, region[0].stop)
        return view, (*np.unravel_index(image_indices, batch_shape), *region[1:])
