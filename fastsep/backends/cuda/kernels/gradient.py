"""The gradient of the data term in the filters: each code times the residual under its atom."""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numpy import uint32

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.descent import MAX_SLOT_COUNT
from fastsep.backends.cuda.kernels.intrinsics import (
    WARP_SIZE,
    ZERO,
    gather_lane_flags,
    get_lane,
    read_lane,
    synchronize_warp,
)
from fastsep.backends.cuda.kernels.tiles import (
    CodeLists,
    Pixels,
    TileConstants,
    Tiling,
    load_code,
    load_patch,
    load_tile,
    locate_patch,
    locate_taps,
    split_key,
)


class GradientGrid(NamedTuple):
    """A block sums one of `part_count` parts of the tiles, for a group of `group_size` filters."""

    filter_count: int
    group_size: int
    part_count: int


@device_function
def _accumulate_code(
    constants: TileConstants, shared: Any, tap_offsets: Any, first_sum: int, key: Any, value: Any
) -> None:
    _, row, column = split_key(key)
    lane = get_lane()
    sums = cuda.local.array(MAX_SLOT_COUNT, shared.dtype)
    for slot in range(constants.filters.slot_count):  # all loads precede the stores, so that they overlap
        residual = shared[uint32(row * constants.patch_pitch + column + tap_offsets[slot])]
        sums[slot] = shared[uint32(first_sum + slot * WARP_SIZE + lane)] + value * residual
    if lane == 0:
        shared[uint32(first_sum + constants.filters.slot_count * WARP_SIZE)] += value * value
    for slot in range(constants.filters.slot_count):
        shared[uint32(first_sum + slot * WARP_SIZE + lane)] = sums[slot]


@device_function
def sum_filter_gradient(
    constants: TileConstants,
    shared: Any,
    tiling: Tiling,
    is_in_batch: Any,
    pixels: Pixels,
    lists: CodeLists,
    grid: GradientGrid,
    partial_sums: Any,
) -> None:
    """Fill `(part_count, K, row_length)` sums. A row holds the negative gradient, padded, and the energy.

    Shared memory holds the patch, and then the rows of the block's filters.
    """
    group, part = divmod(int(cuda.blockIdx.x), grid.part_count)
    first_filter = group * grid.group_size
    group_size = min(grid.group_size, grid.filter_count - first_filter)
    row_length = constants.filters.slot_count * WARP_SIZE + 1
    first_row = constants.patch_rows * constants.patch_pitch
    tap_offsets = cuda.local.array(MAX_SLOT_COUNT, uint32)
    locate_taps(constants, tap_offsets)
    for index in range(get_lane(), group_size * row_length, WARP_SIZE):
        shared[uint32(first_row + index)] = ZERO
    for tile_index in range(part, tiling.tile_count, grid.part_count):
        count = int(lists.counts[tile_index])
        if not is_in_batch[tile_index] or count == 0:
            continue
        patch = locate_patch(constants.filters, tiling, load_tile(tiling, tile_index))
        synchronize_warp()
        load_patch(constants, shared, 0, pixels.residual, patch)
        for first in range(0, count, WARP_SIZE):
            key, value = load_code(lists, tile_index, first + get_lane(), first + get_lane() < count)
            owners = gather_lane_flags(value != ZERO and 0 <= split_key(key)[0] - first_filter < group_size)
            while owners != 0:
                owner = cuda.ffs(owners) - 1
                owners = uint32(owners & (owners - uint32(1)))
                owner_key = read_lane(key, owner)
                first_sum = first_row + (split_key(owner_key)[0] - first_filter) * row_length
                _accumulate_code(constants, shared, tap_offsets, first_sum, owner_key, read_lane(value, owner))
    synchronize_warp()
    output = partial_sums + (part * grid.filter_count + first_filter) * row_length
    for index in range(get_lane(), group_size * row_length, WARP_SIZE):
        output[index] = shared[uint32(first_row + index)]


@device_function
def reduce_parts(
    constants: tuple[()], shared: Any, partial_sums: Any, part_count: int, sum_count: int, totals: Any
) -> None:
    """Sum `(part_count, sum_count)` values over the parts, in float64. A block has 32 sums; a warp has some parts."""
    index = int(cuda.blockIdx.x) * WARP_SIZE + get_lane()
    warp_count = cuda.blockDim.x // WARP_SIZE
    total = 0.0
    if index < sum_count:
        for part in range(cuda.threadIdx.x // WARP_SIZE, part_count, warp_count):
            total += float(partial_sums[part * sum_count + index])
    shared[cuda.threadIdx.x] = total
    cuda.syncthreads()
    if cuda.threadIdx.x < WARP_SIZE and index < sum_count:
        for warp in range(1, warp_count):
            total += shared[warp * WARP_SIZE + get_lane()]
        totals[index] = total
