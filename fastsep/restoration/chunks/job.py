"""Restoring an array chunk by chunk, so that memory follows the size of a chunk.

A first pass computes statistics of every chunk. Their merge holds what applies to the whole array,
such as the noise level. A second pass restores each chunk with its halo.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout


class Job(Protocol):
    """Its methods get a block of the image, followed by a block of each mask of unknown pixels."""

    @property
    def layout(self) -> ChunkLayout: ...

    @property
    def dtype(self) -> np.dtype:
        """Of the result."""

    @property
    def is_local(self) -> bool:
        """Whether the result is independent of other chunks' statistics, so that Dask needs no first pass."""

    def compute_statistics(self, chunk: Chunk, *blocks: Array) -> Any:
        """Validate and summarise the core of a chunk."""

    def merge_statistics(self, chunk_statistics: Sequence[Any]) -> Any: ...

    def restore_chunk(self, chunk: Chunk, statistics: Any, *blocks: Array) -> Array:
        """The result for a chunk's core and halo. A local job may get None for `statistics`."""


def run_in_memory(job: Job, arrays: Sequence[Array], out: Array) -> None:
    """Fill `out`, which shares no memory with the arrays."""
    layout = job.layout
    output_layout = layout.output_layout
    chunk_indices = layout.chunk_indices
    chunks = [layout.get_chunk(chunk_index) for chunk_index in chunk_indices]

    def compute_statistics(index: int) -> Any:
        chunk = chunks[index]
        return job.compute_statistics(chunk, *(layout.read_region(array, chunk.core) for array in arrays))

    def restore_chunk(index: int) -> None:
        chunk = chunks[index]
        restored = job.restore_chunk(chunk, statistics, *(layout.read_region(array, chunk.extent) for array in arrays))
        output_chunk = output_layout.get_chunk(chunk_indices[index])
        output_layout.write_region(out, output_chunk.core, restored[output_chunk.core_in_extent])

    statistics = job.merge_statistics(map_parallel(compute_statistics, len(chunks)))
    map_parallel(restore_chunk, len(chunks))
