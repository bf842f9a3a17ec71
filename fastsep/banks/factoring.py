"""Normalising filters, and finding the separable ones nearest to them."""

import numpy as np

from fastsep._types import Array


def normalize_filters(filters: Array) -> Array:
    """Each filter over its norm; a filter of zeros becomes an impulse."""
    flat = filters.reshape(len(filters), -1)
    norms = np.sqrt(np.square(flat, dtype=float).sum(axis=1, keepdims=True))
    if not norms.all():
        origin = np.ravel_multi_index([taps // 2 for taps in filters.shape[1:]], filters.shape[1:])
        flat = flat + (norms == 0) * (np.arange(flat.shape[1]) == origin)
        norms = norms + (norms == 0)
    return np.asarray(flat / norms, filters.dtype).reshape(filters.shape)


def contract_factors(filters: Array, factors: list[Array], axis: int) -> Array:
    """The product of each filter with its factors along all axes but one."""
    for factor in factors[:axis]:
        filters = factor[:, None] @ filters.reshape(len(factor), factor.shape[1], -1)
    for factor in factors[:axis:-1]:
        filters = filters.reshape(len(factor), -1, factor.shape[1]) @ factor[:, :, None]
    return filters.reshape(len(filters), -1)


def fit_rank_one(filters: Array, start: list[Array] | None = None) -> list[Array]:
    """Unit-norm factors of the best separable fit to each filter, by power iterations from `start` or the SVD."""
    if start is None:
        unfoldings = (
            np.moveaxis(filters, axis, 1).reshape(len(filters), filters.shape[axis], -1)
            for axis in range(1, filters.ndim)
        )
        start = [np.linalg.svd(unfolding, full_matrices=False)[0][:, :, 0] for unfolding in unfoldings]
    factors = list(start)
    for axis in [*range(len(factors))] * 2:
        factors[axis] = normalize_filters(contract_factors(filters, factors, axis))
    return factors
