"""The extrema and a sample of each image of a stack."""

import math
from typing import Any, NamedTuple

from numba_cuda_mlir import cuda

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, gather_lane_flags, get_lane, max_over_warp


class SummaryGrid(NamedTuple):
    """A block is one warp, and reads one of `part_count` interleaved parts of an image."""

    pixel_count: int
    part_count: int
    sample_count: int


@device_function
def summarize_parts(
    constants: tuple[()], shared: Any, grid: SummaryGrid, stack: Any, sample_positions: Any, summary: Any
) -> None:
    """An image's row of `summary` holds the minimum of each part, then the maxima, then the samples."""
    image, part = divmod(int(cuda.blockIdx.x), grid.part_count)
    pixels = stack + image * grid.pixel_count
    row = summary + image * (2 * grid.part_count + grid.sample_count)
    first = part * WARP_SIZE + get_lane()
    minimum = maximum = pixels[0]
    has_nan = False
    for index in range(first, grid.pixel_count, grid.part_count * WARP_SIZE):
        minimum = min(minimum, pixels[index])
        maximum = max(maximum, pixels[index])
        has_nan |= math.isnan(pixels[index])
    minimum = -max_over_warp(-minimum)
    maximum = max_over_warp(maximum)
    part_has_nan = gather_lane_flags(has_nan) != 0
    row[part] = math.nan if part_has_nan else minimum
    row[grid.part_count + part] = math.nan if part_has_nan else maximum
    for index in range(first, grid.sample_count, grid.part_count * WARP_SIZE):
        row[2 * grid.part_count + index] = pixels[sample_positions[index]]
