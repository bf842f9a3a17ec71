"""The disk cache of compiled kernels: one checksummed file for each kernel, signature and target CPU.

It replaces Numba's cache, which misses edits to helpers in other files, executes corrupt entries, ignores
read-only directories, and can give one file name to two signatures when processes fill it concurrently.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import caching, serialize
from numba.core.compiler import CompileResult

from fastsep._loading import KERNEL_SOURCES, are_kernel_sources_unchanged
from fastsep.io.atomic_write import open_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def _compute_source_digest() -> bytes:
    digest = hashlib.sha256(f"{numba.__version__} {sys.version}".encode())
    for path in KERNEL_SOURCES:
        digest.update(Path(path).read_bytes())
    return digest.digest()


def _compute_checksum(payload: bytes) -> bytes:
    """It differs if the payload is corrupt, and if it was compiled from other sources."""
    return hashlib.sha256(_compute_source_digest() + payload).digest()


def _find_directories() -> Iterator[tuple[Path, bool]]:
    """The directories to read, each with whether it is writable: Numba's candidates, up to the first that is."""
    locator_classes = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
    if numba.config.CACHE_DIR:
        locator_classes.insert(0, caching.UserProvidedCacheLocator)
    for locator_class in locator_classes:
        locator = locator_class(get_cache_directory, __file__)
        try:
            locator.ensure_cache_path()
        except OSError:
            yield Path(locator.get_cache_path()), False
        else:
            yield Path(locator.get_cache_path()), True
            return


def get_cache_directory() -> str:
    """The directory to which compiled kernels are written."""
    for directory, is_writable in _find_directories():
        if is_writable:
            return str(directory)
    raise PermissionError("no directory for the compile cache is writable; set NUMBA_CACHE_DIR to one that is")


def load_cache_entry(file_name: str) -> Any:
    """What `save_cache_entry` stored from these sources, or None."""
    for directory, _ in _find_directories():
        with suppress(OSError):
            content = (directory / file_name).read_bytes()
            payload = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _compute_checksum(payload):
                return pickle.loads(payload)
    return None


def save_cache_entry(file_name: str, entry: Any) -> None:
    payload = serialize.dumps(entry)
    # Without a writable directory or free space, the next process compiles again.
    with suppress(OSError), open_atomically(Path(get_cache_directory(), file_name)) as file:
        file.write(_compute_checksum(payload) + payload)


def is_cacheable(record_classes: Iterable[type]) -> bool:
    """Whether the source digest describes the code of a kernel that takes records of these classes."""
    if not all(cls.__module__.startswith("fastsep.") for cls in record_classes):
        return False
    return are_kernel_sources_unchanged()  # else the package was upgraded or edited after its import


def _find_record_classes(numba_type: Any) -> Iterator[Any]:
    """The NamedTuple classes in a type, at any depth."""
    if isinstance(numba_type, types.BaseNamedTuple):
        yield numba_type.instance_class
    if isinstance(numba_type, types.BaseTuple):
        for member_type in numba_type:
            yield from _find_record_classes(member_type)


class KernelCache(caching.NullCache):
    """Implements the cache interface of a Numba dispatcher."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _get_file_name(self, signature: Any, codegen: Any) -> str | None:
        """None if the source digest does not describe the code that this signature compiles to."""
        record_classes = [cls for argument_type in signature for cls in _find_record_classes(argument_type)]
        if not is_cacheable(record_classes):
            return None
        function = self._function
        # A type's name omits the module and the field names of its records.
        records = [(cls.__module__, cls.__qualname__, cls._fields) for cls in record_classes]
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        key = repr((function.__qualname__, signature, records, closure, codegen.magic_tuple()))
        return f"{function.__module__}.{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.nbc"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        # Numba's cache refreshes the context first, which imports implementations that only a compilation needs.
        file_name = self._get_file_name(signature, target_context.codegen())
        entry = None if file_name is None else load_cache_entry(file_name)
        return None if entry is None else CompileResult._rebuild(target_context, *entry)

    def save_overload(self, signature: Any, result: Any) -> None:
        file_name = self._get_file_name(signature, result.codegen)
        if file_name is None or result.library.has_dynamic_globals:  # such addresses are valid in one process only
            return
        save_cache_entry(file_name, result._reduce())
