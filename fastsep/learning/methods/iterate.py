"""The filters between two steps of a learner, and their projection."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.filter_step import project_onto_rank_one
from fastsep.backends.filter_structure import DenseFilters, FilterStructure, SeparableFilters
from fastsep.banks.base import Bank
from fastsep.banks.dense import DenseBank
from fastsep.banks.separable import SeparableBank
from fastsep.learning.constraints.unit_norm import Projection, UnitNormProjection


class FilterIterate:
    """Feasible filters: their `structure`, and their dense `taps`, which must not be modified.

    Validating a `Bank` takes longer than a step, so `bank` is created only on request.
    """

    def __init__(self, structure: FilterStructure, taps: Array) -> None:
        self.structure = structure
        self.taps = taps

    @classmethod
    def from_bank(cls, bank: Bank) -> FilterIterate:
        iterate = cls(bank.get_structure(), bank.to_dense())
        iterate.bank = bank
        return iterate

    @cached_property
    def bank(self) -> Bank:
        if isinstance(self.structure, SeparableFilters):
            return SeparableBank(*self.structure.factors, channels=self.structure.channel_factor)
        return DenseBank(self.taps, self.structure.channel_count is not None)


@dataclass(frozen=True, eq=False)
class _ExpandedFactors(SeparableFilters):
    """Separable filters with their outer products, which a back end then need not compute again."""

    taps: Array = field(kw_only=True)

    def to_dense(self, dtype: np.dtype) -> Array:
        return self.taps.copy() if dtype == self.taps.dtype else super().to_dense(dtype)


class _FactorLayout(NamedTuple):
    """The `(K, length)` factors of all axes in one flat array."""

    lengths: Array
    offsets: Array
    slices: list[slice]


@lru_cache(maxsize=8)
def _get_factor_layout(filter_count: int, lengths: Shape) -> _FactorLayout:
    boundaries = [filter_count * total for total in accumulate(lengths, initial=0)]
    return _FactorLayout(np.array(lengths), np.array(boundaries), list(starmap(slice, pairwise(boundaries))))


def _run_projection_kernel(filters: Array, layout: _FactorLayout, factor_values: Array) -> None:
    rows = filters.reshape(len(filters), -1)
    scratch = np.empty((len(layout.lengths), rows.shape[1]), filters.dtype)
    project_onto_rank_one(rows, layout.lengths, layout.offsets, factor_values, scratch)


def project_iterate(project: Projection, filters: Array, previous: FilterIterate) -> FilterIterate:
    """Apply `project`, from the warm start `previous`; without tap constraints, in a kernel.

    The dense `filters` must be contiguous and in the dtype of `previous`. They may become the taps of the result.
    """
    structure = previous.structure
    filter_count = len(filters)
    kind = project.kind if isinstance(project, UnitNormProjection) and not project.constraints.get_names() else None
    if kind == "dense":
        layout = _get_factor_layout(filter_count, (filters.size // filter_count,))
        _run_projection_kernel(filters, layout, previous.taps.flatten())
        return FilterIterate(DenseFilters(filters, structure.channel_count), filters)
    if kind is None or not isinstance(structure, SeparableFilters):
        return FilterIterate.from_bank(project(filters, previous.bank))
    layout = _get_factor_layout(filter_count, filters.shape[1:])
    channel_factors = () if structure.channel_factor is None else (structure.channel_factor,)
    factor_values = np.concatenate(channel_factors + structure.factors, axis=None)
    _run_projection_kernel(filters, layout, factor_values)
    factors = [factor_values[factor_slice].reshape(filter_count, -1) for factor_slice in layout.slices]
    channel_factor = factors.pop(0) if channel_factors else None
    return FilterIterate(_ExpandedFactors(tuple(factors), channel_factor, taps=filters), filters)
