"""The scan of signals by overlap-save, whose cost for each sample hardly depends on the filters' length."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel, compile_subroutine
from fastsep.backends.cpu.operator import CpuOperator
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, get_l1_weight
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.code_lists import (
    CodeLists,
    append_codes,
    grow_code_lists,
    has_overflowed,
    pack_key,
    unpack_key,
)
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.backends.filter_structure import DenseFilters, SeparableFilters
from fastsep.backends.protocol import FilteringJob, WeightedImages

# Measured, in the time of a direct scan's multiply-adds:
_TRANSFORM_COST = 110  # of one channel or one map, for each sample
_PRODUCT_COST = 12  # of one filter in one channel, for each sample
_CALL_COST = 1e7  # of one run of tiles
_MIN_LENGTH_IN_FILTERS = 8  # of the signals, below which the filters' own transforms dominate
_MAX_RUN_VALUES = 1 << 21  # of the maps or the channels of a run of tiles, unless it is one tile


def _estimate_sample_cost(operator: CpuOperator) -> int:
    filter_count = operator.filters.filter_count
    channel_count = operator.channel_count or 1
    return _TRANSFORM_COST * (filter_count + channel_count) + _PRODUCT_COST * filter_count * channel_count


def is_fourier_scan_faster(operator: CpuOperator, data: WeightedImages) -> bool:
    filters = operator.filters
    (tap_count,) = operator.size
    channel_count = operator.channel_count or 1
    if isinstance(filters, SeparableFilters):
        direct_cost = filters.filter_count * (channel_count + tap_count)
    elif isinstance(filters, DenseFilters):
        direct_cost = filters.filter_count * channel_count * tap_count
    else:
        return False
    saving = direct_cost - _estimate_sample_cost(operator)
    if saving <= 0:
        return False
    mean_length = float(np.mean([image.shape[-1] for image in data.images]))
    return mean_length >= _MIN_LENGTH_IN_FILTERS * tap_count and saving * mean_length > _CALL_COST


@compile_subroutine
def _find_peaks(
    maps: Array, start: int, tiles: Array, tile_index: int, regularizer: PackedRegularizer, peaks: Array, filters: Array
) -> None:
    """For each sample of a tile, the largest correlation over its l1 weight, and the filter that has it."""
    tile = tiles[tile_index]
    real = maps.dtype.type
    negative_factor = real(0 if regularizer.positive else -1)
    peaks[:] = 0
    filters[:] = 0
    # The inner loop runs along one map, where it vectorises.
    for filter_index in range(len(maps)):
        correlations = maps[filter_index, start : start + len(peaks)]
        for x in range(len(peaks) if len(regularizer.l1_weights) else 0):
            weight = get_l1_weight(regularizer, filter_index, tile.image_index, 0, 0, tile.x + x)
            magnitude = max(correlations[x], negative_factor * correlations[x])
            correlations[x] = magnitude / weight if weight > 0 else magnitude + regularizer.lam
        for x in range(len(peaks)):
            magnitude = max(correlations[x], negative_factor * correlations[x])
            filters[x] = real(filter_index) if magnitude > peaks[x] else filters[x]
            peaks[x] = max(magnitude, peaks[x])


@compile_kernel
def _list_violations(
    queue: TaskQueue,
    scratch: Array,
    keys: Array,
    maps: Array,
    tiles: Array,
    first_tile: int,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    is_pending: Array,
    statistics: Array,
) -> None:
    """List the local maxima above `scan_lam`. `maps` holds the correlations from `first_tile` on, and is modified."""
    for task_index in claim_tasks(queue):
        tile_index = first_tile + task_index
        if is_pending[tile_index]:
            width = tiles[tile_index].width
            peaks = scratch[: width + 1]
            filters = scratch[width + 1 : 2 * width + 1]
            map_start = tiles[tile_index].x - tiles[first_tile].x
            _find_peaks(maps, map_start, tiles, tile_index, regularizer, peaks[:width], filters)
            peaks[width] = 0
            largest = peaks[width]
            for x in range(width):
                largest = max(peaks[x], largest)
            statistics[tile_index].peak_correlation = largest

            start = lists.starts[tile_index]
            for slot in range(start, start + lists.lengths[tile_index]):  # a listed code is no candidate
                filter_index, _, _, x = unpack_key(lists.keys[slot])
                if filters[x] == filter_index:
                    peaks[x] = 0
            threshold = statistics[tile_index].scan_lam
            key_count = 0
            for x in range(width if largest > threshold else 0):
                if peaks[x] > threshold and peaks[x] >= peaks[x + 1] and (x == 0 or peaks[x] > peaks[x - 1]):
                    keys[key_count] = pack_key(int(filters[x]), 0, 0, x)
                    key_count += 1
            is_pending[tile_index] = not append_codes(lists, tile_index, keys[:key_count])


class FourierScanWorkingSet(CpuWorkingSet):
    """Correlates a *run* of consecutive tiles of one signal at a time, so that the dense maps stay small."""

    def estimate_break_even_density(self, epoch_count: int) -> float:
        direct_cost = self._operator.get_scan_plan(self._layout).pixel_cost
        return super().estimate_break_even_density(epoch_count) * _estimate_sample_cost(self._operator) / direct_cost

    def _iterate_runs(self, is_pending: Array) -> Iterator[range]:
        """The indices of the tiles of each run that has a pending one."""
        row_count = max(self._operator.filters.filter_count, self._operator.channel_count or 1)
        run_length = max(_MAX_RUN_VALUES // (row_count * self._layout.max_tile_shape[2]), 1)
        first_tiles = self._layout.index.first_tiles.tolist()
        for image_start, image_end in pairwise(first_tiles):
            for start in range(image_start, image_end, run_length):
                end = min(start + run_length, image_end)
                if is_pending[start:end].any():
                    yield range(start, end)

    def _correlate_run(self, run: range) -> Array:
        """The `(K, samples)` correlations of the residual. The buffer's margins already hold the boundary."""
        (tap_count,) = self._operator.size
        first_tile = self._layout.tiles[run[0]]
        sample_count = int(self._layout.tiles["width"][run.start : run.stop].sum())
        source_length = sample_count + tap_count - 1
        offsets = first_tile["offset"] + first_tile["channel_stride"] * np.arange(first_tile["channel_count"])
        source = np.stack([self._residual.values[offset : offset + source_length] for offset in offsets])
        job = FilteringJob((1, source_length), "constant", False, "auto", (tap_count // 2,), (1,), (sample_count,))
        maps = np.empty((self._operator.filters.filter_count, 1, sample_count), source.dtype)
        self._operator.plan_filtering(job).run(source if self._operator.channel_count is None else source[None], maps)
        return maps[:, 0]

    def _scan_pending_tiles(self, is_pending: Array, pixel_count: int, *, correlates: bool) -> None:
        super()._scan_pending_tiles(is_pending, pixel_count, correlates=False)
        if not correlates:
            return
        max_width = self._layout.max_tile_shape[2]
        scratch = ScratchSize(self._layout.dtype, 2 * max_width + 1, max_width)
        for run in self._iterate_runs(is_pending):
            while is_pending[run.start : run.stop].any():  # the tiles that found no free slots stay pending
                maps = self._correlate_run(run)
                run_kernel(
                    _list_violations,
                    len(run),
                    8 * maps.size,
                    scratch,
                    maps,
                    self._layout.tiles,
                    run.start,
                    self._lists,
                    self._regularizer,
                    is_pending,
                    self._statistics,
                )
                if has_overflowed(self._lists):
                    self._lists = grow_code_lists(self._lists)
