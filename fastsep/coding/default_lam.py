"""The default lam: a multiple of the root mean square of what is coded.

That mean leaves out what does not describe the typical content: outliers, large flat areas, and channels of
another scale. A sample of the pixels shows whether there is any such; a photograph rarely has.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.backends.protocol import Backend
from fastsep.coding.target import Target

LAM_PER_RMS = 1.5  # for unit-norm filters

# The reference magnitude is the upper of these quantiles, unless it exceeds the lower by this factor: then an
# artefact covers more than the top 1%.
_REFERENCE_QUANTILES = (0.9, 0.99)
_MAX_QUANTILE_RATIO = 8
_OUTLIER_FACTOR = 5  # above the reference
_MIN_OUTLIER_EFFECT = 1.3  # the factor on the mean square from which outliers are left out
_MAX_OUTLIER_PASSES = 3  # each removes what the last left in the smooth part
_MIN_RESOLVED_FRACTION = 1e-6  # of the outliers, below which the rest is the tail of a smooth function
_FLAT_MAGNITUDE = 1e-4  # of the reference
_MIN_FLAT_FRACTION = 0.25  # of the pixels, from which flat blocks are left out
_MIN_SATURATED_FRACTION = 0.5  # the same for blocks at the maximum, since a white sky is part of a photograph
_BLOCK_SIDES = {1: 256, 2: 16, 3: 8}  # by dimension
_MAX_NEIGHBOR_RATIO = 2.5  # between successive levels of channels that share a lam
_MAX_MEDIAN_RATIO = 3.0  # between such a level and the median, among up to this many channels:
_FEW_CHANNELS = 32


class RobustMoments(NamedTuple):
    """`sums` has a row for each image: the weighted squares, the weights and the pixel count of its typical content.

    Rows add up over the parts of an image. That of a blank image is zero.
    """

    sums: Array
    is_outlier: Array | None  # marks the pixels left out as too large, if any; rare real events may be among them


def _compute_reference(sorted_magnitudes: Array) -> Array:
    """Along the last axis."""
    lower, upper = (
        sorted_magnitudes[..., int(quantile * (sorted_magnitudes.shape[-1] - 1))] for quantile in _REFERENCE_QUANTILES
    )
    return np.asarray(np.minimum(upper, _MAX_QUANTILE_RATIO * lower))


def _mark_varying_blocks(image: Array, is_known: Array, tolerance: float) -> Array:
    """For each pixel, whether the known values of its block differ by more than `tolerance`."""
    side = _BLOCK_SIDES[image.ndim]
    maxima = np.where(is_known, image, -np.inf)
    minima = np.where(is_known, image, np.inf)
    for axis, length in enumerate(image.shape):
        maxima = np.maximum.reduceat(maxima, np.arange(0, length, side), axis)
        minima = np.minimum.reduceat(minima, np.arange(0, length, side), axis)
    return np.asarray(maxima - minima > tolerance)[np.ix_(*(np.arange(length) // side for length in image.shape))]


def _select_active_pixels(image: Array, is_known: Array, tolerance: float) -> Array:
    is_active = is_known & _mark_varying_blocks(image, is_known, tolerance)
    flat_values = image[is_known & ~is_active]
    is_saturated = flat_values.size and np.median(flat_values) >= image[is_known].max() - tolerance
    min_fraction = _MIN_SATURATED_FRACTION if is_saturated else _MIN_FLAT_FRACTION
    return is_active if is_active.any() and flat_values.size > min_fraction * is_known.sum() else is_known


def _compute_sums(high: Array, weights: Array, is_included: Array) -> tuple[float, float, int]:
    included_weights = weights[is_included]
    return (
        float(np.sum(included_weights * high[is_included] ** 2)),
        float(included_weights.sum()),
        len(included_weights),
    )


def _has_noise_floor(values: Array, tolerance: float) -> bool:
    """Whether a good part of the successive `values` differ by more than rounding."""
    return bool(np.count_nonzero(np.abs(np.diff(values)) > tolerance) > values.size / 4)


def _analyze_image(target: Target, index: int, backend: Backend) -> tuple[tuple[float, float, int], Array]:
    """One image's row of sums, and its outliers."""
    high = backend.to_host(target.high[index]).astype(float)
    weights = np.ones_like(high) if target.weights is None else backend.to_host(target.weights[index]).astype(float)
    image = high if target.low is None else (high + backend.to_host(target.low[index]))
    is_detached = np.zeros(high.shape, bool) if target.is_detached is None else target.is_detached[index]
    is_known = (weights > 0) & ~is_detached

    def compute_high(is_included: Array) -> Array:
        """An outlier spreads through the smooth part, so that is computed again without it."""
        if target.smoothing_weight is None:
            return high
        included = np.where(is_included, image, 0)
        return (
            included
            - get_backend().compute_lowpass(included[None], target.smoothing_weight, (weights * is_included)[None])[0]
        )

    if is_detached.any():
        high = compute_high(is_known)
    tolerance = 4 * float(np.finfo(target.high.dtype).eps) * np.abs(image[is_known]).max()
    is_active = _select_active_pixels(image, is_known, tolerance)
    sums = _compute_sums(high, weights, is_active)
    if not _has_noise_floor(image[is_active], tolerance):  # then the large values are the content
        return sums, is_detached

    is_included = is_known
    robust_high = high
    for _ in range(_MAX_OUTLIER_PASSES):
        reference = _compute_reference(np.sort(np.abs(robust_high[is_active & is_included])))
        is_outlier = is_included & (np.abs(robust_high) > _OUTLIER_FACTOR * reference)
        if not is_outlier.any():
            break
        is_included = is_included & ~is_outlier
        robust_high = compute_high(is_included)
    robust_sums = _compute_sums(robust_high, weights, is_active & is_included)
    is_resolved = robust_sums[0] > robust_sums[1] * (_MIN_RESOLVED_FRACTION * np.abs(high[is_known]).max()) ** 2
    if is_resolved and sums[0] > _MIN_OUTLIER_EFFECT * robust_sums[0]:
        return robust_sums, (is_known & ~is_included) | is_detached
    return sums, is_detached


