"""The `.npz` archives that hold every saved object; docs/formats.md describes the format."""

import encodings.cp437  # noqa: F401  # `zipfile` would import it at its first use, outside any `LoadingGuard`
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastsep._types import Array, PathLike
from fastsep.io.atomic_write import open_atomically

FORMAT_VERSION = 1


def write_archive(path: PathLike, kind: str, arrays: Mapping[str, Any]) -> None:
    with open_atomically(path) as file:
        np.savez(file, fastsep_format=FORMAT_VERSION, kind=kind, allow_pickle=False, **arrays)


def read_archive(path: PathLike, names: Collection[str] | None = None) -> tuple[str, dict[str, Array]]:
    """The kind of a file and its arrays, or those in `names`. Only a missing or unreadable file raises `OSError`."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                selected = [name for name in archive if names is None or name in (*names, "fastsep_format", "kind")]
                arrays = {name: archive[name] for name in selected}
        except MemoryError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy each have errors of their own for damage
            raise ValueError(f"{path} is not a fastsep file, or is damaged: {error}") from error
    version = np.asarray(arrays.pop("fastsep_format", None))
    if version.shape or version.dtype.kind not in "iu" or "kind" not in arrays:
        raise ValueError(f"{path} is not a fastsep file: it states no format version and kind")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade fastsep")
    return str(arrays.pop("kind")), arrays


@contextmanager
def report_damage(path: PathLike) -> Iterator[None]:
    """Report arrays that are missing or inconsistent as damage to the file at `path`."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks the array {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
