"""Sparse coefficient maps."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host, get_namespace, is_gpu_array
from fastsep._axes import AxisLayout, ImageAxes, insert_channel_axis, read_axes
from fastsep._regions import expand_index, resolve_index_entry
from fastsep._stores import check_output_store, is_external_store, split_output
from fastsep._types import Array, Shape
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.protocol import MAX_FILTER_COUNT, SparseCodes
from fastsep.banks.code_arrays import add_codes, convert_to_ranges, crop_codes, select_codes
from fastsep.banks.events import find_events
from fastsep.banks.stored import Stored


def _validate_codes(shape: Shape, filters: Any, positions: Any, values: Any) -> SparseCodes:
    """Copies of the non-zero entries, in the dtypes that the back ends take."""
    xp = get_namespace(filters, positions, values)
    filters, positions, values = map(xp.asarray, (filters, positions, values))
    if not filters.shape == positions.shape == values.shape == (values.size,):
        raise ValueError("filters, positions and values must be 1-D arrays of one length")
    if values.size:
        _checks.check_finite(_checks.as_real_array(values, "values", allow_gpu=True), "values")
        for name, index, end in ("filters", filters, shape[0]), ("positions", positions, math.prod(shape[1:])):
            if index.dtype.kind not in "iu" or int(index.min()) < 0 or int(index.max()) >= end:
                raise ValueError(f"{name} must be integers from 0 to {end - 1}")
    is_nonzero = values != 0
    filters = filters[is_nonzero].astype(np.int32)
    positions = positions[is_nonzero].astype(np.int64)
    if not np.diff(np.sort(positions * shape[0] + filters)).all():
        raise ValueError("a pair of filters and positions occurs twice")
    return SparseCodes(filters, positions, values[is_nonzero].astype(_checks.get_working_dtype(values)))


def _check_values(codes: SparseCodes) -> SparseCodes:
    if len(codes.values):
        _checks.check_finite(codes.values, "the result of arithmetic on Codes")
    return codes


def _import_to_device(array: Any, scope: DeviceScope) -> Array:
    """On the CPU this loads no back end, which would import Numba."""
    return array if scope.device == "cpu" else scope.backend.to_device(scope.import_array(array))


def _sum_windows(image: Array, axis: int, window: int) -> Array:
    """Moving sums along an axis, with ndimage's origin and zeros outside."""
    xp = get_namespace(image)
    length = image.shape[axis]
    prefix_sums = xp.cumsum(xp.pad(image, [(int(other == axis), 0) for other in range(image.ndim)]), axis)
    starts = xp.arange(length) - window // 2
    return prefix_sums.take((starts + window).clip(0, length), axis) - prefix_sums.take(starts.clip(0, length), axis)


