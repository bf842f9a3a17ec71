"""Predicting which transform along the first axis gives a volume the least error, without running the denoiser.

Each slice is cut into blocks and transformed by the DCT, and then all by the transform in question. The error of
an ideal shrinkage is about the number of coefficients that exceed the noise (Donoho and Johnstone, 1994).
"""

import math

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.transforms.dct import compute_dct_basis

_BLOCK_LENGTH = 8
_MAX_BLOCK_COUNT = 16  # along each axis of a slice


def sample_coefficients(slices: Array) -> Array:
    """The `(D, coefficients)` DCT of evenly spaced blocks of `(D, H, W)`."""
    for axis in 1, 2:
        block_length = min(_BLOCK_LENGTH, slices.shape[axis])
        block_count = min(slices.shape[axis] // block_length, _MAX_BLOCK_COUNT)
        starts = np.linspace(0, slices.shape[axis] - block_length, block_count).astype(int)
        blocks = np.moveaxis(slices, axis, -1)[..., starts[:, None] + np.arange(block_length)]
        coefficients = np.tensordot(blocks, compute_dct_basis(block_length).astype(slices.dtype), 1)
        slices = np.moveaxis(coefficients.reshape(*blocks.shape[:2], -1), -1, axis)
    return slices.reshape(len(slices), -1)


def estimate_risk(coefficients: Array) -> float:
    """For coefficients `c` plus unit noise, the unbiased estimate of the mean of `1 - exp(-c^2 / 4)`."""
    return 1 - math.sqrt(2) * float(np.exp(-0.5 * np.square(coefficients.clip(-10, 10))).mean())


def estimate_local_risk(coefficients: Array) -> float:
    """The risk after a DCT of runs of consecutive slices, which stands for denoising the orthogonal planes."""
    run_length = min(_BLOCK_LENGTH, len(coefficients))
    starts = np.linspace(0, len(coefficients) - run_length, math.ceil(len(coefficients) / run_length)).astype(int)
    runs = coefficients[starts[:, None] + np.arange(run_length)]
    return estimate_risk(compute_dct_basis(run_length).T.astype(runs.dtype) @ runs)
