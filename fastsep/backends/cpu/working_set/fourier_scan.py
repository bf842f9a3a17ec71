"""The scan of images by overlap-save, for banks whose direct scan costs more: dense, colour, large or chained filters.

A tile is a whole number of blocks, except at the image's edge. A task takes the blocks of a run of tiles in order, in
batches of one block for each SIMD lane, so it has only one unfinished peak map at a time.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import divide_up, round_up
from fastsep.backends.common.workers import get_worker_count
from fastsep.backends.cpu.convolution.microkernel import PackedFilters, estimate_pixel_cost
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, get_lane_count
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer, get_atom_offset
from fastsep.backends.cpu.working_set.block_correlation import (
    BLOCK,
    Blocking,
    BlockPlan,
    correlate_pair,
    get_pixel_offset,
    plan_blocks,
    select_blocking,
    transform_blocks,
)
from fastsep.backends.cpu.working_set.code_lists import (
    CodeLists,
    append_codes,
    scan_until_complete,
    unpack_key,
)
from fastsep.backends.cpu.working_set.scan import MEASURE_COST, PeakMap, measure_tile, plan_peak_map, select_candidates
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout
from fastsep.backends.cpu.working_set.winograd import estimate_winograd_cost

_DIRECT_OVERHEAD = 1.06  # of a direct scan over its multiply-adds, for the peaks
_HALO_OVERHEAD = 1 / 128  # the same for each row of the filters, since the row pass also covers a tile's halo
_MAX_COST_FRACTION = 0.85  # of the direct scan
_SPECTRA_COST = 2  # of the filters' transforms, in batches
_BATCHES_PER_TASK = 16  # a task's last batch is half empty on average
_BLOCK_PROTOTYPE = np.empty(0, BLOCK)
_BIAS_PROTOTYPE = np.empty(0, [("next_index", np.int64), ("offset", np.int64), ("slot", np.int64)])


class FourierFilters(NamedTuple):
    filter_count: int
    size: tuple[int, int, int]
    spectra: Array  # as `compute_pair_spectra` returns them


class FourierScanPlan(NamedTuple):
    blocks: BlockPlan
    peak_map: PeakMap
    bias_offset: int  # of `-ridge * u` for one pair of filters, in the layout of a batch's peaks
    block_prototype: Array
    bias_prototype: Array


def _estimate_direct_cost(filters: PackedFilters) -> float:
    overhead = _DIRECT_OVERHEAD + _HALO_OVERHEAD * filters.size[1]
    return min(overhead * estimate_pixel_cost(filters), estimate_winograd_cost(filters))


def select_scan_blocking(filters: PackedFilters, channel_count: int, dtype: np.dtype) -> Blocking | None:
    """The blocks for these filters of two axes, or None if the direct scan of a large image is as fast."""
    blocking = select_blocking(filters.filter_count, channel_count, filters.size[1:], dtype)
    is_faster = blocking and blocking.pixel_cost < _MAX_COST_FRACTION * _estimate_direct_cost(filters)
    return blocking if is_faster else None


def is_fourier_scan_faster(
    blocking: Blocking, filters: PackedFilters, shapes: Sequence[Shape], dtype: np.dtype
) -> bool:
    """Small images leave much of their blocks unused."""
    lane_count = get_lane_count(dtype)
    block_count = 0
    register_count = 0
    for shape, image_count in Counter(shapes).items():
        block_count += image_count * math.prod(map(divide_up, shape, blocking.block_shape, strict=True))
        register_count += image_count * shape[0] * divide_up(shape[1], lane_count)
    cost = (divide_up(block_count, lane_count) + _SPECTRA_COST) * blocking.batch_cost
    return cost < _MAX_COST_FRACTION * register_count * _estimate_direct_cost(filters)


@compile_subroutine
def _link_ridge_entries(
    plan: FourierScanPlan, residual: ResidualBuffer, lists: CodeLists, blocks: Array, heads: Array, entries: Array
) -> None:
    """Chain the listed codes of a batch by their pair of filters. `heads` gets each pair's first entry, or -1."""
    heads[:] = -1
    entry_count = 0
    for lane in range(len(blocks)):
        block = blocks[lane]
        if lane > 0 and blocks[lane - 1].tile_index == block.tile_index:
            continue
        column_count = (residual.tiles[block.tile_index].width - 1) // plan.blocks.block_width + 1
        first_lane = lane - block.y // plan.blocks.block_height * column_count - block.x // plan.blocks.block_width
        start = lists.starts[block.tile_index]
        for slot in range(start, start + lists.lengths[block.tile_index]):
            filter_index, _, y, x = unpack_key(load_scalar(lists.keys, slot))
            block_row, block_y = divmod(np.uint32(y), np.uint32(plan.blocks.block_height))
            block_column, block_x = divmod(np.uint32(x), np.uint32(plan.blocks.block_width))
            code_lane = first_lane + np.int64(block_row) * column_count + np.int64(block_column)
            if 0 <= code_lane < len(blocks):
                offset = get_pixel_offset(lists.values, plan.blocks, int(block_y), int(block_x))
                entry = entries[entry_count]
                entry.next_index = heads[filter_index >> 1]
                entry.offset = plan.bias_offset + offset + (filter_index & 1) * count_lanes(lists.values) + code_lane
                entry.slot = slot
                heads[filter_index >> 1] = entry_count
                entry_count += 1


