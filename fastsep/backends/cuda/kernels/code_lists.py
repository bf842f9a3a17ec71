"""Reading out and moving the listed codes. A block is one warp, and works on one tile."""

from typing import Any

from numba_cuda_mlir import cuda
from numpy import int32

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.intrinsics import (
    WARP_SIZE,
    ZERO,
    append_slots,
    get_lane,
    sum_over_warp,
    synchronize_warp,
)
from fastsep.backends.cuda.kernels.tiles import CodeLists, Tiling, load_code, load_tile, make_key, split_key, store_code
from fastsep.backends.protocol import SparseCodes


@device_function
def count_nonzero_codes(constants: tuple[()], shared: Any, lists: CodeLists, nonzero_counts: Any) -> None:
    tile_index = int(cuda.blockIdx.x)
    count = 0
    for slot in range(get_lane(), lists.counts[tile_index], WARP_SIZE):
        count += int(lists.values[tile_index * lists.capacity + slot] != ZERO)
    nonzero_counts[tile_index] = sum_over_warp(int32(count))


@device_function
def export_codes(
    constants: tuple[()], shared: Any, tiling: Tiling, lists: CodeLists, ends: Any, codes: SparseCodes
) -> None:
    """`ends` is the cumulative sum of the tiles' non-zero counts."""
    tile_index = int(cuda.blockIdx.x)
    tile = load_tile(tiling, tile_index)
    count = int(lists.counts[tile_index])
    exported_count = int(ends[tile_index - 1]) if tile_index > 0 else 0
    for first in range(0, count, WARP_SIZE):
        key, value = load_code(lists, tile_index, first + get_lane(), first + get_lane() < count)
        entry, exported_count = append_slots(value != ZERO, exported_count)
        if value != ZERO:
            filter_index, row, column = split_key(key)
            position = (tile.top + row) * tile.image_width + tile.left + column
            codes.filters[entry] = filter_index
            codes.positions[entry] = tiling.image_offsets[tile.image] + position
            codes.values[entry] = value


@device_function
def shift_codes(
    constants: tuple[()], shared: Any, tiling: Tiling, lists: CodeLists, row_shifts: Any, column_shifts: Any
) -> None:
    """Move each code by minus its filter's shifts, and drop those that leave the tile."""
    tile_index = int(cuda.blockIdx.x)
    tile = load_tile(tiling, tile_index)
    count = int(lists.counts[tile_index])
    kept_count = 0
    for first in range(0, count, WARP_SIZE):
        is_listed = first + get_lane() < count
        key, value = load_code(lists, tile_index, first + get_lane(), is_listed)
        filter_index, row, column = split_key(key)
        new_row = row - row_shifts[filter_index]
        new_column = column - column_shifts[filter_index]
        is_kept = is_listed and 0 <= new_row < tile.height and 0 <= new_column < tile.width
        synchronize_warp()  # all lanes read before any writes
        slot, kept_count = append_slots(is_kept, kept_count)
        if is_kept:
            store_code(lists, tile_index, slot, make_key(filter_index, new_row, new_column), value, ZERO)
    synchronize_warp()
    lists.counts[tile_index] = kept_count
