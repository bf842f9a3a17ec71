"""The order of the tiles in a kernel that writes to their surroundings.

Two neighbours alternate their sweeps, starting with the one whose `priority` is lower, so the result is
the same on any number of threads. A thread that is given a tile first runs the unclaimed sweeps that must
precede it. It so moves through the image once, and waits only for sweeps that are running.

Sweep `n` of tile `t` has the id `MAX_SWEEP_COUNT * t + n`.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.cpu.runtime.atomics import add_atomically, load_atomically, wait_until_equal
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer
from fastsep.backends.protocol import MAX_SWEEP_COUNT


class TileOrder(NamedTuple):
    sweep_counts: Array  # for each tile
    is_claimed: Array  # for each sweep id, as atomic integers
    is_finished: Array


def create_tile_order(sweep_counts: Array) -> TileOrder:
    """`sweep_counts` holds bytes or booleans."""
    flags = np.zeros((2, MAX_SWEEP_COUNT * len(sweep_counts)), np.int64)
    return TileOrder(sweep_counts.view(np.uint8), flags[0], flags[1])


@compile_inline
def _find_predecessor(residual: ResidualBuffer, order: TileOrder, sweep_id: int, direction: int) -> int:
    """The last sweep of the neighbour in this direction that precedes the given sweep, or -1."""
    tile_index = sweep_id // MAX_SWEEP_COUNT
    neighbor = residual.neighbors[tile_index, direction]
    starts_first = residual.tiles[neighbor].priority < residual.tiles[tile_index].priority
    earlier_count = min(sweep_id % MAX_SWEEP_COUNT + starts_first, order.sweep_counts[neighbor])
    return MAX_SWEEP_COUNT * neighbor + earlier_count - 1 if earlier_count else -1


@compile_subroutine
def claim_sweep(residual: ResidualBuffer, order: TileOrder, tile_index: int) -> int:
    """The id of a sweep to run now, on the way to this tile's last sweep; -1 once that one is claimed."""
    direction_count = residual.neighbors.shape[1]
    last_sweep_id = MAX_SWEEP_COUNT * tile_index + order.sweep_counts[tile_index] - 1
    while order.sweep_counts[tile_index] and not load_atomically(order.is_claimed, last_sweep_id):
        sweep_id = last_sweep_id
        direction = 0
        while direction < direction_count:  # descend to a sweep whose predecessors are all claimed
            predecessor = _find_predecessor(residual, order, sweep_id, direction)
            direction += 1
            if predecessor >= 0 and not load_atomically(order.is_claimed, predecessor):
                sweep_id = predecessor
                direction = 0
        if add_atomically(order.is_claimed, sweep_id, 1) == 0:
            for direction in range(direction_count):
                predecessor = _find_predecessor(residual, order, sweep_id, direction)
                if predecessor >= 0:
                    wait_until_equal(order.is_finished, predecessor, 1)
            return sweep_id
    return -1


@compile_inline
def finish_sweep(order: TileOrder, sweep_id: int) -> None:
    add_atomically(order.is_finished, sweep_id, 1)
