"""Train the network that gives `upscale` its first estimate for a factor of two.

python scripts/train_subdivision_network.py KODAK [--steps N] [-o fastsep/shipped/subdivision_network.npz]
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
from skimage.transform import downscale_local_mean, rescale

from fastsep.io.images import find_images, read_grey
from fastsep.restoration.inverse.downscaling import subdivide_pixels
from fastsep.restoration.inverse.subdivision_network import (
    NETWORK_PATH,
    PATCH_LENGTH,
    compute_activations,
    extract_patches,
    normalize_patches,
)

_LAYER_WIDTHS = (PATCH_LENGTH**2, 128, 96, 64, 4)
_SCALES = (1, 0.7, 0.5)  # smaller images are sharper
_SAMPLES_PER_IMAGE = 12_000  # at each scale
_BATCH_SIZE = 512
_LEARNING_RATE = 2e-3


def sample_examples(image: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Patches of the halved image, and the error of the linear subdivision of their centres, in one unit.

    A patch is drawn in proportion to its strength, and scaled so that the expected loss is the image's squared error.
    """
    image = image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2]
    small = downscale_local_mean(image, 2)
    errors = image - subdivide_pixels(small[None, None], (2, 2))[0, 0]
    errors = errors.reshape(len(small), 2, -1, 2).transpose(0, 2, 1, 3).reshape(-1, 2, 2)
    patches = extract_patches(small).reshape(-1, PATCH_LENGTH, PATCH_LENGTH)
    strengths = patches.std(axis=(1, 2)).astype(float) + 1e-4
    indices = rng.choice(len(patches), _SAMPLES_PER_IMAGE, p=strengths / strengths.sum())
    units = np.sqrt(strengths[indices] * strengths.mean()).astype(np.float32)[:, None, None]
    return patches[indices] / units, errors[indices] / units


def compute_gradients(weights: list[np.ndarray], patches: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    activations = compute_activations(weights, patches)
    gradient = (activations[-1] - targets) / len(targets)
    gradients = []
    for matrix, inputs in zip(weights[::-1], activations[-2::-1], strict=True):
        gradients.append(inputs.T @ gradient)
        gradient = (gradient @ matrix.T) * (inputs > 0)
    return gradients[::-1]


def train_network(
    patches: np.ndarray, errors: np.ndarray, step_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Adam with a cosine schedule. Each batch is rotated, reflected or negated at random."""
    weights = [
        np.sqrt(2 / shape[0], dtype=np.float32) * rng.standard_normal(shape, np.float32)
        for shape in itertools.pairwise(_LAYER_WIDTHS)
    ]
    weights[-1] *= 0.01
    means = [np.zeros_like(matrix) for matrix in weights]
    variances = [np.zeros_like(matrix) for matrix in weights]
    for step in range(1, step_count + 1):
        indices = rng.integers(len(patches), size=_BATCH_SIZE)
        signs = rng.choice(np.float32([-1, 1]), (_BATCH_SIZE, 1, 1))
        batch = [np.rot90(array[indices] * signs, step, (1, 2)) for array in (patches, errors)]
        batch_patches, targets = ((array.mT if step // 4 % 2 else array).reshape(_BATCH_SIZE, -1) for array in batch)
        gradients = compute_gradients(weights, normalize_patches(batch_patches), targets)
        rate = _LEARNING_RATE * float(np.cos(np.pi / 2 * step / step_count)) ** 2 * min(step / 200, 1)
        for matrix, gradient, mean, variance in zip(weights, gradients, means, variances, strict=True):
            mean += 0.1 * (gradient - mean)
            variance += max(0.002, 1 / step) * (gradient * gradient - variance)
            matrix -= rate * mean / (np.sqrt(variance) + 1e-8)
            mean += 1e-20  # keeps the mean of a dead unit from becoming subnormal, which is slow
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--steps", type=int, default=36_000)
    parser.add_argument("-o", "--output", type=Path, default=NETWORK_PATH)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    images = map(read_grey, find_images(arguments.images))
    examples = [sample_examples(rescale(image, scale, 3), rng) for image in images for scale in _SCALES]
    patches, errors = map(np.concatenate, zip(*examples, strict=True))
    np.savez_compressed(arguments.output, *train_network(patches, errors, arguments.steps, rng))


if __name__ == "__main__":
    main()
