"""The filter update of the learners that work on mini-batches."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.filter_step import take_momentum_step
from fastsep.backends.protocol import FilterGradient
from fastsep.banks.base import Bank
from fastsep.learning.constraints.unit_norm import Projection
from fastsep.learning.methods.base import broadcast_to_filters
from fastsep.learning.methods.iterate import FilterIterate, project_iterate
from fastsep.learning.state import State

_INITIAL_STEP_SIZE = 0.4
_MOMENTUM = 0.88


class MomentumUpdate:
    """Projected gradient steps with heavy-ball momentum and a diagonal preconditioner.

    Sparse codes are nearly uncorrelated, so a filter's Hessian is close to the energy of its codes times the identity.
    """

    def __init__(self, bank: Bank, project: Projection, batch_count: int) -> None:
        self.iterate = FilterIterate.from_bank(bank)
        self._project = project
        self.step_size = _INITIAL_STEP_SIZE
        self.previous_filters = bank.to_dense()
        self.batch_energies = np.zeros((batch_count, len(bank)))  # of the recent batches, times their largest weight

    def update_filters(
        self, batch_index: int, gradient: FilterGradient, max_weight: float, step_fraction: float = 1.0
    ) -> None:
        """Replace `iterate` by the next one."""
        filters = self.iterate.taps
        filter_count = len(filters)
        batch_index %= len(self.batch_energies)
        np.multiply(gradient.map_energies, max_weight, out=self.batch_energies[batch_index])
        candidate = np.empty_like(filters)
        take_momentum_step(
            filters.reshape(filter_count, -1),
            self.previous_filters.reshape(filter_count, -1),
            np.ascontiguousarray(gradient.negative_gradient).reshape(filter_count, -1),
            self.batch_energies,
            batch_index,
            step_fraction * self.step_size,
            _MOMENTUM,
            candidate.reshape(filter_count, -1),
        )
        self.previous_filters = filters
        self.iterate = project_iterate(self._project, candidate, self.iterate)

    def replace_filters(self, iterate: FilterIterate, is_changed: Array) -> None:
        """Continue with `iterate`, whose changed filters have no velocity."""
        self.iterate = iterate
        taps = iterate.taps
        self.previous_filters = np.where(broadcast_to_filters(is_changed, taps), taps, self.previous_filters)

    def resize_batches(self, size_ratio: float) -> None:
        """Prepare for batches of `size_ratio` times the size. Smaller ones cannot correct the full velocity."""
        self.batch_energies *= size_ratio
        if size_ratio < 1:
            velocity = self.iterate.taps - self.previous_filters
            self.previous_filters = self.previous_filters + (1 - float(size_ratio)) * velocity

    def get_state(self) -> State:
        return {
            "momentum.energies": self.batch_energies,
            "momentum.previous": self.previous_filters,
            "momentum.step": self.step_size,
        }

    def load_state(self, state: State) -> None:
        self.batch_energies[...] = state["momentum.energies"]
        self.previous_filters[...] = state["momentum.previous"]
        self.step_size = state["momentum.step"]
