"""Fitting at a given rank, and searching for the least rank that meets a tolerance."""

import math
from dataclasses import dataclass

import numpy as np

from fastsep import _checks
from fastsep._types import Array
from fastsep.approximation.initialization import (
    find_separable_spanning_set,
    initialize_factors,
    initialize_from_svd_terms,
    pad_factors,
)
from fastsep.approximation.linalg import flatten_filters
from fastsep.approximation.methods import Method
from fastsep.approximation.problem import EXACT_ERROR, ApproximationProblem, Fit

_ROUND_COUNT = 6  # of reweighting at one rank, which share max_iter


def require_fit_memory(filter_count: int, tap_count: int, rank: int) -> None:
    """Several float64 copies of the filters, the basis, the weights and the Gram matrices."""
    _checks.require_memory(
        8 * 8 * (filter_count + rank) * (tap_count + rank),
        f"approximating {filter_count} filters of {tap_count} taps at rank {rank}",
    )


def compute_min_rank(problem: ApproximationProblem, tol: float) -> int:
    """A lower bound: no smaller basis, separable or not, has a root mean square error within `tol`."""
    singular_values = np.linalg.svd(flatten_filters(problem.filters), compute_uv=False)
    tail_energies = np.cumsum(np.square(singular_values[::-1]))
    return max(1, int(np.count_nonzero(tail_energies > len(problem.filters) * tol**2)))


@dataclass(frozen=True)
class RankSearch:
    problem: ApproximationProblem
    refine_factors: Method
    max_iter: int
    seed: int  # each rank starts from the same one, so its fit does not depend on the ranks tried before

    def _fit_svd_terms(self, rank: int) -> Fit:
        require_fit_memory(len(self.problem.filters), self.problem.tap_count, rank)
        rng = np.random.default_rng(self.seed)
        return self.problem.fit_basis(initialize_from_svd_terms(self.problem.svd_terms, rank, rng))

    def _initialize_factors(self, svd_fit: Fit) -> list[Array]:
        return initialize_factors(self.problem.filters, svd_fit.factors, np.random.default_rng(self.seed))

    def _refine_factors(self, factors: list[Array]) -> Fit:
        summed_axes = self.problem.get_summed_axes(len(factors[0]))
        start = [factor.copy() for factor in factors]
        return self.problem.fit_basis(self.refine_factors(self.problem.filters, start, self.max_iter, summed_axes))

    def fit_rank(self, rank: int) -> Fit:
        """The fit with the least sum of squared errors that the method finds."""
        svd_fit = self._fit_svd_terms(rank)
        if svd_fit.errors.max() <= EXACT_ERROR:
            return svd_fit
        fit = min(self._refine_factors(self._initialize_factors(svd_fit)), svd_fit, key=lambda fit: fit.squared_error)
        rng = np.random.default_rng(self.seed)
        if fit.errors.max() > EXACT_ERROR and (factors := find_separable_spanning_set(self.problem.filters, rank, rng)):
            spanning_fit = self.problem.fit_basis(pad_factors(factors, rank, rng))
            if spanning_fit.squared_error < fit.squared_error:
                return min(spanning_fit, self._refine_factors(spanning_fit.factors), key=lambda fit: fit.squared_error)
        return fit

    def _meet_tolerance(self, rank: int, tol: float) -> Fit | None:
        """A fit with every error within `tol`, by Lawson's iteration: the worst filters gain importance each round."""
        filters = self.problem.filters
        fit = self._fit_svd_terms(rank)
        if fit.errors.max() <= tol:
            return fit
        factors = self._initialize_factors(fit)
        importances = np.ones(len(filters))
        previous_error = math.inf
        round_length = math.ceil(self.max_iter / _ROUND_COUNT)
        for remaining_rounds in reversed(range(_ROUND_COUNT)):
            weighted_filters = filters * np.sqrt(importances).reshape(-1, *[1] * (filters.ndim - 1))
            factors = self.refine_factors(weighted_filters, factors, round_length, self.problem.get_summed_axes(rank))
            fit = self.problem.fit_basis(factors)
            if fit.errors.max() <= tol:
                return fit
            errors = np.minimum(fit.errors, 1)
            mean_error = math.sqrt(np.mean(np.square(errors)))
            if mean_error > tol and mean_error - remaining_rounds * (previous_error - mean_error) > tol:
                break  # at this rate not even the mean error will reach tol
            previous_error = mean_error
            importances *= np.maximum(errors / errors.max(), 0.4)
            importances /= importances.mean()
        return None

    def find_least_rank(self, tol: float, max_rank: int, rank_resolution: float = 0) -> Fit | None:
        """Double the rank until every error is within `tol`, then bisect; None if `max_rank` is too small.

        The bisection ends once its interval is at most the fraction `rank_resolution` of the rank.
        """
        failed_rank = compute_min_rank(self.problem, tol) - 1
        best_fit = None
        while best_fit is None:
            if failed_rank >= max_rank:
                return None
            rank = min(2 * (failed_rank + 1), max_rank)
            best_fit = self._meet_tolerance(rank, tol)
            if best_fit is None:
                failed_rank = rank
        while best_fit.rank - failed_rank > max(1, rank_resolution * best_fit.rank):
            rank = (failed_rank + best_fit.rank) // 2
            if fit := self._meet_tolerance(rank, tol):
                best_fit = fit
            else:
                failed_rank = rank
        return best_fit
