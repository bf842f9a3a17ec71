"""Exact convolution against the fastest of OpenCV and SciPy, and with a stride against PyTorch."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft, ndimage, signal

import fastsep as fs
from fastsep.backends.common.workers import limit_workers

from . import limits
from .common import Row, create_speedup_row, format_speedup
from .operators import convolve_with_opencv

_MAX_NDIMAGE_TAPS = 30  # beyond this it is far slower than the other peers
_MAX_OUTPUT_COUNT = 1 << 27


class Cell(NamedTuple):
    filter_count: int
    size: tuple[int, ...]
    shape: tuple[int, ...]


def list_cells() -> list[Cell]:
    images = itertools.product([256, 1024, 4096], [3, 7, 15, 31, 63, 127, 255], [1, 8, 64])
    volumes = itertools.product([128], [3, 7, 15, 31], [1, 8])
    cells = [
        Cell(filter_count, (taps,) * ndim, (length,) * ndim)
        for ndim, grid in [(2, images), (3, volumes)]
        for length, taps, filter_count in grid
    ]
    return [cell for cell in cells if cell.filter_count * math.prod(cell.shape) <= _MAX_OUTPUT_COUNT]


def _measure_best_seconds(job: Callable[[], object], workers: int) -> float:
    """The minimum of at least two runs: of CPU time for one worker, or else of wall time."""
    clock = time.process_time if workers == 1 else time.perf_counter
    durations: list[float] = []
    while len(durations) < 2 or (sum(durations[1:]) < 0.1 and len(durations) < 50):
        start = clock()
        job()
        durations.append(clock() - start)
    return min(durations)


def _measure_cached_fft(image: np.ndarray, filters: np.ndarray, out: np.ndarray, workers: int) -> float:
    """One transform of the image and one inverse for each filter, on the smallest fast grid that avoids aliasing."""
    size = filters.shape[1:]
    grid = [fft.next_fast_len(length + taps // 2, True) for length, taps in zip(image.shape, size, strict=True)]
    window = tuple(slice(taps // 2, taps // 2 + length) for length, taps in zip(image.shape, size, strict=True))
    filter_spectra = [fft.rfftn(taps, grid) for taps in filters]

    def convolve_all() -> None:
        spectrum = fft.rfftn(image, grid, workers=workers)
        for filter_spectrum, response in zip(filter_spectra, out, strict=True):
            response[...] = fft.irfftn(spectrum * filter_spectrum, grid, overwrite_x=True, workers=workers)[window]

    return _measure_best_seconds(convolve_all, workers)


def measure_cell(cell: Cell, workers: int) -> tuple[float, dict[str, float]]:
    """The seconds of fastsep and of each peer, with zeros outside the image, into an existing array.

    A peer that shares no work between filters is timed with one. Only if that could win does it run them all.
    """
    rng = np.random.default_rng(0)
    image = rng.random(cell.shape, np.float32)
    filters = rng.standard_normal((cell.filter_count, *cell.size), np.float32)
    out = np.ones((cell.filter_count, *cell.shape), np.float32)
    bank = fs.DenseBank(filters)
    cv2.setNumThreads(workers)
    jobs: dict[str, Callable[[int], object]] = {}
    if image.ndim == 2:
        jobs["`cv2.filter2D`"] = lambda k: cv2.filter2D(image, -1, filters[k], out[k], borderType=cv2.BORDER_CONSTANT)
    if filters[0].size <= _MAX_NDIMAGE_TAPS:
        jobs["`ndimage.convolve`"] = lambda k: ndimage.convolve(image, filters[k], out[k], "constant")
    jobs["`oaconvolve`"] = lambda k: signal.oaconvolve(image, filters[k], "same")
    peers = {"cached `scipy.fft`": _measure_cached_fft(image, filters, out, workers)}
    with fft.set_workers(workers):
        for name, job in jobs.items():
            seconds = len(filters) * _measure_best_seconds(partial(job, 0), workers)
            if len(filters) > 1 and (seconds < min(peers.values()) or image.ndim == 1):
                seconds = _measure_best_seconds(lambda job=job: [job(k) for k in range(len(filters))], workers)
            peers[name] = seconds
    return _measure_best_seconds(lambda: bank.convolve(image, "constant", out, workers=workers), workers), peers


def _describe_cell(cell: Cell) -> str:
    return f"{cell.filter_count} of {'x'.join(map(str, cell.size))} on {'x'.join(map(str, cell.shape))}"


def measure_rows(data_directory: Path, workers: int = 1) -> Iterator[Row]:
    speedups = []
    for cell in list_cells():
        seconds, peers = measure_cell(cell, workers)
        peer = min(peers, key=peers.__getitem__)
        speedups.append(peers[peer] / seconds)
        yield create_speedup_row(_describe_cell(cell), seconds, peers[peer], peer_note=peer)
    yield Row("the geometric mean", "", "", format_speedup(math.exp(np.mean(np.log(speedups)))))
    cell = Cell(6, (3000,), (10**6,))
    seconds, peers = measure_cell(cell, workers)
    yield create_speedup_row(_describe_cell(cell), seconds, peers["`oaconvolve`"], peer_note="`oaconvolve`")


def measure_strided_rows(data_directory: Path) -> Iterator[Row]:
    """A network's first layer against PyTorch in both memory formats, into new arrays, on one thread."""
    import torch

    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    filters = rng.standard_normal((64, 3, 7, 7), np.float32)
    bank = fs.DenseBank(filters, multichannel=True)
    for image_count, side in (1, 224), (16, 224), (1, 1024):
        images = rng.random((image_count, 3, side, side), np.float32)
        seconds = _measure_best_seconds(
            partial(bank.correlate, images, "constant", stride=2, channel_axis=(0, 1), workers=1), 1
        )
        for memory_format in torch.contiguous_format, torch.channels_last:
            tensors = [torch.from_numpy(array).contiguous(memory_format=memory_format) for array in (images, filters)]
            peer_seconds = _measure_best_seconds(partial(torch.nn.functional.conv2d, *tensors, stride=2, padding=3), 1)
            job = f"64 of 3x7x7 at stride 2 on {image_count} of {side}x{side}"
            yield create_speedup_row(job, seconds, peer_seconds, peer_note=f"`conv2d`, `{memory_format}`")


def measure_separable_rows(data_directory: Path) -> Iterator[Row]:
    """On one thread, beside the time that the multiply-adds alone would take at the processor's peak."""
    cv2.setNumThreads(1)
    rng = np.random.default_rng(0)
    bank = fs.SeparableBank(rng.random((30, 11), np.float32), rng.random((30, 14), np.float32))
    for shape in (500, 610), (2048, 2048):
        image = rng.random(shape, np.float32)
        out = np.ones((len(bank), *shape), np.float32)
        seconds = _measure_best_seconds(partial(bank.convolve, image, out=out, workers=1), 1)
        peer_seconds = _measure_best_seconds(partial(convolve_with_opencv, image, bank, out), 1)
        with limit_workers(1):
            peak_fraction = out.size * sum(bank.size) / seconds / limits.measure_multiply_add_peak.__wrapped__()
        job = f"30 separable of 11x14 on {shape[0]}x{shape[1]}"
        yield create_speedup_row(job, seconds, peer_seconds, f"{peak_fraction:.0%} of the peak", "`cv2.sepFilter2D`")
