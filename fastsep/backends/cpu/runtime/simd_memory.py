"""Loading and storing the blocks of `simd`.

Offsets and strides count elements from the start of an array's data, whatever its shape. No bounds are checked.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastsep.backends.cpu.runtime.simd import I32, VECTOR_BYTES, Block, define_intrinsic, emit_broadcast, emit_lane_mask


def emit_element_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """The address of `array.flat[offset]`."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _emit_strided_addresses(builder: Any, block: Block, first_address: Any, stride: Any = None) -> list[Any]:
    """The addresses of a block's registers, which are consecutive unless a `stride` is given."""
    if stride is None:
        stride = ir.IntType(64)(block.lane_count)
    offsets = [builder.mul(stride, stride.type(index)) for index in range(block.register_count)]
    return [builder.gep(first_address, [offset]) for offset in offsets]


def _emit_indexed_addresses(context: Any, builder: Any, block: Block, argument_types: Any, args: Any) -> list[Any]:
    """The addresses of a block's registers, for the arguments `(array, offset, register_offsets, first_index)`."""
    base_address = emit_element_address(context, builder, argument_types[0], args[0], args[1])
    table_address = emit_element_address(context, builder, argument_types[2], args[2], args[3])
    offsets = [builder.load(builder.gep(table_address, [I32(index)])) for index in range(block.register_count)]
    return [builder.gep(base_address, [offset]) for offset in offsets]


def _emit_loads(builder: Any, block: Block, addresses: list[Any]) -> Any:
    pointers = [builder.bitcast(address, block.vector_type.as_pointer()) for address in addresses]
    return block.pack_registers(builder, [builder.load(pointer, align=1) for pointer in pointers])


def _emit_store(builder: Any, value: Any, address: Any, nontemporal_alignment: int | None = None) -> None:
    """An unaligned store, or a non-temporal one to an address with the given alignment in bytes."""
    pointer = builder.bitcast(address, value.type.as_pointer())
    instruction = builder.store(value, pointer, align=nontemporal_alignment or 1)
    if nontemporal_alignment:
        instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@define_intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """`array.flat[offset]`, without the test for a negative index."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(emit_element_address(context, builder, array, *args))

    return array.dtype(array, types.intp), emit_ir


@define_intrinsic
def load_triple(_: Any, array: Any, offset: Any) -> Any:
    """Three consecutive elements as a tuple."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, array, *args)
        return cgutils.pack_array(builder, [builder.load(builder.gep(address, [I32(index)])) for index in range(3)])

    return types.UniTuple(array.dtype, 3)(array, types.intp), emit_ir


