"""NumPy arrays, which are memory-mapped."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from fastsep._axes import has_trailing_channels
from fastsep._types import Array
from fastsep.io.images.image_data import Blocks, ImageData, Selection, StoredImage


class NpyReader:
    def __init__(self, file: BinaryIO) -> None:
        def read_block(selection: Selection) -> Array:
            return np.lib.format.open_memmap(file.name, "r")[selection]  # a new mapping, so its pages are released

        array = np.lib.format.open_memmap(file.name, "r")
        has_channels = has_trailing_channels(array.shape)
        channel_axis = -1 if has_channels else None
        page_ndim = array.ndim - has_channels - 1  # any run of rows can be read alone
        self.images = [
            StoredImage(array.shape, array.dtype, channel_axis, True, read_block, range(array.ndim), page_ndim)
        ]

    def add_metadata(self, image: ImageData) -> ImageData:
        return image

    def rewrite_file(self, output: BinaryIO, output_name: str, blocks: Sequence[Blocks]) -> None:
        (image,) = self.images
        header = {"descr": image.dtype.str, "fortran_order": False, "shape": image.shape}
        np.lib.format.write_array_header_1_0(output, header)
        for _, pixels in blocks[0]:
            output.write(np.ascontiguousarray(pixels, image.dtype).data)


open_reader = NpyReader


def write_new(output: BinaryIO, image: ImageData) -> None:
    np.save(output, image.merge_alpha(), allow_pickle=False)
