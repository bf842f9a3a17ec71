"""A simulated GPU, which runs the CUDA kernels as plain Python on NumPy arrays.

Each thread of a block is a greenlet that runs until its next barrier or warp instruction, so a missing barrier gives a
wrong result. Blocks run one after another. Fresh memory is filled with garbage, and every access is checked for bounds.
"""

import importlib
import pkgutil
from contextlib import ExitStack, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import scipy.fft
from greenlet import getcurrent, greenlet
from numba_cuda_mlir import cuda

from fastsep.backends.cuda import kernels
from fastsep.backends.cuda.compilation import MAX_SHARED_BYTES
from fastsep.backends.cuda.kernels import intrinsics
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE

KERNEL_MODULES = [
    importlib.import_module(module.name) for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")
]


def allocate_garbage(shape, dtype=float):
    dtype = np.dtype(dtype)
    return np.full(shape, np.nan if dtype.kind in "fc" else 0x55555555 % np.iinfo(dtype).max, dtype)


class Pointer:
    __slots__ = ("is_integer", "offset", "values")

    def __init__(self, values, offset=0):
        self.values = values
        self.offset = offset
        self.is_integer = values.dtype.kind != "f"

    def __add__(self, offset):
        return Pointer(self.values, self.offset + int(offset))

    def __getitem__(self, index):
        index = self.offset + int(index)
        assert index >= 0
        return self.values.item(index) if self.is_integer else self.values[index]

    def __setitem__(self, index, value):
        index = self.offset + int(index)
        assert index >= 0
        self.values[index] = value


def convert_argument(value):
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(convert_argument, value))
    if isinstance(value, DeviceArray):
        assert value.flags.c_contiguous
        return Pointer(value.values.reshape(-1))
    assert isinstance(value, int | float | np.generic)
    return value


def exchange_values(operation, value=None):
    """The values that all lanes of the warp pass to the same operation."""
    return getcurrent().parent.switch((operation, value))


def run_inline_ptx(instruction, *operands):
    match instruction.split()[0]:
        case "cvt.rni.s32.f32":
            return int(np.rint(operands[-1]))
        case "redux.sync.add.s32":
            return np.int32(sum(exchange_values(instruction, operands[-1])))
        case "ld.relaxed.gpu.s32":
            return operands[-1][0]
        case "fence.acq_rel.gpu;":
            return None
    raise NotImplementedError(instruction)


def add_atomically(pointer, index, value):
    previous = pointer[index]
    pointer[index] = previous + value
    return previous


def store_vector(pointer, index, vector, alignment):
    assert (pointer.values.ctypes.data + (pointer.offset + index) * pointer.values.itemsize) % alignment == 0
    for member_index, value in enumerate(vector):
        pointer[index + member_index] = value


def raise_deadlock(nanoseconds):
    raise AssertionError("a block waits for a later one")


SIMULATED_CTYPES = SimpleNamespace(cast=lambda pointer, _: pointer, c_int64=None)
THREAD_INDEX = SimpleNamespace(x=0)
BLOCK_INDEX = SimpleNamespace(x=0)
BLOCK_SIZE = SimpleNamespace(x=0)
GRID_SIZE = SimpleNamespace(x=0)
CUDA_ATTRIBUTES = {
    "threadIdx": THREAD_INDEX,
    "blockIdx": BLOCK_INDEX,
    "blockDim": BLOCK_SIZE,
    "gridDim": GRID_SIZE,
    "local": SimpleNamespace(array=allocate_garbage),
    "syncthreads": lambda: exchange_values("syncthreads"),
    "syncwarp": lambda mask: exchange_values("syncwarp"),
    "shfl_sync": lambda mask, value, lane: exchange_values("shfl", value)[lane % WARP_SIZE],
    "shfl_xor_sync": lambda mask, value, bits: exchange_values("shfl_xor", value)[THREAD_INDEX.x % WARP_SIZE ^ bits],
    "ballot_sync": lambda mask, flag: sum(exchange_values("ballot", bool(flag) << THREAD_INDEX.x % WARP_SIZE)),
    "popc": lambda bits: int(bits).bit_count(),
    "ffs": lambda bits: (int(bits) & -int(bits)).bit_length(),
    "carray": lambda pointer, length: pointer,
    "atomic": SimpleNamespace(add=add_atomically),
    "nanosleep": raise_deadlock,
    "float32x4": lambda *values: values,
    "vector": SimpleNamespace(store=store_vector),
}


