"""Finding, reading and writing image files of any supported format."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

import numpy as np

from fastsep import _checks
from fastsep._loading import LoadingGuard, load_module
from fastsep._types import Array, PathLike
from fastsep.io.atomic_write import open_atomically
from fastsep.io.images.image_data import Blocks, ImageData, Reader, Selection, StoredImage

# Each format is a module with `open_reader` and `write_new`, which is imported on first use.
SUFFIXES = {
    ".png": "png",
    ".jpg": "jpeg",
    ".jpeg": "jpeg",
    ".bmp": "bmp",
    ".tif": "tiff",
    ".tiff": "tiff",
    ".npy": "npy",
}
_SIGNATURES = {b"\x89P": "png", b"\xff\xd8": "jpeg", b"BM": "bmp", b"II": "tiff", b"MM": "tiff", b"\x93N": "npy"}
MAX_VALUE_COUNT = 1 << 32  # of an array that is decoded at once: 65,536 x 65,536 grey pixels

type Transform = Callable[[StoredImage, Selection, Array], Array]


def _import_format(name: str) -> ModuleType:
    return load_module(f"{__package__}.{name}")


def _get_output_format(path: PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise ValueError(f"cannot write {path}: the suffix must be one of {', '.join(SUFFIXES)}")
    return SUFFIXES[suffix]


@contextmanager
def _report_read_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except NotImplementedError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    except Exception as error:  # each decoder has its own exception types
        raise ValueError(f"{path} is not an image file, or is damaged: {error}") from error


class ImageFile:
    """An open image file. It has several `images` only if its pages differ in size."""

    def __init__(self, path: PathLike, file: BinaryIO) -> None:
        self.path = path
        self._file = file
        signature = file.read(2)
        file.seek(0)
        if signature not in _SIGNATURES:
            raise ValueError(f"{path} is not an image file of a supported format: PNG, JPEG, BMP, TIFF or NPY")
        self.format = _SIGNATURES[signature]
        with _report_read_errors(path):
            self._reader: Reader = _import_format(self.format).open_reader(file)
        self.images = self._reader.images
        for image in self.images:
            _checks.as_real_array(np.broadcast_to(np.zeros((), image.dtype), image.shape), str(path))

    def get_only_image(self) -> StoredImage:
        if len(self.images) > 1:
            shapes = ", ".join(str(image.shape) for image in self.images)
            raise ValueError(f"cannot read {self.path} as one array: its pages differ in size: {shapes}")
        return self.images[0]

    def read_block(self, image: StoredImage, selection: Selection = ()) -> Array:
        """The pixels of `image` in `selection`, by default all of them."""
        value_count = np.broadcast_to(0, image.shape)[selection].size
        if value_count > MAX_VALUE_COUNT:
            raise ValueError(f"{self.path} has {value_count:,} values, and the limit is {MAX_VALUE_COUNT:,}")
        if self.format != "npy":  # which is memory-mapped
            _checks.require_memory(value_count * image.dtype.itemsize, f"reading {self.path}")
        with _report_read_errors(self.path):
            return image.read_block(selection) if selection else image.read_pixels()

    def read_image(self) -> ImageData:
        image = self.get_only_image()
        data = ImageData(self.read_block(image), image.channel_axis)
        with _report_read_errors(self.path):
            return self._reader.add_metadata(data)

    def write_transformed(self, path: PathLike, transform: Transform, spatial_ndim: int, min_depth: int = 1) -> None:
        """Write this file to `path` with each block of pixels replaced by `transform(image, selection, pixels)`.

        In the file's own format all metadata is copied, and one block is in memory at a time. The file is
        closed afterwards, since `path` may be its own, and Windows does not replace an open file.
        """

        def transform_blocks(image: StoredImage) -> Blocks:
            for selection in image.split_into_blocks(spatial_ndim, min_depth):
                yield selection, transform(image, selection, self.read_block(image, selection))

        if _get_output_format(path) == self.format:
            with open_atomically(path) as output:
                self._reader.rewrite_file(output, Path(path).name, [transform_blocks(image) for image in self.images])
                self._file.close()
            return
        image = self.get_only_image()
        data = self.read_image()._replace(pixels=np.empty(image.shape, image.dtype))
        check_format(path, data)
        for selection, pixels in transform_blocks(image):
            data.pixels[selection] = pixels
        self.write_converted(path, data)

    def write_converted(self, path: PathLike, data: ImageData) -> None:
        """Close this file, and write `data` of any size to a new one, with the axes in this file's stored order."""
        image = self.get_only_image()
        self._file.close()
        if image.page_ndim and data.alpha is None:
            channel_axis = data.channel_axis if image.stored_axes[-1] == len(image.shape) - 1 else None
            data = data._replace(pixels=data.pixels.transpose(image.stored_axes), channel_axis=channel_axis)
        write_image(path, data)


@contextmanager
def open_image(path: PathLike) -> Iterator[ImageFile]:
    with open(path, "rb") as file:
        yield ImageFile(path, file)


def count_values(path: PathLike) -> int:
    """The number of pixels times channels, without decoding them."""
    with open_image(path) as file:
        return sum(math.prod(image.shape) for image in file.images)


def read_image(path: PathLike) -> ImageData:
    with open_image(path) as file:
        return file.read_image()


def read_grey(path: PathLike) -> Array:
    """The luminance of an image file as float32; integers are scaled to the range 0 to 1."""
    with LoadingGuard():
        from skimage.color import rgb2gray
        from skimage.util import img_as_float32

    image = read_image(path)
    pixels = np.ma.getdata(image.pixels)
    return img_as_float32(rgb2gray(pixels) if image.channel_axis else pixels)


def check_format(path: PathLike, image: ImageData) -> ImageData:
    """`image` as the format of `path` stores it. An image that would lose depth, alpha or pages is refused."""
    output_format = _get_output_format(path)
    if output_format == "npy":
        return image
    if image.channel_axis and image.pixels.shape[-1] == 1:
        image = image._replace(pixels=image.pixels[..., 0], channel_axis=None)
    if feature := _import_format(output_format).find_unsupported(image):
        raise ValueError(f"cannot write {path}: that format cannot hold {feature}; choose another, such as tif or npy")
    return image


def write_image(path: PathLike, image: ImageData) -> None:
    image = check_format(path, image)
    with open_atomically(path) as output:
        _import_format(_get_output_format(path)).write_new(output, image)


def find_images(
    directory: PathLike, suffixes: tuple[str, ...] = tuple(SUFFIXES), *, or_none: bool = False
) -> list[Path]:
    """The image files of `directory` that are not hidden, sorted by name. With `or_none` there may be none."""
    entries = [path for path in Path(directory).iterdir() if path.suffix.lower() in suffixes]
    paths = sorted(path for path in entries if not path.name.startswith(".") and not path.is_dir())
    if not paths and not or_none:
        raise ValueError(f"{directory} holds nothing to read: no file ends in {', '.join(suffixes)}")
    return paths
