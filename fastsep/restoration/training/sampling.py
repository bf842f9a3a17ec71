"""The training data: random crops of noisy windows, with the results of the stages that are already trained."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep._axes import ChannelAxis, read_axes
from fastsep._loading import LoadingGuard
from fastsep._types import Array, PathLike
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.denoiser.backpropagation import CROP_SIZE
from fastsep.io.images import read_image
from fastsep.restoration.arrays import read_float_image
from fastsep.restoration.color import COLOR_CHANNEL_COUNT, find_color_images, to_opponent
from fastsep.restoration.network import Pilot
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.planes import Planes, compute_safe_scale, find_nearest_known, read_planes
from fastsep.restoration.stages import compute_smooth_part
from fastsep.restoration.training.gradients import Batch

_MIN_IMAGE_SIZE = 36
_WINDOW_SIZE = 144  # so that most crops have the whole search range of the non-local step around them
_CROPS_PER_BATCH = 4
_POOL_SIZE = 192  # planes of windows
_SCALES = (1.0, 0.7, 0.5)  # smaller copies have the finer detail of other cameras and subjects
_LOG_SIGMA_DEVIATION = 0.55
_MAX_LOW_NOISE = 0.8  # in sigmas

# From the high-pass and the smooth part of a noisy window, the input of the stages that are being trained.
type InputFunction = Callable[[Array, Array], Pilot]


class TrainingImage(NamedTuple):
    values: Array  # (1 or 3, H, W): the luminance and chrominances, divided by the median sigma
    known: Array  # (1, H, W)


def read_training_image(image: ArrayLike | PathLike, name: str, channel_axis: ChannelAxis) -> list[Array]:
    """One stack of luminance and chrominances, or a stack for each grey plane. Unknown pixels are NaN."""
    if isinstance(image, str | os.PathLike):
        name = str(image)
        image_data = read_image(image)
        image = image_data.pixels
        channel_axis = image_data.channel_axis
    image = read_float_image(image, name)
    axes = read_axes(image.shape, 2, channel_axis, name)
    if axes.image_count not in (1, COLOR_CHANNEL_COUNT) or min(axes.spatial_shape) < _MIN_IMAGE_SIZE:
        raise ValueError(
            f"{name} has shape {image.shape}; it needs 1 or 3 channels and {_MIN_IMAGE_SIZE} pixels a side"
        )
    planes = exclude_outliers(read_planes(axes.to_stack(image)[None]))
    if planes.known is not None and not planes.known.all(axis=1).any():
        raise ValueError(f"{name} has no known pixel: each is NaN or masked in some channel")
    values = planes.values if planes.known is None else np.where(planes.known, planes.values, np.nan)
    scaled_planes = Planes(planes.values * compute_safe_scale(planes.values), planes.known)
    if axes.image_count > 1 and find_color_images(scaled_planes)[0]:
        return list(to_opponent(values))
    return list(values.swapaxes(0, 1))


def compute_scaled_copies(stack: Array, sigma: float) -> list[TrainingImage]:
    """The image at each of the scales at which it is large enough, padded with unknown pixels to the crop size."""
    with LoadingGuard():
        from skimage.transform import rescale

    unknown = np.isnan(stack).any(axis=0)
    if unknown.any():
        stack = np.stack([plane[find_nearest_known(~unknown)] for plane in stack])
    stack = ((stack - np.median(stack[:, ::8, ::8], axis=(1, 2), keepdims=True)) / sigma).astype(np.float32)
    copies = []
    for scale in _SCALES:
        copy = rescale(stack, scale, order=3, channel_axis=0, clip=False)
        if min(copy.shape[1:]) >= _MIN_IMAGE_SIZE:
            padding = [(0, 0), *((0, max(CROP_SIZE - length, 0)) for length in copy.shape[1:])]
            known = ~rescale(unknown, scale, order=0)[None]
            copies.append(TrainingImage(np.pad(copy, padding, "symmetric"), np.pad(known, padding)))
    return copies


def _select_window(rng: np.random.Generator, shape: Sequence[int], size: int) -> tuple[slice, ...]:
    """The index of a random square in `(planes, H, W)`, cut to that shape."""
    corner = rng.integers(np.maximum(np.subtract(shape[1:], size), 0) + 1)
    return slice(None), *(slice(start, start + size) for start in corner)


class CropSampler:
    """Draws crops from a pool of windows, which are flipped, rotated and divided by a random sigma.

    Each window serves for `steps_per_window` steps on average, since `compute_inputs` may cost more than a step.
    With `is_color`, the crops are chrominances; otherwise they are grey images.
    `low_noise_fraction` of the windows get less noise than sigma. Stages that never see such input emit patterns on it.
    """

    def __init__(
        self,
        images: Sequence[TrainingImage],
        rng: np.random.Generator,
        compute_inputs: InputFunction,
        steps_per_window: int,
        is_color: bool,
        low_noise_fraction: float,
    ) -> None:
        self._images = [image for image in images if len(image.values) > 1] if is_color else images
        self._rng = rng
        self._compute_inputs = compute_inputs
        self._steps_per_window = steps_per_window
        self._is_color = is_color
        self._low_noise_fraction = low_noise_fraction
        self._pool: deque[Array] = deque(maxlen=_POOL_SIZE)  # the planes of `Batch`, concatenated
        self._step = 0

    def _sample_window(self) -> TrainingImage:
        rng = self._rng
        image = self._images[int(rng.integers(len(self._images)))]
        index = _select_window(rng, image.values.shape, _WINDOW_SIZE)
        window = np.concatenate([image.values[index], image.known[index]])
        window = np.rot90(window, int(rng.integers(4)), (1, 2))[:, :: rng.choice([-1, 1])]
        values = window[:-1] / rng.lognormal(0, _LOG_SIGMA_DEVIATION)
        if not self._is_color:
            return TrainingImage(values[:1] / len(values) ** 0.5, window[-1:])
        hue = rng.uniform(0, 2 * np.pi)
        saturation_gain = rng.uniform(1, 2.5)
        rotation = saturation_gain * np.array([[np.cos(hue), np.sin(hue)], [-np.sin(hue), np.cos(hue)]])
        values[1:] = np.einsum("ij,j...->i...", rotation, values[1:])
        return TrainingImage(values, window[-1:])

    def _add_window(self) -> None:
        clean, known = self._sample_window()
        noisy = self._rng.standard_normal((1, *clean.shape), np.float32)
        if self._low_noise_fraction and self._rng.random() < self._low_noise_fraction:
            noisy *= self._rng.uniform(0, _MAX_LOW_NOISE)
            clean = clean * self._rng.uniform(0, 1)  # a sigma that is too high also lowers the contrast
        noisy += clean
        smooth = compute_smooth_part(noisy)
        highpass = noisy - smooth
        inputs = self._compute_inputs(highpass, smooth)
        for channel in range(1, len(clean)) if self._is_color else [0]:
            target = clean[channel] - smooth[:, channel]  # the noise's smooth part bypasses the stages
            state = [inputs.estimate[:, channel], inputs.contexts[channel][:, 0]]
            self._pool.append(
                np.concatenate([target, known, highpass[:, channel], *state, inputs.features[:, 0, channel]])
            )

    def sample_batch(self) -> Batch:
        # The pool starts empty, and grows by one window a step until it holds an eighth of its size.
        if self._step % self._steps_per_window == 0 or len(self._pool) < _POOL_SIZE // 8:
            self._add_window()
        self._step += 1
        windows = [self._pool[int(index)] for index in self._rng.integers(len(self._pool), size=_CROPS_PER_BATCH)]
        crops = np.stack([window[_select_window(self._rng, window.shape, CROP_SIZE)] for window in windows])
        return Batch(*np.split(crops, np.cumsum([1, 1, 1, 1 + GROUP_SIZE]), axis=1))
