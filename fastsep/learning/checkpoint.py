"""A learner's state on disk; docs/formats.md describes the files.

With several ranks, each alternates between two files of its own, and rank 0 then names that
generation in the main file. A kill at any moment therefore leaves one complete set.
"""

import json
import os
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._monitor import Monitor, Step
from fastsep._types import Array, PathLike
from fastsep.banks.base import Bank
from fastsep.banks.registry import pack_bank, select_by_prefix, unpack_bank
from fastsep.io.archives import read_archive, write_archive
from fastsep.learning.communicator import Communicator
from fastsep.learning.methods.base import Learner
from fastsep.learning.problem import DEFAULT_BATCH_PIXELS, DEFAULT_CG_TOL
from fastsep.learning.state import add_prefix, validate_state

MAIN_PHASE = "main"
DENSE_PHASE = "dense start"  # which precedes the main phase of kind="chain"
_ARCHIVE_KIND = "checkpoint"
_ITERATE_PREFIX = "iterate."  # of the bank that the run continues from, where that is not its result
_WRITE_INTERVAL_FACTOR = 10  # the time between two writes over the duration of the first

# The value of each option in a file that lacks it. A new option needs an entry: the value that behaves as before.
OPTION_DEFAULTS: dict[str, Any] = {
    "kind": "separable",
    "lam": None,
    "boundary": "constant",
    "lowpass": 5.0,
    "taps": None,
    "cg_tol": DEFAULT_CG_TOL,
    "batch_pixels": DEFAULT_BATCH_PIXELS,
    "init": None,
    "rng": 0,
    "ranks": 1,
    "robust": False,
    "n_channels": None,
    "positive": False,
    "l1_weights": None,
    "zero_mean": False,
    "nonnegative": False,
    "support": None,
    "penalty": None,
    "loss": "squared",
    "device": "cpu",
    "recording": False,
    "baseline": False,
}


class SavedRun(NamedTuple):
    phase: str
    seed: int
    bank: Bank
    steps: list[Step]


def _read_steps(history: Array) -> list[Step]:
    if history.ndim != 1 or history.dtype.names != Step._fields:
        raise ValueError(f"history must be a vector of records with the fields {Step._fields}")
    steps = [Step(*row) for row in history.tolist()]
    if [step.n_iter for step in steps] != list(range(1, len(steps) + 1)):
        raise ValueError("history does not list the iterations from 1 in order")
    if not (np.isfinite(history["objective"]).all() and np.isfinite(history["seconds"]).all()):
        raise ValueError("history holds NaN or infinity")
    return steps


def _read_bank(arrays: Mapping[str, Array], options: Mapping[str, Any], phase: str) -> Bank:
    bank = unpack_bank(arrays)
    expected_kind = options["kind"]
    if expected_kind == "chain":
        expected_kind = "chains" if phase == MAIN_PHASE else "dense"
    expected = (expected_kind, options["n_filters"], options["size"], options["n_channels"])
    if (bank.kind, len(bank), list(bank.size), bank.n_channels) != expected:
        raise ValueError(f"its bank is {bank}, which does not match its options")
    if not np.allclose(np.linalg.norm(bank.to_dense().reshape(len(bank), -1).astype(float), axis=1), 1, atol=0.01):
        raise ValueError("its filters do not have unit norm")
    return bank


