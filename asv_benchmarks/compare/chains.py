"""Fitting chains against NumPy with FFTs, and applying them against OpenCV and SciPy."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from scipy import fft, linalg, signal

import fastsep as fs
from fastsep.experiments.chains import (
    DilatedLayout,
    compare_supports,
    compute_atom_psnr,
    create_atoms,
    create_cosine_problem,
)

from .common import Row, create_speedup_row, format_duration, measure_seconds

_SUPPORTS = fs.dilated_supports(7, 5)


def run_numpy_als(y: np.ndarray, x: np.ndarray, supports: list[np.ndarray], sweep_count: int) -> float:
    """Algorithm 1 with prefix and suffix products, three real FFTs a kernel and Cholesky. Returns the error."""
    rng = np.random.default_rng(0)
    workers = -1 if y.size > 1 << 15 else 1
    forward_fft = partial(fft.rfft2, workers=workers)
    inverse_fft = partial(fft.irfft2, s=y.shape, workers=workers)
    tap_indices = [tuple((offsets % y.shape).T) for offsets in supports]
    lag_indices = [tuple(((offsets[:, None] - offsets) % y.shape).T) for offsets in supports]

    def transform_kernel(k: int, values: np.ndarray) -> np.ndarray:
        kernel = np.zeros(y.shape)
        kernel[tap_indices[k]] = values / np.linalg.norm(values)
        return forward_fft(kernel)

    y_spectrum = forward_fft(y)
    x_spectrum = forward_fft(x)
    spectra = [transform_kernel(k, rng.standard_normal(len(offsets))) for k, offsets in enumerate(supports)]
    for _ in range(sweep_count):
        prefix = x_spectrum
        suffixes = [1.0]
        for spectrum in spectra[:0:-1]:
            suffixes.append(suffixes[-1] * spectrum)
        for k, suffix in enumerate(reversed(suffixes)):
            others = prefix * suffix
            normal_matrix = inverse_fft(others.real**2 + others.imag**2)[lag_indices[k]]
            right_hand_side = inverse_fft(y_spectrum * others.conj())[tap_indices[k]]
            _, values, _ = linalg.lapack.dposv(normal_matrix, right_hand_side)
            spectra[k] = transform_kernel(k, values)
            prefix = prefix * spectra[k]
    return float(np.linalg.norm(y - np.linalg.norm(values) * inverse_fft(prefix)) / np.linalg.norm(y))


def _measure_cosines() -> Iterator[Row]:
    for frequency in (7, 1), (11, 13), (2, 5):
        problems = [create_cosine_problem(frequency, seed) for seed in range(5)]
        jobs = [partial(fs.fit_chain, problem.image, problem.code, supports=_SUPPORTS) for problem in problems]
        psnr = np.median([compute_atom_psnr(job(), problem.atom) for job, problem in zip(jobs, problems, strict=True)])
        duration = format_duration(measure_seconds(jobs[0]))
        yield Row(f"the cosine of frequency {frequency}, median of 5 seeds", f"{psnr:.1f} dB, {duration}")


def _measure_sweeps() -> Iterator[Row]:
    for side, sweep_count in (64, 200), (512, 20), (1024, 10):
        _, code, image = create_cosine_problem((2 * side // 64, 5 * side // 64), 0, side)
        job = partial(fs.fit_chain, image, code, supports=_SUPPORTS, restarts=1, tol=0, max_iter=sweep_count)
        peer_job = partial(run_numpy_als, image, code, _SUPPORTS, sweep_count)
        note = f"error {job().error:.4f}"
        peer_note = f"NumPy and FFT, error {peer_job():.4f}"
        yield create_speedup_row(
            f"one sweep at {side}x{side}, as 1/{sweep_count} of a whole fit",
            measure_seconds(job, 3) / sweep_count,
            measure_seconds(peer_job, 3) / sweep_count,
            note,
            peer_note,
        )


def _measure_convolution() -> Iterator[Row]:
    problem = create_cosine_problem((2, 5), 0)
    chain = fs.fit_chain(problem.image, problem.code, supports=_SUPPORTS).chain
    kernel = chain.to_dense().astype(np.float32)
    image = np.random.default_rng(0).random((2048, 2048), np.float32)
    seconds = measure_seconds(partial(chain.convolve, image), 9)
    peer_jobs = {
        "`cv2.filter2D`": partial(cv2.filter2D, image, -1, kernel, borderType=cv2.BORDER_REFLECT),
        "`fftconvolve`": partial(signal.fftconvolve, image, kernel, "same"),
    }
    for name, peer_job in peer_jobs.items():
        with fft.set_workers(-1):
            peer_seconds = measure_seconds(peer_job, 7)
        yield create_speedup_row("apply that chain, 113x113, to 2048x2048", seconds, peer_seconds, peer_note=name)


def _measure_supports() -> Iterator[Row]:
    for layout in DilatedLayout(5, 3), DilatedLayout(7, 5):
        for name, atom in create_atoms().items():
            dilated_psnr, chosen_psnr = compare_supports(atom, layout)
            yield Row(
                f"{name}, {layout.tap_count} taps",
                f"{chosen_psnr:.1f} dB, chosen",
                f"{dilated_psnr:.1f} dB, dilated",
                f"{chosen_psnr - dilated_psnr:+.1f} dB",
            )


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield from _measure_cosines()
    yield from _measure_sweeps()
    time.sleep(1)  # the NumPy version leaves BLAS's threads spinning on a core
    yield from _measure_convolution()
    yield from _measure_supports()
