"""The `penalty` argument of the public functions."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fastsep._types import Array
from fastsep.penalties.additive import AdditivePenalty, Capability, CodeLayout
from fastsep.penalties.base import Penalty
from fastsep.penalties.garrote import Garrote
from fastsep.penalties.l1 import L1
from fastsep.penalties.regularizer import ProximalTerm, Regularizer
from fastsep.penalties.user_defined import UserDefined

type SinglePenalty = Penalty | AdditivePenalty | ProximalTerm
type PenaltyLike = SinglePenalty | Sequence[SinglePenalty] | None


@dataclass(frozen=True)
class PenaltySum:
    """The cost of each code's magnitude, and the terms that are added to it."""

    elementwise: Penalty = field(default_factory=L1)
    terms: tuple[AdditivePenalty, ...] = ()

    def get_requirements(self) -> dict[Capability, str]:
        """The capabilities that a solver needs, each with the penalty that needs it, in the words of a message."""
        requirements = {}
        if not isinstance(self.elementwise, L1):
            name = f"the {type(self.elementwise).__name__.lower()} penalty"
            requirements[Capability.ELEMENTWISE_PROX] = name
            if not self.elementwise.has_method("compute_dual_scale"):
                requirements[Capability.NO_DUAL] = name
        return requirements | {term.capability: f"the {term.name} penalty" for term in self.terms}

    def check_problem(self, filter_count: int, backend_name: str) -> None:
        for term in self.terms:
            term.check_filter_count(filter_count)
            if backend_name != "cpu":
                raise ValueError(f'the {term.name} penalty does not work with device="{backend_name}"; use the CPU')

    def create_regularizer(
        self, lam: float, layout: CodeLayout, l1_weights: Array | None = None, positive: bool = False
    ) -> Regularizer:
        """In the solver's units, from `lam` in the caller's."""
        regularizer = Regularizer(lam / layout.scale, self.elementwise, l1_weights, positive)
        for term in self.terms:
            regularizer = term.add_to(regularizer, layout)
        return regularizer


def read_penalty(penalty: PenaltyLike, garrote: float = 0.0) -> PenaltySum:
    """Validate the arguments `penalty` and `garrote`."""
    items = [] if penalty is None else list(penalty) if isinstance(penalty, (list, tuple)) else [penalty]
    elementwise = []
    terms = []
    for item in items:
        if isinstance(item, Penalty):
            elementwise.append(item)
        elif isinstance(item, AdditivePenalty):
            terms.append(item)
        elif isinstance(item, ProximalTerm) and not isinstance(item, type):
            terms.append(UserDefined(item))
        else:
            raise TypeError(
                "penalty must be an object of fastsep.penalties, an object with the methods compute_value(maps) "
                f"and apply_prox(maps, step), or a list of those, not {item!r}"
            )
    if garrote and elementwise:
        raise ValueError("garrote is short for penalty=Garrote(garrote); pass only one of them")
    if len(elementwise) > 1:
        raise ValueError(f"{elementwise[0]} and {elementwise[1]} each replace the l1 term; pass only one of them")
    return PenaltySum(elementwise[0] if elementwise else Garrote(garrote) if garrote else L1(), tuple(terms))