@define_intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """One register."""
    block = Block(array.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_loads(builder, block, [emit_element_address(context, builder, array, *args)])

    return block(array, types.intp), emit_ir


@define_intrinsic
def load_strided(_: Any, array: Any, offset: Any, stride: Any, register_count: Any) -> Any:
    """A constant number of registers that start `stride` elements apart."""
    if not isinstance(register_count, types.IntegerLiteral):
        return None
    block = Block(array.dtype, register_count.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_address = emit_element_address(context, builder, array, args[0], args[1])
        return _emit_loads(builder, block, _emit_strided_addresses(builder, block, first_address, args[2]))

    return block(array, types.intp, types.intp, register_count), emit_ir


@define_intrinsic
def load_like(_: Any, block: Any, array: Any, offset: Any) -> Any:
    """Consecutive registers, as many and as wide as those of `block`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_address = emit_element_address(context, builder, array, args[1], args[2])
        return _emit_loads(builder, block, _emit_strided_addresses(builder, block, first_address))

    return block(block, array, types.intp), emit_ir


@define_intrinsic
def load_indexed(_: Any, block: Any, array: Any, offset: Any, register_offsets: Any, first_index: Any) -> Any:
    """Registers like those of `block`; register `i` starts at `offset + register_offsets[first_index + i]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _emit_indexed_addresses(context, builder, block, signature.args[1:], args[1:])
        return _emit_loads(builder, block, addresses)

    return block(block, array, types.intp, register_offsets, types.intp), emit_ir


@define_intrinsic
def load_broadcast(_: Any, array: Any, offset: Any, register_count: Any) -> Any:
    """A constant number of registers; register `i` is filled with `array.flat[offset + i]`."""
    if not isinstance(register_count, types.IntegerLiteral):
        return None
    block = Block(array.dtype, register_count.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first_address = emit_element_address(context, builder, array, args[0], args[1])
        scalars = [builder.load(builder.gep(first_address, [I32(index)])) for index in range(block.register_count)]
        return block.pack_registers(builder, [emit_broadcast(builder, block.vector_type, value) for value in scalars])

    return block(array, types.intp, register_count), emit_ir


@define_intrinsic
def load_masked(_: Any, array: Any, offset: Any, first_lane: Any, end_lane: Any) -> Any:
    """The lanes `first_lane <= lane < end_lane` of a register. The others are zero, and their memory need not exist."""
    block = Block(array.dtype)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, array, args[0], args[1])
        pointer = builder.bitcast(address, block.vector_type.as_pointer())
        mask = emit_lane_mask(builder, block, args[2], args[3])
        zeros = block.vector_type(None)
        register = block.call_llvm_intrinsic(builder, "masked.load.{}.p0", zeros.type, pointer, I32(1), mask, zeros)
        return block.pack_registers(builder, [register])

    return block(array, types.intp, types.intp, types.intp), emit_ir


@define_intrinsic
def prefetch_line(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the cache line of `array.flat[offset]`, whose memory need not exist."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(emit_element_address(context, builder, array, *args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, I32(0), I32(3), I32(1)])  # to read, into every level of the data cache

    return types.void(array, types.intp), emit_ir


def _define_block_store(nontemporal_alignment: int | None) -> Callable[..., Any]:
    def store_block(_: Any, array: Any, offset: Any, block: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
            first_address = emit_element_address(context, builder, array, args[0], args[1])
            for index, address in enumerate(_emit_strided_addresses(builder, block, first_address)):
                _emit_store(builder, builder.extract_value(args[2], index), address, nontemporal_alignment)

        return types.void(array, types.intp, block), emit_ir

    return define_intrinsic(store_block)


store_vector = _define_block_store(None)  # stores a block's registers consecutively
store_nontemporal = _define_block_store(VECTOR_BYTES)  # the same, bypassing the cache; the address must be aligned


@define_intrinsic
def store_strided(_: Any, array: Any, offset: Any, stride: Any, block: Any) -> Any:
    """The inverse of `load_strided`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first_address = emit_element_address(context, builder, array, args[0], args[1])
        for index, address in enumerate(_emit_strided_addresses(builder, block, first_address, args[2])):
            _emit_store(builder, builder.extract_value(args[3], index), address)

    return types.void(array, types.intp, types.intp, block), emit_ir


def _define_indexed_store(step: int) -> Callable[..., Any]:
    def store_block(_: Any, array: Any, offset: Any, register_offsets: Any, first_index: Any, block: Any) -> Any:
        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
            addresses = _emit_indexed_addresses(context, builder, block, signature.args, args)
            for index in range(block.register_count)[::step]:
                _emit_store(builder, builder.extract_value(args[4], index), addresses[index])

        return types.void(array, types.intp, register_offsets, types.intp, block), emit_ir

    return define_intrinsic(store_block)


store_indexed = _define_indexed_store(-1)  # the inverse of `load_indexed`; of two equal offsets, the first one is kept
store_in_order = _define_indexed_store(1)  # the same from the first register on, which prefetchers follow


@define_intrinsic
def store_masked(_: Any, array: Any, offset: Any, first_lane: Any, end_lane: Any, block: Any) -> Any:
    """The inverse of `load_masked`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = emit_element_address(context, builder, array, args[0], args[1])
        pointer = builder.bitcast(address, block.vector_type.as_pointer())
        mask = emit_lane_mask(builder, block, args[2], args[3])
        register = builder.extract_value(args[4], 0)
        block.call_llvm_intrinsic(builder, "masked.store.{}.p0", ir.VoidType(), register, pointer, I32(1), mask)

    return types.void(array, types.intp, types.intp, types.intp, block), emit_ir


def _define_nontemporal_copy(is_128_bits: bool) -> Callable[..., Any]:
    def copy_nontemporal(_: Any, target: Any, target_offset: Any, source: Any, source_offset: Any) -> Any:
        bit_count = 128 if is_128_bits else target.dtype.bitwidth
        word_type = ir.VectorType(I32, 4) if is_128_bits else ir.IntType(bit_count)

        def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
            source_address = emit_element_address(context, builder, source, args[2], args[3])
            word = builder.load(builder.bitcast(source_address, word_type.as_pointer()), align=1)
            _emit_store(builder, word, emit_element_address(context, builder, target, args[0], args[1]), bit_count // 8)

        return types.void(target, types.intp, source, types.intp), emit_ir

    return define_intrinsic(copy_nontemporal)


copy_scalar_nontemporal = _define_nontemporal_copy(is_128_bits=False)
copy_128_bits_nontemporal = _define_nontemporal_copy(is_128_bits=True)  # the target must be aligned to 128 bits


@define_intrinsic
def count_128_bit_lanes(_: Any, array: Any) -> Any:
    """The number of the array's elements in 128 bits, the smallest register, as a constant."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, 128 // array.dtype.bitwidth)


@define_intrinsic
def get_misalignment(_: Any, array: Any, offset: Any) -> Any:
    """The number of elements from the preceding register boundary to `array.flat[offset]`."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word_type = args[1].type
        address = builder.ptrtoint(emit_element_address(context, builder, array, *args), word_type)
        return builder.udiv(builder.and_(address, word_type(VECTOR_BYTES - 1)), word_type(array.dtype.bitwidth // 8))

    return types.intp(array, types.intp), emit_ir


@define_intrinsic
def view_as_record(_: Any, array: Any, record_dtype: Any) -> Any:
    """The start of an array as one mutable record of a constant structured dtype."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.bitcast(data, context.get_value_type(record_dtype.dtype))

    return record_dtype.dtype(array, record_dtype), emit_ir
