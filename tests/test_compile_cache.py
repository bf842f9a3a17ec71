"""The disk cache of compiled kernels, on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fastsep as fs
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.protocol import Combination, ProximalStep

SCRIPT = """
import fastsep
import numpy as np
{before_import}
from fastsep.backends.cpu.linalg import reductions
{after_import}
assert reductions.compute_inner_product(*np.full((2, 3), 2, "{dtype}")) == 12
print("hit" if reductions._sum_products.stats.cache_hits else "miss")
"""
EDIT_SOURCE = "open('fastsep/{}', 'a').write('# edited\\n')"


@pytest.fixture
def install_directory(tmp_path):
    shutil.copytree(Path(fs.__file__).parent, tmp_path / "fastsep", ignore=shutil.ignore_patterns("*.nbc"))
    return tmp_path


def start_script(directory, dtype="f4", before_import="", after_import="", **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(directory / "user")} | variables
    command = [sys.executable, "-c", SCRIPT.format(dtype=dtype, before_import=before_import, after_import=after_import)]
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def read_last_line(process):
    return process.communicate(timeout=120)[0].decode().splitlines()[-1]


def run_script(directory, **options):
    return read_last_line(start_script(directory, **options))


def test_concurrent_processes_fill_a_cold_cache_and_an_edit_invalidates_it(install_directory):
    processes = [start_script(install_directory, dtype) for dtype in ("f4", "f8") * 2]
    assert {read_last_line(process) for process in processes} <= {"hit", "miss"}
    assert run_script(install_directory, dtype="f4") == "hit"
    assert run_script(install_directory, dtype="f8") == "hit"
    for path in "backends/cpu/runtime/simd.py", "penalties/l1.py", "losses.py":
        with (install_directory / "fastsep" / path).open("a") as file:
            file.write("# edited\n")
        assert run_script(install_directory) == "miss"


def test_code_imported_before_an_upgrade_is_not_cached_as_the_new_code(install_directory):
    assert run_script(install_directory, after_import=EDIT_SOURCE.format("backends/cpu/linalg/reductions.py")) == "miss"
    assert not list(install_directory.rglob("*.nbc"))


def test_corrupt_and_truncated_entries_are_replaced(install_directory):
    run_script(install_directory)
    (entry_path,) = install_directory.rglob("*.nbc")
    content = entry_path.read_bytes()
    middle = len(content) // 2
    for damaged_content in content[:middle] + bytes(512) + content[middle + 512 :], content[:middle]:
        entry_path.write_bytes(damaged_content)
        assert run_script(install_directory) == "miss"
    assert run_script(install_directory) == "hit"


def test_a_read_only_install_uses_its_warm_cache_and_compiles_the_rest(install_directory):
    # File modes do not restrict root, so the script refuses the creation of files itself.
    deny_writes = """
import os, sys
def deny_writes(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        raise PermissionError
sys.addaudithook(deny_writes)
"""
    run_script(install_directory)
    assert run_script(install_directory, before_import=deny_writes) == "hit"
    assert run_script(install_directory, before_import=deny_writes, dtype="f8") == "miss"
    assert len(list(install_directory.rglob("*.nbc"))) == 1


def test_disabled_jit_raises_an_error_that_names_the_variable(install_directory):
    message = run_script(install_directory, NUMBA_DISABLE_JIT="1")
    assert message.startswith("RuntimeError")
    assert "NUMBA_DISABLE_JIT" in message


class ExternalRecord(NamedTuple):
    current: float


def read_current(records):
    return records[0].current


def test_only_signatures_with_records_of_the_package_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert compile_kernel(read_current)((ExternalRecord(1.0),)) == 1
    assert not list(tmp_path.rglob("*.nbc"))
    assert compile_kernel(read_current)((Combination(2.0),)) == 2
    assert compile_kernel(read_current)(ProximalStep(Combination(3.0), Combination(), 1.0)) == 3
    assert len(list(tmp_path.rglob("*.nbc"))) == 2


def test_closures_over_different_values_have_different_entries(tmp_path, monkeypatch):
    def create_kernel(factor):
        return compile_kernel(lambda values: factor * values[0])

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert create_kernel(2)(np.ones(1)) == 2
    assert create_kernel(3)(np.ones(1)) == 3
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
