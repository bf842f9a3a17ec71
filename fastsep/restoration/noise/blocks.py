"""The blocks of a sample, and their DCT. A *band* is one coefficient of that DCT, other than the mean."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.cpu.transforms.dct import compute_dct_basis

BLOCK_SHAPE = (8, 8)
_SIGNAL_BLOCK_SHAPE = (1, 32)
_MAX_OVERLAPPED_PIXEL_COUNT = 1 << 15  # of a sample whose blocks overlap by half
_MIN_COMPLETE_BLOCK_COUNT = 200
_MAX_INCOMPLETE_BLOCK_COUNT = 1500  # each costs a QR decomposition
_MIN_KNOWN_COUNT = 4  # of the pixels of a block
_MIN_SATURATION = 0.03  # the fraction of a block's pixels at an extreme value that is always accepted
_SATURATION_QUANTILE = 0.3


class Blocks(NamedTuple):
    """The last two axes of each array are `(channels, blocks)`."""

    pixels: Array  # (rows, columns, ...): float32 differences from the block's minimum; zero if any is unknown
    coefficients: Array  # (bands, ...)
    means: Array
    is_varying: Array  # whether the block has enough known pixels, and these differ
    is_rough: Array  # whether it also has no constant window
    is_clipped: Array  # whether it has several pixels at an extreme of its channel
    is_usable: Array  # whether it is rough, and not clipped or among the least clipped
    grid_shape: Shape  # (planes, rows, columns) of the blocks of a channel
    overlap_factor: int  # the block length over the stride
    known_fraction: float  # below 1, `coefficients` are valid for white noise only

    def select_channels(self, indices: Array) -> Blocks:
        if len(indices) == len(self.means):
            return self
        return self._replace(
            pixels=self.pixels[:, :, indices],
            coefficients=self.coefficients[:, indices],
            means=self.means[indices],
            is_varying=self.is_varying[indices],
            is_rough=self.is_rough[indices],
            is_clipped=self.is_clipped[indices],
            is_usable=self.is_usable[indices],
        )

    def sum_neighbors(self, values: Array) -> Array:
        """For each block, the sum of `values` over the eight nearest blocks that do not overlap it."""
        grid = values.reshape(-1, *self.grid_shape[1:])
        distance = self.overlap_factor
        columns = grid.copy()
        columns[:, distance:] += grid[:, :-distance]
        columns[:, :-distance] += grid[:, distance:]
        sums = columns - grid
        sums[:, :, distance:] += columns[:, :, :-distance]
        sums[:, :, :-distance] += columns[:, :, distance:]
        return sums.reshape(values.shape)


@lru_cache(maxsize=8)
def get_band_orders(block_shape: Shape) -> Array:
    """The frequency index of each band, summed over the axes."""
    return np.asarray(np.indices(block_shape).sum(axis=0).ravel()[1:])


@lru_cache(maxsize=8)
def _get_block_basis(block_shape: Shape) -> Array:
    """The `(pixels, coefficients)` DCT of a flattened block."""
    return np.kron(*map(compute_dct_basis, block_shape)).astype(np.float32)


def _find_constant_windows(pixels: Array) -> Array:
    """Whether a block has a constant window of 3x3 pixels, or of 9 samples of a signal."""
    is_constant = pixels[:, 1:] == pixels[:, :-1]
    for shift in (1,) if len(pixels) > 2 else (1, 2, 4):
        is_constant = is_constant[:, shift:] & is_constant[:, :-shift]
    if len(pixels) > 2:
        is_equal_below = pixels[1:, 1:-1] == pixels[:-1, 1:-1]
        is_constant = is_constant[2:] & is_constant[1:-1] & is_constant[:-2] & is_equal_below[1:] & is_equal_below[:-1]
    return np.asarray(is_constant.any(axis=(0, 1)))


def _measure_saturation(pixels: Array, sample: Array, known_counts: Array) -> Array:
    """The fraction of each block's pixels that are at the minimum or maximum of their channel."""
    minimum = np.fmin.reduce(sample, (1, 2, 3))[:, None]
    maximum = np.fmax.reduce(sample, (1, 2, 3))[:, None]
    is_extreme = (pixels == minimum) | (pixels == maximum)
    return np.asarray(is_extreme.view(np.uint8).sum(axis=(0, 1), dtype=np.uint8) / np.maximum(known_counts, 1))


def _find_least_saturated(saturation: Array, is_candidate: Array) -> Array:
    """The candidates that are not clipped, or the least clipped ones if nearly all are."""
    saturation = np.where(is_candidate, saturation, np.inf)
    ranks = (_SATURATION_QUANTILE * is_candidate.sum(axis=1, keepdims=True)).astype(int)
    max_saturation = np.maximum(np.take_along_axis(np.sort(saturation), ranks, 1), _MIN_SATURATION)
    return np.asarray(is_candidate & (saturation <= max_saturation))


