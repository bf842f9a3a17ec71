"""Filters that are compositions of sparse kernels (Chabiron et al.)."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis, read_axes
from fastsep._types import Array, Shape
from fastsep.backends import get_backend
from fastsep.backends.common.boundary_modes import MODES, map_source_index
from fastsep.backends.common.workers import limit_kernel_workers
from fastsep.backends.filter_structure import ChainFilters, SparseStages
from fastsep.banks.base import Bank, check_dimensions
from fastsep.banks.mixed_sizes import check_enclosing_size
from fastsep.banks.stored import Stored, freeze_array
from fastsep.banks.unknown_pixels import separate_unknown_pixels


def check_supports(supports: Iterable[ArrayLike]) -> list[Array]:
    """Each support as a new `(taps, ndim)` array of integers."""
    arrays = []
    for index, support in enumerate(supports):
        array = _checks.check_finite(_checks.as_real_array(support, f"supports[{index}]"), f"supports[{index}]")
        if array.ndim not in (1, 2) or (array % 1).any() or np.abs(array).max() >= 1 << 30:
            raise ValueError(f"supports[{index}] must hold integer offsets, as an array of shape (taps, ndim)")
        arrays.append(array.reshape(len(array), -1).astype(np.int64))
    if not arrays or len({array.shape[1] for array in arrays}) > 1:
        raise ValueError("supports must be one or more arrays of offsets, all for one number of axes")
    check_dimensions(1, compute_enclosing_size(arrays))
    return arrays


def compute_extent(supports: Sequence[Array]) -> tuple[Array, Array]:
    """The lowest and highest offsets of the composition."""
    lowest = np.sum([offsets.min(axis=0) for offsets in supports], axis=0)
    highest = np.sum([offsets.max(axis=0) for offsets in supports], axis=0)
    return lowest, highest


def compute_enclosing_size(supports: Sequence[Array]) -> Shape:
    """The smallest size that holds the composition around ndimage's origin."""
    low, high = compute_extent(supports)
    return tuple(np.maximum(-2 * low, 2 * high + 1).tolist())


