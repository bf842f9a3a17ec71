"""The l1 norm: with it, coding is convolutional basis pursuit denoising (Quesada's thesis, 2.1)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsep.penalties.base import Penalty, soft_threshold


class L1Parameters(NamedTuple):
    def compute_value(self, magnitude: Any, lam: Any) -> Any:
        return lam * magnitude

    def apply_prox(self, magnitude: Any, lam: Any, step: Any) -> Any:
        return soft_threshold(magnitude, step * lam)

    def compute_dual_scale(self, peak_correlation: float, lam: float) -> float:
        return lam / max(peak_correlation, lam)


@dataclass(frozen=True)
class L1(Penalty):
    """A code ``x`` costs ``lam |x|``. This is the default."""

    def get_parameters(self, dtype: np.dtype) -> L1Parameters:
        return L1Parameters()
