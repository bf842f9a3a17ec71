"""The CPU's implementation of `Backend`."""

from collections.abc import Callable
from itertools import repeat
from types import ModuleType

import numpy as np

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep._types import Array, Shape
from fastsep.backends.common.sampling import get_sample_positions
from fastsep.backends.cpu.linalg.reductions import compute_inner_product, find_nonzero_indices, is_all_finite
from fastsep.backends.cpu.operator import CpuOperator
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.parallel import apply_ufunc, map_parallel
from fastsep.backends.cpu.transforms.fft import FftPlan, get_fast_shape, get_fft_plan
from fastsep.backends.cpu.transforms.lowpass import compute_lowpass
from fastsep.backends.cpu.working_set.signals.selection import create_signal_working_set
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.backends.filter_structure import FilterStructure
from fastsep.backends.protocol import ConvolutionOperator, ImageSummary, WeightedImages, WorkingSet
from fastsep.penalties.regularizer import Regularizer

_MIN_KERNEL_SIZE = 1 << 16  # values, below which NumPy's two passes beat the dispatch of a kernel


class CpuBackend:
    name = "cpu"
    array_namespace: ModuleType = np

    def create_operator(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> CpuOperator:
        return CpuOperator(filters, size, dtype)

    def create_working_set(
        self, operator: ConvolutionOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
    ) -> WorkingSet:
        assert isinstance(operator, CpuOperator)
        if regularizer.quadratic is None and regularizer.group_norm is None:
            create_working_set = create_signal_working_set if len(operator.size) == 1 else CpuWorkingSet
            return create_working_set(operator, data, boundary, regularizer)
        with LoadingGuard():
            from fastsep.backends.cpu.working_set.coupled.state import CoupledWorkingSet

        return CoupledWorkingSet(operator, data, boundary, regularizer)

    def compute_lowpass(self, stack: Array, smoothing_weight: float, weights: Array | None) -> Array:
        return compute_lowpass(stack, smoothing_weight, weights)

    def get_fft_plan(self, shape: Shape, dtype: np.dtype) -> FftPlan:
        return get_fft_plan(shape, dtype)

    def get_fast_shape(self, shape: Shape) -> Shape:
        return get_fast_shape(shape)

    def allocate_maps(self, shape: Shape, dtype: np.dtype) -> Array:
        return allocate_aligned(shape, dtype)

    def require_memory(self, size: float, job: str) -> None:
        _checks.require_memory(size, job)

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def summarize_images(self, stack: Array) -> ImageSummary:
        pixels = stack.reshape(len(stack), -1)
        extrema = np.empty((len(stack), 2), stack.dtype)
        np.minimum.reduce(pixels, 1, out=extrema[:, 0])
        np.maximum.reduce(pixels, 1, out=extrema[:, 1])
        return ImageSummary(extrema, pixels.take(get_sample_positions(pixels.shape[1]), 1))

    def is_finite(self, array: Array) -> bool:
        if array.size > _MIN_KERNEL_SIZE and array.flags.c_contiguous and array.dtype in (np.float32, np.float64):
            return is_all_finite(array)
        return _checks.is_finite(array)

    def subtract_arrays(self, first: Array, second: Array) -> Array:
        return apply_ufunc(np.subtract, first, second, np.empty_like(first))

    def compute_inner_product(self, first: Array, second: Array, weights: Array | None = None) -> float:
        return compute_inner_product(first, second, weights)

    def compute_squared_norms(self, stack: Array, weights: Array | None = None) -> Array:
        pairs = zip(stack, repeat(None) if weights is None else weights, strict=False)
        return np.array([compute_inner_product(image, image, image_weights) for image, image_weights in pairs])

    def find_nonzero_indices(self, array: Array) -> Array:
        return find_nonzero_indices(array)

    def map_parallel[T](self, function: Callable[[int], T], count: int) -> list[T]:
        return map_parallel(function, count)
