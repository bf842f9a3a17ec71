"""Slices with more noise than the estimate for their volume, such as the weak bands of a spectrometer."""

import numpy as np

from fastsep._types import Array
from fastsep.restoration.noise.estimate import estimate_sigma

_MIN_SLICE_LENGTH = 32
_MAX_SAMPLED_LENGTH = 96  # of a slice, along each axis
_MIN_SIGMA_RATIO = 1.4  # of the noisiest slice to the volume's estimate
_BLOCK_LENGTH = 4  # in coefficients
_DECILE_FACTORS = (0.76, 1.21)  # the lower and upper decile of a block's root mean square, for unit noise
_MAX_DECILE_RATIO = 1.35  # between the sigmas that they imply


def _measure_uniform_sigmas(slices: Array) -> Array:
    """The level of each slice's diagonal Haar detail if that is as uniform as noise, unlike structure; else zero."""
    detail = np.diff(np.diff(slices[:, :_MAX_SAMPLED_LENGTH, :_MAX_SAMPLED_LENGTH], axis=1)[:, ::2], axis=2)[..., ::2]
    blocks = np.lib.stride_tricks.sliding_window_view(detail.astype(float) / 2, (_BLOCK_LENGTH,) * 2, (1, 2))
    levels = np.sqrt(np.square(blocks[:, ::2, ::2]).mean(axis=(3, 4)))
    lower, upper = (np.quantile(levels, (0.1, 0.9), axis=(1, 2)).T / _DECILE_FACTORS).T
    return np.where(upper < _MAX_DECILE_RATIO * lower, (lower + upper) / 2, 0)


def estimate_slice_sigmas(volume: Array) -> Array | None:
    """For `(D, H, W)` with an estimated sigma of one: that of each slice along the first axis or the last.

    The result broadcasts to the volume, and is at least one. It is None if no slice has significantly more noise.
    """
    for axis in 0, 2:
        slices = np.moveaxis(volume, axis, 0)
        if min(slices.shape[1:]) < _MIN_SLICE_LENGTH:
            continue
        levels = _measure_uniform_sigmas(slices)
        if levels.max() > _MIN_SIGMA_RATIO * max(levels.min(), 1):
            sigmas = np.ones(len(slices), volume.dtype)
            for index in np.flatnonzero(levels > 1):  # the estimator also discounts uniform texture
                sigmas[index] = max(min(estimate_sigma(slices[index]), levels[index]), 1)
            if sigmas.max() > _MIN_SIGMA_RATIO * sigmas.min():
                return np.moveaxis(sigmas[:, None, None], 0, axis)
    return None
