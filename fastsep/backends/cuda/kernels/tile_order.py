"""The order of the visits to the tiles within one launch.

Each block takes the next ticket, which stands for a sweep and a tile, and waits for the earlier visits of the tiles
whose patches overlap its own. So the residual needs no atomics, the result is that of visiting the tiles one by one,
and no barrier holds all tiles back for the slowest. A block waits only for lower tickets, whose blocks are running.

`progress` must start as zeros. It counts the finished visits of each tile, and after those the tickets.
"""

from typing import Any

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.intrinsics import (
    WARP_SIZE,
    fence_memory,
    get_lane,
    increment_counter,
    wait_for_counter,
)
from fastsep.backends.cuda.kernels.tiles import Tile, Tiling, load_tile


@device_function
def claim_visit(tiling: Tiling, progress: Any) -> tuple[int, int]:
    """The index of the sweep, and that of the tile."""
    sweep_index, rank = divmod(int(increment_counter(progress, tiling.tile_count)), tiling.tile_count)
    return sweep_index, int(tiling.order[rank])


@device_function
def begin_visit(tiling: Tiling, progress: Any, is_stale: Any, sweep_index: int, tile_index: int, tile: Tile) -> None:
    """Wait until the patch may be changed, and mark the tiles that will need a scan."""
    for index in range(get_lane(), tiling.neighbor_count, WARP_SIZE):
        neighbor = tiling.neighbors[tile_index * tiling.neighbor_count + index]
        is_stale[neighbor] = 1
        wait_for_counter(progress, neighbor, sweep_index + int(load_tile(tiling, neighbor).rank < tile.rank))
    fence_memory()


@device_function
def finish_visit(progress: Any, tile_index: int) -> None:
    fence_memory()
    increment_counter(progress, tile_index)


@device_function
def skip_visit(progress: Any, tile_index: int) -> None:
    """A tile that skips a visit must skip all later ones of the launch, and have finished all earlier ones."""
    increment_counter(progress, tile_index)
