"""Stepwise regression over the candidate offsets of a sparse kernel's taps.

The normal matrix of any offsets is an autocorrelation at their differences. Forward selection extends
its Cholesky factor, which is kept for all candidates. Backward elimination downdates its inverse.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import as_volume

# Both are relative to the autocorrelation at lag 0.
_RIDGE = 1e-11
_MIN_RESIDUAL_VARIANCE = 1e-9  # below which a candidate is linearly dependent on the selected ones

_ELIMINATED = -1


class _RegressionWorkspace(NamedTuple):
    selected: Array  # (max_count,): candidate indices, in the order of selection
    cholesky: Array  # (max_count, candidate_count): the transposed factor, extended to all candidates
    residual_correlations: Array  # (candidate_count,): with what the selected candidates leave of y
    residual_variances: Array  # (candidate_count,): the squared norm of each column outside the selected span
    inverse_cholesky: Array  # (max_count, max_count)
    inverse: Array  # (max_count, max_count): of the selected candidates' normal matrix
    coefficients: Array  # (max_count,): the least-squares solution


@compile_inline
def _add_scaled(target: Array, scale: float, source: Array) -> None:
    for index in range(len(target)):
        target[index] += scale * source[index]


@compile_subroutine
def _select_forward(autocorrelation: Array, offsets: Array, forced_count: int, workspace: _RegressionWorkspace) -> int:
    """Select the first `forced_count` candidates, then those that lower the error most. Returns their count."""
    correlations = workspace.residual_correlations
    variances = workspace.residual_variances
    cholesky = workspace.cholesky
    for step in range(len(workspace.selected)):
        best = step
        if step >= forced_count:
            best_gain = 0.0
            for candidate in range(len(offsets)):
                variance = variances[candidate]
                if variance > _MIN_RESIDUAL_VARIANCE and correlations[candidate] ** 2 > best_gain * variance:
                    best = candidate
                    best_gain = correlations[candidate] ** 2 / variance
            if best_gain == 0:
                return step

        # One row of the factor covers all candidates, so that every gain is known without a solve.
        row = cholesky[step]
        for candidate in range(len(offsets)):
            # A negative index counts from the end, as a periodic lag does.
            lag_z = offsets[candidate, 0] - offsets[best, 0]
            lag_y = offsets[candidate, 1] - offsets[best, 1]
            lag_x = offsets[candidate, 2] - offsets[best, 2]
            row[candidate] = autocorrelation[lag_z, lag_y, lag_x]
        for earlier_step in range(step):
            _add_scaled(row, -cholesky[earlier_step, best], cholesky[earlier_step])
        pivot = np.sqrt(max(variances[best], 0.0) + _RIDGE)
        projection = correlations[best] / pivot
        for candidate in range(len(offsets)):
            row[candidate] /= pivot
            correlations[candidate] -= projection * row[candidate]
            variances[candidate] -= row[candidate] ** 2
        row[best] = pivot
        variances[best] = 0
        workspace.selected[step] = best
    return len(workspace.selected)


@compile_subroutine
def _invert_normal_matrix(count: int, workspace: _RegressionWorkspace) -> None:
    """Accumulate the inverse of the Cholesky factor row by row, and each row's outer product into `inverse`."""
    for step in range(count):
        candidate = workspace.selected[step]
        row = workspace.inverse_cholesky[step, : step + 1]
        row[step] = 1 / workspace.cholesky[step, candidate]
        for earlier_step in range(step):
            scale = -workspace.cholesky[earlier_step, candidate] * row[step]
            _add_scaled(row[: earlier_step + 1], scale, workspace.inverse_cholesky[earlier_step])
        for index in range(step + 1):
            _add_scaled(workspace.inverse[index, : step + 1], row[index], row)


@compile_kernel
def _run_regression(
    autocorrelation: Array,
    offsets: Array,
    correlations: Array,
    forced_count: int,
    target_count: int,
    workspace: _RegressionWorkspace,
) -> None:
    selected = workspace.selected
    inverse = workspace.inverse
    coefficients = workspace.coefficients
    count = _select_forward(autocorrelation, offsets, forced_count, workspace)
    _invert_normal_matrix(count, workspace)
    for index in range(count):
        _add_scaled(coefficients[:count], correlations[selected[index]], inverse[index])

    for _ in range(count - target_count):  # backward elimination
        worst = -1
        min_loss = 0.0
        for index in range(count):
            loss = coefficients[index] ** 2 / max(abs(inverse[index, index]), 1e-300)
            if selected[index] != _ELIMINATED and (worst < 0 or loss < min_loss):
                worst = index
                min_loss = loss
        selected[worst] = _ELIMINATED
        pivot_row = inverse[worst]
        for index in range(count):
            if selected[index] != _ELIMINATED:
                ratio = pivot_row[index] / pivot_row[worst]
                coefficients[index] -= ratio * coefficients[worst]
                _add_scaled(inverse[index], -ratio, pivot_row)


def select_taps(
    autocorrelation: Array, offsets: Array, correlations: Array, forced_count: int, max_count: int, target_count: int
) -> Array:
    """The indices of at most `target_count` of the `(candidate_count, ndim)` offsets.

    `correlations` has the right-hand side of each. The first `forced_count` are selected, then the best
    others up to `max_count` in all, and then the least useful are eliminated.
    """
    candidate_count, ndim = offsets.shape
    max_count = min(max_count, candidate_count)
    volume_offsets = np.zeros((candidate_count, 3), np.int64)
    volume_offsets[:, -ndim:] = offsets % autocorrelation.shape
    autocorrelation = (autocorrelation / autocorrelation.flat[0]).reshape(as_volume(autocorrelation.shape))
    correlations = correlations / (abs(correlations).max() or 1)
    workspace = _RegressionWorkspace(
        selected=np.full(max_count, _ELIMINATED, np.int64),
        cholesky=np.empty((max_count, candidate_count)),
        residual_correlations=correlations.copy(),
        residual_variances=np.ones(candidate_count),
        inverse_cholesky=np.zeros((max_count, max_count)),
        inverse=np.zeros((max_count, max_count)),
        coefficients=np.zeros(max_count),
    )
    _run_regression(autocorrelation, volume_offsets, correlations, forced_count, target_count, workspace)
    return workspace.selected[workspace.selected != _ELIMINATED]
