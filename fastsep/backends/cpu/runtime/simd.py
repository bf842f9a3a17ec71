"""Explicit SIMD vectors for kernels, lowered to LLVM's portable vector type.

A value is a *block* of one or more vector registers. Arithmetic operators, `min`, `max`, `math.sqrt`
and `math.asinh` act on each lane, so one function serves scalars and blocks. A scalar operand is cast
to the block's dtype and broadcast. `simd_memory` loads and stores blocks.

An intrinsic receives the Numba types of its arguments, and returns its signature and a function that
emits LLVM IR for their values, `args`.
"""

import math
import operator
import platform
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable


def _detect_vector_bytes() -> int:
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    if "+avx512f" in features:
        return 64
    return 32 if platform.machine().lower() in ("x86_64", "amd64") else 16


VECTOR_BYTES = _detect_vector_bytes()
REGISTER_COUNT = 16 if VECTOR_BYTES == 32 else 32
TAG_COUNT = 4  # values that `tag_magnitude` can store in the lowest bits of a float
I32 = ir.IntType(32)

define_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic(prefer_literal=True)


def get_lane_count(dtype: np.dtype) -> int:
    """The number of elements of `dtype` in one register."""
    return VECTOR_BYTES // dtype.itemsize


class Block(types.Type):
    """The Numba type of `register_count` registers of `dtype`, by default of the full vector width."""

    def __init__(self, dtype: Any, register_count: int = 1, lane_count: int = 0) -> None:
        self.dtype = dtype
        self.register_count = register_count
        self.lane_count = lane_count or VECTOR_BYTES * 8 // dtype.bitwidth
        self.vector_type = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lane_count)
        self.integer_vector_type = ir.VectorType(ir.IntType(dtype.bitwidth), self.lane_count)
        super().__init__(f"Block({dtype}, {register_count}, {self.lane_count})")

    def pack_registers(self, builder: Any, registers: list[Any]) -> Any:
        return cgutils.pack_array(builder, registers)

    def unpack_registers(self, context: Any, builder: Any, value_type: Any, value: Any) -> list[Any]:
        """A value as the registers of this block: a smaller block is repeated, and a scalar is broadcast."""
        if isinstance(value_type, Block):
            indices = range(self.register_count)
            return [builder.extract_value(value, index % value_type.register_count) for index in indices]
        scalar = context.cast(builder, value, value_type, self.dtype)
        return [emit_broadcast(builder, self.vector_type, scalar)] * self.register_count

    def call_llvm_intrinsic(self, builder: Any, name_template: str, result_type: Any, *operands: Any) -> Any:
        """`name_template` has a placeholder for the suffix of the vector type."""
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        name = "llvm." + name_template.format(f"v{self.lane_count}f{self.dtype.bitwidth}")
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(block.vector_type, block.register_count))


def _infer_block(prototype: Any, register_count: int = 1) -> Block:
    """The block with the dtype of `prototype`, which is an array or a block, and with the lane count of a block."""
    return Block(prototype.dtype, register_count, prototype.lane_count if isinstance(prototype, Block) else 0)


def _find_largest_block(*operand_types: Any) -> Any:
    blocks = [operand_type for operand_type in operand_types if isinstance(operand_type, Block)]
    return max(blocks, key=lambda block: block.register_count, default=None)


def emit_broadcast(builder: Any, vector_type: Any, scalar: Any) -> Any:
    vector = builder.insert_element(vector_type(None), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, vector_type.count)(None))


def emit_lane_mask(builder: Any, block: Block, first_lane: Any, end_lane: Any) -> Any:
    """A vector of booleans that is true for `first_lane <= lane < end_lane`."""
    vector_type = block.integer_vector_type
    lane_indices = vector_type(list(range(block.lane_count)))
    lower_bounds = emit_broadcast(builder, vector_type, builder.trunc(first_lane, vector_type.element))
    upper_bounds = emit_broadcast(builder, vector_type, builder.trunc(end_lane, vector_type.element))
    is_from_first = builder.icmp_signed(">=", lane_indices, lower_bounds)
    return builder.and_(is_from_first, builder.icmp_signed("<", lane_indices, upper_bounds))


def _emit_bitmask(context: Any, builder: Any, booleans: Any) -> Any:
    """The integer whose bit `lane` is that lane of a vector of booleans."""
    bits = builder.bitcast(booleans, ir.IntType(booleans.type.count))
    return builder.zext(bits, context.get_value_type(types.intp))


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _emit_lanewise(
    context: Any, builder: Any, signature: Any, args: Any, emit_lane_operation: Callable[..., Any]
) -> Any:
    """Apply `emit_lane_operation(builder, *registers)` to the corresponding registers of all operands."""
    block = signature.return_type
    operands = [block.unpack_registers(context, builder, *pair) for pair in zip(signature.args, args, strict=True)]
    return block.pack_registers(
        builder, [emit_lane_operation(builder, *registers) for registers in zip(*operands, strict=True)]
    )


