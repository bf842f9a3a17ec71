"""The validated options that define a learning problem."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.banks.base import Bank
from fastsep.learning.constraints.unit_norm import UNIT_NORM_KINDS

_DEFAULT_FILTER_COUNT = 36
DEFAULT_SIZE = 12
_KIND_BY_INIT = {"separable": "separable", "dense": "dense", "mixed": "dense", "chains": "chain"}


class ProblemOptions(NamedTuple):
    kind: str
    lam: float | None
    boundary: str
    taps: int | None
    multichannel: bool
    positive: bool


def resolve_bank_shape(
    n_filters: int | None, size: int | Sequence[int] | None, init: Bank | None, support: Array | None
) -> tuple[int, int | Shape]:
    """The filter count and the size, from the arguments, from `init`, from `support` or from the defaults."""
    if n_filters is not None:
        n_filters = _checks.check_integer(n_filters, "n_filters")
    checked_size: int | Shape | None = None
    if isinstance(size, Iterable):
        checked_size = tuple(_checks.check_integer(length, "size") for length in size)
    elif size is not None:
        checked_size = _checks.check_integer(size, "size")
    implied_shapes = {}
    if init is not None:
        implied_shapes[f"init is {init}"] = (len(init), *init.size)
    if support is not None:
        implied_shapes[f"support has shape {support.shape}"] = support.shape
    for description, shape in implied_shapes.items():
        size_matches = checked_size in (None, shape[1:]) or {checked_size} == set(shape[1:])
        if n_filters not in (None, shape[0]) or not size_matches:
            raise ValueError(f"{description}, which does not match n_filters={n_filters} and size={checked_size}")
        n_filters = shape[0]
        checked_size = shape[1:]
    return n_filters or _DEFAULT_FILTER_COUNT, DEFAULT_SIZE if checked_size is None else checked_size


def check_l1_weights(l1_weights: ArrayLike | None, n_filters: int, ndim: int) -> Array | None:
    """As a `Regularizer` takes them: `(K, 1, *spatial_shape)`, where any axis may have length one."""
    if l1_weights is None:
        return None
    weights = _checks.as_non_negative_array(l1_weights, "l1_weights")
    shape = weights.shape
    weights = weights.reshape(-1, *(1,) * ndim) if weights.ndim <= 1 else weights
    if weights.ndim != ndim + 1 or len(weights) not in (1, n_filters):
        raise ValueError(f"l1_weights has shape {shape}; expected ({n_filters},), or that and {ndim} spatial axes")
    return np.asarray(weights[:, None], float)


def check_problem_options(
    kind: str | None,
    lam: float | None,
    boundary: str,
    taps: int | None = None,
    init: Bank | None = None,
    *,
    multichannel: bool = False,
    positive: bool = False,
) -> ProblemOptions:
    if kind is None:
        kind = "separable" if init is None else _KIND_BY_INIT[init.kind]
    _checks.check_choice(kind, "kind", [*UNIT_NORM_KINDS, "chain"])
    if kind != "chain" and taps is not None:
        raise ValueError(f'taps is for kind="chain"; the filters of kind="{kind}" are set by size')
    if init is not None and init.n_channels is None and multichannel:
        raise ValueError(f"multichannel=True needs filters with channels, but init is {init}")
    multichannel = bool(multichannel) or (init is not None and init.n_channels is not None)
    if kind == "chain" and multichannel:
        raise ValueError('filters of kind="chain" have no channels; use kind="dense" or "separable" with multichannel')
    return ProblemOptions(
        kind=kind,
        lam=None if lam is None else _checks.check_number(lam, "lam"),
        boundary=_checks.check_choice(boundary, "boundary", _checks.BOUNDARIES),
        taps=None if taps is None else _checks.check_integer(taps, "taps"),
        multichannel=multichannel,
        positive=bool(positive),
    )
