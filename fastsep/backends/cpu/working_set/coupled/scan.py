"""The scan under a `Coupling`.

It subtracts `Q u` and joins the channels before it takes each pixel's maximum over the filters. Otherwise a listed
code, whose plain correlation exceeds `lam` at the optimum, would hide the violations of other filters.
"""

import math
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution.microkernel import (
    GROUP_SIZE,
    ColumnBlocks,
    PackedFilters,
    correlate_block,
    plan_column_blocks,
)
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, load_l1_weights
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE
from fastsep.backends.cpu.runtime.parallel import run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, make_zeros, select_greater, take_magnitude
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_vector, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer
from fastsep.backends.cpu.working_set.code_lists import (
    CodeLists,
    append_codes,
    pack_key,
    scan_until_complete,
    unpack_key,
)
from fastsep.backends.cpu.working_set.coupled.coupling import Coupling, write_tile_maps
from fastsep.backends.cpu.working_set.coupled.tile_maps import (
    create_stencil,
    get_map_offset,
    sum_differences,
)
from fastsep.backends.cpu.working_set.scan import (
    MEASURE_COST,
    PeakMap,
    ScanPlan,
    divide_by_l1_weights,
    measure_tile,
    select_candidates,
    update_peak_map,
)
from fastsep.backends.cpu.working_set.winograd import WinogradPlan, correlate_transformed_block, transform_tile

_MAX_RELATIVE_EXCESS = 1e15  # of a correlation, so that the sum of the squares is finite in float32


@compile_subroutine
def _measure_coupling(
    map_buffer: Array,
    residual: ResidualBuffer,
    tile_index: int,
    lists: CodeLists,
    coupling: Coupling,
    statistics: Array,
) -> None:
    """Add `u^T Q u` and the group norm of all siblings to the statistics of the first."""
    siblings = coupling.siblings[tile_index]
    stencil = create_stencil(coupling.maps, residual, tile_index)
    quadratic_form = 0.0
    norm_sum = 0.0
    for index in range(lists.lengths[tile_index]):
        key = load_scalar(lists.keys, lists.starts[tile_index] + index)
        squared_norm = 0.0
        for channel in range(len(siblings)):
            value = np.float64(load_scalar(lists.values, lists.starts[siblings[channel]] + index))
            squared_norm += value * value
            if len(coupling.smoothness):
                differences = sum_differences(map_buffer, get_map_offset(coupling.maps, channel, key), stencil, key)
                quadratic_form += value * differences * load_scalar(coupling.smoothness, unpack_key(key)[0])
        quadratic_form += coupling.ridge * squared_norm
        if coupling.group_weight:
            norm_sum += math.sqrt(squared_norm)
    statistics[tile_index].squared_residual += quadratic_form
    statistics[tile_index].penalty_value += coupling.group_weight * norm_sum


@compile_subroutine
def _subtract_quadratic_gradient(
    responses: Array, blocks: ColumnBlocks, map_buffer: Array, map_offset: int, filter_index: int, coupling: Coupling
) -> None:
    """Subtract `Q u` from one filter's responses to the column block whose codes start at `map_offset`."""
    maps = coupling.maps
    real = responses.dtype.type
    negative_ridge = real(-coupling.ridge)
    smoothness = load_scalar(coupling.smoothness, filter_index) if len(coupling.smoothness) else real(0)
    map_step = blocks.row_step * maps.row_stride + blocks.column_step
    for z in range(blocks.plane_count):
        for index in range(blocks.register_count):
            offset = map_offset + z * maps.plane_stride + index * map_step
            response_offset = z * blocks.plane_stride + index * count_lanes(responses)
            codes = load_vector(map_buffer, offset)
            response = fma(negative_ridge, codes, load_vector(responses, response_offset))
            if smoothness:
                laplacian = make_zeros(responses, 1)
                for stride in (1, maps.row_stride, maps.plane_stride):
                    before = load_vector(map_buffer, offset - stride) - codes
                    laplacian += before + (load_vector(map_buffer, offset + stride) - codes)
                response = fma(smoothness, laplacian, response)
            store_vector(responses, response_offset, response)


