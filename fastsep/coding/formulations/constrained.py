"""`max_residual` and `max_l1`."""

from collections.abc import Callable

import numpy as np

from fastsep import _checks
from fastsep.backends.protocol import SparseCodes
from fastsep.coding.constraints import Constraint
from fastsep.coding.default_lam import compute_default_lam, compute_moments
from fastsep.coding.formulations.base import EncodeArguments, Lams, OuterLoopFormulation
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.base import Solver
from fastsep.coding.solvers.constrained import ConstrainedSolver
from fastsep.coding.target import Target

_MAX_LIMIT = 1e100  # for a normalised image, where such a constraint is inactive; the square does not overflow


class ConstrainedFormulation(OuterLoopFormulation):
    def __init__(self, name: str, create_constraint: Callable[[float], Constraint], limit: float, tol: float) -> None:
        super().__init__(name, tol)
        self._create_constraint = create_constraint
        self._limit = _checks.check_number(limit, name)

    def compute_default_lams(self, request: EncodeArguments, target: Target) -> Lams:
        """Only the threshold of the first scan."""
        lam = compute_default_lam(compute_moments(target, request.backend))
        return Lams(lam * request.bank.typical_norm * target.scale)

    def create_solver(self, problem: CodingProblem, initial_codes: SparseCodes | None, scale: float) -> Solver:
        constraint = self._create_constraint(min(self._limit / scale, _MAX_LIMIT))
        self._scale = scale
        self._solver = ConstrainedSolver(constraint, scale, problem, initial_codes, self._tol)
        return self._solver

    def get_final_lams(self, initial_lams: Lams) -> Lams:
        lams = self._solver.lams * self._scale
        return Lams(float(np.median(lams)), lams if len(lams) > 1 else None)
