"""What `approximate` minimises: the filters' squared relative errors, with their sums as constraints."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.approximation.linalg import GRAM_RIDGE, fit_weights, flatten_filters, solve_ridge
from fastsep.approximation.terms import SvdTerms, compute_svd_terms, prune_terms
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.factoring import normalize_filters

EXACT_ERROR = 1e-6  # a relative error that counts as rounding


class Fit(NamedTuple):
    """A basis, the `(K, R)` weights of the unit-norm filters, and each filter's error: infinite if its sum is lost."""

    factors: list[Array]
    weights: Array
    errors: Array

    @property
    def rank(self) -> int:
        return len(self.factors[0])

    @property
    def squared_error(self) -> float:
        return float(self.errors @ self.errors)


def _to_real_rows(values: Array) -> Array:
    """One float64 row for each filter, in which a complex value takes two entries."""
    return np.ascontiguousarray(flatten_filters(values), np.result_type(values, float)).view(float)


def _from_real_rows(rows: Array, template: Array) -> Array:
    return rows.view(np.result_type(template, float)).reshape(template.shape)


class FilterScales(NamedTuple):
    """The norm of filter `k` is `mantissas[k] * 2**exponents[k]`, which need not be a float."""

    mantissas: Array
    exponents: Array

    def restore_units(self, values: Array, dtype: np.dtype) -> Array:
        """`(K, ...)` values that are linear in the unit-norm filters, in the units of the original ones."""
        rows = _to_real_rows(values) * self.mantissas[:, None]
        if (np.frexp(np.abs(rows).max(axis=1))[1] + self.exponents >= np.finfo(dtype).maxexp).any():
            raise ValueError(f"bank's filters are too large: the weights of their approximation overflow {dtype}")
        return _from_real_rows(np.ldexp(rows, self.exponents[:, None]), values).astype(dtype)

    def normalize_units(self, values: Array) -> Array:
        """The inverse of `restore`, in double precision."""
        rows = np.ldexp(_to_real_rows(values), -self.exponents[:, None])
        return _from_real_rows(rows / np.where(self.mantissas > 0, self.mantissas, 1)[:, None], values)

    def combine_errors(self, errors: Array) -> float:
        """The relative error of the whole bank, from those of its filters."""
        if not self.mantissas.any():
            return 0.0
        norms = np.ldexp(self.mantissas, self.exponents - self.exponents[self.mantissas > 0].max())
        return float(np.linalg.norm(errors * norms) / np.linalg.norm(norms))


def measure_scales(filters: Array) -> FilterScales:
    # A power of two brings each peak near 1 exactly, so that no square overflows or underflows.
    rows = _to_real_rows(filters)
    _, exponents = np.frexp(np.abs(rows).max(axis=1))
    return FilterScales(np.linalg.norm(np.ldexp(rows, -exponents[:, None]), axis=1), exponents)


def compute_sum_tolerances(filters: Array, dtype: np.dtype) -> Array:
    """The rounding error of each filter's sum."""
    return max(float(np.finfo(dtype).eps), 1e-13) * np.asarray(np.abs(flatten_filters(filters)).sum(axis=1))


