"""Tikhonov smoothing along the columns of a stack, as an exponential moving average run forwards and backwards."""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_COLUMNS_PER_TASK = 256


class Poles(NamedTuple):
    """The coefficients of the recursive filter of each column."""

    smoothing_factors: Array  # one minus the pole: the weight of a new value in the moving average
    gains: Array
    smallest_normal: float  # of the dtype
    decay_length: int  # rows after which the slowest impulse response is below the dtype's epsilon


def compute_poles(diagonal: Array, weight: float, dtype: np.dtype) -> Poles:
    """For solving `(diagonal + weight L) y = x`, where `L` is minus the second difference with reflecting ends."""
    limits = np.finfo(dtype)
    smoothing_factors = 2 / (1 + np.sqrt(1 + 4 * (weight / diagonal)))
    decay_length = int(min(-np.log(limits.eps) / smoothing_factors.min(), 2.0**62)) + 1
    return Poles(smoothing_factors.astype(dtype), (1 / diagonal).astype(dtype), float(limits.tiny), decay_length)


@compile_inline
def _update_average(average: Any, value: Any, smoothing_factor: Any, smallest_normal: Any) -> Any:
    average += smoothing_factor * (value - average)
    zero = smallest_normal - smallest_normal
    return average if abs(average) > smallest_normal else zero  # a subnormal is slow, and never decays to zero


@compile_subroutine
def _filter_columns(
    image: Array,
    first_column: int,
    row_range: Any,
    averages: Array,
    smoothing_factors: Array,
    gains: Array,
    smallest_normal: Any,
) -> None:
    """Replace `len(smoothing_factors)` columns by their scaled moving averages over `range(*row_range)`."""
    if len(smoothing_factors) == 1:  # the average of a single column stays in a register
        average = averages[0]
        for row in range(*row_range):
            average = _update_average(average, image[row, first_column], smoothing_factors[0], smallest_normal)
            image[row, first_column] = gains[0] * average
        averages[0] = average
        return
    # The recursion runs along the rows, so the inner loop is over the columns, where it vectorises.
    for row in range(*row_range):
        values = image[row, first_column:]
        for column in range(len(smoothing_factors)):
            average = _update_average(averages[column], values[column], smoothing_factors[column], smallest_normal)
            averages[column] = average
            values[column] = gains[column] * average


@compile_kernel
def _smooth_columns(queue: TaskQueue, scratch: Array, int_scratch: Array, stack: Array, poles: Poles) -> None:
    _, height, width = stack.shape
    float_type = scratch.dtype.type
    smallest_normal = float_type(poles.smallest_normal)
    tasks_per_image = (width - 1) // _COLUMNS_PER_TASK + 1
    averages = scratch[:_COLUMNS_PER_TASK]
    weight_sums = scratch[_COLUMNS_PER_TASK:]
    for task_index in claim_tasks(queue):
        image = stack[task_index // tasks_per_image]
        first_column = task_index % tasks_per_image * _COLUMNS_PER_TASK
        end_column = min(first_column + _COLUMNS_PER_TASK, width)
        smoothing_factors = poles.smoothing_factors[first_column:end_column]
        # The initial state is the weighted mean of the reflection above the image, whose period is 2 * height.
        scratch[:] = 0
        for distance in range(min(poles.decay_length, 2 * height) - 1, -1, -1):
            values = image[min(distance, 2 * height - 1 - distance), first_column:end_column]
            for column in range(len(values)):
                weight_sums[column] += float_type(1) - smoothing_factors[column] * weight_sums[column]
                averages[column] += (values[column] - averages[column]) / weight_sums[column]
        unit_gains = weight_sums
        unit_gains[:] = 1
        forward_pass = ((0, height, 1), unit_gains)
        backward_pass = ((height - 1, -1, -1), poles.gains[first_column:end_column])
        for row_range, gains in forward_pass, backward_pass:
            _filter_columns(image, first_column, row_range, averages, smoothing_factors, gains, smallest_normal)


def smooth_columns(stack: Array, poles: Poles) -> None:
    """Solve the system of `compute_poles` in place, for a contiguous `(images, rows, columns)` stack."""
    task_count = len(stack) * divide_up(stack.shape[2], _COLUMNS_PER_TASK)
    scratch_size = ScratchSize(stack.dtype, float_count=2 * _COLUMNS_PER_TASK)
    run_kernel(_smooth_columns, task_count, 16 * stack.size, scratch_size, stack, poles)
