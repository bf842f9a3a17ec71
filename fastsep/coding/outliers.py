"""Finds pixel values that lie far outside the range of all others, such as no-data values and hot pixels."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.protocol import ImageSummary

# Distances are measured from the bulk, which is the central 98% of the values, in multiples of its range.
_BULK_QUANTILES = (0.01, 0.99)
_MIN_DISTANCE = 16
# Between a detached value and the next that is not; the tail of a bright source has no such gap.
_MIN_DISTANCE_RATIO = 8
_MIN_FILL_DISTANCE = 1
_MIN_FILL_COUNT = 16
_MIN_LINE_LENGTH = 16
_MAX_MARKER_COUNT = 8


class DetachedValues(NamedTuple):
    distances: Array  # of each pixel, and zero where it is not detached
    are_markers: bool  # whether there are few distinct values, as with no-data marks and saturation
    is_artifact: Array  # where they are a fill value, or cover a row, column or slice, as a sensor's defects do


def _is_rounding_error(magnitude: float, peak: float, dtype: np.dtype) -> bool:
    """Whether `magnitude` is what rounding leaves of zero, in a computation in `dtype` on values up to `peak`."""
    return bool(1e-4 < magnitude / peak / np.finfo(dtype).eps < 16)


def mark_full_lines(mask: Array, is_known: Array | None) -> Array:
    """The pixels of `mask` in rows, columns or slices in which all known pixels are in `mask`. A signal has none."""
    is_line = np.zeros(mask.shape, bool)
    is_covered = mask if is_known is None else mask | ~is_known
    for axis in range(mask.ndim):
        other_axes = tuple(other for other in range(mask.ndim) if other != axis)
        is_long = mask.sum(other_axes, keepdims=True) >= _MIN_LINE_LENGTH
        is_line |= is_long & is_covered.all(other_axes, keepdims=True)
    return is_line & mask


def _mark_fill_values(image: Array, is_known: Array | None, values: Array, distances: Array) -> Array:
    """The pixels of an extreme value outside the bulk that fills a line, or a region with a corner of the image."""
    corner_values = np.append(image[np.ix_(*[[0, -1]] * image.ndim)], values[[0, -1]])
    is_fill = np.zeros(image.shape, bool)
    for value in values.min(), values.max():
        has_value = (image == value) & (distances > _MIN_FILL_DISTANCE)
        if has_value.sum() >= _MIN_FILL_COUNT and (
            value in corner_values or mark_full_lines(has_value, is_known).any()
        ):
            is_fill |= has_value
    return is_fill


def may_have_detached_values(summary: ImageSummary) -> Array:
    """A quick test for each image, which is rarely true for a photograph."""
    samples = np.concatenate([summary.samples, summary.extrema], axis=1)
    samples.sort()
    samples /= 2  # so that differences cannot overflow
    value_range = samples[:, -1] - samples[:, 0]
    trimmed_count = samples.shape[1] // 100 + 1
    bulk_range = samples[:, -1 - trimmed_count] - samples[:, trimmed_count]
    widest_gap = (samples[:, 1:] - samples[:, :-1]).max(axis=1)
    return np.asarray((bulk_range < value_range / _MIN_DISTANCE) | (widest_gap > 0.45 * value_range))


def find_detached_values(image: Array, is_known: Array | None) -> DetachedValues | None:
    values = image.reshape(-1) if is_known is None else image[is_known]
    if values.size == 0:
        return None
    # The extreme values are left out of the bulk, since a no-data value may fill any part of the image.
    interior = values[(values > values.min()) & (values < values.max())]
    if interior.size < 16:
        return None
    low, high = np.quantile(interior, _BULK_QUANTILES, method="nearest").tolist()
    if low == high:
        return None  # events on a noise-free background are the signal
    with np.errstate(over="ignore"):
        distances = np.maximum(low - image.astype(float), image.astype(float) - high) / (high - low)
    if is_known is not None:
        distances[~is_known] = 0
    levels = np.concatenate([[1], np.unique(distances[distances > 1])])
    is_after_gap = (levels[1:] > _MIN_DISTANCE) & (levels[1:] / _MIN_DISTANCE_RATIO > levels[:-1])
    is_fill = _mark_fill_values(image, is_known, values, distances)
    is_detached = is_fill.copy()
    if is_after_gap.any():
        is_detached |= distances >= levels[1 + is_after_gap.argmax()]
    if not is_detached.any():
        return None
    are_markers = len(np.unique(distances[is_detached])) <= _MAX_MARKER_COUNT
    if not are_markers and _is_rounding_error(max(-low, high), float(np.abs(values).max()), image.dtype):
        return None  # and so are those on a background of rounding errors
    distances[~is_detached] = 0
    return DetachedValues(distances, are_markers, is_fill | mark_full_lines(is_detached, is_known))
