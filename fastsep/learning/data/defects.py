"""Finds the pixels that learning takes as unknown: hot pixels, no-data values and artefacts."""

import math

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array, Shape
from fastsep.backends.protocol import ImageSummary

_BLOCK_LENGTH_BY_NDIM = {1: 128, 2: 8, 3: 4}
_MIN_BLOCK_COUNT = 32
# An artefact's blocks exceed this quantile of the blocks' root mean squares by a factor, which is larger
# for images, since the detail in a photograph may be far stronger than its background.
_REFERENCE_QUANTILE = 0.75
_ARTEFACT_RATIO_BY_NDIM = {1: 10, 2: 30, 3: 30}
_MAX_ARTEFACT_COUNT = 16  # in one image; what recurs more often is content
_MIN_TAIL_RATIO = 5  # of the 99th percentile of the magnitudes over their median; Gaussian noise has 3.8
_MIN_NOISE_FRACTION = 1e-5  # of the strong regions, below which the rest is rounding errors


def find_defective_pixels(image: Array, is_detached: Array) -> Array:
    """Those detached values that have no shape to learn from: isolated pixels, and repeated no-data values."""
    labels, _ = load_module("scipy.ndimage").label(is_detached)
    is_isolated = np.bincount(labels.ravel())[labels[is_detached]] == 1
    _, value_indices, value_counts = np.unique(image[is_detached], return_inverse=True, return_counts=True)
    is_repeated = value_counts[value_indices] >= max(len(value_indices) / 8, 2)
    is_defective = np.zeros_like(is_detached)
    is_defective[is_detached] = is_isolated | is_repeated
    return is_defective


def _reduce_blocks(operation: np.ufunc, image: Array) -> Array:
    for axis, length in enumerate(image.shape):
        image = operation.reduceat(image, np.arange(0, length, _BLOCK_LENGTH_BY_NDIM[image.ndim]), axis)
    return image


def _expand_blocks(blocks: Array, image: Array) -> Array:
    return blocks[np.ix_(*(np.arange(length) // _BLOCK_LENGTH_BY_NDIM[image.ndim] for length in image.shape))]


def _find_varying_blocks(image: Array) -> Array:
    return np.asarray(_reduce_blocks(np.fmax, image) > _reduce_blocks(np.fmin, image))


def may_have_artefacts(high_shape: Shape, summary: ImageSummary) -> Array:
    """A quick test for each image of a stack, from the `summary` of its `high` part."""
    ndim = len(high_shape) - 1
    if math.prod(high_shape[1:]) < _MIN_BLOCK_COUNT * _BLOCK_LENGTH_BY_NDIM[ndim] ** ndim:
        return np.zeros(high_shape[0], bool)
    reference = np.sort(np.abs(summary.samples), axis=1)[:, int(_REFERENCE_QUANTILE * summary.samples.shape[1])]
    return np.asarray(np.abs(summary.extrema).max(axis=1) > _ARTEFACT_RATIO_BY_NDIM[ndim] * reference)


def find_high_amplitude_regions(image: Array, high: Array) -> Array | None:
    """The pixels of a few regions that are far stronger than the rest, with a margin of one block, if there are any."""
    energies = _reduce_blocks(np.add, np.square(high, dtype=float))
    squared_ratio = _ARTEFACT_RATIO_BY_NDIM[image.ndim] ** 2
    if energies.max() <= squared_ratio * np.quantile(energies, _REFERENCE_QUANTILE):
        return None
    varying_energies = energies[_find_varying_blocks(image)]  # padding is no reference
    if len(varying_energies) < _MIN_BLOCK_COUNT:
        return None
    ndimage = load_module("scipy.ndimage")
    is_too_strong = ndimage.maximum_filter(
        energies > squared_ratio * np.quantile(varying_energies, _REFERENCE_QUANTILE), 3
    )
    _, region_count = ndimage.label(is_too_strong)
    return _expand_blocks(is_too_strong, image) if 0 < region_count <= _MAX_ARTEFACT_COUNT else None


def has_sparse_content(image: Array, high: Array, is_known: Array) -> bool:
    """Whether the known pixels hold more than noise. If they do not, the strong regions are what there is to learn."""
    magnitudes = np.abs(high[is_known & _expand_blocks(_find_varying_blocks(image), image)])
    if magnitudes.size == 0:
        return False
    median, tail = np.quantile(magnitudes, [0.5, 0.99])
    return bool(tail > _MIN_TAIL_RATIO * median)


def has_noise_beside(image: Array, high: Array, is_known: Array) -> bool:
    """Whether the known pixels, which are those outside the strong regions, hold more than rounding errors."""
    return bool(np.median(np.abs(high[is_known])) > _MIN_NOISE_FRACTION * (np.nanmax(image) - np.nanmin(image)))
