"""The learning methods by name, with what each can take."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fastsep import _checks
from fastsep._loading import LoadingGuard
from fastsep.backends import DEVICES
from fastsep.banks.base import Bank
from fastsep.learning.data.stream import Stream
from fastsep.learning.data.training_set import TrainingSet, load_training_set
from fastsep.learning.methods.apg import ApgLearner
from fastsep.learning.methods.base import Learner
from fastsep.learning.methods.online import OnlineLearner
from fastsep.learning.methods.split import SplitLearner
from fastsep.learning.methods.unfused_apg import UnfusedApgLearner
from fastsep.learning.methods.working_set import WorkingSetLearner
from fastsep.learning.problem import LearningProblem
from fastsep.penalties.additive import Capability

# What a method may lack besides the capabilities of the penalties, in the words of a message.
ABSOLUTE_LOSS = 'loss="absolute"'
CHAIN_KIND = 'kind="chain"'
SPATIAL_L1_WEIGHTS = "an l1_weights that varies in space"
DEFAULT_MAX_ITER = 500

type Capabilities = frozenset[Capability | str]
type Requirements = dict[Capability | str, str]  # each with the option that needs it


class Method(NamedTuple):
    create_learner: Callable[[LearningProblem, Any, Bank], Learner]
    load_data: Callable[..., TrainingSet | Stream]
    default_tol: float  # smaller for the methods on dense maps, which gain less in an iteration
    capability_sets: tuple[Capabilities, ...]  # one of which must hold all requirements
    default_max_iter: int = DEFAULT_MAX_ITER
    devices: tuple[str, ...] = ("cpu",)

    def find_obstacles(self, requirements: Requirements) -> list[str]:
        """The fewest options without which it would work."""
        obstacles = (
            [text for needed, text in requirements.items() if needed not in capabilities]
            for capabilities in self.capability_sets
        )
        return min(obstacles, key=len)


def _create_working_set_learner(problem: LearningProblem, data: TrainingSet, bank: Bank) -> Learner:
    if problem.loss == "squared":
        return WorkingSetLearner(problem, data, bank)
    with LoadingGuard():  # SciPy's filters are slow to import
        from fastsep.learning.methods.absolute import AbsoluteLossLearner

    return AbsoluteLossLearner(problem, data, bank)


def _create_apg_learner(problem: LearningProblem, data: TrainingSet, bank: Bank) -> Learner:
    is_fused = problem.penalty.get_requirements().keys() <= _FUSED_APG
    return (ApgLearner if is_fused else UnfusedApgLearner)(problem, data, bank)


_COMMON: Capabilities = frozenset({Capability.ELEMENTWISE_PROX, Capability.RIDGE})
_ONLINE: Capabilities = _COMMON | {Capability.SMOOTHNESS, CHAIN_KIND}
_WORKING_SET: Capabilities = _ONLINE | {Capability.GROUP_NORM, SPATIAL_L1_WEIGHTS, ABSOLUTE_LOSS}
_FUSED_APG: Capabilities = _COMMON | {Capability.NO_DUAL, CHAIN_KIND, SPATIAL_L1_WEIGHTS}
_UNFUSED_APG: Capabilities = _WORKING_SET - {Capability.ELEMENTWISE_PROX, ABSOLUTE_LOSS} | {Capability.PROXIMAL_TERMS}
METHODS = {
    "working-set": Method(_create_working_set_learner, load_training_set, 2e-4, (_WORKING_SET,), devices=DEVICES),
    "apg": Method(_create_apg_learner, load_training_set, 5e-5, (_FUSED_APG, _UNFUSED_APG)),
    "split": Method(SplitLearner, load_training_set, 3e-5, (_COMMON | {SPATIAL_L1_WEIGHTS},)),
    "online": Method(OnlineLearner, Stream, 1e-4, (_ONLINE,), sys.maxsize),
}


def list_suitable_methods(name: str, requirements: Requirements, device: str) -> list[str]:
    """The names among which "auto" chooses, with the fastest first. It raises if the method `name` cannot work."""
    _checks.check_choice(name, "method", ("auto", *METHODS))
    capable_names = [other for other, method in METHODS.items() if not method.find_obstacles(requirements)]
    if not capable_names:
        raise ValueError(f"no method of learn takes {' together with '.join(dict.fromkeys(requirements.values()))}")
    if name not in ("auto", *capable_names):
        obstacle = METHODS[name].find_obstacles(requirements)[0]
        raise ValueError(f'{obstacle} does not work with method="{name}"; use method="{capable_names[0]}"')
    names = [other for other in capable_names if device in METHODS[other].devices]
    if not names:
        raise NotImplementedError(f'device="{device}" lacks method="{capable_names[0]}", which these options need')
    if name not in ("auto", *names):
        raise NotImplementedError(f'device="{device}" lacks method="{name}"; use method="{names[0]}"')
    return names
