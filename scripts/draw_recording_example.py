"""Draw the figure of docs/recordings.md."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sleepecg import get_toy_ecg

import fastsep as fs

ecg, rate = get_toy_ecg()
learned = fs.learn(ecg.astype(np.float32), n_filters=3, size=160, positive=True)
figure = Figure((12, 3.2), layout="constrained")
atom_axes, event_axes = figure.subplots(1, 2, width_ratios=[1, 3])
fs.plot.atoms(learned.bank, atom_axes)
fs.plot.events(
    learned.encode(ecg.astype(np.float32)), ax=event_axes, start=10 * rate, stop=25 * rate, sampling_rate=rate
)
figure.savefig(Path(__file__).parents[1] / "docs/recordings_ecg.png", dpi=80)
