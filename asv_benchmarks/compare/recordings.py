"""Recordings: planted atoms and their events, learning against alphacsc, and long filters. Times are one thread's."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import signal
from threadpoolctl import threadpool_limits

import fastsep as fs

from ..benchmarks.planted import PlantedRecording, create_large_recording, create_waveforms, plant_events
from .common import Row, count_iterations, create_speedup_row, format_duration, measure_cpu_seconds
from .volumes import patch_alphacsc

_MULTICHANNEL = {"channel_axis": 0, "multichannel": True}
_SEED_COUNT = 10
_MAX_TIMING_ERROR = 2  # samples
LARGE_LAM = 5.0  # for a recording of unit variance: about the default
# Its default inner tolerances gain 0.01% in an iteration, in twice the time.
ALPHACSC_OPTIONS = {
    "n_atoms": 20,
    "n_times_atom": 150,
    "reg": LARGE_LAM,
    "lmbd_max": "fixed",
    "rank1": True,
    "D_init": "chunk",
    "solver_z": "lgcd",
    "solver_z_kwargs": {"tol": 1e-2},
    "solver_d": "alternate_adaptive",
    "solver_d_kwargs": {"max_iter": 10},
    "random_state": 0,
    "verbose": 0,
}


class _Match(NamedTuple):
    correlation: float
    filter_index: int
    delay: int  # of the planted atom's origin after the learned filter's


def _match_atom(atom: np.ndarray, bank: fs.Bank) -> _Match:
    correlations = np.abs(signal.fftconvolve(bank.to_dense(), atom[None, :, ::-1], axes=2).sum(axis=1))
    filter_index, lag = np.unravel_index(correlations.argmax(), correlations.shape)
    return _Match(correlations[filter_index, lag], filter_index, lag - (atom.shape[1] - 1))


def _compute_f1_score(events: np.ndarray, planted: PlantedRecording, matches: list[_Match]) -> float:
    """Every event counts, whatever its amplitude, and is paired with at most one planted event."""
    true_count = 0
    for positions, match in zip(planted.positions, matches, strict=True):
        found = (events["axis_0"][events["filter"] == match.filter_index] + match.delay).tolist()
        for position in positions:
            if near := [time for time in found if abs(time - position) <= _MAX_TIMING_ERROR]:
                found.remove(near[0])
                true_count += 1
    return 2 * true_count / (len(events) + sum(map(len, planted.positions)))


def measure_recovery(noise: float) -> Row:
    correlations = []
    f1_scores = []
    for seed in range(_SEED_COUNT):
        planted = plant_events(create_waveforms(80), 12, 20_000, rate=0.002, noise=noise, drift=1, seed=seed)
        result = fs.learn(planted.values, 3, 80, **_MULTICHANNEL)
        matches = [_match_atom(atom, result.bank) for atom in planted.bank.to_dense()]
        correlations.append(min(match.correlation for match in matches))
        events = result.encode(planted.values, channel_axis=0).codes.find_events()
        f1_scores.append(_compute_f1_score(events, planted, matches))
    return Row(
        f"3 atoms of 80 taps in 12 drifting channels, noise {noise}",
        f"{np.count_nonzero(np.array(correlations) >= 0.97)} of {_SEED_COUNT} seeds at 0.97, "
        f"least {min(correlations):.3f}; mean F1 {np.mean(f1_scores):.3f}, least {min(f1_scores):.3f}",
    )


def measure_large_learning(length: int, peer_seconds: float, peer_objective: float) -> Row:
    """The whole call, to the first iteration that is below the peer's objective."""
    recording = create_large_recording(length).values
    learn = partial(fs.learn, recording, 20, 150, LARGE_LAM, lowpass=None, positive=True, workers=1, **_MULTICHANNEL)
    result = learn()
    iteration_count = count_iterations(result.history.objective, peer_objective)
    return create_speedup_row(
        f"learn 20 rank-1 atoms of 150 taps from 200 x {length:,}, to the peer's objective",
        measure_cpu_seconds(partial(learn, tol=0, max_iter=iteration_count), 2),
        peer_seconds,
        f"and {format_duration(measure_cpu_seconds(learn))} to {result.objective:.0f}",
        f"alphacsc, to {peer_objective:.0f}",
    )


def _compare_with_alphacsc(length: int, peer_max_iter: int) -> Row:
    from alphacsc import learn_d_z_multi

    recording = create_large_recording(length).values[None].astype(float)
    objectives = []

    def run_peer() -> None:
        objectives.extend(learn_d_z_multi(recording, n_iter=peer_max_iter, eps=1e-4, **ALPHACSC_OPTIONS)[0])

    with patch_alphacsc(), threadpool_limits(1):
        learn_d_z_multi(recording[:, :5, :600].copy(), n_iter=1, **ALPHACSC_OPTIONS)  # compiles
        peer_seconds = measure_cpu_seconds(run_peer)
    return measure_large_learning(length, peer_seconds, objectives[-1])


def measure_large_defaults() -> Row:
    planted = create_large_recording(100_000)
    learn = partial(fs.learn, planted.values, 20, 150, workers=1, **_MULTICHANNEL)
    seconds = measure_cpu_seconds(learn, 2)
    tracemalloc.start()
    bank = learn().bank
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    correlation = min(_match_atom(atom, bank).correlation for atom in planted.bank.to_dense())
    memory = f"{peak_bytes / planted.values.nbytes:.2f} times the data"
    return Row(
        "the same with all defaults", f"{format_duration(seconds)}, {memory}, least correlation {correlation:.3f}"
    )


def measure_long_convolution() -> Row:
    rng = np.random.default_rng(0)
    values = rng.standard_normal(1_000_000, np.float32)
    filters = rng.standard_normal((6, 3000), np.float32)
    jobs = (
        partial(fs.DenseBank(filters).convolve, values, "constant", workers=1),
        partial(signal.oaconvolve, values[None], filters, axes=1),
        lambda: [signal.oaconvolve(values, taps, "same") for taps in filters],
    )
    seconds, *peer_seconds = (measure_cpu_seconds(job, 5) for job in jobs)
    return create_speedup_row(
        "convolve 1,000,000 samples with 6 filters of 3,000 taps", seconds, min(peer_seconds), peer_note="`oaconvolve`"
    )


def measure_long_coding(tap_count: int) -> Row:
    planted = plant_events(create_waveforms(tap_count), 1, 1_000_000, rate=0.1 / tap_count, noise=0.02, drift=0, seed=0)
    bank = fs.DenseBank(planted.bank.to_dense()[:, 0])
    encode = partial(fs.encode, planted.values[0], bank, workers=1)
    code_count = encode().codes.nnz
    seconds = measure_cpu_seconds(encode, 3)
    nanoseconds = 1e9 * seconds / code_count / tap_count
    return Row(
        f"encode 1,000,000 samples, 3 filters of {tap_count:,} taps",
        f"{format_duration(seconds)}, {code_count:,} codes, {nanoseconds:.0f} ns a code and tap",
    )


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield from map(measure_recovery, (0.02, 0.05, 0.1, 0.2))
    yield _compare_with_alphacsc(100_000, peer_max_iter=10)
    yield measure_large_defaults()
    yield measure_long_convolution()
    yield from map(measure_long_coding, (30, 300, 3000))
