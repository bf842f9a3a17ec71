"""The largest correlation at each pixel of square blocks of an image, by overlap-save.

Each SIMD lane holds one block of a *batch*. Two real filters are the real and the imaginary part of one complex
*pair*, so one inverse transform serves both. The cost does not depend on the filters' structure, and little on their
size or their channels.

`lane_fft` transforms in one direction only. Applied twice, that reverses a block, so the blocks are read in reverse:
with it, the product of the spectra gives the correlation.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.runtime.simd import (
    fma,
    get_lane_count,
    make_zeros,
    select_greater,
    tag_magnitude,
)
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer
from fastsep.backends.cpu.working_set.lane_fft import (
    LAST_RADIX,
    Point,
    create_twiddles,
    get_input_order,
    get_point_offset,
    load_point,
    run_first_stages,
    run_last_stage,
    store_point,
    transform_line,
)

# In the time of a direct scan's multiply-adds, fitted on an AMD EPYC with AVX2. For each point of a transform, and
# raised by a fifth or more from the second length on, since large blocks waste more at the edges and make few tasks:
_POINT_COSTS = {32: 16.0, 64: 24.0, 128: 38.0, 256: 60.0}
_PRODUCT_COST = 3.3  # for each point and channel, where there are several
_UNCACHED_PRODUCT_COST = 10.0  # the same, if the spectra of a batch leave the second-level cache
_MAX_CACHED_POINTS = 4096
_COPY_COST = 20.0  # for each pixel that moves between a block and its lane
_MAX_SPECTRA_BYTES = 1 << 24
_MAX_BLOCK_SPECTRA_BYTES = 1 << 23

# A block of codes within a tile.
BLOCK = np.dtype([(name, np.int64) for name in ("tile_index", "y", "x", "height", "width")])


class Blocking(NamedTuple):
    length: int  # of a transform
    block_shape: Shape  # the codes that one transform yields
    batch_cost: float  # in multiply-adds of registers

    @property
    def pixel_cost(self) -> float:
        return self.batch_cost / math.prod(self.block_shape)


def select_blocking(filter_count: int, channel_count: int, size: Shape, dtype: np.dtype) -> Blocking | None:
    """The blocks with the least cost for each pixel of a large image; None if no transform fits the filters."""
    pair_count = divide_up(filter_count, 2)
    blockings = []
    for length, point_cost in _POINT_COSTS.items():
        height, width = (length - taps + 1 for taps in size)
        spectrum_bytes = 2 * channel_count * length**2 * dtype.itemsize
        fits_memory = (
            pair_count * spectrum_bytes <= _MAX_SPECTRA_BYTES
            and get_lane_count(dtype) * spectrum_bytes <= _MAX_BLOCK_SPECTRA_BYTES
        )
        if min(height, width) > 0 and fits_memory:
            pair_cost = point_cost * length * (length + width)
            if channel_count > 1:
                point_count = channel_count * length**2
                pair_cost += point_count * (
                    _PRODUCT_COST if point_count <= _MAX_CACHED_POINTS else _UNCACHED_PRODUCT_COST
                )
            forward_cost = channel_count * (2 * point_cost + _COPY_COST) * length**2
            batch_cost = pair_count * pair_cost + forward_cost + 2 * _COPY_COST * height * width
            blockings.append(Blocking(length, (height, width), batch_cost))
    return min(blockings, key=lambda blocking: blocking.pixel_cost, default=None)


class BlockPlan(NamedTuple):
    """The tables of one blocking, and the layout of the scratch space, which starts with a transform's own line."""

    block_height: int
    block_width: int
    twiddles: Array
    reversed_positions: Array  # of each pixel of a line in a transform's input
    forward_offsets: Array  # of each output of a pass: that of its line, in the next pass's input order
    inverse_offsets: Array  # the same in natural order; the outputs that wrap around share one unused line
    line_stride: int
    input_offset: int  # one line
    transposed_offset: int  # the lines between the two passes
    peak_offset: int  # (block_width, block_height) points: the tagged peaks, and the first filters of their groups
    peak_length: int
    spectrum_offset: int  # the lines of each channel
    end_offset: int


