"""The normal equations of a filter update in the DFT domain: one small Hermitian system for each frequency.

A system is given by a complex matrix `A`, either as its rows or as the Gram matrix `A^H A`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import as_volume, round_up
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import (
    REGISTER_COUNT,
    count_lanes,
    fma,
    get_lane_count,
    get_register,
    make_zeros,
    reduce_sum,
)
from fastsep.backends.cpu.runtime.simd_memory import (
    load_broadcast,
    load_scalar,
    load_strided,
    load_vector,
    store_strided,
    store_vector,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.protocol import SparseCodes

_ACCUMULATOR_ROWS = REGISTER_COUNT // 4  # rows of a Gram matrix that are accumulated in registers
_FREQUENCIES_PER_TASK = 32
_MIN_CURVATURE = 1e-35  # below which a conjugate direction is rounding error


class ScatterLayout(NamedTuple):
    """The shape of a `(depth, height, width, K)` view, and its strides in elements."""

    depth: int
    height: int
    width: int
    plane_stride: int
    row_stride: int
    column_stride: int
    filter_stride: int


class ConjugateGradientOptions(NamedTuple):
    rho: float
    tol: float
    padded_width: int  # the unknowns, rounded up to whole registers
    is_gram: bool


@compile_inline
def _wrap_index(index: int, length: int) -> int:
    return index if 0 <= index < length else index % length  # the branch avoids nearly every division


@compile_kernel
def _scatter_codes(output: Array, layout: ScatterLayout, filters: Array, codes: SparseCodes) -> None:
    _, filter_depth, filter_height, filter_width = filters.shape
    for code_index in range(len(codes.filters)):
        filter_index = codes.filters[code_index]
        line_index = codes.positions[code_index] // layout.width
        first_plane = line_index // layout.height - filter_depth // 2
        first_row = line_index % layout.height - filter_height // 2
        first_column = codes.positions[code_index] % layout.width - filter_width // 2
        for tap_plane in range(filter_depth):
            plane = _wrap_index(first_plane + tap_plane, layout.depth)
            plane_offset = filter_index * layout.filter_stride + plane * layout.plane_stride
            for tap_row in range(filter_height):
                row_offset = plane_offset + _wrap_index(first_row + tap_row, layout.height) * layout.row_stride
                for tap_column in range(filter_width):
                    offset = row_offset + _wrap_index(first_column + tap_column, layout.width) * layout.column_stride
                    output[offset] += codes.values[code_index] * filters[filter_index, tap_plane, tap_row, tap_column]


def scatter_codes(buffer: Array, view: Array, filters: Array, codes: SparseCodes) -> None:
    """Add each sparse map `k`, convolved periodically with its filter, to `view[..., k]`.

    `view` is the contiguous `buffer` with its axes in any order.
    """
    strides = (0, 0, *(stride // view.itemsize for stride in view.strides))[-4:]
    layout = ScatterLayout(*as_volume(view.shape[:-1]), *strides)
    filters = np.array(filters.reshape(len(filters), *as_volume(filters.shape[1:])), order="C")
    _scatter_codes(buffer.reshape(-1), layout, filters, codes)


@compile_inline
def _add_complex_products(real_gram: Array, row_stride: int, gram: Array) -> None:
    """Add to the upper triangle of `gram`, from the Gram matrix of the interleaved real and imaginary parts."""
    for row in range(len(gram)):
        for column in range(row, len(gram)):
            offset = 2 * row * row_stride + 2 * column
            real = load_scalar(real_gram, offset) + load_scalar(real_gram, offset + row_stride + 1)
            imaginary = 0.0
            if column > row:
                imaginary = load_scalar(real_gram, offset + 1) - load_scalar(real_gram, offset + row_stride)
            gram[row, column] += complex(real, imaginary)


@compile_kernel
def _accumulate_gram(queue: TaskQueue, scratch: Array, int_scratch: Array, spectra: Array, grams: Array) -> None:
    line_count, frequency_count, width = spectra.shape
    lane_count = count_lanes(spectra)
    gram_offset = line_count * width  # the scratch space holds one frequency's lines, then their real Gram matrix
    for frequency in claim_tasks(queue):
        # The lines of one frequency are far apart and are read many times, so they are first made contiguous.
        for line in range(line_count):
            source_offset = (line * frequency_count + frequency) * width
            for column in range(0, width, lane_count):
                store_vector(scratch, line * width + column, load_vector(spectra, source_offset + column))
        # The upper triangle is covered by blocks that are two registers wide, and stay in registers over all lines.
        for row in range(0, width, _ACCUMULATOR_ROWS):
            for column in range(row // lane_count * lane_count, width, 2 * lane_count):
                output_offset = gram_offset + row * width + column
                left_sums = make_zeros(scratch, _ACCUMULATOR_ROWS)
                if column + lane_count < width:
                    right_sums = make_zeros(scratch, _ACCUMULATOR_ROWS)
                    for line_offset in range(0, gram_offset, width):
                        factors = load_broadcast(scratch, line_offset + row, _ACCUMULATOR_ROWS)
                        left_sums = fma(factors, load_vector(scratch, line_offset + column), left_sums)
                        right_sums = fma(factors, load_vector(scratch, line_offset + column + lane_count), right_sums)
                    store_strided(scratch, output_offset + lane_count, width, right_sums)
                else:
                    for line_offset in range(0, gram_offset, width):
                        factors = load_broadcast(scratch, line_offset + row, _ACCUMULATOR_ROWS)
                        left_sums = fma(factors, load_vector(scratch, line_offset + column), left_sums)
                store_strided(scratch, output_offset, width, left_sums)
        _add_complex_products(scratch[gram_offset:], width, grams[frequency])


def pad_column_count(column_count: int, dtype: np.dtype) -> int:
    """The number of complex columns, from `column_count` on, that fills whole registers of real `dtype`."""
    return round_up(2 * column_count, max(get_lane_count(dtype), _ACCUMULATOR_ROWS)) // 2


def accumulate_gram(spectra: Array, grams: Array) -> None:
    """Add the upper triangle of `A^H A` to complex128 `grams[f]`, where `A` is the first columns of `spectra[:, f]`."""
    interleaved = spectra.view(spectra.real.dtype)
    line_count, _, width = interleaved.shape
    scratch_size = ScratchSize(interleaved.dtype, (line_count + width) * width)
    run_kernel(_accumulate_gram, len(grams), interleaved.size * width, scratch_size, interleaved, grams)


def complete_hermitian(upper_triangles: Array, dtype: np.dtype) -> Array:
    """The whole matrices, in the complex type of the real `dtype`."""
    upper_triangles = upper_triangles.astype(np.result_type(dtype, np.complex64))
    return np.asarray(upper_triangles + np.triu(upper_triangles, 1).conj().swapaxes(1, 2))


# Below, a vector is an offset into the scratch space: `padded_width` real parts, then as many imaginary parts.
@compile_inline
def _compute_dot(scratch: Array, first: int, second: int, length: int) -> Any:
    sums = make_zeros(scratch, 1)
    for index in range(0, length, count_lanes(scratch)):
        sums = fma(load_vector(scratch, first + index), load_vector(scratch, second + index), sums)
    return reduce_sum(sums)


@compile_inline
def _add_scaled(scratch: Array, output: int, first: int, scale: Any, second: int, length: int) -> None:
    """`output = first + scale * second`."""
    for index in range(0, length, count_lanes(scratch)):
        result = fma(scale, load_vector(scratch, second + index), load_vector(scratch, first + index))
        store_vector(scratch, output + index, result)


@compile_inline
def _deinterleave_columns(values: Array, scratch: Array, output: int, padded_width: int) -> None:
    for index in range(len(values)):
        scratch[output + index] = values[index].real
        scratch[output + padded_width + index] = values[index].imag


@compile_subroutine
def _apply_system(
    scratch: Array, matrix: int, row_count: int, vector: int, output: int, options: ConjugateGradientOptions
) -> None:
    """`output = vector + M^H c / rho`, where `c` is `vector` for a Gram matrix `M`, and `M vector` for rows."""
    lane_count = count_lanes(scratch)
    padded_width = options.padded_width
    coefficients = matrix + 2 * padded_width * row_count  # `c`, with its real and imaginary parts interleaved
    for row in range(row_count):
        if options.is_gram:
            scratch[coefficients + 2 * row] = scratch[vector + row]
            scratch[coefficients + 2 * row + 1] = scratch[vector + padded_width + row]
            continue
        row_offset = matrix + 2 * padded_width * row
        real_sums = make_zeros(scratch, 1)
        imaginary_sums = make_zeros(scratch, 1)
        for column in range(0, padded_width, lane_count):
            row_real = load_vector(scratch, row_offset + column)
            row_imaginary = load_vector(scratch, row_offset + padded_width + column)
            vector_real = load_vector(scratch, vector + column)
            vector_imaginary = load_vector(scratch, vector + padded_width + column)
            real_sums = fma(row_real, vector_real, real_sums) - row_imaginary * vector_imaginary
            imaginary_sums = fma(row_real, vector_imaginary, fma(row_imaginary, vector_real, imaginary_sums))
        scratch[coefficients + 2 * row] = reduce_sum(real_sums)
        scratch[coefficients + 2 * row + 1] = reduce_sum(imaginary_sums)
    # The rows are the inner loop, so that the four real products of one register of columns stay in registers.
    inverse_rho = 1 / scratch.dtype.type(options.rho)
    for column in range(0, padded_width, lane_count):
        times_real = make_zeros(scratch, 2)
        times_imaginary = make_zeros(scratch, 2)
        for row in range(row_count):
            row_parts = load_strided(scratch, matrix + 2 * padded_width * row + column, padded_width, 2)
            times_real = fma(load_scalar(scratch, coefficients + 2 * row), row_parts, times_real)
            times_imaginary = fma(load_scalar(scratch, coefficients + 2 * row + 1), row_parts, times_imaginary)
        real = get_register(times_real, 0) + get_register(times_imaginary, 1)
        imaginary = get_register(times_imaginary, 0) - get_register(times_real, 1)
        real = fma(real, inverse_rho, load_vector(scratch, vector + column))
        imaginary = fma(imaginary, inverse_rho, load_vector(scratch, vector + padded_width + column))
        store_vector(scratch, output + column, real)
        store_vector(scratch, output + padded_width + column, imaginary)


@compile_kernel
def _solve_conjugate_gradients(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    systems: Array,
    right_sides: Array,
    solutions: Array,
    options: ConjugateGradientOptions,
) -> None:
    frequency_count, row_count, width = systems.shape
    padded_width = options.padded_width
    length = 2 * padded_width
    solution = 0
    residual = length
    direction = 2 * length
    product = 3 * length
    matrix = 4 * length
    for task_index in claim_tasks(queue):
        fill_zeros(scratch, 0, matrix + row_count * length)  # the padding must be zero, and then stays so
        first_frequency = task_index * _FREQUENCIES_PER_TASK
        for frequency in range(first_frequency, min(first_frequency + _FREQUENCIES_PER_TASK, frequency_count)):
            for row in range(row_count):
                _deinterleave_columns(systems[frequency, row], scratch, matrix + row * length, padded_width)
            _deinterleave_columns(solutions[frequency], scratch, solution, padded_width)
            _deinterleave_columns(right_sides[frequency], scratch, residual, padded_width)
            squared_tolerance = options.tol * options.tol * _compute_dot(scratch, residual, residual, length)
            _apply_system(scratch, matrix, row_count, solution, product, options)
            _add_scaled(scratch, residual, residual, -1, product, length)
            _add_scaled(scratch, direction, residual, 0, residual, length)
            squared_residual = _compute_dot(scratch, residual, residual, length)
            for _ in range(4 * width):
                if squared_residual <= squared_tolerance:
                    break
                _apply_system(scratch, matrix, row_count, direction, product, options)
                curvature = _compute_dot(scratch, direction, product, length)
                if curvature <= _MIN_CURVATURE:
                    break
                step_size = squared_residual / curvature
                _add_scaled(scratch, solution, solution, step_size, direction, length)
                _add_scaled(scratch, residual, residual, -step_size, product, length)
                previous_squared_residual = squared_residual
                squared_residual = _compute_dot(scratch, residual, residual, length)
                direction_weight = squared_residual / previous_squared_residual
                _add_scaled(scratch, direction, residual, direction_weight, direction, length)
            for index in range(width):
                imaginary = scratch[solution + padded_width + index]
                solutions[frequency, index] = complex(scratch[solution + index], imaginary)


def solve_conjugate_gradients(
    systems: Array, rho: float, right_sides: Array, solutions: Array, tol: float, *, is_gram: bool
) -> None:
    """Equation 3.17: solve `(A^H A + rho I) x = right_sides[f]` in place for each frequency, from `solutions[f]`.

    `systems[f]` is `A^H A` if `is_gram`, and otherwise `A`. Each solve stops at the relative residual `tol`.
    The system is divided by `rho`, which keeps its squares in range for data in any units.
    """
    dtype = systems.real.dtype
    frequency_count, row_count, width = systems.shape
    padded_width = round_up(width, get_lane_count(dtype))
    run_kernel(
        _solve_conjugate_gradients,
        math.ceil(frequency_count / _FREQUENCIES_PER_TASK),
        200 * systems.size,
        ScratchSize(dtype, (row_count + 4) * 2 * padded_width + 2 * row_count),
        systems,
        np.ascontiguousarray(right_sides / rho, systems.dtype),
        solutions,
        ConjugateGradientOptions(float(rho), float(tol), padded_width, is_gram),
    )
