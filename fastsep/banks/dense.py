"""Filters without structure."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis, ImageAxes, has_trailing_channels
from fastsep._types import Array, Shape
from fastsep.backends.filter_structure import DenseFilters
from fastsep.banks.base import Bank
from fastsep.banks.mixed_sizes import crop_filters, freeze_filters, load_sizes, store_sizes


class DenseBank(Bank):
    """Non-separable filters.

    Parameters
    ----------
    filters : array, or list of arrays
        Of shape ``(K, *size)``, where `size` has one, two or three axes. The filters of a list may differ in
        size: each keeps its origin and costs only its own taps. Complex filters serve `convolve` and `correlate`.
    multichannel : bool
        Whether `filters` is ``(K, C, *size)``, so that one map drives all C channels.
    """

    kind = "dense"
    filters: Array

    def __init__(self, filters: ArrayLike | Sequence[ArrayLike], multichannel: bool = False) -> None:
        array, shapes = freeze_filters(filters, "filters")
        size = array.shape[2 if multichannel else 1 :]
        if not 1 <= len(size) <= 3:
            expected_shape = "(K, C, *size)" if multichannel else "(K, *size)"
            raise ValueError(f"filters must have shape {expected_shape} with 1 to 3 axes of size, not {array.shape}")
        if multichannel and len({shape[0] for shape in shapes}) > 1:
            raise ValueError(f"filters must all have one number of channels, but their shapes are {shapes}")
        super().__init__(len(array), size, array.dtype, array.shape[1] if multichannel else None)
        self._set_attributes(filters=array, sizes=tuple(shape[-len(size) :] for shape in shapes))

    @classmethod
    def from_sporco(cls, D: ArrayLike, ndim: int | None = None) -> DenseBank:
        """From SPORCO's dictionary `D`: ``(*size, K)``, ``(*size, C, K)``, or its learners' ``(*size, C, 1, K)``.

        Of four axes, a third of at most 4 entries holds colours, unless `ndim`, the number of axes
        of `size`, says otherwise. SPORCO's origin is tap 0, so its maps are ours rolled by ``-(size // 2)``.
        """
        array = _checks.as_real_array(D, "D")
        if ndim is None:
            is_from_learner = array.shape[-2:-1] == (1,) and (array.ndim > 4 or array.shape[1:-1] == (1, 1))
            has_channels = array.ndim > 4 or has_trailing_channels(array.shape[:-1])
            ndim = array.ndim - (3 if is_from_learner else 2 if has_channels else 1)
        other_lengths = array.shape[_checks.check_integer(ndim, "ndim") : -1]
        if array.ndim <= ndim or other_lengths[1:] not in ((), (1,)):
            raise ValueError(f"D has shape {array.shape}, which does not hold filters of ndim={ndim} axes")
        filters = np.moveaxis(array.reshape(*array.shape[:ndim], -1, array.shape[-1]), (-1, -2), (0, 1))
        return cls(filters, multichannel=True) if filters.shape[1] > 1 else cls(filters[:, 0])

    def to_sporco(self) -> Array:
        """The filters in SPORCO's layout, ``(*size, K)`` or ``(*size, C, K)``."""
        filters = self.filters if self.n_channels is None else np.moveaxis(self.filters, 1, -1)
        return np.moveaxis(filters, 0, -1).copy()

    def get_structure(self) -> DenseFilters:
        return DenseFilters(self.filters, self.n_channels)

    def select_filters(self, indices: Array) -> DenseBank:
        filters = crop_filters(self.filters[indices], [self.sizes[index] for index in indices])
        return DenseBank(filters, multichannel=self.n_channels is not None)

    def read_image_axes(self, shape: Shape, channel_axis: ChannelAxis, name: str = "image") -> ImageAxes:
        try:
            return super().read_image_axes(shape, channel_axis, name)
        except ValueError as error:
            may_be_one_kernel = self.ndim == 1 or (self.ndim == 2 and not has_trailing_channels(shape))
            if may_be_one_kernel and self.n_channels is None and channel_axis is None and len(shape) > self.ndim:
                hint = f"if the array of shape {self.filters.shape} is a single kernel, pass DenseBank(kernel[None])"
                raise ValueError(f"{error}; {hint}") from None
            raise

    def to_arrays(self) -> dict[str, Any]:
        return {"filters" if self.n_channels is None else "multichannel_filters": self.filters} | store_sizes(
            self.sizes
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> DenseBank:
        multichannel = "multichannel_filters" in arrays
        bank = cls(arrays["multichannel_filters" if multichannel else "filters"], multichannel)
        if "sizes" in arrays:
            return cls(crop_filters(bank.filters, load_sizes(arrays["sizes"], len(bank), bank.size)), multichannel)
        return bank
