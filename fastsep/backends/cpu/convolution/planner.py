"""Chooses among the methods of filtering and of synthesis, by their estimated seconds."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.cpu.convolution import cost_model
from fastsep.backends.cpu.convolution.blocking import estimate_min_fft_seconds
from fastsep.backends.cpu.convolution.correlate import correlate_volume
from fastsep.backends.cpu.convolution.fourier import FourierFilters
from fastsep.backends.cpu.convolution.geometry import Geometry, create_geometry, merge_images
from fastsep.backends.cpu.convolution.microkernel import PackedFilters
from fastsep.backends.cpu.convolution.packing import pack_for_correlation
from fastsep.backends.cpu.convolution.staged import correlate_stages
from fastsep.backends.cpu.convolution.staged_plan import StagedPlan, plan_stages
from fastsep.backends.cpu.convolution.stencil import correlate_stencil, is_stencil, plan_stencil
from fastsep.backends.cpu.linalg.reductions import is_all_finite
from fastsep.backends.filter_structure import ChainFilters, FilterStructure, MixedFilters, SeparableFilters
from fastsep.backends.protocol import FilteringJob, PlannedFiltering, PlannedSynthesis

_SAMPLE_SIZE = 2048


def estimate_density(maps: Array) -> float:
    """The fraction of non-zeros in a sample."""
    sample = maps.flat[:: maps.size // _SAMPLE_SIZE | 1]
    return int(np.count_nonzero(sample)) / len(sample)


def _filter_volumes(
    filter_volume: Callable[[Array, Array, int], None], geometry: Geometry, stack: Array, out: Array
) -> None:
    """Call `filter_volume(volume, flat_output, map_stride)` for each volume of the `geometry`."""
    output_length = math.prod(geometry.output_shape)
    for index, volume in enumerate([stack] if geometry.image_count == 1 else stack):
        filter_volume(volume, out.reshape(-1)[index * output_length :], geometry.output_count)


class _ExpandedFilters:
    """Hides a structure that is slower than its dense filters, as at a high rank. It expands them only on request."""

    def __init__(self, filters: FilterStructure) -> None:
        self.filter_count = filters.filter_count
        self.channel_count = filters.channel_count
        self.to_dense = filters.to_dense


class Planner:
    """For one bank in one dtype. Planning packs no filters; a plan does on its first run."""

    def __init__(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> None:
        self._filters = filters
        self._size = size
        self._dtype = dtype
        self._packed_filters: dict[bool, PackedFilters] = {}
        self._synthesis_estimates: ByteBoundedCache[FilteringJob, tuple[float, float]] = ByteBoundedCache(0, 4)

    @cached_property
    def _fourier(self) -> FourierFilters:
        return FourierFilters(self._filters, self._size, self._dtype)

    def get_packed_filters(self, *, flip_filters: bool) -> PackedFilters:
        if flip_filters not in self._packed_filters:
            self._packed_filters[flip_filters] = pack_for_correlation(self._filters, self._dtype, flip_filters)
        return self._packed_filters[flip_filters]

    def _get_volume_geometry(self, job: FilteringJob) -> Geometry:
        geometry = create_geometry(job, self._size)
        return merge_images(geometry) if self._filters.channel_count is None else geometry

    def correlate_groups(self, job: FilteringJob, stack: Array, out: Array) -> None:
        """The direct method for four filters at a time, which has no stride."""
        filters = self.get_packed_filters(flip_filters=job.flip_filters)
        geometry = self._get_volume_geometry(job)

        def filter_volume(volume: Array, output: Array, map_stride: int) -> None:
            correlate_volume(volume, geometry, filters, output, map_stride)

        _filter_volumes(filter_volume, geometry, stack, out)

    def _plan_groups(self, job: FilteringJob) -> PlannedFiltering:
        seconds = cost_model.estimate_grouped_seconds(self._filters, self._get_volume_geometry(job), self._dtype)
        return PlannedFiltering(seconds, partial(self.correlate_groups, job))

    def _plan_subsampling(self, job: FilteringJob) -> PlannedFiltering:
        """For chains, whose early kernels are needed at every position."""
        full_shape = tuple((count - 1) * step + 1 for count, step in zip(job.output_shape, job.stride, strict=True))
        full_plan = self._plan_groups(job._replace(output_shape=full_shape, stride=(1,) * len(full_shape)))

        def run_filtering(stack: Array, out: Array) -> None:
            maps = np.empty((*out.shape[:2], *full_shape), self._dtype)
            full_plan.run(stack, maps)
            out[...] = maps[tuple(slice(None, None, step) for step in (1, 1, *job.stride))]

        return PlannedFiltering(full_plan.seconds, run_filtering)

    def _plan_stages(self, filters: FilterStructure, job: FilteringJob) -> PlannedFiltering:
        geometry = self._get_volume_geometry(job)

        @cache
        def get_staged_plan() -> StagedPlan:
            return plan_stages(filters, geometry, self._dtype, job.flip_filters)

        def filter_volume(volume: Array, output: Array, map_stride: int) -> None:
            correlate_stages(volume, get_staged_plan(), output, map_stride)

        seconds = cost_model.estimate_staged_seconds(filters, geometry, self._dtype)
        return PlannedFiltering(seconds, partial(_filter_volumes, filter_volume, geometry))

    def _plan_stencil(self, job: FilteringJob) -> PlannedFiltering:
        geometry = self._get_volume_geometry(job)
        taps = self._filters.to_dense(self._dtype)
        plan = plan_stencil(np.flip(taps, (-2, -1)) if job.flip_filters else taps, geometry)
        seconds = cost_model.estimate_stencil_seconds(len(taps), geometry, self._dtype)
        return PlannedFiltering(seconds, partial(correlate_stencil, plan), checks_finite=True)

    def _plan_direct(self, job: FilteringJob) -> PlannedFiltering:
        plans = [self._plan_stages(self._filters, job)]
        if isinstance(self._filters, SeparableFilters | MixedFilters):
            plans.append(self._plan_stages(_ExpandedFilters(self._filters), job))
        if self._filters.channel_count is None and is_stencil(self._get_volume_geometry(job), self._dtype):
            plans.append(self._plan_stencil(job))
        if max(job.stride) == 1:
            plans.append(self._plan_groups(job))
        elif isinstance(self._filters, ChainFilters):
            plans.append(self._plan_subsampling(job))
        return min(plans, key=lambda plan: plan.seconds)

    def _estimate_fft_seconds(self, geometry: Geometry, max_seconds: float, *, is_synthesis: bool) -> float:
        """Infinity, if a bound shows that the estimate exceeds `max_seconds`."""
        channel_count = self._filters.channel_count or 1
        if estimate_min_fft_seconds(geometry, channel_count, self._filters.filter_count, self._dtype) > max_seconds:
            return math.inf
        return self._fourier.select_blocking(geometry, is_synthesis=is_synthesis).seconds

    def plan_filtering(self, job: FilteringJob) -> PlannedFiltering:
        direct_plan = self._plan_direct(job)
        if job.method == "direct":
            return direct_plan
        geometry = create_geometry(job, self._size)
        max_seconds = math.inf if job.method == "fft" else direct_plan.seconds
        seconds = self._estimate_fft_seconds(geometry, max_seconds, is_synthesis=False)

        def run_filtering(stack: Array, out: Array) -> None:
            flip = job.flip_filters
            if not self._fourier.correlate(stack, out, geometry, max_seconds, flip=flip, is_synthesis=False):
                direct_plan.run(stack, out)

        run_complex = partial(self._fourier.correlate_complex, geometry=geometry, flip=job.flip_filters)
        return (
            PlannedFiltering(seconds, run_filtering, run_complex=run_complex) if seconds < max_seconds else direct_plan
        )

    def _estimate_synthesis(self, job: FilteringJob) -> tuple[float, float]:
        """The seconds of the direct method for dense maps, and of the FFT."""
        geometry = create_geometry(job, self._size)
        direct_seconds = cost_model.estimate_synthesis_seconds(self._filters, geometry, self._dtype, 1.0)
        max_seconds = {"auto": direct_seconds, "direct": 0.0, "fft": math.inf}[job.method]
        return direct_seconds, self._estimate_fft_seconds(geometry, max_seconds, is_synthesis=True)

    def plan_synthesis(self, job: FilteringJob, maps: Array, run_direct: Callable[[], Array]) -> PlannedSynthesis:
        direct_seconds, seconds = self._synthesis_estimates.get_or_create(job, partial(self._estimate_synthesis, job))
        if job.method != "fft" and direct_seconds <= seconds:  # zeros would only favour it more
            return PlannedSynthesis(direct_seconds, run_direct)
        geometry = create_geometry(job, self._size)
        density = estimate_density(maps)
        direct_seconds = cost_model.estimate_synthesis_seconds(self._filters, geometry, self._dtype, density)
        max_seconds = math.inf if job.method == "fft" else direct_seconds

        def run_synthesis() -> Array:
            channel_shape = () if self._filters.channel_count is None else (self._filters.channel_count,)
            stack = np.empty((geometry.image_count, *channel_shape, *job.output_shape), self._dtype)
            source = np.ascontiguousarray(maps, self._dtype)
            if not is_all_finite(source):
                stack[...] = np.nan
            elif not self._fourier.correlate(source, stack, geometry, max_seconds, flip=True, is_synthesis=True):
                return run_direct()
            return stack

        return (
            PlannedSynthesis(seconds, run_synthesis)
            if seconds < max_seconds
            else PlannedSynthesis(direct_seconds, run_direct)
        )
