"""The squared loss of linear measurements as the data term of a `SplittingSolver`."""

import numpy as np

from fastsep._types import Array
from fastsep.coding.measurements import WeightedOperator, solve_positive_system
from fastsep.coding.solvers.splitting import DualStep

_TOLERANCE = 0.3  # the factor by which each dual step reduces the error of its linear system
_MAX_CG_ITERATIONS = 20


class OperatorTerm:
    """`gain / 2 * |A x - y|^2`, where `x` is the whole stack.

    Its proximal step is a linear system for the dual variable `z`, `(1 + c A A^T) z = y - A (x - e)`, which is solved
    only roughly, from the last `z`. Any `z` is a dual point, so the gap stays a bound.
    """

    def __init__(self, operator: WeightedOperator, measurements: Array, gain: float, relative_step: float) -> None:
        self._operator = operator
        self._measurements = measurements
        self._gain = gain
        self._relative_step = relative_step  # c
        self.steps = np.array([relative_step / gain])
        self._dual = np.zeros_like(measurements)
        self._adjoint = np.zeros(operator.axes.stack_shape, measurements.dtype)  # A^T z

    def _apply_system(self, dual: Array) -> Array:
        return dual + self._relative_step * self._operator.apply_forward(self._operator.apply_adjoint(dual))

    def _compute_product(self, first: Array, second: Array) -> Array:
        return np.array([self._gain * np.sum(first * second, dtype=float)])

    def take_dual_step(self, synthesis: Array, inner_residual: Array) -> DualStep:
        operator = self._operator
        residual = self._measurements - operator.apply_forward(synthesis)
        lag = inner_residual.reshape(self._adjoint.shape) - self._relative_step * self._adjoint
        error = residual - self._dual + operator.apply_forward(lag)
        self._dual = self._dual + solve_positive_system(self._apply_system, error, _TOLERANCE, _MAX_CG_ITERATIONS)
        self._adjoint = operator.apply_adjoint(self._dual)
        difference = residual - self._dual
        return DualStep(
            inner_residual=self._relative_step * self._adjoint.reshape(synthesis.shape),
            value=self._compute_product(residual, residual) / 2,
            linear_term=self._compute_product(self._dual, self._measurements),
            quadratic_term=self._compute_product(self._dual, self._dual),
            fenchel_gap=self._compute_product(difference, difference) / 2,
        )

    def adapt_steps(self, iteration: int, data_gaps: Array, penalty_gaps: Array) -> Array:
        return np.ones(1)
