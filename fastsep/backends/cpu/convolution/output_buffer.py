"""Copies finished maps from the scratch space to the output a few registers at a time, between other work."""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.cpu.runtime.simd import count_lanes
from fastsep.backends.cpu.runtime.simd_memory import (
    copy_128_bits_nontemporal,
    copy_scalar_nontemporal,
    count_128_bit_lanes,
    get_misalignment,
    load_vector,
    store_masked,
    store_nontemporal,
    store_vector,
)

# The progress of a copy. The remaining counts include the current map, plane and row.
CURSOR = np.dtype(
    [
        ("source_offset", np.int64),  # of the current row
        ("output_offset", np.int64),
        ("column", np.int64),  # of the next aligned output register; negative if that starts before the row
        ("remaining_maps", np.int64),
        ("remaining_planes", np.int64),
        ("remaining_rows", np.int64),
        ("depth", np.int64),  # of the box that is copied from each map
        ("height", np.int64),
        ("width", np.int64),
    ],
    align=True,
)
CURSOR_LENGTH = CURSOR.itemsize // 8  # elements of the integer scratch space


class OutputBuffer(NamedTuple):
    output: Array
    is_nontemporal: bool  # whether the stores bypass the cache
    source_map_stride: int
    source_row_stride: int  # also from the last row of a plane to the first row of the next
    output_map_stride: int
    output_plane_stride: int
    output_row_stride: int
    cursor: Any  # a CURSOR record


@compile_inline
def begin_output(buffer: OutputBuffer, source_offset: int, output_offset: int, map_count: int, box: Any) -> None:
    """Start to copy a `box` of each of `map_count` maps. The previous copy must be complete."""
    cursor = buffer.cursor
    cursor.source_offset = source_offset
    cursor.output_offset = output_offset
    cursor.column = -get_misalignment(buffer.output, output_offset)
    cursor.remaining_maps = map_count
    cursor.remaining_planes = box[0]
    cursor.remaining_rows = box[1]
    cursor.depth, cursor.height, cursor.width = box


@compile_inline
def _advance_row(buffer: OutputBuffer) -> None:
    cursor = buffer.cursor
    source_offset = cursor.source_offset + buffer.source_row_stride
    output_offset = cursor.output_offset + buffer.output_row_stride
    cursor.remaining_rows -= 1
    if cursor.remaining_rows == 0:
        cursor.remaining_rows = cursor.height
        output_offset += buffer.output_plane_stride - cursor.height * buffer.output_row_stride
        cursor.remaining_planes -= 1
        if cursor.remaining_planes == 0:
            cursor.remaining_planes = cursor.depth
            output_offset += buffer.output_map_stride - cursor.depth * buffer.output_plane_stride
            source_offset += buffer.source_map_stride - cursor.depth * cursor.height * buffer.source_row_stride
            cursor.remaining_maps -= 1
    cursor.source_offset = source_offset
    cursor.output_offset = output_offset
    cursor.column = -get_misalignment(buffer.output, output_offset)


@compile_inline
def _write_lanes(
    buffer: OutputBuffer, source: Array, source_offset: int, output_offset: int, first_lane: int, end_lane: int
) -> None:
    """Write part of a register. An ordinary store among non-temporal ones would read its cache line and stall them."""
    if not buffer.is_nontemporal:
        store_masked(buffer.output, output_offset, first_lane, end_lane, load_vector(source, source_offset))
    elif (first_lane | end_lane) & (count_128_bit_lanes(source) - 1) == 0:
        for lane in range(first_lane, end_lane, count_128_bit_lanes(source)):
            copy_128_bits_nontemporal(buffer.output, output_offset + lane, source, source_offset + lane)
    else:
        for lane in range(first_lane, end_lane):
            copy_scalar_nontemporal(buffer.output, output_offset + lane, source, source_offset + lane)


@compile_inline
def write_pending(buffer: OutputBuffer | None, source: Array, register_count: int) -> None:
    """Write `register_count` registers, or the rest of the current row if that is less."""
    if buffer is not None and buffer.cursor.remaining_maps:
        cursor = buffer.cursor
        lane_count = count_lanes(source)
        source_offset = cursor.source_offset
        output_offset = cursor.output_offset
        column = cursor.column
        width = cursor.width
        # Registers follow the alignment of the output, so a row starts and ends with a partial one.
        if column < 0:
            end_lane = min(width - column, lane_count)
            _write_lanes(buffer, source, source_offset + column, output_offset + column, -column, end_lane)
            column += lane_count
        end_column = min(column + register_count * lane_count, width - lane_count + 1)
        while column < end_column:
            if buffer.is_nontemporal:
                store_nontemporal(buffer.output, output_offset + column, load_vector(source, source_offset + column))
            else:
                store_vector(buffer.output, output_offset + column, load_vector(source, source_offset + column))
            column += lane_count
        cursor.column = column
        if column + lane_count > width:
            if column < width:
                _write_lanes(buffer, source, source_offset + column, output_offset + column, 0, width - column)
            _advance_row(buffer)


@compile_subroutine
def flush_output(buffer: OutputBuffer, source: Array) -> None:
    """Complete the current copy."""
    while buffer.cursor.remaining_maps:
        write_pending(buffer, source, buffer.cursor.width)
