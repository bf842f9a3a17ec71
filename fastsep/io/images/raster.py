"""What PNG, JPEG and BMP share: one grey or RGB image, with optional alpha."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from fastsep._types import Array, Shape
from fastsep.io.images.image_data import Blocks, ImageData, Selection, StoredImage, orient_samples

METRES_PER_INCH = 0.0254


class RasterReader(ABC):
    """`stored_shape` is `(Y, X, channels)` before the EXIF orientation is applied, without alpha."""

    icc_profile: bytes | None = None
    dpi: tuple[float, float] | None = None
    has_color_key = False  # whether the alpha stands for one transparent colour, which is a no-data mark

    def __init__(self, stored_shape: Shape, dtype: type, exif: bytes = b"") -> None:
        self._orientation = 1
        with suppress(Exception):  # unreadable EXIF does not affect the pixels
            (tags := Image.Exif()).load(exif)
            self._orientation = tags.get(ExifTags.Base.Orientation, 1)
        height, width, self._channel_count = orient_samples(np.broadcast_to(0, stored_shape), self._orientation).shape
        is_color = self._channel_count > 1
        shape = (height, width, self._channel_count) if is_color else (height, width)
        self.images = [StoredImage(shape, np.dtype(dtype), -1 if is_color else None, is_color, self._read_block)]

    @abstractmethod
    def decode_samples(self) -> Array:
        """The channels and then the alpha, in the stored orientation."""

    @abstractmethod
    def write_samples(self, output: BinaryIO, samples: Array) -> None:
        """Write the file with other `samples`, of shape `(Y, X, samples)`."""

    @cached_property
    def _samples(self) -> Array:
        return np.atleast_3d(self.decode_samples())

    def _read_block(self, selection: Selection) -> Array:
        upright = orient_samples(self._samples, self._orientation)
        pixels = upright[..., : self._channel_count]
        if self.has_color_key:
            pixels = np.ma.masked_array(pixels, np.repeat(upright[..., -1:] == 0, self._channel_count, axis=-1))
        return pixels.reshape(self.images[0].shape)

    def add_metadata(self, image: ImageData) -> ImageData:
        upright = orient_samples(self._samples, self._orientation)
        alpha = upright[..., -1] if upright.shape[-1] > self._channel_count else None
        return image._replace(alpha=alpha, icc_profile=self.icc_profile, dpi=self.dpi)

    def rewrite_file(self, output: BinaryIO, output_name: str, blocks: Sequence[Blocks]) -> None:
        ((_, pixels),) = blocks[0]
        samples = self._samples.copy()
        orient_samples(samples, self._orientation)[..., : self._channel_count] = np.atleast_3d(pixels)
        self.write_samples(output, samples)


def find_unsupported_feature(image: ImageData, dtype_names: Sequence[str], supports_alpha: bool) -> str | None:
    pixels = image.pixels
    if pixels.ndim < 2 or pixels.shape[2:] != ((3,) if image.channel_axis else ()):
        return f"an array of shape {pixels.shape}"
    if pixels.dtype.name not in dtype_names:
        return f"{pixels.dtype.name} pixels"
    if image.tiff_options.get("extrasamples") == [1]:
        return "premultiplied alpha"
    return "alpha" if image.alpha is not None and not supports_alpha else None
