import itertools
import tracemalloc

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import fastsep as fs
from fastsep.learning import learn as learn_module
from fastsep.learning.data import stream

PHOTOS = [
    reference.load_photo(400, 300)[top : top + 100, left : left + 100]
    for top in range(0, 400, 100)
    for left in range(0, 300, 100)
]
OPTIONS = {"n_filters": 8, "size": 6, "lam": 0.1, "batch_pixels": 40_000}


def compute_coding_objective(bank):
    return fs.encode(np.stack(PHOTOS), bank, 0.1, channel_axis=0, tol=0.01).objective


def learn_online(images, max_iter, **options):
    return fs.learn(images, method="online", tol=0, max_iter=max_iter, **OPTIONS | options)


@pytest.mark.parametrize("kind", ["separable", "dense"])
def test_objective_matches_the_batch_learner(kind):
    result = fs.learn(PHOTOS, kind=kind, method="online", **OPTIONS)
    objective = compute_coding_objective(result.bank)
    assert result.converged
    assert objective < 1.015 * compute_coding_objective(fs.learn(PHOTOS, kind=kind, **OPTIONS).bank)
    assert result.objective == pytest.approx(objective, rel=0.1)


def test_paths_short_iterators_and_any_order_give_one_bank(tmp_path):
    for index, photo in enumerate(PHOTOS):
        np.save(tmp_path / f"{index}.npy", photo)
    expected = learn_online(PHOTOS, 9, lam=None)
    assert expected.lam == pytest.approx(fs.learn(PHOTOS, 8, 6, tol=0, max_iter=0).lam)
    for images in tmp_path, iter(PHOTOS), PHOTOS[::-1]:
        assert_array_equal(learn_online(images, 9, lam=None).bank.to_dense(), expected.bank.to_dense())


def test_long_iterator_is_exhausted_in_constant_memory(monkeypatch):
    monkeypatch.setattr(stream, "_HEAD_PIXELS", 50_000)
    monkeypatch.setattr(learn_module, "_MAX_LOADED_VALUES", 100_000)
    learn_online(PHOTOS, 9)  # loads the kernels
    images = (photo.copy() for photo in PHOTOS * 40)
    tracemalloc.start()
    result = fs.learn(images, tol=1.0, **OPTIONS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.n_iter == 120
    assert next(images, None) is None
    assert peak_bytes < 16 * sum(photo.nbytes for photo in PHOTOS)


def test_endless_iterator_stops_at_max_iter():
    assert learn_online(itertools.cycle(PHOTOS), 3).n_iter == 3


def test_large_masked_image_is_split_into_crops(monkeypatch, rng):
    monkeypatch.setitem(stream._CROP_LENGTH_BY_NDIM, 2, 64)
    image = np.dstack([reference.load_photo(300, 300)] * 2)
    is_known = rng.random((300, 300)) < 0.8
    is_known[:150, :150] = False
    nan_bank, filled_bank = (
        learn_online(np.where(is_known[..., None], image, value), 20, weights=is_known, channel_axis=-1).bank
        for value in (np.nan, 1e6)
    )
    assert_array_equal(nan_bank.to_dense(), filled_bank.to_dense())
    assert compute_coding_objective(nan_bank) < 1.05 * compute_coding_objective(fs.learn(PHOTOS, **OPTIONS).bank)


@pytest.mark.parametrize(("size", "shape"), [((24,), (6000,)), ((4, 4, 5), (24, 24, 24))])
def test_planted_filters_of_signals_and_volumes_are_recovered(size, shape, rng):
    planted = reference.create_random_bank("separable", 3, size, rng)
    images = reference.create_planted_images(planted, [shape] * 6, rng)
    larger_size = tuple(length + 2 for length in size)
    result = fs.learn(images, 5, larger_size, method="online", boundary="wrap", lowpass=None)
    assert reference.match_filters(planted, result.bank).min() > 0.95


def test_invalid_image_in_a_list_is_named_before_any_iteration():
    with pytest.raises(ValueError, match=r"images\[12\] holds .*infinity"):
        fs.learn([*PHOTOS, PHOTOS[0] + np.inf], method="online", callback=pytest.fail)


def test_later_passes_sample_all_of_an_iterator(monkeypatch, rng):
    monkeypatch.setattr(stream, "_HEAD_PIXELS", 100_000)
    vertical_bars = reference.create_planted_images(fs.DenseBank(np.ones((1, 7, 1))), [(100, 100)] * 50, rng)
    images = [np.zeros((100, 100))] * 20 + vertical_bars[:10] + [image.T for image in vertical_bars[10:]]
    options = {"lowpass": None, "method": "online", "batch_pixels": 40_000}
    result = fs.learn(iter(images), 4, 7, **options)
    assert result.lam == pytest.approx(fs.learn(images, 4, 7, **options).lam, rel=0.2)
    assert reference.match_filters(fs.DenseBank(np.ones((1, 1, 7))), result.bank) > 0.95


def test_stack_on_disk_is_read_image_by_image():
    class DiskStack:
        shape = (len(PHOTOS), 100, 100)

        def __len__(self):
            return len(PHOTOS)

        def __getitem__(self, index):
            return PHOTOS[index]

        def __array__(self, *args, **options):
            raise MemoryError

    assert_array_equal(learn_online(DiskStack(), 2).bank.to_dense(), learn_online(PHOTOS, 2).bank.to_dense())
