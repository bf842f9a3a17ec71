"""What every bank of filters can do."""

from __future__ import annotations  # `inspect.signature` must not evaluate the lazily imported type

import math
from abc import abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis, ImageAxes, insert_channel_axis, read_axes
from fastsep._loading import LoadingGuard, load_module
from fastsep._stores import check_output_store, check_real_store, is_large_store, is_overwritten_by, unwrap_xarray
from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.common.workers import limit_kernel_workers
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.filter_structure import FilterStructure
from fastsep.backends.protocol import (
    MAX_FILTER_COUNT,
    MAX_FILTER_SIZE,
    Backend,
    ConvolutionOperator,
    SparseCodes,
    create_full_job,
)
from fastsep.banks.chunked_filtering import filter_in_chunks, needs_chunked_filtering
from fastsep.banks.chunked_synthesis import RegionSynthesis, needs_chunked_synthesis
from fastsep.banks.codes import Codes
from fastsep.banks.complex_filters import split_dense_filters, split_into_parts
from fastsep.banks.filtering import METHODS, FilteringOptions, Stride, filter_image
from fastsep.banks.mixed_sizes import find_size_runs
from fastsep.banks.operator_tree import MAX_CACHED_PLANS, OperatorTree
from fastsep.banks.plain_filtering import PlainCall, filter_plain_array
from fastsep.banks.stored import Stored

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def check_dimensions(n_filters: int, size: Shape) -> None:
    if not 1 <= len(size) <= 3:
        raise ValueError(f"filters must have 1, 2 or 3 axes, not {len(size)}")
    max_size = MAX_FILTER_SIZE[-len(size) :]
    if n_filters > MAX_FILTER_COUNT or any(taps > limit for taps, limit in zip(size, max_size, strict=True)):
        raise ValueError(
            f"{n_filters} filters of size {size} exceed the limit of {MAX_FILTER_COUNT} of size {max_size}"
        )


