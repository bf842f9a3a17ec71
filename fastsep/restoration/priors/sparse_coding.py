"""The sparse-coding prior: encode a chunk with an l1 penalty, and reconstruct it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastsep._monitor import Callback, Step, warn_convergence
from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.coding.encode import encode
from fastsep.coding.target import resolve_lowpass
from fastsep.restoration.chunks.statistics import PlaneStatistics
from fastsep.restoration.color import from_opponent, to_opponent
from fastsep.restoration.constant_regions import limit_overshoot
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.planes import Planes
from fastsep.restoration.priors.biharmonic import center_planes, interpolate_holes, normalize_planes
from fastsep.restoration.priors.protocol import PriorInputs

_TOLERANCE = 0.003  # the relative duality gap
_HOLE_TOLERANCE = 0.0005  # with a given lam, which may be so small that the objective hardly constrains a hole
_MAX_ITERATIONS = 2000
_MAX_DENOISING_ITERATIONS = 50  # with the default lam, whose residual is limited afterwards
_INPAINTING_LAM_PER_DEVIATION = 0.05
_LOWPASS_DECAY_LENGTHS = 7  # in the halo
_WIDE_HOLE_LENGTH = 15  # of a hole from which the trend is interpolated
_RESIDUAL_WINDOW_LENGTH = {1: 101, 2: 11, 3: 5}  # by the number of spatial axes
_RESIDUAL_ENERGY_MARGIN = 1.15  # for the sampling error in such a window
_MAX_RESIDUAL = 4.0  # in sigmas


class CodingParameters(NamedTuple):
    lam: Array  # (images, 1) or (1, 1)
    statistics: PlaneStatistics | None
    sigma: float | None
    hole_tol: float = _TOLERANCE


class _Reconstruction(NamedTuple):
    values: Array
    code_counts: Array  # the number of non-zero codes at each pixel
    gap: float


def _compute_denoising_lam(sigma: float, deviation: Array) -> Array:
    """The best lam grows faster than sigma, as noise masks the fine detail. Fitted on the Kodak photographs."""
    return sigma * np.maximum(3.4 * (sigma / np.maximum(deviation, sigma)) ** 0.4, 0.5)


def _create_iteration_limit(max_iter: int) -> Callback:
    """Unlike the `max_iter` of `encode`, this gives no warning about options that the caller does not have."""

    def stop_at_limit(step: Step) -> None:
        if step.n_iter >= max_iter:
            raise StopIteration

    return stop_at_limit


def _estimate_noise(planes: Planes, reconstruction: _Reconstruction, sigma: float) -> Array:
    """The part of the residual that is noise. The rest is the l1 penalty's bias, and detail that the bank lacks.

    A lasso has one degree of freedom for each non-zero code (Zou, Hastie and Tibshirani, 2007). So in a window with
    n pixels and k codes, Stein's unbiased risk estimate for removing `gain * residual` is least at
    `gain = (n - k) sigma^2 / |residual|^2`, where it is below the risk of the input.
    """
    known = np.ones((), planes.values.dtype) if planes.known is None else planes.known.astype(planes.values.dtype)
    with np.errstate(over="ignore"):
        residual = ((planes.values - reconstruction.values) * known / sigma).clip(-1e12, 1e12)
    window_length = _RESIDUAL_WINDOW_LENGTH[len(planes.spatial_axes)]
    clipped = residual.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)
    energy = average_locally(residual * residual, window_length)
    degrees_of_freedom = average_locally(known - reconstruction.code_counts, window_length)
    gain = (_RESIDUAL_ENERGY_MARGIN * degrees_of_freedom / (energy + 1e-12)).clip(0, 1)
    return sigma * gain * clipped


@dataclass(frozen=True)
class SparseCodingPrior:
    bank: Bank
    needs_statistics = True

    @property
    def ndim(self) -> int:
        return self.bank.ndim

    @property
    def halo_width(self) -> int:
        decay_length = math.sqrt(resolve_lowpass("auto", self.bank.size) or 0)
        return math.ceil(_LOWPASS_DECAY_LENGTHS * decay_length) + 2 * max(self.bank.size)

    def estimate_parameters(self, inputs: PriorInputs) -> CodingParameters:
        if inputs.lam is not None:
            return CodingParameters(np.full((1, 1), inputs.lam), inputs.statistics, None, _HOLE_TOLERANCE)
        assert inputs.statistics is not None
        if inputs.sigma is None:
            lam = _INPAINTING_LAM_PER_DEVIATION * inputs.statistics.pool_deviation()
        else:
            lam = _compute_denoising_lam(inputs.sigma, inputs.statistics.pool_deviation(include_means=True))
        lam *= self.bank.typical_norm
        return CodingParameters(np.where(lam > 0, lam, lam.max() or 1), inputs.statistics, inputs.sigma)

    def _pad_signals(self, planes: Planes) -> tuple[Planes, slice]:
        """Signals with unknown samples at both ends, for the codes of truncated events; and the original range."""
        if self.ndim > 1:
            return planes, slice(None)
        width = self.bank.size[0] // 2
        padding = ((0, 0), (0, 0), (width, width))
        known = np.ones(planes.values.shape, bool) if planes.known is None else planes.known
        padded = Planes(np.pad(planes.values, padding), np.pad(known, padding))
        return padded, slice(width, width + planes.values.shape[2])

    def _reconstruct_planes(
        self, planes: Planes, lam: Array, max_iter: int, tol: float = _TOLERANCE
    ) -> _Reconstruction:
        padded, original_range = self._pad_signals(planes)
        scale = planes.broadcast_per_plane(
            lam.max() / lam
        )  # `encode` takes one lam, so each image is scaled to suit it
        result = encode(
            padded.values * scale,
            self.bank,
            lam.max(),
            lowpass=resolve_lowpass("auto", self.bank.size),  # the Tikhonov filter, whose reach `halo_width` bounds
            weights=padded.known,
            channel_axis=(0, 1),
            tol=tol,
            max_iter=max_iter + 1,
            callback=_create_iteration_limit(max_iter),
        )
        code_counts = np.zeros(padded.values.shape, padded.values.dtype)
        np.add.at(code_counts.reshape(-1), result.codes.positions, code_counts.dtype.type(1))
        values = result.reconstruct()[..., original_range] / scale
        return _Reconstruction(values, code_counts[..., original_range], result.gap)

    def _reconstruct_to_tolerance(self, planes: Planes, lam: Array, tol: float = _TOLERANCE) -> Array:
        reconstruction = self._reconstruct_planes(planes, lam, _MAX_ITERATIONS, tol)
        if reconstruction.gap > _TOLERANCE:
            warn_convergence(
                f'method="l1" stopped after {_MAX_ITERATIONS} iterations with a relative duality gap of '
                f"{reconstruction.gap:.3g}, above {_TOLERANCE}; a larger lam converges faster"
            )
        return reconstruction.values

    def _denoise_channels(self, planes: Planes, parameters: CodingParameters) -> Array:
        if parameters.sigma is None:
            return self._reconstruct_to_tolerance(planes, parameters.lam)
        reconstruction = self._reconstruct_planes(planes, parameters.lam, _MAX_DENOISING_ITERATIONS)
        return planes.values - _estimate_noise(planes, reconstruction, parameters.sigma)

    def denoise_chunk(self, planes: Planes, parameters: CodingParameters) -> Array:
        if planes.known is not None and (planes.known != planes.known[:, :1]).any():
            return self._denoise_channels(planes, parameters)  # the opponent transform needs all channels of a pixel
        return from_opponent(self._denoise_channels(Planes(to_opponent(planes.values), planes.known), parameters))

    def _interpolate_trend(self, planes: Planes, statistics: PlaneStatistics) -> Array | float:
        """The large-scale part, across holes that are wider than codes and the smooth part reach; else zero."""
        assert planes.known is not None
        weights = planes.known.astype(planes.values.dtype)
        if self.ndim > 2 or average_locally(weights, _WIDE_HOLE_LENGTH).all():
            return 0.0
        window_length = 2 * max(self.bank.size) + 1
        if self.ndim == 2:
            normalized, normalization = normalize_planes(planes, statistics._replace(mean=0 * statistics.mean))
            return average_locally(normalization.denormalize_values(interpolate_holes(normalized)), window_length)
        # A signal's gap is bridged linearly between local means, which its oscillations do not tilt.
        trend = average_locally(planes.values, window_length)
        known_fraction = average_locally(weights, window_length)
        for plane in map(tuple, np.argwhere(planes.known.any(axis=2))):
            indices = np.flatnonzero(planes.known[plane])
            means = trend[plane][indices] / known_fraction[plane][indices]
            trend[plane] = np.interp(np.arange(trend.shape[2]), indices, means)
        return trend

    def inpaint_chunk(self, planes: Planes, parameters: CodingParameters) -> Array:
        assert parameters.statistics is not None
        centered, offset = center_planes(planes, parameters.statistics)
        if not centered.values.any():
            return offset + centered.values
        trend = self._interpolate_trend(centered, parameters.statistics)
        detrended = Planes(centered.values - trend, centered.known)
        estimate = trend + self._reconstruct_to_tolerance(detrended, parameters.lam, parameters.hole_tol)
        # An event's onset may be hidden beside a flat baseline, so a signal's window holds a whole filter.
        return offset + limit_overshoot(centered, estimate, 4 * self.bank.size[0] if self.ndim == 1 else None)
