import pickle
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import fastsep as fs


def stored_objects():
    rng = np.random.default_rng(0)
    banks = [
        reference.create_random_bank(kind, 3, (2, 3, 4), rng, np.float32)
        for kind in ("separable", "dense", "mixed", "chain")
    ]
    banks.append(banks[-1].chains[0])
    return [*banks, fs.Codes.from_dense(rng.random((2, 5, 4, 3)).round(), (2,)), fs.Codes.from_dense(np.zeros((1, 4)))]


@pytest.mark.parametrize("stored", stored_objects(), ids=repr)
def test_files_and_pickles_give_the_same_object(stored, tmp_path):
    stored.save(tmp_path / "no suffix")
    for copy in fs.load(tmp_path / "no suffix"), pickle.loads(pickle.dumps(stored)):
        assert repr(copy) == repr(stored)
        assert getattr(copy, "channel_axis", None) == getattr(stored, "channel_axis", None)
        assert_array_equal(copy.to_dense(), stored.to_dense(), strict=True)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"kind": "separable", "factor_0": [[1.0, 2.0]], "factor_1": [[3.0]]}, [[[3], [6]]]),
        ({"kind": "dense", "filters": [[1.0, 2.0]]}, [[1, 2]]),
        ({"kind": "mixed", "factor_0": [[1.0, 2.0]], "weights": [[2.0], [3.0]]}, [[2, 4], [3, 6]]),
        (
            {"kind": "codes", "shape": [2, 2], "channel_axis": [], "filters": [1], "positions": [0], "values": [5.0]},
            [[0, 0], [5, 0]],
        ),
    ],
)
def test_format_1_as_documented(arrays, expected, tmp_path):
    np.savez(tmp_path / "file.npz", fastsep_format=1, **arrays)
    assert_array_equal(fs.load(tmp_path / "file.npz").to_dense(), expected)


def test_results_pickle():
    coded = fs.encode(reference.load_photo(), fs.pretrained())
    assert_array_equal(pickle.loads(pickle.dumps(coded)).reconstruct(), coded.reconstruct())
    learned = fs.learn([reference.load_photo()], 2, 3, tol=0, max_iter=1)
    assert_array_equal(pickle.loads(pickle.dumps(learned)).bank.to_dense(), learned.bank.to_dense())


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    fs.pretrained().save(tmp_path / "bank.npz")

    def fill_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.raises(OSError, match="No space"):
        fs.pretrained("dense-8").save(tmp_path / "bank.npz")
    assert fs.load(tmp_path / "bank.npz").size == (12, 12)
    assert [path.name for path in tmp_path.iterdir()] == ["bank.npz"]


CODES = {
    "fastsep_format": 1,
    "kind": "codes",
    "shape": [2, 3],
    "channel_axis": [],
    "filters": [0, 0],
    "values": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": 1}, "not a fastsep file"),
        ({"fastsep_format": 2, "kind": "dense"}, "newer"),
        ({"fastsep_format": 1, "kind": "dense"}, "lacks"),
        ({"fastsep_format": 1, "kind": "dense", "filters": np.array([{}])}, "damaged"),
        ({"fastsep_format": 1, "kind": "dense", "filters": [[np.nan]]}, "NaN"),
        ({**CODES, "positions": [0, 3]}, "positions must be"),
        ({**CODES, "positions": [1, 1]}, "twice"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(arrays, cause, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=f"bad.npz.*{cause}"):
        fs.load(tmp_path / "bad.npz")


@pytest.mark.parametrize("length", [0, 100, -30])
def test_a_truncated_file(length, tmp_path):
    path = Path(tmp_path / "cut.npz")
    fs.pretrained().save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"cut\.npz.*damaged"):
        fs.load(path)
