"""Train the perceptron that separates noise from texture in `estimate_noise`, on one core in about five minutes.

    python scripts/train_noise_network.py KODAK

It needs scikit-learn. The examples are crops of the photographs in that directory and synthetic images, with
synthetic noise.
"""

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage
from sklearn.neural_network import MLPRegressor

from fastsep.backends.common.workers import limit_workers
from fastsep.io.images import find_images
from fastsep.restoration.noise.blocks import measure_blocks
from fastsep.restoration.noise.channel_fit import supports_model
from fastsep.restoration.noise.flat_blocks import score_blocks
from fastsep.restoration.noise.texture import NETWORK_PATH, SHARE_EXPONENT, WHITENESS_SCALE, measure_band_cues

EXAMPLE_COUNT = 32000
BANDS_PER_EXAMPLE = 8  # in one epoch
HIDDEN_LAYER_SIZES = (96, 64)
EPOCH_COUNT = 60
PENALTY = 0.03
SIDE_LENGTHS = (64, 96, 128, 176, 224, 256, 320, 432)
SIDE_PROBABILITIES = (0.1, 0.14, 0.2, 0.1, 0.14, 0.2, 0.08, 0.04)
SIGNAL_PROBABILITIES = {
    "crop": 0.55,
    "texture": 0.12,
    "dead leaves": 0.07,
    "power law": 0.05,
    "smooth": 0.07,
    "spots": 0.04,
    "text": 0.06,
    "flat": 0.04,
}
QUANTIZATION_VARIANCE = 1 / 12
GROSS_ERROR = 0.2  # an overestimate beyond this erases texture, which is worse than leaving noise
GROSS_ERROR_WEIGHT = 3.0

type Generator = np.random.Generator
type Filter = Callable[[np.ndarray], np.ndarray]


class Example(NamedTuple):
    features: np.ndarray  # (bands, features)
    targets: np.ndarray  # (bands, 2)


def draw_log_uniform(low: float, high: float, rng: Generator) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def get_frequencies(length: int) -> tuple[np.ndarray, np.ndarray]:
    return np.abs(fft.fftfreq(length))[:, None].astype(np.float32), fft.rfftfreq(length).astype(np.float32)


def draw_radii(length: int, rng: Generator) -> np.ndarray:
    """The magnitudes of the frequencies, at times with an anisotropic scale."""
    vertical, horizontal = get_frequencies(length)
    scale = draw_log_uniform(0.02, 1, rng) ** 0.7 if rng.random() < 0.3 else 1
    return np.hypot(vertical * scale, horizontal) if rng.random() < 0.5 else np.hypot(vertical, horizontal * scale)


def apply_response(image: np.ndarray, response: np.ndarray) -> np.ndarray:
    return fft.irfft2(fft.rfft2(image) * response.astype(np.float32), image.shape)


def draw_field(response: np.ndarray, rng: Generator) -> np.ndarray:
    field = apply_response(rng.standard_normal((len(response),) * 2, np.float32), response)
    return (field - field.mean()) / field.std()


def draw_crop(photographs: list[Image.Image], length: int, rng: Generator) -> np.ndarray:
    photograph = photographs[rng.integers(len(photographs))]
    extent = min(round(length * rng.choice([0.5, 1, 1, 1, 1.5, 2, 3])), *photograph.size)
    left, top = (int(rng.integers(size - extent + 1)) for size in photograph.size)
    crop = photograph.crop((left, top, left + extent, top + extent)).resize((length,) * 2, Image.Resampling.LANCZOS)
    return np.rot90(np.asarray(crop), rng.integers(4))