@dataclass(frozen=True, eq=False)
class ApproximationProblem:
    filters: Array  # (K, *size) or (K, C, *size) in float64, of unit norm or zero
    dtype: np.dtype  # to which the basis is rounded
    channel_count: int | None
    preserve_sum: bool

    @property
    def tap_count(self) -> int:
        return math.prod(self.filters.shape[1:])

    @cached_property
    def svd_terms(self) -> SvdTerms:
        return compute_svd_terms(self.filters, 0.1 * EXACT_ERROR)

    @cached_property
    def _sum_tolerances(self) -> Array:
        return compute_sum_tolerances(self.filters, self.dtype)

    def _count_sums(self, rank: int) -> int:
        """The constraints on each filter: one for each channel, if they leave half of its weights free."""
        return self.channel_count if self.channel_count and 2 * self.channel_count <= rank else 1

    def get_summed_axes(self, rank: int) -> Shape:
        """The axes of a filter over which its sums are kept."""
        first_axis = 1 if self._count_sums(rank) > 1 else 0
        return tuple(range(first_axis, self.filters.ndim - 1)) if self.preserve_sum else ()

    def _compute_sums(self, filters: Array, rank: int) -> Array:
        return filters.reshape(len(filters), self._count_sums(rank), -1).sum(axis=2)

    def _fit_weights(self, factors: list[Array]) -> Fit:
        """The least-squares weights under the constraints, for the basis as it is rounded to `dtype`."""
        factors = [normalize_filters(factor).astype(self.dtype).astype(float) for factor in factors]
        basis = flatten_filters(multiply_factors(factors))
        filters = flatten_filters(self.filters)
        gram = basis @ basis.T
        weights = solve_ridge(gram, GRAM_RIDGE, basis @ filters.T).T
        weights += np.linalg.solve(gram, basis @ (filters - weights @ basis).T).T  # removes most of the ridge's bias
        is_feasible = np.ones(len(filters), bool)
        if self.preserve_sum:
            basis_sums = self._compute_sums(basis, len(basis))
            filter_sums = self._compute_sums(filters, len(basis))
            deficits = filter_sums - weights @ basis_sums
            deficits[np.abs(deficits).max(axis=1) <= self._sum_tolerances] = 0
            directions = np.linalg.solve(gram, basis_sums)
            weights += deficits @ np.linalg.pinv(basis_sums.T @ directions) @ directions.T
            is_feasible = np.abs(filter_sums - weights @ basis_sums).max(axis=1) <= 4 * self._sum_tolerances
        return Fit(factors, weights, np.where(is_feasible, np.linalg.norm(filters - weights @ basis, axis=1), np.inf))

    def _shift_factors(self, factors: list[Array]) -> list[Array]:
        """Add a constant to one factor of each term, so that the unconstrained weights give the filters' sums.

        Where the terms' sums are small, this costs much less than a constraint on the weights.
        """
        rank = len(factors[0])
        basis = multiply_factors(factors)
        weights = fit_weights(self.filters, basis)
        first_axis = 0 if self.channel_count is None else 1
        # A constant changes the term's sum most on the axis whose factor is farthest from being constant.
        cosines = [np.abs(factor.sum(axis=1)) / math.sqrt(factor.shape[1]) for factor in factors[first_axis:]]
        shifted_axes = first_axis + np.argmin(cosines, axis=0)
        constants = [
            (shifted_axes == axis)[:, None] / math.sqrt(factor.shape[1]) for axis, factor in enumerate(factors)
        ]
        derivatives = [np.where(shift > 0, shift, factor) for shift, factor in zip(constants, factors, strict=True)]

        weight_norms = np.linalg.norm(weights, axis=0) + 1e-12
        jacobian = (weights / weight_norms)[:, None] * self._compute_sums(multiply_factors(derivatives), rank).T
        deficits = self._compute_sums(self.filters, rank) - weights @ self._compute_sums(basis, rank)
        steps = np.linalg.lstsq(jacobian.reshape(-1, rank), deficits.ravel(), rcond=1e-6)[0] / weight_norms
        return [factor + steps[:, None] * shift for factor, shift in zip(factors, constants, strict=True)]

    def _insert_constant_terms(self, factors: list[Array]) -> list[Array]:
        """Replace the least useful terms by constant ones, with which any sums are feasible."""
        rank = len(factors[0])
        sum_count = self._count_sums(rank)
        constants = [np.ones((sum_count, factor.shape[1])) for factor in factors]
        if sum_count > 1:
            constants[0] = np.eye(sum_count)
        kept = prune_terms(self.filters, factors, rank - sum_count)
        return [np.concatenate(pair) for pair in zip(kept, constants, strict=True)]

    def fit_basis(self, factors: list[Array]) -> Fit:
        """The best weights for these factors, or for a modification with which the sums cost less."""
        fit = self._fit_weights(factors)
        if not self.preserve_sum or fit.errors.max() <= EXACT_ERROR:
            return fit
        modifications = self._shift_factors(fit.factors), self._insert_constant_terms(fit.factors)
        return min(fit, *map(self._fit_weights, modifications), key=lambda candidate: candidate.squared_error)
