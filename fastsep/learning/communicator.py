"""The collective operations of the processes that learn together: one process, or the ranks of an MPI job."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastsep._loading import LoadingGuard
from fastsep._types import Array
from fastsep.backends.common.workers import get_worker_count

# The other ranks raise the first of these types that the original error is an instance of, or else RuntimeError.
_PROPAGATED_ERRORS = (FileNotFoundError, OSError, MemoryError, TypeError, ValueError, KeyboardInterrupt)
_HEADER_LENGTH = 2  # of a message: the counts of the errors and of the flags
_MAX_PAYLOAD_LENGTH = 1 << 15  # float64 values; a longer sum takes an exchange of its own
# MPI's own wait would spin on a core that another rank may need, and on Linux a sleep of zero takes 50 microseconds.
_yield_core = partial(time.sleep, 0) if sys.platform == "win32" else os.sched_yield


class _Totals(NamedTuple):
    """Over all ranks."""

    is_flagged: bool
    payload: Array


class Communicator:
    """A context manager within which every rank makes the same calls.

    Each operation starts by synchronising errors. A rank that has failed contributes its error to the
    next synchronisation, from `__exit__`, so the other ranks raise it too and do not deadlock. A small sum is the
    payload of that message. The failed rank cannot know the next operation, so all messages have the length
    of the longest payload so far.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Iallreduce"):
            raise TypeError(f"comm must be a communicator of mpi4py, such as MPI.COMM_WORLD, not {comm!r}")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self.uses_mpi = comm is not None
        self._comm = comm if self.size > 1 else None
        self._payload_length = 0
        self._deferred_interrupt: BaseException | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._comm is not None:
            with self._defer_interrupts():
                self._synchronize_errors(error)

    def _record_interrupt(self, interrupt: BaseException) -> None:
        """Defer the first interrupt. A second one abandons the other ranks, which may have stopped responding."""
        if self._deferred_interrupt is not None:
            self._comm = None
            raise interrupt
        self._deferred_interrupt = interrupt

    @contextmanager
    def _defer_interrupts(self) -> Iterator[None]:
        """MPI matches collectives by their order, so a rank must finish an operation that it has started."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        replaces_handler = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if replaces_handler:
            signal.signal(signal.SIGINT, lambda *_: self._record_interrupt(KeyboardInterrupt()))
        try:
            yield
        finally:
            if replaces_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            interrupt = self._deferred_interrupt
            self._deferred_interrupt = None
        if interrupt is not None:
            raise interrupt

    def _wait_for_request(self, request: Any) -> None:
        while True:
            try:
                while not request.Test():
                    _yield_core()
                return
            except (KeyboardInterrupt, SystemExit) as interrupt:  # from a signal handler of the caller's
                self._record_interrupt(interrupt)

    def _synchronize_errors(
        self, error: BaseException | None = None, flag: bool = False, payload: ArrayLike = ()
    ) -> _Totals:
        """Raise the error of any other rank. Returns the logical or of the ranks' `flag`, and the sum of `payload`."""
        comm: Any = self._comm
        payload_slice = slice(_HEADER_LENGTH, _HEADER_LENGTH + np.size(payload))
        message = np.zeros(_HEADER_LENGTH + self._payload_length)
        message[:_HEADER_LENGTH] = error is not None, flag
        message[payload_slice] = payload
        total = np.empty_like(message)
        self._wait_for_request(comm.Iallreduce(message, total))
        error_count, flag_count = total[:_HEADER_LENGTH]
        if error_count:
            self._comm = None
            report = None
            if error is not None:
                error_type = next((base for base in _PROPAGATED_ERRORS if isinstance(error, base)), RuntimeError)
                report = error_type(f"rank {self.rank} failed: {type(error).__name__}: {error}")
            reports = comm.allgather(report)
            if error is None:
                raise next(report for report in reports if report is not None)
        return _Totals(bool(flag_count), total[payload_slice])

    def reduce_any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank."""
        if self._comm is None:
            return flag
        with self._defer_interrupts():
            return self._synchronize_errors(flag=flag).is_flagged

    def wait_for_ranks(self) -> None:
        self.reduce_any(False)

    def reduce_sum(self, values: ArrayLike) -> Array:
        if self._comm is None:
            return np.asarray(values)
        local_values = np.ascontiguousarray(values)
        is_payload = local_values.dtype == np.float64 and local_values.size <= _MAX_PAYLOAD_LENGTH
        with self._defer_interrupts():
            if is_payload and local_values.size <= self._payload_length:
                return self._synchronize_errors(payload=local_values.ravel()).payload.reshape(np.shape(values))
            total = np.empty_like(local_values)
            self._synchronize_errors()
            self._comm.Allreduce(local_values, total)
            if is_payload:
                self._payload_length = local_values.size
        return total.reshape(np.shape(values))

    def gather_values[T](self, value: T) -> list[T]:
        """The value of each rank, on every rank."""
        if self._comm is None:
            return [value]
        with self._defer_interrupts():
            self._synchronize_errors()
            return self._comm.allgather(value)

    def broadcast_value[T](self, value: T) -> T:
        """The value of rank 0. Different processors may round differently, and the ranks must not diverge."""
        if self._comm is None:
            return value
        with self._defer_interrupts():
            self._synchronize_errors()
            return self._comm.bcast(value)

    def compute_worker_count(self) -> int | None:
        """This rank's thread count: its cores, divided by the ranks on its host that may use them too."""
        if self._comm is None:
            return None
        with LoadingGuard():
            from mpi4py import MPI

        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        with self._defer_interrupts():
            self._synchronize_errors()
            host_comm = self._comm.Split_type(MPI.COMM_TYPE_SHARED)
            cores_by_rank = host_comm.allgather(cores)
            host_comm.Free()
        sharing_rank_count = sum(not cores.isdisjoint(other_cores) for other_cores in cores_by_rank)
        return max(get_worker_count() // sharing_rank_count, 1)
