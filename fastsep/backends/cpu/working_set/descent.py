"""Coordinate descent on the listed codes of each tile."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.penalty_methods import apply_prox
from fastsep.backends.cpu.proximal.packed_regularizer import PackedRegularizer, get_l1_weight
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import (
    REGISTER_COUNT,
    count_registers,
    fma,
    make_register,
    make_zeros,
    reduce_sum,
)
from fastsep.backends.cpu.runtime.simd_memory import load_indexed, load_like, load_scalar, store_indexed
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks
from fastsep.backends.cpu.working_set.atoms import (
    UNROLL,
    Atoms,
    ResidualBuffer,
    add_atom,
    add_boundary_atom,
    add_interior_atom,
    apply_weights,
    compute_curvature,
    compute_register_offsets,
    correlate_atom,
    find_interior,
    locate_atom,
)
from fastsep.backends.cpu.working_set.code_lists import CodeLists, store_code, unpack_key
from fastsep.backends.cpu.working_set.regular_atoms import (
    BlockPattern,
    add_regular_atom,
    correlate_regular_atom,
    find_block_pattern,
)
from fastsep.backends.cpu.working_set.tile_order import TileOrder, claim_sweep, create_tile_order, finish_sweep
from fastsep.backends.protocol import MAX_SWEEP_COUNT

_STEP_COST = 6  # of a coordinate step for each tap, in the time of a scan's multiply-adds
MIN_CURVATURE = 1e8  # times the least normal number: an atom below it meets no weighted pixel, and leaves the list
# A sweep interleaves this many parts of a list. Successive atoms then seldom overlap, so that the
# processor works on several at once, and the order changes between sweeps, which speeds convergence.
INTERLEAVE = 8
# How many of an atom's registers an epoch can keep loaded, besides UNROLL.
_SMALL_BLOCK, _MEDIUM_BLOCK, _LARGE_BLOCK = (min(factor * UNROLL, REGISTER_COUNT // 2) for factor in (2, 3, 4))
_MAX_HELD_COUNT = 16 if REGISTER_COUNT == 32 else 0  # an atom whose taps and pixels stay loaded needs no other path


class SweepPlan(NamedTuple):
    """A `SCHEDULE` for each image, resolved to the tiles."""

    schedule: Array
    sweep_counts: Array  # for each tile
    has_violation: Array  # for each tile; in the others, momentum would cause new violations
    ridge: float


class _StepRule(NamedTuple):
    """What the steps of one sweep share, in the working precision."""

    penalty: Any
    allows_negative: Any
    ridge: Any
    initial_ridge: Any  # the ridge in a correction sweep, where a code is its initial value plus the sweep's variable


@cache
def _get_code_prototype(dtype: np.dtype) -> Array:
    """An empty array of the record that holds a code in the scratch space during a sweep."""
    floats = [(name, dtype) for name in ("value", "initial_value", "step", "lam")]
    return np.empty(0, np.dtype([("key", np.int64), ("tagged_offset", np.int64), *floats], align=True))


def estimate_sweep_cost(atoms: Atoms, code_count: int, epoch_count: int) -> int:
    """The time of a sweep, in a scan's multiply-adds."""
    return _STEP_COST * atoms.taps.shape[1] * code_count * (epoch_count + 1)


@compile_inline
def _take_step(code: Any, correlation: Any, rule: _StepRule) -> Any:
    """Update the code's value from its atom's correlation with the residual, and return the decrease."""
    value = code.value
    ridge_gradient = rule.ridge * value + rule.initial_ridge * code.initial_value
    argument = (value - code.step * ridge_gradient) + code.step * correlation
    new_value = apply_prox(rule.penalty, argument, code.lam, code.step)
    new_value -= rule.allows_negative * apply_prox(
        rule.penalty, -argument, code.lam, code.step
    )  # no branch on the sign
    code.value = new_value
    return value - new_value


@compile_subroutine
def _run_regular_epoch(values: Array, atoms: Atoms, pattern: BlockPattern, codes: Array, rule: _StepRule) -> None:
    """One coordinate step on each of these codes, whose atoms meet no edge and no weights."""
    for code_index in range(len(codes)):
        code = codes[code_index]
        first_tap = unpack_key(code.key)[0] * atoms.taps.shape[1]
        correlation = correlate_regular_atom(values, code.tagged_offset, pattern, atoms, first_tap)
        add_regular_atom(values, code.tagged_offset, pattern, atoms, first_tap, _take_step(code, correlation, rule))


