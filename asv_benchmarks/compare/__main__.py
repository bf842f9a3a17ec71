"""Print the tables of docs/performance.md, with the peers run side by side."""

import argparse
from pathlib import Path

from . import (
    chains,
    coding,
    color_learning,
    command,
    costly_coding,
    filtering,
    inverse,
    large,
    learning,
    noise,
    operators,
    optimized_banks,
    penalties,
    problems,
    recordings,
    restoration,
    scale,
    thesis,
    volumes,
)

SECTIONS = {
    "coding": coding.measure_rows,
    "costly-coding": costly_coding.measure_rows,
    "penalties": penalties.measure_rows,
    "problems": problems.measure_rows,
    "operators": operators.measure_rows,
    "optimized_banks": optimized_banks.measure_rows,
    "filtering": filtering.measure_rows,
    "separable": filtering.measure_separable_rows,
    "strides": filtering.measure_strided_rows,
    "learning": learning.measure_rows,
    "colour-learning": color_learning.measure_rows,
    "thesis": thesis.measure_rows,
    "restoration": restoration.measure_rows,
    "inverse": inverse.measure_rows,
    "noise": noise.measure_rows,
    "chains": chains.measure_rows,
    "scale": scale.measure_rows,
    "large": large.measure_rows,
    "volumes": volumes.measure_rows,
    "recordings": recordings.measure_rows,
    "command": command.measure_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m asv_benchmarks.compare", description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with the subdirectories kodak, thesis and set12")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--plot", type=Path, help="draw the objective against time to this file, and print no table")
    arguments = parser.parse_args()
    if arguments.plot:
        coding.plot_objectives(arguments.plot)
        return
    for section in arguments.only:
        print(f"\n## {section}\n\n| job | fastsep | peer | ratio |\n|---|---|---|---|")
        for row in SECTIONS[section](arguments.data):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
