"""What `denoise` and `inpaint` share: the selection of a prior, and its chunk layout."""

import numpy as np

from fastsep import _checks
from fastsep._axes import ChannelAxis, has_trailing_channels, read_axes
from fastsep._types import Shape
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.pretrained import pretrained
from fastsep.restoration.chunks.layout import ChunkLayout
from fastsep.restoration.denoiser import Denoiser, check_model
from fastsep.restoration.priors.sparse_coding import SparseCodingPrior
from fastsep.restoration.priors.unrolled import UnrolledPrior

METHODS = ("auto", "unrolled", "l1")


def select_prior(
    method: str, bank: Bank | None, lam: float | None, model: Denoiser | None
) -> UnrolledPrior | SparseCodingPrior:
    _checks.check_choice(method, "method", METHODS)
    if method != "l1" and bank is None and lam is None:
        return UnrolledPrior(check_model(model))
    if method == "unrolled" or model is not None:
        raise ValueError('bank and lam belong to method="l1", and model to method="unrolled"; pass only one kind')
    bank = pretrained() if bank is None else check_bank(bank)
    if bank.n_channels is not None:
        raise ValueError(
            f"bank has {bank.n_channels} channels, but restoration takes filters without channels; "
            "use encode(image, bank, channel_axis=...).reconstruct(), with NaN in any holes"
        )
    return SparseCodingPrior(bank)


def count_spatial_axes(shape: Shape, channel_axis: ChannelAxis) -> int:
    """3 if as many axes are not channels, else 2. A short last axis must be named, since it may hold colours."""
    if channel_axis is None:
        return 3 if len(shape) > 2 and not has_trailing_channels(shape) else 2
    return 3 if len(shape) - np.size(channel_axis) > 2 else 2


def create_layout(shape: Shape, spatial_ndim: int, channel_axis: ChannelAxis, halo_width: int) -> ChunkLayout:
    if len(shape) == 1 and spatial_ndim > 1:
        raise ValueError("image has one axis; to restore a signal, pass a bank learned from signals")
    return ChunkLayout(read_axes(shape, spatial_ndim, channel_axis), halo_width)
