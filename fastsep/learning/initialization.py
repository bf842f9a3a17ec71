"""Initial filters, replacements for unused or duplicate ones, and the recentring of truncated ones."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.banks.base import Bank
from fastsep.learning.problem import LearningProblem, RandomStream

# Re-seeding samples this many patches, and keeps those with the most energy.
_BASE_CANDIDATE_COUNT = 32
_CANDIDATES_PER_FILTER = 4
_DUPLICATE_CORRELATION = 0.99
_EXTENT_QUANTILE = 0.05  # of a waveform's energy, which may lie beyond each end of its extent


@lru_cache(maxsize=4)
def _get_hann_window(size: Shape) -> Array:
    window = np.ones(size)
    for axis_window in np.ix_(*(np.hanning(length + 2)[1:-1] for length in size)):
        window = window * axis_window
    return window


def draw_windowed_noise(filter_count: int, problem: LearningProblem, rng: np.random.Generator) -> Array:
    return rng.standard_normal((filter_count, *problem.filter_shape)) * _get_hann_window(problem.size)


def create_random_bank(problem: LearningProblem, filter_count: int, dtype: np.dtype) -> Bank:
    """Windowed noise, which leads to better local optima than patches of the images do."""
    noise = draw_windowed_noise(filter_count, problem, problem.create_rng(RandomStream.INITIAL_FILTERS))
    return problem.project(noise.astype(dtype), None)


def _extract_patch(image: Array, size: Shape, relative_corner: list[float]) -> Array:
    """The patch whose corner is at these fractions of its range. A small image gives a smaller patch."""
    region = [slice(None)] * (image.ndim - len(size))
    for fraction, image_length, length in zip(relative_corner, image.shape[-len(size) :], size, strict=True):
        start = int(fraction * (max(image_length - length, 0) + 1))
        region.append(slice(start, start + length))
    return image[tuple(region)]


def sample_residual_patches(
    patch_count: int, residuals: Mapping[int, Array], problem: LearningProblem, rng: np.random.Generator
) -> Array:
    """Windowed patches of high residual energy, from the images of all ranks."""
    size = problem.size
    candidates = np.zeros((_BASE_CANDIDATE_COUNT + _CANDIDATES_PER_FILTER * patch_count, *problem.filter_shape))
    image_count = int(problem.communicator.reduce_sum(sum(image_index >= 0 for image_index in residuals)))
    image_indices = rng.integers(image_count, size=len(candidates)).tolist()
    relative_corners = rng.random((len(candidates), len(size))).tolist()
    for candidate, image_index, relative_corner in zip(candidates, image_indices, relative_corners, strict=True):
        if image_index in residuals:
            patch = _extract_patch(residuals[image_index], size, relative_corner)
            candidate[tuple(map(slice, patch.shape))] = problem.backend.to_host(patch)
    candidates = problem.communicator.reduce_sum(candidates) * _get_hann_window(size)
    energies = np.square(candidates).reshape(len(candidates), -1).sum(axis=1)
    patches = candidates[energies.argsort(kind="stable")[-patch_count:]]
    noise_amplitude = 0.01 * (np.abs(patches).max() or 1)  # separates equal or all-zero patches
    return patches + noise_amplitude * draw_windowed_noise(patch_count, problem, rng)


def find_duplicate_filters(
    filters: Array, ndim: int, *, ignore_sign: bool, min_correlation: float = _DUPLICATE_CORRELATION
) -> Array:
    """Mark each unit-norm filter with `ndim` spatial axes that nearly equals an earlier one, up to a shift.

    Such filters get equal codes or share them arbitrarily, so their gradients do not separate them.
    """
    filter_count = len(filters)
    size = filters.shape[-ndim:]
    axes = tuple(range(-ndim, 0))
    grid = [2 * length - 1 for length in size]
    spectra = np.fft.rfftn(filters.reshape(filter_count, -1, *size), grid, axes)
    # The inner product of two magnitude spectra bounds the correlation at every shift, and rules out most pairs.
    magnitudes = np.abs(spectra)
    magnitudes[..., 1:] *= math.sqrt(2)  # the half spectrum omits the conjugates of these frequencies
    magnitudes = magnitudes.reshape(filter_count, -1) / math.sqrt(math.prod(grid))
    is_duplicate = np.zeros(filter_count, bool)
    with limit_blas_threads():
        may_match = np.tril(magnitudes @ magnitudes.T > min_correlation, -1)
    for index in np.flatnonzero(may_match.any(axis=1)):
        candidates = np.flatnonzero(may_match[index] & ~is_duplicate)
        if len(candidates):
            correlations = np.fft.irfftn((spectra[candidates] * spectra[index].conj()).sum(axis=1), grid, axes)
            is_duplicate[index] = (np.abs(correlations) if ignore_sign else correlations).max() > min_correlation
    return is_duplicate


def recenter_filters(filters: Array, ndim: int, *, is_strict: bool = False) -> Array:
    """Roll, in place, each filter that has energy at one edge and none at the other. Returns the `(K, ndim)` shifts.

    Gradient steps cannot translate a filter, so one that grew off-centre would stay truncated. If `is_strict`,
    a filter stays where its roll would move as much energy to the other edge, from which the next call rolls it back.
    """
    shifts = np.zeros((len(filters), ndim), np.int64)
    for axis in range(-ndim, 0):
        length = filters.shape[axis]
        edge_width = math.ceil(length / 8)
        shift_length = math.ceil(length / 16)
        energy_profile = np.square(np.moveaxis(filters, axis, 1)).reshape(len(filters), length, -1).sum(axis=2)
        leading_energy = energy_profile[:, :edge_width].sum(axis=1)
        trailing_energy = energy_profile[:, -edge_width:].sum(axis=1)
        # Both are relative to the energy in an edge of a constant filter.
        larger_energy = np.maximum(leading_energy, trailing_energy) * length / edge_width
        smaller_energy = np.minimum(leading_energy, trailing_energy) * length / edge_width
        is_truncated = (larger_energy > 0.01) & (smaller_energy < np.minimum(0.3 * larger_energy, 0.1)) & (length > 3)
        if is_strict:
            oriented_profile = np.where(
                (leading_energy > trailing_energy)[:, None], energy_profile[:, ::-1], energy_profile
            )
            opposite_energy = oriented_profile[:, : edge_width + shift_length].sum(axis=1) * length / edge_width
            is_truncated &= opposite_energy < 0.5 * larger_energy
        shifts[:, axis] = is_truncated * np.where(leading_energy > trailing_energy, shift_length, -shift_length)
        for shift in shift_length, -shift_length:
            is_selected = shifts[:, axis] == shift
            filters[is_selected] = filters[is_selected].take(np.arange(length) - shift, axis, mode="wrap")
    return shifts


def compute_centering_shifts(filters: Array) -> Array:
    """For each filter of a signal, the taps by which to delay it so that the middle of its extent is its origin."""
    tap_count = filters.shape[-1]
    channels = filters.reshape(len(filters), -1, tap_count)
    energies = np.einsum("kct,kct->kt", channels, channels).astype(float)
    # Noise adds the same energy to every tap, and would pull the extent towards the whole window.
    block_energies = np.add.reduceat(energies, np.arange(8) * tap_count // 8, axis=1) * 8 / tap_count
    energies = np.maximum(energies - 2 * np.sort(block_energies, axis=1)[:, 1:2], 0)
    cumulative = energies.cumsum(axis=1)
    first_taps, last_taps = (
        np.count_nonzero(cumulative < quantile * cumulative[:, -1:], axis=1)
        for quantile in (_EXTENT_QUANTILE, 1 - _EXTENT_QUANTILE)
    )
    return np.where(cumulative[:, -1] > 0, tap_count // 2 - (first_taps + last_taps) // 2, 0)


def center_waveforms(filters: Array) -> Array:
    """As `recenter_filters`, but all the way in one step. An offset of up to a sixteenth of the taps stays."""
    shifts = compute_centering_shifts(filters)
    shifts[np.abs(shifts) <= filters.shape[-1] / 16] = 0
    for index in np.flatnonzero(shifts):
        filters[index] = np.roll(filters[index], shifts[index], axis=-1)
    return shifts[:, None]
