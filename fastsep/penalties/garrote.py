"""A blend of the l1 norm and the non-negative garrote."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep.penalties.base import Penalty, soft_threshold


class GarroteParameters(NamedTuple):
    fraction: float
    tiny: float  # the least normal number, which keeps a denominator from zero

    def compute_value(self, magnitude: Any, lam: Any) -> Any:
        tau = self.fraction * lam
        root = math.sqrt(magnitude * magnitude + 4 * tau * tau)
        garrote = math.asinh(magnitude / max(2 * tau, max(self.tiny, magnitude * 1e-18)))
        garrote += magnitude / max(magnitude + root, self.tiny)
        return (lam - tau) * magnitude + tau * tau * garrote

    def apply_prox(self, magnitude: Any, lam: Any, step: Any) -> Any:
        """The l1 part is a soft threshold; the rest is the root of `x + step * garrote'(x) = shrunk`."""
        tau = self.fraction * lam
        shrunk = soft_threshold(magnitude, step * (lam - tau))
        excess = soft_threshold(shrunk * shrunk, step * step * tau * tau)
        root = math.sqrt(shrunk * shrunk + 4 * (1 - step) * tau * tau)
        return excess / max((1 - step / 2) * shrunk + step / 2 * root, self.tiny)


@dataclass(frozen=True)
class Garrote(Penalty):
    """Shrinks large codes less than the l1 norm does. It is not convex, so it has no duality gap.

    With ``t = fraction * lam``, a code of magnitude ``x`` costs
    ``(lam - t) x + t^2 (asinh(x / 2t) + x / (x + sqrt(x^2 + 4 t^2)))``.

    Parameters
    ----------
    fraction : float
        From 0 to 1, the fraction of `lam` that goes to the non-negative garrote.
    """

    fraction: float
    max_step: ClassVar[float] = 1.0  # beyond it, the proximal subproblem is not convex

    def __post_init__(self) -> None:
        if _checks.check_number(self.fraction, "garrote", allow_zero=True) > 1:
            raise ValueError(f"garrote is a fraction of lam, so it must be at most 1, not {self.fraction}")

    def get_parameters(self, dtype: np.dtype) -> GarroteParameters:
        return GarroteParameters(dtype.type(self.fraction), dtype.type(np.finfo(dtype).tiny))
