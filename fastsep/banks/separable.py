"""Filters that are outer products of one factor for each axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep._types import Array
from fastsep.backends.filter_structure import SeparableFilters
from fastsep.banks.base import Bank
from fastsep.banks.mixed_sizes import crop_filters, freeze_filters, load_sizes, store_sizes
from fastsep.banks.stored import freeze_array


class SeparableBank(Bank):
    """Separable filters, which cost the sum of their sides for each pixel, not the product.

    Parameters
    ----------
    *factors : arrays of shape (K, taps)
        One for each axis: ``(v, h)`` for images, where filter ``k`` is ``outer(v[k], h[k])``; one
        for signals; three for volumes. A factor may be a list of K arrays of any lengths: each filter keeps its
        origin and costs only its own taps. Complex factors serve `convolve` and `correlate`.
    channels : array of shape (K, C), optional
        One more factor, across C channels that one map drives. For signals, this is a rank-1 atom.

    Examples
    --------
    >>> SeparableBank([[1, 2, 1]], [[1, -1]]).to_dense()[0]
    array([[ 1., -1.],
           [ 2., -2.],
           [ 1., -1.]], dtype=float32)
    """

    kind = "separable"
    factors: tuple[Array, ...]
    channels: Array | None

    def __init__(self, *factors: ArrayLike | Sequence[ArrayLike], channels: ArrayLike | None = None) -> None:
        frozen_factors = [freeze_filters(factor, "factors") for factor in factors]
        arrays = tuple(array for array, _ in frozen_factors)
        if not arrays or any(array.ndim != 2 or len(array) != len(arrays[0]) for array in arrays):
            shapes = [array.shape for array in arrays]
            raise ValueError(f"factors must be one (K, taps) array for each axis, all with one K, not {shapes}")
        n_filters = len(arrays[0])
        dtype = np.result_type(*arrays)
        n_channels = None
        if channels is not None:
            channels = freeze_array(channels, "channels", allow_complex=True)
            if channels.ndim != 2 or len(channels) != n_filters:
                raise ValueError(f"channels must have shape ({n_filters}, C) for these factors, not {channels.shape}")
            dtype = np.result_type(dtype, channels)
            n_channels = channels.shape[1]
        super().__init__(n_filters, tuple(array.shape[1] for array in arrays), dtype, n_channels)
        lengths = ([length for (length,) in shapes] for _, shapes in frozen_factors)
        self._set_attributes(factors=arrays, channels=channels, sizes=tuple(zip(*lengths, strict=True)))

    def crop_factor(self, axis: int) -> list[Array]:
        """Each filter's own taps along this axis.

        :meta private:
        """
        return crop_filters(self.factors[axis], [(size[axis],) for size in self.sizes])

    def select_filters(self, indices: Array) -> SeparableBank:
        factors = (
            crop_filters(factor[indices], [(self.sizes[index][axis],) for index in indices])
            for axis, factor in enumerate(self.factors)
        )
        return SeparableBank(*factors, channels=None if self.channels is None else self.channels[indices])

    def get_structure(self) -> SeparableFilters:
        return SeparableFilters(self.factors, self.channels)

    def to_arrays(self) -> dict[str, Any]:
        if self.channels is None:
            return {f"factor_{axis}": factor for axis, factor in enumerate(self.factors)} | store_sizes(self.sizes)
        # Under other names, so that a release without channels refuses the file and does not misread it.
        return (
            {"channels": self.channels}
            | store_sizes(self.sizes)
            | {f"spatial_factor_{axis}": factor for axis, factor in enumerate(self.factors)}
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> SeparableBank:
        prefix = "spatial_factor_" if "channels" in arrays else "factor_"
        ndim = sum(name.startswith(prefix) for name in arrays)
        bank = cls(*(arrays[f"{prefix}{axis}"] for axis in range(ndim)), channels=arrays.get("channels"))
        if "sizes" not in arrays:
            return bank
        sizes = load_sizes(arrays["sizes"], len(bank), bank.size)
        factors = (crop_filters(factor, [(size[axis],) for size in sizes]) for axis, factor in enumerate(bank.factors))
        return cls(*factors, channels=bank.channels)
