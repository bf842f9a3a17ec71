"""The one reading of an array's axes: batch, channel and space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host
from fastsep._types import Array, Shape

type ChannelAxis = int | Sequence[int] | None

MAX_COLOR_CHANNELS = 4  # grey, RGB, and each with alpha


def has_trailing_channels(shape: Shape) -> bool:
    """Whether the last axis, after at least two others, is short enough to hold an image's colours."""
    return len(shape) > 2 and shape[-1] <= MAX_COLOR_CHANNELS


@dataclass(frozen=True)
class AxisLayout:
    """The axes of an array of this `shape`. Filters act along `spatial_axes`.

    The batch and channel axes together are the *stack axes*. The *stack* is the array with those
    merged into one leading axis: `(image_count, *spatial_shape)`.
    """

    shape: Shape
    batch_axes: tuple[int, ...]
    channel_axis: int | None
    spatial_axes: tuple[int, ...]

    @cached_property
    def stack_axes(self) -> tuple[int, ...]:
        return self.batch_axes if self.channel_axis is None else (*self.batch_axes, self.channel_axis)

    @cached_property
    def spatial_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.spatial_axes)

    @cached_property
    def image_count(self) -> int:
        """The number of single-channel images in the stack."""
        return math.prod(self.shape[axis] for axis in self.stack_axes)

    @property
    def channel_count(self) -> int:
        return 1 if self.channel_axis is None else self.shape[self.channel_axis]

    @cached_property
    def stack_shape(self) -> Shape:
        return self.image_count, *self.spatial_shape

    @cached_property
    def stack_order(self) -> list[int]:
        """The permutation that moves the stack axes to the front."""
        return [*self.stack_axes, *self.spatial_axes]

    @cached_property
    def is_in_stack_order(self) -> bool:
        return self.stack_order == sorted(self.stack_order)

    @cached_property
    def _inverse_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=self.stack_order.__getitem__)

    @cached_property
    def _ordered_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.stack_order)

    def to_stack(self, array: Array) -> Array:
        """`(..., *shape)` as `(..., *stack_shape)`. Axes of length one broadcast, and stay so where they can."""
        leading_count = array.ndim - len(self.shape)
        array = array.transpose(*range(leading_count), *(leading_count + axis for axis in self.stack_order))
        leading_shape = array.shape[:leading_count]
        spatial_shape = array.shape[leading_count + len(self.stack_axes) :]
        if array.size > math.prod(leading_shape + spatial_shape):
            stack_lengths = self._ordered_shape[: len(self.stack_axes)]
            array = np.broadcast_to(array, (*leading_shape, *stack_lengths, *spatial_shape))
        return array.reshape(*leading_shape, -1, *spatial_shape)

    def from_stack(self, stack: Array) -> Array:
        """The inverse of `to_stack`, as a view."""
        leading_count = stack.ndim - len(self.stack_shape)
        array = stack.reshape(*stack.shape[:leading_count], *self._ordered_shape)
        return array.transpose(*range(leading_count), *(leading_count + axis for axis in self._inverse_order))

    @cached_property
    def without_channels(self) -> AxisLayout:
        """The layout of one channel, which is that of each map if the filters span the channels."""
        assert self.channel_axis is not None
        remaining_axes = [axis for axis in range(len(self.shape)) if axis != self.channel_axis]
        shape = tuple(self.shape[axis] for axis in remaining_axes)
        return read_axes(shape, len(self.spatial_axes), [remaining_axes.index(axis) for axis in self.batch_axes])

    def stack_weights(self, weights: ArrayLike, name: str = "weights") -> Array:
        """Per-pixel values, given for all channels alike or for each, in `stack_shape`."""
        array = _checks.as_non_negative_array(weights, name, allow_gpu=True)
        if array.shape != self.spatial_shape:
            if array.ndim not in (0, len(self.shape)):
                raise ValueError(f"{name} has shape {array.shape}, which does not match {self.shape}")
            array = self.to_stack(_checks.check_broadcastable(array, self.shape, name))
        return np.broadcast_to(array, self.stack_shape)

    def to_stack_positions(self, positions: Array) -> Array:
        """Flat indices into `shape` as flat indices into `stack_shape`."""
        return self._transpose_positions(positions, self.shape, self.stack_order)

    def from_stack_positions(self, positions: Array) -> Array:
        return self._transpose_positions(positions, self._ordered_shape, self._inverse_order)

    def _transpose_positions(self, positions: Array, shape: Shape, order: list[int]) -> Array:
        if self.is_in_stack_order:
            return positions
        indices = np.unravel_index(positions, shape)
        transposed: Array = np.ravel_multi_index(
            tuple(indices[axis] for axis in order), [shape[axis] for axis in order]
        )
        return transposed


