"""The normal equations of one sparse kernel of a chain, by DFTs pruned to the offsets that they need.

A spectrum has shape `(row_count, column_count)`: the leading axes of a real DFT flattened, and its last
axis. A sum over frequencies is separable. It runs over the rows once for each distinct leading offset,
then over the columns once for each offset. A block of columns is one thread's task.

Compiled code takes spectra in the planar layout of `to_planar`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_lane_count, get_register, make_zeros, reduce_sum
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_strided, load_vector, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_BLOCK_WIDTH = 128  # columns in a block
_FLOAT64 = np.dtype(np.float64)


class TwiddleFactors(NamedTuple):
    """`exp(+i frequency . offset)` for each of a list of offsets, as the product of three small tables.

    At `row` and at column `block_index * _BLOCK_WIDTH + column`, that of offset `t` is
    `row_phases[leading_indices[t], row] * block_phases[last_indices[t], block_index]
    * column_phases[last_indices[t], column]`.
    """

    row_phases: Array  # complex, one row for each distinct offset along the leading axes
    block_phases: Array  # complex, one row for each distinct offset along the last axis
    column_phases: Array  # planar, with the same rows
    leading_indices: Array
    last_indices: Array


class _ComplexVector(NamedTuple):
    real: Any
    imag: Any


def _get_planar_shape(grid_shape: Shape) -> tuple[int, int]:
    """The row count of a spectrum, and its column count rounded up to whole registers."""
    return math.prod(grid_shape[:-1]), round_up(grid_shape[-1] // 2 + 1, get_lane_count(_FLOAT64))


def count_frequencies(grid_shape: Shape) -> int:
    """The complex entries of a planar spectrum."""
    return math.prod(_get_planar_shape(grid_shape))


def count_twiddle_entries(offset_count: int, grid_shape: Shape) -> int:
    """An upper bound on the complex entries of the `TwiddleFactors` of `offset_count` offsets."""
    row_count, width = _get_planar_shape(grid_shape)
    column_entries = min(width, _BLOCK_WIDTH) + math.ceil(width / _BLOCK_WIDTH)
    return min(offset_count, row_count) * row_count + min(offset_count, grid_shape[-1]) * column_entries


def to_planar(spectrum: Array) -> Array:
    """A copy of shape `(row_count, 2, width)`: each row's real parts, then its imaginary parts, padded with zeros."""
    row_count, column_count = spectrum.shape
    planar = allocate_aligned((row_count, 2, round_up(column_count, get_lane_count(_FLOAT64))), _FLOAT64)
    planar[:, 0, :column_count] = spectrum.real
    planar[:, 1, :column_count] = spectrum.imag
    return planar


def compute_twiddle_factors(offsets: Array, grid_shape: Shape) -> TwiddleFactors:
    """The tables for `(offset_count, ndim)` offsets on a periodic grid."""
    leading_shape = (1, *grid_shape[:-1])  # the unit axis gives a signal one row
    period = grid_shape[-1]
    column_count = period // 2 + 1

    rows = np.ravel_multi_index((0 * offsets[:, 0], *offsets[:, :-1].T), leading_shape, mode="wrap")
    distinct_rows, leading_indices = np.unique(rows, return_inverse=True)
    frequencies = np.indices(leading_shape).reshape(len(leading_shape), -1)
    row_cycles = (frequencies[:, distinct_rows].T / leading_shape) @ frequencies

    last_offsets, last_indices = np.unique(offsets[:, -1] % period, return_inverse=True)
    block_cycles = last_offsets[:, None] * np.arange(0, column_count, _BLOCK_WIDTH) % period / period
    column_cycles = last_offsets[:, None] * np.arange(min(column_count, _BLOCK_WIDTH)) % period / period
    return TwiddleFactors(
        row_phases=np.exp(2j * np.pi * row_cycles),
        block_phases=np.exp(2j * np.pi * block_cycles),
        column_phases=to_planar(np.exp(2j * np.pi * column_cycles)),
        leading_indices=leading_indices,
        last_indices=last_indices,
    )


@compile_inline
def _load_complex(planar: Array, row: int, column: int, width: int) -> _ComplexVector:
    offset = 2 * row * width + column
    return _ComplexVector(load_vector(planar, offset), load_vector(planar, offset + width))


@compile_inline
def _store_complex(planar: Array, row: int, column: int, width: int, value: _ComplexVector) -> None:
    offset = 2 * row * width + column
    store_vector(planar, offset, value.real)
    store_vector(planar, offset + width, value.imag)


@compile_inline
def _multiply_complex(left: _ComplexVector, right: _ComplexVector) -> _ComplexVector:
    real = left.real * right.real - left.imag * right.imag
    return _ComplexVector(real, fma(left.real, right.imag, left.imag * right.real))


