"""Copying a box out of a volume that is extended beyond its edges."""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.boundary_modes import map_source_index
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.cpu.runtime.simd import count_lanes, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_masked, load_scalar, load_vector, store_masked, store_vector


class BoxLayout(NamedTuple):
    """Element `(z, y, x)` of a box is at `offset + z * plane_stride + y * row_stride + x` of a flat array."""

    offset: int
    plane_stride: int
    row_stride: int


@compile_inline
def copy_range(source: Array, source_offset: int, target: Array, target_offset: int, count: int) -> None:
    """Copy `count` elements and access no others: the last register overlaps the previous one."""
    lane_count = count_lanes(source)
    if count < lane_count:
        store_masked(target, target_offset, 0, count, load_masked(source, source_offset, 0, count))
        return
    last_index = count - lane_count
    for index in range(0, last_index, lane_count):
        store_vector(target, target_offset + index, load_vector(source, source_offset + index))
    store_vector(target, target_offset + last_index, load_vector(source, source_offset + last_index))


@compile_inline
def fill_zeros(array: Array, offset: int, count: int) -> None:
    """Zero `count` elements, rounded up to whole registers."""
    for index in range(offset, offset + count, count_lanes(array)):
        store_vector(array, index, make_zeros(array, 1))


@compile_subroutine
def copy_padded_box(
    source: Array, source_offset: int, shape: Any, mode: int, corner: Any, box: Any, target: Array, layout: BoxLayout
) -> None:
    """Copy the `box` at `corner` of a volume, which has this `shape` and boundary `mode`, to `layout` in `target`."""
    depth, height, width = shape
    left = corner[2]
    # The columns from `interior_start` to `interior_end` of the box are inside the volume, and are copied as vectors.
    interior_start = min(max(-left, 0), box[2])
    interior_end = max(min(width - left, box[2]), interior_start)
    interior_width = interior_end - interior_start
    for z in range(box[0]):
        source_z = map_source_index(corner[0] + z, depth, mode)
        for y in range(box[1]):
            source_y = map_source_index(corner[1] + y, height, mode)
            target_row = layout.offset + z * layout.plane_stride + y * layout.row_stride
            if source_z < 0 or source_y < 0:
                for x in range(box[2]):
                    target[target_row + x] = 0
                continue
            source_row = source_offset + (source_z * height + source_y) * width
            copy_range(source, source_row + left + interior_start, target, target_row + interior_start, interior_width)
            for border_index in range(box[2] - interior_width):
                x = border_index if border_index < interior_start else border_index + interior_width
                source_x = map_source_index(left + x, width, mode)
                target[target_row + x] = load_scalar(source, source_row + source_x) if source_x >= 0 else 0