@compile_inline
def _write_bias(scratch: Array, lists: CodeLists, entries: Array, entry_index: int, factor: float) -> None:
    """Store `factor` times the codes of the chain that starts at `entry_index`."""
    while entry_index >= 0:
        entry = entries[entry_index]
        scratch[entry.offset] = factor * load_scalar(lists.values, entry.slot)
        entry_index = entry.next_index


@compile_subroutine
def _correlate_batch(
    scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    filters: FourierFilters,
    plan: FourierScanPlan,
    lists: CodeLists,
    positive: bool,
    ridge: float | None,
    blocks: Array,
) -> None:
    """The peaks of `D^T w r - ridge * u`."""
    pair_count = len(filters.spectra)
    transform_blocks(scratch, plan.blocks, residual, blocks, filters.size)
    if ridge is None:  # decided when compiling
        for pair_index in range(pair_count):
            correlate_pair(scratch, plan.blocks, filters.spectra, pair_index, filters.filter_count, positive, None)
    else:
        heads = int_scratch[:pair_count]
        word_count = plan.bias_prototype.itemsize // 8
        entry_words = int_scratch[pair_count:][: (len(int_scratch) - pair_count) // word_count * word_count]
        entries = entry_words.view(plan.bias_prototype.dtype)
        _link_ridge_entries(plan, residual, lists, blocks, heads, entries)
        fill_zeros(scratch, plan.bias_offset, plan.blocks.peak_length)
        for pair_index in range(pair_count):
            _write_bias(scratch, lists, entries, heads[pair_index], -ridge)
            correlate_pair(
                scratch, plan.blocks, filters.spectra, pair_index, filters.filter_count, positive, plan.bias_offset
            )
            _write_bias(scratch, lists, entries, heads[pair_index], 0.0)


@compile_inline
def _copy_lane_peaks(scratch: Array, plan: FourierScanPlan, block: Any, lane: int) -> None:
    for y in range(block.height):
        row_offset = get_atom_offset(plan.peak_map, 0, block.y + y, block.x)
        for x in range(block.width):
            offset = plan.blocks.peak_offset + get_pixel_offset(scratch, plan.blocks, y, x) + lane
            scratch[np.uint64(row_offset + x)] = load_scalar(scratch, offset)
            group = load_scalar(scratch, offset + count_lanes(scratch))
            scratch[np.uint64(row_offset + plan.peak_map.length + x)] = group


@compile_subroutine
def _list_candidates(
    scratch: Array,
    keys: Array,
    tiles: Array,
    plan: FourierScanPlan,
    lists: CodeLists,
    blocks: Array,
    is_pending: Array,
    statistics: Array,
) -> None:
    """Move a batch's peaks into the peak map, and finish each tile whose last block is among them."""
    for lane in range(len(blocks)):
        block = blocks[lane]
        tile_index = block.tile_index
        tile = tiles[tile_index]
        if block.y == 0 and block.x == 0:
            fill_zeros(scratch, plan.peak_map.start, plan.peak_map.length)
        _copy_lane_peaks(scratch, plan, block, lane)
        if block.y + block.height == tile.height and block.x + block.width == tile.width:
            threshold = statistics[tile_index].scan_lam
            key_count, peak = select_candidates(scratch, plan.peak_map, tile, lists, tile_index, threshold, keys)
            statistics[tile_index].peak_correlation = peak
            is_pending[tile_index] = not append_codes(lists, tile_index, keys[:key_count])


@compile_inline
def _measure_ridge(lists: CodeLists, tile_index: int, ridge: float | None) -> float:
    """`ridge * sum(u^2)`."""
    if ridge is None:
        return 0.0
    squared_norm = 0.0
    start = lists.starts[tile_index]
    for slot in range(start, start + lists.lengths[tile_index]):
        squared_norm += np.float64(load_scalar(lists.values, slot)) ** 2
    return ridge * squared_norm


@compile_kernel
def _scan_tile_runs(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    target: Array,
    filters: FourierFilters,
    plan: FourierScanPlan,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    tile_indices: Array,
    task_count: int,
    is_pending: Array,
    correlates: bool,
    statistics: Array,
) -> None:
    word_count = count_lanes(scratch) * plan.block_prototype.itemsize // 8
    batch = int_scratch[:word_count].view(plan.block_prototype.dtype)
    workspace = int_scratch[word_count:]
    for task_index in claim_tasks(queue):
        run_end = (task_index + 1) * len(tile_indices) // task_count
        block_count = 0
        for run_index in range(task_index * len(tile_indices) // task_count, run_end):
            tile_index = tile_indices[run_index]
            tile = residual.tiles[tile_index]
            measure_tile(residual, tile_index, target, filters.size, lists, regularizer, statistics)
            statistics[tile_index].squared_residual += _measure_ridge(lists, tile_index, regularizer.ridge)
            for y in range(0, tile.height if correlates else 0, plan.blocks.block_height):
                for x in range(0, tile.width, plan.blocks.block_width):
                    block = batch[block_count]
                    block.tile_index = tile_index
                    block.y = y
                    block.x = x
                    block.height = min(plan.blocks.block_height, tile.height - y)
                    block.width = min(plan.blocks.block_width, tile.width - x)
                    block_count += 1
                    ends_tile = y + block.height == tile.height and x + block.width == tile.width
                    if block_count == len(batch) or (ends_tile and run_index == run_end - 1):
                        blocks = batch[:block_count]
                        positive = regularizer.positive
                        _correlate_batch(
                            scratch, workspace, residual, filters, plan, lists, positive, regularizer.ridge, blocks
                        )
                        _list_candidates(
                            scratch, workspace, residual.tiles, plan, lists, blocks, is_pending, statistics
                        )
                        block_count = 0


class FourierScan:
    """The scan of one layout, whose tiles are multiples of the blocks. It takes no l1 weights."""

    def __init__(self, layout: TiledLayout, blocking: Blocking, min_peak_ratio: float) -> None:
        self.blocking = blocking
        self._lane_count = get_lane_count(layout.dtype)
        blocks = plan_blocks(blocking, layout.channel_count or 1, layout.dtype)
        peak_map = plan_peak_map(layout, blocks.end_offset)._replace(min_ratio=min_peak_ratio)
        bias_offset = peak_map.start + 2 * peak_map.length
        self._plan = FourierScanPlan(blocks, peak_map, bias_offset, _BLOCK_PROTOTYPE, _BIAS_PROTOTYPE)
        int_count = self._lane_count * BLOCK.itemsize // 8 + math.prod(layout.max_tile_shape)
        self._scratch_size = ScratchSize(layout.dtype, bias_offset + blocks.peak_length, int_count)

    def _get_scratch_size(self, filters: FourierFilters, lists: CodeLists, ridge: float | None) -> ScratchSize:
        if ridge is None:
            return self._scratch_size
        capacity = self._lane_count * (int(lists.lengths.max()) | 1023)  # rounded up, so that calls share their space
        word_count = len(filters.spectra) + capacity * _BIAS_PROTOTYPE.itemsize // 8
        return self._scratch_size._replace(int_count=self._scratch_size.int_count + word_count)

    def scan_tiles(
        self,
        filters: FourierFilters,
        residual: ResidualBuffer,
        target: Array,
        lists: CodeLists,
        regularizer: PackedRegularizer,
        statistics: Array,
        is_pending: Array,
        pixel_count: int,
        *,
        correlates: bool,
    ) -> CodeLists:
        """As `scan.scan_tiles`. The result does not depend on the number of tasks."""
        cost = pixel_count * (MEASURE_COST + self.blocking.pixel_cost * correlates)
        batch_count = divide_up(pixel_count, self._lane_count * math.prod(self.blocking.block_shape))
        task_count = min(round_up(divide_up(batch_count, _BATCHES_PER_TASK), get_worker_count()), batch_count)

        def run_scan(lists: CodeLists) -> None:
            run_kernel(
                _scan_tile_runs,
                task_count,
                cost,
                self._get_scratch_size(filters, lists, regularizer.ridge),
                residual,
                target,
                filters,
                self._plan,
                lists,
                regularizer,
                np.flatnonzero(is_pending),
                task_count,
                is_pending,
                correlates,
                statistics,
            )

        return scan_until_complete(run_scan, lists)
