"""Filters on a periodic grid, as the DFT sees them."""

from typing import Any

import numpy as np

from fastsep._types import Array, Shape


def index_support(size: Shape, grid_shape: Shape) -> tuple[Any, ...]:
    """The index that extracts `(K, *size)` filters from their periodic form."""
    indices = ((np.arange(taps) - taps // 2) % length for taps, length in zip(size, grid_shape, strict=True))
    return slice(None), *np.ix_(*indices)


def wrap_filters(filters: Array, grid_shape: Shape) -> Array:
    """`(K, *size)` filters on a periodic grid, with their origin at index zero."""
    wrapped = np.zeros((len(filters), *grid_shape), filters.dtype)
    np.add.at(wrapped, index_support(filters.shape[1:], grid_shape), filters)
    return wrapped


def compute_autocorrelation(filters: Array) -> Array:
    """The sum of the `(K, *size)` filters' autocorrelations, in float64, with the lag zero at its center."""
    lag_shape = [2 * tap_count - 1 for tap_count in filters.shape[1:]]
    spatial_axes = tuple(range(-len(lag_shape), 0))
    spectra = np.fft.rfftn(filters.astype(float), lag_shape, spatial_axes)
    power = np.square(np.abs(spectra)).sum(axis=0)
    return np.fft.fftshift(np.fft.irfftn(power, lag_shape, spatial_axes))
