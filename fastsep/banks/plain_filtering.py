"""A shortcut for `convolve` and `correlate` of arrays that the CPU's kernels take as they are.

Reading the arguments of a call takes longer than a small filter does on 256 x 256 pixels, so the result is cached.
"""

from __future__ import annotations  # `base` imports this module

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import ChannelAxis, resize_spatial_axes
from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.backends.protocol import PlannedFiltering
from fastsep.banks.filtering import FilteringOptions, create_job

if TYPE_CHECKING:
    from fastsep.banks.base import Bank


class PlainCall(NamedTuple):
    plan: PlannedFiltering
    stack_shape: Shape  # with the channels of the filters
    maps_shape: Shape  # as the plan takes them
    result_shape: Shape


def _prepare_call(bank: Bank, image: Array, channel_axis: ChannelAxis, options: FilteringOptions) -> PlainCall | None:
    if image.dtype not in (np.float32, np.float64) or not image.size or bank.dtype.kind == "c":
        return None
    axes = bank.read_image_axes(image.shape, channel_axis)
    if not axes.image.is_in_stack_order:
        return None
    job = create_job(options, axes.maps.stack_shape, bank.size)
    layout = resize_spatial_axes(axes.maps, job.output_shape)
    return PlainCall(
        plan=bank.operator_tree.plan_filtering(job, image.dtype, get_backend()),
        stack_shape=axes.group_channels(axes.image.to_stack(image)).shape,
        maps_shape=(len(bank), *layout.stack_shape),
        result_shape=(len(bank), *layout.shape),
    )


def filter_plain_array(
    bank: Bank, image: Any, out: Any, channel_axis: ChannelAxis, options: FilteringOptions
) -> Array | None:
    """As `filter_image`, or None if the call needs that function: for a conversion, for NaN, or to refuse it."""
    # Only exact types make a safe key: a list has no hash, and the invalid 1.0 equals 1.
    has_plain_options = type(options.stride) is int and type(options.mode) is type(options.method) is str
    has_plain_axis = channel_axis is None or type(channel_axis) is int
    if not (has_plain_options and has_plain_axis and type(image) is np.ndarray and image.flags.c_contiguous):
        return None
    key = (image.shape, image.dtype, channel_axis, options)
    call = bank.plain_calls.get_or_create(key, lambda: _prepare_call(bank, image, channel_axis, options))
    if call is None:
        return None
    owns_output = out is None
    if out is None:
        byte_count = math.prod(call.result_shape) * image.itemsize
        _checks.require_memory(byte_count, f"a result of shape {call.result_shape}")
        out = np.empty(call.result_shape, image.dtype)
    elif (
        type(out) is not np.ndarray
        or out.shape != call.result_shape
        or out.dtype != image.dtype
        or not out.flags.carray
        or _checks.arrays_overlap(image, out)
    ):
        return None
    stack = image.reshape(call.stack_shape)
    maps = out.reshape(call.maps_shape)
    # A plan that checks while it runs has overwritten the maps by the time that it finds infinity.
    if call.plan.checks_finite and owns_output:
        return out if call.plan.run(stack, maps) else None
    if not get_backend().is_finite(image):
        return None
    call.plan.run(stack, maps)
    return out
