"""The banks that ship with the package."""

from functools import cache
from typing import NamedTuple

from fastsep import _checks
from fastsep.banks.base import Bank
from fastsep.banks.dense import DenseBank
from fastsep.banks.separable import SeparableBank
from fastsep.banks.stored import SHIPPED_DIRECTORY
from fastsep.io.archives import read_archive


class PretrainedBank(NamedTuple):
    kind: str
    size: int
    n_filters: int = 36
    multichannel: bool = False


PRETRAINED_NAMES = {
    **{f"{kind}-{taps}": PretrainedBank(kind, taps) for kind in ("separable", "dense") for taps in (8, 12, 16)},
    "colour-8": PretrainedBank("dense", 8, n_filters=64, multichannel=True),
}


@cache
def pretrained(name: str = "separable-12") -> Bank:
    """Unit-norm filters learned from 23 of the Kodak photographs (all but the 23rd).

    For 36 grey filters, the name is "separable" or "dense", a hyphen, and 8, 12 or 16 taps a side.
    "colour-8" has 64 dense filters of 8x8 that span the three channels of RGB.
    """
    kind, arrays = read_archive(SHIPPED_DIRECTORY / f"{_checks.check_choice(name, 'name', PRETRAINED_NAMES)}.npz")
    return (DenseBank if kind == "dense" else SeparableBank).from_arrays(arrays)
