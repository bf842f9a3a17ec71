"""The fast path for atoms that meet no edge and no weights, and whose blocks of registers all have one shape.

The offsets within a block then stay in the processor's registers, where `atoms` loads one for each access to the
residual. That holds for most filters: rows of one, two or four registers, and signals.
"""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline
from fastsep.backends.cpu.runtime.simd import count_lanes, fma, make_register, reduce_sum
from fastsep.backends.cpu.runtime.simd_memory import load_like, load_scalar, store_vector
from fastsep.backends.cpu.working_set.atoms import UNROLL, Atoms


class BlockPattern(NamedTuple):
    second: int  # the offsets of a block's registers from its first
    third: int
    fourth: int
    steps: Array  # from each block to the next, and zero after the last; empty if the blocks differ in shape


@compile_inline
def find_block_pattern(register_offsets: Array, steps: Array) -> BlockPattern:
    """`steps` is scratch space for the pattern."""
    block_count = len(register_offsets) // UNROLL
    is_regular = True
    for block_index in range(block_count):
        first_register = block_index * UNROLL
        block_offset = register_offsets[first_register]
        for member in range(1, UNROLL):
            is_regular &= register_offsets[first_register + member] - block_offset == register_offsets[member]
        steps[block_index] = register_offsets[min(block_index + 1, block_count - 1) * UNROLL] - block_offset
    return BlockPattern(
        register_offsets[1], register_offsets[2], register_offsets[3], steps[: block_count * is_regular]
    )


@compile_inline
def correlate_regular_atom(values: Array, offset: int, pattern: BlockPattern, atoms: Atoms, first_tap: int) -> Any:
    register = make_register(values, atoms.half_width)
    lane_count = count_lanes(register)
    first_sum = second_sum = third_sum = fourth_sum = register
    block_index = 0
    while True:  # LLVM would unroll a loop with a known count, which costs more than it saves on so few blocks
        tap_index = first_tap + block_index * UNROLL * lane_count
        first_sum = _add_product(first_sum, atoms, tap_index, values, offset)
        second_sum = _add_product(second_sum, atoms, tap_index + lane_count, values, offset + pattern.second)
        third_sum = _add_product(third_sum, atoms, tap_index + 2 * lane_count, values, offset + pattern.third)
        fourth_sum = _add_product(fourth_sum, atoms, tap_index + 3 * lane_count, values, offset + pattern.fourth)
        step = load_scalar(pattern.steps, block_index)
        if step == 0:
            return reduce_sum((first_sum + second_sum) + (third_sum + fourth_sum))
        offset += step
        block_index += 1


@compile_inline
def _add_product(total: Any, atoms: Atoms, tap_index: int, values: Array, offset: int) -> Any:
    return fma(load_like(total, atoms.taps, tap_index), load_like(total, values, offset), total)


@compile_inline
def _add_taps(values: Array, offset: int, atoms: Atoms, tap_index: int, scale: Any) -> Any:
    register = make_register(values, atoms.half_width)
    return fma(scale, load_like(register, atoms.taps, tap_index), load_like(register, values, offset))


@compile_inline
def add_regular_atom(
    values: Array, offset: int, pattern: BlockPattern, atoms: Atoms, first_tap: int, scale: Any
) -> None:
    lane_count = count_lanes(make_register(values, atoms.half_width))
    block_index = 0
    while True:
        tap_index = first_tap + block_index * UNROLL * lane_count
        first = _add_taps(values, offset, atoms, tap_index, scale)
        second = _add_taps(values, offset + pattern.second, atoms, tap_index + lane_count, scale)
        third = _add_taps(values, offset + pattern.third, atoms, tap_index + 2 * lane_count, scale)
        fourth = _add_taps(values, offset + pattern.fourth, atoms, tap_index + 3 * lane_count, scale)
        store_vector(values, offset + pattern.fourth, fourth)  # in reverse, since padding repeats the last offset
        store_vector(values, offset + pattern.third, third)
        store_vector(values, offset + pattern.second, second)
        store_vector(values, offset, first)
        step = load_scalar(pattern.steps, block_index)
        if step == 0:
            return
        offset += step
        block_index += 1
