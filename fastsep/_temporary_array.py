"""An array in an unnamed temporary file."""

import math
import shutil
import tempfile
import weakref
from typing import Any

import numpy as np

from fastsep._regions import Region
from fastsep._types import Array, Shape


class TemporaryArray:
    """Each access maps the file anew, so that its pages do not stay in the memory of the process.

    `np.asarray` gives a view of the whole, which keeps the file alive.
    """

    def __init__(self, shape: Shape, dtype: np.dtype, name: str) -> None:
        byte_count = math.prod(shape) * dtype.itemsize
        directory = tempfile.gettempdir()
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):  # a write to the mapping would crash
            raise OSError(
                f"{name} needs {byte_count / 1e9:,.1f} GB in {directory}, and {free_bytes / 1e9:,.1f} GB is free; "
                "set TMPDIR to another directory"
            )
        self.shape = shape
        self.dtype = dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  # it stays open as long as this object lives
        weakref.finalize(self, self._file.close)
        self._file.truncate(byte_count)
        self._whole = self._map_file()

    def _map_file(self) -> Array:
        return np.memmap(self._file, self.dtype, "r+", shape=self.shape)

    def __getitem__(self, region: Region) -> Array:
        return np.array(self._map_file()[region])

    def __setitem__(self, region: Region, block: Array) -> None:
        self._map_file()[region] = block

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self._whole.__array_interface__
