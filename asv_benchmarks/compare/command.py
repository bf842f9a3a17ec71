"""The `fastsep` command, as whole processes."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import fastsep as fs

from .common import Row, format_duration, measure_seconds
from .inputs import load_barbara

_FILE_COUNT = 100


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "fastsep", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def _denoise_in_process(input_directory: Path, output_directory: Path) -> None:
    for path in input_directory.glob("*.png"):
        denoised = fs.denoise(np.asarray(Image.open(path)))
        Image.fromarray(denoised).save(output_directory / path.name, compress_level=3)


def measure_rows(data_directory: Path) -> Iterator[Row]:
    yield Row("`fastsep --help`", format_duration(measure_seconds(partial(run_command, "--help"), 5)))
    clean = load_barbara()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for index in range(_FILE_COUNT):
            noisy = rng.normal(255 * clean, 25).clip(0, 255).astype(np.uint8)
            Image.fromarray(noisy).save(directory / f"{index}.png")
        denoise_file = partial(run_command, "denoise", directory / "0.png", "-o", directory / "out", "--overwrite")
        yield Row("`fastsep denoise` of a 512x512 PNG", format_duration(measure_seconds(denoise_file, 5)))

        fs.denoise(clean)  # loads the kernels
        seconds = measure_seconds(partial(run_command, "denoise", directory, "-o", directory / "all"))
        peer_seconds = measure_seconds(partial(_denoise_in_process, directory, directory / "out"))
        yield Row(
            f"{_FILE_COUNT} of them; the peer is a loop in a running Python",
            format_duration(seconds),
            format_duration(peer_seconds),
            f"{seconds / peer_seconds:.2f}x the time",
        )
