"""Numba pipelines that optimise a kernel's code, and generate its machine code, once.

Numba does both for every helper, and again for each caller that the helper is linked into. For the deep call trees
of these kernels, that is half of the compile time.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module follow, and include these."""
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Numba's first run of the passes only prunes reference counts, and kernels have none."""
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _SubroutineLibrary(_KernelLibrary):
    """Holds unoptimised LLVM code for its callers to link, and never reaches the execution engine."""

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)  # only Python objects need an environment

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class KernelCompiler(Compiler):
    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class SubroutineCompiler(KernelCompiler):
    library_class = _SubroutineLibrary
