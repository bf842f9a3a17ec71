"""Splits the training images into targets, and measures them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host, get_namespace, is_gpu_array
from fastsep._axes import read_axes
from fastsep._loading import LoadingGuard
from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.backends.protocol import Backend
from fastsep.coding.default_lam import compute_moments, compute_robust_moments
from fastsep.coding.target import Target, is_safe_in_float32, prepare_target
from fastsep.learning.data.defects import (
    find_defective_pixels,
    find_high_amplitude_regions,
    has_noise_beside,
    has_sparse_content,
    may_have_artefacts,
)
from fastsep.learning.data.source import Item

SMALL_ITEM_PIXELS = 1 << 13  # up to which the overhead of a call exceeds its work, so that items are merged
_SMALL_GPU_ITEM_PIXELS = 1 << 19
_MAX_MERGED_ITEMS = 64


class SplitItem(NamedTuple):
    """An item without its smooth part. The moments have a row for each image, and are in the caller's units.

    If the filters span the channels, each image is `(C, *spatial_shape)`.
    """

    target: Target
    moments: Array
    robust_moments: Array  # without outliers and large flat areas
    is_outlier: Array | None
    needs_float64: bool
    has_known_pixels: bool = True


class _StrongRegions(NamedTuple):
    """Masks of a stack, or None where they would be empty."""

    is_artefact: Array | None = None  # in an image that has content elsewhere; it becomes unknown
    is_burst: Array | None = None  # in a recording whose noise may hide weaker events; it is attenuated


def _has_known_pixels(item: Item) -> bool:
    if item.weights is None:
        return not (np.isnan(item.array[(0,) * item.array.ndim]) and np.isnan(item.array).all())
    is_weighted = get_namespace(item.array).asarray(item.axes.stack_weights(item.weights) > 0)
    return bool((is_weighted & ~np.isnan(item.axes.to_stack(item.array))).any())


def _is_mergeable(item: Item) -> bool:
    if item.axes.image_count > (item.channel_count or 1) or item.weights is not None:
        return False
    if is_gpu_array(item.array):  # where a test for NaN would cost what the merge saves
        return item.array.size <= _SMALL_GPU_ITEM_PIXELS
    return item.array.size <= SMALL_ITEM_PIXELS and _checks.is_finite(item.array)


def _group_small_items(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Runs of small images of one shape and dtype. Every other item is a group of its own."""
    group: list[Item] = []
    for item in items:
        is_mergeable = _is_mergeable(item)
        if group:
            first = group[0]
            matches = is_mergeable and (first.axes, first.array.dtype) == (item.axes, item.array.dtype)
            matches &= is_gpu_array(first.array) == is_gpu_array(item.array)
            if not matches or len(group) == _MAX_MERGED_ITEMS:
                yield group
                group = []
        if is_mergeable:
            group.append(item)
        else:
            yield [item]
    if group:
        yield group


def _mask_pixels(item: Item, is_masked: Array) -> Item:
    """`is_masked` has the shape of the item's stack."""
    is_masked = get_namespace(item.array).asarray(item.axes.from_stack(is_masked))
    return item._replace(array=_checks.replace_masked_pixels(item.array, is_masked))


def _is_rounding_error(target: Target, moments: Array, dtype: np.dtype) -> Array:
    """For each image, whether its smooth part leaves only rounding errors, as that of a constant does."""
    if target.low is None:
        return np.zeros(len(moments), bool)
    offsets = copy_gpu_array_to_host(target.low.reshape(len(moments), -1)[:, 0]).astype(float)
    return moments[:, 0] < moments[:, 1] * np.square(4 * float(np.finfo(dtype).eps) * offsets)


def _group_channels(split: SplitItem, channel_count: int | None) -> SplitItem:
    """The channels that a filter spans become one image, so that attenuation keeps their ratios."""
    if channel_count is None:
        return split

    def group_rows(stack: Array) -> Array:
        return stack.reshape(-1, channel_count, *stack.shape[1:])

    target = split.target
    weights = None if target.weights is None else group_rows(target.weights)
    return split._replace(
        target=target._replace(high=group_rows(target.high), weights=weights),
        moments=group_rows(split.moments).sum(axis=1),
        robust_moments=group_rows(split.robust_moments).sum(axis=1),
        is_outlier=None if split.is_outlier is None else group_rows(split.is_outlier),
    )


def check_known_pixels(has_known_pixels: bool) -> None:
    if not has_known_pixels:
        raise ValueError("no pixel of images is known: all are NaN or masked, or their weights are all zero")


