import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.learning.data import stream
from fastsep.learning.methods import working_set
from fastsep.learning.state import STATE_SCHEMA

PHOTOS = [reference.load_photo(260, 200), reference.load_photo(200, 50)[130:], reference.load_photo(200, 300)[:, 100:]]
OPTIONS = {"n_filters": 5, "size": 5, "batch_pixels": 30_000, "tol": 0}
# Each released checkpoint holds three iterations of `learn(RELEASED_IMAGE, 2, 3, method=method)`.
RELEASED_DIRECTORY = Path(__file__).with_name("released") / "checkpoints"
RELEASED_IMAGE = np.arange(20 * 24).reshape(20, 24) ** 2 % 17
for_all_methods = pytest.mark.parametrize("method", ["working-set", "online", "apg", "split"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


def learn_small(path, method, max_iter, **options):
    return fs.learn(RELEASED_IMAGE, 2, 3, method=method, tol=0, max_iter=max_iter, checkpoint=path, **options)


def read_arrays(path):
    with np.load(path) as archive:
        return dict(archive)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"boundary": "wrap", "weights": [photo > 0.2 for photo in PHOTOS], "kind": "dense"},
        {"loss": "absolute"},
        {"method": "online"},
        {"method": "apg"},
        {"method": "split"},
        {"method": "split", "kind": "dense"},
    ],
    ids=lambda options: " ".join(value for value in options.values() if isinstance(value, str)),
)
def test_resuming_gives_the_same_bank(options, path):
    expected = fs.learn(PHOTOS, max_iter=18, **OPTIONS, **options)
    steps = []
    for max_iter in 0, 1, 4, 7, 18, 18:
        result = fs.learn(PHOTOS, max_iter=max_iter, checkpoint=path, callback=steps.append, **OPTIONS, **options)
    assert [step.n_iter for step in steps] == list(range(1, 19))
    assert_array_equal(result.history.objective, expected.history.objective)
    assert result.objective == expected.objective
    for bank in result.bank, fs.load(path):
        assert_array_equal(bank.to_dense(), expected.bank.to_dense())


@pytest.mark.parametrize("max_batch_count", [1, 16])
def test_run_resumes_with_other_batches(max_batch_count, monkeypatch, path):
    """The tiles depend on the release and on the processor."""
    expected = fs.learn(PHOTOS, max_iter=7, **OPTIONS)
    fs.learn(PHOTOS, max_iter=6, checkpoint=path, **OPTIONS)
    assert len(read_arrays(path)["state.learner.in_residual"]) > 1
    partition_tiles = CpuWorkingSet.partition_tiles
    monkeypatch.setattr(CpuWorkingSet, "partition_tiles", lambda *arguments: partition_tiles(*arguments)[::-1])
    monkeypatch.setattr(working_set, "_MAX_BATCH_COUNT", max_batch_count)
    assert fs.learn(PHOTOS, max_iter=7, checkpoint=path, **OPTIONS).objective == pytest.approx(
        expected.objective, rel=0.02
    )

    # The run's residual equals one that is computed from its codes alone.
    arrays = read_arrays(path)
    monkeypatch.setattr(working_set, "_MAX_RESIDUAL_ERROR", -1)
    fs.learn(PHOTOS, max_iter=7, checkpoint=path, **OPTIONS)
    assert_allclose(arrays["state.residuals"], read_arrays(path)["state.residuals"], atol=1e-5)


@pytest.mark.parametrize("interrupted_iteration", [1, 3])
def test_chains_resume(interrupted_iteration, path):
    def raise_interrupt(step):
        if step.n_iter == interrupted_iteration:
            raise KeyboardInterrupt

    options = {**OPTIONS, "n_filters": 2, "kind": "chain", "max_iter": 5}
    with pytest.raises(KeyboardInterrupt):
        fs.learn(PHOTOS, checkpoint=path, callback=raise_interrupt, **options)
    resumed = fs.learn(PHOTOS, checkpoint=path, **options)
    assert_array_equal(resumed.bank.to_dense(), fs.learn(PHOTOS, **options).bank.to_dense())


def test_long_iterator_resumes_only_with_the_same_items(monkeypatch, path):
    monkeypatch.setattr(stream, "_HEAD_PIXELS", 50_000)

    def learn_filters(images, max_iter, **options):
        return fs.learn(iter(images), method="online", max_iter=max_iter, **OPTIONS, **options).bank.to_dense()

    learn_filters(PHOTOS * 6, 8, checkpoint=path)
    with pytest.raises(ValueError, match="other images"):
        learn_filters(PHOTOS + PHOTOS[::-1] * 5, 12, checkpoint=path)
    assert_array_equal(learn_filters(PHOTOS * 6, 12, checkpoint=path), learn_filters(PHOTOS * 6, 12))


@pytest.mark.parametrize(
    ("changed_arguments", "message"),
    [
        ({"images": [PHOTOS[0] + 1e-3, *PHOTOS[1:]]}, "other images"),
        ({"weights": [photo > 0.2 for photo in PHOTOS]}, "other images"),
        ({"lam": 0.3}, "lam was None, not 0.3"),
        ({"lowpass": 2}, "lowpass was"),
        ({"rng": 1}, "rng was 0"),
        ({"size": 6}, "size was"),
        ({"method": "apg"}, "method was"),
    ],
)
def test_checkpoint_of_another_run_is_refused_and_unchanged(changed_arguments, message, path):
    arguments = {"images": PHOTOS, "max_iter": 2, "checkpoint": path, **OPTIONS}
    fs.learn(**arguments)
    content = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        fs.learn(**arguments | changed_arguments)
    assert path.read_bytes() == content


