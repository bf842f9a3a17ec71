"""Arrays with the alignment, strides and flags that kernels require."""

import ctypes
import math

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.runtime.simd import get_lane_count

CACHE_LINE = 64  # bytes
_HUGE_PAGE = 1 << 21


def allocate_aligned(shape: int | Shape, dtype: np.dtype, *, hot: bool = False) -> Array:
    """Zeros that start on a cache line.

    A large `hot` array, one that kernels access repeatedly, gets whole huge pages to save faults and TLB misses.
    """
    byte_count = dtype.itemsize * (shape if isinstance(shape, int) else math.prod(shape))
    alignment = _HUGE_PAGE if hot and byte_count > _HUGE_PAGE // 4 else CACHE_LINE
    # NumPy requests huge pages for allocations of at least two of them.
    buffer = np.zeros(round_up(byte_count, alignment) + alignment, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)) % alignment
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def as_kernel_input(array: Array, dtype: np.dtype) -> Array:
    """A flat, read-only view or copy, so that every input has one compiled signature."""
    flat = np.asarray(array, dtype).ravel()
    flat = flat.view() if flat.flags.aligned else flat.copy()
    flat.setflags(write=False)
    return flat


def compute_row_pitch(width: int, dtype: np.dtype) -> int:
    """The row stride for `width` elements: an odd number of cache lines, so that a column maps to all cache sets."""
    line_length = CACHE_LINE // dtype.itemsize
    return round_up(width, line_length) | line_length


def pad_rows(filters: Array) -> Array:
    """An aligned copy whose rows are padded with zeros to whole registers."""
    width = filters.shape[-1]
    padded_width = round_up(width, get_lane_count(filters.dtype))
    padded = allocate_aligned((*filters.shape[:-1], padded_width), filters.dtype)
    padded[..., :width] = filters
    return padded
