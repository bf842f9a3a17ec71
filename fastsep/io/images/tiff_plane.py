"""One TIFF page: the conversion between its stored samples and upright grey levels, bands or RGB."""

from contextlib import suppress
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF

from fastsep._types import Array
from fastsep.io.images.image_data import orient_samples

_SUPPORTED_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)


def _check_supported(page: Any) -> None:
    compression = str(getattr(page.compression, "name", page.compression)).replace("OJPEG", "old-style JPEG")
    if page.compression == COMPRESSION.OJPEG or page.compression not in TIFF.DECOMPRESSORS:
        raise NotImplementedError(f"its compression, {compression}, is not supported; save it with LZW or Deflate")
    layout = (page.photometric, page.compression, page.planarconfig, page.samplesperpixel)
    is_decoded_to_rgb = layout == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG, PLANARCONFIG.CONTIG, 3)
    if page.photometric not in _SUPPORTED_PHOTOMETRICS and not is_decoded_to_rgb:
        color_space = str(getattr(page.photometric, "name", page.photometric)).replace("SEPARATED", "CMYK")
        raise NotImplementedError(f"its colour space, {color_space}, is not supported; save it as grey or RGB")
    if page.dtype is None or not isinstance(page.bitspersample, int):
        raise NotImplementedError(f"its sample format of {page.bitspersample} bits is not supported")


def _read_palette(page: Any) -> Array:
    """The colour of each index, in 8 bits if that is exact, and in one channel if all are grey."""
    colors = page.colormap.T
    if colors.max() < 256:
        colors = colors.astype(np.uint8)
    elif not (colors % 256).any() or not (colors % 257).any():
        colors = (colors >> 8).astype(np.uint8)
    return colors if np.ptp(colors, axis=1).any() else colors[:, :1]


