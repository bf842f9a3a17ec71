"""The dictionary learning problem."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from fastsep._types import Shape
from fastsep.backends.protocol import Backend
from fastsep.banks.base import Bank
from fastsep.learning.communicator import Communicator
from fastsep.learning.constraints.taps import TapConstraints
from fastsep.learning.constraints.unit_norm import Projection
from fastsep.penalties.penalty_sum import PenaltySum
from fastsep.penalties.regularizer import Regularizer

DEFAULT_BATCH_PIXELS = 300_000
DEFAULT_CG_TOL = 1e-3


class RandomStream(IntEnum):
    """The independent streams of random numbers. A checkpoint resumes only while these values stay."""

    INITIAL_FILTERS = 0
    RESEEDING = 1
    BATCH_ORDER = 2
    CHAIN_SUPPORTS = 3


@dataclass(frozen=True)
class LearningProblem:
    """Equations 2.2 and 3.1 of Quesada's thesis, over the images `b_i` of all ranks::

        minimise  sum_i 1/2 sum(w_i (sum_k d_k * u_ik - b_i)^2) + regularizer(u_i)

    over the codes `u` and over the filters `d` in the range of `project`. The images and `lam` are the
    caller's divided by `scale`. With a `channel_count`, each image is `(C, *spatial_shape)`.
    """

    size: Shape
    project: Projection
    regularizer: Regularizer
    boundary: str
    communicator: Communicator
    backend: Backend
    seed: int = 0
    cg_tol: float = DEFAULT_CG_TOL
    batch_pixels: int = DEFAULT_BATCH_PIXELS
    scale: float = 1.0
    loss: str = "squared"  # "absolute" replaces the data term by sum(w_i |sum_k d_k * u_ik - b_i|) / scale
    penalty: PenaltySum = field(default_factory=PenaltySum)  # the caller's, from which `regularizer` was created
    channel_count: int | None = None
    constraints: TapConstraints = field(default_factory=TapConstraints)  # which `project` enforces
    is_recording: bool = False  # whether the filters are waveforms, which are kept centred and distinct
    initial_bank: Bank | None = None  # found in the data, to replace the random filters

    @property
    def lam(self) -> float:
        return self.regularizer.lam

    @property
    def filter_shape(self) -> Shape:
        """Of one dense filter, with its channels."""
        return self.size if self.channel_count is None else (self.channel_count, *self.size)

    def create_rng(self, stream: RandomStream, *counters: int) -> np.random.Generator:
        """A generator that is the same on every rank and after every restart."""
        return np.random.default_rng([self.seed, stream, *counters])
