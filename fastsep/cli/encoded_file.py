"""The files of `fastsep encode`: codes, with all that is needed to reconstruct the image file.

The metadata is stored as a *template*: the input file with every known pixel set to a constant, compressed.
Decoding writes the template with other pixels, as denoising writes its input.
"""

import json
import zlib
from functools import cache
from pathlib import Path

import numpy as np

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.banks.codes import Codes
from fastsep.banks.registry import unpack_bank
from fastsep.cli.stacks import find_unknown_pixels
from fastsep.coding.encode import EncodeResult
from fastsep.io.archives import read_archive, report_damage, write_archive
from fastsep.io.atomic_write import create_temporary_path
from fastsep.io.images import SUFFIXES, ImageData, ImageFile, Selection, StoredImage, open_image, write_image
from fastsep.restoration.rounding import convert_reconstruction

_TIFF_OPTIONS = ("resolution", "resolutionunit", "extrasamples", "photometric", "imagej", "ome", "metadata", "colormap")


def _erase_pixels(image: StoredImage, selection: Selection, pixels: Array) -> Array:
    """The constant is the maximum, which is not a no-data mark, and shows whether a stated maximum holds."""
    is_unknown = find_unknown_pixels(pixels)
    values = np.ma.getdata(pixels)
    return values if is_unknown.all() else np.where(is_unknown, values, values[~is_unknown].max())


def write_encoded_file(path: Path, result: EncodeResult, file: ImageFile, image: ImageData) -> None:
    suffix = next(suffix for suffix, image_format in SUFFIXES.items() if image_format == file.format)
    with create_temporary_path(suffix) as template_path:
        file.write_transformed(template_path, _erase_pixels, result.bank.ndim)
        template = zlib.compress(template_path.read_bytes())
    arrays = {
        **result.to_encoded_image().to_arrays(),
        "dtype": image.pixels.dtype.name,
        "colour": image.channel_axis is not None,
        "alpha": image.alpha,
        "profile": np.frombuffer(image.icc_profile, np.uint8) if image.icc_profile else None,
        "suffix": suffix,
        "template": np.frombuffer(template, np.uint8),
    }
    write_archive(path, Codes.kind, {name: value for name, value in arrays.items() if value is not None})


class EncodedFile:
    """`bank` and `boundary` are for codes that were saved without them."""

    def __init__(self, path: Path, bank: Bank | None = None, boundary: str | None = None) -> None:
        self._path = path
        kind, self._arrays = read_archive(path)
        if kind != Codes.kind:
            raise ValueError(f"{path} contains {kind!r}, not codes")
        with report_damage(path):
            self._codes = Codes.from_arrays(self._arrays)
            stored_bank = unpack_bank(self._arrays) if "bank_kind" in self._arrays else None
        if stored_bank and bank and not np.array_equal(stored_bank.to_dense(), bank.to_dense()):
            raise ValueError(f"{path} was encoded with another bank, which it contains; omit --bank")
        self.bank = stored_bank or bank
        self._boundary = str(self._arrays["boundary"]) if "boundary" in self._arrays else boundary

    def reconstruct_pixels(self) -> Array:
        if self.bank is None:
            raise ValueError(f"{self._path} contains codes without their bank; pass it with --bank")
        pixels = self.bank.synthesize(self._codes, *([self._boundary] if self._boundary else []))
        with report_damage(self._path):
            dtype = np.dtype(str(self._arrays.get("dtype", pixels.dtype)))
            channel_axes = self._codes.channel_axis if self._codes.bank_channel_axis is None else ()
            return convert_reconstruction(pixels + self._arrays.get("low", 0), channel_axes, dtype)

    def write_decoded(self, output_path: Path) -> None:
        if "template" not in self._arrays:
            write_image(output_path, self._reconstruct_without_template())
            return
        reconstruct_once = cache(self.reconstruct_pixels)  # not before the output format has been checked

        def fill_template(image: StoredImage, selection: Selection, template: Array) -> Array:
            pixels = reconstruct_once().reshape(image.shape)[selection]
            return np.where(find_unknown_pixels(template), np.ma.getdata(template), pixels)

        with create_temporary_path() as template_path:
            try:
                template_path.write_bytes(zlib.decompress(self._arrays["template"].tobytes()))
            except zlib.error as error:
                raise ValueError(f"{self._path} is damaged: {error}") from error
            with open_image(template_path) as file:
                file.write_transformed(output_path, fill_template, spatial_ndim=1)

    def _reconstruct_without_template(self) -> ImageData:
        """For codes that were saved from Python, or by fastsep 0.3.0."""
        arrays = self._arrays
        pixels = self.reconstruct_pixels()
        has_channels = pixels.ndim - 1 in (*self._codes.channel_axis, self._codes.bank_channel_axis)
        is_color = bool(arrays.get("colour", has_channels and pixels.shape[-1] == 3))
        if has_channels and pixels.shape[-1] == 1 and not is_color:
            pixels = pixels[..., 0]
        tiff_options = json.loads(str(arrays.get("tiff", "{}")))
        return ImageData(
            pixels,
            channel_axis=-1 if is_color else None,
            alpha=arrays.get("alpha"),
            icc_profile=arrays["profile"].tobytes() if "profile" in arrays else None,
            tiff_options={name: tiff_options[name] for name in _TIFF_OPTIONS if name in tiff_options},
        )


def get_default_suffix(path: Path) -> str:
    """That of the encoded file's format, or else of the simplest format that can store the image."""
    try:
        _, arrays = read_archive(path, ("shape", "dtype", "colour", "suffix"))
        shape = arrays["shape"][1:].tolist()
    except OSError, ValueError, KeyError:  # decoding reports the cause
        return ".tif"
    if (suffix := str(arrays.get("suffix"))) in SUFFIXES:
        return suffix
    if len(shape) == 1:
        return ".npy"
    is_single_image = shape[2:] == ([3] if arrays.get("colour") else [])
    return ".png" if is_single_image and str(arrays.get("dtype")) in ("uint8", "uint16") else ".tif"
