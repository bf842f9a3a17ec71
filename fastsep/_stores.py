"""Array stores: memmaps, and Zarr, HDF5 and Dask arrays, which are read and written a region at a time.

None of those libraries is imported here: their arrays share `shape`, `dtype`, `chunks` and NumPy's slicing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host, get_namespace, is_cupy_array, is_ndarray
from fastsep._axes import AxisLayout
from fastsep._loading import load_module
from fastsep._regions import Region, choose_chunk_shape, get_whole_region
from fastsep._temporary_array import TemporaryArray
from fastsep._types import Array, Shape

_MAX_LOADED_SIZE = 1 << 23  # values of a store that is read whole
_MAX_OUTPUT_CHUNK_SIZE = 1 << 24  # values


def is_dask_array(value: object) -> bool:
    return type(value).__module__.startswith("dask.array")


def unwrap_xarray(value: Any) -> Any:
    return getattr(value, "data", value) if type(value).__module__.startswith("xarray") else value


def is_array_store(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value, np.memmap) and value.filename is not None
    return hasattr(value, "chunks") and hasattr(value, "dtype")


def is_large_store(value: Any) -> bool:
    """Whether it is a store that is read in chunks. The size of a Dask array may be NaN, which counts as large."""
    return is_array_store(value) and not math.prod(value.shape) <= _MAX_LOADED_SIZE


def is_external_store(value: object) -> bool:
    """Whether it is a store that has no address in memory, unlike a memmap."""
    return not isinstance(value, np.ndarray) and is_array_store(value)


def check_real_store(store: Any, name: str) -> Array:
    """As `as_real_array`, without reading or converting the store."""
    if np.isnan(store.shape).any():
        raise ValueError(f"{name} has chunks of unknown size; call its compute_chunk_sizes() first")
    _checks.as_real_array(np.broadcast_to(np.zeros((), store.dtype), store.shape), name)
    return store


def check_output_store(out: Any, shape: Shape, dtype: np.dtype | None = None) -> Any:
    """As `check_output`, for an array on any device or a store."""
    if not is_external_store(out):
        return _checks.check_output(out, shape, dtype, allow_gpu=True)
    if is_dask_array(out):
        raise TypeError("out must be a writeable array, and a Dask array is not; pass a Zarr or HDF5 array")
    placeholder = np.lib.stride_tricks.as_strided(np.zeros(1, out.dtype), out.shape, [0] * len(out.shape))
    _checks.check_output(placeholder, shape, dtype)
    return out


def is_overwritten_by(source: Any, out: Any) -> bool:
    """Whether writing to `out` may change an array, a store, or an input in the graph of a Dask array."""
    if is_dask_array(source):
        return any(is_overwritten_by(getattr(node, "value", node), out) for node in source.__dask_graph__().values())
    if is_ndarray(source) and is_ndarray(out):
        return _checks.arrays_overlap(source, out)
    return type(source) is type(out) and is_external_store(out) and bool(source == out)


def slice_region(store: Any, region: Region) -> Any:
    """The block of a store or an array, which is lazy for Dask. Beyond its edges the store is periodic."""
    for axis, (interval, length) in enumerate(zip(region, store.shape, strict=True)):
        if interval.start < 0 or interval.stop > length:
            period_starts = range(interval.start // length * length, interval.stop, length)
            parts = [
                slice(max(interval.start - start, 0), min(interval.stop - start, length)) for start in period_starts
            ]
            blocks = [slice_region(store, (*region[:axis], part, *region[axis + 1 :])) for part in parts]
            return np.concatenate(blocks, axis)
    return store[region]


def load_block(block: Any) -> Array:
    """A block in memory; that of a Dask array is computed on the current scheduler, and keeps its mask."""
    if isinstance(block, np.memmap):
        return np.asarray(block)
    return block.compute() if is_dask_array(block) else block


def load_image(store: Any, name: str = "image") -> Array:
    """A whole store in memory, with NaN where it is masked."""
    if is_external_store(store):
        size = math.prod(check_real_store(store, name).shape) * store.dtype.itemsize
        _checks.require_memory(size, f"loading {name}, of shape {store.shape},")
    return _checks.as_image_array(load_block(store[get_whole_region(store.shape)]), name)


def write_region(out: Any, region: Any, block: Any) -> None:
    """`out` is a store, or a NumPy or CuPy array; `block` may be on the host or on a GPU."""
    out[region] = get_namespace(out).asarray(block if is_cupy_array(out) else copy_gpu_array_to_host(block))


def get_store_working_dtype(store: Any) -> np.dtype:
    """As `get_working_dtype`, without reading: integers of more than 16 bits may exceed 2^24."""
    return np.result_type(np.float32, store.dtype) if store.dtype.itemsize <= 8 else np.dtype(np.float64)


def join_dask_blocks(blocks: Sequence[Any], regions: Sequence[Region]) -> Any:
    """One Dask array from those of a grid of regions, in C order, of its trailing axes."""
    grid = np.empty(len(blocks), object)
    for index, block in enumerate(blocks):  # NumPy would compute the blocks of a list
        grid[index] = block
    grid_shape = [len(set(intervals)) for intervals in zip(*regions, strict=True)]
    return load_module("dask.array").block(grid.reshape(grid_shape).tolist())


def spill_store(store: Any, name: str) -> Array:
    """A NumPy array that maps a temporary file, into which the store is copied one chunk at a time."""
    ndim = len(store.shape)
    if is_dask_array(store):
        regions = load_module("dask.array.core").slices_from_chunks(store.chunks)
    else:
        regions = split_output(store, AxisLayout(store.shape, (), None, tuple(range(ndim))), (1,) * ndim)
    spilled = TemporaryArray(store.shape, store.dtype, name)
    for region in regions:
        spilled[region] = load_block(store[region])
    return np.asarray(spilled)


def allocate_result(shape: Shape, dtype: np.dtype) -> Array:
    job = f"a result of shape {shape} (out= takes a memmap, or a Zarr or HDF5 array)"
    _checks.require_memory(math.prod(shape) * dtype.itemsize, job)
    return np.empty(shape, dtype)


def copy_to_store(source: Any, out: Any, axes: AxisLayout) -> Any:
    for region in split_output(out, axes, (1,) * len(axes.shape)):
        out[region] = source[region]
    return out


def split_output(out: Any, axes: AxisLayout, min_lengths: Shape, leading_size: int = 1) -> list[Region]:
    """Regions of the trailing `axes` of `out`, whose leading axis has `leading_size` entries.

    They hold whole chunks of `out` where they can, since a store rewrites a chunk for each partial write.
    """
    lengths = list(choose_chunk_shape(axes, max(_MAX_OUTPUT_CHUNK_SIZE // leading_size, 1), min_lengths))
    if stored_lengths := getattr(out, "shards", None) or getattr(out, "chunks", None):
        for axis, stored_length in enumerate(stored_lengths[-len(lengths) :]):
            if min_lengths[axis] <= stored_length <= 2 * lengths[axis] and lengths[axis] < axes.shape[axis]:
                lengths[axis] = max(lengths[axis] // stored_length, 1) * stored_length
    intervals = (
        [slice(start, min(start + chunk_length, length)) for start in range(0, length, chunk_length)]
        for length, chunk_length in zip(axes.shape, lengths, strict=True)
    )
    return list(itertools.product(*intervals))
