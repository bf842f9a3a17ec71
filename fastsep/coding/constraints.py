"""The constrained forms of coding. Each is solved by the l1 problem at one lam, a point of the Pareto curve.

Every function acts on arrays with an entry for each image. Norms are weighted.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from fastsep._types import Array


class Iterate(NamedTuple):
    """Of codes `u` with the synthesis `x` and the residual `r = b - x`."""

    l1_norm: Array
    squared_residual: Array
    squared_synthesis: Array
    residual_dot_synthesis: Array
    peak_correlation: Array

    @property
    def residual_dot_target(self) -> Array:
        return self.squared_residual + self.residual_dot_synthesis

    def compute_lagrangian(self, lams: Array) -> Array:
        """The objective of the l1 problem."""
        return self.squared_residual / 2 + lams * self.l1_norm

    def compute_squared_residual(self, factors: Array) -> Array:
        """Of the codes times these factors."""
        changes = factors - 1
        return self.squared_residual + changes * (changes * self.squared_synthesis - 2 * self.residual_dot_synthesis)


def divide_or_zero(numerator: Array | float, denominator: Array) -> Array:
    return np.divide(numerator, denominator, out=np.zeros_like(denominator), where=denominator > 0)


class Constraint(Protocol):
    objective_degree: ClassVar[int]  # in the units of the image

    @property
    def limit(self) -> float: ...

    def find_feasible_factors(self, iterate: Iterate, margin: float) -> Array:
        """The factor on the codes that meets `(1 - margin) * limit` with the least objective, or NaN if none does."""

    def compute_objective(self, iterate: Iterate, factors: Array, margin: float) -> Array:
        """Of the codes times these factors. A residual below `margin` times the image is a rounding error."""

    def compute_lower_bound(self, iterate: Iterate) -> Array:
        """The dual objective at the best multiple of the residual."""

    def compute_sensitivity(self, iterate: Iterate, lams: Array) -> Array:
        """The increase of the relative gap for a relative excess of the peak correlation over lam."""

    def predict_lams(self, iterate: Iterate, lams: Array, slopes: Array) -> Array:
        """Newton's step. On a fixed support, the l1 norm is `a - slope * lam` and `|r|^2` is `c + slope * lam^2`."""


@dataclass(frozen=True)
class ResidualConstraint:
    """Minimise `|u|_1` subject to `|r| <= limit`."""

    limit: float
    objective_degree: ClassVar[int] = 1

    def find_feasible_factors(self, iterate: Iterate, margin: float) -> Array:
        excess = iterate.squared_residual - ((1 - margin) * self.limit) ** 2
        discriminant = iterate.residual_dot_synthesis**2 - iterate.squared_synthesis * excess
        factors = 1 + divide_or_zero(
            iterate.residual_dot_synthesis - np.sqrt(discriminant.clip(0)), iterate.squared_synthesis
        )
        has_root = (discriminant >= 0) & (iterate.l1_norm > 0) & (iterate.squared_synthesis > 0) & (factors > 0)
        is_zero_feasible = iterate.compute_squared_residual(np.zeros_like(factors)) <= self.limit**2
        return np.where(is_zero_feasible, 0.0, np.where(has_root, factors, np.nan))

    def compute_objective(self, iterate: Iterate, factors: Array, margin: float) -> Array:
        return factors * iterate.l1_norm

    def compute_lower_bound(self, iterate: Iterate) -> Array:
        dual_value = iterate.residual_dot_target - self.limit * np.sqrt(iterate.squared_residual)
        return divide_or_zero(dual_value, iterate.peak_correlation)

    def compute_sensitivity(self, iterate: Iterate, lams: Array) -> Array:
        return np.ones_like(lams)

    def predict_lams(self, iterate: Iterate, lams: Array, slopes: Array) -> Array:
        return np.sqrt((lams**2 + (self.limit**2 - iterate.squared_residual) / slopes).clip(0))


@dataclass(frozen=True)
class L1Constraint:
    """Minimise `|r|^2 / 2` subject to `|u|_1 <= limit`."""

    limit: float
    objective_degree: ClassVar[int] = 2

    def find_feasible_factors(self, iterate: Iterate, margin: float) -> Array:
        best_factors = 1 + divide_or_zero(iterate.residual_dot_synthesis, iterate.squared_synthesis)
        return best_factors.clip(0, divide_or_zero((1 - margin) * self.limit, iterate.l1_norm))

    def compute_objective(self, iterate: Iterate, factors: Array, margin: float) -> Array:
        squared_residual = iterate.compute_squared_residual(factors)
        # An exact fit has an optimum of zero, which no relative gap approaches.
        is_exact = squared_residual <= margin**2 * iterate.compute_squared_residual(np.zeros_like(factors))
        return np.where(is_exact, 0.0, squared_residual / 2)

    def compute_lower_bound(self, iterate: Iterate) -> Array:
        slope = (iterate.residual_dot_target - self.limit * iterate.peak_correlation).clip(0)
        return divide_or_zero(slope**2, 2 * iterate.squared_residual)

    def compute_sensitivity(self, iterate: Iterate, lams: Array) -> Array:
        return divide_or_zero(2 * lams * self.limit, iterate.squared_residual)

    def predict_lams(self, iterate: Iterate, lams: Array, slopes: Array) -> Array:
        return lams + (iterate.l1_norm - self.limit) / slopes
