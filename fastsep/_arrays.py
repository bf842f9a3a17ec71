"""Recognises arrays on a GPU. It imports neither CuPy nor PyTorch: an array of theirs means that they are loaded."""

import sys
from types import ModuleType
from typing import Any, TypeGuard

import numpy as np

from fastsep._types import Array


def is_cupy_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_gpu_tensor(value: Any) -> bool:
    is_tensor = isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
    return is_tensor and bool(value.is_cuda)


def is_gpu_array(value: object) -> bool:
    return not isinstance(value, np.ndarray) and (is_cupy_array(value) or is_gpu_tensor(value))


def is_ndarray(value: object) -> TypeGuard[Array]:
    """Of NumPy or of CuPy."""
    return isinstance(value, np.ndarray) or is_cupy_array(value)


def get_namespace(*arrays: object) -> ModuleType:
    """CuPy if any of the arrays is one of its own, or else NumPy."""
    return sys.modules["cupy"] if any(map(is_cupy_array, arrays)) else np


def copy_gpu_array_to_host(value: Any) -> Any:
    """An array on a GPU as a NumPy array; any other value as it is."""
    if is_gpu_tensor(value):
        return value.numpy(force=True)
    return value.get() if is_cupy_array(value) else value
