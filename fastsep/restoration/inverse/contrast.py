"""The strength of a blurred image's detail, and the error that linear deblurring would leave in it.

The sharp image is modelled by the scale-invariant spectrum `contrast^2 / |f|^d` in `d` dimensions. The contrast is
measured in the second differences of the means of blocks that are wider than the blur.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.restoration.inverse.frequencies import compute_frequencies, compute_radii, sample_noise_spectrum
from fastsep.restoration.inverse.psf import Psf
from fastsep.restoration.planes import Planes, compute_safe_scale

_MIN_BLOCK_LENGTH = 4
_BLOCK_LENGTH_PER_WIDTH = 2.0  # of the PSF
_MAX_DIFFERENCE = 30  # over their upper decile, so that one bright star does not set the contrast
_MIN_SIGNAL_FRACTION = 0.05  # of the noise's energy in the differences
_GRID_LENGTH = {2: 64, 3: 32}  # of the DFT on which spectra are averaged, by the number of axes
_MIN_FREQUENCY = 0.005  # in cycles per pixel


class DetailStatistics(NamedTuple):
    """Of the known pixels, as `(images, channels)` arrays."""

    pixel_count: Array
    mean: Array
    difference: Array  # the root mean square of the second differences


def select_block_shape(psf: Psf, spatial_shape: Shape) -> Shape:
    lengths = np.maximum(np.rint(_BLOCK_LENGTH_PER_WIDTH * psf.measure_widths()), _MIN_BLOCK_LENGTH)
    return tuple(np.minimum(lengths, np.floor_divide(spatial_shape, 4)).clip(1).astype(int).tolist())


def _sum_blocks(plane: Array, block_shape: Shape) -> Array:
    for axis, length in enumerate(block_shape):
        starts = np.arange(0, plane.shape[axis] + 1 - length, length)
        whole_blocks = plane[(slice(None),) * axis + (slice(len(starts) * length),)]
        plane = np.add.reduceat(whole_blocks, starts, axis, float)
    return plane


def _measure_difference(plane: Array, known: Array | None, block_shape: Shape) -> float:
    counts = np.asarray(math.prod(block_shape)) if known is None else _sum_blocks(known, block_shape)
    means = _sum_blocks(plane, block_shape) / np.where(counts > 0, counts, np.nan)
    differences = np.abs(np.concatenate([np.diff(means, 2, axis).ravel() for axis in range(means.ndim)]))
    differences = differences[~np.isnan(differences)]
    if not differences.any():
        return 0.0
    maximum = _MAX_DIFFERENCE * np.quantile(differences[differences > 0], 0.9)
    return math.sqrt(np.square(np.minimum(differences, maximum)).mean())


def compute_detail_statistics(planes: Planes, block_shape: Shape) -> DetailStatistics:
    statistics = DetailStatistics(*np.zeros((3, *planes.values.shape[:2])))
    for index in np.ndindex(planes.values.shape[:2]):
        scale = compute_safe_scale(planes.values[index])
        plane = planes.values[index] * scale
        known = None if planes.known is None else planes.known[index]
        statistics.pixel_count[index] = plane.size if known is None else np.count_nonzero(known)
        statistics.mean[index] = plane.sum(dtype=float) / max(statistics.pixel_count[index], 1) / scale
        statistics.difference[index] = _measure_difference(plane, known, block_shape) / scale
    return statistics


def merge_detail_statistics(
    parts: Sequence[DetailStatistics], images: Sequence[slice], shape: Shape
) -> DetailStatistics:
    """Each part belongs to its slice of `images`, in an array of this `(images, channels)` shape."""
    merged = DetailStatistics(*np.zeros((3, *shape)))
    for part, index in zip(parts, images, strict=True):
        merged.pixel_count[index] += part.pixel_count
    for part, index in zip(parts, images, strict=True):
        weight = part.pixel_count / np.maximum(merged.pixel_count[index], 1)
        merged.mean[index] += weight * part.mean
        merged.difference[index] = np.hypot(merged.difference[index], np.sqrt(weight) * part.difference)
    return merged


class SpectralModel:
    """The spectra of the image, the blur and the noise, on a small DFT grid."""

    def __init__(self, psf: Psf, block_shape: Shape, noise_spectrum: Array | None) -> None:
        ndim = len(block_shape)
        grid_shape = tuple(max(_GRID_LENGTH[ndim], 8 * length) for length in block_shape)
        frequencies = compute_frequencies(grid_shape)
        self._image_power = (compute_radii(grid_shape) + _MIN_FREQUENCY) ** -ndim
        self._blur_power = np.square(np.abs(psf.compute_response(grid_shape, np.dtype(float))))
        self._noise_power = sample_noise_spectrum(noise_spectrum, grid_shape)
        axes = list(zip(frequencies, block_shape, strict=True))
        block_power = math.prod(np.square(np.sinc(length * axis) / np.sinc(axis)) for axis, length in axes)
        self._difference_power = (
            block_power * sum((2 * np.sin(np.pi * length * axis)) ** 4 for axis, length in axes) / ndim
        )

    def estimate_contrast(self, difference: float, sigma: float) -> float:
        noise_energy = sigma**2 * np.mean(self._difference_power * self._noise_power)
        signal_energy = max(difference**2 - noise_energy, _MIN_SIGNAL_FRACTION * noise_energy)
        return math.sqrt(signal_energy / np.mean(self._difference_power * self._blur_power * self._image_power))

    def compute_wiener_error(self, contrast: float, sigma: float) -> float:
        """The root mean square error of the Wiener filter."""
        precision = self._blur_power / self._noise_power + (sigma / contrast) ** 2 / self._image_power
        return sigma * math.sqrt(np.mean(1 / precision))
