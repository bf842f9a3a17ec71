"""Correlation by overlap-save: `output[o] = sum over i of correlate(input[i], taps[o, i])`.

To filter an image, the inputs are its channels and the outputs are the maps; a synthesis is the transpose. Each block
of an input is transformed once, for all outputs. A complex transform carries two real ones: two blocks,
the two halves of a block, or one block whose spectrum is multiplied by that of `taps[o] + 1j * taps[o + 1]`.
"""

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.common.workers import get_worker_count
from fastsep.backends.cpu.convolution.correlate import MAX_CACHED_OUTPUT_BYTES
from fastsep.backends.cpu.convolution.fft_blocks import BlockGrid, load_sequences, store_sequences
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.tiles import create_grid
from fastsep.backends.cpu.runtime.buffers import allocate_aligned, as_kernel_input
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.backends.cpu.runtime.simd import count_lanes
from fastsep.backends.cpu.runtime.simd_complex import multiply_conjugate
from fastsep.backends.cpu.runtime.simd_memory import load_vector, prefetch_line, store_vector
from fastsep.backends.cpu.transforms.block_fft import FftShape, compute_segment_pitch, get_block_fft, view_segments

_MAX_UNSCALED_EXPONENT = 40  # of the largest magnitude; beyond it a transform could overflow or underflow
_MIN_THREAD_SECONDS = 2e-4  # of work for each thread, below which starting it takes longer than it saves
_MIN_TASKS_PER_THREAD = 4
_PREFETCH_DISTANCE = 512  # elements of a filter's spectrum, which a large bank reads from memory


class Blocking(NamedTuple):
    """The division of a correlation into transforms. It does not depend on the number of threads."""

    fft_shape: FftShape
    batch_size: int  # the transforms of one call of a plan
    block_shape: Shape
    kept_counts: Shape  # the outputs of a block along each axis
    pairs_outputs: bool  # whether a transform carries two outputs of one block
    seconds: float  # the estimate for one thread

    @property
    def blocks_per_sequence(self) -> int:
        return 1 if self.pairs_outputs or self.fft_shape.is_folded else 2


class FilterSpectra(NamedTuple):
    values: Array  # (outputs or pairs of outputs, inputs, sequence), of taps with an l1 norm of 1
    gains: Array  # the l1 norm of each output's taps


class _Job(NamedTuple):
    sources: list[Array]  # for each input, the flat source from its first image on
    grid: BlockGrid
    blocking: Blocking
    spectra: FilterSpectra
    scale: float
    output: Array


