"""The orthonormal DCT along an axis of a stack. A short last axis uses a matrix product, which beats the FFT."""

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.shapes import divide_up, round_up
from fastsep.backends.common.workers import get_worker_count
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE, LEAD_ROWS, GroupLayout, correlate_group
from fastsep.backends.cpu.convolution.padding import copy_range
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, get_lane_count
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_ROWS_PER_TASK = 256
_MAX_MATRIX_REGISTERS = 8  # in a row; the FFT is faster for longer ones
_MAX_SERIAL_FFT_SIZE = 1 << 15


def compute_dct_basis(length: int) -> Array:
    """The orthonormal DCT-II basis, with one cosine in each column."""
    cosines = np.cos(np.pi * np.outer(np.arange(length) + 0.5, np.arange(length)) / length)
    return np.asarray(cosines / np.linalg.norm(cosines, axis=0))


@cache_results(max_bytes=1 << 20)
def _get_dct_matrix(length: int, dtype: np.dtype, inverse: bool) -> Array:
    """The matrix that multiplies a row from the right, padded to the blocks of `correlate_group`."""
    basis = compute_dct_basis(length)
    matrix = allocate_aligned((length, round_up(length, LEAD_ROWS * get_lane_count(dtype))), dtype)
    matrix[:, :length] = basis.T if inverse else basis
    return matrix


@compile_kernel
def _multiply_rows(queue: TaskQueue, scratch: Array, row_offsets: Array, rows: Array, matrix: Array) -> None:
    """`rows[:] = rows @ matrix`. Four rows act as the filters of a group, with one tap for each row of the matrix."""
    length, pitch = matrix.shape
    for index in range(length):
        row_offsets[index] = index * pitch
    layout = GroupLayout(
        source_offset=0,
        source_stride=count_lanes(scratch),
        register_count=pitch // count_lanes(scratch),
        tap_stride=1,
        filter_stride=pitch,
        output_offset=GROUP_SIZE * pitch,
        output_stride=pitch,
    )
    for task_index in claim_tasks(queue):
        end_row = min((task_index + 1) * _ROWS_PER_TASK, len(rows))
        for first_row in range(task_index * _ROWS_PER_TASK, end_row, GROUP_SIZE):
            row_count = min(GROUP_SIZE, end_row - first_row)
            for member in range(GROUP_SIZE):  # the last row repeats to fill a partial group
                copy_range(rows, (first_row + min(member, row_count - 1)) * length, scratch, member * pitch, length)
            correlate_group(matrix, row_offsets, scratch, scratch, layout, None)
            for member in range(row_count):
                copy_range(scratch, layout.output_offset + member * pitch, rows, (first_row + member) * length, length)


def apply_dct(stack: Array, axis: int, inverse: bool) -> Array:
    """Return the transform of the contiguous `stack`, which may be overwritten."""
    length = stack.shape[axis]
    if axis < stack.ndim - 1 or length > _MAX_MATRIX_REGISTERS * get_lane_count(stack.dtype):
        scipy_fft = load_module("scipy.fft")
        transform = scipy_fft.idct if inverse else scipy_fft.dct
        workers = get_worker_count() if stack.size > _MAX_SERIAL_FFT_SIZE else 1
        return np.ascontiguousarray(transform(stack, axis=axis, norm="ortho", workers=workers, overwrite_x=True))
    rows = stack.reshape(-1, length)
    matrix = _get_dct_matrix(length, stack.dtype, inverse)
    scratch_size = ScratchSize(stack.dtype, float_count=2 * GROUP_SIZE * matrix.shape[1], int_count=length)
    task_count = divide_up(len(rows), _ROWS_PER_TASK)
    run_kernel(_multiply_rows, task_count, len(rows) * matrix.size, scratch_size, rows, matrix)
    return stack