def test_missing_option_takes_its_default(path):
    learn_small(path, "working-set", 2)
    arrays = read_arrays(path)
    options = json.loads(str(arrays["options"]))
    del options["boundary"]
    np.savez(path, **arrays | {"options": json.dumps(options)})
    with pytest.raises(ValueError, match="boundary was 'constant', not 'wrap'"):
        learn_small(path, "working-set", 3, boundary="wrap")
    assert learn_small(path, "working-set", 3).n_iter == 3


def list_corruptions(key, array):
    """Invalid replacements for an array of a checkpoint."""
    corruptions = [np.stack([array, array]), np.array("text")]
    if array.ndim and key != "history":  # a shorter history is only detectable for some methods
        corruptions += [array[:1] if len(array) > 1 else array[:0], array.ravel()[0]]
    if array.dtype.kind in "fc":
        corruptions.append(np.full_like(array, np.nan))
    if array.dtype.kind == "i":
        corruptions += [np.full_like(array, -1), array + 0.5]
    if array.dtype.kind == "i" and array.ndim:
        corruptions.append(array + 10**6)
    if key in ("history", "state.codes.positions"):
        corruptions.append(np.zeros_like(array))
    return corruptions


@for_all_methods
def test_every_inconsistent_or_missing_array_is_refused(method, path):
    learn_small(path, method, 3)
    arrays = read_arrays(path)
    for key in sorted(arrays.keys() - {"fastsep_format"}):
        array = arrays[key]
        other_arrays = {name: value for name, value in arrays.items() if name != key}
        for replacement in [{}, *({key: corruption} for corruption in list_corruptions(key, array))]:
            np.savez(path, **other_arrays, **replacement)
            with pytest.raises(ValueError, match=r"run\.npz"):
                learn_small(path, method, 4)
                pytest.fail(f"resumed with {key} = {replacement}")


def test_file_that_is_no_checkpoint_is_not_overwritten(tmp_path):
    fs.pretrained().save(tmp_path / "bank")
    (tmp_path / "notes").write_text("text")
    for name, message in ("bank", "not a checkpoint"), ("notes", "not a fastsep file"):
        with pytest.raises(ValueError, match=message):
            fs.learn(PHOTOS, checkpoint=tmp_path / name)
    assert (tmp_path / "notes").read_text() == "text"


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_run_resumes_after_sigkill(tmp_path, path):
    options = {**OPTIONS, "max_iter": 400}
    expected = fs.learn(PHOTOS[:1], **options)
    np.save(tmp_path / "photo.npy", PHOTOS[0])
    script = (
        "import fastsep as fs, fastsep.learning.checkpoint as checkpoint\n"
        "checkpoint._WRITE_INTERVAL_FACTOR = 0\n"  # so that the signal arrives during a write
        f"fs.learn('photo.npy', checkpoint='run.npz', callback=lambda step: print(flush=True), **{options})"
    )
    for delay in 0.0, 0.011, 0.023:
        with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as process:
            assert all(process.stdout.readline() for _ in range(3))
            time.sleep(delay)
            process.kill()
    steps = []
    result = fs.learn(tmp_path / "photo.npy", checkpoint=path, callback=steps.append, **options)
    assert 6 < steps[0].n_iter < 400
    assert_array_equal(result.bank.to_dense(), expected.bank.to_dense())


@for_all_methods
def test_released_checkpoint_resumes(method, path):
    shutil.copy(RELEASED_DIRECTORY / f"{method}.npz", path)
    stored_filters = fs.load(path).to_dense()
    steps = []
    assert_allclose(learn_small(path, method, 3, callback=steps.append).bank.to_dense(), stored_filters)
    history = learn_small(path, method, 4, callback=steps.append).history
    assert [step.n_iter for step in steps] == [4]
    assert history.objective[3] == pytest.approx(history.objective[2], rel=0.1)


@pytest.mark.parametrize("method", ["working-set", "online"])
def test_released_checkpoint_of_wide_integers_resumes_in_float32(method, path):
    """Each holds three iterations on this image, which a new run keeps in float64."""
    image = RELEASED_IMAGE * (1 << 24) + 1
    shutil.copy(RELEASED_DIRECTORY / f"{method}-wide-integers.npz", path)
    steps = []
    result = fs.learn(image, 2, 3, method=method, tol=0, max_iter=4, checkpoint=path, callback=steps.append)
    assert [step.n_iter for step in steps] == [4]
    assert result.history.objective[3] == pytest.approx(result.history.objective[2], rel=0.1)
    assert result.bank.dtype == np.float32
    assert fs.learn(image, 2, 3, method=method, tol=0, max_iter=1).bank.dtype == np.float64


@pytest.mark.parametrize(
    "option",
    [
        {"positive": True},
        {"l1_weights": [1, 2]},
        {"penalty": fs.penalties.ElasticNet(0.1)},
        {"loss": "absolute"},
        {"zero_mean": True},
        {"nonnegative": True},
        {"support": np.ones((2, 3, 3), bool)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_released_checkpoint_is_refused_under_a_new_option(option, path):
    shutil.copy(RELEASED_DIRECTORY / "working-set.npz", path)
    with pytest.raises(ValueError, match=f"{next(iter(option))} was"):
        learn_small(path, "working-set", 4, **option)


@for_all_methods
def test_state_has_the_keys_of_the_released_checkpoint(method, path):
    learn_small(path, method, 3)
    assert read_arrays(path).keys() == read_arrays(RELEASED_DIRECTORY / f"{method}.npz").keys()


def test_manual_lists_every_key_of_the_schema():
    manual = (Path(__file__).parents[1] / "docs" / "formats.md").read_text()
    assert [key for key in STATE_SCHEMA if f"`{key}`" not in manual] == []
