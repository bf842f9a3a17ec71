"""Block coordinate descent under a `Coupling`: one proximal gradient step on each listed group."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, get_l1_weight
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import (
    UNROLL,
    Atoms,
    ResidualBuffer,
    add_boundary_atom,
    add_interior_atom,
    compute_curvature,
    compute_register_offsets,
    correlate_atom,
    find_interior,
    locate_atom,
)
from fastsep.backends.cpu.working_set.code_lists import CodeLists, store_code, unpack_key
from fastsep.backends.cpu.working_set.coupled.coupling import Coupling, write_tile_maps
from fastsep.backends.cpu.working_set.coupled.tile_maps import (
    Stencil,
    count_neighbors,
    create_stencil,
    get_map_offset,
    sum_differences,
)
from fastsep.backends.cpu.working_set.descent import INTERLEAVE, MIN_CURVATURE, SweepPlan, estimate_sweep_cost
from fastsep.backends.cpu.working_set.tile_order import TileOrder, claim_sweep, create_tile_order, finish_sweep
from fastsep.backends.protocol import MAX_SWEEP_COUNT

_FLOAT_FIELDS = (
    "value",  # the variable of the sweep; the code is `base + value`
    "base",  # zero, except in a correction sweep
    "initial_value",
    "next_value",
    "threshold",  # of the correlation
    "step",  # this and the next are set in the first code of a group
    "group_threshold",
)


class _TrimmedAtoms(NamedTuple):
    """Steps skip the zero registers around an atom, since the filter that gets a dense map is usually an impulse."""

    atoms: Atoms
    register_ranges: Array  # (K, 2): the first register and the end, which are multiples of UNROLL


def _trim_atoms(atoms: Atoms) -> _TrimmedAtoms:
    block_count = len(atoms.register_corners) // UNROLL
    has_taps = atoms.taps.reshape(len(atoms.taps), block_count, -1).any(axis=2)
    block_ranges = np.stack([has_taps.argmax(axis=1), block_count - has_taps[:, ::-1].argmax(axis=1)], axis=1)
    return _TrimmedAtoms(atoms, UNROLL * block_ranges)


@cache
def _get_code_prototype(dtype: np.dtype) -> Array:
    """An empty array of the record that holds a code in the scratch space during a sweep."""
    floats = [(name, dtype) for name in _FLOAT_FIELDS]
    return np.empty(0, np.dtype([("key", np.int64), ("tagged_offset", np.int64), *floats], align=True))


@compile_subroutine
def _gather_groups(
    residual: ResidualBuffer,
    tile_index: int,
    atoms: Atoms,
    register_offsets: Array,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    stencil: Stencil,
    plan: SweepPlan,
    codes: Array,
) -> int:
    """Fill `codes` with the listed groups in interleaved order, and return the number of codes.

    `next_value` is the value at which the sweep starts, after the momentum.
    """
    real = atoms.taps.dtype.type
    siblings = coupling.siblings[tile_index]
    first_tile = residual.tiles[tile_index]
    settings = plan.schedule[first_tile.image_index]
    momentum = real(settings.momentum * plan.has_violation[tile_index])
    is_correction = real(settings.is_correction)
    lam = real(regularizer.lam if coupling.group_weight else settings.lam)
    group_weight = real(coupling.group_weight)
    excess = real(max(settings.lam / regularizer.lam - 1, 0) if coupling.group_weight else 0)
    interior = find_interior(residual, first_tile, atoms.size)
    squared_norms = atoms.squared_norms[first_tile.folding_index]
    length = lists.lengths[tile_index]
    part_length = (length + INTERLEAVE - 1) // INTERLEAVE
    code_count = 0
    for first_index in range(part_length):
        index = first_index
        while index < length:  # a `range` with a variable step would divide
            key = load_scalar(lists.keys, lists.starts[tile_index] + index)
            filter_index, z, y, x = unpack_key(key)
            tagged_offset = locate_atom(interior, z, y, x)
            max_curvature = real(0)
            min_threshold = np.finfo(real).max
            for channel in range(len(siblings)):
                tile = residual.tiles[siblings[channel]]
                curvature = load_scalar(squared_norms, filter_index)
                if tagged_offset < 0 or len(residual.weights):
                    curvature = compute_curvature(residual, tile, atoms, register_offsets, key)
                max_curvature = max(max_curvature, curvature)
                slot = lists.starts[siblings[channel]] + index
                value = load_scalar(lists.values, slot)
                extrapolated = value + momentum * load_scalar(lists.last_changes, slot)
                keeps_sign = real(extrapolated * value > 0)
                channel_offset = tile.offset - first_tile.offset
                code = codes[code_count + channel]
                code.key = key
                code.tagged_offset = tagged_offset + (channel_offset if tagged_offset >= 0 else -channel_offset)
                code.initial_value = value
                code.base = value * is_correction
                code.value = value - code.base
                code.next_value = extrapolated * keeps_sign * (real(1) - is_correction)
                code.threshold = lam * get_l1_weight(
                    regularizer, filter_index, tile.image_index, tile.z + z, tile.y + y, tile.x + x
                )
                min_threshold = min(min_threshold, code.threshold)
            max_curvature += real(coupling.ridge)
            if len(coupling.smoothness):
                max_curvature += load_scalar(coupling.smoothness, filter_index) * real(count_neighbors(stencil, key))
            if max_curvature >= MIN_CURVATURE * np.finfo(real).tiny:
                codes[code_count].step = real(settings.relaxation) / max_curvature
                codes[code_count].group_threshold = group_weight + excess * (group_weight + min_threshold)
                code_count += len(siblings)
            index += part_length
    return code_count


@compile_inline
def _compute_next_values(
    residual: ResidualBuffer,
    atoms: Atoms,
    register_offsets: Array,
    first_register: int,
    group: Array,
    coupling: Coupling,
    map_buffer: Array,
    stencil: Stencil,
    allows_negative: Any,
) -> Any:
    """Set `next_value` to the soft threshold of a gradient step, and return the factor that the group norm adds."""
    real = atoms.taps.dtype.type
    key = group[0].key
    step = group[0].step
    filter_index = unpack_key(key)[0]
    first_tap = filter_index * atoms.taps.shape[1]
    squared_norm = 0.0
    for channel in range(len(group)):
        code = group[channel]
        offset = max(code.tagged_offset, ~code.tagged_offset)
        correlation = correlate_atom(
            residual.values, offset, register_offsets, atoms, atoms.taps, first_tap, first_register
        )
        correlation -= real(coupling.ridge) * (code.base + code.value)
        if len(map_buffer):
            differences = sum_differences(map_buffer, get_map_offset(coupling.maps, channel, key), stencil, key)
            correlation -= load_scalar(coupling.smoothness, filter_index) * differences
        argument = code.value + step * correlation
        threshold = step * code.threshold
        code.next_value = max(argument - threshold, real(0)) + allows_negative * min(argument + threshold, real(0))
        squared_norm += np.float64(code.next_value) * code.next_value
    if not coupling.group_weight:
        return real(1)
    return real(max(1 - step * group[0].group_threshold / math.sqrt(max(squared_norm, 1e-300)), 0.0))


@compile_subroutine
def _run_epoch(
    residual: ResidualBuffer,
    tile_index: int,
    trimmed: _TrimmedAtoms,
    register_offsets: Array,
    codes: Array,
    coupling: Coupling,
    map_buffer: Array,
    stencil: Stencil,
    allows_negative: Any,
    takes_steps: bool,
) -> None:
    """One step on each group. Unless it `takes_steps`, it only moves the codes to their `next_value`."""
    siblings = coupling.siblings[tile_index]
    atoms = trimmed.atoms
    first_code = 0
    while first_code < len(codes):
        group = codes[first_code : first_code + len(siblings)]
        first_code += len(siblings)
        filter_index = unpack_key(group[0].key)[0]
        first_register = load_scalar(trimmed.register_ranges, 2 * filter_index)
        leading_offsets = register_offsets[: load_scalar(trimmed.register_ranges, 2 * filter_index + 1)]
        factor = atoms.taps.dtype.type(1)
        if takes_steps:
            factor = _compute_next_values(
                residual, atoms, leading_offsets, first_register, group, coupling, map_buffer, stencil, allows_negative
            )
        for channel in range(len(group)):
            code = group[channel]
            new_value = factor * code.next_value
            decrease = code.value - new_value
            if decrease == 0:
                continue
            if code.tagged_offset < 0:
                add_boundary_atom(
                    residual, residual.tiles[siblings[channel]], atoms, register_offsets, code.key, decrease
                )
            else:
                first_tap = filter_index * atoms.taps.shape[1]
                add_interior_atom(
                    residual, code.tagged_offset, leading_offsets, atoms, first_tap, decrease, first_register
                )
            code.value = new_value
            if len(map_buffer):
                map_buffer[get_map_offset(coupling.maps, channel, code.key)] = code.base + new_value


@compile_subroutine
def _scatter_groups(lists: CodeLists, siblings: Array, codes: Array) -> None:
    """Write back the groups that have a non-zero."""
    length = 0
    for first_code in range(0, len(codes), len(siblings)):
        has_nonzero = False
        for channel in range(len(siblings)):
            code = codes[first_code + channel]
            value = code.base + code.value
            store_code(lists, lists.starts[siblings[channel]] + length, code.key, value, value - code.initial_value)
            has_nonzero |= value != 0
        length += has_nonzero
    for sibling in siblings:
        lists.lengths[sibling] = length


@compile_subroutine
def _sweep_siblings(
    map_buffer: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    tile_index: int,
    trimmed: _TrimmedAtoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    plan: SweepPlan,
    prototype: Array,
) -> None:
    atoms = trimmed.atoms
    real = atoms.taps.dtype.type
    tile = residual.tiles[tile_index]
    siblings = coupling.siblings[tile_index]
    register_offsets = int_scratch[: len(atoms.register_corners)]
    compute_register_offsets(tile, atoms, register_offsets)
    stencil = create_stencil(coupling.maps, residual, tile_index)
    word_count = len(siblings) * lists.lengths[tile_index] * prototype.itemsize // 8
    records = int_scratch[len(register_offsets) :][:word_count].view(prototype.dtype)
    code_count = _gather_groups(
        residual, tile_index, atoms, register_offsets, lists, regularizer, coupling, stencil, plan, records
    )
    codes = records[:code_count]
    allows_negative = real(not regularizer.positive)
    write_tile_maps(map_buffer, coupling, residual, lists, tile_index, real(1))
    for epoch in range(plan.schedule[tile.image_index].epoch_count + 1):  # the first applies the momentum
        _run_epoch(
            residual,
            tile_index,
            trimmed,
            register_offsets,
            codes,
            coupling,
            map_buffer,
            stencil,
            allows_negative,
            epoch > 0,
        )
    write_tile_maps(map_buffer, coupling, residual, lists, tile_index, real(0))
    _scatter_groups(lists, siblings, codes)


@compile_kernel
def _sweep_coupled_tiles(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    trimmed: _TrimmedAtoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    plan: SweepPlan,
    order: TileOrder,
    prototype: Array,
) -> None:
    map_buffer = float_scratch[: coupling.maps.length if len(coupling.smoothness) else 0]
    map_buffer[:] = 0
    for task_index in claim_tasks(queue):
        sweep_id = claim_sweep(residual, order, coupling.first_tiles[task_index])
        while sweep_id >= 0:
            tile_index = sweep_id // MAX_SWEEP_COUNT
            _sweep_siblings(
                map_buffer, int_scratch, residual, tile_index, trimmed, lists, regularizer, coupling, plan, prototype
            )
            finish_sweep(order, sweep_id)
            sweep_id = claim_sweep(residual, order, coupling.first_tiles[task_index])


def sweep_coupled_tiles(
    residual: ResidualBuffer,
    atoms: Atoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    coupling: Coupling,
    plan: SweepPlan,
    step_count: int,
    max_length: int,
) -> None:
    """As `sweep_tiles`."""
    prototype = _get_code_prototype(atoms.taps.dtype)
    capacity = max_length * coupling.siblings.shape[1] | 1023  # rounded up, so that calls share their scratch space
    int_count = len(atoms.register_corners) + capacity * prototype.itemsize // 8
    run_kernel(
        _sweep_coupled_tiles,
        len(coupling.first_tiles),
        estimate_sweep_cost(atoms, step_count, 0),
        ScratchSize(atoms.taps.dtype, coupling.maps.length, int_count),
        residual,
        _trim_atoms(atoms),
        lists,
        regularizer,
        coupling,
        plan,
        create_tile_order(plan.sweep_counts),
        prototype,
    )
