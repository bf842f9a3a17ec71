"""The outer loop of a chunked solve. Between its tasks, only the codes of each chunk are kept."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from fastsep._regions import Region, convert_to_image_region
from fastsep._types import Array
from fastsep.backends.common.duality_gap import CONVERGENCE, Certificate, StoppingCriterion, certify_images
from fastsep.backends.common.penalty_methods import get_kernel_parameters
from fastsep.backends.protocol import IMAGE_STATISTICS, SparseCodes
from fastsep.banks.code_arrays import convert_to_ranges, find_codes, select_codes
from fastsep.coding.chunked.layout import ChunkLayout, Subdomain, get_image_indices
from fastsep.coding.chunked.scheduler import Handle, Scheduler
from fastsep.coding.chunked.subproblem import Blocks, Budget, Subproblems
from fastsep.coding.chunked.target import ChunkedTarget, read_broadcast_region
from fastsep.penalties.l1 import L1

_SUMMED_STATISTICS = ("squared_residual", "residual_dot_target", "penalty_value")


class ChunkedSolver:
    """Block coordinate descent on overlapping subdomains, which is a multiplicative Schwarz method."""

    def __init__(
        self,
        target: ChunkedTarget,
        subproblems: Subproblems,
        l1_weights: Array | None,
        layout: ChunkLayout,
        initial_codes: SparseCodes | None,
        scheduler: Scheduler,
        show_status: Callable[[str], None],
    ) -> None:
        self._target = target
        self._subproblems = subproblems
        self._l1_weights = l1_weights
        self._layout = layout
        self._scheduler = scheduler
        self._show_status = show_status
        self._is_cold = initial_codes is None
        self._chunk_statistics: dict[int, Array] = {}
        self._is_stale = np.ones(len(layout.chunks), bool)  # whether a chunk's residual has changed since those
        self._has_violation = np.zeros(len(layout.chunks), bool)
        self._convergence = np.zeros(subproblems.axes.maps.image_count, CONVERGENCE)
        codes = initial_codes or SparseCodes(
            np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, target.summary.dtype)
        )
        shape = subproblems.axes.maps.shape
        self._chunk_codes: list[Handle] = [
            select_codes(codes, find_codes(codes.positions, shape, convert_to_ranges(chunk))) for chunk in layout.chunks
        ]

    def _read_blocks(self, region: Region) -> Handle:
        extent = self._subproblems.add_margins(region)
        pixels = self._target.read_blocks(convert_to_image_region(extent, self._subproblems.axes))
        l1_weights = self._l1_weights
        if l1_weights is not None:
            l1_weights = read_broadcast_region(l1_weights, (slice(0, len(l1_weights)), *extent), self._scheduler)
        return self._scheduler.submit_task(Blocks, pixels, l1_weights)

    def _find_interacting_chunks(self, region: Region) -> list[int]:
        """Those with a code whose atom overlaps that of a code in the region."""
        return self._layout.find_chunk_indices(self._subproblems.add_margins(self._subproblems.add_margins(region)))

    def _submit_with_codes(self, function: Callable[..., Any], region: Region) -> Handle:
        """The function gets the blocks of the region's extent, and the codes of each chunk that reaches it."""
        codes = [self._chunk_codes[index] for index in self._find_interacting_chunks(region)]
        return self._scheduler.submit_task(function, self._read_blocks(region), *codes)

    def _submit_subdomain(self, subdomain: Subdomain, budget: Budget) -> Handle:
        region = subdomain.region
        if self._is_cold:
            solve_chunk = partial(self._subproblems.solve_chunk, region, budget)
            return self._scheduler.submit_task(solve_chunk, self._read_blocks(region))
        return self._submit_with_codes(partial(self._subproblems.solve_subdomain, subdomain, budget), region)

    def _apply_updates(self, updates_by_chunk: dict[int, list[Handle]]) -> None:
        while updates_by_chunk:  # one chunk at a time, so that the codes are never held twice
            index, updates = updates_by_chunk.popitem()
            apply_updates = partial(self._subproblems.apply_updates, self._layout.chunks[index])
            self._chunk_codes[index] = self._scheduler.submit_task(apply_updates, self._chunk_codes[index], *updates)
        self._chunk_codes = self._scheduler.persist_results(self._chunk_codes)

    def _solve_subdomains(self, subdomains: list[Subdomain], budget: Budget) -> tuple[dict[int, list[Handle]], int]:
        """The updates of each chunk's codes, and the most iterations that a subdomain took."""
        scheduler = self._scheduler
        updates = []
        for index, subdomain in enumerate(subdomains):
            self._show_status(f"subdomain {index + 1} of {len(subdomains)}")
            updates.append(self._submit_subdomain(subdomain, budget))
        updates = scheduler.persist_results(updates)
        iteration_counts = scheduler.gather_results(
            [scheduler.submit_task(attrgetter("iteration_count"), update) for update in updates]
        )
        updates_by_chunk: dict[int, list[Handle]] = {}
        for subdomain, update, iteration_count in zip(subdomains, updates, iteration_counts, strict=True):
            if iteration_count:
                self._is_stale[self._find_interacting_chunks(subdomain.region)] = True
                for index in self._layout.find_chunk_indices(subdomain.region):
                    updates_by_chunk.setdefault(index, []).append(update)
        return updates_by_chunk, max(iteration_counts, default=0)

    def run_pass(self, budget: Budget) -> int:
        """Solve the subdomains that touch a chunk which keeps the gap open. Returns the most iterations of any."""
        is_active = self._has_violation if self._has_violation.any() else ~self._has_violation
        max_iteration_count = 0
        for phase in self._layout.list_phases():
            subdomains = [item for item in phase if is_active[self._layout.find_chunk_indices(item.region)].any()]
            updates_by_chunk, iteration_count = self._solve_subdomains(subdomains, budget)
            self._apply_updates(updates_by_chunk)
            self._is_cold = False
            max_iteration_count = max(max_iteration_count, iteration_count)
        return max_iteration_count

    def _measure_stale_chunks(self) -> None:
        stale_chunks = {index: self._layout.chunks[index] for index in np.flatnonzero(self._is_stale).tolist()}
        measure_chunk = self._subproblems.measure_chunk
        parts = [self._submit_with_codes(partial(measure_chunk, chunk), chunk) for chunk in stale_chunks.values()]
        self._chunk_statistics.update(zip(stale_chunks, self._scheduler.gather_results(parts), strict=True))
        self._is_stale.fill(False)

    def compute_certificate(self, tol: float) -> Certificate:
        """That of the whole problem: its sums are sums over the chunks, and its peak correlation is their maximum."""
        self._measure_stale_chunks()
        statistics = np.zeros(len(self._convergence), IMAGE_STATISTICS)
        for index, chunk in enumerate(self._layout.chunks):
            part = self._chunk_statistics[index]
            image_indices = get_image_indices(self._subproblems.axes.maps, chunk)
            for name in _SUMMED_STATISTICS:
                statistics[name][image_indices] += part[name]
            np.maximum.at(statistics["peak_correlation"], image_indices, part["peak_correlation"])
            self._has_violation[index] = part["peak_correlation"].max() > (1 + tol) * self._subproblems.lam
        criterion = StoppingCriterion(self._subproblems.lam, float(tol), False)
        penalty = get_kernel_parameters(L1(), np.dtype(float))
        return Certificate(*certify_images(statistics, criterion, penalty, True, self._convergence))

    def take_codes(self) -> SparseCodes:
        """The codes of all chunks. Each chunk's are released once copied, so the solver cannot continue."""
        parts = self._scheduler.gather_results(self._chunk_codes)
        self._chunk_codes = []
        end = sum(len(part.values) for part in parts)
        codes = SparseCodes(*(np.empty(end, array.dtype) for array in parts[0]))
        while parts:
            part = parts.pop()
            start = end - len(part.values)
            for array, part_array in zip(codes, part, strict=True):
                array[start:end] = part_array
            end = start
        return codes
