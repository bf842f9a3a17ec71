"""Correlates a *column block*, one register wide, with a *group* of four filters. Every bank runs on this.

The *lead pass* reads the image, and shares each load among the four filters. For a dense bank it is the whole
filter. For a separable bank it is the row pass, and the column and depth passes follow on aligned data that is
still in the first-level cache. A mixed bank first filters with its basis, then combines those responses with the
loop of the lead pass. Filters with channels sum over them in the lead pass; for a separable signal that pass is the
projection on the channel factor alone, and the waveform takes the depth pass. The halo of a chain is too wide for
column blocks, so it filters the whole box at the first block, and each block copies its part.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.common.shapes import as_volume, divide_up, round_up
from fastsep.backends.cpu.convolution.cascade import BLOCK_ROWS, Cascades, compute_copy_strides, run_cascade
from fastsep.backends.cpu.convolution.output_buffer import write_pending
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_range, fill_zeros
from fastsep.backends.cpu.runtime.simd import REGISTER_COUNT, TAG_COUNT, count_lanes, fma, get_lane_count, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_strided, load_vector, store_strided, store_vector

GROUP_SIZE = TAG_COUNT  # four filters share their loads, and the scan distinguishes them by a tag
LEAD_ROWS = REGISTER_COUNT // 8  # so that the sums of a group fill half of the registers
SLACK_ROWS = BLOCK_ROWS + LEAD_ROWS  # that a column block may read below its last row


class PackedFilters(NamedTuple):
    """A bank as `correlate_block` reads it, padded to whole groups. A pass that the bank lacks has no taps."""

    filter_count: int
    size: tuple[int, int, int]
    lead_taps: Array  # (groups, channels, depth, height, width, GROUP_SIZE)
    column_taps: Array  # (groups * GROUP_SIZE, taps)
    depth_taps: Array  # (groups * GROUP_SIZE, taps)
    mixing_weights: Array  # (groups of mixed filters, rank, GROUP_SIZE); the taps are then those of the basis
    cascades: Cascades | None = None  # of chains, which use none of the passes


def _pad_to_groups(filters: Array) -> Array:
    padded = np.zeros((round_up(len(filters), GROUP_SIZE), *filters.shape[1:]), filters.dtype)
    padded[: len(filters)] = filters
    return padded


def _interleave_groups(filters: Array) -> Array:
    """From `(K, *size)` to `(groups, *size, GROUP_SIZE)`."""
    groups = _pad_to_groups(filters).reshape(-1, GROUP_SIZE, math.prod(filters.shape[1:])).swapaxes(1, 2)
    return np.ascontiguousarray(groups).reshape(len(groups), *filters.shape[1:], GROUP_SIZE)


def pack_filters(
    lead_taps: Array,
    leading_factors: Sequence[Array] = (),
    mixing_matrix: Array | None = None,
    *,
    has_channels: bool = False,
) -> PackedFilters:
    """Pack dense filters, or row factors with the factors of the preceding axes, in axis order.

    `lead_taps` is `(K, *lead_size)`, or `(K, C, *lead_size)` if it `has_channels`.
    """
    lead_taps = lead_taps if has_channels else lead_taps[:, None]
    no_taps = np.empty((len(lead_taps), 0), lead_taps.dtype)
    depth_taps, column_taps = (no_taps, no_taps, *leading_factors)[-2:]
    no_weights = np.empty((0, 0, GROUP_SIZE), lead_taps.dtype)
    return PackedFilters(
        filter_count=len(lead_taps if mixing_matrix is None else mixing_matrix),
        size=as_volume((*(factor.shape[1] for factor in leading_factors), *lead_taps.shape[2:])),
        lead_taps=_interleave_groups(lead_taps.reshape(*lead_taps.shape[:2], *as_volume(lead_taps.shape[2:]))),
        column_taps=_pad_to_groups(column_taps),
        depth_taps=_pad_to_groups(depth_taps),
        mixing_weights=no_weights if mixing_matrix is None else _interleave_groups(mixing_matrix),
    )


def pack_rank_one_signals(channel_factor: Array, waveforms: Array, mixing_matrix: Array | None) -> PackedFilters:
    """Each filter then costs its channels plus its taps, not their product."""
    packed = pack_filters(channel_factor[:, :, None], (), mixing_matrix, has_channels=True)
    return packed._replace(size=as_volume(waveforms.shape[1:]), depth_taps=_pad_to_groups(waveforms))


def pack_cascades(cascades: Cascades) -> PackedFilters:
    unused_taps = np.zeros((len(cascades.stage_starts) - 1, 1), cascades.taps.dtype)
    return pack_filters(unused_taps)._replace(size=cascades.size, cascades=cascades)


def estimate_pixel_cost(filters: PackedFilters) -> int:
    """The multiply-adds for one pixel and all filters."""
    if filters.cascades is not None:
        return 4 * len(filters.cascades.taps)  # a cascade also filters the halo, and has a load for each tap
    return filters.lead_taps.size + filters.column_taps.size + filters.depth_taps.size + filters.mixing_weights.size


def measure_workspace(filters: PackedFilters, box: Shape) -> tuple[int, int]:
    """The numbers of floats and of integers that `correlate_block` needs for this box or any smaller one."""
    depth, height, width = box
    lane_count = get_lane_count(filters.lead_taps.dtype)
    register_count = max(height, divide_up(width, lane_count)) + SLACK_ROWS + filters.column_taps.shape[1]
    plane_count = depth + max(filters.depth_taps.shape[1] - 1, 0)
    if filters.depth_taps.shape[1] > filters.size[0]:  # the depth pass runs along a signal
        register_count += divide_up(filters.size[2], lane_count)
        plane_count = depth
    response_count = GROUP_SIZE + (len(filters.column_taps) if filters.mixing_weights.size else 0)
    float_count = response_count * plane_count * register_count * lane_count
    if filters.cascades is None:
        return float_count, filters.lead_taps[0].size // GROUP_SIZE + filters.mixing_weights.shape[1]
    copy_length, _, _ = compute_copy_strides(filters.cascades, box, lane_count)
    box_responses_length = (filters.filter_count + 1) * depth * height * round_up(width, lane_count)
    return float_count + copy_length + box_responses_length, filters.cascades.run_table_length


class ColumnBlocks(NamedTuple):
    """The division of a box into column blocks, and the layout of a group's responses to one of them.

    Register `index` of plane `z` is at `member * filter_stride + z * plane_stride + index * lane_count` of the
    scratch space. A block runs down a column, except in a signal, where a single block runs along the row.
    """

    block_count: int
    plane_count: int
    register_count: int  # in each plane of a block
    row_step: int  # the rows and the columns of the box from one register to the next
    column_step: int
    source_plane_stride: int
    source_row_stride: int
    plane_stride: int
    filter_stride: int
    depth_tap_stride: int  # `plane_stride`, or 1 where the depth pass runs along a signal
    box: tuple[int, int, int]
    defers_column_pass: bool  # to `finish_response`


@compile_subroutine
def plan_column_blocks(
    filters: PackedFilters,
    box: Any,
    source_channel_stride: int,
    source_plane_stride: int,
    source_row_stride: int,
    tap_offsets: Array,
    completes_passes: bool,
) -> ColumnBlocks:
    """Divide a box into column blocks, and fill in the `tap_offsets` of the lead pass and of the mixing pass.

    Unless `completes_passes`, a final column pass is deferred, which saves storing and reloading its result.
    """
    lane_count = count_lanes(filters.lead_taps)
    _, channel_count, lead_depth, lead_height, lead_width, _ = filters.lead_taps.shape
    column_tap_count = filters.column_taps.shape[1]
    depth_tap_count = filters.depth_taps.shape[1]
    rank = filters.mixing_weights.shape[1]
    registers_per_row = (box[2] + lane_count - 1) // lane_count
    is_signal = box[1] == 1 and filters.size[1] == 1
    register_count = registers_per_row if is_signal else box[1]
    # The column pass writes whole blocks of BLOCK_ROWS, and the lead pass writes its input in blocks of LEAD_ROWS.
    lead_register_count = (register_count + BLOCK_ROWS - 1) // BLOCK_ROWS * BLOCK_ROWS + max(column_tap_count - 1, 0)
    filters_along_signal = depth_tap_count > filters.size[0]
    lead_register_count += (depth_tap_count + lane_count - 2) // lane_count if filters_along_signal else 0
    plane_stride = (lead_register_count + LEAD_ROWS - 1) // LEAD_ROWS * LEAD_ROWS * lane_count
    filter_stride = (box[0] + (0 if filters_along_signal else max(depth_tap_count - 1, 0))) * plane_stride
    tap_index = 0
    for channel in range(channel_count):
        for z in range(lead_depth):
            plane_offset = channel * source_channel_stride + z * source_plane_stride
            for y in range(lead_height):
                for x in range(lead_width):
                    tap_offsets[tap_index] = plane_offset + y * source_row_stride + x
                    tap_index += 1
    for basis_index in range(rank):
        tap_offsets[tap_index + basis_index] = (GROUP_SIZE + basis_index) * filter_stride
    is_column_pass_last = not is_signal and column_tap_count > 0 and depth_tap_count + rank == 0
    return ColumnBlocks(
        block_count=1 if is_signal else registers_per_row,
        plane_count=box[0],
        register_count=register_count,
        row_step=0 if is_signal else 1,
        column_step=lane_count if is_signal else 0,
        source_plane_stride=source_plane_stride,
        source_row_stride=source_row_stride,
        plane_stride=plane_stride,
        filter_stride=filter_stride,
        depth_tap_stride=1 if filters_along_signal else plane_stride,
        box=box,
        defers_column_pass=is_column_pass_last and not completes_passes,
    )


class GroupLayout(NamedTuple):
    """The offsets and strides of the operands of `correlate_group`, in elements."""

    source_offset: int
    source_stride: int  # between the source registers of consecutive output registers
    register_count: int  # of each filter's output; it is rounded up to a multiple of LEAD_ROWS
    tap_stride: int  # in `taps`, between consecutive taps of one filter
    filter_stride: int  # in `taps`, between the filters of the group
    output_offset: int
    output_stride: int  # between the outputs of the filters; the registers of each one are consecutive


@compile_inline
def correlate_group(
    source: Array, tap_offsets: Array, taps: Array, output: Array, layout: GroupLayout, output_buffer: Any
) -> None:
    """Correlate `source` with the four filters of a group, whose tap `t` reads `tap_offsets[t]` elements ahead.

    An `output_buffer`, if not None, writes its pending part of `output` between the blocks.
    """
    # Each load feeds four multiply-adds, and the 4 * LEAD_ROWS sums stay in registers over all taps.
    for register_index in range(0, layout.register_count, LEAD_ROWS):
        source_offset = layout.source_offset + register_index * layout.source_stride
        first_sums = make_zeros(source, LEAD_ROWS)
        second_sums = first_sums
        third_sums = first_sums
        fourth_sums = first_sums
        for tap_index in range(len(tap_offsets)):
            pixel_offset = source_offset + load_scalar(tap_offsets, tap_index)
            pixels = load_strided(source, pixel_offset, layout.source_stride, LEAD_ROWS)
            tap_offset = tap_index * layout.tap_stride
            first_sums = fma(load_scalar(taps, tap_offset), pixels, first_sums)
            second_sums = fma(load_scalar(taps, tap_offset + layout.filter_stride), pixels, second_sums)
            third_sums = fma(load_scalar(taps, tap_offset + 2 * layout.filter_stride), pixels, third_sums)
            fourth_sums = fma(load_scalar(taps, tap_offset + 3 * layout.filter_stride), pixels, fourth_sums)
        output_offset = layout.output_offset + register_index * count_lanes(source)
        store_vector(output, output_offset, first_sums)
        store_vector(output, output_offset + layout.output_stride, second_sums)
        store_vector(output, output_offset + 2 * layout.output_stride, third_sums)
        store_vector(output, output_offset + 3 * layout.output_stride, fourth_sums)
        write_pending(output_buffer, output, GROUP_SIZE * LEAD_ROWS)


@compile_inline
def _correlate_registers(scratch: Array, offset: int, stride: int, taps: Array) -> Any:
    """The correlation with taps that are `stride` apart, for `BLOCK_ROWS` consecutive registers."""
    lane_count = count_lanes(scratch)
    tap_count = len(taps)
    sums = make_zeros(scratch, BLOCK_ROWS)
    # Unrolled by four: along a column, four taps read 11 distinct registers, not 32, and LLVM merges the loads.
    for tap_index in range(0, tap_count - 3, 4):
        start = offset + tap_index * stride
        pixels = load_strided(scratch, start, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index), pixels, sums)
        pixels = load_strided(scratch, start + stride, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index + 1), pixels, sums)
        pixels = load_strided(scratch, start + 2 * stride, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index + 2), pixels, sums)
        pixels = load_strided(scratch, start + 3 * stride, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index + 3), pixels, sums)
    if tap_count & 2:
        tap_index = tap_count & -4
        start = offset + tap_index * stride
        pixels = load_strided(scratch, start, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index), pixels, sums)
        pixels = load_strided(scratch, start + stride, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_index + 1), pixels, sums)
    if tap_count & 1:
        pixels = load_strided(scratch, offset + (tap_count - 1) * stride, lane_count, BLOCK_ROWS)
        sums = fma(load_scalar(taps, tap_count - 1), pixels, sums)
    return sums


@compile_inline
def finish_response(
    scratch: Array, offset: int, blocks: ColumnBlocks, filters: PackedFilters, filter_index: int
) -> Any:
    """`BLOCK_ROWS` registers of a filter's response, with the column pass applied if it was deferred."""
    if blocks.defers_column_pass:
        return _correlate_registers(scratch, offset, count_lanes(scratch), filters.column_taps[filter_index])
    return load_strided(scratch, offset, count_lanes(scratch), BLOCK_ROWS)


