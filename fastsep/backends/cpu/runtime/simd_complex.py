"""Registers of complex numbers in NumPy's layout, where the real and imaginary parts alternate."""

from typing import Any

from llvmlite import ir

from fastsep.backends.cpu.runtime.simd import I32, Block, define_intrinsic

_FLAGS = ["contract"]  # without an explicit flag Numba adds all fast-math flags


def _emit_shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


@define_intrinsic
def take_even_lanes(_: Any, first: Any, second: Any) -> Any:
    """The real parts of two registers, in one."""
    indices = list(range(0, 2 * first.lane_count, 2))

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = (builder.extract_value(value, 0) for value in args)
        return first.pack_registers(builder, [_emit_shuffle(builder, low, high, indices)])

    return first(first, second), emit_ir


@define_intrinsic
def interleave_lanes(_: Any, real: Any, imaginary: Any) -> Any:
    """A block of two registers, from one register of each part."""
    block = Block(real.dtype, 2)
    lane_count = block.lane_count

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, second = (builder.extract_value(value, 0) for value in args)
        indices = [index // 2 + index % 2 * lane_count for index in range(2 * lane_count)]
        halves = indices[:lane_count], indices[lane_count:]
        return block.pack_registers(builder, [_emit_shuffle(builder, first, second, half) for half in halves])

    return block(real, imaginary), emit_ir


@define_intrinsic
def multiply_conjugate(_: Any, left: Any, right: Any) -> Any:
    """`left * conj(right)`, for two registers."""
    lanes = range(left.lane_count)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, second = (builder.extract_value(value, 0) for value in args)
        real_parts = _emit_shuffle(builder, second, second, [lane & ~1 for lane in lanes])
        imaginary_parts = _emit_shuffle(builder, second, second, [lane | 1 for lane in lanes])
        swapped = _emit_shuffle(builder, first, first, [lane ^ 1 for lane in lanes])
        direct = builder.fmul(first, real_parts, flags=_FLAGS)
        crossed = builder.fmul(swapped, imaginary_parts, flags=_FLAGS)
        sums = builder.fadd(direct, crossed, flags=_FLAGS)
        differences = builder.fsub(direct, crossed, flags=_FLAGS)
        alternating = [lane + lane % 2 * len(lanes) for lane in lanes]
        return left.pack_registers(builder, [_emit_shuffle(builder, sums, differences, alternating)])

    return left(left, right), emit_ir
