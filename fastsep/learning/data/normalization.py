"""Brings the training images to a common, safe scale, and bounds the influence of strong images and artefacts.

The filters' gradient grows with the codes, so whatever is far stronger than the rest would determine the filters.
Such content is attenuated and not masked: if it is a rare but real pattern, it is still learned.
"""

import math
from typing import NamedTuple

import numpy as np

from fastsep._arrays import copy_gpu_array_to_host, get_namespace
from fastsep._loading import load_module
from fastsep._types import Array, Shape
from fastsep.coding.default_lam import LAM_PER_RMS, compute_default_lam
from fastsep.coding.target import Target, is_safe_in_float32
from fastsep.learning.data.preprocessing import SplitItem

MAX_AMPLITUDE_RATIO = 8  # of an image's root mean square over that of the next weaker, from which it is attenuated
_MIN_ROBUST_EFFECT = 1.3  # the factor on the mean square, up to which the default lam counts every pixel
# An event is a connected region around an outlier. In multiples of the typical root mean square:
_EVENT_MAGNITUDE = 9  # of the pixels that extend it by the size of a filter
_MAX_EVENT_NORM = 45


class Normalization(NamedTuple):
    """What the moments of all images determine, in the caller's units."""

    scale: float  # the power of two by which the images are divided
    default_lam: float
    squared_norm: float  # of all images, after attenuation
    typical_rms: float  # of all images
    max_rms: float  # of the strongest image that is not attenuated

    @property
    def is_blank(self) -> bool:
        return self.squared_norm == 0

    def has_large_events(self, moments: Array, robust_moments: Array) -> Array:
        """For each row, whether its outliers have enough energy for one event to be attenuated."""
        mean_weights = moments[..., 1] / np.maximum(moments[..., 2], 1)
        return moments[..., 0] - robust_moments[..., 0] > np.maximum(mean_weights, np.finfo(float).tiny) * np.square(
            _MAX_EVENT_NORM * self.typical_rms
        )


def _compute_rms(moments: Array) -> Array:
    """Of each row. A blank image has no weight, and gets zero."""
    return np.sqrt(moments[..., 0] / np.where(moments[..., 1] > 0, moments[..., 1], 1))


def _find_max_typical_rms(moments: Array, min_rms: float) -> float:
    """The largest root mean square that no gap of `MAX_AMPLITUDE_RATIO` separates from that of the median pixel."""
    rms_values = np.maximum(_compute_rms(moments), min_rms)
    order = np.argsort(rms_values)
    pixel_counts = np.cumsum(moments[order, 2])
    upper_half = rms_values[order][np.searchsorted(pixel_counts, pixel_counts[-1] / 2) :]
    is_before_gap = np.append(upper_half[1:] > MAX_AMPLITUDE_RATIO * upper_half[:-1], True)
    return float(upper_half[is_before_gap.argmax()])


def choose_scale(rms: float) -> float:
    return 1.0 if is_safe_in_float32(rms) else math.ldexp(1, math.frexp(rms)[1])


def fit_normalization(moments: Array, robust_moments: Array, lam: float | None, *, is_robust: bool) -> Normalization:
    """Nothing is attenuated below the level whose default lam is the caller's `lam`, where it would not be coded."""
    sums = moments.sum(axis=0)
    if not is_robust:
        return Normalization(1.0, compute_default_lam(sums[None]), float(sums[0]), math.inf, math.inf)
    if not robust_moments[:, 0].any():
        return Normalization(scale=1.0, default_lam=1.0, squared_norm=0.0, typical_rms=math.inf, max_rms=math.inf)
    min_rms = 0.0 if lam is None else float(lam / LAM_PER_RMS * sums[2] / sums[1])
    robust_moments = robust_moments[robust_moments[:, 0] > 0]
    max_rms = _find_max_typical_rms(robust_moments, min_rms)
    robust_moments[:, 0] *= np.minimum(max_rms / _compute_rms(robust_moments), 1) ** 2
    robust_sums = robust_moments.sum(axis=0)
    if not 1 / _MIN_ROBUST_EFFECT < (_compute_rms(robust_sums) / _compute_rms(sums)) ** 2 < _MIN_ROBUST_EFFECT:
        sums = robust_sums
    rms = float(_compute_rms(sums))
    return Normalization(choose_scale(rms), compute_default_lam(sums[None]), float(sums[0]), max(rms, min_rms), max_rms)


def _attenuate_events(image: Array, is_known: Array, is_outlier: Array, size: Shape, typical_rms: float) -> None:
    """Scale down, in place, each event whose norm exceeds the limit. One gain for all its pixels keeps its shape."""
    ndimage = load_module("scipy.ndimage")
    is_large = is_known & (is_outlier | (np.abs(image) > _EVENT_MAGNITUDE * typical_rms))
    filter_shape = (*image.shape[: -len(size)], *size)  # an event spans all channels
    labels, event_count = ndimage.label(ndimage.maximum_filter(is_large, [2 * length + 1 for length in filter_shape]))
    norms = np.sqrt(np.bincount(labels[is_large], np.square(image[is_large]), event_count + 1))
    is_attenuated = np.zeros(event_count + 1, bool)
    is_attenuated[labels[is_outlier & is_known]] = True
    max_norm = _MAX_EVENT_NORM * typical_rms
    image *= np.where(is_attenuated, max_norm / np.maximum(norms, max_norm), 1)[labels]


def normalize_target(split: SplitItem, normalization: Normalization, size: Shape) -> Target:
    """The target of an item, in units of `normalization.scale`, and with strong images and events attenuated."""
    target = split.target
    rms_values = _compute_rms(split.robust_moments)
    is_too_strong = rms_values > MAX_AMPLITUDE_RATIO * normalization.max_rms
    has_events = split.is_outlier is not None and normalization.has_large_events(split.moments, split.robust_moments)
    if target.scale == normalization.scale and not (is_too_strong | has_events).any():
        return target
    high = target.high.astype(np.float64) * target.scale
    for index in np.flatnonzero(is_too_strong):
        high[index] *= float(normalization.max_rms / rms_values[index])
    for index in np.flatnonzero(has_events):
        assert split.is_outlier is not None
        is_known = np.True_ if target.weights is None else copy_gpu_array_to_host(target.weights[index] > 0)
        image = copy_gpu_array_to_host(high[index])
        _attenuate_events(image, np.asarray(is_known), split.is_outlier[index], size, normalization.typical_rms)
        high[index] = get_namespace(high).asarray(image)
    return Target(high / normalization.scale, None, target.weights, scale=normalization.scale)
