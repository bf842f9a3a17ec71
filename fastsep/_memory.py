"""The memory that this process can still allocate, on the host and within its control groups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fastsep._loading import load_module

_PROCESS_DIRECTORY = Path("/proc/self")


class _MemoryController(NamedTuple):
    """The names that one version of cgroups uses."""

    limit_file: str
    usage_file: str
    file_cache_keys: tuple[str, ...]  # in memory.stat: the part of the usage that the kernel can reclaim


_VERSION_1 = _MemoryController(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
)
_VERSION_2 = _MemoryController("memory.max", "memory.current", ("inactive_file", "active_file"))


def _read_cgroup_paths() -> dict[_MemoryController, PurePosixPath]:
    """The path of this process in each hierarchy that can limit memory."""
    paths = {}
    for line in (_PROCESS_DIRECTORY / "cgroup").read_text(errors="surrogateescape").splitlines():
        _, controller_names, path = line.split(":", 2)
        if not controller_names:
            paths[_VERSION_2] = PurePosixPath(path)
        elif "memory" in controller_names.split(","):
            paths[_VERSION_1] = PurePosixPath(path)
    return paths


def _find_cgroups() -> Iterator[tuple[Path, _MemoryController]]:
    """The directories of this process's cgroups and of their visible ancestors, whose limits all apply."""
    paths = _read_cgroup_paths()
    for line in (_PROCESS_DIRECTORY / "mountinfo").read_text(errors="surrogateescape").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        mount_root, mount_point = mount_fields.split()[3:5]
        filesystem_type, *_, options = filesystem_fields.split()
        is_version_1 = filesystem_type == "cgroup" and "memory" in options.split(",")
        controller = _VERSION_1 if is_version_1 else _VERSION_2
        if (is_version_1 or filesystem_type == "cgroup2") and controller in paths:
            path = paths[controller]
            relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
            for ancestor in relative_path, *relative_path.parents:
                yield Path(mount_point, ancestor), controller


def _read_cgroup_available_bytes(directory: Path, controller: _MemoryController) -> int:
    limit = int((directory / controller.limit_file).read_text())
    usage = int((directory / controller.usage_file).read_text())
    with suppress(OSError):  # some sandboxes provide no statistics
        statistics = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        usage -= sum(int(statistics.get(key, 0)) for key in controller.file_cache_keys)
    return max(limit - usage, 0)


def get_available_memory() -> int:
    """The number of bytes that can be allocated without swapping or exceeding a cgroup limit."""
    available_bytes: int = load_module("psutil").virtual_memory().available
    with suppress(OSError):  # the platform has no cgroups
        for directory, controller in _find_cgroups():
            with suppress(OSError, ValueError):  # this cgroup has no memory controller, or its limit is "max"
                available_bytes = min(available_bytes, _read_cgroup_available_bytes(directory, controller))
    return available_bytes
