"""The records that all formats share.

Pixels are upright and in the file's own units. Their axes are `(*stack, Y, X)`, followed by the channels if there
are several. An array is masked where the file has no-data marks, and holds the marks under its mask.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from fastsep._types import Array, Shape

BLOCK_VALUE_COUNT = 1 << 23  # 32 pages of 512 x 512

type Selection = tuple[slice, ...]
type Blocks = Iterator[tuple[Selection, Array]]


class ImageData(NamedTuple):
    """A whole image, with the metadata that carries over to another format."""

    pixels: Array
    channel_axis: int | None = None  # -1 if there are channels
    alpha: Array | None = None
    icc_profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    tiff_options: Mapping[str, Any] = {}  # keyword arguments of `tifffile.imwrite`

    def merge_alpha(self) -> Array:
        pixels = np.ma.getdata(self.pixels)
        if self.alpha is None:
            return pixels
        return np.concatenate([pixels if self.channel_axis else pixels[..., None], self.alpha[..., None]], axis=-1)


class StoredImage(NamedTuple):
    """An image or a stack in an open file, which is decoded on demand."""

    shape: Shape
    dtype: np.dtype
    channel_axis: int | None
    is_color: bool  # whether the channels may be red, green and blue, as opposed to bands or stains
    read_block: Callable[[Selection], Array]
    stored_axes: Sequence[int] = ()  # the order of the axes in the file, if it has pages
    page_ndim: int = 0  # how many of `stored_axes` enumerate the pages

    def split_into_blocks(self, spatial_ndim: int, min_depth: int = 1) -> list[Selection]:
        """Runs of whole pages in storage order, which do not cut the last `spatial_ndim` non-channel axes.

        Along the axis before those, a run has at least `min_depth` entries, unless it is the last.
        """
        spatial_end = len(self.shape) - bool(self.channel_axis)
        page_axes = self.stored_axes[: self.page_ndim]
        split_axes = [axis for axis in page_axes if not spatial_end - spatial_ndim <= axis < spatial_end]
        block_shape = list(self.shape)
        for axis in split_axes:
            block_shape[axis] = 1
            min_length = min_depth if axis == spatial_end - spatial_ndim - 1 else 1
            block_shape[axis] = min(max(BLOCK_VALUE_COUNT // math.prod(block_shape), min_length), self.shape[axis])
        selections = []
        for starts in itertools.product(*(range(0, self.shape[axis], block_shape[axis]) for axis in split_axes)):
            selection = [slice(None)] * len(self.shape)
            for axis, start in zip(split_axes, starts, strict=True):
                selection[axis] = slice(start, start + block_shape[axis])
            selections.append(tuple(selection))
        return selections

    def read_pixels(self) -> Array:
        return self.read_block((slice(None),) * len(self.shape))


class Reader(Protocol):
    """An open file of one format. It raises `NotImplementedError` for a valid form that it does not support."""

    images: Sequence[StoredImage]

    def add_metadata(self, image: ImageData) -> ImageData:
        """`image`, which is the file's first, with its alpha and its portable metadata."""

    def rewrite_file(self, output: BinaryIO, output_name: str, blocks: Sequence[Blocks]) -> None:
        """Write a copy of the file in which each image has the pixels of its `blocks`."""


def orient_samples(samples: Array, orientation: int) -> Array:
    """An upright view of `(..., Y, X, samples)` with this EXIF orientation. Assigning to it stores upright pixels."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(-2, -3)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return samples[..., ::row_step, ::column_step, :]
