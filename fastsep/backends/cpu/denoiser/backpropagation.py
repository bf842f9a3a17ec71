"""The convolutions and the shrinkage of a stage on small crops, and their reverse-mode derivative, for training.

A crop is flattened to one cyclic signal, in which the end of each row continues into the next row. Both passes of a
separable filter are then the same loop with a different step, and a crop's maps stay in the second-level cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.convolution.padding import copy_range, fill_zeros
from fastsep.backends.cpu.denoiser.shrinkage import (
    PARAMETER_COUNT,
    ShrinkageOffsets,
    accumulate_group,
    apply_shrinkage,
    backpropagate_shrinkage,
    transpose_matrices,
)
from fastsep.backends.cpu.denoiser.unrolled import TAP_COUNT
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, get_lane_count, make_zeros, reduce_sum
from fastsep.backends.cpu.runtime.simd_memory import load_strided, load_vector, store_strided, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

CROP_SIZE = 48
_AREA = CROP_SIZE**2
_RADIUS = TAP_COUNT // 2
_MARGIN = _RADIUS * CROP_SIZE  # on each side of a map, for its cyclic extension
_MAP_STRIDE = compute_row_pitch(_AREA + 2 * _MARGIN, np.dtype(np.float32))
_BLOCK_REGISTERS = 9  # independent sums, which hide the latency of a multiply-add; they divide _AREA at any lane count

# The offsets of maps in a thread's scratch space. Those in the plural are of four maps.
_ESTIMATE = _MARGIN
_CONTEXTS = _ESTIMATE + _MAP_STRIDE  # blurred
_RESPONSES = _CONTEXTS + GROUP_SIZE * _MAP_STRIDE
_ROW_PASSES = _RESPONSES + GROUP_SIZE * _MAP_STRIDE  # of the analysis
_TEMPORARY = _ROW_PASSES + GROUP_SIZE * _MAP_STRIDE
_NOISE = _TEMPORARY + _MAP_STRIDE  # in the backward pass, the gradient with respect to it
_ENERGIES = _NOISE + _MAP_STRIDE  # likewise
_ESTIMATE_GRADIENT = _ENERGIES + GROUP_SIZE * _MAP_STRIDE
_CONTEXT_GRADIENTS = _ESTIMATE_GRADIENT + _MAP_STRIDE
_MAP_GRADIENTS = _CONTEXT_GRADIENTS + GROUP_SIZE * _MAP_STRIDE
_GRADIENT_ROW_PASSES = _MAP_GRADIENTS + GROUP_SIZE * _MAP_STRIDE
_LANE_SUMS = _GRADIENT_ROW_PASSES + GROUP_SIZE * _MAP_STRIDE


class FilterParameters(NamedTuple):
    """The parameters of a stage but its data weight, or their gradients."""

    analysis: Array  # (2, K, TAP_COUNT): vertical and horizontal factors
    table: Array
    synthesis: Array


@compile_subroutine
def _correlate_map(maps: Array, source: int, taps: Array, step: int, target: int, accumulates: bool) -> None:
    """Write or add `sum(taps[i] * source[pixel + (i - radius) * step])` to `target`. A negative `step` convolves.

    It also fills the margins of `source`.
    """
    lane_count = count_lanes(maps)
    copy_range(maps, source, maps, source + _AREA, _MARGIN)
    copy_range(maps, source + _AREA - _MARGIN, maps, source - _MARGIN, _MARGIN)
    for pixel_index in range(0, _AREA, _BLOCK_REGISTERS * lane_count):
        sums = make_zeros(maps, _BLOCK_REGISTERS)
        if accumulates:
            sums = load_strided(maps, target + pixel_index, lane_count, _BLOCK_REGISTERS)
        for tap_index in range(len(taps)):
            offset = source + pixel_index + (tap_index - _RADIUS) * step
            sums = fma(taps[tap_index], load_strided(maps, offset, lane_count, _BLOCK_REGISTERS), sums)
        store_vector(maps, target + pixel_index, sums)


@compile_subroutine
def _compute_tap_gradient(maps: Array, source: int, step: int, target_gradient: int, out: Array) -> None:
    """The gradient with respect to the taps of an earlier `_correlate_map` of `source`."""
    lane_count = count_lanes(maps)
    sums = make_zeros(maps, TAP_COUNT)
    for pixel_index in range(0, _AREA, lane_count):
        shifted = load_strided(maps, source + pixel_index - _RADIUS * step, step, TAP_COUNT)
        sums = fma(load_vector(maps, target_gradient + pixel_index), shifted, sums)
    store_vector(maps, _LANE_SUMS, sums)
    _reduce_lane_sums(maps, out)


@compile_inline
def _reduce_lane_sums(maps: Array, out: Array) -> None:
    for index in range(len(out)):
        out[index] = reduce_sum(load_vector(maps, _LANE_SUMS + index * count_lanes(maps)))


@compile_subroutine
def _analyze_group(maps: Array, image: int, factors: Array, group_index: int, row_passes: int, responses: int) -> None:
    for member_index in range(GROUP_SIZE):
        filter_index = group_index * GROUP_SIZE + member_index
        row_pass = row_passes + member_index * _MAP_STRIDE
        _correlate_map(maps, image, factors[1, filter_index], 1, row_pass, False)
        _correlate_map(
            maps, row_pass, factors[0, filter_index], CROP_SIZE, responses + member_index * _MAP_STRIDE, False
        )


@compile_subroutine
def _blur_context(maps: Array, offset: int, taps: Array) -> None:
    """In place. This operator is self-adjoint."""
    for map_offset in range(offset, offset + GROUP_SIZE * _MAP_STRIDE, _MAP_STRIDE):
        _correlate_map(maps, map_offset, taps, 1, _TEMPORARY, False)
        _correlate_map(maps, _TEMPORARY, taps, CROP_SIZE, map_offset, False)


@compile_subroutine
def _load_planes(planes: Array, maps: Array, offset: int) -> None:
    for plane_index in range(len(planes)):
        copy_range(planes, plane_index * _AREA, maps, offset + plane_index * _MAP_STRIDE, _AREA)


@compile_subroutine
def _store_planes(maps: Array, offset: int, planes: Array) -> None:
    for plane_index in range(len(planes)):
        copy_range(maps, offset + plane_index * _MAP_STRIDE, planes, plane_index * _AREA, _AREA)


@compile_kernel
def _run_forward_pass(
    queue: TaskQueue, maps: Array, _: Array, parameters: FilterParameters, blur_taps: Array, inputs: Array, out: Array
) -> None:
    for crop_index in claim_tasks(queue):
        _load_planes(inputs[crop_index], maps, _ESTIMATE)
        _blur_context(maps, _CONTEXTS, blur_taps)
        fill_zeros(maps, _NOISE, _AREA)
        copy_range(maps, _CONTEXTS, maps, _ENERGIES, GROUP_SIZE * _MAP_STRIDE)
        for group_index in range(len(parameters.table)):
            _analyze_group(maps, _ESTIMATE, parameters.analysis, group_index, _ROW_PASSES, _RESPONSES)
            for pixel_index in range(0, _AREA, count_lanes(maps)):
                responses = load_strided(maps, _RESPONSES + pixel_index, _MAP_STRIDE, GROUP_SIZE)
                context = load_strided(maps, _CONTEXTS + pixel_index, _MAP_STRIDE, GROUP_SIZE)
                noise, energy = apply_shrinkage(parameters.table, group_index * PARAMETER_COUNT, responses, context)
                store_strided(maps, _RESPONSES + pixel_index, _MAP_STRIDE, noise)
                accumulate_group(maps, _ENERGIES + pixel_index, _MAP_STRIDE, energy)
            for member_index in range(GROUP_SIZE):
                filter_index = group_index * GROUP_SIZE + member_index
                noise_map = _RESPONSES + member_index * _MAP_STRIDE
                _correlate_map(maps, noise_map, parameters.synthesis[0, filter_index], -CROP_SIZE, _TEMPORARY, False)
                _correlate_map(maps, _TEMPORARY, parameters.synthesis[1, filter_index], -1, _NOISE, True)
        _store_planes(maps, _NOISE, out[crop_index])


@compile_subroutine
def _compute_factor_gradients(
    maps: Array, source: int, image: int, row_pass: int, factors: Array, filter_index: int, out: Array
) -> None:
    """The gradient of `<source, analyze(image)>` with respect to the factors of one filter.

    It leaves the vertical convolution of `source` in the temporary map.
    """
    _correlate_map(maps, source, factors[0, filter_index], -CROP_SIZE, _TEMPORARY, False)
    _compute_tap_gradient(maps, row_pass, CROP_SIZE, source, out[0, filter_index])
    _compute_tap_gradient(maps, image, 1, _TEMPORARY, out[1, filter_index])


@compile_kernel
def _run_backward_pass(
    queue: TaskQueue,
    maps: Array,
    _: Array,
    parameters: FilterParameters,
    transposed_table: Array,
    blur_taps: Array,
    inputs: Array,
    output_gradients: Array,
    input_gradients: Array,
    crop_gradients: FilterParameters,
) -> None:
    offsets = ShrinkageOffsets(_RESPONSES, _CONTEXTS, _MAP_GRADIENTS, _ENERGIES, _CONTEXT_GRADIENTS)
    lane_sums = maps[_LANE_SUMS:]
    for crop_index in claim_tasks(queue):
        _load_planes(inputs[crop_index], maps, _ESTIMATE)
        _blur_context(maps, _CONTEXTS, blur_taps)
        _load_planes(output_gradients[crop_index], maps, _NOISE)
        fill_zeros(maps, _ESTIMATE_GRADIENT, _AREA)
        copy_range(maps, _ENERGIES, maps, _CONTEXT_GRADIENTS, GROUP_SIZE * _MAP_STRIDE)
        for group_index in range(len(parameters.table)):
            _analyze_group(maps, _ESTIMATE, parameters.analysis, group_index, _ROW_PASSES, _RESPONSES)
            _analyze_group(maps, _NOISE, parameters.synthesis, group_index, _GRADIENT_ROW_PASSES, _MAP_GRADIENTS)
            fill_zeros(lane_sums, 0, PARAMETER_COUNT * count_lanes(maps))
            backpropagate_shrinkage(
                maps,
                offsets,
                _MAP_STRIDE,
                _AREA,
                parameters.table[group_index],
                transposed_table[group_index],
                lane_sums,
            )
            _reduce_lane_sums(maps, crop_gradients.table[crop_index, group_index])
            for member_index in range(GROUP_SIZE):
                filter_index = group_index * GROUP_SIZE + member_index
                member_offset = member_index * _MAP_STRIDE
                _compute_factor_gradients(
                    maps,
                    _RESPONSES + member_offset,
                    _NOISE,
                    _GRADIENT_ROW_PASSES + member_offset,
                    parameters.synthesis,
                    filter_index,
                    crop_gradients.synthesis[crop_index],
                )
                _compute_factor_gradients(
                    maps,
                    _MAP_GRADIENTS + member_offset,
                    _ESTIMATE,
                    _ROW_PASSES + member_offset,
                    parameters.analysis,
                    filter_index,
                    crop_gradients.analysis[crop_index],
                )
                _correlate_map(maps, _TEMPORARY, parameters.analysis[1, filter_index], -1, _ESTIMATE_GRADIENT, True)
        _blur_context(maps, _CONTEXT_GRADIENTS, blur_taps)
        _store_planes(maps, _ESTIMATE_GRADIENT, input_gradients[crop_index])


def _run_on_crops(kernel: Callable[..., None], inputs: Array, parameters: FilterParameters, *arguments: Any) -> None:
    scratch_size = ScratchSize(inputs.dtype, _LANE_SUMS + PARAMETER_COUNT * get_lane_count(inputs.dtype))
    cost = 4 * len(inputs) * _AREA * parameters.analysis.size
    run_kernel(kernel, len(inputs), cost, scratch_size, parameters, *arguments)


def run_forward_pass(parameters: FilterParameters, blur_taps: Array, inputs: Array) -> Array:
    """From the estimate and the four context maps of each crop, the synthesized noise and the next context.

    `inputs` and the result are contiguous, of shape `(crops, 1 + GROUP_SIZE, CROP_SIZE, CROP_SIZE)`.
    """
    outputs = np.empty_like(inputs)
    _run_on_crops(_run_forward_pass, inputs, parameters, blur_taps, inputs, outputs)
    return outputs


def run_backward_pass(
    parameters: FilterParameters, blur_taps: Array, inputs: Array, output_gradients: Array
) -> tuple[FilterParameters, Array]:
    """The gradients with respect to the `parameters` and the `inputs` of `run_forward_pass`."""
    input_gradients = np.empty_like(inputs)
    crop_gradients = FilterParameters(*(np.empty((len(inputs), *field.shape), field.dtype) for field in parameters))
    arguments = transpose_matrices(parameters.table), blur_taps, inputs, output_gradients, input_gradients
    _run_on_crops(_run_backward_pass, inputs, parameters, *arguments, crop_gradients)
    return FilterParameters(*(field.sum(axis=0) for field in crop_gradients)), input_gradients
