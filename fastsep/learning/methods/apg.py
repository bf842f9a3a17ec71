"""Learning by accelerated proximal gradient steps, which Quesada's thesis recommends."""

from collections.abc import Sequence
from dataclasses import replace

from fastsep._monitor import Monitor
from fastsep._types import Array
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.banks.base import Bank
from fastsep.banks.code_arrays import concatenate_image_codes
from fastsep.banks.dense import DenseBank
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.base import run_solver
from fastsep.coding.solvers.fista import Fista
from fastsep.coding.solvers.working_set import WorkingSetSolver
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.methods.accelerated import AcceleratedUpdate
from fastsep.learning.methods.dense_codes import (
    DenseCodesLearner,
    MapSolver,
    create_coding_problems,
    require_map_memory,
)
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.problem import LearningProblem
from fastsep.learning.state import State
from fastsep.penalties import L1
from fastsep.penalties.regularizer import Regularizer

_INITIAL_CODING_ITERATIONS = 3


def compute_initial_codes(problem: CodingProblem) -> SparseCodes:
    """A few working-set iterations: from zero, FISTA's first maps would be nearly full."""
    if not problem.regularizer.has_dual:
        problem = replace(problem, regularizer=replace(problem.regularizer, penalty=L1(), proximal_terms=()))
    solver = WorkingSetSolver(problem, None, tol=0)
    run_solver(solver, Monitor("learn", "relative duality gap", 0, _INITIAL_CODING_ITERATIONS), 0, 1.0)
    return solver.get_codes()


class AcceleratedLearner[S: MapSolver](DenseCodesLearner[S]):
    """One FISTA iteration on the codes, then one `AcceleratedUpdate` of the filters."""

    def __init__(self, problem: LearningProblem, data: TrainingSet, solvers: Sequence[S], bank: Bank) -> None:
        super().__init__(problem, data, solvers, bank)
        self._working_set = problem.backend.create_working_set(
            DenseBank(bank.to_dense(), bank.n_channels is not None).get_operator(data.dtype, problem.backend),
            WeightedImages(data.images, data.weights),
            problem.boundary,
            Regularizer(problem.lam),
        )
        self._filter_update = AcceleratedUpdate(
            self._working_set, bank, problem.project, data.max_weight, problem.backend, problem.communicator
        )

    def run_iteration(self) -> float:
        self._update_codes()
        supports = [solver.support for solver in self._solvers]
        self._working_set.set_codes(concatenate_image_codes(supports, self._codes))
        iterate, _ = self._filter_update.update_filters(self.iterate)
        objective = self._set_bank(iterate.bank)
        self._filter_update.record_objective(objective)
        return objective

    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        self._filter_update.reset_velocity(iterate, is_changed)
        super().replace_filters(iterate, is_changed, shifts)

    def get_state(self) -> State:
        return {**super().get_state(), **self._filter_update.get_state()}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._filter_update.load_state(state)


class ApgLearner(AcceleratedLearner[Fista]):
    """With the fused FISTA step, which codes each image alone."""

    def __init__(self, problem: LearningProblem, data: TrainingSet, bank: Bank) -> None:
        require_map_memory(data, bank, sum(image.size for image in data.images) // (bank.n_channels or 1), 3.3)
        solvers = [
            Fista(coding_problem, compute_initial_codes(coding_problem))
            for coding_problem in create_coding_problems(problem, data, bank)
        ]
        super().__init__(problem, data, solvers, bank)
