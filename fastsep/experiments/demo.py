"""The demo: learn, encode and denoise, on the images that scikit-image bundles."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from skimage import color, data, util
from skimage.metrics import peak_signal_noise_ratio

from fastsep import plot
from fastsep._axes import has_trailing_channels
from fastsep._types import Array
from fastsep.coding.encode import encode
from fastsep.experiments.figures import draw_image, draw_panels, save_figure
from fastsep.learning.learn import learn
from fastsep.restoration.denoise import denoise

_NOISE_SIGMA = 0.1


def _to_grey(image: Array) -> Array:
    return util.img_as_float32(color.rgb2gray(image) if has_trailing_channels(image.shape) else image)


def _time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """The result, and the elapsed seconds."""
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def _load_kernels(noisy: Array) -> None:
    """Run each timed function on a crop, so that no timing includes a compilation."""
    crop = noisy[:96, :96]
    bank = learn([crop], tol=0, max_iter=5).bank
    denoise(denoise(crop, bank=bank), _NOISE_SIGMA)


def run_demo(output_path: Path, log: Callable[[str], None], progress: bool) -> None:
    loaders = data.astronaut, data.chelsea, data.coffee, data.coins, data.rocket
    photographs = [_to_grey(load_image()) for load_image in loaders]
    clean = _to_grey(data.camera())
    noisy = clean + _NOISE_SIGMA * np.random.default_rng(0).standard_normal(clean.shape, np.float32)

    def format_psnr(image: Array) -> str:
        return f"{peak_signal_noise_ratio(clean, image, data_range=1):.1f} dB"

    log("Loading the kernels; the first run compiles them, which takes about half a minute.")
    _load_kernels(noisy)

    bank, seconds = _time_call(lambda: learn(photographs, progress=progress).bank)
    log(f"learn:    {bank} from {len(photographs)} photographs in {seconds:.2f} s")
    encoded, seconds = _time_call(lambda: encode(clean, bank))
    psnr = format_psnr(encoded.reconstruct())
    log(f"encode:   {encoded.codes.nnz:,} non-zeros in {seconds * 1e3:.0f} ms, PSNR {psnr}")
    bank_output, seconds = _time_call(lambda: denoise(noisy, bank=bank))
    default_output, default_seconds = _time_call(lambda: denoise(noisy))
    prefix = f"denoise:  from {format_psnr(noisy)} to"
    log(f"{prefix} {format_psnr(bank_output)} with that bank in {seconds * 1e3:.0f} ms")
    log(f"{prefix} {format_psnr(default_output)} with the default method in {default_seconds * 1e3:.0f} ms")

    figure, (bank_panel, *image_panels) = draw_panels(1, 4)
    plot.bank(bank, bank_panel).set_title("Learned filters")
    images = {"Noisy": noisy, "Coded with them": bank_output, "Default denoiser": default_output}
    for panel, (title, image) in zip(image_panels, images.items(), strict=True):
        draw_image(panel, image, f"{title}, {format_psnr(image)}")
    save_figure(figure, output_path)
    log(f"Wrote {output_path}")
