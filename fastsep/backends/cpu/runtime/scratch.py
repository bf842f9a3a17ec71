"""The scratch space of a parallel kernel: a float array and an int64 array for each of its threads."""

import threading
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE, allocate_aligned

_GAP_BYTES = 1 << 18  # between the threads' scratch spaces, since a processor prefetches nearly that far along a stride
_MAX_RETAINED_BYTES = 1 << 23  # for each thread of a job; a larger scratch space is freed after the job
_MAX_RETAINED_VIEWS = 64


class ScratchSize(NamedTuple):
    """The number of elements that each thread needs."""

    dtype: np.dtype
    float_count: int = 0
    int_count: int = 0


class Scratch(NamedTuple):
    """The uninitialised scratch space of thread 0. That of thread `i` starts `i * stride` bytes later."""

    float_scratch: Array
    int_scratch: Array
    stride: int


class _RetainedScratch(threading.local):
    """The buffer that a calling thread reuses between jobs, and its views by size and thread count."""

    def __init__(self) -> None:
        self.buffer: Array = np.empty(0, np.uint8)
        self.views: dict[tuple[ScratchSize, int], Scratch] = {}


_retained = _RetainedScratch()


def get_scratch(size: ScratchSize, thread_count: int) -> Scratch:
    """Scratch space that is valid until the calling thread's next job."""
    if scratch := _retained.views.get((size, thread_count)):
        return scratch
    float_bytes = round_up(size.float_count * size.dtype.itemsize, 8)
    thread_bytes = float_bytes + 8 * size.int_count
    stride = round_up(thread_bytes + _GAP_BYTES, CACHE_LINE)
    total_bytes = (thread_count - 1) * stride + thread_bytes
    buffer = _retained.buffer
    if len(buffer) < total_bytes:
        buffer = allocate_aligned(total_bytes, np.dtype(np.uint8), hot=True)
    scratch = Scratch(buffer[:float_bytes].view(size.dtype), buffer[float_bytes:thread_bytes].view(np.int64), stride)
    if thread_bytes <= _MAX_RETAINED_BYTES:
        if buffer is not _retained.buffer or len(_retained.views) >= _MAX_RETAINED_VIEWS:
            _retained.views.clear()
        _retained.buffer = buffer
        _retained.views[size, thread_count] = scratch
    return scratch