def _find_atypical_images(target: Target, sums: Array, backend: Backend) -> Array:
    """A quick test for outliers and flat areas."""
    known_high = target.high if target.weights is None else target.high * (target.weights > 0)
    summary = backend.summarize_images(known_high)
    magnitudes = np.sort(np.abs(summary.samples), axis=1)
    reference = _compute_reference(magnitudes)
    known_fraction = sums[:, 2] / target.high[0].size
    flat_fraction = (magnitudes <= _FLAT_MAGNITUDE * reference[:, None]).mean(axis=1) - (1 - known_fraction)
    is_atypical = flat_fraction > 0.7 * _MIN_FLAT_FRACTION * known_fraction
    if is_atypical.any() and target.low is not None and target.weights is None:
        # Saturated areas count only from a larger fraction.
        values = summary.samples + backend.summarize_images(target.low).samples
        tolerance = _FLAT_MAGNITUDE * reference[:, None]
        is_saturated = (np.abs(summary.samples) <= tolerance) & (values >= values.max(axis=1)[:, None] - 2 * tolerance)
        flat_fraction -= (1 - _MIN_FLAT_FRACTION / _MIN_SATURATED_FRACTION) * is_saturated.mean(axis=1)
        is_atypical &= flat_fraction > 0.7 * _MIN_FLAT_FRACTION * known_fraction
    thresholds = _OUTLIER_FACTOR * reference
    for index in np.flatnonzero(np.abs(summary.extrema).max(axis=1) > thresholds).tolist():
        is_large = abs(known_high[index]) > float(thresholds[index])
        large_values = known_high[index][is_large]
        weights = None if target.weights is None else target.weights[index][is_large]
        energy = backend.compute_inner_product(large_values, large_values, weights)
        is_atypical[index] |= energy > (1 - _MIN_OUTLIER_EFFECT**-0.5) * sums[index, 0]
    if target.is_detached is not None:
        is_atypical |= target.is_detached.reshape(len(sums), -1).any(axis=1)
    return np.asarray(is_atypical & (sums[:, 0] > 0))


