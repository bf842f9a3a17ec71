"""Reductions in one pass, without temporaries or BLAS."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.cpu.runtime.buffers import as_kernel_input
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, count_trailing_zeros, find_nonzero_lanes
from fastsep.backends.cpu.runtime.simd_memory import load_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_CHUNK_LENGTH = 1 << 16  # elements of one task


@compile_kernel
def _sum_products(first: Array, second: Array, weights: Array) -> float:
    """Empty `weights` stand for ones, so that both cases have one signature."""
    total = 0.0
    for index in range(len(first)):
        weight = weights[index] if len(weights) else 1
        total += np.float64(first[index]) * second[index] * weight
    return total


def compute_inner_product(first: Array, second: Array, weights: Array | None = None) -> float:
    """The weighted inner product of arrays of one shape, accumulated in float64."""
    operands = (first, second, first[:0] if weights is None else weights)
    return _sum_products(*(as_kernel_input(operand, first.dtype) for operand in operands))


@compile_kernel
def _find_max_exponents(
    queue: TaskQueue, float_scratch: Array, int_scratch: Array, words: Array, exponent_mask: Array, maxima: Array
) -> None:
    """The largest exponent field in each chunk. It reads floats as integers, since fast math assumes them finite."""
    word_type = words.dtype.type
    for chunk_index in claim_tasks(queue):
        chunk = words[chunk_index * _CHUNK_LENGTH : (chunk_index + 1) * _CHUNK_LENGTH]
        max_exponent = word_type(0)
        for index in range(len(chunk)):
            max_exponent = max(max_exponent, word_type(chunk[index] & exponent_mask[0]))
        maxima[chunk_index] = max_exponent


def is_all_finite(array: Array) -> bool:
    """`array` must be contiguous, and of native float32 or float64."""
    word_dtype = np.dtype(f"i{array.itemsize}")
    words = as_kernel_input(array, array.dtype).view(word_dtype)
    exponent_mask = np.array([np.inf], array.dtype).view(word_dtype)
    maxima = np.zeros(divide_up(len(words), _CHUNK_LENGTH), word_dtype)
    run_kernel(_find_max_exponents, len(maxima), 8 * len(words), ScratchSize(array.dtype), words, exponent_mask, maxima)
    return bool(maxima.max() < exponent_mask[0])


@compile_kernel
def _list_nonzero_indices(values: Array, indices: Array) -> int:
    """Fill `indices` up to its capacity, and return the number of all non-zero values."""
    lane_count = count_lanes(values)
    nonzero_count = 0
    # One comparison skips a register of zeros. In the last, partial register every element is a candidate.
    for offset in range(0, len(values), lane_count):
        if offset + lane_count <= len(values):
            candidate_lanes = find_nonzero_lanes(load_vector(values, offset))
        else:
            candidate_lanes = (1 << (len(values) - offset)) - 1
        while candidate_lanes:
            index = offset + count_trailing_zeros(candidate_lanes)
            if nonzero_count < len(indices):
                indices[nonzero_count] = index
            nonzero_count += values[index] != 0
            candidate_lanes &= candidate_lanes - 1
    return nonzero_count


def find_nonzero_indices(array: Array) -> Array:
    """`numpy.flatnonzero`, in one pass if at most a sixteenth of the values are non-zero."""
    values = as_kernel_input(array, array.dtype)
    indices = np.empty(array.size // 16, np.int64)
    nonzero_count = _list_nonzero_indices(values, indices)
    return indices[:nonzero_count] if nonzero_count <= len(indices) else np.flatnonzero(values != 0)
