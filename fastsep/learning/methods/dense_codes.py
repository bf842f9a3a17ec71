"""The base class of the learners that keep dense maps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.registry import select_by_prefix
from fastsep.coding.problem import CodingProblem
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.methods.base import Learner
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.problem import LearningProblem
from fastsep.learning.state import State, add_prefix
from fastsep.losses import SquaredLoss


def require_map_memory(data: TrainingSet, bank: Bank, pixel_count: int, copy_count: float) -> None:
    byte_count = copy_count * len(bank) * pixel_count * data.dtype.itemsize
    _checks.require_memory(
        byte_count, f'keeping dense maps for {pixel_count:,} pixels (method="working-set" keeps none)'
    )


def create_coding_problems(problem: LearningProblem, data: TrainingSet, bank: Bank) -> list[CodingProblem]:
    """Equation 2.1 for each of this rank's images."""
    regularizer = problem.regularizer
    coding_problems = []
    for image, weights in data.iterate_weighted_images():
        loss = SquaredLoss(None if weights is None else weights[None])
        coding_problems.append(CodingProblem(image[None], bank, problem.boundary, loss, regularizer, problem.backend))
    return coding_problems


class MapSolver(Protocol):
    """What a learner asks of a solver on dense maps; `DenseSolver` documents the methods."""

    support: Shape

    def run_iteration(self) -> None: ...

    def set_bank(self, bank: Bank) -> None: ...

    def clear_maps(self, is_cleared: Array) -> None: ...

    def compute_objective(self) -> float: ...

    def compute_weighted_residual(self) -> Array: ...

    def get_codes(self) -> SparseCodes: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: Mapping[str, Array]) -> None: ...


class DenseCodesLearner[S: MapSolver](Learner):
    """Holds a dense solver for each image, and the non-zero codes that its last iteration left."""

    def __init__(self, problem: LearningProblem, data: TrainingSet, solvers: Sequence[S], bank: Bank) -> None:
        self._iterate = FilterIterate.from_bank(bank)
        self._problem = problem
        self._data = data
        self._solvers = solvers
        self._map_energies = np.zeros(len(bank))
        self._codes: list[SparseCodes] = []

    @property
    def iterate(self) -> FilterIterate:
        return self._iterate

    @property
    def map_energies(self) -> Array:
        return self._map_energies

    def _map_solvers[T](self, function: Callable[[int], T]) -> list[T]:
        return self._problem.backend.map_parallel(function, len(self._solvers))

    def _update_codes(self) -> None:
        def update_image(image_index: int) -> SparseCodes:
            self._solvers[image_index].run_iteration()
            return self._solvers[image_index].get_codes()

        self._codes = self._map_solvers(update_image)
        energies = [
            np.bincount(codes.filters, np.square(codes.values, dtype=float), len(self.bank)) for codes in self._codes
        ]
        self._map_energies = self._problem.communicator.reduce_sum(np.sum(energies, axis=0, dtype=float))

    def _set_bank(self, bank: Bank) -> float:
        """Give the solvers a new bank, and return the objective."""
        self._iterate = FilterIterate.from_bank(bank)
        self._solvers[0].set_bank(bank)  # fills the bank's caches before the threads read them

        def measure_image(image_index: int) -> float:
            if image_index:
                self._solvers[image_index].set_bank(bank)
            return self._solvers[image_index].compute_objective()

        objectives = self._map_solvers(measure_image)
        return float(self._problem.communicator.reduce_sum(sum(objectives)))

    def compute_final_objective(self) -> float:
        return float(self._problem.communicator.reduce_sum(sum(solver.compute_objective() for solver in self._solvers)))

    def get_residuals(self) -> dict[int, Array]:
        return {
            global_index: solver.compute_weighted_residual()[tuple(map(slice, image.shape))]
            for global_index, image, solver in zip(
                self._data.global_indices, self._data.images, self._solvers, strict=True
            )
        }

    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        for solver in self._solvers:
            solver.clear_maps(is_changed)
        self._set_bank(iterate.bank)

    def get_state(self) -> State:
        state = {"learner.energy": self._map_energies}
        for image_index, solver in enumerate(self._solvers):
            state |= add_prefix(solver.get_state(), f"coder_{image_index}.")
        return state

    def load_state(self, state: State) -> None:
        self._map_energies[...] = state["learner.energy"]
        for image_index, solver in enumerate(self._solvers):
            solver.set_state(select_by_prefix(state, f"coder_{image_index}."))
            solver.set_bank(self.bank)
