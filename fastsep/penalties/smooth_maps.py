"""Gradient regularisation of the maps (Wohlberg, 2016)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep.penalties.additive import AdditivePenalty, Capability, CodeLayout
from fastsep.penalties.regularizer import Regularizer


@dataclass(frozen=True)
class SmoothMaps(AdditivePenalty):
    """Adds ``1/2 sum_k mu_k sum(|grad u_k|^2)``, with forward differences along each spatial axis.

    With ``boundary="wrap"`` the differences are periodic, and this is the problem of SPORCO's ``ConvBPDNGradReg``.
    With ``"constant"`` they are those of `numpy.diff`: none crosses an edge.

    Parameters
    ----------
    mu : float or array
        A number, or one for each filter. It is relative to the filters' squared norms, whatever the image's units.
    """

    mu: ArrayLike
    capability: ClassVar[Capability] = Capability.SMOOTHNESS

    def __post_init__(self) -> None:
        mu = _checks.as_non_negative_array(self.mu, "mu").astype(float)
        if mu.ndim > 1:
            raise ValueError(f"mu must be a number or hold one for each filter, but its shape is {mu.shape}")
        object.__setattr__(self, "mu", tuple(mu.tolist()) if mu.ndim else mu.item())

    def check_filter_count(self, filter_count: int) -> None:
        if np.shape(self.mu) not in ((), (filter_count,)):
            raise ValueError(f"mu of SmoothMaps has {np.size(self.mu)} values, but the bank has {filter_count} filters")

    def add_to(self, regularizer: Regularizer, layout: CodeLayout) -> Regularizer:
        return regularizer.add_quadratic(0.0, np.full(layout.filter_count, self.mu))
