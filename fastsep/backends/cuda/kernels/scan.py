"""The fused scan: it measures a tile, correlates its residual with every filter, and lists the worst violators.

No map is stored. For each pixel, the scan keeps the largest correlation and its filter; the local peaks of those that
exceed `scan_lam` are listed with the value zero.
"""

from typing import Any

from numba_cuda_mlir import cuda
from numpy import float64, int32, uint32

from fastsep.backends.common.penalty_methods import compute_value
from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.intrinsics import (
    WARP_SIZE,
    ZERO,
    append_slots,
    get_lane,
    max_over_warp,
    sum_over_warp,
    synchronize_warp,
)
from fastsep.backends.cuda.kernels.regularization import (
    Regularization,
    get_magnitude,
    load_l1_weight,
    weigh_correlation,
)
from fastsep.backends.cuda.kernels.tile_correlation import (
    HALF_ROW,
    TILE_SIDE,
    accumulate_responses,
    locate_half_row,
    prepare_patch,
)
from fastsep.backends.cuda.kernels.tiles import (
    CodeLists,
    Pixels,
    Tile,
    TileConstants,
    TileStatistics,
    Tiling,
    load_code,
    load_pixel,
    load_schedule,
    load_tile,
    locate_patch,
    locate_pixel,
    make_key,
    split_key,
    store_code,
    weigh_lam,
)

MAX_NEW_CODES = TILE_SIDE * TILE_SIDE // 2  # of a tile in one scan, since no two local peaks are adjacent
# Shared memory holds the tile's largest correlations inside a border of zeros, and then their filters.
_FRAME_SIDE = TILE_SIDE + 2
_FRAME_AREA = _FRAME_SIDE * _FRAME_SIDE


