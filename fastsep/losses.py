"""The data term of the coding problem, and the objective that it forms with the penalty."""

from dataclasses import dataclass
from functools import cached_property

from fastsep._types import Array


def compute_objective[T: (float, Array)](squared_residual: T, penalty_value: T) -> T:
    """Equation 2.1 of Quesada's thesis, `1/2 sum(w r^2) + penalty(u)`, with the residual `r = b - sum_k d_k * u_k`.

    Summed over the training images and minimised over the filters too, it is 2.2; with separable filters, 3.1.
    """
    return squared_residual / 2 + penalty_value


def compute_dual_objective[T: (float, Array)](squared_residual: T, residual_dot_target: T, scale: T) -> T:
    """The dual of that problem at `scale * w r`, which bounds the optimum from below if that point is feasible."""
    return scale * residual_dot_target - scale * scale * squared_residual / 2


@dataclass(frozen=True, eq=False)
class SquaredLoss:
    """`1/2 sum(weights * r^2)`. It is the one loss that kernels know; `weights` is None where all are one."""

    weights: Array | None = None

    @cached_property
    def lipschitz_constant(self) -> float:
        return 1.0 if self.weights is None else float(self.weights.max())

    def compute_gradient(self, residual: Array) -> Array:
        return residual if self.weights is None else residual * self.weights

    def apply_prox(self, estimate: Array, target: Array, rho: float) -> Array:
        """The `z` that minimises `loss(target - z) + rho/2 |z - estimate|^2`."""
        weights = 1 if self.weights is None else self.weights
        return (weights * target + rho * estimate) / (weights + rho)

    def select_image(self, image_index: int | slice) -> SquaredLoss:
        return self if self.weights is None else SquaredLoss(self.weights[image_index])


@dataclass(frozen=True, eq=False)
class AbsoluteLoss:
    """`sum(weights * |r|)`. It is minimised by ADMM, as a sequence of squared losses with changing targets."""

    weights: Array | None = None

    def compute_terms(self, residual: Array) -> Array:
        """The loss of each pixel."""
        return abs(residual) if self.weights is None else abs(residual) * self.weights

    def compute_next_residual(self, residual: Array, inner_residual: Array | float, step: Array | float) -> Array:
        """The outer step of ADMM with `rho = 1 / step`, after an update of the codes, the filters or both.

        `residual` is `b - D u`, and `inner_residual` is `t - D u` for the last target `t`, or zero at first.
        The next target is `D u` plus the result, and is coded under the unweighted squared loss with the
        penalty multiplied by `step`. The result over `step` lies in the domain of the loss's conjugate.
        """
        limit = step if self.weights is None else step * self.weights
        return (residual + inner_residual).clip(-limit, limit)