class Bank(Stored):
    """`n_filters` filters of at most `size`; `sizes` holds the size of each. A bank is immutable and picklable.

    The origin of a filter is ndimage's: tap ``size // 2``. Operators work in the precision of
    their input: float64 for float64 and for integers above 2^24, float32 for all else. They run on
    their `device`, "cpu" or "cuda"; by default that is where their input is, and the result is an
    array of the input's library: NumPy, CuPy or PyTorch.

    If `n_channels` is not None, each filter spans that many channels and one map drives them all. An image
    then has its channels along `channel_axis` (the last, if that names several), and its maps lack that axis.
    """

    n_filters: int
    size: Shape
    sizes: tuple[Shape, ...]
    n_channels: int | None
    dtype: np.dtype

    def __init__(self, n_filters: int, size: Shape, dtype: np.dtype, n_channels: int | None = None) -> None:
        check_dimensions(n_filters, size)
        self._set_attributes(n_filters=n_filters, size=size, n_channels=n_channels, dtype=dtype)
        self._set_attributes(sizes=(size,) * n_filters)

    @abstractmethod
    def get_structure(self) -> FilterStructure:
        """The description of the filters that a back end packs.

        :meta private:
        """

    def get_operator(self, dtype: np.dtype, backend: Backend | None = None) -> ConvolutionOperator:
        """The cached operator for float32 or float64 data, by default on the CPU.

        :meta private:
        """
        return self.operator_tree.get_operator(dtype, backend or get_backend())

    @abstractmethod
    def select_filters(self, indices: Array) -> Bank:
        """The bank of the filters at one or more valid, non-negative `indices`.

        :meta private:
        """

    def get_parts(self) -> tuple[Bank, ...]:
        """Banks that hold the filters in turn and may be faster to apply, or none.

        :meta private:
        """
        runs = find_size_runs(self.sizes)
        return tuple(self[run] for run in runs) if len(runs) > 1 else ()

    @cached_property
    def operator_tree(self) -> OperatorTree:
        """The operators of the filters, or of the components of complex ones.

        :meta private:
        """
        if self.dtype.kind == "c":
            return _create_complex_tree(self)
        return OperatorTree(self.get_structure(), self.size, [part.operator_tree for part in self.get_parts()])

    @cached_property
    def plain_calls(self) -> ByteBoundedCache[Hashable, PlainCall | None]:
        """The cache of `filter_plain_array`.

        :meta private:
        """
        return ByteBoundedCache(0, MAX_CACHED_PLANS)

    def to_dense(self) -> Array:
        """The filters as a new ``(K, *size)`` array, or ``(K, n_channels, *size)``."""
        return self.get_structure().to_dense(self.dtype)

    @property
    def ndim(self) -> int:
        """1 for signals, 2 for images, 3 for volumes."""
        return len(self.size)

    @cached_property
    def _nonzero_norms(self) -> Array:
        filters = self.get_structure().to_dense(np.dtype(float)).reshape(len(self), -1)
        norms = np.hypot.reduce(np.abs(filters), axis=1)  # a sum of squares could overflow
        return np.asarray(norms[norms > 0]) if norms.any() else np.ones(1)

    @cached_property
    def typical_norm(self) -> float:
        """The median norm of the non-zero filters.

        :meta private:
        """
        return float(np.median(self._nonzero_norms))

    @cached_property
    def norm_range(self) -> tuple[float, float]:
        """The least and the greatest norm of a non-zero filter.

        :meta private:
        """
        return float(self._nonzero_norms.min()), float(self._nonzero_norms.max())

    def __len__(self) -> int:
        return self.n_filters

    def __getitem__(self, indices: int | slice | ArrayLike) -> Bank:
        """The bank of the filters that an integer, a slice, a list of integers or a boolean mask selects."""
        selected = np.arange(self.n_filters)[cast(Any, indices)]
        if selected.ndim > 1 or not selected.size:
            raise IndexError(f"indices must select one or more filters along one axis, not {indices!r}")
        return self.select_filters(selected.reshape(-1))

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Without this, NumPy would take a bank for an endlessly nested sequence."""
        raise TypeError(f"a {type(self).__name__} is not an array; its to_dense() gives the filters")

    def __repr__(self) -> str:
        channels = "" if self.n_channels is None else f" in {self.n_channels} channels"
        size = ("up to " if len(set(self.sizes)) > 1 else "") + "x".join(map(str, self.size))
        return f"{type(self).__name__}({self.n_filters} filters of {size}{channels}, {self.dtype})"

    def read_image_axes(self, shape: Shape, channel_axis: ChannelAxis, name: str = "image") -> ImageAxes:
        """The axes of an image of this `shape`, and of each of its maps.

        :meta private:
        """
        axes = read_axes(shape, self.ndim, channel_axis, name, self.n_channels)
        return ImageAxes(axes, axes if self.n_channels is None else axes.without_channels)

    def read_map_axes(self, maps: Array | Codes, channel_axis: ChannelAxis = None) -> ImageAxes:
        """As `read_image_axes`, for the image that these maps synthesize.

        :meta private:
        """
        if self.n_channels is None:
            if isinstance(maps, Codes) and channel_axis is None:
                channel_axis = maps.channel_axis
            return self.read_image_axes(maps.shape[1:], channel_axis, "each of the maps")
        if channel_axis is None:
            channel_axis = maps.get_image_stack_axes() if isinstance(maps, Codes) else -1
        shape = insert_channel_axis(maps.shape[1:], channel_axis, self.n_channels)
        return self.read_image_axes(shape, channel_axis, "the synthesis")

    def _filter_image(
        self,
        image: Any,
        out: Any,
        channel_axis: ChannelAxis,
        options: FilteringOptions,
        workers: int | None,
        device: str | None,
    ) -> Array:
        with limit_kernel_workers(workers):
            maps = filter_plain_array(self, image, out, channel_axis, options) if device in (None, "cpu") else None
            if maps is not None:
                return maps
            with DeviceScope(device, image, out) as scope:
                image = unwrap_xarray(image)
                if needs_chunked_filtering(image, out, options):
                    return filter_in_chunks(self, image, out, channel_axis, options, scope.device, workers)
                return filter_image(self, image, out, channel_axis, options, scope)

    def convolve(
        self,
        image: ArrayLike,
        mode: str = "reflect",
        out: Array | None = None,
        *,
        stride: Stride = 1,
        method: str = "auto",
        channel_axis: ChannelAxis = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Array:
        """``scipy.ndimage.convolve(image, d_k, mode=mode)`` for each filter, as ``(K, *image.shape)``.

        `mode` is any of ndimage's, or "valid" for the outputs at which filters of `size` lie inside the image.
        `stride`, an integer or one for each axis, keeps every such output from the first on. `method` is "direct",
        "fft", or "auto" for the faster. Passing `out` saves the time of a fresh allocation. An output that depends
        on a NaN or masked pixel is NaN. Filters with channels sum over them, and complex filters give complex maps.

        `image` and `out` may be memmaps, or Zarr or HDF5 arrays of any size, which are processed in chunks.
        Without `out`, a Dask array gives a lazy Dask array.
        """
        options = FilteringOptions(mode, stride, method, flip_filters=True)
        return self._filter_image(image, out, channel_axis, options, workers, device)

    def correlate(
        self,
        image: ArrayLike,
        mode: str = "reflect",
        out: Array | None = None,
        *,
        stride: Stride = 1,
        method: str = "auto",
        channel_axis: ChannelAxis = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Array:
        """``scipy.ndimage.correlate(image, d_k, mode=mode)`` for each filter, which conjugates a complex one.

        `mode`, `out`, `stride` and `method` are as in `convolve`.
        """
        options = FilteringOptions(mode, stride, method, flip_filters=False)
        return self._filter_image(image, out, channel_axis, options, workers, device)

    def estimate_seconds(self, shape: Shape) -> float:
        """The cost model's time for one thread to convolve a float32 image of this spatial `shape` by the best method.

        :meta private:
        """
        job = create_full_job((1, *shape), "reflect", flip_filters=True, method="auto")
        return self.operator_tree.plan_filtering(job, np.dtype(np.float32), get_backend()).seconds

    def analyze(
        self,
        image: ArrayLike,
        boundary: str = "constant",
        *,
        method: str = "auto",
        channel_axis: ChannelAxis = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Array:
        """The adjoint of `synthesize` for this `boundary`: the correlations, as ``(K, *image.shape)``.

        `method` is as in `convolve`.
        """
        check_bank(self, "the bank of analyze")
        _checks.check_choice(boundary, "boundary", _checks.BOUNDARIES)
        return self.correlate(image, boundary, method=method, channel_axis=channel_axis, workers=workers, device=device)

    def _synthesize_codes(self, codes: SparseCodes, stack_shape: Shape, boundary: str, backend: Backend) -> Array:
        """The stack may lack spatial axes of length one."""
        bank = self
        if 1 in stack_shape[1:]:
            singleton_axes = load_module("fastsep.banks.singleton_axes")  # it imports the subclasses
            if axes := singleton_axes.find_singleton_axes(stack_shape):
                bank = singleton_axes.remove_filter_axes(self, axes, boundary)
                stack_shape = tuple(np.delete(stack_shape, axes).tolist())
        return bank.get_operator(codes.values.dtype, backend).synthesize_codes(codes, stack_shape, boundary)

    def _synthesize_stack(
        self, maps: Array | Codes, axes: ImageAxes, boundary: str, method: str, scope: DeviceScope
    ) -> Array:
        backend = scope.backend
        backend.require_memory(24 * math.prod(axes.image.shape), f"an image of shape {axes.image.shape}")
        if isinstance(maps, Codes) and method == "fft":
            maps = scope.import_array(maps.to_dense())
        if isinstance(maps, Codes):
            return self._synthesize_codes(
                maps.to_stack_codes(axes.maps, scope), axes.maps.stack_shape, boundary, backend
            )
        dtype = _checks.get_working_dtype(maps)
        stacked_maps = axes.maps.to_stack(backend.to_device(maps))
        stack = self.operator_tree.plan_synthesis(stacked_maps, boundary, method, dtype, backend).run()
        if not backend.is_finite(stack):  # checking the result first spares a pass over the maps
            _checks.check_finite(maps, "maps")
        return stack

    def synthesize(
        self,
        maps: ArrayLike | Codes,
        boundary: str = "constant",
        *,
        method: str = "auto",
        channel_axis: ChannelAxis = None,
        out: Array | None = None,
        workers: int | None = None,
        device: str | None = None,
    ) -> Array:
        """The sum of ``scipy.ndimage.convolve(maps[k], d_k, mode=boundary)``, for dense maps or `Codes`.

        `boundary` is "constant" (zeros outside) or "wrap". `channel_axis` counts the image's axes;
        `Codes` know their own, and for dense maps a bank's channels come last by default.
        `out` takes floats. It and dense maps may be memmaps, or Zarr or HDF5 arrays of any size. `method` is as in
        `convolve`; `Codes` are added one by one unless it is "fft".
        """
        check_bank(self, "the bank of synthesize")
        _checks.check_choice(method, "method", METHODS)
        _checks.check_choice(boundary, "boundary", _checks.BOUNDARIES)
        values = maps.values if isinstance(maps, Codes) else maps
        with limit_kernel_workers(workers), DeviceScope(device, values, out) as scope:
            if is_large_store(maps) and not is_overwritten_by(maps, out):
                maps = check_real_store(maps, "maps")
            elif not isinstance(maps, Codes):
                maps = _checks.as_real_array(scope.import_array(maps), "maps", allow_gpu=True)
            if maps.shape[:1] != (self.n_filters,):
                raise ValueError(f"maps has shape {maps.shape}, but must start with the number of filters, {len(self)}")
            axes = self.read_map_axes(maps, channel_axis)
            output = None if out is None else check_output_store(scope.import_output(out), axes.image.shape)
            if needs_chunked_synthesis(maps, output):
                synthesis = RegionSynthesis(self, maps, axes, boundary, method, scope.device)
                return synthesis.synthesize_in_chunks(out)
            image = axes.restore_image(self._synthesize_stack(maps, axes, boundary, method, scope))
            if out is not None:
                scope.store_array(image, output)
                return out
            # A sparse synthesis may be a view of a buffer with margins.
            return scope.export_array(image.copy() if isinstance(maps, Codes) else image)

    def operator(self, shape: Shape, boundary: str = "constant", *, channel_axis: int = -1) -> LinearOperator:
        """`synthesize` and `analyze` with this `boundary`, for images of this `shape`, on flattened arrays.

        For a bank with channels they lie along `channel_axis`, which `shape` may leave out.
        """
        check_bank(self, "the bank of a linear operator")
        with LoadingGuard():
            from scipy.sparse.linalg import LinearOperator

        shape = tuple(_checks.check_integer(length, "shape") for length in np.atleast_1d(shape).tolist())
        if self.n_channels is not None and len(shape) == self.ndim:
            shape = insert_channel_axis(shape, channel_axis, self.n_channels)
        if len(shape) != self.ndim + (self.n_channels is not None):
            raise ValueError(f"shape {shape} has {len(shape)} axes, but the filters have {self.ndim}")
        _checks.check_choice(boundary, "boundary", _checks.BOUNDARIES)
        axis = None if self.n_channels is None else channel_axis
        maps_shape = (self.n_filters, *self.read_image_axes(shape, axis).maps.shape)
        return LinearOperator(
            (math.prod(shape), math.prod(maps_shape)),
            matvec=lambda maps: self.synthesize(
                np.asarray(maps).reshape(maps_shape), boundary, channel_axis=axis
            ).ravel(),
            rmatvec=lambda image: self.analyze(np.asarray(image).reshape(shape), boundary, channel_axis=axis).ravel(),
            dtype=self.dtype,
        )


def _create_complex_tree(bank: Bank) -> OperatorTree:
    structure = bank.get_structure()
    parts = [_create_complex_tree(part) for part in bank.get_parts()]
    parts = parts or [OperatorTree(part, bank.size) for part in split_into_parts(structure)]
    return OperatorTree(split_dense_filters(structure), bank.size, parts)


def check_bank(bank: object, name: str = "bank", *, allow_complex: bool = False) -> Bank:
    if not isinstance(bank, Bank):
        hint = "its .bank" if hasattr(bank, "bank") else "DenseBank(filters) for an array, or load(path) for a file"
        raise TypeError(f"{name} must be a bank, not {type(bank).__name__}; pass {hint}")
    if bank.dtype.kind == "c" and not allow_complex:
        raise TypeError(f"{name} has complex filters, which only convolve and correlate take")
    return bank
