"""The constrained forms and the absolute loss to within 0.1% of the optimum, against SPORCO's classes.

Both sides run on one thread and are compared by CPU time. SPORCO's rho and iteration count are found on a crop.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import sporco.fft
from sporco.admm import cbpdn

import fastsep as fs

from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row, format_duration, measure_cpu_seconds
from .inputs import apply_highpass, load_barbara, load_separable_bank

_CROP = np.s_[192:320, 192:320]
_EQUIVALENT_LAM = 0.1  # the limits of the constraints are the norms of the solution at this lam
_ABSOLUTE_LAM = 2.0
_IMPULSE_FRACTION = 0.1
_MAX_PEER_ITERATIONS = 1000
_TIMED_PEER_ITERATIONS = 5


class Job(NamedTuple):
    image: np.ndarray
    options: dict  # of `encode`
    peer_class: type
    peer_arguments: tuple
    compute_objective: Callable[[float, np.ndarray], float]  # from the l1 norm and the synthesis of SPORCO's codes


def create_residual_job(clean: np.ndarray, bank: fs.Bank) -> Job:
    image = apply_highpass(clean)
    solution = fs.encode(image, bank, _EQUIVALENT_LAM, tol=0.01, **SPORCO_PROBLEM)
    limit = float(np.linalg.norm(solution.reconstruct() - image))

    def compute_objective(l1_norm: float, synthesis: np.ndarray) -> float:
        """SPORCO's iterates are infeasible, so they are scaled onto the constraint as fastsep's are."""
        coefficients = np.sum(synthesis**2), -2 * np.sum(synthesis * image), np.sum(image.astype(float) ** 2) - limit**2
        return min((l1_norm * root.real for root in np.roots(coefficients) if root.imag == 0), default=np.inf)

    return Job(image, {"max_residual": limit}, cbpdn.ConvMinL1InL2Ball, (limit,), compute_objective)


def create_l1_job(clean: np.ndarray, bank: fs.Bank) -> Job:
    image = apply_highpass(clean)
    solution = fs.encode(image, bank, _EQUIVALENT_LAM, tol=0.01, **SPORCO_PROBLEM)
    limit = float(np.abs(solution.codes.values).sum(dtype=float))

    def compute_objective(l1_norm: float, synthesis: np.ndarray) -> float:
        return np.sum((synthesis - image) ** 2) / 2

    return Job(image, {"max_l1": limit}, cbpdn.ConvBPDNProjL1, (limit,), compute_objective)


def create_absolute_job(clean: np.ndarray, bank: fs.Bank) -> Job:
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(clean.shape) < _IMPULSE_FRACTION, rng.integers(2, size=clean.shape), clean)
    noisy = noisy.astype(np.float32)
    image = noisy - fs.encode(noisy, bank, loss="absolute", tol=0, max_iter=0).low

    def compute_objective(l1_norm: float, synthesis: np.ndarray) -> float:
        return np.abs(synthesis - image).sum() + _ABSOLUTE_LAM * l1_norm

    options = {"loss": "absolute", "lam": _ABSOLUTE_LAM}
    return Job(image, options, cbpdn.ConvL1L1Grd, (_ABSOLUTE_LAM, 0.0), compute_objective)


# Each with the values of rho to try, the most promising first; None is SPORCO's adaptive rho.
JOBS = {
    "`max_residual`": (create_residual_job, (50.0, 100.0, 20.0, 200.0, 10.0, None)),
    "`max_l1`": (create_l1_job, (5.0, 3.0, 10.0, 2.0, 20.0, None)),
    '`loss="absolute"`': (create_absolute_job, (200.0, 400.0, 800.0, 100.0, None)),
}


def create_peer(job: Job, bank: fs.Bank, rho: float | None, **options: object) -> cbpdn.GenericConvBPDN:
    rho_options = {"AutoRho": {"Enabled": True}} if rho is None else {"rho": rho, "AutoRho": {"Enabled": False}}
    options = job.peer_class.Options({"RelStopTol": 0, "FastSolve": True, **rho_options, **options})
    return job.peer_class(
        fs.DenseBank(bank.to_dense()).to_sporco(), job.image, *job.peer_arguments, opt=options, dimK=0
    )


def count_peer_iterations(job: Job, bank: fs.Bank, rho: float | None, target: float, max_iter: int) -> int:
    """Until the objective of its sparse variable is below `target`, or `max_iter`."""
    objectives = []

    def has_reached_target(peer: cbpdn.GenericConvBPDN) -> bool:
        maps = peer.getcoef()
        synthesis = peer.reconstruct(maps).squeeze().astype(float)
        objectives.append(job.compute_objective(np.abs(maps).sum(dtype=float), synthesis))
        return objectives[-1] < target

    create_peer(job, bank, rho, MaxMainIter=max_iter, Callback=has_reached_target).solve()
    return len(objectives)


def find_target(job: Job, bank: fs.Bank) -> tuple[float, int]:
    """The objective 0.1% above the optimum, and the iterations after which fastsep has feasible codes below it."""
    history = fs.encode(job.image, bank, tol=0.001, **job.options, **SPORCO_PROBLEM).history
    objectives = np.where(np.isfinite(history.gap), history.objective, np.inf)
    return 1.001 * objectives.min(), count_iterations(objectives, 1.001 * objectives.min())


def compare_job(name: str) -> Row:
    sporco.fft.pyfftw_threads = 1
    create_job, rhos = JOBS[name]
    bank = load_separable_bank("G:12x12x36")
    crop_job = create_job(load_barbara()[_CROP], bank)
    crop_target, crop_iteration_count = find_target(crop_job, bank)
    peer_counts = {}
    for rho in rhos:
        max_iter = min(peer_counts.values(), default=_MAX_PEER_ITERATIONS) + 1
        peer_counts[rho] = count_peer_iterations(crop_job, bank, rho, crop_target, max_iter)
    best_rho = min(peer_counts, key=peer_counts.get)

    job = create_job(load_barbara(), bank)
    peer = create_peer(job, bank, best_rho, MaxMainIter=_TIMED_PEER_ITERATIONS)
    peer_seconds = measure_cpu_seconds(peer.solve, 2) / _TIMED_PEER_ITERATIONS * peer_counts[best_rho]
    target, iteration_count = find_target(job, bank)
    encode = partial(fs.encode, job.image, bank, workers=1, **job.options, **SPORCO_PROBLEM)
    seconds = measure_cpu_seconds(partial(encode, tol=0, max_iter=iteration_count), 3)
    note = (
        f"{iteration_count} iterations ({crop_iteration_count} on the crop); default tol: "
        f"{format_duration(measure_cpu_seconds(encode, 3))} to {1.001 * encode().objective / target - 1:.2%}"
    )
    peer_note = f"{peer_counts[best_rho]} iterations at rho {best_rho or 'adaptive'}"
    return create_speedup_row(name, seconds, peer_seconds, note, peer_note)


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield from map(compare_job, JOBS)
