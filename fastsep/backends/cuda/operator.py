"""The CUDA implementation of `ConvolutionOperator`: it chooses a kernel for the filters, and sizes its grid."""

import math
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.periodic import compute_autocorrelation, wrap_filters
from fastsep.backends.common.shapes import as_volume, round_up
from fastsep.backends.cuda.compilation import MAX_SHARED_BYTES, Kernel
from fastsep.backends.cuda.filters import create_filter_layout, pack_filters
from fastsep.backends.cuda.kernels import convolution
from fastsep.backends.cuda.kernels.convolution import (
    MAX_STRIP_FILTER_SIDE,
    STRIP_WARP_COUNT,
    STRIP_WIDTH,
    Extent,
    Filtering,
    SortedCodes,
    StripConstants,
    StripGrid,
)
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE
from fastsep.backends.cuda.kernels.proximal_step import MapGeometry, ProximalConstants, shrink_maps
from fastsep.backends.cuda.kernels.tile_correlation import CORRELATION_SHARED_COUNT, MAX_TILE_FILTER_SIDE, TILE_SIDE
from fastsep.backends.cuda.packed_regularizer import pack_regularizer
from fastsep.backends.cuda.runtime import Runtime, upload_array
from fastsep.backends.filter_structure import FilterStructure, SeparableFilters
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep, SparseCodes, StepStatistics
from fastsep.penalties.regularizer import Regularizer

_PIXEL_THREAD_COUNT = 128
_MAX_STRIP_HEIGHT = 64
_STRIP_BLOCK_COUNT = 8192  # the filters are split into groups until there are about this many blocks
_PROXIMAL_BLOCK_COUNT = 4096
_PROXIMAL_VALUES_PER_BLOCK = 16 * WARP_SIZE
_SUMMED_STATISTIC_COUNT = StepStatistics._fields.index("peak_correlation")  # the others are maxima


