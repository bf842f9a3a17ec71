"""A learner's step on the filters, which runs on the host for every back end.

It is compiled because it is serial: as array operations it takes longer than 16 threads take to code a batch.
Filters are the rows of `(K, tap_count)` arrays.
"""

import math

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel

_POWER_SWEEP_COUNT = 2  # over all factors, from those of the previous step


@compile_kernel
def take_momentum_step(
    filters: Array,
    previous_filters: Array,
    negative_gradient: Array,
    batch_energies: Array,
    batch_index: int,
    step_size: float,
    momentum: float,
    output: Array,
) -> None:
    """A heavy-ball step. A filter's curvature is its energy in this batch, and at least its mean over the batches."""
    for filter_index in range(len(filters)):
        total_energy = 0.0
        for other_batch_index in range(len(batch_energies)):
            total_energy += batch_energies[other_batch_index, filter_index]
        curvature = max(total_energy / len(batch_energies), batch_energies[batch_index, filter_index])
        gain = step_size / curvature if curvature > 0 else 0.0
        for tap_index in range(filters.shape[1]):
            tap = filters[filter_index, tap_index]
            velocity = tap - previous_filters[filter_index, tap_index]
            descent = gain * negative_gradient[filter_index, tap_index]
            output[filter_index, tap_index] = tap + descent + momentum * velocity


@compile_inline
def _contract_first_axis(tensor: Array, factor: Array, output: Array) -> None:
    """A sum of scaled slices, so that the inner loop is contiguous."""
    for index in range(len(output)):
        output[index] = 0
    for slice_index in range(len(factor)):
        weight = factor[slice_index]
        tensor_slice = tensor[slice_index * len(output) :]
        for index in range(len(output)):
            output[index] += weight * tensor_slice[index]


@compile_inline
def _contract_last_axis(tensor: Array, factor: Array, output: Array) -> None:
    for row_index in range(len(output)):
        row = tensor[row_index * len(factor) :]
        total = tensor.dtype.type(0)
        for index in range(len(factor)):
            total += factor[index] * row[index]
        output[row_index] = total


@compile_kernel
def project_onto_rank_one(filters: Array, lengths: Array, offsets: Array, factors: Array, scratch: Array) -> None:
    """Replace each filter by the nearest outer product of unit-norm factors, by power iterations on `factors`.

    `factors` holds the `(K, lengths[axis])` array of each axis from `offsets[axis]` on; with one axis, this
    normalises the filters. A factor whose update is zero stays. `scratch` has a filter's length for each axis.
    """
    axis_count = len(lengths)
    for filter_index in range(len(filters)):
        taps = filters[filter_index]
        for update_index in range(axis_count * min(axis_count, _POWER_SWEEP_COUNT)):
            axis = update_index % axis_count
            tensor = taps
            for contraction_index in range(axis_count - 1):  # the axes before `axis` in order, then from the last
                is_leading = contraction_index < axis
                other_axis = contraction_index if is_leading else axis_count - 1 + axis - contraction_index
                factor = factors[offsets[other_axis] + filter_index * lengths[other_axis] :][: lengths[other_axis]]
                contracted = scratch[contraction_index][: len(tensor) // len(factor)]
                if is_leading:
                    _contract_first_axis(tensor, factor, contracted)
                else:
                    _contract_last_axis(tensor, factor, contracted)
                tensor = contracted
            squared_norm = 0.0
            for index in range(len(tensor)):
                squared_norm += np.float64(tensor[index]) * tensor[index]
            factor = factors[offsets[axis] + filter_index * lengths[axis] :][: lengths[axis]]
            for index in range(len(factor) if squared_norm > 0 else 0):
                factor[index] = tensor[index] / math.sqrt(squared_norm)

        # Multiply out in the order of `multiply_factors`, so that a bank of these factors has the same rounding.
        taps[0] = 1
        row_count = 1
        for axis in range(axis_count):
            factor = factors[offsets[axis] + filter_index * lengths[axis] :][: lengths[axis]]
            for row_index in range(row_count - 1, -1, -1):  # backwards, since the rows overwrite their weights
                weight = taps[row_index]
                row = taps[row_index * len(factor) :]
                for index in range(len(factor)):
                    row[index] = weight * factor[index]
            row_count *= len(factor)
