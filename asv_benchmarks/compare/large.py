"""Coding a Zarr volume in chunks, against the same call in memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zarr

import fastsep as fs

from .common import Row, ScriptResult, format_duration, run_script
from .inputs import create_volume

_TILE_SIDE = 128
_STORE_SIDE = 512
_MEMORY_SIDE = 256  # the volume is periodic, so a corner of it is the same work for each voxel

_ENCODE_SCRIPT = """
import time
import zarr
import fastsep as fs

bank = fs.load("bank.npz")
store = zarr.open_array("volume.zarr", mode="r")
fs.encode(store[:64, :64, :64], bank)  # loads the kernels
volume = {volume}
start = time.perf_counter()
result = fs.encode(volume, bank)
print(time.perf_counter() - start, result.gap, result.objective / volume.size, 16 * result.codes.nnz / 1e6)
"""


def _create_uint8_volume(side: int, seed: int) -> np.ndarray:
    return np.clip(np.rint(128 + 200 * create_volume(side, seed)), 0, 255).astype(np.uint8)


def write_inputs(directory: Path) -> None:
    fs.learn([_create_uint8_volume(48, seed=1)], 16, 6, tol=0, max_iter=25).bank.save(directory / "bank.npz")
    volume = np.tile(_create_uint8_volume(_TILE_SIDE, seed=0), (_STORE_SIDE // _TILE_SIDE,) * 3)
    zarr.create_array(directory / "volume.zarr", data=volume, chunks=(64, 64, 64))


def _describe_run(run: ScriptResult) -> str:
    seconds, gap, objective, code_megabytes = run.values
    memory = f"{run.peak_megabytes} MB with {code_megabytes:.0f} MB of codes"
    return f"{format_duration(seconds)}, {memory}, gap {gap:.3f}, objective {objective:.2f} a voxel"


def measure_encoding(directory: Path) -> Row:
    corner = ", ".join([f":{_MEMORY_SIDE}"] * 3)
    in_memory = run_script(_ENCODE_SCRIPT.format(volume=f"store[{corner}]"), cwd=directory)
    chunked = run_script(_ENCODE_SCRIPT.format(volume="store"), cwd=directory)
    ratio = chunked.values[0] / in_memory.values[0] / (_STORE_SIDE / _MEMORY_SIDE) ** 3
    return Row(
        f"`encode` {_STORE_SIDE}³ uint8 from Zarr, 16 of 6x6x6; the peer is {_MEMORY_SIDE}³ in memory",
        _describe_run(chunked),
        _describe_run(in_memory),
        f"{ratio:.2f}x the time a voxel",
    )


def measure_rows(data_directory: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory_name:
        write_inputs(Path(directory_name))
        yield measure_encoding(Path(directory_name))
