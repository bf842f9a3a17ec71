"""Coordinate descent on the listed codes of each tile, and the subtraction of their atoms from the residual.

A block is one warp, which keeps the tile's patch of the residual in shared memory, followed by that of the weights.
Each lane holds one code of a *chunk* of 32, and the whole warp works on one of them after another.
"""

import math
from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numpy import float32, int32, uint32

from fastsep.backends.cuda.compilation import device_function, device_record
from fastsep.backends.cuda.kernels.intrinsics import (
    WARP_SIZE,
    ZERO,
    append_slots,
    cast_like,
    gather_lane_flags,
    get_lane,
    read_lane,
    sum_over_warp,
    sum_rounded_over_warp,
    synchronize_warp,
)
from fastsep.backends.cuda.kernels.regularization import Regularization, shrink_code
from fastsep.backends.cuda.kernels.tile_correlation import MAX_TILE_FILTER_SIDE, TILE_SIDE
from fastsep.backends.cuda.kernels.tile_order import begin_visit, claim_visit, finish_visit, skip_visit
from fastsep.backends.cuda.kernels.tiles import (
    CodeLists,
    ImageSchedule,
    PatchIndex,
    Pixels,
    Tile,
    TileConstants,
    TileStatistics,
    Tiling,
    load_code,
    load_patch,
    load_schedule,
    load_tile,
    locate_patch,
    locate_pixel,
    locate_taps,
    split_key,
    store_code,
    weigh_lam,
)

