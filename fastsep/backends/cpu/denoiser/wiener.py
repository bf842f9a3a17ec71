"""A Wiener correction of a denoised image, in the spectra of large overlapping blocks.

The filters of the stages are nine pixels wide, so they blur long stripes and leave weak noise at other
frequencies. With the estimate's spectrum `P` in a block, in units of the noise, and the spectrum
`R` of the residual, which the stages removed, the correction is::

    0.17 R |P|^2 / (|P|^2 + 0.5) - 0.04 P / (|P|^2 + 0.1)

The constants were fitted on the Kodak photographs. The frequencies lie halfway between the DFT's,
so that each has a cosine and a sine, and a block is small enough to be transformed by matrix products.
"""

import math
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.boundary_modes import REFLECT
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE, GroupLayout, correlate_group
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma
from fastsep.backends.cpu.runtime.simd_memory import load_masked, load_vector, store_masked, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

WIENER_STRIDE = 32
_BLOCK_SIZE = 2 * WIENER_STRIDE
_BLOCK_AREA = _BLOCK_SIZE**2
_NOISE_POWER = WIENER_STRIDE**2  # of unit noise under the window

# The quadrants of a spectrum, named by their vertical and horizontal basis function. Cosine-cosine has offset 0.
_COSINE_SINE = WIENER_STRIDE
_SINE_COSINE = _BLOCK_AREA // 2
_SINE_SINE = _SINE_COSINE + _COSINE_SINE


def _compute_transforms() -> Array:
    """The windowed matrices from pixels to cosines and sines along one axis, and back."""
    centers = np.arange(_BLOCK_SIZE)[:, None] + 0.5
    phases = 2 * np.pi / _BLOCK_SIZE * centers * centers[:WIENER_STRIDE].T
    basis = np.sin(np.pi * centers / _BLOCK_SIZE) * np.hstack([np.cos(phases), np.sin(phases)])
    matrices = allocate_aligned((2, _BLOCK_SIZE, _BLOCK_SIZE), np.dtype(np.float32))
    matrices[0] = basis
    matrices[1] = basis.T / WIENER_STRIDE
    return matrices


_TRANSFORMS = _compute_transforms()


@compile_subroutine
def _multiply_transposed(block: Array, matrix: Array, row_offsets: Array, out: Array) -> None:
    """`out = block.T @ matrix`. The microkernel takes four columns of `block` as a group of filters."""
    for column in range(0, _BLOCK_SIZE, GROUP_SIZE):
        layout = GroupLayout(
            source_offset=0,
            source_stride=count_lanes(out),
            register_count=_BLOCK_SIZE // count_lanes(out),
            tap_stride=_BLOCK_SIZE,
            filter_stride=1,
            output_offset=column * _BLOCK_SIZE,
            output_stride=_BLOCK_SIZE,
        )
        correlate_group(matrix, row_offsets, block[column:], out, layout, None)


@compile_inline
def _transform_block(block: Array, matrix: Array, row_offsets: Array, temporary: Array) -> None:
    _multiply_transposed(block, matrix, row_offsets, temporary)
    _multiply_transposed(temporary, matrix, row_offsets, block)


@compile_inline
def _load_complex(spectrum: Array, offset: int, sign: float) -> Any:
    """The real and imaginary part at the frequencies `(f, sign * g)`, from the four quadrants."""
    real = fma(-sign, load_vector(spectrum, offset + _SINE_SINE), load_vector(spectrum, offset))
    imaginary = fma(sign, load_vector(spectrum, offset + _COSINE_SINE), load_vector(spectrum, offset + _SINE_COSINE))
    return real, imaginary


@compile_inline
def _compute_correction(estimate: Array, residual: Array, offset: int, sign: float) -> Any:
    """The real and imaginary part of half the correction at the frequencies `(f, sign * g)`."""
    estimate_real, estimate_imaginary = _load_complex(estimate, offset, sign)
    residual_real, residual_imaginary = _load_complex(residual, offset, sign)
    power = fma(estimate_real, estimate_real, estimate_imaginary * estimate_imaginary) * (1 / _NOISE_POWER)
    residual_gain = power * (0.17 / 2) / (power + 0.5)
    estimate_gain = (-0.04 / 2) / (power + 0.1)
    real = fma(residual_gain, residual_real, estimate_gain * estimate_real)
    imaginary = fma(residual_gain, residual_imaginary, estimate_gain * estimate_imaginary)
    return real, imaginary


