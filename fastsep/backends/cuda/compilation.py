"""Compiles kernels to machine code with numba-cuda-mlir, and keeps that on disk. It needs no GPU."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numba_cuda_mlir
import numpy as np
from numba_cuda_mlir import cuda, extending
from numba_cuda_mlir.numba_cuda import types
from numba_cuda_mlir.numba_cuda.np.numpy_support import from_dtype

from fastsep._loading import LoadingGuard
from fastsep.backends.common.compile_cache import is_cacheable, load_cache_entry, save_cache_entry

MAX_SHARED_BYTES = 48 << 10  # of a block, on every GPU


class Kernel(NamedTuple):
    """A function of `kernels/`, with what is compiled into it and the size of its blocks."""

    function: Callable[..., None]
    constants: tuple[Any, ...]
    dtype: np.dtype  # of the shared memory
    thread_count: int
    shared_count: int = 0  # values of `dtype`


class CompiledKernel(NamedTuple):
    entry_name: str
    ltoir: bytes  # the intermediate code from which the linker made `cubin`
    cubin: bytes


def device_function[F: Callable[..., Any]](function: F) -> F:
    """A kernel, or a function that only kernels call."""
    return cast(F, cuda.jit(function, device=True, inline="never"))


def register_host_function(function: Callable[..., Any]) -> None:
    """Let kernels call a function that stays plain Python for other callers."""
    extending.register_jitable(typing_registry=extending.typing_registry)(function)


def device_record[R: type](record_class: R) -> R:
    """Let kernels construct a `NamedTuple`, from positional arguments. The compiler can only read one by itself."""

    @extending.lower_builtin(record_class, types.VarArg(types.Any))
    def construct_record(builder: Any, target: Any, arguments: Any, keywords: Any) -> None:
        builder.lower_build_tuple_expr_assign(target, arguments)

    extending.refresh_registries(typing=False, include_uninitialized_cuda=False)
    return record_class


def register_method_call(function: Callable[..., Any]) -> None:
    """Compile each call of `function(record, ...)` as the method of that name in the record's class."""

    @extending.overload(function, strict=False, typing_registry=extending.typing_registry)
    def select_method(record: Any, *arguments: Any) -> Any:
        return getattr(record.instance_class, function.__name__)


def flatten_arguments(record: tuple[Any, ...], values: list[Any], signature: list[Any]) -> None:
    """Append the arrays and numbers of nested records to `values`, and what decides their types to `signature`."""
    signature.append(type(record))
    for value in record:
        if isinstance(value, tuple):
            flatten_arguments(value, values, signature)
        else:
            values.append(value)
            signature.append(getattr(value, "dtype", None))


def _infer_type(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_infer_type(member) for member in value], type(value))
    if isinstance(value, (int, float, np.generic)):
        return from_dtype(np.asarray(value).dtype)
    return types.CPointer(from_dtype(value.dtype))


def _find_record_classes(value: Any) -> Iterator[type]:
    if isinstance(value, tuple):
        if type(value) is not tuple:
            yield type(value)
        for member in value:
            yield from _find_record_classes(member)


def _compile_kernel_source(kernel: Kernel, argument_type: Any, compute_capability: int) -> CompiledKernel:
    function = kernel.function
    constants = kernel.constants
    dtype = kernel.dtype.type

    def run_kernel(arguments: Any) -> None:
        function(constants, cuda.shared.array(0, dtype, alignment=16), *arguments)

    # Link-time optimisation drops the copies of the device functions that the constants have not specialised.
    metadata = cuda.jit(run_kernel, chip=f"sm_{compute_capability}", lto=True).compile((argument_type,)).metadata
    return CompiledKernel(metadata["func_name"], metadata["ltoir"], metadata["cubin"])


def compile_cuda_kernel(kernel: Kernel, arguments: tuple[Any, ...], compute_capability: int) -> CompiledKernel:
    """For arguments of these types. The entry's parameters are the values that `flatten_arguments` gives."""
    with LoadingGuard():
        argument_type = _infer_type(arguments)
        if not is_cacheable(_find_record_classes(arguments)):
            return _compile_kernel_source(kernel, argument_type, compute_capability)
        key = repr((kernel.constants, kernel.dtype, argument_type, compute_capability, numba_cuda_mlir.__version__))
        name = f"{kernel.function.__module__}.{kernel.function.__name__}"
        file_name = f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"
        compiled = load_cache_entry(file_name)
        if compiled is None:
            compiled = _compile_kernel_source(kernel, argument_type, compute_capability)
            save_cache_entry(file_name, compiled)
        return cast(CompiledKernel, compiled)