MAX_SLOT_COUNT = -(-(MAX_TILE_FILTER_SIDE**2) // WARP_SIZE)
_STAGE_COUNT = 4  # of the pipeline that loads a step's taps while the three steps before it run
_LAST_STAGE = _STAGE_COUNT - 1
_TAP_BUFFER_SHAPE = (_STAGE_COUNT, MAX_SLOT_COUNT)
_CORNER_BITS = 10
# The unit of the fixed-point sum over a bound on the correlations, which may then grow 16 times during a visit.
_FIXED_POINT_SCALE = float32(2.0**-27)
# A visit strides through a list by one of these primes, which exceed any count.
# An order that changes between visits saves up to half of the iterations.
_STRIDES = (268562603, 268666681, 268715149, 268741237, 268783159, 268865783, 268946423, 269213731)


@device_record
class Chunk(NamedTuple):
    """The lane's code. Only the first `code_count` lanes have one."""

    code_count: int
    key: Any
    value: Any


@device_function
def _locate_atom(constants: TileConstants, key: int) -> Any:
    """The filter, and the offset of the atom's corner in the patch, as one operand for a shuffle."""
    filter_index, row, column = split_key(key)
    return int32(filter_index << _CORNER_BITS | row * constants.patch_pitch + column)


@device_function
def _prefetch_atom(
    constants: TileConstants, filters: Any, location: Any, lane: Any, stage: int, corners: Any, taps: Any
) -> None:
    """Load the taps of another lane's atom into a `stage` of the pipeline."""
    other_location = uint32(read_lane(location, lane))
    corners[stage] = other_location & uint32((1 << _CORNER_BITS) - 1)
    first_tap = uint32(int(other_location >> uint32(_CORNER_BITS)) * constants.filters.stride + get_lane())
    for slot in range(constants.filters.slot_count):
        taps[stage, slot] = (filters + first_tap)[slot * WARP_SIZE]


@device_function
def _weigh_tap(constants: TileConstants, shared: Any, offset: Any, tap: Any) -> Any:
    if not constants.has_weights:
        return tap
    return tap * shared[uint32(int(offset) + constants.patch_rows * constants.patch_pitch)]


@device_function
def _add_atoms(constants: TileConstants, shared: Any, filters: Any, chunk: Chunk) -> None:
    """Add the weighted synthesis of a chunk to the patch."""
    location = _locate_atom(constants, chunk.key)
    tap_offsets = cuda.local.array(MAX_SLOT_COUNT, uint32)
    corners = cuda.local.array(_STAGE_COUNT, uint32)
    taps = cuda.local.array(_TAP_BUFFER_SHAPE, shared.dtype)
    updated = cuda.local.array(MAX_SLOT_COUNT, shared.dtype)
    locate_taps(constants, tap_offsets)
    for stage in range(_LAST_STAGE):
        _prefetch_atom(constants, filters, location, stage, stage, corners, taps)
    first = int32(0)
    while first < int32(chunk.code_count):  # a range would count in 64 bits
        for stage in range(_STAGE_COUNT):
            value = read_lane(chunk.value, first + stage)
            for slot in range(constants.filters.slot_count):
                offset = uint32(corners[stage] + tap_offsets[slot])
                updated[slot] = shared[offset] + value * _weigh_tap(constants, shared, offset, taps[stage, slot])
            _prefetch_atom(
                constants,
                filters,
                location,
                first + stage + _LAST_STAGE,
                (stage + _LAST_STAGE) % _STAGE_COUNT,
                corners,
                taps,
            )
            for slot in range(constants.filters.slot_count):
                shared[uint32(corners[stage] + tap_offsets[slot])] = updated[slot]
            synchronize_warp()
        first = int32(first + _STAGE_COUNT)


@device_function
def _descend_chunk(
    constants: TileConstants,
    shared: Any,
    filters: Any,
    penalty: Any,
    chunk: Chunk,
    lam: Any,
    relaxation: Any,
    unit: Any,
) -> Any:
    """Take a coordinate step on each code. The result is the new value of the lane's code, whose `lam` is given.

    The steps form one chain of dependencies, whose latency is the time of a visit. So the taps are loaded ahead of it.
    """
    layout = constants.filters
    lane = get_lane()
    location = _locate_atom(constants, chunk.key)
    lane_step = relaxation if lane < chunk.code_count else ZERO
    if not constants.has_weights:
        lane_step *= filters[split_key(chunk.key)[0] * layout.stride + layout.inverse_energy_offset]
    tap_offsets = cuda.local.array(MAX_SLOT_COUNT, uint32)
    corners = cuda.local.array(_STAGE_COUNT, uint32)
    taps = cuda.local.array(_TAP_BUFFER_SHAPE, shared.dtype)
    residuals = cuda.local.array(MAX_SLOT_COUNT, shared.dtype)
    weighted_taps = cuda.local.array(MAX_SLOT_COUNT, shared.dtype)
    locate_taps(constants, tap_offsets)
    for stage in range(_LAST_STAGE):
        _prefetch_atom(constants, filters, location, stage, stage, corners, taps)
    inverse_unit = float32(1) / unit
    result = chunk.value
    first = int32(0)
    while first < int32(chunk.code_count):
        for stage in range(_STAGE_COUNT):
            owner = int32(first + stage)
            old_value = read_lane(chunk.value, owner)
            step = read_lane(lane_step, owner)
            code_lam = read_lane(lam, owner) if constants.has_l1_weights else lam
            correlation = curvature = ZERO
            for slot in range(layout.slot_count):
                offset = uint32(corners[stage] + tap_offsets[slot])
                residuals[slot] = shared[offset]
                weighted_taps[slot] = _weigh_tap(constants, shared, offset, taps[stage, slot])
                correlation += taps[stage, slot] * residuals[slot]
                curvature += taps[stage, slot] * weighted_taps[slot]
            _prefetch_atom(
                constants, filters, location, owner + _LAST_STAGE, (stage + _LAST_STAGE) % _STAGE_COUNT, corners, taps
            )
            if constants.has_weights:
                step /= max(sum_over_warp(curvature), constants.min_curvature)
            if constants.uses_fixed_point:
                moved = old_value + step * unit * sum_rounded_over_warp(float32(correlation * inverse_unit))
            else:
                moved = old_value + step * sum_over_warp(correlation)
            new_value = cast_like(shrink_code(penalty, constants.is_positive, moved, code_lam, step), shared)
            for slot in range(layout.slot_count):
                offset = uint32(corners[stage] + tap_offsets[slot])
                shared[offset] = residuals[slot] + (old_value - new_value) * weighted_taps[slot]
            result = new_value if int32(lane) == owner else result
            synchronize_warp()
        first = int32(first + _STAGE_COUNT)
    return result


@device_function
def _load_patches(constants: TileConstants, shared: Any, pixels: Pixels, patch: PatchIndex) -> None:
    load_patch(constants, shared, 0, pixels.residual, patch)
    if constants.has_weights:
        load_patch(constants, shared, constants.patch_rows * constants.patch_pitch, pixels.weights, patch)


@device_function
def _store_patch(constants: TileConstants, shared: Any, pixels: Pixels, patch: PatchIndex) -> None:
    lane = get_lane()
    for row in range(TILE_SIDE + constants.filters.height - 1):
        offset = locate_pixel(patch, row)
        if offset >= 0:
            (pixels.residual + patch.image_offset)[uint32(offset)] = shared[row * constants.patch_pitch + lane]


@device_function
def _clear_outside(constants: TileConstants, shared: Any, patch: PatchIndex) -> None:
    """Without weights, a step writes beyond a constant boundary. If each epoch undoes that, it only damps the steps."""
    lane = get_lane()
    row_count = TILE_SIDE + constants.filters.height - 1
    outside_rows = int(gather_lane_flags(patch.row_offset < 0 and lane < row_count))
    if patch.column_offset < 0:
        outside_rows = (1 << row_count) - 1
    while outside_rows != 0 and lane < TILE_SIDE + constants.filters.width - 1:
        shared[uint32((cuda.ffs(uint32(outside_rows)) - 1) * constants.patch_pitch + lane)] = ZERO
        outside_rows &= outside_rows - 1
    synchronize_warp()


@device_function
def _compute_patch_norm(constants: TileConstants, shared: Any) -> Any:
    lane = get_lane()
    squared_norm = ZERO
    for row in range(TILE_SIDE + constants.filters.height - 1):
        value = shared[row * constants.patch_pitch + lane]
        squared_norm += value * value
    return math.sqrt(sum_over_warp(squared_norm))


@device_function
def _start_codes(
    constants: TileConstants,
    shared: Any,
    filters: Any,
    lists: CodeLists,
    tile_index: int,
    momentum: Any,
    is_correction: bool,
) -> None:
    """Apply the momentum, and keep the previous values in `lists.changes`. A correction's values start from zero."""
    count = int(lists.counts[tile_index])
    for first in range(0, count, WARP_SIZE):
        slot = first + get_lane()
        key, old_value = load_code(lists, tile_index, slot, slot < count)
        new_value = old_value
        if slot < count:
            new_value = old_value + momentum * lists.changes[tile_index * lists.capacity + slot]
            if is_correction or (new_value > ZERO) != (old_value > ZERO):  # momentum changes no sign
                new_value = cast_like(ZERO, shared)
            store_code(lists, tile_index, slot, key, new_value, old_value)
        if momentum > ZERO:
            _add_atoms(constants, shared, filters, Chunk(min(count - first, WARP_SIZE), key, old_value - new_value))
    synchronize_warp()


@device_function
def _run_epochs(
    constants: TileConstants,
    shared: Any,
    filters: Any,
    max_filter_norm: Any,
    lists: CodeLists,
    tile_index: int,
    tile: Tile,
    patch: PatchIndex,
    regularization: Regularization,
    schedule: ImageSchedule,
) -> None:
    count = int(lists.counts[tile_index])
    patch_norm = _compute_patch_norm(constants, shared)
    unit = (patch_norm * max_filter_norm + schedule.lam) * _FIXED_POINT_SCALE
    # The low bits of the residual's norm choose the order, so that the codes and the residual are the whole state.
    stride = _STRIDES[int(patch_norm * max_filter_norm / unit) >> 6 & 7] % count
    first_slot = get_lane() * stride % count
    chunk_stride = WARP_SIZE * stride % count
    for _ in range(int(schedule.epoch_count)):
        if not constants.has_weights:
            _clear_outside(constants, shared, patch)
        slot = first_slot
        for first in range(0, count, WARP_SIZE):
            is_listed = first + get_lane() < count
            key, value = load_code(lists, tile_index, slot, is_listed)
            chunk = Chunk(min(count - first, WARP_SIZE), key, value)
            lam = weigh_lam(constants, regularization, tile, key, schedule.lam)
            penalty = regularization.penalty
            value = _descend_chunk(constants, shared, filters, penalty, chunk, lam, schedule.relaxation, unit)
            if is_listed:
                lists.values[tile_index * lists.capacity + slot] = value
            slot += chunk_stride - (count if slot + chunk_stride >= count else 0)
    synchronize_warp()


@device_function
def _finish_codes(lists: CodeLists, tile_index: int, is_correction: bool) -> None:
    """Record each code's change, and drop the zeros."""
    count = int(lists.counts[tile_index])
    kept_count = 0
    for first in range(0, count, WARP_SIZE):
        slot = first + get_lane()
        key, value = load_code(lists, tile_index, slot, slot < count)
        old_value = lists.changes[tile_index * lists.capacity + slot] if slot < count else ZERO
        if is_correction:
            value += old_value
        synchronize_warp()  # all lanes read before any writes
        new_slot, kept_count = append_slots(value != ZERO, kept_count)
        if value != ZERO:
            store_code(lists, tile_index, new_slot, key, value, value - old_value)
    synchronize_warp()
    lists.counts[tile_index] = kept_count


@device_function
def _is_near_violation(tiling: Tiling, peaks: Any, tile_index: int, skip_threshold: Any) -> bool:
    has_violation = False
    for index in range(get_lane(), tiling.neighbor_count, WARP_SIZE):
        has_violation |= peaks[tiling.neighbors[tile_index * tiling.neighbor_count + index]] > skip_threshold
    return gather_lane_flags(has_violation) != 0


@device_function
def sweep_tiles(
    constants: TileConstants,
    shared: Any,
    tiling: Tiling,
    is_in_batch: Any,
    progress: Any,
    pixels: Pixels,
    lists: CodeLists,
    statistics: TileStatistics,
    filters: Any,
    max_filter_norm: Any,
    regularization: Regularization,
    schedules: Any,
) -> None:
    """A block is one visit: momentum, then epochs of coordinate steps, and then the zeros leave the list."""
    sweep_index, tile_index = claim_visit(tiling, progress)
    tile = load_tile(tiling, tile_index)
    schedule = load_schedule(schedules, tile.image)
    if sweep_index >= int(schedule.sweep_count):  # so are all its neighbors' visits, and none waits for this one
        return
    is_correction = schedule.is_correction != ZERO
    has_violation = statistics.peak_correlation[tile_index] > schedule.skip_threshold
    is_near_violation = _is_near_violation(tiling, statistics.peak_correlation, tile_index, schedule.skip_threshold)
    if not (is_in_batch[tile_index] and (has_violation if is_correction else is_near_violation)):
        skip_visit(progress, tile_index)
        return
    patch = locate_patch(constants.filters, tiling, tile)
    begin_visit(tiling, progress, statistics.is_stale, sweep_index, tile_index, tile)
    if lists.counts[tile_index] > 0:
        # In a neighbor of a violation, momentum would cause new ones.
        momentum = schedule.momentum if has_violation and not is_correction else ZERO
        _load_patches(constants, shared, pixels, patch)
        _start_codes(constants, shared, filters, lists, tile_index, momentum, is_correction)
        _run_epochs(
            constants, shared, filters, max_filter_norm, lists, tile_index, tile, patch, regularization, schedule
        )
        _store_patch(constants, shared, pixels, patch)
        _finish_codes(lists, tile_index, is_correction)
    finish_visit(progress, tile_index)


@device_function
def subtract_codes(
    constants: TileConstants,
    shared: Any,
    tiling: Tiling,
    is_in_batch: Any,
    progress: Any,
    pixels: Pixels,
    lists: CodeLists,
    statistics: TileStatistics,
    filters: Any,
) -> None:
    """A block subtracts the weighted synthesis of one tile's codes from the residual."""
    _, tile_index = claim_visit(tiling, progress)
    count = int(lists.counts[tile_index])
    if not is_in_batch[tile_index] or count == 0:
        skip_visit(progress, tile_index)
        return
    tile = load_tile(tiling, tile_index)
    patch = locate_patch(constants.filters, tiling, tile)
    begin_visit(tiling, progress, statistics.is_stale, 0, tile_index, tile)
    _load_patches(constants, shared, pixels, patch)
    for first in range(0, count, WARP_SIZE):
        key, value = load_code(lists, tile_index, first + get_lane(), first + get_lane() < count)
        _add_atoms(constants, shared, filters, Chunk(min(count - first, WARP_SIZE), key, -value))
    _store_patch(constants, shared, pixels, patch)
    finish_visit(progress, tile_index)
