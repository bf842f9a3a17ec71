"""A copy of a TIFF file with other samples.

Tags are copied as bytes, because `tifffile.TiffWriter` writes no EXIF or GPS directory, no compressed 12-bit
samples, and no value that it does not know. tifffile still supplies the binary layouts and the codecs.
"""

import itertools
import re
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, DATATYPE, FILLORDER, PHOTOMETRIC, PLANARCONFIG, PREDICTOR, TIFF

from fastsep._types import Array
from fastsep.io.images.tiff_plane import Plane


def _get_codes(names: str) -> set[int]:
    return {TIFF.TAGS[name] for name in names.split()}


_DIRECTORY_TAGS = _get_codes("ExifTag GPSTag InteroperabilityTag GlobalParametersIFD")
_OFFSET_TAGS = _get_codes("SubIFDs FreeOffsets FreeByteCounts JPEGInterchangeFormat JPEGInterchangeFormatLength")
_CODEC_TAGS = _get_codes("JPEGTables T4Options T6Options LercParameters")
_YCBCR_TAGS = _get_codes("YCbCrCoefficients YCbCrSubSampling YCbCrPositioning ReferenceBlackWhite")
_PALETTE_TAGS = _get_codes("ColorMap SampleFormat MinSampleValue MaxSampleValue GDAL_NODATA")
_STATISTICS_TAGS = _get_codes("SMinSampleValue SMaxSampleValue")
_GDAL_STATISTIC = re.compile(rb'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>')

