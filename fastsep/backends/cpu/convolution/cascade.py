"""A filter as a cascade of sparse stages, run in place on a flat copy of a tile and its halo.

A separable filter has one stage for each axis, a dense filter a single stage, and a chain one for each kernel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_subroutine, make_jitable
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cpu.convolution.padding import BoxLayout
from fastsep.backends.cpu.runtime.simd import VECTOR_BYTES, count_lanes, fma, make_zeros, shift_lanes
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_strided, load_vector, store_strided

BLOCK_ROWS = 8  # registers of a block: independent sums that hide the latency of a multiply-add
_MAX_ROW_DILATION = 16
# With 64-byte vectors every unaligned load straddles two cache lines, so shifting a register is faster.
_PREFERS_SHIFTS = VECTOR_BYTES == 64


class Cascades(NamedTuple):
    """The stages of all filters, as correlations with non-negative offsets."""

    size: tuple[int, int, int]
    stage_starts: Array  # (K + 1,): the index of each filter's first stage
    tap_starts: Array  # (stages + 1,): the index of each stage's first tap
    halo_widths: Array  # (stages, 3): by how much a stage shrinks the valid region
    tap_offsets: Array  # (taps, 3): (z, y, x), sorted within a stage so that y varies fastest
    taps: Array
    row_dilations: Array  # (stages,): the greatest common divisor of the y offsets; 0 if they are 0 or it is too large
    max_row_dilation: int
    run_table_length: int  # that `run_cascade` requires


def _create_cascades(
    size: Shape, stage_starts: Array, tap_starts: Array, halo_widths: Array, tap_offsets: Array, taps: Array
) -> Cascades:
    tap_counts = np.diff(tap_starts)
    stage_indices = np.repeat(np.arange(len(tap_counts)), tap_counts)
    z_offsets, y_offsets, x_offsets = tap_offsets.T
    order = np.lexsort((y_offsets, x_offsets, z_offsets, stage_indices))
    row_dilations = np.gcd.reduceat(y_offsets, tap_starts[:-1])
    row_dilations[row_dilations > _MAX_ROW_DILATION] = 0
    return Cascades(
        size=as_volume(size),
        stage_starts=stage_starts,
        tap_starts=tap_starts,
        halo_widths=halo_widths,
        tap_offsets=tap_offsets[order],
        taps=taps[order],
        row_dilations=row_dilations,
        max_row_dilation=int(row_dilations.max()),
        run_table_length=2 * int(tap_counts.max()),
    )


def pack_box_stages(stages: Sequence[Array]) -> Cascades:
    """For convolving with K filters, each the convolution of its rows of the `(K, *stage_size)` stages."""
    filter_count = len(stages[0])
    stage_sizes = np.array([as_volume(stage.shape[1:]) for stage in stages])
    halo_widths = stage_sizes - 1
    tap_offsets = np.concatenate([np.indices(stage_size).reshape(3, -1).T for stage_size in stage_sizes])
    flipped_taps = np.concatenate([stage.reshape(filter_count, -1)[:, ::-1] for stage in stages], axis=1)
    return _create_cascades(
        size=tuple((halo_widths.sum(axis=0) + 1).tolist()),
        stage_starts=np.arange(filter_count + 1) * len(stages),
        tap_starts=np.cumsum([0, *stage_sizes.prod(axis=1).tolist() * filter_count]),
        halo_widths=np.tile(halo_widths, (filter_count, 1)),
        tap_offsets=np.tile(tap_offsets, (filter_count, 1)),
        taps=flipped_taps.ravel(),
    )


def pack_sparse_stages(filters: Sequence[Sequence[tuple[Array, Array]]], size: Shape, flip_filters: bool) -> Cascades:
    """For correlating, or convolving if `flip_filters`, with filters whose stages are `(offsets, taps)`.

    The sums of a filter's offsets must fit `size` around ndimage's origin.
    """
    volume_size = np.array(as_volume(size))
    origin = (volume_size - flip_filters) // 2
    sign = -1 if flip_filters else 1
    halo_widths = []
    tap_offsets = []
    taps = []
    for stages in filters:
        # The widest stage runs first, so that the later ones have a smaller region to compute.
        widest_first = sorted(stages, key=lambda stage: -np.ptp(stage[0], axis=0).sum())
        supports = [np.pad(sign * offsets, ((0, 0), (3 - len(size), 0))) for offsets, _ in widest_first]
        # The later stages start at offset zero. The first one takes the remaining shift and halo of the filter.
        later_minima = [support.min(axis=0) for support in supports[1:]]
        later_widths = [np.ptp(support, axis=0) for support in supports[1:]]
        minima = [-origin - sum(later_minima), *later_minima]
        halo_widths += [volume_size - 1 - sum(later_widths), *later_widths]
        tap_offsets += [support - minimum for support, minimum in zip(supports, minima, strict=True)]
        taps += [stage_taps for _, stage_taps in widest_first]
    return _create_cascades(
        size=size,
        stage_starts=np.cumsum([0, *map(len, filters)]),
        tap_starts=np.cumsum([0, *map(len, taps)]),
        halo_widths=np.array(halo_widths),
        tap_offsets=np.concatenate(tap_offsets),
        taps=np.concatenate(taps),
    )


@make_jitable
def compute_copy_strides(cascades: Cascades, box: Any, lane_count: int) -> tuple[int, int, int]:
    """The length, the plane stride and the row stride of the copy of a box and its halo."""
    size = cascades.size
    register_count = (box[2] + size[2] - 1 + lane_count - 1) // lane_count
    row_stride = (register_count | 1) * lane_count  # odd, so that a column maps to all cache sets
    # The last block of a stage extends past the region: by whole rows, or by registers if there is one row.
    slack_rows = BLOCK_ROWS * cascades.max_row_dilation if box[1] > 1 else 0
    plane_stride = (box[1] + size[1] - 1 + slack_rows) * row_stride + (BLOCK_ROWS + 1) * lane_count
    return (box[0] + size[0] - 1) * plane_stride, plane_stride, row_stride


@compile_inline
def accumulate_strided_taps(
    scratch: Array, offset: int, stride: int, taps: Array, first_tap: int, tap_count: int, sums: Any
) -> Any:
    """Add taps that are `stride` apart, like the block's registers: LLVM unrolls the loop and merges their loads."""
    for index in range(tap_count):
        pixels = load_strided(scratch, offset + index * stride, stride, BLOCK_ROWS)
        sums = fma(load_scalar(taps, first_tap + index), pixels, sums)
    return sums


