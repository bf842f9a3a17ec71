"""The fused scan: correlates the residual with every filter, and lists the codes that most violate optimality.

No map is stored. For each pixel of a tile, the scan keeps the largest correlation and its filter in a
*peak map*; local maxima of that map above the threshold join the list with the value zero. A dense bank is
scanned in full, since fitting a low-rank basis to screen with costs more than it saves on 512x512. Arithmetic on
16-bit integers, with a bound on its error, makes the scan of a separable bank only 15% faster with AVX2.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.penalty_methods import compute_value
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution.cascade import BLOCK_ROWS
from fastsep.backends.cpu.convolution.microkernel import (
    GROUP_SIZE,
    ColumnBlocks,
    PackedFilters,
    correlate_block,
    estimate_pixel_cost,
    finish_response,
    measure_workspace,
    plan_column_blocks,
)
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, get_l1_weight, load_l1_weights
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import (
    compare_greater,
    count_lanes,
    count_trailing_zeros,
    get_lane_count,
    get_tag,
    make_zeros,
    reduce_max,
    select_greater,
    tag_magnitude,
    take_magnitude,
)
from fastsep.backends.cpu.runtime.simd_memory import (
    load_masked,
    load_scalar,
    load_strided,
    load_vector,
    store_strided,
    store_vector,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer, get_atom_offset
from fastsep.backends.cpu.working_set.code_lists import (
    CodeLists,
    append_codes,
    pack_key,
    scan_until_complete,
    unpack_key,
)
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout
from fastsep.backends.cpu.working_set.winograd import (
    WinogradPlan,
    correlate_transformed_block,
    plan_winograd,
    transform_tile,
)

MEASURE_COST = 32  # of a tile's sums, for each pixel, in multiply-adds
_MASK_BITS = 64


class PeakMap(NamedTuple):
    """Where a tile's largest correlations lie in the scratch space, inside a border of zeros."""

    start: int  # of the border
    offset: int  # of the tile's corner
    plane_stride: int  # zero for an axis that the data lacks, like `row_stride`
    row_stride: int
    length: int  # this far on lies the first filter of each correlation's group; its tag says which member
    min_ratio: float = 1.0  # of a candidate's correlation to that of each adjacent pixel


class ScanPlan(NamedTuple):
    """The scan of one layout with one bank."""

    filters: PackedFilters
    peak_map: PeakMap
    scratch: ScratchSize
    pixel_cost: int  # without Winograd's saving, by which fewer sweeps would only lead to more scans
    winograd: WinogradPlan | None


