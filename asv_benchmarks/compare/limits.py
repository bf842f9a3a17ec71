"""What this machine can do at best, and how much of a call is compiled code."""

import inspect
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from unittest import mock

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

import fastsep as fs
from fastsep.backends import get_backend
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_lane_count, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_strided, load_vector, store_nontemporal, store_vector
from fastsep.backends.cpu.runtime.task_queue import claim_tasks
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.penalties.regularizer import Regularizer

from .common import measure_seconds

_TASK_COUNT = 64
_ACCUMULATOR_COUNT = 12
_ITERATION_COUNT = 100_000


@numba.njit(nogil=True)
def _run_multiply_adds(queue, float_scratch, int_scratch):
    for _ in claim_tasks(queue):
        float_scratch[:] = 0
        sums = load_strided(float_scratch, 0, count_lanes(float_scratch), _ACCUMULATOR_COUNT)
        factor = load_vector(float_scratch, 0)
        for _ in range(_ITERATION_COUNT):
            sums = fma(sums, factor, factor)
        store_vector(float_scratch, 0, sums)


@numba.njit(nogil=True)
def _fill_buffer(queue, float_scratch, int_scratch, out, is_nontemporal):
    task_length = len(out) // _TASK_COUNT // 64 * 64
    ones = make_zeros(out, 1) + 1
    for task in claim_tasks(queue):
        for offset in range(task * task_length, (task + 1) * task_length, count_lanes(out)):
            if is_nontemporal:
                store_nontemporal(out, offset, ones)
            else:
                store_vector(out, offset, ones)


@cache
def measure_multiply_add_peak(dtype: str = "float32") -> float:
    """Multiply-adds a second, on all threads."""
    scratch = ScratchSize(np.dtype(dtype), 256)
    job = partial(run_kernel, _run_multiply_adds, _TASK_COUNT, 1e9, scratch)
    operation_count = _TASK_COUNT * _ITERATION_COUNT * _ACCUMULATOR_COUNT * get_lane_count(scratch.dtype)
    return operation_count / min(measure_seconds(job) for _ in range(15))


@cache
def measure_store_bandwidth(size: int) -> float:
    """Bytes a second into a buffer of this size, by cached or non-temporal stores, whichever are faster."""
    out = allocate_aligned(size // 4, np.dtype(np.float32))
    job = partial(run_kernel, _fill_buffer, _TASK_COUNT, 1e9, ScratchSize(out.dtype), out)
    return size / min(measure_seconds(partial(job, is_nontemporal), 15) for is_nontemporal in (False, True))


def measure_scan_seconds(image: np.ndarray, bank: fs.Bank, lam: float) -> float:
    """One scan from the optimal codes, with its sums and its selection."""
    operator = bank.get_operator(image.dtype)
    working_set = get_backend().create_working_set(operator, WeightedImages(image[None]), "constant", Regularizer(lam))
    codes = fs.encode(image, bank, lam, lowpass=None, tol=0, max_iter=12).codes
    schedule = create_schedule(1, lam, SweepSettings(epoch_count=1, relaxation=1.0))

    def time_scan() -> float:
        working_set.set_codes(SparseCodes(codes.filters, codes.positions, codes.values))
        working_set.recompute_residual()
        working_set.scan_residual(schedule)  # grows the lists, which have no spare capacity yet
        working_set.set_operator(operator)  # makes every tile stale
        return measure_seconds(lambda: working_set.scan_residual(schedule))

    return float(np.median([time_scan() for _ in range(max(min(30_000_000 // image.size, 101), 3))]))


def measure_python_overhead(
    job: Callable[[], object], repeats: int = 200, *, is_parallel_only: bool = False
) -> tuple[float, float]:
    """The time of a job on one thread, and the part of it outside the kernels. A dispatch counts as inside.

    If `is_parallel_only`, the kernels that take no task queue count as outside, which gives the serial time.
    """
    job()
    inside = 0.0

    def wrap_with_timer(kernel: Callable) -> Callable:
        def run_timed(*args: object) -> object:
            nonlocal inside
            start = time.perf_counter()
            result = kernel(*args)
            inside += time.perf_counter() - start
            return result

        return run_timed

    modules = [module for name, module in sys.modules.items() if name.startswith("fastsep.")]
    kernels = [
        (module, name, value)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, Dispatcher)
        and (not is_parallel_only or "queue" in inspect.signature(value.py_func).parameters)
    ]
    with limit_workers(1):
        whole = measure_seconds(job, repeats)
        patches = [mock.patch.object(module, name, wrap_with_timer(kernel)) for module, name, kernel in kernels]
        for patch in patches:
            patch.start()
        outside = []
        for _ in range(repeats):
            inside = 0.0
            outside.append(measure_seconds(job) - inside)
        mock.patch.stopall()
    return whole, float(np.median(outside))
