"""The three methods of Quesada's thesis, section 2.3. Each refines the factors of R separable filters.

`filters` is `(K, *size)` in float64, with norms of about one. `factors` has one `(R, taps)`
array for each axis. The thesis's alpha is `weights`.
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from fastsep._types import Array, Shape
from fastsep.approximation.linalg import (
    GRAM_RIDGE,
    compute_principal_components,
    fit_weights,
    flatten_filters,
    solve_ridge,
)
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.factoring import contract_factors, fit_rank_one, normalize_filters

# Of the filters, the initial factors, max_iter, and the axes of a filter over which its sums are to be kept.
type Method = Callable[[Array, list[Array], int, Shape], list[Array]]

_CYCLE_COUNT = 4
_TERM_RIDGE = 1e-7  # keeps terms from growing large and cancelling, which float32 cannot represent
_STALL_WINDOW = 20  # iterations
_SUM_PENALTY = 50  # the extra weight of the error's mean; a stiffer penalty slows the convergence


def _compute_sum_gram(factor: Array, is_summed: bool) -> Array:
    """The Gram matrix of the factor's projection on the constants, if its axis is summed."""
    projection = factor.sum(axis=1, keepdims=True) / math.sqrt(factor.shape[1]) if is_summed else factor
    return projection @ projection.T


def _multiply_grams(grams: list[Array], skipped_axis: int | None = None) -> Array:
    return reduce(
        np.multiply, (gram for axis, gram in enumerate(grams) if axis != skipped_axis), np.ones_like(grams[0])
    )


def _run_als_sweep(filters: Array, factors: list[Array], summed_axes: Shape) -> tuple[list[Array], float]:
    """Solve for the weights, then for each factor. Also returns the objective minus its value at zero.

    The objective is `|residual|^2 + _SUM_PENALTY * |P residual|^2`, where P takes the mean over `summed_axes`,
    and `filters` includes `_SUM_PENALTY` times its own mean.
    """
    flat_filters = flatten_filters(filters)
    factors = list(factors)
    penalty = _SUM_PENALTY if summed_axes else 0
    grams = [factor @ factor.T for factor in factors]
    sum_grams = [_compute_sum_gram(factor, axis in summed_axes) for axis, factor in enumerate(factors)]
    basis = flatten_filters(multiply_factors(factors))
    gram = _multiply_grams(grams) + penalty * _multiply_grams(sum_grams)
    weights = solve_ridge(gram, _TERM_RIDGE, basis @ flat_filters.T)

    weighted_filters = (weights @ flat_filters).reshape(-1, *filters.shape[1:])
    weight_gram = weights @ weights.T
    ridge = _TERM_RIDGE * np.maximum(weight_gram.diagonal(), 1e-12)
    for axis in range(len(factors)):
        gram = weight_gram * _multiply_grams(grams, axis)
        penalized_gram = gram + penalty * weight_gram * _multiply_grams(sum_grams, axis)
        right_hand_side = contract_factors(weighted_filters, factors, axis)
        if axis in summed_axes:  # the penalty acts on the factor's mean alone
            means = right_hand_side.mean(axis=1, keepdims=True)
            factors[axis] = solve_ridge(gram, ridge, right_hand_side - means) + solve_ridge(
                penalized_gram, ridge, means
            )
        else:
            factors[axis] = solve_ridge(penalized_gram, ridge, right_hand_side)
        grams[axis] = factors[axis] @ factors[axis].T
        sum_grams[axis] = _compute_sum_gram(factors[axis], axis in summed_axes)
    objective = -float(np.vdot(right_hand_side, factors[-1]))

    for factor, gram in zip(factors, grams, strict=True):
        factor /= np.sqrt(np.maximum(gram.diagonal(), 1e-300))[:, None]
    return factors, objective


