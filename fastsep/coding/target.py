"""The images that a solver is given: checked, scaled into a safe range, and without their smooth part."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import AxisLayout
from fastsep._types import Array, Shape
from fastsep.backends.protocol import Backend, ImageSummary
from fastsep.coding.outliers import DetachedValues, find_detached_values, may_have_detached_values
from fastsep.coding.recordings.bad_channels import find_bad_channels
from fastsep.coding.recordings.baseline import compute_baseline

type Lowpass = float | str | None

_PHOTOGRAPH_SMOOTHING = 5.0  # for filters of up to this many taps a side:
_PHOTOGRAPH_TAPS = 16
_MIN_WAVEFORM_TAPS = 16
_SAFE_MAGNITUDE = 2.0**24  # from its reciprocal to it, products and squares neither overflow nor underflow float32
_MAX_MAGNITUDE = 1e140  # above it, the objective may overflow float64
# Of a detached value, as in `outliers`: beyond these distances its rounding errors reach the other pixels.
_MAX_FLOAT32_DISTANCE = 1e3
_MAX_FLOAT64_DISTANCE = 1e11


class Target(NamedTuple):
    """A stack of images, split into the `high` part to code and the `low` part, both divided by `scale`."""

    high: Array
    low: Array | None
    weights: Array | None  # of each pixel; zero where it is unknown
    smoothing_weight: float | None = None  # if `low` is the Tikhonov filter's
    is_detached: Array | None = None  # where a value lies far outside the range of the others, if anywhere
    scale: float = 1.0  # a power of two


def resolve_lowpass(lowpass: Lowpass, size: Shape) -> float | None:
    """The Tikhonov weight for filters of this `size`. Its square root is the length over which it smooths.

    A waveform's slow part may fill its window, so for signals that length is the filters'. The filters
    of photographs are edges, so for images it stays short up to `_PHOTOGRAPH_TAPS`,
    and then grows as taps^4, up to taps^2.
    """
    if lowpass is None:
        return None
    if not isinstance(lowpass, str):
        return _checks.check_number(lowpass, "lowpass")
    if lowpass != "auto":
        raise ValueError(f'lowpass must be "auto", None or a positive number, not {lowpass!r}')
    taps = max(size)
    weight = taps**2 if len(size) == 1 else min(_PHOTOGRAPH_SMOOTHING * (taps / _PHOTOGRAPH_TAPS) ** 4, taps**2)
    return float(max(weight, _PHOTOGRAPH_SMOOTHING))


def has_waveforms(size: Shape) -> bool:
    """Whether filters of this `size` are those of a recording, which has defaults of its own."""
    return len(size) == 1 and size[0] >= _MIN_WAVEFORM_TAPS


def uses_baseline(lowpass: Lowpass, size: Shape) -> bool:
    """Whether the smooth part is a recording's baseline, and not the Tikhonov filter's."""
    return isinstance(lowpass, str) and has_waveforms(size)


def is_safe_in_float32(magnitude: float) -> bool:
    return magnitude == 0 or 1 / _SAFE_MAGNITUDE <= magnitude <= _SAFE_MAGNITUDE


def choose_scale(peak: float, name: str) -> float:
    """The power of two that brings the largest magnitude of the array `name` into a range that is safe in float32."""
    if peak > _MAX_MAGNITUDE:
        raise ValueError(f"{name} holds a value of magnitude {peak:.3g}, which is too large: its square overflows")
    return 1.0 if is_safe_in_float32(peak) else math.ldexp(1, math.frexp(peak)[1])


def restore_units(values: Array, scale: float, dtype: np.dtype) -> Array:
    """`values` times `scale`, in `dtype` if that can hold them."""
    if scale == 1 and values.dtype == dtype:
        return values
    values = values.astype(np.float64) * scale
    peak = float(abs(values).max()) if values.size else 0.0
    limits = np.finfo(dtype)
    return values.astype(dtype) if peak == 0 or float(limits.tiny / limits.eps) < peak <= float(limits.max) else values


def _replace_unknown_pixels(
    stack: Array, weights: Array | None, name: str, backend: Backend
) -> tuple[Array, Array | None, ImageSummary]:
    """Give NaN a weight of zero, and put zeros where the weight is zero."""
    xp = backend.array_namespace
    if weights is not None:
        stack = xp.where(weights > 0, stack, 0)
    summary = backend.summarize_images(stack)
    if np.isnan(summary.extrema).any():
        is_known = ~xp.isnan(stack)
        weights = is_known.astype(stack.dtype) if weights is None else weights * is_known
        stack = xp.where(is_known, stack, 0)
        summary = backend.summarize_images(stack)
    if np.isinf(summary.extrema).any():
        raise ValueError(f"{name} holds infinity; mark unknown pixels with NaN")
    if weights is not None and not weights.any():
        raise ValueError(f"no pixel of {name} is known: all are NaN or masked, or their weights are zero")
    return stack, weights, summary


class _Outliers(NamedTuple):
    is_detached: Array | None = None
    is_in_lowpass: Array | None = None  # where the smooth part takes the pixel whole
    needs_float64: bool = False


def mark_unrepresentable(detached: DetachedValues) -> Array:
    """Where a value is so far from the others that its rounding errors would reach them."""
    return detached.distances > (_MAX_FLOAT32_DISTANCE if detached.are_markers else _MAX_FLOAT64_DISTANCE)


def _find_outliers(
    stack: Array, weights: Array | None, summary: ImageSummary, has_low: bool, name: str, backend: Backend
) -> _Outliers:
    found = {}
    for index in np.flatnonzero(may_have_detached_values(summary)).tolist():
        is_known = None if weights is None else backend.to_host(weights[index] > 0)
        if detached := find_detached_values(backend.to_host(stack[index]), is_known):
            found[index] = detached
    if not found:
        return _Outliers()
    is_detached, is_in_lowpass = np.zeros((2, *stack.shape), bool)
    max_coded_distance = 0.0
    for index, detached in found.items():
        is_detached[index] = detached.distances > 0
        if has_low:
            is_in_lowpass[index] = detached.is_artifact | mark_unrepresentable(detached)
        max_coded_distance = max(max_coded_distance, detached.distances[~is_in_lowpass[index]].max(initial=0))
    if max_coded_distance > _MAX_FLOAT64_DISTANCE:
        raise ValueError(
            f"{name} holds values that are too large to code beside its others: {max_coded_distance:.0e} times "
            "their range away; if they are no-data values, replace them with NaN"
        )
    return _Outliers(
        is_detached, is_in_lowpass if is_in_lowpass.any() else None, max_coded_distance > _MAX_FLOAT32_DISTANCE
    )


def split_recordings(
    stack: Array, smoothing_weight: float, weights: Array | None, channel_count: int, backend: Backend
) -> tuple[Array, Array]:
    """The part to code, and the smooth part, which holds the baseline and the whole of each bad channel."""
    stack = backend.to_host(stack)
    weights = None if weights is None else backend.to_host(weights)
    low = compute_baseline(stack, math.sqrt(smoothing_weight), weights, channel_count)
    high = stack - low
    is_bad = find_bad_channels(high, weights, channel_count)
    low[is_bad] = stack[is_bad]
    high[is_bad] = 0
    return backend.to_device(high), backend.to_device(low)


def prepare_target(
    image: Array,
    axes: AxisLayout,
    dtype: np.dtype,
    smoothing_weight: float | None,
    weights: ArrayLike | None,
    name: str,
    backend: Backend,
    *,
    normalize: bool = False,
    baseline_channel_count: int | None = None,
) -> Target:
    """Check an image and split it. NaN is unknown, and a pixel of weight zero may hold anything.

    The result has this `dtype`, or float64 if the values need it. Without `normalize`, its `scale` is one.
    With a `baseline_channel_count`, that many consecutive signals are a recording, and the smooth part is its baseline.
    """
    xp = backend.array_namespace
    stack = axes.to_stack(backend.to_device(image)).astype(dtype, order="C", copy=False)
    if weights is not None:
        weights = backend.to_device(axes.stack_weights(weights))
        weights = weights.astype(dtype if is_safe_in_float32(float(weights.max())) else np.float64)
    stack, weights, summary = _replace_unknown_pixels(stack, weights, name, backend)
    outliers = _find_outliers(stack, weights, summary, smoothing_weight is not None, name, backend)

    original_stack = stack
    lowpass_weights = weights
    if outliers.is_in_lowpass is not None:
        is_in_lowpass = xp.asarray(outliers.is_in_lowpass)
        stack = xp.where(is_in_lowpass, 0, stack)
        lowpass_weights = ~is_in_lowpass * (stack.dtype.type(1) if weights is None else weights)
        summary = backend.summarize_images(stack)

    peaks = np.abs(summary.extrema).max(axis=1).tolist()
    peak = max(peaks)
    safe_scale = choose_scale(peak, name)
    scale = safe_scale if normalize else 1.0
    is_safe = is_safe_in_float32(peak / scale) and is_safe_in_float32(min(filter(None, peaks), default=0) / scale)
    if not is_safe or outliers.needs_float64 or (weights is not None and weights.dtype != dtype):
        dtype = np.dtype(np.float64)
    if scale != 1:
        stack = xp.ldexp(stack.astype(np.float64), -round(math.log2(scale)))
    stack = stack.astype(dtype, copy=False)
    weights = None if weights is None else weights.astype(dtype, copy=False)
    if smoothing_weight is None:
        return Target(stack, None, weights, None, outliers.is_detached, scale)

    if baseline_channel_count is None:
        low = backend.compute_lowpass(stack, smoothing_weight, lowpass_weights)
        high = backend.subtract_arrays(stack, low)
    else:
        high, low = split_recordings(stack, smoothing_weight, lowpass_weights, baseline_channel_count, backend)
        smoothing_weight = None
    if outliers.is_in_lowpass is not None:
        high[is_in_lowpass] = 0
        if scale != 1:
            low = low.astype(np.float64)
        low[is_in_lowpass] = original_stack[is_in_lowpass].astype(np.float64) / scale
    return Target(high, low, weights, smoothing_weight, outliers.is_detached, scale)
