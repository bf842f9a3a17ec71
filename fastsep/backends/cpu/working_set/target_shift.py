"""Shifts the target by a multiple of the residual: the multiplier update of `backends.common.augmented_lagrangian`."""

from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer, get_atom_offset
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout

_PIXEL_COST = 32  # in multiply-adds


@compile_inline
def _find_owned_range(corner: int, length: int, image_length: int, taps: int) -> tuple[int, int]:
    """A tile's pixels along an axis, with the margin at an edge of the image. Zero is its first atom's start."""
    start = 0 if corner == 0 else taps // 2
    return start, length + (taps - 1 if corner + length == image_length else taps // 2)


@compile_inline
def _measure_row(residual: ResidualBuffer, shift: Array, row_offset: int, width: int) -> float:
    squared_norm = 0.0
    for offset in range(row_offset, row_offset + width):
        square = np.float64(load_scalar(residual.values, offset) - load_scalar(shift, offset)) ** 2
        if len(residual.weights):
            square /= max(load_scalar(residual.weights, offset), 1e-300)
        squared_norm += square
    return squared_norm


@compile_kernel
def _shift_tiles(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    shift: Array,
    size: Any,
    fractions: Array,
    damping: float,
    squared_norms: Array,
    is_stale: Array,
) -> None:
    for tile_index in claim_tasks(queue):
        tile = residual.tiles[tile_index]
        fraction = shift.dtype.type(fractions[tile.image_index])
        step = shift.dtype.type(damping if fraction > 0 else 1)
        is_stale[tile_index] |= fraction >= 0
        z_start, z_end = _find_owned_range(tile.z, tile.depth, tile.image_depth, size[0])
        y_start, y_end = _find_owned_range(tile.y, tile.height, tile.image_height, size[1])
        x_start, x_end = _find_owned_range(tile.x, tile.width, tile.image_width, size[2])
        squared_norm = 0.0
        for channel in range(tile.channel_count):
            for z in range(z_start, z_end):
                for y in range(y_start, y_end):
                    row_offset = get_atom_offset(tile, z, y, 0) + channel * tile.channel_stride
                    if 0 <= z - size[0] // 2 < tile.depth and 0 <= y - size[1] // 2 < tile.height:
                        squared_norm += _measure_row(residual, shift, row_offset + size[2] // 2, tile.width)
                    row = residual.values[row_offset + x_start : row_offset + x_end]
                    shift_row = shift[row_offset + x_start : row_offset + x_end]
                    for x in range(len(row) if fraction >= 0 else 0):
                        change = step * (fraction * row[x] - shift_row[x])
                        row[x] += change
                        shift_row[x] += change
        squared_norms[tile_index] = squared_norm


def shift_tiles(
    layout: TiledLayout, residual: ResidualBuffer, shift: Array, fractions: Array, damping: float, is_stale: Array
) -> Array:
    """As `ShiftableWorkingSet.shift_target`. `shift` is weighted, like the residual."""
    squared_norms = np.empty(len(layout.tiles))
    cost = _PIXEL_COST * layout.pixel_count * (layout.channel_count or 1)
    arguments = residual, shift, layout.size, fractions, damping, squared_norms, is_stale
    run_kernel(_shift_tiles, len(layout.tiles), cost, ScratchSize(layout.dtype), *arguments)
    return np.add.reduceat(squared_norms, layout.index.first_tiles[:-1])
