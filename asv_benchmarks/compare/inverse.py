"""`deblur` against BM3D, `upscale` against Lanczos, and `denoise` of volumes against BM4D: CPU time on one thread.

It needs `pip install bm3d bm4d`, whose licences are non-commercial, and `nilearn` and `tensorly` for two volumes.
fastsep estimates the noise, and the peers are given it.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, signal
from skimage.metrics import peak_signal_noise_ratio
from skimage.transform import downscale_local_mean

import fastsep as fs
from fastsep.io.images import find_images, read_grey

from .common import Row, create_speedup_row

_CROP_LENGTH = 256
_DEBLURRED_NAMES = ("set12/01", "set12/02", "set12/05", "thesis/barbara", "thesis/boats", "thesis/mandrill")
_VOLUME_SHAPE = (32, 80, 96)
_VOLUME_SIGMA = 25 / 255


class Run(NamedTuple):
    result: np.ndarray
    cpu_seconds: float


class Score(NamedTuple):
    psnr: float
    cpu_seconds: float


def _measure_run(job: Callable[[], np.ndarray]) -> Run:
    start = time.process_time()
    result = job()
    return Run(result, time.process_time() - start)


def _score_run(clean: np.ndarray, run: Run, region: tuple[slice, ...] = ()) -> Score:
    return Score(peak_signal_noise_ratio(clean, run.result[region], data_range=1), run.cpu_seconds)


def _create_row(job: str, scores: list[Score], peer_scores: list[Score]) -> Row:
    ours = Score(*np.mean(scores, axis=0))
    peer = Score(*np.mean(peer_scores, axis=0))
    note = f"{ours.psnr:.2f} dB ({ours.psnr - peer.psnr:+.2f})"
    return create_speedup_row(job, ours.cpu_seconds, peer.cpu_seconds, note, f"{peer.psnr:.2f} dB")


def _read_crop(path: Path) -> np.ndarray:
    image = read_grey(path)
    top, left = np.subtract(image.shape, _CROP_LENGTH) // 2
    return image[top : top + _CROP_LENGTH, left : left + _CROP_LENGTH]


def _add_noise(clean: np.ndarray, sigma: float, seed: int) -> np.ndarray:
    return clean + np.random.default_rng(seed).normal(0, sigma, clean.shape)


def create_psfs() -> dict[str, np.ndarray]:
    gaussian = signal.windows.gaussian(13, 1.6)
    times = np.linspace(-1, 1, 400)
    trail = np.histogram2d(4 * np.sin(2.5 * times) + 2 * times**2, 7 * times, np.arange(18) - 8.5)[0]
    psfs = {"Gaussian of 1.6": np.outer(gaussian, gaussian), "box of 9x9": np.ones((9, 9)), "camera shake": trail}
    return {name: psf / psf.sum() for name, psf in psfs.items()}


def run_bm3d_deblurring(blurred: np.ndarray, psf: np.ndarray, sigma: float) -> Run:
    import bm3d

    np.trapz = np.trapezoid  # noqa: NPY201 (bm4d 4.2.5 calls it for correlated noise)
    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    spectrum = np.full(blurred.shape, sigma**2 * blurred.size)
    return _measure_run(partial(bm3d.bm3d_deblurring, blurred, spectrum, psf, profile))


def run_bm4d(noisy: np.ndarray) -> Run:
    import bm4d

    profile = bm4d.BM4DProfile()
    profile.num_threads = 1
    return _measure_run(partial(bm4d.bm4d, noisy, _VOLUME_SIGMA, profile))


def measure_deblurring_rows(data_directory: Path) -> Iterator[Row]:
    """BM3D gets the easier periodic problem. fastsep gets its interior, on which both are scored."""
    images = [_read_crop(data_directory / f"{name}.png") for name in _DEBLURRED_NAMES]
    fs.deblur(_add_noise(images[0][:64, :64], 0.01, 0), np.ones((3, 3)))  # loads the kernels
    scores = []
    peer_scores = []
    for (name, psf), percent in itertools.product(create_psfs().items(), (1, 3)):
        interior = (slice(len(psf) // 2, -(len(psf) // 2)),) * 2
        for seed, image in enumerate(images):
            blurred = _add_noise(ndimage.convolve(image, psf, mode="wrap"), percent / 100, seed)
            scores.append(
                _score_run(image[interior], _measure_run(partial(fs.deblur, blurred[interior], psf, workers=1)))
            )
            peer_scores.append(_score_run(image[interior], run_bm3d_deblurring(blurred, psf, percent / 100), interior))
        yield _create_row(f"{name}, noise {percent}%", scores[-len(images) :], peer_scores[-len(images) :])
    yield _create_row("deblur, mean", scores, peer_scores)


def measure_upscaling_rows(data_directory: Path) -> Iterator[Row]:
    images = [read_grey(path) for path in find_images(data_directory / "set12")]
    fs.upscale(images[0][:32, :32], 2)  # loads the kernels
    for factor in 2, 3, 4:
        scores = []
        peer_psnrs = []
        for image in images:
            clean = image[: len(image) // factor * factor, : image.shape[1] // factor * factor]
            small = downscale_local_mean(clean, factor)
            scores.append(_score_run(clean, _measure_run(partial(fs.upscale, small, factor, workers=1))))
            lanczos = np.asarray(Image.fromarray(small).resize(clean.shape[::-1], Image.Resampling.LANCZOS))
            peer_psnrs.append(peak_signal_noise_ratio(clean, lanczos, data_range=1))
        psnr, seconds = np.mean(scores, axis=0)
        gains = np.array(scores)[:, 0] - peer_psnrs
        summary = f"{seconds:.2f} s, {psnr:.2f} dB ({gains.mean():+.2f}; worst {gains.min():+.2f})"
        yield Row(f"upscale by {factor}", summary, f"{np.mean(peer_psnrs):.2f} dB")


def _create_cells() -> np.ndarray:
    """Shaded bodies, and thin bright filaments."""
    rng = np.random.default_rng(1)
    fields = (ndimage.gaussian_filter(rng.standard_normal(_VOLUME_SHAPE), width) for width in (4, 5, 5, 2))
    bodies, first, second, shading = (field / field.std() for field in fields)
    cells = ndimage.gaussian_filter((bodies > 0.6) * (0.35 + 0.05 * shading), 0.6)
    return 0.12 + cells + 0.4 * np.exp(-(first**2 + second**2) / 0.05)


def _create_film(background: np.ndarray, foreground: np.ndarray, speed: float) -> np.ndarray:
    """A pan of `speed` pixels a frame, and a disc that crosses it twice as fast."""
    times, rows, columns = np.indices(_VOLUME_SHAPE, float)
    times *= speed
    behind = ndimage.map_coordinates(background, [rows + 90 + 0.6 * times, columns + 70 + 0.8 * times])
    ahead = ndimage.map_coordinates(foreground, [rows + 40, columns + 100 - 2 * times])
    return behind + np.clip(15 - np.hypot(rows - 40, columns - 16 - 2 * times), 0, 1) * (ahead - behind)


def create_volumes(data_directory: Path) -> dict[str, np.ndarray]:
    from nilearn.datasets import load_mni152_template

    depth, height, width = _VOLUME_SHAPE
    brain = load_mni152_template().get_fdata().T[60 : 60 + depth, 70 : 70 + height, 20 : 20 + width]
    bands = np.load(str(files("tensorly") / "datasets/data/Indian_pines_corrected.npy"))[:width, :height, 4:100:3].T
    scenes = [_read_crop(data_directory / f"{name}.png") for name in ("thesis/boats", "set12/05")]
    return {
        "a phantom of cells": _create_cells(),
        "an MRI template": brain,
        "a film, 0.2 pixels a frame": _create_film(*scenes, 0.2),
        "a film, 1 pixel a frame": _create_film(*scenes, 1),
        "32 spectral bands": bands / bands.max(),
    }


def measure_volume_rows(data_directory: Path) -> Iterator[Row]:
    scores = []
    peer_scores = []
    for name, clean in create_volumes(data_directory).items():
        noisy = _add_noise(clean, _VOLUME_SIGMA, 0)
        fs.denoise(noisy[:8, :32, :32])  # loads the kernels
        scores.append(_score_run(clean, _measure_run(partial(fs.denoise, noisy, workers=1))))
        peer_scores.append(_score_run(clean, run_bm4d(noisy)))
        yield _create_row(name, scores[-1:], peer_scores[-1:])
    yield _create_row("volumes, mean", scores, peer_scores)


def measure_rows(data_directory: Path) -> Iterator[Row]:
    for measure in measure_volume_rows, measure_deblurring_rows, measure_upscaling_rows:
        yield from measure(data_directory)
