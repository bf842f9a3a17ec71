"""How the filters lie in device memory."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.shapes import as_volume, round_up
from fastsep.backends.cuda.kernels.intrinsics import WARP_SIZE


def get_min_curvature(dtype: np.dtype) -> Any:
    """It keeps the step size of an all-zero atom finite, and its product with lam too."""
    return np.sqrt(np.finfo(dtype).tiny)


class FilterLayout(NamedTuple):
    """Each filter is a row of `stride` values.

    First come its dense taps, padded with zeros to `slot_count` for each lane of a warp; then the vertical and the
    horizontal factor, if it `is_separable`; then the reciprocal of its squared norm.
    """

    depth: int
    height: int
    width: int
    is_separable: bool
    slot_count: int
    vertical_offset: int
    horizontal_offset: int
    inverse_energy_offset: int
    stride: int


@cache
def create_filter_layout(size: Shape, is_separable: bool) -> FilterLayout:
    depth, height, width = as_volume(size)
    padded_count = round_up(math.prod(size), WARP_SIZE)
    inverse_energy_offset = padded_count + (height + width) * is_separable
    return FilterLayout(
        depth,
        height,
        width,
        is_separable,
        slot_count=padded_count // WARP_SIZE,
        vertical_offset=padded_count,
        horizontal_offset=padded_count + height,
        inverse_energy_offset=inverse_energy_offset,
        stride=round_up(inverse_energy_offset + 1, WARP_SIZE),
    )


def pack_filters(layout: FilterLayout, taps: Array, factors: tuple[Array, ...] = ()) -> Array:
    """The `(K, stride)` rows of `(K, *size)` taps and, for a separable layout, their two factors."""
    taps = taps.reshape(len(taps), -1)
    rows = np.zeros((len(taps), layout.stride), taps.dtype)
    rows[:, : taps.shape[1]] = taps
    if factors:
        rows[:, layout.vertical_offset : layout.horizontal_offset] = factors[0]
        rows[:, layout.horizontal_offset : layout.inverse_energy_offset] = factors[1]
    rows[:, layout.inverse_energy_offset] = 1 / np.maximum(np.vecdot(taps, taps), get_min_curvature(taps.dtype))
    return rows