@compile_inline
def correlate_axis(
    scratch: Array,
    offset: int,
    register_count: int,
    stride: int,
    taps: Array,
    output_offset: int,
    output_stride: int,
) -> None:
    """Correlate consecutive registers with taps that are `stride` apart. Reads go forwards, so it works in place."""
    for index in range(0, register_count, BLOCK_ROWS):
        sums = _correlate_registers(scratch, offset + index * count_lanes(scratch), stride, taps)
        store_strided(scratch, output_offset + index * output_stride, output_stride, sums)


@compile_subroutine
def _run_passes(
    source: Array,
    source_offset: int,
    blocks: ColumnBlocks,
    filters: PackedFilters,
    group_index: int,
    scratch: Array,
    tap_offsets: Array,
    output_buffer: Any,
) -> None:
    lane_count = count_lanes(source)
    plane_stride = blocks.plane_stride
    filter_stride = blocks.filter_stride
    lead_group_count, channel_count, lead_depth, lead_height, lead_width, _ = filters.lead_taps.shape
    lead_tap_count = channel_count * lead_depth * lead_height * lead_width
    rank = filters.mixing_weights.shape[1]
    has_column_pass = filters.column_taps.shape[1] > 0 and not blocks.defers_column_pass
    if rank:  # the first group computes the responses of the whole basis, and the others reuse them
        first_lead_group = 0
        end_lead_group = lead_group_count if group_index == 0 else 0
    else:
        first_lead_group = group_index
        end_lead_group = group_index + 1
    for lead_group in range(first_lead_group, end_lead_group):
        group_offset = (lead_group + 1) * GROUP_SIZE * filter_stride if rank else 0
        for z in range(filter_stride // plane_stride):
            layout = GroupLayout(
                source_offset=source_offset + z * blocks.source_plane_stride,
                source_stride=blocks.row_step * blocks.source_row_stride + blocks.column_step,
                register_count=plane_stride // lane_count,
                tap_stride=GROUP_SIZE,
                filter_stride=1,
                output_offset=group_offset + z * plane_stride,
                output_stride=filter_stride,
            )
            lead_taps = filters.lead_taps[lead_group]
            correlate_group(source, tap_offsets[:lead_tap_count], lead_taps, scratch, layout, output_buffer)
            for member in range(GROUP_SIZE if has_column_pass else 0):
                offset = layout.output_offset + member * filter_stride
                taps = filters.column_taps[lead_group * GROUP_SIZE + member]
                correlate_axis(scratch, offset, blocks.register_count, lane_count, taps, offset, lane_count)
        for member in range(GROUP_SIZE if filters.depth_taps.shape[1] else 0):
            taps = filters.depth_taps[lead_group * GROUP_SIZE + member]
            for z in range(blocks.plane_count):
                offset = group_offset + member * filter_stride + z * plane_stride
                correlate_axis(
                    scratch, offset, blocks.register_count, blocks.depth_tap_stride, taps, offset, lane_count
                )
    for z in range(blocks.plane_count if rank else 0):
        layout = GroupLayout(
            source_offset=z * plane_stride,
            source_stride=lane_count,
            register_count=blocks.register_count,
            tap_stride=GROUP_SIZE,
            filter_stride=1,
            output_offset=z * plane_stride,
            output_stride=filter_stride,
        )
        basis_offsets = tap_offsets[lead_tap_count : lead_tap_count + rank]
        correlate_group(scratch, basis_offsets, filters.mixing_weights[group_index], scratch, layout, output_buffer)


@compile_subroutine
def _run_cascades(
    source: Array,
    source_offset: int,
    left: int,
    blocks: ColumnBlocks,
    cascades: Cascades,
    group_index: int,
    scratch: Array,
    run_table: Array,
) -> None:
    """The scratch space holds the group's responses, the copy to filter, and each filter's response to the box."""
    lane_count = count_lanes(source)
    depth, height, width = blocks.box
    copy_length, copy_plane_stride, copy_row_stride = compute_copy_strides(cascades, blocks.box, lane_count)
    copy = BoxLayout(GROUP_SIZE * blocks.filter_stride, copy_plane_stride, copy_row_stride)
    padded_width = (width + lane_count - 1) & -lane_count
    end_filter = min((group_index + 1) * GROUP_SIZE, len(cascades.stage_starts) - 1)
    fill_zeros(scratch, 0, copy.offset)
    for filter_index in range(group_index * GROUP_SIZE, end_filter):
        box_response_offset = copy.offset + copy_length + filter_index * depth * height * padded_width
        if left == 0:
            fill_zeros(scratch, copy.offset, copy_length)
            for z in range(depth + cascades.size[0] - 1):
                for y in range(height + cascades.size[1] - 1):
                    source_row = source_offset + z * blocks.source_plane_stride + y * blocks.source_row_stride
                    copy_row = copy.offset + z * copy.plane_stride + y * copy.row_stride
                    copy_range(source, source_row, scratch, copy_row, width + cascades.size[2] - 1)
            run_cascade(cascades, filter_index, blocks.box, scratch, copy, 0, run_table)
            for z in range(depth):
                for y in range(height):
                    copy_row = copy.offset + z * copy.plane_stride + y * copy.row_stride
                    response_row = box_response_offset + (z * height + y) * padded_width
                    copy_range(scratch, copy_row, scratch, response_row, padded_width)
        for z in range(depth):
            output_offset = filter_index % GROUP_SIZE * blocks.filter_stride + z * blocks.plane_stride
            for index in range(blocks.register_count):
                response_row = box_response_offset + (z * height + index * blocks.row_step) * padded_width
                response = load_vector(scratch, response_row + left + index * blocks.column_step)
                store_vector(scratch, output_offset + index * lane_count, response)


@compile_inline
def _dispatch_on_cascades(cascades: Cascades | None, source: Array, offset: int, left: int, arguments: Any) -> None:
    """Numba prunes a branch on `is None` only for a parameter, so the field is passed as one."""
    blocks, filters, group_index, scratch, tap_offsets, output_buffer = arguments
    if cascades is None:
        _run_passes(source, offset + left, blocks, filters, group_index, scratch, tap_offsets, output_buffer)
    else:
        _run_cascades(source, offset, left, blocks, cascades, group_index, scratch, tap_offsets)


@compile_inline
def correlate_block(
    source: Array,
    source_offset: int,
    left: int,
    blocks: ColumnBlocks,
    filters: PackedFilters,
    group_index: int,
    scratch: Array,
    tap_offsets: Array,
    output_buffer: Any,
) -> None:
    """Store in `scratch` a group's responses to the block at column `left` of the box at `source_offset`.

    Each group must visit the blocks of a box in order, and with a mixed bank each block must visit the groups in order.
    """
    arguments = (blocks, filters, group_index, scratch, tap_offsets, output_buffer)
    _dispatch_on_cascades(filters.cascades, source, source_offset, left, arguments)
