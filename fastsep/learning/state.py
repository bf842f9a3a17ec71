"""The schema of a learner's state, as checkpoints and pickled estimators store it; see docs/formats.md."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

type State = Mapping[str, Any]


class Field(NamedTuple):
    """The valid values of one entry. Its shape and dtype are those in the state of a new learner."""

    minimum: float = -np.inf
    maximum: float = np.inf
    allows_infinity: bool = False
    has_variable_length: bool = False


_FINITE = Field()
_NON_NEGATIVE = Field(minimum=0)
_NON_NEGATIVE_OR_INFINITE = Field(minimum=0, allows_infinity=True)
_FRACTION = Field(minimum=0, maximum=1)
_FILTER_TAPS = Field(minimum=-1.01, maximum=1.01)  # of unit-norm filters, with a margin for rounding
_CODE_INDICES = Field(minimum=0, has_variable_length=True)

# These keys are a file format. N stands for the index of an image or of a factor.
STATE_SCHEMA: dict[str, Field] = {
    "learner.round": _NON_NEGATIVE,
    "learner.last": _NON_NEGATIVE_OR_INFINITE,
    "learner.density": _NON_NEGATIVE,
    "learner.level": _NON_NEGATIVE,
    "learner.in_residual": _FILTER_TAPS,
    "learner.recent": _NON_NEGATIVE,
    "learner.squares": _NON_NEGATIVE,
    "learner.change": _NON_NEGATIVE_OR_INFINITE,
    "learner.energy": _NON_NEGATIVE,
    "learner.previous": _FILTER_TAPS,
    "learner.step": _FRACTION,
    "learner.run": _NON_NEGATIVE,
    "momentum.energies": _NON_NEGATIVE,
    "momentum.previous": _FILTER_TAPS,
    "momentum.step": _FRACTION,
    "codes.images": _CODE_INDICES,
    "codes.filters": _CODE_INDICES,
    "codes.positions": _CODE_INDICES,
    "codes.values": Field(has_variable_length=True),
    "residuals": _FINITE,
    "targets": _FINITE,
    "trail": _FINITE,
    "coder_N.maps": _FINITE,
    "coder_N.penalty_value": _NON_NEGATIVE,
    "coder_N.previous": _FINITE,
    "coder_N.subgradients": _FINITE,
    "coder_N.beta": Field(minimum=1),
    "coder_N.inertia": _FRACTION,
    "coder_N.step": _NON_NEGATIVE,
    "coder_N.v": _FINITE,
    "coder_N.data_v": _FINITE,
    "update_N.g": _FILTER_TAPS,
    "update_N.v": _FINITE,
    "update_N.f": _FINITE,
    "update_N.rho": _NON_NEGATIVE,
}


def add_prefix(state: State, prefix: str) -> dict[str, Any]:
    return {prefix + key: value for key, value in state.items()}


def _validate_entry(key: str, value: Any, template: Any) -> Any:
    field = STATE_SCHEMA[re.sub(r"_\d+\.", "_N.", key)]
    array = np.asarray(value)
    expected = np.asarray(template)
    if array.dtype.kind != expected.dtype.kind or (
        array.ndim and array.dtype.kind in "fc" and array.itemsize != expected.itemsize
    ):
        raise ValueError(f"state.{key} has dtype {array.dtype}, expected {expected.dtype}")
    if array.ndim != expected.ndim or (array.shape != expected.shape and not field.has_variable_length):
        raise ValueError(f"state.{key} has shape {array.shape}, expected {expected.shape}")
    if array.dtype.kind in "fc" and not (field.allows_infinity or np.isfinite(array).all()):
        raise ValueError(f"state.{key} holds NaN or infinity")
    if array.dtype.kind in "if" and array.size and not field.minimum <= array.min() <= array.max() <= field.maximum:
        raise ValueError(f"state.{key} holds values outside the range from {field.minimum} to {field.maximum}")
    return array.astype(array.dtype.newbyteorder("="), copy=False) if array.ndim else array.item()


def validate_state(state: State, template: State) -> dict[str, Any]:
    """Check `state` against the schema and the `template` of a new learner, since kernels check no bounds.

    Scalars are returned as Python numbers and strings.
    """
    if missing_keys := [key for key in template if key not in state]:
        raise ValueError(f"it lacks the array state.{missing_keys[0]}")
    return {key: _validate_entry(key, state[key], expected) for key, expected in template.items()}
