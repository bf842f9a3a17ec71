"""ADMM for sparse coding (Quesada's thesis, 2.3 to 2.6), with one FFT pair an iteration."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fastsep._types import Array, Shape
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import Backend, Combination, DenseMaps, ProximalStep, SparseCodes, StepStatistics
from fastsep.banks.base import Bank
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.dense import DenseSolver
from fastsep.coding.solvers.gram_inverse import GramInverse
from fastsep.losses import SquaredLoss

_MAX_IMBALANCE = 1.2  # of the primal and dual residuals, before rho changes
_ADAPTIVE_ITERATIONS = 200  # after which rho stays fixed, as the proof of convergence needs
_CERTIFICATE_INTERVAL = 4  # iterations, where the certificate takes a correlation of its own
_PEAK_ONLY = ProximalStep(Combination(), Combination(), 0.0)


def compute_periodic_grid(shape: Shape, size: Shape, boundary: str, backend: Backend) -> Shape:
    """A periodic grid on which the problem can be posed: with zeros outside, opposite edges must not meet."""
    if boundary == "wrap":
        return shape
    return backend.get_fast_shape(tuple(length + taps // 2 for length, taps in zip(shape, size, strict=True)))


def _embed_periodically(problem: CodingProblem, grid_shape: Shape) -> CodingProblem:
    """The equivalent problem on a periodic grid, whose padding has a weight of zero."""
    if grid_shape == problem.spatial_shape:
        return replace(problem, boundary="wrap")
    images, weights = problem.backend.array_namespace.zeros(
        (2, *problem.images.shape[: -len(grid_shape)], *grid_shape), problem.images.dtype
    )
    box = tuple(map(slice, problem.images.shape))
    images[box] = problem.images
    weights[box] = 1 if problem.loss.weights is None else problem.loss.weights
    return replace(problem, images=images, loss=SquaredLoss(weights), boundary="wrap")


class Admm(DenseSolver):
    """Splits the codes into ``x`` for the data term and ``y`` (`maps`) for the penalty, with scaled dual ``u``.

    The state is ``y`` and ``v = y + u``. By Woodbury's identity, 2.4 is ``x = y - u + D^T e`` with
    ``e = (rho + D D^T)^-1 (b - D (y - u))``, so only ``e`` is transformed. Weights, and zeros outside
    the image, are not diagonal under the DFT: they get a second split, of ``D x``, with a state of its own.
    """

    def __init__(
        self,
        problem: CodingProblem,
        initial_codes: SparseCodes | None,
        *,
        rho: float | None = None,
        relaxation: float = 1.85,
        grid_shape: Shape | None = None,
    ) -> None:
        shape = problem.spatial_shape
        grid_shape = grid_shape or compute_periodic_grid(shape, problem.bank.size, problem.boundary, problem.backend)
        super().__init__(_embed_periodically(problem, grid_shape), shape, initial_codes)
        self._relaxation = relaxation
        self._adapts_rho = rho is None
        self._iteration = 0
        self._v = self._allocate_maps()
        if initial_codes is not None:
            self._v[...] = self.maps
        self._u_scale = 1.0  # the factor that the last change of rho puts on u, until the next iteration applies it
        self._data_rho = self.loss.lipschitz_constant or 1.0
        self._data_v = self.image.copy()

        # lam over the typical correlation sets how sparse the codes are, and with it the best rho.
        filter_norm = problem.bank.typical_norm
        mean_square = self._compute_squared_norm(self.image) * self._data_rho / problem.images.size
        self._sparsity = (
            min(problem.regularizer.lam / (filter_norm * math.sqrt(mean_square)), 10) if mean_square else 1.0
        )
        self.rho = rho or self._data_rho * filter_norm**2 * (12 * self._sparsity + 0.5)
        self.set_bank(problem.bank)

    def set_bank(self, bank: Bank) -> None:
        super().set_bank(bank)
        self._gram_inverse = GramInverse(bank, self.grid_shape, self.image.dtype, self._backend)
        self._synthesis: Array | None = None
        self._v_synthesis = self._synthesize_maps(self._v)

    @property
    def synthesis(self) -> Array:
        if self._synthesis is None:
            self._synthesis = self._synthesize_maps(self.maps)
        return self._synthesis

    def run_iteration(self) -> None:
        alpha = self._relaxation
        rho_ratio = self.rho / self._data_rho
        y_synthesis = self.synthesis
        u_synthesis = self._u_scale * (self._v_synthesis - y_synthesis)

        target = self.image
        if self.loss.weights is not None:  # the proximal step of the second split, and its reflection
            estimate = self.loss.apply_prox(self._data_v, self.image, self._data_rho)
            target = 2 * estimate - self._data_v

        # 2.4: the update of x, which stays implicit in the error e.
        error = self._gram_inverse.solve_system(target - y_synthesis + u_synthesis, rho_ratio)
        x_synthesis = target - rho_ratio * error

        # 2.5 and 2.6 with over-relaxation: v <- u + alpha x + (1 - alpha) y, then y <- prox(v).
        u_coefficient = (1 - alpha) * self._u_scale
        new_v = Combination(current=1 - u_coefficient, auxiliary=u_coefficient, correlation=alpha)
        x = Combination(current=1 + self._u_scale, auxiliary=-self._u_scale, correlation=1.0)
        step = ProximalStep(new_v, x, 1 / self.rho, peak_gain=self.rho, stores_argument=True)
        statistics = self._apply_proximal_step(error, DenseMaps(self.maps, self._v, self.maps), step)
        self._v_synthesis = u_synthesis + alpha * x_synthesis + (1 - alpha) * y_synthesis
        self._synthesis = None
        self._penalty_value = statistics.penalty_value
        self._iteration += 1

        if self.loss.weights is None:
            self._record_step(self.rho * error, statistics, step.step_size)
        else:
            self._data_v += alpha * (x_synthesis - estimate)
            self._dual_residual = self.image - estimate
        self._adapt_rho(statistics)

    def compute_certificate(self) -> Certificate:
        if self.loss.weights is not None and self._iteration and self._iteration % _CERTIFICATE_INTERVAL == 0:
            weighted_residual = self.loss.compute_gradient(self._dual_residual)
            if self._regularizer.ridge:  # its gradient needs the maps
                statistics = self._measure_maps(weighted_residual)
            else:
                statistics = self._apply_proximal_step(weighted_residual, None, _PEAK_ONLY)
            self._record_step(self._dual_residual, statistics, 1 / self.rho)
        return super().compute_certificate()

    def _adapt_rho(self, statistics: StepStatistics) -> None:
        """Balance the normalised primal and dual residuals (Wohlberg, 2017)."""
        self._u_scale = 1.0
        squared_primal = statistics.squared_distance_to_reference
        squared_dual = statistics.squared_distance_to_current
        squared_u = statistics.squared_distance_to_argument
        if not (
            self._adapts_rho
            and 1 < self._iteration < _ADAPTIVE_ITERATIONS
            and squared_primal
            and squared_dual
            and squared_u
        ):
            return
        primal_residual = math.sqrt(squared_primal / max(statistics.squared_reference, statistics.squared_output))
        dual_residual = math.sqrt(squared_dual / squared_u)
        imbalance = primal_residual / dual_residual / (1 + 0.8 * self._sparsity**2)
        if not 1 / _MAX_IMBALANCE < imbalance < _MAX_IMBALANCE:
            factor = min(max(math.sqrt(imbalance), 0.1), 10)
            self.rho *= factor
            self._u_scale = 1 / factor

    def clear_maps(self, is_cleared: Array) -> None:
        self.maps[is_cleared] = 0
        self._v[is_cleared] = 0

    def get_state(self) -> dict[str, Any]:
        """For a fixed rho."""
        return {"maps": self.maps, "v": self._v, "data_v": self._data_v, "penalty_value": self._penalty_value}

    def set_state(self, state: Mapping[str, Array]) -> None:
        self.maps[...] = state["maps"]
        self._v[...] = state["v"]
        self._data_v[...] = state["data_v"]
        self._penalty_value = float(state["penalty_value"])
