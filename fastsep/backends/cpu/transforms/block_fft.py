"""Complex DFTs of a batch of long sequences on pyFFTW plans, for convolutions.

FFTW's estimated plans take two to four times as long for each value beyond 4,096 values, and measuring one takes
seconds. So a long sequence is a matrix of *segments*, with one plan for its columns, one for its rows, and twiddle
factors between the two (Bailey, 1990). A convolution needs no transposition, so the frequencies stay in that order.
The longest sequences are split twice.

A *folded* sequence holds one real sequence of twice its length, with the second half as its imaginary part. Weights
make the product of two spectra their negacyclic convolution (the right-angle convolution of Crandall and Fagin, 1994).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.cpu.runtime.buffers import allocate_aligned, compute_row_pitch
from fastsep.backends.cpu.runtime.simd import count_lanes
from fastsep.backends.cpu.runtime.simd_complex import multiply_conjugate
from fastsep.backends.cpu.runtime.simd_memory import load_vector, store_vector
from fastsep.backends.cpu.transforms.fft import create_fftw_plan, get_thread_cached

_INNER_ROOT_COUNT = 64
_MAX_CACHED_TABLE_BYTES = 1 << 24


class FftShape(NamedTuple):
    column_lengths: Shape  # of each split, from the outermost on
    segment_length: int  # a multiple of 16, so that each part of a segment fills whole registers
    is_folded: bool

    @property
    def segment_count(self) -> int:
        return math.prod(self.column_lengths)

    @property
    def length(self) -> int:
        return self.segment_count * self.segment_length


class _Split(NamedTuple):
    column_plan: Any
    matrices: Array  # a view of the signals, with a row for each matrix
    twiddles: Array


def compute_segment_pitch(shape: FftShape, dtype: np.dtype) -> int:
    """The stride of the segments in real numbers. It leaves at least one number of padding."""
    return compute_row_pitch(2 * shape.segment_length + 1, dtype)


def view_segments(values: Array, shape: FftShape) -> Array:
    """The complex view `(..., segment_count, segment_length)` of sequences along the last axis of `values`."""
    segments = values.view(np.result_type(values, np.complex64)).reshape(*values.shape[:-1], shape.segment_count, -1)
    return segments[..., : shape.segment_length]


def _compute_powers(angles: Array, shape: FftShape, dtype: np.dtype) -> Array:
    """`exp(1j * angle * index)` as a sequence of this `shape` for each of the `angles`, concatenated."""
    powers = allocate_aligned((len(angles), shape.segment_count * compute_segment_pitch(shape, dtype)), dtype)
    # An outer product takes a tenth of the time of `exp`.
    inner_count = math.gcd(shape.segment_length, _INNER_ROOT_COUNT)
    exponents = 1j * angles.reshape(-1, 1, 1, 1)
    inner_roots = np.exp(exponents * np.arange(inner_count))
    outer_roots = np.exp(exponents * np.arange(0, shape.length, inner_count).reshape(shape.segment_count, -1, 1))
    target = view_segments(powers, shape).reshape(*outer_roots.shape[:3], inner_count, copy=False)
    np.multiply(outer_roots, inner_roots, out=target)
    return powers.reshape(-1)


@cache_results(max_bytes=_MAX_CACHED_TABLE_BYTES)
def _compute_twiddles(shape: FftShape, dtype: np.dtype) -> Array:
    """The conjugate twiddle factors of the outermost split."""
    angles = 2 * np.pi / shape.length * np.arange(shape.column_lengths[0])
    return _compute_powers(angles, shape._replace(column_lengths=shape.column_lengths[1:]), dtype)


@cache_results(max_bytes=_MAX_CACHED_TABLE_BYTES)
def _compute_fold_weights(shape: FftShape, dtype: np.dtype) -> Array:
    """The conjugate weights of a folded sequence."""
    return _compute_powers(np.array([-np.pi / 2 / shape.length]), shape, dtype)


@compile_kernel
def _multiply_by_conjugates(sequences: Array, factors: Array) -> None:
    for sequence in sequences:
        for offset in range(0, len(factors), count_lanes(factors)):
            product = multiply_conjugate(load_vector(sequence, offset), load_vector(factors, offset))
            store_vector(sequence, offset, product)


class BlockFft:
    """Plans and their buffers. A buffer has a row of real numbers for each sequence: its segments, with padding.

    `products` is `spectra` itself, unless `preserves_spectra`.
    """

    def __init__(self, shape: FftShape, batch_size: int, dtype: np.dtype, preserves_spectra: bool) -> None:
        buffer_shape = (batch_size, shape.segment_count * compute_segment_pitch(shape, dtype))
        self.signals = allocate_aligned(buffer_shape, dtype)
        self.spectra = allocate_aligned(buffer_shape, dtype)
        self.products = allocate_aligned(buffer_shape, dtype) if preserves_spectra else self.spectra
        signals, spectra, products = (
            view_segments(values, shape) for values in (self.signals, self.spectra, self.products)
        )
        # The rows are transformed out of place, which takes half the time.
        self._signal_row_plan = create_fftw_plan(signals, spectra, (2,), "FFTW_FORWARD")
        self._product_row_plan = create_fftw_plan(products, signals, (2,), "FFTW_FORWARD")
        self._fold_weights = _compute_fold_weights(shape, dtype) if shape.is_folded else None
        self._splits = []
        columns = signals.reshape(batch_size, *shape.column_lengths, shape.segment_length, copy=False)
        for level in range(len(shape.column_lengths)):
            plan = create_fftw_plan(columns, columns, (1 + level,), "FFTW_FORWARD")
            twiddles = _compute_twiddles(shape._replace(column_lengths=shape.column_lengths[level:]), dtype)
            self._splits.append(_Split(plan, self.signals.reshape(-1, len(twiddles)), twiddles))

    def transform_signals(self) -> None:
        """Write the DFT of `signals`, which it overwrites, to `spectra`."""
        if self._fold_weights is not None:
            _multiply_by_conjugates(self.signals, self._fold_weights)
        for split in self._splits:
            split.column_plan.execute()
            _multiply_by_conjugates(split.matrices, split.twiddles)
        self._signal_row_plan.execute()

    def transform_products(self) -> None:
        """Write the DFT of `products` to `signals`: the conjugate of the unscaled inverse DFT of their conjugate."""
        self._product_row_plan.execute()
        for split in reversed(self._splits):
            _multiply_by_conjugates(split.matrices, split.twiddles)
            split.column_plan.execute()
        if self._fold_weights is not None:
            _multiply_by_conjugates(self.signals, self._fold_weights)


def get_block_fft(shape: FftShape, batch_size: int, dtype: np.dtype, *, preserves_spectra: bool) -> BlockFft:
    """This thread's instance."""
    key = (shape, batch_size, dtype, preserves_spectra)
    return get_thread_cached((BlockFft, key), lambda: BlockFft(*key))