def compute_moments(target: Target, backend: Backend) -> Array:
    """As `RobustMoments.sums`, over all known pixels."""
    sums = np.zeros((len(target.high), 3))
    sums[:, 0] = backend.compute_squared_norms(target.high, target.weights)
    sums[sums[:, 0] > 0, 1:] = target.high.size // len(sums)
    if target.weights is not None:
        for index in np.flatnonzero(sums[:, 0]).tolist():
            weights = target.weights[index]
            sums[index, 1:] = float(weights.sum(dtype=float)), int(backend.array_namespace.count_nonzero(weights))
    return sums


def compute_robust_moments(target: Target, backend: Backend) -> RobustMoments:
    sums = compute_moments(target, backend)
    is_outlier = None
    for index in np.flatnonzero(_find_atypical_images(target, sums, backend)).tolist():
        sums[index], is_image_outlier = _analyze_image(target, index, backend)
        if is_image_outlier.any():
            is_outlier = np.zeros(target.high.shape, bool) if is_outlier is None else is_outlier
            is_outlier[index] = is_image_outlier
    return RobustMoments(sums * (sums[:, :1] > 0), is_outlier)


def select_moments(plain_sums: Array, robust_sums: Array) -> Array:
    """For sums over the chunks of each image: the robust row, if what it leaves out matters for the whole image."""
    has_outliers = plain_sums[:, 0] > _MIN_OUTLIER_EFFECT * robust_sums[:, 0]
    has_flat_areas = robust_sums[:, 2] < (1 - _MIN_FLAT_FRACTION) * plain_sums[:, 2]
    return np.where(((has_outliers | has_flat_areas) & (robust_sums[:, 0] > 0))[:, None], robust_sums, plain_sums)


def _pool_lam(sums: Array) -> Array:
    """The lam of each row of sums, which scales with the data and with the weights."""
    squared_norm, weight_sum, known_count = sums.T
    return np.asarray(LAM_PER_RMS * np.sqrt(squared_norm / weight_sum) * weight_sum / known_count)


def _find_typical_range(lams: Array) -> tuple[float, float]:
    """The least and the greatest of the values that no wide gap separates from their median."""
    ordered = np.sort(lams)
    median_index = (len(ordered) - 1) // 2
    groups = np.cumsum(np.concatenate([[False], ordered[1:] > _MAX_NEIGHBOR_RATIO * ordered[:-1]]))
    typical = ordered[groups == groups[median_index]]
    if len(lams) <= _FEW_CHANNELS:  # many images, such as the patches of a photograph, span a wide range without a gap
        typical = typical[np.abs(np.log(typical / ordered[median_index])) <= np.log(_MAX_MEDIAN_RATIO)]
    return float(typical[0]), float(typical[-1])


def compute_default_lam(sums: Array) -> float:
    """One lam for all images, from their rows of sums; those of a much larger scale than the rest are left out."""
    sums = sums[sums[:, 0] > 0]
    if len(sums) > 2:  # of two images, neither is the exception
        lams = _pool_lam(sums)
        sums = sums[lams <= _find_typical_range(lams)[1]]
    return float(_pool_lam(sums.sum(axis=0))) if len(sums) else 1.0


def compute_channel_lams(sums: Array) -> tuple[float, Array | None]:
    """The lam of the typical channels and, if some channel has another scale, the lam of each."""
    is_blank = sums[:, 0] == 0
    if len(sums) - is_blank.sum() < 2:
        return compute_default_lam(sums), None
    lams = _pool_lam(np.where(is_blank[:, None], 1, sums))
    lowest, highest = _find_typical_range(lams[~is_blank])
    is_typical = is_blank | ((lowest <= lams) & (lams <= highest))
    shared_lam = float(_pool_lam(sums[is_typical].sum(axis=0)))
    return shared_lam, None if is_typical.all() else np.where(is_typical, shared_lam, lams)
