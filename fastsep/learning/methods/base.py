"""The interface of a learning method, and the reductions that all methods share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fastsep._types import Array
from fastsep.backends.protocol import FilterGradient
from fastsep.banks.base import Bank
from fastsep.learning.communicator import Communicator
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.state import State

_CHANGE_WINDOW = 5  # iterations over which the objective's change is averaged


class Learner(ABC):
    """Alternates between the codes and the filters. Every rank gets the same sums, and so the same bank."""

    has_unread_images = False
    converges_early = False  # within the iterations of repairs, which must then come sooner and end

    @property
    @abstractmethod
    def iterate(self) -> FilterIterate:
        """The current filters."""

    @property
    def bank(self) -> Bank:
        return self.iterate.bank

    @property
    @abstractmethod
    def map_energies(self) -> Array:
        """The squared norm of each filter's codes."""

    @abstractmethod
    def run_iteration(self) -> float:
        """Update the codes and the filters, and return the objective."""

    @abstractmethod
    def get_residuals(self) -> dict[int, Array]:
        """The weighted residuals of this rank's images, by their index among the images of all ranks."""

    @abstractmethod
    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        """Continue with `iterate`. The codes of a changed filter follow its `(K, ndim)` shift, or are dropped."""

    @abstractmethod
    def compute_final_objective(self) -> float:
        """The objective of `compute_result_bank`. No iteration may follow."""

    @abstractmethod
    def get_state(self) -> State:
        """All that the next iterations depend on besides the bank, under the keys of `STATE_SCHEMA`."""

    @abstractmethod
    def load_state(self, state: State) -> None:
        """The inverse of `get_state`, for a validated `state` and a learner that was created with its bank."""

    def convert_state(self, state: State) -> State:
        """A stored `state`, not yet validated, in the shapes of this learner where they may differ."""
        return state

    def seek_iteration(self, state: State, iteration_count: int) -> None:  # noqa: B027
        """Advance the training data to where it was when `state` was saved."""

    def refine_codes(self) -> None:  # noqa: B027
        """Improve the codes for fixed filters, if that is cheap."""

    def compute_result_bank(self) -> Bank:
        """What `learn` would return now."""
        return self.bank

    def adjust_default_tol(self, tol: float) -> float:
        """The tolerance of this iteration, if the caller gave none and the method's default is `tol`."""
        return tol

    def measure_change(self, objectives: Sequence[float]) -> float:
        """The value that is compared with `tol`: the objective's recent relative change per iteration."""
        return measure_relative_change(objectives)


def measure_relative_change(objectives: Sequence[float]) -> float:
    recent_objectives = objectives[-_CHANGE_WINDOW - 1 :]
    if len(recent_objectives) <= _CHANGE_WINDOW:
        return np.inf
    largest = max(recent_objectives)
    return (largest - min(recent_objectives)) / (_CHANGE_WINDOW * largest) if largest > 0 else 0.0


def broadcast_to_filters(values: Array, filters: Array) -> Array:
    """`(K,)` values, reshaped to broadcast with `(K, *size)` filters."""
    return values.reshape(-1, *(1,) * (filters.ndim - 1))


def reduce_gradient(
    communicator: Communicator, gradient: FilterGradient, scalars: Sequence[float] = ()
) -> tuple[FilterGradient, Sequence[float]]:
    """The sums over all ranks of `gradient` and of `scalars`, in one collective operation."""
    if communicator.size == 1:
        return gradient, scalars
    tap_count = gradient.negative_gradient.size
    scalar_offset = tap_count + len(gradient.map_energies)
    total = communicator.reduce_sum(
        np.concatenate([gradient.negative_gradient.ravel(), gradient.map_energies, scalars])
    )
    negative_gradient = total[:tap_count].reshape(gradient.negative_gradient.shape)
    return FilterGradient(negative_gradient, total[tap_count:scalar_offset]), total[scalar_offset:].tolist()
