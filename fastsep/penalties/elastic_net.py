"""The elastic net (Zou and Hastie, 2005)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastsep import _checks
from fastsep.penalties.additive import AdditivePenalty, Capability, CodeLayout
from fastsep.penalties.regularizer import Regularizer


@dataclass(frozen=True)
class ElasticNet(AdditivePenalty):
    """Adds ``mu/2 sum(u^2)``, which spreads a code over similar atoms and makes the optimum unique.

    This is the problem of SPORCO's ``ConvElasticNet``.

    Parameters
    ----------
    mu : float
        Relative to the filters' squared norms, whatever the image's units.
    """

    mu: float
    capability: ClassVar[Capability] = Capability.RIDGE

    def __post_init__(self) -> None:
        object.__setattr__(self, "mu", _checks.check_number(self.mu, "mu", allow_zero=True))

    def add_to(self, regularizer: Regularizer, layout: CodeLayout) -> Regularizer:
        return regularizer.add_quadratic(self.mu, np.zeros(layout.filter_count))