def decompose_tensor(filters: Array, factors: list[Array], max_iter: int, summed_axes: Shape) -> list[Array]:
    """Equation 2.12: the CP decomposition, by alternating least squares with Nesterov's momentum and restarts."""
    means = filters.mean(axis=tuple(axis + 1 for axis in summed_axes), keepdims=True) if summed_axes else 0
    penalized_filters = filters + _SUM_PENALTY * means
    energy = float(np.vdot(filters, penalized_filters))
    previous_factors = factors
    objectives = [math.inf]
    steps_since_restart = 0
    for _ in range(max_iter):
        momentum = steps_since_restart / (steps_since_restart + 3)
        extrapolated = [new + momentum * (new - old) for new, old in zip(factors, previous_factors, strict=True)]
        trial_factors, objective = _run_als_sweep(penalized_filters, extrapolated, summed_axes)
        if objective > objectives[-1] and steps_since_restart > 0:
            steps_since_restart = 0
            continue
        previous_factors = factors
        factors = trial_factors
        steps_since_restart += 1
        objectives.append(objective)
        min_decrease = 2e-5 * (energy + objective) + 1e-14 * energy
        if len(objectives) > _STALL_WINDOW and objectives[-_STALL_WINDOW] - objective < min_decrease:
            break
    return factors


def alternate_rank_one(filters: Array, factors: list[Array], max_iter: int) -> list[Array]:
    """Equation 2.13: least squares for the weights and the basis G, then its rank-one fit F, as lambda rises."""
    flat_filters = flatten_filters(filters)
    basis = multiply_factors(factors)
    for lam in np.geomspace(1e-2, 10, max_iter):
        weights = fit_weights(filters, basis)
        rank_one_basis = flatten_filters(multiply_factors(factors))
        coupling = lam * (np.square(weights).sum(axis=0) + 1e-12)  # lambda, at the scale of each term's weights
        right_hand_side = weights.T @ flat_filters + coupling[:, None] * rank_one_basis
        basis = normalize_filters(solve_ridge(weights.T @ weights, coupling, right_hand_side).reshape(basis.shape))
        factors = fit_rank_one(basis, factors)
    return factors


def minimize_nuclear_norm(filters: Array, factors: list[Array], max_iter: int) -> list[Array]:
    """Equation 2.11: proximal gradient steps on the basis G, as lambda rises until each filter has rank one.

    The basis filters are kept at unit norm, where rank one minimises the nuclear norm.
    """
    flat_filters = flatten_filters(filters)
    basis = multiply_factors(factors)
    previous_basis = basis
    for lam in np.geomspace(1e-3, 0.3, max_iter):
        extrapolated = basis + 0.8 * (basis - previous_basis)
        weights = fit_weights(filters, extrapolated)
        residual = flat_filters - weights @ flatten_filters(extrapolated)

        # The gradient is preconditioned by the squared norm of each term's weights.
        weight_norms = np.linalg.norm(weights, axis=0) + 1e-12
        unit_weights = weights / weight_norms
        step = 1 / max(np.linalg.eigvalsh(unit_weights.T @ unit_weights)[-1], 1)
        negative_gradient = (weights.T @ residual / weight_norms[:, None] ** 2).reshape(basis.shape)

        left, singular_values, right = np.linalg.svd(extrapolated + step * negative_gradient, full_matrices=False)
        previous_basis = basis
        basis = normalize_filters(left * np.maximum(singular_values - step * lam, 0)[:, None] @ right)
    return fit_rank_one(basis)


def run_cycles(
    method: Callable[[Array, list[Array], int], list[Array]],
    filters: Array,
    factors: list[Array],
    max_iter: int,
    summed_axes: Shape,
) -> list[Array]:
    """Run `method` several times, since two of its terms may converge to the same filter.

    Each cycle starts from the previous result, with its least useful term replaced by a fit to the residual.
    These methods have no term for `summed_axes`: the final weights alone keep the sums.
    """
    best_factors = factors
    best_error = math.inf
    for _ in range(_CYCLE_COUNT):
        factors = method(filters, factors, math.ceil(max_iter / _CYCLE_COUNT))
        basis = flatten_filters(multiply_factors(factors))
        weights = fit_weights(filters, basis)
        residual = flatten_filters(filters) - weights @ basis
        squared_error = float(np.vdot(residual, residual))
        if squared_error >= best_error:
            break
        best_factors = [factor.copy() for factor in factors]
        best_error = squared_error
        if squared_error > 1e-4 * len(filters):
            inverse_gram = solve_ridge(basis @ basis.T, GRAM_RIDGE, np.eye(len(basis)))
            removal_losses = np.square(weights).sum(axis=0) / inverse_gram.diagonal()
            component = compute_principal_components(residual, 1).reshape(1, *filters.shape[1:])
            for factor, replacement in zip(factors, fit_rank_one(component), strict=True):
                factor[removal_losses.argmin()] = replacement[0]
    return best_factors
