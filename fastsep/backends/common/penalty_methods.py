"""Lets kernels call the methods of a penalty's parameter record, and inline them.

Kernels call them as functions, since Numba cannot call a method of a record that has no fields.
"""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

from fastsep.penalties.base import Penalty, PenaltyParameters, soft_threshold

_INLINE_OPTIONS = {"fastmath": True, "error_model": "numpy", "_nrt": False, "forceinline": True}
_alias_numbers = itertools.count()


register_jitable(**_INLINE_OPTIONS)(soft_threshold)


def compute_value(penalty: Any, magnitude: Any, lam: Any) -> Any:
    return penalty.compute_value(magnitude, lam)


def apply_prox(penalty: Any, magnitude: Any, lam: Any, step: Any) -> Any:
    return penalty.apply_prox(magnitude, lam, step)


def compute_dual_scale(penalty: Any, peak_correlation: float, lam: float) -> float:
    return penalty.compute_dual_scale(peak_correlation, lam)


@overload(compute_value, jit_options=_INLINE_OPTIONS, strict=False)
def _select_compute_value(penalty: Any, magnitude: Any, lam: Any) -> Callable[..., Any]:
    return penalty.instance_class.compute_value


@overload(apply_prox, jit_options=_INLINE_OPTIONS, strict=False)
def _select_apply_prox(penalty: Any, magnitude: Any, lam: Any, step: Any) -> Callable[..., Any]:
    return penalty.instance_class.apply_prox


@overload(compute_dual_scale, jit_options=_INLINE_OPTIONS, strict=False)
def _select_compute_dual_scale(penalty: Any, peak_correlation: Any, lam: Any) -> Callable[..., Any]:
    return penalty.instance_class.compute_dual_scale


@cache
def _create_unique_alias(record_class: type) -> Any:
    name = f"{record_class.__name__}_{next(_alias_numbers)}"
    return type(name, (record_class,), {"__module__": record_class.__module__})


def get_kernel_parameters(penalty: Penalty, dtype: np.dtype) -> PenaltyParameters:
    """The penalty's record. Numba identifies a record by its class's name alone.

    The names in the package are unique. Any other class may be a redefinition, so it gets a name of its own.
    """
    parameters: Any = penalty.get_parameters(dtype)
    record_class: Any = type(parameters)
    if record_class.__module__.startswith("fastsep."):
        return parameters
    return _create_unique_alias(record_class)(*parameters)
