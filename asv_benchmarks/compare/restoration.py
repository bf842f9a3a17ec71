"""Denoising against BM3D, and inpainting against scikit-image.

It needs `pip install bm3d`, whose licence is non-commercial.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import skimage
from skimage.metrics import peak_signal_noise_ratio
from skimage.restoration import inpaint_biharmonic

import fastsep as fs
from fastsep.io.images import find_images, read_grey

from .common import Row, create_speedup_row
from .inputs import add_noise

type ImageFunction = Callable[[np.ndarray], np.ndarray]
type NamedImages = dict[str, np.ndarray]

_THESIS_INPAINTING_PSNRS = {"barbara": 31.57, "mandrill": 24.99, "parrots": 38.02}


def _measure_restoration(
    images: NamedImages, degrade: ImageFunction, restore: ImageFunction
) -> tuple[float, np.ndarray]:
    """The mean time, and each image's PSNR."""
    total_seconds = 0.0
    psnrs = []
    for clean in images.values():
        degraded = degrade(clean)
        start = time.perf_counter()
        restored = restore(degraded)
        total_seconds += time.perf_counter() - start
        psnrs.append(peak_signal_noise_ratio(clean, restored.clip(0, 1), data_range=1))
    return total_seconds / len(images), np.array(psnrs)


def _compare_restorations(
    job: str, images: NamedImages, degrade: ImageFunction, restore: ImageFunction, peer_restore: ImageFunction
) -> Row:
    restore(degrade(next(iter(images.values()))))  # loads the kernels
    seconds, psnrs = _measure_restoration(images, degrade, restore)
    peer_seconds, peer_psnrs = _measure_restoration(images, degrade, peer_restore)
    gains = psnrs - peer_psnrs
    note = f"{psnrs.mean():.2f} dB ({gains.mean():+.2f}; worst {gains.min():+.2f}, {list(images)[gains.argmin()]})"
    return create_speedup_row(job, seconds, peer_seconds, note, f"{peer_psnrs.mean():.2f} dB")


def _discard_half(clean: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(clean.shape) < 0.5, np.float32("nan"), clean)


def _inpaint_with_fastsep(image: np.ndarray) -> np.ndarray:
    return fs.inpaint(image, np.isnan(image))


def _inpaint_with_skimage(image: np.ndarray) -> np.ndarray:
    return inpaint_biharmonic(np.nan_to_num(image), np.isnan(image))


def _load_bundled_images(*names: str) -> NamedImages:
    return {name: skimage.util.img_as_float32(getattr(skimage.data, name)()) for name in names}


def measure_rows(data_directory: Path) -> Iterator[Row]:
    import bm3d

    set12 = {path.name: read_grey(path) for path in find_images(data_directory / "set12")}
    colour_images = _load_bundled_images("astronaut", "chelsea", "coffee", "rocket")
    grey_images = {name: skimage.color.rgb2gray(image) for name, image in colour_images.items()}
    grey_images |= _load_bundled_images("camera", "coins")
    all_images = set12 | grey_images

    for title, images in ("Set12", set12), ("scikit-image's", grey_images):
        for level in 15, 25, 50:
            yield _compare_restorations(
                f"denoise {title}, sigma {level}",
                images,
                partial(add_noise, sigma=level / 255),
                partial(fs.denoise, sigma=level / 255),
                partial(bm3d.bm3d, sigma_psd=level / 255),
            )
    yield _compare_restorations(
        "denoise Set12, sigma 25 estimated",
        set12,
        partial(add_noise, sigma=25 / 255),
        fs.denoise,
        partial(bm3d.bm3d, sigma_psd=25 / 255),
    )
    for level in 25, 50:
        yield _compare_restorations(
            f"all {len(all_images)}, sigma {level} estimated; the peer is ours, given sigma",
            all_images,
            partial(add_noise, sigma=level / 255),
            fs.denoise,
            partial(fs.denoise, sigma=level / 255),
        )
    yield _compare_restorations(
        "denoise colour, sigma 25",
        colour_images,
        partial(add_noise, sigma=25 / 255),
        partial(fs.denoise, sigma=25 / 255, channel_axis=-1),
        partial(bm3d.bm3d_rgb, sigma_psd=25 / 255),
    )
    job = f"inpaint half of all {len(all_images)}"
    yield _compare_restorations(job, all_images, _discard_half, _inpaint_with_fastsep, _inpaint_with_skimage)
    for name, thesis_psnr in _THESIS_INPAINTING_PSNRS.items():
        clean = read_grey(data_directory / f"thesis/{name}.png")
        psnr = peak_signal_noise_ratio(clean, _inpaint_with_fastsep(_discard_half(clean)), data_range=np.ptp(clean))
        yield Row(f"inpaint half of {name}; the peak is its range", f"{psnr:.2f} dB", f"the thesis: {thesis_psnr} dB")
