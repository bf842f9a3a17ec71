"""The CPU's implementation of `WorkingSet`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastsep import _checks
from fastsep._types import Array
from fastsep.backends.cpu.operator import CpuOperator
from fastsep.backends.cpu.proximal.packed_regularizer import pack_regularizer
from fastsep.backends.cpu.runtime.parallel import apply_ufunc, copy_array
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer, pack_atoms
from fastsep.backends.cpu.working_set.code_lists import (
    CodeLists,
    create_code_lists,
    export_codes,
    import_codes,
    shift_codes,
)
from fastsep.backends.cpu.working_set.descent import SweepPlan, estimate_sweep_cost, sweep_tiles
from fastsep.backends.cpu.working_set.fourier_scan import FourierScan
from fastsep.backends.cpu.working_set.gradient import compute_filter_gradient
from fastsep.backends.cpu.working_set.scan import scan_tiles
from fastsep.backends.cpu.working_set.sparse_synthesis import add_codes
from fastsep.backends.cpu.working_set.target_shift import shift_tiles
from fastsep.backends.cpu.working_set.tile_selection import (
    TILE_STATISTICS,
    select_scan_tiles,
    select_sweep_tiles,
    sum_tile_statistics,
)
from fastsep.backends.cpu.working_set.tiled_layout import get_tiled_layout
from fastsep.backends.protocol import IMAGE_STATISTICS, ConvolutionOperator, FilterGradient, SparseCodes, WeightedImages
from fastsep.penalties.regularizer import Regularizer

_SPREAD_PEAK_RATIO = 0.92  # where the optimum has runs of adjacent codes, a scan lists those near a peak too


def _supports_fourier_scan(regularizer: Regularizer) -> bool:
    return regularizer.l1_weights is None and not regularizer.couples_codes


class CpuWorkingSet:
    """A batch is a boolean array over the tiles. A tile is *stale* if its residual has changed since its last scan."""

    def __init__(
        self, operator: ConvolutionOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
    ) -> None:
        images, weights = data
        is_stack = isinstance(images, np.ndarray)
        spatial_axes = slice(-len(operator.size), None)
        shapes = (
            (images[0].shape[spatial_axes],) * len(images)
            if is_stack
            else tuple(image.shape[spatial_axes] for image in images)
        )
        assert isinstance(operator, CpuOperator)
        # The tiles depend on the bank alone, so that the processes of a learner agree on them.
        blocking = operator.scan_blocking if _supports_fourier_scan(regularizer) else None
        block_shape = None if blocking is None else blocking.block_shape
        layout = get_tiled_layout(
            shapes, operator.size, boundary == "wrap", operator.dtype, operator.channel_count, block_shape
        )
        _checks.require_memory(
            4 * layout.buffer_length * layout.dtype.itemsize, "keeping the images with the filters' margins"
        )
        self._layout = layout
        self._regularizer = pack_regularizer(regularizer, layout.dtype)
        self._lists = create_code_lists(layout)
        self._min_peak_ratio = 1.0
        if regularizer.quadratic is not None:
            curvature = float(np.median(operator.get_atoms(layout).squared_norms))
            self._min_peak_ratio = _SPREAD_PEAK_RATIO if regularizer.quadratic.is_strong(curvature) else 1.0
        self._fourier_scan = (
            FourierScan(layout, blocking, self._min_peak_ratio)
            if blocking and operator.prefers_fourier_scan(shapes)
            else None
        )

        buffers = layout.allocate_buffers(2 if weights is None else 3)
        self._weighted_target = buffers[0]
        self._weighted_shift: Array | None = None
        layout.copy_images(images, self._weighted_target)
        weight_buffer = buffers[0, :0] if weights is None else buffers[2]
        if weights is not None:
            layout.copy_images(weights, weight_buffer)
            apply_ufunc(np.multiply, self._weighted_target, weight_buffer, self._weighted_target)
        apply_ufunc(np.positive, self._weighted_target, buffers[1])
        self._residual = ResidualBuffer(layout.tiles, layout.neighbors, layout.wrap, buffers[1], weight_buffer)

        self.tile_count = len(layout.tiles)
        self._statistics = np.zeros(self.tile_count, TILE_STATISTICS)
        self._all_tiles, self._is_stale, self._is_pending, self._has_violation = np.ones((4, self.tile_count), bool)
        self._sweep_counts = np.zeros(self.tile_count, np.uint8)
        self._scan_tiles: Callable[..., CodeLists] | None = None
        self.set_operator(operator)

    def _resolve_batch(self, batch: Array | None) -> Array:
        return self._all_tiles if batch is None else batch

    def partition_tiles(self, batch_count: int, image_offsets: Sequence[int]) -> list[Array]:
        image_indices = self._layout.tiles["image_index"]
        indices_in_image = np.arange(self.tile_count) - self._layout.index.first_tiles[image_indices]
        batch_indices = (np.array(image_offsets)[image_indices] + indices_in_image) % batch_count
        return [batch_indices == batch_index for batch_index in range(batch_count)]

    def estimate_break_even_density(self, epoch_count: int) -> float:
        code_cost = estimate_sweep_cost(self._operator.get_atoms(self._layout), 1, epoch_count)
        if self._fourier_scan is not None:
            return self._fourier_scan.blocking.pixel_cost / code_cost
        return self._operator.get_scan_plan(self._layout).pixel_cost / code_cost

    def _bind_scan(self) -> Callable[..., CodeLists]:
        """The scan with the current filters."""
        if self._fourier_scan is None:
            return partial(scan_tiles, self._operator.get_scan_plan(self._layout))
        return partial(self._fourier_scan.scan_tiles, self._operator.get_fourier_filters(self._fourier_scan.blocking))

    def _scan_pending_tiles(self, is_pending: Array, pixel_count: int, *, correlates: bool) -> None:
        # The sums do not depend on the filters, which need no packing then.
        if correlates or self._scan_tiles is None:
            self._scan_tiles = self._bind_scan()
        self._lists = self._scan_tiles(
            self._residual,
            self._weighted_target,
            self._lists,
            self._regularizer,
            self._statistics,
            is_pending,
            pixel_count,
            correlates=correlates,
        )

    def scan_residual(self, schedule: Array, batch: Array | None = None) -> None:
        batch = self._resolve_batch(batch)
        pixel_count = select_scan_tiles(
            self._layout.tiles, self._statistics, schedule, batch, self._is_stale, self._is_pending
        )
        self._scan_pending_tiles(self._is_pending, pixel_count, correlates=True)

    def measure_residual(self, batch: Array | None = None) -> None:
        batch = self._resolve_batch(batch)
        pixel_count = self._layout.pixel_count * int(np.count_nonzero(batch)) // self.tile_count
        self._scan_pending_tiles(batch, pixel_count, correlates=False)

    def sweep_codes(self, schedule: Array, batch: Array | None = None) -> None:
        step_count, max_length = select_sweep_tiles(
            self._layout.tiles,
            self._layout.neighbors,
            self._lists.lengths,
            self._statistics,
            schedule,
            self._resolve_batch(batch),
            self._sweep_counts,
            self._has_violation,
            self._is_stale,
        )
        if step_count:
            plan = SweepPlan(schedule, self._sweep_counts, self._has_violation, self._regularizer.ridge or 0.0)
            self._run_sweeps(plan, step_count, max_length)

    def _run_sweeps(self, plan: SweepPlan, step_count: int, max_length: int) -> None:
        atoms = self._operator.get_atoms(self._layout)
        sweep_tiles(self._residual, atoms, self._lists, self._regularizer, plan, step_count, max_length)

    def get_statistics(self) -> Array:
        image_statistics = np.zeros(len(self._layout.shapes), IMAGE_STATISTICS)
        sum_tile_statistics(self._layout.tiles, self._lists.lengths, self._statistics, image_statistics)
        return image_statistics

    def set_operator(self, operator: ConvolutionOperator) -> None:
        assert isinstance(operator, CpuOperator)
        self._operator = operator
        self._is_stale.fill(True)

    def set_target(self, images: Array | Sequence[Array]) -> None:
        target = self._weighted_target
        residual = self._residual.values
        apply_ufunc(np.subtract, residual, target, residual)
        self._layout.copy_images(images, target)
        if len(self._residual.weights):
            apply_ufunc(np.multiply, target, self._residual.weights, target)
        apply_ufunc(np.add, residual, target, residual)
        self._is_stale.fill(True)

    def shift_target(self, fractions: Array, damping: float) -> Array:
        if self._weighted_shift is None:
            self._weighted_shift = self._layout.allocate_buffers(1)[0]
        return shift_tiles(self._layout, self._residual, self._weighted_shift, fractions, damping, self._is_stale)

    def recompute_residual(self) -> None:
        if self._weighted_shift is None:
            copy_array(self._weighted_target, self._residual.values)
        else:
            apply_ufunc(np.add, self._weighted_target, self._weighted_shift, self._residual.values)
        add_codes(self._residual, self._operator.get_atoms(self._layout), self._lists, -1.0, self._all_tiles)
        self._is_stale.fill(True)

    def update_residual(self, filter_change: Array, batch: Array | None = None) -> None:
        atoms = pack_atoms(filter_change, self._layout, has_squares=False)
        add_codes(self._residual, atoms, self._lists, -1.0, self._resolve_batch(batch))
        self._is_stale.fill(True)

    def compute_filter_gradient(self, batch: Array | None = None) -> FilterGradient:
        atoms = self._operator.get_atoms(self._layout)
        channel_shape = () if self._operator.channel_count is None else (self._operator.channel_count,)
        filter_shape = *channel_shape, *self._operator.size
        return compute_filter_gradient(self._residual, atoms, self._lists, self._resolve_batch(batch), filter_shape)

    def get_codes(self) -> SparseCodes:
        return export_codes(self._layout, self._lists)

    def set_codes(self, codes: SparseCodes) -> None:
        self._lists = import_codes(self._layout, codes)
        self._is_stale.fill(True)

    def shift_codes(self, is_dropped: Array, shifts: Array) -> None:
        volume_shifts = np.zeros((len(shifts), 3), np.int64)
        volume_shifts[:, -shifts.shape[1] :] = shifts
        shift_codes(self._layout.tiles, self._lists, is_dropped, volume_shifts)
        self._is_stale.fill(True)

    def get_residuals(self) -> list[Array]:
        return [self._layout.view_image(self._residual.values, index) for index in range(len(self._layout.shapes))]

    def set_residuals(self, residuals: Sequence[Array]) -> None:
        self._layout.copy_images(residuals, self._residual.values)
        self._is_stale.fill(True)