@dataclass(frozen=True)
class Preprocessor:
    """Each item is split where its array is. Only an image that a quick test suspects of defects goes to the host.

    Unless `is_robust`, every known pixel counts as it is. With `ignores_impulses`, which is for the absolute loss,
    the smooth part is that of a running median, and no event is attenuated.
    """

    smoothing_weight: float | None
    backend: Backend
    is_robust: bool = True
    ignores_impulses: bool = False
    is_recording: bool = False
    uses_baseline: bool = False

    def _select_backend(self, item: Item) -> Backend:
        return self.backend if is_gpu_array(item.array) else get_backend()

    def _get_dtype(self, item: Item) -> np.dtype:
        """A checkpoint from before the robust defaults holds float32 for integers of any range."""
        is_rounded = not self.is_robust and item.array.dtype.kind in "iu"
        return np.dtype(np.float32) if is_rounded else _checks.get_working_dtype(item.array)

    def _prepare_target(self, item: Item) -> Target:
        dtype = self._get_dtype(item)
        backend = self._select_backend(item)
        smoothing_weight = None if self.ignores_impulses else self.smoothing_weight
        target = prepare_target(
            item.array,
            item.axes,
            dtype,
            smoothing_weight,
            item.weights,
            item.name,
            backend,
            normalize=True,
            baseline_channel_count=(item.channel_count or 1) if self.uses_baseline else None,
        )
        if not self.ignores_impulses:
            return target
        with LoadingGuard():  # SciPy's filters are slow to import
            from fastsep.coding.robust_lowpass import subtract_robust_lowpass

        return subtract_robust_lowpass(target, self.smoothing_weight, backend)

    def _find_strong_regions(self, item: Item, target: Target) -> _StrongRegions:
        high = target.high if target.weights is None else target.high * (target.weights > 0)
        is_suspect = may_have_artefacts(high.shape, self._select_backend(item).summarize_images(high))
        if not is_suspect.any():
            return _StrongRegions()
        stack = item.axes.to_stack(item.array)
        is_artefact = np.zeros(stack.shape, bool)
        is_burst = np.zeros(stack.shape, bool)
        for index in np.flatnonzero(is_suspect):
            is_known = np.True_ if target.weights is None else copy_gpu_array_to_host(target.weights[index] > 0)
            image = copy_gpu_array_to_host(stack[index])
            image = image if target.weights is None else np.where(is_known, image, np.nan)
            is_too_strong = find_high_amplitude_regions(image, copy_gpu_array_to_host(high[index]))
            if is_too_strong is None or not (is_known & ~is_too_strong).any():
                continue
            remainder = Item(item.name, image, is_known & ~is_too_strong, read_axes(image.shape, image.ndim, None))
            remainder_high = self._prepare_target(remainder).high[0]
            if has_sparse_content(image, remainder_high, remainder.weights):
                is_artefact[index] = is_too_strong
            elif self.is_recording and has_noise_beside(image, remainder_high, remainder.weights):
                is_burst[index] = is_too_strong & is_known
        return _StrongRegions(*(mask if mask.any() else None for mask in (is_artefact, is_burst)))

    def _prepare_without_defects(self, item: Item) -> Target:
        """A defect spreads through the smooth part, so that is computed again after each kind is masked."""
        target = self._prepare_target(item)
        if target.is_detached is not None:
            images = copy_gpu_array_to_host(item.axes.to_stack(item.array))
            is_defective = np.stack(list(map(find_defective_pixels, images, target.is_detached, strict=True)))
            if is_defective.any():
                item = _mask_pixels(item, is_defective)
                target = self._prepare_target(item)
        is_artefact, is_burst = self._find_strong_regions(item, target)
        if is_artefact is not None:
            target = self._prepare_target(_mask_pixels(item, is_artefact))
        if is_burst is None:
            return target
        return target._replace(is_detached=is_burst if target.is_detached is None else is_burst | target.is_detached)

    def _split_item(self, item: Item, finds_outliers: bool) -> SplitItem:
        return _group_channels(self._split_channels(item, finds_outliers), item.channel_count)

    def _split_channels(self, item: Item, finds_outliers: bool) -> SplitItem:
        dtype = self._get_dtype(item)
        if not _has_known_pixels(item):
            blank = Target(np.zeros(item.axes.stack_shape, dtype), None, None)
            moments = np.zeros((item.axes.image_count, 3))
            return SplitItem(blank, moments, moments, None, dtype == np.float64, has_known_pixels=False)
        backend = self._select_backend(item)
        target = self._prepare_without_defects(item) if self.is_robust else self._prepare_target(item)
        if self.is_robust and finds_outliers:
            robust_moments, is_outlier = compute_robust_moments(target, backend)
            moments = compute_moments(target, backend)
            robust_moments[_is_rounding_error(target, moments, dtype)] = 0
        else:
            robust_moments = moments = compute_moments(target, backend)
            is_outlier = None
        has_extreme_weights = target.weights is not None and not is_safe_in_float32(float(target.weights.max()))
        units = [target.scale**2, 1, 1]
        return SplitItem(
            target=target._replace(low=None, is_detached=None),
            moments=moments * units,
            robust_moments=robust_moments * units,
            is_outlier=None if self.ignores_impulses else is_outlier,
            needs_float64=(has_extreme_weights and self.is_robust) or dtype == np.float64,
        )

    def split_items(self, items: Iterable[Item], *, finds_outliers: bool = True) -> Iterator[tuple[Item, SplitItem]]:
        """Validate each item, and subtract its smooth part. Its `defects` become unknown."""
        for group in _group_small_items(items):
            if len(group) == 1:
                yield group[0], self._split_item(group[0], finds_outliers)
                continue
            stack = np.concatenate([item.axes.to_stack(item.array) for item in group])
            name = f"one of {group[0].name} to {group[-1].name}"
            merged = self._split_item(
                Item(name, stack, None, read_axes(stack.shape, stack.ndim - 1, 0), group[0].channel_count),
                finds_outliers,
            )
            for index, item in enumerate(group):
                rows = slice(index, index + 1)
                weights = None if merged.target.weights is None else merged.target.weights[rows]
                target = Target(merged.target.high[rows], None, weights, scale=merged.target.scale)
                is_outlier = None if merged.is_outlier is None else merged.is_outlier[rows]
                yield (
                    item,
                    SplitItem(
                        target, merged.moments[rows], merged.robust_moments[rows], is_outlier, merged.needs_float64
                    ),
                )