class ImageAxes(NamedTuple):
    """The layouts of an image and of each of its maps. They are one object unless the filters span the channels."""

    image: AxisLayout
    maps: AxisLayout

    @property
    def bank_channel_axis(self) -> int | None:
        """The axis of the image that the maps lack."""
        return None if self.maps is self.image else self.image.channel_axis

    def group_channels(self, stack: Array) -> Array:
        """The image's stack as a back end takes it: `(image_count, C, *spatial_shape)` if the filters span channels."""
        if self.maps is self.image:
            return stack
        return stack.reshape(-1, self.image.channel_count, *self.image.spatial_shape)

    def restore_image(self, stack: Array) -> Array:
        """The inverse of `image.to_stack` followed by `group_channels`."""
        return self.image.from_stack(stack.reshape(self.image.stack_shape))


_create_layout = lru_cache(maxsize=64)(AxisLayout)  # a cached layout keeps its cached properties


def read_axes(
    shape: Shape, spatial_ndim: int, channel_axis: ChannelAxis, name: str = "image", channel_count: int | None = None
) -> AxisLayout:
    """The layout for filters with `spatial_ndim` axes, from a public function's `channel_axis`.

    Once `channel_axis` names an axis, extra leading axes join the stack. The last stack axis holds the channels.
    For filters that span `channel_count` channels, it is the last axis that `channel_axis` names.
    """
    ndim = len(shape)
    named_axes = [] if channel_axis is None else np.ravel(np.array(channel_axis, object)).tolist()
    named_axes = [_checks.check_integer(axis, "channel_axis", -ndim) for axis in named_axes]
    if any(axis >= ndim for axis in named_axes):
        raise ValueError(f"channel_axis={channel_axis} is out of range for {name} of shape {shape}")
    if channel_count is not None and not named_axes:
        raise ValueError(
            f"the filters have {channel_count} channels; "
            f"say with channel_axis which axis of {name}, of shape {shape}, holds them"
        )
    if channel_count is not None and shape[named_axes[-1]] != channel_count:
        raise ValueError(
            f"the filters have {channel_count} channels, "
            f"but {name} of shape {shape} has {shape[named_axes[-1]]} along channel_axis={named_axes[-1]}"
        )
    other_axes = [axis for axis in range(ndim) if axis not in named_axes and axis - ndim not in named_axes]
    if len(other_axes) < spatial_ndim:
        raise ValueError(
            f"{name} of shape {shape} has {len(other_axes)} axes to filter, but the filters have {spatial_ndim}"
        )
    if len(other_axes) > spatial_ndim and not named_axes:
        raise ValueError(
            f"{name} has shape {shape}, but the filters have {spatial_ndim} axes; "
            "say with channel_axis which axis holds the colours (often -1) or the stack (often 0)"
        )
    spatial_axes = tuple(other_axes[-spatial_ndim:])
    stack_axes = tuple(axis for axis in range(ndim) if axis not in spatial_axes)
    if channel_count is not None:
        stack_axes = (*(axis for axis in stack_axes if axis != named_axes[-1] % ndim), named_axes[-1] % ndim)
    return _create_layout(tuple(shape), stack_axes[:-1], stack_axes[-1] if stack_axes else None, spatial_axes)


def resize_spatial_axes(layout: AxisLayout, spatial_shape: Shape) -> AxisLayout:
    """The same axes, in an array of this `spatial_shape`."""
    if spatial_shape == layout.spatial_shape:
        return layout
    lengths = dict(zip(layout.spatial_axes, spatial_shape, strict=True))
    shape = tuple(lengths.get(axis, length) for axis, length in enumerate(layout.shape))
    return resize_axes(layout, shape)


