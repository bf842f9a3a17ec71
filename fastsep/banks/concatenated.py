"""Banks that join banks of several kinds."""

import itertools
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.filter_structure import DenseFilters
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.chain import ChainBank
from fastsep.banks.dense import DenseBank
from fastsep.banks.mixed import MixedBank
from fastsep.banks.mixed_sizes import check_enclosing_size, crop_filters, view_window
from fastsep.banks.separable import SeparableBank
from fastsep.banks.stored import select_by_prefix

PART_CLASSES: dict[str, type[Bank]] = {cls.kind: cls for cls in (ChainBank, DenseBank, MixedBank, SeparableBank)}


def _check_parts(banks: Iterable[Bank]) -> list[Bank]:
    if isinstance(banks, Bank) or not isinstance(banks, Iterable):
        raise TypeError(f"banks must be a list of banks, not {type(banks).__name__}")
    parts: list[Bank] = []
    for index, bank in enumerate(banks):
        check_bank(bank, f"banks[{index}]", allow_complex=True)
        parts += bank.parts if isinstance(bank, ConcatenatedBank) else [bank]
    if not parts:
        raise ValueError("banks is empty")
    if len({(part.ndim, part.n_channels) for part in parts}) > 1:
        raise ValueError(f"banks must agree in ndim and in n_channels, but they are {parts}")
    return parts


class ConcatenatedBank(Bank):
    """The filters of several `banks` in turn, as `concatenate_banks` returns them; the attribute `parts` holds those.

    Filtering and synthesis apply each part in its own form. `encode` uses the dense filters.
    `size` is that of the dense filters, and sets the region of ``mode="valid"``; by default it just holds the parts.
    """

    kind = "concatenated"
    parts: tuple[Bank, ...]

    def __init__(self, banks: Iterable[Bank], size: Shape | None = None) -> None:
        parts = tuple(_check_parts(banks))
        size = check_enclosing_size(size, [part.size for part in parts], "banks")
        dtype = np.result_type(*{part.dtype for part in parts})
        super().__init__(sum(map(len, parts)), size, dtype, parts[0].n_channels)
        self._set_attributes(parts=parts, sizes=tuple(itertools.chain.from_iterable(part.sizes for part in parts)))

    def get_parts(self) -> tuple[Bank, ...]:
        return self.parts

    @cached_property
    def _structure(self) -> DenseFilters:
        channel_shape = () if self.n_channels is None else (self.n_channels,)
        taps = np.zeros((len(self), *channel_shape, *self.size), np.result_type(self.dtype, float))
        first_filter = 0
        for part in self.parts:
            part_taps = part.get_structure().to_dense(np.result_type(part.dtype, float))
            view_window(taps[first_filter : first_filter + len(part)], part.size)[...] = part_taps
            first_filter += len(part)
        return DenseFilters(taps, self.n_channels)

    def get_structure(self) -> DenseFilters:
        return self._structure

    def select_filters(self, indices: Array) -> Bank:
        starts = np.cumsum([0, *map(len, self.parts)])
        part_indices = np.searchsorted(starts, indices, side="right") - 1
        selections = []
        for part_index, run in itertools.groupby(zip(part_indices, indices, strict=True), key=lambda pair: pair[0]):
            run_indices = np.array([index for _, index in run])
            selections.append(self.parts[part_index].select_filters(run_indices - starts[part_index]))
        return concatenate_banks(selections)

    def to_arrays(self) -> dict[str, Any]:
        arrays: dict[str, Any] = {"kinds": np.array([part.kind for part in self.parts]), "size": np.array(self.size)}
        for index, part in enumerate(self.parts):
            arrays |= {f"part_{index}.{name}": value for name, value in part.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> ConcatenatedBank:
        parts = [
            PART_CLASSES[kind].from_arrays(select_by_prefix(arrays, f"part_{index}."))
            for index, kind in enumerate(arrays["kinds"].tolist())
        ]
        return cls(parts, tuple(arrays["size"].tolist()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


def concatenate_banks(banks: Iterable[Bank]) -> Bank:
    """One bank with the filters of all `banks` in turn, each with its own size, origin and cost.

    The banks must agree in `ndim` and `n_channels`. If all are dense, or all separable, so is the result;
    other banks give a `ConcatenatedBank`.
    """
    parts = _check_parts(banks)
    if len(parts) == 1:
        return parts[0]
    dense_parts = [part for part in parts if isinstance(part, DenseBank)]
    if len(dense_parts) == len(parts):
        filters = [taps for part in dense_parts for taps in crop_filters(part.filters, part.sizes)]
        return DenseBank(filters, multichannel=parts[0].n_channels is not None)
    separable_parts = [part for part in parts if isinstance(part, SeparableBank)]
    if len(separable_parts) == len(parts):
        factors = [
            [taps for part in separable_parts for taps in part.crop_factor(axis)] for axis in range(parts[0].ndim)
        ]
        channels = [part.channels for part in separable_parts if part.channels is not None]
        return SeparableBank(*factors, channels=np.concatenate(channels) if channels else None)
    return ConcatenatedBank(parts)
