"""Images with a spatial axis of length one, such as a single column.

A back end pads each row to whole vectors and each axis by the filters' size, which would multiply their memory.
Along such an axis only one tap of each filter meets a pixel, so a bank without the axis does the same work.
"""

import math

from fastsep._types import Array, Shape
from fastsep.banks.base import Bank
from fastsep.banks.dense import DenseBank
from fastsep.banks.separable import SeparableBank

_MIN_PIXEL_COUNT = 1 << 14  # of a stack, below which creating another bank takes longer than it saves


def find_singleton_axes(stack_shape: Shape) -> tuple[int, ...]:
    """The spatial axes to remove, counted from the end. At least one axis remains."""
    if math.prod(stack_shape) < _MIN_PIXEL_COUNT:
        return ()
    ndim = len(stack_shape) - 1
    return tuple(axis for axis in range(-ndim, 0) if stack_shape[axis] == 1)[: ndim - 1]


def _reduce_taps(taps: Array, axis: int, boundary: str) -> Array:
    """With zeros outside, the origin's tap meets the pixel; on a periodic axis, all do."""
    return taps.sum(axis) if boundary == "wrap" else taps.take(taps.shape[axis] // 2, axis)


def remove_filter_axes(bank: Bank, axes: tuple[int, ...], boundary: str) -> Bank:
    """The bank that acts on an image without these `axes` as `bank` does on one that has length one along them."""
    if isinstance(bank, SeparableBank):
        gains = math.prod(_reduce_taps(bank.factors[axis], 1, boundary)[:, None] for axis in axes)
        first, *others = (bank.factors[axis] for axis in range(-bank.ndim, 0) if axis not in axes)
        return SeparableBank(gains * first, *others, channels=bank.channels)
    filters = bank.to_dense()
    for axis in axes:  # in ascending order, so that the later ones keep their index from the end
        filters = _reduce_taps(filters, axis, boundary)
    return DenseBank(filters, multichannel=bank.n_channels is not None)
