"""Validation of arguments, done before any kernel runs."""

import math
import mmap
import os
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastsep._arrays import is_cupy_array, is_gpu_array
from fastsep._memory import get_available_memory
from fastsep._types import Array, Shape

BOUNDARIES = ("constant", "wrap")
_MAX_FLOAT32_INTEGER = 1 << 24


def as_real_array(value: ArrayLike, name: str, *, allow_gpu: bool = False) -> Array:
    """The argument as a non-empty array of real numbers. Its data is neither read nor copied.

    With `allow_gpu`, a CuPy array stays one.
    """
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, but cannot hold unknown values; pass its .filled(value)")
    is_on_gpu = is_gpu_array(value)
    if is_on_gpu and not (allow_gpu and is_cupy_array(value)):
        raise TypeError(f"{name} is on a GPU, but only the CPU can take it here; pass a NumPy array")
    try:
        array = cast(Array, value) if is_on_gpu else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if array.dtype.kind not in "buif":
        found = type(value).__name__ if array.dtype.kind in "OUS" and array.ndim == 0 else array.dtype
        raise TypeError(f"{name} must be an array of real numbers, not {found}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def as_image_array(value: ArrayLike, name: str, *, allow_gpu: bool = False) -> Array:
    """As `as_real_array`, for pixels that may be unknown: masked entries become NaN, in a copy."""
    if not np.ma.is_masked(value):
        return as_real_array(value, name, allow_gpu=allow_gpu)
    array = as_real_array(np.ma.getdata(value), name)
    return replace_masked_pixels(array, np.ma.getmaskarray(value))


def replace_masked_pixels(array: Array, is_masked: Array) -> Array:
    """A copy in the working precision of the other pixels, with NaN where `is_masked`."""
    known_values = np.where(is_masked, array.dtype.type(0), array)
    image = known_values.astype(get_working_dtype(known_values), copy=False)
    image[is_masked] = np.nan
    return image


def get_working_dtype(array: Array) -> np.dtype:
    """float64 for float64 data and for integers that float32 would round, and float32 for all else."""
    if array.dtype.kind in "iu" and array.itemsize > 2 and array.size:
        is_wide = max(-int(array.min()), int(array.max())) > _MAX_FLOAT32_INTEGER
    else:
        is_wide = array.dtype.kind == "f" and array.itemsize >= 8
    return np.dtype(np.float64 if is_wide else np.float32)


def is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or (math.isfinite(array.min()) and math.isfinite(array.max()))


def check_finite(array: Array, name: str, predicate: Callable[[Array], bool] = is_finite) -> Array:
    """`predicate` takes a back end's faster `is_finite`."""
    if not predicate(array):
        raise ValueError(f"{name} holds NaN or infinity")
    return array


def as_non_negative_array(value: ArrayLike, name: str, *, allow_gpu: bool = False) -> Array:
    array = check_finite(as_real_array(value, name, allow_gpu=allow_gpu), name)
    if array.min() < 0:
        raise ValueError(f"{name} must not be negative")
    return array


def check_broadcastable(array: Array, shape: Shape, name: str) -> Array:
    """The array with leading axes of length one added, if it broadcasts to `shape`."""
    if array.ndim > len(shape) or any(a not in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {array.shape}, which does not match {shape}")
    return array.reshape((1,) * (len(shape) - array.ndim) + array.shape)


def check_number(value: Any, name: str, *, allow_zero: bool = False) -> float:
    """A finite number above zero, or from zero on."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (float, Real)) or isinstance(value, bool):  # the abstract type alone is slow
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    if not math.isfinite(result) or result < 0 or (result == 0 and not allow_zero):
        raise ValueError(f"{name} must be finite and {'not negative' if allow_zero else 'positive'}, not {value}")
    return result


def check_integer(value: Any, name: str, minimum: int = 1) -> int:
    if not isinstance(value, (int, Integral)) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def check_integer_per_axis(value: Any, name: str, ndim: int) -> Shape:
    """A positive integer for each of the filters' `ndim` axes, from one for all or one for each."""
    values = [value] * ndim if np.ndim(value) == 0 else np.asarray(value, object).tolist()
    if len(values) != ndim:
        raise ValueError(f"{name} must be an integer, or one for each of the filters' {ndim} axes, not {value!r}")
    return tuple(check_integer(entry, name) for entry in values)


def check_choice(value: Any, name: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def check_output(out: Any, shape: Shape, dtype: np.dtype | None = None, *, allow_gpu: bool = False) -> Array:
    """An array for a result: of floats, or of this dtype."""
    if not (out.flags.writeable if isinstance(out, np.ndarray) else allow_gpu and is_cupy_array(out)):
        raise TypeError(f"out must be a writeable {'NumPy ' if is_gpu_array(out) else ''}array")
    if out.dtype.kind != "f" and (dtype is None or out.dtype.newbyteorder("=") != dtype.newbyteorder("=")):
        raise TypeError(f"out must hold floats{'' if dtype is None else f' or {dtype}'}, not {out.dtype}")
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {shape}")
    return out


def _get_buffer_chain(array: Any) -> list[Any]:
    """The array and the objects that successively own its memory."""
    owner = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return [array] if owner is None else [array, *_get_buffer_chain(owner)]


def arrays_overlap(first: Array, second: Array) -> bool:
    """Whether writing to one array may change the other. Two memory maps may, unless they name different files."""
    if is_gpu_array(first) or is_gpu_array(second):
        return type(first) is type(second) and bool(np.may_share_memory(first, second))
    if first.flags.owndata or second.flags.owndata:
        return np.may_share_memory(first, second)
    chains = _get_buffer_chain(first), _get_buffer_chain(second)
    if not all(isinstance(chain[-1], mmap.mmap) for chain in chains):
        return np.may_share_memory(first, second)
    paths = [next((owner.filename for owner in chain if isinstance(owner, np.memmap)), None) for chain in chains]
    return not all(path and os.path.exists(path) for path in paths) or os.path.samefile(str(paths[0]), str(paths[1]))


def require_memory(size: float, job: str) -> None:
    """Refuse a job of `size` bytes that exceeds the available memory."""
    if size > 1 << 28 and size > (free := get_available_memory()):
        raise MemoryError(f"{job} needs about {size / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free")
