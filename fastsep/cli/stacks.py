"""The pixels of an image file as arguments of the public functions."""

import numpy as np

from fastsep._axes import ChannelAxis
from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.io.images import StoredImage


def arrange_axes(image: StoredImage, pixels: Array, spatial_ndim: int) -> tuple[Array, tuple[int, ...] | None]:
    """A block of `image`, and its `channel_axis`.

    The last stack axis is read as colour, so an axis of length one is appended unless the file says that it is.
    """
    has_channels = image.channel_axis is not None
    if pixels.ndim <= spatial_ndim and not has_channels:
        return pixels, None
    spatial_end = pixels.ndim - has_channels
    if spatial_end < spatial_ndim:
        raise ValueError(
            f"the image has {spatial_end} axes apart from its channels, but the filters have {spatial_ndim}"
        )
    if not (has_channels and image.is_color):
        pixels = pixels[..., None]
    return pixels, (*range(spatial_end - spatial_ndim), *range(spatial_end, pixels.ndim))


def arrange_bank_channels(image: StoredImage, pixels: Array, bank: Bank) -> tuple[Array, ChannelAxis]:
    """As `arrange_axes`, for any bank: one with channels spans those of the file."""
    if bank.n_channels is None:
        return arrange_axes(image, pixels, bank.ndim)
    if image.channel_axis is None:
        if pixels.ndim == bank.ndim + 1 and bank.n_channels in (len(pixels), pixels.shape[-1]):
            # An array whose one spare axis can only be the channels, such as a recording.
            return pixels, 0 if len(pixels) == bank.n_channels else -1
        if bank.ndim == 1 and pixels.shape[1:-1] == (bank.n_channels,):  # epochs
            return pixels, (0, 1)
        raise ValueError(f"the image has no channels, but the filters have {bank.n_channels}")
    return pixels, -1


def find_unknown_pixels(pixels: Array) -> Array:
    """Where `pixels` has a no-data mark or NaN."""
    return np.ma.getmaskarray(pixels) | np.isnan(np.ma.getdata(pixels))
