"""The normal equations of (P_k), the least-squares problem of one kernel of a chain.

The normal matrix is the autocorrelation of x^k at the differences (lags) of the support's offsets.
The right-hand side is the correlation of x^k with y at those offsets.
"""

import numpy as np
from scipy.linalg import lapack

from fastsep._types import Array, Shape
from fastsep.backends.cpu.linalg.chain_systems import (
    ChainSpectra,
    TwiddleFactors,
    compute_twiddle_factors,
    count_frequencies,
    count_twiddle_entries,
)
from fastsep.chains.moments import Moments, wrap_offsets

_EIGENVALUE_CUTOFF = 1e-13  # an eigenvalue below this fraction of the largest is rounding error


def get_max_twiddle_entries(grid_shape: Shape) -> int:
    """The size of a support's lag tables above which full FFTs are used, being smaller and faster."""
    return max(16 * count_frequencies(grid_shape), 1 << 18)


class Support:
    """The offsets of one kernel, with the tables that build its normal equations on one grid."""

    def __init__(self, offsets: Array, grid_shape: Shape) -> None:
        self.offsets = offsets
        self.tap_twiddles = compute_twiddle_factors(offsets, grid_shape)

        # An autocorrelation is even, so a lag and its negative share one value.
        flat_lags = wrap_offsets(offsets[:, None] - offsets, grid_shape)
        self.distinct_lags, lag_indices = np.unique(np.minimum(flat_lags, flat_lags.T), return_inverse=True)
        self.lag_indices = lag_indices.reshape(flat_lags.shape)  # of each entry of the normal matrix
        self.lag_twiddles: TwiddleFactors | None = None
        if count_twiddle_entries(len(self.distinct_lags), grid_shape) <= get_max_twiddle_entries(grid_shape):
            lags = np.stack(np.unravel_index(self.distinct_lags, grid_shape), axis=1)
            self.lag_twiddles = compute_twiddle_factors(lags, grid_shape)


def build_normal_equations(moments: Moments, spectra: ChainSpectra, k: int, support: Support) -> tuple[Array, Array]:
    """The normal matrix and the right-hand side for the current kernel `k` of `spectra`, on `support`."""
    if support.lag_twiddles is None:
        power, cross = moments.filter_input(spectra.multiply_other_kernels(k))
        autocorrelation = moments.to_lags(power).take(support.distinct_lags)
        correlation = moments.to_lags(cross).take(wrap_offsets(support.offsets, moments.grid_shape))
    else:
        autocorrelation, correlation = spectra.correlate(
            k, moments.planar_power, moments.planar_cross, support.lag_twiddles, support.tap_twiddles
        )
    return autocorrelation.take(support.lag_indices), correlation


def solve_minimum_norm(matrix: Array, right_hand_side: Array) -> Array:
    """The minimum-norm solution of positive semi-definite normal equations with a constant diagonal."""
    cholesky, solution, status = lapack.dposv(matrix, right_hand_side)
    if status == 0 and min(cholesky.diagonal().tolist()) ** 2 > 100 * _EIGENVALUE_CUTOFF * matrix[0, 0]:
        return solution
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_significant = eigenvalues > _EIGENVALUE_CUTOFF * max(eigenvalues[-1], 0)
    basis = eigenvectors[:, is_significant]
    return basis @ (right_hand_side @ basis / eigenvalues[is_significant])
