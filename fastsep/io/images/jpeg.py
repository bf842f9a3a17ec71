"""JPEG files. The application and comment segments are copied as bytes."""

import io
import struct
import threading
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from fastsep._types import Array
from fastsep.io.images.image_data import ImageData
from fastsep.io.images.raster import RasterReader, find_unsupported_feature

_EXIF_PREFIX = b"Exif\0\0"
_STALE_PREFIXES = (b"Adobe", b"MPF\0", b"JFXX\0")  # the old colour transform, appended images, and a thumbnail
_JFIF_END = 20  # the offset after the start marker and the JFIF segment, which Pillow always writes
_size_limit_lock = threading.Lock()


def _remove_exif_thumbnail(segment: bytes) -> bytes:
    """Erase the thumbnail, which shows the old pixels, and the link to it. No other byte moves."""
    data = bytearray(segment.removeprefix(_EXIF_PREFIX))
    byte_order = "<" if data.startswith(b"II") else ">"
    with suppress(Exception):  # unreadable EXIF is copied as it is
        (exif := Image.Exif()).load(segment)
        thumbnail_tags = exif.get_ifd(ExifTags.IFD.IFD1)
        start = thumbnail_tags[ExifTags.Base.JpegIFOffset]
        end = min(start + thumbnail_tags[ExifTags.Base.JpegIFByteCount], len(data))
        (ifd_offset,) = struct.unpack_from(f"{byte_order}I", data, 4)
        (tag_count,) = struct.unpack_from(f"{byte_order}H", data, ifd_offset)
        struct.pack_into("4x", data, ifd_offset + 2 + 12 * tag_count)
        data[start:end] = bytes(end - start)
    return _EXIF_PREFIX + data


def _open_jpeg(file: BinaryIO) -> JpegImagePlugin.JpegImageFile:
    with _size_limit_lock:  # Pillow's global size limit is below that of stitched micrographs
        size_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
        try:
            return JpegImagePlugin.JpegImageFile(file)
        except SyntaxError as error:
            if str(error).startswith("cannot handle"):  # a bit depth or a channel count
                raise NotImplementedError(f"the JPEG decoder {error}; convert it to TIFF") from error
            raise
        finally:
            Image.MAX_IMAGE_PIXELS = size_limit


def _encode_jpeg(samples: Array, **options: Any) -> bytes:
    Image.fromarray(samples).save(buffer := io.BytesIO(), "JPEG", quality=95, subsampling=0, **options)
    return buffer.getvalue()


class JpegReader(RasterReader):
    def __init__(self, file: BinaryIO) -> None:
        self._image = _open_jpeg(file)
        self._mode = "L" if self._image.mode == "L" else "RGB"
        self.icc_profile = None if self._image.mode == "CMYK" else self._image.info.get("icc_profile")
        self.dpi = self._image.info.get("dpi")
        stored_shape = (self._image.height, self._image.width, len(self._mode))
        super().__init__(stored_shape, np.uint8, self._image.info.get("exif", b""))

    def decode_samples(self) -> Array:
        return np.asarray(self._image.convert(self._mode))

    def write_samples(self, output: BinaryIO, samples: Array) -> None:
        encoded = _encode_jpeg(samples[..., 0] if self._mode == "L" else samples)
        stale_prefixes = (*_STALE_PREFIXES, b"ICC_PROFILE\0") if self._image.mode == "CMYK" else _STALE_PREFIXES
        output.write(encoded[:2])
        for name, content in self._image.applist:
            if name == "COM" or not content.startswith(stale_prefixes):
                marker = 0xFFFE if name == "COM" else 0xFFE0 + int(name.removeprefix("APP"))
                output.write(struct.pack(">HH", marker, len(content) + 2))
                output.write(_remove_exif_thumbnail(content) if content.startswith(_EXIF_PREFIX) else content)
        output.write(encoded[_JFIF_END:])


open_reader = JpegReader


def find_unsupported(image: ImageData) -> str | None:
    return find_unsupported_feature(image, ["uint8"], supports_alpha=False)


def write_new(output: BinaryIO, image: ImageData) -> None:
    dpi = image.dpi if image.dpi and max(image.dpi) < 1 << 16 else (0, 0)  # JFIF stores 16 bits
    output.write(_encode_jpeg(image.merge_alpha(), icc_profile=image.icc_profile, dpi=dpi))
