"""The fused step of the solvers on dense maps: correlate, combine with the maps, and apply the proximal operator.

Each map passes through memory once, and the statistics that the solver needs are accumulated on the way.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.penalty_methods import apply_prox, compute_value
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cpu.convolution.correlate import CorrelationPlan, load_tile, plan_correlation, stage_responses
from fastsep.backends.cpu.convolution.microkernel import PackedFilters, estimate_pixel_cost
from fastsep.backends.cpu.convolution.tiles import locate_tile
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, load_l1_weights
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE, as_kernel_input
from fastsep.backends.cpu.runtime.parallel import run_kernel
from fastsep.backends.cpu.runtime.simd import (
    count_lanes,
    find_nonzero_lanes,
    fma,
    make_zeros,
    mask_lanes,
    reduce_max,
    reduce_sum,
    select_greater,
    take_magnitude,
)
from fastsep.backends.cpu.runtime.simd_memory import load_masked, load_vector, store_masked, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep, StepStatistics

_PROX_COST = 30  # for each code, in multiply-adds
_MAXIMA = ("peak_correlation", "max_distance_to_reference")
# Padded, so that a tile's statistics share no cache line with another's.
_TILE_STATISTICS = np.dtype(
    {
        "names": StepStatistics._fields,
        "formats": [np.float64] * len(StepStatistics._fields),
        "itemsize": 2 * CACHE_LINE,
    },
    align=True,
)


class _Row(NamedTuple):
    """One row of one filter's map, within a tile."""

    correlation_offset: int  # in the scratch space
    map_offset: int
    length: int
    support_length: int  # the leading codes that may be non-zero
    filter_index: int
    z: int
    y: int
    x: int


@compile_inline
def _combine_operands(coefficients: Combination, current: Any, auxiliary: Any, correlation: Any) -> Any:
    return fma(
        coefficients.current, current, fma(coefficients.auxiliary, auxiliary, coefficients.correlation * correlation)
    )


@compile_inline
def _load_codes(maps: Array, offset: int, count: int) -> Any:
    """The register at `offset`, of which only `count` lanes may exist."""
    return load_vector(maps, offset) if count >= count_lanes(maps) else load_masked(maps, offset, 0, count)


@compile_inline
def _store_codes(maps: Array, offset: int, count: int, values: Any) -> None:
    if count >= count_lanes(maps):
        store_vector(maps, offset, values)
    else:
        store_masked(maps, offset, 0, count, values)


@compile_inline
def _compute_descent_direction(
    ridge: float | None, correlation: Any, step: ProximalStep, maps: DenseMaps, offset: int, count: int
) -> Any:
    """The correlations of `peak_correlation`. Numba prunes a branch on `is None` only for a parameter."""
    if ridge is None:
        return correlation * step.peak_gain
    current = _load_codes(maps.current, offset, count)
    reference = _combine_operands(step.reference, current, _load_codes(maps.auxiliary, offset, count), correlation)
    return fma(-ridge, reference, correlation * step.peak_gain)


@compile_inline
def _apply_prox_with_ridge(ridge: float | None, penalty: Any, magnitude: Any, lam: Any, step_size: float) -> Any:
    if ridge is None:
        return apply_prox(penalty, magnitude, lam, step_size)
    shrinkage = 1 / (1 + step_size * ridge)
    return apply_prox(penalty, magnitude * shrinkage, lam, step_size * shrinkage)


@compile_inline
def _process_range(
    scratch: Array,
    row: _Row,
    start: int,
    end: int,
    maps: DenseMaps,
    step: ProximalStep,
    regularizer: PackedRegularizer,
    statistics: Any,
    is_simple: bool,
) -> None:
    """The codes from `start` to `end` of a row. A simple range is whole registers in the support, unweighted."""
    lane_count = count_lanes(scratch)
    has_no_parameters = len(regularizer.penalty) == 0
    zeros = make_zeros(scratch, 1)
    to_reference = zeros
    to_current = zeros
    to_argument = zeros
    squared_reference = zeros
    squared_output = zeros
    penalty_value = zeros
    peak_correlation = zeros
    max_distance = zeros
    for x in range(start, end, lane_count):
        count = lane_count if is_simple else row.length - x
        correlation = load_vector(scratch, row.correlation_offset + x)
        in_support = zeros + 1
        weights = in_support
        if not is_simple:
            in_support = mask_lanes(scratch, 0, row.support_length - x)
            correlation = select_greater(mask_lanes(scratch, 0, count), 0, correlation, 0)
        offset = row.map_offset + x
        direction = _compute_descent_direction(regularizer.ridge, correlation, step, maps, offset, count)
        relative_correlation = take_magnitude(direction, regularizer.positive) * in_support
        if not is_simple and len(regularizer.l1_weights) and x < row.support_length:
            weights = load_l1_weights(regularizer, row.filter_index, 0, row.z, row.y, row.x + x)
            of_free_code = fma(in_support, regularizer.lam, relative_correlation)
            relative_correlation = select_greater(weights, 0, relative_correlation / weights, of_free_code)
        peak_correlation = max(relative_correlation, peak_correlation)
        if len(maps.output) == 0:
            continue

        current = _load_codes(maps.current, offset, count)
        auxiliary = _load_codes(maps.auxiliary, offset, count)
        argument = _combine_operands(step.argument, current, auxiliary, correlation)
        reference = _combine_operands(step.reference, current, auxiliary, correlation)
        lam = weights * regularizer.lam
        magnitude = take_magnitude(argument, regularizer.positive)
        magnitude = _apply_prox_with_ridge(regularizer.ridge, regularizer.penalty, magnitude, lam, step.step_size)
        magnitude = magnitude * in_support
        output = select_greater(argument, 0, magnitude, zeros - magnitude)
        _store_codes(maps.output, offset, count, output)
        if step.stores_argument:
            _store_codes(maps.auxiliary, offset, count, argument)

        to_reference = fma(output - reference, output - reference, to_reference)
        to_current = fma(output - current, output - current, to_current)
        to_argument = fma(output - argument, output - argument, to_argument)
        squared_reference = fma(reference, reference, squared_reference)
        squared_output = fma(output, output, squared_output)
        # A record with parameters may have a costly value, and most registers are zero; for l1, a branch costs more.
        if has_no_parameters or find_nonzero_lanes(magnitude):
            penalty_value = penalty_value + compute_value(regularizer.penalty, magnitude, lam)
        max_distance = max(take_magnitude(output - reference, False), max_distance)
    statistics.squared_distance_to_reference += reduce_sum(to_reference)
    statistics.squared_distance_to_current += reduce_sum(to_current)
    statistics.squared_distance_to_argument += reduce_sum(to_argument)
    statistics.squared_reference += reduce_sum(squared_reference)
    statistics.squared_output += reduce_sum(squared_output)
    statistics.penalty_value += reduce_sum(penalty_value)
    statistics.peak_correlation = max(statistics.peak_correlation, reduce_max(peak_correlation))
    statistics.max_distance_to_reference = max(statistics.max_distance_to_reference, reduce_max(max_distance))


