"""The correlation of one filter with a tile, by one warp.

A tile has at most 16x16 pixels. Its *patch* is the part of the image that the filters cover there, and has at most one
column for each lane. A lane computes half a row of the tile.
"""

from typing import Any

from numba_cuda_mlir import cuda
from numpy import uint32

from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.filters import FilterLayout
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, ZERO, get_lane, synchronize_warp

TILE_SIDE = 16
HALF_ROW = TILE_SIDE // 2
MAX_TILE_FILTER_SIDE = WARP_SIZE - TILE_SIDE + 1
_PITCH = WARP_SIZE + 4  # rows start on 16 bytes, and eight of them in different banks
CORRELATION_SHARED_COUNT = WARP_SIZE * _PITCH


@device_function
def locate_half_row() -> tuple[int, int]:
    """The row and the first column of this lane's outputs in the tile."""
    lane = get_lane()
    return lane & (TILE_SIDE - 1), (lane >> 4) * HALF_ROW


@device_function
def _accumulate_taps(inputs: Any, taps: Any, tap_count: int, outputs: Any, output_count: int) -> None:
    for tap_index in range(tap_count):
        tap = taps[tap_index]
        for index in range(output_count):
            outputs[index] += tap * inputs[uint32(index + tap_index)]


@device_function
def _accumulate_half_row(shared: Any, row_offset: int, taps: Any, tap_count: int, responses: Any) -> None:
    row, first_column = locate_half_row()
    inputs = cuda.local.array(WARP_SIZE, shared.dtype)
    for index in range(HALF_ROW + tap_count - 1):
        inputs[index] = shared[uint32((row + row_offset) * _PITCH + first_column + index)]
    _accumulate_taps(inputs, taps, tap_count, responses, HALF_ROW)


@device_function
def _share_columns(shared: Any, column: Any, row_count: int) -> None:
    lane = get_lane()
    synchronize_warp()
    for row in range(row_count):
        shared[row * _PITCH + lane] = column[row]
    synchronize_warp()


@device_function
def prepare_patch(layout: FilterLayout, shared: Any, patch_column: Any) -> None:
    """Call this once for each patch, of which each lane holds one column."""
    if not layout.is_separable:
        _share_columns(shared, patch_column, TILE_SIDE + layout.height - 1)


@device_function
def accumulate_responses(layout: FilterLayout, shared: Any, patch_column: Any, packed: Any, responses: Any) -> None:
    """Add the correlations with one `packed` filter to the lane's `HALF_ROW` responses."""
    if layout.is_separable:  # both passes run in registers, with a transposition between them
        vertical_pass = cuda.local.array(TILE_SIDE, shared.dtype)
        for row in range(TILE_SIDE):
            vertical_pass[row] = ZERO
        _accumulate_taps(patch_column, packed + layout.vertical_offset, layout.height, vertical_pass, TILE_SIDE)
        _share_columns(shared, vertical_pass, TILE_SIDE)
        _accumulate_half_row(shared, 0, packed + layout.horizontal_offset, layout.width, responses)
    else:
        for tap_row in range(layout.height):
            _accumulate_half_row(shared, tap_row, packed + tap_row * layout.width, layout.width, responses)
