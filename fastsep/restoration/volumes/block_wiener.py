"""An empirical Wiener filter in the spectra of overlapping cubes.

Texture that moves uniformly lies on one plane of a cube's spectrum, so this recovers some that no family of planes can.
"""

import itertools
from functools import partial

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.backends.cpu.runtime.parallel import map_parallel

_STRIDE = 8
_BLOCK_LENGTH = 2 * _STRIDE
_NOISE_POWER = 1.4 * _STRIDE**3  # of unit noise under the window, times a fitted factor
_BLOCK_AXES = (-3, -2, -1)
_TAPER = np.sin(np.pi * (np.arange(_BLOCK_LENGTH) + 0.5) / _BLOCK_LENGTH).astype(np.float32)
_WINDOW = _TAPER[:, None, None] * _TAPER[:, None] * _TAPER  # its squares sum to one at this stride


def _view_blocks(slab: Array) -> Array:
    """The `(rows, columns, *block_shape)` view of the cubes of a slab, whose depth is that of one cube."""
    windows = np.lib.stride_tricks.sliding_window_view(slab, _WINDOW.shape)
    return windows[0, ::_STRIDE, ::_STRIDE]


def _compute_block_corrections(estimate_blocks: Array, residual_blocks: Array) -> Array:
    """The windowed `gain * (estimate + residual) - estimate` of each cube, whose mean is not shrunk."""
    scipy_fft = load_module("scipy.fft")
    centered = estimate_blocks - estimate_blocks.mean(axis=_BLOCK_AXES, keepdims=True)
    estimate, residual = (scipy_fft.rfftn(blocks * _WINDOW, axes=_BLOCK_AXES) for blocks in (centered, residual_blocks))
    attenuation = _NOISE_POWER / (np.square(np.abs(estimate)) + _NOISE_POWER)
    correction = residual - attenuation * (estimate + residual)
    return _WINDOW * scipy_fft.irfftn(correction, _WINDOW.shape, _BLOCK_AXES)


def compute_wiener_correction(noisy: Array, estimate: Array) -> Array:
    """The Wiener filter of a `(D, H, W)` volume with unit noise, for the power of `estimate`, less that estimate."""
    padding = [(_STRIDE, _STRIDE + -length % _STRIDE) for length in noisy.shape]
    padded_estimate = np.pad(estimate, padding, "symmetric")
    padded_residual = np.pad(noisy - estimate, padding, "symmetric")
    correction = np.zeros_like(padded_estimate)
    depth, height, width = correction.shape

    def add_slab(starts: range, index: int) -> None:
        """The quarters of a slab's cubes are added as cells of the stride."""
        start = starts[index]
        slab = slice(start, start + _BLOCK_LENGTH)
        blocks = _compute_block_corrections(_view_blocks(padded_estimate[slab]), _view_blocks(padded_residual[slab]))
        row_count, column_count = blocks.shape[:2]
        quarters = blocks.reshape(row_count, column_count, _BLOCK_LENGTH, 2, _STRIDE, 2, _STRIDE)
        cells = correction[slab].reshape(_BLOCK_LENGTH, height // _STRIDE, _STRIDE, width // _STRIDE, _STRIDE)
        for row, column in itertools.product(range(2), repeat=2):
            quarter = quarters[:, :, :, row, :, column].transpose(2, 0, 3, 1, 4)
            cells[:, row : row + row_count, :, column : column + column_count] += quarter

    for first_start in 0, _STRIDE:  # every second slab, so that no two tasks overlap
        starts = range(first_start, depth - _STRIDE, _BLOCK_LENGTH)
        map_parallel(partial(add_slab, starts), len(starts))
    return correction[tuple(slice(_STRIDE, _STRIDE + length) for length in noisy.shape)]
