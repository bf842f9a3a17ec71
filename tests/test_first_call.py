"""Forks and interrupts while a first call imports and compiles, each in a fresh process."""

import ast
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastsep as fs
from fastsep._loading import LoadingGuard

requires_posix = pytest.mark.skipif(os.name != "posix", reason="requires fork and signals")


def run_script(code, *arguments):
    """Return the standard output of a script that must succeed without writing to the standard error."""
    process = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=600)
    assert process.stderr == ""
    assert process.returncode == 0
    return process.stdout.strip()


def test_importing_the_package_loads_no_numerical_library():
    assert run_script("import sys, fastsep; print(sys.modules.keys() & {'numba', 'numpy', 'logging'})") == "set()"


@requires_posix
@pytest.mark.parametrize("module_name", ["numpy._core", "numba.core.types.scalars", "joblib.parallel"])
def test_a_child_forked_during_an_import_in_another_thread_can_make_the_call(module_name):
    code = """if True:
        import os, signal, sys, threading, time, warnings
        import fastsep as fs

        def convolve():
            return fs.pretrained().convolve([[1.0] * 300] * 300).shape

        def pause_import(event, arguments):
            if event == "import" and arguments[0] == sys.argv[1] and not import_started.is_set():
                import_started.set()
                time.sleep(0.2)

        warnings.simplefilter("ignore", DeprecationWarning)
        import_started = threading.Event()
        sys.addaudithook(pause_import)
        threading.Thread(target=convolve).start()
        assert import_started.wait(300)
        if os.fork() == 0:
            signal.alarm(300)
            print(convolve(), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_script(code, module_name) == "(36, 300, 300)"


def test_the_first_call_may_come_from_a_thread_that_outlives_the_main_one():
    code = """if True:
        import threading
        import fastsep as fs

        def convolve():
            threading.main_thread().join()
            print(fs.pretrained().convolve([[1.0] * 300] * 300).shape, threading._register_atexit.__name__)

        threading.Thread(target=convolve).start()
    """
    assert run_script(code) == "(36, 300, 300) _register_atexit"


@requires_posix
def test_a_call_succeeds_after_interrupts_at_every_import():
    code = """if True:
        import signal, sys
        import numpy as np
        import fastsep as fs

        def interrupt_import(event, arguments):
            if event == "import" and arguments[0] not in seen_names:
                seen_names.add(arguments[0])
                signal.raise_signal(signal.SIGINT)

        seen_names = set()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(interrupt_import)
        interrupt_count = 0
        while True:
            try:
                result = fs.encode(np.eye(300, dtype="f4"), fs.pretrained(), solver="admm", tol=0, max_iter=2)
                break
            except KeyboardInterrupt:
                interrupt_count += 1
        assert interrupt_count > 1
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        print(result.codes.shape)
    """
    assert run_script(code) == "(36, 300, 300)"


@requires_posix
def test_a_guard_defers_an_interrupt_to_its_end_or_to_a_check():
    completed_steps = []

    def load(checks_interrupt):
        with LoadingGuard():
            with LoadingGuard():
                signal.raise_signal(signal.SIGINT)
            completed_steps.append("nested guard")
            if checks_interrupt:
                LoadingGuard.check_interrupt()
            completed_steps.append("outer guard")

    for checks_interrupt in False, True:
        with pytest.raises(KeyboardInterrupt):
            load(checks_interrupt)
    assert completed_steps == ["nested guard", "outer guard", "nested guard"]


def find_unguarded_imports(node, is_in_function=False):
    """The line numbers of the imports that are in a function, but in no `with LoadingGuard()` block."""
    if isinstance(node, ast.With) and ast.unparse(node.items[0]) == "LoadingGuard()":
        return
    if is_in_function and isinstance(node, (ast.Import, ast.ImportFrom)):
        yield node.lineno
    for child in ast.iter_child_nodes(node):
        yield from find_unguarded_imports(child, is_in_function or isinstance(node, ast.FunctionDef))


def test_every_lazy_import_of_the_library_is_guarded():
    package_directory = Path(fs.__file__).parent
    unguarded = [
        f"{path}:{line_number}"
        for path in package_directory.rglob("*.py")
        if path.relative_to(package_directory).parts[0] not in ("cli", "experiments")  # Ctrl-C ends these programs
        for line_number in find_unguarded_imports(ast.parse(path.read_text(encoding="utf-8")))
    ]
    assert unguarded == []
