"""A regular grid of tiles over one volume, for the dense operators."""

import math
from typing import Any, NamedTuple

from fastsep._types import Shape
from fastsep.backends.common.compilation import compile_inline
from fastsep.backends.common.shapes import as_volume, divide_up


class TileGrid(NamedTuple):
    """Each field is a `(z, y, x)` triple."""

    shape: tuple[int, int, int]  # of the volume
    box: tuple[int, int, int]  # the shape of a tile; those at the far edges are smaller
    counts: tuple[int, int, int]  # of tiles


def create_grid(shape: Shape, box: Shape) -> tuple[TileGrid, int]:
    """The grid and its number of tiles."""
    volume_shape = as_volume(shape)
    tile_shape = as_volume(tuple(map(min, volume_shape, as_volume(box), strict=True)))
    counts = as_volume(tuple(map(divide_up, volume_shape, tile_shape, strict=True)))
    return TileGrid(volume_shape, tile_shape, counts), math.prod(counts)


@compile_inline
def locate_tile(grid: TileGrid, tile_index: int) -> Any:
    """The corner and the shape of a tile."""
    shape, box, counts = grid
    z = tile_index // (counts[1] * counts[2]) * box[0]
    y = tile_index // counts[2] % counts[1] * box[1]
    x = tile_index % counts[2] * box[2]
    return (z, y, x), (min(box[0], shape[0] - z), min(box[1], shape[1] - y), min(box[2], shape[2] - x))