class Codes(Stored):
    """The non-zeros of coefficient maps of shape ``(K, *image.shape)``, in no particular order.

    ``a + b``, ``a - b``, ``-a``, ``2 * a``, ``a / 2``, ``abs(a)`` and ``a[:, y0:y1, x0:x1]`` give `Codes` again,
    without dense maps. The first index selects filters as on a bank, and its axis always stays; the others
    are slices or integers.

    Parameters
    ----------
    shape : tuple of int
        The number of filters, then the image's shape.
    filters, positions, values : 1-D arrays
        For each non-zero its filter, its flat index into the image in C order, and its value.
        No pair of a filter and a position may occur twice. If `values` is on a GPU, all three stay there.
    channel_axis : tuple of int
        The image's axes that hold channels.
    bank_channel_axis : int, optional
        For the codes of a bank with channels, whose maps lack that axis, its index in the synthesized
        image; by default the last. "Image" above then means one channel of it.
    """

    kind = "codes"
    shape: Shape
    filters: Array
    positions: Array
    values: Array
    channel_axis: tuple[int, ...]
    bank_channel_axis: int | None
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to `__rmul__`

    def __init__(
        self,
        shape: Shape,
        filters: ArrayLike,
        positions: ArrayLike,
        values: ArrayLike,
        channel_axis: Shape = (),
        bank_channel_axis: int | None = None,
    ) -> None:
        shape = tuple(_checks.check_integer(length, "shape") for length in shape)
        if len(shape) < 2:
            raise ValueError(f"shape must be the number of filters and then the image's shape, not {shape}")
        if shape[0] > MAX_FILTER_COUNT or math.prod(shape) >= 1 << 63:
            raise ValueError(f"shape {shape} exceeds the limit of {MAX_FILTER_COUNT} filters and 2^63 codes")
        axes = read_axes(shape[1:], max(len(shape) - 1 - len(channel_axis), 1), channel_axis, "codes")
        if bank_channel_axis is not None:
            insert_channel_axis(shape[1:], bank_channel_axis, 1)  # validates it
            bank_channel_axis = int(bank_channel_axis) % len(shape)
        with DeviceScope(None, values, filters, positions) as scope:
            codes = _validate_codes(shape, *map(scope.import_array, (filters, positions, values)))
            self._store_arrays(shape[0], axes, codes, bank_channel_axis, scope)

    def _store_arrays(
        self,
        n_filters: int,
        axes: AxisLayout,
        codes: SparseCodes,
        bank_channel_axis: int | None,
        scope: DeviceScope | None,
    ) -> None:
        if scope is not None:
            codes = SparseCodes(*map(scope.export_array, codes))
        if not is_gpu_array(codes.values):
            for array in codes:
                array.flags.writeable = False
        self._set_attributes(shape=(n_filters, *axes.shape), channel_axis=axes.stack_axes, **codes._asdict())
        self._set_attributes(bank_channel_axis=bank_channel_axis)

    @classmethod
    def from_dense(cls, maps: ArrayLike, channel_axis: Shape = ()) -> Codes:
        """The non-zeros of ``(K, *image.shape)`` `maps`."""
        with DeviceScope(None, maps) as scope:
            maps = _checks.check_finite(_checks.as_real_array(scope.import_array(maps), "maps", allow_gpu=True), "maps")
            flat = np.flatnonzero(maps != 0)
            arrays = *get_namespace(maps).divmod(flat, maps[0].size), maps.reshape(-1)[flat]
            filters, positions, values = map(scope.export_array, arrays)
        return cls(maps.shape, filters, positions, values, channel_axis)

    @classmethod
    def from_stack_codes(
        cls, n_filters: int, axes: ImageAxes, codes: SparseCodes, scope: DeviceScope | None = None
    ) -> Codes:
        """Take over a solver's codes for the stack of an array with these `axes`, without checks.

        :meta private:
        """
        result = cls.__new__(cls)
        codes = codes._replace(positions=axes.maps.from_stack_positions(codes.positions))
        result._store_arrays(n_filters, axes.maps, codes, axes.bank_channel_axis, scope)
        return result

    def to_stack_codes(self, axes: AxisLayout, scope: DeviceScope | None = None) -> SparseCodes:
        """The inverse of `from_stack_codes`.

        :meta private:
        """
        codes = SparseCodes(self.filters, self.positions, self.values) if scope is None else self._import_codes(scope)
        return codes._replace(positions=axes.to_stack_positions(codes.positions))

    @classmethod
    def from_sparse_codes(cls, n_filters: int, axes: ImageAxes, codes: SparseCodes) -> Codes:
        """As `from_stack_codes`, for positions in each map.

        :meta private:
        """
        result = cls.__new__(cls)
        result._store_arrays(n_filters, axes.maps, codes, axes.bank_channel_axis, None)
        return result

    def _import_codes(self, scope: DeviceScope) -> SparseCodes:
        return SparseCodes(*(_import_to_device(array, scope) for array in (self.filters, self.positions, self.values)))

    def _replace_codes(self, codes: SparseCodes, scope: DeviceScope, shape: Shape | None = None) -> Codes:
        """Other codes with the same axes, or with axes of other lengths."""
        shape = shape or self.shape
        axes = read_axes(shape[1:], self._spatial_ndim, self.channel_axis)
        result = Codes.__new__(Codes)
        result._store_arrays(shape[0], axes, codes, self.bank_channel_axis, scope)
        return result

    @property
    def _spatial_ndim(self) -> int:
        return len(self.shape) - 1 - len(self.channel_axis)

    def get_image_stack_axes(self) -> Shape:
        """The `channel_axis` of the image that a bank with channels synthesizes from these codes.

        :meta private:
        """
        channel_axis = len(self.shape) - 1 if self.bank_channel_axis is None else self.bank_channel_axis
        return *(axis + (axis >= channel_axis) for axis in self.channel_axis), channel_axis

    @property
    def nnz(self) -> int:
        """The number of non-zeros."""
        return len(self.values)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.values.itemsize == 8 else np.float32)  # a tensor has a dtype of its own

    def to_dense(self, out: Array | None = None) -> Array:
        """The maps, of shape ``(K, *image.shape)``. `out` takes floats: an array, a memmap, Zarr or HDF5."""
        if is_external_store(out):
            return self._store_dense_maps(check_output_store(out, self.shape))
        with DeviceScope(None, self.values, out) as scope:
            filters, positions, values = map(scope.import_array, (self.filters, self.positions, self.values))
            if out is None:
                job = f"a dense array of shape {self.shape}"
                require_memory = scope.backend.require_memory if is_gpu_array(values) else _checks.require_memory
                require_memory(math.prod(self.shape) * self.dtype.itemsize, job)
                maps = get_namespace(values).zeros(self.shape, self.dtype)
            else:
                maps = _checks.check_output(scope.import_output(out), self.shape, allow_gpu=True)
                maps[...] = 0
            indices = filters.astype(np.int64) * math.prod(self.shape[1:]) + positions
            if is_gpu_array(maps):
                maps[np.unravel_index(scope.backend.to_device(indices), self.shape)] = scope.backend.to_device(values)
            else:
                maps.flat[copy_gpu_array_to_host(indices)] = copy_gpu_array_to_host(values)
            return scope.export_array(maps) if out is None else out

    def _store_dense_maps(self, out: Any) -> Any:
        axes = read_axes(self.shape[1:], self._spatial_ndim, self.channel_axis)
        for region in split_output(out, axes, (1,) * len(axes.shape), self.shape[0]):
            out[:, *region] = copy_gpu_array_to_host(self.crop_maps(convert_to_ranges(region)).to_dense())
        return out

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("Codes are not an array; to_dense() gives the maps, and values holds the non-zeros")

    def _map_values(self, function: Callable[[Array], Array]) -> Codes:
        with DeviceScope(None, self.values) as scope, np.errstate(all="ignore"):
            codes = self._import_codes(scope)
            codes = codes._replace(values=function(codes.values))
            return self._replace_codes(_check_values(select_codes(codes, codes.values != 0)), scope)

    def __neg__(self) -> Codes:
        return self._map_values(np.negative)

    def __abs__(self) -> Codes:
        return self._map_values(np.abs)

    def __mul__(self, factor: float) -> Codes:
        return self._map_values(lambda values: values * float(factor)) if isinstance(factor, Real) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Codes:
        return self._map_values(lambda values: values / float(divisor)) if isinstance(divisor, Real) else NotImplemented

    def __add__(self, other: Codes) -> Codes:
        if not isinstance(other, Codes):
            return NotImplemented
        for name in "shape", "channel_axis", "bank_channel_axis":
            if getattr(self, name) != getattr(other, name):
                raise ValueError(f"the codes differ in {name}: {getattr(self, name)} and {getattr(other, name)}")
        with DeviceScope(None, self.values, other.values) as scope, np.errstate(over="ignore"):
            codes = add_codes(self._import_codes(scope), other._import_codes(scope), self.shape[0])
            return self._replace_codes(_check_values(codes), scope)

    def __radd__(self, other: int) -> Codes:
        """The built-in `sum` starts from zero."""
        return self if isinstance(other, Real) and other == 0 else NotImplemented

    def __sub__(self, other: Codes) -> Codes:
        return self + -other if isinstance(other, Codes) else NotImplemented

    def crop_maps(self, ranges: Sequence[range]) -> Codes:
        """The codes in a range on each axis of the maps. A range that extends beyond its axis wraps around.

        :meta private:
        """
        with DeviceScope(None, self.values) as scope:
            codes = crop_codes(self._import_codes(scope), self.shape[1:], ranges)
            return self._replace_codes(codes, scope, (self.shape[0], *map(len, ranges)))

    def _select_filters(self, entry: Any) -> Codes:
        selected = np.arange(self.shape[0])[entry]
        if selected.ndim > 1 or not selected.size or len(np.unique(selected)) < selected.size:
            raise IndexError(f"the first index must select one or more filters, each once, not {entry!r}")
        new_indices = np.full(self.shape[0], -1, np.int32)
        new_indices[selected.reshape(-1)] = np.arange(selected.size)
        with DeviceScope(None, self.values) as scope:
            codes = self._import_codes(scope)
            codes = codes._replace(filters=_import_to_device(new_indices, scope)[codes.filters])
            return self._replace_codes(select_codes(codes, codes.filters >= 0), scope, (selected.size, *self.shape[1:]))

    def _drop_axes(self, dropped_axes: Sequence[int]) -> Codes:
        """Without these axes of the maps, which have length one."""
        kept_axes = [axis for axis in range(len(self.shape) - 1) if axis not in dropped_axes]
        channel_axis = tuple(kept_axes.index(axis) for axis in self.channel_axis if axis in kept_axes)
        if len(kept_axes) == len(channel_axis):
            raise IndexError("the index leaves no spatial axis; use a slice of length one instead of an integer")
        bank_channel_axis = self.bank_channel_axis
        if bank_channel_axis is not None:
            bank_channel_axis = sum(axis < bank_channel_axis for axis in kept_axes)
        shape = (self.shape[0], *(self.shape[1 + axis] for axis in kept_axes))
        return Codes(shape, self.filters, self.positions, self.values, channel_axis, bank_channel_axis)

    def __getitem__(self, index: Any) -> Codes:
        name = "the index of Codes"
        filter_entry, *entries = expand_index(index, len(self.shape), name)
        ranges = [resolve_index_entry(entry, self.shape[1 + axis], name) for axis, entry in enumerate(entries)]
        codes = self.crop_maps(ranges)._select_filters(filter_entry)
        dropped_axes = [axis for axis, entry in enumerate(entries) if not isinstance(entry, slice)]
        return codes._drop_axes(dropped_axes) if dropped_axes else codes

    def select_pixels(self, mask: ArrayLike) -> Codes:
        """The codes at the True pixels of `mask`, which has the image's shape, with or without its channel axes."""
        axes = read_axes(self.shape[1:], self._spatial_ndim, self.channel_axis)
        with DeviceScope(None, self.values, mask) as scope:
            mask = _checks.check_finite(_checks.as_real_array(scope.import_array(mask), "mask", allow_gpu=True), "mask")
            if mask.shape not in (axes.shape, axes.spatial_shape):
                raise ValueError(f"mask has shape {mask.shape}, but the codes' pixels have shape {axes.shape}")
            codes = self._import_codes(scope)
            positions = codes.positions
            if mask.shape != axes.shape:
                positions = axes.to_stack_positions(positions) % mask.size
            is_selected = _import_to_device((mask != 0).astype(np.uint8), scope).ravel()[positions] > 0
            return self._replace_codes(select_codes(codes, is_selected), scope)

    def find_events(self) -> Array:
        """The events, as a structured array that `pandas.DataFrame` takes, in the order of their positions.

        Non-zeros of one filter that touch, also diagonally, are one event; those of different channels never are.
        The fields are ``filter``; ``axis_0`` and on, one for each axis of a map, which give the index of the filter's
        origin at the event's centre of magnitude; and ``amplitude``, the sum of its codes.

        Examples
        --------
        >>> import fastsep as fs
        >>> fs.Codes.from_dense([[0, 1, 3, 0, 0, -2]]).find_events().tolist()
        [(0, 2, 4.0), (0, 5, -2.0)]
        """
        with DeviceScope(None, self.values) as scope:
            codes = SparseCodes(*map(copy_gpu_array_to_host, self._import_codes(scope)))
        return find_events(codes, read_axes(self.shape[1:], self._spatial_ndim, self.channel_axis))

    def compute_activity(self, window: int | Sequence[int] = 1) -> Array:
        """An image: at each pixel, the sum of the codes' magnitudes over all filters and a box around it.

        `window` is the side of that box, or one for each spatial axis. Each channel has its own sums.
        """
        axes = read_axes(self.shape[1:], self._spatial_ndim, self.channel_axis)
        sides = _checks.check_integer_per_axis(window, "window", self._spatial_ndim)
        pixel_count = math.prod(axes.shape)
        with DeviceScope(None, self.values) as scope:
            codes = self._import_codes(scope)
            xp = get_namespace(codes.values)
            require_memory = scope.backend.require_memory if is_gpu_array(codes.values) else _checks.require_memory
            require_memory(pixel_count * (12 if max(sides) == 1 else 40), f"the activity of shape {axes.shape}")
            if not self.nnz:  # CuPy's `bincount` takes no empty array
                return scope.export_array(xp.zeros(axes.shape, self.dtype))
            activity = xp.bincount(codes.positions, abs(codes.values), pixel_count).reshape(axes.shape)
            for axis, side in zip(axes.spatial_axes, sides, strict=True):
                activity = activity if side == 1 else _sum_windows(activity, axis, side)
            return scope.export_array(activity.astype(self.dtype))

    def to_arrays(self) -> dict[str, Any]:
        arrays = {name: copy_gpu_array_to_host(getattr(self, name)) for name in SparseCodes._fields}
        if self.bank_channel_axis is not None:
            arrays["bank_channel_axis"] = np.array(self.bank_channel_axis)
        return {"shape": np.array(self.shape), "channel_axis": np.array(self.channel_axis, np.int64), **arrays}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Codes:
        shape = tuple(arrays["shape"].tolist())
        axes = tuple(arrays["channel_axis"].tolist())
        bank_channel_axis = arrays["bank_channel_axis"].item() if "bank_channel_axis" in arrays else None
        return cls(shape, arrays["filters"], arrays["positions"], arrays["values"], axes, bank_channel_axis)

    def __repr__(self) -> str:
        return (
            f"Codes(shape={self.shape}, nnz={self.nnz}, {self.nnz / math.prod(self.shape):.2%} non-zero, {self.dtype})"
        )
