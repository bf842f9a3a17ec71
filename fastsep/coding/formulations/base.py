"""The penalised squared loss, which the other formulations modify."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ImageAxes
from fastsep._types import Array, Shape
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import Backend, SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.codes import Codes
from fastsep.coding.default_lam import compute_channel_lams, compute_robust_moments
from fastsep.coding.problem import CodingProblem
from fastsep.coding.recordings.detection_lam import compute_target_lam
from fastsep.coding.recordings.merging import MergingSolver, may_merge_codes
from fastsep.coding.solvers.base import Solver
from fastsep.coding.solvers.selection import SolverFactory, create_certified_solver
from fastsep.coding.target import Target, has_waveforms, prepare_target


class EncodeArguments(NamedTuple):
    """The checked arguments of one call of `encode`."""

    image: Array
    axes: ImageAxes
    dtype: np.dtype
    bank: Bank
    boundary: str
    smoothing_weight: float | None
    weights: ArrayLike | None
    backend: Backend
    uses_baseline: bool = False


class Lams(NamedTuple):
    """In the caller's units."""

    typical: float
    per_image: Array | None = None  # one for each set of maps, if they differ

    def get_gains(self, axes: ImageAxes) -> Array:
        """For each set of maps, the factor that brings its image to the typical scale."""
        return np.ones(axes.maps.image_count) if self.per_image is None else self.typical / self.per_image

    def raise_typical(self, minimum: float) -> Lams:
        """All values times the factor that makes `typical` at least `minimum`."""
        factor = max(minimum / self.typical, 1.0)
        return Lams(factor * self.typical, None if self.per_image is None else factor * self.per_image)


class Solution(NamedTuple):
    """In the caller's units and axes."""

    codes: Codes
    low: Any
    lams: Lams
    certificate: Certificate


def convert_moments_to_lams(sums: Array, axes: ImageAxes, unit: float) -> Lams:
    """The default lams, times `unit`, from the rows of sums of `default_lam`."""
    lam, image_lams = compute_channel_lams(sums.reshape(axes.maps.image_count, -1, 3).sum(axis=1))
    return Lams(lam * unit, None if image_lams is None else image_lams * unit)


class Formulation:
    """`1/2 sum(weights * r^2) + regularizer(u)`. An object serves one call, which uses its methods in this order."""

    def __init__(self, create_solver: SolverFactory, tol: float, max_iter: int) -> None:
        self._create_solver = create_solver
        self._tol = tol
        self._max_iter = max_iter

    def check_inputs(self, image: Array, l1_weights: ArrayLike | None, backend: Backend) -> Shape:
        """Refuse what cannot work, and return the shape of the image that the codes describe."""
        return image.shape

    def prepare_target(self, request: EncodeArguments) -> Target:
        return prepare_target(
            request.image,
            request.axes.image,
            request.dtype,
            request.smoothing_weight,
            request.weights,
            "image",
            request.backend,
            normalize=True,
            baseline_channel_count=(request.bank.n_channels or 1) if request.uses_baseline else None,
        )

    def compute_default_lams(self, request: EncodeArguments, target: Target) -> Lams:
        sums = compute_robust_moments(target, request.backend).sums
        lams = convert_moments_to_lams(sums, request.axes, request.bank.typical_norm * target.scale)
        if has_waveforms(request.bank.size):
            lams = lams.raise_typical(compute_target_lam(target, request.bank, lams.get_gains(request.axes)))
        return lams

    def create_solver(self, problem: CodingProblem, initial_codes: SparseCodes | None, scale: float) -> Solver:
        """The images and lam of `problem` are the caller's over `scale`, and its objective is over `scale^2`."""
        merges_codes = initial_codes is None and may_merge_codes(problem, self._tol)
        problem = problem.remove_singleton_axes()
        solver = create_certified_solver(self._create_solver, problem, initial_codes, self._tol, self._max_iter)
        return MergingSolver(solver, problem, self._tol) if merges_codes else solver

    def get_final_lams(self, initial_lams: Lams) -> Lams:
        return initial_lams

    def apply_operator(self, image: Array) -> Array:
        """The measurements of an image, in the caller's units."""
        return image


class OuterLoopFormulation(Formulation):
    """One that is solved by a loop around the working set."""

    def __init__(self, name: str, tol: float) -> None:
        self._name = name
        self._tol = tol

    def check_inputs(self, image: Array, l1_weights: ArrayLike | None, backend: Backend) -> Shape:
        if backend.name != "cpu":
            raise ValueError(f'{self._name} does not work with device="{backend.name}"; use the CPU')
        if l1_weights is not None and not _checks.as_non_negative_array(l1_weights, "l1_weights").all():
            raise ValueError(f"{self._name} does not work with l1_weights of zero; use small positive weights")
        return image.shape