def transform_filters(taps: Array, blocking: Blocking, dtype: np.dtype) -> FilterSpectra:
    """For float64 `taps` of shape `(outputs, inputs, z, y, x)`."""
    output_count, input_count, *size = taps.shape
    shape = blocking.fft_shape
    inverse_count = divide_up(output_count, 1 + blocking.pairs_outputs)
    values_shape = (inverse_count, input_count, shape.segment_count * compute_segment_pitch(shape, dtype))
    byte_count = dtype.itemsize * math.prod(values_shape)
    _checks.require_memory(byte_count, f'method="fft" with {output_count * input_count} filters of size {tuple(size)}')
    gains = np.abs(taps).reshape(output_count, -1).sum(axis=1)
    # With equal norms, the rounding errors of one output of a pair are small in the other, and nothing overflows.
    taps = taps / np.where(gains > 0, gains, 1).reshape(-1, 1, 1, 1, 1) / shape.length
    tap_indices = np.ravel_multi_index(np.indices(size, sparse=True), blocking.block_shape)
    parts, tap_indices = np.divmod(tap_indices, shape.length)  # only a folded sequence has taps in part 1
    segment_indices, indices = np.divmod(tap_indices, shape.segment_length)
    tap_offsets = segment_indices * compute_segment_pitch(shape, dtype) + 2 * indices + parts
    if blocking.pairs_outputs:
        pairs = np.zeros((inverse_count, input_count, *size, 2))
        pairs[..., 0] = taps[::2]
        pairs[: output_count // 2, ..., 1] = -taps[1::2]  # a correlation conjugates the taps
        taps = pairs
        tap_offsets = tap_offsets[..., None] + np.arange(2)
    values = allocate_aligned(values_shape, dtype)
    sequences = values.reshape(inverse_count * input_count, -1)
    taps = taps.reshape(len(sequences), -1)
    fft = get_block_fft(shape, blocking.batch_size, dtype, preserves_spectra=len(sequences) > 1)
    for start in range(0, len(sequences), blocking.batch_size):
        batch = slice(start, start + blocking.batch_size)
        count = len(sequences[batch])
        fft.signals.fill(0)
        fft.signals[:count, tap_offsets.ravel()] = taps[batch]
        fft.transform_signals()
        view_segments(sequences[batch], shape)[...] = view_segments(fft.spectra[:count], shape)
    return FilterSpectra(values, gains.astype(dtype))


@compile_kernel
def _multiply_spectra(spectra: Array, filter_spectra: Array, products: Array, accumulates: bool) -> None:
    """Sum `filter_spectra[i] * conj(spectra[i])` over the inputs `i`, and store that in `products` or add it."""
    for batch_index, sums in enumerate(products):
        for input_index, filter_spectrum in enumerate(filter_spectra):
            spectrum = spectra[input_index, batch_index]
            for offset in range(0, len(sums), count_lanes(sums)):
                prefetch_line(filter_spectrum, offset + _PREFETCH_DISTANCE)
                product = multiply_conjugate(load_vector(filter_spectrum, offset), load_vector(spectrum, offset))
                if accumulates or input_index > 0:
                    product += load_vector(sums, offset)
                store_vector(sums, offset, product)


class _BatchCorrelator:
    """One thread's plans and buffers during a job. It saves the spectra of the inputs or the outputs, the fewer."""

    def __init__(self, job: _Job) -> None:
        inverse_count, input_count, _ = job.spectra.values.shape
        dtype = job.output.dtype
        self._job = job
        self._fft = get_block_fft(
            job.blocking.fft_shape, job.blocking.batch_size, dtype, preserves_spectra=inverse_count * input_count > 1
        )
        self._saves_inputs = input_count <= inverse_count
        self._saved_count = min(input_count, inverse_count)
        if self._saved_count > 1:
            self._saved_spectra = allocate_aligned((self._saved_count, *self._fft.spectra.shape), dtype)
        else:
            self._saved_spectra = (self._fft.spectra if self._saves_inputs else self._fft.products)[None]
        self._first_transform = -1

    def _transform_inputs(self) -> None:
        job = self._job
        fft = self._fft
        for input_index, source in enumerate(job.sources):
            load_sequences(source, job.grid, self._first_transform, fft.spectra[0], fft.signals)
            fft.transform_signals()
            if not self._saves_inputs:
                for filter_spectra, sums in zip(job.spectra.values, self._saved_spectra, strict=True):
                    _multiply_spectra(fft.spectra[None], filter_spectra[input_index, None], sums, input_index > 0)
            elif self._saved_count > 1:
                self._saved_spectra[input_index] = fft.spectra

    def correlate_batch(self, first_transform: int, inverse_indices: range) -> None:
        job = self._job
        fft = self._fft
        if first_transform != self._first_transform:
            self._first_transform = first_transform
            self._transform_inputs()
        for inverse_index in inverse_indices:
            if self._saves_inputs:
                _multiply_spectra(self._saved_spectra, job.spectra.values[inverse_index], fft.products, False)
            elif self._saved_count > 1:
                fft.products[...] = self._saved_spectra[inverse_index]
            fft.transform_products()
            store_sequences(
                fft.signals, job.grid, first_transform, inverse_index, job.spectra.gains, job.scale, job.output
            )


def _run_job(job: _Job) -> None:
    """A task is a batch of transforms. With few batches, it is only a group of the inverse transforms of one."""
    inverse_count, input_count, _ = job.spectra.values.shape
    batch_size = job.blocking.batch_size
    batch_count = divide_up(job.grid.block_count, batch_size * job.blocking.blocks_per_sequence)
    thread_count = max(1, min(get_worker_count(), int(job.blocking.seconds / _MIN_THREAD_SECONDS)))
    group_count = 1
    if thread_count > 1 and input_count <= inverse_count:
        group_count = min(divide_up(_MIN_TASKS_PER_THREAD * thread_count, batch_count), inverse_count)
    correlators: dict[int, _BatchCorrelator] = {}

    def run_task(task_index: int) -> None:
        thread_id = threading.get_ident()
        if thread_id not in correlators:
            correlators[thread_id] = _BatchCorrelator(job)
        batch_index, group_index = divmod(task_index, group_count)
        correlators[thread_id].correlate_batch(batch_index * batch_size, range(group_index, inverse_count, group_count))

    task_count = batch_count * group_count
    map_parallel(run_task, task_count, thread_count=min(thread_count, task_count))


@lru_cache(maxsize=64)
def _create_block_grid(
    geometry: Geometry,
    blocking: Blocking,
    input_count: int,
    output_count: int,
    is_synthesis: bool,
    is_complex: bool,
    dtype: np.dtype,
) -> BlockGrid:
    source_length = math.prod(geometry.shape)
    output_length = math.prod(geometry.output_shape)
    tiles, blocks_per_image = create_grid(geometry.output_shape, blocking.kept_counts)
    return BlockGrid(
        tiles=tiles,
        block_shape=blocking.block_shape,
        blocks_per_image=blocks_per_image,
        block_count=geometry.image_count * blocks_per_image,
        source_shape=geometry.shape,
        size=geometry.size,
        origin=geometry.origin,
        stride=geometry.stride,
        mode=MODES[geometry.mode],
        source_image_stride=source_length * (1 if is_synthesis else input_count),
        output_image_stride=output_length * (output_count if is_synthesis else 1),
        output_stride=output_length * (1 if is_synthesis else geometry.image_count),
        pairs_outputs=blocking.pairs_outputs,
        blocks_per_sequence=blocking.blocks_per_sequence,
        is_folded=blocking.fft_shape.is_folded,
        is_nontemporal=geometry.output_count * output_count * dtype.itemsize > MAX_CACHED_OUTPUT_BYTES,
        is_complex=is_complex,
        segment_count=blocking.fft_shape.segment_count,
        segment_length=blocking.fft_shape.segment_length,
        segment_pitch=compute_segment_pitch(blocking.fft_shape, dtype),
    )


def correlate_blocks(
    source: Array,
    peak: float,
    output: Array,
    geometry: Geometry,
    blocking: Blocking,
    spectra: FilterSpectra,
    *,
    is_synthesis: bool,
) -> None:
    """Correlate a finite `source`, whose magnitudes are at most `peak`, into a contiguous `output`.

    To filter, `source` is `(images, inputs, *shape)` and `output` is `(outputs, images, *output_shape)`.
    If `is_synthesis`, they are `(inputs, images, *shape)` and `(images, outputs, *output_shape)`.
    A complex `output` of a filtering takes each pair of outputs as the parts of one map.
    """
    dtype = spectra.values.dtype
    input_count = spectra.values.shape[1]
    is_complex = output.dtype.kind == "c"
    grid = _create_block_grid(geometry, blocking, input_count, len(spectra.gains), is_synthesis, is_complex, dtype)
    scale = 1.0
    if abs(exponent := math.frexp(peak)[1]) > _MAX_UNSCALED_EXPONENT:
        max_exponent = np.finfo(dtype).maxexp - 4
        scale = 2.0 ** min(max(exponent, -max_exponent), max_exponent)
        source = source / dtype.type(scale)
    flat_source = as_kernel_input(source, dtype)
    input_stride = math.prod(geometry.shape) * (geometry.image_count if is_synthesis else 1)
    sources = [flat_source[input_index * input_stride :] for input_index in range(input_count)]
    _run_job(_Job(sources, grid, blocking, spectra, scale, output.reshape(-1).view(dtype)))
