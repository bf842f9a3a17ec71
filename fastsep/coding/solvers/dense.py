"""What the solvers on dense maps share. Each works on one image."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from fastsep._types import Array, Shape
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep, SparseCodes, StepStatistics
from fastsep.banks.base import Bank
from fastsep.banks.code_arrays import concatenate_image_codes
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.gap_estimators import StepSummary, create_gap_estimator
from fastsep.losses import compute_objective

_IDENTITY_STEP = ProximalStep(Combination(current=1.0), Combination(current=1.0), 0.0)


class DenseSolver(ABC):
    """Solves a problem of one image, which may be padded. Outside the leading box `support`, `maps` are zero."""

    def __init__(self, problem: CodingProblem, support: Shape, initial_codes: SparseCodes | None) -> None:
        self.image = problem.images[0]
        self.loss = problem.loss.select_image(0)
        self.support = support
        self.grid_shape = problem.spatial_shape
        self.bank = problem.bank
        self._backend = problem.backend
        self._operator = problem.operator
        self._boundary = problem.boundary
        self._regularizer = problem.regularizer
        self._gap_estimator = create_gap_estimator(problem)
        self._penalty_value = 0.0
        self.maps = self._allocate_maps()
        if initial_codes is not None:
            indices = self._backend.array_namespace.unravel_index(initial_codes.positions, support)
            self.maps[initial_codes.filters, *indices] = initial_codes.values
            self._penalty_value = self._measure_maps(self.image).penalty_value

    @abstractmethod
    def run_iteration(self) -> None: ...

    @property
    @abstractmethod
    def synthesis(self) -> Array:
        """The sum of the filtered `maps`."""

    @abstractmethod
    def clear_maps(self, is_cleared: Array) -> None:
        """Zero the maps of the marked filters; `set_bank` must follow."""

    @abstractmethod
    def get_state(self) -> dict[str, Any]:
        """What the next iterations depend on. The keys are part of the checkpoint format."""

    @abstractmethod
    def set_state(self, state: Mapping[str, Array]) -> None:
        """The inverse of `get_state`; `set_bank` must follow."""

    def set_bank(self, bank: Bank) -> None:
        """Continue with other filters."""
        self.bank = bank
        self._operator = bank.get_operator(self.image.dtype, self._backend)

    def _allocate_maps(self) -> Array:
        return self._backend.allocate_maps((len(self.bank), *self.grid_shape), self.image.dtype)

    def _synthesize_maps(self, maps: Array) -> Array:
        return self._operator.synthesize_maps(maps, self._boundary)

    def _apply_proximal_step(self, image: Array, maps: DenseMaps | None, step: ProximalStep) -> StepStatistics:
        return self._operator.apply_proximal_step(image, self._boundary, maps, step, self._regularizer, self.support)

    def _measure_maps(self, image: Array) -> StepStatistics:
        """The statistics of `maps` and of the correlations with `image`."""
        return self._apply_proximal_step(image, DenseMaps(self.maps, self.maps, self.maps), _IDENTITY_STEP)

    def _record_step(self, residual: Array, statistics: StepStatistics, step_size: float) -> None:
        quadratic_form = self._regularizer.ridge * statistics.squared_reference if self._regularizer.ridge else 0.0
        relative_move = statistics.max_distance_to_reference / (step_size * self._regularizer.lam)
        summary = StepSummary(residual, quadratic_form, statistics.peak_correlation, relative_move)
        self._gap_estimator.record_step(summary)

    def _compute_squared_norm(self, image: Array) -> float:
        return self._backend.compute_inner_product(image, image, self.loss.weights)

    def compute_weighted_residual(self) -> Array:
        return self.loss.compute_gradient(self.image - self.synthesis)

    def compute_objective(self) -> float:
        return compute_objective(self._compute_squared_norm(self.image - self.synthesis), self._penalty_value)

    def compute_certificate(self) -> Certificate:
        objective = self.compute_objective()
        return Certificate(objective, self._gap_estimator.compute_gap(objective))

    def get_codes(self) -> SparseCodes:
        """The non-zeros, with positions that index `support`."""
        xp = self._backend.array_namespace
        indices = self._backend.find_nonzero_indices(self.maps)
        filters, positions = xp.divmod(indices, math.prod(self.grid_shape))
        if self.support != self.grid_shape:
            positions = xp.ravel_multi_index(xp.unravel_index(positions, self.grid_shape), self.support)
        return SparseCodes(filters.astype("int32"), positions, self.maps.reshape(-1)[indices])


class PerImageSolver:
    """A `Solver` that runs a dense solver for each image of the problem."""

    def __init__(
        self,
        create_solver: Callable[[CodingProblem, SparseCodes | None], DenseSolver],
        problem: CodingProblem,
        initial_codes: SparseCodes | None,
    ) -> None:
        filter_count = len(problem.bank)
        job = f"keeping dense maps for {filter_count} filters and images of shape {problem.images.shape}"
        problem.backend.require_memory(3.5 * filter_count * problem.images.nbytes / (problem.bank.n_channels or 1), job)
        self._backend = problem.backend
        image_codes = [None] * len(problem.images) if initial_codes is None else problem.split_codes(initial_codes)
        self._solvers = [create_solver(problem.select_image(index), codes) for index, codes in enumerate(image_codes)]
        self._gaps: list[float] = []

    def compute_certificate(self, is_final: bool) -> Certificate:
        certificates = [solver.compute_certificate() for solver in self._solvers]
        self._gaps = [certificate.gap for certificate in certificates]
        return Certificate(sum(certificate.objective for certificate in certificates), max(self._gaps))

    def run_iteration(self, min_gap: float) -> None:
        solvers = [solver for solver, gap in zip(self._solvers, self._gaps, strict=True) if gap >= min_gap]
        self._backend.map_parallel(lambda index: solvers[index].run_iteration(), len(solvers))

    def get_codes(self) -> SparseCodes:
        supports = [solver.support for solver in self._solvers]
        codes = [solver.get_codes() for solver in self._solvers]
        return concatenate_image_codes(supports, codes)
