"""What `encode` needs of a solver, and the loop that runs one."""

import math
from itertools import count
from typing import Protocol

from fastsep._monitor import Monitor
from fastsep.backends.common.duality_gap import Certificate
from fastsep.backends.protocol import SparseCodes

MIN_COLD_ITERATIONS = 3  # where few codes are non-zero, none at all may be within a loose tolerance


class Solver(Protocol):
    def compute_certificate(self, is_final: bool) -> Certificate:
        """Measure the current codes. If `is_final`, no iteration follows, and a looser gap will do."""

    def run_iteration(self, min_gap: float) -> None:
        """Improve the codes of the images whose gap is at least `min_gap`."""

    def get_codes(self) -> SparseCodes: ...


def restore_objective(certificate: Certificate, scale: float) -> Certificate:
    """In the original units of images that were divided by `scale`."""
    objective = certificate.objective * scale * scale
    if not math.isfinite(objective):
        raise ValueError("the objective overflows: the magnitude of lam, the weights, init or the filters is extreme")
    return Certificate(objective, certificate.gap, certificate.is_premature)


def run_solver(solver: Solver, monitor: Monitor, min_iterations: int, scale: float) -> Certificate:
    """Iterate until the monitor says stop, and at least `min_iterations` times unless the codes are exact.

    The solver's images were divided by `scale`; the objective is reported in their original units.
    """
    for n_iter in count():
        certificate = solver.compute_certificate(is_final=n_iter == monitor.max_iter and not monitor.tol)
        certificate = restore_objective(certificate, scale)
        is_below_minimum = n_iter < min_iterations and certificate.gap > 0
        must_continue = is_below_minimum or certificate.is_premature
        if monitor.should_stop(n_iter, certificate.objective, certificate.gap, must_continue):
            break
        solver.run_iteration(0.0 if is_below_minimum else monitor.tol)
    return certificate
