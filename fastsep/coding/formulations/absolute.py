"""`loss="absolute"`."""

import numpy as np
from scipy import ndimage

from fastsep._types import Array
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank
from fastsep.coding.formulations.base import EncodeArguments, Lams, OuterLoopFormulation
from fastsep.coding.problem import CodingProblem
from fastsep.coding.robust_lowpass import subtract_robust_lowpass
from fastsep.coding.solvers.absolute_term import AbsoluteTerm
from fastsep.coding.solvers.base import Solver
from fastsep.coding.solvers.splitting import SplittingSolver
from fastsep.coding.target import Target

# A code enters when its atom's correlation with the residual's signs exceeds lam. For random signs, that correlation
# has a standard deviation of the atom's norm.
LAM_PER_NORM = 2.0


def compute_absolute_lam(bank: Bank, weights: Array | None) -> float:
    """The default lam of the absolute loss, for a stack with these weights. It does not depend on the pixels."""
    filters = bank.get_structure().to_dense(np.dtype(float)).reshape(len(bank), -1)
    sums = np.abs(filters).sum(axis=1)
    typical_sum = float(np.median(sums[sums > 0])) if sums.any() else 1.0
    # No code enters from the sum of the taps' magnitudes on, which for short filters is near their norm.
    lam = min(LAM_PER_NORM * bank.typical_norm, (bank.typical_norm + typical_sum) / 2)
    if weights is None:
        return lam
    peak = float(weights.max())
    local_squares = ndimage.uniform_filter((weights / peak) ** 2, (1, *bank.size))
    return lam * peak * float(local_squares[weights > 0].mean(dtype=float)) ** 0.5


class AbsoluteFormulation(OuterLoopFormulation):
    def prepare_target(self, request: EncodeArguments) -> Target:
        target = super().prepare_target(request._replace(smoothing_weight=None))
        return subtract_robust_lowpass(target, request.smoothing_weight, request.backend)

    def compute_default_lams(self, request: EncodeArguments, target: Target) -> Lams:
        return Lams(compute_absolute_lam(request.bank, target.weights))

    def create_solver(self, problem: CodingProblem, initial_codes: SparseCodes | None, scale: float) -> Solver:
        return SplittingSolver(AbsoluteTerm(problem, 1 / scale), problem, initial_codes, self._tol)
