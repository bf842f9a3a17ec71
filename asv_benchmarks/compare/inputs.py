"""The images, signals and banks of the comparisons."""

from pathlib import Path

import numpy as np
from scipy import ndimage
from sporco import signal, util

import fastsep as fs
from fastsep.io.images import find_images, read_grey


def apply_highpass(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(signal.tikhonov_filter(image, 5, 16)[1], np.float32)


def add_noise(image: np.ndarray, sigma: float, dtype: type = np.float32) -> np.ndarray:
    return image + sigma * np.random.default_rng(0).standard_normal(image.shape, dtype)


def load_barbara() -> np.ndarray:
    """SPORCO's copy, 512x512."""
    return read_grey(Path(util.__file__).parent / "data/barbara.png")[27:539, 100:612]


def load_separable_bank(name: str) -> fs.SeparableBank:
    """The best separable fit to each filter of one of SPORCO's dictionaries."""
    left, _, right = np.linalg.svd(util.convdicts()[name].transpose(2, 0, 1))
    return fs.SeparableBank(left[:, :, 0].astype(np.float32), right[:, 0].astype(np.float32))


def load_kodak_images(data_directory: Path) -> list[np.ndarray]:
    return [read_grey(path) for path in find_images(data_directory / "kodak")[:20]]


def load_training_set(data_directory: Path) -> np.ndarray:
    """The high-pass part of the central 256x256 of 20 photographs."""
    crops = []
    for image in load_kodak_images(data_directory):
        top, left = (length // 2 - 128 for length in image.shape)
        crops.append(apply_highpass(image[top : top + 256, left : left + 256]))
    return np.stack(crops)


def create_volume(side: int, seed: int) -> np.ndarray:
    """The high-pass part of a noisy, periodic material of three phases."""
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.standard_normal((side,) * 3), 3, mode="wrap")
    phases = ndimage.gaussian_filter((field > 0.02) + 0.5 * (field > -0.02), 0.8, mode="wrap") / 1.5
    phases += 0.02 * rng.standard_normal(phases.shape)
    return (phases - ndimage.gaussian_filter(phases, 2, mode="wrap")).astype(np.float32)


def create_chirp_signals(signal_count: int, length: int) -> np.ndarray:
    """Sixteen chirps of 64 taps at random positions, in noise. Their codes are positive, as alphacsc requires."""
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.1, 1.5, (16, 1))
    chirp_rates = rng.uniform(-0.008, 0.008, (16, 1))
    phases = rng.uniform(0, 6, (16, 1))
    times = np.arange(64)
    atoms = np.hanning(64) * np.sin(frequencies * times + chirp_rates * times**2 + phases)
    bank = fs.DenseBank(atoms / np.linalg.norm(atoms, axis=1, keepdims=True))
    maps_shape = (16, signal_count, length)
    maps = (rng.random(maps_shape) < 0.001) * rng.uniform(1, 4, maps_shape)
    signals = bank.synthesize(maps, channel_axis=0) + 0.1 * rng.standard_normal((signal_count, length))
    return signals.astype(np.float32)
