"""The data step of `deblur`, for an image that continues beyond its frame.

With the blur `A` from a larger grid to the known pixels `y`, the noise's spectrum `C`, and the variance `q` of an
estimate's error, the step from the estimate `z` is its Gaussian posterior mean::

    z + q A' (q A A' + C)^-1 (y - A z)

The system is solved by conjugate gradients, preconditioned by its periodic form, which is exact away from the frame.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array, Shape
from fastsep.restoration.inverse.frequencies import sample_noise_spectrum
from fastsep.restoration.inverse.psf import Psf
from fastsep.restoration.planes import Planes

_MIN_GRID_MARGIN = 2  # between the two ends of the periodic grid
_MAX_ITERATIONS = 60
_TOLERANCE = 0.5  # the squared error of a step over that of its input, times the thickness of the boundary layer


def _compute_inner_product(first: Array, second: Array) -> float:
    return float(np.vdot(first, second))


class BlurOperator:
    """For one `(1, channels, *frame_shape)` image, with a sigma and a folded spectrum for each channel."""

    def __init__(self, planes: Planes, psf: Psf, sigmas: Array, spectra: Sequence[Array | None]) -> None:
        self._fft: Any = load_module("scipy.fft")
        self._axes = planes.spatial_axes
        dtype = planes.values.dtype
        frame_shape = planes.values.shape[2:]
        self.grid_shape: Shape = tuple(
            self._fft.next_fast_len(length + tap_count - 1 + _MIN_GRID_MARGIN, real=True) if tap_count > 1 else length
            for length, tap_count in zip(frame_shape, psf.taps.shape, strict=True)
        )
        starts = (np.subtract(self.grid_shape, frame_shape) // 2).tolist()
        self.frame = tuple(slice(start, start + length) for start, length in zip(starts, frame_shape, strict=True))
        self._observed = self.extend_frame(planes.values, "constant")
        known = np.ones(planes.values.shape, dtype) if planes.known is None else planes.known.astype(dtype)
        self._known = self.extend_frame(known, "constant")
        self._boundary_size = sum(math.prod(frame_shape) / length for length in frame_shape) * len(sigmas)
        self._response = psf.compute_response(self.grid_shape, dtype)
        powers = [
            np.broadcast_to(float(sigma) ** 2 * sample_noise_spectrum(spectrum, self.grid_shape), self._response.shape)
            for sigma, spectrum in zip(sigmas, spectra, strict=True)
        ]
        self._noise_power = np.array(powers, dtype)

    def extend_frame(self, values: Array, mode: Any) -> Array:
        """Pad the last axes from the frame to the grid."""
        padding = [
            (bounds.start, length - bounds.stop) for bounds, length in zip(self.frame, self.grid_shape, strict=True)
        ]
        return np.asarray(np.pad(values, [(0, 0)] * (values.ndim - len(padding)) + padding, mode))

    def _filter_grid(self, response: Array, values: Array) -> Array:
        spectrum = self._fft.rfftn(values, axes=self._axes)
        spectrum *= response
        return np.asarray(self._fft.irfftn(spectrum, self.grid_shape, self._axes, overwrite_x=True))

    def _solve_system(self, covariance: Array, residual: Array) -> Array:
        """Of the periodic `covariance`, restricted to the known pixels. `residual` is overwritten."""
        precision = 1 / covariance
        solution = np.zeros_like(residual)
        direction = np.zeros_like(residual)
        previous_energy = math.inf
        for _ in range(_MAX_ITERATIONS):
            preconditioned = self._known * self._filter_grid(precision, residual)
            # This bounds the squared error of the step, in units of the input's error.
            energy = _compute_inner_product(residual, preconditioned)
            if energy <= _TOLERANCE * self._boundary_size * (previous_energy < math.inf):
                break
            direction = preconditioned + energy / previous_energy * direction
            product = self._known * self._filter_grid(covariance, direction)
            step_size = energy / _compute_inner_product(direction, product)
            solution += step_size * direction
            residual -= step_size * product
            previous_energy = energy
        return solution

    def apply_data_step(self, deviation: float, estimate: Array) -> Array:
        """For an estimate on the grid whose error has about this standard `deviation`."""
        error_power = deviation**2
        residual = self._known * (self._observed - self._filter_grid(self._response, estimate))
        solution = self._solve_system(error_power * np.square(np.abs(self._response)) + self._noise_power, residual)
        return estimate + self._filter_grid(error_power * self._response.conj(), solution)
