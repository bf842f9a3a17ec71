"""The opponent colour transform, and the test of whether three channels are colours."""

import math
from functools import lru_cache

import numpy as np

from fastsep._types import Array, Shape
from fastsep.restoration.planes import Planes

# Rows: luminance and two chrominances. The matrix is orthonormal, so white noise stays white.
OPPONENT = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
COLOR_CHANNEL_COUNT = len(OPPONENT)
_SAMPLED_PIXEL_COUNT = 1 << 15  # of each channel
_MAX_CONTRAST_RATIO = 5.0
_MIN_CORRELATION = 0.3
_MIN_STANDARD_SCORE = 2.0
_MAX_SMALL_AREA = 160 * 160
_MIN_SMALL_LENGTH = 16
_MIN_CODING_GAIN = -0.005  # the mean logarithm of a ratio of energies


def mix_channels(matrix: Array, images: Array) -> Array:
    """The product of `matrix` with the channels of each pixel of `(images, channels, ...)`."""
    return np.asarray(np.einsum("ij,nj...->ni...", matrix.astype(images.dtype), images))


def to_opponent(images: Array) -> Array:
    """`(images, channels, ...)` as luminance and chrominances. A single channel is returned as it is."""
    return images if images.shape[1] == 1 else mix_channels(OPPONENT, images)


def from_opponent(images: Array) -> Array:
    """The inverse of `to_opponent`."""
    return images if images.shape[1] == 1 else mix_channels(OPPONENT.T, images)


@lru_cache(maxsize=8)
def _plan_sampling(spatial_shape: Shape) -> tuple[Array, Array]:
    """The `(blocks, pixels)` flat indices of sampled blocks, and the `(pixels, 2, cells)` membership of their pixels.

    A block is halved along each axis into cells, and each cell is split into two interleaved subsets.
    """
    block_shape: Array = np.minimum(spatial_shape, 32 if len(spatial_shape) == 1 else 8)
    grid_shape = np.floor_divide(spatial_shape, block_shape).tolist()
    block_count = min(math.prod(grid_shape), _SAMPLED_PIXEL_COUNT // int(block_shape.prod()))
    block_indices = np.linspace(0, math.prod(grid_shape) - 1, block_count).astype(int)
    origins = np.array(np.unravel_index(block_indices, grid_shape)) * block_shape[:, None]
    offsets = np.indices(block_shape.tolist()).reshape(len(block_shape), -1)
    indices = np.ravel_multi_index(tuple(origins[..., None] + offsets[:, None]), spatial_shape)
    _, cells = np.unique(2 * offsets // block_shape[:, None], axis=1, return_inverse=True)
    subsets = (offsets // 2).sum(axis=0) % 2
    return np.asarray(indices), np.eye(2)[subsets][..., None] * np.eye(cells.max() + 1)[cells][:, None]


def _measure_contrasts(planes: Planes) -> Array:
    """`(2, images, channels, samples)`: each cell's mean less its block's, measured twice on disjoint pixels."""
    indices, membership = _plan_sampling(planes.values.shape[2:])
    flat_shape = (*planes.values.shape[:2], -1)
    sums = np.tensordot(planes.values.reshape(flat_shape).take(indices, 2), membership, 1)
    if planes.known is None:
        counts = np.broadcast_to(membership.sum(axis=0), sums.shape)
    else:
        counts = np.tensordot(planes.known.reshape(flat_shape).take(indices, 2), membership, 1)
    is_valid = counts.all(axis=(1, 3), keepdims=True)
    means = sums / np.maximum(counts, 1) * is_valid
    means -= means.sum(axis=4, keepdims=True) / np.maximum(is_valid.sum(axis=4, keepdims=True), 1)
    return np.moveaxis(means * is_valid, 3, 0).reshape(2, *flat_shape)


def _is_significantly_positive(terms: Array, magnitudes: Array) -> Array:
    """Of the sum along the last axis. Terms of the largest magnitudes are capped, so that a few cannot dominate."""
    cap = np.sort(magnitudes)[..., int(0.95 * (magnitudes.shape[-1] - 1)), None]
    terms = terms / np.where(magnitudes > 0, np.maximum(magnitudes, cap), 1)
    return terms.sum(axis=-1) > _MIN_STANDARD_SCORE * np.linalg.norm(terms, axis=-1)


def _average_cells(images: Array) -> Array:
    """Halve each spatial axis, with a scale that keeps the level of white noise."""
    for axis in range(2, images.ndim):
        leading = (slice(None),) * axis
        images = (images[*leading, :-1:2] + images[*leading, 1::2]) * math.sqrt(0.5)
    return images


def _compute_differences(images: Array) -> Array:
    """`(images, channels, samples)`: between neighbours along each spatial axis."""
    return np.dstack([np.diff(images, axis=axis).reshape(*images.shape[:2], -1) for axis in range(2, images.ndim)])


def _are_sparser_as_colors(images: Array) -> Array:
    """Whether the opponent transform concentrates the coarse edges, which stand out even of strong noise.

    It spreads those of unrelated frames over all three channels.
    """
    floor = np.square(_compute_differences(images)).mean(axis=(1, 2), keepdims=True) + np.finfo(images.dtype).tiny
    cells = _average_cells(_average_cells(images))
    differences = np.dstack([_compute_differences(cells), _compute_differences(_average_cells(cells))])
    ratios = (floor + np.square(differences)) / (floor + np.square(to_opponent(differences)))
    return np.asarray(np.log(ratios).mean(axis=(1, 2)) > _MIN_CODING_GAIN)


def find_color_images(planes: Planes) -> Array:
    """Whether the three channels of each image share their detail, as colours do and frames or bands need not.

    They do, unless the contrasts of one channel are significantly uncorrelated with both others, or far stronger
    than those of another.
    Each variance is a product of two measurements with independent noise, so the test needs no sigma.
    """
    contrasts = _measure_contrasts(planes)
    energies = contrasts.prod(axis=0)
    magnitudes = np.square(contrasts).sum(axis=0)
    differs_in_strength = np.zeros(energies.shape[:2], bool)
    for shift in 1, 2:
        excess = energies - _MAX_CONTRAST_RATIO**2 * np.roll(energies, shift, axis=1)
        differs_in_strength |= _is_significantly_positive(excess, magnitudes + np.roll(magnitudes, shift, axis=1))

    strength = np.abs(contrasts).mean(axis=(0, 3), keepdims=True)
    first = contrasts / np.where(strength > 0, strength, 1)
    second = np.roll(first, 1, axis=2)  # the other channel of each pair
    twice_covariance = (first * second[::-1]).sum(axis=0)
    deficit = _MIN_CORRELATION * (first.prod(axis=0) + second.prod(axis=0)) - twice_covariance
    is_uncorrelated = _is_significantly_positive(deficit, (first**2 + second**2).sum(axis=0))
    is_unrelated = is_uncorrelated & np.roll(is_uncorrelated, -1, axis=1)
    is_color = ~(differs_in_strength | is_unrelated).any(axis=1)
    spatial_shape = planes.values.shape[2:]
    # A small image has too few contrasts for significance, so its coarse edges decide.
    if planes.known is None and math.prod(spatial_shape) <= _MAX_SMALL_AREA and min(spatial_shape) >= _MIN_SMALL_LENGTH:
        is_color &= _are_sparser_as_colors(planes.values)
    return is_color
