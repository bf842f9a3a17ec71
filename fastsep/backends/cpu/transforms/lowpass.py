"""The Tikhonov low-pass filter, which gives the smooth part of an image."""

from functools import partial

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.weighted_lowpass import compute_weighted_lowpass
from fastsep.backends.cpu.runtime.parallel import apply_ufunc
from fastsep.backends.cpu.transforms.dct import apply_dct
from fastsep.backends.cpu.transforms.recursive_filter import Poles, compute_poles, smooth_columns


@cache_results(max_bytes=1 << 23)
def _get_poles(row_shape: Shape, weight: float, dtype: np.dtype) -> Poles:
    eigenvalues = (4 * np.sin(np.pi / 2 * np.arange(length) / length) ** 2 for length in row_shape)
    return compute_poles(1 + weight * np.ravel(sum(np.ix_(*eigenvalues))), weight, dtype)


def smooth_tikhonov(stack: Array, weight: float) -> Array:
    """Minimise |low - image|^2 + weight |grad low|^2 with reflecting edges. The stack is overwritten.

    A DCT along all axes but an image's first leaves a tridiagonal system in each column.
    """
    stack = np.ascontiguousarray(stack)
    for axis in range(2, stack.ndim):
        stack = apply_dct(stack, axis, inverse=False)
    smooth_columns(stack.reshape(*stack.shape[:2], -1), _get_poles(stack.shape[2:], weight, stack.dtype))
    for axis in range(2, stack.ndim):
        stack = apply_dct(stack, axis, inverse=True)
    return stack


def smooth_normalized(stack: Array, pixel_weights: Array, weight: float, fallback: Array, floor: float) -> Array:
    """smooth(w * image) / smooth(w), which turns into `fallback` where smooth(w) is below `floor`."""
    numerator = smooth_tikhonov(pixel_weights * stack, weight) + floor * fallback
    return np.asarray(numerator / (smooth_tikhonov(pixel_weights.copy(), weight) + floor))


def compute_lowpass(stack: Array, weight: float, pixel_weights: Array | None = None) -> Array:
    axes = tuple(range(1, stack.ndim))
    if pixel_weights is None:  # filtering around the middle of the range keeps a constant exact
        middle = stack.min(axes, keepdims=True) / 2 + stack.max(axes, keepdims=True) / 2
        low = smooth_tikhonov(apply_ufunc(np.subtract, stack, middle, np.empty_like(stack)), weight)
        return apply_ufunc(np.add, low, middle, low)
    return compute_weighted_lowpass(stack, pixel_weights, partial(smooth_tikhonov, weight=weight))
