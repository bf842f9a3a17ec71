"""Worker threads that join a running kernel without passing through Python.

The calling thread publishes its kernel's address and arguments in a *job descriptor*, which the workers
poll from compiled code until they have been idle for about 0.2 ms. The process has one pool.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel
from fastsep.backends.cpu.runtime.atomics import add_atomically, load_atomically, wait_until_equal, yield_core
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.simd import define_intrinsic

# The int64 slots of the job descriptor; atomic operations address them by offset.
_JOB_SEQUENCE = 0  # incremented when a job is published and when it is closed, so it is odd while one is open
_ENTRY_ADDRESS = 1
_ARGUMENTS_ADDRESS = 2
_THREAD_COUNT = 3
_SCRATCH_STRIDE = 4
_POLLING_EPOCH = 5  # incremented to make the workers stop polling
_PUBLISHER_COUNT = 8  # threads that have published a job or are trying to; on its own cache line
_ACTIVE_WORKER_COUNT = 16  # workers inside the job; on its own cache line
_DESCRIPTOR_LENGTH = 24

_POLLS_PER_YIELD = 2000
_MAX_IDLE_POLLS = 20 * _POLLS_PER_YIELD
_PAUSE_BUFFER_LENGTH = 16  # two cache lines, so that its middle element shares none with another allocation

_INT64 = ir.IntType(64)
_ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [_INT64] * 3)


# This depends on Numba's calling convention, but a thread that joins through Python must first acquire the GIL, which
# takes as long as a tile. On two cores with 36 separable filters, against the same nogil kernels on a plain executor:
# convolving 64 x 64 pixels takes 0.15 ms instead of 0.20 ms, and encoding 128 x 128 pixels 4.4 ms instead of 6.3 ms.
# At 512 x 512 pixels the two are within 5%.
def capture_arguments(context: Any, builder: Any, queue_type: Any) -> list[Any]:
    """Emit an entry function for the kernel that is being built, and a copy of the kernel's arguments.

    Returns the addresses of both. `entry(arguments_address, thread_index, scratch_offset)` calls the kernel with
    that thread index in its queue, and with the two scratch arrays moved by `scratch_offset` bytes.
    """
    kernel = builder.function
    arguments = context.call_conv.get_arguments(kernel)  # flattened: one value for each field of a tuple or an array
    record_type = ir.LiteralStructType([argument.type for argument in arguments])
    record = cgutils.alloca_once(builder, record_type)
    for index, argument in enumerate(arguments):
        builder.store(argument, cgutils.gep_inbounds(builder, record, 0, index))

    entry = ir.Function(builder.module, _ENTRY_TYPE, f"{kernel.name}.entry")
    entry.linkage = "internal"
    entry_builder = ir.IRBuilder(entry.append_basic_block())
    arguments_address, thread_index, scratch_offset = entry.args
    record_pointer = entry_builder.inttoptr(arguments_address, record_type.as_pointer())
    worker_arguments = [thread_index]
    for index in range(1, len(arguments)):
        worker_arguments.append(entry_builder.load(cgutils.gep_inbounds(entry_builder, record_pointer, 0, index)))
    flat_array_type = types.int64[::1]  # a flat array has the same fields for every dtype
    data_position = context.data_model_manager[flat_array_type].get_field_position("data")
    for preceding_types in [queue_type], [queue_type, flat_array_type]:
        index = len(context.get_arg_packer(preceding_types).argument_types) + data_position
        worker_arguments[index] = cgutils.pointer_add(entry_builder, worker_arguments[index], scratch_offset)
    result_pointers = [entry_builder.alloca(pointer.type.pointee) for pointer in kernel.args[: -len(arguments)]]
    entry_builder.call(kernel, [*result_pointers, *worker_arguments], attrs=("noinline",))
    entry_builder.ret_void()
    return [builder.ptrtoint(entry, _INT64), builder.ptrtoint(record, _INT64)]


@define_intrinsic
def _call_entry(_: Any, entry_address: Any, arguments_address: Any, thread_index: Any, scratch_offset: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _ENTRY_TYPE.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64, types.int64), emit_ir


@compile_inline
def publish_job(
    job_descriptor: Array, entry_address: int, arguments_address: int, thread_count: int, scratch_stride: int
) -> bool:
    """Open a job for the workers. Returns False if another thread's job is open."""
    if add_atomically(job_descriptor, _PUBLISHER_COUNT, 1):
        add_atomically(job_descriptor, _PUBLISHER_COUNT, -1)
        return False
    job_descriptor[_ENTRY_ADDRESS] = entry_address
    job_descriptor[_ARGUMENTS_ADDRESS] = arguments_address
    job_descriptor[_THREAD_COUNT] = thread_count
    job_descriptor[_SCRATCH_STRIDE] = scratch_stride
    add_atomically(job_descriptor, _JOB_SEQUENCE, 1)
    return True