@compile_subroutine
def _run_epoch(
    block: Any,
    residual: ResidualBuffer,
    tile_index: int,
    atoms: Atoms,
    register_offsets: Array,
    codes: Array,
    rule: _StepRule,
) -> None:
    """One coordinate step on each code.

    An atom's first registers, as many as `block` has, stay loaded from the correlation to the update.
    """
    tile = residual.tiles[tile_index]
    held_count = count_registers(block)
    for code_index in range(len(codes)):
        code = codes[code_index]
        tagged_offset = code.tagged_offset
        offset = max(tagged_offset, ~tagged_offset)
        first_tap = unpack_key(code.key)[0] * atoms.taps.shape[1]
        taps = load_like(block, atoms.taps, first_tap)
        patch = load_indexed(block, residual.values, offset, register_offsets, 0)
        correlation = reduce_sum(taps * patch)
        if len(register_offsets) > held_count:
            correlation += correlate_atom(
                residual.values, offset, register_offsets, atoms, atoms.taps, first_tap, held_count
            )
        decrease = _take_step(code, correlation, rule)
        if tagged_offset < 0:
            add_boundary_atom(residual, tile, atoms, register_offsets, code.key, decrease)
            continue
        weighted_taps = apply_weights(taps, residual, offset, register_offsets, 0)
        store_indexed(residual.values, offset, register_offsets, 0, fma(decrease, weighted_taps, patch))
        add_interior_atom(residual, offset, register_offsets, atoms, first_tap, decrease, held_count)


@compile_subroutine
def _apply_regular_changes(values: Array, atoms: Atoms, pattern: BlockPattern, codes: Array) -> None:
    """Update the residual for the momentum of these codes."""
    for code_index in range(len(codes)):
        code = codes[code_index]
        decrease = code.initial_value - code.value
        if decrease != 0:
            first_tap = unpack_key(code.key)[0] * atoms.taps.shape[1]
            add_regular_atom(values, code.tagged_offset, pattern, atoms, first_tap, decrease)


@compile_inline
def _store_nonzeros(lists: CodeLists, slot: int, codes: Array, is_correction: Any) -> int:
    """Write the codes back from this slot on, and return the next free slot."""
    for code_index in range(len(codes)):
        code = codes[code_index]
        value = code.value + is_correction * code.initial_value
        store_code(lists, slot, code.key, value, value - code.initial_value)
        slot += value != 0
    return slot