class Checkpoint:
    """`saved_run` is what an earlier run left at `path`. Without a path, nothing is read or written.

    `defaulted_names` are the options that the caller left at their defaults. A file from before the
    robust defaults keeps its own values of these, so `options` holds those that are in effect.
    """

    def __init__(
        self,
        path: PathLike | None,
        options: Mapping[str, Any],
        defaulted_names: Collection[str],
        communicator: Communicator,
    ) -> None:
        self.saved_run: SavedRun | None = None
        self.options = json.loads(json.dumps({**options, "ranks": communicator.size}))
        self._path = path
        self._defaulted_names = defaulted_names
        self._communicator = communicator
        self._generation = 0
        self._next_write_time = 0.0
        self._fingerprint = ""
        self._rank_arrays: dict[str, Array] = {}
        if path is None:
            return
        arrays = self._read_arrays(path) if communicator.rank == 0 and os.path.lexists(path) else None
        arrays = communicator.broadcast_value(arrays)
        if arrays is not None:
            with self._report_errors():
                self._open_run(arrays)

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot resume from {self._path}: {cause}. Delete it, or choose another path") from error

    @staticmethod
    def _read_arrays(path: PathLike) -> dict[str, Array]:
        kind, arrays = read_archive(path)
        if kind != _ARCHIVE_KIND:
            raise ValueError(f"{path} is not a checkpoint: it holds {kind!r}")
        return arrays

    def _get_rank_path(self) -> str:
        return f"{os.fspath(self._path or '')}.rank{self._communicator.rank}-{self._generation % 2}"

    def _check_options(self, stored_options: Mapping[str, Any]) -> None:
        if unknown_names := stored_options.keys() - self.options.keys():
            raise ValueError(f"it was made with the unknown options {sorted(unknown_names)}")
        if stored_options["robust"] is False:
            self.options |= {
                name: OPTION_DEFAULTS[name]
                for name in self._defaulted_names
                if stored_options[name] == OPTION_DEFAULTS[name]
            }
        if stored_options["recording"] is False:
            self.options |= {"recording": False, "baseline": False}
        for name, value in self.options.items():
            stored_value = stored_options[name]
            if stored_value != value:
                raise ValueError(f"it was made with other options: {name} was {stored_value!r}, not {value!r}")

    def _open_run(self, arrays: dict[str, Array]) -> None:
        self._check_options(OPTION_DEFAULTS | json.loads(str(arrays["options"])))
        phases = (MAIN_PHASE, DENSE_PHASE) if self.options["kind"] == "chain" else (MAIN_PHASE,)
        phase = _checks.check_choice(str(arrays["phase"]), "phase", phases)
        self.saved_run = SavedRun(
            phase=phase,
            seed=_checks.check_integer(arrays["seed"][()], "seed", 0),
            bank=_read_bank(select_by_prefix(arrays, _ITERATE_PREFIX) or arrays, self.options, phase),
            steps=_read_steps(arrays["history"]),
        )
        self._generation = _checks.check_integer(arrays["generation"][()], "generation")
        self._rank_arrays = arrays
        if self._communicator.size > 1:
            self._rank_arrays = self._read_arrays(self._get_rank_path())
            if self._rank_arrays["generation"].tolist() != self._generation:
                raise ValueError(f"{self._get_rank_path()} belongs to another run")

    def register_images(self, fingerprint: bytes, dtype: np.dtype) -> None:
        """Record the digest and the working dtype of this rank's images, which a saved run must match."""
        self._fingerprint = fingerprint.hex()
        if self.saved_run is None:
            return
        with self._report_errors():
            if str(self._rank_arrays["images"]) != self._fingerprint:
                raise ValueError("it was made from other images")
            if self.saved_run.bank.dtype != dtype:
                raise ValueError(f"its bank has dtype {self.saved_run.bank.dtype}, expected {dtype}")

    def restore_learner(self, learner: Learner) -> None:
        assert self.saved_run is not None
        with self._report_errors():
            stored_state = learner.convert_state(select_by_prefix(self._rank_arrays, "state."))
            state = validate_state(stored_state, learner.get_state())
            learner.load_state(state)
            learner.seek_iteration(state, len(self.saved_run.steps))
        self._rank_arrays = {}

    def save_learner(self, learner: Learner, phase: str, seed: int, monitor: Monitor, *, force: bool) -> None:
        """Write the state if the write interval has elapsed, or if `force` is true."""
        if self._path is None:
            return
        communicator = self._communicator
        if not (
            force or communicator.reduce_any(communicator.rank == 0 and time.perf_counter() >= self._next_write_time)
        ):
            return
        start_time = time.perf_counter()
        self._generation += 1
        arrays = add_prefix(learner.get_state(), "state.")
        arrays |= {"images": self._fingerprint, "generation": self._generation}
        if communicator.size > 1:
            write_archive(self._get_rank_path(), _ARCHIVE_KIND, arrays)
            communicator.wait_for_ranks()
            arrays = {"generation": self._generation}
        if communicator.rank == 0:
            result_bank = learner.compute_result_bank()
            arrays |= pack_bank(result_bank)
            if result_bank is not learner.bank:
                arrays |= add_prefix(pack_bank(learner.bank), _ITERATE_PREFIX)
            arrays |= {"options": json.dumps(self.options), "phase": phase, "seed": seed}
            write_archive(self._path, _ARCHIVE_KIND, arrays | {"history": np.asarray(monitor.history)})
        communicator.wait_for_ranks()  # no rank may replace the previous generation while the main file names it
        end_time = time.perf_counter()
        self._next_write_time = end_time + _WRITE_INTERVAL_FACTOR * (end_time - start_time)
