"""The point spread function of `deblur`."""

from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._loading import load_module
from fastsep._types import Array, Shape
from fastsep.backends.common.periodic import wrap_filters

_MIN_RELATIVE_SUM = 1e-6  # over the sum of the magnitudes
_NEGLIGIBLE_MASS = 1e-7  # relative, of the outer taps that are trimmed along one axis


class Psf(NamedTuple):
    taps: Array  # they sum to one, and the origin is at `shape // 2`
    gain: float  # the sum of the taps that were given

    def measure_widths(self) -> Array:
        """The standard deviation of the magnitudes along each axis, in pixels."""
        weights = np.abs(self.taps).ravel()
        positions = np.indices(self.taps.shape).reshape(self.taps.ndim, -1)
        return np.sqrt(np.cov(positions, aweights=weights, bias=True).diagonal())

    def compute_response(self, grid_shape: Shape, dtype: np.dtype) -> Array:
        """The real DFT on a periodic grid."""
        return np.asarray(load_module("scipy.fft").rfftn(wrap_filters(self.taps[None].astype(dtype), grid_shape)[0]))


def _trim_margins(taps: Array) -> Array:
    """Remove negligible taps from both ends alike, which keeps the origin."""
    for axis in range(taps.ndim):
        profile = np.abs(np.moveaxis(taps, axis, 0)).reshape(taps.shape[axis], -1).sum(axis=1)
        margin = np.count_nonzero(np.cumsum(profile + profile[::-1]) < _NEGLIGIBLE_MASS)
        taps = taps.take(np.arange(margin, len(profile) - margin), axis)
    return taps


def read_psf(psf: Any) -> Psf:
    taps = _checks.check_finite(_checks.as_real_array(psf, "psf"), "psf").astype(float)
    if taps.ndim not in (2, 3):
        raise ValueError(f"psf must have two axes, or three for a volume, but its shape is {taps.shape}")
    magnitude = float(np.abs(taps).max()) or 1.0
    taps /= magnitude
    if abs(total := float(taps.sum())) <= _MIN_RELATIVE_SUM * np.abs(taps).sum():
        raise ValueError("psf sums to zero, so the blurred image holds no information about the brightness")
    return Psf(_trim_margins(taps / total), magnitude * total)
