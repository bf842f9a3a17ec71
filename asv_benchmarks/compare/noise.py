"""Blind denoising of photon and correlated noise, against BM3D with the true model, by CPU time on one thread.

It needs `pip install bm3d`, whose licence is non-commercial.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import fft
from skimage.metrics import peak_signal_noise_ratio

import fastsep as fs
from fastsep.io.images import read_grey

from .common import Row, create_speedup_row, measure_cpu_seconds

_IMAGE_NAMES = ("set12/01", "set12/02", "thesis/barbara", "thesis/boats")
_LENGTH = 256  # of the central crop
_VERTICAL = fft.fftfreq(_LENGTH)[:, None]
_HORIZONTAL = fft.fftfreq(_LENGTH)


class _Case(NamedTuple):
    noisy: np.ndarray
    noise: fs.Noise
    run_peer: Callable[[], np.ndarray]


def _run_bm3d(image: np.ndarray, sigma_or_spectrum: float | np.ndarray) -> np.ndarray:
    import bm3d

    np.trapz = np.trapezoid  # noqa: NPY201 (BM3D calls it for correlated noise)
    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    return bm3d.bm3d(image, sigma_or_spectrum, profile)


def _add_photon_noise(peak: float, clean: np.ndarray, rng: np.random.Generator) -> _Case:
    """With a read noise of half a photon. The peer runs between the Anscombe transform and its unbiased inverse."""
    counts = rng.poisson(peak * clean) + rng.normal(0, 0.5, clean.shape)

    def run_peer() -> np.ndarray:
        scale = 2 * np.sqrt(peak + 5 / 8)
        root = scale * _run_bm3d(2 * np.sqrt(np.maximum(counts + 5 / 8, 0)) / scale, 1 / scale)
        root = np.maximum(root, 1.5**0.5)
        return (root**2 / 4 + 1.5**0.5 * (1 / (4 * root) + 5 / (8 * root**3)) - 11 / (8 * root**2) - 3 / 8) / peak

    return _Case(counts / peak, fs.Noise(0.5 / peak, 1 / peak), run_peer)


def _add_correlated_noise(spectrum: np.ndarray, level: float, clean: np.ndarray, rng: np.random.Generator) -> _Case:
    """The result is rounded to 8-bit levels."""
    spectrum = spectrum * (level / 255) ** 2 / spectrum.mean()
    noisy = (
        np.rint(255 * (clean + fft.ifft2(fft.fft2(rng.standard_normal(clean.shape)) * np.sqrt(spectrum)).real)) / 255
    )
    spectrum = spectrum + 1 / (12 * 255**2)
    return _Case(
        noisy, fs.Noise(spectrum.mean() ** 0.5, spectrum=spectrum), partial(_run_bm3d, noisy, spectrum * clean.size)
    )


def _add_stripes(sigma: float, clean: np.ndarray, rng: np.random.Generator) -> _Case:
    noisy = rng.normal(clean, sigma) + rng.normal(0, sigma, (_LENGTH, 1))
    spectrum = np.broadcast_to(sigma**2 * (1 + _LENGTH * (_HORIZONTAL == 0)), clean.shape)
    return _Case(noisy, fs.Noise(sigma, row_sigma=sigma), partial(_run_bm3d, noisy, spectrum * clean.size))


def _list_noises() -> dict[str, Callable[[np.ndarray, np.random.Generator], _Case]]:
    radii = np.hypot(_VERTICAL, _HORIZONTAL)
    row_mean, column_mean = (np.cos(np.pi * axis) ** 2 for axis in (_VERTICAL, _HORIZONTAL))
    spectra = {
        "blurred by 0.7 pixels": np.exp(-((2 * np.pi * 0.7 * radii) ** 2)),
        "blurred by 1.2 pixels": np.exp(-((2 * np.pi * 1.2 * radii) ** 2)),
        "demosaiced": 8 * (row_mean * column_mean) ** 2 + (row_mean + column_mean) ** 2 / 2,
        "shifted by half a pixel": row_mean * column_mean,
        "resized": (np.sinc(1.5 * _VERTICAL) * np.sinc(1.5 * _HORIZONTAL)) ** 4,
        "of a CT's ramp filter": radii * np.cos(np.pi * np.minimum(radii, 0.7) / 1.4) ** 4,
    }
    return {
        **{f"photon noise, peak {peak}": partial(_add_photon_noise, peak) for peak in (5, 30, 200)},
        **{f"noise {name}, sigma 15": partial(_add_correlated_noise, value, 15) for name, value in spectra.items()},
        "noise blurred by 1.2 pixels, sigma 5": partial(_add_correlated_noise, spectra["blurred by 1.2 pixels"], 5),
        "row stripes and white noise, each of sigma 10": partial(_add_stripes, 10 / 255),
    }


def _load_crop(path: Path) -> np.ndarray:
    image = read_grey(path).astype(float)
    top, left = (np.array(image.shape) - _LENGTH) // 2
    return image[top : top + _LENGTH, left : left + _LENGTH]


def _measure_case(clean: np.ndarray, case: _Case) -> dict[str, float]:
    compute_psnr = partial(peak_signal_noise_ratio, clean, data_range=1)
    denoise = partial(fs.denoise, case.noisy.astype(np.float32), workers=1)
    start = time.process_time()
    peer_result = case.run_peer()
    return {
        "peer seconds": time.process_time() - start,
        "peer": compute_psnr(peer_result),
        "blind": compute_psnr(denoise().astype(float)),
        "informed": compute_psnr(denoise(noise=case.noise).astype(float)),
        "seconds": measure_cpu_seconds(denoise),
    }


def measure_rows(data_directory: Path) -> Iterator[Row]:
    images = [_load_crop(data_directory / f"{name}.png") for name in _IMAGE_NAMES]
    for job, add_noise in _list_noises().items():
        results = [
            _measure_case(clean, add_noise(clean, np.random.default_rng(seed))) for seed, clean in enumerate(images)
        ]
        mean = {name: np.mean([result[name] for result in results]) for name in results[0]}
        note = f"{mean['blind']:.2f} dB ({mean['informed']:.2f} with the true model)"
        yield create_speedup_row(job, mean["seconds"], mean["peer seconds"], note, f"{mean['peer']:.2f} dB")
