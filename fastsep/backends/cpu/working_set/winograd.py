"""The scan of a dense bank by Winograd's minimal filtering F(4, 4) along the columns.

Four rows of output from four rows of taps take 7 multiplications instead of 16. A tile is transformed once
for all filters, in *segments* of 7 rows that start 4 rows apart. Each of the 7 components is then an ordinary
correlation, over the channels, the planes, the columns and the filter's groups of 4 rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.common.shapes import divide_up, round_up
from fastsep.backends.cpu.convolution.microkernel import (
    GROUP_SIZE,
    LEAD_ROWS,
    ColumnBlocks,
    GroupLayout,
    PackedFilters,
    correlate_group,
)
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_lane_count, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_broadcast, load_vector, store_strided, store_vector
from fastsep.backends.cpu.working_set.atoms import get_atom_offset

_SEGMENT_STEP = 4
_COMPONENT_COUNT = 7
_POINTS = (0, 1, -1, 0.5, -0.5, 2)  # of the Toom-Cook evaluation, besides infinity; `_invert_segment` spells them out
_INVERSE_COST = 5  # for each pixel and filter, in multiply-adds
_MAX_COST_FRACTION = 0.7  # of the direct scan


def _create_evaluation_matrix(coefficient_count: int) -> Array:
    """From the coefficients of a polynomial to its values at the points, and its leading coefficient."""
    return np.vstack([np.vander(_POINTS, coefficient_count, increasing=True), np.eye(coefficient_count)[-1]])


_FILTER_TRANSFORM = _create_evaluation_matrix(_SEGMENT_STEP)
_SEGMENT_TRANSFORM = np.ascontiguousarray(
    np.linalg.inv(_create_evaluation_matrix(_COMPONENT_COUNT))
)  # (row, component)


class WinogradPlan(NamedTuple):
    """The transformed filters, and the layout of a transformed tile and of a block's products in the scratch space."""

    taps: Array  # (groups, components, taps, GROUP_SIZE)
    tap_offsets: Array
    segment_transform: Array
    tile_offset: int
    component_stride: int
    channel_stride: int
    plane_stride: int
    segment_stride: int
    product_offset: int
    product_stride: int  # between the components of one filter
    end_offset: int


