"""The reduction of the tiles' statistics to those of each image, in a fixed order."""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numpy import float64

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, get_lane, max_over_warp, sum_over_warp
from fastsep.backends.cuda.kernels.tiles import TileStatistics


class ImageTotals(NamedTuple):
    """Arrays of float64 over the images."""

    squared_residual: Any
    residual_dot_target: Any
    penalty_value: Any
    peak_correlation: Any
    listed_count: Any
    max_listed_count: Any  # of any tile


@device_function
def _reduce_over_block(shared: Any, value: Any, takes_maximum: bool) -> Any:
    """The sum or the maximum of non-negative values. The block has at most 32 warps."""
    value = max_over_warp(value) if takes_maximum else sum_over_warp(value)
    cuda.syncthreads()
    shared[cuda.threadIdx.x // WARP_SIZE] = value
    cuda.syncthreads()
    value = shared[get_lane()] if get_lane() < cuda.blockDim.x // WARP_SIZE else 0.0
    return max_over_warp(value) if takes_maximum else sum_over_warp(value)


@device_function
def reduce_statistics(
    constants: tuple[()], shared: Any, first_tiles: Any, counts: Any, statistics: TileStatistics, totals: ImageTotals
) -> None:
    """A block reduces the tiles of one image, in float64."""
    image = int(cuda.blockIdx.x)
    squared_residual = residual_dot_target = penalty_value = peak = listed_count = max_count = float64(0)
    for tile_index in range(first_tiles[image] + cuda.threadIdx.x, first_tiles[image + 1], int(cuda.blockDim.x)):
        squared_residual += statistics.squared_residual[tile_index]
        residual_dot_target += statistics.residual_dot_target[tile_index]
        penalty_value += statistics.penalty_value[tile_index]
        peak = max(peak, float64(statistics.peak_correlation[tile_index]))
        listed_count += float64(counts[tile_index])
        max_count = max(max_count, float64(counts[tile_index]))
    # All threads store the same values.
    totals.squared_residual[image] = _reduce_over_block(shared, squared_residual, False)
    totals.residual_dot_target[image] = _reduce_over_block(shared, residual_dot_target, False)
    totals.penalty_value[image] = _reduce_over_block(shared, penalty_value, False)
    totals.peak_correlation[image] = _reduce_over_block(shared, peak, True)
    totals.listed_count[image] = _reduce_over_block(shared, listed_count, False)
    totals.max_listed_count[image] = _reduce_over_block(shared, max_count, True)
