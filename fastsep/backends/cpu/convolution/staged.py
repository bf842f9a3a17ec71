"""Correlation at any stride, straight into the output.

A dense filter is one *stage*, a separable one has a stage for each axis, and a mixed bank ends with a stage that mixes
the responses of its basis. A stage computes only the positions that the stride keeps. For that, each row of a tile
is split into its *phases*, the columns that are equal modulo the stride, so that the pixels of adjacent outputs are
adjacent.

A stage computes *pairs* of output registers, whose two *members* share their loads: two filters at one position, or
one filter at two adjacent positions.
"""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box, copy_range
from fastsep.backends.cpu.convolution.staged_plan import (
    BLOCK_REGISTERS,
    END_OF_TAPS,
    PREFETCH_DISTANCE,
    StagedPlan,
)
from fastsep.backends.cpu.convolution.tiles import TileGrid, locate_tile
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE, as_kernel_input
from fastsep.backends.cpu.runtime.parallel import run_kernel
from fastsep.backends.cpu.runtime.simd import VECTOR_BYTES, count_lanes, fma, fma_pair, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import (
    load_indexed,
    load_scalar,
    load_triple,
    prefetch_line,
    store_in_order,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_REGISTERS_PER_LINE = CACHE_LINE // VECTOR_BYTES
_MIXED_REGISTERS = (1 << 14) // VECTOR_BYTES  # of the basis responses, which then stay in the first-level cache


class _Layout(NamedTuple):
    """Of the outputs of a stage for a group of filters."""

    offset: int
    filter_stride: int
    plane_stride: int
    row_stride: int


class _Registers(NamedTuple):
    """The offsets of the first member of each pair of a stage."""

    pair_count: int
    sources: Array
    outputs: Array


class _Workspace(NamedTuple):
    """The arrays of a `StagedPlan`, and the scratch space of a thread."""

    tiling: Any
    stages: Array
    tap_offsets: Array
    taps: Array
    mixing_matrix: Array
    scratch: Array
    pair_counts: Array  # of each stage
    tables: Array  # for each stage, the `sources` and then the `outputs` of its `_Registers`


@compile_subroutine
def _load_phases(image: Array, tiling: Any, corner: Any, source_box: Any, scratch: Array) -> None:
    """Copy the pixels that the outputs from `corner` on read, with each row split into its phases."""
    shape = load_triple(tiling.source_shape, 0)
    stride = load_triple(tiling.stride, 0)
    origin = load_triple(tiling.origin, 0)
    front = corner[0] * stride[0] - origin[0]
    top = corner[1] * stride[1] - origin[1]
    left = corner[2] * stride[2] - origin[2]
    for channel in range(tiling.channel_count):
        image_offset = channel * shape[0] * shape[1] * shape[2]
        layout = BoxLayout(channel * tiling.channel_stride, tiling.plane_stride, tiling.row_stride)
        if stride[2] == 1:
            box_corner = (front, top, left)
            copy_padded_box(image, image_offset, shape, tiling.mode, box_corner, source_box, scratch, layout)
            continue
        row_layout = BoxLayout(tiling.row_offset, layout.plane_stride, layout.row_stride)
        row_box = (1, 1, source_box[2])
        for z in range(source_box[0]):
            for y in range(source_box[1]):
                row_corner = (front + z, top + y, left)
                copy_padded_box(image, image_offset, shape, tiling.mode, row_corner, row_box, scratch, row_layout)
                row_offset = layout.offset + z * layout.plane_stride + y * layout.row_stride
                for phase in range(min(stride[2], tiling.size[2])):
                    target = scratch[row_offset + phase * tiling.phase_stride :]
                    for x in range((source_box[2] - phase + stride[2] - 1) // stride[2]):
                        target[x] = load_scalar(scratch, row_layout.offset + phase + x * stride[2])


@compile_subroutine
def _list_registers(stage: Any, box: Any, lane_count: int, layout: _Layout, sources: Array, outputs: Array) -> int:
    """Fill in the offsets of the first member of each pair in a `box`, and return their number.

    Along each axis the last pair overlaps the previous one, and the last block repeats its last pair.
    """
    depth = 1 + stage.distance[0]
    height = 1 + stage.distance[1]
    width = lane_count + stage.distance[2]
    count = 0
    for unclipped_z in range(0, box[0], depth):
        z = min(unclipped_z, box[0] - depth)
        for unclipped_y in range(0, box[1], height):
            y = min(unclipped_y, box[1] - height)
            for unclipped_x in range(0, box[2], width):
                x = min(unclipped_x, box[2] - width)
                sources[count] = z * stage.source_plane_step + y * stage.source_row_step + x
                outputs[count] = z * layout.plane_stride + y * layout.row_stride + x
                count += 1
    for index in range(count, count + BLOCK_REGISTERS + PREFETCH_DISTANCE):
        sources[index] = sources[count - 1]
        outputs[index] = outputs[count - 1]
    return count


@compile_subroutine
def _correlate_pairs(
    source: Array,
    tap_offsets: tuple[Array, Array],
    taps: tuple[Array, Array],
    registers: _Registers,
    outputs: tuple[Array, Array],
    prefetches: bool,
) -> None:
    """`tap_offsets`, `taps` and `outputs` have an entry for each member."""
    first_offsets, second_offsets = tap_offsets
    # A block may span rows, so that no width leaves registers unused. Its sums stay in registers over all taps.
    for index in range(0, registers.pair_count, BLOCK_REGISTERS):
        if prefetches:
            for register_index in range(0, BLOCK_REGISTERS, _REGISTERS_PER_LINE):
                output_offset = load_scalar(registers.outputs, index + PREFETCH_DISTANCE + register_index)
                prefetch_line(outputs[0], output_offset)
                prefetch_line(outputs[1], output_offset)
        first_sums = make_zeros(source, BLOCK_REGISTERS)
        second_sums = make_zeros(source, BLOCK_REGISTERS)
        tap_index = 0
        while load_scalar(first_offsets, tap_index) != END_OF_TAPS:
            pixels = load_indexed(first_sums, source, load_scalar(first_offsets, tap_index), registers.sources, index)
            first_sums, second_sums = fma_pair(
                load_scalar(taps[0], tap_index), load_scalar(taps[1], tap_index), pixels, first_sums, second_sums
            )
            tap_index += 1
        tap_index += 1
        while load_scalar(first_offsets, tap_index) != END_OF_TAPS:
            pixels = load_indexed(first_sums, source, load_scalar(first_offsets, tap_index), registers.sources, index)
            first_sums = fma(load_scalar(taps[0], tap_index), pixels, first_sums)
            pixels = load_indexed(first_sums, source, load_scalar(second_offsets, tap_index), registers.sources, index)
            second_sums = fma(load_scalar(taps[1], tap_index), pixels, second_sums)
            tap_index += 1
        store_in_order(outputs[0], 0, registers.outputs, index, first_sums)
        store_in_order(outputs[1], 0, registers.outputs, index, second_sums)


@compile_inline
def _get_buffer_layout(stage: Any) -> _Layout:
    return _Layout(stage.buffer_offset, stage.buffer_filter_stride, stage.buffer_plane_stride, stage.buffer_row_stride)


@compile_inline
def _select_filter(layout: _Layout, filter_index: int) -> _Layout:
    offset = layout.offset + filter_index * layout.filter_stride
    return _Layout(offset, layout.filter_stride, layout.plane_stride, layout.row_stride)


@compile_subroutine
def _copy_buffer(scratch: Array, buffer: _Layout, group_size: int, box: Any, output: Array, layout: _Layout) -> None:
    for member in range(group_size):
        for z in range(box[0]):
            for y in range(box[1]):
                source = buffer.offset + member * buffer.filter_stride + z * buffer.plane_stride + y * buffer.row_stride
                target = layout.offset + member * layout.filter_stride + z * layout.plane_stride + y * layout.row_stride
                copy_range(scratch, source, output, target, box[2])


@compile_inline
def _measure_source_box(tiling: Any, box: Any) -> Any:
    stride = load_triple(tiling.stride, 0)
    size = load_triple(tiling.size, 0)
    return (box[0] - 1) * stride[0] + size[0], (box[1] - 1) * stride[1] + size[1], (box[2] - 1) * stride[2] + size[2]


@compile_inline
def _list_stage_registers(work: _Workspace, box: Any, padded_box: Any, output_layout: _Layout) -> None:
    source_box = _measure_source_box(work.tiling, padded_box)
    for stage_index, stage in enumerate(work.stages):
        depth = source_box[0] if stage.is_depth_pending else padded_box[0]
        height = source_box[1] if stage.is_height_pending else padded_box[1]
        layout = _get_buffer_layout(stage) if stage_index < len(work.stages) - 1 or padded_box != box else output_layout
        sources = work.tables[2 * stage_index * work.tiling.table_length :]
        outputs = sources[work.tiling.table_length :]
        stage_box = (depth, height, padded_box[2])
        work.pair_counts[stage_index] = _list_registers(
            stage, stage_box, count_lanes(work.scratch), layout, sources, outputs
        )


@compile_inline
def _run_stages(work: _Workspace, first_filter: int, output: Array, output_layout: _Layout, prefetches: bool) -> None:
    """The stages of one group of filters, or of the basis of a mixed bank, on the loaded tile."""
    for stage_index in range(len(work.stages) - (len(work.mixing_matrix) > 0)):
        stage = work.stages[stage_index]
        is_last = not stage.is_depth_pending
        target = output if is_last else work.scratch
        layout = output_layout if is_last else _get_buffer_layout(stage)
        distance = stage.filter_distance * layout.filter_stride + stage.distance[0] * layout.plane_stride
        distance += stage.distance[1] * layout.row_stride + stage.distance[2]
        sources = work.tables[2 * stage_index * work.tiling.table_length :]
        registers = _Registers(work.pair_counts[stage_index], sources, sources[work.tiling.table_length :])
        offsets = work.tap_offsets[0, stage.first_tap :], work.tap_offsets[1, stage.first_tap :]
        for index in range(work.tiling.group_size - stage.filter_distance):
            source = work.scratch[index * stage.source_filter_step :]
            first_taps = work.taps[first_filter + index, 0, stage.first_tap :]
            second_taps = work.taps[first_filter + index + stage.filter_distance, 1, stage.first_tap :]
            first_output = target[layout.offset + index * layout.filter_stride :]
            outputs = first_output, first_output[distance:]
            _correlate_pairs(source, offsets, (first_taps, second_taps), registers, outputs, prefetches and is_last)


@compile_inline
def _mix_responses(work: _Workspace, box: Any, is_padded: bool, output: Array, tile_layout: _Layout) -> None:
    """The last stage of a mixed bank. Its inner loop is over the filters, which read the same responses."""
    stage = work.stages[-1]
    filter_count, rank = work.mixing_matrix.shape
    group_size = min(filter_count, 2)
    pair_count = work.pair_counts[len(work.stages) - 1]
    sources = work.tables[2 * (len(work.stages) - 1) * work.tiling.table_length :]
    offsets = work.tap_offsets[0, stage.first_tap :], work.tap_offsets[1, stage.first_tap :]
    chunk_size = pair_count if is_padded else (_MIXED_REGISTERS // (rank * BLOCK_REGISTERS) + 1) * BLOCK_REGISTERS
    for start in range(0, pair_count, chunk_size):
        chunk = sources[start:]
        registers = _Registers(min(chunk_size, pair_count - start), chunk, chunk[work.tiling.table_length :])
        for unclipped_filter in range(0, filter_count, group_size):
            first_filter = min(unclipped_filter, filter_count - group_size)
            output_layout = _select_filter(tile_layout, first_filter)
            layout = _get_buffer_layout(stage) if is_padded else output_layout
            first_output = (work.scratch if is_padded else output)[layout.offset :]
            outputs = first_output, first_output[(group_size - 1) * layout.filter_stride :]
            weights = work.mixing_matrix[first_filter], work.mixing_matrix[first_filter + group_size - 1]
            _correlate_pairs(work.scratch, offsets, weights, registers, outputs, not is_padded)
            if is_padded:
                _copy_buffer(work.scratch, layout, group_size, box, output, output_layout)


@compile_kernel
def _correlate_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    image: Array,
    tilings: Array,
    stages: Array,
    tap_offsets: Array,
    taps: Array,
    mixing_matrix: Array,
    output: Array,
    map_stride: int,
) -> None:
    tiling = tilings[0]
    work = _Workspace(
        tiling, stages, tap_offsets, taps, mixing_matrix, scratch, int_scratch, int_scratch[len(stages) :]
    )
    output_shape = load_triple(tiling.output_shape, 0)
    tiles = TileGrid(output_shape, load_triple(tiling.tile_shape, 0), load_triple(tiling.tile_counts, 0))
    _, height, width = output_shape
    min_box = load_triple(tiling.min_box, 0)
    is_mixed = len(mixing_matrix) > 0
    buffer = _get_buffer_layout(stages[-1 - is_mixed])
    batch_count = (len(taps) - 1) // tiling.filters_per_task + 1
    loaded_tile = -1
    listed_box = (0, 0, 0)
    for task_index in claim_tasks(queue):
        tile_index, batch_index = divmod(task_index, batch_count)
        corner, box = locate_tile(tiles, tile_index)
        tile_layout = _Layout((corner[0] * height + corner[1]) * width + corner[2], map_stride, height * width, width)
        # A tile that is smaller than a pair is computed in the buffer of the last stage, and then copied.
        padded_box = (max(box[0], min_box[0]), max(box[1], min_box[1]), max(box[2], min_box[2]))
        is_padded = padded_box != box
        if tile_index != loaded_tile:
            _load_phases(image, tiling, corner, _measure_source_box(tiling, box), scratch)
            loaded_tile = tile_index
        if box != listed_box:
            _list_stage_registers(work, box, padded_box, tile_layout)
            listed_box = box
        end_filter = min((batch_index + 1) * tiling.filters_per_task, len(taps))
        for unclipped_filter in range(batch_index * tiling.filters_per_task, end_filter, tiling.group_size):
            first_filter = min(unclipped_filter, len(taps) - tiling.group_size)  # the last group may overlap
            writes_output = not (is_mixed or is_padded)
            output_layout = _select_filter(tile_layout, first_filter)
            layout = output_layout if writes_output else _select_filter(buffer, first_filter if is_mixed else 0)
            _run_stages(work, first_filter, output if writes_output else scratch, layout, writes_output)
            if is_padded and not is_mixed:
                _copy_buffer(scratch, buffer, tiling.group_size, box, output, output_layout)
        if is_mixed:
            _mix_responses(work, box, is_padded, output, tile_layout)


def correlate_stages(image: Array, plan: StagedPlan, out: Array, map_stride: int) -> None:
    """As `correlate_volume`."""
    layout = plan.layout
    pixels = as_kernel_input(image, out.dtype)
    arguments = (layout.tilings, layout.stages, layout.tap_offsets, plan.taps, plan.mixing_matrix, out, map_stride)
    run_kernel(_correlate_tiles, layout.task_count, plan.cost, layout.scratch_size, pixels, *arguments)
