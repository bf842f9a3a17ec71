"""The constraint of `learn(kind="chain")`: each filter is a unit-norm chain that fits the bank's size."""

import math

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.periodic import wrap_filters
from fastsep.banks.base import Bank
from fastsep.banks.chain import Chain, ChainBank
from fastsep.chains.als import ChainFit, run_als, select_best_fits
from fastsep.chains.moments import Moments, OffsetBounds, SignalPair, compute_moments
from fastsep.chains.normal_equations import Support
from fastsep.chains.search import search_supports

_MAX_SEARCH_COUNT = 3  # for one filter
_ACCEPTABLE_ERROR = 0.2  # a search that ends above this relative error is repeated


def choose_tap_budget(size: Shape) -> int:
    """Six times the longest side, and at most a third of the dense filter's taps."""
    return max(min(6 * max(size), math.prod(size) // 3), 1)


def _to_unit_norm_chain(fit: ChainFit, dtype: np.dtype) -> Chain:
    return Chain(fit.offsets, [kernel.astype(dtype) for kernel in fit.kernels], 1 / fit.compute_output_norm())


class ChainProjection:
    """Searches supports for the first filters. Later filters are close to the previous ones, and get one ALS sweep."""

    def __init__(self, size: Shape, tap_budget: int, rng: np.random.Generator) -> None:
        self._size = size
        self._tap_budget = tap_budget
        self._rng = rng
        self._bounds = OffsetBounds(-(np.array(size) // 2), (np.array(size) - 1) // 2)
        self._supports: list[list[Support]] = []

    def _compute_moments(self, dense_filter: Array) -> Moments:
        periodic_filter = wrap_filters(dense_filter[None].astype(float), self._size)[0]
        return compute_moments([SignalPair(periodic_filter)], self._bounds)

    def _search_chain(self, dense_filter: Array) -> ChainFit:
        moments = self._compute_moments(dense_filter)
        fits = []
        for _ in range(_MAX_SEARCH_COUNT):
            fit = search_supports(
                moments, self._tap_budget, self._bounds, restart_count=3, max_iter=120, tol=1e-4, rng=self._rng
            )
            fits.append(fit)
            if fit.relative_error < _ACCEPTABLE_ERROR:
                break
        return select_best_fits(fits, 1)[0]

    def _update_chains(self, filters: Array, previous: ChainBank) -> list[ChainFit]:
        if not self._supports:
            self._supports = [[Support(offsets, self._size) for offsets in chain.supports] for chain in previous.chains]
        fits = []
        for dense_filter, supports, chain in zip(filters, self._supports, previous.chains, strict=True):
            kernels = [kernel.astype(float) for kernel in chain.kernels]
            fit = ChainFit(self._compute_moments(dense_filter), supports, kernels)
            run_als(fit, max_iter=1)
            fits.append(fit)
        return fits

    def __call__(self, filters: Array, previous: Bank | None) -> Bank:
        if isinstance(previous, ChainBank):
            fits = self._update_chains(filters, previous)
        else:
            fits = [self._search_chain(dense_filter) for dense_filter in filters]
        return ChainBank([_to_unit_norm_chain(fit, filters.dtype) for fit in fits], self._size)
