"""Atomic file replacement: a failed or interrupted write leaves the previous file intact."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastsep._types import PathLike

_partial_paths: set[Path] = set()


def _stat_output(path: PathLike) -> os.stat_result | None:
    """The status of the file at `path`, or None if its directory exists and the file does not."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        if not (directory := Path(path).resolve().parent).is_dir():
            raise FileNotFoundError(f"cannot write {path}: the directory {directory} does not exist") from None
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    return status


def _copy_permissions(source: Path, status: os.stat_result, destination: Path) -> None:
    """Copy the mode and the access control list, and the group and owner where this process may set them."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(destination, -1, status.st_gid)
        with suppress(OSError):
            os.chown(destination, status.st_uid, -1)
    shutil.copystat(source, destination)


@contextmanager
def _delete_on_exit(path: Path) -> Iterator[Path]:
    _partial_paths.add(path)
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()
        _partial_paths.discard(path)


def create_temporary_path(suffix: str = "") -> AbstractContextManager[Path]:
    """An empty, private file that is deleted on exit, and by `remove_partial_files`."""
    descriptor, name = tempfile.mkstemp(suffix, "fastsep-")
    os.close(descriptor)
    return _delete_on_exit(Path(name))


@contextmanager
def _open_partial_file(path: PathLike) -> Iterator[BinaryIO]:
    """Create a hidden file beside the target of `path`. It is deleted on exit unless it has been renamed."""
    partial_path = Path(path).resolve().with_name(f".fastsep-{os.urandom(8).hex()}.part")
    try:
        with _delete_on_exit(partial_path), partial_path.open("x+b") as file:
            yield file
    except OSError as error:
        if error.filename == str(partial_path):
            raise type(error)(error.errno, error.strerror, str(path)) from None
        raise


def check_writable_path(path: PathLike) -> None:
    """Raise now the `OSError` that `open_atomically(path)` would raise after the work is done."""
    status = _stat_output(path)
    if status is None or stat.S_ISREG(status.st_mode):
        with _open_partial_file(path):
            pass
    elif stat.S_ISSOCK(status.st_mode) or not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is a special file that does not accept writes")


@contextmanager
def open_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Open a new, seekable file that replaces `path` once it is complete and on disk.

    A named pipe or a device is never replaced: it receives the complete content.
    """
    status = _stat_output(path)
    if status is not None and not stat.S_ISREG(status.st_mode):
        with create_temporary_path() as spool_path, spool_path.open("r+b") as spool, open(path, "wb") as special_file:
            yield spool
            spool.seek(0)
            shutil.copyfileobj(spool, special_file)
        return
    target = Path(path).resolve()
    with _open_partial_file(path) as file:
        if status is not None:
            _copy_permissions(target, status, Path(file.name))
        yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()  # Windows does not rename an open file
        os.replace(file.name, target)


def remove_partial_files() -> None:
    """Delete the files that any thread is writing, before the process exits without unwinding those threads."""
    while _partial_paths:
        with suppress(OSError, KeyError):
            _partial_paths.pop().unlink()
