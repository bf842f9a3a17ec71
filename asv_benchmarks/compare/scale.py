"""Huge images, streamed training sets, threads and MPI ranks."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastsep as fs

from . import limits
from .common import SPORCO_PROBLEM, Row, create_speedup_row, format_duration, measure_seconds, run_script, score_bank
from .inputs import add_noise, apply_highpass, load_barbara, load_kodak_images, load_training_set

_CROP_COUNT = 2000

_DENOISE_SCRIPT = """
import numpy as np
import fastsep as fs

fs.denoise(np.tile(np.load("noisy.npy"), (16, 16)))
"""
_ONLINE_SCRIPT = """
import time
import fastsep as fs

start = time.perf_counter()
result = fs.learn("crops", 36, 12, 0.1, method="online", boundary="wrap", lowpass=None)
result.bank.save("online.npz")
print(time.perf_counter() - start, result.n_iter)
"""


class _MpiMeasurement(NamedTuple):
    seconds: float
    bytes_per_iteration: float
    reductions_per_iteration: float


def _measure_large_images(directory: Path, noisy: np.ndarray) -> Iterator[Row]:
    np.save(directory / "noisy.npy", noisy)
    megabytes = run_script(_DENOISE_SCRIPT, cwd=directory).peak_megabytes
    yield Row("`denoise` 8192x8192, peak memory of the process", f"{megabytes} MB")
    jobs = {"denoise": (fs.denoise, noisy), "encode": (partial(fs.encode, bank=fs.pretrained()), load_barbara())}
    for name, (function, image) in jobs.items():
        extrapolated_seconds = 256 * measure_seconds(partial(function, image), 15)
        seconds = measure_seconds(partial(function, np.tile(image, (16, 16))))
        yield Row(
            f"`{name}` 8192x8192; the peer is 256 times 512x512",
            format_duration(seconds),
            format_duration(extrapolated_seconds),
            f"{seconds / extrapolated_seconds:.2f}x the time",
        )


def _measure_online_learning(directory: Path, data_directory: Path, images: np.ndarray) -> Row:
    photographs = [apply_highpass(image) for image in load_kodak_images(data_directory)]
    rng = np.random.default_rng(0)
    (directory / "crops").mkdir()
    for index in range(_CROP_COUNT):
        photograph = photographs[index % len(photographs)]
        top, left = rng.integers(np.subtract(photograph.shape, 255))
        np.save(directory / f"crops/{index}.npy", photograph[top : top + 256, left : left + 256])
    (seconds, batch_count), megabytes = run_script(_ONLINE_SCRIPT, cwd=directory)
    batch_score = score_bank(fs.learn(images, 36, 12, 0.1, **SPORCO_PROBLEM).bank, images)
    online_score = score_bank(fs.load(directory / "online.npz"), images)
    return Row(
        f"`online` on {_CROP_COUNT:,} files of 256x256; the peer is the batch learner",
        f"{format_duration(seconds)}, {batch_count:.0f} batches, {megabytes} MB, score {online_score:.1f}",
        f"score {batch_score:.1f}",
        f"{online_score / batch_score - 1:+.2%}",
    )


def _measure_threads(noisy: np.ndarray, images: np.ndarray) -> Iterator[Row]:
    patches = images.reshape(-1, 8, 32, 8, 32).swapaxes(2, 3).reshape(-1, 32, 32)[:1000]
    bank = fs.pretrained()
    barbara = load_barbara()
    jobs = {
        "`encode` 512x512": (partial(fs.encode, barbara, bank), 15),
        "`encode` 2048x2048": (partial(fs.encode, np.tile(barbara, (4, 4)), bank), 3),
        "`encode` 1,000 of 32x32": (partial(fs.encode, patches, bank, channel_axis=0), 5),
        "`denoise` 512x512": (partial(fs.denoise, noisy, 0.1), 15),
        "`denoise` 4096x4096": (partial(fs.denoise, np.tile(noisy, (8, 8)), 0.1), 1),
        "`denoise` 1,000 of 32x32": (partial(fs.denoise, patches, 0.1, channel_axis=0), 3),
        "`learn`, 30 iterations": (partial(fs.learn, images, 36, 12, 0.1, tol=0, max_iter=30, **SPORCO_PROBLEM), 5),
    }
    for name, (job, repeat_count) in jobs.items():
        parallel_seconds = measure_seconds(partial(job, workers=2), repeat_count)
        serial_seconds = measure_seconds(partial(job, workers=1), repeat_count)
        yield create_speedup_row(f"2 threads against 1: {name}", parallel_seconds, serial_seconds)
    learn = partial(fs.learn, images, 36, 12, 0.1, **SPORCO_PROBLEM)
    for name, (job, repeat_count) in ("`learn`", (learn, 3)), ("`encode` 512x512", jobs["`encode` 512x512"]):
        total_seconds, serial_seconds = limits.measure_python_overhead(job, repeat_count, is_parallel_only=True)
        yield Row(f"the serial share of {name}, all defaults", f"{serial_seconds / total_seconds:.1%}")


def _run_mpi_job(directory: Path, rank_count: int, method: str, max_iter: int, repeat_count: int) -> _MpiMeasurement:
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", rank_count]
    job = [sys.executable, "-P", Path(__file__).with_name("mpi_job.py"), method, max_iter, repeat_count]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(list(map(str, launcher + job)), cwd=directory, env=environment)
    return _MpiMeasurement(*map(float, output.split()))


def _measure_ranks(directory: Path, images: np.ndarray) -> Iterator[Row]:
    np.save(directory / "images.npy", images)
    for method, max_iter, repeat_count in ("working-set", 30, 5), ("online", 30, 3), ("apg", 20, 1), ("split", 20, 1):
        serial = _run_mpi_job(directory, 1, method, max_iter, repeat_count)
        parallel = _run_mpi_job(directory, 2, method, max_iter, repeat_count)
        yield create_speedup_row(
            f"2 ranks against 1: `{method}`, {max_iter} iterations",
            parallel.seconds,
            serial.seconds,
            f"{parallel.bytes_per_iteration / 1e3:,.0f} kB an iteration "
            f"in {parallel.reductions_per_iteration:.0f} reductions",
        )
        for rank_count in 1, 4:
            _run_mpi_job(directory, rank_count, method, max_iter=10, repeat_count=1)
        difference = np.abs(fs.load(directory / "1.npz").to_dense() - fs.load(directory / "4.npz").to_dense()).max()
        yield Row(f"4 ranks against 1: `{method}`, 10 iterations", f"taps differ by at most {difference:.1g}")


def measure_rows(data_directory: Path) -> Iterator[Row]:
    noisy = add_noise(load_barbara(), 0.1)
    images = load_training_set(data_directory)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        yield from _measure_large_images(directory, noisy)
        yield _measure_online_learning(directory, data_directory, images)
        yield from _measure_threads(noisy, images)
        yield from _measure_ranks(directory, images)
