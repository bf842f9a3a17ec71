"""Sets of separable terms: those of each filter's own SVD, and the subsets that span the most.

`factors` has one `(R, taps)` array for each axis, with rows of unit norm.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.approximation.linalg import GRAM_RIDGE, flatten_filters, solve_ridge
from fastsep.backends.filter_structure import multiply_factors

_MIN_SQUARED_DISTANCE = 1e-13  # of a term from the span of others, below which it is rounding error


class SvdTerms(NamedTuple):
    """Filter `k` is the sum of `weights` times the terms whose `filter_indices` is `k`, which are orthogonal."""

    factors: list[Array]
    weights: Array
    filter_indices: Array

    def select_terms(self, indices: Array) -> SvdTerms:
        factors = [factor[indices] for factor in self.factors]
        return SvdTerms(factors, self.weights[indices], self.filter_indices[indices])


def compute_svd_terms(filters: Array, min_weight: float) -> SvdTerms:
    """The terms above `min_weight` of each filter's SVD. With more than two axes, each right vector is split again."""
    terms = SvdTerms([], np.ones(len(filters)), np.arange(len(filters)))
    remainders = flatten_filters(filters)  # for each term, the product of the factors that are not yet split off
    for axis in range(1, filters.ndim):
        unfoldings = remainders.reshape(len(remainders), filters.shape[axis], math.prod(filters.shape[axis + 1 :]))
        left, singular_values, right = np.linalg.svd(unfoldings, full_matrices=False)
        weights = terms.weights[:, None] * singular_values
        parents, columns = np.nonzero(weights > min_weight)
        terms = terms.select_terms(parents)
        terms = SvdTerms([*terms.factors, left[parents, :, columns]], weights[parents, columns], terms.filter_indices)
        remainders = right[parents, columns]
    terms.factors[-1] *= remainders  # a sign
    return terms


def select_spanning_terms(terms: SvdTerms, max_count: int) -> list[Array]:
    """At most `max_count` independent terms, which span all of them if that many can.

    A pivoted Cholesky factorisation of their Gram matrix: each step takes the term with the largest weighted
    distance from the span so far. Only the pivots' columns are formed, so the cost is linear in the terms.
    """
    squared_distances = np.ones(len(terms.weights))
    cholesky = np.empty((min(max_count, len(terms.weights)), len(terms.weights)))
    pivots: list[int] = []
    for row in range(len(cholesky)):
        gains = np.square(terms.weights) * squared_distances * (squared_distances > _MIN_SQUARED_DISTANCE)
        pivot = int(gains.argmax())
        if gains[pivot] == 0:
            break
        gram_column = reduce(np.multiply, (factor @ factor[pivot] for factor in terms.factors))
        cholesky[row] = (gram_column - cholesky[:row, pivot] @ cholesky[:row]) / math.sqrt(squared_distances[pivot])
        squared_distances -= np.square(cholesky[row])
        pivots.append(pivot)
    return [factor[pivots] for factor in terms.factors]


def prune_terms(filters: Array, factors: list[Array], count: int) -> list[Array]:
    """The `count` terms that remain after repeatedly removing the one whose loss raises the squared error least."""
    basis = flatten_filters(multiply_factors(factors))
    inverse_gram = solve_ridge(basis @ basis.T, 100 * GRAM_RIDGE, np.eye(len(basis)))
    weights = inverse_gram @ (basis @ flatten_filters(filters).T)
    remaining = np.arange(len(basis))
    while len(remaining) > count:
        index = (np.square(weights).sum(axis=1) / inverse_gram.diagonal()).argmin()
        is_kept = np.arange(len(remaining)) != index
        multipliers = inverse_gram[is_kept, index, None] / inverse_gram[index, index]
        weights = weights[is_kept] - multipliers * weights[index]
        inverse_gram = inverse_gram[np.ix_(is_kept, is_kept)] - multipliers * inverse_gram[index, is_kept]
        remaining = remaining[is_kept]
    return [factor[remaining] for factor in factors]
