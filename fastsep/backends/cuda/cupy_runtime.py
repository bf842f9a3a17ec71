"""The `Runtime` of a real GPU.

Kernels are loaded and launched by CuPy. They take bare pointers, which keeps a launch cheap without a graph.
"""

from collections.abc import Hashable
from functools import cache
from types import ModuleType
from typing import Any

import cupy
import cupyx.scipy.fft

from fastsep._types import Array
from fastsep.backends.cuda.compilation import Kernel, compile_cuda_kernel, flatten_arguments


@cache
def _get_compute_capability(device_index: int) -> int:
    return int(cupy.cuda.Device(device_index).compute_capability)


class CupyRuntime:
    array_namespace: ModuleType = cupy
    fft: ModuleType = cupyx.scipy.fft

    def __init__(self) -> None:
        try:
            cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise RuntimeError(f'device="cuda" needs an NVIDIA GPU and its driver, and CUDA reports: {error}') from None
        self._functions: dict[tuple[Any, ...], Any] = {}

    def get_compute_capability(self) -> int:
        return _get_compute_capability(cupy.cuda.runtime.getDevice())

    def get_stream_key(self) -> Hashable:
        return cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr

    def get_free_memory(self, size: float) -> int:
        pooled_size = cupy.get_default_memory_pool().free_bytes()
        return int(pooled_size if pooled_size >= size else pooled_size + cupy.cuda.runtime.memGetInfo()[0])

    def get_address(self, array: Any) -> int:
        return int(array.data.ptr)

    def fill_bytes(self, array: Any, byte: int) -> None:
        array.data.memset_async(byte, array.nbytes)

    def copy_to_device(self, source: Array, destination: Any) -> None:
        # The driver stages pageable memory before it returns.
        destination.data.copy_from_host_async(source.ctypes.data, source.nbytes)

    def copy_to_host(self, array: Any) -> Array:
        return array.get()

    def _load_function(self, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        compiled = compile_cuda_kernel(kernel, arguments, self.get_compute_capability())
        module = cupy.cuda.Module()
        module.load(compiled.cubin)
        return module.get_function(compiled.entry_name)

    def launch_kernel(self, kernel: Kernel, block_count: int, *arguments: Any) -> None:
        values: list[Any] = []
        signature = [kernel.function, kernel.constants, kernel.dtype, cupy.cuda.runtime.getDevice()]
        flatten_arguments(arguments, values, signature)
        key = tuple(signature)
        function = self._functions.get(key)
        if function is None:
            function = self._functions[key] = self._load_function(kernel, arguments)
        function((block_count,), (kernel.thread_count,), tuple(values), kernel.shared_count * kernel.dtype.itemsize)
