"""The inputs of the asv benchmarks, and the three quantities that each one tracks.

FASTSEP_PROFILE=large selects the large inputs. asv runs these files against older commits too, so they use
public names only and build their own inputs.
"""

import os

import numpy as np
from scipy import fft
from skimage import color, data, util

import fastsep as fs

PROFILE = os.environ.get("FASTSEP_PROFILE", "small")
IMAGE_SIDE = {"small": 256, "large": 1536}[PROFILE]
TRAINING_SIDE = {"small": 96, "large": 300}[PROFILE]


def load_image() -> np.ndarray:
    return np.tile(util.img_as_float32(data.camera()), (3, 3))[:IMAGE_SIDE, :IMAGE_SIDE].copy()


def load_training_images() -> list[np.ndarray]:
    images = data.astronaut(), data.chelsea(), data.coffee(), data.rocket()
    return [util.img_as_float32(color.rgb2gray(image))[:TRAINING_SIDE, -TRAINING_SIDE:] for image in images]


def create_bank(kind: str) -> fs.Bank:
    return fs.approximate(fs.pretrained("dense-12"), 16).bank if kind == "mixed" else fs.pretrained(f"{kind}-12")


def create_cosine_pair() -> tuple[np.ndarray, np.ndarray]:
    """The noisy output and the sparse input of a periodic convolution with a cosine (Chabiron et al., section 4)."""
    shape = (IMAGE_SIDE // 4,) * 2
    rng = np.random.default_rng(0)
    rows, columns = np.indices(shape)
    cosine = np.cos(2 * np.pi * (2 * rows + 5 * columns) / shape[0])
    x = (rng.random(shape) < 0.1) * rng.standard_normal(shape)
    return fft.irfft2(fft.rfft2(cosine) * fft.rfft2(x)) + rng.normal(0, np.sqrt(0.5), shape), x


def create_curvelet() -> np.ndarray:
    """A periodic 64x64 atom whose spectrum is a wedge: Hann windows in the log radius and in the angle."""
    frequencies = fft.fftfreq(64, 1 / 64)
    plane = frequencies + 1j * frequencies[:, None]
    octaves = np.log2(np.abs(plane).clip(1e-9) / 10)
    angles = (np.angle(plane) - 0.5 + np.pi / 2) % np.pi - np.pi / 2
    windows = np.cos(np.pi / 2 * np.clip([octaves, angles / 0.45], -1, 1)) ** 2
    return fft.ifft2(windows.prod(axis=0)).real


class UserRidge:
    """`ElasticNet(mu)` as a penalty object in NumPy."""

    def __init__(self, mu: float) -> None:
        self.mu = mu

    def compute_value(self, maps: np.ndarray) -> float:
        return self.mu * np.square(maps).sum() / 2

    def apply_prox(self, maps: np.ndarray, step: float) -> np.ndarray:
        return maps / (1 + step * self.mu)


class Tracked:
    """A benchmark sets `call` in `prepare_call`, and reduces its result to one number in `compute_quality`."""

    timeout = 900

    def setup(self, *params: object) -> None:
        if type(self) is Tracked:
            raise NotImplementedError  # makes asv skip the base class
        self.prepare_call(*params)
        self.call()  # loads the kernels

    def time_call(self, *params: object) -> None:
        self.call()

    def peakmem_call(self, *params: object) -> None:
        self.call()

    def track_quality(self, *params: object) -> float:
        return float(self.compute_quality(self.call()))

    def compute_quality(self, result: object) -> float:
        return result.objective
