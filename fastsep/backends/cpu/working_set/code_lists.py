"""Sparse codes in a tiled layout: a list of keys and values for each tile.

A key packs the filter index and the position within the tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.runtime.atomics import add_atomically
from fastsep.backends.cpu.runtime.buffers import as_kernel_input
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout, TileLookup
from fastsep.backends.protocol import SparseCodes


class CodeLists(NamedTuple):
    """Tile `t` owns `capacities[t]` slots from `starts[t]` on, and uses the first `lengths[t]`.

    A list that outgrows its capacity moves to the first free slot. Memory beyond that slot is
    never touched, so the resident size follows the number of non-zeros.
    """

    keys: Array
    values: Array
    last_changes: Array  # of each value, in its last sweep
    starts: Array
    capacities: Array
    lengths: Array
    first_free_slot: Array  # one integer, which threads update atomically


@compile_inline
def pack_key(filter_index: Any, z: int, y: int, x: int) -> Any:
    return z << 53 | y << 40 | x << 20 | filter_index


@compile_inline
def unpack_key(key: int) -> tuple[int, int, int, int]:
    """The filter index and the position `z, y, x`."""
    return key & 0xFFFFF, key >> 53, key >> 40 & 0x1FFF, key >> 20 & 0xFFFFF


def _allocate_slots(slot_count: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    return np.empty(slot_count, np.int64), np.empty(slot_count, dtype), np.empty(slot_count, dtype)


def create_code_lists(layout: TiledLayout, capacities: Array | None = None) -> CodeLists:
    """Empty lists with these `capacities`, or else with none yet and enough free slots for a typical solve."""
    starts, list_capacities, lengths = np.zeros((3, len(layout.tiles)), np.int64)
    first_free_slot = np.zeros(1, np.int64)
    slot_count = layout.pixel_count * 2 // 3 + 64
    if capacities is not None:
        starts[:] = np.cumsum(capacities) - capacities
        list_capacities[:] = capacities
        slot_count = int(capacities.sum())
        first_free_slot[0] = slot_count
    return CodeLists(*_allocate_slots(slot_count, layout.dtype), starts, list_capacities, lengths, first_free_slot)


def has_overflowed(lists: CodeLists) -> bool:
    """Whether `append_codes` has run out of free slots."""
    return bool(lists.first_free_slot[0] > len(lists.keys))


def grow_code_lists(lists: CodeLists) -> CodeLists:
    """The same lists with more free slots, after an overflow."""
    slot_count = len(lists.keys)
    keys, values, last_changes = _allocate_slots(int(lists.first_free_slot[0]) + slot_count, lists.values.dtype)
    keys[:slot_count] = lists.keys
    values[:slot_count] = lists.values
    last_changes[:slot_count] = lists.last_changes
    return lists._replace(
        keys=keys, values=values, last_changes=last_changes, first_free_slot=np.array([slot_count], np.int64)
    )


@compile_inline
def store_code(lists: CodeLists, slot: int, key: int, value: Any, last_change: Any) -> None:
    lists.keys[slot] = key
    lists.values[slot] = value
    lists.last_changes[slot] = last_change


@compile_subroutine
def append_codes(lists: CodeLists, tile_index: int, keys: Array) -> bool:
    """List these codes with the value zero. Returns False, and lists none, if the free slots have run out."""
    start = lists.starts[tile_index]
    length = lists.lengths[tile_index]
    if length + len(keys) > lists.capacities[tile_index]:
        capacity = 2 * (length + len(keys))
        old_start = start
        start = add_atomically(lists.first_free_slot, 0, capacity)
        if start + capacity > len(lists.keys):
            return False
        for old_slot in range(old_start, old_start + length):
            slot = old_slot - old_start + start
            store_code(lists, slot, lists.keys[old_slot], lists.values[old_slot], lists.last_changes[old_slot])
        lists.starts[tile_index] = start
        lists.capacities[tile_index] = capacity
    zero = lists.values.dtype.type(0)
    for index in range(len(keys)):
        store_code(lists, start + length + index, keys[index], zero, zero)
    lists.lengths[tile_index] += len(keys)
    return True


def scan_until_complete(run_scan: Callable[[CodeLists], None], lists: CodeLists) -> CodeLists:
    """Repeat a scan with more free slots until none overflows. The tiles that found no slots stay pending."""
    while True:
        run_scan(lists)
        if not has_overflowed(lists):
            return lists
        lists = grow_code_lists(lists)


def import_codes(layout: TiledLayout, codes: SparseCodes) -> CodeLists:
    integer = np.dtype(np.int64)
    tile_indices, keys = np.empty((2, len(codes.values)), integer)
    filters = as_kernel_input(codes.filters, integer)
    _locate_codes(layout.tiles, layout.index, filters, as_kernel_input(codes.positions, integer), tile_indices, keys)
    lists = create_code_lists(layout, np.bincount(tile_indices, minlength=len(layout.tiles)))
    _distribute_codes(tile_indices, keys, as_kernel_input(codes.values, layout.dtype), lists)
    return lists


@compile_kernel
def _locate_codes(
    tiles: Array, tile_lookup: TileLookup, filters: Array, positions: Array, tile_indices: Array, keys: Array
) -> None:
    first_pixels = tile_lookup.first_pixels
    tile_depth, tile_height, tile_width = tile_lookup.tile_shape
    image_index = 0
    for code_index in range(len(filters)):
        position = positions[code_index]
        if not first_pixels[image_index] <= position < first_pixels[image_index + 1]:  # else as for the last code
            image_index = 0
            end = len(first_pixels) - 1
            while end - image_index > 1:  # binary search
                middle = (image_index + end) >> 1
                if first_pixels[middle] <= position:
                    image_index = middle
                else:
                    end = middle
        first_tile = tile_lookup.first_tiles[image_index]
        row, x = divmod(position - first_pixels[image_index], tiles[first_tile].image_width)
        z, y = divmod(row, tiles[first_tile].image_height)
        counts = tile_lookup.tile_counts[image_index]
        tile_row = min(z // tile_depth, counts[0] - 1) * counts[1] + min(y // tile_height, counts[1] - 1)
        tile_indices[code_index] = first_tile + tile_row * counts[2] + min(x // tile_width, counts[2] - 1)
        tile = tiles[tile_indices[code_index]]
        keys[code_index] = pack_key(filters[code_index], z - tile.z, y - tile.y, x - tile.x)


@compile_kernel
def _distribute_codes(tile_indices: Array, keys: Array, values: Array, lists: CodeLists) -> None:
    for code_index in range(len(keys)):
        tile_index = tile_indices[code_index]
        slot = lists.starts[tile_index] + lists.lengths[tile_index]
        store_code(lists, slot, keys[code_index], values[code_index], values.dtype.type(0))
        lists.lengths[tile_index] += 1


def export_codes(layout: TiledLayout, lists: CodeLists) -> SparseCodes:
    """The non-zeros, tile by tile."""
    listed_count = int(lists.lengths.sum())
    codes = SparseCodes(
        np.empty(listed_count, np.int32), np.empty(listed_count, np.int64), np.empty(listed_count, layout.dtype)
    )
    nonzero_count = _collect_codes(layout.tiles, layout.index.first_pixels, lists, codes)
    return SparseCodes(*(array[:nonzero_count] for array in codes))


@compile_kernel
def _collect_codes(tiles: Array, first_pixels: Array, lists: CodeLists, codes: SparseCodes) -> int:
    count = 0
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        start = lists.starts[tile_index]
        for slot in range(start, start + lists.lengths[tile_index]):
            filter_index, z, y, x = unpack_key(lists.keys[slot])
            row = (tile.z + z) * tile.image_height + tile.y + y
            codes.filters[count] = filter_index
            codes.positions[count] = first_pixels[tile.image_index] + row * tile.image_width + tile.x + x
            codes.values[count] = lists.values[slot]
            count += lists.values[slot] != 0  # the next code overwrites a zero
    return count


@compile_kernel
def shift_codes(tiles: Array, lists: CodeLists, is_dropped: Array, shifts: Array) -> None:
    """Move each filter's codes by minus its `(z, y, x)` shift; those that leave their tile are dropped too."""
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        start = lists.starts[tile_index]
        end = start
        for slot in range(start, start + lists.lengths[tile_index]):
            filter_index, z, y, x = unpack_key(lists.keys[slot])
            z -= shifts[filter_index, 0]
            y -= shifts[filter_index, 1]
            x -= shifts[filter_index, 2]
            store_code(lists, end, pack_key(filter_index, z, y, x), lists.values[slot], lists.values.dtype.type(0))
            end += not is_dropped[filter_index] and 0 <= z < tile.depth and 0 <= y < tile.height and 0 <= x < tile.width
        lists.lengths[tile_index] = end - start