def resize_axes(layout: AxisLayout, shape: Shape) -> AxisLayout:
    """The same axes, in an array of this `shape`."""
    return _create_layout(shape, layout.batch_axes, layout.channel_axis, layout.spatial_axes)


def resize_image_axes(axes: ImageAxes, map_shape: Shape) -> ImageAxes:
    """The same axes, for maps of `map_shape`."""
    maps = resize_axes(axes.maps, map_shape)
    if axes.bank_channel_axis is None:
        return ImageAxes(maps, maps)
    image_shape = insert_channel_axis(map_shape, axes.bank_channel_axis, axes.image.channel_count)
    return ImageAxes(resize_axes(axes.image, image_shape), maps)


def _measure_dependence(array: Array, axis: int, cross_axis: int) -> float:
    """How much neighbours along `axis` depend on each other: near 0 for the items of a stack, near 1 in a photograph.

    It is the largest deviation from 1 of the variogram over the variance, at lags 1 to 3, on a sample of the lines.
    """
    array = np.moveaxis(array, (cross_axis, axis), (-2, -1))
    sample_counts = [8 if index == array.ndim - 3 else 2 for index in range(array.ndim - 2)] + [48]
    indices = [
        np.linspace(0, length - 1, min(length, count)).astype(int)
        for length, count in zip(array.shape[:-1], sample_counts, strict=True)
    ]
    start = max(array.shape[-1] // 2 - 512, 0)
    lines = np.array(copy_gpu_array_to_host(array[..., start : start + 1024][np.ix_(*indices)]), float)
    is_known = np.isfinite(lines)
    if lines.shape[-1] < 3 or np.count_nonzero(is_known) < 256:
        return 0.0
    low, median, high = np.quantile(lines[is_known], [0.005, 0.5, 0.995])
    if low == high:
        return 0.0
    lines = np.where(is_known, lines, median).clip(low, high) / (high - low)
    lines -= lines.mean(axis=-2, keepdims=True)  # a baseline that drifts from item to item does not make an image
    variance = lines.var(axis=-1, ddof=1).mean()
    if variance < 1e-12:
        return 0.0
    lags = range(1, min(4, lines.shape[-1] - 1))
    return max(abs(1 - np.square(lines[..., lag:] - lines[..., :-lag]).mean() / (2 * variance)) for lag in lags)


def _is_only_first_spatial(first_dependence: float, second_dependence: float) -> bool:
    return first_dependence > 0.3 and second_dependence < first_dependence / 6


def has_trailing_stack_axis(array: Array) -> bool:
    """Whether the first of at least three axes appears to be spatial, and the last to hold a stack."""
    if array.ndim < 3:
        return False
    first_dependence = _measure_dependence(array, 0, 1)
    if first_dependence <= 0.3:
        return False
    is_last_axis_short = 4 * array.shape[-1] <= min(array.shape[:-1])
    return is_last_axis_short or _is_only_first_spatial(first_dependence, _measure_dependence(array, -1, -2))


def resembles_signals(array: Array, filter_length: int) -> bool:
    """Whether one of the last two axes may hold epochs or channels, which square filters must not span."""
    short_length, long_length = sorted(array.shape[-2:])
    if long_length >= 16 * short_length or (short_length < filter_length and long_length >= 2 * filter_length):
        return True
    weaker, stronger = sorted([_measure_dependence(array, -1, -2), _measure_dependence(array, -2, -1)])
    is_elongated = long_length >= 4 * short_length or (filter_length >= 24 and long_length != short_length)
    return _is_only_first_spatial(stronger, weaker) or (is_elongated and weaker < 0.1)


def insert_channel_axis(map_shape: Shape, channel_axis: ChannelAxis, channel_count: int) -> Shape:
    """The shape of the image that maps of `map_shape` synthesize; `channel_axis` counts that image's axes."""
    ndim = len(map_shape) + 1
    axis = _checks.check_integer(np.ravel(np.array(channel_axis, object))[-1], "channel_axis", -ndim)
    if axis >= ndim:
        raise ValueError(f"channel_axis={channel_axis} is out of range for an image of {ndim} axes")
    return *map_shape[: axis % ndim], channel_count, *map_shape[axis % ndim :]
