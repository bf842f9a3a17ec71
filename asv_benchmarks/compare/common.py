"""Timing, and the rows of the tables, shared by the comparisons."""

import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fastsep as fs

SPORCO_PROBLEM = {"boundary": "wrap", "lowpass": None}  # the options with which fastsep solves SPORCO's problem

_PRINT_PEAK_MEGABYTES = """
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 // 10**6)
"""


class Row(NamedTuple):
    """The cells of one row of a table."""

    job: str
    fastsep: str
    peer: str = ""
    ratio: str = ""


class ScriptResult(NamedTuple):
    values: list[float]  # the numbers that the script printed
    peak_megabytes: int


def measure_seconds(job: Callable[[], object], repeat_count: int = 1) -> float:
    """The median wall time."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        job()
        durations.append(time.perf_counter() - start)
    return float(np.median(durations))


def measure_cpu_seconds(job: Callable[[], object], repeat_count: int = 1) -> float:
    """The least CPU time, which other processes disturb less than the wall time."""
    return min(timeit.repeat(job, timer=time.process_time, repeat=repeat_count, number=1))


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_speedup(speedup: float) -> str:
    decimal_count = 0 if speedup >= 20 else 1 if speedup >= 1 else 2
    return f"{speedup:.{decimal_count}f}x"


def create_speedup_row(job: str, seconds: float, peer_seconds: float, note: str = "", peer_note: str = "") -> Row:
    return Row(
        job,
        f"{format_duration(seconds)}, {note}".removesuffix(", "),
        f"{format_duration(peer_seconds)}, {peer_note}".removesuffix(", "),
        format_speedup(peer_seconds / seconds),
    )


def run_script(source: str, **options: object) -> ScriptResult:
    """Run Python source in a new process (Linux). `options` are passed to `subprocess.check_output`."""
    output = subprocess.check_output([sys.executable, "-c", source + _PRINT_PEAK_MEGABYTES], text=True, **options)
    *values, peak_megabytes = output.split()
    return ScriptResult(list(map(float, values)), int(peak_megabytes))


def score_bank(bank: fs.Bank, images: np.ndarray) -> float:
    """The objective of a bank, with each image coded to convergence."""
    return fs.encode(images, bank, 0.1, channel_axis=0, tol=0.01, **SPORCO_PROBLEM).objective


def count_iterations(objectives: np.ndarray, target: float) -> int:
    """The number of iterations after which the objective is first below `target`."""
    return int(np.flatnonzero(np.asarray(objectives) < target)[0]) + 1
