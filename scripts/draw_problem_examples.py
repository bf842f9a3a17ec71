"""Run the examples of docs/problems.md, and draw their pictures."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy import ndimage
from scipy.sparse.linalg import lsqr
from skimage.metrics import peak_signal_noise_ratio

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def run_examples(page_name: str) -> dict:
    """The variables that the page's code defines."""
    variables = {}
    page = (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
    return variables


def draw_panels(path: Path, clean: np.ndarray, images: dict[str, np.ndarray]) -> None:
    figure = Figure((2.4 * len(images), 2.6), layout="constrained")
    for panel, (title, image) in zip(figure.subplots(1, len(images)), images.items(), strict=True):
        score = "" if image is clean else f", {peak_signal_noise_ratio(clean, image, data_range=1):.1f} dB"
        panel.imshow(image, cmap="gray", vmin=0, vmax=1)
        panel.set_title(title + score, fontsize=9)
        panel.set_axis_off()
    figure.savefig(path, dpi=90)
    Image.open(path).convert("L").save(path, optimize=True)


def main() -> None:
    variables = run_examples("problems.md")
    noisy = variables["noisy"]
    images = {"input": noisy, "3x3 median": ndimage.median_filter(noisy, 3), "absolute loss": variables["restored"]}
    draw_panels(DOCS_DIRECTORY / "impulse_noise.png", variables["clean"], images)

    scene = variables["scene"]
    fits = (lsqr(variables["radon"], variables["sinogram"], iter_lim=count)[0] for count in (5, 10, 20, 40, 80))
    best_fit = min(fits, key=lambda fit: np.linalg.norm(fit - scene.ravel())).reshape(scene.shape).astype(scene.dtype)
    images = {"scene": scene, "LSQR, best stop": best_fit, "sparse codes": variables["reconstruction"]}
    draw_panels(DOCS_DIRECTORY / "tomography.png", scene, images)


if __name__ == "__main__":
    main()
