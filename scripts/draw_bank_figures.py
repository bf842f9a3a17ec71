"""Draws docs/banks_*.png from the variables that the examples of docs/banks.md define."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from skimage import data

from fastsep.experiments.figures import draw_image, draw_panels

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def run_examples() -> dict[str, Any]:
    variables: dict[str, Any] = {}
    page = (DOCS_DIRECTORY / "banks.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
    return variables


def save_panels(name: str, images: dict[str, np.ndarray], value_ranges: dict[str, tuple[float, float]]) -> None:
    figure, panels = draw_panels(1, len(images), 2.6)
    for panel, (title, image) in zip(panels, images.items(), strict=True):
        draw_image(panel, image, title, value_ranges.get(title, (float(image.min()), float(image.max()))))
    figure.savefig(DOCS_DIRECTORY / f"banks_{name}.png", dpi=70, bbox_inches="tight")


def main() -> None:
    variables = run_examples()
    texture_images = {
        "brick, grass, gravel": variables["image"],
        "energy of filter 6": variables["energies"][6],
        "energy of filter 21": variables["energies"][21],
        "predicted classes": variables["classes"],
    }
    save_panels("texture", texture_images, {})

    volume_images = {
        "plane 40": variables["volume"][40],
        "Gaussian, sigma 2": variables["voxel_features"][40, ..., 10],
        "derivative, sigma 2": variables["voxel_features"][40, ..., 11],
        "predicted foreground": variables["foreground"],
    }
    save_panels("volume", volume_images, {})

    kernels = {"given PSF": variables["psf"].to_dense()[0], "optimised PSF": variables["fast_psf"].to_dense()[0]}
    psf_images = {title: np.log10(np.abs(kernel) / kernel.max() + 1e-9) for title, kernel in kernels.items()}
    error = variables["blurred"] - variables["psf"].convolve(data.camera())[0]
    psf_images |= {"blurred": variables["blurred"], f"error, up to {np.abs(error).max():.1f} of 255": error}
    save_panels("psf", psf_images, dict.fromkeys(kernels, (-5, 0)))


if __name__ == "__main__":
    main()
