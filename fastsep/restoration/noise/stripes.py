"""Stripes: an independent offset of each row. The median step between two rows ignores the image's edges."""

from typing import NamedTuple

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array

_SEGMENT_LENGTH = 8  # of the runs of pixels that are averaged before the median
_MIN_SEGMENT_COUNT = 12  # or half of a row; fewer may all lie on the edges of graphics
_MIN_LENGTH = 32  # of both axes
_TRIMMED_FRACTION = 0.8
_TRIMMED_DEVIATION = 0.5586  # the mean of that fraction of the magnitudes of a standard normal variable
_MIN_CORRELATION = 0.3  # between the halves; this quick test rules out most images
_MIN_SPREAD_RATIO = 3.0  # the variance of the steps over that of their errors
_SPREAD_RATIO_MARGIN = 100.0  # for the sampling error: it is divided by the number of steps, and added
_MAX_CONTENT_RATIO = 16.0  # the variance of the stripes over that along the rows
_MAX_OUTLIER_RATIO = 2.0  # the mean power of the offsets over that which their median implies


class _RowSteps(NamedTuple):
    """`(..., rows - 1)` arrays, with NaN where a step is unknown."""

    steps: Array
    errors: Array  # half the difference between the steps of the left and the right half


def _compute_median(values: Array) -> Array:
    """`np.nanmedian` along the last axis, without its overhead and warnings."""
    values = np.sort(values)
    counts = np.count_nonzero(~np.isnan(values), axis=-1, keepdims=True)
    lower = np.take_along_axis(values, np.maximum(counts - 1, 0) // 2, -1)
    return np.asarray(lower + np.take_along_axis(values, counts // 2, -1))[..., 0] / 2


def _split_segments(planes: Array) -> Array:
    segment_count = planes.shape[-1] // _SEGMENT_LENGTH
    return planes[..., : segment_count * _SEGMENT_LENGTH].reshape(*planes.shape[:-1], segment_count, -1)


def _compute_segment_steps(planes: Array) -> Array:
    """`(..., rows - 1, segments)`"""
    return np.diff(np.einsum("...p->...", _split_segments(planes)), axis=-2) / _SEGMENT_LENGTH


def _correlate_halves(segment_steps: Array) -> Array:
    """For each channel, how well the signs of the steps agree between the left and the right half."""
    signs = (segment_steps > 0).astype(np.float32) - (segment_steps < 0)
    middle = signs.shape[-1] // 2
    left, right = (np.einsum("cprs->cpr", half) for half in (signs[..., :middle], signs[..., middle:]))
    return np.asarray(2 * (left * right).sum(axis=(1, 2)) / ((left**2 + right**2).sum(axis=(1, 2)) + 1))


def _measure_steps(planes: Array) -> _RowSteps:
    steps = _compute_segment_steps(planes)
    segments = _split_segments(planes)[..., 1:, :, :]
    steps[(steps == 0) & (segments[..., 0] == segments[..., -1])] = np.nan  # constant regions show no stripes
    valid_counts = np.count_nonzero(~np.isnan(steps), axis=-1)
    steps[valid_counts < min(steps.shape[-1] / 2, _MIN_SEGMENT_COUNT)] = np.nan
    left, right = map(_compute_median, np.array_split(steps, 2, axis=-1))
    return _RowSteps(_compute_median(steps), (left - right) / 2)


def _estimate_variance(values: Array) -> Array:
    """Along the last axis, ignoring NaN. A trimmed mean deviation is robust, and unlike a median it survives ties."""
    deviations = np.sort(np.abs(values - _compute_median(values)[..., None]))
    counts = (_TRIMMED_FRACTION * np.count_nonzero(~np.isnan(deviations), axis=-1, keepdims=True)).astype(int)
    sums = deviations.sum(axis=-1, where=np.arange(values.shape[-1]) < counts, dtype=float)
    return np.asarray(np.square(sums / np.maximum(counts[..., 0], 1) / _TRIMMED_DEVIATION))


def estimate_stripe_sigma(sample: Array) -> Array:
    """For each channel. Stripes run through both halves of a row, and unlike edges or lines of text they are white."""
    sigmas = np.zeros(len(sample))
    if (
        min(sample.shape[2:]) < _MIN_LENGTH
        or _correlate_halves(_compute_segment_steps(sample)).max() < _MIN_CORRELATION
    ):
        return sigmas
    steps, errors = _measure_steps(sample)
    spread, error = _estimate_variance(np.reshape([steps, errors], (2, len(sample), -1)))
    step_counts = np.count_nonzero(~np.isnan(errors), axis=(1, 2))
    min_ratios = _MIN_SPREAD_RATIO + _SPREAD_RATIO_MARGIN / np.maximum(step_counts, 1)
    for channel in np.flatnonzero((spread > min_ratios * error) & (step_counts >= _MIN_LENGTH - 1)):
        powers = np.abs(np.fft.rfft(np.nan_to_num(steps[channel]).astype(float))) ** 2
        frequencies = np.fft.rfftfreq(steps.shape[2])
        is_measured = frequencies > 1 / 16
        halves = np.array_split(powers[:, is_measured] / np.sin(np.pi * frequencies[is_measured]) ** 2, 2, axis=1)
        # The median of an exponential distribution is log(2) times its mean.
        if max(half.mean() for half in halves) < _MAX_OUTLIER_RATIO * min(map(np.median, halves)) / np.log(2):
            sigma = np.sqrt((spread[channel] - error[channel]) / 2)
            # A pattern that is all that the image holds is its content, such as a bar code.
            variance_along_rows = np.mean(_estimate_variance(sample[channel]))
            sigmas[channel] = sigma if sigma**2 < _MAX_CONTENT_RATIO * variance_along_rows else 0
    return sigmas


def estimate_row_offsets(planes: Array, sigma: Array) -> Array:
    """The Wiener estimate of the stripes of `(..., rows, columns)` with NaN; `sigma` broadcasts to `(..., 1, 1)`."""
    if planes.shape[-2] < 2 or planes.shape[-1] < 2 * _SEGMENT_LENGTH:
        return np.zeros((*planes.shape[:-1], 1), planes.dtype)
    fft = load_module("scipy.fft")
    steps, errors = _measure_steps(planes)
    error_variance = _estimate_variance(errors)[..., None]
    offsets = np.cumulative_sum(np.nan_to_num(steps), axis=-1, dtype=float, include_initial=True)
    # The errors of the steps accumulate, and so dominate the low frequencies of the offsets.
    step_power = np.square(2 * sigma[..., 0] * np.sin(np.pi / 2 * np.arange(planes.shape[-2]) / planes.shape[-2]))
    gain = step_power / (step_power + error_variance + np.finfo(float).tiny)
    return np.asarray(fft.idct(gain * fft.dct(offsets))[..., None], planes.dtype)
