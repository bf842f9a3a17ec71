"""The generalised Anscombe transform, which makes Poisson-Gaussian noise of unit variance, and its inverse.

It is written relative to a reference signal, so that it tends to a division by sigma as the gain tends to zero.
"""

import math
from typing import NamedTuple

import numpy as np

from fastsep._types import Array

ANSCOMBE_SHIFT = 3 / 8  # in photons
_MIN_ROOT = math.sqrt(ANSCOMBE_SHIFT)  # the root of the shifted count at a signal without photons
_MAX_DEFICIT = 3.0  # in photons; a value further below zero contradicts the model, and is kept


class Stabilizer(NamedTuple):
    """Arrays that broadcast against the planes."""

    reference: Array  # a signal
    sigma: Array  # at the reference, including the shift
    relative_gain: Array  # over that sigma

    def _standardize_values(self, values: Array) -> Array:
        return np.asarray((values - self.reference) / self.sigma)

    def stabilize_values(self, values: Array) -> Array:
        standardized = self._standardize_values(values)
        if not self.relative_gain.any():
            return standardized
        relative_variance = 1 + self.relative_gain * standardized
        np.divide(-1, self.relative_gain, out=standardized, where=relative_variance < 0)
        return np.asarray(2 * standardized / (1 + np.sqrt(np.maximum(relative_variance, 0))))

    def subtract_noise(self, values: Array, stabilized: Array, noise: Array) -> Array:
        """The signal, given the `noise` of `stabilized`.

        The closed-form unbiased inverse is that of Makitalo and Foi (IEEE Trans. Image Processing, 2013).
        """
        gain = self.relative_gain
        if not gain.any():
            return np.asarray(values - self.sigma * noise)
        estimate = stabilized - noise
        min_root = _MIN_ROOT * np.abs(gain)
        root = 1 + gain / 2 * estimate
        np.divide(2 * (min_root - 1), gain, out=estimate, where=root < min_root)
        reciprocal = np.abs(gain) / (2 * np.maximum(root, min_root))  # of the transform in its usual form
        bias = 1 / 4 + reciprocal * (_MIN_ROOT / 2 + reciprocal * (5 * _MIN_ROOT / 4 * reciprocal - 11 / 8))
        signal = estimate + gain * (np.square(estimate) / 4 + bias)
        deficit = np.minimum(1 + gain * (self._standardize_values(values) + _MAX_DEFICIT * gain), 0)
        signal += np.divide(deficit, gain, out=deficit, where=deficit < 0)
        return np.asarray(self.reference + self.sigma * signal)
