"""Images and helpers that the restoration tests share."""

import numpy as np
import pytest
import reference
from scipy import ndimage
from skimage import data

GREY_IMAGE = reference.load_photo(160, 200)
COLOR_IMAGE = data.astronaut()[:150, 150:310].astype(np.float32) / 255

each_denoising_method = pytest.mark.parametrize("method", ["unrolled", "l1"])
each_inpainting_method = pytest.mark.parametrize("method", ["unrolled", "l1", "biharmonic"])


def add_noise(clean, sigma):
    return clean + sigma * np.random.default_rng(1).standard_normal(clean.shape, np.float32)


def create_random_mask(shape, fraction):
    return np.random.default_rng(2).random(shape) < fraction


def compute_rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=float)))


def create_cells(shape):
    """Shaded blobs with sharp boundaries, on a dim background."""
    rng = np.random.default_rng(3)
    blobs, shading = (ndimage.gaussian_filter(rng.standard_normal(shape), 3) for _ in range(2))
    cells = (blobs > 0.4 * blobs.std()) * (0.6 + 0.08 * shading / shading.std())
    return (0.1 + ndimage.gaussian_filter(cells, 0.6)).astype(np.float32)
