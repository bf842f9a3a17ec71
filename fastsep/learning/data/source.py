"""The forms of `images` that `learn` accepts, as a sequence of validated arrays that are read on demand."""

import hashlib
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._arrays import copy_gpu_array_to_host, is_gpu_array, is_ndarray
from fastsep._axes import (
    AxisLayout,
    ChannelAxis,
    has_trailing_channels,
    has_trailing_stack_axis,
    read_axes,
    resembles_signals,
)
from fastsep._types import Array, PathLike, Shape
from fastsep.io.images import count_values, find_images, read_image
from fastsep.learning.communicator import Communicator

type Images = ArrayLike | PathLike | Iterable[ArrayLike | PathLike]


class Item(NamedTuple):
    """One array or file of the training data."""

    name: str
    array: Array
    weights: Any
    axes: AxisLayout
    channel_count: int | None = None  # if the filters span that many consecutive images of its stack


def compute_digest(*arrays: Any) -> bytes:
    """The SHA-256 of the arrays' values, shapes and dtypes, whatever their layout in memory."""
    digest = hashlib.sha256()
    for array in (np.asarray(copy_gpu_array_to_host(array)) for array in arrays if array is not None):
        dtype_name = array.dtype.name
        digest.update(f"{dtype_name}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array, dtype_name).data)
    return digest.digest()


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__array_interface__")


def _is_single_item(shape: Shape, size: int | Shape, channel_axis: ChannelAxis) -> bool:
    """Whether an array that is passed alone is one item, as opposed to a stack along its first axis."""
    if channel_axis is not None:
        return True  # `read_axes` then adds the leading axes to the item's own stack
    if not isinstance(size, int):
        return len(shape) <= len(size)
    return len(shape) <= 1 or (len(shape) == 2 and shape[0] >= size)


def _reject_trailing_channels(shape: Shape, name: str) -> None:
    if has_trailing_channels(shape):
        raise ValueError(
            f"{name} has shape {shape}; pass channel_axis=-1 if the last axis holds colours, "
            "or else a list of arrays and a size for each axis"
        )


def reject_trailing_stack_axis(stack: Array, name: str, remedy: str) -> None:
    if has_trailing_stack_axis(stack):
        raise ValueError(f"{name} has shape {stack.shape} and appears to be stacked along its last axis; {remedy}")


def _reject_signals(images: Array, length: int, channel_axis: ChannelAxis) -> None:
    """Refuse to take an array for square filters from an integer `size` if its values may be signals."""
    spatial_axes = (-2, -1) if channel_axis is None else read_axes(images.shape, 2, channel_axis).spatial_axes
    if resembles_signals(np.moveaxis(images, spatial_axes, (-2, -1)), length):
        raise ValueError(
            f"images has shape {images.shape} and may hold signals; pass size=({length},) for signals, with the "
            f"other axes as channel_axis, or size=({length}, {length}) for images"
        )


def _find_last_channel_axis(shape: Shape, channel_axis: ChannelAxis, name: str) -> int:
    """The non-negative index of the axis that filters with channels span."""
    if channel_axis is None or not np.size(channel_axis):
        raise ValueError(
            f"filters with channels need a channel axis, but {name} of shape {shape} has none; "
            "pass channel_axis with arrays, or files of colours"
        )
    read_axes(shape, 1, channel_axis, name)  # validates it
    return int(np.ravel(channel_axis)[-1]) % len(shape)


def _infer_size(
    length: int, name: str, array: Array, channel_axis: ChannelAxis, images: Array | None, multichannel: bool
) -> Shape:
    """The size for every spatial axis of the first item, `array`. `images` is the whole input if it is one array."""
    if channel_axis is None:
        _reject_trailing_channels(array.shape, name)
    ndim = array.ndim - (0 if channel_axis is None else np.size(channel_axis))
    if multichannel and channel_axis is not None:
        last_axis = _find_last_channel_axis(array.shape, channel_axis, name)
        if 0 < last_axis < array.ndim - 1:  # (n, channels, *spatial_shape)
            return (length,) * min(ndim, array.ndim - 1 - last_axis)
    if images is not None:
        if channel_axis is not None:
            ndim = min(ndim, 2)
        if ndim == 2:
            _reject_signals(images, length, channel_axis)
    return (length,) * ndim


def _add_page_axis(entry: Any, array: Array, channel_axis: ChannelAxis, size: Shape) -> ChannelAxis:
    """The pages of a file without colours are its channels."""
    return 0 if _is_path(entry) and channel_axis is None and array.ndim > len(size) else channel_axis


def _copy_entry(entry: Any) -> Any:
    """An iterator may refill one buffer, or seek in one open file, for each of its entries."""
    if is_gpu_array(entry):
        raise TypeError("images or weights is an iterator over arrays on a GPU; pass a list of them, or a stack")
    if isinstance(entry, np.memmap) and not entry.flags.writeable:
        return entry
    return np.array(entry, subok=True) if _is_array(entry) else copy(entry)


def _list_entries(images: Any, size: int | Shape, channel_axis: ChannelAxis, rank_count: int) -> tuple[Any, bool]:
    """The arrays or paths, and whether `images` itself is the only one."""
    if _is_path(images):
        if os.path.isdir(images):
            return find_images(images, or_none=rank_count > 1), False
        return [images], True
    if isinstance(images, Iterable) and not _is_array(images):
        return images, False
    if is_ndarray(images) and images.shape[:1] == (0,):  # a rank's empty slice of a stack
        return [], False
    if is_ndarray(images) or len(getattr(images, "shape", ())) < 3:  # others, such as HDF5, stay on disk
        images = _checks.as_image_array(images, "images", allow_gpu=True)
    if _is_single_item(images.shape, size, channel_axis):
        return [images], True
    if rank_count > 1 and isinstance(size, int) and len(images.shape) == 2:
        raise ValueError(f"images has shape {images.shape}; pass size=({size},) for signals, or a list for one image")
    _reject_trailing_channels(images.shape, "images")
    if is_ndarray(images):
        reject_trailing_stack_axis(images, "images", "pass channel_axis=-1 if it is, or else a list of arrays")
    return images, False


class Source:
    """This rank's items. `item_count` is None for an iterator; other items can be read repeatedly, in any order.

    A digest of an array on a GPU needs a copy on the host, so it is computed only if `hashes_gpu_arrays`.
    If `multichannel`, every item must have the `channel_count` of the first.
    """

    def __init__(
        self,
        images: Images,
        weights: Any,
        size: int | Shape,
        channel_axis: ChannelAxis,
        communicator: Communicator,
        *,
        multichannel: bool = False,
        hashes_gpu_arrays: bool = True,
    ) -> None:
        self.channel_count: int | None = None
        self._is_multichannel = multichannel
        self._hashes_gpu_arrays = hashes_gpu_arrays
        self._entries, is_single_item = _list_entries(images, size, channel_axis, communicator.size)
        self._channel_axis = channel_axis
        self._file_depth = ""
        is_indexable = isinstance(self._entries, Sequence) or _is_array(self._entries)
        self.item_count = len(self._entries) if is_indexable else None
        self._iterator = map(_copy_entry, () if is_indexable else self._entries)
        self._lookahead = deque(islice(self._iterator, 1))

        local_size = None
        self.first_item_pixels = 0
        shared_weight_shapes: list[Shape] = [()]
        if self.item_count or self._lookahead:
            first_entry = self._entries[0] if self.item_count else self._lookahead[0]
            name, array, first_channel_axis = self._read_entry(0, first_entry)
            if isinstance(size, int):
                whole_array = array if is_single_item and _is_array(images) else self._entries
                whole_array = whole_array if is_ndarray(whole_array) else None
                size = _infer_size(size, name, array, first_channel_axis, whole_array, multichannel)
            local_size = size
            if multichannel:
                first_channel_axis = _add_page_axis(first_entry, array, first_channel_axis, size)
                self.channel_count = array.shape[_find_last_channel_axis(array.shape, first_channel_axis, name)]
            self.first_item_pixels = array.size
            if is_ndarray(weights):
                shared_weight_shapes += [array.shape, self._create_item(0, first_entry, None, size).axes.spatial_shape]

        self._has_shared_weights = (
            is_single_item
            or not isinstance(weights, Iterable)
            or getattr(weights, "shape", None) in shared_weight_shapes
        )
        self._weights = weights
        if is_indexable and not self._has_shared_weights:
            self._weights = weights if isinstance(weights, Sequence) else list(weights)
            if self.item_count and len(self._weights) != self.item_count:
                raise ValueError(f"weights has {len(self._weights)} entries for {self.item_count} images")

        sizes = [rank_size for rank_size in communicator.gather_values(local_size) if rank_size is not None]
        if not sizes:
            raise ValueError("images is empty")
        self.size: Shape = sizes[0]
        self.channel_count = next(filter(None, communicator.gather_values(self.channel_count)), None)
        self._file_depth = next(filter(None, communicator.gather_values(self._file_depth)), "")

    def _read_entry(self, index: int, entry: Any) -> tuple[str, Array, ChannelAxis]:
        """The name, the values and the channel axis of an array or a file."""
        if not _is_path(entry):
            name = f"images[{index}]"
            return name, _checks.as_image_array(entry, name, allow_gpu=True), self._channel_axis
        image = read_image(entry)
        depth = "float" if image.pixels.dtype.kind == "f" else image.pixels.dtype.name
        self._file_depth = self._file_depth or depth
        if depth != self._file_depth:  # files are read in their own units, so the deeper ones would dominate
            raise ValueError(
                f"{entry} holds {depth} pixels and the first file {self._file_depth}; convert them to one depth"
            )
        channel_axis: ChannelAxis = image.channel_axis
        if self._is_multichannel and self._channel_axis is not None and os.fspath(entry).lower().endswith(".npy"):
            channel_axis = self._channel_axis  # the format does not record its axes
        return str(entry), _checks.as_image_array(image.pixels, str(entry)), channel_axis

    def _create_item(self, index: int, entry: Any, weights: Any, size: Shape) -> Item:
        name, array, channel_axis = self._read_entry(index, entry)
        channel_axis = _add_page_axis(entry, array, channel_axis, size)
        weights = weights if is_gpu_array(array) else copy_gpu_array_to_host(weights)
        axes = read_axes(array.shape, max(len(size), 1), channel_axis, name, self.channel_count)
        return Item(name, array, weights, axes, self.channel_count)

    def compute_item_digest(self, item: Item) -> bytes:
        if is_gpu_array(item.array) and not self._hashes_gpu_arrays:
            return b""
        return compute_digest(item.array, item.weights, np.array(item.axes.stack_axes))

    def load_item(self, index: int) -> Item:
        weights = self._weights if self._has_shared_weights else self._weights[index]
        return self._create_item(index, self._entries[index], weights, self.size)

    def __iter__(self) -> Iterator[Item]:
        if self.item_count is not None:
            yield from map(self.load_item, range(self.item_count))
            return
        sentinel = object()
        weight_iterator = repeat(self._weights) if self._has_shared_weights else map(_copy_entry, self._weights)
        buffered_entries = (self._lookahead.popleft() for _ in range(len(self._lookahead)))
        for index, entry in enumerate(chain(buffered_entries, self._iterator)):
            weights = next(weight_iterator, sentinel)
            if weights is sentinel:
                raise ValueError(f"weights has {index} entries, and there are more images")
            yield self._create_item(index, entry, weights, self.size)
        if not self._has_shared_weights and next(weight_iterator, sentinel) is not sentinel:
            raise ValueError("weights has more entries than there are images")

    def count_known_values(self) -> int:
        """The number of values in a stack or a list of arrays. Files and iterators count as zero."""
        entries = self._entries if isinstance(self._entries, list | tuple) else [self._entries]
        return sum(math.prod(getattr(entry, "shape", [0])) for entry in entries)

    def _peek_entries(self) -> Iterator[Any]:
        """The entries, without consuming them: those of an iterator are buffered."""
        if self.item_count is not None:
            yield from (self._entries[index] for index in range(self.item_count))
            return
        yield from list(self._lookahead)
        for entry in self._iterator:
            self._lookahead.append(entry)
            yield entry

    def exceeds_read_limit(self, value_limit: int) -> bool:
        """Whether several items have more than `value_limit` values that are not yet in memory."""
        is_in_memory = isinstance(self._entries, list | tuple) or type(self._entries) is np.ndarray
        value_count = 0
        for index, entry in enumerate(self._peek_entries()):
            if _is_path(entry):
                value_count += count_values(entry)
            elif _is_array(entry) and (not is_in_memory or isinstance(entry, np.memmap)):
                value_count += int(np.size(entry))
            if index > 0 and value_count > value_limit:
                return True
        return False
