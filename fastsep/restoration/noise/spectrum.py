"""The spectrum that has given band powers. A block's DCT leaks power between frequencies, and this undoes it."""

from functools import cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.transforms.dct import compute_dct_basis
from fastsep.restoration.noise.blocks import BLOCK_SHAPE

_GRID_LENGTH = 64  # of the DFT grid of the result
_INTERPOLATION_WIDTH = 0.7  # in bands
_ITERATION_COUNT = 5


class _AxisMaps(NamedTuple):
    """Between the coefficients of a block and the non-negative frequencies of the grid, along one axis."""

    response: Array  # (coefficients, frequencies): the weights with which a coefficient's power averages a spectrum
    interpolation: Array  # (frequencies, coefficients)


@cache
def _create_axis_maps() -> _AxisMaps:
    length = BLOCK_SHAPE[0]
    response = np.abs(np.fft.rfft(compute_dct_basis(length).T, _GRID_LENGTH)) ** 2 / _GRID_LENGTH
    response[:, 1:-1] *= 2
    distances = 2 * length * np.fft.rfftfreq(_GRID_LENGTH)[:, None] - np.arange(length)
    weights = np.exp(-0.5 * (distances / _INTERPOLATION_WIDTH) ** 2)
    return _AxisMaps(response, weights / weights.sum(axis=1, keepdims=True))


def fit_spectrum(band_powers: Array) -> Array:
    """The variance at each frequency of a DFT grid, by smooth multiplicative corrections."""
    response, interpolation = _create_axis_maps()
    band_powers = band_powers + 1e-6 * band_powers.mean()
    spectrum = np.ones((len(interpolation),) * 2)
    for _ in range(_ITERATION_COUNT):
        errors = np.log(np.r_[1, band_powers].reshape(BLOCK_SHAPE) / (response @ spectrum @ response.T))
        errors[0, 0] = (errors[0, 1] + errors[1, 0]) / 2  # the mean of a block is not a band
        spectrum *= np.exp(interpolation @ errors @ interpolation.T)
    folded_indices = np.abs(np.fft.fftfreq(_GRID_LENGTH, 1 / _GRID_LENGTH)).astype(int)
    return np.asarray(spectrum[np.ix_(folded_indices, folded_indices)])
