"""PNG files. The ancillary chunks are copied as bytes; libpng codes the pixels, since Pillow cuts 16-bit RGB to 8."""

import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np

from fastsep._types import Array
from fastsep.io.images.image_data import ImageData
from fastsep.io.images.raster import METRES_PER_INCH, RasterReader, find_unsupported_feature

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_STALE_CHUNKS = {b"hIST", b"iDOT", b"dSIG"}  # a histogram, offsets into the old pixel data, and their signature
_SAMPLE_FORMAT_CHUNKS = {b"PLTE", b"tRNS", b"bKGD", b"sBIT"}  # valid only for one bit depth and colour type
_PALETTE_FLAG = 1  # bits of the colour type
_COLOR_FLAG = 2
_ALPHA_FLAG = 4
_MAX_PROFILE_SIZE = 1 << 24


class _Chunk(NamedTuple):
    kind: bytes
    content: bytes
    checksum: bytes = b""  # computed if empty


def _split_chunks(data: bytes) -> list[_Chunk]:
    chunks = []
    offset = len(_SIGNATURE)
    while offset + 8 <= len(data) and data[offset + 4 : offset + 8] != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, offset)
        end = offset + 8 + length
        if end + 4 > len(data):
            raise ValueError("it is truncated")
        chunks.append(_Chunk(kind, data[offset + 8 : end], data[end : end + 4]))
        offset = end + 4
    return chunks


def _join_chunks(chunks: Iterable[_Chunk]) -> bytes:
    parts = [_SIGNATURE]
    for kind, content, checksum in (*chunks, _Chunk(b"IEND", b"")):
        parts += [struct.pack(">I4s", len(content), kind), content, checksum or zlib.crc32(kind + content).to_bytes(4)]
    return b"".join(parts)


def _encode_chunks(samples: Array, icc_profile: bytes | None = None) -> list[_Chunk]:
    """The header, followed by the profile and the pixel data."""
    native = np.ascontiguousarray(samples, samples.dtype.name)
    header, *chunks = _split_chunks(imagecodecs.png_encode(native, level=3))
    return [header, *([_Chunk(b"iCCP", b"ICC\0\0" + zlib.compress(icc_profile))] if icc_profile else []), *chunks]


class PngReader(RasterReader):
    def __init__(self, file: BinaryIO) -> None:
        self._chunks = _split_chunks(file.read())
        contents = {chunk.kind: chunk.content for chunk in self._chunks}
        if b"acTL" in contents:
            raise NotImplementedError("it is an animated PNG; save its frames as a TIFF stack")
        width, height, bit_depth, color_type = struct.unpack_from(">IIBB", contents.get(b"IHDR", b""))
        self._is_expanded = bit_depth < 8 or bool(color_type & _PALETTE_FLAG)  # to 8-bit grey or RGB
        self.has_color_key = b"tRNS" in contents and not (self._is_expanded or color_type & _ALPHA_FLAG)
        with suppress(KeyError, zlib.error):
            compressed_profile = contents[b"iCCP"].partition(b"\0")[2][1:]
            self.icc_profile = zlib.decompressobj().decompress(compressed_profile, _MAX_PROFILE_SIZE)
        with suppress(KeyError, struct.error):
            x_density, y_density, is_metric = struct.unpack(">IIB", contents[b"pHYs"])
            self.dpi = (x_density * METRES_PER_INCH, y_density * METRES_PER_INCH) if is_metric else None
        stored_shape = (height, width, 3 if color_type & _COLOR_FLAG else 1)
        super().__init__(stored_shape, np.uint16 if bit_depth == 16 else np.uint8, contents.get(b"eXIf", b""))

    def decode_samples(self) -> Array:
        return imagecodecs.png_decode(_join_chunks(chunk for chunk in self._chunks if chunk.kind in _PIXEL_CHUNKS))

    def write_samples(self, output: BinaryIO, samples: Array) -> None:
        if self.has_color_key:
            key = np.frombuffer(next(chunk.content for chunk in self._chunks if chunk.kind == b"tRNS"), ">u2")
            is_opaque = samples[..., -1] != 0
            samples = samples[..., :-1]
            samples[..., -1] ^= is_opaque & (samples == key).all(axis=-1)  # an opaque pixel must not become the key
        header, *pixel_chunks = _encode_chunks(samples)
        omitted_kinds = {b"IHDR", *_STALE_CHUNKS, *(_SAMPLE_FORMAT_CHUNKS if self._is_expanded else ())}
        chunks = [chunk for chunk in self._chunks if chunk.kind not in omitted_kinds]
        pixel_index = next(index for index, chunk in enumerate(chunks) if chunk.kind == b"IDAT")
        trailing_chunks = [chunk for chunk in chunks[pixel_index:] if chunk.kind != b"IDAT"]
        output.write(_join_chunks([header, *chunks[:pixel_index], *pixel_chunks, *trailing_chunks]))


open_reader = PngReader


def find_unsupported(image: ImageData) -> str | None:
    return find_unsupported_feature(image, ["uint8", "uint16"], supports_alpha=True)


def write_new(output: BinaryIO, image: ImageData) -> None:
    chunks = _encode_chunks(image.merge_alpha(), image.icc_profile)
    if image.dpi and (densities := [round(dpi / METRES_PER_INCH) for dpi in image.dpi]) and max(densities) < 1 << 31:
        chunks.insert(1, _Chunk(b"pHYs", struct.pack(">IIB", *densities, 1)))
    output.write(_join_chunks(chunks))
