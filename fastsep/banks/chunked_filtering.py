"""`convolve` and `correlate` for array stores. Each chunk of the output is the valid part of a padded block."""

from __future__ import annotations  # `base` imports this module

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastsep import _checks, _stores
from fastsep._arrays import copy_gpu_array_to_host
from fastsep._axes import AxisLayout, ChannelAxis, ImageAxes, resize_spatial_axes
from fastsep._loading import LoadingGuard
from fastsep._regions import Region, convert_to_image_region, get_region_shape, spread_over_axes
from fastsep._types import Array
from fastsep.backends.common.boundary_modes import CONSTANT, MIRROR, MODES, NEAREST, REFLECT, WRAP
from fastsep.backends.common.workers import limit_kernel_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.protocol import FilteringJob
from fastsep.banks.filtering import FilteringOptions, check_maps_output, create_job, filter_image, get_result_dtype
from fastsep.banks.unknown_pixels import refuse_infinity

if TYPE_CHECKING:
    from fastsep.banks.base import Bank

_NUMPY_PAD_MODES: dict[int, Any] = {CONSTANT: "constant", REFLECT: "symmetric", MIRROR: "reflect", NEAREST: "edge"}
_MIN_CHUNK_LENGTH = 2  # in filter lengths


def needs_chunked_filtering(image: Any, out: Any, options: FilteringOptions) -> bool:
    """Without `out` or a stride, the result is in memory and is larger than the image, so chunks would save little."""
    if _stores.is_external_store(out) or (out is None and _stores.is_dask_array(image)):
        return True
    if not _stores.is_large_store(image):
        return False
    return bool(np.any(np.not_equal(options.stride, 1))) if out is None else not _stores.is_overwritten_by(image, out)


@dataclass(frozen=True)
class _ChunkFilter:
    """Regions are those of each output map. It is picklable, so Dask can run its methods."""

    bank: Bank
    axes: ImageAxes
    job: FilteringJob
    dtype: np.dtype
    device: str
    workers: int | None

    def _get_window(self, region: Region) -> Region:
        """The pixels on which the region's outputs depend; it may extend beyond the image."""
        window = list(region)
        spatial = zip(self.axes.maps.spatial_axes, self.bank.size, self.job.start, self.job.stride, strict=True)
        for axis, taps, first_output, stride in spatial:
            offset = first_output - (taps - self.job.flip_filters) // 2
            window[axis] = slice(offset + region[axis].start * stride, offset + (region[axis].stop - 1) * stride + taps)
        return convert_to_image_region(tuple(window), self.axes)

    def get_source_region(self, region: Region) -> Region:
        """The pixels to read: the window's, and those that the mode reflects into it."""
        window = self._get_window(region)
        if MODES[self.job.mode] == WRAP:
            return window
        return tuple(
            slice(max(min(part.start, 2 * length - 1 - part.stop), 0), min(max(part.stop, 1 - part.start), length))
            for part, length in zip(window, self.axes.image.shape, strict=True)
        )

    def load_source(self, image: Any, region: Region) -> Array:
        return _stores.load_block(_stores.slice_region(image, self.get_source_region(region)))

    def filter_block(self, block: Array, region: Region) -> Array:
        """The region's outputs, from the pixels at `get_source_region`."""
        block = _checks.as_image_array(block, "image")
        pairs = list(zip(self._get_window(region), self.get_source_region(region), strict=True))
        pad_widths = [(max(read.start - part.start, 0), max(part.stop - read.stop, 0)) for part, read in pairs]
        if np.any(pad_widths):
            block = np.pad(block, pad_widths, _NUMPY_PAD_MODES[MODES[self.job.mode]])
        starts = [max(part.start - read.start, 0) for part, read in pairs]
        window_shape = get_region_shape(self._get_window(region))
        block = block[*(slice(start, start + length) for start, length in zip(starts, window_shape, strict=True))]
        options = FilteringOptions("valid", self.job.stride, self.job.method, self.job.flip_filters)
        with limit_kernel_workers(self.workers), DeviceScope(self.device, block) as scope:
            maps = filter_image(self.bank, block, None, self.axes.image.stack_axes, options, scope)
        return maps.astype(self.dtype, copy=False)

    def split_output(self, out: Any, output_axes: AxisLayout) -> list[Region]:
        input_values_per_output = math.prod(self.job.stride) * (self.bank.n_channels or 1)
        min_lengths = [
            _MIN_CHUNK_LENGTH * taps // step for taps, step in zip(self.bank.size, self.job.stride, strict=True)
        ]
        leading_size = max(len(self.bank), input_values_per_output)
        return _stores.split_output(out, output_axes, spread_over_axes(min_lengths, output_axes), leading_size)


def _build_lazy_maps(chunk_filter: _ChunkFilter, image: Any, output_axes: AxisLayout) -> Any:
    with LoadingGuard():
        import dask
        import dask.array as da

    regions = chunk_filter.split_output(None, output_axes)
    filter_block = dask.delayed(chunk_filter.filter_block, traverse=False)
    blocks = []
    for region in regions:
        maps = filter_block(_stores.slice_region(image, chunk_filter.get_source_region(region)), region)
        blocks.append(da.from_delayed(maps, (len(chunk_filter.bank), *get_region_shape(region)), chunk_filter.dtype))
    return _stores.join_dask_blocks(blocks, regions)


def filter_in_chunks(
    bank: Bank,
    image: Any,
    out: Any,
    channel_axis: ChannelAxis,
    options: FilteringOptions,
    device: str,
    workers: int | None,
) -> Any:
    if _stores.is_array_store(image):
        dtype = _stores.get_store_working_dtype(_stores.check_real_store(image, "image"))
    else:
        image = _checks.as_image_array(copy_gpu_array_to_host(image), "image")
        dtype = _checks.get_working_dtype(image)
    dtype = get_result_dtype(bank, dtype)
    axes = bank.read_image_axes(image.shape, channel_axis)
    job = create_job(options, axes.maps.stack_shape, bank.size)
    output_axes = resize_spatial_axes(axes.maps, job.output_shape)
    if out is None and _stores.is_dask_array(image):  # Dask's own tasks occupy the cores
        return _build_lazy_maps(_ChunkFilter(bank, axes, job, dtype, device, workers or 1), image, output_axes)

    shape = (len(bank), *output_axes.shape)
    protects_output = out is not None and image.dtype.kind == "f"
    out = _stores.allocate_result(shape, dtype) if out is None else out
    with DeviceScope(device, out) as scope:
        output = check_maps_output(scope.import_output(out), shape, dtype)
        chunk_filter = _ChunkFilter(bank, axes, job, dtype, device, workers)
        regions = chunk_filter.split_output(output, output_axes)
        if protects_output:  # the first chunk is checked when it is filtered
            for region in regions[1:]:
                refuse_infinity(chunk_filter.load_source(image, region), np)
        for region in regions:
            block = chunk_filter.load_source(image, region)
            _stores.write_region(output, (slice(None), *region), chunk_filter.filter_block(block, region))
    return out
