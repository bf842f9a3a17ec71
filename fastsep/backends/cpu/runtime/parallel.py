"""Runs parallel kernels and Python functions on the thread pool.

A parallel kernel has the parameters `(queue, float_scratch, int_scratch, ...)`, where the two arrays are
private to its thread, and loops over `claim_tasks(queue)`. No sum depends on the number of threads, so
neither does any result.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.workers import get_worker_count, limit_workers
from fastsep.backends.cpu.runtime.scratch import ScratchSize as ScratchSize
from fastsep.backends.cpu.runtime.scratch import get_scratch
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks, partition_tasks
from fastsep.backends.cpu.runtime.thread_pool import get_thread_pool

_MIN_PARALLEL_COST = 2e6  # multiply-adds, below which waking a thread takes longer than it saves
_MAX_BATCH_COST = 3e9  # multiply-adds of one thread in one kernel call, which Ctrl-C cannot interrupt
_UFUNC_CHUNK_COUNT = 64
_COPY_CHUNK_LENGTH = 1 << 14
_COPY_COST = 8  # for each element, in multiply-adds
_NO_JOB_DESCRIPTOR = np.zeros(0, np.int64)

# In a worker thread of `map_parallel`: the event that is set when the calling thread is interrupted.
_cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)


class _Cancelled(BaseException):
    """Unwinds a worker thread of an interrupted `map_parallel`; like `KeyboardInterrupt`, it is no `Exception`."""


def run_kernel(
    kernel: Callable[..., None], task_count: int, cost: float, scratch_size: ScratchSize, *arguments: Any
) -> None:
    """Run the tasks `range(task_count)` of a parallel kernel. `cost` estimates their total multiply-adds."""
    thread_count = 1 if task_count < 2 or cost < _MIN_PARALLEL_COST else min(get_worker_count(), task_count)
    float_scratch, int_scratch, scratch_stride = get_scratch(scratch_size, thread_count)
    batch_size = task_count + 1
    if cost >= _MAX_BATCH_COST:
        batch_size = thread_count * max(1, int(task_count * _MAX_BATCH_COST / cost))
    cancellation = _cancellation.get()
    for first_task in range(0, task_count, batch_size):
        if cancellation is not None and cancellation.is_set():
            raise _Cancelled
        job_descriptor = _NO_JOB_DESCRIPTOR
        if thread_count > 1:
            job_descriptor = get_thread_pool().wake_workers(thread_count)
        end_task = min(first_task + batch_size, task_count)
        task_ranges = partition_tasks(first_task, end_task, thread_count, scratch_stride).copy()
        kernel((0, task_ranges, job_descriptor), float_scratch, int_scratch, *arguments)


def map_parallel[T](function: Callable[[int], T], count: int, *, thread_count: int | None = None) -> list[T]:
    """`function(index)` for each index below `count`.

    With at least two calls for each thread, the calls run concurrently and each is limited to one thread.
    For calls that start no parallel kernel, `thread_count` sets the number of threads whatever the `count`.
    After an exception no further call starts; after Ctrl-C the running calls also end, at their next kernel.
    """
    if thread_count is None:
        thread_count = get_worker_count() if count > 1 and get_worker_count() <= count // 2 else 1
    if thread_count == 1:
        return [function(index) for index in range(count)]
    results: dict[int, T] = {}
    indices = iter(range(count))
    stopped = threading.Event()
    cancellation = threading.Event()
    caller_context = copy_context()

    def run_calls() -> None:
        try:
            with limit_workers(1):
                while not stopped.is_set() and (index := next(indices, None)) is not None:
                    results[index] = function(index)
        finally:
            stopped.set()

    def run_cancellable_calls() -> None:
        worker_context = caller_context.copy()
        worker_context.run(_cancellation.set, cancellation)
        worker_context.run(run_calls)

    def join_workers() -> list[BaseException]:
        errors = [future.exception() for future in futures if not future.cancel()]
        return [error for error in errors if error is not None]

    futures = []
    try:
        futures = get_thread_pool().submit_to_all(run_cancellable_calls, thread_count)
        try:
            run_calls()
        except Exception:
            join_workers()
            raise
        worker_errors = join_workers()
    except BaseException:
        stopped.set()
        cancellation.set()
        join_workers()
        raise
    if worker_errors:
        raise worker_errors[0]
    return [results[index] for index in range(count)]


def apply_ufunc(ufunc: np.ufunc, *arrays: Array) -> Array:
    """Apply `ufunc` with the last array as its output. Large outputs are split, mainly to share their page faults."""
    *operands, out = arrays
    if out.size < _MIN_PARALLEL_COST:
        return np.asarray(ufunc(*operands, out=out))
    min_length = min(_UFUNC_CHUNK_COUNT, max(out.shape))
    axis = next(axis for axis, length in enumerate(out.shape) if length >= min_length)
    operands = [np.broadcast_to(operand, out.shape) for operand in operands]
    chunks = list(zip(*(np.array_split(array, _UFUNC_CHUNK_COUNT, axis) for array in (*operands, out)), strict=True))
    map_parallel(lambda index: ufunc(*chunks[index]), len(chunks))
    return out


@compile_kernel
def _copy_chunks(queue: TaskQueue, float_scratch: Array, int_scratch: Array, source: Array, target: Array) -> None:
    for chunk_index in claim_tasks(queue):
        source_chunk = source[chunk_index * _COPY_CHUNK_LENGTH :]
        target_chunk = target[chunk_index * _COPY_CHUNK_LENGTH :]
        for index in range(min(_COPY_CHUNK_LENGTH, len(source_chunk))):
            target_chunk[index] = source_chunk[index]


def copy_array(source: Array, target: Array) -> None:
    """Copy a flat array between two kernels, where `apply_ufunc` would stop the workers' polling."""
    cost = _COPY_COST * len(source)
    if cost < _MIN_PARALLEL_COST:
        np.copyto(target, source)
    else:
        run_kernel(_copy_chunks, -(-len(source) // _COPY_CHUNK_LENGTH), cost, ScratchSize(source.dtype), source, target)
