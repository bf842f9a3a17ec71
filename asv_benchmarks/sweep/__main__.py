"""Time every public call on the baseline job and on its variants, beside the fastest peer and the machine's limits."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from ..compare.common import format_duration, format_speedup
from .calls import Measurement, measure_case
from .cases import CASES

type Results = dict[str, dict[str, Measurement]]  # by case, then by call

_AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
_SUMMARY_CALLS = ("convolve", "encode to 0.1%", "learn to 1%", "denoise", "inpaint", "inpaint, biharmonic")


def measure_in_subprocess(case_name: str) -> dict[str, Measurement]:
    """A new process, so that the cores and the instruction set hold for the peers and the compiler too."""
    case = CASES[case_name]
    cores = sorted(os.sched_getaffinity(0))[: case.core_count]
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", __package__, "--child", case_name]
    output = subprocess.check_output(command, env=os.environ | (_AVX2_ENVIRONMENT if case.avx2 else {}), text=True)
    measurements = [Measurement(*json.loads(line)) for line in output.splitlines()]
    return {measurement.call: measurement for measurement in measurements}


def format_time(measurement: Measurement) -> str:
    return ("" if measurement.reached_target else "over ") + format_duration(measurement.seconds)


def format_peer_speedup(measurement: Measurement) -> str:
    if measurement.peer_seconds is None:
        return ""
    speedup = format_speedup(measurement.peer_seconds / measurement.seconds)
    return speedup if measurement.peer_reached_target else f"over {speedup}"


def format_note(measurement: Measurement) -> str:
    if measurement.float32_seconds is None:
        return measurement.note
    return f"{measurement.seconds / measurement.float32_seconds:.2f}x the time of float32"


def find_shortfalls(results: Results) -> Iterator[str]:
    for case_name, measurements in results.items():
        for call, measurement in measurements.items():
            seconds = measurement.seconds
            if measurement.peer_seconds and measurement.peer_seconds < seconds:
                yield f"{case_name}, {call}: {format_peer_speedup(measurement)} its peer"
            # The call "encode to tol, fista" names a method, and "encode to tol" is its default.
            default = measurements.get(call.rpartition(", ")[0])
            if default and " to " in call and measurement.reached_target and 1.2 * seconds < default.seconds:
                yield f'{case_name}, {call}: {default.seconds / seconds:.1f}x as fast as "auto"'
            if call == "encode to tol" and not measurement.reached_target:
                yield f"{case_name}: encode stops at max_iter"
            if measurement.float32_seconds and seconds > 2.2 * measurement.float32_seconds:
                yield f"{case_name}, {call}: {format_note(measurement)}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_summary(results: Results) -> None:
    print_header("case", *_SUMMARY_CALLS)
    for case_name, measurements in results.items():
        cells = {call: f"{format_time(value)}, {format_peer_speedup(value)}" for call, value in measurements.items()}
        print_row(case_name, *(cells.get(call, "") for call in _SUMMARY_CALLS))
    print("\nShort of the goals:")
    for shortfall in list(find_shortfalls(results)) or ["nothing"]:
        print(f"- {shortfall}")


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        for measurement in measure_case(CASES[arguments.child]):
            print(json.dumps(measurement, default=lambda numpy_scalar: numpy_scalar.item()))
        return
    results: Results = {}
    print_header("case", "call", "fastsep", "speed-up over the peer", "note")
    for case_name in arguments.only:
        results[case_name] = measure_in_subprocess(case_name)
        for call, value in results[case_name].items():
            print_row(case_name, call, format_time(value), format_peer_speedup(value), format_note(value))
    print()
    print_summary(results)


if __name__ == "__main__":
    main()
