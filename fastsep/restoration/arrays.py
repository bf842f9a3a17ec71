"""The arrays that restoration accepts and returns: NumPy, masked, Dask and xarray."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep._stores import (
    check_output_store,
    check_real_store,
    copy_to_store,
    is_external_store,
    is_large_store,
    spill_store,
    unwrap_xarray,
)
from fastsep._stores import is_dask_array as is_dask_array
from fastsep._temporary_array import TemporaryArray
from fastsep._types import Array, Shape
from fastsep.backends.common.workers import limit_workers
from fastsep.restoration.chunks.job import Job, run_in_memory


class InputImage(NamedTuple):
    """NumPy or Dask arrays of one shape."""

    data: Any
    masks: tuple[Any, ...]  # non-zero at unknown pixels; that of a masked array comes first


def as_lazy_array(value: Any, name: str) -> Any:
    """An array of real numbers. A Dask array, also inside an xarray, is not computed."""
    value = unwrap_xarray(value)
    if is_dask_array(value):
        return check_real_store(value, name)
    if is_external_store(value) and is_large_store(value):  # a job indexes and transposes its arrays as NumPy's
        return spill_store(check_real_store(value, name), name)
    return _checks.as_real_array(value, name)


def read_input(image: Any, name: str = "image") -> InputImage:
    """Split a masked array into its data and mask, without reading either."""
    image = unwrap_xarray(image)
    if isinstance(image, list | tuple) and any(np.ma.isMaskedArray(item) for item in image):
        image = np.ma.stack(image)
    if np.ma.isMaskedArray(image):
        return InputImage(_checks.as_real_array(image.data, name), (np.broadcast_to(image.mask, image.shape),))
    image = as_lazy_array(image, name)
    if is_dask_array(image) and np.ma.isMaskedArray(image._meta):
        with LoadingGuard():
            import dask.array as da

        return InputImage(da.ma.getdata(image), (da.ma.getmaskarray(image),))
    return InputImage(image, ())


def read_float_image(image: Any, name: str) -> Array:
    """The image in memory. It is converted to floats with NaN only if it has masked pixels."""
    data, masks = read_input(image, name)
    data = np.asarray(data)
    if masks and (mask := np.asarray(masks[0])).any():
        data = np.where(mask, np.nan, data)
    if data.dtype.kind == "f" and np.isinf([np.fmin.reduce(data, None), np.fmax.reduce(data, None)]).any():
        raise ValueError(f"{name} holds infinity; mark unknown pixels with NaN or a mask")
    return data


def copy_mask(image: Any, source: InputImage, result: Any) -> Any:
    """The result as a masked array, if the image is one."""
    if not source.masks:
        return result
    if is_dask_array(result):
        with LoadingGuard():
            import dask.array as da

        return da.ma.masked_array(result, source.masks[0])
    if np.ma.isMaskedArray(result):
        result.mask = source.masks[0]
        return result
    fill_value = getattr(image, "fill_value", None) if result.dtype == source.data.dtype else None
    return np.ma.masked_array(result, source.masks[0].copy(), fill_value=fill_value)


def get_result_dtype(image: Any, out: Array | None, result_shape: Shape | None = None) -> np.dtype:
    """The image's dtype, or that of `out`, which may also hold floats."""
    if out is not None:
        if is_dask_array(image):
            raise TypeError("out does not work with a Dask array; call the result's store(out)")
        (check_output_store if is_external_store(out) else _checks.check_output)(
            out, result_shape or image.shape, image.dtype
        )
    return (image if out is None else out).dtype.newbyteorder("=")


def run_job(job: Job, source: InputImage, out: Array | None, workers: int | None) -> Any:
    """Run a job in memory, or build its graph if the image is a Dask array."""
    arrays = [source.data, *source.masks]
    output_axes = job.layout.output_layout.axes
    shape = output_axes.shape
    with limit_workers(workers):
        if is_dask_array(source.data):
            with LoadingGuard():
                from fastsep.restoration.chunks.dask_graph import build_graph

            return build_graph(job, arrays, workers or 1)  # Dask's own tasks occupy the cores
        if is_external_store(out):  # threads cannot write to one of its chunks concurrently
            temporary = TemporaryArray(shape, job.dtype, "the result")
            run_in_memory(job, arrays, np.asarray(temporary))
            return copy_to_store(temporary, out, output_axes)
        if out is not None and not any(_checks.arrays_overlap(out, array) for array in arrays):
            run_in_memory(job, arrays, out)
            return out
        description = f"a result of shape {shape} (out= takes a memmap of another file)"
        _checks.require_memory(math.prod(shape) * job.dtype.itemsize, description)
        result = np.empty(shape, job.dtype)
        run_in_memory(job, arrays, result)
    if out is None:
        return result
    out[...] = result
    return out
