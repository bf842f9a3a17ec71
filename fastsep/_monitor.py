"""What every outer loop shares: its history, progress bar, callback and warning."""

import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._loading import LoadingGuard


class ConvergenceWarning(UserWarning):
    """A solver stopped before reaching its tolerance, or found no non-zero code to learn from."""


class Step(NamedTuple):
    """The state after an iteration: what a callback gets, and a row of a result's `history`.

    `n_iter` counts the iterations and `seconds` their time. `objective` is the problem's value,
    and `gap` the figure that is compared with `tol`.
    """

    n_iter: int
    objective: float
    gap: float
    seconds: float


Callback = Callable[[Step], object]
_HISTORY_ROW = np.dtype((np.record, [("n_iter", np.int64), *((name, np.float64) for name in Step._fields[1:])]))


def warn_convergence(message: str) -> None:
    """Issue a `ConvergenceWarning` at the user's line."""
    with LoadingGuard():
        import inspect

    package_directory = str(Path(__file__).parent)
    frame = inspect.currentframe()
    stack_level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package_directory):
        frame = frame.f_back
        stack_level += 1
    warnings.warn(message, ConvergenceWarning, stacklevel=stack_level)


class Monitor:
    """Records the iterations of one loop and decides when it ends. Use it as a context manager."""

    def __init__(
        self,
        function_name: str,
        measure_name: str,
        tol: float,
        max_iter: int,
        progress: bool = False,
        callback: Callback | None = None,
    ) -> None:
        self.tol = _checks.check_number(tol, "tol", allow_zero=True)
        self.max_iter = _checks.check_integer(max_iter, "max_iter", 0)
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be callable, not {callback!r}")
        self.steps: list[Step] = []
        self.converged = False
        self._function_name = function_name
        self._measure_name = measure_name
        self._shows_progress = progress
        self._callback = callback
        self._progress_bar: Any = None
        self._start_time = time.perf_counter()

    def __enter__(self) -> Monitor:
        if self._shows_progress:
            with LoadingGuard():
                from tqdm.auto import tqdm

            total = self.max_iter if self.max_iter < sys.maxsize else None
            self._progress_bar = tqdm(desc=self._function_name, total=total)
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress_bar is not None:
            if self.converged:
                self._progress_bar.total = self._progress_bar.n
            self._progress_bar.close()

    def resume_from(self, steps: list[Step]) -> None:
        """Continue from the steps of an earlier run."""
        self.steps = steps
        self._start_time = time.perf_counter() - (steps[-1].seconds if steps else 0)

    def show_status(self, status: str) -> None:
        """Beside the progress bar, if there is one, for work between two steps."""
        if self._progress_bar is not None:
            self._progress_bar.set_postfix_str(status)

    def should_stop(self, n_iter: int, objective: float, gap: float, ignore_tol: bool = False) -> bool:
        """Record the state after `n_iter` iterations. With `ignore_tol`, a gap below `tol` does not end the loop."""
        self.converged = bool(gap <= self.tol)
        if n_iter > (self.steps[-1].n_iter if self.steps else 0):
            self.steps.append(Step(n_iter, float(objective), float(gap), time.perf_counter() - self._start_time))
            if self._progress_bar is not None:
                self._progress_bar.set_postfix(objective=f"{objective:.6g}", refresh=False)
                self._progress_bar.update(n_iter - self._progress_bar.n)
            try:
                if self._callback is not None:
                    self._callback(self.steps[-1])
            except StopIteration:
                return True
        if self.tol and not self.converged and n_iter >= self.max_iter:
            reason = f"before it could compare its {self._measure_name} with tol; raise max_iter"
            if gap < np.inf:
                reason = f"with a {self._measure_name} of {gap:.3g}, above tol={self.tol:.3g}; raise max_iter or tol"
            warn_convergence(f"{self._function_name} stopped at max_iter={self.max_iter} {reason}")
        return n_iter >= self.max_iter or (self.converged and self.tol > 0 and not ignore_tol)

    @property
    def history(self) -> np.recarray:
        return np.array(self.steps, _HISTORY_ROW).view(np.recarray)
