"""The number of CPU threads that a call may use."""

import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from numbers import Integral
from typing import Any

from fastsep._loading import LoadingGuard, load_module
from fastsep.backends.common.blas import limit_blas_threads

_worker_limit: ContextVar[int | None] = ContextVar("worker_limit", default=None)
_call_storage: ContextVar[dict[Hashable, Any] | None] = ContextVar("call_storage", default=None)


@cache
def _count_usable_cores() -> int:
    with LoadingGuard():  # joblib knows affinity masks and cgroup quotas, but is slow to import
        return int(load_module("joblib").cpu_count())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_count_usable_cores.cache_clear)


def get_worker_count() -> int:
    """The number of threads that the current call may use."""
    return _worker_limit.get() or _count_usable_cores()


def get_call_storage() -> dict[Hashable, Any]:
    """A dictionary that lives until the outermost `limit_workers` block ends, for buffers too large to cache."""
    storage = _call_storage.get()
    return {} if storage is None else storage


def _resolve_workers(workers: int) -> int:
    """The thread count that `workers` stands for; negative values wrap around, as in `scipy.fft`."""
    if not isinstance(workers, (int, Integral)):  # the abstract type alone is slow
        raise TypeError(f"workers must be an integer, not {workers!r}")
    if workers > 0:
        return int(workers)
    core_count = _count_usable_cores()
    if workers == 0 or workers < -core_count:
        raise ValueError(f"workers must be positive, or from -1 to {-core_count}, not {workers}")
    return core_count + 1 + int(workers)


@contextmanager
def limit_kernel_workers(workers: int | None) -> Iterator[None]:
    """`limit_workers` for a short block that makes no BLAS call: limiting BLAS takes several microseconds."""
    token = _worker_limit.set(_worker_limit.get() if workers is None else _resolve_workers(workers))
    try:
        yield
    finally:
        _worker_limit.reset(token)


@contextmanager
def limit_workers(workers: int | None) -> Iterator[None]:
    """Use at most `workers` threads within a block; None keeps the enclosing limit, by default all usable cores.

    BLAS runs on its calling thread for any value of `workers`; `blas` says why.
    """
    with limit_kernel_workers(workers), limit_blas_threads(), _call_storage.set(get_call_storage()):
        yield
