"""Train the default denoiser: python scripts/train_shipped_denoiser.py KODAK_DIRECTORY INITIAL_MODEL

The shipped one is fine-tuned from the denoiser.npz of fastsep 0.4.0, which that release's `train-denoiser` made from
the same images: the Kodak photographs without kodim23. They hold little repeated texture, so copies of a few of them
are overlaid with synthetic stripes and grids.
"""

import argparse

import numpy as np
from scipy import ndimage
from skimage.util import img_as_float32

import fastsep as fs
from fastsep.banks.stored import SHIPPED_DIRECTORY
from fastsep.io.archives import read_archive
from fastsep.io.images import find_images, read_image
from fastsep.restoration.training.train import (
    TrainingOptions,
    create_initial_refinement,
    load_training_images,
    run_training,
)

# The second round starts from the result of the first, and adds windows with less noise than sigma.
ROUNDS = (TrainingOptions(12000, low_noise_fraction=0), TrainingOptions(4000, fine_tuning_rate=0.0015))
TEXTURED_IMAGE_INTERVAL = 6  # every sixth photograph gets a textured copy
REGION_COUNT = 24
PERIOD_RANGE = (3, 16)  # in pixels


def create_smooth_field(rng: np.random.Generator, shape: tuple[int, ...], length: float) -> np.ndarray:
    """A random field of unit variance that varies over about `length` pixels."""
    spectrum = ndimage.fourier_gaussian(np.fft.rfft2(rng.standard_normal(shape)), length, shape[1])
    field = np.fft.irfft2(spectrum, shape)
    return field / field.std()


def create_wave(rng: np.random.Generator, shape: tuple[int, ...], angle: float) -> np.ndarray:
    """Stripes from -1 to 1, with a random period, profile and warp."""
    rows, columns = np.indices(shape)
    period = np.exp(rng.uniform(*np.log(PERIOD_RANGE)))
    warp = rng.uniform(0, 7) * create_smooth_field(rng, shape, rng.uniform(15, 50))
    phases = 2 * np.pi / period * (rows * np.sin(angle) + columns * np.cos(angle) + warp)
    sharpness = rng.uniform(0.1, period / 4)  # short periods stay sinusoidal, since their harmonics would alias
    return np.tanh(sharpness * (np.sin(phases) + rng.uniform(-0.5, 0.5))) / np.tanh(1.5 * sharpness)


def add_textures(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The image, divided into random regions that are each multiplied by stripes or by a grid."""
    shape = image.shape[:2]
    labels = np.argmax([create_smooth_field(rng, shape, 60) for _ in range(REGION_COUNT)], axis=0)
    textured = image.copy()
    for label in range(REGION_COUNT):
        angle = rng.uniform(0, np.pi)
        pattern = create_wave(rng, shape, angle)
        if rng.random() < 0.35:
            pattern = 0.7 * (pattern + create_wave(rng, shape, angle + rng.uniform(1, 2.1)))
        contrast = rng.uniform(0.1, 0.5) * np.exp(0.3 * create_smooth_field(rng, shape, 15))
        gain = (1 + contrast * pattern)[..., None]
        textured[labels == label] = ((0.15 + 0.7 * image) * gain)[labels == label]
    return textured.clip(0, 1)


def create_images(directory: str) -> list[np.ndarray]:
    photographs = [img_as_float32(read_image(path).pixels) for path in find_images(directory)]
    rng = np.random.default_rng(0)
    return photographs + [add_textures(image, rng) for image in photographs[2::TEXTURED_IMAGE_INTERVAL]]


def split_model(model: fs.Denoiser) -> fs.Denoiser:
    """The first of its eight grey and three colour stages for the pilot estimate, and the last for the refinement."""
    refinements = [create_initial_refinement(stages) for stages in (model.grey[6:], model.colour[2:])]
    return fs.Denoiser(model.grey[:5], model.colour[:2], refinements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", help="a directory of colour photographs")
    parser.add_argument("initial_model", help="the denoiser.npz of fastsep 0.4.0")
    arguments = parser.parse_args()
    images = load_training_images(create_images(arguments.image_directory), 0.1, channel_axis=-1)
    initial_model = fs.Denoiser.from_arrays(read_archive(arguments.initial_model)[1])
    model = split_model(initial_model)
    for seed, options in enumerate(ROUNDS):
        model = run_training(images, options, model, seed, progress=True)
    # The schedules of the iterative methods are fitted to the initial model.
    model = fs.Denoiser(model.grey, model.colour, model.refinements, local_model=initial_model)
    model.save(SHIPPED_DIRECTORY / "denoiser.npz")


if __name__ == "__main__":
    main()
