"""Drives `backends.common.augmented_lagrangian` around the sweeps of a working set."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.augmented_lagrangian import (
    AUGMENTATION,
    MIN_DENSITY,
    SHIFT_DAMPING,
    rescale_statistics,
    scale_schedule,
    update_scales,
)
from fastsep.backends.protocol import ShiftableWorkingSet


class MultiplierMethod:
    """It calls no kernel of its own until the codes of some image are dense."""

    def __init__(self, working_set: ShiftableWorkingSet, convergence: Array, tol: float) -> None:
        self._working_set = working_set
        self._convergence = convergence
        self._tol = tol
        self._states: Array | None = None

    def rescale_statistics(self, statistics: Array) -> None:
        if self._states is not None:
            rescale_statistics(self._states, statistics, self._convergence)

    def sweep_codes(self, schedule: Array, is_lam_final: bool) -> None:
        """The update of the codes, and then that of the shift. `schedule` leaves with the next scan's threshold."""
        if self._states is not None:
            scale_schedule(self._states, schedule)
        self._working_set.sweep_codes(schedule)
        if self._states is None and is_lam_final:
            return
        statistics = self._working_set.get_statistics()
        if self._states is None:
            if not (statistics["listed_count"] > MIN_DENSITY * statistics["pixel_count"]).any():
                return
            self._states = np.zeros(len(schedule), AUGMENTATION)
            self._states["scale"] = 1
            scale_schedule(self._states, schedule)
        fractions = np.empty(len(schedule))
        if update_scales(self._states, statistics, self._convergence, self._tol, schedule, fractions):
            self._states["squared_residual"] = self._working_set.shift_target(fractions, SHIFT_DAMPING)
