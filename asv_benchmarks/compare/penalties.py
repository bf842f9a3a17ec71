"""Coding with each added penalty to within 0.1% of the optimum, against SPORCO's class for it.

Both sides run on one thread, and are compared by CPU time.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from skimage.data import astronaut
from sporco.admm import cbpdn
from sporco.util import convdicts

import fastsep as fs

from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row, format_duration, measure_cpu_seconds
from .inputs import apply_highpass, load_barbara, load_separable_bank

_RHO_OPTIONS = [{}, *({"rho": rho, "AutoRho": {"Enabled": False}} for rho in (3.0, 1.0, 0.5, 0.3, 2.0, 5.0, 10.0))]
_TUNING_CROP = np.s_[192:320, 192:320]
_MAX_PEER_ITERATIONS = 400
_TIMED_PEER_ITERATIONS = 4


class Job(NamedTuple):
    name: str
    image: np.ndarray
    bank: fs.Bank
    lam: float
    penalty: object
    peer_class: type
    l1_weights: np.ndarray | None = None
    reference_iterations: int = 40  # after which the objective counts as the optimum

    def encode(self, **options: object) -> fs.EncodeResult:
        options = {"channel_axis": -1 if self.image.ndim == 3 else None, "workers": 1, **SPORCO_PROBLEM, **options}
        return fs.encode(self.image, self.bank, self.lam, penalty=self.penalty, l1_weights=self.l1_weights, **options)

    def compute_target(self) -> float:
        return 1.001 * self.encode(tol=0, max_iter=self.reference_iterations).objective

    def create_peer(self, **options: object) -> cbpdn.ConvBPDN:
        mu = self.penalty.mu
        if self.l1_weights is not None:
            options["L1Weight"] = self.l1_weights.reshape(1, 1, 1, 1, -1)
        if np.ndim(mu):
            options["GradWeight"] = np.array(mu)
            mu = 1.0
        options = self.peer_class.Options({"RelStopTol": 0, "AuxVarObj": True, "HighMemSolve": True, **options})
        return self.peer_class(
            fs.DenseBank(self.bank.to_dense()).to_sporco(), self.image, self.lam, mu, options, dimK=0
        )

    def count_peer_iterations(self, target: float, options: dict, max_iterations: int) -> int:
        def has_reached_target(solver: cbpdn.ConvBPDN) -> bool:
            return solver.itstat[-1].ObjFun < target

        solver = self.create_peer(Callback=has_reached_target, MaxMainIter=max_iterations, **options)
        solver.solve()
        return len(solver.itstat)


def measure_fastsep(job: Job, target: float) -> tuple[float, str]:
    """The seconds to the target, and a note on the default tolerance."""
    iteration_count = count_iterations(
        job.encode(tol=0, max_iter=job.reference_iterations // 2).history.objective, target
    )
    seconds = measure_cpu_seconds(partial(job.encode, tol=0, max_iter=iteration_count), 5)
    excess = 1.001 * job.encode().objective / target - 1
    return seconds, f"default tol: {format_duration(measure_cpu_seconds(job.encode, 3))} to {excess:.3%}"


@patch("sporco.fft.pyfftw_threads", 1)
def measure_peer(job: Job, target: float) -> tuple[float, str]:
    """The iterations that the whole image needs at the best rho of a crop, times the cost of one."""
    crop = job._replace(image=job.image[_TUNING_CROP].copy())
    crop_target = crop.compute_target()
    options = {}
    min_count = _MAX_PEER_ITERATIONS
    for candidate in _RHO_OPTIONS:
        if (count := crop.count_peer_iterations(crop_target, candidate, min_count)) < min_count:
            min_count = count
            options = candidate
    iteration_count = job.count_peer_iterations(target, options, _MAX_PEER_ITERATIONS)
    solver = job.create_peer(MaxMainIter=_TIMED_PEER_ITERATIONS, FastSolve=True, **options)
    seconds = measure_cpu_seconds(solver.solve, 2) / _TIMED_PEER_ITERATIONS * iteration_count
    return seconds, f"{iteration_count} iterations at rho {options.get('rho', 'adaptive')}"


def create_jobs() -> list[Job]:
    photo = load_barbara()
    detail = apply_highpass(photo)
    color_detail = apply_highpass(astronaut() / 255)
    bank = load_separable_bank("G:12x12x36")
    dense_bank = fs.DenseBank.from_sporco(convdicts()["G:12x12x36"].astype(np.float32))
    is_impulse = np.eye(1 + len(bank), dtype=np.float32)[0]
    impulse_factor = np.eye(12, dtype=np.float32)[6:7]
    impulse_bank = fs.SeparableBank(*(np.concatenate([impulse_factor, factor]) for factor in bank.factors))
    elastic_net = fs.penalties.ElasticNet(0.1)
    joint = fs.penalties.Joint(0.1)
    return [
        Job("`ElasticNet(0.1)`, lam 0.1", detail, bank, 0.1, elastic_net, cbpdn.ConvElasticNet),
        Job("the same with the dense filters", detail, dense_bank, 0.1, elastic_net, cbpdn.ConvElasticNet),
        Job("`Joint(0.1)`, lam 0.05, RGB", color_detail, bank, 0.05, joint, cbpdn.ConvBPDNJoint),
        Job("`SmoothMaps(0.1)`, lam 0.1", detail, bank, 0.1, fs.penalties.SmoothMaps(0.1), cbpdn.ConvBPDNGradReg),
        Job(
            "`SmoothMaps(0.5)` on a free impulse filter, lam 0.01, 256x256 with its low frequencies",
            photo[128:384, 128:384].astype(np.float32),
            impulse_bank,
            0.01,
            fs.penalties.SmoothMaps(0.5 * is_impulse),
            cbpdn.ConvBPDNGradReg,
            l1_weights=1 - is_impulse,
            reference_iterations=200,
        ),
    ]


def compare_job(job: Job) -> Row:
    target = job.compute_target()
    seconds, note = measure_fastsep(job, target)
    peer_seconds, peer_note = measure_peer(job, target)
    return create_speedup_row(job.name, seconds, peer_seconds, note, peer_note)


def measure_rows(data_directory: Path) -> Iterator[Row]:
    return map(compare_job, create_jobs())