class Chain(Stored):
    """``weight`` times the convolution of sparse kernels. Applying it costs `n_taps` for each pixel.

    Parameters
    ----------
    supports : sequence of integer arrays of shape (taps, ndim)
        The offsets of each kernel. Taps at a repeated offset add up.
    kernels : sequence of arrays of shape (taps,)
        Their values.
    weight : float
    """

    kind = "chain"
    supports: tuple[Array, ...]
    kernels: tuple[Array, ...]
    weight: float
    size: Shape

    def __init__(self, supports: Iterable[ArrayLike], kernels: Iterable[ArrayLike], weight: float = 1.0) -> None:
        offsets = check_supports(supports)
        values = tuple(freeze_array(kernel, "kernels") for kernel in kernels)
        if [(len(array),) for array in offsets] != [kernel.shape for kernel in values]:
            raise ValueError("kernels must have one value for each offset of supports")
        for array in offsets:
            array.flags.writeable = False
        scale = float(freeze_array(weight, "weight").reshape(()))
        self._set_attributes(
            supports=tuple(offsets), kernels=values, weight=scale, size=compute_enclosing_size(offsets)
        )

    @property
    def n_taps(self) -> int:
        return sum(map(len, self.kernels))

    def to_dense(self, shape: Shape | None = None) -> Array:
        """The periodic atom of this shape with its origin at index 0; without a shape, the kernel for ndimage."""
        if shape is None:
            return np.fft.fftshift(self.to_dense(self.size))
        shape = tuple(_checks.check_integer(length, "shape") for length in np.atleast_1d(shape).tolist())
        if len(shape) != len(self.size):
            raise ValueError(f"shape {shape} has {len(shape)} axes, but the chain has {len(self.size)}")
        _checks.require_memory(32 * np.prod(shape, dtype=float), f"an atom of shape {shape}")
        return self.get_stages().compose_periodic(shape)

    def get_stages(self) -> SparseStages:
        """The description of this filter that a back end packs.

        :meta private:
        """
        return SparseStages(self.supports, self.kernels, self.weight)

    @cached_property
    def _bank(self) -> ChainBank:
        return ChainBank([self])

    @cached_property
    def _reversed(self) -> Chain:
        return Chain([-offsets for offsets in self.supports], self.kernels, self.weight)

    @cached_property
    def _support(self) -> Chain:
        """A chain that is positive wherever this one may be non-zero."""
        return Chain(self.supports, [kernel != 0 for kernel in self.kernels])

    def convolve(
        self, image: ArrayLike, mode: str = "reflect", *, channel_axis: ChannelAxis = None, workers: int | None = None
    ) -> Array:
        """``scipy.ndimage.convolve(image, self.to_dense(), mode=mode)``, in any of ndimage's modes."""
        image = _checks.as_image_array(image, "image")
        _checks.check_choice(mode, "mode", MODES)
        axes = read_axes(image.shape, len(self.size), channel_axis)
        dtype = _checks.get_working_dtype(image)
        _checks.require_memory(3 * image.size * dtype.itemsize, f"an image of shape {image.shape}")
        with limit_kernel_workers(workers):
            stack, is_unknown = separate_unknown_pixels(axes.to_stack(image), get_backend())
            result = self._bank.get_operator(dtype).synthesize_maps(stack[None], mode)
            if is_unknown is not None:
                result[self._support.convolve(is_unknown, mode, channel_axis=0) > 0] = np.nan
            return axes.from_stack(result)

    def adjoint(
        self, image: ArrayLike, mode: str = "reflect", *, channel_axis: ChannelAxis = None, workers: int | None = None
    ) -> Array:
        """The exact adjoint of `convolve` in this mode."""
        if _checks.check_choice(mode, "mode", MODES).endswith(("constant", "wrap")):
            return self._reversed.convolve(image, mode, channel_axis=channel_axis, workers=workers)
        image = _checks.as_image_array(image, "image")
        axes = read_axes(image.shape, len(self.size), channel_axis)
        margins = [taps // 2 for taps in self.size]
        itemsize = _checks.get_working_dtype(image).itemsize
        _checks.require_memory(5 * image.size * itemsize, f"an image of shape {image.shape}")
        padded = np.pad(axes.to_stack(image), [(0, 0), *((margin, margin) for margin in margins)])
        result = self._reversed.convolve(padded, "constant", channel_axis=0, workers=workers)
        for axis, (margin, length) in enumerate(zip(margins, axes.spatial_shape, strict=True), 1):
            lines = np.moveaxis(result, axis, 0)
            for index in *range(-margin, 0), *range(length, length + margin):
                # Each line of the margin goes back to the line that the mode copied.
                lines[margin + map_source_index(index, length, MODES[mode])] += lines[margin + index]
            result = np.moveaxis(lines[margin : margin + length], 0, axis)
        return axes.from_stack(result).copy()

    def to_arrays(self) -> dict[str, Any]:
        return {
            "offsets": np.concatenate(self.supports),
            "values": np.concatenate(self.kernels),
            "taps": np.array([len(kernel) for kernel in self.kernels]),
            "weight": np.array(self.weight),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Chain:
        if arrays["taps"].sum() != len(arrays["values"]):
            raise ValueError("taps does not add up to the number of values")
        boundaries = np.cumsum(arrays["taps"])[:-1]
        return cls(
            np.split(arrays["offsets"], boundaries), np.split(arrays["values"], boundaries), float(arrays["weight"])
        )

    def __repr__(self) -> str:
        return f"Chain({len(self.kernels)} kernels, {self.n_taps} taps, size {'x'.join(map(str, self.size))})"


class ChainBank(Bank):
    """A bank whose filters are chains. Filtering, and the scans of `encode`, run through their sparse kernels.

    Parameters
    ----------
    chains : sequence of Chain
    size : tuple of int, optional
        Of the dense filters; by default the smallest that holds every chain.
    """

    kind = "chains"
    chains: tuple[Chain, ...]

    def __init__(self, chains: Iterable[Chain], size: Shape | None = None) -> None:
        chains = tuple(chains)
        if not chains or not all(
            isinstance(chain, Chain) and len(chain.size) == len(chains[0].size) for chain in chains
        ):
            raise ValueError("chains must be one or more Chain objects, all for one number of axes")
        size = check_enclosing_size(size, [chain.size for chain in chains], "chains")
        super().__init__(
            len(chains), size, np.result_type(*{kernel.dtype for chain in chains for kernel in chain.kernels})
        )
        self._set_attributes(chains=chains)

    @cached_property
    def _structure(self) -> ChainFilters:
        return ChainFilters(tuple(chain.get_stages() for chain in self.chains), self.size)

    def get_structure(self) -> ChainFilters:
        return self._structure

    def select_filters(self, indices: Array) -> ChainBank:
        return ChainBank([self.chains[index] for index in indices], self.size)

    def to_arrays(self) -> dict[str, Any]:
        parts = {
            f"{name}_{k}": array for k, chain in enumerate(self.chains) for name, array in chain.to_arrays().items()
        }
        return {"n_filters": np.array(len(self)), "size": np.array(self.size), **parts}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> ChainBank:
        parts = (
            {name: arrays[f"{name}_{k}"] for name in ("offsets", "values", "taps", "weight")}
            for k in range(int(arrays["n_filters"]))
        )
        return cls(map(Chain.from_arrays, parts), tuple(arrays["size"].tolist()))