@compile_inline
def _accumulate_adjacent_taps(
    scratch: Array, offset: int, taps: Array, first_tap: int, tap_count: int, sums: Any
) -> Any:
    """Add up to a register of adjacent taps to a block along a row, whose pixels are loaded once and shifted."""
    lane_count = count_lanes(scratch)
    pixels = load_strided(scratch, offset, lane_count, BLOCK_ROWS)
    next_pixels = load_vector(scratch, offset + BLOCK_ROWS * lane_count)
    for tap_index in range(first_tap, first_tap + tap_count):
        sums = fma(load_scalar(taps, tap_index), pixels, sums)
        pixels = shift_lanes(pixels, next_pixels)
        next_pixels = shift_lanes(next_pixels, next_pixels)
    return sums


@compile_inline
def _filter_block(scratch: Array, offset: int, stride: int, run_table: Array, taps: Array, sums_shift: int) -> None:
    """Apply one stage to a block: in place if `sums_shift` is 0, else added to the block that much further on."""
    lane_count = count_lanes(scratch)
    if sums_shift:
        sums = load_strided(scratch, offset + sums_shift, stride, BLOCK_ROWS)
    else:
        sums = make_zeros(scratch, BLOCK_ROWS)
    tap_index = 0
    while tap_index < len(taps):
        pixel_offset = offset + load_scalar(run_table, 2 * tap_index)
        run_length = load_scalar(run_table, 2 * tap_index + 1)
        # The tap counts 5, 3 and 1 are constants, so that each call is unrolled.
        if _PREFERS_SHIFTS and stride == lane_count and run_length > 1:
            tap_count = min(run_length, lane_count)
            sums = _accumulate_adjacent_taps(scratch, pixel_offset, taps, tap_index, tap_count, sums)
            tap_index += tap_count
        elif run_length >= 5:
            sums = accumulate_strided_taps(scratch, pixel_offset, stride, taps, tap_index, 5, sums)
            tap_index += 5
        elif run_length >= 3:
            sums = accumulate_strided_taps(scratch, pixel_offset, stride, taps, tap_index, 3, sums)
            tap_index += 3
        else:
            sums = accumulate_strided_taps(scratch, pixel_offset, stride, taps, tap_index, 1, sums)
            tap_index += 1
    store_strided(scratch, offset + sums_shift, stride, sums)