def _transform_incomplete_blocks(pixels: Array, block_shape: Shape) -> Array:
    """The `(blocks, bands)` DCT of `(blocks, pixels)` with NaN, orthonormalised on each block's known pixels.

    The k basis vectors of a block, in order of frequency, are stretched over the bands of a complete block.
    """
    pixel_count = pixels.shape[1]
    pixel_order = np.isnan(pixels).argsort(axis=1, kind="stable")
    pixels = np.take_along_axis(pixels, pixel_order, 1)
    known = ~np.isnan(pixels)
    band_order = get_band_orders(block_shape).argsort(kind="stable")
    basis = _get_block_basis(block_shape)[:, np.r_[0, band_order + 1]][pixel_order] * known[..., None]
    # The last column of R holds the coefficients of the appended column in the orthonormal basis Q.
    matrices = np.dstack([basis, np.where(known, pixels - pixels[:, :1], 0)]).astype(float)
    coefficients = np.linalg.qr(matrices, mode="r")[..., -1]
    ranks = 1 + band_order.argsort() * (known.sum(axis=1, keepdims=True) - 1) // (pixel_count - 1)
    return np.take_along_axis(coefficients, ranks, 1)


def _extract_blocks(sample: Array, overlap_factor: int) -> Array:
    """`(rows, columns, channels, planes, block rows, block columns)`, so that each operation runs along the blocks."""
    max_shape = BLOCK_SHAPE if sample.shape[2] > 1 else _SIGNAL_BLOCK_SHAPE
    block_shape = tuple(map(min, max_shape, sample.shape[2:], strict=True))
    row_stride, column_stride = (max(length // overlap_factor, 1) for length in block_shape)
    windows = np.lib.stride_tricks.sliding_window_view(sample, block_shape, axis=(2, 3))
    return np.array(windows[:, :, ::row_stride, ::column_stride].transpose(4, 5, 0, 1, 2, 3), order="C")


def _select_known_blocks(is_varying: Array, known_counts: Array, block_area: int) -> Array:
    """The complete blocks if each channel has enough of them, and else a subset of all with enough known pixels."""
    is_known = known_counts >= min(_MIN_KNOWN_COUNT, block_area)
    if not is_known.any():
        raise ValueError("image has too few known pixels to estimate its noise: nearly all are NaN or masked")
    is_varying = is_varying & is_known
    is_complete = is_varying & (known_counts == block_area)
    if (is_complete.sum(axis=1) >= np.minimum(is_varying.sum(axis=1) / 2, _MIN_COMPLETE_BLOCK_COUNT)).all():
        return is_complete
    stride = math.ceil(is_varying.sum() / _MAX_INCOMPLETE_BLOCK_COUNT)
    return np.asarray(is_varying & ((is_varying.cumsum(axis=1) - 1) % stride == 0))


def measure_blocks(sample: Array) -> Blocks:
    """The values of `sample` must have squares within the range of float32."""
    overlap_factor = 2 if sample.size <= _MAX_OVERLAPPED_PIXEL_COUNT else 1
    pixels = _extract_blocks(sample, overlap_factor)
    block_shape = pixels.shape[:2]
    block_area = math.prod(block_shape)
    grid_shape = pixels.shape[3:]
    pixels = pixels.reshape(*pixels.shape[:3], -1)
    minimum = np.fmin.reduce(pixels, (0, 1))
    is_varying = np.fmax.reduce(pixels, (0, 1)) > minimum
    known_counts = np.full(minimum.shape, block_area)
    if has_unknown := np.isnan(sample.min()):
        known_counts -= np.isnan(pixels).sum(axis=(0, 1))
        is_varying = _select_known_blocks(is_varying, known_counts, block_area)
    known_fraction = float(known_counts[is_varying].mean()) / block_area if is_varying.any() else 1.0
    is_rough = is_varying & ~_find_constant_windows(pixels)
    saturation = _measure_saturation(pixels, sample, known_counts)

    # Differences within a block keep their precision in float32, whatever the offset.
    pixels -= minimum
    pixels = pixels.astype(np.float32, copy=False)
    flattened = pixels.reshape(block_area, -1)
    incomplete_pixels = flattened[:, is_varying.ravel()].T if known_fraction < 1 else None
    if has_unknown:
        pixels[:, :, known_counts < block_area] = 0
    coefficients = (_get_block_basis(block_shape).T @ flattened).reshape(block_area, *minimum.shape)
    if incomplete_pixels is not None:
        coefficients[1:, is_varying] = _transform_incomplete_blocks(incomplete_pixels, block_shape).T
    return Blocks(
        pixels=pixels,
        coefficients=coefficients[1:],
        means=minimum.astype(float) + coefficients[0] / math.sqrt(block_area),
        is_varying=is_varying,
        is_rough=is_rough,
        is_clipped=saturation > _MIN_SATURATION,
        is_usable=_find_least_saturated(saturation, is_rough),
        grid_shape=grid_shape,
        overlap_factor=overlap_factor,
        known_fraction=known_fraction,
    )
