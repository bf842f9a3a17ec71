"""BMP files."""

from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, Image

from fastsep._types import Array
from fastsep.io.images.image_data import ImageData
from fastsep.io.images.raster import METRES_PER_INCH, RasterReader, find_unsupported_feature


class BmpReader(RasterReader):
    def __init__(self, file: BinaryIO) -> None:
        self._image = BmpImagePlugin.BmpImageFile(file)  # `Image.open` would apply its size limit
        self._mode = {"1": "L", "L": "L", "RGBA": "RGBA"}.get(self._image.mode, "RGB")
        self.dpi = self._image.info.get("dpi")
        super().__init__((self._image.height, self._image.width, 1 if self._mode == "L" else 3), np.uint8)

    def decode_samples(self) -> Array:
        return np.asarray(self._image.convert(self._mode))

    def write_samples(self, output: BinaryIO, samples: Array) -> None:
        write_new(output, ImageData(samples[..., 0] if self._mode == "L" else samples, dpi=self.dpi))


open_reader = BmpReader


def find_unsupported(image: ImageData) -> str | None:
    return find_unsupported_feature(image, ["uint8"], supports_alpha=bool(image.channel_axis))


def write_new(output: BinaryIO, image: ImageData) -> None:
    samples = np.ascontiguousarray(image.merge_alpha())
    dpi = image.dpi or (0, 0)
    if samples.shape[2:] == (4,):  # Pillow would not mark the fourth sample as alpha
        output.write(imagecodecs.bmp_encode(samples, ppm=round(dpi[0] / METRES_PER_INCH)))
    else:
        Image.fromarray(samples).save(output, "BMP", dpi=dpi)