class Plane:
    """*Samples* are `(Z, Y, X, all samples)` as stored, with a palette applied. *Pixels* are upright, without alpha.

    `data_offset` locates a plane that shares the tags of `page`, as in ImageJ files above 4 GB.
    """

    def __init__(self, page: Any, data_offset: int | None = None) -> None:
        _check_supported(page)
        self.page = page
        self.data_offset = data_offset or page.dataoffsets[0]
        self.mask_page: Any = None  # a page that is zero at the pixels without data
        values_are_data = page.parent.is_imagej or page.parent.is_ome  # their colour tables only affect the display
        self.palette = _read_palette(page) if page.photometric == PHOTOMETRIC.PALETTE and not values_are_data else None
        self.dtype = np.dtype(np.uint8) if page.dtype.kind == "b" else page.dtype
        self.bit_count = page.bitspersample if self.dtype.kind == "u" else 8 * self.dtype.itemsize
        extra_kinds = list(page.extrasamples)
        if (page.photometric, page.samplesperpixel, extra_kinds) == (PHOTOMETRIC.RGB, 4, []):  # as OpenCV writes it
            extra_kinds = [EXTRASAMPLE.UNASSALPHA]
        color_count = max(page.samplesperpixel - len(extra_kinds), 1)
        self.sample_count = page.samplesperpixel
        if self.palette is not None:
            self.dtype = self.palette.dtype
            self.bit_count = 8 * self.dtype.itemsize
            color_count = self.palette.shape[1]
            self.sample_count += color_count - 1
        self._alpha_indices = [index for index, kind in enumerate(extra_kinds, color_count) if kind]
        self._channel_indices = [index for index in range(self.sample_count) if index not in self._alpha_indices]
        self.is_color = color_count == 3 and page.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        self._max_value = 2**self.bit_count - 1
        self._scale = 255 // self._max_value if self.bit_count in (1, 2, 4) else 1
        self._is_inverted = (
            page.photometric == PHOTOMETRIC.MINISWHITE and self.dtype.kind == "u" and not values_are_data
        )
        self._orientation = page.tags.valueof("Orientation", 1)
        self._stored_shape = (page.imagedepth, page.imagelength, page.imagewidth)
        self.shape = self._orient_samples(np.broadcast_to(0, (*self._stored_shape, len(self._channel_indices)))).shape
        self._no_data = None
        with suppress(ValueError):
            self._no_data = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
        if self._no_data and page.dtype.kind == "i" and 0 < self._no_data <= np.iinfo(page.dtype).max:
            page.nodata = int(self._no_data)  # which fills sparse tiles; tifffile rejects large positive signed marks

    def _orient_samples(self, samples: Array) -> Array:
        return orient_samples(samples, self._orientation)

    def _find_marks(self, samples: Array) -> Array:
        if self._no_data is None:
            return np.zeros(samples.shape, bool)
        with np.errstate(over="ignore"):  # a float64 mark may exceed the range of float32
            return np.isnan(samples) if np.isnan(self._no_data) else samples == self._no_data

    def _read_stored(self) -> Array:
        page = self.page
        if page.is_final:
            stored_dtype = page.dtype.newbyteorder(page.parent.byteorder)
            stored = page.parent.filehandle.read_array(stored_dtype, page.size, self.data_offset)
        else:
            stored = page.asarray()
        return np.moveaxis(stored.reshape(page.shaped), 0, -1).reshape(*self._stored_shape, -1)

    def _expand_palette(self, stored: Array) -> Array:
        if self.palette is None:
            return stored.astype(self.dtype, copy=False)
        extra_samples = stored[..., 1:].astype(self.dtype) * (self._max_value // (2**self.page.bitspersample - 1))
        return np.concatenate([self.palette[stored[..., 0].astype(np.intp)], extra_samples], axis=-1)

    def read_samples(self) -> Array:
        return self._expand_palette(self._read_stored())

    def read_pixels(self) -> Array:
        stored = self._read_stored()
        samples = self._expand_palette(stored)
        pixels = samples[..., self._channel_indices] if self._alpha_indices else samples
        if self._no_data is not None or self.mask_page is not None:
            is_unknown = self._find_marks(pixels if self.palette is None else stored[..., :1])
            if self.mask_page is not None:
                is_unknown |= self.mask_page.asarray().reshape(*self._stored_shape, 1) == 0
            pixels = np.ma.masked_array(pixels, np.broadcast_to(is_unknown, pixels.shape).copy())
        if self._is_inverted or self._scale > 1:
            values = np.ma.getdata(pixels)
            values[...] = (self._max_value - values if self._is_inverted else values) * self._scale
        return self._orient_samples(pixels)

    def read_alpha(self) -> Array | None:
        if not self._alpha_indices:
            return None
        return self._orient_samples(self.read_samples())[..., self._alpha_indices[0]] * self._scale

    def convert_pixels(self, pixels: Array) -> Array:
        """The samples that store `pixels`, with the page's own alpha."""
        if self._scale > 1:
            pixels = np.rint(pixels / self._scale).astype(self.dtype)
        if self.bit_count < 8 * self.dtype.itemsize:
            pixels = np.minimum(pixels, self._max_value)
        if self._is_inverted:
            pixels = self._max_value - pixels
        stated_maximum = self.page.tags.valueof("MaxSampleValue") if self.dtype.kind == "u" else None
        if not self._alpha_indices and self._no_data is None and stated_maximum is None:
            samples = np.empty((*self._stored_shape, self.sample_count), self.dtype)
            self._orient_samples(samples)[...] = pixels
            return samples
        samples = self.read_samples()
        old_pixels = self._orient_samples(samples)[..., self._channel_indices]
        if stated_maximum is not None and old_pixels.max() <= np.max(stated_maximum):
            pixels = np.minimum(pixels, min(int(np.max(stated_maximum)), self._max_value))
        # A pixel with data must not become the no-data mark, so it takes an adjacent value.
        if self.palette is None and (collides := self._find_marks(pixels) & ~self._find_marks(old_pixels)).any():
            adjacent = np.nextafter(pixels, int(self._no_data == 0)) if self.dtype.kind == "f" else pixels ^ 1
            pixels = np.where(collides, adjacent, pixels)
        self._orient_samples(samples)[..., self._channel_indices] = pixels
        return samples
