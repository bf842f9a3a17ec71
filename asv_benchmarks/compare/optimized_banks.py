"""Classical banks through `optimize_bank`, against the fastest exact peer. All run on one thread, by CPU time."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from scipy import fft, signal

import fastsep as fs
from fastsep.experiments.filter_banks import create_airy_psf, create_gabor_filters, create_leung_malik_filters

from .common import Row, create_speedup_row, format_duration

_IMAGE_SHAPE = (1024, 1024)


def _measure_interleaved_jobs(jobs: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """The least time of each job. They take turns, so that a busy period affects all of them."""
    seconds = dict.fromkeys(jobs, math.inf)
    for _ in range(round_count):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            seconds[name] = min(seconds[name], time.process_time() - start)
    return seconds


def _create_peer_jobs(image: np.ndarray, filters: np.ndarray, out: np.ndarray) -> dict[str, Callable[[], object]]:
    margin = filters.shape[1] // 2
    fft_shape = [fft.next_fast_len(length + 2 * margin, real=True) for length in image.shape]
    spectra = fft.rfft2(filters, fft_shape)
    kept = tuple(slice(2 * margin, 2 * margin + length) for length in image.shape)

    def run_opencv() -> None:
        for taps, output in zip(filters, out, strict=True):
            cv2.filter2D(image, -1, taps, output, borderType=cv2.BORDER_REFLECT)

    def run_cached_fft() -> None:
        image_spectrum = fft.rfft2(np.pad(image, margin, "symmetric"), fft_shape)
        for spectrum, output in zip(spectra, out, strict=True):
            output[...] = fft.irfft2(image_spectrum * spectrum, fft_shape, overwrite_x=True)[kept]

    def run_overlap_add() -> None:
        padded = np.pad(image, margin, "symmetric")
        for taps, output in zip(filters, out, strict=True):
            output[...] = signal.oaconvolve(padded, taps, "valid")

    return {"`cv2.filter2D`": run_opencv, "SciPy's FFT": run_cached_fft, "`oaconvolve`": run_overlap_add}


def measure_rows(data_directory: Path) -> Iterator[Row]:
    gabor = create_gabor_filters()
    jobs = {
        "48 Leung-Malik filters of 49x49": create_leung_malik_filters(),
        "48 Gabor parts of 49x49": np.concatenate([gabor.real, gabor.imag]),
        "an Airy PSF of 127x127": create_airy_psf()[None],
    }
    image = np.random.default_rng(0).random(_IMAGE_SHAPE, np.float32)
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    for name, filters in jobs.items():
        bank = fs.DenseBank(filters.astype(np.float32))
        optimized = fs.optimize_bank(bank, tol=0.02)
        out = np.zeros((len(bank), *_IMAGE_SHAPE), np.float32)
        peer_jobs = _create_peer_jobs(image, bank.filters, out)
        own_jobs = {
            "exact": partial(bank.convolve, image, out=out, workers=1),
            "optimized": partial(optimized.convolve, image, out=out, workers=1),
        }
        seconds = _measure_interleaved_jobs({**own_jobs, **peer_jobs}, 5 if len(bank) > 1 else 25)
        seconds |= _measure_interleaved_jobs({"search": partial(fs.optimize_bank, bank, tol=0.02)}, 1)
        peer_name = min(peer_jobs, key=seconds.__getitem__)
        note = f"exact {format_duration(seconds['exact'])}, search {format_duration(seconds['search'])}"
        yield create_speedup_row(name, seconds["optimized"], seconds[peer_name], note, peer_name)
    cv2.setNumThreads(thread_count)
