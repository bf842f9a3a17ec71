"""The images of a chunked solve: their smooth part, the moments for the default lam, and blocks of what is coded."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks, _stores
from fastsep._axes import AxisLayout, ImageAxes, resize_axes
from fastsep._loading import load_module
from fastsep._regions import (
    Region,
    convert_to_image_region,
    dilate_region,
    get_region_shape,
    locate_region,
    spread_over_axes,
)
from fastsep._temporary_array import TemporaryArray
from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.backends.common.weighted_lowpass import compute_weighted_lowpass
from fastsep.banks.base import Bank
from fastsep.coding.chunked.layout import ChunkLayout, get_image_indices
from fastsep.coding.chunked.scheduler import Handle, Scheduler
from fastsep.coding.chunked.summary import StoreSummary, merge_summaries, stack_block, summarize_chunk
from fastsep.coding.default_lam import compute_moments, compute_robust_moments, select_moments
from fastsep.coding.recordings.baseline import find_baseline_extent
from fastsep.coding.recordings.detection_lam import compute_target_lam
from fastsep.coding.target import Target, split_recordings

# Of the low-pass filter's response, at which it is truncated:
_TRUNCATION_IN_EPSILONS = 8
_WEIGHTED_TRUNCATION = 1e-11  # inside a hole the smooth part is a quotient of two such tails
_MAX_SAMPLED_CHUNKS = 7
_MAX_CHUNK_SIZE = 5 << 20  # for the statistics, since the search for outliers holds a dozen arrays of float64
_MAX_WIDE_CHUNK_SIZE = 1 << 20  # with weights or in float64, where the halo is twice as wide


class PixelBlocks(NamedTuple):
    """Of one region, in the axes of the image."""

    image: Array
    weights: Array | None
    low: Array | None


def compute_lowpass_halo(smoothing_weight: float, truncation: float) -> int:
    """The Tikhonov filter's response falls by `r` a pixel, where `smoothing_weight * (r - 2 + 1 / r) = 1`."""
    return math.ceil(-math.log(truncation) / (2 * math.asinh(0.5 / math.sqrt(smoothing_weight))))


@dataclass(frozen=True)
class BlockReader:
    """Turns the blocks of an image's region into stacks. It is picklable, so its methods serve as tasks."""

    axes: AxisLayout
    smoothing_weight: float | None
    summary: StoreSummary
    baseline_channel_count: int | None  # as in `prepare_target`

    def _get_image_values(self, values: Array, region: Region) -> Array:
        """One of the summary's arrays, broadcastable to the region's stack."""
        return values[get_image_indices(self.axes, region)].reshape(-1, *(1,) * len(self.axes.spatial_axes))

    def _stack_pixels(self, region: Region, block: Array, weights: Array | None) -> tuple[Array, Array | None]:
        block = _checks.as_image_array(block, "image")
        return stack_block(block, weights, resize_axes(self.axes, get_region_shape(region)), self.summary.dtype)

    def _mark_artifacts(self, region: Region, stack: Array, weights: Array | None) -> Array | None:
        low_limits = self._get_image_values(self.summary.low_limits, region)
        high_limits = self._get_image_values(self.summary.high_limits, region)
        if np.isnan([low_limits, high_limits]).all():
            return None
        is_artifact = (stack <= low_limits) | (stack >= high_limits)
        return is_artifact if weights is None else is_artifact & (weights > 0)

    def compute_low(self, region: Region, extent: Region, block: Array, weights: Array | None) -> Array:
        """The smooth part of `region`, from the blocks of `extent`, which adds a halo to it."""
        assert self.smoothing_weight is not None
        backend = get_backend()
        bytes_per_pixel = 64 if self.summary.has_weights else 5 * self.summary.dtype.itemsize
        backend.require_memory(bytes_per_pixel * block.size, f"the smooth part of a block of shape {block.shape}")
        stack, weights = self._stack_pixels(extent, block, weights)
        is_artifact = self._mark_artifacts(extent, stack, weights)
        smooth = partial(backend.compute_lowpass, smoothing_weight=self.smoothing_weight, weights=None)
        if is_artifact is not None and is_artifact.any():
            weights = ~is_artifact * (stack.dtype.type(1) if weights is None else weights)
        if self.baseline_channel_count is not None:
            known = stack if weights is None else np.where(weights > 0, stack, 0)
            _, low = split_recordings(known, self.smoothing_weight, weights, self.baseline_channel_count, backend)
        elif weights is None:
            low = _scale_pixels(smooth(_scale_pixels(stack, 1 / self.summary.scale)), self.summary.scale)
        else:
            means = self._get_image_values(self.summary.means, extent)
            low = compute_weighted_lowpass(np.where(weights > 0, stack, 0), weights, smooth, means)
        if is_artifact is not None:
            np.copyto(low, stack, where=is_artifact)
        return np.ascontiguousarray(resize_axes(self.axes, block.shape).from_stack(low)[locate_region(region, extent)])

    def create_target(self, region: Region, blocks: PixelBlocks) -> Target:
        """Without its smooth part."""
        high, weights = self._stack_pixels(region, blocks.image, blocks.weights)
        if blocks.low is not None:
            low = resize_axes(self.axes, blocks.low.shape).to_stack(blocks.low)
            high = np.subtract(high, low, out=None if np.may_share_memory(high, blocks.image) else high)
        high = np.ascontiguousarray(_scale_pixels(high, 1 / self.summary.scale))
        smoothing_weight = self.smoothing_weight if self.baseline_channel_count is None else None
        return Target(high, None, weights, smoothing_weight, scale=self.summary.scale)

    def compute_recording_lam(self, region: Region, bank: Bank, gains: Array, blocks: PixelBlocks) -> float:
        return compute_target_lam(self.create_target(region, blocks), bank, gains)

    def compute_moments(self, region: Region, blocks: PixelBlocks) -> Array:
        """The plain and the robust rows of sums of `default_lam`, as `(2, image_count, 3)`."""
        target = self.create_target(region, blocks)
        if blocks.low is not None:
            low = np.ascontiguousarray(resize_axes(self.axes, blocks.low.shape).to_stack(blocks.low))
            is_artifact = self._mark_artifacts(region, low, target.weights)
            low = low if is_artifact is None else np.where(is_artifact, 0, low)
            is_detached = is_artifact if is_artifact is not None and is_artifact.any() else None
            target = target._replace(low=_scale_pixels(low, 1 / self.summary.scale), is_detached=is_detached)
        # A constant chunk is a flat area of its image, even if the smooth part of its neighbours reaches into it.
        pixels = self._stack_pixels(region, blocks.image, blocks.weights)[0].reshape(len(target.high), -1)
        is_varying = pixels.min(axis=1) < pixels.max(axis=1)
        robust_sums = compute_robust_moments(target, get_backend()).sums * is_varying[:, None]
        return np.stack([compute_moments(target, get_backend()), robust_sums])