@compile_inline
def _add_scaled(total: _ComplexVector, scale: complex, value: _ComplexVector) -> _ComplexVector:
    real = fma(scale.real, value.real, fma(-scale.imag, value.imag, total.real))
    imag = fma(scale.real, value.imag, fma(scale.imag, value.real, total.imag))
    return _ComplexVector(real, imag)


@compile_subroutine
def _evaluate_inverse_dft(
    block: Array, width: int, block_index: int, twiddles: TwiddleFactors, row_sums: Array, out: Array
) -> None:
    """Write the real part of the sum over one planar `block` of `width` columns, for each offset of `twiddles`."""
    lane_count = count_lanes(block)
    leading_count, row_count = twiddles.row_phases.shape
    for leading_index in range(leading_count):
        for column in range(0, width, lane_count):
            # The four real products are accumulated apart, so that no multiply-add waits for another.
            cosine_sums = make_zeros(block, 2)
            sine_sums = make_zeros(block, 2)
            for row in range(row_count):
                phase = load_scalar(twiddles.row_phases, leading_index * row_count + row)
                real_and_imag = load_strided(block, 2 * row * width + column, width, 2)
                cosine_sums = fma(phase.real, real_and_imag, cosine_sums)
                sine_sums = fma(phase.imag, real_and_imag, sine_sums)
            real = get_register(cosine_sums, 0) - get_register(sine_sums, 1)
            imag = get_register(cosine_sums, 1) + get_register(sine_sums, 0)
            _store_complex(row_sums, leading_index, column, width, _ComplexVector(real, imag))

    table_width = twiddles.column_phases.shape[2]
    for offset_index in range(len(out)):
        leading_index = twiddles.leading_indices[offset_index]
        last_index = twiddles.last_indices[offset_index]
        real = make_zeros(block, 1)
        imag = make_zeros(block, 1)
        for column in range(0, width, lane_count):
            phases = _load_complex(twiddles.column_phases, last_index, column, table_width)
            product = _multiply_complex(_load_complex(row_sums, leading_index, column, width), phases)
            real += product.real
            imag += product.imag
        phase = twiddles.block_phases[last_index, block_index]
        out[offset_index] = reduce_sum(phase.real * real - phase.imag * imag)


@compile_kernel
def _correlate_blocks(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    power: Array,
    cross: Array,
    prefix: Array,
    suffix: Array,
    lags: TwiddleFactors,
    taps: TwiddleFactors,
    out: Array,
) -> None:
    """Write each block's part of the autocorrelation of x^k at `lags`, then of its correlation with y at `taps`."""
    row_count, _, width = power.shape
    lag_count = len(lags.leading_indices)
    for block_index in claim_tasks(queue):
        first_column = block_index * _BLOCK_WIDTH
        block_width = min(_BLOCK_WIDTH, width - first_column)
        block_size = 2 * row_count * block_width
        power_block = float_scratch[:block_size]
        cross_block = float_scratch[block_size : 2 * block_size]
        row_sums = float_scratch[2 * block_size :]
        # Both spectra of x^k are formed once, in contiguous scratch, since each leading offset reads them again.
        for row in range(row_count):
            for block_column in range(0, block_width, count_lanes(power)):
                column = first_column + block_column
                others = _multiply_complex(
                    _load_complex(prefix, row, column, width), _load_complex(suffix, row, column, width)
                )
                gain = fma(others.real, others.real, others.imag * others.imag)
                filtered_power = _ComplexVector(
                    _load_complex(power, row, column, width).real * gain, make_zeros(power, 1)
                )
                filtered_cross = _multiply_complex(
                    _load_complex(cross, row, column, width), _ComplexVector(others.real, -others.imag)
                )
                _store_complex(power_block, row, block_column, block_width, filtered_power)
                _store_complex(cross_block, row, block_column, block_width, filtered_cross)
        _evaluate_inverse_dft(power_block, block_width, block_index, lags, row_sums, out[block_index, :lag_count])
        _evaluate_inverse_dft(cross_block, block_width, block_index, taps, row_sums, out[block_index, lag_count:])


@compile_subroutine
def _multiply_spectra(left: Array, right: Array, out: Array) -> None:
    row_count, _, width = out.shape
    for row in range(row_count):
        for column in range(0, width, count_lanes(out)):
            product = _multiply_complex(
                _load_complex(left, row, column, width), _load_complex(right, row, column, width)
            )
            _store_complex(out, row, column, width, product)


