"""Coding to within 0.1% of the optimum, against SPORCO's ADMM."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sporco.admm.cbpdn import ConvBPDN

import fastsep as fs
from fastsep.io.images import read_grey

from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row, format_duration, measure_seconds
from .inputs import add_noise, apply_highpass, load_barbara, load_separable_bank

SIGMA_LAM_PAIRS = (0.2, 0.5), (0, 0.1), (0, 0.02)
_RHO_OPTIONS = [{}, *({"rho": rho, "AutoRho": {"Enabled": False}} for rho in (1.0, 2.0, 3.0, 5.0, 10.0, 20.0))]
_TUNING_CROP = np.s_[192:320, 192:320]


def prepare_image(clean: np.ndarray, sigma: float) -> np.ndarray:
    return apply_highpass(add_noise(clean, sigma, np.float64))


def bind_problem(image: np.ndarray, bank: fs.Bank, lam: float) -> Callable[..., fs.EncodeResult]:
    """`encode` of SPORCO's problem, with any channels on the last axis."""
    return partial(fs.encode, image, bank, lam, channel_axis=-1 if bank.n_channels else None, **SPORCO_PROBLEM)


def estimate_optimum(image: np.ndarray, bank: fs.Bank, lam: float) -> float:
    return bind_problem(image, bank, lam)(tol=0, max_iter=100).objective


def create_sporco_solver(image: np.ndarray, bank: fs.Bank, lam: float, **options: object) -> ConvBPDN:
    dictionary = fs.DenseBank(bank.to_dense(), multichannel=bool(bank.n_channels)).to_sporco()
    options = ConvBPDN.Options({"RelStopTol": 0, "AuxVarObj": True, "MaxMainIter": 150, **options})
    return ConvBPDN(dictionary, image, lam, options, dimK=0, dimN=bank.ndim)


def run_sporco_to_target(image: np.ndarray, bank: fs.Bank, lam: float, target: float, **options: object) -> ConvBPDN:
    """SPORCO's solver after the first iteration whose objective is below `target`."""

    def has_reached_target(solver: ConvBPDN) -> bool:
        return solver.itstat[-1].ObjFun < target

    solver = create_sporco_solver(image, bank, lam, Callback=has_reached_target, **options)
    solver.solve()
    return solver


def measure_sporco_seconds(image: np.ndarray, bank: fs.Bank, lam: float, target: float, options: dict) -> float:
    """The solve alone, without its set-up, FFT planning or objective."""
    iteration_count = len(run_sporco_to_target(image, bank, lam, target, **options).itstat)
    solver = create_sporco_solver(image, bank, lam, MaxMainIter=iteration_count, FastSolve=True, **options)
    return measure_seconds(solver.solve)


def tune_sporco_rho(crop: np.ndarray, bank: fs.Bank, lam: float) -> dict:
    """The options for the adaptive rho or for a fixed one, whichever is fastest on `crop`."""
    target = 1.001 * estimate_optimum(crop, bank, lam)
    return min(_RHO_OPTIONS, key=partial(measure_sporco_seconds, crop, bank, lam, target))


def plot_objectives(path: Path) -> None:
    """SPORCO's times here include its objective, and so are somewhat longer than the table's."""
    figure = Figure((11, 3.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    bank = load_separable_bank("G:12x12x36")
    for panel, (sigma, lam) in zip(panels, SIGMA_LAM_PAIRS, strict=True):
        image = prepare_image(load_barbara(), sigma)
        optimum = estimate_optimum(image, bank, lam)
        for solver, max_iter in ("working-set", 20), ("admm", 150):
            encode = partial(fs.encode, image, bank, lam, solver=solver, tol=0, max_iter=max_iter, **SPORCO_PROBLEM)
            encode()  # loads the kernels
            history = encode().history
            excess = history.objective / optimum - 1
            panel.loglog(history.seconds, excess, ".-", markersize=3, label=f"fastsep, {solver}")
        rho_options = tune_sporco_rho(image[_TUNING_CROP].copy(), bank, lam)
        statistics = run_sporco_to_target(image, bank, lam, 1.0007 * optimum, **rho_options).getitstat()
        excess = np.array(statistics.ObjFun) / optimum - 1
        panel.loglog(statistics.Time, excess, ".-", markersize=3, label="SPORCO, ADMM")
        panel.axhline(1e-3, color="0.6", linestyle=":")
        panel.set(title=f"noise {sigma}, lam {lam}", xlabel="seconds", ylim=(2e-4, 5))
    panels[0].set(ylabel="objective above the optimum")
    panels[0].legend(loc="upper left")
    figure.savefig(path, dpi=90)


def _compare_solvers(job: str, image: np.ndarray, bank: fs.Bank, lam: float) -> Row:
    encode = bind_problem(image, bank, lam)
    optimum = estimate_optimum(image, bank, lam)
    iteration_count = count_iterations(encode(tol=0, max_iter=50).history.objective, 1.001 * optimum)
    seconds = measure_seconds(partial(encode, tol=0, max_iter=iteration_count), 15)
    note = f"default tol: {format_duration(measure_seconds(encode, 7))} to {encode().objective / optimum - 1:.3%}"
    rho_options = tune_sporco_rho(image[_TUNING_CROP].copy(), bank, lam)
    peer_seconds = measure_sporco_seconds(image, bank, lam, 1.001 * optimum, rho_options)
    return create_speedup_row(job, seconds, peer_seconds, note, f"rho {rho_options.get('rho', 'adaptive')}")


def measure_rows(data_directory: Path) -> Iterator[Row]:
    barbara = load_barbara()
    goldhill = read_grey(data_directory / "thesis/goldhill.png")[:500, :560]
    cases = {
        "512x512, 36 of 12x12": (barbara, load_separable_bank("G:12x12x36")),
        "500x560, 32 of 8x8": (goldhill, load_separable_bank("G:8x8x32")),
    }
    for name, (clean, bank) in cases.items():
        for sigma, lam in SIGMA_LAM_PAIRS:
            yield _compare_solvers(f"{name}, noise {sigma}, lam {lam}", prepare_image(clean, sigma), bank, lam)
    seconds = measure_seconds(partial(fs.encode, barbara, fs.pretrained()), 9)
    yield Row("`encode(photo, pretrained())`, all defaults", format_duration(seconds))