def _scale_pixels(stack: Array, factor: float) -> Array:
    """The factor may be outside the range of the stack's dtype."""
    return stack if factor == 1 else (stack * np.float64(factor)).astype(stack.dtype)


def read_broadcast_region(array: Any, region: Region, scheduler: Scheduler) -> Handle:
    """A block that keeps the array's axes of length one."""
    intervals = [slice(0, 1) if length == 1 else part for part, length in zip(region, array.shape, strict=True)]
    return scheduler.read_region(array, tuple(intervals))


def _check_weights(weights: Any, axes: AxisLayout) -> Any:
    """Their values are checked block by block."""
    weights = _stores.unwrap_xarray(weights)
    check_array = _stores.check_real_store if _stores.is_array_store(weights) else _checks.as_real_array
    weights = check_array(weights, "weights")
    if weights.shape == ():
        return np.reshape(weights, (1,) * len(axes.shape))
    if weights.shape != axes.spatial_shape:
        if len(weights.shape) != len(axes.shape):
            raise ValueError(f"weights has shape {weights.shape}, which does not match {axes.shape}")
        _checks.check_broadcastable(np.broadcast_to(0, weights.shape), axes.shape, "weights")
    return weights


class _LazyLow:
    """The smooth part of a Dask array, as a store whose blocks are computed from the source whenever they are read."""

    def __init__(self, shape: Shape, dtype: np.dtype, submit_low: Any) -> None:
        self.shape = shape
        self._dtype = dtype
        self._submit_low = submit_low

    def __getitem__(self, region: Region) -> Any:
        return load_module("dask.array").from_delayed(self._submit_low(region), get_region_shape(region), self._dtype)


