"""`(shift + D D^T)^-1` on a periodic grid, where the DFT diagonalises it up to the channels."""

from weakref import WeakKeyDictionary

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.common.periodic import wrap_filters
from fastsep.backends.protocol import Backend
from fastsep.banks.base import Bank

# The solvers of a stack or a training set share one decomposition, which lives as long as the bank.
_decompositions: WeakKeyDictionary[Bank, tuple[Shape, Array, Array]] = WeakKeyDictionary()


def _decompose_cross_spectrum(bank: Bank, grid_shape: Shape) -> tuple[Array, Array]:
    """The eigenvalues `(C, *frequencies)` and eigenvectors `(C, C, *frequencies)` of D D^H."""
    cached = _decompositions.get(bank)
    if cached is not None and cached[0] == grid_shape:
        return cached[1:]
    filters = bank.get_structure().to_dense(np.dtype(float))
    channel_count = filters.shape[1]
    job = f"ADMM's {channel_count} x {channel_count} system for each frequency of a grid of {grid_shape}"
    _checks.require_memory(40 * channel_count**2 * np.prod(grid_shape, dtype=float), job)
    # The cross-correlations between the channels are short, so only they are transformed on the large grid.
    axes = tuple(range(-bank.ndim, 0))
    lag_shape = [2 * taps - 1 for taps in bank.size]
    spectra = np.fft.rfftn(filters, lag_shape, axes)
    correlations = np.fft.irfftn(np.einsum("ki...,kj...->ij...", spectra, spectra.conj()), lag_shape, axes)
    wrapped = wrap_filters(np.fft.fftshift(correlations, axes).reshape(-1, *lag_shape), grid_shape)
    cross_spectrum = np.moveaxis(np.fft.rfftn(wrapped, axes=axes), 0, -1)
    values, vectors = np.linalg.eigh(cross_spectrum.reshape(*cross_spectrum.shape[:-1], channel_count, channel_count))
    values = np.ascontiguousarray(np.moveaxis(np.maximum(values, 0), -1, 0))
    vectors = np.ascontiguousarray(np.moveaxis(vectors, (-2, -1), (0, 1)))
    _decompositions[bank] = grid_shape, values, vectors
    return values, vectors


class GramInverse:
    def __init__(self, bank: Bank, grid_shape: Shape, dtype: np.dtype, backend: Backend) -> None:
        self._backend = backend
        self._grid_shape = grid_shape
        self._eigenvectors = None
        if bank.n_channels is None:
            eigenvalues = bank.get_operator(dtype, backend).compute_power_spectrum(grid_shape)
        else:
            eigenvalues, eigenvectors = _decompose_cross_spectrum(bank, grid_shape)
            self._eigenvectors = eigenvectors.astype(np.result_type(dtype, np.complex64), copy=False)
        self._eigenvalues = eigenvalues.astype(dtype, copy=False)

    def solve_system(self, image: Array, shift: float) -> Array:
        fft_plan = self._backend.get_fft_plan(self._grid_shape, image.dtype)
        gains = 1 / (shift + self._eigenvalues)
        if self._eigenvectors is None:
            spectrum = fft_plan.compute_fft(image)
            spectrum *= gains
            return fft_plan.compute_inverse_fft(spectrum)
        spectra = np.stack([fft_plan.compute_fft(channel).conj() for channel in image])
        components = gains * np.einsum("ij...,i...->j...", self._eigenvectors, spectra).conj()
        return np.stack(
            [
                fft_plan.compute_inverse_fft(part)
                for part in np.einsum("ij...,j...->i...", self._eigenvectors, components)
            ]
        )