@compile_subroutine
def _sweep_tile(
    residual: ResidualBuffer,
    tile_index: int,
    atoms: Atoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    plan: SweepPlan,
    int_scratch: Array,
    prototype: Array,
) -> None:
    real = atoms.taps.dtype.type
    tile = residual.tiles[tile_index]
    settings = plan.schedule[tile.image_index]
    lam = real(settings.lam)
    relaxation = real(settings.relaxation)
    momentum = real(settings.momentum * plan.has_violation[tile_index])
    is_correction = real(settings.is_correction)
    rule = _StepRule(
        regularizer.penalty, real(not regularizer.positive), real(plan.ridge), real(plan.ridge) * is_correction
    )
    register_offsets = int_scratch[: len(atoms.register_corners)]
    compute_register_offsets(tile, atoms, register_offsets)
    interior = find_interior(residual, tile, atoms.size)
    squared_norms = atoms.squared_norms[tile.folding_index]
    start = lists.starts[tile_index]
    length = lists.lengths[tile_index]
    pattern = find_block_pattern(register_offsets, int_scratch[len(register_offsets) : 2 * len(register_offsets)])
    is_regular = len(pattern.steps) > 0 and len(residual.weights) == 0 and len(register_offsets) > _MAX_HELD_COUNT
    codes = int_scratch[2 * len(register_offsets) :][: length * prototype.itemsize // 8].view(prototype.dtype)

    # Gather the list into the scratch space, in interleaved order: the regular codes from the front, the others from
    # the back.
    part_length = (length + INTERLEAVE - 1) // INTERLEAVE
    regular_count = 0
    first_general = length
    for first_slot in range(start, start + part_length):
        next_slot = first_slot
        while next_slot < start + length:  # a `range` with a variable step would divide
            slot = next_slot
            next_slot += part_length
            key = load_scalar(lists.keys, slot)
            filter_index, z, y, x = unpack_key(key)
            tagged_offset = locate_atom(interior, z, y, x)
            curvature = load_scalar(squared_norms, filter_index)
            if tagged_offset < 0 or len(residual.weights):
                curvature = compute_curvature(residual, tile, atoms, register_offsets, key)
            curvature += rule.ridge
            if curvature < MIN_CURVATURE * np.finfo(real).tiny:
                continue
            value = load_scalar(lists.values, slot)
            extrapolated = value + momentum * load_scalar(lists.last_changes, slot)
            keeps_sign = real((extrapolated > 0) == (value > 0))  # as a factor, since a branch would be mispredicted
            if is_regular and tagged_offset >= 0:
                code = codes[np.uint64(regular_count)]
                regular_count += 1
            else:
                first_general -= 1
                code = codes[np.uint64(first_general)]
            code.key = key
            code.tagged_offset = tagged_offset
            code.value = extrapolated * keeps_sign * (real(1) - is_correction)
            code.initial_value = value
            code.step = relaxation / curvature
            code.lam = lam * get_l1_weight(
                regularizer, filter_index, tile.image_index, tile.z + z, tile.y + y, tile.x + x
            )
    regular_codes = codes[:regular_count]
    general_codes = codes[first_general:]

    if momentum > 0:
        _apply_regular_changes(residual.values, atoms, pattern, regular_codes)
        for code_index in range(len(general_codes)):
            code = general_codes[code_index]
            decrease = code.initial_value - code.value
            if decrease != 0:
                add_atom(residual, tile, atoms, register_offsets, code.key, code.tagged_offset, decrease)

    register = make_register(atoms.taps, atoms.half_width)
    epoch_arguments = residual, tile_index, atoms, register_offsets, general_codes, rule
    # Codes at zero stay until the last epoch: dropping them earlier costs as many iterations as it saves steps.
    for _ in range(settings.epoch_count):  # a block's length is a compile-time constant
        _run_regular_epoch(residual.values, atoms, pattern, regular_codes, rule)
        if len(register_offsets) >= _LARGE_BLOCK:
            _run_epoch(make_zeros(register, _LARGE_BLOCK), *epoch_arguments)
        elif len(register_offsets) >= _MEDIUM_BLOCK:
            _run_epoch(make_zeros(register, _MEDIUM_BLOCK), *epoch_arguments)
        elif len(register_offsets) >= _SMALL_BLOCK:
            _run_epoch(make_zeros(register, _SMALL_BLOCK), *epoch_arguments)
        else:
            _run_epoch(make_zeros(register, UNROLL), *epoch_arguments)

    end = _store_nonzeros(lists, start, regular_codes, is_correction)
    lists.lengths[tile_index] = _store_nonzeros(lists, end, general_codes, is_correction) - start


@compile_kernel
def _sweep_tiles(
    queue: TaskQueue,
    float_scratch: Array,
    int_scratch: Array,
    residual: ResidualBuffer,
    atoms: Atoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    plan: SweepPlan,
    order: TileOrder,
    prototype: Array,
) -> None:
    for tile_index in claim_tasks(queue):
        sweep_id = claim_sweep(residual, order, tile_index)
        while sweep_id >= 0:
            _sweep_tile(residual, sweep_id // MAX_SWEEP_COUNT, atoms, lists, regularizer, plan, int_scratch, prototype)
            finish_sweep(order, sweep_id)
            sweep_id = claim_sweep(residual, order, tile_index)


def sweep_tiles(
    residual: ResidualBuffer,
    atoms: Atoms,
    lists: CodeLists,
    regularizer: PackedRegularizer,
    plan: SweepPlan,
    step_count: int,
    max_length: int,
) -> None:
    """Run the sweeps of `plan`, which take about `step_count` steps on lists of at most `max_length` codes."""
    prototype = _get_code_prototype(atoms.taps.dtype)
    capacity = max_length | 1023  # rounded up, so that successive calls share their scratch space
    scratch = ScratchSize(atoms.taps.dtype, 0, 2 * len(atoms.register_corners) + capacity * prototype.itemsize // 8)
    cost = estimate_sweep_cost(atoms, step_count, 0)
    order = create_tile_order(plan.sweep_counts)
    regularizer = regularizer._replace(ridge=None)  # the plan has it, so that one compiled kernel serves both cases
    run_kernel(
        _sweep_tiles, len(residual.tiles), cost, scratch, residual, atoms, lists, regularizer, plan, order, prototype
    )
