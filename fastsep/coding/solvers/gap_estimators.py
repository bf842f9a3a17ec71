"""The figure that a solver on dense maps compares with `tol`, which depends on what the penalty provides."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.duality_gap import StoppingCriterion, compute_relative_gap, update_lower_bound
from fastsep.coding.problem import CodingProblem


class StepSummary(NamedTuple):
    """A proximal step from the maps `u`, whose correlations were `D^T w residual - Q u`."""

    residual: Array
    quadratic_form: float  # u^T Q u
    peak_correlation: float
    relative_move: float  # the largest move of a code, over the move that the penalty alone would cause


class GapEstimator(Protocol):
    def record_step(self, summary: StepSummary) -> None: ...

    def compute_gap(self, objective: float) -> float: ...


class DualityGap:
    """For a penalty with a dual."""

    def __init__(self, problem: CodingProblem) -> None:
        regularizer = problem.regularizer
        self._problem = problem
        self._criterion = StoppingCriterion(regularizer.lam, 0.0, regularizer.has_free_codes)
        self._penalty = regularizer.penalty.get_parameters(np.dtype(float))
        self._lower_bound = 0.0
        self._peak_correlation = math.inf

    def record_step(self, summary: StepSummary) -> None:
        backend = self._problem.backend
        residual = summary.residual
        squared_residual = backend.compute_inner_product(residual, residual, self._problem.loss.weights)
        residual_dot_target = backend.compute_inner_product(residual, self._problem.images, self._problem.loss.weights)
        self._peak_correlation = summary.peak_correlation
        self._lower_bound = update_lower_bound(
            self._lower_bound,
            self._criterion,
            self._penalty,
            squared_residual + summary.quadratic_form,
            residual_dot_target,
            self._peak_correlation,
        )

    def compute_gap(self, objective: float) -> float:
        return compute_relative_gap(self._criterion, objective, self._lower_bound, self._peak_correlation)


class FixedPointResidual:
    """For any other penalty: the `relative_move` of the last step."""

    def __init__(self) -> None:
        self._residual = math.inf

    def record_step(self, summary: StepSummary) -> None:
        self._residual = summary.relative_move

    def compute_gap(self, objective: float) -> float:
        return self._residual


def create_gap_estimator(problem: CodingProblem) -> GapEstimator:
    return DualityGap(problem) if problem.regularizer.has_dual else FixedPointResidual()
