"""How a bank describes its filters to a back end.

A back end may exploit a structure that it knows, and can run any other through `to_dense`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.blas import limit_blas_threads


class FilterStructure(Protocol):
    @property
    def filter_count(self) -> int: ...

    @property
    def channel_count(self) -> int | None:
        """C, if each filter spans that many channels."""

    def to_dense(self, dtype: np.dtype) -> Array:
        """A new `(K, *size)` or `(K, C, *size)` array, multiplied out in at least the precision of `dtype`."""


def multiply_factors(factors: Sequence[Array]) -> Array:
    """The `(K, *size)` outer products of one `(K, taps)` factor for each axis."""
    filters = factors[0].copy()
    for factor in factors[1:]:
        filters = filters.reshape(len(factor), -1, 1) * factor[:, None]
    return filters.reshape(len(filters), *[factor.shape[1] for factor in factors])


@dataclass(frozen=True, eq=False)
class DenseFilters:
    taps: Array  # (K, *size), or (K, C, *size)
    channel_count: int | None = None

    @property
    def filter_count(self) -> int:
        return len(self.taps)

    def select_channel(self, channel: int) -> DenseFilters:
        return DenseFilters(self.taps[:, channel])

    def to_dense(self, dtype: np.dtype) -> Array:
        return self.taps.astype(dtype)


@dataclass(frozen=True, eq=False)
class SeparableFilters:
    factors: tuple[Array, ...]  # (K, taps) for each axis
    channel_factor: Array | None = None  # (K, C)

    @property
    def channel_count(self) -> int | None:
        return None if self.channel_factor is None else self.channel_factor.shape[1]

    @property
    def filter_count(self) -> int:
        return len(self.factors[0])

    def select_channel(self, channel: int) -> SeparableFilters:
        assert self.channel_factor is not None
        return SeparableFilters(
            (self.factors[0] * self.channel_factor[:, channel, None].astype(float), *self.factors[1:])
        )

    def to_dense(self, dtype: np.dtype) -> Array:
        factors = self.factors if self.channel_factor is None else (self.channel_factor, *self.factors)
        return multiply_factors([factor.astype(dtype, copy=False) for factor in factors])


@dataclass(frozen=True, eq=False)
class MixedFilters:
    basis: SeparableFilters  # R filters
    mixing_matrix: Array  # (K, R)

    @property
    def channel_count(self) -> int | None:
        return self.basis.channel_count

    @property
    def filter_count(self) -> int:
        return len(self.mixing_matrix)

    def select_channel(self, channel: int) -> MixedFilters:
        return MixedFilters(self.basis.select_channel(channel), self.mixing_matrix)

    def to_dense(self, dtype: np.dtype) -> Array:
        with limit_blas_threads():
            return np.tensordot(self.mixing_matrix, self.basis.to_dense(np.dtype(float)), 1).astype(dtype)


class SparseStages(NamedTuple):
    """One filter: `weight` times the convolution of sparse kernels."""

    supports: tuple[Array, ...]  # (taps, ndim) offsets of each kernel
    kernels: tuple[Array, ...]  # (taps,) values of each kernel
    weight: float

    def compose_periodic(self, shape: Shape) -> Array:
        """The filter on a periodic grid of this shape, with its origin at index zero."""
        axes = tuple(range(len(shape)))
        atom = np.zeros(shape)
        atom.flat[0] = self.weight
        for offsets, values in zip(self.supports, self.kernels, strict=True):
            terms = (value * np.roll(atom, tuple(offset), axes) for offset, value in zip(offsets, values, strict=True))
            atom = np.asarray(sum(terms))
        return atom


@dataclass(frozen=True, eq=False)
class ChainFilters:
    chains: tuple[SparseStages, ...]
    size: Shape
    channel_count: None = None

    @property
    def filter_count(self) -> int:
        return len(self.chains)

    @cached_property
    def _taps(self) -> Array:
        return np.stack([np.fft.fftshift(chain.compose_periodic(self.size)) for chain in self.chains])

    def to_dense(self, dtype: np.dtype) -> Array:
        return self._taps.astype(dtype)
