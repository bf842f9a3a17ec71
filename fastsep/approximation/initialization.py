"""Initial factors for the methods of `approximate`."""

import math

import numpy as np

from fastsep._types import Array
from fastsep.approximation.linalg import compute_principal_components, compute_residual, flatten_filters
from fastsep.approximation.terms import SvdTerms, select_spanning_terms
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.factoring import fit_rank_one, normalize_filters

_MAX_SPAN_DIMENSION = 48  # De Lathauwer's method costs its sixth power
_MAX_MINOR_SIDE = 16  # the minors of so large a projection of the filters determine their basis


def _initialize_by_deflation(filters: Array, rank: int, rng: np.random.Generator) -> list[Array]:
    """Add the best separable fits to the residual's principal components, a tenth of `rank` at a time."""
    residual = flatten_filters(filters)
    batch_size = math.ceil(rank / 10)
    batches = []
    for first_term in range(0, rank, batch_size):
        term_count = min(batch_size, rank - first_term)
        # The noise defines the terms beyond the rank of the bank.
        components = 1e-6 * rng.standard_normal((term_count, residual.shape[1]))
        leading_components = compute_principal_components(residual, term_count)
        components[: len(leading_components)] += leading_components
        batches.append(fit_rank_one(components.reshape(term_count, *filters.shape[1:])))
        residual = compute_residual(filters, np.concatenate([multiply_factors(batch) for batch in batches]))
    return [np.concatenate(axis_factors) for axis_factors in zip(*batches, strict=True)]


def _initialize_by_jennrich(filters: Array, rank: int, rng: np.random.Generator) -> list[Array]:
    """Jennrich's simultaneous diagonalisation, which is exact for a generic bank of this `rank`."""
    filter_count, row_count = filters.shape[:2]
    slices = filters.reshape(filter_count, row_count, -1)
    column_space = np.linalg.svd(np.hstack(list(slices)), full_matrices=False).U[:, :rank]
    row_space = np.linalg.svd(slices.reshape(-1, slices.shape[2]), full_matrices=False).Vh[:rank].T
    random_combinations = np.tensordot(rng.standard_normal((2, filter_count)), slices, 1)
    numerator, denominator = column_space.T @ random_combinations @ row_space
    eigenvectors = np.linalg.eig(numerator @ np.linalg.pinv(denominator)).eigenvectors
    first_factor = normalize_filters((column_space @ (eigenvectors.real + eigenvectors.imag)).T)
    # For each term, the outer product of its weights and its other factors.
    other_modes = (np.linalg.pinv(first_factor.T) @ slices).swapaxes(0, 1)
    _, *other_factors = fit_rank_one(other_modes.reshape(rank, filter_count, *filters.shape[2:]))
    return [first_factor, *other_factors]


def find_separable_spanning_set(filters: Array, max_rank: int, rng: np.random.Generator) -> list[Array] | None:
    """De Lathauwer's method: exact if the filters' span has a unique basis of separable filters. None if inapplicable.

    A combination `c` of an orthonormal basis has rank one if its 2x2 minors vanish, which is linear in `c c^T`.
    The null space of that map is spanned by the `c c^T` of the separable filters, and is diagonalised by them.
    """
    if filters.ndim < 3:
        return None
    components = compute_principal_components(flatten_filters(filters), min(max_rank, _MAX_SPAN_DIMENSION) + 1)
    norms = np.linalg.norm(components, axis=1)
    dimension = int(np.count_nonzero(norms > 1e-6 * norms[0]))
    # Independent filters at a higher rank are the usual case, and give no reason to expect such a basis.
    if not 2 <= dimension <= min(max_rank, _MAX_SPAN_DIMENSION) or len(filters) == dimension < max_rank:
        return None
    span = (components[:dimension] / norms[:dimension, None]).reshape(dimension, filters.shape[1], -1)
    column_space = np.linalg.svd(np.hstack(list(span)), full_matrices=False).U[:, :_MAX_MINOR_SIDE]
    row_space = np.linalg.svd(np.vstack(list(span)), full_matrices=False).Vh[:_MAX_MINOR_SIDE]
    cores = column_space.T @ span @ row_space.T

    # The Gram matrix of the minors of each pair of cores, from traces of their products.
    inner_products = flatten_filters(cores) @ flatten_filters(cores).T
    products = (cores[:, None] @ cores.swapaxes(1, 2)).reshape(dimension, dimension, -1)
    traces = np.tensordot(products, products.swapaxes(0, 1), (2, 2))  # [a, b, c, d]: tr(A B^T C D^T)
    first, second = np.triu_indices(dimension)
    a = first[:, None]
    b = second[:, None]
    c = first[None]
    d = second[None]
    gram = inner_products[a, c] * inner_products[b, d] + inner_products[a, d] * inner_products[b, c]
    null_space = np.linalg.eigh(gram - traces[a, c, b, d] - traces[a, d, b, c]).eigenvectors[:, :dimension]

    pencil = np.zeros((2, dimension, dimension))
    pencil[:, first, second] = rng.standard_normal((2, dimension)) @ null_space.T
    numerator, denominator = pencil + pencil.swapaxes(1, 2)
    combinations = np.linalg.eig(numerator @ np.linalg.pinv(denominator)).eigenvectors
    separable_filters = (combinations.real + combinations.imag).T @ flatten_filters(span)
    return fit_rank_one(separable_filters.reshape(dimension, *filters.shape[1:]))


def pad_factors(factors: list[Array], rank: int, rng: np.random.Generator) -> list[Array]:
    """Append random terms up to `rank`."""
    return [np.concatenate([factor, rng.standard_normal((rank - len(factor), factor.shape[1]))]) for factor in factors]


def initialize_from_svd_terms(terms: SvdTerms, rank: int, rng: np.random.Generator) -> list[Array]:
    """Exact if the filters' own terms span at most `rank` dimensions."""
    return pad_factors(select_spanning_terms(terms, rank), rank, rng)


def initialize_factors(filters: Array, svd_factors: list[Array], rng: np.random.Generator) -> list[Array]:
    """The `(rank, taps)` factors of each axis: `svd_factors`, or another start if its residual is smaller."""
    rank = len(svd_factors[0])
    candidates = [_initialize_by_deflation(filters, rank, rng), [factor.copy() for factor in svd_factors]]
    if filters.ndim > 2 and rank <= min(*filters.shape[:2], math.prod(filters.shape[2:])):
        candidates.append(_initialize_by_jennrich(filters, rank, rng))
    return min(candidates, key=lambda factors: np.linalg.norm(compute_residual(filters, multiply_factors(factors))))
