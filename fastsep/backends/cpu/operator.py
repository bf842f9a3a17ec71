"""The convolution operator of one bank, which packs its filters for each kernel on first use."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cpu.convolution.cascade import Cascades
from fastsep.backends.cpu.convolution.microkernel import PackedFilters
from fastsep.backends.cpu.convolution.packing import pack_for_synthesis
from fastsep.backends.cpu.convolution.planner import Planner, estimate_density
from fastsep.backends.cpu.convolution.synthesis import synthesize_maps
from fastsep.backends.cpu.proximal.packed_regularizer import pack_regularizer
from fastsep.backends.cpu.proximal.proximal_step import apply_proximal_step
from fastsep.backends.cpu.runtime.buffers import pad_rows
from fastsep.backends.cpu.transforms.fft import compute_power_spectrum
from fastsep.backends.cpu.working_set.atoms import Atoms, ResidualBuffer, pack_atoms
from fastsep.backends.cpu.working_set.block_correlation import Blocking, compute_pair_spectra
from fastsep.backends.cpu.working_set.code_lists import import_codes
from fastsep.backends.cpu.working_set.fourier_scan import FourierFilters, is_fourier_scan_faster, select_scan_blocking
from fastsep.backends.cpu.working_set.scan import ScanPlan, plan_scan
from fastsep.backends.cpu.working_set.sparse_synthesis import add_codes
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout, get_tiled_layout
from fastsep.backends.filter_structure import DenseFilters, FilterStructure, MixedFilters, SeparableFilters
from fastsep.backends.protocol import (
    DenseMaps,
    FilteringJob,
    PlannedFiltering,
    PlannedSynthesis,
    ProximalStep,
    SparseCodes,
    StepStatistics,
    create_full_job,
)
from fastsep.penalties.regularizer import Regularizer

# Up to this density of non-zeros, a mixed bank adds its atoms whole.
_SPARSE_DENSITY = 0.02


class CpuOperator:
    """Implements `PlanningOperator`."""

    def __init__(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> None:
        self.size = size
        self.dtype = dtype
        self.channel_count = filters.channel_count
        self.filters = filters
        self._planner = Planner(filters, size, dtype)
        # Only the last is kept, so that a bank's memory does not grow with the shapes that it has met.
        self._last_atoms: tuple[list[Shape], Atoms] | None = None
        self._last_scan_plan: tuple[Shape, ScanPlan] | None = None
        self._last_fourier_filters: tuple[Blocking, FourierFilters] | None = None
        self._power_spectra: ByteBoundedCache[Shape, Array] = ByteBoundedCache(max_bytes=1 << 23, max_entries=1)

    @property
    def _packed_filters(self) -> PackedFilters:
        return self._planner.get_packed_filters(flip_filters=False)

    @cached_property
    def _cascades(self) -> Cascades:
        return pack_for_synthesis(self.filters, self.dtype)

    @cached_property
    def _padded_taps(self) -> Array:
        taps = self.filters.to_dense(self.dtype)
        return pad_rows(taps).reshape(len(taps), -1)

    @cached_property
    def _basis_operator(self) -> CpuOperator:
        assert isinstance(self.filters, MixedFilters)
        return CpuOperator(self.filters.basis, self.size, self.dtype)

    @cached_property
    def _channel_operators(self) -> list[CpuOperator]:
        assert isinstance(self.filters, DenseFilters | SeparableFilters | MixedFilters)
        channels = range(self.channel_count or 0)
        return [CpuOperator(self.filters.select_channel(channel), self.size, self.dtype) for channel in channels]

    @cached_property
    def scan_blocking(self) -> Blocking | None:
        """The blocks in which overlap-save scans a large image faster than the direct method does."""
        if len(self.size) != 2:
            return None
        return select_scan_blocking(self._packed_filters, self.channel_count or 1, self.dtype)

    def prefers_fourier_scan(self, shapes: Sequence[Shape]) -> bool:
        blocking = self.scan_blocking
        return blocking is not None and is_fourier_scan_faster(blocking, self._packed_filters, shapes, self.dtype)

    def get_fourier_filters(self, blocking: Blocking) -> FourierFilters:
        cached = self._last_fourier_filters
        if cached is None or cached[0] != blocking:
            taps = self.filters.to_dense(self.dtype).reshape(-1, self.channel_count or 1, *self.size)
            cached = (
                blocking,
                FourierFilters(len(taps), as_volume(self.size), compute_pair_spectra(taps, blocking.length)),
            )
            self._last_fourier_filters = cached
        return cached[1]

    def get_atoms(self, layout: TiledLayout) -> Atoms:
        cached = self._last_atoms
        if cached is None or cached[0] != layout.foldings:
            cached = layout.foldings, pack_atoms(self.filters.to_dense(self.dtype), layout)
            self._last_atoms = cached
        return cached[1]

    def get_scan_plan(self, layout: TiledLayout) -> ScanPlan:
        cached = self._last_scan_plan
        if cached is None or cached[0] != layout.max_tile_shape:
            cached = layout.max_tile_shape, plan_scan(layout, self._packed_filters)
            self._last_scan_plan = cached
        return cached[1]

    def correlate_images(self, stack: Array, mode: str, out: Array, *, flip_filters: bool) -> None:
        stack_shape = (len(stack), *stack.shape[-len(self.size) :])
        self._planner.correlate_groups(create_full_job(stack_shape, mode, flip_filters), stack, out)

    def plan_filtering(self, job: FilteringJob) -> PlannedFiltering:
        return self._planner.plan_filtering(job)

    def plan_synthesis(self, maps: Array, mode: str, method: str) -> PlannedSynthesis:
        job = create_full_job(maps.shape[1:], mode, flip_filters=True, method=method)
        return self._planner.plan_synthesis(job, maps, lambda: self.synthesize_maps(maps, mode))

    def synthesize_maps(self, maps: Array, mode: str) -> Array:
        if self.channel_count is not None:
            channels = [operator.synthesize_maps(maps, mode) for operator in self._channel_operators]
            return np.stack(channels, axis=-1 - len(self.size))
        if maps.ndim > len(self.size) + 1 and len(self.size) != 2:  # only a stack of images runs as one volume
            images = [self.synthesize_maps(image_maps, mode) for image_maps in maps.swapaxes(0, 1)]
            return np.stack(images) if len(images) > 1 else images[0][None]
        # Mixing sparse maps would fill them in.
        if isinstance(self.filters, MixedFilters) and estimate_density(maps) >= _SPARSE_DENSITY:
            mixing_matrix = self.filters.mixing_matrix.T.astype(self.dtype)
            with limit_blas_threads():
                basis_maps = np.tensordot(mixing_matrix, maps.astype(self.dtype, copy=False), 1)
            return self._basis_operator.synthesize_maps(basis_maps, mode)
        return synthesize_maps(maps, self._cascades, self._padded_taps, mode)

    def synthesize_codes(self, codes: SparseCodes, stack_shape: Shape, boundary: str) -> Array:
        layout = get_tiled_layout(
            (stack_shape[1:],) * stack_shape[0], self.size, boundary == "wrap", self.dtype, self.channel_count
        )
        (values,) = layout.allocate_buffers(1)
        buffer = ResidualBuffer(layout.tiles, layout.neighbors, layout.wrap, values, values[:0])
        add_codes(buffer, self.get_atoms(layout), import_codes(layout, codes), 1.0, np.ones(len(layout.tiles), bool))
        return layout.view_stack(values)

    def apply_proximal_step(
        self,
        image: Array,
        boundary: str,
        maps: DenseMaps | None,
        step: ProximalStep,
        regularizer: Regularizer,
        support: Shape,
    ) -> StepStatistics:
        packed_regularizer = pack_regularizer(regularizer, self.dtype)
        return apply_proximal_step(image, self._packed_filters, boundary, maps, step, packed_regularizer, support)

    def compute_power_spectrum(self, grid_shape: Shape) -> Array:
        return self._power_spectra.get_or_create(
            grid_shape,
            lambda: compute_power_spectrum(self.filters.to_dense(self.dtype).reshape(-1, *self.size), grid_shape),
        )
