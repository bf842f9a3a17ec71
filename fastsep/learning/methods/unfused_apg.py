"""The "apg" learner for the penalties that no fused kernel has, such as a user's own."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastsep._axes import ImageAxes
from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.unfused_fista import UnfusedFista
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.methods.apg import AcceleratedLearner, compute_initial_codes
from fastsep.learning.methods.dense_codes import require_map_memory
from fastsep.learning.problem import LearningProblem
from fastsep.losses import SquaredLoss
from fastsep.penalties.additive import CodeLayout

_TEMPORARY_MAP_COUNT = 10  # of the one array that is being coded


class _ArraySolver(UnfusedFista):
    """A `MapSolver` for all images of one of the caller's arrays, which a penalty may couple."""

    def __init__(self, problem: CodingProblem) -> None:
        super().__init__(problem, compute_initial_codes(problem), accelerated=True, niht=True)
        self.support = self._maps.shape[1:]

    def run_iteration(self, min_gap: float = 0.0) -> None:
        super().run_iteration(min_gap)

    def set_bank(self, bank: Bank) -> None:
        problem = replace(self._problem, bank=bank)
        self._problem = problem
        self._control.set_lipschitz_constant(self._bound_curvature())
        self._synthesis = problem.operator.synthesize_maps(self._maps, problem.boundary)
        self._previous_synthesis = problem.operator.synthesize_maps(self._previous_maps, problem.boundary)
        self._objective = self._compute_objective()

    def compute_objective(self) -> float:
        return self._objective

    def compute_weighted_residual(self) -> Array:
        return self._problem.loss.compute_gradient(self._problem.images - self._synthesis)

    def clear_maps(self, is_cleared: Array) -> None:
        for maps in self._maps, self._previous_maps, *self._subgradients:
            maps[is_cleared] = 0

    def get_state(self) -> dict[str, Any]:
        return {
            "maps": self._maps,
            "previous": self._previous_maps,
            "subgradients": np.array(self._subgradients, self._maps.dtype),
            "beta": self._control.beta,
            "inertia": self._control.momentum,
            "step": self._control.niht_step,
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._maps = np.array(state["maps"], order="C")
        self._previous_maps = np.array(state["previous"], order="C")
        self._subgradients = list(np.array(state["subgradients"]))
        self._control.beta = state["beta"]
        self._control.momentum = state["inertia"]
        self._control.niht_step = state["step"]


def _create_coding_problems(problem: LearningProblem, data: TrainingSet, bank: Bank) -> Iterator[CodingProblem]:
    """One for each of the caller's arrays, whose maps the penalty gets with the axes that `encode` would give them."""
    regularizer = problem.regularizer
    if not data.array_axes:  # the placeholder of a rank without images must add nothing to the objective
        regularizer = replace(regularizer, proximal_terms=())
        yield CodingProblem(
            np.stack(data.images), bank, problem.boundary, SquaredLoss(None), regularizer, problem.backend
        )
    first_image = 0
    for axes in data.array_axes:
        image_axes = ImageAxes(axes, axes if bank.n_channels is None else axes.without_channels)
        layout = CodeLayout(len(bank), image_axes, problem.scale)
        array_regularizer = problem.penalty.create_regularizer(
            problem.lam * problem.scale, layout, regularizer.l1_weights, regularizer.positive
        )
        selection = slice(first_image, first_image + image_axes.maps.image_count)
        first_image = selection.stop
        images = np.stack(data.images[selection])
        loss = SquaredLoss(None if data.weights is None else np.stack(data.weights[selection]))
        yield CodingProblem(images, bank, problem.boundary, loss, array_regularizer, problem.backend)


class UnfusedApgLearner(AcceleratedLearner[_ArraySolver]):
    """It codes the arrays in turn, so that a user's methods never run in two threads at once."""

    def __init__(self, problem: LearningProblem, data: TrainingSet, bank: Bank) -> None:
        coding_problems = list(_create_coding_problems(problem, data, bank))
        pixel_counts = [coding_problem.images.size // (bank.n_channels or 1) for coding_problem in coding_problems]
        copy_count = 2 + len(problem.regularizer.proximal_terms)
        copy_count += _TEMPORARY_MAP_COUNT * max(pixel_counts) // sum(pixel_counts)
        require_map_memory(data, bank, sum(pixel_counts), copy_count)
        super().__init__(problem, data, list(map(_ArraySolver, coding_problems)), bank)

    def _map_solvers[T](self, function: Callable[[int], T]) -> list[T]:
        return list(map(function, range(len(self._solvers))))

    def get_residuals(self) -> dict[int, Array]:
        residuals = [residual for solver in self._solvers for residual in solver.compute_weighted_residual()]
        return dict(zip(self._data.global_indices, residuals, strict=True))