@compile_inline
def _fill_run_table(run_table: Array, tap_offsets: Array, layout: BoxLayout, run_stride: int) -> None:
    """Store a pair for each tap: its flat offset, and how many taps from it on are `run_stride` apart."""
    next_offset = 0
    run_length = 0
    for tap_index in range(len(tap_offsets) - 1, -1, -1):
        plane_offset = tap_offsets[tap_index, 0] * layout.plane_stride
        offset = plane_offset + tap_offsets[tap_index, 1] * layout.row_stride + tap_offsets[tap_index, 2]
        run_length = run_length + 1 if next_offset == offset + run_stride else 1
        run_table[2 * tap_index] = offset
        run_table[2 * tap_index + 1] = run_length
        next_offset = offset


@compile_subroutine
def run_cascade(
    cascades: Cascades,
    filter_index: int,
    box: Any,
    scratch: Array,
    layout: BoxLayout,
    sums_shift: int,
    run_table: Array,
) -> None:
    """Filter the copy of a box and its halo at `layout`; the result starts at the copy's first element.

    If `sums_shift` is not 0, the result is instead added to the box that starts that many elements further on.
    """
    lane_count = count_lanes(scratch)
    depth = box[0] + cascades.size[0] - 1
    height = box[1] + cascades.size[1] - 1
    width = box[2] + cascades.size[2] - 1
    end_stage = cascades.stage_starts[filter_index + 1]
    for stage_index in range(cascades.stage_starts[filter_index], end_stage):
        depth -= cascades.halo_widths[stage_index, 0]
        height -= cascades.halo_widths[stage_index, 1]
        width -= cascades.halo_widths[stage_index, 2]
        first_tap = cascades.tap_starts[stage_index]
        end_tap = cascades.tap_starts[stage_index + 1]
        taps = cascades.taps[first_tap:end_tap]
        stage_shift = sums_shift if stage_index == end_stage - 1 else 0
        dilation = cascades.row_dilations[stage_index]
        if dilation and box[1] > 1 and height >= BLOCK_ROWS * dilation:
            # A block is a column of rows that are `dilation` apart, so that vertical taps share their loads.
            register_stride = dilation * layout.row_stride
            row_count = height
            row_length = width
            block_width = lane_count
        else:
            # A plane is one flat row, and a block is consecutive registers.
            dilation = 1
            register_stride = lane_count
            row_count = 1
            row_length = (height - 1) * layout.row_stride + width
            block_width = BLOCK_ROWS * lane_count
        run_stride = 1 if _PREFERS_SHIFTS and register_stride == lane_count else register_stride
        _fill_run_table(run_table, cascades.tap_offsets[first_tap:end_tap], layout, run_stride)
        # A block reads only rows of its own phase, at or after its own position, so it can be stored in place.
        for z in range(depth):
            for first_row in range(0, row_count, BLOCK_ROWS * dilation):
                for y in range(first_row, min(first_row + dilation, row_count)):
                    row_offset = layout.offset + z * layout.plane_stride + y * layout.row_stride
                    for x in range(0, row_length, block_width):
                        _filter_block(scratch, row_offset + x, register_stride, run_table, taps, stage_shift)