@compile_inline
def close_job(job_descriptor: Array) -> None:
    """Close the job, and wait for the workers that are inside it."""
    add_atomically(job_descriptor, _JOB_SEQUENCE, 1)
    wait_until_equal(job_descriptor, _ACTIVE_WORKER_COUNT, 0)
    add_atomically(job_descriptor, _PUBLISHER_COUNT, -1)


@compile_kernel
def _poll_jobs(job_descriptor: Array, thread_index: int, polling_epoch: int, pause_buffer: Array) -> None:
    """Join each job that has this thread index, until idle or until the polling epoch changes."""
    last_sequence = 0
    idle_polls = 0
    while idle_polls < _MAX_IDLE_POLLS and load_atomically(job_descriptor, _POLLING_EPOCH) == polling_epoch:
        idle_polls += 1
        sequence = load_atomically(job_descriptor, _JOB_SEQUENCE)
        if sequence & 1 and sequence != last_sequence:
            # Register before reading the sequence again: a job that is still open then cannot end without this thread.
            add_atomically(job_descriptor, _ACTIVE_WORKER_COUNT, 1)
            last_sequence = load_atomically(job_descriptor, _JOB_SEQUENCE)
            if last_sequence & 1 and thread_index < job_descriptor[_THREAD_COUNT]:
                scratch_offset = thread_index * job_descriptor[_SCRATCH_STRIDE]
                arguments_address = job_descriptor[_ARGUMENTS_ADDRESS]
                _call_entry(job_descriptor[_ENTRY_ADDRESS], arguments_address, thread_index, scratch_offset)
                idle_polls = 0
            add_atomically(job_descriptor, _ACTIVE_WORKER_COUNT, -1)
        elif idle_polls % _POLLS_PER_YIELD:
            add_atomically(pause_buffer, _PAUSE_BUFFER_LENGTH // 2, 0)  # a portable pause instruction
        else:
            yield_core()


@dataclass
class _Worker:
    """One thread, which starts with the first function that is submitted to it."""

    executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "fastsep"))
    polling_future: Future[None] | None = None
    is_polling: bool = False  # implies that `polling_future` is not done, and is faster to read

    def submit_function(self, function: Callable[[], None]) -> Future[None]:
        try:
            return self.executor.submit(function)
        except RuntimeError:  # the interpreter is shutting down, so the calling thread runs all tasks
            return Future()


class ThreadPool:
    """One worker for each thread index from 1 on, created on demand; the calling thread has index 0."""

    def __init__(self) -> None:
        self._job_descriptor = allocate_aligned(_DESCRIPTOR_LENGTH, np.dtype(np.int64))
        self._workers: dict[int, _Worker] = {}
        self._wake_count = 0
        # This epoch returns at once. Loading the kernel now lets the workers join the first job.
        _poll_jobs(self._job_descriptor, 0, -1, self._job_descriptor)

    def wake_workers(self, thread_count: int) -> Array:
        """Make the workers with indices below `thread_count` poll, and return the job descriptor."""
        self._wake_count += 1
        for thread_index in range(1, thread_count):
            worker = self._get_worker(thread_index)
            if not worker.is_polling and (worker.polling_future is None or worker.polling_future.done()):
                polling_epoch = int(self._job_descriptor[_POLLING_EPOCH])
                worker.polling_future = worker.submit_function(partial(self._run_worker, thread_index, polling_epoch))
        return self._job_descriptor

    def submit_to_all(self, function: Callable[[], None], thread_count: int) -> list[Future[None]]:
        """Stop the polling, and run a Python function on the workers with indices below `thread_count`."""
        self._job_descriptor[_POLLING_EPOCH] += 1
        return [self._get_worker(thread_index).submit_function(function) for thread_index in range(1, thread_count)]

    def _get_worker(self, thread_index: int) -> _Worker:
        # `setdefault` is atomic, so concurrent callers never give one index to two threads.
        return self._workers.get(thread_index) or self._workers.setdefault(thread_index, _Worker())

    def _run_worker(self, thread_index: int, polling_epoch: int) -> None:
        """Poll until no caller has woken the workers since the polling last started."""
        pause_buffer = np.zeros(_PAUSE_BUFFER_LENGTH, np.int64)
        worker = self._workers[thread_index]
        last_wake_count = -1
        worker.is_polling = True
        try:
            while last_wake_count != self._wake_count and self._job_descriptor[_POLLING_EPOCH] == polling_epoch:
                last_wake_count = self._wake_count
                _poll_jobs(self._job_descriptor, thread_index, polling_epoch, pause_buffer)
        finally:
            worker.is_polling = False


@cache
def get_thread_pool() -> ThreadPool:
    return ThreadPool()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)
