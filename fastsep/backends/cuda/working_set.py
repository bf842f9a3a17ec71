"""The CUDA implementation of `WorkingSet`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cuda.compilation import Kernel
from fastsep.backends.cuda.filters import get_min_curvature, pack_filters
from fastsep.backends.cuda.kernels import code_lists, descent, gradient, scan
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE
from fastsep.backends.cuda.kernels.statistics import ImageTotals, reduce_statistics
from fastsep.backends.cuda.kernels.tile_correlation import CORRELATION_SHARED_COUNT, TILE_SIDE
from fastsep.backends.cuda.kernels.tiles import (
    CodeLists,
    ImageSchedule,
    Pixels,
    TileConstants,
    TileStatistics,
    get_patch_shape,
)
from fastsep.backends.cuda.operator import CudaOperator
from fastsep.backends.cuda.packed_regularizer import pack_regularizer
from fastsep.backends.cuda.runtime import Runtime, require_device_memory, upload_array
from fastsep.backends.cuda.tiled_layout import TiledLayout
from fastsep.backends.protocol import (
    IMAGE_STATISTICS,
    SCHEDULE,
    ConvolutionOperator,
    FilterGradient,
    SparseCodes,
    WeightedImages,
)
from fastsep.penalties.regularizer import Regularizer

assert ImageSchedule._fields == SCHEDULE.names

_FLOAT64 = np.dtype(float)
_INITIAL_CAPACITY = 3 * scan.MAX_NEW_CODES
_MAX_REDUCTION_THREADS = 512
_TILES_PER_REDUCTION_THREAD = 2
# Constants, since a grid that followed the GPU's size would make the rounding depend on it.
_GRADIENT_PART_COUNT = 1024
_GRADIENT_SHARED_BYTES = 24 << 10  # for the sums of a group of filters
_PARTS_PER_REDUCTION_WARP = 64
_INTEGER_SUM_CAPABILITY = 80


class CudaWorkingSet:
    """A batch is a device array of flags over the tiles."""

    def __init__(
        self,
        runtime: Runtime,
        layout: TiledLayout,
        operator: CudaOperator,
        data: WeightedImages,
        regularizer: Regularizer,
    ) -> None:
        xp = runtime.array_namespace
        dtype = operator.dtype
        self._runtime = runtime
        self._layout = layout
        self._dtype = dtype
        self._use_operator(operator)
        self.tile_count = layout.tile_count
        self._regularizer = regularizer
        self._has_weights = data.weights is not None
        value_count = 3 * int(layout.image_offsets[-1]) + 3 * _INITIAL_CAPACITY * self.tile_count
        require_device_memory(runtime, value_count * dtype.itemsize, "keeping the residual and the code lists")
        self._regularization = pack_regularizer(runtime, regularizer, dtype)
        self._constants = self._create_constants()

        target = self._concatenate_images(data.images)
        weights = target if data.weights is None else self._concatenate_images(data.weights)
        self._pixels = Pixels(target * weights if self._has_weights else target.copy(), target, weights)
        self._lists = self._allocate_lists(_INITIAL_CAPACITY, xp.zeros(self.tile_count, np.int32))
        self._max_list_length = 0  # an upper bound, which `get_statistics` makes exact
        sums = xp.zeros((3, self.tile_count), float)
        peaks, scan_lams = xp.zeros((2, self.tile_count), dtype)
        self._statistics = TileStatistics._make((*sums, peaks, scan_lams, xp.empty(self.tile_count, np.uint8)))
        self._mark_all_stale()
        self._progress = xp.empty(self.tile_count + 1, np.int32)
        self._totals_table = xp.empty((len(ImageTotals._fields), len(layout.shapes)), float)
        self._totals = ImageTotals(*self._totals_table)
        self._schedule = xp.empty((len(layout.shapes), len(ImageSchedule._fields)), dtype)
        self._schedule_dtype = np.dtype([(name, dtype) for name in ImageSchedule._fields])
        self._schedule_bytes = b""

    def _use_operator(self, operator: CudaOperator) -> None:
        self._operator = operator
        self._filters = operator.get_packed_filters()

    def _create_constants(self) -> TileConstants:
        has_l1_weights = self._regularizer.l1_weights is not None
        # Fixed point resolves correlations relative to lam, which suits neither float64 nor a smaller weighted lam.
        is_precise_enough = self._dtype == np.float32 and not has_l1_weights
        return TileConstants(
            self._operator.layout,
            *get_patch_shape(self._operator.layout),
            get_min_curvature(self._dtype),
            self._has_weights,
            has_l1_weights,
            self._regularizer.positive,
            uses_fixed_point=is_precise_enough and self._runtime.get_compute_capability() >= _INTEGER_SUM_CAPABILITY,
        )

    def _concatenate_images(self, images: Array | Sequence[Array]) -> Array:
        xp = self._runtime.array_namespace
        if isinstance(images, Sequence):
            images = xp.concatenate([image.ravel() for image in images])
        return xp.ascontiguousarray(images, self._dtype).ravel()

    def _allocate_lists(self, capacity: int, counts: Array) -> CodeLists:
        xp = self._runtime.array_namespace
        shape = self.tile_count, capacity
        return CodeLists(
            capacity, counts, xp.empty(shape, np.int32), xp.empty(shape, self._dtype), xp.empty(shape, self._dtype)
        )

    def _reserve_slots(self, slot_count: int) -> None:
        """Make that many slots free in every list, so that no kernel ever drops a code."""
        old = self._lists
        if self._max_list_length + slot_count > old.capacity:
            self._compute_totals()
        if self._max_list_length + slot_count > old.capacity:
            self._lists = self._allocate_lists(2 * old.capacity, old.counts)
            self._lists.keys[:, : old.capacity] = old.keys
            self._lists.values[:, : old.capacity] = old.values
            self._lists.changes[:, : old.capacity] = old.changes
        self._max_list_length += slot_count

    def _mark_all_stale(self) -> None:
        self._runtime.fill_bytes(self._statistics.is_stale, 1)

    def _upload_schedule(self, schedule: Array) -> Array:
        records = schedule.astype(self._schedule_dtype)
        if (schedule_bytes := records.tobytes()) != self._schedule_bytes:
            self._runtime.copy_to_device(records, self._schedule)
            self._schedule_bytes = schedule_bytes
        return self._schedule

    def _launch_on_tiles(
        self, function: Callable[..., None], block_count: int, shared_count: int, batch: Array | None, *arguments: Any
    ) -> None:
        kernel = Kernel(function, self._constants, self._dtype, WARP_SIZE, shared_count)
        is_in_batch = self._layout.all_tiles if batch is None else batch
        self._runtime.launch_kernel(kernel, block_count, self._layout.tiling, is_in_batch, *arguments)

    def _visit_tiles(
        self, function: Callable[..., None], sweep_count: int, batch: Array | None, *arguments: Any
    ) -> None:
        """Launch a kernel that changes the residual, in the order of `kernels.tile_order`."""
        self._runtime.fill_bytes(self._progress, 0)
        shared_count = self._constants.patch_pitch * self._constants.patch_rows * (1 + self._has_weights)
        state = self._progress, self._pixels, self._lists, self._statistics
        self._launch_on_tiles(function, sweep_count * self.tile_count, shared_count, batch, *state, *arguments)

    def _launch_on_lists(self, function: Callable[..., None], *arguments: Any) -> None:
        self._runtime.launch_kernel(Kernel(function, (), self._dtype, WARP_SIZE), self.tile_count, *arguments)

    def partition_tiles(self, batch_count: int, image_offsets: Sequence[int]) -> list[Array]:
        first_indices = np.array(image_offsets) - self._layout.first_tiles[:-1]
        batch_indices = (np.repeat(first_indices, self._layout.tile_counts) + np.arange(self.tile_count)) % batch_count
        return list(upload_array(self._runtime, batch_indices == np.arange(batch_count)[:, None], np.uint8))

    def estimate_break_even_density(self, epoch_count: int) -> float:
        """Zero, for two sweeps an iteration: a sweep takes as long as the steps of its fullest tiles."""
        return 0.0

    def scan_residual(self, schedule: Array, batch: Array | None = None) -> None:
        self._reserve_slots(scan.MAX_NEW_CODES)
        state = self._pixels, self._lists, self._regularization, self._statistics, self._upload_schedule(schedule)
        filters = self._filters, self._operator.filter_count
        self._launch_on_tiles(scan.scan_tiles, self.tile_count, CORRELATION_SHARED_COUNT, batch, *state, *filters)

    def measure_residual(self, batch: Array | None = None) -> None:
        state = self._pixels, self._lists, self._regularization, self._statistics
        self._launch_on_tiles(scan.measure_tiles, self.tile_count, 0, batch, *state)

    def sweep_codes(self, schedule: Array, batch: Array | None = None) -> None:
        if sweep_count := int(schedule["sweep_count"].max()):
            filters = self._filters, self._operator.max_filter_norm
            self._visit_tiles(
                descent.sweep_tiles, sweep_count, batch, *filters, self._regularization, self._upload_schedule(schedule)
            )

    def _compute_totals(self) -> ImageTotals:
        tile_count = int(self._layout.tile_counts.max())
        thread_count = min(round_up(-(-tile_count // _TILES_PER_REDUCTION_THREAD), WARP_SIZE), _MAX_REDUCTION_THREADS)
        self._runtime.launch_kernel(
            Kernel(reduce_statistics, (), _FLOAT64, thread_count, WARP_SIZE),
            len(self._layout.shapes),
            self._layout.device_first_tiles,
            self._lists.counts,
            self._statistics,
            self._totals,
        )
        totals = ImageTotals(*self._runtime.copy_to_host(self._totals_table))
        self._max_list_length = int(totals.max_listed_count.max())
        return totals

    def get_statistics(self) -> Array:
        statistics = np.empty(len(self._layout.shapes), IMAGE_STATISTICS)
        statistics["pixel_count"] = self._layout.pixel_counts
        totals = self._compute_totals()
        for name in "squared_residual", "residual_dot_target", "penalty_value", "peak_correlation", "listed_count":
            statistics[name] = getattr(totals, name)
        return statistics

    def set_operator(self, operator: ConvolutionOperator) -> None:
        assert isinstance(operator, CudaOperator)
        has_same_layout = operator.layout == self._operator.layout
        self._use_operator(operator)
        if not has_same_layout:
            self._constants = self._create_constants()
        self._mark_all_stale()

    def set_target(self, images: Array | Sequence[Array]) -> None:
        residual, old_target, weights = self._pixels
        target = self._concatenate_images(images).copy()  # the caller may reuse its array for the next target
        residual += (target - old_target) * (weights if self._has_weights else 1)
        self._pixels = Pixels(residual, target, weights)
        self._mark_all_stale()

    def recompute_residual(self) -> None:
        residual, target, weights = self._pixels
        self._runtime.array_namespace.multiply(target, weights if self._has_weights else 1, out=residual)
        self._visit_tiles(descent.subtract_codes, 1, None, self._filters)
        self._mark_all_stale()

    def update_residual(self, filter_change: Array, batch: Array | None = None) -> None:
        packed_change = pack_filters(self._operator.layout, filter_change.astype(self._dtype, copy=False))
        self._visit_tiles(descent.subtract_codes, 1, batch, upload_array(self._runtime, packed_change))

    def compute_filter_gradient(self, batch: Array | None = None) -> FilterGradient:
        xp = self._runtime.array_namespace
        filter_count = self._operator.filter_count
        row_length = self._operator.layout.slot_count * WARP_SIZE + 1
        group_count = -(-filter_count * row_length * self._dtype.itemsize // _GRADIENT_SHARED_BYTES)
        part_count = min(-(-_GRADIENT_PART_COUNT // group_count), self.tile_count)
        grid = gradient.GradientGrid(filter_count, -(-filter_count // group_count), part_count)
        shared_count = self._constants.patch_pitch * self._constants.patch_rows + grid.group_size * row_length
        partial_sums = xp.empty((part_count, filter_count, row_length), self._dtype)
        block_count = part_count * -(-filter_count // grid.group_size)
        state = self._pixels, self._lists, grid, partial_sums
        self._launch_on_tiles(gradient.sum_filter_gradient, block_count, shared_count, batch, *state)

        totals = xp.empty((filter_count, row_length), float)
        thread_count = -(-part_count // _PARTS_PER_REDUCTION_WARP) * WARP_SIZE
        kernel = Kernel(gradient.reduce_parts, (), _FLOAT64, thread_count, thread_count)
        self._runtime.launch_kernel(kernel, -(-totals.size // WARP_SIZE), partial_sums, part_count, totals.size, totals)
        rows = self._runtime.copy_to_host(totals)
        size = self._operator.size
        return FilterGradient(rows[:, : math.prod(size)].reshape(filter_count, *size), rows[:, -1])

    def get_codes(self) -> SparseCodes:
        xp = self._runtime.array_namespace
        nonzero_counts = xp.empty(self.tile_count, np.int64)
        self._launch_on_lists(code_lists.count_nonzero_codes, self._lists, nonzero_counts)
        ends = xp.cumsum(nonzero_counts)
        count = int(ends[-1])
        codes = SparseCodes(xp.empty(count, np.int32), xp.empty(count, np.int64), xp.empty(count, self._dtype))
        self._launch_on_lists(code_lists.export_codes, self._layout.tiling, self._lists, ends, codes)
        return codes

    def set_codes(self, codes: SparseCodes) -> None:
        xp = self._runtime.array_namespace
        filters, positions, values = codes
        tile_indices, keys = self._layout.locate_codes(filters, positions)
        order = xp.argsort(tile_indices, kind="stable")
        tile_indices = tile_indices[order]
        starts = xp.searchsorted(tile_indices, xp.arange(self.tile_count + 1))
        counts = xp.diff(starts).astype(np.int32)
        self._max_list_length = int(counts.max())
        capacity = max(round_up(self._max_list_length, scan.MAX_NEW_CODES) + scan.MAX_NEW_CODES, _INITIAL_CAPACITY)
        self._lists = self._allocate_lists(capacity, counts)
        slots = tile_indices, xp.arange(len(order)) - starts[tile_indices]
        self._lists.keys[slots] = keys[order]
        self._lists.values[slots] = values[order]
        self._lists.changes.fill(0)
        self._mark_all_stale()

    def shift_codes(self, is_dropped: Array, shifts: Array) -> None:
        plane_shifts = np.zeros((2, len(shifts)), np.int64)
        plane_shifts[-shifts.shape[1] :] = shifts.T
        plane_shifts[:, is_dropped] = TILE_SIDE  # moves every code out of its tile
        device_shifts = upload_array(self._runtime, plane_shifts)
        self._launch_on_lists(code_lists.shift_codes, self._layout.tiling, self._lists, *device_shifts)
        self._mark_all_stale()

    def get_residuals(self) -> list[Array]:
        parts = self._runtime.array_namespace.split(self._pixels.residual, self._layout.image_offsets[1:-1].tolist())
        return [part.reshape(shape) for part, shape in zip(parts, self._layout.shapes, strict=True)]

    def set_residuals(self, residuals: Sequence[Array]) -> None:
        self._pixels.residual[...] = self._concatenate_images(residuals)
        self._mark_all_stale()