@lru_cache(maxsize=16)
def plan_blocks(blocking: Blocking, channel_count: int, dtype: np.dtype) -> BlockPlan:
    length = blocking.length
    height, width = blocking.block_shape
    point_length = 2 * get_lane_count(dtype)
    line_stride = (length + 1) * point_length  # odd, so that a column maps to all cache sets
    positions = np.argsort(get_input_order(length))
    peak_offset = (2 + length) * line_stride
    peak_length = height * width * point_length
    spectrum_offset = peak_offset + peak_length
    return BlockPlan(
        block_height=height,
        block_width=width,
        twiddles=create_twiddles(length, dtype),
        reversed_positions=positions[-np.arange(length)],
        forward_offsets=positions * line_stride,
        inverse_offsets=np.minimum(np.arange(length), width) * line_stride,
        line_stride=line_stride,
        input_offset=line_stride,
        transposed_offset=2 * line_stride,
        peak_offset=peak_offset,
        peak_length=peak_length,
        spectrum_offset=spectrum_offset,
        end_offset=spectrum_offset + channel_count * length * line_stride,
    )


@lru_cache(maxsize=16)
def _get_dft_matrix(length: int, tap_count: int, dtype: np.dtype) -> Array:
    exponents = np.outer(get_input_order(length), np.arange(tap_count))
    return (np.exp(2j * np.pi * exponents / length) / length).astype(np.result_type(dtype, np.complex64))


