"""Joint sparsity across channels: with the l1 term, the sparse group lasso (Simon et al., 2013)."""

from dataclasses import dataclass, replace
from typing import ClassVar

from fastsep import _checks
from fastsep.penalties.additive import AdditivePenalty, Capability, CodeLayout
from fastsep.penalties.regularizer import GroupNorm, Regularizer


@dataclass(frozen=True)
class Joint(AdditivePenalty):
    """Adds ``mu sum_k sum_p sqrt(sum_c u[k, c, p]^2)``, so that the channels ``c`` share filters and positions ``p``.

    Of several axes in `channel_axis`, the last holds the channels. This is the problem of SPORCO's ``ConvBPDNJoint``.
    Where the codes have one channel, as with a bank that spans the image's, it adds ``mu sum(|u|)``.

    Parameters
    ----------
    mu : float
        In the units of `lam`.
    """

    mu: float
    capability: ClassVar[Capability] = Capability.GROUP_NORM

    def __post_init__(self) -> None:
        object.__setattr__(self, "mu", _checks.check_number(self.mu, "mu", allow_zero=True))

    def add_to(self, regularizer: Regularizer, layout: CodeLayout) -> Regularizer:
        weight = self.mu / layout.scale + (0.0 if regularizer.group_norm is None else regularizer.group_norm.weight)
        return replace(regularizer, group_norm=GroupNorm(weight, layout.channel_count)) if weight else regularizer