# The lossless codecs that are kept. Deflate replaces the others: JPEG is lossy, and CCITT has no encoder.
_BYTE_CODECS = {COMPRESSION[name] for name in ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD")}
_IMAGE_CODEC_OPTIONS: dict[int, dict[str, Any]] = {
    COMPRESSION.PNG: {},
    COMPRESSION.WEBP: {"lossless": True},
    COMPRESSION.JPEG2000: {"reversible": True, "codecformat": "j2k"},
}
_MAX_CLASSIC_SIZE = (1 << 32) - (1 << 28)  # with a margin for tags and for data that does not compress


class _Field(NamedTuple):
    code: int
    datatype: int
    value: bytes


class _Encoding(NamedTuple):
    compression: int
    predictor: int


def _select_encoding(plane: Plane) -> _Encoding:
    page = plane.page
    is_packed = plane.bit_count < 8 * plane.dtype.itemsize
    if page.compression in _IMAGE_CODEC_OPTIONS and not is_packed and plane.palette is None:
        return _Encoding(page.compression, PREDICTOR.NONE)
    compression = page.compression if page.compression in _BYTE_CODECS else COMPRESSION.ADOBE_DEFLATE
    if is_packed or page.predictor == PREDICTOR.NONE or compression in (COMPRESSION.NONE, COMPRESSION.PACKBITS):
        return _Encoding(compression, PREDICTOR.NONE)
    return _Encoding(compression, PREDICTOR.FLOATINGPOINT if plane.dtype.kind == "f" else PREDICTOR.HORIZONTAL)


def _encode_segments(plane: Plane, samples: Array, encoding: _Encoding) -> Iterator[bytes]:
    """The page's strips or tiles, in their stored order."""
    page = plane.page
    compress = TIFF.COMPRESSORS[encoding.compression]
    samples = samples.astype(plane.dtype.newbyteorder(page.parent.byteorder), copy=False)
    is_planar = page.planarconfig == PLANARCONFIG.SEPARATE
    tile_shape = (page.tiledepth, page.tilelength, page.tilewidth)
    segment_shape = tile_shape if page.is_tiled else (1, page.rowsperstrip, page.imagewidth)
    for band in np.split(samples, samples.shape[-1] if is_planar else 1, axis=-1):
        starts = (range(0, size, step) for size, step in zip(band.shape, segment_shape, strict=False))
        for corner in itertools.product(*starts):
            segment = band[*(slice(start, start + size) for start, size in zip(corner, segment_shape, strict=True))]
            if page.is_tiled:
                padding = np.subtract((*tile_shape, band.shape[-1]), segment.shape)
                segment = np.pad(segment, [(0, size) for size in padding])
            segment = np.ascontiguousarray(segment).reshape(-1, *segment.shape[2:])
            if encoding.compression in _IMAGE_CODEC_OPTIONS:
                yield compress(segment.astype(plane.dtype), **_IMAGE_CODEC_OPTIONS[encoding.compression])
                continue
            if plane.bit_count < 8 * plane.dtype.itemsize:
                data = imagecodecs.packints_encode(segment.astype(plane.dtype), plane.bit_count, runlen=segment[0].size)
            else:
                data = TIFF.PREDICTORS[encoding.predictor](segment, axis=-2).tobytes()
            rows = np.frombuffer(data, np.uint8).reshape(len(segment), -1)  # PackBits encodes each row separately
            yield compress(rows) if encoding.compression == COMPRESSION.PACKBITS else compress(data)


def _has_statistics(page: Any) -> bool:
    return any(code in page.tags for code in _STATISTICS_TAGS) or "STATISTICS_" in str(
        page.tags.valueof("GDAL_METADATA")
    )


class _DirectoryWriter:
    """Appends the data and then the image file directory (IFD) of each page."""

    def __init__(self, tiff: Any, output: BinaryIO, needs_bigtiff: bool) -> None:
        self._source = tiff
        self._output = output
        self._order = tiff.byteorder
        is_big = tiff.is_bigtiff or needs_bigtiff
        self._format = getattr(TIFF, f"{'BIG' if is_big else 'CLASSIC'}_{'LE' if self._order == '<' else 'BE'}")
        self._offset_type = DATATYPE.LONG8 if is_big else DATATYPE.LONG
        output.write(b"II" if self._order == "<" else b"MM")
        output.write(struct.pack(f"{self._order}3H", 43, 8, 0) if is_big else struct.pack(f"{self._order}H", 42))
        self._link_offset = self._append_bytes(self._pack_offset(0))

    def _append_bytes(self, data: bytes) -> int:
        self._output.write(bytes(self._output.tell() % 2))  # TIFF requires even offsets
        offset = self._output.tell()
        self._output.write(data)
        return offset

    def _read_source(self, offset: int, size: int) -> bytes:
        if offset + size > self._source.filehandle.size:
            raise EOFError
        self._source.filehandle.seek(offset)
        return self._source.filehandle.read(size)

    def _pack_offset(self, offset: int) -> bytes:
        return struct.pack(self._format.offsetformat, offset)

    def _create_field(self, code: int, datatype: int, values: list[int]) -> _Field:
        return _Field(code, datatype, np.array(values, self._order + TIFF.DATA_FORMATS[datatype][-1]).tobytes())

    def _copy_fields(self, offset: int, depth: int = 0) -> list[_Field]:
        """The fields of the source's directory at `offset`. The directories that they point to are written."""
        layout = self._source.tiff
        (count,) = struct.unpack(layout.tagnoformat, self._read_source(offset, layout.tagnosize))
        entries = self._read_source(offset + layout.tagnosize, count * layout.tagsize)
        fields = []
        for code, datatype, count, inline_value in struct.iter_unpack(layout.tagheaderformat, entries):
            with suppress(KeyError, EOFError):  # a field of an unknown type, or that points beyond the file
                size = count * struct.calcsize(TIFF.DATA_FORMATS[datatype])
                (pointer,) = struct.unpack(layout.offsetformat, inline_value)
                value = inline_value[:size] if size <= layout.offsetsize else self._read_source(pointer, size)
                is_directory = code in _DIRECTORY_TAGS or datatype in (DATATYPE.IFD, DATATYPE.IFD8)
                if code in _OFFSET_TAGS or (is_directory and depth > 1):
                    continue
                if is_directory:
                    pointer = int.from_bytes(value[: layout.offsetsize], "little" if self._order == "<" else "big")
                    pointer = self._write_directory(self._copy_fields(pointer, depth + 1))
                    fields.append(self._create_field(code, self._offset_type, [pointer]))
                else:
                    fields.append(_Field(code, datatype, value))
        return fields

    def _write_directory(self, fields: list[_Field]) -> int:
        entries = [struct.pack(self._format.tagnoformat, len(fields))]
        for code, datatype, value in sorted(fields, key=lambda field: field.code):
            count = len(value) // struct.calcsize(TIFF.DATA_FORMATS[datatype])
            inline_value = (
                value if len(value) <= self._format.offsetsize else self._pack_offset(self._append_bytes(value))
            )
            entries.append(struct.pack(self._format.tagheaderformat, code, datatype, count, inline_value))
        return self._append_bytes(b"".join([*entries, self._pack_offset(0)]))

    def _write_page(self, page: Any, fields: list[_Field], segments: Iterable[bytes]) -> None:
        offsets = []
        sizes = []
        for segment in segments:
            offsets.append(self._append_bytes(segment) if segment else 0)
            sizes.append(len(segment))
        prefix = "Tile" if page.is_tiled else "Strip"
        stale_codes = _get_codes("StripOffsets StripByteCounts TileOffsets TileByteCounts")
        fields = [field for field in fields if field.code not in stale_codes]
        fields.append(self._create_field(TIFF.TAGS[f"{prefix}Offsets"], self._offset_type, offsets))
        fields.append(self._create_field(TIFF.TAGS[f"{prefix}ByteCounts"], self._offset_type, sizes))
        directory_offset = self._write_directory(fields)
        end = self._output.tell()
        self._output.seek(self._link_offset)
        self._output.write(self._pack_offset(directory_offset))
        self._output.seek(end)
        self._link_offset = end - self._format.offsetsize

    def copy_page(self, page: Any) -> None:
        segments = map(self._read_source, page.dataoffsets, page.databytecounts, strict=True)
        self._write_page(page, self._copy_fields(page.offset), segments)

    def write_plane(self, plane: Plane, samples: Array) -> None:
        page = plane.page
        encoding = _select_encoding(plane)
        fields = self._copy_fields(page.offset)
        coding = {"Compression": encoding.compression, "Predictor": encoding.predictor, "FillOrder": FILLORDER.MSB2LSB}
        new_values = {name: [value] for name, value in coding.items() if name in page.tags}
        stale_codes = set() if encoding.compression == page.compression else set(_CODEC_TAGS)
        if plane.palette is not None or page.photometric == PHOTOMETRIC.YCBCR:
            new_values["PhotometricInterpretation"] = [PHOTOMETRIC.RGB if plane.is_color else PHOTOMETRIC.MINISBLACK]
            stale_codes |= _YCBCR_TAGS
        if plane.palette is not None or plane.bit_count != page.bitspersample:
            new_values["BitsPerSample"] = [plane.bit_count] * plane.sample_count
            new_values["SamplesPerPixel"] = [plane.sample_count]
        if plane.palette is not None:
            stale_codes |= _PALETTE_TAGS | _get_codes("ImageDescription" if page.is_shaped else "")
        if _has_statistics(page) and not np.array_equal(samples, plane.read_samples(), equal_nan=True):
            stale_codes |= _STATISTICS_TAGS
            for index, field in enumerate(fields):
                if field.code == TIFF.TAGS["GDAL_METADATA"]:
                    fields[index] = field._replace(value=_GDAL_STATISTIC.sub(b"", field.value))
        stale_codes |= _get_codes(" ".join(new_values))
        fields = [field for field in fields if field.code not in stale_codes]
        fields += [self._create_field(TIFF.TAGS[name], DATATYPE.SHORT, values) for name, values in new_values.items()]
        self._write_page(page, fields, _encode_segments(plane, samples, encoding))


def _overwrite_samples(tiff: Any, output: BinaryIO, planes: list[Plane], get_samples: Callable[[Plane], Array]) -> None:
    """Copy the file byte for byte, except for the samples. Every offset in a vendor's metadata stays valid."""
    for plane in sorted(planes, key=lambda plane: plane.data_offset):
        samples = get_samples(plane)
        if plane.page.planarconfig == PLANARCONFIG.SEPARATE:
            samples = np.moveaxis(samples, -1, 0)
        tiff.filehandle.seek(output.tell())
        output.write(tiff.filehandle.read(max(plane.data_offset - output.tell(), 0)))
        output.seek(plane.data_offset)
        output.write(np.ascontiguousarray(samples, plane.dtype.newbyteorder(tiff.byteorder)).data)
    tiff.filehandle.seek(output.tell())
    shutil.copyfileobj(tiff.filehandle, output)


def rewrite_tiff(
    tiff: Any, output: BinaryIO, pages: list[Any], planes: list[Plane], get_samples: Callable[[Plane], Array]
) -> None:
    """Write `pages` of `tiff`. Those that belong to `planes` get new samples, and the others are copied."""
    planes_by_offset = {plane.page.offset: plane for plane in planes}
    has_shared_pages = len(planes_by_offset) < len(planes)
    has_stale_data = len(pages) < len(tiff.pages) or any(page.subifds or _has_statistics(page) for page in pages)
    is_raw = all(plane.page.is_final and plane.data_offset and plane.palette is None for plane in planes)
    if is_raw and (has_shared_pages or not has_stale_data):
        _overwrite_samples(tiff, output, planes, get_samples)
        return
    raw_size = sum(plane.dtype.itemsize * plane.sample_count * np.prod(plane.shape[:3]) for plane in planes)
    writer = _DirectoryWriter(tiff, output, needs_bigtiff=raw_size > _MAX_CLASSIC_SIZE)
    for page in pages:
        if plane := planes_by_offset.get(page.offset):
            writer.write_plane(plane, get_samples(plane))
        else:
            writer.copy_page(page)
