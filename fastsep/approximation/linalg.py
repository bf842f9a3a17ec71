"""Least squares and principal components, in time and memory that are linear in the number of filters."""

import numpy as np

from fastsep._types import Array

GRAM_RIDGE = 1e-10  # for basis filters of about unit norm
_MIN_RELATIVE_RIDGE = 1e-12  # a smaller fraction of a diagonal entry could be lost in the elimination's rounding
_MAX_GRAM_SIZE = 192  # above which principal components come from a randomised subspace iteration
_OVERSAMPLING = 24
_POWER_ITERATION_COUNT = 3


def flatten_filters(filters: Array) -> Array:
    return filters.reshape(len(filters), -1)


def solve_ridge(gram: Array, ridge: float | Array, right_hand_side: Array) -> Array:
    """Add `ridge` to the diagonal of the positive semi-definite `gram`, in place, and solve that system."""
    gram.flat[:: len(gram) + 1] += np.maximum(ridge, _MIN_RELATIVE_RIDGE * gram.diagonal())
    return np.linalg.solve(gram, right_hand_side)


def fit_weights(filters: Array, basis: Array) -> Array:
    """The `(K, R)` least-squares weights of `(R, *size)` basis filters of about unit norm."""
    basis = flatten_filters(basis)
    return solve_ridge(basis @ basis.T, GRAM_RIDGE, basis @ flatten_filters(filters).T).T


def compute_residual(filters: Array, basis: Array) -> Array:
    """The `(K, tap_count)` difference of the filters from their best combinations of the basis."""
    return flatten_filters(filters) - fit_weights(filters, basis) @ flatten_filters(basis)


def compute_principal_components(matrix: Array, count: int) -> Array:
    """At most `count` leading right singular vectors, as rows, each times its singular value."""
    subspace_size = count + _OVERSAMPLING
    if min(matrix.shape) > max(_MAX_GRAM_SIZE, 2 * subspace_size):
        subspace = np.random.default_rng(0).standard_normal((len(matrix), subspace_size))
        for _ in range(_POWER_ITERATION_COUNT):
            subspace = np.linalg.qr(matrix @ (matrix.T @ subspace)).Q
        matrix = subspace.T @ matrix
    row_count, column_count = matrix.shape
    if row_count <= column_count:
        return np.linalg.eigh(matrix @ matrix.T).eigenvectors[:, ::-1][:, :count].T @ matrix
    eigenvalues, eigenvectors = np.linalg.eigh(matrix.T @ matrix)
    return (eigenvectors * np.sqrt(eigenvalues.clip(0))).T[::-1][:count]
