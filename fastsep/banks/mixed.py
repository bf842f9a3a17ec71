"""Filters that are combinations of a few separable ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep._types import Array
from fastsep.backends.filter_structure import MixedFilters
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.separable import SeparableBank
from fastsep.banks.stored import freeze_array


class MixedBank(Bank):
    """Filter ``k`` is ``sum_r weights[k, r] * basis[r]`` (Quesada's thesis, 1.1).

    Filtering costs the basis's passes and ``K * R`` multiply-adds for each pixel. `encode` with this bank
    solves equation 2.14 of the thesis, and with its `basis`, 2.15.

    Parameters
    ----------
    basis : SeparableBank
        ``R`` filters.
    weights : array of shape (K, R)
    """

    kind = "mixed"
    basis: SeparableBank
    weights: Array

    def __init__(self, basis: SeparableBank, weights: ArrayLike) -> None:
        if not isinstance(basis, SeparableBank):
            raise TypeError(f"basis must be a SeparableBank, not {type(basis).__name__}")
        check_bank(basis, "basis")
        array = freeze_array(weights, "weights")
        if array.shape[1:] != (len(basis),):
            raise ValueError(f"weights must have shape (K, {len(basis)}) for this basis, not {array.shape}")
        super().__init__(len(array), basis.size, np.result_type(array, basis.dtype), basis.n_channels)
        self._set_attributes(basis=basis, weights=array)

    def get_structure(self) -> MixedFilters:
        return MixedFilters(self.basis.get_structure(), self.weights)

    def select_filters(self, indices: Array) -> MixedBank:
        weights = self.weights[indices]
        is_used = weights.any(axis=0)
        is_used[0] |= not is_used.any()
        return MixedBank(self.basis.select_filters(np.flatnonzero(is_used)), weights[:, is_used])

    def to_arrays(self) -> dict[str, Any]:
        return {"weights": self.weights, **self.basis.to_arrays()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> MixedBank:
        return cls(SeparableBank.from_arrays(arrays), arrays["weights"])

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, rank {len(self.basis)})"
