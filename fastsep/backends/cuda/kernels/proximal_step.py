"""The elementwise part of a proximal step on dense maps, whose correlations have been stored."""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda
from numpy import float32, float64

from fastsep.backends.common.penalty_methods import compute_value
from fastsep.backends.cuda.compilation import device_function
from fastsep.backends.cuda.kernels.convolution import Extent, unravel_index
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE, ZERO, cast_like, get_lane, max_over_warp, sum_over_warp
from fastsep.backends.cuda.kernels.regularization import (
    Regularization,
    get_magnitude,
    load_l1_weight,
    shrink_code,
    weigh_correlation,
)
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep


class ProximalConstants(NamedTuple):
    has_maps: bool  # without, only the peak correlation is computed
    has_l1_weights: bool
    has_support: bool  # whether the support is smaller than the maps
    is_positive: bool


class MapGeometry(NamedTuple):
    value_count: int
    shape: Extent
    support: Extent


@device_function
def _combine_operands(coefficients: Combination, current: Any, auxiliary: Any, correlation: Any) -> Any:
    return coefficients.current * current + coefficients.auxiliary * auxiliary + coefficients.correlation * correlation


@device_function
def _square_value(value: Any) -> Any:
    return float64(value * value)


@device_function
def shrink_maps(
    constants: ProximalConstants,
    shared: Any,
    geometry: MapGeometry,
    correlations: Any,
    maps: DenseMaps,
    step: ProximalStep,
    regularization: Regularization,
    statistics: Any,
) -> None:
    """`statistics` is a `StepStatistics` of arrays, with one entry for each block of one warp."""
    to_reference = to_current = to_argument = squared_reference = squared_output = penalty_value = float64(0)
    peak = max_distance = cast_like(ZERO, shared)
    block = int(cuda.blockIdx.x)
    for index in range(block * WARP_SIZE + get_lane(), geometry.value_count, int(cuda.gridDim.x) * WARP_SIZE):
        correlation = correlations[index]
        magnitude = step.peak_gain * get_magnitude(correlation, constants.is_positive)
        filter_index, position = unravel_index(index, geometry.shape)
        support = geometry.support
        is_in_support = not constants.has_support or (
            position.depth < support.depth and position.height < support.height and position.width < support.width
        )
        l1_weight = float32(1)
        if constants.has_l1_weights and is_in_support:
            weights = regularization.l1_weights
            l1_weight = load_l1_weight(weights, filter_index, 0, position.depth, position.height, position.width)
            magnitude = weigh_correlation(magnitude, l1_weight, regularization.lam)
        if is_in_support:
            peak = max(peak, magnitude)
        if not constants.has_maps:
            continue
        current = maps.current[index]
        auxiliary = maps.auxiliary[index]
        argument = _combine_operands(step.argument, current, auxiliary, correlation)
        reference = _combine_operands(step.reference, current, auxiliary, correlation)
        lam = regularization.lam * l1_weight
        shrunk = shrink_code(regularization.penalty, constants.is_positive, argument, lam, step.step_size)
        output = cast_like(shrunk if is_in_support else ZERO, shared)
        maps.output[index] = output
        if step.stores_argument:
            maps.auxiliary[index] = argument
        to_reference += _square_value(output - reference)
        to_current += _square_value(output - current)
        to_argument += _square_value(output - argument)
        squared_reference += _square_value(reference)
        squared_output += _square_value(output)
        max_distance = max(max_distance, abs(output - reference))
        if output != ZERO:
            penalty_value += compute_value(regularization.penalty, abs(output), lam)
    # All lanes store the same values.
    statistics.squared_distance_to_reference[block] = sum_over_warp(to_reference)
    statistics.squared_distance_to_current[block] = sum_over_warp(to_current)
    statistics.squared_distance_to_argument[block] = sum_over_warp(to_argument)
    statistics.squared_reference[block] = sum_over_warp(squared_reference)
    statistics.squared_output[block] = sum_over_warp(squared_output)
    statistics.penalty_value[block] = sum_over_warp(penalty_value)
    statistics.peak_correlation[block] = max_over_warp(peak)
    statistics.max_distance_to_reference[block] = max_over_warp(max_distance)
