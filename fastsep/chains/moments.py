"""The sufficient statistics of a chain's fit: two spectra and an energy."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.cpu.linalg.chain_systems import to_planar
from fastsep.backends.cpu.transforms.fft import get_fft_plan

# White noise of this relative power is added to x, or a chain would amplify the rounding errors of a smooth x.
_NOISE_FLOOR = 1e-13
_FLOAT64 = np.dtype(np.float64)


class SignalPair(NamedTuple):
    """The output `y` and the input `x` of a periodic convolution. An `x` of None is a unit impulse."""

    y: Array
    x: Array | None = None


class OffsetBounds(NamedTuple):
    """The lowest and the highest offset, along each axis, that a chain's composition may have."""

    lowest: Array
    highest: Array


class Moments:
    """For a kernel with spectrum `H`, the squared error is `energy + sum(power |H|^2 - 2 Re(cross conj(H)))`.

    The spectra are `(row_count, column_count)` halves of real DFTs, weighted so that a plain sum is Parseval's.
    """

    def __init__(self, autocorrelation: Array, correlation: Array, energy: float) -> None:
        self.grid_shape: Shape = autocorrelation.shape
        self.energy = energy
        period = self.grid_shape[-1]
        self._parseval_weights = np.full(period // 2 + 1, 2 / math.prod(self.grid_shape))
        self._parseval_weights[[0, -1] if period % 2 == 0 else 0] /= 2  # these columns are their own conjugates
        self.power = self._to_spectrum(autocorrelation).real.copy()
        self.cross = self._to_spectrum(correlation)
        self.planar_power = to_planar(self.power)
        self.planar_cross = to_planar(self.cross)

    def _to_spectrum(self, lags: Array) -> Array:
        spectrum = get_fft_plan(self.grid_shape, _FLOAT64).compute_fft(lags) * self._parseval_weights
        return spectrum.reshape(-1, len(self._parseval_weights))

    def to_lags(self, spectrum: Array) -> Array:
        """The inverse DFT of a weighted spectrum: a correlation at every lag of the grid."""
        plan = get_fft_plan(self.grid_shape, _FLOAT64)
        return plan.compute_inverse_fft((spectrum / self._parseval_weights).reshape(plan.spectrum.shape))

    def filter_input(self, spectrum: Array) -> tuple[Array, Array]:
        """`power` and `cross` after x is convolved with a kernel of this `spectrum`."""
        return self.power * (spectrum.real**2 + spectrum.imag**2), self.cross * spectrum.conj()


def wrap_offsets(offsets: Array, grid_shape: Shape) -> Array:
    """The flat index on a periodic grid of each of the `(..., ndim)` offsets."""
    indices = tuple(offsets[..., axis] for axis in range(len(grid_shape)))
    return np.asarray(np.ravel_multi_index(indices, grid_shape, mode="wrap"))


def choose_grid_shape(signal_shapes: Sequence[Shape], bounds: OffsetBounds) -> Shape:
    """The smallest periodic grid on which a chain within `bounds` has the error that it has on the signals.

    Such a chain depends on the autocorrelation of x up to a lag of `highest - lowest` only, so a sweep
    costs no more on a larger image.
    """
    lag_counts = (2 * (bounds.highest - bounds.lowest) + 1).tolist()
    grid_shape = []
    for lengths, lag_count in zip(zip(*signal_shapes, strict=True), lag_counts, strict=True):
        has_common_period = len(set(lengths)) == 1
        grid_shape.append(min(lengths[0], lag_count) if has_common_period else lag_count)
    return tuple(grid_shape)


def _correlate_pair(pair: SignalPair) -> tuple[Array, Array]:
    """The periodic autocorrelation of x, and its correlation with y."""
    if pair.x is None:
        impulse = np.zeros(pair.y.shape)
        impulse.flat[0] = 1
        return impulse, pair.y
    plan = get_fft_plan(pair.y.shape, _FLOAT64)
    x_spectrum = plan.compute_fft(pair.x).copy()
    correlation = plan.compute_inverse_fft(plan.compute_fft(pair.y) * x_spectrum.conj())
    autocorrelation = plan.compute_inverse_fft(x_spectrum.real**2 + x_spectrum.imag**2)
    autocorrelation.flat[0] *= 1 + _NOISE_FLOOR
    return autocorrelation, correlation


def _accumulate_lags(total: Array, values: Array, first_lag: Array) -> None:
    """Add one period of `total`, from `first_lag` on, of the periodic `values`."""
    lags = np.ix_(*(np.arange(first, first + length) for first, length in zip(first_lag, total.shape, strict=True)))
    target_index = tuple(lag % length for lag, length in zip(lags, total.shape, strict=True))
    source_index = tuple(lag % length for lag, length in zip(lags, values.shape, strict=True))
    total[target_index] += values[source_index]


def compute_moments(pairs: Sequence[SignalPair], bounds: OffsetBounds) -> Moments:
    """The moments of all `pairs` together, for chains within `bounds`."""
    grid_shape = choose_grid_shape([pair.y.shape for pair in pairs], bounds)
    autocorrelation = np.zeros(grid_shape)
    correlation = np.zeros(grid_shape)
    energy = 0.0
    for pair in pairs:
        pair_autocorrelation, pair_correlation = _correlate_pair(pair)
        _accumulate_lags(autocorrelation, pair_autocorrelation, -(np.array(grid_shape) // 2))
        _accumulate_lags(correlation, pair_correlation, bounds.lowest)
        energy += float(np.square(pair.y).sum())
    return Moments(autocorrelation, correlation, energy)
