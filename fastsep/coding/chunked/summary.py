"""The first pass over a store, which checks its pixels and finds what must be decided for each whole image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import AxisLayout
from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.coding.outliers import may_have_detached_values
from fastsep.coding.target import choose_scale, is_safe_in_float32, prepare_target

_MIN_INTERIOR_COUNT = 16  # of values between its extremes, below which a chunk says nothing about the image's range

# Of the known pixels of one image in one chunk. An *artifact* is a no-data value, which the smooth part takes whole.
_CHUNK_SUMMARY = np.dtype(
    [
        ("minimum", np.float64),  # this and the next two without artifacts; NaN if there are no such pixels
        ("maximum", np.float64),
        ("mean", np.float64),
        ("bulk_minimum", np.float64),  # this and the next without any detached value
        ("bulk_maximum", np.float64),
        ("low_artifact", np.float64),  # the nearest one below the bulk
        ("high_artifact", np.float64),
        ("weight_sum", np.float64),
        ("known_count", np.float64),
        ("needs_float64", np.float64),
    ]
)


class StoreSummary(NamedTuple):
    """The arrays have an entry for each image of the stack."""

    dtype: np.dtype  # of the solve
    result_dtype: np.dtype
    scale: float  # a power of two, by which the solve divides the pixels
    has_weights: bool  # whether any pixel is weighted, unknown or an artifact
    low_limits: Array  # a value at or below is an artifact; NaN if there is none
    high_limits: Array
    means: Array
    weight_sums: Array
    known_counts: Array

    @property
    def is_wide(self) -> bool:
        """Whether a pixel takes about twice the memory of an unweighted one in float32."""
        return self.has_weights or self.dtype == np.float64


class ChunkSummary(NamedTuple):
    images: Array  # `_CHUNK_SUMMARY`
    result_dtype: np.dtype


def stack_block(block: Array, weights: Array | None, axes: AxisLayout, dtype: np.dtype) -> tuple[Array, Array | None]:
    """A block and its weights as stacks. An unknown pixel has the weight and the value zero."""
    stack = axes.to_stack(block).astype(dtype, order="C", copy=False)
    weights = None if weights is None else axes.stack_weights(weights).astype(dtype)
    if block.dtype.kind == "f" and np.isnan(stack.min()):
        weights = ~np.isnan(stack) * (dtype.type(1) if weights is None else weights)
    return (stack, None) if weights is None else (np.where(weights > 0, stack, 0), weights)


def _find_extrema(pixels: Array, is_included: Array | bool) -> tuple[Array, Array]:
    """Of each row; NaN if it includes nothing."""
    return (
        np.fmin.reduce(pixels, 1, where=is_included, initial=np.nan),
        np.fmax.reduce(pixels, 1, where=is_included, initial=np.nan),
    )


def _count_interior_values(pixels: Array, minima: Array, maxima: Array, is_included: Array | bool) -> Array:
    return np.count_nonzero((pixels > minima[:, None]) & (pixels < maxima[:, None]) & is_included, axis=1)


def summarize_chunk(
    axes: AxisLayout, smoothing_weight: float | None, block: Array, weights: Array | None
) -> ChunkSummary:
    block = _checks.as_image_array(block, "image")
    result_dtype = _checks.get_working_dtype(block)
    dtype = result_dtype if weights is None or is_safe_in_float32(float(weights.max())) else np.dtype(np.float64)
    stack, weights = stack_block(block, weights, axes, dtype)
    pixels = stack.reshape(len(stack), -1)
    is_known = True if weights is None else weights.reshape(pixels.shape) > 0
    summary = np.full(len(stack), np.nan, _CHUNK_SUMMARY)
    summary["known_count"] = pixels.shape[1] if weights is None else np.count_nonzero(is_known, axis=1)
    summary["weight_sum"] = pixels.shape[1] if weights is None else weights.reshape(pixels.shape).sum(1, float)
    summary["needs_float64"] = dtype != result_dtype
    sample = get_backend().summarize_images(stack)
    minima, maxima = sample.extrema.T if weights is None else _find_extrema(pixels, is_known)
    if np.isinf([minima, maxima]).any():
        raise ValueError("image holds infinity; mark unknown pixels with NaN")

    is_kept = is_known
    bulk_minima = minima
    bulk_maxima = maxima
    if (minima < maxima).any() and may_have_detached_values(sample).any():
        stack_axes = AxisLayout(stack.shape, (), 0, tuple(range(1, stack.ndim)))
        target = prepare_target(
            stack, stack_axes, dtype, smoothing_weight, weights, "image", get_backend(), normalize=True
        )
        summary["needs_float64"] = target.high.dtype != result_dtype
        if target.is_detached is not None:
            is_detached = target.is_detached.reshape(pixels.shape)
            is_artifact = is_detached & (target.high.reshape(pixels.shape) == 0)
            bulk_minima, bulk_maxima = _find_extrema(pixels, is_known & ~is_detached)
            summary["low_artifact"] = _find_extrema(pixels, is_artifact & (pixels < bulk_minima[:, None]))[1]
            summary["high_artifact"] = _find_extrema(pixels, is_artifact & (pixels > bulk_maxima[:, None]))[0]
            is_kept = is_known & ~is_artifact
    interior_counts = _count_interior_values(sample.samples, minima, maxima, weights is None)
    if interior_counts.min() < _MIN_INTERIOR_COUNT:  # the sample does not settle it
        interior_counts = _count_interior_values(pixels, minima, maxima, is_known)
    summary["bulk_minimum"] = np.where(interior_counts >= _MIN_INTERIOR_COUNT, bulk_minima, np.nan)
    summary["bulk_maximum"] = np.where(interior_counts >= _MIN_INTERIOR_COUNT, bulk_maxima, np.nan)
    if smoothing_weight is not None:  # a chunk of nothing but a no-data value cannot tell that it is one
        for name in "low_artifact", "high_artifact":
            summary[name] = np.where(minima == maxima, minima, summary[name])
    summary["minimum"], summary["maximum"] = (minima, maxima) if is_kept is is_known else _find_extrema(pixels, is_kept)
    with np.errstate(all="ignore"):  # a sum of artifacts may overflow, and an image may have no known pixel
        if is_kept is True:
            summary["mean"] = pixels.mean(1, float)
        else:
            kept_weights = np.asarray(is_kept if weights is None else weights.reshape(pixels.shape) * is_kept)
            summary["mean"] = np.einsum("ip,ip->i", pixels, kept_weights, dtype=float) / kept_weights.sum(1, float)
    return ChunkSummary(summary, result_dtype)


def merge_summaries(
    summaries: Sequence[ChunkSummary], image_indices: Sequence[Array], axes: AxisLayout
) -> StoreSummary:
    """`image_indices` says for each chunk which images its rows describe."""
    rows = np.concatenate([summary.images for summary in summaries])
    indices = np.concatenate(image_indices)

    def reduce_rows(ufunc: np.ufunc, values: Array) -> Array:
        result = np.full(axes.image_count, 0.0 if ufunc is np.add else np.nan)
        ufunc.at(result, indices, values)
        return result

    known_counts = reduce_rows(np.add, rows["known_count"])
    if not known_counts.any():
        raise ValueError("no pixel of image is known: all are NaN or masked, or their weights are zero")
    # What is an artifact beside one chunk's values must also lie a whole range away from those of all chunks.
    bulk_minima = reduce_rows(np.fmin, rows["bulk_minimum"])[indices]
    bulk_maxima = reduce_rows(np.fmax, rows["bulk_maximum"])[indices]
    is_low = rows["low_artifact"] < 2 * bulk_minima - bulk_maxima
    is_high = rows["high_artifact"] > 2 * bulk_maxima - bulk_minima
    low_limits = reduce_rows(np.fmax, np.where(is_low, rows["low_artifact"], np.nan))
    high_limits = reduce_rows(np.fmin, np.where(is_high, rows["high_artifact"], np.nan))

    def remove_artifacts(values: Array) -> Array:
        is_artifact = (values <= low_limits[indices]) | (values >= high_limits[indices])
        return np.where(is_artifact | np.isnan(values), 0, values)

    minima = remove_artifacts(rows["minimum"])
    maxima = remove_artifacts(rows["maximum"])
    peaks = reduce_rows(np.fmax, np.maximum(np.abs(minima), np.abs(maxima)))
    scale = choose_scale(float(peaks.max()), "image")
    is_clean = (minima == rows["minimum"]) & (maxima == rows["maximum"])
    clean_weights = rows["weight_sum"] * is_clean
    weighted_sums = reduce_rows(np.add, np.where(is_clean, rows["mean"], 0) * clean_weights)
    means = weighted_sums / np.maximum(reduce_rows(np.add, clean_weights), np.finfo(float).tiny)

    result_dtype = np.result_type(*{summary.result_dtype for summary in summaries})
    needs_float64 = rows["needs_float64"].any() or not all(is_safe_in_float32(peak / scale) for peak in peaks)
    weight_sums = reduce_rows(np.add, rows["weight_sum"])
    return StoreSummary(
        dtype=np.dtype(np.float64) if needs_float64 else result_dtype,
        result_dtype=result_dtype,
        scale=scale,
        has_weights=bool((weight_sums != math.prod(axes.spatial_shape)).any() or is_low.any() or is_high.any()),
        low_limits=low_limits,
        high_limits=high_limits,
        means=means,
        weight_sums=weight_sums,
        known_counts=known_counts,
    )
