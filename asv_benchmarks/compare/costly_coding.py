"""Coding with colour, dense and chain banks, and for dense codes, to within 0.1% of the optimum.

Both sides run on one thread, and are compared by CPU time.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from skimage.data import astronaut
from sporco.signal import tikhonov_filter
from sporco.util import convdicts

import fastsep as fs

from ..sweep.cases import CASES
from .coding import bind_problem, create_sporco_solver, run_sporco_to_target
from .common import Row, count_iterations, create_speedup_row, measure_cpu_seconds

_REFERENCE_ITERATIONS = 150
_MAX_PEER_ITERATIONS = 200
_SPORCO_RELAXATION = 1.8
_CROP = np.s_[202:298, 232:328]
_COLOR_CROP = np.s_[192:288, 192:288]


def _get_rho_options(rho: float | None) -> dict:
    return {} if rho is None else {"rho": rho, "AutoRho": {"Enabled": False}}


def _tune_rho(crop: np.ndarray, bank: fs.Bank, lam: float, rhos: tuple[float | None, ...]) -> tuple[int, float | None]:
    """SPORCO's fewest iterations, and the rho that gives them; None is its adaptive one."""
    target = 1.001 * bind_problem(crop, bank, lam)(tol=0, max_iter=_REFERENCE_ITERATIONS).objective
    run_peer = partial(run_sporco_to_target, crop, bank, lam, target, MaxMainIter=_MAX_PEER_ITERATIONS)
    counts = {rho: len(run_peer(**_get_rho_options(rho)).itstat) for rho in rhos}
    best_rho = min(counts, key=counts.get)
    return counts[best_rho], best_rho


@patch("sporco.fft.pyfftw_threads", 1)
def _measure_peer_iteration(image: np.ndarray, bank: fs.Bank, lam: float, rho: float | None) -> float:
    solver = create_sporco_solver(image, bank, lam, MaxMainIter=1, FastSolve=True, **_get_rho_options(rho))
    return measure_cpu_seconds(solver.solve, 10)


def _measure_fastsep(encode: partial) -> tuple[float, float]:
    """The seconds to the target, and that target."""
    objectives = encode(tol=0, max_iter=_REFERENCE_ITERATIONS).history.objective
    target = 1.001 * objectives[-1]
    timed_call = partial(encode, tol=0, max_iter=count_iterations(objectives, target), workers=1)
    return measure_cpu_seconds(timed_call, 4), target


def compare_color(image: np.ndarray, crop: np.ndarray, bank: fs.Bank, lam: float) -> Row:
    """Our ADMM counts SPORCO's iterations on the whole image: at a fixed rho, both have the same iterates."""
    encode = bind_problem(image, bank, lam)
    seconds, target = _measure_fastsep(encode)
    _, rho = _tune_rho(crop, bank, lam, (5.0, 7.0, 10.0))
    admm = encode(solver="admm", rho=rho, relaxation=_SPORCO_RELAXATION, tol=0, max_iter=_MAX_PEER_ITERATIONS)
    iteration_count = count_iterations(admm.history.objective, target)
    peer_seconds = iteration_count * _measure_peer_iteration(image, bank, lam, rho)
    job = f"{'x'.join(map(str, image.shape))}, `RGB:8x8x3x64`, lam {lam}"
    return create_speedup_row(job, seconds, peer_seconds, peer_note=f"{iteration_count} iterations at rho {rho}")


def compare_case(name: str) -> Row:
    """For a case of the sweep. SPORCO runs on a crop, and its time is scaled by the pixel count."""
    case = CASES[name]
    seconds, _ = _measure_fastsep(partial(fs.encode, case.stack[0], case.bank, case.lam))
    crop = case.subtract_lowpass(case.stack)[0][_CROP].copy()
    iteration_count, rho = _tune_rho(crop, case.bank, case.lam, (None, 2.0, 3.0, 5.0))
    crop_seconds = iteration_count * _measure_peer_iteration(crop, case.bank, case.lam, rho)
    peer_note = f"{iteration_count} iterations at rho {rho or 'adaptive'}"
    return create_speedup_row(name, seconds, crop_seconds * case.stack.size / crop.size, peer_note=peer_note)


def measure_rows(data_directory: Path) -> Iterator[Row]:
    image = tikhonov_filter(astronaut() / 255, 5, 16)[1].astype(np.float32)
    bank = fs.DenseBank.from_sporco(convdicts()["RGB:8x8x3x64"].astype(np.float32))
    yield compare_color(image, image[_COLOR_CROP].copy(), bank, 0.1)
    yield from map(compare_case, ("dense", "chain", "8 filters, lam x0.005"))