@compile_subroutine
def measure_tile(
    residual: ResidualBuffer,
    tile_index: int,
    target: Array,
    size: Any,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    statistics: Array,
) -> None:
    tile = residual.tiles[tile_index]
    squared_residual = 0.0
    residual_dot_target = 0.0
    for channel in range(tile.channel_count):
        for z in range(tile.depth):
            for y in range(tile.height):
                row_offset = get_atom_offset(tile, z + size[0] // 2, y + size[1] // 2, size[2] // 2)
                row_offset += channel * tile.channel_stride
                for offset in range(row_offset, row_offset + tile.width):
                    weighted = np.float64(load_scalar(residual.values, offset))
                    unweighted = weighted
                    if len(residual.weights):
                        unweighted /= max(load_scalar(residual.weights, offset), 1e-300)
                    squared_residual += unweighted * weighted
                    residual_dot_target += unweighted * load_scalar(target, offset)
    penalty_value = 0.0
    start = lists.starts[tile_index]
    for slot in range(start, start + lists.lengths[tile_index]):
        filter_index, z, y, x = unpack_key(load_scalar(lists.keys, slot))
        weight = get_l1_weight(regularizer, filter_index, tile.image_index, tile.z + z, tile.y + y, tile.x + x)
        magnitude = np.float64(abs(load_scalar(lists.values, slot)))
        penalty_value += compute_value(regularizer.penalty, magnitude, regularizer.lam * weight)
    statistics[tile_index].squared_residual = squared_residual
    statistics[tile_index].residual_dot_target = residual_dot_target
    statistics[tile_index].penalty_value = penalty_value


@compile_subroutine
def divide_by_l1_weights(
    scratch: Array,
    blocks: ColumnBlocks,
    regularizer: PackedRegularizer,
    tile: Any,
    left: int,
    first_filter: int,
    member_count: int,
) -> None:
    """Make `lam` the threshold of every response: divide it by its weight, or add `lam` where that is zero."""
    for member in range(member_count):
        for z in range(blocks.plane_count):
            for index in range(blocks.register_count):
                y = tile.y + index * blocks.row_step
                x = tile.x + left + index * blocks.column_step
                weights = load_l1_weights(regularizer, first_filter + member, tile.image_index, tile.z + z, y, x)
                offset = member * blocks.filter_stride + z * blocks.plane_stride + index * count_lanes(scratch)
                magnitudes = max(take_magnitude(load_vector(scratch, offset), regularizer.positive), 0)
                scaled = magnitudes / select_greater(weights, 0, weights, 1)
                store_vector(scratch, offset, select_greater(weights, 0, scaled, magnitudes + regularizer.lam))


@compile_inline
def update_peak_map(
    scratch: Array,
    blocks: ColumnBlocks,
    filters: PackedFilters,
    peak_map: PeakMap,
    left: int,
    first_filter: int,
    positive: bool,
) -> None:
    """This also runs the column pass where it can, so that the comparisons overlap with its multiply-adds."""
    step = blocks.row_step * peak_map.row_stride + blocks.column_step
    for z in range(blocks.plane_count):
        column_offset = peak_map.offset + z * peak_map.plane_stride + left
        for index in range(0, blocks.register_count, BLOCK_ROWS):
            response_offset = z * blocks.plane_stride + index * count_lanes(scratch)
            group_peaks = make_zeros(scratch, BLOCK_ROWS)
            for member in range(min(GROUP_SIZE, filters.filter_count - first_filter)):
                response = finish_response(
                    scratch, response_offset + member * blocks.filter_stride, blocks, filters, first_filter + member
                )
                group_peaks = max(tag_magnitude(response, positive, member), group_peaks)
            offset = column_offset + index * step
            peaks = load_strided(scratch, offset, step, BLOCK_ROWS)
            groups = load_strided(scratch, offset + peak_map.length, step, BLOCK_ROWS)
            store_strided(
                scratch, offset + peak_map.length, step, select_greater(group_peaks, peaks, first_filter, groups)
            )
            store_strided(scratch, offset, step, max(group_peaks, peaks))
        # The last block ran over the border.
        store_vector(scratch, column_offset + blocks.register_count * step, make_zeros(scratch, 1))


@compile_inline
def _get_peak_filter(scratch: Array, peak_map: PeakMap, offset: int) -> int:
    return int(load_scalar(scratch, offset + peak_map.length)) + get_tag(load_scalar(scratch, offset))


@compile_inline
def _find_local_maxima(scratch: Array, peak_map: PeakMap, offset: int, threshold: float) -> Any:
    """A bit mask of the lanes that hold local maxima above `threshold`. Of equal neighbours, the first counts."""
    before = load_vector(scratch, offset - 1)
    after = load_vector(scratch, offset + 1)
    if peak_map.row_stride:
        before = max(load_vector(scratch, offset - peak_map.row_stride), before)
        after = max(load_vector(scratch, offset + peak_map.row_stride), after)
    if peak_map.plane_stride:
        before = max(load_vector(scratch, offset - peak_map.plane_stride), before)
        after = max(load_vector(scratch, offset + peak_map.plane_stride), after)
    center = load_vector(scratch, offset)
    is_above_earlier = compare_greater(center, max(before * peak_map.min_ratio, threshold))
    return is_above_earlier & ~compare_greater(after * peak_map.min_ratio, center)


@compile_subroutine
def select_candidates(
    scratch: Array, peak_map: PeakMap, tile: Any, lists: CodeLists, tile_index: int, threshold: float, keys: Array
) -> Any:
    """Fill `keys` with the local maxima above `threshold`. Returns their number, and the largest correlation."""
    lane_count = count_lanes(scratch)
    last_x = (tile.width - 1) // lane_count * lane_count
    largest = make_zeros(scratch, 1)
    for z in range(tile.depth):
        for y in range(tile.height):
            row_offset = get_atom_offset(peak_map, z, y, 0)
            # Zero the lanes beyond the tile.
            store_vector(
                scratch, row_offset + last_x, load_masked(scratch, row_offset + last_x, 0, tile.width - last_x)
            )
            for x in range(0, tile.width, lane_count):
                largest = max(load_vector(scratch, row_offset + x), largest)

    start = lists.starts[tile_index]
    for slot in range(start, start + lists.lengths[tile_index]):  # a listed code is no candidate, and hides none
        filter_index, z, y, x = unpack_key(load_scalar(lists.keys, slot))
        offset = get_atom_offset(peak_map, z, y, x)
        scratch[offset] = (
            0 if _get_peak_filter(scratch, peak_map, offset) == filter_index else load_scalar(scratch, offset)
        )

    key_count = 0
    for z in range(tile.depth):
        for y in range(tile.height):
            for left in range(
                0, tile.width, _MASK_BITS
            ):  # one wide mask, since each loop over a mask ends in a misprediction
                offset = get_atom_offset(peak_map, z, y, left)
                mask = 0
                for x in range(0, min(tile.width - left, _MASK_BITS), lane_count):
                    mask |= _find_local_maxima(scratch, peak_map, offset + x, threshold) << x
                while mask:
                    x = count_trailing_zeros(mask)
                    keys[key_count] = pack_key(_get_peak_filter(scratch, peak_map, offset + x), z, y, left + x)
                    key_count += 1
                    mask &= mask - 1
    return key_count, reduce_max(largest)


@compile_kernel
def _scan_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    target: Array,
    filters: PackedFilters,
    winograd: WinogradPlan | None,
    peak_map: PeakMap,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    is_pending: Array,
    correlates: bool,
    statistics: Array,
) -> None:
    has_l1_weights = len(regularizer.l1_weights) > 0
    for tile_index in claim_tasks(queue):
        tile = residual.tiles[tile_index]
        if is_pending[tile_index]:
            measure_tile(residual, tile_index, target, filters.size, lists, regularizer, statistics)
        if is_pending[tile_index] and correlates:
            fill_zeros(scratch, peak_map.start, peak_map.length)
            box = tile.depth, tile.height, tile.width
            blocks = plan_column_blocks(
                filters, box, tile.channel_stride, tile.plane_stride, tile.row_stride, int_scratch, has_l1_weights
            )
            if winograd is not None:  # decided when compiling
                transform_tile(residual.values, tile, filters.size, winograd, scratch)
            for block_index in range(blocks.block_count):
                left = block_index * count_lanes(scratch)
                for first_filter in range(0, filters.filter_count, GROUP_SIZE):
                    group_index = first_filter // GROUP_SIZE
                    if winograd is None:
                        correlate_block(
                            residual.values, tile.offset, left, blocks, filters, group_index, scratch, int_scratch, None
                        )
                    else:
                        correlate_transformed_block(left, blocks, winograd, group_index, scratch)
                    if has_l1_weights:
                        member_count = min(GROUP_SIZE, filters.filter_count - first_filter)
                        divide_by_l1_weights(scratch, blocks, regularizer, tile, left, first_filter, member_count)
                    update_peak_map(scratch, blocks, filters, peak_map, left, first_filter, regularizer.positive)
            threshold = statistics[tile_index].scan_lam
            key_count, peak = select_candidates(scratch, peak_map, tile, lists, tile_index, threshold, int_scratch)
            statistics[tile_index].peak_correlation = peak
            is_pending[tile_index] = not append_codes(lists, tile_index, int_scratch[:key_count])


