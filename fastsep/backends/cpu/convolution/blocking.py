"""The blocks with which an overlap-save is fastest, by a cost model with fixed constants as in `cost_model`."""

import itertools
import math
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.boundary_modes import CONSTANT, MODES
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.overlap_save import Blocking
from fastsep.backends.cpu.transforms.block_fft import FftShape

MAX_CACHED_SPECTRA_BYTES = 1 << 27

_CALL_SECONDS = 5e-5
_BATCH_SECONDS = 6e-6  # of the Python code around the transform of a batch
_MIN_BATCH_BYTES = 1 << 17
# For each complex64 value, by the lengths for which FFTW's estimated plans are fastest:
_SEGMENT_SECONDS = {
    **dict.fromkeys([64, 128, 160, 256, 320, 384, 400, 512, 640], 1.12e-9),
    **{1024: 1.16e-9, 1280: 1.25e-9, 2048: 1.33e-9, 2560: 1.75e-9, 4096: 2e-9},
    **{5120 << shift: (2.5 + shift) * 1e-9 for shift in range(10)},
}
_COLUMN_SECONDS = {  # with the twiddle factors
    **dict.fromkeys([3, 4, 5, 6, 8, 10, 12, 16], 0.85e-9),
    **{7: 0.9e-9, 9: 0.95e-9, 14: 0.92e-9, 15: 0.92e-9, 20: 0.93e-9, 25: 1.2e-9, 32: 0.96e-9, 64: 1.08e-9, 128: 1.3e-9},
}
_INNER_COLUMN_LENGTHS = (3, 5, 7, 9, 10, 15, 20)  # multiples of 8 would map the outer columns to few cache sets
_FOLD_SECONDS = 0.3e-9
_PRODUCT_SECONDS = 0.27e-9
# The factor on those, by the binary logarithm of the bytes of a sequence.
_CACHE_FACTORS = {17: 1.0, 18: 1.03, 19: 1.06, 21: 1.15, 22: 1.35, 23: 1.7, 24: 2.5}
# More for each byte of a filter's spectrum, by the binary logarithm of the bytes of all spectra.
_UNCACHED_SECONDS_PER_BYTE = {22: 0.0, 25: 0.06e-9}
# For each block:
_LOAD_SECONDS_PER_BYTE = 0.11e-9
_STORE_SECONDS_PER_BYTE = 0.1e-9
_ROW_SECONDS = 15e-9
_SCAN_SECONDS_PER_BYTE = 0.07e-9  # of the source, for its range of magnitudes

_MAX_SPECTRA_BYTES = 1 << 29
_CACHED_SPECTRA_WEIGHT = 0.1  # the fraction of the filters' transforms that is charged to a call, if they are cached
_MIN_BALANCED_SECONDS = 2e-3  # of a job for which an even number of tasks is worth more arithmetic
_MAX_LENGTH_RATIO = 256  # of the longest transform that is tried to the shortest possible one
_CANDIDATES_PER_AXIS = 16

# What the real and the imaginary part of a sequence hold:
_TWO_BLOCKS = 0
_FOLDED = 1
_TWO_OUTPUTS = 2


class _Transforms(NamedTuple):
    lengths: Array
    shapes: Array  # `FftShape` objects, not folded
    seconds: Array
    weights: Array  # the factor on the seconds for each complex64 value


class _Blocks(NamedTuple):
    """Candidates for one axis."""

    length: Array
    kept_count: Array  # the outputs that a block gives


