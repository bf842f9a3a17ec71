"""Correlation with 3x3 filters.

It reads the image in place and checks it for NaN meanwhile: with so few taps, two more passes would double the time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES, map_source_index
from fastsep.backends.common.compilation import compile_inline, compile_kernel
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.runtime.buffers import as_kernel_input
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import (
    count_lanes,
    fma,
    get_lane_count,
    is_peak_finite,
    make_zeros,
    update_peak,
)
from fastsep.backends.cpu.runtime.simd_memory import (
    load_like,
    load_scalar,
    load_triple,
    load_vector,
    prefetch_line,
    store_vector,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_BLOCK_REGISTERS = 2  # of each of two rows
_PREFETCH_DISTANCE = 256  # pixels
_PIXELS_PER_TASK = 1 << 13


class StencilPlan(NamedTuple):
    taps: Array  # (K, 3, 3)
    zero_row: Array
    shape: Shape  # (images, height, width)
    mode: int
    pairs_per_task: int  # of rows
    task_count: int
    cost: int
    scratch_size: ScratchSize


def is_stencil(geometry: Geometry, dtype: np.dtype) -> bool:
    """Whether `plan_stencil` takes this `geometry`, in which the images must be merged."""
    _, height, width = geometry.shape
    has_all_outputs = geometry.output_shape == geometry.shape and geometry.origin == (0, 1, 1)
    holds_block = height >= 2 and width >= _BLOCK_REGISTERS * get_lane_count(dtype) + 2
    return geometry.size == (1, 3, 3) and geometry.image_count == 1 and has_all_outputs and holds_block


def plan_stencil(taps: Array, geometry: Geometry) -> StencilPlan:
    depth, height, width = geometry.shape
    pairs_per_task = divide_up(_PIXELS_PER_TASK, 2 * width)
    return StencilPlan(
        taps=taps.reshape(-1, 3, 3).copy(),
        zero_row=as_kernel_input(np.zeros(width), taps.dtype),
        shape=geometry.shape,
        mode=MODES[geometry.mode],
        pairs_per_task=pairs_per_task,
        task_count=divide_up(depth * (height // 2), pairs_per_task),
        cost=math.prod(geometry.shape) * 2 * taps.size,
        scratch_size=ScratchSize(taps.dtype),
    )


@compile_inline
def _correlate_pixel(rows: Any, first_row: int, taps: Any, columns: Any) -> Any:
    """A column of -1 stands for the value zero."""
    total = rows[0].dtype.type(0)
    for tap_x in range(3):
        if columns[tap_x] >= 0:
            for tap_y in range(3):
                total += taps[tap_y][tap_x] * load_scalar(rows[first_row + tap_y], columns[tap_x])
    return total


@compile_inline
def _correlate_row_pair(rows: Any, taps: Any, width: int, outer_columns: Any, output: Array, peak: Any) -> Any:
    """Fill two rows of `output` from four `rows`, and return the `peak` updated with the middle ones."""
    lane_count = count_lanes(output)
    block_width = _BLOCK_REGISTERS * lane_count
    # Both outputs share the loads of the middle rows. The last block overlaps the previous one.
    for unclipped_x in range(0, width - 2, block_width):
        x = min(unclipped_x, width - 2 - block_width)
        upper_sums = make_zeros(output, _BLOCK_REGISTERS)
        lower_sums = upper_sums
        for row_index in range(2):
            prefetch_line(rows[2 + row_index], x + _PREFETCH_DISTANCE)
            prefetch_line(output, row_index * width + x + _PREFETCH_DISTANCE)
            peak = update_peak(peak, load_like(upper_sums, rows[1 + row_index], x))
        for tap_y in range(3):
            for tap_x in range(3):
                tap = taps[tap_y][tap_x]
                upper_sums = fma(tap, load_like(upper_sums, rows[tap_y], x + tap_x), upper_sums)
                lower_sums = fma(tap, load_like(lower_sums, rows[tap_y + 1], x + tap_x), lower_sums)
        store_vector(output, x + 1, upper_sums)
        store_vector(output, width + x + 1, lower_sums)
    for row_index in range(2):
        row_offset = row_index * width
        output[row_offset] = _correlate_pixel(rows, row_index, taps, (outer_columns[0], 0, 1))
        output[row_offset + width - 1] = _correlate_pixel(
            rows, row_index, taps, (width - 2, width - 1, outer_columns[1])
        )
        peak = update_peak(peak, load_vector(rows[1 + row_index], width - lane_count))
    return peak


@compile_kernel
def _correlate_bands(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    image: Array,
    taps: Array,
    zero_row: Array,
    shape: Any,
    mode: int,
    pairs_per_task: int,
    output: Array,
    is_finite: Array,
) -> None:
    depth, height, width = shape
    pairs_per_plane = height // 2
    outer_columns = map_source_index(-1, width, mode), map_source_index(width, width, mode)
    for task_index in claim_tasks(queue):
        first_pair = task_index * pairs_per_task
        peak = make_zeros(image, 1)
        for filter_index in range(len(taps)):
            filter_taps = taps[filter_index]
            tap_rows = load_triple(filter_taps, 0), load_triple(filter_taps, 3), load_triple(filter_taps, 6)
            for pair_index in range(first_pair, min(first_pair + pairs_per_task, depth * pairs_per_plane)):
                z, plane_pair = divmod(pair_index, pairs_per_plane)
                plane = image[z * height * width :]
                # With an odd height, the last pair of an image is followed by one that overlaps it.
                for y in range(2 * plane_pair, 2 * plane_pair + 1 + (2 * plane_pair + 3 == height)):
                    top_y = map_source_index(y - 1, height, mode)
                    bottom_y = map_source_index(y + 2, height, mode)
                    top_row = plane[top_y * width :] if top_y >= 0 else zero_row
                    bottom_row = plane[bottom_y * width :] if bottom_y >= 0 else zero_row
                    rows = top_row, plane[y * width :], plane[(y + 1) * width :], bottom_row
                    target = output[filter_index * len(image) + (z * height + y) * width :]
                    peak = _correlate_row_pair(rows, tap_rows, width, outer_columns, target, peak)
        if not is_peak_finite(peak):
            is_finite[0] = False


def correlate_stencil(plan: StencilPlan, stack: Array, out: Array) -> bool:
    """Fill the contiguous `out` with the maps. Returns whether `stack` is finite; if not, `out` is undefined."""
    is_finite = np.array([True])
    pixels = as_kernel_input(stack, out.dtype)
    arguments = (pixels, plan.taps, plan.zero_row, plan.shape, plan.mode, plan.pairs_per_task, out.ravel(), is_finite)
    run_kernel(_correlate_bands, plan.task_count, plan.cost, plan.scratch_size, *arguments)
    return bool(is_finite[0])
