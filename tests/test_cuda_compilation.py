"""Every CUDA kernel compiles to PTX and to machine code. That needs no GPU."""

import inspect
import re
from functools import cache

import numpy as np
import pytest
import reference
from cuda.core import Linker, LinkerOptions, ObjectCode
from cuda_simulator import KERNEL_MODULES, SimulatedRuntime, simulated_cupy

from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.cuda.backend import CudaBackend
from fastsep.backends.cuda.compilation import compile_cuda_kernel, flatten_arguments
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep, WeightedImages
from fastsep.penalties import Garrote
from fastsep.penalties.regularizer import Regularizer

pytestmark = pytest.mark.cuda

KERNEL_NAMES = [
    "correlate_pixels",
    "correlate_strips",
    "count_nonzero_codes",
    "export_codes",
    "gather_codes",
    "measure_tiles",
    "reduce_parts",
    "reduce_statistics",
    "scan_tiles",
    "shift_codes",
    "shrink_maps",
    "subtract_codes",
    "sum_filter_gradient",
    "summarize_parts",
    "sweep_tiles",
    "synthesize_pixels",
    "synthesize_tiles",
]
FLOAT32_KERNEL_NAMES = {"correlate_strips", "subtract_codes", "sum_filter_gradient", "sweep_tiles", "synthesize_tiles"}


class RecordingRuntime(SimulatedRuntime):
    """Runs no kernel, and leaves zeros in its arrays."""

    def __init__(self):
        self.launches = {}

    def launch_kernel(self, kernel, block_count, *arguments):
        self.launches[kernel.function.__name__] = kernel, arguments
        values = []
        flatten_arguments(arguments, values, [])
        for value in values:
            if isinstance(value, simulated_cupy.ndarray):
                value.fill(0)


@cache
def record_launches(kind, dtype, has_options):
    runtime = RecordingRuntime()
    backend = CudaBackend(runtime)
    rng = np.random.default_rng(0)
    stack = simulated_cupy.zeros((1, 40, 40), dtype)
    maps = simulated_cupy.zeros((2, *stack.shape), dtype)
    for size in (40, 40), (12, 12):
        operator = reference.create_random_bank(kind, 2, size, rng).get_operator(stack.dtype, backend)
        operator.synthesize_maps(maps, "wrap")
        step = ProximalStep(Combination(), Combination(), 1.0)
        regularizer = Regularizer(1.0, Garrote(0.5), maps)
        operator.apply_proximal_step(stack[0], "wrap", DenseMaps(maps, maps, maps), step, regularizer, (39, 39))
    backend.summarize_images(stack)
    regularizer = Regularizer(1.0, l1_weights=maps if has_options else None, positive=has_options)
    data = WeightedImages(stack, stack if has_options else None)
    working_set = backend.create_working_set(operator, data, "wrap", regularizer)
    schedule = create_schedule(1, 1.0, SweepSettings(1, 1.0))
    working_set.scan_residual(schedule)
    working_set.sweep_codes(schedule)
    working_set.recompute_residual()
    working_set.measure_residual()
    working_set.get_statistics()
    working_set.compute_filter_gradient()
    working_set.shift_codes(np.zeros(2, bool), np.zeros((2, 2), int))
    operator.synthesize_codes(working_set.get_codes(), stack.shape, "wrap")
    return runtime.launches


def compile_entry(kernel, arguments, compute_capability):
    """The PTX of the entry, whose parameters must be the values that a launch passes."""
    compiled = compile_cuda_kernel(kernel, arguments, compute_capability)
    assert compiled.cubin.startswith(b"\x7fELF")
    options = LinkerOptions(arch=f"sm_{compute_capability}", link_time_optimization=True, ptx=True)
    ptx = Linker(ObjectCode.from_ltoir(compiled.ltoir), options=options).link("ptx").code.decode()
    entry = ptx.split(f".entry {compiled.entry_name}(")[1].split(".func")[0]
    values = []
    flatten_arguments(arguments, values, [])
    sizes = [8 if isinstance(value, simulated_cupy.ndarray) else np.asarray(value).itemsize for value in values]
    assert [int(bits) // 8 for bits in re.findall(r"^\s*\.param \.[a-z](\d+)", entry, re.MULTILINE)] == sizes
    return entry


def test_the_list_of_kernels_is_complete():
    """A kernel is a device function that no other one calls."""
    sources = "".join(map(inspect.getsource, KERNEL_MODULES))
    names = {name for module in KERNEL_MODULES for name, value in vars(module).items() if hasattr(value, "py_func")}
    assert sorted(name for name in names if len(re.findall(rf"\b{name}\(", sources)) == 1) == KERNEL_NAMES


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_kernel_compiles_and_keeps_float32_in_registers(name):
    entry = compile_entry(*record_launches("separable", np.float32, False)[name], 90)
    if name in FLOAT32_KERNEL_NAMES:
        assert ".f64" not in entry
    if name in FLOAT32_KERNEL_NAMES | {"scan_tiles"}:
        assert ".local" not in entry


@pytest.mark.parametrize("name", ["scan_tiles", "sweep_tiles"])
def test_kernel_compiles_with_every_option_for_the_oldest_gpu(name):
    compile_entry(*record_launches("dense", np.float64, True)[name], 75)
