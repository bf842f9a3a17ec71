"""The learned shrinkage of the denoiser, on a group of four filters at a time, and its gradient.

From the responses `r` of a group and four context maps `c`, with 4 x 4 matrices::

    u = MIX r    t = BIAS + CONTEXT c    z = u / (1 + t^2 + u^2)

`u` are the coefficients, `t` their thresholds, and `z` the part of `u` that is attributed to noise. The group
passes `UNMIX z` to the synthesis filters, and adds `ENERGY (u z)`, a bounded measure of its energy, to the next
context.
"""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_register
from fastsep.backends.cpu.runtime.simd_memory import load_broadcast, load_strided, store_strided, store_vector

# Offsets in a group's row of the parameter table. Row `j` of a matrix multiplies input `j`.
MIX_OFFSET = 0
CONTEXT_OFFSET = 16
UNMIX_OFFSET = 32
ENERGY_OFFSET = 48
BIAS_OFFSET = 64
PARAMETER_COUNT = BIAS_OFFSET + GROUP_SIZE


class ShrinkageOffsets(NamedTuple):
    """Offsets in a flat array, each of four maps. The arguments of `backpropagate_shrinkage`."""

    responses: int  # overwritten with the noise maps, `UNMIX z`
    context: int
    map_gradients: int  # with respect to the noise maps; overwritten with those with respect to the responses
    energy_gradients: int
    context_gradients: int  # incremented


@compile_inline
def _apply_matrix(table: Array, offset: int, inputs: Any) -> Any:
    """The product of the matrix at `offset` and four registers."""
    result = load_broadcast(table, offset, GROUP_SIZE) * get_register(inputs, 0)
    result = fma(load_broadcast(table, offset + GROUP_SIZE, GROUP_SIZE), get_register(inputs, 1), result)
    result = fma(load_broadcast(table, offset + 2 * GROUP_SIZE, GROUP_SIZE), get_register(inputs, 2), result)
    return fma(load_broadcast(table, offset + 3 * GROUP_SIZE, GROUP_SIZE), get_register(inputs, 3), result)


@compile_inline
def _compute_gain(table: Array, group_offset: int, responses: Any, context: Any) -> Any:
    """`u`, `t` and the gain `z / u`."""
    coefficients = _apply_matrix(table, group_offset + MIX_OFFSET, responses)
    bias = load_broadcast(table, group_offset + BIAS_OFFSET, GROUP_SIZE)
    thresholds = _apply_matrix(table, group_offset + CONTEXT_OFFSET, context) + bias
    return coefficients, thresholds, 1 / fma(coefficients, coefficients, fma(thresholds, thresholds, 1))


@compile_inline
def apply_shrinkage(table: Array, group_offset: int, responses: Any, context: Any) -> Any:
    """`UNMIX z` and `ENERGY (u z)`, for the group whose parameters start at `group_offset`."""
    coefficients, _, gain = _compute_gain(table, group_offset, responses, context)
    noise = coefficients * gain
    energy = _apply_matrix(table, group_offset + ENERGY_OFFSET, coefficients * noise)
    return _apply_matrix(table, group_offset + UNMIX_OFFSET, noise), energy


@compile_inline
def accumulate_group(array: Array, offset: int, stride: int, increment: Any) -> None:
    """Add to four registers that lie `stride` elements apart."""
    store_strided(array, offset, stride, increment + load_strided(array, offset, stride, GROUP_SIZE))


@compile_inline
def _accumulate_matrix_row(lane_sums: Array, offset: int, input_register: Any, gradients: Any) -> None:
    lane_count = count_lanes(lane_sums)
    sums = load_strided(lane_sums, offset * lane_count, lane_count, GROUP_SIZE)
    store_vector(lane_sums, offset * lane_count, fma(input_register, gradients, sums))


@compile_inline
def _accumulate_outer_product(lane_sums: Array, offset: int, inputs: Any, gradients: Any) -> None:
    """Add to the gradient of the matrix at `offset`. Each parameter has one sum for each lane."""
    _accumulate_matrix_row(lane_sums, offset, get_register(inputs, 0), gradients)
    _accumulate_matrix_row(lane_sums, offset + GROUP_SIZE, get_register(inputs, 1), gradients)
    _accumulate_matrix_row(lane_sums, offset + 2 * GROUP_SIZE, get_register(inputs, 2), gradients)
    _accumulate_matrix_row(lane_sums, offset + 3 * GROUP_SIZE, get_register(inputs, 3), gradients)


@compile_subroutine
def backpropagate_shrinkage(
    maps: Array,
    offsets: ShrinkageOffsets,
    map_stride: int,
    pixel_count: int,
    parameters: Array,
    transposed: Array,
    lane_sums: Array,
) -> None:
    """The reverse-mode derivative of one group. `lane_sums` accumulates that of its `parameters`, for each lane.

    `transposed` is the group's row of `transpose_matrices`.
    """
    lane_count = count_lanes(maps)
    for pixel_index in range(0, pixel_count, lane_count):
        # Recomputing the forward pass is cheaper than storing its three intermediate maps.
        responses = load_strided(maps, offsets.responses + pixel_index, map_stride, GROUP_SIZE)
        context = load_strided(maps, offsets.context + pixel_index, map_stride, GROUP_SIZE)
        coefficients, thresholds, gain = _compute_gain(parameters, 0, responses, context)
        noise = coefficients * gain
        store_strided(maps, offsets.responses + pixel_index, map_stride, _apply_matrix(parameters, UNMIX_OFFSET, noise))

        map_gradient = load_strided(maps, offsets.map_gradients + pixel_index, map_stride, GROUP_SIZE)
        energy_gradient = load_strided(maps, offsets.energy_gradients + pixel_index, map_stride, GROUP_SIZE)
        _accumulate_outer_product(lane_sums, UNMIX_OFFSET, noise, map_gradient)
        _accumulate_outer_product(lane_sums, ENERGY_OFFSET, coefficients * noise, energy_gradient)

        product_gradient = _apply_matrix(transposed, ENERGY_OFFSET, energy_gradient)  # of u z
        noise_gradient = fma(product_gradient, coefficients, _apply_matrix(transposed, UNMIX_OFFSET, map_gradient))
        square_gradient = (noise_gradient * noise) * (gain * -2)  # twice the gradient of t^2 + u^2
        coefficient_gradient = fma(product_gradient, noise, noise_gradient * gain)
        coefficient_gradient = fma(square_gradient, coefficients, coefficient_gradient)
        threshold_gradient = square_gradient * thresholds
        _accumulate_outer_product(lane_sums, MIX_OFFSET, responses, coefficient_gradient)
        _accumulate_outer_product(lane_sums, CONTEXT_OFFSET, context, threshold_gradient)
        accumulate_group(lane_sums, BIAS_OFFSET * lane_count, lane_count, threshold_gradient)

        response_gradient = _apply_matrix(transposed, MIX_OFFSET, coefficient_gradient)
        context_gradient = _apply_matrix(transposed, CONTEXT_OFFSET, threshold_gradient)
        store_strided(maps, offsets.map_gradients + pixel_index, map_stride, response_gradient)
        accumulate_group(maps, offsets.context_gradients + pixel_index, map_stride, context_gradient)


def transpose_matrices(table: Array) -> Array:
    """The four matrices of each row of a parameter table, transposed and at their offsets."""
    matrices = table[:, :BIAS_OFFSET].reshape(-1, GROUP_SIZE, GROUP_SIZE)
    return matrices.swapaxes(1, 2).reshape(len(table), BIAS_OFFSET)
