"""Choosing the supports: successive halving over regular layouts, whose taps are exchanged greedily."""

import math
from dataclasses import dataclass

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.linalg.chain_systems import ChainSpectra
from fastsep.backends.cpu.linalg.stepwise_regression import select_taps
from fastsep.banks.chain import compute_extent
from fastsep.chains.als import ChainFit, initialize_fit, run_als, select_best_fits
from fastsep.chains.moments import Moments, OffsetBounds, wrap_offsets
from fastsep.chains.normal_equations import Support
from fastsep.chains.supports import generate_layouts, list_grid_points

MAX_RETAINED_FIT_COUNT = 4  # layouts that pass the first stage
_CANDIDATE_COUNT = 400  # offsets whose exact gain is computed
_SWAP_COUNT = 3  # taps that enter a kernel, and leave it, in one exchange
_MAX_GROWTH = 12  # taps that a kernel gains in one exchange while the budget allows
_EXCHANGE_INTERVAL = 3  # sweeps


@dataclass(frozen=True)
class _TapExchange:
    """Adds to a kernel the taps that lower the error most, then drops those that raise it least."""

    tap_budget: int
    bounds: OffsetBounds

    def select_support(self, fit: ChainFit, spectra: ChainSpectra, k: int) -> Support:
        support = fit.supports[k]
        if fit.sweep_count % _EXCHANGE_INTERVAL:
            return support
        offsets = self._select_offsets(fit, spectra, k)
        return support if np.array_equal(offsets, support.offsets) else Support(offsets, fit.moments.grid_shape)

    def _list_feasible_offsets(self, fit: ChainFit, k: int) -> Array:
        """The offsets, within one period around kernel `k`, that keep the composition within its bounds."""
        periods = np.array(fit.moments.grid_shape)
        chain_lowest, chain_highest = compute_extent(fit.offsets)
        kernel_lowest = fit.supports[k].offsets.min(axis=0)
        kernel_highest = fit.supports[k].offsets.max(axis=0)
        centre = (kernel_lowest + kernel_highest) // 2
        first = np.maximum(kernel_lowest + self.bounds.lowest - chain_lowest, centre - periods // 2)
        last = np.minimum(kernel_highest + self.bounds.highest - chain_highest, centre + (periods - 1) // 2)
        return list_grid_points(np.maximum(last - first + 1, 0).tolist()) + first

    def _select_offsets(self, fit: ChainFit, spectra: ChainSpectra, k: int) -> Array:
        moments = fit.moments
        offsets = fit.supports[k].offsets
        feasible = self._list_feasible_offsets(fit, k)
        power, cross = moments.filter_input(spectra.multiply_other_kernels(k))
        autocorrelation = moments.to_lags(power)
        correlation = moments.to_lags(cross)
        if len(feasible) == 0 or autocorrelation.flat[0] <= 0:
            return offsets

        # The candidates are the present offsets, and those at which the error's gradient is largest.
        negative_gradient = correlation - moments.to_lags(power * (fit.weight * spectra.get_kernel_spectrum(k)))
        magnitudes = np.abs(negative_gradient.take(wrap_offsets(feasible, moments.grid_shape)))
        largest = np.argpartition(-magnitudes, min(_CANDIDATE_COUNT, len(feasible) - 1))[:_CANDIDATE_COUNT]
        candidates = np.concatenate([offsets, feasible[np.sort(largest)]])

        # The unused budget is divided among the kernels that this sweep has yet to update.
        unused_count = self.tap_budget - sum(map(len, fit.kernels))
        target_count = len(offsets) + math.ceil(unused_count / (len(fit.kernels) - k))
        max_count = min(target_count, len(offsets) + _MAX_GROWTH) + _SWAP_COUNT
        correlations = correlation.take(wrap_offsets(candidates, moments.grid_shape))
        return candidates[select_taps(autocorrelation, candidates, correlations, len(offsets), max_count, target_count)]


def _locate_atom(moments: Moments) -> tuple[Array, float]:
    """The circular mean of the atom's energy, and the distance from it that contains 99.9% of that energy."""
    energies = np.square(moments.to_lags(moments.cross)).ravel()
    periods = np.array(moments.grid_shape)
    points = list_grid_points(moments.grid_shape)
    resultant = energies @ np.exp(2j * np.pi * points / periods)
    is_localized = np.abs(resultant) > 0.1 * energies.sum()
    centre = np.rint(np.angle(resultant) * periods / (2 * np.pi) * is_localized).astype(int)
    distances = np.abs((points - centre + periods // 2) % periods - periods // 2).max(axis=1)
    cumulative_energy = np.cumsum(np.bincount(distances, energies))
    return centre, float(np.searchsorted(cumulative_energy, 0.999 * energies.sum()))


def _list_layouts(moments: Moments, tap_budget: int, bounds: OffsetBounds) -> list[list[Array]]:
    centre, radius = _locate_atom(moments)
    layouts = list(generate_layouts(tap_budget, centre.clip(*bounds), radius, bounds))
    if centre.any() and (np.abs(centre) < radius / 2).all():  # an atom that fills its bounds is off-centre by chance
        layouts += generate_layouts(tap_budget, np.zeros_like(centre), radius, bounds)
    return layouts


def search_supports(
    moments: Moments,
    tap_budget: int,
    bounds: OffsetBounds,
    restart_count: int,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
) -> ChainFit:
    """The best chain found within `bounds` that has at most `tap_budget` taps."""
    exchange = _TapExchange(tap_budget, bounds)

    def refine_fit(fit: ChainFit, sweep_fraction: float) -> ChainFit:
        run_als(fit, math.ceil(sweep_fraction * max_iter), tol, 4 * _EXCHANGE_INTERVAL, exchange.select_support)
        return fit

    best_fits: list[ChainFit] = []
    for layout in _list_layouts(moments, tap_budget, bounds):
        supports = [Support(offsets, moments.grid_shape) for offsets in layout]
        start_count = restart_count if len(supports) > 1 else 1  # the problem of a single kernel is convex
        starts = [initialize_fit(moments, supports, rng) for _ in range(start_count)]
        for fit in starts:
            run_als(fit, max_iter // 15)
        (best_start,) = select_best_fits(starts, 1)
        best_fits = select_best_fits([*best_fits, refine_fit(best_start, 0.1)], MAX_RETAINED_FIT_COUNT)
    refined_fits = select_best_fits([refine_fit(fit, 0.3) for fit in best_fits], 2)
    return select_best_fits([refine_fit(fit, 1.0) for fit in refined_fits], 1)[0]
