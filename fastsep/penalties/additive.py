"""What a penalty provides that is added to the l1 term."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from fastsep._axes import ImageAxes
from fastsep.penalties.regularizer import Regularizer


class Capability(Enum):
    """What a solver must handle besides the weighted l1 norm. Penalties require these, and solvers list them."""

    ELEMENTWISE_PROX = auto()  # of any `Penalty`, instead of the soft threshold
    NO_DUAL = auto()  # stopping without a duality gap
    RIDGE = auto()
    SMOOTHNESS = auto()
    GROUP_NORM = auto()
    PROXIMAL_TERMS = auto()


class CodeLayout(NamedTuple):
    """The caller's codes have the shape `(filter_count, *axes.maps.shape)`, and are `scale` times the solver's."""

    filter_count: int
    axes: ImageAxes
    scale: float = 1.0

    @property
    def channel_count(self) -> int:
        """Of the codes: filters that span the channels have one set of maps."""
        return self.axes.image.channel_count if self.axes.maps is self.axes.image else 1


class AdditivePenalty(ABC):
    """A term that is added to ``lam * sum(l1_weights * |u|)``. Subclasses are frozen dataclasses."""

    capability: ClassVar[Capability]

    @property
    def name(self) -> str:
        return type(self).__name__

    def check_filter_count(self, filter_count: int) -> None:
        """Raise if the penalty's arguments do not suit a bank of this length."""
        return

    @abstractmethod
    def add_to(self, regularizer: Regularizer, layout: CodeLayout) -> Regularizer:
        """`regularizer` plus this term, in the solver's units."""
