"""Running BLAS and LAPACK on the calling thread alone.

Their own threads spin while they wait for each other. On busy cores that makes a product over ten times
slower, on idle cores it starves the kernels' threads, and their sums depend on the thread count. Work that
is large enough to share is split by `map_parallel` instead.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from fastsep._loading import LoadingGuard, load_module


class _Block(NamedTuple):
    """One active `limit_blas_threads` block."""

    thread_id: int
    token: object


@dataclass
class _Limit:
    """A library that is limited to one thread until the last of `blocks` ends."""

    library: Any
    original_thread_count: int
    blocks: set[_Block] = field(default_factory=set)


# The key is the library's path, and the thread identifier if its setting is thread-local.
_limits: dict[tuple[str, int | None], _Limit] = {}
_lock = threading.RLock()


@cache
def _find_libraries(has_scipy_linalg: bool) -> list[Any]:
    """The loaded BLAS libraries. The search takes a millisecond, so it is repeated only once SciPy loads its own."""
    with LoadingGuard():
        return list(load_module("threadpoolctl").ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_thread_count(library: Any, thread_count: int) -> None:
    library.set_num_threads(thread_count)
    if library.internal_api == "openblas":
        library.clear_controlling_thread()  # else threadpoolctl ignores the other threads' requests from now on


def _add_block(block: _Block) -> None:
    libraries = _find_libraries("scipy.linalg._fblas" in sys.modules)
    with _lock:
        for library in libraries:
            is_thread_local = library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp"
            key = (library.filepath, block.thread_id if is_thread_local else None)
            if key in _limits:
                _limits[key].blocks.add(block)
            elif (thread_count := library.get_num_threads() or 1) > 1:
                _limits[key] = _Limit(library, thread_count, {block})
                _set_thread_count(library, 1)


def _remove_block(block: _Block) -> None:
    with _lock:
        for key, limit in list(_limits.items()):
            limit.blocks.discard(block)
            if not limit.blocks:
                _set_thread_count(limit.library, limit.original_thread_count)
                del _limits[key]


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the loaded BLAS libraries to one thread. Blocks may nest, and overlap in several threads."""
    block = _Block(threading.get_ident(), object())
    try:
        _add_block(block)
        yield
    finally:
        _remove_block(block)


def _reset_after_fork() -> None:
    """End the blocks of the threads that do not exist in the child."""
    global _lock
    _lock = threading.RLock()
    for block in {block for limit in _limits.values() for block in limit.blocks}:
        if block.thread_id != threading.get_ident():
            _remove_block(block)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
