"""Run the example of docs/inverse.md, and draw its picture."""

import tempfile
from pathlib import Path

import numpy as np
from draw_problem_examples import DOCS_DIRECTORY, draw_panels, run_examples
from PIL import Image
from skimage.restoration import wiener

import fastsep as fs


def main() -> None:
    variables = run_examples("inverse.md")
    scene = variables["scene"]
    blurred = variables["blurred"]
    extensions = np.pad(blurred, 24, "edge"), np.pad(blurred, 24, "linear_ramp", end_values=blurred.mean())
    filtered = (
        wiener(extension, variables["psf"], weight)[24:-24, 24:-24]
        for extension in extensions
        for weight in np.geomspace(1e-3, 1, 13)
    )
    small = variables["small"]
    frame_index = len(variables["film"]) // 2  # of the frame that equals `scene`
    noisy_frame = variables["noisy_film"][frame_index]
    rows = [
        {
            "blurred": blurred,
            "Wiener, best weight": min(filtered, key=lambda image: np.linalg.norm(image - scene)),
            "deblur": variables["sharp"],
        },
        {
            "halved": np.kron(small, np.ones((2, 2))),
            "Lanczos": np.asarray(Image.fromarray(small).resize(scene.shape, Image.Resampling.LANCZOS), float),
            "upscale": variables["large"],
        },
        {
            "a noisy frame": noisy_frame,
            "denoised alone": fs.denoise(noisy_frame),
            "denoised in its film": variables["clean_film"][frame_index],
        },
    ]
    with tempfile.TemporaryDirectory() as directory:
        row_path = Path(directory) / "row.png"
        pictures = []
        for images in rows:
            draw_panels(row_path, scene, images)
            pictures.append(np.array(Image.open(row_path)))
    Image.fromarray(np.vstack(pictures)).save(DOCS_DIRECTORY / "inverse.png", optimize=True)


if __name__ == "__main__":
    main()
