"""FISTA whose proximal step runs in NumPy between the kernels, for penalties that no fused kernel has."""

import math

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import SparseCodes
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.fista import StepControl, bound_squared_norm
from fastsep.coding.solvers.gap_estimators import StepSummary, create_gap_estimator
from fastsep.losses import compute_objective
from fastsep.penalties.sparse_group_norm import SparseGroupNorm

_MAP_COUNT = 12  # arrays of all maps that may exist at once, besides one for each proximal term
_MAX_DYKSTRA_ITERATIONS = 50
_DYKSTRA_TOLERANCE = 0.1  # of the proximal operators' disagreement, relative to the step's move


class UnfusedFista:
    """The iteration of `Fista` on the whole stack, with the quadratic term as a part of the smooth one.

    The proximal operator of a sum comes from those of its terms by Dykstra's algorithm (Bauschke and Combettes,
    2008). It starts from the subgradients of the last step, so that it usually takes one or two iterations.
    """

    def __init__(
        self, problem: CodingProblem, initial_codes: SparseCodes | None, *, accelerated: bool, niht: bool
    ) -> None:
        regularizer = problem.regularizer
        dtype = problem.images.dtype
        shape = len(problem.bank), len(problem.images), *problem.spatial_shape
        map_count = _MAP_COUNT + len(regularizer.proximal_terms)
        problem.backend.require_memory(
            map_count * math.prod(shape) * dtype.itemsize, f"keeping dense maps of shape {shape}"
        )
        self._problem = problem
        self._norm = SparseGroupNorm(regularizer, dtype)
        self._gap_estimator = create_gap_estimator(problem)
        self._subgradients = [np.zeros(shape, dtype) for _ in regularizer.proximal_terms]

        self._control = StepControl(accelerated=accelerated, niht=niht)
        self._control.set_lipschitz_constant(self._bound_curvature())

        self._maps = np.zeros(shape, dtype)
        if initial_codes is not None:
            self._maps.reshape(len(self._maps), -1)[initial_codes.filters, initial_codes.positions] = (
                initial_codes.values
            )
        self._previous_maps = self._maps
        self._synthesis = problem.operator.synthesize_maps(self._maps, problem.boundary)
        self._previous_synthesis = self._synthesis
        self._objective = self._compute_objective()

    def _bound_curvature(self) -> float:
        """The Lipschitz constant of the smooth terms' gradient."""
        problem = self._problem
        lipschitz = bound_squared_norm(problem.operator, problem.spatial_shape, problem.boundary, problem.backend)
        lipschitz *= problem.loss.lipschitz_constant
        if problem.regularizer.quadratic is not None:
            lipschitz += problem.regularizer.quadratic.bound_eigenvalues(problem.bank.ndim)
        return lipschitz

    def _compute_stacked_norm(self, pixels: Array, maps: Array) -> float:
        """`sum(w pixels^2) + maps^T Q maps`."""
        problem = self._problem
        squared_norm = problem.backend.compute_inner_product(pixels, pixels, problem.loss.weights)
        if (quadratic := problem.regularizer.quadratic) is not None:
            squared_norm += problem.backend.compute_inner_product(
                maps, quadratic.compute_gradient(maps, problem.boundary)
            )
        return squared_norm

    def _compute_objective(self) -> float:
        terms = self._norm, *self._problem.regularizer.proximal_terms
        squared_norm = self._compute_stacked_norm(self._problem.images - self._synthesis, self._maps)
        return compute_objective(squared_norm, sum(term.compute_value(self._maps) for term in terms))

    def _apply_prox(self, argument: Array, origin: Array, step: float) -> tuple[Array, float]:
        """The proximal operator of all non-smooth terms, and the largest move from `origin` or between two terms."""
        terms = self._problem.regularizer.proximal_terms
        for _ in range(_MAX_DYKSTRA_ITERATIONS):
            maps = self._norm.apply_prox(argument - step * sum(self._subgradients) if terms else argument, step)
            is_zero = maps == 0
            disagreement = 0.0
            for term, subgradient in zip(terms, self._subgradients, strict=True):
                change = maps
                maps = term.apply_prox(maps + step * subgradient, step)
                change -= maps
                subgradient += change / step
                disagreement = max(disagreement, _find_max_magnitude(change))
            move = _find_max_magnitude(maps - origin)
            rounding_error = 4 * float(np.finfo(maps.dtype).eps) * _find_max_magnitude(maps) if terms else 0.0
            if disagreement <= _DYKSTRA_TOLERANCE * move + rounding_error:
                break
        if terms:  # the last term's result has the zeros and the signs of the first only in the limit
            maps[is_zero | (maps < 0) if self._problem.regularizer.positive else is_zero] = 0
        return maps, max(move, disagreement)

    def run_iteration(self, min_gap: float) -> None:
        problem = self._problem
        regularizer = problem.regularizer
        momentum = self._control.momentum
        y = self._maps + momentum * (self._maps - self._previous_maps)
        y_synthesis = self._synthesis + momentum * (self._synthesis - self._previous_synthesis)
        self._previous_maps = self._maps
        self._previous_synthesis = self._synthesis

        residual = problem.images - y_synthesis
        correlations = np.empty_like(y)
        weighted_residual = problem.loss.compute_gradient(residual)
        problem.operator.correlate_images(weighted_residual, problem.boundary, correlations, flip_filters=False)
        quadratic_form = 0.0
        if regularizer.quadratic is not None:
            gradient = regularizer.quadratic.compute_gradient(y, problem.boundary)
            quadratic_form = problem.backend.compute_inner_product(y, gradient)
            correlations -= gradient

        # Take a proximal gradient step, and shorten it until the safeguard passes.
        while True:
            step = self._control.get_step()
            self._maps, max_move = self._apply_prox(y + step * correlations, y, step)
            self._synthesis = problem.operator.synthesize_maps(self._maps, problem.boundary)
            move = self._maps - y
            curvature = self._compute_stacked_norm(self._synthesis - y_synthesis, move)
            if self._control.accept_step(problem.backend.compute_inner_product(move, move), curvature):
                break

        # At the optimum a non-zero code's correlation is the slope of the penalties, which may be far above lam.
        slopes = np.abs(correlations[self._maps != 0])
        typical_slope = max(regularizer.lam, float(np.median(slopes)) if slopes.size else 0.0)
        peak = self._norm.compute_peak_correlation(correlations) if regularizer.has_dual else math.inf
        self._gap_estimator.record_step(StepSummary(residual, quadratic_form, peak, max_move / (step * typical_slope)))

        previous_objective = self._objective
        self._objective = self._compute_objective()
        self._control.update_momentum(previous_objective, self._objective, y.dtype)

    def compute_certificate(self, is_final: bool) -> Certificate:
        return Certificate(self._objective, self._gap_estimator.compute_gap(self._objective))

    def get_codes(self) -> SparseCodes:
        indices = self._problem.backend.find_nonzero_indices(self._maps)
        filters, positions = np.divmod(indices, self._maps[0].size)
        return SparseCodes(filters.astype(np.int32), positions, self._maps.reshape(-1)[indices])


def _find_max_magnitude(array: Array) -> float:
    return max(float(array.max()), -float(array.min()))
