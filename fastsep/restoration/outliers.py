"""Robust statistics of each plane, and the outliers that they reveal."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.coding.outliers import mark_full_lines
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.planes import Planes, find_nearest_known

_SAMPLE_SIZE = 256
_SAMPLE_RANGE = np.arange(_SAMPLE_SIZE)
_QUANTILES = np.array([0.1, 0.5, 0.9])
_MIN_GAP_RATIO = 10
_MAX_NO_DATA_VALUE_COUNT = 8
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class RobustRange(NamedTuple):
    """Quantiles of each plane's *distinct* known values, so that a no-data value of any area counts once."""

    lower_decile: Array  # (images, channels)
    median: Array
    upper_decile: Array


@lru_cache(maxsize=8)
def _get_sample_indices(pixel_count: int) -> Array:
    """A low-discrepancy sequence, which no periodic mask or pattern can alias."""
    return (_SAMPLE_RANGE * _GOLDEN_RATIO % 1 * pixel_count).astype(int)


def _take_in_planes(sample: Array, indices: Array) -> Array:
    """`np.take_along_axis(sample, indices, 2)`, without its overhead."""
    return sample.take(indices + np.arange(0, sample.size, _SAMPLE_SIZE).reshape(*sample.shape[:2], 1))


def sample_planes(planes: Planes) -> Array:
    """A sorted `(images, channels, _SAMPLE_SIZE)` sample of the known pixels; zeros for a plane without any."""
    values = planes.values.reshape(*planes.values.shape[:2], -1)
    indices = _get_sample_indices(values.shape[2])
    sample = values[..., indices]
    if planes.known is not None:
        known = planes.known.reshape(values.shape)
        is_sampled = known[..., indices]
        # Unknown entries repeat known ones. Only a plane with few of those is searched in full.
        counts = is_sampled.sum(axis=2, keepdims=True)
        sample = _take_in_planes(np.sort(np.where(is_sampled, sample, np.inf)), _SAMPLE_RANGE * counts // _SAMPLE_SIZE)
        for plane in zip(*np.nonzero(counts[..., 0] < _SAMPLE_SIZE // 4), strict=True):
            known_values = values[plane][known[plane]]
            sample[plane] = known_values[_get_sample_indices(len(known_values))] if len(known_values) else 0
    sample.sort()
    return sample


def compute_robust_range(planes: Planes) -> RobustRange:
    sample = sample_planes(planes)
    ranks = np.zeros(sample.shape, int)
    np.cumsum(sample[..., 1:] != sample[..., :-1], axis=2, out=ranks[..., 1:])
    quantile_ranks = np.rint(ranks[..., -1:] * _QUANTILES)
    indices = (ranks[..., None, :] >= quantile_ranks[..., None]).argmax(axis=3)
    return RobustRange(*_take_in_planes(sample, indices).transpose(2, 0, 1))


def _find_isolated(mask: Array) -> Array:
    """The True pixels of one plane with at most one other within two pixels."""
    counts = 5**mask.ndim * average_locally(mask[None, None].astype(np.float32), 5, "constant")[0, 0]
    return mask & (counts < 2.5)


def _find_plane_outliers(distances: Array, known: Array | None, spread: float) -> Array | bool:
    """From each pixel's distance to the median. Many distinct values in clusters are content, however bright."""
    levels = np.r_[spread, np.unique(distances[distances > spread])]
    gap_indices = np.flatnonzero(levels[1:] / _MIN_GAP_RATIO > levels[:-1])
    if not len(gap_indices):
        return False
    is_detached = distances > levels[gap_indices[0]]
    outliers = _find_isolated(is_detached) | mark_full_lines(is_detached, known)
    gap_indices = gap_indices[len(levels) - 1 - gap_indices <= _MAX_NO_DATA_VALUE_COUNT]
    return outliers | (distances > levels[gap_indices[0]]) if len(gap_indices) else outliers


def find_outliers(planes: Planes) -> Array | None:
    """Hot pixels and no-data values: known pixels ten times as far from the median as all others. None if none."""
    lower_decile, median, upper_decile = (quantile.astype(float) / 2 for quantile in compute_robust_range(planes))
    # All values are halved, so that no difference overflows.
    spread = upper_decile - lower_decile
    max_distance = np.maximum(
        planes.values.max(planes.spatial_axes) / 2 - median, median - planes.values.min(planes.spatial_axes) / 2
    )
    is_candidate = (spread > 0) & (max_distance / _MIN_GAP_RATIO > spread)
    if not is_candidate.any():
        return None
    outliers = np.zeros(planes.values.shape, bool)
    for plane in map(tuple, np.argwhere(is_candidate)):
        distances = np.abs(planes.values[plane] / 2 - median[plane])
        known = None if planes.known is None else planes.known[plane]
        outliers[plane] = _find_plane_outliers(distances if known is None else distances * known, known, spread[plane])
    return outliers if outliers.any() else None


def exclude_outliers(planes: Planes) -> Planes:
    outliers = find_outliers(planes)
    return planes if outliers is None else planes.exclude_pixels(outliers)


def extend_outlier_regions(planes: Planes, outliers: Array, estimate: Array) -> None:
    """Set each unknown pixel of `estimate` to its nearest known pixel, if that belongs to a region of outliers."""
    assert planes.known is not None
    for plane in map(tuple, np.argwhere(outliers.any(planes.spatial_axes))):
        is_region = outliers[plane] & ~_find_isolated(outliers[plane])
        if is_region.any():
            nearest = find_nearest_known(planes.known[plane])
            np.copyto(estimate[plane], planes.values[plane][nearest], where=is_region[nearest])
