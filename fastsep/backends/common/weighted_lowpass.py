"""The smooth part of images with unknown pixels, on any back end: NumPy's functions dispatch to CuPy's."""

from collections.abc import Callable

import numpy as np

from fastsep._types import Array

_WEIGHT_FLOOR = 1e-10  # of the smoothed weights, below which the smooth part turns into the mean


def compute_weighted_lowpass(
    stack: Array, pixel_weights: Array, smooth: Callable[[Array], Array], mean: Array | None = None
) -> Array:
    """smooth(w * image) / smooth(w), in float64. `smooth` may overwrite its argument.

    For a block of larger images, `mean` holds the weighted mean of each.
    """
    axes = tuple(range(1, stack.ndim))
    pixel_weights = pixel_weights / np.maximum(pixel_weights.max(axes, keepdims=True).astype(float), 1e-300)
    if mean is None:
        weight_sums = np.maximum(pixel_weights.sum(axes, keepdims=True), 1e-300)
        mean = (pixel_weights * stack).sum(axes, keepdims=True) / weight_sums
    numerator = smooth(pixel_weights * (stack - mean))
    return (mean + numerator / (smooth(pixel_weights) + _WEIGHT_FLOOR)).astype(stack.dtype, copy=False)
