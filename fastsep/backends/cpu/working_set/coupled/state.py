"""The CPU's `WorkingSet` for a regularizer with a quadratic term or a group norm."""

from collections.abc import Sequence

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.working_set.coupled.coupling import pack_coupling
from fastsep.backends.cpu.working_set.coupled.descent import sweep_coupled_tiles
from fastsep.backends.cpu.working_set.coupled.scan import scan_coupled_tiles
from fastsep.backends.cpu.working_set.descent import SweepPlan
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.backends.protocol import ConvolutionOperator, SparseCodes, WeightedImages
from fastsep.penalties.regularizer import Regularizer


class CoupledWorkingSet(CpuWorkingSet):
    """The channels of a group all report their mean statistics, so they get the same certificate and schedule."""

    def __init__(
        self, operator: ConvolutionOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
    ) -> None:
        super().__init__(operator, data, boundary, regularizer)
        self._coupling = pack_coupling(regularizer, self._layout)
        self._couples_codes = regularizer.couples_codes
        self._group_size = self._coupling.siblings.shape[1]

    def partition_tiles(self, batch_count: int, image_offsets: Sequence[int]) -> list[Array]:
        group_offsets = np.repeat(image_offsets[:: self._group_size], self._group_size)
        return super().partition_tiles(batch_count, group_offsets.tolist())

    def _scan_pending_tiles(self, is_pending: Array, pixel_count: int, *, correlates: bool) -> None:
        if self._fourier_scan is not None:  # it subtracts a ridge's gradient itself
            super()._scan_pending_tiles(is_pending, pixel_count, correlates=correlates)
            return
        plan = self._operator.get_scan_plan(self._layout)
        self._lists = scan_coupled_tiles(
            plan._replace(peak_map=plan.peak_map._replace(min_ratio=self._min_peak_ratio)),
            self._residual,
            self._weighted_target,
            self._lists,
            self._regularizer,
            self._coupling,
            self._statistics,
            is_pending,
            pixel_count,
            correlates=correlates,
        )

    def _run_sweeps(self, plan: SweepPlan, step_count: int, max_length: int) -> None:
        if not self._couples_codes:  # a ridge changes only the curvature of a plain step
            super()._run_sweeps(plan, step_count, max_length)
            return
        atoms = self._operator.get_atoms(self._layout)
        sweep_coupled_tiles(
            self._residual, atoms, self._lists, self._regularizer, self._coupling, plan, step_count, max_length
        )

    def get_statistics(self) -> Array:
        statistics = super().get_statistics()
        if self._group_size > 1:
            groups = statistics.reshape(-1, self._group_size)
            for name in "squared_residual", "residual_dot_target", "penalty_value":
                groups[name] = groups[name].mean(axis=1, keepdims=True)
        return statistics

    def set_codes(self, codes: SparseCodes) -> None:
        super().set_codes(self._complete_groups(codes) if self._group_size > 1 else codes)

    def _complete_groups(self, codes: SparseCodes) -> SparseCodes:
        """The codes of whole groups, with zeros added, in the same order for each channel."""
        first_pixels = self._layout.index.first_pixels
        image_indices = np.searchsorted(first_pixels, codes.positions, "right") - 1
        channels = image_indices % self._group_size
        image_sizes = np.diff(first_pixels)[image_indices]
        first_positions = codes.positions - channels * image_sizes
        keys = codes.filters.astype(np.int64) * self._layout.pixel_count + first_positions
        _, representatives, group_indices = np.unique(keys, return_index=True, return_inverse=True)
        values = np.zeros((self._group_size, len(representatives)), codes.values.dtype)
        values[channels, group_indices] = codes.values
        positions = first_positions[representatives] + np.outer(range(self._group_size), image_sizes[representatives])
        filters = np.tile(codes.filters[representatives], self._group_size)
        return SparseCodes(filters, positions.ravel(), values.ravel())
