"""Regions of one value, such as a masked background or a saturated sky. They hold no noise and no detail."""

import math

import numpy as np

from fastsep._types import Array, Shape
from fastsep.restoration.local_filters import subtract_local_mean
from fastsep.restoration.planes import Planes

_WINDOW_LENGTH = {1: 16, 2: 8, 3: 4}  # of the smallest region, by the number of spatial axes
_MIN_KNOWN_FRACTION = 0.25  # of a window
_MIN_KNOWN_COUNT = 4
_FLUX_WINDOW_LENGTH = 25  # within which a denoiser moves flux
_BACKGROUND_WINDOW_LENGTH = 4
_MAX_GRAPHICS_WIDTH = 16
_MIN_GRAPHICS_CONTRAST = 4.0
_MAX_OVERSHOOT = 4  # of an inpainted pixel, over the range of the known pixels in its window


def _reduce_windows(function: np.ufunc, array: Array, window_shape: Shape) -> Array:
    """Reduce each window that fits in a plane, by doubling. Window lengths are powers of two."""
    for axis, window_length in enumerate(window_shape, 2):
        leading = (slice(None),) * axis
        for exponent in range(window_length.bit_length() - 1):
            array = function(array[*leading, 1 << exponent :], array[*leading, : -(1 << exponent)])
    return array


def _reduce_covering_windows(function: np.ufunc, per_window: Array, window_shape: Shape) -> Array:
    """For each pixel, reduce the values of the windows that cover it. Windows beyond the plane count as zero."""
    padding = [(0, 0), (0, 0), *((length - 1, length - 1) for length in window_shape)]
    return _reduce_windows(function, np.pad(per_window, padding), window_shape)


def _get_window_shape(planes: Planes, window_length: int | None = None) -> Shape:
    """Rounded down to powers of two that fit in a plane."""
    spatial_shape = planes.values.shape[2:]
    window_length = window_length or _WINDOW_LENGTH[len(spatial_shape)]
    return tuple(1 << (min(window_length, length).bit_length() - 1) for length in spatial_shape)


def _compute_window_ranges(planes: Planes, window_shape: Shape) -> tuple[Array, Array]:
    """The minimum and maximum of each window's known pixels. They are -inf and inf if those are too few."""
    values, known = planes
    minimum = _reduce_windows(np.minimum, values if known is None else np.where(known, values, np.inf), window_shape)
    maximum = _reduce_windows(np.maximum, values if known is None else np.where(known, values, -np.inf), window_shape)
    if known is not None:
        known_counts = _reduce_windows(np.add, known.astype(np.min_scalar_type(math.prod(window_shape))), window_shape)
        has_too_few = known_counts < max(math.ceil(_MIN_KNOWN_FRACTION * math.prod(window_shape)), _MIN_KNOWN_COUNT)
        minimum[has_too_few] = -np.inf
        maximum[has_too_few] = np.inf
    return minimum, maximum


def _find_constant_windows(planes: Planes, window_shape: Shape) -> Array:
    return np.equal(*_compute_window_ranges(planes, window_shape))


def find_constant_regions(planes: Planes) -> Array | None:
    """The pixels of all windows whose known pixels are equal; None if there is no such window."""
    window_shape = _get_window_shape(planes)
    if planes.known is None and min(window_shape) > 2:  # a subsample rules most images out at a fraction of the cost
        subsample = Planes(planes.values[:, :, *(slice(None, None, 2),) * len(window_shape)].copy())
        if not _find_constant_windows(subsample, tuple(length // 2 for length in window_shape)).any():
            return None
    is_constant = _find_constant_windows(planes, window_shape)
    if not is_constant.any():
        return None
    return _reduce_covering_windows(np.logical_or, is_constant, window_shape)


def _restore_graphics(planes: Planes, estimate: Array) -> Array:
    """Reset text and lines on a constant background to the input, such as a label beside a noisy image.

    They are narrow gaps between constant windows, whose contrast far exceeds what the denoiser has changed.
    """
    small_shape = _get_window_shape(planes, _BACKGROUND_WINDOW_LENGTH)
    is_background = _reduce_covering_windows(np.logical_or, _find_constant_windows(planes, small_shape), small_shape)
    window_shape = _get_window_shape(planes, _MAX_GRAPHICS_WIDTH)
    has_background = _reduce_windows(np.logical_or, is_background, window_shape)
    is_enclosed = ~_reduce_covering_windows(np.logical_or, ~has_background, window_shape)
    minimum, maximum = _compute_window_ranges(planes, window_shape)
    with np.errstate(over="ignore"):
        change = np.abs(estimate - planes.values)
        change = change if planes.known is None else np.where(planes.known, change, 0)
        is_contrasted = maximum - minimum > _MIN_GRAPHICS_CONTRAST * _reduce_windows(np.maximum, change, window_shape)
    is_graphics = is_enclosed & _reduce_covering_windows(np.logical_or, is_contrasted & has_background, window_shape)
    return np.where(is_graphics, planes.values, estimate)


def restore_constant_regions(planes: Planes, estimate: Array, *, keeps_graphics: bool = False) -> Array:
    """Reset the constant regions of a denoised estimate to the input, and keep the flux of the pixels around them."""
    is_constant = find_constant_regions(planes)
    if is_constant is None:
        return estimate
    is_free = ~is_constant if planes.known is None else ~is_constant & planes.known
    corrected = planes.values + subtract_local_mean(estimate - planes.values, is_free, _FLUX_WINDOW_LENGTH)
    corrected = np.where(is_constant.any(planes.spatial_axes, keepdims=True), corrected, estimate)
    return _restore_graphics(planes, corrected) if keeps_graphics else corrected


def limit_overshoot(planes: Planes, estimate: Array, window_length: int | None = None) -> Array:
    """Clip an inpainted estimate, in place, to a multiple of the local range, so that no pattern enters a flat area."""
    window_shape = _get_window_shape(planes, window_length)
    minimum, maximum = _compute_window_ranges(planes, window_shape)
    margin = _MAX_OVERSHOOT * (maximum - minimum)
    padding = [(0, 0), (0, 0), *((length // 2, (length - 1) // 2) for length in window_shape)]
    np.maximum(estimate, np.pad(minimum - margin, padding, "edge"), out=estimate)
    return np.minimum(estimate, np.pad(maximum + margin, padding, "edge"), out=estimate)
