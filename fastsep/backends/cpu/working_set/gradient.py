"""The gradient of the data term in the filters, from the non-zero codes and the residual alone.

A tile is summed in the working precision, and tiles in float64. In float32 the total then does not
depend on how the images are distributed among processes, but for a rare last digit.
"""

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution.padding import fill_zeros
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, make_register, make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_indexed, load_like, load_scalar, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import (
    UNROLL,
    Atoms,
    ResidualBuffer,
    compute_register_offsets,
    get_atom_offset,
)
from fastsep.backends.cpu.working_set.code_lists import CodeLists, unpack_key
from fastsep.backends.cpu.working_set.sparse_synthesis import ATOM_COST
from fastsep.backends.protocol import FilterGradient

# The number of partial sums follows the tiles, so that the result does not depend on the threads.
_MIN_TASK_COUNT = 8
_MAX_TASK_COUNT = 64
_TILES_PER_TASK = 4
_SUM_COST = 16  # of adding one partial sum, in multiply-adds


@compile_kernel
def _accumulate_gradient(
    queue: TaskQueue,
    tile_gradient: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    atoms: Atoms,
    lists: CodeLists,
    tile_indices: Array,
    partial_sums: Array,
) -> None:
    """A row of `partial_sums` holds a gradient, laid out like `atoms.taps`, and then the maps' energies."""
    block = make_zeros(make_register(tile_gradient, atoms.half_width), UNROLL)
    tap_count = atoms.taps.size
    task_count = len(partial_sums)
    for task in claim_tasks(queue):
        sums = partial_sums[task]
        for index in range(len(sums)):
            sums[index] = 0
        for tile_index in tile_indices[
            task * len(tile_indices) // task_count : (task + 1) * len(tile_indices) // task_count
        ]:
            tile = residual.tiles[tile_index]
            register_offsets = int_scratch[: len(atoms.register_corners)]
            compute_register_offsets(tile, atoms, register_offsets)
            fill_zeros(tile_gradient, 0, tap_count)
            start = lists.starts[tile_index]
            for slot in range(start, start + lists.lengths[tile_index]):
                filter_index, z, y, x = unpack_key(load_scalar(lists.keys, slot))
                value = load_scalar(lists.values, slot)
                offset = get_atom_offset(tile, z, y, x)
                sums[tap_count + filter_index] += np.float64(value) * value
                for register_index in range(0, len(register_offsets), UNROLL):
                    tap_index = filter_index * atoms.taps.shape[1] + register_index * count_lanes(block)
                    patch = load_indexed(block, residual.values, offset, register_offsets, register_index)
                    store_vector(
                        tile_gradient, tap_index, fma(value, patch, load_like(block, tile_gradient, tap_index))
                    )
            for tap_index in range(tap_count):
                sums[tap_index] += tile_gradient[tap_index]


@compile_kernel
def _reduce_partial_sums(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    partial_sums: Array,
    padded_length: int,
    padded_width: int,
    negative_gradient: Array,
    map_energies: Array,
) -> None:
    """A task sums one filter into the first partial sum, and copies its `(rows, width)` taps without their padding."""
    filter_count, row_count, width = negative_gradient.shape
    for filter_index in claim_tasks(queue):
        totals = partial_sums[0][filter_index * padded_length :]
        energy = partial_sums[0, filter_count * padded_length + filter_index]
        for part_index in range(1, len(partial_sums)):
            sums = partial_sums[part_index][filter_index * padded_length :]
            for tap_index in range(padded_length):
                totals[tap_index] += sums[tap_index]
            energy += partial_sums[part_index, filter_count * padded_length + filter_index]
        map_energies[filter_index] = energy
        for row in range(row_count):
            for column in range(width):
                negative_gradient[filter_index, row, column] = load_scalar(totals, row * padded_width + column)


def compute_filter_gradient(
    residual: ResidualBuffer, atoms: Atoms, lists: CodeLists, is_selected: Array, filter_shape: Shape
) -> FilterGradient:
    """For the selected tiles' codes. `filter_shape` is that of one dense filter, with its channels."""
    selected_lengths = lists.lengths * is_selected
    tile_indices = selected_lengths.nonzero()[0]
    tile_count = len(tile_indices)
    filter_count, padded_length = atoms.taps.shape
    task_count = min(max(_MIN_TASK_COUNT, tile_count // _TILES_PER_TASK), _MAX_TASK_COUNT, max(tile_count, 1))
    partial_sums = np.empty((task_count, atoms.taps.size + filter_count))
    cost = ATOM_COST * padded_length * int(lists.lengths.dot(is_selected))
    register_count = len(atoms.register_corners)
    scratch = ScratchSize(atoms.taps.dtype, atoms.taps.size + 16, register_count)  # `fill_zeros` rounds up
    run_kernel(_accumulate_gradient, task_count, cost, scratch, residual, atoms, lists, tile_indices, partial_sums)

    width = filter_shape[-1]
    padded_width = round_up(width, padded_length // register_count)
    gradient = FilterGradient(np.empty((filter_count, *filter_shape)), np.empty(filter_count))
    outputs = gradient.negative_gradient.reshape(filter_count, -1, width), gradient.map_energies
    cost = _SUM_COST * partial_sums.size
    run_kernel(_reduce_partial_sums, filter_count, cost, scratch, partial_sums, padded_length, padded_width, *outputs)
    return gradient