@compile_inline
def _join_registers(
    scratch: Array,
    offset: int,
    workspace_stride: int,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    position: Any,
    has_l1_weights: bool,
) -> None:
    """Replace the first channel's register at `offset` by the equivalent correlations of its groups."""
    filter_index, image_index, z, y, x = position
    real = scratch.dtype.type
    inverse_unit = 1 / (regularizer.lam + coupling.group_weight)
    lam = real(regularizer.lam * inverse_unit)
    mu = real(coupling.group_weight * inverse_unit)
    squared_norms = make_zeros(scratch, 1)
    thresholds = squared_norms + lam
    min_thresholds = thresholds
    for channel in range(coupling.siblings.shape[1]):
        if has_l1_weights:
            thresholds = lam * load_l1_weights(regularizer, filter_index, image_index + channel, z, y, x)
            min_thresholds = min(thresholds, min_thresholds) if channel else thresholds
        responses = load_vector(scratch, offset + channel * workspace_stride)
        excess = fma(take_magnitude(responses, regularizer.positive), inverse_unit, -thresholds)
        excess = min(max(excess, 0), _MAX_RELATIVE_EXCESS)
        squared_norms = fma(excess, excess, squared_norms)
    ratios = math.sqrt(squared_norms) + min_thresholds
    if has_l1_weights:
        ratios /= mu + min_thresholds
    store_vector(scratch, offset, select_greater(squared_norms, 0, ratios * regularizer.lam, 0))


@compile_subroutine
def _join_channels(
    scratch: Array,
    blocks: ColumnBlocks,
    workspace_stride: int,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    tile: Any,
    left: int,
    filter_index: int,
) -> None:
    for z in range(blocks.plane_count):
        plane_offset = filter_index % GROUP_SIZE * blocks.filter_stride + z * blocks.plane_stride
        for index in range(blocks.register_count):
            offset = plane_offset + index * count_lanes(scratch)
            y = tile.y + index * blocks.row_step
            position = filter_index, tile.image_index, tile.z + z, y, tile.x + left + index * blocks.column_step
            if len(regularizer.l1_weights):  # one source, inlined twice: the common case loses its branches
                _join_registers(scratch, offset, workspace_stride, regularizer, coupling, position, True)
            else:
                _join_registers(scratch, offset, workspace_stride, regularizer, coupling, position, False)


@compile_subroutine
def _compute_peak_map(
    scratch: Array,
    int_scratch: Array,
    map_buffer: Array,
    residual: ResidualBuffer,
    tile_index: int,
    filters: PackedFilters,
    winograd: WinogradPlan | None,
    peak_map: PeakMap,
    workspace_stride: int,
    regularizer: PackedRegularizer,
    coupling: Coupling,
) -> None:
    tile = residual.tiles[tile_index]
    siblings = coupling.siblings[tile_index]
    fill_zeros(scratch, peak_map.start, peak_map.length)
    box = tile.depth, tile.height, tile.width
    blocks = plan_column_blocks(
        filters, box, tile.channel_stride, tile.plane_stride, tile.row_stride, int_scratch, True
    )
    if winograd is not None:  # decided when compiling
        for channel in range(len(siblings)):
            workspace = scratch[channel * workspace_stride :]
            transform_tile(residual.values, residual.tiles[siblings[channel]], filters.size, winograd, workspace)
    for block_index in range(blocks.block_count):
        left = block_index * count_lanes(scratch)
        for first_filter in range(0, filters.filter_count, GROUP_SIZE):
            member_count = min(GROUP_SIZE, filters.filter_count - first_filter)
            group_index = first_filter // GROUP_SIZE
            for channel in range(len(siblings)):
                workspace = scratch[channel * workspace_stride :]
                if winograd is None:
                    offset = residual.tiles[siblings[channel]].offset
                    correlate_block(
                        residual.values, offset, left, blocks, filters, group_index, workspace, int_scratch, None
                    )
                else:
                    correlate_transformed_block(left, blocks, winograd, group_index, workspace)
                for member in range(member_count if len(map_buffer) else 0):
                    filter_index = first_filter + member
                    map_offset = get_map_offset(coupling.maps, channel, pack_key(filter_index, 0, 0, left))
                    responses = workspace[member * blocks.filter_stride :]
                    _subtract_quadratic_gradient(responses, blocks, map_buffer, map_offset, filter_index, coupling)
            if coupling.group_weight:
                for filter_index in range(first_filter, first_filter + member_count):
                    _join_channels(scratch, blocks, workspace_stride, regularizer, coupling, tile, left, filter_index)
            elif len(regularizer.l1_weights):
                divide_by_l1_weights(scratch, blocks, regularizer, tile, left, first_filter, member_count)
            update_peak_map(scratch, blocks, filters, peak_map, left, first_filter, regularizer.positive)