class CudaOperator:
    def __init__(self, runtime: Runtime, filters: FilterStructure, size: Shape, dtype: np.dtype) -> None:
        if filters.channel_count is not None:
            raise NotImplementedError('device="cuda" takes no filters with channels; use device="cpu"')
        self.channel_count: int | None = None
        self.size = size
        self.dtype = dtype
        self._runtime = runtime
        self._taps = filters.to_dense(dtype)
        self._factors = filters.factors if isinstance(filters, SeparableFilters) and len(size) == 2 else ()
        self.filter_count = len(self._taps)
        self.layout = create_filter_layout(size, bool(self._factors))
        self._uploads: dict[bool, tuple[Hashable, Array]] = {}

    @cached_property
    def max_filter_norm(self) -> Any:
        rows = self._taps.reshape(self.filter_count, -1)
        return np.sqrt(np.vecdot(rows, rows).max())

    def get_packed_filters(self, *, flip_filters: bool = False) -> Array:
        """The rows of `layout`, on the device."""
        stream_key = self._runtime.get_stream_key()
        upload = self._uploads.get(flip_filters)
        if upload is None or upload[0] != stream_key:
            step = -1 if flip_filters else 1
            taps = self._taps.reshape(self.filter_count, -1)[:, ::step]
            rows = pack_filters(self.layout, taps, tuple(factor[:, ::step] for factor in self._factors))
            upload = self._uploads[flip_filters] = stream_key, upload_array(self._runtime, rows)
        return upload[1]

    def _describe_filtering(self, stack_shape: Shape, mode: str, *, flip_filters: bool) -> Filtering:
        origin = Extent(*((taps - flip_filters) // 2 for taps in as_volume(self.size)))
        if len(self.size) == 1:  # a stack of signals is one image, along whose height the filters have one tap
            stack_shape = (1, *stack_shape)
        return Filtering(self.filter_count, stack_shape[0], Extent(*as_volume(stack_shape[1:])), origin, MODES[mode])

    def _fits_side(self, max_side: int) -> bool:
        return len(self.size) < 3 and max(self.size) <= max_side

    def _launch_for_each_value(self, function: Callable[..., None], job: Filtering, *arrays: Any) -> None:
        """One thread for each value of the last array."""
        block_count = -(-arrays[-1].size // _PIXEL_THREAD_COUNT)
        kernel = Kernel(function, (), self.dtype, _PIXEL_THREAD_COUNT)
        self._runtime.launch_kernel(kernel, block_count, self.layout, job, *arrays)

    def _correlate_strips(self, job: Filtering, filters: Array, stack: Array, out: Any) -> None:
        pitch = round_up(STRIP_WIDTH + self.layout.width - 1, 4)
        halo_rows = self.layout.height - 1
        max_height = min(MAX_SHARED_BYTES // (pitch * self.dtype.itemsize) - halo_rows, _MAX_STRIP_HEIGHT)
        row_count = -(-job.shape.height // max_height)
        strip_height = -(-job.shape.height // row_count)
        column_count = -(-job.shape.width // STRIP_WIDTH)
        strip_count = job.image_count * row_count * column_count
        filters_per_warp = -(-self.filter_count // STRIP_WARP_COUNT)
        group_count = -(-filters_per_warp // -(-filters_per_warp * strip_count // _STRIP_BLOCK_COUNT))
        is_aligned = job.shape.width % 4 == 0 and self._runtime.get_address(out) % 16 == 0
        constants = StripConstants(self.layout, pitch, stores_vectors=is_aligned and self.dtype == np.float32)
        shared_count = (strip_height + halo_rows) * pitch
        kernel = Kernel(convolution.correlate_strips, constants, self.dtype, STRIP_WARP_COUNT * WARP_SIZE, shared_count)
        grid = StripGrid(strip_height, row_count, column_count, group_count)
        self._runtime.launch_kernel(kernel, strip_count * group_count, job, grid, filters, stack, out)

    def correlate_images(self, stack: Array, mode: str, out: Array, *, flip_filters: bool) -> None:
        stack = self._runtime.array_namespace.ascontiguousarray(stack, self.dtype)
        job = self._describe_filtering(stack.shape, mode, flip_filters=flip_filters)
        filters = self.get_packed_filters(flip_filters=flip_filters)
        # The kernel unrolls the loops over all taps that it multiplies.
        has_few_taps = self.layout.is_separable or len(self.size) == 1
        if self._fits_side(MAX_STRIP_FILTER_SIDE if has_few_taps else MAX_TILE_FILTER_SIDE):
            self._correlate_strips(job, filters, stack, out)
        else:
            self._launch_for_each_value(convolution.correlate_pixels, job, filters, stack, out)

    def synthesize_maps(self, maps: Array, mode: str) -> Array:
        xp = self._runtime.array_namespace
        maps = xp.ascontiguousarray(maps, self.dtype)
        stack: Array = xp.empty(maps.shape[1:], self.dtype)
        stack_shape = stack.shape if stack.ndim > len(self.size) else (1, *stack.shape)
        job = self._describe_filtering(stack_shape, mode, flip_filters=True)
        filters = self.get_packed_filters(flip_filters=True)
        if len(self.size) == 2 and self._fits_side(MAX_TILE_FILTER_SIDE):
            tile_count = job.image_count * -(-job.shape.height // TILE_SIDE) * -(-job.shape.width // TILE_SIDE)
            kernel = Kernel(convolution.synthesize_tiles, self.layout, self.dtype, WARP_SIZE, CORRELATION_SHARED_COUNT)
            self._runtime.launch_kernel(kernel, tile_count, job, filters, maps, stack)
        else:
            self._launch_for_each_value(convolution.synthesize_pixels, job, filters, maps, stack)
        return stack

    def synthesize_codes(self, codes: SparseCodes, stack_shape: Shape, boundary: str) -> Array:
        xp = self._runtime.array_namespace
        order = xp.argsort(codes.positions * self.filter_count + codes.filters)
        starts = xp.searchsorted(codes.positions[order], xp.arange(math.prod(stack_shape) + 1))
        sorted_codes = SortedCodes(starts, codes.filters[order], codes.values[order].astype(self.dtype, copy=False))
        stack: Array = xp.empty(stack_shape, self.dtype)
        job = self._describe_filtering(stack_shape, boundary, flip_filters=True)
        filters = self.get_packed_filters(flip_filters=True)
        self._launch_for_each_value(convolution.gather_codes, job, filters, sorted_codes, stack)
        return stack

    def compute_power_spectrum(self, grid_shape: Shape) -> Array:
        autocorrelation = wrap_filters(compute_autocorrelation(self._taps)[None], grid_shape)[0]
        spectrum = self._runtime.fft.rfftn(upload_array(self._runtime, autocorrelation))
        return self._runtime.array_namespace.maximum(spectrum.real, 0)

    def _cast_step(self, step: ProximalStep) -> Any:
        cast = self.dtype.type
        argument = Combination(*map(cast, step.argument))
        reference = Combination(*map(cast, step.reference))
        return ProximalStep._make(
            (argument, reference, cast(step.step_size), cast(step.peak_gain), int(step.stores_argument))
        )

    def apply_proximal_step(
        self,
        image: Array,
        boundary: str,
        maps: DenseMaps | None,
        step: ProximalStep,
        regularizer: Regularizer,
        support: Shape,
    ) -> StepStatistics:
        xp = self._runtime.array_namespace
        correlations = xp.empty((self.filter_count, 1, *image.shape), self.dtype)
        self.correlate_images(image[None], boundary, correlations, flip_filters=False)
        has_l1_weights = regularizer.l1_weights is not None
        constants = ProximalConstants(maps is not None, has_l1_weights, support != image.shape, regularizer.positive)
        block_count = min(-(-correlations.size // _PROXIMAL_VALUES_PER_BLOCK), _PROXIMAL_BLOCK_COUNT)
        block_statistics = xp.empty((len(StepStatistics._fields), block_count), float)
        self._runtime.launch_kernel(
            Kernel(shrink_maps, constants, self.dtype, WARP_SIZE),
            block_count,
            MapGeometry(correlations.size, Extent(*as_volume(image.shape)), Extent(*as_volume(support))),
            correlations,
            maps or DenseMaps(correlations, correlations, correlations),
            self._cast_step(step),
            pack_regularizer(self._runtime, regularizer, self.dtype),
            StepStatistics(*block_statistics),
        )
        rows = self._runtime.copy_to_host(block_statistics)
        sums = rows[:_SUMMED_STATISTIC_COUNT].sum(axis=1).tolist()
        return StepStatistics(*sums, *rows[_SUMMED_STATISTIC_COUNT:].max(axis=1).tolist())
