"""Work stealing among the threads of a parallel kernel.

Each thread owns a range of the tasks, the same in every call, so that its part of an image stays in its
cache. When that range is exhausted, it steals from the back of the other ranges.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from fastsep._types import Array
from fastsep.backends.cpu.runtime.atomics import add_atomically, load_atomically
from fastsep.backends.cpu.runtime.simd import define_intrinsic
from fastsep.backends.cpu.runtime.thread_pool import capture_arguments, close_job, publish_job

# (thread_index, task_ranges, job_descriptor). Numba dispatches a plain tuple faster than a named one.
TaskQueue = tuple[int, Array, Array]

# The int64 slots of a thread's row of `task_ranges`; atomic operations address them by offset.
_CLAIM_COUNTS = 0  # the claims from the front in the low 32 bits, and those from the back in the high 32 bits
_FIRST_TASK = 1
_TASK_COUNT = 2
_SCRATCH_STRIDE = 3
_IS_PUBLISHED = 4  # in row 0: whether the worker threads were offered this job
_ROW_LENGTH = 16  # two cache lines, so that the counters of two rows never share one


@lru_cache(maxsize=256)
def partition_tasks(first_task: int, end_task: int, thread_count: int, scratch_stride: int) -> Array:
    """The initial `task_ranges`, of which each kernel call needs its own copy."""
    boundaries = first_task + (end_task - first_task) * np.arange(thread_count + 1) // thread_count
    task_ranges = np.zeros((thread_count, _ROW_LENGTH), np.int64)
    task_ranges[:, _FIRST_TASK] = boundaries[:-1]
    task_ranges[:, _TASK_COUNT] = np.diff(boundaries)
    task_ranges[:, _SCRATCH_STRIDE] = scratch_stride
    return task_ranges


def _begin_job(queue: TaskQueue, entry_address: int, arguments_address: int) -> None:
    thread_index, task_ranges, job_descriptor = queue
    thread_count = len(task_ranges)
    if thread_index == 0 and thread_count > 1:
        task_ranges[0, _IS_PUBLISHED] = publish_job(
            job_descriptor, entry_address, arguments_address, thread_count, task_ranges[0, _SCRATCH_STRIDE]
        )


def _claim_task(queue: TaskQueue) -> int:
    """The index of an unclaimed task, or -1. Before it returns -1, thread 0 waits for the other threads."""
    thread_index, task_ranges, job_descriptor = queue
    for distance in range(len(task_ranges)):
        is_stealing = distance > 0
        row_offset = (thread_index + distance) % len(task_ranges) * _ROW_LENGTH
        first_task = load_atomically(task_ranges, row_offset + _FIRST_TASK)
        task_count = load_atomically(task_ranges, row_offset + _TASK_COUNT)
        claim_counts = add_atomically(task_ranges, row_offset + _CLAIM_COUNTS, 1 << 32 if is_stealing else 1)
        front_count = claim_counts & 0xFFFFFFFF
        back_count = claim_counts >> 32
        if front_count + back_count < task_count:
            return first_task + (task_count - 1 - back_count if is_stealing else front_count)
    if thread_index == 0 and task_ranges[0, _IS_PUBLISHED]:
        close_job(job_descriptor)
    return -1


class _TaskIterator(types.SimpleIteratorType):
    """The Numba type of `claim_tasks(queue)`; its value is the queue."""

    def __init__(self, queue_type: Any) -> None:
        self.queue_type = queue_type
        super().__init__(f"TaskIterator({queue_type})", types.int64)


@register_model(_TaskIterator)
class _TaskIteratorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, iterator_type: _TaskIterator) -> None:
        super().__init__(manager, iterator_type, manager.lookup(iterator_type.queue_type).get_value_type())


@lower_builtin("iternext", _TaskIterator)
@iternext_impl(RefType.UNTRACKED)
def _emit_next_task(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    task_index = context.compile_internal(builder, _claim_task, types.int64(signature.args[0].queue_type), args)
    result.set_valid(builder.icmp_signed(">=", task_index, task_index.type(0)))
    result.yield_(task_index)


@define_intrinsic
def claim_tasks(_: Any, queue: Any) -> Any:
    """Publish the running kernel to the worker threads, and iterate over the tasks that this thread claims.

    Each worker runs the whole kernel with its own scratch space. Only the kernel itself may call this, once,
    and it must not leave the loop early: the last iteration waits for the workers.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = capture_arguments(context, builder, queue)
        begin_signature = types.void(queue, types.int64, types.int64)
        context.compile_internal(builder, _begin_job, begin_signature, [args[0], *addresses])
        return args[0]

    return _TaskIterator(queue)(queue), emit_ir
