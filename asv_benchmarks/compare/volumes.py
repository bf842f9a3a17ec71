"""Coding a volume against SPORCO, and learning from signals against alphacsc."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from pathlib import Path
from unittest import mock

import joblib
import numpy as np

import fastsep as fs

from .coding import estimate_optimum, measure_sporco_seconds, tune_sporco_rho
from .common import SPORCO_PROBLEM, Row, count_iterations, create_speedup_row, measure_seconds, run_script
from .inputs import create_chirp_signals, create_volume

_ENCODE_SCRIPT = """
import numpy as np
import fastsep as fs

fs.encode(np.load("volume.npy"), fs.load("bank.npz"), {lam}, boundary="wrap", lowpass=None)
"""


def _measure_volume_coding() -> Row:
    learned = fs.learn([create_volume(64, seed=1)], 32, 8, **SPORCO_PROBLEM)
    volume = create_volume(128, seed=0)
    encode = partial(fs.encode, volume, learned.bank, learned.lam, tol=0, **SPORCO_PROBLEM)
    target = 1.001 * estimate_optimum(volume, learned.bank, learned.lam)
    iteration_count = count_iterations(encode(max_iter=30).history.objective, target)
    seconds = measure_seconds(partial(encode, max_iter=iteration_count), 5)
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/volume.npy", volume)
        learned.bank.save(f"{directory}/bank.npz")
        megabytes = run_script(_ENCODE_SCRIPT.format(lam=learned.lam), cwd=directory).peak_megabytes
    rho_options = tune_sporco_rho(create_volume(32, seed=2), learned.bank, learned.lam)
    return create_speedup_row(
        "code 128x128x128 to 0.1%, 32 of 8x8x8",
        seconds,
        measure_sporco_seconds(volume, learned.bank, learned.lam, target, rho_options),
        f"{megabytes} MB",
        f"SPORCO, rho {rho_options.get('rho', 'adaptive')}",
    )


class _ScalarIndexedColumn(np.ndarray):
    """An `(n, 1)` array whose integer index gives a scalar."""

    def __getitem__(self, index: object) -> object:
        return np.asarray(self)[index, 0] if isinstance(index, Integral) else np.asarray(self)[index]


@contextmanager
def patch_alphacsc() -> Iterator[None]:
    """Its fastest solver assigns a one-element array to a scalar, which NumPy refuses from 2.4 on."""
    from alphacsc.utils import coordinate_descent

    original_init_beta = coordinate_descent._init_beta

    def init_beta(*args: object, **kwargs: object) -> tuple:
        norms_index = 5
        norms = args[norms_index].view(_ScalarIndexedColumn)
        beta, steps, tol = original_init_beta(*args[:norms_index], norms, *args[norms_index + 1 :], **kwargs)
        return beta, np.asarray(steps), tol

    multiprocessing.set_start_method("fork", force=True)  # only forked workers inherit the patch
    with mock.patch.object(coordinate_descent, "_init_beta", init_beta), joblib.parallel_config("multiprocessing"):
        yield


def _measure_signal_learning(sample_count: int, peer_max_iter: int) -> Row:
    from alphacsc import learn_d_z_multi

    lam = 0.5
    signals = create_chirp_signals(20, sample_count // 20)
    signals /= signals.std()  # as alphacsc does, whose lam and objective are in these units
    peer_signals = signals[:, None].astype(float)
    peer_learn = partial(
        learn_d_z_multi,
        n_atoms=16,
        n_times_atom=64,
        reg=lam,
        rank1=False,
        solver_z="lgcd",
        solver_d="fista",
        D_init="chunk",
        lmbd_max="fixed",
        random_state=0,
        verbose=0,
    )
    with patch_alphacsc():
        peer_learn(peer_signals[..., :500].copy(), n_iter=2)  # compiles
        objectives, durations, *_ = peer_learn(peer_signals, n_iter=peer_max_iter, eps=1e-4, n_jobs=2)
    peer_seconds = sum(durations[: count_iterations(objectives, 1.001 * objectives[-1])])
    learn = partial(fs.learn, signals, 16, (64,), lam, lowpass=None)
    objective = learn().objective
    return create_speedup_row(
        f"learn 16 of 64 taps from {sample_count:,} samples, all defaults",
        measure_seconds(learn, 3),
        peer_seconds,
        f"to {objective:.0f}",
        f"alphacsc, to {objectives[-1]:.0f} in {len(objectives) // 2} of its iterations",
    )


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield _measure_volume_coding()
    yield _measure_signal_learning(30_000, peer_max_iter=30)
    yield _measure_signal_learning(1_000_000, peer_max_iter=1)  # thirty would take most of an hour
