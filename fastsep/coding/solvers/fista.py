"""ISTA and FISTA with spatial convolutions (Quesada's thesis, algorithms 1 and 2 and section 2.4)."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import Backend, Combination, ConvolutionOperator, DenseMaps, ProximalStep, SparseCodes
from fastsep.banks.base import Bank
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.dense import DenseSolver

_STEP_FRACTION = 0.9  # of the NIHT quotient
_MAX_STEP_GROWTH = 1.1  # from one iteration to the next


def bound_squared_norm(operator: ConvolutionOperator, shape: Shape, boundary: str, backend: Backend) -> float:
    """The largest eigenvalue of D^T D on maps of this spatial `shape`, or a bound on it."""
    if boundary != "wrap":  # the operator is part of a periodic one on a larger grid
        shape = backend.get_fast_shape(tuple(length + taps for length, taps in zip(shape, operator.size, strict=True)))
    return float(operator.compute_power_spectrum(shape).max())


class StepControl:
    """The step size and the momentum of FISTA. A step of at most `safe_step` passes the safeguard."""

    def __init__(self, *, accelerated: bool, niht: bool, max_step: float = math.inf) -> None:
        self._is_accelerated = accelerated
        self._uses_niht = niht
        self._max_step = max_step
        self._safe_step = 0.0
        self.niht_step = 0.0
        self.beta = 1.0
        self.momentum = 0.0

    def set_lipschitz_constant(self, lipschitz: float) -> None:
        self._safe_step = min(1 / lipschitz if lipschitz else 1.0, self._max_step)

    def get_step(self) -> float:
        return max(self.niht_step, self._safe_step)

    def accept_step(self, squared_move: float, curvature: float) -> bool:
        """Whether the step of `get_step` passes the safeguard; it also sets the next one."""
        step = self.get_step()
        quotient = squared_move / curvature if curvature and squared_move else step
        if self._uses_niht:
            self.niht_step = min(_STEP_FRACTION * quotient, _MAX_STEP_GROWTH * step, self._max_step)
        return not step > max(quotient, self._safe_step)

    def update_momentum(self, previous_objective: float, objective: float, dtype: np.dtype) -> None:
        has_increased = objective > previous_objective * (1 + 10 * float(np.finfo(dtype).eps))
        beta = 1.0 if has_increased or not self._is_accelerated else self.beta
        self.beta = (1 + math.sqrt(1 + 4 * beta**2)) / 2
        self.momentum = (beta - 1) / self.beta


class Fista(DenseSolver):
    """Iterates ``x <- prox(y + step * D^T w (b - D y))``, with ``y = x + momentum * (x - previous x)``.

    The NIHT step is ``|g|^2 / |D g|^2`` for the last proximal-gradient direction ``g``, which
    costs no convolution. The safeguard repeats a step that was longer than that quotient for its
    own direction; 1/L always passes. The momentum restarts when the objective increases.
    """

    def __init__(
        self, problem: CodingProblem, initial_codes: SparseCodes | None, *, accelerated: bool = True, niht: bool = True
    ) -> None:
        super().__init__(problem, problem.spatial_shape, initial_codes)
        self._control = StepControl(accelerated=accelerated, niht=niht, max_step=problem.regularizer.penalty.max_step)
        self._previous_maps = self._allocate_maps()
        self._next_maps = self._allocate_maps()
        self.set_bank(problem.bank)

    def set_bank(self, bank: Bank) -> None:
        super().set_bank(bank)
        lipschitz = bound_squared_norm(self._operator, self.support, self._boundary, self._backend)
        self._control.set_lipschitz_constant(lipschitz * self.loss.lipschitz_constant)
        self._synthesis = self._synthesize_maps(self.maps)
        has_momentum = self._control.momentum != 0
        self._previous_synthesis = self._synthesize_maps(self._previous_maps) if has_momentum else self._synthesis
        self._objective = self.compute_objective()

    @property
    def synthesis(self) -> Array:
        return self._synthesis

    def run_iteration(self) -> None:
        # Extrapolate. D y follows from the last two syntheses, and y itself is formed inside the proximal step.
        y = Combination(current=1 + self._control.momentum, auxiliary=-self._control.momentum)
        y_synthesis = y.current * self._synthesis + y.auxiliary * self._previous_synthesis
        residual = self.image - y_synthesis
        weighted_residual = self.loss.compute_gradient(residual)

        # Take a proximal gradient step, and shorten it until the safeguard passes.
        maps = DenseMaps(self.maps, self._previous_maps, self._next_maps)
        while True:
            step = self._control.get_step()
            statistics = self._apply_proximal_step(
                weighted_residual, maps, ProximalStep(y._replace(correlation=step), y, step)
            )
            synthesis = self._synthesize_maps(self._next_maps)
            curvature = self._compute_squared_norm(synthesis - y_synthesis)
            if self._control.accept_step(statistics.squared_distance_to_reference, curvature):
                break

        self.maps = maps.output
        self._previous_maps = maps.current
        self._next_maps = maps.auxiliary
        self._previous_synthesis = self._synthesis
        self._synthesis = synthesis
        self._penalty_value = statistics.penalty_value
        self._record_step(residual, statistics, step)

        # Update the momentum.
        previous_objective = self._objective
        self._objective = self.compute_objective()
        self._control.update_momentum(previous_objective, self._objective, self.image.dtype)

    def compute_certificate(self) -> Certificate:
        return Certificate(self._objective, self._gap_estimator.compute_gap(self._objective))

    def clear_maps(self, is_cleared: Array) -> None:
        self.maps[is_cleared] = 0
        self._previous_maps[is_cleared] = 0

    def get_state(self) -> dict[str, Any]:
        return {
            "maps": self.maps,
            "previous": self._previous_maps,
            "beta": self._control.beta,
            "inertia": self._control.momentum,
            "step": self._control.niht_step,
            "penalty_value": self._penalty_value,
        }

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.maps[...] = state["maps"]
        self._previous_maps[...] = state["previous"]
        self._control.beta = float(state["beta"])
        self._control.momentum = float(state["inertia"])
        self._control.niht_step = float(state["step"])
        self._penalty_value = float(state["penalty_value"])
