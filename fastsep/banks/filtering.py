"""From the arguments of `convolve` and `correlate` to a back end's job, and from its maps to their result."""

from __future__ import annotations  # `base` imports this module

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import AxisLayout, ChannelAxis, resize_spatial_axes
from fastsep._stores import check_output_store
from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.shapes import divide_up
from fastsep.backends.device_scope import DeviceScope
from fastsep.backends.protocol import Backend, FilteringJob, create_full_job
from fastsep.banks.complex_filters import filter_complex
from fastsep.banks.unknown_pixels import mark_unknown_outputs, separate_unknown_pixels

if TYPE_CHECKING:
    from fastsep.banks.base import Bank

METHODS = ("auto", "direct", "fft")
_MODES = (*MODES, "valid")

type Stride = int | Sequence[int]


class FilteringOptions(NamedTuple):
    """The arguments as the user gave them."""

    mode: str
    stride: Stride
    method: str
    flip_filters: bool


def create_job(options: FilteringOptions, stack_shape: Shape, size: Shape) -> FilteringJob:
    _checks.check_choice(options.mode, "mode", _MODES)
    _checks.check_choice(options.method, "method", METHODS)
    job = create_full_job(stack_shape, options.mode, options.flip_filters, options.method)
    if options.mode == "valid":
        shape = tuple(length - taps + 1 for length, taps in zip(job.output_shape, size, strict=True))
        if min(shape) < 1:
            raise ValueError(
                f'mode="valid" needs an image of at least the filters\' size {size}, not {stack_shape[1:]}'
            )
        start = tuple((taps - options.flip_filters) // 2 for taps in size)
        job = job._replace(mode="constant", start=start, output_shape=shape)
    if type(options.stride) is not int or options.stride != 1:
        steps = _checks.check_integer_per_axis(options.stride, "stride", len(size))
        shape = tuple(map(divide_up, job.output_shape, steps, strict=True))
        # With one output along an axis the stride has no effect, and a huge one would size the buffers.
        stride = tuple(step if count > 1 else 1 for step, count in zip(steps, shape, strict=True))
        job = job._replace(stride=stride, output_shape=shape)
    return job


def get_result_dtype(bank: Bank, working_dtype: np.dtype) -> np.dtype:
    return np.result_type(working_dtype, np.complex64) if bank.dtype.kind == "c" else working_dtype


def check_maps_output(output: Any, shape: Shape, result_dtype: np.dtype) -> Array:
    if result_dtype.kind != "c":
        return check_output_store(output, shape)
    output_dtype = getattr(output, "dtype", result_dtype)
    if output_dtype.kind != "c":
        raise TypeError(f"out must hold complex numbers for complex filters, not {output_dtype}")
    return check_output_store(output, shape, output_dtype)


def _is_kernel_output(output: Array, dtype: np.dtype, layout: AxisLayout, backend: Backend) -> bool:
    is_packed = output.flags.carray if isinstance(output, np.ndarray) else output.flags.c_contiguous
    is_on_device = isinstance(output, backend.array_namespace.ndarray)
    return bool(is_on_device and is_packed and output.dtype == dtype and layout.is_in_stack_order)


def filter_image(
    bank: Bank, image: Any, out: Any, channel_axis: ChannelAxis, options: FilteringOptions, scope: DeviceScope
) -> Array:
    backend = scope.backend
    image = _checks.as_image_array(scope.import_array(image), "image", allow_gpu=True)
    axes = bank.read_image_axes(image.shape, channel_axis)
    job = create_job(options, axes.maps.stack_shape, bank.size)
    layout = resize_spatial_axes(axes.maps, job.output_shape)
    dtype = _checks.get_working_dtype(image)
    is_complex = bank.dtype.kind == "c"
    result_dtype = get_result_dtype(bank, dtype)
    result_shape = (len(bank), *layout.shape)
    output = None if out is None else check_maps_output(scope.import_output(out), result_shape, result_dtype)
    writes_directly = output is not None and _is_kernel_output(output, result_dtype, layout, backend)
    if is_complex or not writes_directly:
        result_bytes = (is_complex + (not writes_directly)) * math.prod(result_shape) * result_dtype.itemsize
        backend.require_memory(result_bytes + image.size * dtype.itemsize, f"a result of shape {result_shape}")
    plan = bank.operator_tree.plan_filtering(job, dtype, backend)

    stack = axes.group_channels(axes.image.to_stack(backend.to_device(image)))
    stack, is_unknown = separate_unknown_pixels(stack, backend)
    if output is not None and writes_directly:
        maps = output.reshape(len(bank), *layout.stack_shape)
        if _checks.arrays_overlap(image, output):
            stack = stack.copy()
    else:
        maps = backend.array_namespace.empty((len(bank), *layout.stack_shape), result_dtype)
    if is_complex:
        filter_complex(plan, stack, maps, job, backend)
    else:
        plan.run(stack, maps)
    if is_unknown is not None:
        mark_unknown_outputs(maps, is_unknown, bank.to_dense(), bank.n_channels, job, backend)

    if output is None:
        return scope.export_array(layout.from_stack(maps))
    if not writes_directly:
        scope.store_array(layout.from_stack(maps), output)
    result: Array = out
    return result
