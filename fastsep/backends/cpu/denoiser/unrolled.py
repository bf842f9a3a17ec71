"""One fused stage of the denoiser: analysis, shrinkage and synthesis run on each column block, and store no map.

The synthesis scatters. After its column pass, a column block adds each filter to one sum for each row
tap. Only when all filters are summed are those sums shifted horizontally and added to the tile.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import REFLECT
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import round_up
from fastsep.backends.common.workers import get_worker_count
from fastsep.backends.cpu.convolution.cascade import Cascades, run_cascade
from fastsep.backends.cpu.convolution.microkernel import (
    GROUP_SIZE,
    SLACK_ROWS,
    ColumnBlocks,
    PackedFilters,
    correlate_axis,
    correlate_block,
    estimate_pixel_cost,
    measure_workspace,
    pack_filters,
    plan_column_blocks,
)
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box, copy_range, fill_zeros
from fastsep.backends.cpu.convolution.tiles import TileGrid, create_grid, locate_tile
from fastsep.backends.cpu.denoiser.shrinkage import PARAMETER_COUNT, accumulate_group, apply_shrinkage
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_lane_count
from fastsep.backends.cpu.runtime.simd_memory import (
    load_broadcast,
    load_scalar,
    load_strided,
    load_vector,
    store_strided,
    store_vector,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

TAP_COUNT = 9
_RADIUS = TAP_COUNT // 2
_TAPS_PER_PASS = 3  # row taps whose coefficients stay in registers
_MAX_TILE_WIDTH = 640
_MIN_TILE_HEIGHT = 16
_MAX_TILE_HEIGHT = 64


class PackedStage(NamedTuple):
    """The parameters of a stage, as the kernel reads them."""

    analysis: PackedFilters
    table: Array
    synthesis_columns: Array  # (K, TAP_COUNT): the vertical factors, reversed
    synthesis_rows: Array  # (K, TAP_COUNT)
    data_weight: float
    context_blur: Cascades


class StageState(NamedTuple):
    """What one stage passes to the next."""

    estimate: Array  # (planes, H, W)
    context: Array  # (GROUP_SIZE, planes, H, W); with an empty first axis, it stands for zeros


class _StageScratchLayout(NamedTuple):
    """Strides and offsets in a thread's scratch space."""

    row_stride: int  # of a plane
    plane_stride: int
    block_stride: int  # from one column block to the next
    estimate_offset: int  # one plane
    context_offset: int  # four planes
    noise_offset: int  # one plane
    input_context_offset: int  # four column blocks
    output_context_offset: int  # four column blocks
    tap_sums_offset: int  # one column block for each row tap


class _StagePlan(NamedTuple):
    grid: TileGrid
    tile_count: int
    cost: int
    layout: _StageScratchLayout
    scratch_size: ScratchSize


def pack_stage(
    analysis: Array, table: Array, synthesis: Array, data_weight: float, context_blur: Cascades
) -> PackedStage:
    return PackedStage(
        analysis=pack_filters(analysis[1], [analysis[0]]),
        table=table.copy(),
        synthesis_columns=synthesis[0, :, ::-1].copy(),
        synthesis_rows=synthesis[1].copy(),
        data_weight=data_weight,
        context_blur=context_blur,
    )


@compile_inline
def _shrink_group(
    scratch: Array, blocks: ColumnBlocks, table: Array, group_index: int, layout: _StageScratchLayout
) -> None:
    """Replace a group's responses with its noise maps, and add its energy to the output context."""
    lane_count = count_lanes(scratch)
    for offset in range(0, blocks.register_count * lane_count, lane_count):
        responses = load_strided(scratch, offset, blocks.filter_stride, GROUP_SIZE)
        context = load_strided(scratch, layout.input_context_offset + offset, layout.block_stride, GROUP_SIZE)
        noise, energy = apply_shrinkage(table, group_index * PARAMETER_COUNT, responses, context)
        accumulate_group(scratch, layout.output_context_offset + offset, layout.block_stride, energy)
        store_strided(scratch, offset, blocks.filter_stride, noise)


