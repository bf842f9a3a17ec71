"""Filters of compact support on each plane of `(images, channels, *spatial_shape)` floats."""

from functools import cache

import numpy as np

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.banks.separable import SeparableBank
from fastsep.restoration.stages import create_gaussian

# The first applies where the second finds no known pixel.
_FILL_GAUSSIANS = (create_gaussian(4, 33), create_gaussian(0.8, 7))


@cache
def _create_box_filter(length: int, ndim: int) -> SeparableBank:
    return SeparableBank(*[np.full((1, length), 1 / length)] * ndim)


@cache
def _create_fill_filters(ndim: int) -> list[SeparableBank]:
    return [SeparableBank(*[[gaussian]] * ndim) for gaussian in _FILL_GAUSSIANS]


def filter_planes(planes: Array, bank: Bank, mode: str = "reflect") -> Array:
    """The convolution with a bank of one filter."""
    maps = np.ascontiguousarray(planes).reshape(1, -1, *planes.shape[2:])
    return bank.get_operator(planes.dtype).synthesize_maps(maps, mode).reshape(planes.shape)


def average_locally(planes: Array, length: int, mode: str = "reflect") -> Array:
    """The mean over a cube of odd `length`."""
    return filter_planes(planes, _create_box_filter(length, planes.ndim - 2), mode)


def fill_unknown(centered: Array, known: Array) -> Array:
    """Normalised convolutions. Their support is compact, so an extreme value affects only its neighbourhood."""
    weights = known.astype(centered.dtype)
    centered = centered * weights
    fill = np.zeros_like(centered)
    for gaussian in _create_fill_filters(centered.ndim - 2):
        fill = filter_planes(centered, gaussian) + 1e-3 * fill
        fill /= filter_planes(weights, gaussian) + 1e-3
    return np.where(known, centered, fill)


def subtract_local_mean(values: Array, selected: Array, length: int) -> Array:
    """The selected values less their mean in a window, and zero elsewhere. The sum of each plane is then zero."""
    values = values * selected
    fraction = average_locally(selected.astype(values.dtype), length, "constant")
    # Each value is spread evenly over the selected pixels of its window.
    weighted_values = np.divide(values, fraction, out=np.zeros_like(values), where=selected)
    return values - selected * average_locally(weighted_values, length, "constant")
