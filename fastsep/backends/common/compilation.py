"""The decorators that compile kernels and their helpers with Numba."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, cast

import numba
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

from fastsep._loading import LoadingGuard
from fastsep.backends.common.compile_cache import KernelCache
from fastsep.backends.common.compile_cache import get_cache_directory as get_cache_directory
from fastsep.backends.common.pipelines import KernelCompiler, SubroutineCompiler

# Without the runtime (_nrt) a kernel cannot allocate, and threads do not contend for reference counts.
_OPTIONS = {"fastmath": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _GuardedDispatcher(CPUDispatcher):
    """Loads and compiles in a `LoadingGuard`, since Numba imports and registers its implementations meanwhile."""

    def _compile_for_args(self, *arguments: Any, **keywords: Any) -> Any:
        with LoadingGuard():
            return super()._compile_for_args(*arguments, **keywords)

    def compile(self, signature: Any) -> Any:
        # A kernel takes seconds to compile. An exception is safe where each helper starts, as a typing error is.
        LoadingGuard.check_interrupt()
        return super().compile(signature)


def _create_dispatcher(function: Callable[..., Any], pipeline_class: type, **options: bool) -> Any:
    if not numba.config.DISABLE_JIT:
        target_options = {"nopython": True, "boundscheck": None} | _OPTIONS | options
        return _GuardedDispatcher(function, targetoptions=target_options, pipeline_class=pipeline_class)

    @wraps(function)
    def raise_jit_disabled(*arguments: Any) -> NoReturn:
        raise RuntimeError("fastsep's kernels use SIMD intrinsics and cannot be interpreted: unset NUMBA_DISABLE_JIT")

    return raise_jit_disabled


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile an entry point on first use; it releases the GIL and is cached on disk."""
    dispatcher = _create_dispatcher(function, KernelCompiler, nogil=True)
    dispatcher._cache = KernelCache(function)
    return cast(F, dispatcher)


def compile_subroutine[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, _create_dispatcher(function, SubroutineCompiler, no_cpython_wrapper=True))


def compile_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a small helper into each of its callers."""
    return cast(F, _create_dispatcher(function, SubroutineCompiler, no_cpython_wrapper=True, forceinline=True))


def make_jitable[F: Callable[..., Any]](function: F) -> F:
    """Let kernels call a function that stays plain Python for other callers."""
    return cast(F, register_jitable(_nrt=False, error_model="numpy")(function))
