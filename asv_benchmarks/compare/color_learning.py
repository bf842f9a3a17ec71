"""Learning colour filters, and the filter update alone, against SPORCO. Both sides get one thread, and CPU time."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import sporco.fft
from skimage.util import img_as_float32
from sporco.admm.ccmod import ConvCnstrMOD_IterSM
from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn
from sporco.pgm.ccmod import ConvCnstrMOD
from threadpoolctl import threadpool_limits

import fastsep as fs
from fastsep.io.images import find_images, read_image

from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row
from .inputs import apply_highpass, load_training_set
from .problems import measure_cpu_seconds

_IMAGE_COUNT = 5
_FILTER_COUNT = 32
_SIZE = 8
_LAM = 0.1
_LEARNER_OPTIONS = {"MaxMainIter": 200, "CBPDN": {"rho": 2.0}, "CCMOD": {"L": 280.0}}
# The best values on a 64x64 crop, times 1/2 and 1 of the ratio of the areas. Consensus ADMM was slower than both.
_UPDATE_SOLVERS = {
    ConvCnstrMOD_IterSM: [{"rho": rho, "AutoRho": {"Enabled": False}, "AuxVarObj": True} for rho in (24.0, 48.0)],
    ConvCnstrMOD: [{"L": 64.0}, {"L": 128.0}],
}
_MAX_UPDATE_ITERATIONS = 25


def measure_color_learning(data_directory: Path) -> Iterator[Row]:
    crops = []
    for path in find_images(data_directory / "kodak")[:_IMAGE_COUNT]:
        image = img_as_float32(read_image(path).pixels)
        top, left = (length // 2 - 128 for length in image.shape[:2])
        crops.append(apply_highpass(image[top : top + 256, left : left + 256]))
    images = np.stack(crops)
    problem = {"channel_axis": (0, 3), "workers": 1, **SPORCO_PROBLEM}

    def compute_score(bank: fs.Bank) -> float:
        return fs.encode(images, bank, _LAM, tol=0.01, **problem).objective

    initial_filters = np.random.default_rng(0).standard_normal((_SIZE, _SIZE, 3, _FILTER_COUNT), np.float32)
    options = ConvBPDNDictLearn.Options(_LEARNER_OPTIONS, dmethod="pgm")
    peer = ConvBPDNDictLearn(initial_filters, np.moveaxis(images, 0, -1).copy(), _LAM, options, dmethod="pgm")
    peer_seconds = measure_cpu_seconds(peer.solve)
    target = compute_score(fs.DenseBank.from_sporco(peer.getdict()))

    learn = partial(fs.learn, images, _FILTER_COUNT, (_SIZE, _SIZE), _LAM, kind="dense", multichannel=True, **problem)
    note = f"score {compute_score(learn().bank):.2f}"
    seconds = measure_cpu_seconds(learn, 3)
    yield create_speedup_row("learn in colour, all defaults", seconds, peer_seconds, note, f"score {target:.2f}")
    max_iter = next(count for count in range(4, 500, 2) if compute_score(learn(tol=0, max_iter=count).bank) <= target)
    seconds = measure_cpu_seconds(partial(learn, tol=0, max_iter=max_iter), 3)
    yield create_speedup_row("learn in colour to the peer's score", seconds, peer_seconds, f"{max_iter} iterations")


def measure_filter_update(data_directory: Path) -> Iterator[Row]:
    images = load_training_set(data_directory)[:_IMAGE_COUNT]
    bank = fs.pretrained(f"dense-{_SIZE}")
    codes = fs.encode(images, bank, _LAM, channel_axis=0, **SPORCO_PROBLEM).codes
    fit = partial(fs.fit_filters, images, codes, _SIZE, kind="dense", workers=1, **SPORCO_PROBLEM)
    result = fit()
    target = 1.001 * fit(tol=0, max_iter=200).objective
    max_iter = count_iterations(result.history.objective, target)
    seconds = measure_cpu_seconds(partial(fit, tol=0, max_iter=max_iter), 5)
    default_note = f"{max_iter} iterations; {measure_cpu_seconds(fit, 5) * 1e3:.0f} ms at the default `tol`"

    peer_maps = np.roll(codes.to_dense(), -(_SIZE // 2), (2, 3)).transpose(2, 3, 1, 0)[:, :, None].copy()

    def run_solver(solver_class: type, iteration_count: int, options: dict) -> Any:
        solver_options = solver_class.Options({"MaxMainIter": iteration_count, "RelStopTol": 0.0, **options})
        solver = solver_class(peer_maps, np.moveaxis(images, 0, -1), (*bank.size, len(bank)), solver_options, dimK=1)
        solver.solve()
        return solver

    for solver_class, candidates in _UPDATE_SOLVERS.items():
        runs = [
            (run_solver(solver_class, _MAX_UPDATE_ITERATIONS, options).getitstat().DFid, options)
            for options in candidates
        ]
        peer_count, options = min(
            (
                (count_iterations(objectives, target), options)
                for objectives, options in runs
                if min(objectives) < target
            ),
            key=itemgetter(0),
        )
        peer_seconds = measure_cpu_seconds(partial(run_solver, solver_class, peer_count, options | {"FastSolve": True}))
        job = f"`fit_filters`, against `{solver_class.__name__}`"
        yield create_speedup_row(job, seconds, peer_seconds, default_note, f"{peer_count} iterations")


def measure_rows(data_directory: Path) -> Iterator[Row]:
    sporco.fft.pyfftw_threads = 1
    with threadpool_limits(1):
        yield from measure_filter_update(data_directory)
        yield from measure_color_learning(data_directory)
