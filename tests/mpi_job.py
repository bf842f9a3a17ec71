"""The script that each rank of test_mpi.py runs. Every rank pickles its results."""

import os
import pickle
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import reference
from mpi4py import MPI

import fastsep as fs
from fastsep.backends.common.workers import get_worker_count
from fastsep.learning.data import stream

COMM = MPI.COMM_WORLD
OUTPUT_DIRECTORY = Path(sys.argv[1])
CHECKPOINT_PATH = OUTPUT_DIRECTORY / "checkpoint"
IS_LAST_RANK = COMM.rank == COMM.size - 1
PHOTOS = [reference.load_photo(400, 300)[top : top + 130 + top // 20, top // 2 :][:, :130] for top in range(0, 270, 45)]
PARTITIONS = {1: [PHOTOS], 2: [PHOTOS[4:], PHOTOS[:4]], 4: [[], PHOTOS[::-3], PHOTOS[1::3], PHOTOS[::3]]}
LOCAL_PHOTOS = PARTITIONS[COMM.size][COMM.rank]
OPTIONS = {"n_filters": 6, "size": 6, "batch_pixels": 30_000, "tol": 0, "max_iter": 10, "comm": COMM}


def learn_bank(images=LOCAL_PHOTOS, **options):
    return fs.learn(images, **OPTIONS | options)


def catch_error(**options):
    try:
        learn_bank(**options)
    except BaseException as error:
        return error


def raise_on_last_rank(error):
    def raise_error(step):
        if IS_LAST_RANK and step.n_iter == 3:
            raise error

    return raise_error


def interrupt_waiting_rank(step):
    """The last rank gets SIGINT while it waits for rank 0 in a collective operation."""
    if step.n_iter == 3 and IS_LAST_RANK:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    if step.n_iter == 3 and COMM.rank == 0:
        time.sleep(0.5)


signal.signal(signal.SIGINT, signal.default_int_handler)
results = {}
for method in "working-set", "online", "apg", "split":
    for kind in "separable", "dense":
        results[method, kind] = learn_bank(method=method, kind=kind)
bank_with_unused_filter = fs.SeparableBank(np.ones((2, 6)), [np.ones(6), [1, -1] * 3])
stripes = [np.repeat(photo[:, :1], 30, axis=1) for photo in LOCAL_PHOTOS]
results["reseeded"] = learn_bank(stripes, n_filters=2, init=bank_with_unused_filter, boundary="wrap")
results["weighted"] = learn_bank(weights=[photo > 0.1 if photo is PHOTOS[0] else None for photo in LOCAL_PHOTOS])
defective_photos = [photo * (1000 if photo is PHOTOS[0] else 1) * 1e-24 for photo in LOCAL_PHOTOS]
for photo in defective_photos:
    photo[:10] = np.nan
results["defective"] = learn_bank(defective_photos)
color_photos = [np.stack([photo, photo[::-1]], axis=-1) for photo in LOCAL_PHOTOS]
for method in "working-set", "online", "split":
    results[f"multichannel {method}"] = learn_bank(color_photos, method=method, channel_axis=-1, multichannel=True)
results["joint"] = learn_bank(color_photos, channel_axis=-1, penalty=fs.penalties.Joint(0.05))
ridge = SimpleNamespace(
    compute_value=lambda maps: np.square(maps).sum() / 2 + 1, apply_prox=lambda u, step: u / (1 + step)
)
results["user penalty"] = replace(learn_bank(penalty=ridge, max_iter=3), coding_options=None)  # lambdas do not pickle
results["absolute"] = learn_bank(loss="absolute", max_iter=4)
stream._HEAD_PIXELS = 40_000
results["streamed"] = learn_bank(iter((PHOTOS * 4)[COMM.rank :: COMM.size]), method="online")
results["interrupt"] = catch_error(callback=interrupt_waiting_rank, max_iter=10_000)
learn_bank(max_iter=4, checkpoint=CHECKPOINT_PATH)
results["resumed"] = learn_bank(checkpoint=CHECKPOINT_PATH)
results["new seed"] = learn_bank(rng=None, max_iter=1)
results["stopped"] = learn_bank(callback=raise_on_last_rank(StopIteration))
learn_bank(max_iter=1, callback=lambda step: results.update(worker_count=get_worker_count()))
results["errors"] = {
    "infinity": catch_error(images=[np.full((9, 9), np.inf)] if IS_LAST_RANK else LOCAL_PHOTOS),
    "lam must be": catch_error(lam=-1 if IS_LAST_RANK else 1),
    "from the callback": catch_error(callback=raise_on_last_rank(ZeroDivisionError("from the callback"))),
    "other images": catch_error(images=LOCAL_PHOTOS[1:] if IS_LAST_RANK else LOCAL_PHOTOS, checkpoint=CHECKPOINT_PATH),
    "images is empty": catch_error(images=[]),
}
if COMM.size > 1:
    results["errors"]["different options"] = catch_error(n_filters=6 + IS_LAST_RANK)
(OUTPUT_DIRECTORY / f"{COMM.rank}.pickle").write_bytes(pickle.dumps(results))