@compile_subroutine
def _process_group(
    scratch: Array, blocks: ColumnBlocks, stage: PackedStage, group_index: int, layout: _StageScratchLayout
) -> None:
    """Shrink a group's responses, and add the synthesis of its noise maps to the sums of the row taps."""
    _shrink_group(scratch, blocks, stage.table, group_index, layout)
    lane_count = count_lanes(scratch)
    row_count = blocks.register_count - 2 * _RADIUS
    map_stride = blocks.filter_stride
    for member_index in range(GROUP_SIZE):
        map_offset = member_index * map_stride
        column_taps = stage.synthesis_columns[group_index * GROUP_SIZE + member_index]
        correlate_axis(scratch, map_offset, row_count, lane_count, column_taps, map_offset, lane_count)
    # Three taps of four filters fill 12 registers, so the inner loop loads no coefficient.
    for first_tap in range(0, TAP_COUNT, _TAPS_PER_PASS):
        tap_offset = group_index * GROUP_SIZE * TAP_COUNT + first_tap
        taps_0 = load_broadcast(stage.synthesis_rows, tap_offset, _TAPS_PER_PASS)
        taps_1 = load_broadcast(stage.synthesis_rows, tap_offset + TAP_COUNT, _TAPS_PER_PASS)
        taps_2 = load_broadcast(stage.synthesis_rows, tap_offset + 2 * TAP_COUNT, _TAPS_PER_PASS)
        taps_3 = load_broadcast(stage.synthesis_rows, tap_offset + 3 * TAP_COUNT, _TAPS_PER_PASS)
        for offset in range(0, row_count * lane_count, lane_count):
            sums_offset = layout.tap_sums_offset + first_tap * layout.block_stride + offset
            sums = load_strided(scratch, sums_offset, layout.block_stride, _TAPS_PER_PASS)
            sums = fma(taps_0, load_vector(scratch, offset), sums)
            sums = fma(taps_1, load_vector(scratch, offset + map_stride), sums)
            sums = fma(taps_2, load_vector(scratch, offset + 2 * map_stride), sums)
            sums = fma(taps_3, load_vector(scratch, offset + 3 * map_stride), sums)
            store_strided(scratch, sums_offset, layout.block_stride, sums)


@compile_subroutine
def _process_column_block(
    scratch: Array, int_scratch: Array, blocks: ColumnBlocks, stage: PackedStage, layout: _StageScratchLayout, left: int
) -> None:
    """Update the context planes at column `left` of a tile, and add to its noise plane."""
    lane_count = count_lanes(scratch)
    # Contiguous copies of the context stay in the first-level cache for all groups.
    for row in range(blocks.register_count):
        plane_offset = layout.context_offset + row * layout.row_stride + left
        context = load_strided(scratch, plane_offset, layout.plane_stride, GROUP_SIZE)
        store_strided(scratch, layout.input_context_offset + row * lane_count, layout.block_stride, context)
        store_strided(scratch, layout.output_context_offset + row * lane_count, layout.block_stride, context)
    fill_zeros(scratch, layout.tap_sums_offset, TAP_COUNT * layout.block_stride)
    for group_index in range(len(stage.table)):
        correlate_block(
            scratch, layout.estimate_offset, left, blocks, stage.analysis, group_index, scratch, int_scratch, None
        )
        _process_group(scratch, blocks, stage, group_index, layout)
    for row in range(blocks.register_count):
        plane_offset = layout.context_offset + row * layout.row_stride + left
        energy = load_strided(scratch, layout.output_context_offset + row * lane_count, layout.block_stride, GROUP_SIZE)
        store_strided(scratch, plane_offset, layout.plane_stride, energy)
    for tap_index in range(TAP_COUNT):
        for row in range(blocks.register_count - 2 * _RADIUS):
            noise_offset = layout.noise_offset + row * layout.row_stride + left + tap_index
            tap_sum = load_vector(scratch, layout.tap_sums_offset + tap_index * layout.block_stride + row * lane_count)
            store_vector(scratch, noise_offset, load_vector(scratch, noise_offset) + tap_sum)


@compile_kernel
def _run_stage(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    highpass: Array,
    state: StageState,
    stage: PackedStage,
    grid: TileGrid,
    layout: _StageScratchLayout,
    next_state: StageState,
) -> None:
    shape = highpass.shape
    row_stride = layout.row_stride
    data_weight = scratch.dtype.type(stage.data_weight)
    for tile_index in claim_tasks(queue):
        (plane_index, top, left), (_, height, width) = locate_tile(grid, tile_index)
        # The synthesis reads responses up to _RADIUS outside the tile, and those read pixels as far again.
        response_box = (1, height + 2 * _RADIUS, width + 2 * _RADIUS)
        input_box = (1, height + 4 * _RADIUS, width + 4 * _RADIUS)
        corner = (plane_index, top - 2 * _RADIUS, left - 2 * _RADIUS)
        fill_zeros(scratch, layout.estimate_offset, layout.input_context_offset - layout.estimate_offset)
        destination = BoxLayout(layout.estimate_offset, layout.plane_stride, row_stride)
        copy_padded_box(state.estimate, 0, shape, REFLECT, corner, input_box, scratch, destination)
        for map_index in range(len(state.context)):
            map_offset = map_index * highpass.size
            plane_offset = layout.context_offset + map_index * layout.plane_stride
            destination = BoxLayout(plane_offset, layout.plane_stride, row_stride)
            copy_padded_box(state.context, map_offset, shape, REFLECT, corner, input_box, scratch, destination)
            run_cascade(stage.context_blur, 0, response_box, scratch, destination, 0, int_scratch)

        blocks = plan_column_blocks(stage.analysis, response_box, 0, 0, row_stride, int_scratch, True)
        for block_index in range(blocks.block_count):
            _process_column_block(scratch, int_scratch, blocks, stage, layout, block_index * count_lanes(scratch))

        for row in range(height):
            image_offset = (plane_index * shape[1] + top + row) * shape[2] + left
            noise_offset = layout.noise_offset + row * row_stride + 2 * _RADIUS
            output_row = next_state.estimate[plane_index, top + row, left : left + width]
            for column in range(width):
                estimate = load_scalar(state.estimate, image_offset + column)
                residual = load_scalar(highpass, image_offset + column) - estimate
                output_row[column] = estimate - load_scalar(scratch, noise_offset + column) + data_weight * residual
            context_offset = layout.context_offset + (row + _RADIUS) * row_stride + _RADIUS
            for map_index in range(len(next_state.context)):
                source_offset = context_offset + map_index * layout.plane_stride
                copy_range(scratch, source_offset, next_state.context, map_index * highpass.size + image_offset, width)