def draw_texture(photographs: list[Image.Image], length: int, rng: Generator) -> np.ndarray:
    """A photograph without flat regions: its detail, with the contrast equalised, or a mirrored small crop."""
    if rng.random() < 0.5:
        crop = max((draw_crop(photographs, 44, rng) for _ in range(4)), key=lambda crop: np.median(np.diff(crop) ** 2))
        return np.pad(crop, (0, length - len(crop)), "symmetric")
    detail = sum(draw_crop(photographs, length, rng) for _ in range(rng.integers(1, 4)))
    detail = detail - ndimage.uniform_filter(detail, rng.integers(7, 30))
    energy = np.maximum(ndimage.uniform_filter(detail**2, rng.integers(9, 40)), 0)
    return 128 + rng.uniform(10, 45) * detail / np.sqrt(energy + 0.1 * energy.mean() + 0.1)


def draw_dead_leaves(length: int, rng: Generator) -> np.ndarray:
    """Overlapping strokes or discs down to the size of a pixel, such as grass, fur and gravel."""
    side = 2 * min(length, 96)
    image = Image.new("F", (side, side), 128)
    drawing_context = ImageDraw.Draw(image)
    size = draw_log_uniform(3, 20, rng)
    width = int(rng.integers(1, 5)) if rng.random() < 0.6 else None
    count = min(int(side**2 / (size * (2 * width if width else size))), 4000)
    centers = rng.uniform(0, side, (count, 2))
    angles = rng.normal(rng.uniform(0, np.pi), rng.choice([0.3, 3, 3]), count)
    extents = size * rng.lognormal(-0.2, 0.4, (count, 1)) * (np.c_[np.cos(angles), np.sin(angles)] if width else 0.6)
    for box, value in zip(
        np.c_[centers - extents, centers + extents].tolist(), rng.uniform(30, 220, count), strict=True
    ):
        if width:
            drawing_context.line(box, value, width)
        else:
            drawing_context.ellipse(box, value)
    tile = np.asarray(image.reduce(2) if rng.random() < 0.5 else image.resize((side // 2,) * 2))
    return np.pad(ndimage.gaussian_filter(tile, rng.choice([0, 0, 0.5, 0.8])), (0, length - len(tile)), "symmetric")


def draw_text(length: int, rng: Generator) -> np.ndarray:
    size = int(draw_log_uniform(7, 24, rng))
    line = Image.new("L", (2 * length, int(size * rng.uniform(1, 1.6))), 0)
    letters = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyzeatoinAT1     "), 5 * length // size))
    ImageDraw.Draw(line).text((0, 0), letters, 255, ImageFont.load_default(size))
    rows = [np.asarray(line, np.float32)[:, start : start + length] for start in rng.integers(length, size=length // 6)]
    page = ndimage.gaussian_filter(np.vstack(rows)[:length], rng.choice([0, 0, 0.5, 0.8]))
    return rng.uniform(200, 255) - rng.uniform(0.4, 0.8) * page


def draw_signal(photographs: list[Image.Image], length: int, rng: Generator) -> np.ndarray:
    match rng.choice(list(SIGNAL_PROBABILITIES), p=list(SIGNAL_PROBABILITIES.values())):
        case "dead leaves":
            return draw_dead_leaves(length, rng)
        case "crop":
            return draw_crop(photographs, length, rng)
        case "texture":
            return draw_texture(photographs, length, rng)
        case "power law":
            radii = draw_radii(length, rng)
            blur = np.exp(-2 * (np.pi * rng.uniform(0, 1) * radii) ** 2)
            return 128 + 40 * draw_field((radii + rng.uniform(0.003, 0.04)) ** -rng.uniform(0.9, 2) * blur, rng)
        case "smooth":
            radii = np.hypot(*get_frequencies(length))
            field = draw_field(np.exp(-2 * (np.pi * draw_log_uniform(1.7, 4.5, rng) * radii) ** 2), rng)
            return 128 + 40 * (field if rng.random() < 0.6 else 2 * np.tanh(rng.uniform(1, 5) * field))
        case "spots":
            spots = (rng.random((length,) * 2) < draw_log_uniform(0.001, 0.05, rng)) * rng.lognormal(size=(length,) * 2)
            spots = ndimage.gaussian_filter(spots.astype(np.float32), rng.uniform(0.8, 3))
            return 20 + rng.uniform(5, 50) * spots / (spots.std() + 1e-9)
        case "text":
            return draw_text(length, rng)
    return np.full((length,) * 2, 128, np.float32)


def demosaic_bilinear(raw: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A weighted sum of the interpolated colours of a Bayer pattern."""
    sites = (np.indices(raw.shape) % 2).sum(axis=0)
    tent = np.outer([1, 2, 1], [1, 2, 1]) / 4
    kernels = (tent, np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4, tent)
    return sum(
        weights[color] * ndimage.convolve(raw * (sites == color), kernel, mode="mirror")
        for color, kernel in enumerate(kernels)
        if weights[color]
    )


def draw_filter(length: int, rng: Generator) -> Filter:
    """A step of an instrument or of processing that correlates the noise."""
    radii = draw_radii(length, rng)
    width = rng.uniform(0.3, 1.45)
    bell = np.exp(-0.5 * np.minimum((2 * np.pi * width * radii) ** rng.choice([2, 2, 2, 3, 4]), 60))
    vertical, horizontal = get_frequencies(length)
    match rng.choice(["bell", "bell", "bell", "mixture", "demosaic", "resize", "resize", "box", "ramp", "sharpen"]):
        case "demosaic":
            weights = [np.ones(3) / 3, np.array([0.3, 0.59, 0.11]), *np.eye(3)[:2]][rng.integers(4)]
            return lambda image: demosaic_bilinear(image, weights)
        case "resize":
            box = (0, 0, *[length / draw_log_uniform(1.03, 3, rng)] * 2)
            method = Image.Resampling[rng.choice(["BILINEAR", "BICUBIC", "LANCZOS"])]
            return lambda image: np.asarray(Image.fromarray(np.float32(image)).resize(image.shape, method, box))
        case "mixture":
            floor = draw_log_uniform(0.01, 0.7, rng)
            response = np.sqrt((bell**2 + floor) / (1 + floor))
        case "box":
            size = rng.choice([1.5, 2, 2, 3])
            response = np.prod(
                [np.sinc(size * axis) / np.sinc(axis) for axis in np.broadcast_arrays(vertical, horizontal)], 0
            )
            response **= rng.integers(1, 3)
        case "ramp":
            window = np.cos(np.pi / 2 * np.minimum(radii / rng.uniform(0.4, 1), 1)) ** rng.integers(1, 3)
            response = np.sqrt(radii + 0.01) * window * 3
        case "sharpen":
            response = (1 + rng.uniform(0.3, 2) * (1 - bell)) * np.exp(-((rng.uniform(0, 3) * radii) ** 2))
        case _:
            response = bell
    return lambda image: apply_response(image, response)


def compress_jpeg(image: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(np.rint(image).clip(0, 255).astype(np.uint8)).save(file, "jpeg", quality=quality)
    return np.asarray(Image.open(file), np.float32)


def create_example(photographs: list[Image.Image], rng: Generator) -> Example | None:
    length = int(rng.choice(SIDE_LENGTHS, p=SIDE_PROBABILITIES))
    signal = np.asarray(draw_signal(photographs, length, rng), np.float32)
    noise = rng.standard_normal(signal.shape, np.float32)
    is_white = rng.random() < 0.45
    if is_white:
        noise *= 0 if rng.random() < 0.22 else draw_log_uniform(1, 60, rng)
    else:
        apply_filter = draw_filter(length, rng)
        noise = apply_filter(noise)
        noise = noise * (draw_log_uniform(3, 40, rng) / noise.std())
        if rng.random() < 0.4:
            filtered = apply_filter(signal - signal.mean())
            signal = signal.mean() + filtered * min(1, signal.std() / (filtered.std() + 1e-9))
    if rng.random() < 0.3:  # what the fit of the gain leaves
        noise = noise * np.exp(rng.normal(0, 0.2) * (signal - signal.mean()) / 100).clip(0.6, 1.6)
    noisy = signal + noise
    is_rounded = rng.random() < 0.7
    if is_rounded and rng.random() < 0.11:
        quality = int(rng.integers(60, 96))
        noisy = compress_jpeg(noisy, quality)
        noise = compress_jpeg(128 + noise, quality)
        is_white = is_white and noise.std() < 0.5
    elif is_rounded:
        noisy = np.rint(noisy).clip(0, 255) if rng.random() < 0.3 and noise.std() < 30 else np.rint(noisy)

    blocks, noise_blocks = (measure_blocks(np.float32(image[None, None, 4:, 4:])) for image in (noisy, noise))
    if not supports_model(blocks):
        return None
    powers = np.square(blocks.coefficients[:, 0])
    cues = measure_band_cues(blocks, powers, score_blocks(blocks, powers), np.ones(powers.shape[1]))
    noise_powers = np.square(noise_blocks.coefficients[:, 0]).mean(axis=1) + is_rounded * QUANTIZATION_VARIANCE
    shares = np.minimum((noise_powers.mean() if is_white else noise_powers) / (cues.flat_powers + 1e-9), 1.6)
    targets = np.column_stack([shares**SHARE_EXPONENT, np.full(len(shares), WHITENESS_SCALE * is_white)])
    return Example(cues.features.astype(np.float16), targets.astype(np.float32))


def create_examples(directory: Path, count: int, rng: Generator) -> Example:
    """Stacked along a leading axis."""
    photographs = [Image.open(path).convert("F") for path in find_images(directory)]
    examples = filter(None, (create_example(photographs, rng) for _ in range(count)))
    return Example(*map(np.array, zip(*examples, strict=True)))


def train_network(examples: Example, rng: Generator) -> list[np.ndarray]:
    """Each layer's weights, with its biases as the last row. The batches grow, which anneals the steps."""
    example_count, band_count, _ = examples.features.shape
    # Low frequencies are few, but they hold most of the power of correlated noise.
    band_weights = np.hypot(*np.divmod(np.arange(1, band_count + 1), 8)) ** -0.7
    network = MLPRegressor(
        hidden_layer_sizes=HIDDEN_LAYER_SIZES, alpha=PENALTY, learning_rate_init=0.001, random_state=0
    )
    average_count = EPOCH_COUNT // 4
    averages: list[np.ndarray] = []
    for epoch, batch_size in enumerate(np.geomspace(512, 4096, EPOCH_COUNT).astype(int).tolist()):
        indices = np.repeat(np.arange(example_count), BANDS_PER_EXAMPLE)
        bands = rng.choice(band_count, len(indices), p=band_weights / band_weights.sum())
        network.set_params(batch_size=batch_size)
        features = examples.features[indices, bands].astype(np.float32)
        targets = examples.targets[indices, bands]
        errors = network.predict(features) - targets if epoch else 0 * targets
        network.partial_fit(
            features, targets, np.where(errors[:, 0] > GROSS_ERROR, GROSS_ERROR_WEIGHT, 1).astype(np.float32)
        )
        if epoch >= EPOCH_COUNT - average_count:
            layers = [
                np.vstack(layer) / average_count for layer in zip(network.coefs_, network.intercepts_, strict=True)
            ]
            averages = [sum(terms) for terms in zip(averages, layers, strict=True)] if averages else layers
    print(f"root mean square error: {np.sqrt(2 * network.loss_):.4f}")
    return averages


def main() -> None:
    rng = np.random.default_rng(0)
    with limit_workers(1):
        np.savez(NETWORK_PATH, *train_network(create_examples(Path(sys.argv[1]), EXAMPLE_COUNT, rng), rng))


if __name__ == "__main__":
    main()
