"""The back ends: the only package that imports Numba, pyFFTW and CuPy. `protocol` says what each one provides."""

from functools import cache

from fastsep import _checks
from fastsep._loading import load_module
from fastsep.backends.protocol import Backend

DEVICES = ("cpu", "cuda")


@cache
def _create_cpu_backend() -> Backend:
    return load_module("fastsep.backends.cpu.backend").CpuBackend()


@cache
def _create_cuda_backend() -> Backend:
    try:
        runtime = load_module("fastsep.backends.cuda.cupy_runtime").CupyRuntime()
    except ImportError as error:
        raise ImportError(
            f'device="cuda" needs an NVIDIA GPU and the packages of `pip install "fastsep[cuda]"`: {error}'
        ) from error
    return load_module("fastsep.backends.cuda.backend").CudaBackend(runtime)


def get_backend(device: str = "cpu") -> Backend:
    """A device that cannot be used raises; no other one takes over."""
    if device == "cpu":
        return _create_cpu_backend()
    _checks.check_choice(device, "device", DEVICES)
    return _create_cuda_backend()
