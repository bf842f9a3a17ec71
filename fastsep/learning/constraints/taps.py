"""The constraints on a filter's taps. Each is a convex cone, so normalising its projection gives the nearest filter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastsep._types import Array
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.factoring import normalize_filters


@dataclass(frozen=True, eq=False)
class TapConstraints:
    zero_mean: bool = False  # in each channel
    nonnegative: bool = False
    support: Array | None = None  # boolean, (K, *size)

    def get_names(self) -> list[str]:
        """The options that are in effect."""
        is_set = {"zero_mean": self.zero_mean, "nonnegative": self.nonnegative, "support": self.support is not None}
        return [name for name in is_set if is_set[name]]

    def get_axis_support(self, axis: int) -> Array | None:
        """The `(K, taps)` extent of the support along a spatial axis."""
        if self.support is None:
            return None
        return np.asarray(np.moveaxis(self.support, axis + 1, -1).any(axis=tuple(range(1, self.support.ndim - 1))))

    def _get_mask(self, taps: Array) -> Array:
        return np.broadcast_to(True if self.support is None else self.support.reshape(len(taps), 1, -1), taps.shape)

    def _project_onto_cone(self, taps: Array) -> Array:
        mask = self._get_mask(taps)
        if self.zero_mean:
            taps = taps - taps.mean(axis=2, keepdims=True, where=mask)
        return np.where(mask & (taps > 0) if self.nonnegative else mask, taps, 0)

    def project_filters(self, filters: Array, channel_count: int = 1) -> Array:
        """The nearest unit-norm filters that meet the constraints."""
        if not self.get_names():
            return normalize_filters(filters)
        taps = filters.reshape(len(filters), channel_count, -1).astype(float)
        projected = self._project_onto_cone(taps)
        # Where nothing but rounding errors remains, an impulse at the largest tap is among the nearest filters.
        is_degenerate = np.abs(projected).max(axis=(1, 2)) <= 1e-12 * np.abs(taps).max(axis=(1, 2))
        if is_degenerate.any():
            peak_indices = np.where(self._get_mask(taps), taps, -np.inf).reshape(len(taps), -1).argmax(axis=1)
            impulses = (np.arange(taps[0].size) == peak_indices[:, None]).reshape(taps.shape).astype(float)
            projected[is_degenerate] = self._project_onto_cone(impulses)[is_degenerate]
        return normalize_filters(projected).astype(filters.dtype).reshape(filters.shape)


def check_tap_constraints(kind: str, zero_mean: bool, nonnegative: bool, support: ArrayLike | None) -> TapConstraints:
    """Refuse constraints that no unit-norm filter of this `kind` meets, or onto which there is no projection."""
    mask = None if support is None else np.array(support)
    constraints = TapConstraints(bool(zero_mean), bool(nonnegative), mask)
    if zero_mean and nonnegative:
        raise ValueError("zero_mean and nonnegative exclude each other: only a filter of zeros meets both")
    if kind == "chain" and constraints.get_names():
        raise ValueError(f'{constraints.get_names()[0]} does not work with kind="chain"; use kind="dense"')
    if mask is None:
        return constraints
    if mask.dtype != bool or not 2 <= mask.ndim <= 4 or not mask.size:
        raise ValueError(f"support must be a boolean array of shape (K, *size), not {mask.dtype} of shape {mask.shape}")
    is_empty = ~mask.reshape(len(mask), -1).any(axis=1)
    if is_empty.any():
        raise ValueError(f"support[{is_empty.argmax()}] holds no tap")
    if kind == "separable":
        products = multiply_factors([np.asarray(constraints.get_axis_support(axis)) for axis in range(mask.ndim - 1)])
        is_mismatched = (products != mask).reshape(len(mask), -1).any(axis=1)
        if is_mismatched.any():
            raise ValueError(
                f'support[{is_mismatched.argmax()}] is no box, which kind="separable" needs; use kind="dense"'
            )
    return constraints


def check_zero_mean_is_feasible(constraints: TapConstraints, tap_count: int) -> None:
    if constraints.support is not None:
        tap_count = int(constraints.support.reshape(len(constraints.support), -1).sum(axis=1).min())
    if constraints.zero_mean and tap_count < 2:
        raise ValueError(f"zero_mean needs at least 2 taps in each filter, but size and support leave {tap_count}")
