"""A smooth part that impulses do not reach, for the absolute loss."""

import math

import numpy as np
from scipy import ndimage

from fastsep._types import Array
from fastsep.backends.protocol import Backend
from fastsep.coding.target import Target

_MIN_RADIUS = 2


def _filter_median(stack: Array, axis: int, radius: int) -> Array:
    """The lines are padded and joined, since SciPy's running median is fast only for a 1-D array."""
    lines = np.moveaxis(stack, axis, -1)
    padded = np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [(radius, radius)], "reflect")
    medians = ndimage.median_filter(padded.ravel(), 2 * radius + 1).reshape(padded.shape)
    return np.moveaxis(medians[..., radius:-radius], -1, axis)


def _fill_from_nearest(image: Array, is_unknown: Array) -> Array:
    if is_unknown.all() or not is_unknown.any():
        return image
    return image[tuple(ndimage.distance_transform_edt(is_unknown, return_distances=False, return_indices=True))]


def compute_robust_lowpass(stack: Array, smoothing_weight: float, weights: Array | None, backend: Backend) -> Array:
    """The Tikhonov low-pass part of a running median along each axis, whose radius is the length of the smoothing."""
    filtered = stack
    if weights is not None:
        filtered = np.stack(list(map(_fill_from_nearest, filtered, weights == 0, strict=True)))
    for axis in range(1, stack.ndim):
        radius = max(min(round(math.sqrt(smoothing_weight)), stack.shape[axis] - 1), _MIN_RADIUS)
        filtered = _filter_median(filtered, axis, radius)
    return backend.compute_lowpass(np.ascontiguousarray(filtered), smoothing_weight, None)


def subtract_robust_lowpass(target: Target, smoothing_weight: float | None, backend: Backend) -> Target:
    """Split a target that has no smooth part yet."""
    if smoothing_weight is None:
        return target
    low = compute_robust_lowpass(target.high, smoothing_weight, target.weights, backend)
    return target._replace(high=target.high - low, low=low, smoothing_weight=smoothing_weight)
