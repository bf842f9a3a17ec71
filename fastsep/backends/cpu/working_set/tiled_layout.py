"""One flat buffer that holds many images with margins, divided into tiles.

The atom of the code at `p` covers the buffer from `p` to `p + size`, so pixel `i` lies at
`i + size // 2`. The margins hold zeros, or with wrapping the image's periodic extension, so
reading an atom's patch needs no test for the edge.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import CONSTANT, WRAP
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.shapes import as_volume, divide_up, round_up
from fastsep.backends.cpu.convolution.cascade import BLOCK_ROWS
from fastsep.backends.cpu.convolution.microkernel import SLACK_ROWS
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE, allocate_aligned, as_kernel_input, compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_DEFAULT_TILE_SHAPES = {1: (1, 1, 1024), 2: (1, 64, 64), 3: (24, 24, 32)}  # by dimension, unless the filters are larger

TILE = np.dtype(
    [
        ("image_index", np.int64),
        ("image_depth", np.int64),
        ("image_height", np.int64),
        ("image_width", np.int64),
        ("z", np.int64),  # the tile's corner in its image
        ("y", np.int64),
        ("x", np.int64),
        ("depth", np.int64),
        ("height", np.int64),
        ("width", np.int64),
        ("offset", np.int64),  # in the buffer, of the atom at the corner
        ("channel_count", np.int64),
        ("channel_stride", np.int64),
        ("plane_stride", np.int64),
        ("row_stride", np.int64),
        ("folding_index", np.int64),  # into the layout's `foldings`
        ("priority", np.int64),  # of two neighbours, the one with the lower value is swept first
    ],
    align=True,
)


class TileLookup(NamedTuple):
    """Finds the tile of a position. An image's tiles are consecutive, in C order."""

    tile_shape: Shape  # of all tiles but the last along an axis
    tile_counts: Array  # (images, 3)
    first_tiles: Array  # (images + 1,)
    first_pixels: Array  # (images + 1,), in the concatenation of the flattened images


class _ImageTiling(NamedTuple):
    tiles: Array
    neighbors: Array
    tile_counts: list[int]
    buffer_length: int


