"""The filter update for codes that are all at hand: accelerated projected gradient steps with backtracking."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.filter_structure import DenseFilters
from fastsep.backends.protocol import Backend, FilterGradient, WorkingSet
from fastsep.banks.base import Bank
from fastsep.learning.communicator import Communicator
from fastsep.learning.constraints.unit_norm import Projection
from fastsep.learning.methods.base import broadcast_to_filters, reduce_gradient
from fastsep.learning.methods.iterate import FilterIterate, project_iterate
from fastsep.learning.state import State
from fastsep.losses import compute_objective

_MAX_STEP = 1.0
_MIN_STEP = 1e-6
_FIRST_FIXED_CODES_STEP = 0.5  # overlapping atoms of a photograph about double the curvature
_STEP_GROWTH = 1.2  # from one iteration to the next
_MAX_MOMENTUM = 0.9
_ROUNDING_MARGIN = 1e-6  # of the data term, in the backtracking test


class _Expansion(NamedTuple):
    """The data term and its gradient at some dense filters."""

    filters: Array
    data_term: float
    gradient: FilterGradient


class AcceleratedUpdate:
    """Each filter's step is divided by the energy of its codes, and all are halved until the data term is at most
    its quadratic model. `working_set` holds the codes, and evaluates filters on the non-zero ones alone.
    """

    def __init__(
        self,
        working_set: WorkingSet,
        bank: Bank,
        project: Projection,
        max_weight: float,
        backend: Backend,
        communicator: Communicator,
    ) -> None:
        self._working_set = working_set
        self._project = project
        self._max_weight = max_weight
        self._backend = backend
        self._communicator = communicator
        self._size = bank.size
        self._channel_count = bank.n_channels
        self._previous_filters = bank.to_dense()
        self._step_size = _MAX_STEP
        self._descent_count = 0  # consecutive iterations in which the objective did not increase
        self._previous_objective = np.inf

    def compute_data_term(self, filters: Array) -> float:
        """It leaves the residual of these dense `filters` in the working set."""
        structure = DenseFilters(filters, self._channel_count)
        self._working_set.set_operator(self._backend.create_operator(structure, self._size, filters.dtype))
        self._working_set.recompute_residual()
        self._working_set.measure_residual()
        squared_residual = self._working_set.get_statistics()["squared_residual"].sum()
        return compute_objective(float(self._communicator.reduce_sum(squared_residual)), 0.0)

    def _compute_gradient(self) -> FilterGradient:
        return reduce_gradient(self._communicator, self._working_set.compute_filter_gradient())[0]

    def _extrapolate_filters(self, filters: Array, momentum: float) -> _Expansion:
        extrapolated = filters + momentum * (filters - self._previous_filters)
        return _Expansion(extrapolated, self.compute_data_term(extrapolated), self._compute_gradient())

    def update_filters(self, iterate: FilterIterate) -> tuple[FilterIterate, float]:
        """The next filters, and their data term."""
        filters = iterate.taps
        origin = self._extrapolate_filters(filters, min(self._descent_count / (self._descent_count + 3), _MAX_MOMENTUM))
        self._previous_filters = filters
        negative_gradient, energies = origin.gradient
        metric = broadcast_to_filters(np.where(energies > 0, energies, 1), filters) * self._max_weight
        self._step_size = min(_STEP_GROWTH * self._step_size, _MAX_STEP)
        while True:
            candidate = origin.filters + negative_gradient * (self._step_size / metric)
            next_iterate = project_iterate(self._project, candidate.astype(filters.dtype, order="C"), iterate)
            change = next_iterate.taps - origin.filters
            model = origin.data_term + np.sum((metric / (2 * self._step_size) * change - negative_gradient) * change)
            next_data_term = self.compute_data_term(next_iterate.taps)
            is_below_model = next_data_term <= model + _ROUNDING_MARGIN * origin.data_term
            if self._communicator.reduce_any(is_below_model or self._step_size < _MIN_STEP):
                return next_iterate, next_data_term
            self._step_size /= 2

    def record_objective(self, objective: float) -> None:
        """An increase restarts the momentum."""
        self._descent_count = self._descent_count + 1 if objective <= self._previous_objective else 0
        self._previous_objective = objective

    def reset_velocity(self, iterate: FilterIterate, is_changed: Array) -> None:
        is_reset = broadcast_to_filters(is_changed, iterate.taps)
        self._previous_filters = np.where(is_reset, iterate.taps, self._previous_filters)
        self._previous_objective = np.inf

    def get_state(self) -> State:
        return {
            "learner.previous": self._previous_filters,
            "learner.step": self._step_size,
            "learner.run": self._descent_count,
            "learner.last": self._previous_objective,
        }

    def load_state(self, state: State) -> None:
        self._previous_filters[...] = state["learner.previous"]
        self._step_size = max(state["learner.step"], _MIN_STEP / 2)
        self._descent_count = state["learner.run"]
        self._previous_objective = state["learner.last"]


class FixedCodesUpdate(AcceleratedUpdate):
    """For codes that stay the same, and an `iterate` that is always the last result.

    The data term is then one quadratic, so its expansion at the extrapolated filters follows from those at the
    last two iterates. That saves one of the two syntheses of an iteration.
    """

    def __init__(
        self, working_set: WorkingSet, bank: Bank, project: Projection, max_weight: float, backend: Backend
    ) -> None:
        super().__init__(working_set, bank, project, max_weight, backend, Communicator())
        self._step_size = _FIRST_FIXED_CODES_STEP / _STEP_GROWTH
        self._previous_gradient = np.zeros(self._previous_filters.shape)
        self.data_term = self.compute_data_term(self._previous_filters)

    def _extrapolate_filters(self, filters: Array, momentum: float) -> _Expansion:
        negative_gradient, energies = self._compute_gradient()
        move = momentum * (filters - self._previous_filters)
        gradient_change = momentum * (negative_gradient - self._previous_gradient)
        self._previous_gradient = negative_gradient
        data_term = self.data_term - float(np.sum((negative_gradient + gradient_change / 2) * move))
        return _Expansion(filters + move, data_term, FilterGradient(negative_gradient + gradient_change, energies))

    def record_objective(self, objective: float) -> None:
        super().record_objective(objective)
        self.data_term = objective
