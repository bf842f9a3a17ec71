"""A job on Dask arrays. Its tasks are the chunks of `ChunkLayout`, so the result equals the one in memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.workers import limit_workers
from fastsep.restoration.chunks.job import Job
from fastsep.restoration.chunks.layout import ChunkLayout


def _compute_statistics(job: Job, workers: int, chunk_index: Shape, *blocks: Array) -> Any:
    with limit_workers(workers):
        return job.compute_statistics(job.layout.get_chunk(chunk_index), *map(np.ascontiguousarray, blocks))


def _merge_statistics(job: Job, workers: int, chunk_statistics: Sequence[Any]) -> Any:
    with limit_workers(workers):
        return job.merge_statistics(chunk_statistics)


def _restore_chunk(job: Job, workers: int, *blocks: Array, statistics: Any, block_id: Shape) -> Array:
    chunk = job.layout.get_chunk(block_id)
    with limit_workers(workers):
        restored = job.restore_chunk(chunk, statistics, *map(np.ascontiguousarray, blocks))
    return restored[job.layout.output_layout.get_chunk(block_id).core_in_extent]


def _get_chunk_sizes(layout: ChunkLayout) -> tuple[Shape, ...]:
    return tuple(tuple(np.diff(boundaries).tolist()) for boundaries in layout.boundaries)


def build_graph(job: Job, arrays: Sequence[Any], workers: int) -> Any:
    """The lazy result, with the chunks of the first array, scaled as the result is."""
    layout = job.layout
    stack_order = layout.axes.stack_order
    chunk_sizes = _get_chunk_sizes(layout)
    stacks = [da.asarray(array).transpose(stack_order).reshape(layout.shape).rechunk(chunk_sizes) for array in arrays]

    statistics = None
    if not job.is_local:
        cores = [stack.to_delayed() for stack in stacks]
        compute_statistics = dask.delayed(partial(_compute_statistics, job, workers))
        tasks = [compute_statistics(index, *(core[index] for core in cores)) for index in layout.chunk_indices]
        statistics = dask.delayed(partial(_merge_statistics, job, workers))(tasks)

    halo_widths = {axis: layout.get_halo_width(axis) for axis in range(len(layout.shape))}
    extents = [da.overlap.overlap(stack, halo_widths, "none", allow_rechunk=False) for stack in stacks]
    meta = np.empty((0,) * len(layout.shape), job.dtype)
    restore_chunk = partial(_restore_chunk, job, workers)
    output_sizes = _get_chunk_sizes(layout.output_layout)
    result = da.map_blocks(restore_chunk, *extents, statistics=statistics, chunks=output_sizes, meta=meta)
    output_shape = layout.output_layout.axes.shape
    result = result.reshape([output_shape[axis] for axis in stack_order]).transpose(np.argsort(stack_order).tolist())
    factors = np.floor_divide(output_shape, layout.axes.shape)
    return result.rechunk(
        tuple(tuple(np.multiply(*pair).tolist()) for pair in zip(arrays[0].chunks, factors, strict=True))
    )
