"""Complex DFTs in which each SIMD lane transforms a line of its own, so that no step needs a shuffle.

A *point* is two consecutive registers: the real and the imaginary parts of all lanes. A transform has a length of
`8 * 4 * 2^m` and the exponent's positive sign. It decimates in time: a radix-8 stage, `m` radix-2 stages and a radix-4
stage. Its input is in the order of `get_input_order`, so that every stage reads consecutive points.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.cpu.runtime.simd import count_lanes, fma
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_vector, store_vector

FIRST_RADIX = 8
LAST_RADIX = 4
_ROOT_HALF = 0.5**0.5


class Point(NamedTuple):
    real: Any
    imag: Any


def get_input_order(length: int) -> Array:
    """The index of the sample at each position of a transform's input."""
    starts = np.zeros(1, np.int64)
    while len(starts) < length // FIRST_RADIX:  # bit reversal
        starts = np.concatenate([2 * starts, 2 * starts + 1])
    return np.add.outer(starts, length // FIRST_RADIX * np.arange(FIRST_RADIX)).ravel()


def create_twiddles(length: int, dtype: np.dtype) -> Array:
    """The real and the imaginary part of each root of unity."""
    return np.exp(2j * np.pi * np.arange(length) / length).view(float).astype(dtype)


@compile_inline
def get_point_offset(scratch: Array, offset: int, index: int) -> int:
    return offset + 2 * index * count_lanes(scratch)


@compile_inline
def load_point(scratch: Array, offset: int, index: int) -> Point:
    offset = get_point_offset(scratch, offset, index)
    return Point(load_vector(scratch, offset), load_vector(scratch, offset + count_lanes(scratch)))


@compile_inline
def store_point(scratch: Array, offset: int, index: int, point: Point) -> None:
    offset = get_point_offset(scratch, offset, index)
    store_vector(scratch, offset, point.real)
    store_vector(scratch, offset + count_lanes(scratch), point.imag)


@compile_inline
def multiply_point(point: Point, factors: Array, index: int) -> Point:
    """The product with complex number `index` of `factors`, which holds real and imaginary parts in turn."""
    real = load_scalar(factors, 2 * index)
    imag = load_scalar(factors, 2 * index + 1)
    return Point(fma(real, point.real, -(imag * point.imag)), fma(real, point.imag, imag * point.real))


@compile_inline
def _apply_butterfly(first: Point, second: Point) -> tuple[Point, Point]:
    total = Point(first.real + second.real, first.imag + second.imag)
    return total, Point(first.real - second.real, first.imag - second.imag)


@compile_inline
def _apply_rotated_butterfly(first: Point, second: Point) -> tuple[Point, Point]:
    """`first + i second` and `first - i second`."""
    total = Point(first.real - second.imag, first.imag + second.real)
    return total, Point(first.real + second.imag, first.imag - second.real)


@compile_inline
def _transform_four(first: Point, second: Point, third: Point, fourth: Point) -> tuple[Point, Point, Point, Point]:
    even_sum, even_difference = _apply_butterfly(first, third)
    odd_sum, odd_difference = _apply_butterfly(second, fourth)
    output_0, output_2 = _apply_butterfly(even_sum, odd_sum)
    output_1, output_3 = _apply_rotated_butterfly(even_difference, odd_difference)
    return output_0, output_1, output_2, output_3


@compile_inline
def _load_input(scratch: Array, offset: int, factors: Array | None, index: int) -> Point:
    point = load_point(scratch, offset, index)
    if factors is None:  # decided when compiling
        return point
    return multiply_point(point, factors, index)


@compile_inline
def _transform_alternate_inputs(scratch: Array, offset: int, factors: Array | None, first_index: int) -> Any:
    return _transform_four(
        _load_input(scratch, offset, factors, first_index),
        _load_input(scratch, offset, factors, first_index + 2),
        _load_input(scratch, offset, factors, first_index + 4),
        _load_input(scratch, offset, factors, first_index + 6),
    )


@compile_inline
def _store_pair(scratch: Array, index: int, distance: int, pair: tuple[Point, Point]) -> None:
    store_point(scratch, 0, index, pair[0])
    store_point(scratch, 0, index + distance, pair[1])


@compile_inline
def _rotate_by_eighth(point: Point) -> Point:
    return Point((point.real - point.imag) * _ROOT_HALF, (point.real + point.imag) * _ROOT_HALF)


@compile_inline
def run_first_stages(scratch: Array, input_offset: int, factors: Array | None, twiddles: Array) -> None:
    """All stages but the last, of the line at `input_offset` times its `factors`, into the start of `scratch`."""
    length = len(twiddles) // 2
    for index in range(0, length, FIRST_RADIX):
        even = _transform_alternate_inputs(scratch, input_offset, factors, index)
        odd = _transform_alternate_inputs(scratch, input_offset, factors, index + 1)
        _store_pair(scratch, index, 4, _apply_butterfly(even[0], odd[0]))
        _store_pair(scratch, index + 1, 4, _apply_butterfly(even[1], _rotate_by_eighth(odd[1])))
        _store_pair(scratch, index + 2, 4, _apply_rotated_butterfly(even[2], odd[2]))
        _store_pair(scratch, index + 3, 4, _apply_rotated_butterfly(even[3], _rotate_by_eighth(odd[3])))
    if length > FIRST_RADIX * LAST_RADIX:
        _run_middle_stages(scratch, twiddles)


@compile_subroutine
def _run_middle_stages(scratch: Array, twiddles: Array) -> None:
    length = len(twiddles) // 2
    span = FIRST_RADIX
    twiddle_step = length // (2 * FIRST_RADIX)
    while span < length // LAST_RADIX:
        for part in range(twiddle_step):  # each part joins two transforms of length `span`
            for frequency in range(span):
                index = 2 * span * part + frequency
                second = multiply_point(load_point(scratch, 0, index + span), twiddles, frequency * twiddle_step)
                _store_pair(scratch, index, span, _apply_butterfly(load_point(scratch, 0, index), second))
        span *= 2
        twiddle_step //= 2


@compile_inline
def run_last_stage(scratch: Array, twiddles: Array, index: int) -> tuple[Point, Point, Point, Point]:
    """After `run_first_stages`: the outputs `index + j * length / 4`. The four parts lie in bit-reversed order."""
    quarter = len(twiddles) // (2 * LAST_RADIX)
    return _transform_four(
        load_point(scratch, 0, index),
        multiply_point(load_point(scratch, 0, index + 2 * quarter), twiddles, index),
        multiply_point(load_point(scratch, 0, index + quarter), twiddles, 2 * index),
        multiply_point(load_point(scratch, 0, index + 3 * quarter), twiddles, 3 * index),
    )


@compile_subroutine
def transform_line(
    scratch: Array, input_offset: int, factors: Array | None, twiddles: Array, output_offset: int, offsets: Array
) -> None:
    """Transform the line at `input_offset` times its `factors`. Output `k` goes to `output_offset + offsets[k]`."""
    run_first_stages(scratch, input_offset, factors, twiddles)
    quarter = len(twiddles) // (2 * LAST_RADIX)
    for index in range(quarter):
        outputs = run_last_stage(scratch, twiddles, index)
        for part in range(LAST_RADIX):
            store_point(scratch, output_offset + load_scalar(offsets, index + part * quarter), 0, outputs[part])
