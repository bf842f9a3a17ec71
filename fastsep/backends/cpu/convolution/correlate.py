"""Correlation of one volume with every filter of a bank, into dense maps."""

import math
from typing import Any, NamedTuple

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.compilation import compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import as_volume, divide_up, round_up
from fastsep.backends.cpu.convolution.cascade import BLOCK_ROWS
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.microkernel import (
    GROUP_SIZE,
    SLACK_ROWS,
    PackedFilters,
    correlate_block,
    estimate_pixel_cost,
    finish_response,
    measure_workspace,
    plan_column_blocks,
)
from fastsep.backends.cpu.convolution.output_buffer import (
    CURSOR,
    CURSOR_LENGTH,
    OutputBuffer,
    begin_output,
    flush_output,
)
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box
from fastsep.backends.cpu.convolution.tiles import TileGrid, create_grid, locate_tile
from fastsep.backends.cpu.runtime.buffers import as_kernel_input, compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, get_lane_count
from fastsep.backends.cpu.runtime.simd_memory import store_strided, view_as_record
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

# A batch of responses stays in the second-level cache until it is written in long rows.
_BATCH_BYTES = 1 << 18
MAX_CACHED_OUTPUT_BYTES = 1 << 23  # a larger output would only evict the inputs, so its stores bypass the cache


class CorrelationPlan(NamedTuple):
    """The tiles of a correlation, and the layout of a thread's scratch space.

    That holds the workspace of `correlate_block`, the staged responses, and the copy of a tile with its halo.
    """

    tiles: TileGrid  # of the output
    source_shape: tuple[int, int, int]
    origin: tuple[int, int, int]
    mode: int
    batch_size: int  # filters whose responses are staged together
    row_stride: int  # of the copy, and of each staged response
    plane_stride: int  # of the copy
    channel_stride: int  # of the copy
    response_offset: int
    response_stride: int  # between the staged responses
    copy_offset: int


