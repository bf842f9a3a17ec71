"""Chooses the back end of a public call, and converts between the caller's arrays and the back end's."""

from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np

from fastsep._arrays import is_cupy_array, is_gpu_array, is_gpu_tensor
from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.backends.protocol import Backend

_TORCH_MODULE = "fastsep.backends.torch_interop"


def _select_stream(gpu_arrays: list[Any]) -> AbstractContextManager[Any]:
    has_tensors = any(map(is_gpu_tensor, gpu_arrays))
    if has_tensors and any(map(is_cupy_array, gpu_arrays)):
        raise TypeError("a call takes CuPy arrays or PyTorch tensors but not both, since their streams differ")
    gpu_indices = sorted({array.device.index if has_tensors else array.device.id for array in gpu_arrays})
    if len(gpu_indices) > 1:
        raise ValueError(f"all arrays of a call must be on one GPU, but these are on the GPUs {gpu_indices}")
    return load_module(_TORCH_MODULE).select_stream(gpu_indices[0]) if has_tensors else gpu_arrays[0].device


class DeviceScope:
    """Inside the `with` block, the GPU and the stream of the caller's arrays are current.

    `arrays` are all arguments that may be on a GPU. Results are arrays of the same library as the first of them.
    """

    def __init__(self, device: str | None, *arrays: object) -> None:
        gpu_arrays = [array for array in arrays if array is not None and is_gpu_array(array)]
        if gpu_arrays and device == "cpu":
            raise ValueError('device="cpu" takes no arrays that are on a GPU; pass NumPy arrays, or omit device')
        self.device = ("cuda" if gpu_arrays else "cpu") if device is None else device
        if self.device != "cpu":
            get_backend(self.device)  # raises if it cannot be used
        self._stream_selection = _select_stream(gpu_arrays) if gpu_arrays else None
        self._returns_tensors = bool(gpu_arrays) and is_gpu_tensor(arrays[0])
        self._copies_results = self.device != "cpu" and not is_gpu_array(arrays[0])

    @property
    def backend(self) -> Backend:
        return get_backend(self.device)

    def __enter__(self) -> Self:
        if self._stream_selection is not None:
            self._stream_selection.__enter__()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if self._stream_selection is not None:
            self._stream_selection.__exit__(*exception_info)

    def import_array(self, value: Any) -> Any:
        """A PyTorch tensor on a GPU as a CuPy array on the same memory; any other value as it is."""
        if self._stream_selection is not None and is_gpu_tensor(value):
            return load_module(_TORCH_MODULE).view_tensor(value)
        return value

    def import_output(self, out: Any) -> Any:
        """As `import_array`, for an array that will be written."""
        array = self.import_array(out)
        if array is not out and array.itemsize != out.itemsize:
            raise TypeError(f"out must hold float16, float32 or float64, not {out.dtype}")
        return array

    def export_array(self, array: Array) -> Array:
        """An array of the back end as a result."""
        if self._copies_results:
            return self.backend.to_host(array)
        return load_module(_TORCH_MODULE).create_tensor(array) if self._returns_tensors else array

    def store_array(self, array: Array, out: Any) -> None:
        """Copy an array of the back end into an imported `out`."""
        out[...] = self.backend.to_host(array) if isinstance(out, np.ndarray) else array