@compile_subroutine
def _correct_block(block: Array, residual: Array, temporary: Array, transforms: Array, row_offsets: Array) -> None:
    """Replace a `block` of the estimate with its correction. On entry, `residual` holds the noisy block."""
    lane_count = count_lanes(block)
    for offset in range(0, _BLOCK_AREA, lane_count):
        store_vector(residual, offset, load_vector(residual, offset) - load_vector(block, offset))
    _transform_block(block, transforms[0], row_offsets, temporary)
    _transform_block(residual, transforms[0], row_offsets, temporary)
    for row_offset in range(0, _SINE_COSINE, _BLOCK_SIZE):
        for offset in range(row_offset, row_offset + _COSINE_SINE, lane_count):
            positive_real, positive_imaginary = _compute_correction(block, residual, offset, 1.0)
            negative_real, negative_imaginary = _compute_correction(block, residual, offset, -1.0)
            store_vector(block, offset, positive_real + negative_real)
            store_vector(block, offset + _COSINE_SINE, positive_imaginary - negative_imaginary)
            store_vector(block, offset + _SINE_COSINE, positive_imaginary + negative_imaginary)
            store_vector(block, offset + _SINE_SINE, negative_real - positive_real)
    _transform_block(block, transforms[1], row_offsets, temporary)


@compile_kernel
def _correct_block_rows(
    queue: TaskQueue,
    float_scratch: Array,
    row_offsets: Array,
    noisy: Array,
    estimate: Array,
    transforms: Array,
    first_row: int,
    tasks_per_plane: int,
    out: Array,
) -> None:
    """A task is one row of blocks. A call takes every second row of blocks, so that no two tasks overlap."""
    _, height, width = out.shape
    block = float_scratch[:_BLOCK_AREA]
    residual = float_scratch[_BLOCK_AREA : 2 * _BLOCK_AREA]
    temporary = float_scratch[2 * _BLOCK_AREA :]
    box = (1, _BLOCK_SIZE, _BLOCK_SIZE)
    layout = BoxLayout(0, 0, _BLOCK_SIZE)
    for row in range(_BLOCK_SIZE):
        row_offsets[row] = row * _BLOCK_SIZE
    for task_index in claim_tasks(queue):
        plane_index = task_index // tasks_per_plane
        top = first_row + task_index % tasks_per_plane * _BLOCK_SIZE
        for left in range(-WIENER_STRIDE, width, WIENER_STRIDE):
            copy_padded_box(estimate, 0, out.shape, REFLECT, (plane_index, top, left), box, block, layout)
            copy_padded_box(noisy, 0, out.shape, REFLECT, (plane_index, top, left), box, residual, layout)
            _correct_block(block, residual, temporary, transforms, row_offsets)
            for row in range(max(top, 0), min(top + _BLOCK_SIZE, height)):
                for column in range(max(left, 0), min(left + _BLOCK_SIZE, width), count_lanes(out)):
                    offset = (plane_index * height + row) * width + column
                    correction = load_vector(block, (row - top) * _BLOCK_SIZE + column - left)
                    corrected = load_masked(out, offset, 0, width - column) + correction
                    store_masked(out, offset, 0, width - column, corrected)


def apply_wiener_step(noisy: Array, estimate: Array) -> Array:
    """The corrected estimate of the contiguous float32 `(planes, H, W)`, whose noise has unit standard deviation."""
    plane_count, height, width = estimate.shape
    out = estimate.copy()
    scratch_size = ScratchSize(estimate.dtype, 3 * _BLOCK_AREA, _BLOCK_SIZE)
    for first_row in -WIENER_STRIDE, 0:
        tasks_per_plane = math.ceil((height - first_row) / _BLOCK_SIZE)
        task_count = plane_count * tasks_per_plane
        cost = task_count * (width // WIENER_STRIDE + 1) * 6 * _BLOCK_SIZE**3
        arguments = noisy, estimate, _TRANSFORMS, first_row, tasks_per_plane, out
        run_kernel(_correct_block_rows, task_count, cost, scratch_size, *arguments)
    return out