class ChunkedTarget:
    """Its constructor makes the first pass over the store. Regions are those of the image."""

    def __init__(
        self,
        image: Any,
        weights: Any,
        axes: ImageAxes,
        smoothing_weight: float | None,
        max_chunk_size: int,
        scheduler: Scheduler,
        baseline_channel_count: int | None,
    ) -> None:
        self._image = image
        self._weights = None if weights is None else _check_weights(weights, axes.image)
        self._axes = axes
        self._scheduler = scheduler
        chunks = self._split_image(min(max_chunk_size, _MAX_CHUNK_SIZE))
        summaries = [
            scheduler.submit_task(
                partial(summarize_chunk, resize_axes(axes.image, get_region_shape(chunk)), smoothing_weight),
                scheduler.read_region(image, chunk),
                self._read_weights(chunk),
            )
            for chunk in chunks
        ]
        image_indices = [get_image_indices(axes.image, chunk) for chunk in chunks]
        self.summary = merge_summaries(scheduler.gather_results(summaries), image_indices, axes.image)
        self.reader = BlockReader(axes.image, smoothing_weight, self.summary, baseline_channel_count)
        self._chunks = self._split_image(min(max_chunk_size, _MAX_WIDE_CHUNK_SIZE)) if self.summary.is_wide else chunks
        self._low: Any = None if smoothing_weight is None else self._create_low(max_chunk_size)

    def _split_image(self, max_chunk_size: int) -> list[Region]:
        axes = self._axes
        channel_count = axes.image.image_count // axes.maps.image_count
        layout = ChunkLayout(axes.maps, (1,) * len(axes.maps.spatial_axes), max_chunk_size // channel_count, False)
        return [convert_to_image_region(chunk, axes) for chunk in layout.chunks]

    def _read_weights(self, region: Region) -> Handle:
        if self._weights is None:
            return None
        if len(self._weights.shape) < len(region):
            region = tuple(region[axis] for axis in self._axes.image.spatial_axes)
        return read_broadcast_region(self._weights, region, self._scheduler)

    def _submit_low(self, region: Region) -> Handle:
        axes = self._axes.image
        assert self.reader.smoothing_weight is not None
        truncation = _TRUNCATION_IN_EPSILONS * float(np.finfo(self.summary.dtype).eps)
        if self.summary.has_weights:
            truncation = min(truncation, _WEIGHTED_TRUNCATION)
        halo_width = compute_lowpass_halo(self.reader.smoothing_weight, truncation)
        extent = dilate_region(region, spread_over_axes([halo_width] * len(axes.spatial_axes), axes), axes.shape)
        if self.reader.baseline_channel_count is not None:
            (axis,) = axes.spatial_axes
            samples = find_baseline_extent(region[axis], math.sqrt(self.reader.smoothing_weight), axes.shape[axis])
            extent = (*region[:axis], samples, *region[axis + 1 :])
        return self._scheduler.submit_task(
            partial(self.reader.compute_low, region, extent),
            self._scheduler.read_region(self._image, extent),
            self._read_weights(extent),
        )

    def _create_low(self, max_chunk_size: int) -> _LazyLow | TemporaryArray:
        if _stores.is_dask_array(self._image):
            return _LazyLow(self._image.shape, self.summary.dtype, self._submit_low)
        low = TemporaryArray(self._image.shape, self.summary.dtype, "the smooth part")
        for chunk in self._chunks if self.summary.is_wide else self._split_image(max_chunk_size):  # fewer halos
            low[chunk] = self._submit_low(chunk)
        return low

    def read_blocks(self, region: Region) -> Handle:
        """`PixelBlocks`."""
        scheduler = self._scheduler
        low = None if self._low is None else scheduler.read_region(self._low, region)
        return scheduler.submit_task(
            PixelBlocks, scheduler.read_region(self._image, region), self._read_weights(region), low
        )

    def compute_moments(self) -> Array:
        """The rows of sums from which `default_lam` takes lam."""
        scheduler = self._scheduler
        parts = [
            scheduler.submit_task(partial(self.reader.compute_moments, chunk), self.read_blocks(chunk))
            for chunk in self._chunks
        ]
        sums = np.zeros((2, self._axes.image.image_count, 3))
        for chunk, part in zip(self._chunks, scheduler.gather_results(parts), strict=True):
            sums[:, get_image_indices(self._axes.image, chunk)] += part
        plain_sums, robust_sums = sums
        plain_sums[:, 1] = self.summary.weight_sums  # a blank chunk has counted none of its pixels
        plain_sums[:, 2] = self.summary.known_counts
        plain_sums[plain_sums[:, 0] == 0] = 0  # but the row of a blank image is zero
        has_artifacts = ~np.isnan([self.summary.low_limits, self.summary.high_limits]).all(axis=0)
        return np.where(has_artifacts[:, None], robust_sums, select_moments(plain_sums, robust_sums))

    def compute_recording_lam(self, bank: Bank, gains: Array) -> float:
        """The median over a few chunks that are not blank. `gains` has one for each set of maps."""
        channel_count = bank.n_channels or 1
        parts = []
        for chunk in self._chunks[:: math.ceil(len(self._chunks) / _MAX_SAMPLED_CHUNKS)]:
            chunk_gains = gains[get_image_indices(self._axes.image, chunk)[::channel_count] // channel_count]
            compute_lam = partial(self.reader.compute_recording_lam, chunk, bank, chunk_gains)
            parts.append(self._scheduler.submit_task(compute_lam, self.read_blocks(chunk)))
        return float(np.median(list(filter(None, self._scheduler.gather_results(parts))) or 0))

    def get_low(self) -> Any:
        """The whole smooth part: a lazy Dask array, or a NumPy array that maps a temporary file."""
        if isinstance(self._low, _LazyLow):
            return _stores.join_dask_blocks([self._low[chunk] for chunk in self._chunks], self._chunks)
        return None if self._low is None else np.asarray(self._low)
