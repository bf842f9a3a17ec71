"""The default learner: working-set coding and a preconditioned gradient step on the filters, batch by batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.filter_structure import DenseFilters
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.banks.base import Bank
from fastsep.coding.continuation import Continuation
from fastsep.learning.constraints.unit_norm import UnitNormProjection
from fastsep.learning.data.training_set import PLACEHOLDER_INDEX, TrainingSet
from fastsep.learning.methods.base import Learner, reduce_gradient
from fastsep.learning.methods.iterate import FilterIterate, project_iterate
from fastsep.learning.methods.momentum import MomentumUpdate
from fastsep.learning.problem import LearningProblem
from fastsep.learning.state import State
from fastsep.losses import compute_objective

_MAX_BATCH_COUNT = 16
_MIN_TILES_PER_BATCH = 8
_SWEEP_SETTINGS = SweepSettings(epoch_count=3, relaxation=1.4)
_FULL_SCAN_ITERATIONS = 7  # after which a scan that costs more than the sweeps runs only in every other iteration
_RECOMPUTE_INTERVAL = 16  # iterations after which the residual is recomputed, to remove its rounding errors
_FULL_BATCH_STEP_SIZE = 0.6  # for images and volumes in one batch, whose gradient has no sampling noise
_MAX_RESIDUAL_ERROR = 1e-4  # of the largest weighted pixel: rounding errors between two recomputations stay below
_STEP_REDUCTION = 0.7  # for each increase of the objective
# On photographs, averaging dense filters gains about 3 times the objective of their scatter under the diagonal
# curvature, which replaces about 7 more iterations. Separable filters scatter too little to replace any.
_SCATTER_TOLERANCE = 1.0
_MAX_EXTRA_TOLERANCE = 2.5e-4
_IMAGE_TOL_FACTOR = 0.75  # on the default tol of images and volumes, where no late repair postpones the stop
# The continuation starts at a multiple of the default lam, and takes this many iterations if its decay allows.
_CONTINUATION_START = 3
_CONTINUATION_ITERATIONS = 9
_CONTINUATION_DECAY_RANGE = (0.7, 0.88)


class LocalSums(NamedTuple):
    """Over the images of one rank."""

    objective: float
    listed_count: float


class WorkingSetLearner(Learner):
    """The codes persist between iterations, so one scan and one sweep keep them close to optimal.

    A batch is a subset of the tiles of every image, so one large image has several batches too, and every
    rank has work in each. The residual holds a tile's codes with the filters of its batch's last update.
    """

    def __init__(self, problem: LearningProblem, data: TrainingSet, bank: Bank) -> None:
        self._problem = problem
        self._data = data
        self._image_offsets = np.cumsum([0, *(math.prod(image.shape[-bank.ndim :]) for image in data.images)])
        self._working_set = problem.backend.create_working_set(
            bank.get_operator(data.dtype, problem.backend),
            WeightedImages(data.images, data.weights),
            problem.boundary,
            problem.regularizer,
        )
        local_tile_count = 0 if PLACEHOLDER_INDEX in data.global_indices else self._working_set.tile_count
        tile_count = int(problem.communicator.reduce_sum(local_tile_count))
        batch_count = max(
            min(data.pixel_count // problem.batch_pixels, tile_count // _MIN_TILES_PER_BATCH, _MAX_BATCH_COUNT), 1
        )
        local_batch_count = len(self._working_set.partition_tiles(batch_count, data.global_indices))
        batch_count = min(problem.communicator.gather_values(local_batch_count))
        self._batches = self._working_set.partition_tiles(batch_count, data.global_indices)
        self._filter_update = MomentumUpdate(bank, problem.project, batch_count)
        if batch_count == 1 and bank.ndim > 1 and problem.loss == "squared":
            self._filter_update.step_size = _FULL_BATCH_STEP_SIZE
        self._filters_in_residual = [self.iterate.taps] * batch_count
        initial_lam = _CONTINUATION_START * data.default_lam
        decay = (problem.lam / initial_lam) ** (1 / _CONTINUATION_ITERATIONS)
        self._continuation = Continuation(initial_lam, problem.lam, float(np.clip(decay, *_CONTINUATION_DECAY_RANGE)))
        self._break_even_density = self._working_set.estimate_break_even_density(_SWEEP_SETTINGS.epoch_count)
        self._averages_filters = batch_count > 1 and isinstance(problem.project, UnitNormProjection)
        self.converges_early = bank.ndim > 1
        self._iteration = 0
        self._previous_objective = np.inf
        self._code_density = 0.0

    @property
    def iterate(self) -> FilterIterate:
        return self._filter_update.iterate

    @property
    def map_energies(self) -> Array:
        return np.asarray(self._filter_update.batch_energies.sum(axis=0))

    @property
    def _is_final_lam(self) -> bool:
        return bool(self._continuation.unclipped_lam <= self._problem.lam)

    def _update_operator(self) -> None:
        structure = self.iterate.structure
        operator = self._problem.backend.create_operator(structure, self._problem.size, self._data.dtype)
        self._working_set.set_operator(operator)

    def _recompute_residual(self) -> None:
        self._working_set.recompute_residual()
        self._filters_in_residual = [self.iterate.taps] * len(self._batches)

    def _sum_statistics(self) -> LocalSums:
        statistics = self._working_set.get_statistics()
        squared_residual, penalty_value, listed_count = (
            sum(statistics[name].tolist()) for name in ("squared_residual", "penalty_value", "listed_count")
        )
        return LocalSums(compute_objective(squared_residual, penalty_value), listed_count)

    def _should_scan(self) -> bool:
        if self._iteration <= _FULL_SCAN_ITERATIONS or self._iteration % 2:
            return True
        return self._break_even_density <= self._code_density / 2

    def run_iteration(self) -> float:
        working_set = self._working_set
        self._iteration += 1
        if self._iteration % _RECOMPUTE_INTERVAL == 0:
            self._recompute_residual()
        should_scan = self._should_scan()
        is_final_lam = self._is_final_lam
        schedule = create_schedule(len(self._data.images), self._continuation.lam, _SWEEP_SETTINGS)
        self._continuation.decrease_lam()

        for batch_index, batch in enumerate(self._batches):
            # Bring the batch's residual up to date with the filters.
            filters = self.iterate.taps
            if filters is not self._filters_in_residual[batch_index]:
                working_set.update_residual(filters - self._filters_in_residual[batch_index], batch)
                self._filters_in_residual[batch_index] = filters
            # 3.1 over the codes, for fixed filters.
            if should_scan:
                working_set.scan_residual(schedule, batch)
            else:
                working_set.measure_residual(batch)
            working_set.sweep_codes(schedule, batch)
            # 3.1 over the filters, for fixed codes.
            gradient = working_set.compute_filter_gradient(batch)
            local_sums = self._sum_statistics() if batch_index == len(self._batches) - 1 else ()
            gradient, sums = reduce_gradient(self._problem.communicator, gradient, local_sums)
            self._filter_update.update_filters(batch_index, gradient, self._data.max_weight)
            self._update_operator()

        objective, listed_count = map(float, sums)
        self._code_density = listed_count / self._data.pixel_count
        if not self._code_density and not is_final_lam:  # without any code, the continuation has nothing to continue
            self._continuation.skip_to_end()
            return self.run_iteration()
        if objective > self._previous_objective:
            self._filter_update.step_size *= _STEP_REDUCTION
        self._previous_objective = objective
        return objective

    def _stack_recent_filters(self) -> Array:
        """The result of each step of the last iteration."""
        return np.stack([*self._filters_in_residual[1:], self.iterate.taps])

    def compute_result_bank(self) -> Bank:
        """Each step fits its own batch, so the filters circle the optimum, and their mean is nearer to it."""
        if not (self._averages_filters and self._iteration):
            return self.bank
        return project_iterate(self._problem.project, self._stack_recent_filters().mean(axis=0), self.iterate).bank

    def adjust_default_tol(self, tol: float) -> float:
        return tol * (_IMAGE_TOL_FACTOR if self.converges_early else 1) + self._compute_extra_tolerance()

    def _compute_extra_tolerance(self) -> float:
        is_dense = isinstance(self.iterate.structure, DenseFilters)
        if not (self._averages_filters and is_dense and self._is_final_lam and self._previous_objective > 0):
            return 0.0
        filters = self._stack_recent_filters().reshape(len(self._batches), len(self.map_energies), -1)
        filters -= filters.mean(axis=0)
        scatter_objective = float(np.vecdot(filters, filters).mean(axis=0) @ self.map_energies) / 2
        return min(_SCATTER_TOLERANCE * scatter_objective / self._previous_objective, _MAX_EXTRA_TOLERANCE)

    def measure_change(self, objectives: Sequence[float]) -> float:
        return super().measure_change(objectives) if self._is_final_lam else np.inf

    def get_residuals(self) -> dict[int, Array]:
        return dict(zip(self._data.global_indices, self._working_set.get_residuals(), strict=True))

    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        self._previous_objective = np.inf
        self._filter_update.replace_filters(iterate, is_changed)
        self._update_operator()
        self._working_set.shift_codes(is_changed & ~shifts.any(axis=1), shifts)
        self._recompute_residual()

    def refine_codes(self) -> None:
        self._continuation.skip_to_end()  # the caller's initial filters need none
        self._recompute_residual()
        schedule = create_schedule(len(self._data.images), self._problem.lam, _SWEEP_SETTINGS)
        self._working_set.scan_residual(schedule)
        for _ in range(2):
            self._working_set.sweep_codes(schedule)

    def compute_final_objective(self) -> float:
        if self._averages_filters:
            self._filter_update.iterate = FilterIterate.from_bank(self.compute_result_bank())
            self._update_operator()
        self.refine_codes()
        self._working_set.measure_residual()
        return float(self._problem.communicator.reduce_sum(self._sum_statistics().objective))

    def get_state(self) -> State:
        to_host = self._problem.backend.to_host
        codes = SparseCodes(*map(to_host, self._working_set.get_codes()))
        image_indices = np.searchsorted(self._image_offsets, codes.positions, side="right") - 1
        return {
            "learner.round": self._iteration,
            "learner.last": self._previous_objective,
            "learner.density": self._code_density,
            "learner.level": self._continuation.unclipped_lam,
            "learner.in_residual": np.stack(self._filters_in_residual),
            **self._filter_update.get_state(),
            "codes.images": image_indices,
            "codes.filters": codes.filters,
            "codes.positions": codes.positions - self._image_offsets[image_indices],
            "codes.values": codes.values,
            "residuals": np.concatenate([to_host(residual).ravel() for residual in self._working_set.get_residuals()]),
        }

    def _read_codes(self, state: State) -> SparseCodes:
        image_indices = state["codes.images"]
        filters = state["codes.filters"]
        positions = state["codes.positions"]
        values = state["codes.values"]
        if not len(image_indices) == len(filters) == len(positions) == len(values):
            raise ValueError("the arrays state.codes.* differ in length")
        image_sizes = np.diff(self._image_offsets)
        if (image_indices >= len(image_sizes)).any() or (positions >= image_sizes[image_indices]).any():
            raise ValueError("its codes lie outside the images")
        if (filters >= len(self.bank)).any():
            raise ValueError(f"state.codes.filters exceeds the bank's {len(self.bank)} filters")
        positions = positions + self._image_offsets[image_indices]
        if not np.diff(np.sort(positions * len(self.bank) + filters)).all():
            raise ValueError("it lists a code twice")
        return SparseCodes(filters.astype(np.int32), positions, values)

    def _split_images(self, values: Array) -> list[Array]:
        """Concatenated values on the host, as arrays of the images' shapes."""
        xp = self._problem.backend.array_namespace
        offsets = self._image_offsets[1:-1] * (self.bank.n_channels or 1)
        parts = xp.split(xp.asarray(values), offsets.tolist())
        return [part.reshape(image.shape) for part, image in zip(parts, self._data.images, strict=True)]

    def convert_state(self, state: State) -> State:
        """The tiles, and so the number of batches, depend on the release and on the processor."""
        energies = state["momentum.energies"]
        batch_count = len(self._batches)
        stored_counts = {np.shape(state[key])[:1] for key in ("momentum.energies", "learner.in_residual")}
        if energies.dtype.kind != "f" or energies.ndim != 2 or stored_counts != {(len(energies),)}:
            return state
        if len(energies) == batch_count:
            return state
        return {
            **state,
            "momentum.energies": np.stack([energies.sum(axis=0) / batch_count] * batch_count),
            "learner.in_residual": np.stack([self.iterate.taps] * batch_count),
        }

    def _load_residuals(self, stored_residuals: list[Array]) -> None:
        """They make the run repeat exactly, but are valid only if each tile is in the batch that it was in."""
        self._working_set.recompute_residual()
        for batch, filters in zip(self._batches, self._filters_in_residual, strict=True):
            self._working_set.update_residual(filters - self.iterate.taps, batch)
        pairs = zip(stored_residuals, self._working_set.get_residuals(), strict=True)
        error = max(float(abs(stored - computed).max()) for stored, computed in pairs)
        magnitude = self._data.max_weight * max(float(abs(image).max()) for image in self._data.images)
        if error <= _MAX_RESIDUAL_ERROR * magnitude:
            self._working_set.set_residuals(stored_residuals)

    def load_state(self, state: State) -> None:
        self._iteration = state["learner.round"]
        self._previous_objective = state["learner.last"]
        self._code_density = state["learner.density"]
        self._continuation.unclipped_lam = state["learner.level"]
        self._filters_in_residual = list(state["learner.in_residual"])
        self._filter_update.load_state(state)
        xp = self._problem.backend.array_namespace
        self._working_set.set_codes(SparseCodes(*map(xp.asarray, self._read_codes(state))))
        self._load_residuals(self._split_images(state["residuals"]))
