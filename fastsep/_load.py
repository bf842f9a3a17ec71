"""Opening any file that fastsep saved."""

from typing import Any

from fastsep._types import PathLike
from fastsep.banks.chain import Chain
from fastsep.banks.codes import Codes
from fastsep.banks.encoded_image import EncodedImage
from fastsep.banks.registry import BANK_CLASSES, unpack_bank
from fastsep.banks.stored import Stored
from fastsep.io.archives import read_archive, report_damage
from fastsep.restoration.denoiser import Denoiser

_KINDS: dict[str, type[Stored]] = {**BANK_CLASSES, **{cls.kind: cls for cls in (Chain, Codes, Denoiser)}}


def load(path: PathLike) -> Any:
    """Read the bank, chain, codes or denoiser that `save` wrote to `path`, or a checkpoint's latest bank.

    A file of `EncodeResult.save` or of ``fastsep encode`` gives an `EncodedImage`.
    """
    kind, arrays = read_archive(path)
    if kind not in (*_KINDS, "checkpoint"):
        raise ValueError(f"{path} holds {kind!r}, which is not one of {', '.join(_KINDS)}")
    with report_damage(path):
        if kind == Codes.kind and "bank_kind" in arrays:
            return EncodedImage.from_arrays(arrays)
        return unpack_bank(arrays) if kind == "checkpoint" else _KINDS[kind].from_arrays(arrays)
