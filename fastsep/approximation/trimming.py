"""Cropping filters to a window around their origin, with the sum of the lost taps spread over the window."""

import math
from functools import reduce

import numpy as np

from fastsep._types import Array, Shape
from fastsep.banks.mixed_sizes import view_window


def _sum_outside_windows(values: Array, ndim: int) -> Array:
    """For each tuple of radii along the last `ndim` axes, the sum of the `values` outside that window."""
    for axis in range(-ndim, 0):
        lines = np.moveaxis(values, axis, 0)
        origin = len(lines) // 2
        folded = lines[origin::-1].copy()
        folded[1 : len(lines) - origin] += lines[origin + 1 :]
        values = np.moveaxis(folded, 0, axis)
    # Disjoint slabs, since the total minus the inside would lose the small sums to rounding.
    outside = np.zeros_like(values)
    for axis in range(-ndim, 0):
        slabs = np.moveaxis(values.sum(axis=tuple(range(axis + 1, 0)), keepdims=True), axis, 0)
        np.moveaxis(outside, axis, 0)[:-1] += np.cumsum(slabs[:0:-1], axis=0)[::-1]
        values = np.cumsum(values, axis=axis)
    return outside


class WindowTable:
    """The error of each of the unit-norm `(K, *size)` or `(K, C, *size)` filters in each window."""

    def __init__(self, filters: Array, size: Shape) -> None:
        channels = filters.reshape(len(filters), -1, *size)
        self._lengths = [np.minimum(2 * np.arange(taps // 2 + 1) + 1, taps) for taps in size]
        self._tap_counts = reduce(np.multiply.outer, self._lengths)
        lost_energies = _sum_outside_windows(np.square(np.abs(channels)), len(size))
        lost_sums = _sum_outside_windows(channels, len(size))
        self._errors = np.sqrt((lost_energies + np.square(np.abs(lost_sums)) / self._tap_counts).sum(axis=1))

    def find_window(self, indices: slice, max_error: float) -> Shape:
        """The size with the fewest taps at which these filters are all within `max_error`."""
        tap_counts = np.where(self._errors[indices].max(axis=0) <= max_error, self._tap_counts, np.inf)
        radii = np.unravel_index(tap_counts.argmin(), tap_counts.shape)
        return tuple(int(lengths[radius]) for lengths, radius in zip(self._lengths, radii, strict=True))


def trim_filters(filters: Array, window: Shape) -> Array:
    """The filters of size `window` that are nearest to the given ones and have their sum in each channel."""
    axes = tuple(range(-len(window), 0))
    borders = filters.copy()
    view_window(borders, window)[...] = 0
    return np.asarray(view_window(filters, window) + borders.sum(axis=axes, keepdims=True) / math.prod(window))
