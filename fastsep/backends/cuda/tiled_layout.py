"""Cuts images into tiles, and orders the tiles so that successive ones do not wait for each other."""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cuda.kernels.tile_correlation import MAX_TILE_FILTER_SIDE, TILE_SIDE
from fastsep.backends.cuda.kernels.tiles import MAX_IMAGE_PIXELS, Tile, Tiling, make_key
from fastsep.backends.cuda.runtime import Runtime, upload_array


class _AxisTiles(NamedTuple):
    """The tiles along one axis. Those of one color do not overlap, except across a periodic edge."""

    starts: Array
    lengths: Array
    colors: Array
    neighbors: Array  # (count, n)


def _cut_axis(length: int, taps: int, wraps: bool) -> _AxisTiles:
    max_side = min(TILE_SIDE, length - taps + 1) if wraps else TILE_SIDE  # a patch must not overlap itself
    count = -(-length // max_side)
    edges = np.arange(count + 1) * length // count
    reach = min(-(-(taps - 1) // (length // count)), count - 1)  # in tiles, of a patch beyond its own
    neighbors = np.arange(count)[:, None] + np.arange(-reach, reach + 1)
    neighbors = neighbors % count if wraps else neighbors.clip(0, count - 1)
    return _AxisTiles(edges[:-1], np.diff(edges), np.arange(count) % (reach + 1), neighbors)


class _ImageTiles(NamedTuple):
    """The tiles of one image, in C order."""

    tiles: Tile  # of arrays
    colors: Array
    neighbors: Array
    grid_shape: Shape


def _cut_image(shape: Shape, size: Shape, wraps: bool) -> _ImageTiles:
    _, height, width = as_volume(shape)
    _, filter_height, filter_width = as_volume(size)
    rows = _cut_axis(height, filter_height, wraps)
    columns = _cut_axis(width, filter_width, wraps)
    grid_shape = len(rows.starts), len(columns.starts)
    row, column = np.indices(grid_shape).reshape(2, -1)
    tiles = Tile(
        0, rows.starts[row], columns.starts[column], rows.lengths[row], columns.lengths[column], height, width, 0
    )
    colors = rows.colors[row] * MAX_TILE_FILTER_SIDE + columns.colors[column]
    neighbors = rows.neighbors[row][:, :, None] * grid_shape[1] + columns.neighbors[column][:, None]
    return _ImageTiles(tiles, colors, neighbors.reshape(len(row), -1), grid_shape)


def _check_tileable(shapes: set[Shape], size: Shape, wraps: bool) -> None:
    """Refuse what the tiles cannot hold."""
    advice = 'use device="cpu", or code with solver="fista" or "admm"'
    if len(size) > 2 or max(size) > MAX_TILE_FILTER_SIDE:
        raise NotImplementedError(
            f'on device="cuda", the working set takes filters of one or two axes of at most {MAX_TILE_FILTER_SIDE} '
            f"taps, not of size {size}; {advice}"
        )
    for shape in shapes:
        if wraps and any(length < taps for length, taps in zip(shape, size, strict=True)):
            raise NotImplementedError(
                f'on device="cuda", the working set with boundary="wrap" takes no image of shape {shape}, which is '
                f"smaller than the filters of size {size}; {advice}"
            )
        if math.prod(shape) >= MAX_IMAGE_PIXELS:
            raise NotImplementedError(
                f'on device="cuda", the working set takes images of fewer than {MAX_IMAGE_PIXELS:,} pixels, '
                f"not of shape {shape}"
            )


class TiledLayout:
    """The tiles of the concatenation of flattened images. Each image's tiles are adjacent."""

    def __init__(self, runtime: Runtime, shapes: tuple[Shape, ...], size: Shape, wraps: bool) -> None:
        _check_tileable(set(shapes), size, wraps)
        self._runtime = runtime
        tiles_by_shape = {shape: _cut_image(shape, size, wraps) for shape in set(shapes)}
        images = [tiles_by_shape[shape] for shape in shapes]
        self.shapes = shapes
        self.tile_counts = np.array([len(image.colors) for image in images])
        self.pixel_counts = np.array([math.prod(shape) for shape in shapes])
        self.first_tiles = np.cumulative_sum(self.tile_counts, include_initial=True)
        self.image_offsets = np.cumulative_sum(self.pixel_counts, include_initial=True)
        self.tile_count = int(self.first_tiles[-1])
        self._grid_shapes = np.array([image.grid_shape for image in images])

        neighbor_count = max(image.neighbors.shape[1] for image in tiles_by_shape.values())
        table = np.empty((self.tile_count, len(Tile._fields)), np.int32)
        neighbors = np.empty((self.tile_count, neighbor_count), np.int32)
        for index, image in enumerate(images):
            rows = slice(self.first_tiles[index], self.first_tiles[index + 1])
            table[rows] = np.stack(np.broadcast_arrays(*image.tiles._replace(image=index)), axis=1)
            neighbors[rows] = image.neighbors.take(range(neighbor_count), axis=1, mode="wrap") + rows.start
        order = np.argsort(np.concatenate([image.colors for image in images]), stable=True)
        table[order, Tile._fields.index("rank")] = np.arange(self.tile_count)

        self.tiling = Tiling(
            self.tile_count,
            upload_array(runtime, table),
            upload_array(runtime, order, np.int32),
            neighbor_count,
            upload_array(runtime, neighbors),
            upload_array(runtime, self.image_offsets),
            int(wraps),
        )
        self.device_first_tiles = upload_array(runtime, self.first_tiles)
        self.all_tiles = upload_array(runtime, np.ones(self.tile_count, np.uint8))
        self.nbytes = table.nbytes + neighbors.nbytes + order.nbytes  # by which a cache measures it

    def locate_codes(self, filters: Array, positions: Array) -> tuple[Array, Array]:
        """The tile and the key of each code, on the device."""
        xp = self._runtime.array_namespace
        image = xp.searchsorted(self.tiling.image_offsets, positions, side="right") - 1
        first_tile = self.device_first_tiles[image]
        first = Tile(*self.tiling.tiles[first_tile].T)
        row_count, column_count = upload_array(self._runtime, self._grid_shapes)[image].T
        row, column = xp.divmod(positions - self.tiling.image_offsets[image], first.image_width)
        # The inverse of the edges in `_cut_axis`.
        tile_row = ((row + 1) * row_count - 1) // first.image_height
        tile_column = ((column + 1) * column_count - 1) // first.image_width
        tile_indices = first_tile + tile_row * column_count + tile_column
        tile = Tile(*self.tiling.tiles[tile_indices].T)
        return tile_indices, make_key(filters.astype(np.int64), row - tile.top, column - tile.left)
