"""The mask files of `fastsep inpaint`."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.io.images import StoredImage, find_images, open_image


class Mask(NamedTuple):
    is_missing: Array  # with a channel axis
    is_color: bool

    def broadcast_to(self, image: StoredImage) -> Array:
        """A mask applies to all channels and to the leading axes that it lacks, unless it has the image's bands."""
        shape = image.shape if image.channel_axis else (*image.shape, 1)
        is_missing = self.is_missing
        if self.is_color or is_missing.shape[-1] != shape[-1]:
            is_missing = is_missing.any(axis=-1, keepdims=True)
        mask_shape = is_missing.shape[:-1]
        if mask_shape != shape[-1 - len(mask_shape) : -1]:
            raise ValueError(f"the mask has shape {mask_shape}, but the image has shape {shape[:-1]}")
        broadcast = np.broadcast_to(is_missing, shape)
        return broadcast if image.channel_axis else broadcast[..., 0]


def _read_mask(path: Path) -> Mask:
    with open_image(path) as file:
        image = file.read_image()
    if image.alpha is not None and image.alpha.min() < image.alpha.max():
        raise ValueError(
            f"the mask {path} is partly transparent, which could mean missing or known; save it as white on black"
        )
    levels = np.ma.getdata(image.pixels if image.channel_axis else image.pixels[..., None])
    is_missing = levels > 127 if file.format == "jpeg" else levels != 0  # JPEG has ringing at edges
    return Mask(is_missing, file.images[0].is_color)


class MaskSource:
    """One mask for all inputs, or a directory with a mask for the stem of each input."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared_mask = None if path.is_dir() else _read_mask(path)
        self._paths_by_stem = defaultdict(list)
        for mask_path in find_images(path) if path.is_dir() else []:
            self._paths_by_stem[mask_path.stem].append(mask_path)

    def get_mask(self, stem: str) -> Mask:
        if self._shared_mask:
            return self._shared_mask
        if len(paths := self._paths_by_stem.get(stem, [])) != 1:
            raise ValueError(f"{self._path} contains {len(paths)} masks named {stem}; expected one")
        return _read_mask(paths[0])