def _compute_tile_edges(length: int, tile_length: int, atom_length: int) -> Array:
    """No tile is narrower than an atom, so only adjacent tiles interact."""
    last_start = max(length - max(atom_length, tile_length // 4), 0)
    return np.append(np.arange(0, last_start + 1, tile_length), length)


class TiledLayout:
    """The geometry alone. `neighbors` lists, for each tile, itself and the tiles that touch it.

    `shapes` are spatial. With a `channel_count`, each image has that many channels, one after the other.
    With a `block_shape`, the tiles are multiples of it.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        size: Shape,
        wrap: bool,
        dtype: np.dtype,
        channel_count: int | None = None,
        block_shape: Shape | None = None,
    ) -> None:
        self.channel_count = channel_count
        self.shapes = shapes
        self.size = as_volume(size)
        self.wrap = wrap
        self.dtype = dtype
        self._line_length = CACHE_LINE // dtype.itemsize
        self._atom_shape = (*self.size[:2], round_up(self.size[2], self._line_length))
        alignments = 1, BLOCK_ROWS, self._line_length
        self._tile_shape = tuple(
            max(length, round_up(atom_length, alignment)) if length > 1 else 1
            for length, atom_length, alignment in zip(
                _DEFAULT_TILE_SHAPES[len(size)], self._atom_shape, alignments, strict=True
            )
        )
        if block_shape is not None:
            self._tile_shape = tuple(
                max(round(length / block_length), divide_up(atom_length, block_length)) * block_length
                for length, atom_length, block_length in zip(
                    _DEFAULT_TILE_SHAPES[len(size)], self._atom_shape, as_volume(block_shape), strict=True
                )
            )
        self.foldings = sorted({self._get_folding(shape) for shape in shapes})

        tilings_by_shape = {shape: self._tile_image(shape) for shape in set(shapes)}
        tilings = [tilings_by_shape[shape] for shape in shapes]
        image_offsets = np.cumsum([0, *(tiling.buffer_length for tiling in tilings)])
        self._image_stride = tilings[0].buffer_length
        self.buffer_length = int(image_offsets[-1]) + SLACK_ROWS * self._line_length
        self.index = TileLookup(
            tile_shape=self._tile_shape,
            tile_counts=np.array([tiling.tile_counts for tiling in tilings]),
            first_tiles=np.cumsum([0, *(len(tiling.tiles) for tiling in tilings)]),
            first_pixels=np.cumsum([0, *map(math.prod, shapes)]),
        )
        self.pixel_count = int(self.index.first_pixels[-1])

        image_indices = np.repeat(np.arange(len(shapes)), np.diff(self.index.first_tiles))
        self.tiles = np.concatenate([tiling.tiles for tiling in tilings], dtype=TILE)
        self.tiles["image_index"] = image_indices
        self.tiles["offset"] += image_offsets[image_indices]
        self.neighbors = np.concatenate([tiling.neighbors for tiling in tilings])
        self.neighbors += self.index.first_tiles[image_indices, None]
        self.max_tile_shape = tuple(int(self.tiles[name].max()) for name in ("depth", "height", "width"))

    def _get_folding(self, shape: Shape) -> Shape:
        """With wrapping, an atom longer than the image folds onto itself with this period."""
        return tuple(map(min, as_volume(shape), self.size, strict=True)) if self.wrap else self.size

    def _tile_image(self, shape: Shape) -> _ImageTiling:
        volume = as_volume(shape)
        # A wrapped copy of an atom may overhang the part that is read by one more filter length.
        overhang = [taps - 1 if self.wrap else 0 for taps in self.size]
        overhang[2] = round_up(overhang[2], self._line_length)
        padded_shape = [volume[axis] + self._atom_shape[axis] - 1 + 2 * overhang[axis] for axis in range(3)]
        row_stride = compute_row_pitch(padded_shape[2] + self._line_length, self.dtype)
        plane_stride = (padded_shape[1] | 1) * row_stride

        edges = [_compute_tile_edges(volume[axis], self._tile_shape[axis], self._atom_shape[axis]) for axis in range(3)]
        tile_counts = [len(axis_edges) - 1 for axis_edges in edges]
        grid_indices = np.indices(tile_counts).reshape(3, -1)
        tiles = np.empty(grid_indices.shape[1], TILE)
        for axis, (corner_field, length_field) in enumerate([("z", "depth"), ("y", "height"), ("x", "width")]):
            tiles[f"image_{length_field}"] = volume[axis]
            tiles[corner_field] = edges[axis][grid_indices[axis]]
            tiles[length_field] = np.diff(edges[axis])[grid_indices[axis]]
        tiles["plane_stride"] = plane_stride
        tiles["row_stride"] = row_stride
        tiles["offset"] = (tiles["z"] + overhang[0]) * plane_stride + (tiles["y"] + overhang[1]) * row_stride
        tiles["offset"] += tiles["x"] + overhang[2]
        tiles["folding_index"] = self.foldings.index(self._get_folding(shape))
        # Tiles whose indices are odd along the same axes do not touch, so they need not wait for each other.
        tiles["priority"] = (4, 2, 1) @ (grid_indices % 2) * len(tiles) + np.arange(len(tiles))

        directions = np.array([(0, 0, *step)[-3:] for step in itertools.product((-1, 0, 1), repeat=len(shape))])
        neighbor_indices = tuple(grid_indices[:, :, None] + directions.T[:, None, :])
        neighbors = np.ravel_multi_index(neighbor_indices, tile_counts, mode="wrap" if self.wrap else "clip")
        slack = SLACK_ROWS * row_stride if len(shape) > 1 else 0
        channel_stride = padded_shape[0] * plane_stride + slack
        tiles["channel_count"] = self.channel_count or 1
        tiles["channel_stride"] = channel_stride
        return _ImageTiling(tiles, np.asarray(neighbors), tile_counts, (self.channel_count or 1) * channel_stride)

    def allocate_buffers(self, buffer_count: int) -> Array:
        return allocate_aligned((buffer_count, self.buffer_length), self.dtype, hot=True)

    def copy_images(self, images: Sequence[Array] | Array, buffer: Array) -> None:
        """Fill `buffer` with a stack or a list of images, and their margins."""
        stacks = [images] if isinstance(images, np.ndarray) else [image[None] for image in images]
        mode = WRAP if self.wrap else CONSTANT
        first_image = 0
        for stack in stacks:
            tiles = self.tiles[self.index.first_tiles[first_image] : self.index.first_tiles[first_image + len(stack)]]
            pixels = as_kernel_input(stack, self.dtype)
            run_kernel(
                _copy_tiles, len(tiles), 8 * stack.size, ScratchSize(self.dtype), tiles, pixels, self.size, mode, buffer
            )
            first_image += len(stack)

    def view_image(self, buffer: Array, image_index: int) -> Array:
        return self._view_images(buffer, image_index, 1)[0]

    def view_stack(self, buffer: Array) -> Array:
        """All images, which must have one shape."""
        return self._view_images(buffer, 0, len(self.shapes))

    def _view_images(self, buffer: Array, first_image: int, image_count: int) -> Array:
        tile = self.tiles[self.index.first_tiles[first_image]]
        shape = self.shapes[first_image]
        strides = int(tile["plane_stride"]), int(tile["row_stride"]), 1
        offset = int(tile["offset"]) + sum(
            stride * (taps // 2) for stride, taps in zip(strides, self.size, strict=True)
        )
        view_strides = strides[-len(shape) :]
        if self.channel_count is not None:
            shape = self.channel_count, *shape
            view_strides = int(tile["channel_stride"]), *view_strides
        byte_strides = [stride * buffer.itemsize for stride in (self._image_stride, *view_strides)]
        return np.ndarray((image_count, *shape), buffer.dtype, buffer.data, offset * buffer.itemsize, byte_strides)


get_tiled_layout = cache_results(max_bytes=1 << 24, max_entries=16)(TiledLayout)


@compile_kernel
def _copy_tiles(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    tiles: Array,
    stack: Array,
    size: Shape,
    mode: int,
    buffer: Array,
) -> None:
    for tile_index in claim_tasks(queue):
        tile = tiles[tile_index]
        image_shape = tile.image_depth, tile.image_height, tile.image_width
        corner = tile.z - size[0] // 2, tile.y - size[1] // 2, tile.x - size[2] // 2
        box = (  # the last tile along an axis copies the margin too
            tile.depth + (size[0] - 1) * (tile.z + tile.depth == tile.image_depth),
            tile.height + (size[1] - 1) * (tile.y + tile.height == tile.image_height),
            tile.width + (size[2] - 1) * (tile.x + tile.width == tile.image_width),
        )
        first_channel = (tile.image_index - tiles[0].image_index) * tile.channel_count
        for channel in range(tile.channel_count):
            source_offset = (first_channel + channel) * tile.image_depth * tile.image_height * tile.image_width
            layout = BoxLayout(tile.offset + channel * tile.channel_stride, tile.plane_stride, tile.row_stride)
            copy_padded_box(stack, source_offset, image_shape, mode, corner, box, buffer, layout)
