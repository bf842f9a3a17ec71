"""Image files as arrays. An output file is its input file with other pixels."""

from fastsep.io.images.files import (
    SUFFIXES,
    ImageFile,
    check_format,
    count_values,
    find_images,
    open_image,
    read_grey,
    read_image,
    write_image,
)
from fastsep.io.images.image_data import ImageData, Selection, StoredImage

__all__ = [
    "SUFFIXES",
    "ImageData",
    "ImageFile",
    "Selection",
    "StoredImage",
    "check_format",
    "count_values",
    "find_images",
    "open_image",
    "read_grey",
    "read_image",
    "write_image",
]