@lru_cache(maxsize=16)
def _plan_stage(shape: Shape, dtype: np.dtype, filter_count: int, worker_count: int) -> _StagePlan:
    lane_count = get_lane_count(dtype)
    tiles_per_row = math.ceil(shape[-1] / _MAX_TILE_WIDTH)
    tile_width = round_up(math.ceil(shape[-1] / tiles_per_row), lane_count)
    # No sum depends on the tile height, so it may follow the worker count.
    rows_per_worker = round_up(math.prod(shape[:-1]) * tiles_per_row // worker_count, 8)
    grid, tile_count = create_grid(shape, (min(max(rows_per_worker, _MIN_TILE_HEIGHT), _MAX_TILE_HEIGHT), tile_width))
    _, height, width = grid.box

    factors = np.zeros((filter_count, TAP_COUNT), dtype)
    filters = pack_filters(factors, [factors])
    float_count, int_count = measure_workspace(filters, (1, height + 2 * _RADIUS + SLACK_ROWS, lane_count))
    row_stride = compute_row_pitch(width + 4 * _RADIUS + lane_count, dtype)
    plane_stride = (height + 4 * _RADIUS + SLACK_ROWS) * row_stride
    block_stride = (height + TAP_COUNT) * lane_count
    region_sizes = {
        "estimate_offset": plane_stride,
        "context_offset": GROUP_SIZE * plane_stride,
        "noise_offset": plane_stride,
        "input_context_offset": GROUP_SIZE * block_stride,
        "output_context_offset": GROUP_SIZE * block_stride,
        "tap_sums_offset": TAP_COUNT * block_stride,
    }
    offsets = {}
    for name, size in region_sizes.items():
        offsets[name] = float_count
        float_count += size
    return _StagePlan(
        grid=grid,
        tile_count=tile_count,
        cost=4 * math.prod(shape) * estimate_pixel_cost(filters),
        layout=_StageScratchLayout(row_stride, plane_stride, block_stride, **offsets),
        scratch_size=ScratchSize(dtype, float_count, max(int_count, 2 * TAP_COUNT)),
    )


def run_stages(
    stages: Sequence[PackedStage],
    highpass: Array,
    context: Array | None = None,
    estimate: Array | None = None,
    increments: Sequence[Array] = (),
) -> StageState:
    """The estimate of the contiguous `(planes, H, W)`, and the context that the last stage *read*. Edges reflect.

    A stage blurs its context as it reads it. The first stage reads `context`, or zeros, and `estimate`, or `highpass`.
    `increments[i]`, if there are any, is added to the estimate of stage `i`.
    """
    filter_count = GROUP_SIZE * len(stages[0].table)
    plan = _plan_stage(highpass.shape, highpass.dtype, filter_count, get_worker_count())
    no_context = np.empty((0, *highpass.shape), highpass.dtype)
    state = StageState(highpass if estimate is None else estimate, no_context if context is None else context)
    for stage_index, stage in enumerate(stages):
        is_last = stage_index == len(stages) - 1
        next_context = no_context if is_last else np.empty((GROUP_SIZE, *highpass.shape), highpass.dtype)
        next_state = StageState(np.empty_like(highpass), next_context)
        run_kernel(
            _run_stage,
            plan.tile_count,
            plan.cost,
            plan.scratch_size,
            highpass,
            state,
            stage,
            plan.grid,
            plan.layout,
            next_state,
        )
        if increments:
            np.add(next_state.estimate, increments[stage_index], out=next_state.estimate)
        state = StageState(next_state.estimate, state.context if is_last else next_context)
    return (
        state
        if len(state.context)
        else StageState(state.estimate, np.zeros((GROUP_SIZE, *highpass.shape), highpass.dtype))
    )
