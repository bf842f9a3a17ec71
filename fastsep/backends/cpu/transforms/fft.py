"""Real DFTs through pyFFTW, with a cache of plans for each thread."""

import threading
from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from fastsep._loading import LoadingGuard, load_module
from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.common.periodic import compute_autocorrelation, wrap_filters
from fastsep.backends.common.workers import get_call_storage

_MAX_CACHED_BYTES = 20 << 20  # for each thread: enough for a 1024 x 1024 grid of float64
_MAX_CACHED_PLANS = 4

type _PlanKey = tuple[Shape, np.dtype, Shape]


def create_fftw_plan(source: Array, target: Array, axes: Shape, direction: str) -> Any:
    """An estimated, single-threaded plan: measured ones vary between runs, and threaded ones hang after a fork."""
    with LoadingGuard():  # the planner holds a global lock
        return load_module("pyfftw").FFTW(source, target, axes, direction, ("FFTW_ESTIMATE",))


class FftPlan:
    """A real DFT over `axes` between the buffers `signal` and `spectrum`; either direction may overwrite both.

    `memory` is the contiguous base of `signal`, with the halved axis last, where real transforms are fastest.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, axes: Shape) -> None:
        pyfftw = load_module("pyfftw")
        halved_axis = axes[-1]
        memory_shape = (*shape[:halved_axis], *shape[halved_axis + 1 :], shape[halved_axis])
        spectrum_shape = (*shape[:halved_axis], shape[halved_axis] // 2 + 1, *shape[halved_axis + 1 :])
        self.memory: Array = pyfftw.empty_aligned(memory_shape, dtype)
        self.signal: Array = np.moveaxis(self.memory, -1, halved_axis)
        self.spectrum: Array = pyfftw.empty_aligned(spectrum_shape, np.result_type(dtype, np.complex64))
        self._axes = axes

    @cached_property
    def _forward_plan(self) -> Any:
        return create_fftw_plan(self.signal, self.spectrum, self._axes, "FFTW_FORWARD")

    @cached_property
    def _backward_plan(self) -> Any:
        return create_fftw_plan(self.spectrum, self.signal, self._axes, "FFTW_BACKWARD")

    def compute_fft(self, signal: Array | None = None) -> Array:
        """Transform `signal`, by default the buffer's content. The result is valid until the plan's next use."""
        if signal is not None:
            self.signal[...] = signal
        self._forward_plan.execute()
        return self.spectrum

    def compute_inverse_fft(self, spectrum: Array | None = None) -> Array:
        """The inverse of `compute_fft`, as a new array."""
        if spectrum is not None:
            self.spectrum[...] = spectrum
        self._backward_plan.execute()
        return np.asarray(self.signal / self._backward_plan.N)


class _ThreadPlans(threading.local):
    def __init__(self) -> None:
        self.cache: ByteBoundedCache[Hashable, Any] = ByteBoundedCache(_MAX_CACHED_BYTES, _MAX_CACHED_PLANS)


_thread_plans = _ThreadPlans()


def get_thread_cached[T](key: Hashable, create: Callable[[], T]) -> T:
    """This thread's instance of an object that holds plans and their buffers."""
    value: T = _thread_plans.cache.get_or_create(key, create)
    return value


def get_fft_plan(shape: Shape, dtype: np.dtype, axes: Shape | None = None) -> FftPlan:
    """This thread's plan over `axes`, by default all. Plans of any size are reused until the public call ends."""
    key = (shape, dtype, axes or tuple(range(len(shape))))
    storage = get_call_storage()
    storage_key = (FftPlan, threading.get_ident())
    if storage_key not in storage:
        storage[storage_key] = lru_cache(_MAX_CACHED_PLANS)(_get_cached_plan)
    return storage[storage_key](key)


def _get_cached_plan(key: _PlanKey) -> FftPlan:
    return get_thread_cached(key, lambda: FftPlan(*key))


def get_fast_shape(shape: Shape) -> Shape:
    """The smallest shape from this one on for which FFTW is fast."""
    return tuple(load_module("pyfftw").next_fast_len(length) for length in shape)


def compute_power_spectrum(filters: Array, grid_shape: Shape) -> Array:
    """The sum of the filters' squared spectra on a grid, from one transform of their summed autocorrelations."""
    (wrapped,) = wrap_filters(compute_autocorrelation(filters)[None], grid_shape)
    return np.maximum(get_fft_plan(grid_shape, np.dtype(float)).compute_fft(wrapped).real, 0)