@compile_subroutine
def _process_row(
    scratch: Array, row: _Row, maps: DenseMaps, step: ProximalStep, regularizer: PackedRegularizer, statistics: Any
) -> None:
    simple_length = 0 if len(regularizer.l1_weights) else max(row.support_length, 0) & -count_lanes(scratch)
    if simple_length > 0:  # one source, inlined twice: the common case loses all its branches
        _process_range(scratch, row, 0, simple_length, maps, step, regularizer, statistics, True)
    if simple_length < row.length:
        _process_range(scratch, row, simple_length, row.length, maps, step, regularizer, statistics, False)


@compile_kernel
def _process_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    image: Array,
    plan: CorrelationPlan,
    filters: PackedFilters,
    maps: DenseMaps,
    support: Any,
    step: ProximalStep,
    regularizer: PackedRegularizer,
    statistics: Array,
) -> None:
    depth, height, width = plan.tiles.shape
    for tile_index in claim_tasks(queue):
        corner, box = locate_tile(plan.tiles, tile_index)
        load_tile(image, plan, filters, corner, box, scratch)
        for first_filter in range(0, filters.filter_count, plan.batch_size):
            stage_responses(plan, filters, first_filter, box, scratch, int_scratch, 0, None)
            for filter_index in range(first_filter, min(first_filter + plan.batch_size, filters.filter_count)):
                correlation_offset = plan.response_offset + (filter_index - first_filter) * plan.response_stride
                for z in range(corner[0], corner[0] + box[0]):
                    for y in range(corner[1], corner[1] + box[1]):
                        map_offset = ((filter_index * depth + z) * height + y) * width + corner[2]
                        support_length = min(support[2] - corner[2], box[2]) if z < support[0] and y < support[1] else 0
                        row = _Row(
                            correlation_offset, map_offset, box[2], support_length, filter_index, z, y, corner[2]
                        )
                        _process_row(scratch, row, maps, step, regularizer, statistics[tile_index])
                        correlation_offset += plan.row_stride


def apply_proximal_step(
    image: Array,
    filters: PackedFilters,
    boundary: str,
    maps: DenseMaps | None,
    step: ProximalStep,
    regularizer: PackedRegularizer,
    support: Shape,
) -> StepStatistics:
    shape = image.shape[-len(support) :]
    origin = tuple(taps // 2 for taps in filters.size)
    plan, tile_count, scratch = plan_correlation(filters, shape, origin, boundary, 1)
    flat_maps = DenseMaps(*(array.reshape(-1) for array in maps or [np.empty(0, image.dtype)] * 3))
    statistics = np.zeros(tile_count, _TILE_STATISTICS)
    cost = math.prod(shape) * (estimate_pixel_cost(filters) + _PROX_COST * filters.filter_count)
    pixels = as_kernel_input(image, image.dtype)
    run_kernel(
        _process_tiles,
        tile_count,
        cost,
        scratch,
        pixels,
        plan,
        filters,
        flat_maps,
        as_volume(support),
        step,
        regularizer,
        statistics,
    )
    columns = statistics.view(np.float64).reshape(tile_count, -1)
    sums = columns.sum(axis=0).tolist()
    maxima = columns.max(axis=0).tolist()
    totals = StepStatistics(
        *((maxima if name in _MAXIMA else sums)[index] for index, name in enumerate(StepStatistics._fields))
    )
    if regularizer.ridge is None:
        return totals
    return totals._replace(penalty_value=totals.penalty_value + regularizer.ridge / 2 * totals.squared_output)
