"""Where the tasks of a chunked solve run: in the calling thread, or on Dask's current scheduler.

A *handle* stands for the result of a task, and may be the argument of another.
"""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from fastsep import _stores
from fastsep._loading import load_module
from fastsep._regions import Region
from fastsep.backends.common.workers import limit_workers

type Handle = Any


class Scheduler(Protocol):
    def read_region(self, store: Any, region: Region) -> Handle:
        """A block of an array or a store, which is periodic beyond its edges."""

    def submit_task(self, function: Callable[..., Any], *arguments: Handle) -> Handle: ...

    def persist_results(self, handles: Sequence[Handle]) -> list[Handle]:
        """Handles of the same results, whose tasks will not run again."""

    def gather_results(self, handles: Sequence[Handle]) -> list[Any]: ...


class SerialScheduler:
    """Runs each task at once, with kernels on all threads, so that one block is in memory at a time."""

    def read_region(self, store: Any, region: Region) -> Handle:
        return _stores.load_block(_stores.slice_region(store, region))

    def submit_task(self, function: Callable[..., Any], *arguments: Handle) -> Handle:
        return function(*arguments)

    def persist_results(self, handles: Sequence[Handle]) -> list[Handle]:
        return list(handles)

    gather_results = persist_results


def _run_task(function: Callable[..., Any], workers: int, *arguments: Any) -> Any:
    with limit_workers(workers):
        return function(*arguments)


class DaskScheduler:
    """On a cluster, blocks and codes stay on the workers; the client gathers only statistics, and the final codes."""

    def __init__(self, workers: int | None) -> None:
        self._dask = load_module("dask")
        self._workers = workers or 1  # Dask's own tasks occupy the cores

    def read_region(self, store: Any, region: Region) -> Handle:
        if _stores.is_external_store(store) and not _stores.is_dask_array(store):
            store = load_module("dask.array").from_array(store, name=False)
        block = _stores.slice_region(store, region)
        return np.asarray(block) if isinstance(block, np.memmap) else block

    def submit_task(self, function: Callable[..., Any], *arguments: Handle) -> Handle:
        key = f"{load_module('dask.utils').funcname(function)}-{uuid.uuid4().hex}"  # the dashboard shows its prefix
        return self._dask.delayed(partial(_run_task, function, self._workers))(*arguments, dask_key_name=key)

    def persist_results(self, handles: Sequence[Handle]) -> list[Handle]:
        return list(self._dask.persist(*handles, traverse=False))

    def gather_results(self, handles: Sequence[Handle]) -> list[Any]:
        return list(self._dask.compute(*handles, traverse=False))
