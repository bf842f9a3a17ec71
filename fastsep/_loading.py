"""Safe loading of code on first use: lazy imports, kernel compilation and FFT planning.

None of these survives an interruption. A `KeyboardInterrupt` leaves packages half imported, and a fork
copies locks whose owner does not exist in the child. So each runs in a `LoadingGuard`.

`import fastsep` runs this module, so it imports only modules that the interpreter has already loaded.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import _thread
import importlib
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_POLL_SECONDS = 0.005
# The locks that the standard library's own fork hooks acquire, as (module, attribute).
_STANDARD_FORK_LOCKS = (("logging", "_lock"), ("concurrent.futures.thread", "_global_shutdown_lock"))

_active_guards: dict[int, LoadingGuard] = {}  # the outermost guard of each thread, by thread identifier
_fork_lock = _thread.RLock()  # held during a fork, so that no other thread enters a guard
_loaded_modules: dict[str, Any] = {}


class _ExitHookRegistrar:
    """Replaces `threading._register_atexit` during the guards, since that raises once the main thread has ended.

    `concurrent.futures` calls it on import. Running a late hook at once gives the state of an earlier import.
    """

    def __init__(self, register_hook: Any) -> None:
        self.register_hook = register_hook

    def __call__(self, hook: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            self.register_hook(hook, *arguments, **keywords)
        except RuntimeError:
            hook(*arguments, **keywords)


def _update_exit_hook_registrar() -> None:
    threading = sys.modules.get("threading")
    if registrar := getattr(threading, "_register_atexit", None):
        register_hook = getattr(registrar, "register_hook", registrar)
        vars(threading)["_register_atexit"] = _ExitHookRegistrar(register_hook) if _active_guards else register_hook


class LoadingGuard:
    """A block that defers Ctrl-C to its end, and that a fork in another thread waits for. Blocks may nest."""

    def __init__(self) -> None:
        self._interrupt_handler: Any = None
        self._is_interrupt_pending = False

    def __enter__(self) -> None:
        if _thread.get_ident() in _active_guards:
            return
        handler = _signal.getsignal(_signal.SIGINT)
        if callable(handler):
            try:
                _signal.signal(_signal.SIGINT, self._record_interrupt)
                self._interrupt_handler = handler
            except ValueError:  # only the main thread handles signals
                pass
        with _fork_lock:
            _active_guards[_thread.get_ident()] = self
            _update_exit_hook_registrar()

    def __exit__(self, *exception_info: object) -> None:
        if _active_guards.get(_thread.get_ident()) is not self:
            return
        with _fork_lock:
            del _active_guards[_thread.get_ident()]
            _update_exit_hook_registrar()
        if self._interrupt_handler is not None:
            _signal.signal(_signal.SIGINT, self._interrupt_handler)
            self._deliver_interrupt()

    @staticmethod
    def check_interrupt() -> None:
        """Deliver a deferred Ctrl-C now. A long block calls this at the points where an exception is safe."""
        if guard := _active_guards.get(_thread.get_ident()):
            guard._deliver_interrupt()

    def _record_interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        self._is_interrupt_pending = True

    def _deliver_interrupt(self) -> None:
        if self._is_interrupt_pending:
            self._is_interrupt_pending = False
            self._interrupt_handler(_signal.SIGINT, sys._getframe())


def load_module(name: str) -> Any:
    """`importlib.import_module` in a `LoadingGuard`. After the first call, it costs a dictionary look-up."""
    if name not in _loaded_modules:
        with LoadingGuard():
            _loaded_modules[name] = importlib.import_module(name)
    return _loaded_modules[name]


def _find_standard_fork_locks() -> set[Any]:
    locks = {getattr(sys.modules.get(module), attribute, None) for module, attribute in _STANDARD_FORK_LOCKS}
    return locks - {None}


def _acquire_fork_lock_if_idle() -> bool:
    """Acquire `_fork_lock`, unless another thread is in a guard."""
    _fork_lock.acquire()
    if set(_active_guards) <= {_thread.get_ident()}:
        return True
    _fork_lock.release()
    return False


def _prepare_fork() -> None:
    """Wait until no other thread is in a guard, and keep them out until the fork is complete."""
    if _acquire_fork_lock_if_idle():
        return
    # Hooks registered after this one have already acquired their locks, which the loading thread may need.
    # Hooks registered during the wait will release theirs without having acquired them.
    for lock in _find_standard_fork_locks() - _locks_of_earlier_hooks:
        if lock.locked():
            lock.release()
    while not _acquire_fork_lock_if_idle():
        time.sleep(_POLL_SECONDS)
    for lock in _find_standard_fork_locks() - _locks_of_earlier_hooks:
        lock.acquire()


def _find_python_files(directory: str) -> list[str]:
    paths = []
    for entry in os.scandir(directory):
        if entry.name.endswith(".py") and entry.is_file():
            paths.append(entry.path)
        elif entry.name != "__pycache__" and entry.is_dir():
            paths += _find_python_files(entry.path)
    return paths


def _stat_files(paths: list[str]) -> list[tuple[int, int]]:
    return [(status.st_mtime_ns, status.st_size) for status in map(os.stat, paths)]


def _find_kernel_sources() -> list[str]:
    """Every file whose code can be compiled into a kernel."""
    package_directory = os.path.dirname(__file__)
    paths = [os.path.join(package_directory, "losses.py")]
    for subpackage in "backends", "penalties":
        paths += _find_python_files(os.path.join(package_directory, subpackage))
    return sorted(paths)


def are_kernel_sources_unchanged() -> bool:
    """Whether the files on disk are still those of `import fastsep`, and so the code that this process runs."""
    try:
        return bool(KERNEL_SOURCES) and _stat_files(KERNEL_SOURCES) == _initial_source_statuses
    except OSError:
        return False


try:
    KERNEL_SOURCES = _find_kernel_sources()
    _initial_source_statuses = _stat_files(KERNEL_SOURCES)
except OSError:  # a zipped or frozen package has no source files, and so no compile cache
    KERNEL_SOURCES = []

_locks_of_earlier_hooks = _find_standard_fork_locks()
if sys.platform != "win32":
    os.register_at_fork(before=_prepare_fork, after_in_parent=_fork_lock.release, after_in_child=_fork_lock.release)
