"""Functions of the frequency, on the grid of a real DFT."""

import numpy as np

from fastsep._types import Array, Shape

_SPECTRUM_FLOOR = 0.05  # over the mean; no estimate of the noise is accurate below it


def compute_frequencies(grid_shape: Shape) -> tuple[Array, ...]:
    """In cycles per pixel, as one broadcastable array for each axis."""
    return np.ix_(*map(np.fft.fftfreq, grid_shape[:-1]), np.fft.rfftfreq(grid_shape[-1]))


def compute_radii(grid_shape: Shape) -> Array:
    return np.sqrt(sum(np.square(axis, dtype=np.float32) for axis in compute_frequencies(grid_shape)))


def sample_noise_spectrum(folded_spectrum: Array | None, grid_shape: Shape, floor: float = _SPECTRUM_FLOOR) -> Array:
    """From `fold_spectrum`'s frequencies of the last two axes. None is white noise."""
    if folded_spectrum is None:
        return np.ones((), np.float32)
    rows, columns = (
        np.rint(2 * np.abs(axis) * (len(folded_spectrum) - 1)).astype(int)
        for axis in compute_frequencies(grid_shape)[-2:]
    )
    return np.maximum(folded_spectrum[rows, columns], floor).astype(np.float32)