@define_intrinsic
def count_lanes(_: Any, prototype: Any) -> Any:
    """The lane count of a block, or of an array's dtype, as a constant."""
    lane_count = _infer_block(prototype).lane_count
    return types.intp(prototype), lambda context, *_: context.get_constant(types.intp, lane_count)


@define_intrinsic
def count_registers(_: Any, block: Any) -> Any:
    """The register count of a block, as a constant."""
    return types.intp(block), lambda context, *_: context.get_constant(types.intp, block.register_count)


@define_intrinsic
def make_zeros(_: Any, prototype: Any, register_count: Any) -> Any:
    """A constant number of zero registers, for an array's dtype or like the registers of a block."""
    if not isinstance(register_count, types.IntegerLiteral):
        return None
    block = _infer_block(prototype, register_count.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return block.pack_registers(builder, [block.vector_type(None)] * block.register_count)

    return block(prototype, register_count), emit_ir


@define_intrinsic
def make_register(_: Any, array: Any, half_width: Any) -> Any:
    """A zero register for an array's dtype: of the full width if `half_width` is None, else of half of it."""
    divisor = 1 if isinstance(half_width, types.NoneType) else 2
    block = Block(array.dtype, 1, Block(array.dtype).lane_count // divisor)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return block.pack_registers(builder, [block.vector_type(None)])

    return block(array, half_width), emit_ir


@define_intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, fused where the processor can."""
    block = _find_largest_block(left, right, addend)

    def emit_lane_operation(builder: Any, *registers: Any) -> Any:
        return block.call_llvm_intrinsic(builder, "fmuladd.{}", block.vector_type, *registers)

    return block(left, right, addend), partial(_emit_lanewise, emit_lane_operation=emit_lane_operation)


@define_intrinsic
def fma_pair(_: Any, first_factor: Any, second_factor: Any, block: Any, first_addend: Any, second_addend: Any) -> Any:
    """Two `fma` of one block, register by register. In that order only one register of it is live at a time."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [block.unpack_registers(context, builder, *pair) for pair in zip(signature.args, args, strict=True)]
        results = [
            block.call_llvm_intrinsic(
                builder, "fmuladd.{}", block.vector_type, factors[index], register, addends[index]
            )
            for index, register in enumerate(operands[2])
            for factors, addends in zip(operands[:2], operands[3:], strict=True)
        ]
        blocks = [block.pack_registers(builder, results[member::2]) for member in range(2)]
        return context.make_tuple(builder, signature.return_type, blocks)

    return types.UniTuple(block, 2)(first_factor, second_factor, block, first_addend, second_addend), emit_ir


@define_intrinsic
def select_greater(_: Any, left: Any, right: Any, if_greater: Any, otherwise: Any) -> Any:
    """`if_greater` in the lanes where `left > right`, and `otherwise` in the others."""
    block = _find_largest_block(left, right, if_greater, otherwise)

    def emit_lane_operation(builder: Any, *registers: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *registers[:2]), *registers[2:])

    return block(left, right, if_greater, otherwise), partial(_emit_lanewise, emit_lane_operation=emit_lane_operation)


def _emit_magnitude(context: Any, builder: Any, block: Block, args: Any, tag: Any) -> Any:
    """Clear the sign bits of `args[0]` unless `args[1]` is true, and store `tag`, if any, in the lowest bits."""
    value, keeps_sign = args[:2]
    vector_type = block.integer_vector_type
    word_type = vector_type.element
    lowest_kept_bit = 1 if tag is None else TAG_COUNT
    sign_bit = 1 << (word_type.width - 1)
    kept_bits = builder.select(keeps_sign, word_type(-lowest_kept_bit), word_type(sign_bit - lowest_kept_bit))
    mask = emit_broadcast(builder, vector_type, kept_bits)
    registers = block.unpack_registers(context, builder, block, value)
    words = [builder.and_(builder.bitcast(register, vector_type), mask) for register in registers]
    if tag is not None:
        tags = emit_broadcast(builder, vector_type, builder.trunc(tag, word_type))
        words = [builder.or_(word, tags) for word in words]
    return block.pack_registers(builder, [builder.bitcast(word, block.vector_type) for word in words])


@define_intrinsic
def take_magnitude(_: Any, block: Any, keeps_sign: Any) -> Any:
    """`abs(block)`, or `block` if `keeps_sign`: one instruction in either case."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_magnitude(context, builder, block, args, tag=None)

    return block(block, types.boolean), emit_ir


@define_intrinsic
def tag_magnitude(_: Any, block: Any, keeps_sign: Any, tag: Any) -> Any:
    """`take_magnitude` with a `tag` below `TAG_COUNT` in the lowest bits, which is still one instruction."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_magnitude(context, builder, block, args, tag=args[2])

    return block(block, types.boolean, types.int64), emit_ir


@define_intrinsic
def update_peak(_: Any, peak: Any, block: Any) -> Any:
    """The largest magnitude in each lane of a register `peak` and a block.

    It compares the bits, so NaN exceeds infinity, under fast math too.
    """

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        magnitudes = _emit_magnitude(context, builder, block, [args[1], cgutils.false_bit], tag=None)
        maxima = builder.bitcast(builder.extract_value(args[0], 0), peak.integer_vector_type)
        for register in block.unpack_registers(context, builder, block, magnitudes):
            words = builder.bitcast(register, maxima.type)
            maxima = builder.select(builder.icmp_signed(">", words, maxima), words, maxima)
        return peak.pack_registers(builder, [builder.bitcast(maxima, peak.vector_type)])

    return peak(peak, block), emit_ir


@define_intrinsic
def is_peak_finite(_: Any, peak: Any) -> Any:
    """Whether all lanes of a result of `update_peak` are finite."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(builder.extract_value(args[0], 0), peak.integer_vector_type)
        infinities = builder.bitcast(peak.vector_type([math.inf] * peak.lane_count), words.type)
        bitmask = _emit_bitmask(context, builder, builder.icmp_signed(">=", words, infinities))
        return builder.not_(cgutils.as_bool_bit(builder, bitmask))

    return types.boolean(peak), emit_ir


@define_intrinsic
def get_tag(_: Any, scalar: Any) -> Any:
    """The tag that `tag_magnitude` stored in a float."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.bitcast(args[0], ir.IntType(scalar.bitwidth))
        return builder.zext(builder.and_(word, word.type(TAG_COUNT - 1)), ir.IntType(64))

    return types.int64(scalar), emit_ir


@define_intrinsic
def mask_lanes(_: Any, prototype: Any, first_lane: Any, end_lane: Any) -> Any:
    """A register with 1 for `first_lane <= lane < end_lane` and 0 elsewhere, for an array or like a block."""
    block = _infer_block(prototype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_selected = emit_lane_mask(builder, block, *args[1:])
        ones = block.vector_type([1.0] * block.lane_count)
        return block.pack_registers(builder, [builder.select(is_selected, ones, block.vector_type(None))])

    return block(prototype, types.intp, types.intp), emit_ir


@define_intrinsic
def compare_greater(_: Any, register: Any, threshold: Any) -> Any:
    """The bitmask of the lanes where `register > threshold`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = builder.extract_value(args[0], 0)
        right = register.unpack_registers(context, builder, threshold, args[1])[0]
        return _emit_bitmask(context, builder, builder.fcmp_ordered(">", left, right))

    return types.intp(register, threshold), emit_ir


@define_intrinsic
def find_nonzero_lanes(_: Any, register: Any) -> Any:
    """The bitmask of the lanes that are neither 0 nor -0. It tests the bits, so NaN counts under fast math too."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(builder.extract_value(args[0], 0), register.integer_vector_type)
        without_signs = builder.add(words, words)
        return _emit_bitmask(context, builder, builder.icmp_unsigned("!=", without_signs, words.type(None)))

    return types.intp(register), emit_ir


@define_intrinsic
def count_trailing_zeros(_: Any, bitmask: Any) -> Any:
    """The index of the lowest set bit; `bitmask` must not be 0."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.intp(types.intp), emit_ir


def _define_reduction(combine: Callable[..., Any]) -> Callable[..., Any]:
    def reduce_block(_: Any, block: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            # A tree, first over the registers and then over the lanes, keeps the dependency chain short.
            registers = block.unpack_registers(context, builder, block, args[0])
            while len(registers) > 1:
                registers = [*registers[2:], combine(builder, *registers[:2])]
            (vector,) = registers
            while (half := vector.type.count // 2) > 0:
                indices_type = ir.VectorType(I32, half)
                low_half = builder.shuffle_vector(vector, vector, indices_type(list(range(half))))
                high_half = builder.shuffle_vector(vector, vector, indices_type(list(range(half, 2 * half))))
                vector = combine(builder, low_half, high_half)
            return builder.extract_element(vector, I32(0))

        return block.dtype(block), emit_ir

    return define_intrinsic(reduce_block)


# An explicit flag keeps Numba from adding the other fast-math flags, with which LLVM turns the tree into a chain.
reduce_sum = _define_reduction(lambda builder, left, right: builder.fadd(left, right, flags=["contract"]))
reduce_max = _define_reduction(_emit_maximum)


@define_intrinsic
def get_register(_: Any, block: Any, register_index: Any) -> Any:
    """The register of a block at a constant index."""
    if not isinstance(register_index, types.IntegerLiteral):
        return None
    register = Block(block.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return register.pack_registers(builder, [builder.extract_value(args[0], register_index.literal_value)])

    return register(block, register_index), emit_ir


@define_intrinsic
def shift_lanes(_: Any, block: Any, next_register: Any) -> Any:
    """Each lane of a block takes the value of the next one; the last takes the first lane of `next_register`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        registers = [*block.unpack_registers(context, builder, block, args[0]), builder.extract_value(args[1], 0)]
        indices = ir.VectorType(I32, block.lane_count)(list(range(1, block.lane_count + 1)))
        return block.pack_registers(builder, [builder.shuffle_vector(*pair, indices) for pair in pairwise(registers)])

    return block(block, next_register), emit_ir


def _emit_sqrt(builder: Any, vector: Any) -> Any:
    dtype = types.float32 if vector.type.element == ir.FloatType() else types.float64
    return Block(dtype, 1, vector.type.count).call_llvm_intrinsic(builder, "sqrt.{}", vector.type, vector)


def _emit_asinh(builder: Any, vector: Any) -> Any:
    """LLVM has no vector form of it, so the scalar function runs in the non-zero lanes alone."""
    scalar_type = vector.type.element
    name = "asinhf" if scalar_type == ir.FloatType() else "asinh"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(scalar_type, [scalar_type]), name)
    buffer = cgutils.alloca_once_value(builder, vector)
    bitmask = builder.bitcast(builder.fcmp_ordered("!=", vector, vector.type(None)), ir.IntType(vector.type.count))
    bitmask = builder.zext(bitmask, I32)
    remaining_bits = cgutils.alloca_once_value(builder, bitmask)
    first_address = builder.bitcast(buffer, scalar_type.as_pointer())
    # The loop follows the set bits, since a branch on each lane would be mispredicted.
    with cgutils.for_range(builder, builder.ctpop(bitmask)):
        bits = builder.load(remaining_bits)
        address = builder.gep(first_address, [builder.cttz(bits, cgutils.true_bit)])
        builder.store(builder.call(function, [builder.load(address)]), address)
        builder.store(builder.and_(bits, builder.sub(bits, I32(1))), remaining_bits)
    return builder.load(buffer)


def _overload_lanewise(
    function: Callable[..., Any], emit_lane_operation: Callable[..., Any], *signatures: tuple[Any, ...]
) -> None:
    """Let kernels call a Python function or operator on blocks. This lowers directly, with no nested compilation."""

    def infer_unary(operand: Any) -> Any:
        return _find_largest_block(operand)

    def infer_binary(left: Any, right: Any) -> Any:
        return _find_largest_block(left, right)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_lanewise(context, builder, signature, args, emit_lane_operation)

    type_callable(function)(lambda _: infer_unary if len(signatures[0]) == 1 else infer_binary)
    for operand_types in signatures:
        lower_builtin(function, *operand_types)(emit_ir)


def _register_operators() -> None:
    binary_emitters: dict[Callable[..., Any], Callable[..., Any]] = {
        operator.add: ir.IRBuilder.fadd,
        operator.iadd: ir.IRBuilder.fadd,
        operator.sub: ir.IRBuilder.fsub,
        operator.isub: ir.IRBuilder.fsub,
        operator.mul: ir.IRBuilder.fmul,
        operator.imul: ir.IRBuilder.fmul,
        operator.truediv: ir.IRBuilder.fdiv,
        operator.itruediv: ir.IRBuilder.fdiv,
        max: _emit_maximum,
        min: _emit_minimum,
    }
    for function, emit_lane_operation in binary_emitters.items():
        _overload_lanewise(function, emit_lane_operation, (Block, Block), (Block, types.Number), (types.Number, Block))
    _overload_lanewise(operator.neg, ir.IRBuilder.fneg, (Block,))
    _overload_lanewise(math.sqrt, _emit_sqrt, (Block,))
    _overload_lanewise(math.asinh, _emit_asinh, (Block,))


_register_operators()
