"""Shares memory and streams with PyTorch. It is imported only once a caller has passed a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
import torch


class _ExternalStream(NamedTuple):
    """Implements CUDA's stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextmanager
def select_stream(gpu_index: int) -> Iterator[None]:
    """Make PyTorch's current stream on this GPU that of CuPy too."""
    stream = _ExternalStream(torch.cuda.current_stream(gpu_index).cuda_stream)
    with torch.cuda.device(gpu_index), cupy.cuda.Device(gpu_index), cupy.cuda.Stream.from_external(stream):
        yield


def view_tensor(tensor: Any) -> Any:
    """No gradient is recorded. CuPy lacks bfloat16, which is copied to float32."""
    tensor = tensor.detach()
    return cupy.from_dlpack(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)


def create_tensor(array: Any) -> Any:
    return torch.from_dlpack(array)
