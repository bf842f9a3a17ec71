"""Sequentially consistent operations on the elements of an int64 array, for synchronising threads in kernels."""

import sys
from typing import Any

from numba import types

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline
from fastsep.backends.cpu.runtime.simd import define_intrinsic
from fastsep.backends.cpu.runtime.simd_memory import emit_element_address

yield_core = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.intc())


@define_intrinsic
def add_atomically(_: Any, array: Any, offset: Any, increment: Any) -> Any:
    """Add `increment` to `array.flat[offset]`, and return the previous value."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = emit_element_address(context, builder, array, args[0], args[1])
        return builder.atomic_rmw("add", address, args[2], "seq_cst")

    return types.int64(array, types.intp, types.int64), emit_ir


@define_intrinsic
def load_atomically(_: Any, array: Any, offset: Any) -> Any:
    """Return `array.flat[offset]`, which other threads may modify."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(emit_element_address(context, builder, array, *args), "seq_cst", align=8)

    return types.int64(array, types.intp), emit_ir


@compile_inline
def wait_until_equal(array: Array, offset: int, expected: int) -> None:
    while load_atomically(array, offset) != expected:
        yield_core()
