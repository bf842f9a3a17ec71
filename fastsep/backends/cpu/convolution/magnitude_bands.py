"""Keeps the rounding errors of large values away from distant outputs.

A transform spreads an error of about `eps` times its largest values over its whole block. So a source whose
local peaks span a wide range is split into bands of magnitude, which are correlated one at a time.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.cpu.runtime.buffers import as_kernel_input
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, make_zeros, reduce_max, take_magnitude
from fastsep.backends.cpu.runtime.simd_memory import load_masked, load_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

# By item size, the largest value of a band over its smallest local peak. Later bands are transformed in float64.
_FIRST_BAND_RATIOS = {4: 2.0**10, 8: 2.0**16}
_LATER_BAND_RATIOS = {4: 2.0**24, 8: 2.0**12}
_MIN_CELL_SHAPE = (4, 8, 32)  # so that the peak of a cell is not small by chance
_VALUES_PER_TASK = 1 << 15


class PeakRange(NamedTuple):
    """Of the largest magnitudes in cells of about the filters' size. Cells of zeros are omitted."""

    lowest: float
    highest: float


@compile_kernel
def _find_cell_peaks(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    source: Array,
    shape: Any,
    cell_counts: Any,
    cells_per_task: int,
    peaks: Array,
) -> None:
    lane_count = count_lanes(source)
    for task_index in claim_tasks(queue):
        for cell_index in range(task_index * cells_per_task, min((task_index + 1) * cells_per_task, len(peaks))):
            row_index, cell_x = divmod(cell_index, cell_counts[2])
            plane_index, cell_y = divmod(row_index, cell_counts[1])
            volume_index, cell_z = divmod(plane_index, cell_counts[0])
            left = cell_x * shape[2] // cell_counts[2]
            width = (cell_x + 1) * shape[2] // cell_counts[2] - left
            peak = make_zeros(source, 1)
            for z in range(cell_z * shape[0] // cell_counts[0], (cell_z + 1) * shape[0] // cell_counts[0]):
                for y in range(cell_y * shape[1] // cell_counts[1], (cell_y + 1) * shape[1] // cell_counts[1]):
                    offset = ((volume_index * shape[0] + z) * shape[1] + y) * shape[2] + left
                    if width < lane_count:
                        peak = max(peak, take_magnitude(load_masked(source, offset, 0, width), False))
                        continue
                    # The last register overlaps the previous one, which does not change a maximum.
                    row_peak = take_magnitude(load_vector(source, offset + width - lane_count), False)
                    for x in range(0, width - lane_count, lane_count):
                        row_peak = max(row_peak, take_magnitude(load_vector(source, offset + x), False))
                    peak = max(peak, row_peak)
            peaks[cell_index] = reduce_max(peak)


def measure_peak_range(source: Array, shape: Shape, size: Shape) -> PeakRange:
    """For a finite `source` that holds volumes of this `shape`."""
    cell_counts = tuple(
        max(length // max(taps, min_length), 1)
        for length, taps, min_length in zip(shape, size, _MIN_CELL_SHAPE, strict=True)
    )
    peaks = np.empty(source.size // math.prod(shape) * math.prod(cell_counts), source.dtype)
    cells_per_task = max(_VALUES_PER_TASK * len(peaks) // source.size, 1)
    arguments = (as_kernel_input(source, source.dtype), shape, cell_counts, cells_per_task, peaks)
    task_count = math.ceil(len(peaks) / cells_per_task)
    run_kernel(_find_cell_peaks, task_count, 8 * source.size, ScratchSize(source.dtype), *arguments)
    highest = float(peaks.max())
    return PeakRange(float(peaks.min(where=peaks > 0, initial=highest)), highest)


def list_band_limits(source: Array, peaks: PeakRange) -> list[float]:
    """The largest magnitude of each band that holds a value, in ascending order."""
    limits = [min(peaks.lowest * _FIRST_BAND_RATIOS[source.itemsize], peaks.highest)]
    magnitudes = source
    while limits[-1] < peaks.highest:
        magnitudes = np.abs(magnitudes)
        magnitudes = magnitudes[magnitudes > limits[-1]]
        limits.append(min(float(magnitudes.min()) * _LATER_BAND_RATIOS[source.itemsize], peaks.highest))
    return limits


def split_bands(source: Array, limits: list[float]) -> Iterator[Array]:
    """Arrays that add up to `source`, one for each of the `limits`."""
    for limit in limits:
        band = np.where(np.abs(source) <= limit, source, 0)
        source = source - band
        yield band
