"""Correlation and synthesis of whole stacks: fast kernels for small filters of up to two axes, and general ones."""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numpy import int32, uint32

from fastsep.backends.common.boundary_modes import map_source_index
from fastsep.backends.cuda.compilation import device_function, device_record, register_host_function
from fastsep.backends.cuda.filters import FilterLayout
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, ZERO, get_lane, read_lane
from fastsep.backends.cuda.kernels.tile_correlation import (
    HALF_ROW,
    TILE_SIDE,
    accumulate_responses,
    locate_half_row,
    prepare_patch,
)

register_host_function(map_source_index)

MAX_STRIP_FILTER_SIDE = 32
STRIP_WARP_COUNT = 4
_RUN = 4  # adjacent columns of one lane
STRIP_WIDTH = _RUN * WARP_SIZE
_ACCUMULATOR_COUNT = _RUN * MAX_STRIP_FILTER_SIDE
_INPUT_COUNT = _RUN + MAX_STRIP_FILTER_SIDE


@device_record
class Extent(NamedTuple):
    depth: int
    height: int
    width: int


class Filtering(NamedTuple):
    """The geometry of a correlation of `image_count` volumes. `origin` is the tap that lies on the output pixel."""

    filter_count: int
    image_count: int
    shape: Extent
    origin: Extent
    mode: int


class StripConstants(NamedTuple):
    filters: FilterLayout
    pitch: int  # of the patch in shared memory; a multiple of `_RUN`
    stores_vectors: bool  # whether the maps are float32, with rows that start on 16 bytes


class StripGrid(NamedTuple):
    """A block computes one strip of `STRIP_WIDTH` columns for one of `group_count` groups of filters."""

    strip_height: int
    row_count: int
    column_count: int
    group_count: int