def plan_peak_map(layout: TiledLayout, start: int) -> PeakMap:
    """It takes twice its `length` of the scratch space, from `start` on."""
    lane_count = get_lane_count(layout.dtype)
    depth, height, width = layout.max_tile_shape
    is_signal = height == 1 and layout.size[1] == 1
    row_count = round_up(height, BLOCK_ROWS) + 1
    block_width = lane_count * (BLOCK_ROWS if layout.size[1] == 1 else 1)
    pitch = compute_row_pitch(round_up(width, block_width) + lane_count, layout.dtype)
    row_stride = 0 if is_signal else pitch
    plane_stride = pitch * (1 if is_signal else row_count) if depth > 1 else 0
    return PeakMap(
        start=start,
        offset=start + lane_count + plane_stride + row_stride,
        plane_stride=plane_stride,
        row_stride=row_stride,
        length=2 * lane_count + (depth + 1) * plane_stride + row_count * row_stride + pitch,
    )


def plan_scan(layout: TiledLayout, filters: PackedFilters) -> ScanPlan:
    float_count, int_count = measure_workspace(filters, layout.max_tile_shape)
    peak_map = plan_peak_map(layout, float_count)
    float_count += 2 * peak_map.length
    if winograd := plan_winograd(filters, layout.max_tile_shape, float_count):
        float_count = winograd.end_offset
    scratch = ScratchSize(layout.dtype, float_count, max(int_count, math.prod(layout.max_tile_shape)))
    return ScanPlan(filters, peak_map, scratch, estimate_pixel_cost(filters), winograd)


def scan_tiles(
    plan: ScanPlan,
    residual: ResidualBuffer,
    target: Array,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    statistics: Array,
    is_pending: Array,
    pixel_count: int,
    *,
    correlates: bool,
) -> CodeLists:
    """Update the `statistics` of the pending tiles, and return the lists, which may have moved.

    `target` is the weighted image. Unless it `correlates`, the scan updates the sums alone.
    """
    cost = pixel_count * (MEASURE_COST + plan.pixel_cost * correlates)

    def run_scan(lists: CodeLists) -> None:
        run_kernel(
            _scan_tiles,
            len(is_pending),
            cost,
            plan.scratch,
            residual,
            target,
            plan.filters,
            plan.winograd,
            plan.peak_map,
            lists,
            regularizer,
            is_pending,
            correlates,
            statistics,
        )

    return scan_until_complete(run_scan, lists)