def _select_tile_shape(filters: PackedFilters, shape: Shape, batch_size: int, buffer_count: int) -> Shape:
    """A shape whose batch of responses takes about `_BATCH_BYTES`, and which is large beside the halo."""
    dtype = filters.lead_taps.dtype
    lane_count = get_lane_count(dtype)
    filter_depth, filter_height, filter_width = filters.size
    if filters.cascades is None:
        depth = 16
        height = 32 * buffer_count if filter_depth == 1 and batch_size == GROUP_SIZE else 32
    else:
        depth = max(16, filter_depth)
        height = max(32, 2 * filter_height)
    volume_depth, volume_height, _ = as_volume(shape)
    depth = min(depth, volume_depth) if filter_depth > 1 else 1
    height = min(height, volume_height)
    width = max(_BATCH_BYTES // (dtype.itemsize * batch_size * depth * height), 4 * lane_count, 2 * filter_width)
    return depth, height, min(round_up(width, lane_count), 64 * lane_count)


def plan_correlation(
    filters: PackedFilters, shape: Shape, origin: Shape, mode: str, buffer_count: int
) -> tuple[CorrelationPlan, int, ScratchSize]:
    """The plan, the tile count and the scratch size of a correlation whose output `p` reads from `p - origin` on.

    With a `buffer_count` of 2, one batch of responses can be written out while the next is computed.
    """
    dtype = filters.lead_taps.dtype
    lane_count = get_lane_count(dtype)
    filter_depth, filter_height, filter_width = filters.size
    # The groups of a mixed bank share the responses of its basis, so they form one batch.
    batch_size = round_up(filters.filter_count, GROUP_SIZE) if filters.mixing_weights.size else GROUP_SIZE
    tiles, tile_count = create_grid(shape, _select_tile_shape(filters, shape, batch_size, buffer_count))
    depth, height, width = tiles.box
    row_stride = compute_row_pitch(width + filter_width + lane_count, dtype)
    plane_stride = (height + filter_height - 1) * row_stride
    workspace_length, int_count = measure_workspace(filters, tiles.box)
    is_signal = height == 1 and filter_height == 1
    response_stride = depth * height * row_stride + BLOCK_ROWS * (lane_count if is_signal else row_stride)
    copy_offset = workspace_length + buffer_count * batch_size * response_stride
    channel_stride = (depth + filter_depth - 1) * plane_stride
    float_count = copy_offset + filters.lead_taps.shape[1] * channel_stride + SLACK_ROWS * row_stride
    origin_z, origin_y, origin_x = (0, 0, *origin)[-3:]
    plan = CorrelationPlan(
        tiles=tiles,
        source_shape=tiles.shape,
        origin=(origin_z, origin_y, origin_x),
        mode=MODES[mode],
        batch_size=batch_size,
        row_stride=row_stride,
        plane_stride=plane_stride,
        channel_stride=channel_stride,
        response_offset=workspace_length,
        response_stride=response_stride,
        copy_offset=copy_offset,
    )
    return plan, tile_count, ScratchSize(dtype, float_count, int_count + CURSOR_LENGTH)


@compile_subroutine
def load_tile(
    image: Array, plan: CorrelationPlan, filters: PackedFilters, corner: Any, box: Any, scratch: Array
) -> None:
    """Copy each channel of a tile and its halo into the scratch space."""
    padded_corner = (corner[0] - plan.origin[0], corner[1] - plan.origin[1], corner[2] - plan.origin[2])
    padded_box = (box[0] + filters.size[0] - 1, box[1] + filters.size[1] - 1, box[2] + filters.size[2] - 1)
    shape = plan.source_shape
    for channel in range(filters.lead_taps.shape[1]):
        layout = BoxLayout(plan.copy_offset + channel * plan.channel_stride, plan.plane_stride, plan.row_stride)
        channel_offset = channel * shape[0] * shape[1] * shape[2]
        copy_padded_box(image, channel_offset, shape, plan.mode, padded_corner, padded_box, scratch, layout)


@compile_subroutine
def stage_responses(
    plan: CorrelationPlan,
    filters: PackedFilters,
    first_filter: int,
    box: Any,
    scratch: Array,
    tap_offsets: Array,
    first_slot: int,
    output_buffer: Any,
) -> None:
    """Stage a batch of responses to the loaded tile, in the slots from `first_slot` on.

    Row `(z, y)` of a response has the index `z * box[1] + y`. An `output_buffer`, if not None, writes the previous
    batch meanwhile, so that its stores overlap the arithmetic.
    """
    lane_count = count_lanes(scratch)
    blocks = plan_column_blocks(
        filters, box, plan.channel_stride, plan.plane_stride, plan.row_stride, tap_offsets, False
    )
    register_stride = blocks.row_step * plan.row_stride + blocks.column_step
    end_filter = min(first_filter + plan.batch_size, filters.filter_count)
    # The filters are the inner loop, so that the pixels of a block stay in the first-level cache.
    for block_index in range(blocks.block_count):
        left = block_index * lane_count
        for filter_index in range(first_filter, end_filter):
            member = filter_index % GROUP_SIZE
            if member == 0:
                group_index = filter_index // GROUP_SIZE
                correlate_block(
                    scratch, plan.copy_offset, left, blocks, filters, group_index, scratch, tap_offsets, output_buffer
                )
            slot_offset = plan.response_offset + (first_slot + filter_index - first_filter) * plan.response_stride
            for z in range(box[0]):
                block_offset = member * blocks.filter_stride + z * blocks.plane_stride
                staged_offset = slot_offset + z * box[1] * plan.row_stride + left
                for index in range(0, blocks.register_count, BLOCK_ROWS):
                    response = finish_response(
                        scratch, block_offset + index * lane_count, blocks, filters, filter_index
                    )
                    store_strided(scratch, staged_offset + index * register_stride, register_stride, response)


@compile_kernel
def _correlate_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    image: Array,
    plan: CorrelationPlan,
    filters: PackedFilters,
    output: Array,
    map_stride: int,
    is_nontemporal: bool,
) -> None:
    _, height, width = plan.tiles.shape
    tap_offsets = int_scratch[CURSOR_LENGTH:]
    output_buffer = OutputBuffer(
        output=output,
        is_nontemporal=is_nontemporal,
        source_map_stride=plan.response_stride,
        source_row_stride=plan.row_stride,
        output_map_stride=map_stride,
        output_plane_stride=height * width,
        output_row_stride=width,
        cursor=view_as_record(int_scratch, CURSOR),
    )
    output_buffer.cursor.remaining_maps = 0
    batch_count = (filters.filter_count - 1) // plan.batch_size + 1
    loaded_tile = -1
    first_slot = plan.batch_size  # not the literal 0, for which Numba would compile `stage_responses` a second time
    # A task is one batch of a tile, which is small enough for the threads to finish together.
    for task_index in claim_tasks(queue):
        tile_index = task_index // batch_count
        first_filter = task_index % batch_count * plan.batch_size
        corner, box = locate_tile(plan.tiles, tile_index)
        if tile_index != loaded_tile:
            load_tile(image, plan, filters, corner, box, scratch)
            loaded_tile = tile_index
        stage_responses(plan, filters, first_filter, box, scratch, tap_offsets, first_slot, output_buffer)
        flush_output(output_buffer, scratch)
        staged_offset = plan.response_offset + first_slot * plan.response_stride
        output_offset = first_filter * map_stride + (corner[0] * height + corner[1]) * width + corner[2]
        map_count = min(plan.batch_size, filters.filter_count - first_filter)
        begin_output(output_buffer, staged_offset, output_offset, map_count, box)
        first_slot = plan.batch_size - first_slot  # double buffering
    flush_output(output_buffer, scratch)


def correlate_volume(image: Array, geometry: Geometry, filters: PackedFilters, out: Array, map_stride: int) -> None:
    """Fill `out[k * map_stride + p]` with the sum over `t` of `filter[k, t] * image[p + t - origin]`.

    `image` holds one volume for each channel of the filters. The stride of the `geometry` must be 1.
    """
    shape = geometry.output_shape
    plan, tile_count, scratch_size = plan_correlation(filters, shape, geometry.origin, geometry.mode, buffer_count=2)
    if geometry.shape != shape:
        plan = plan._replace(source_shape=as_volume(geometry.shape))
    task_count = tile_count * divide_up(filters.filter_count, plan.batch_size)
    cost = math.prod(shape) * estimate_pixel_cost(filters)
    pixels = as_kernel_input(image, out.dtype)
    is_nontemporal = out.nbytes > MAX_CACHED_OUTPUT_BYTES
    run_kernel(_correlate_tiles, task_count, cost, scratch_size, pixels, plan, filters, out, map_stride, is_nontemporal)
