"""The subdomains of a chunked solve: the chunks, and boxes around the faces, edges and corners where they meet."""

import itertools
from typing import NamedTuple

import numpy as np

from fastsep._axes import MAX_COLOR_CHANNELS, AxisLayout
from fastsep._regions import Region, choose_chunk_shape, compute_margins, split_axis
from fastsep._types import Array, Shape

# In margins, each of which is half a filter:
_RING_WIDTH = 2  # it holds every code whose atom overlaps a free one
_SEAM_RADIUS = 3  # of the free codes on each side of a seam; they overlap the free codes of the chunks
_MIN_CHUNK_LENGTH = 4 * (_SEAM_RADIUS + _RING_WIDTH)  # a chunk of half this length still separates its seams


class Subdomain(NamedTuple):
    """The codes in `free` are unknowns. Those in the ring between it and `region` may only be corrected."""

    region: Region
    free: Region


class _Interval(NamedTuple):
    region: slice
    free: slice


def get_image_indices(axes: AxisLayout, region: Region) -> Array:
    """For each image in the stack of a region, its index in the whole stack."""
    indices = np.zeros(1, np.int64)
    for axis in axes.stack_axes:
        indices = np.add.outer(indices * axes.shape[axis], np.arange(region[axis].start, region[axis].stop)).ravel()
    return indices


class ChunkLayout:
    """Regions are those of the maps. Each code belongs to one of `chunks`."""

    def __init__(self, axes: AxisLayout, filter_size: Shape, max_chunk_size: int, is_periodic: bool) -> None:
        self._shape = axes.shape
        self._is_periodic = is_periodic
        self._margins = compute_margins(filter_size, axes)
        min_lengths = [_MIN_CHUNK_LENGTH * margin for margin in self._margins]
        for axis in axes.stack_axes:  # colours lie side by side in a store
            min_lengths[axis] = axes.shape[axis] if axes.shape[axis] <= MAX_COLOR_CHANNELS else 1
        chunk_shape = choose_chunk_shape(axes, max_chunk_size, tuple(min_lengths))
        self._chunk_intervals = list(map(split_axis, axes.shape, chunk_shape, strict=True))
        self.chunks: list[Region] = list(itertools.product(*self._chunk_intervals))

    def _list_seam_positions(self, axis: int) -> list[int]:
        intervals = self._chunk_intervals[axis]
        if len(intervals) == 1 or self._margins[axis] == 0:
            return []
        return [interval.start for interval in intervals[0 if self._is_periodic else 1 :]]

    def _list_core_intervals(self, axis: int) -> list[_Interval]:
        seam_positions = set(self._list_seam_positions(axis))
        ring_width = _RING_WIDTH * self._margins[axis]
        intervals = []
        for core in self._chunk_intervals[axis]:
            start = core.start + ring_width * (core.start in seam_positions)
            stop = core.stop - ring_width * (core.stop % self._shape[axis] in seam_positions)
            intervals.append(_Interval(core, slice(start, stop)))
        return intervals

    def _list_seam_intervals(self, axis: int) -> list[_Interval]:
        free_radius = _SEAM_RADIUS * self._margins[axis]
        radius = free_radius + _RING_WIDTH * self._margins[axis]
        return [
            _Interval(
                slice(position - radius, position + radius), slice(position - free_radius, position + free_radius)
            )
            for position in self._list_seam_positions(axis)
        ]

    def list_phases(self) -> list[list[Subdomain]]:
        """The chunks, then the faces across each axis, the edges and the corners.

        The regions of a phase are disjoint, and no two of its free atoms in different subdomains overlap, so they
        can be solved concurrently. Every code is free in some phase.
        """
        phases = []
        for is_seam_by_axis in sorted(itertools.product([False, True], repeat=len(self._shape)), key=sum):
            intervals = [
                self._list_seam_intervals(axis) if is_seam else self._list_core_intervals(axis)
                for axis, is_seam in enumerate(is_seam_by_axis)
            ]
            if all(intervals):
                phases.append([Subdomain(*zip(*box, strict=True)) for box in itertools.product(*intervals)])
        return phases

    def find_chunk_indices(self, region: Region) -> list[int]:
        """The chunks that intersect a region, which may wrap around."""
        indices = [0]
        for interval, chunk_intervals, length in zip(region, self._chunk_intervals, self._shape, strict=True):
            axis_indices = [
                index
                for index, chunk in enumerate(chunk_intervals)
                if (chunk.start - interval.start) % length < interval.stop - interval.start
                or (interval.start - chunk.start) % length < chunk.stop - chunk.start
            ]
            indices = [outer * len(chunk_intervals) + inner for outer in indices for inner in axis_indices]
        return indices