@compile_subroutine
def _append_groups(lists: CodeLists, siblings: Array, keys: Array) -> bool:
    """List the keys in all sibling tiles, or in none if the free slots have run out."""
    length = lists.lengths[siblings[0]]
    for sibling in siblings:
        if not append_codes(lists, sibling, keys):
            for other in siblings:
                lists.lengths[other] = length
            return False
    return True


@compile_kernel
def _scan_coupled_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    target: Array,
    filters: PackedFilters,
    winograd: WinogradPlan | None,
    peak_map: PeakMap,
    workspace_stride: int,
    lists: CodeLists,
    snapshot: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    is_pending: Array,
    correlates: bool,
    statistics: Array,
) -> None:
    real = scratch.dtype.type
    map_buffer = scratch[coupling.siblings.shape[1] * workspace_stride :][: coupling.maps.length]
    map_buffer[:] = 0
    for task_index in claim_tasks(queue):
        tile_index = coupling.first_tiles[task_index]
        if not is_pending[tile_index]:
            continue
        siblings = coupling.siblings[tile_index]
        write_tile_maps(map_buffer, coupling, residual, snapshot, tile_index, real(1))
        for sibling in siblings:
            measure_tile(residual, sibling, target, filters.size, lists, regularizer, statistics)
        _measure_coupling(map_buffer, residual, tile_index, lists, coupling, statistics)
        if correlates:
            _compute_peak_map(
                scratch,
                int_scratch,
                map_buffer,
                residual,
                tile_index,
                filters,
                winograd,
                peak_map,
                workspace_stride,
                regularizer,
                coupling,
            )
            tile = residual.tiles[tile_index]
            threshold = statistics[tile_index].scan_lam
            key_count, peak = select_candidates(scratch, peak_map, tile, lists, tile_index, threshold, int_scratch)
            for sibling in siblings:
                statistics[sibling].peak_correlation = peak
            is_pending[tile_index] = not _append_groups(lists, siblings, int_scratch[:key_count])
        write_tile_maps(map_buffer, coupling, residual, snapshot, tile_index, real(0))


def scan_coupled_tiles(
    plan: ScanPlan,
    residual: ResidualBuffer,
    target: Array,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    statistics: Array,
    is_pending: Array,
    pixel_count: int,
    *,
    correlates: bool,
) -> CodeLists:
    """As `scan_tiles`. Only the sums of the siblings' statistics have a meaning."""
    cost = pixel_count * (MEASURE_COST + plan.pixel_cost * correlates)
    # Each channel has the scratch space of a plain scan, and the tile maps follow. Only the first peak map is used.
    workspace_stride = round_up(plan.scratch.float_count, CACHE_LINE)
    scratch = plan.scratch._replace(float_count=coupling.siblings.shape[1] * workspace_stride + coupling.maps.length)

    def run_scan(lists: CodeLists) -> None:
        # A thread reads adjacent lists, which others may move and extend; their old slots keep their contents.
        snapshot = lists._replace(starts=lists.starts.copy(), lengths=lists.lengths.copy())
        run_kernel(
            _scan_coupled_tiles,
            len(coupling.first_tiles),
            cost,
            scratch,
            residual,
            target,
            plan.filters,
            plan.winograd,
            plan.peak_map,
            workspace_stride,
            lists,
            snapshot,
            regularizer,
            coupling,
            is_pending,
            correlates,
            statistics,
        )

    return scan_until_complete(run_scan, lists)