@cache
def _list_transforms(dtype: np.dtype) -> _Transforms:
    """The fastest shape of each length, in ascending order."""
    splits = [(), *itertools.product(_COLUMN_SECONDS), *itertools.product(_COLUMN_SECONDS, _INNER_COLUMN_LENGTHS)]
    all_lengths = np.outer([math.prod(split) for split in splits], [*_SEGMENT_SECONDS]).ravel()
    split_seconds = [sum(_COLUMN_SECONDS[length] for length in split) for split in splits]
    value_seconds = np.add.outer(split_seconds, [*_SEGMENT_SECONDS.values()]).ravel()
    order = np.lexsort((value_seconds, all_lengths))
    total_seconds = (all_lengths * value_seconds)[order]
    # A shape is of no use if one that is at least as long is faster.
    fastest = order[total_seconds <= np.minimum.accumulate(total_seconds[::-1])[::-1]]
    lengths, first_indices = np.unique(all_lengths[fastest], return_index=True)
    fastest = fastest[first_indices]
    pairs = itertools.product(splits, _SEGMENT_SECONDS)
    shapes = np.fromiter((FftShape(split, length, is_folded=False) for split, length in pairs), object)
    byte_counts = 2 * dtype.itemsize * lengths
    cache_factors = np.interp(np.log2(byte_counts), [*_CACHE_FACTORS], [*_CACHE_FACTORS.values()])
    weights = lengths * cache_factors * (dtype.itemsize / 4)
    return _Transforms(lengths, shapes[fastest], weights * value_seconds[fastest], weights)


def _measure_single_block(geometry: Geometry, axis: int) -> int:
    """The length of a block that gives all outputs along an `axis`."""
    origin = geometry.origin[axis]
    length = (geometry.output_shape[axis] - 1) * geometry.stride[axis] + geometry.size[axis]
    if MODES[geometry.mode] != CONSTANT:
        return length
    # The taps that pass the end of the block read the zeros at the start of its next row, or at its own start.
    return min(length, max(geometry.shape[axis] + origin, length - origin, geometry.size[axis]))