def compute_pair_spectra(filters: Array, length: int) -> Array:
    """From `(K, C, height, width)` to `(pairs, length, C, 2 * length)`. The last of an odd number pairs with zeros."""
    pairs = filters[::2].astype(np.result_type(filters.dtype, np.complex64))
    pairs.imag[: len(filters) // 2] = filters[1::2]
    column_matrix, row_matrix = (_get_dft_matrix(length, tap_count, filters.dtype) for tap_count in filters.shape[2:])
    with limit_blas_threads():
        spectra = column_matrix @ (pairs @ row_matrix.T)
    return np.ascontiguousarray(spectra.swapaxes(1, 2)).view(filters.dtype)


@compile_inline
def get_pixel_offset(scratch: Array, plan: BlockPlan, y: int, x: int) -> int:
    """Of a pixel's point, from the start of the peaks."""
    return get_point_offset(scratch, 0, x * plan.block_height + y)


@compile_subroutine
def transform_blocks(scratch: Array, plan: BlockPlan, residual: ResidualBuffer, blocks: Array, size: Any) -> None:
    """The spectra of the pixels that the atoms of a batch cover."""
    length = len(plan.reversed_positions)
    for channel in range(residual.tiles[0].channel_count):
        for y in range(length):  # a row of all lanes at a time, which stays in the first-level cache
            fill_zeros(scratch, plan.input_offset, plan.line_stride)
            for lane in range(len(blocks)):
                block = blocks[lane]
                tile = residual.tiles[block.tile_index]
                row_offset = tile.offset + channel * tile.channel_stride + (block.y + y) * tile.row_stride + block.x
                for x in range(block.width + size[2] - 1 if y < block.height + size[1] - 1 else 0):
                    offset = get_point_offset(scratch, plan.input_offset, load_scalar(plan.reversed_positions, x))
                    scratch[np.uint64(offset + lane)] = load_scalar(residual.values, row_offset + x)
            output_offset = get_point_offset(scratch, plan.transposed_offset, plan.reversed_positions[y])
            transform_line(scratch, plan.input_offset, None, plan.twiddles, output_offset, plan.forward_offsets)
        spectrum_offset = plan.spectrum_offset + channel * length * plan.line_stride
        for line in range(length):
            input_offset = plan.transposed_offset + line * plan.line_stride
            output_offset = get_point_offset(scratch, spectrum_offset, line)
            transform_line(scratch, input_offset, None, plan.twiddles, output_offset, plan.forward_offsets)
    fill_zeros(scratch, plan.peak_offset, plan.peak_length)


@compile_subroutine
def _sum_channel_products(scratch: Array, plan: BlockPlan, line_offset: int, factors: Array) -> None:
    """Into the input line. `factors` is `(C, 2 * length)`."""
    length = len(plan.reversed_positions)
    for index in range(0, length, 4):  # four points at a time, whose sums stay in registers over the channels
        first = second = third = fourth = Point(make_zeros(scratch, 1), make_zeros(scratch, 1))
        for channel in range(len(factors)):
            offset = line_offset + channel * length * plan.line_stride
            first = _add_product(first, scratch, offset, factors[channel], index)
            second = _add_product(second, scratch, offset, factors[channel], index + 1)
            third = _add_product(third, scratch, offset, factors[channel], index + 2)
            fourth = _add_product(fourth, scratch, offset, factors[channel], index + 3)
        store_point(scratch, plan.input_offset, index, first)
        store_point(scratch, plan.input_offset, index + 1, second)
        store_point(scratch, plan.input_offset, index + 2, third)
        store_point(scratch, plan.input_offset, index + 3, fourth)


@compile_inline
def _add_product(total: Point, scratch: Array, offset: int, factors: Array, index: int) -> Point:
    point = load_point(scratch, offset, index)
    real = load_scalar(factors, 2 * index)
    imag = load_scalar(factors, 2 * index + 1)
    return Point(
        fma(real, point.real, fma(imag, -point.imag, total.real)),
        fma(real, point.imag, fma(imag, point.real, total.imag)),
    )


class _PairLabels(NamedTuple):
    first_filter: int  # of the pair's group
    first_tag: int
    second_tag: int
    keeps_sign: bool


@compile_inline
def _update_peaks(
    scratch: Array, plan: BlockPlan, x: int, y: int, correlations: Point, labels: _PairLabels, bias_offset: int | None
) -> None:
    if y >= plan.block_height:
        return
    pixel_offset = get_pixel_offset(scratch, plan, y, x)
    first, second = correlations
    if bias_offset is not None:  # decided when compiling
        first_bias, second_bias = load_point(scratch, bias_offset + pixel_offset, 0)
        first += first_bias
        second += second_bias
    peaks, groups = load_point(scratch, plan.peak_offset + pixel_offset, 0)
    new_peaks = max(tag_magnitude(first, labels.keeps_sign, labels.first_tag), peaks)
    new_peaks = max(tag_magnitude(second, labels.keeps_sign, labels.second_tag), new_peaks)
    # LLVM would turn a selection of the old value into a masked store, which is slow on AMD processors.
    groups = fma(select_greater(new_peaks, peaks, 1, 0), labels.first_filter - groups, groups)
    store_point(scratch, plan.peak_offset + pixel_offset, 0, Point(new_peaks, groups))


@compile_subroutine
def correlate_pair(
    scratch: Array,
    plan: BlockPlan,
    spectra: Array,
    pair_index: int,
    filter_count: int,
    positive: bool,
    bias_offset: int | None,
) -> None:
    """Raise the peaks of a batch by a pair's correlations, plus any points at `bias_offset` in the peaks' layout."""
    length = len(plan.reversed_positions)
    for line in range(length):
        factors = spectra[pair_index, line]
        line_offset = plan.spectrum_offset + line * plan.line_stride
        output_offset = get_point_offset(scratch, plan.transposed_offset, line)
        if len(factors) == 1:
            transform_line(scratch, line_offset, factors[0], plan.twiddles, output_offset, plan.inverse_offsets)
        else:
            _sum_channel_products(scratch, plan, line_offset, factors)
            transform_line(scratch, plan.input_offset, None, plan.twiddles, output_offset, plan.inverse_offsets)

    first_tag = 2 * pair_index % GROUP_SIZE
    second_tag = min(2 * pair_index + 1, filter_count - 1) % GROUP_SIZE  # the rounding errors of zeros need a valid tag
    labels = _PairLabels(2 * pair_index - first_tag, first_tag, second_tag, positive)
    quarter = length // LAST_RADIX
    for x in range(plan.block_width):  # the second pass stores no correlation: it only updates the peaks
        run_first_stages(scratch, plan.transposed_offset + x * plan.line_stride, None, plan.twiddles)
        for y in range(quarter):
            outputs = run_last_stage(scratch, plan.twiddles, y)
            _update_peaks(scratch, plan, x, y, outputs[0], labels, bias_offset)
            _update_peaks(scratch, plan, x, y + quarter, outputs[1], labels, bias_offset)
            _update_peaks(scratch, plan, x, y + 2 * quarter, outputs[2], labels, bias_offset)
            _update_peaks(scratch, plan, x, y + 3 * quarter, outputs[3], labels, bias_offset)
