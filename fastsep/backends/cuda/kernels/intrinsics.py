"""Communication between the lanes of a warp, and between blocks. All lanes of a warp must call these together."""

import ctypes
from typing import Any

from numba_cuda_mlir import cuda
from numba_cuda_mlir.cuda import experimental
from numpy import float32, int32, uint32

from fastsep.backends.cuda.compilation import device_function

WARP_SIZE = 32
ZERO = float32(0)
_ALL_LANES = 0xFFFFFFFF


@device_function
def get_lane() -> int:
    return cuda.threadIdx.x & (WARP_SIZE - 1)


@device_function
def cast_like(value: Any, array: Any) -> Any:
    """`value` in the dtype of `array`."""
    register = cuda.local.array(1, array.dtype)
    register[0] = value
    return register[0]


@device_function
def synchronize_warp() -> None:
    cuda.syncwarp(_ALL_LANES)


@device_function
def read_lane(value: Any, lane: Any) -> Any:
    """The `value` of another lane, whose index counts modulo the warp size."""
    return cuda.shfl_sync(_ALL_LANES, value, lane)


@device_function
def gather_lane_flags(flag: bool) -> Any:
    """The flags of all lanes, as bits."""
    return uint32(cuda.ballot_sync(_ALL_LANES, flag))


@device_function
def sum_over_warp(value: Any) -> Any:
    for level in range(5):
        value += cuda.shfl_xor_sync(_ALL_LANES, value, 1 << level)
    return value


@device_function
def max_over_warp(value: Any) -> Any:
    for level in range(5):
        value = max(value, cuda.shfl_xor_sync(_ALL_LANES, value, 1 << level))
    return value


@device_function
def sum_rounded_over_warp(value: Any) -> Any:
    """The sum of the float32 values, each rounded to an integer. It is one instruction instead of five shuffles."""
    rounded = experimental.inline_ptx("cvt.rni.s32.f32 %0, %1;", "=r", 0, "f", value)
    return float32(int32(experimental.inline_ptx("redux.sync.add.s32 %0, %1, -1;", "=r", 0, "r", rounded)))


@device_function
def append_slots(flag: bool, count: int) -> tuple[int, int]:
    """This lane's slot when the flagged lanes append to a list of `count` entries, and the list's new count."""
    flags = gather_lane_flags(flag)
    lower_lanes = uint32((1 << int(get_lane())) - 1)
    return count + int(cuda.popc(flags & lower_lanes)), count + int(cuda.popc(flags))


@device_function
def increment_counter(counters: Any, index: int) -> Any:
    """Add one to an int32 counter, once for the warp. The result is its previous value."""
    previous = int32(0)
    if get_lane() == 0:
        previous = cuda.atomic.add(cuda.carray(counters, index + 1), index, 1)
    return read_lane(previous, 0)


@device_function
def wait_for_counter(counters: Any, index: int, minimum: int) -> None:
    """Poll a counter that another block increments. Each lane may wait for its own."""
    address = ctypes.cast(counters + index, ctypes.c_int64)  # type: ignore[type-var]
    while experimental.inline_ptx("ld.relaxed.gpu.s32 %0, [%1];", "=r", 0, "l", address) < minimum:
        cuda.nanosleep(100)


@device_function
def fence_memory() -> None:
    """Order the warp's earlier accesses to global memory before its later ones, as seen by all blocks."""
    synchronize_warp()
    experimental.inline_ptx("fence.acq_rel.gpu;")
    synchronize_warp()
