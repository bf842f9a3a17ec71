"""Learning from a stream in constant memory: code a mini-batch from zero, update the filters, and discard it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.protocol import FilterGradient, WeightedImages
from fastsep.banks.base import Bank
from fastsep.coding.continuation import Continuation
from fastsep.coding.default_lam import compute_moments
from fastsep.learning.data.stream import Stream
from fastsep.learning.data.training_set import concatenate_targets
from fastsep.learning.methods.base import Learner, reduce_gradient
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.methods.momentum import MomentumUpdate
from fastsep.learning.problem import LearningProblem, RandomStream
from fastsep.learning.state import State
from fastsep.losses import compute_objective

_SWEEP_SETTINGS = SweepSettings(epoch_count=3, relaxation=1.3)
_FINAL_LAM_MULTIPLES = (2.0, 1.3, 1.0, 1.0)  # a batch gets one scan and one sweep at each
_EXTRA_QUADRATIC_LEVELS = 8  # at lam: a quadratic term spreads codes over neighbours, and a scan lists only peaks
_CONTINUATION_RATIO = 1.5  # between the lams before those, which lead from the default lam to a smaller one
_STEP_HALVING_BATCHES = 25
_AVERAGED_BATCHES = 8  # the time constant of the moving averages


class _BatchResult(NamedTuple):
    gradient: FilterGradient
    objective: float
    squared_norm: float  # of the images


def _list_lams(lam: float, default_lam: float) -> list[float]:
    final_lams = [multiple * lam for multiple in _FINAL_LAM_MULTIPLES]
    lam_count = math.ceil(math.log(max(default_lam / final_lams[0], 1), _CONTINUATION_RATIO))
    initial_lam = final_lams[0] * _CONTINUATION_RATIO**lam_count
    continuation = Continuation(initial_lam, final_lams[0], 1 / _CONTINUATION_RATIO)
    lams = []
    for _ in range(lam_count):
        lams.append(continuation.lam)
        continuation.decrease_lam()
    return lams + final_lams


class OnlineLearner(Learner):
    """An iteration is one batch. The objective is estimated from its ratio to the images' energy in recent batches."""

    def __init__(self, problem: LearningProblem, data: Stream, bank: Bank) -> None:
        self._problem = problem
        self._data = data
        self._lams = _list_lams(problem.lam, data.default_lam)
        if problem.regularizer.quadratic is not None:
            self._lams += [problem.lam] * _EXTRA_QUADRATIC_LEVELS
        self._batches = data.iterate_batches(problem.batch_pixels, problem.create_rng(RandomStream.BATCH_ORDER))
        self._filter_update = MomentumUpdate(bank, problem.project, _AVERAGED_BATCHES)
        self._iteration = 0
        self._history_batches = 0.0  # the data seen so far, in batches of the current size
        self._mean_objective = 0.0
        self._mean_squared_norm = 0.0
        self._read_squared_norm = 0.0  # of the batches of the first pass
        self._mean_filter_change = np.inf
        self._advance_batch()

    def _advance_batch(self) -> None:
        batch = next(self._batches)
        self._get_targets = cache(batch.load_targets)
        self.has_unread_images = batch.is_first_pass

    @property
    def iterate(self) -> FilterIterate:
        return self._filter_update.iterate

    @property
    def map_energies(self) -> Array:
        return np.asarray(self._filter_update.batch_energies.sum(axis=0))

    def _code_batch(self, is_weighted: bool) -> _BatchResult:
        """3.1 over the codes of this rank's part of the batch, for fixed filters."""
        problem = self._problem
        targets = list(self._get_targets().values())
        if not targets:
            gradient = FilterGradient(np.zeros((len(self.bank), *problem.filter_shape)), np.zeros(len(self.bank)))
            return _BatchResult(gradient, 0.0, 0.0)
        images, weights = concatenate_targets(targets, self._data.dtype, is_weighted)
        operator = problem.backend.create_operator(self.iterate.structure, problem.size, self._data.dtype)
        working_set = problem.backend.create_working_set(
            operator, WeightedImages(images, weights), problem.boundary, problem.regularizer
        )
        for lam in self._lams:
            schedule = create_schedule(len(images), lam, _SWEEP_SETTINGS)
            working_set.scan_residual(schedule)
            working_set.sweep_codes(schedule)
        working_set.measure_residual()
        statistics = working_set.get_statistics()
        objective = compute_objective(statistics["squared_residual"].sum(), statistics["penalty_value"].sum())
        squared_norm = sum(compute_moments(target, get_backend())[0, 0] for target in targets)  # they are on the host
        return _BatchResult(working_set.compute_filter_gradient(), objective, squared_norm)

    def run_iteration(self) -> float:
        communicator = self._problem.communicator
        weights = [target.weights for target in self._get_targets().values()]
        is_weighted = communicator.reduce_any(any(crop_weights is not None for crop_weights in weights))
        max_weight = 1.0
        if is_weighted:
            local_maxima = [1.0 if crop_weights is None else float(crop_weights.max()) for crop_weights in weights]
            max_weight = max(communicator.gather_values(max(local_maxima, default=0.0)))

        result = self._code_batch(is_weighted)
        gradient, sums = reduce_gradient(communicator, result.gradient, [result.objective, result.squared_norm])
        step_fraction = 1 / (1 + self._history_batches / _STEP_HALVING_BATCHES)
        self._filter_update.update_filters(self._iteration, gradient, max_weight, step_fraction)

        self._update_averages(*sums)
        self._iteration += 1
        self._history_batches += 1
        self._advance_batch()
        return self.compute_final_objective()

    def _update_averages(self, objective: float, squared_norm: float) -> None:
        if self.has_unread_images:
            self._read_squared_norm += squared_norm
        self._mean_objective += (objective - self._mean_objective) / _AVERAGED_BATCHES
        self._mean_squared_norm += (squared_norm - self._mean_squared_norm) / _AVERAGED_BATCHES
        filters = self.iterate.taps
        change = float(np.square(filters - self._filter_update.previous_filters).sum()) / len(filters)
        if math.isinf(self._mean_filter_change):
            self._mean_filter_change = change
        else:
            self._mean_filter_change += (change - self._mean_filter_change) / _AVERAGED_BATCHES

    def resize_batches(self, history_batches: float, size_ratio: float) -> None:
        """Continue with batches of `size_ratio` times the size, after as much data as `history_batches` of them."""
        self._history_batches = history_batches
        self._filter_update.resize_batches(size_ratio)

    def measure_change(self, objectives: Sequence[float]) -> float:
        """The filters' recent mean squared change per iteration."""
        return self._mean_filter_change

    def compute_final_objective(self) -> float:
        if not self._mean_squared_norm:
            return 0.0
        squared_norm = max(self._read_squared_norm, self._data.squared_norm)
        return squared_norm * self._mean_objective / self._mean_squared_norm

    def get_residuals(self) -> dict[int, Array]:
        """No codes are kept, so these are the images of the next batch."""
        return {index: target.high[0] for index, target in self._get_targets().items()}

    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        self._filter_update.replace_filters(iterate, is_changed)

    def get_state(self) -> State:
        return {
            "learner.round": self._iteration,
            "learner.recent": np.array([self._mean_objective, self._mean_squared_norm]),
            "learner.squares": self._read_squared_norm,
            "learner.change": self._mean_filter_change,
            **self._filter_update.get_state(),
            "trail": self._data.stream_digest.hexdigest(),
        }

    def load_state(self, state: State) -> None:
        self._iteration = state["learner.round"]
        self._history_batches = self._iteration
        self._mean_objective, self._mean_squared_norm = state["learner.recent"].tolist()
        self._read_squared_norm = state["learner.squares"]
        self._mean_filter_change = state["learner.change"]
        self._filter_update.load_state(state)

    def seek_iteration(self, state: State, iteration_count: int) -> None:
        if self._iteration != iteration_count:
            raise ValueError(f"state.learner.round is {self._iteration}, but history has {iteration_count} rows")
        for _ in range(iteration_count):
            self._advance_batch()
        if self._data.stream_digest.hexdigest() != state["trail"]:
            raise ValueError("it was made from other images")
