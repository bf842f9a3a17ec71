"""Upper estimates of the memory that `fit_chain` allocates, from shapes alone."""

import math
from collections.abc import Sequence

from fastsep._types import Shape
from fastsep.backends.common.workers import get_worker_count
from fastsep.backends.cpu.linalg.chain_systems import count_frequencies, count_twiddle_entries
from fastsep.chains.normal_equations import get_max_twiddle_entries
from fastsep.chains.search import MAX_RETAINED_FIT_COUNT
from fastsep.chains.supports import MAX_LAYOUT_DEPTH

_REAL_BYTES = 8
_COMPLEX_BYTES = 16


def estimate_signal_bytes(shapes: Sequence[Shape], has_input: bool) -> int:
    """The normalised copies, and the FFT buffers or the residual of the largest signal."""
    sizes = list(map(math.prod, shapes))
    return _REAL_BYTES * ((2 if has_input else 1) * sum(sizes) + 7 * max(sizes))


def _estimate_support_bytes(grid_shape: Shape, tap_count: int) -> int:
    lag_count = math.comb(tap_count, 2) + 1
    lag_entries = min(count_twiddle_entries(lag_count, grid_shape), get_max_twiddle_entries(grid_shape))
    return _COMPLEX_BYTES * (count_twiddle_entries(tap_count, grid_shape) + lag_entries + tap_count**2)


def _estimate_sweep_bytes(grid_shape: Shape, tap_counts: Sequence[int]) -> int:
    """Two spectra for each kernel, the temporaries of a step, and the matrices of the largest kernel."""
    spectrum_count = 2 * len(tap_counts) + 10
    return _COMPLEX_BYTES * spectrum_count * count_frequencies(grid_shape) + 6 * _REAL_BYTES * max(tap_counts) ** 2


def _estimate_shared_bytes(grid_shape: Shape, tap_counts: Sequence[int], chain_count: int) -> int:
    """The moments, the supports of `chain_count` chains, and the temporaries of building one support."""
    support_bytes = [_estimate_support_bytes(grid_shape, tap_count) for tap_count in tap_counts]
    moment_bytes = 6 * _COMPLEX_BYTES * count_frequencies(grid_shape)
    return moment_bytes + chain_count * sum(support_bytes) + 2 * max(support_bytes)


def estimate_fit_bytes(grid_shape: Shape, tap_counts: Sequence[int], restart_count: int) -> int:
    """For given supports. The restarts share them, and each thread runs one restart at a time."""
    thread_count = min(get_worker_count(), restart_count)
    sweep_bytes = _estimate_sweep_bytes(grid_shape, tap_counts)
    return _estimate_shared_bytes(grid_shape, tap_counts, 1) + thread_count * sweep_bytes


def estimate_search_bytes(grid_shape: Shape, tap_budget: int) -> int:
    """For chosen supports: the worst depth of a layout, and the gradients and indices of a tap exchange."""
    grid_size = math.prod(grid_shape)
    layout_bytes = 0
    for depth in range(1, min(MAX_LAYOUT_DEPTH, tap_budget) + 1):
        tap_counts = [min(math.ceil(tap_budget / depth), grid_size)] * depth
        shared_bytes = _estimate_shared_bytes(grid_shape, tap_counts, MAX_RETAINED_FIT_COUNT + 1)
        layout_bytes = max(layout_bytes, shared_bytes + _estimate_sweep_bytes(grid_shape, tap_counts))
    return layout_bytes + _REAL_BYTES * (4 + 2 * len(grid_shape)) * grid_size
