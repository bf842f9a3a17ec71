"""The experiments of Quesada's thesis, chapter 4."""

from collections.abc import Callable
from pathlib import Path

from fastsep.experiments.thesis.measurements import FULL_PROFILE, QUICK_PROFILE, Measurements
from fastsep.experiments.thesis.report import write_figures, write_tables


def run_thesis_experiments(
    training_directory: Path, test_directory: Path, output_directory: Path, quick: bool, log: Callable[[str], None]
) -> None:
    """Make the measurements that `output_directory` lacks, and write the tables and figures there."""
    profile = QUICK_PROFILE if quick else FULL_PROFILE
    measurements = Measurements(training_directory, test_directory, output_directory, profile, log)
    write_tables(measurements, output_directory / "tables.md")
    write_figures(measurements, output_directory)
    log(f"Wrote the tables and figures to {output_directory}")