def _divide_axis(geometry: Geometry, axis: int, max_kept_counts: Array) -> _Blocks:
    """The shortest blocks that are as few as those that give `max_kept_counts` outputs."""
    output_length = geometry.output_shape[axis]
    kept_counts = -(-output_length // -(-output_length // max_kept_counts))
    lengths = (kept_counts - 1) * geometry.stride[axis] + geometry.size[axis]
    return _Blocks(np.where(kept_counts == output_length, _measure_single_block(geometry, axis), lengths), kept_counts)


def _list_leading_blocks(geometry: Geometry, axis: int) -> _Blocks:
    output_length = geometry.output_shape[axis]
    halo = (geometry.size[axis] - 1) / geometry.stride[axis]
    min_count = min(max(halo / 2, 1), output_length / 2)
    max_count = min(output_length, 32 * halo + 32)
    kept_counts = np.ceil(min_count * (max_count / min_count) ** np.linspace(0, 1, _CANDIDATES_PER_AXIS))
    return _divide_axis(geometry, axis, np.unique(kept_counts.astype(int)))


def _fit_rows(geometry: Geometry, max_widths: Array) -> _Blocks:
    """The blocks of the last axis. Where none is within `max_widths`, they give one output."""
    kept_counts = np.maximum((max_widths - geometry.size[2]) // geometry.stride[2] + 1, 1)
    is_single = max_widths >= _measure_single_block(geometry, 2)
    return _divide_axis(geometry, 2, np.where(is_single, geometry.output_shape[2], kept_counts))


def estimate_min_fft_seconds(geometry: Geometry, input_count: int, output_count: int, dtype: np.dtype) -> float:
    """A lower bound, which spares small filters the search of `select_blocking`."""
    value_seconds = (min(_SEGMENT_SECONDS.values()) / 8 + _LOAD_SECONDS_PER_BYTE) * dtype.itemsize
    return _CALL_SECONDS + geometry.output_count * (input_count + output_count) * value_seconds


@lru_cache(maxsize=64)
def select_blocking(
    geometry: Geometry, input_count: int, output_count: int, dtype: np.dtype, *, must_pair_outputs: bool = False
) -> Blocking:
    """The candidates have the axes (packing, depth, height, transform length); each has the widest rows that fit."""
    packings = [_TWO_OUTPUTS] if must_pair_outputs else [_TWO_BLOCKS, _FOLDED, _TWO_OUTPUTS][: 2 + (output_count > 1)]
    packing = np.reshape(packings, (-1, 1, 1, 1))
    pairs_outputs = packing == _TWO_OUTPUTS
    is_folded = packing == _FOLDED
    planes = _Blocks(*(values[:, None, None] for values in _list_leading_blocks(geometry, 0)))
    rows = _Blocks(*(values[:, None] for values in _list_leading_blocks(geometry, 1)))
    transforms = _list_transforms(dtype)
    min_length = planes.length.min() * rows.length.min() * geometry.size[2]
    tried = slice(*np.searchsorted(transforms.lengths, [min_length // 2, max(_MAX_LENGTH_RATIO * min_length, 1 << 15)]))
    transforms = _Transforms(*(values[tried] for values in transforms))
    row_count = planes.length * rows.length
    capacities = transforms.lengths * (1 + is_folded)
    columns = _fit_rows(geometry, capacities // row_count)
    axes = planes, rows, columns

    tile_counts = (-(-length // axis.kept_count) for length, axis in zip(geometry.output_shape, axes, strict=True))
    block_count = geometry.image_count * math.prod(tile_counts)
    transform_count = np.where(packing == _TWO_BLOCKS, (block_count + 1) // 2, block_count)
    batch_count = -(-transform_count // -(-_MIN_BATCH_BYTES // (2 * dtype.itemsize * transforms.lengths)))
    batch_size = -(-transform_count // batch_count)
    transform_count = batch_count * batch_size
    inverse_count = np.where(pairs_outputs, divide_up(output_count, 2), output_count)
    spectrum_count = inverse_count * input_count
    spectra_bytes = spectrum_count * transforms.lengths * (2.0 * dtype.itemsize)
    spectra_weight = np.where(spectra_bytes < 0.8 * MAX_CACHED_SPECTRA_BYTES, _CACHED_SPECTRA_WEIGHT, 2.0)
    load_seconds = row_count * _ROW_SECONDS + capacities * (dtype.itemsize * _LOAD_SECONDS_PER_BYTE)
    store_seconds = planes.kept_count * rows.kept_count * _ROW_SECONDS
    fft_seconds = transforms.seconds + is_folded * transforms.weights * _FOLD_SECONDS
    byte_seconds = np.interp(
        np.log2(spectra_bytes), [*_UNCACHED_SECONDS_PER_BYTE], [*_UNCACHED_SECONDS_PER_BYTE.values()]
    )
    product_seconds = spectrum_count * transforms.weights * _PRODUCT_SECONDS + spectra_bytes * byte_seconds
    fixed_seconds = _CALL_SECONDS + dtype.itemsize * (
        geometry.output_count * output_count * _STORE_SECONDS_PER_BYTE
        + geometry.image_count * math.prod(geometry.shape) * input_count * _SCAN_SECONDS_PER_BYTE
    )
    seconds = (
        fixed_seconds
        + block_count * (input_count * load_seconds + output_count * store_seconds)
        + (transform_count * (input_count + inverse_count) + spectra_weight * spectrum_count) * fft_seconds
        + batch_count * (input_count + inverse_count) * _BATCH_SECONDS
        + transform_count * product_seconds
    )
    seconds = np.where(row_count * columns.length <= capacities, seconds, np.inf)
    # Few tasks, or an odd number, leave threads idle. Large spectra are only for filters that leave no choice.
    task_count = batch_count * np.where(input_count <= inverse_count, inverse_count, 1)
    idle_weight = 0.2 + 0.4 * (task_count % 2) if seconds.min() > _MIN_BALANCED_SECONDS else 0.1
    scores = seconds * (1 + idle_weight / task_count) * np.maximum(spectra_bytes / _MAX_SPECTRA_BYTES, 1) ** 2
    best_index = scores.argmin()

    def get_best(values: Array) -> int:
        return int(np.broadcast_to(values, scores.shape).flat[best_index])

    shape: FftShape = transforms.shapes[best_index % len(transforms.shapes)]
    return Blocking(
        fft_shape=shape._replace(is_folded=bool(get_best(is_folded))),
        batch_size=get_best(batch_size),
        block_shape=tuple(get_best(axis.length) for axis in axes),
        kept_counts=tuple(get_best(axis.kept_count) for axis in axes),
        pairs_outputs=bool(get_best(pairs_outputs)),
        seconds=float(seconds.flat[best_index]),
    )