def estimate_winograd_cost(filters: PackedFilters) -> float:
    """For each pixel, in multiply-adds; infinite unless it is much below that of the direct scan."""
    group_count, channel_count, depth, height, width, _ = filters.lead_taps.shape
    tap_count = channel_count * depth * divide_up(height, _SEGMENT_STEP) * width
    pixel_cost = group_count * GROUP_SIZE * (_COMPONENT_COUNT * tap_count // _SEGMENT_STEP + _INVERSE_COST)
    pixel_cost += channel_count * _COMPONENT_COUNT**2  # the transform, with its halo
    return pixel_cost if pixel_cost <= _MAX_COST_FRACTION * filters.lead_taps.size else math.inf


def plan_winograd(filters: PackedFilters, box: Shape, first_offset: int) -> WinogradPlan | None:
    """For tiles of up to this `box`, with the scratch space from `first_offset` on. None unless it is much faster."""
    group_count, channel_count, depth, height, width, _ = filters.lead_taps.shape
    dtype = filters.lead_taps.dtype
    row_group_count = divide_up(height, _SEGMENT_STEP)
    if math.isinf(estimate_winograd_cost(filters)) or box[1] < LEAD_ROWS * _SEGMENT_STEP:
        return None

    padded = np.zeros((group_count, channel_count, depth, row_group_count * _SEGMENT_STEP, width, GROUP_SIZE))
    padded[:, :, :, :height] = filters.lead_taps
    transformed = _FILTER_TRANSFORM @ padded.reshape(group_count, -1, _SEGMENT_STEP, width * GROUP_SIZE)
    taps = np.ascontiguousarray(transformed.swapaxes(1, 2), dtype).reshape(
        group_count, _COMPONENT_COUNT, -1, GROUP_SIZE
    )

    lane_count = get_lane_count(dtype)
    segment_count = round_up(divide_up(box[1], _SEGMENT_STEP), LEAD_ROWS)
    segment_stride = compute_row_pitch(box[2] + width + lane_count, dtype)
    plane_stride = (segment_count + row_group_count - 1) * segment_stride
    channel_stride = (box[0] + depth - 1) * plane_stride
    component_stride = channel_count * channel_stride
    tap_indices = np.indices((channel_count, depth, row_group_count, width)).reshape(4, -1)
    tile_offset = round_up(first_offset, 64)
    product_offset = tile_offset + _COMPONENT_COUNT * component_stride
    product_stride = segment_count * lane_count
    return WinogradPlan(
        taps=taps,
        tap_offsets=np.dot((channel_stride, plane_stride, segment_stride, 1), tap_indices),
        segment_transform=_SEGMENT_TRANSFORM.astype(dtype),
        tile_offset=tile_offset,
        component_stride=component_stride,
        channel_stride=channel_stride,
        plane_stride=plane_stride,
        segment_stride=segment_stride,
        product_offset=product_offset,
        product_stride=product_stride,
        end_offset=product_offset + GROUP_SIZE * _COMPONENT_COUNT * product_stride,
    )


@compile_subroutine
def transform_tile(residual: Array, tile: Any, size: Any, plan: WinogradPlan, scratch: Array) -> None:
    last_row = tile.height + size[1] - 2  # later rows meet zero taps or unused outputs, so they may repeat this one
    for channel in range(tile.channel_count):
        for z in range(tile.depth + size[0] - 1):
            source_offset = get_atom_offset(tile, z, 0, 0) + channel * tile.channel_stride
            plane_offset = plan.tile_offset + channel * plan.channel_stride + z * plan.plane_stride
            for segment in range(plan.plane_stride // plan.segment_stride):
                for x in range(0, tile.width + size[2] - 1, count_lanes(scratch)):
                    components = make_zeros(scratch, _COMPONENT_COUNT)
                    for row in range(_COMPONENT_COUNT):
                        y = min(segment * _SEGMENT_STEP + row, last_row)
                        pixels = load_vector(residual, source_offset + y * tile.row_stride + x)
                        weights = load_broadcast(plan.segment_transform, row * _COMPONENT_COUNT, _COMPONENT_COUNT)
                        components = fma(weights, pixels, components)
                    store_strided(
                        scratch, plane_offset + segment * plan.segment_stride + x, plan.component_stride, components
                    )


@compile_inline
def _invert_segment(scratch: Array, offset: int, stride: int, output_offset: int) -> None:
    """Output row `i` is the sum of each product times its point to the power `i`."""
    lane_count = count_lanes(scratch)
    at_one = load_vector(scratch, offset + stride)
    at_minus_one = load_vector(scratch, offset + 2 * stride)
    at_half = load_vector(scratch, offset + 3 * stride)
    at_minus_half = load_vector(scratch, offset + 4 * stride)
    at_two = load_vector(scratch, offset + 5 * stride)
    even_one = at_one + at_minus_one
    odd_one = at_one - at_minus_one
    even_half = at_half + at_minus_half
    odd_half = at_half - at_minus_half
    at_zero = load_vector(scratch, offset)
    at_infinity = load_vector(scratch, offset + 6 * stride)
    store_vector(scratch, output_offset, even_one + even_half + at_two + at_zero)
    store_vector(scratch, output_offset + lane_count, fma(2, at_two, fma(0.5, odd_half, odd_one)))
    store_vector(scratch, output_offset + 2 * lane_count, fma(4, at_two, fma(0.25, even_half, even_one)))
    store_vector(scratch, output_offset + 3 * lane_count, fma(8, at_two, fma(0.125, odd_half, odd_one)) + at_infinity)


@compile_subroutine
def correlate_transformed_block(
    left: int, blocks: ColumnBlocks, plan: WinogradPlan, group_index: int, scratch: Array
) -> None:
    """As `correlate_block`, for the tile that `transform_tile` left in the scratch space."""
    lane_count = count_lanes(scratch)
    segment_count = (blocks.register_count + _SEGMENT_STEP - 1) // _SEGMENT_STEP
    member_stride = _COMPONENT_COUNT * plan.product_stride
    for z in range(blocks.plane_count):
        for component in range(_COMPONENT_COUNT):
            layout = GroupLayout(
                source_offset=plan.tile_offset + component * plan.component_stride + z * plan.plane_stride + left,
                source_stride=plan.segment_stride,
                register_count=segment_count,
                tap_stride=GROUP_SIZE,
                filter_stride=1,
                output_offset=plan.product_offset + component * plan.product_stride,
                output_stride=member_stride,
            )
            correlate_group(scratch, plan.tap_offsets, plan.taps[group_index, component], scratch, layout, None)
        for member in range(GROUP_SIZE):
            output_offset = member * blocks.filter_stride + z * blocks.plane_stride
            for segment in range(segment_count):
                product_offset = plan.product_offset + member * member_stride + segment * lane_count
                _invert_segment(
                    scratch, product_offset, plan.product_stride, output_offset + segment * _SEGMENT_STEP * lane_count
                )