def run_warp(threads, first_thread, message):
    """Run until the warp ends, which gives False, or reaches a barrier of the block."""
    while True:
        requests = []
        for THREAD_INDEX.x, thread in enumerate(threads, first_thread):
            requests.append(thread.switch(*message))
        operations = {request and request[0] for request in requests}
        assert len(operations) == 1, f"the lanes of a warp diverge: {operations}"
        if operations <= {None, "syncthreads"}:
            return operations != {None}
        message = ([value for _, value in requests],)


def run_block(kernel, arguments):
    threads = [greenlet(kernel.function.py_func) for _ in range(kernel.thread_count)]
    message = kernel.constants, allocate_garbage(kernel.shared_count, kernel.dtype), *arguments
    first_threads = range(0, kernel.thread_count, WARP_SIZE)
    while any([run_warp(threads[first : first + WARP_SIZE], first, message) for first in first_threads]):  # noqa: C419
        message = (None,)


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for `cupy.ndarray`. Like that, it neither turns into a NumPy array nor combines with one."""

    device = nullcontext()
    device.id = 0

    def __init__(self, values):
        self.values = values

    def __array__(self, *arguments, **keywords):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        assert method == "__call__"
        return call_on_device(ufunc, *arguments, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return call_on_device(function, *arguments, **keywords)

    def __getattr__(self, name):
        if name.startswith("_") or name in ("flat", "ctypes"):
            raise AttributeError(name)
        attribute = getattr(self.values, name)
        return partial(call_on_device, attribute) if callable(attribute) else wrap_result(attribute)

    def __getitem__(self, index):
        return wrap_result(self.values[unwrap_argument(index, allow_host=True)])

    def __setitem__(self, index, value):
        self.values[unwrap_argument(index, allow_host=True)] = unwrap_argument(value)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(wrap_result, self.values)

    def __bool__(self):
        return bool(self.values)

    def __int__(self):
        return int(self.values)

    def __float__(self):
        return float(self.values)

    def get(self):
        return self.values.copy()


def unwrap_argument(value, allow_host=False):
    if type(value) in (tuple, list):
        return type(value)(unwrap_argument(member, allow_host) for member in value)
    if isinstance(value, np.ndarray) and not allow_host:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value.values if isinstance(value, DeviceArray) else value


def wrap_result(value):
    if type(value) in (tuple, list):
        return type(value)(map(wrap_result, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def call_on_device(function, *arguments, **keywords):
    with np.errstate(all="ignore"):
        keywords = {name: unwrap_argument(value) for name, value in keywords.items()}
        return wrap_result(function(*unwrap_argument(arguments), **keywords))


def create_device_module(name, host_module, **attributes):
    """A module with the functions of `host_module`, for device arrays."""

    def get_function(function_name):
        if function_name.startswith("_"):
            raise AttributeError(function_name)
        return partial(call_on_device, getattr(host_module, function_name))

    module = ModuleType(name)
    vars(module).update(attributes, __getattr__=get_function)
    return module


simulated_cupy = create_device_module(
    "cupy",
    np,
    ndarray=DeviceArray,
    empty=partial(call_on_device, allocate_garbage),
    asarray=lambda value: value if isinstance(value, DeviceArray) else DeviceArray(np.array(value)),
)


class SimulatedRuntime:
    """Implements `Runtime`."""

    array_namespace = simulated_cupy
    fft = create_device_module("cupyx.scipy.fft", scipy.fft)

    def get_compute_capability(self):
        return 90

    def get_stream_key(self):
        return 0

    def get_free_memory(self, size):
        return 1 << 32

    def get_address(self, array):
        return array.values.ctypes.data

    def fill_bytes(self, array, byte):
        array.values.view(np.uint8).fill(byte)

    def copy_to_device(self, source, destination):
        assert source.flags.c_contiguous
        destination.values[...] = np.frombuffer(source.tobytes(), destination.dtype).reshape(destination.shape)

    def copy_to_host(self, array):
        return array.get()

    def launch_kernel(self, kernel, block_count, *arguments):
        assert block_count > 0
        assert kernel.shared_count * kernel.dtype.itemsize <= MAX_SHARED_BYTES
        BLOCK_SIZE.x = kernel.thread_count
        GRID_SIZE.x = block_count
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(vars(cuda), CUDA_ATTRIBUTES))
            stack.enter_context(mock.patch.object(intrinsics.experimental, "inline_ptx", run_inline_ptx))
            stack.enter_context(mock.patch.object(intrinsics, "ctypes", SIMULATED_CTYPES))
            for module in KERNEL_MODULES:
                functions = {name: value.py_func for name, value in vars(module).items() if hasattr(value, "py_func")}
                stack.enter_context(mock.patch.dict(vars(module), functions))
            stack.enter_context(np.errstate(all="ignore"))
            for BLOCK_INDEX.x in range(block_count):
                run_block(kernel, convert_argument(arguments))