@device_function
def _measure_tile(
    constants: TileConstants,
    tiling: Tiling,
    tile_index: int,
    pixels: Pixels,
    lists: CodeLists,
    regularization: Regularization,
    statistics: TileStatistics,
) -> None:
    tile = load_tile(tiling, tile_index)
    first_pixel = tiling.image_offsets[tile.image] + tile.top * tile.image_width + tile.left
    squared_residual = residual_dot_target = penalty_value = float64(0)
    for row_pair in range(TILE_SIDE // 2):
        row = 2 * row_pair + (get_lane() >> 4)
        column = get_lane() & (TILE_SIDE - 1)
        if row < tile.height and column < tile.width:
            offset = first_pixel + row * tile.image_width + column
            weighted = float64(pixels.residual[offset])
            unweighted = weighted / max(float64(pixels.weights[offset]), 1e-300) if constants.has_weights else weighted
            squared_residual += weighted * unweighted
            residual_dot_target += weighted * pixels.target[offset]
    for slot in range(get_lane(), lists.counts[tile_index], WARP_SIZE):
        key, value = load_code(lists, tile_index, slot, True)
        lam = weigh_lam(constants, regularization, tile, key, regularization.lam)
        penalty_value += compute_value(regularization.penalty, abs(value), lam)
    # All lanes store the same values.
    statistics.squared_residual[tile_index] = sum_over_warp(squared_residual)
    statistics.residual_dot_target[tile_index] = sum_over_warp(residual_dot_target)
    statistics.penalty_value[tile_index] = sum_over_warp(penalty_value)


@device_function
def measure_tiles(
    constants: TileConstants,
    shared: Any,
    tiling: Tiling,
    is_in_batch: Any,
    pixels: Pixels,
    lists: CodeLists,
    regularization: Regularization,
    statistics: TileStatistics,
) -> None:
    tile_index = int(cuda.blockIdx.x)
    if is_in_batch[tile_index]:
        _measure_tile(constants, tiling, tile_index, pixels, lists, regularization, statistics)


@device_function
def _find_largest_correlations(
    constants: TileConstants,
    shared: Any,
    tile: Tile,
    patch_column: Any,
    filters: Any,
    filter_count: int,
    regularization: Regularization,
    largest: Any,
    best_filters: Any,
) -> None:
    layout = constants.filters
    row, first_column = locate_half_row()
    responses = cuda.local.array(HALF_ROW, shared.dtype)
    for index in range(HALF_ROW):
        largest[index] = ZERO
        best_filters[index] = 0
    prepare_patch(layout, shared, patch_column)
    for filter_index in range(filter_count):
        for index in range(HALF_ROW):
            responses[index] = ZERO
        accumulate_responses(layout, shared, patch_column, filters + filter_index * layout.stride, responses)
        for index in range(HALF_ROW):
            magnitude = get_magnitude(responses[index], constants.is_positive)
            if constants.has_l1_weights:
                image_row = tile.top + min(row, tile.height - 1)
                image_column = tile.left + min(first_column + index, tile.width - 1)
                weight = load_l1_weight(regularization.l1_weights, filter_index, tile.image, 0, image_row, image_column)
                magnitude = weigh_correlation(magnitude, weight, regularization.lam)
            best_filters[index] = int32(filter_index) if magnitude > largest[index] else best_filters[index]
            largest[index] = max(magnitude, largest[index])


@device_function
def _locate_in_frame(row: int, column: int) -> int:
    return (row + 1) * _FRAME_SIDE + column + 1


@device_function
def _share_correlations(shared: Any, tile: Tile, largest: Any, best_filters: Any) -> Any:
    """Fill the frame; the result is the tile's peak."""
    row, first_column = locate_half_row()
    synchronize_warp()
    for index in range(get_lane(), _FRAME_AREA, WARP_SIZE):
        shared[uint32(index)] = ZERO
    synchronize_warp()
    peak = ZERO
    for index in range(HALF_ROW):
        magnitude = largest[index] if row < tile.height and first_column + index < tile.width else ZERO
        peak = max(magnitude, peak)
        shared[_locate_in_frame(row, first_column + index)] = magnitude
        shared[_locate_in_frame(row, first_column + index) + _FRAME_AREA] = best_filters[index]
    synchronize_warp()
    return max_over_warp(peak)


@device_function
def _list_local_peaks(shared: Any, lists: CodeLists, tile_index: int, scan_lam: Any) -> None:
    """The list must have `MAX_NEW_CODES` free slots."""
    count = int(lists.counts[tile_index])
    for slot in range(get_lane(), count, WARP_SIZE):  # a listed code is no candidate, and hides none
        filter_index, code_row, code_column = split_key(lists.keys[tile_index * lists.capacity + slot])
        if int(shared[_locate_in_frame(code_row, code_column) + _FRAME_AREA]) == filter_index:
            shared[_locate_in_frame(code_row, code_column)] = ZERO
    synchronize_warp()
    row, first_column = locate_half_row()
    for index in range(HALF_ROW):
        center = _locate_in_frame(row, first_column + index)
        earlier = max(shared[center - _FRAME_SIDE], shared[center - 1])
        later = max(shared[center + _FRAME_SIDE], shared[center + 1])
        is_peak = shared[center] > max(earlier, scan_lam) and shared[center] >= later
        slot, count = append_slots(is_peak, count)
        if is_peak:
            key = make_key(int(shared[center + _FRAME_AREA]), row, first_column + index)
            store_code(lists, tile_index, slot, key, ZERO, ZERO)
    lists.counts[tile_index] = count


@device_function
def scan_tiles(
    constants: TileConstants,
    shared: Any,
    tiling: Tiling,
    is_in_batch: Any,
    pixels: Pixels,
    lists: CodeLists,
    regularization: Regularization,
    statistics: TileStatistics,
    schedule: Any,
    filters: Any,
    filter_count: int,
) -> None:
    """A block is one warp, and scans one tile, unless the last scan's results still hold."""
    tile_index = int(cuda.blockIdx.x)
    tile = load_tile(tiling, tile_index)
    scan_lam = load_schedule(schedule, tile.image).scan_lam
    has_new_candidates = scan_lam < min(statistics.scan_lam[tile_index], statistics.peak_correlation[tile_index])
    if not (is_in_batch[tile_index] and (statistics.is_stale[tile_index] or has_new_candidates)):
        return
    patch = locate_patch(constants.filters, tiling, tile)
    patch_column = cuda.local.array(WARP_SIZE, shared.dtype)
    for row in range(TILE_SIDE + constants.filters.height - 1):
        patch_column[row] = load_pixel(pixels.residual, patch, locate_pixel(patch, row))
    _measure_tile(constants, tiling, tile_index, pixels, lists, regularization, statistics)
    largest = cuda.local.array(HALF_ROW, shared.dtype)
    best_filters = cuda.local.array(HALF_ROW, int32)
    _find_largest_correlations(
        constants, shared, tile, patch_column, filters, filter_count, regularization, largest, best_filters
    )
    statistics.peak_correlation[tile_index] = _share_correlations(shared, tile, largest, best_filters)
    statistics.scan_lam[tile_index] = scan_lam
    statistics.is_stale[tile_index] = 0
    _list_local_peaks(shared, lists, tile_index, scan_lam)
