"""The absolute loss as the data term of a `SplittingSolver`."""

import numpy as np

from fastsep._types import Array
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.splitting import DualStep, expand_to_stack, sum_groups
from fastsep.losses import AbsoluteLoss

_INITIAL_STEP = 2.0  # times the median magnitude
_OUTLIER_DISTANCE = 30  # steps: only the sign of a larger residual matters
# A long step closes the penalty's part of the gap, and a short one the data term's. Only the second is about the
# objective's true distance from the optimum, so the step keeps their ratio high. As the gap closes that
# ratio falls, since an even balance converges faster.
_RATIO_PER_ROOT_GAP = 90.0
_MIN_RATIO_RANGE = (2.0, 20.0)
_RATIO_SPREAD = 5.0  # from the least ratio to the greatest
_STEP_FACTOR = 1.5
_ADAPTATION_INTERVAL = 3  # iterations
_ADAPTIVE_ITERATIONS = 300  # after which the step stays fixed, as the proof of convergence needs


def estimate_step(image: Array, weights: Array | None) -> float:
    """A first step for `AbsoluteLoss.compute_next_residual`, from the typical non-zero magnitude of an image."""
    is_included = image != 0 if weights is None else (image != 0) & (weights > 0)
    if not is_included.any():
        return 1.0
    mean_weight = 1.0 if weights is None else float(weights[is_included].mean(dtype=float))
    return _INITIAL_STEP * float(np.median(np.abs(image[is_included]))) / mean_weight


class AbsoluteTerm:
    """`gain * sum(weights * |b - x|)` for each image `b` of the problem."""

    def __init__(self, problem: CodingProblem, gain: float) -> None:
        weights = problem.loss.weights
        self._problem = problem
        self._loss = AbsoluteLoss(weights)
        self._gain = gain
        groups = problem.images.reshape(problem.group_count, -1)
        group_weights = [None] * len(groups) if weights is None else weights.reshape(groups.shape)
        self.steps = np.array(list(map(estimate_step, groups, group_weights, strict=True))) / gain
        self._min_steps = self.steps * np.finfo(problem.images.dtype).eps ** 0.5

    def take_dual_step(self, synthesis: Array, inner_residual: Array) -> DualStep:
        problem = self._problem
        residual = problem.images - synthesis
        steps = expand_to_stack(self._gain * self.steps, problem)
        next_residual = self._loss.compute_next_residual(residual, inner_residual, steps)
        terms = self._loss.compute_terms(residual)
        inlier_terms = self._loss.compute_terms(
            self._loss.compute_next_residual(residual, 0, _OUTLIER_DISTANCE * steps)
        )
        value = self._gain * sum_groups(terms, len(self.steps))
        return DualStep(
            inner_residual=next_residual,
            value=value,
            linear_term=sum_groups(next_residual * problem.images, len(self.steps)) / self.steps,
            quadratic_term=np.zeros_like(value),
            fenchel_gap=self._gain * sum_groups(terms - next_residual / steps * residual, len(self.steps)),
            outlier_value=value - self._gain * sum_groups(inlier_terms, len(self.steps)),
        )

    def adapt_steps(self, iteration: int, data_gaps: Array, penalty_gaps: Array) -> Array:
        factors = np.ones_like(self.steps)
        if iteration % _ADAPTATION_INTERVAL == 0 and iteration < _ADAPTIVE_ITERATIONS:
            min_ratios = (_RATIO_PER_ROOT_GAP * np.sqrt(np.abs(data_gaps + penalty_gaps))).clip(*_MIN_RATIO_RANGE)
            factors[(penalty_gaps < min_ratios * data_gaps) & (self.steps > self._min_steps)] = 1 / _STEP_FACTOR
            factors[penalty_gaps > _RATIO_SPREAD * min_ratios * data_gaps] = _STEP_FACTOR
            self.steps = self.steps * factors
        return factors
