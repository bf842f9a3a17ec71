"""Learning on the training set, against 200 iterations of SPORCO's fastest learner."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import fastsep as fs

from .common import SPORCO_PROBLEM, Row, create_speedup_row, measure_seconds, run_script, score_bank
from .inputs import load_training_set

_SPORCO_ITERATION_COUNT = 200
_TARGET_SCORES = {"separable": 1205, "dense": 1128.8}

_SPORCO_SCRIPT = f"""
import numpy as np
from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

images = np.load("images.npy").transpose(1, 2, 0).copy()
initial_filters = np.random.default_rng(0).standard_normal((12, 12, 36), np.float32)
options = {{"MaxMainIter": {_SPORCO_ITERATION_COUNT}, "CBPDN": {{"rho": 5.5}}, "CCMOD": {{"L": 280.0}}}}
options = ConvBPDNDictLearn.Options(options, dmethod="pgm")
learner = ConvBPDNDictLearn(initial_filters, images, 0.1, options, dmethod="pgm")
np.save("sporco.npy", learner.solve())
print(learner.timer.elapsed("solve"))
"""
_FASTSEP_SCRIPT = """
import numpy as np
import fastsep as fs

result = fs.learn(np.load("images.npy"), 36, 12, 0.1, boundary="wrap", lowpass=None, {options})
result.bank.save("bank.npz")
print(np.median(np.diff(result.history.seconds)), result.history.seconds[-1], result.n_iter)
"""


def measure_rows(data_directory: Path) -> Iterator[Row]:
    images = load_training_set(data_directory)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        np.save(directory / "images.npy", images)
        (peer_seconds,), peer_megabytes = run_script(_SPORCO_SCRIPT, cwd=directory)
        peer_note = f"score {score_bank(fs.DenseBank.from_sporco(np.load(directory / 'sporco.npy')), images):.1f}"

        default_scores = {}
        for kind, target in _TARGET_SCORES.items():
            learn = partial(fs.learn, images, 36, 12, 0.1, kind=kind, **SPORCO_PROBLEM)
            default_scores[kind] = score_bank(learn().bank, images)
            seconds = measure_seconds(learn, 3)
            note = f"score {default_scores[kind]:.1f}"
            yield create_speedup_row(f"learn {kind}, all defaults", seconds, peer_seconds, note, peer_note)

            max_iter = next(
                count for count in range(3, 200, 4) if score_bank(learn(tol=0, max_iter=count).bank, images) <= target
            )
            seconds = measure_seconds(partial(learn, tol=0, max_iter=max_iter), 3)
            note = f"{max_iter} iterations"
            yield create_speedup_row(f"learn {kind} to a score of {target}", seconds, peer_seconds, note)

        megabytes = run_script(_FASTSEP_SCRIPT.format(options=""), cwd=directory).peak_megabytes
        ratio = f"{peer_megabytes / megabytes:.0f}x"
        yield Row("peak memory of that process", f"{megabytes} MB", f"{peer_megabytes} MB", ratio)

        for method, kind in ("split", "separable"), ("split", "dense"), ("apg", "separable"), ("apg", "dense"):
            script = _FASTSEP_SCRIPT.format(options=f"method={method!r}, kind={kind!r}")
            (iteration_seconds, total_seconds, iteration_count), megabytes = run_script(script, cwd=directory)
            excess = score_bank(fs.load(directory / "bank.npz"), images) / default_scores[kind] - 1
            yield create_speedup_row(
                f"one iteration of `{method}`, {kind}",
                iteration_seconds,
                peer_seconds / _SPORCO_ITERATION_COUNT,
                f"{megabytes} MB; {iteration_count:.0f} in {total_seconds:.0f} s, score {excess:+.2%} on the default's",
            )
