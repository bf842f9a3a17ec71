"""From the arguments of `encode` to the solution of a chunked solve."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep import _stores
from fastsep._axes import ImageAxes
from fastsep._monitor import Monitor
from fastsep._types import Array
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.codes import Codes
from fastsep.coding.chunked.layout import ChunkLayout
from fastsep.coding.chunked.scheduler import DaskScheduler, SerialScheduler
from fastsep.coding.chunked.solver import ChunkedSolver
from fastsep.coding.chunked.subproblem import Budget, Subproblems
from fastsep.coding.chunked.target import ChunkedTarget
from fastsep.coding.formulations.base import Lams, Solution, convert_moments_to_lams
from fastsep.coding.solvers.base import restore_objective
from fastsep.coding.target import has_waveforms, restore_units

# Values of a chunk, by the number of spatial axes. Volumes need more, since their seams hold a larger fraction.
_MAX_CHUNK_SIZES = {1: 1 << 22, 2: 1 << 22, 3: 1 << 24}
_MIN_DASK_CHUNK_SIZES = {1: 1 << 18, 2: 1 << 18, 3: 1 << 21}
# A subdomain costs Dask about 10 ms, so the minimum grows by up to this factor while enough chunks remain.
_MAX_DASK_CHUNK_GROWTH = 4
_MIN_DASK_TASK_COUNT = 64
_TOL_DECAY = 0.75  # of the subproblems' tolerance, after each pass that leaves the gap open
_MIN_TOL_FRACTION = 1 / 8


class ChunkedArguments(NamedTuple):
    image: Any
    weights: Any
    axes: ImageAxes
    bank: Bank
    boundary: str
    smoothing_weight: float | None
    uses_baseline: bool
    lam: float | None
    l1_weights: Array | None  # positive, with an axis for the filters and for each of the maps'
    positive: bool
    initial_codes: SparseCodes | None  # with positions in the stack
    workers: int | None


def choose_chunk_size(image: Any, spatial_ndim: int) -> int:
    """The chunks of a Dask array say how much a task should hold."""
    max_size = _MAX_CHUNK_SIZES[spatial_ndim]
    if _stores.is_dask_array(image):
        min_size = _MIN_DASK_CHUNK_SIZES[spatial_ndim]
        min_size *= min(max(image.size // (_MIN_DASK_TASK_COUNT * min_size), 1), _MAX_DASK_CHUNK_GROWTH)
        return int(min(max(math.prod(image.chunksize), min_size), max_size))
    return max_size


def needs_chunks(store: Any, bank: Bank, l1_weights: Any) -> bool:
    """Codes with an l1 weight of zero need a least-squares fit over the whole image for their certificate."""
    if not _stores.is_array_store(store) or (l1_weights is not None and not np.all(l1_weights)):
        return False
    return _stores.is_large_store(store) or (
        _stores.is_dask_array(store) and store.size > choose_chunk_size(store, bank.ndim)
    )


def _run_passes(solver: ChunkedSolver, monitor: Monitor, is_cold_start: bool, scale: float) -> Certificate:
    n_iter = 0
    tol_fraction = 1.0
    if is_cold_start and monitor.max_iter:
        n_iter = max(solver.run_pass(Budget(monitor.tol, monitor.max_iter, is_first_pass=True)), 1)
    while True:
        certificate = restore_objective(solver.compute_certificate(monitor.tol), scale)
        if monitor.should_stop(n_iter, certificate.objective, certificate.gap, certificate.is_premature):
            return certificate
        if n_iter:
            tol_fraction = max(_TOL_DECAY * tol_fraction, _MIN_TOL_FRACTION)
        n_iter += max(solver.run_pass(Budget(tol_fraction * monitor.tol, monitor.max_iter - n_iter)), 1)


def solve_in_chunks(arguments: ChunkedArguments, monitor: Monitor) -> Solution:
    axes = arguments.axes
    bank = arguments.bank
    scheduler = DaskScheduler(arguments.workers) if _stores.is_dask_array(arguments.image) else SerialScheduler()
    chunk_size = choose_chunk_size(arguments.image, bank.ndim)
    target = ChunkedTarget(
        arguments.image,
        arguments.weights,
        axes,
        arguments.smoothing_weight,
        chunk_size,
        scheduler,
        (bank.n_channels or 1) if arguments.uses_baseline else None,
    )
    scale = target.summary.scale
    if arguments.lam is None:
        lams = convert_moments_to_lams(target.compute_moments(), axes, bank.typical_norm * scale)
        if has_waveforms(bank.size):
            lams = lams.raise_typical(target.compute_recording_lam(bank, lams.get_gains(axes)))
    else:
        lams = Lams(arguments.lam)
    relative_lams = None if lams.per_image is None else lams.per_image / lams.typical
    subproblems = Subproblems(
        target.reader, axes, bank, arguments.boundary, lams.typical / scale, relative_lams, arguments.positive
    )
    # A subproblem holds its l1 weights for each pixel, and for each filter if they differ.
    values_per_pixel = (bank.n_channels or 1) + (0 if arguments.l1_weights is None else len(arguments.l1_weights) // 2)
    if target.summary.is_wide:
        chunk_size = min(chunk_size, _MAX_CHUNK_SIZES[bank.ndim] // 2)
    layout = ChunkLayout(axes.maps, bank.size, chunk_size // values_per_pixel, arguments.boundary == "wrap")
    initial_codes = arguments.initial_codes
    if initial_codes is not None:
        values = (initial_codes.values / np.float64(scale)).astype(target.summary.dtype)
        initial_codes = SparseCodes(
            initial_codes.filters, axes.maps.from_stack_positions(initial_codes.positions), values
        )

    solver = ChunkedSolver(
        target, subproblems, arguments.l1_weights, layout, initial_codes, scheduler, monitor.show_status
    )
    certificate = _run_passes(solver, monitor, initial_codes is None, scale)
    codes = solver.take_codes()
    codes = codes._replace(values=restore_units(codes.values, scale, target.summary.result_dtype))
    return Solution(Codes.from_sparse_codes(len(bank), axes, codes), target.get_low(), lams, certificate)