@compile_subroutine
def _transform_kernel(taps: TwiddleFactors, values: Array, column_spectra: Array, out: Array) -> None:
    """Write the DFT of a sparse kernel: along the last axis for each tap, then along the leading axes."""
    row_count, _, width = out.shape
    lane_count = count_lanes(out)
    leading_count = len(taps.row_phases)
    table_width = taps.column_phases.shape[2]
    fill_zeros(column_spectra, 0, 2 * leading_count * width)
    for tap_index in range(len(values)):
        leading_index = taps.leading_indices[tap_index]
        last_index = taps.last_indices[tap_index]
        for block_index in range(taps.block_phases.shape[1]):
            first_column = block_index * _BLOCK_WIDTH
            scale = values[tap_index] * taps.block_phases[last_index, block_index]
            for column in range(first_column, min(first_column + _BLOCK_WIDTH, width), lane_count):
                phases = _load_complex(taps.column_phases, last_index, column - first_column, table_width)
                total = _load_complex(column_spectra, leading_index, column, width)
                _store_complex(column_spectra, leading_index, column, width, _add_scaled(total, scale, phases))
    for row in range(row_count):
        for column in range(0, width, lane_count):
            total = _ComplexVector(make_zeros(out, 1), make_zeros(out, 1))
            for leading_index in range(leading_count):
                phase = load_scalar(taps.row_phases, leading_index * row_count + row)
                total = _add_scaled(total, phase, _load_complex(column_spectra, leading_index, column, width))
            # The tables hold the inverse transform's phases, and the kernel is real.
            _store_complex(out, row, column, width, _ComplexVector(total.real, -total.imag))


@compile_kernel
def _set_kernel(
    k: int, taps: TwiddleFactors, values: Array, kernels: Array, prefix: Array, suffixes: Array, scratch: Array
) -> None:
    _transform_kernel(taps, values, scratch, kernels[k])
    if k < len(kernels) - 1:
        _multiply_spectra(prefix, kernels[k], prefix)
        return
    # The sweep is complete: form every suffix for the next one, and reset the prefix to the last suffix, which is 1.
    for index in range(k, 0, -1):
        _multiply_spectra(kernels[index], suffixes[index], suffixes[index - 1])
    _multiply_spectra(suffixes[k], suffixes[k], prefix)


class ChainSpectra:
    """The spectra of a chain's kernels, with their prefix and suffix products.

    A sweep calls `set_kernel` for each `k` in order, and so forms each product once. The *current*
    kernel is the one that is set next.
    """

    def __init__(self, grid_shape: Shape, taps: Sequence[TwiddleFactors], kernels: Sequence[Array]) -> None:
        row_count, width = _get_planar_shape(grid_shape)
        kernel_count = len(kernels)
        spectra = allocate_aligned((2 * kernel_count + 2, row_count, 2, width), _FLOAT64)
        self._kernels = spectra[:kernel_count]
        self._suffixes = spectra[kernel_count:-2]  # for each k, the product of the kernels after it
        self._prefix = spectra[-2]  # the product of the kernels before the current one
        self._transform_scratch = spectra[-1].reshape(-1)
        self._suffixes[-1, :, 0] = 1
        self._column_count = grid_shape[-1] // 2 + 1
        self._block_count = math.ceil(width / _BLOCK_WIDTH)
        self._scratch_size = ScratchSize(_FLOAT64, 6 * row_count * min(_BLOCK_WIDTH, width))
        for k in range(kernel_count):
            self.set_kernel(k, taps[k], kernels[k])

    def correlate(
        self, k: int, power: Array, cross: Array, lags: TwiddleFactors, taps: TwiddleFactors
    ) -> tuple[Array, Array]:
        """For the current kernel `k`: the autocorrelation of x^k at `lags`, and its correlation with y at `taps`.

        `power` and `cross` are the planar power spectrum of x, and its cross spectrum with y.
        """
        lag_count = len(lags.leading_indices)
        block_sums = np.empty((self._block_count, lag_count + len(taps.leading_indices)))
        cost = 4 * power.size * (len(lags.row_phases) + len(taps.row_phases))
        arguments = power, cross, self._prefix, self._suffixes[k], lags, taps, block_sums
        run_kernel(_correlate_blocks, self._block_count, cost, self._scratch_size, *arguments)
        sums = block_sums.sum(axis=0) if self._block_count > 1 else block_sums[0]
        return sums[:lag_count], sums[lag_count:]

    def set_kernel(self, k: int, taps: TwiddleFactors, values: Array) -> None:
        """Give the current kernel `k` these `values`, and make the next kernel current."""
        _set_kernel(k, taps, values, self._kernels, self._prefix, self._suffixes, self._transform_scratch)

    def get_kernel_spectrum(self, k: int) -> Array:
        return self._to_complex(self._kernels[k])

    def multiply_other_kernels(self, k: int) -> Array:
        """The spectrum of the composition of all kernels but the current one, `k`."""
        return self._to_complex(self._prefix) * self._to_complex(self._suffixes[k])

    def _to_complex(self, planar: Array) -> Array:
        return planar[:, 0, : self._column_count] + 1j * planar[:, 1, : self._column_count]
