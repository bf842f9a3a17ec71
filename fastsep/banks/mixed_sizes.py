"""Filters of mixed sizes, stored in one array with their origins, tap `size // 2`, aligned."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.banks.stored import freeze_array


def view_window(padded: Array, size: Shape) -> Array:
    """The taps along the trailing axes of `padded` that a filter of this `size` occupies."""
    window = [slice(None)] * padded.ndim
    for axis, taps in enumerate(size, padded.ndim - len(size)):
        start = padded.shape[axis] // 2 - taps // 2
        window[axis] = slice(start, start + taps)
    return padded[tuple(window)]


def check_enclosing_size(size: Shape | None, sizes: Sequence[Shape], name: str) -> Shape:
    """`size` if it holds each of the `sizes` of the argument `name`; by default the least that does."""
    min_size = tuple(np.max(sizes, axis=0).tolist())
    size = min_size if size is None else tuple(_checks.check_integer(taps, "size") for taps in size)
    if len(size) != len(min_size) or (np.array(size) < min_size).any():
        raise ValueError(f"size is {size}, but the {name} need {min_size}")
    return size


def pad_filters(filters: Sequence[Array]) -> Array:
    """One array of the smallest shape that holds each of the `filters`."""
    enclosing_shape = tuple(np.max([taps.shape for taps in filters], axis=0).tolist())
    padded = np.zeros((len(filters), *enclosing_shape), np.result_type(*{taps.dtype for taps in filters}))
    for target, taps in zip(padded, filters, strict=True):
        view_window(target, taps.shape)[...] = taps
    return padded


def freeze_filters(value: Any, name: str) -> tuple[Array, list[Shape]]:
    """A real or complex array, or a list of them, as one read-only array, and the shape of each item."""
    items = [freeze_array(item, name, allow_complex=True) for item in value] if isinstance(value, list | tuple) else []
    shapes = [item.shape for item in items]
    if len(set(shapes)) < 2:
        array = freeze_array(value, name, allow_complex=True)
        return array, [array.shape[1:]] * (len(array) if array.ndim else 0)
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"the items of {name} must have one number of axes, but their shapes are {shapes}")
    return freeze_array(pad_filters(items), name, allow_complex=True), shapes


def crop_filters(padded: Array, sizes: Sequence[Shape]) -> list[Array]:
    """The inverse of `pad_filters`, as views; `sizes` are those of the trailing axes."""
    return list(map(view_window, padded, sizes, strict=True))


def store_sizes(sizes: Sequence[Shape]) -> dict[str, Array]:
    """The array of the file format, which only filters of mixed sizes have."""
    return {"sizes": np.array(sizes)} if len(set(sizes)) > 1 else {}


def load_sizes(array: Array, filter_count: int, enclosing_size: Shape) -> list[Shape]:
    is_table = array.shape == (filter_count, len(enclosing_size)) and array.dtype.kind in "iu"
    if not is_table or array.min() < 1 or tuple(array.max(axis=0)) != enclosing_size:
        raise ValueError(f"sizes does not describe {filter_count} filters of up to {enclosing_size}")
    return list(map(tuple, array.tolist()))


def find_size_runs(sizes: Sequence[Shape]) -> list[slice]:
    """The runs of consecutive filters of one size."""
    run_lengths = (len(list(run)) for _, run in itertools.groupby(sizes))
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(run_lengths)])))
