"""Filtering against OpenCV, the overhead of small calls, and the start-up time."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import fastsep as fs

from . import limits
from .common import Row, create_speedup_row, format_duration, measure_seconds, run_script
from .inputs import add_noise, apply_highpass, load_barbara

_FIRST_ENCODE_SCRIPT = """
import time

start = time.perf_counter()
import fastsep as fs

import_seconds = time.perf_counter() - start
import numpy as np

fs.encode(np.random.default_rng(0).random((512, 512), np.float32), fs.pretrained())
print(import_seconds, time.perf_counter() - start)
"""


def convolve_with_opencv(image: np.ndarray, bank: fs.SeparableBank, out: np.ndarray) -> None:
    for vertical, horizontal, response in zip(*bank.factors, out, strict=True):
        cv2.sepFilter2D(image, -1, horizontal, vertical, response, borderType=cv2.BORDER_REFLECT)


def _measure_convolution() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    bank = fs.SeparableBank(rng.random((30, 11), np.float32), rng.random((30, 14), np.float32))
    for shape in (512, 512), (500, 560), (2048, 2048):
        image = rng.random(shape, np.float32)
        out = np.ones((30, *shape), np.float32)
        jobs = partial(bank.convolve, image, out=out), partial(convolve_with_opencv, image, bank, out)
        # The two alternate, so that both meet the same load on the machine.
        seconds, peer_seconds = np.median([[measure_seconds(job, 7) for job in jobs] for _ in range(9)], axis=0)
        bandwidth_fraction = out.nbytes / seconds / limits.measure_store_bandwidth(out.nbytes)
        yield create_speedup_row(
            f"`convolve` {shape[0]}x{shape[1]} into `out`, 30 of 11x14",
            seconds,
            peer_seconds,
            f"{bandwidth_fraction:.0%} of the store bandwidth",
            "`cv2.sepFilter2D`",
        )


def _measure_limits() -> Iterator[Row]:
    peak = limits.measure_multiply_add_peak()
    bandwidth = limits.measure_store_bandwidth(1 << 29)
    yield Row("this machine's limits", f"{peak / 1e9:.0f} G multiply-adds/s", f"stores: {bandwidth / 1e9:.0f} GB/s")
    bank = fs.pretrained()
    image = apply_highpass(load_barbara())
    seconds = limits.measure_scan_seconds(image, bank, 0.1)
    peak_fraction = image.size * len(bank) * sum(bank.size) / seconds / peak
    yield Row("one scan of 512x512, 36 of 12x12", f"{format_duration(seconds)}, {peak_fraction:.0%} of the peak")


def _measure_overheads() -> Iterator[Row]:
    bank = fs.pretrained()
    image = load_barbara()[224:288, 224:288].copy()
    jobs = {
        "`convolve`": partial(bank.convolve, image),
        "`synthesize`": partial(bank.synthesize, bank.analyze(image)),
        "`encode`": partial(fs.encode, image, bank),
        "`reconstruct`": fs.encode(image, bank).reconstruct,
        "`denoise`": partial(fs.denoise, add_noise(image, 0.1)),
        "`inpaint`": partial(fs.inpaint, image, np.random.default_rng(0).random(image.shape) < 0.5),
        "`learn`, 50 iterations,": partial(fs.learn, image, tol=0, max_iter=50),
    }
    for name, job in jobs.items():
        total, overhead = map(format_duration, limits.measure_python_overhead(job))
        yield Row(f"{name} 64x64", f"{total}, {overhead} of it outside the kernels")


def _measure_startup() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache_directory:
        run_first_encode = partial(
            run_script, _FIRST_ENCODE_SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        )
        _, cold_seconds = run_first_encode().values
        import_seconds, warm_seconds = np.median([run_first_encode().values for _ in range(3)], axis=0)
    yield Row("`import fastsep`", format_duration(import_seconds))
    yield Row("import and first `encode` of 512x512, cache warm", format_duration(warm_seconds))
    yield Row("the same, cache cold", format_duration(cold_seconds))


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield from _measure_convolution()
    yield from _measure_limits()
    yield from _measure_overheads()
    yield from _measure_startup()
