"""What the back end needs of a GPU. All work is enqueued on the current stream of the current device."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from fastsep._types import Array
from fastsep.backends.cuda.compilation import Kernel


class Runtime(Protocol):
    array_namespace: ModuleType
    fft: ModuleType  # with the interface of `scipy.fft`

    def get_compute_capability(self) -> int:
        """90 for version 9.0."""

    def get_stream_key(self) -> Hashable:
        """Identifies the device and the stream. Cached device arrays are valid only under the key that made them."""

    def get_free_memory(self, size: float) -> int:
        """Bytes that can be allocated. It may stop counting at `size`."""

    def get_address(self, array: Array) -> int: ...

    def fill_bytes(self, array: Array, byte: int) -> None:
        """Set every byte of a contiguous array."""

    def copy_to_device(self, source: Array, destination: Array) -> None:
        """Between contiguous arrays of one dtype and size. `source` may be changed as soon as this returns."""

    def copy_to_host(self, array: Array) -> Array:
        """A new NumPy array. It synchronises."""

    def launch_kernel(self, kernel: Kernel, block_count: int, *arguments: Any) -> None:
        """The arguments are contiguous device arrays, numbers, and records of those."""


def upload_array(runtime: Runtime, array: Array, dtype: np.dtype | type | None = None) -> Array:
    """A contiguous copy of a host array on the device."""
    array = np.asarray(array, dtype, order="C")
    device_array: Array = runtime.array_namespace.empty(array.shape, array.dtype)
    runtime.copy_to_device(array, device_array)
    return device_array


def require_device_memory(runtime: Runtime, size: float, job: str) -> None:
    if size > (free := runtime.get_free_memory(size)):
        raise MemoryError(f"{job} needs about {size / 1e9:,.1f} GB of GPU memory, and {free / 1e9:,.1f} GB is free")
