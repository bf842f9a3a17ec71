"""The CUDA implementation of `Backend`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.common.sampling import get_sample_positions
from fastsep.backends.common.weighted_lowpass import compute_weighted_lowpass
from fastsep.backends.cuda.compilation import Kernel
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE
from fastsep.backends.cuda.kernels.summary import SummaryGrid, summarize_parts
from fastsep.backends.cuda.lowpass import smooth_tikhonov
from fastsep.backends.cuda.operator import CudaOperator
from fastsep.backends.cuda.runtime import Runtime, require_device_memory, upload_array
from fastsep.backends.cuda.tiled_layout import TiledLayout
from fastsep.backends.cuda.working_set import CudaWorkingSet
from fastsep.backends.filter_structure import FilterStructure
from fastsep.backends.protocol import ConvolutionOperator, ImageSummary, WeightedImages
from fastsep.penalties.regularizer import Regularizer

_MAX_CACHED_BYTES = 64 << 20
_SUMMARY_BLOCK_COUNT = 4096
_MIN_SUMMARY_PART_PIXELS = 16 * WARP_SIZE


class _FftPlan(NamedTuple):
    """CuPy caches the plans themselves."""

    runtime: Runtime
    shape: Shape

    def compute_fft(self, signal: Array) -> Array:
        return self.runtime.fft.rfftn(signal)

    def compute_inverse_fft(self, spectrum: Array) -> Array:
        return self.runtime.fft.irfftn(spectrum, self.shape)


class CudaBackend:
    name = "cuda"

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._cache: ByteBoundedCache[Hashable, Any] = ByteBoundedCache(_MAX_CACHED_BYTES)
        self.array_namespace = runtime.array_namespace

    def create_operator(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> CudaOperator:
        return CudaOperator(self._runtime, filters, size, dtype)

    def create_working_set(
        self, operator: ConvolutionOperator, data: WeightedImages, boundary: str, regularizer: Regularizer
    ) -> CudaWorkingSet:
        assert isinstance(operator, CudaOperator)
        images = data.images
        is_list = isinstance(images, Sequence)
        shapes = tuple(image.shape for image in images) if is_list else (images[0].shape,) * len(images)
        geometry = shapes, operator.size, boundary == "wrap"
        # A layout takes longer to build than a small problem takes to solve.
        key = self._runtime.get_stream_key(), geometry
        layout = self._cache.get_or_create(key, lambda: TiledLayout(self._runtime, *geometry))
        return CudaWorkingSet(self._runtime, layout, operator, data, regularizer)

    def compute_lowpass(self, stack: Array, smoothing_weight: float, weights: Array | None) -> Array:
        smooth = partial(smooth_tikhonov, self._runtime, weight=smoothing_weight)
        if weights is not None:
            return compute_weighted_lowpass(stack, weights, smooth)
        # Filtering around the middle of the range keeps a constant exact.
        middles = (self.summarize_images(stack).extrema / 2).sum(axis=1)
        middles = upload_array(self._runtime, middles.reshape(-1, *(1,) * (stack.ndim - 1)))
        return self.array_namespace.add(smooth(stack - middles), middles, out=self.array_namespace.empty_like(stack))

    def get_fft_plan(self, shape: Shape, dtype: np.dtype) -> _FftPlan:
        return _FftPlan(self._runtime, shape)

    def get_fast_shape(self, shape: Shape) -> Shape:
        return tuple(self._runtime.fft.next_fast_len(length) for length in shape)

    def allocate_maps(self, shape: Shape, dtype: np.dtype) -> Array:
        return self.array_namespace.zeros(shape, dtype)

    def require_memory(self, size: float, job: str) -> None:
        require_device_memory(self._runtime, size, job)

    def to_device(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array
        is_too_wide = array.dtype.kind == "f" and array.itemsize > 8
        return upload_array(self._runtime, array, float if is_too_wide else array.dtype.newbyteorder("="))

    def to_host(self, array: Array) -> Array:
        if isinstance(array, np.ndarray):
            return array
        _checks.require_memory(array.nbytes, f"copying an array of shape {array.shape} from the GPU")
        return self._runtime.copy_to_host(array)

    def summarize_images(self, stack: Array) -> ImageSummary:
        pixel_count = stack.size // len(stack)
        positions = self._cache.get_or_create(
            (self._runtime.get_stream_key(), pixel_count),
            lambda: upload_array(self._runtime, get_sample_positions(pixel_count)),
        )
        part_count = min(-(-pixel_count // _MIN_SUMMARY_PART_PIXELS), -(-_SUMMARY_BLOCK_COUNT // len(stack)))
        summary = self.array_namespace.empty((len(stack), 2 * part_count + len(positions)), stack.dtype)
        kernel = Kernel(summarize_parts, (), stack.dtype, WARP_SIZE)
        grid = SummaryGrid(pixel_count, part_count, len(positions))
        self._runtime.launch_kernel(kernel, len(stack) * part_count, grid, stack, positions, summary)
        rows = self._runtime.copy_to_host(summary)
        extrema = np.empty((len(stack), 2), stack.dtype)
        extrema[:, 0] = rows[:, :part_count].min(axis=1)
        extrema[:, 1] = rows[:, part_count : 2 * part_count].max(axis=1)
        return ImageSummary(extrema, rows[:, 2 * part_count :])

    def is_finite(self, array: Array) -> bool:
        if array.flags.c_contiguous and array.dtype in (np.float32, np.float64):
            return bool(np.isfinite(self.summarize_images(array.reshape(1, -1)).extrema).all())
        return array.dtype.kind != "f" or bool(self.array_namespace.isfinite(array).all())

    def subtract_arrays(self, first: Array, second: Array) -> Array:
        return first - second

    def compute_inner_product(self, first: Array, second: Array, weights: Array | None = None) -> float:
        products = self.array_namespace.multiply(first, second, dtype=float)
        return float((products if weights is None else products * weights).sum())

    def compute_squared_norms(self, stack: Array, weights: Array | None = None) -> Array:
        squares = self.array_namespace.multiply(stack, stack, dtype=float)
        # CuPy gives each sum one block, so rows are summed first.
        row_sums = (squares if weights is None else squares * weights).sum(axis=-1)
        return self._runtime.copy_to_host(row_sums).reshape(len(stack), -1).sum(axis=1)

    def find_nonzero_indices(self, array: Array) -> Array:
        return self.array_namespace.flatnonzero(array)

    def map_parallel[T](self, function: Callable[[int], T], count: int) -> list[T]:
        return [function(index) for index in range(count)]