@device_function
def _load_strip(
    constants: StripConstants, shared: Any, job: Filtering, image: Any, top: int, left: int, rows: int
) -> None:
    for column in range(get_lane(), constants.pitch, WARP_SIZE):
        source_column = map_source_index(left + column - job.origin.width, job.shape.width, job.mode)
        for row in range(cuda.threadIdx.x // WARP_SIZE, rows, STRIP_WARP_COUNT):
            source_row = map_source_index(top + row - job.origin.height, job.shape.height, job.mode)
            is_inside = min(source_row, source_column) >= 0
            value = image[source_row * job.shape.width + source_column] if is_inside else ZERO
            shared[uint32(row * constants.pitch + column)] = value
    cuda.syncthreads()


@device_function
def _advance_separable(layout: FilterLayout, inputs: Any, vertical: Any, horizontal: Any, sums: Any) -> None:
    for index in range(_RUN):
        row_pass = horizontal[0] * inputs[index]
        for tap_index in range(1, layout.width):
            row_pass += horizontal[tap_index] * inputs[uint32(index + tap_index)]
        for delay in range(layout.height - 1):
            tap = vertical[uint32(layout.height - 1 - delay)]
            sums[uint32(delay * _RUN + index)] = sums[uint32((delay + 1) * _RUN + index)] + tap * row_pass
        sums[uint32((layout.height - 1) * _RUN + index)] = vertical[0] * row_pass


@device_function
def _advance_dense(layout: FilterLayout, inputs: Any, taps: Any, sums: Any) -> None:
    for delay in range(layout.height):
        for index in range(_RUN):
            is_newest = delay == layout.height - 1
            sums[uint32(delay * _RUN + index)] = ZERO if is_newest else sums[uint32((delay + 1) * _RUN + index)]
        for tap_index in range(layout.width):
            tap = taps[(layout.height - 1 - delay) * layout.width + tap_index]
            for index in range(_RUN):
                sums[uint32(delay * _RUN + index)] += tap * inputs[uint32(index + tap_index)]


@device_function
def _store_run(stores_vectors: bool, sums: Any, output: Any, column_count: int) -> None:
    if stores_vectors:
        cuda.vector.store(output, 0, cuda.float32x4(sums[0], sums[1], sums[2], sums[3]), 16)
    else:
        for index in range(_RUN):
            if index < column_count:
                output[index] = sums[index]


@device_function
def _correlate_run(
    constants: StripConstants, shared: Any, packed: Any, rows: int, output: Any, output_pitch: int, column_count: int
) -> None:
    """Stream one filter down the lane's columns.

    The vertical pass is a transposed FIR filter: `sums` holds the unfinished outputs of the next `height` rows. So the
    loop needs no communication between lanes, and the warp writes 512 adjacent bytes at a time.
    """
    layout = constants.filters
    vertical = cuda.local.array(MAX_STRIP_FILTER_SIDE, shared.dtype)
    horizontal = cuda.local.array(MAX_STRIP_FILTER_SIDE, shared.dtype)
    inputs = cuda.local.array(_INPUT_COUNT, shared.dtype)
    sums = cuda.local.array(_ACCUMULATOR_COUNT, shared.dtype)
    if layout.is_separable:
        for tap_index in range(layout.height):
            vertical[tap_index] = packed[layout.vertical_offset + tap_index]
        for tap_index in range(layout.width):
            horizontal[tap_index] = packed[layout.horizontal_offset + tap_index]
    for index in range(layout.height * _RUN):
        sums[index] = ZERO
    first_column = get_lane() * _RUN
    row = int32(0)
    while row < int32(rows):  # a range would count in 64 bits
        for index in range(_RUN + layout.width - 1):
            inputs[index] = shared[(row & 0xFFFF) * constants.pitch + first_column + index]
        if layout.is_separable:
            _advance_separable(layout, inputs, vertical, horizontal, sums)
        else:
            _advance_dense(layout, inputs, packed, sums)
        if row >= layout.height - 1:
            _store_run(constants.stores_vectors, sums, output, column_count)
            output = output + output_pitch
        row = int32(row + 1)


@device_function
def correlate_strips(
    constants: StripConstants, shared: Any, job: Filtering, grid: StripGrid, filters: Any, stack: Any, maps: Any
) -> None:
    """The warps of a block share the patch of one strip, and each takes other filters."""
    strip, group = divmod(int(cuda.blockIdx.x), grid.group_count)
    strip, strip_column = divmod(strip, grid.column_count)
    image, strip_row = divmod(strip, grid.row_count)
    top = strip_row * grid.strip_height
    left = strip_column * STRIP_WIDTH
    pixel_count = job.shape.height * job.shape.width
    rows = min(grid.strip_height, job.shape.height - top) + constants.filters.height - 1
    _load_strip(constants, shared, job, stack + image * pixel_count, top, left, rows)
    column = left + get_lane() * _RUN
    if column < job.shape.width:
        first_filter = group * STRIP_WARP_COUNT + cuda.threadIdx.x // WARP_SIZE
        for filter_index in range(first_filter, job.filter_count, grid.group_count * STRIP_WARP_COUNT):
            output = maps + ((filter_index * job.image_count + image) * pixel_count + top * job.shape.width + column)
            packed = filters + filter_index * constants.filters.stride
            _correlate_run(constants, shared, packed, rows, output, job.shape.width, job.shape.width - column)


@device_function
def synthesize_tiles(layout: FilterLayout, shared: Any, job: Filtering, filters: Any, maps: Any, stack: Any) -> None:
    """A warp sums one tile's correlations of each map with its filter."""
    tile, tile_column = divmod(int(cuda.blockIdx.x), (job.shape.width + TILE_SIDE - 1) // TILE_SIDE)
    image, tile_row = divmod(tile, (job.shape.height + TILE_SIDE - 1) // TILE_SIDE)
    top = tile_row * TILE_SIDE
    left = tile_column * TILE_SIDE
    pixel_count = job.shape.height * job.shape.width
    lane_row = int32(map_source_index(top + get_lane() - job.origin.height, job.shape.height, job.mode))
    source_column = map_source_index(left + get_lane() - job.origin.width, job.shape.width, job.mode)
    patch_column = cuda.local.array(WARP_SIZE, shared.dtype)
    sums = cuda.local.array(HALF_ROW, shared.dtype)
    for index in range(HALF_ROW):
        sums[index] = ZERO
    for filter_index in range(job.filter_count):
        source = maps + (filter_index * job.image_count + image) * pixel_count
        for row in range(TILE_SIDE + layout.height - 1):
            source_row = read_lane(lane_row, row)
            is_inside = source_row >= 0 and source_column >= 0
            patch_column[row] = source[source_row * job.shape.width + source_column] if is_inside else ZERO
        prepare_patch(layout, shared, patch_column)
        accumulate_responses(layout, shared, patch_column, filters + filter_index * layout.stride, sums)
    row, first_column = locate_half_row()
    for index in range(HALF_ROW):
        column = left + first_column + index
        if top + row < job.shape.height and column < job.shape.width:
            stack[image * pixel_count + (top + row) * job.shape.width + column] = sums[index]


@device_function
def unravel_index(index: int, shape: Extent) -> tuple[int, Extent]:
    """A flat index into a stack of volumes, as the index of the volume and the position in it."""
    index, column = divmod(index, shape.width)
    index, row = divmod(index, shape.height)
    volume, plane = divmod(index, shape.depth)
    return volume, Extent(plane, row, column)


@device_function
def _get_global_thread() -> int:
    return int(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def _count_pixels(shape: Extent) -> int:
    return shape.depth * shape.height * shape.width


@device_function
def _locate_source_row(layout: FilterLayout, job: Filtering, position: Extent, tap_row: int) -> int:
    """The flat index of the row that a row of taps reads, or -1 if that is zero. `tap_row` counts through planes."""
    plane_offset, row_offset = divmod(tap_row, layout.height)
    plane = map_source_index(position.depth + plane_offset - job.origin.depth, job.shape.depth, job.mode)
    row = map_source_index(position.height + row_offset - job.origin.height, job.shape.height, job.mode)
    return (plane * job.shape.height + row) * job.shape.width if min(plane, row) >= 0 else -1


@device_function
def _correlate_pixel(layout: FilterLayout, job: Filtering, taps: Any, volume: Any, position: Extent) -> Any:
    total = ZERO
    for tap_row in range(layout.depth * layout.height):
        row_start = _locate_source_row(layout, job, position, tap_row)
        row_sum = ZERO
        for tap_column in range(layout.width if row_start >= 0 else 0):
            column = map_source_index(position.width + tap_column - job.origin.width, job.shape.width, job.mode)
            if column >= 0:
                row_sum += taps[tap_row * layout.width + tap_column] * volume[row_start + column]
        total += row_sum
    return total


@device_function
def correlate_pixels(
    constants: tuple[()], shared: Any, layout: FilterLayout, job: Filtering, filters: Any, stack: Any, maps: Any
) -> None:
    """For filters of any size: a thread computes one value of one map from the dense taps."""
    index = _get_global_thread()
    volume, position = unravel_index(index, job.shape)
    filter_index, image = divmod(volume, job.image_count)
    if filter_index < job.filter_count:
        source = stack + image * _count_pixels(job.shape)
        maps[index] = _correlate_pixel(layout, job, filters + filter_index * layout.stride, source, position)


@device_function
def synthesize_pixels(
    constants: tuple[()], shared: Any, layout: FilterLayout, job: Filtering, filters: Any, maps: Any, stack: Any
) -> None:
    """For filters of any size: a thread computes one pixel from the dense taps."""
    index = _get_global_thread()
    image, position = unravel_index(index, job.shape)
    if image < job.image_count:
        total = ZERO
        for filter_index in range(job.filter_count):
            source = maps + (filter_index * job.image_count + image) * _count_pixels(job.shape)
            total += _correlate_pixel(layout, job, filters + filter_index * layout.stride, source, position)
        stack[index] = total


class SortedCodes(NamedTuple):
    """Those of the flat position `p` are the entries from `starts[p]` up to `starts[p + 1]`."""

    starts: Any
    filters: Any
    values: Any


@device_function
def gather_codes(
    constants: tuple[()],
    shared: Any,
    layout: FilterLayout,
    job: Filtering,
    filters: Any,
    codes: SortedCodes,
    stack: Any,
) -> None:
    """Sparse synthesis. A thread sums the codes that reach its pixel: atomic additions would round in any order."""
    index = _get_global_thread()
    image, position = unravel_index(index, job.shape)
    if image >= job.image_count:
        return
    starts = codes.starts + image * _count_pixels(job.shape)
    total = ZERO
    for tap_row in range(layout.depth * layout.height):
        row_start = _locate_source_row(layout, job, position, tap_row)
        for tap_column in range(layout.width if row_start >= 0 else 0):
            column = map_source_index(position.width + tap_column - job.origin.width, job.shape.width, job.mode)
            if column >= 0:
                taps = filters + (tap_row * layout.width + tap_column)
                for entry in range(starts[row_start + column], starts[row_start + column + 1]):
                    total += codes.values[entry] * taps[codes.filters[entry] * layout.stride]
    stack[index] = total
