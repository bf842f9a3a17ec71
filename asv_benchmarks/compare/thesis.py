"""The solvers on dense maps against SPORCO, and separable approximation against TensorLy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import tensorly
from sporco import util
from tensorly.decomposition import parafac

import fastsep as fs

from .coding import SIGMA_LAM_PAIRS, create_sporco_solver, estimate_optimum, prepare_image, run_sporco_to_target
from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row, measure_seconds
from .inputs import apply_highpass, load_barbara, load_separable_bank, load_training_set


def _count_admm_iterations(bank: fs.Bank) -> Iterator[Row]:
    for sigma, lam in SIGMA_LAM_PAIRS:
        image = prepare_image(load_barbara(), sigma)
        target = 1.001 * estimate_optimum(image, bank, lam)
        history = fs.encode(image, bank, lam, solver="admm", tol=0, max_iter=150, **SPORCO_PROBLEM).history
        yield Row(
            f"`admm` iterations to 0.1%, noise {sigma}, lam {lam}",
            str(count_iterations(history.objective, target)),
            str(len(run_sporco_to_target(image, bank, lam, target).itstat)),
        )


def _measure_iterations(image: np.ndarray, bank: fs.Bank) -> Iterator[Row]:
    peer_seconds = measure_seconds(create_sporco_solver(image, bank, 0.1, MaxMainIter=40, FastSolve=True).solve) / 40
    for solver in "fista", "admm":
        encode = partial(fs.encode, image, bank, 0.1, solver=solver, tol=0, max_iter=100, **SPORCO_PROBLEM)
        seconds = measure_seconds(encode, 3) / 100
        yield create_speedup_row(f"one iteration of `{solver}`", seconds, peer_seconds, peer_note="SPORCO's ADMM")


def _compare_optima(image: np.ndarray, bank: fs.Bank) -> Row:
    crop = image[128:320, 256:448].copy()
    peer_solver = create_sporco_solver(crop, bank, 0.1, MaxMainIter=800)
    peer_solver.solve()
    encode = partial(fs.encode, crop, bank, 0.1, tol=1e-3, max_iter=5000, **SPORCO_PROBLEM)
    return Row(
        "optimum on a 192x192 crop: `working-set` / `fista` / `admm`",
        " / ".join(f"{encode(solver=solver).objective:.4f}" for solver in ("working-set", "fista", "admm")),
        f"{peer_solver.itstat[-1].ObjFun:.4f}",
    )


def _measure_approximation() -> Iterator[Row]:
    bank = fs.DenseBank.from_sporco(util.convdicts()["G:12x12x72"])
    filters = bank.to_dense()
    peer_job = partial(parafac, filters, 30, n_iter_max=500, tol=0, random_state=0)
    peer_error = np.linalg.norm(tensorly.cp_to_tensor(peer_job()) - filters) / np.linalg.norm(filters)
    for method in "auto", "svd", "nuclear":
        job = partial(fs.approximate, bank, 30, method=method, preserve_sum=False)
        error = job().error
        yield create_speedup_row(
            f"`approximate` 72 of 12x12 to rank 30, `{method}`",
            measure_seconds(job, 5),
            measure_seconds(peer_job, 5),
            f"error {error:.4f}",
            f"`parafac`, error {peer_error:.4f}",
        )


def _measure_mixed_bank(image: np.ndarray, data_directory: Path) -> Row:
    learned = fs.learn(load_training_set(data_directory), 72, 16, 0.1, kind="dense", **SPORCO_PROBLEM).bank
    mixed = fs.approximate(learned, 16, preserve_sum=False).bank
    encode = partial(fs.encode, image, lam=0.1, **SPORCO_PROBLEM)
    return create_speedup_row(
        "`encode` with a rank-16 `MixedBank` of 72 of 16x16",
        measure_seconds(partial(encode, mixed), 5),
        measure_seconds(partial(encode, fs.DenseBank(mixed.to_dense())), 5),
        peer_note="its `DenseBank`",
    )


def measure_rows(data_directory: Path) -> Iterator[Row]:
    bank = load_separable_bank("G:12x12x36")
    image = apply_highpass(load_barbara())
    yield from _count_admm_iterations(bank)
    yield from _measure_iterations(image, bank)
    yield _compare_optima(image, bank)
    yield from _measure_approximation()
    yield _measure_mixed_bank(image, data_directory)
