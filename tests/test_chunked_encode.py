"""`encode` of array stores, held to the solve in memory and to an independent certificate of the whole problem."""

import pickle
import shutil
import tracemalloc
from types import SimpleNamespace

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import reference
import zarr
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs
from fastsep import _stores
from fastsep.coding.chunked import solve

BANK = fs.pretrained("separable-8")[:12]
PHOTO = reference.load_photo(130, 150)  # four chunks


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_stores, "_MAX_LOADED_SIZE", 1000)
    monkeypatch.setattr(solve, "_MAX_CHUNK_SIZES", {1: 3000, 2: 80**2, 3: 20**3})
    monkeypatch.setattr(solve, "_MIN_DASK_CHUNK_SIZES", {2: 80**2})


class RecordingStore:
    """A store that records the size of each read."""

    chunks = None

    def __init__(self, array):
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.read_sizes = []

    def __getitem__(self, region):
        self.read_sizes.append(self._array[region].size)
        return self._array[region].copy()


def assert_reconstructions_agree(result, expected, threshold):
    """At the default `tol`, a solve in memory is up to 0.25 thresholds from the optimum's image, 0.025 in RMS."""
    difference = (result.reconstruct() - expected.reconstruct()).astype(float) / threshold
    assert np.abs(difference).max() < 0.5
    assert np.sqrt(np.mean(difference**2)) < 0.05


def assert_matches_solve_in_memory(image, bank, store=None, lam_tolerance=1e-4, **options):
    expected = fs.encode(image, bank, **options | {"tol": 1e-3})
    store = RecordingStore(image) if store is None else store
    result = fs.encode(store, bank, **options)
    assert result.converged
    assert result.image is store  # so it was not loaded whole
    assert result.lam == pytest.approx(expected.lam, rel=lam_tolerance)
    assert (result.codes.shape, result.codes.dtype) == (expected.codes.shape, expected.codes.dtype)
    assert result.objective == pytest.approx(expected.objective, rel=2e-3)
    assert (1 - result.gap) * result.objective <= expected.objective * (1 + 1e-5)
    assert_reconstructions_agree(result, expected, expected.lam / bank.typical_norm)
    return result, expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tol": 1e-3},
        {"boundary": "wrap", "lam": 0.02},
        {"lowpass": None, "positive": True, "lam": 0.3},
        {"weights": np.linspace(0, 2, PHOTO.size, dtype=np.float32).reshape(PHOTO.shape), "lam": 0.05},
        {"l1_weights": np.linspace(0.5, 2, len(BANK))},
        {"l1_weights": np.linspace(0.5, 2, PHOTO.shape[1])[None, None], "boundary": "wrap"},
    ],
    ids=lambda options: ", ".join(options),
)
def test_certificate_holds_for_the_whole_problem(options):
    result, expected = assert_matches_solve_in_memory(PHOTO, BANK, **options)
    low = 0 if result.low is None else result.low
    assert_allclose(low, 0 if expected.low is None else expected.low, atol=1e-5)
    l1_weights = options.get("l1_weights", np.ones(1))
    objective, gap = reference.compute_certificate(
        BANK.to_dense(),
        PHOTO - low,
        result.codes.to_dense(),
        result.lam,
        result.boundary,
        options.get("weights", 1.0),
        l1_weights[:, None, None] if l1_weights.ndim == 1 else l1_weights,
        options.get("positive", False),
    )
    assert result.objective == pytest.approx(objective, rel=1e-5)
    assert result.gap == pytest.approx(gap, rel=0.05, abs=1e-5)
    assert result.gap <= options.get("tol", 0.05)


def test_chunks_leave_no_seams():
    errors = fs.encode(RecordingStore(PHOTO), BANK).residual - fs.encode(PHOTO, BANK, tol=1e-4).residual
    is_seam = np.zeros(PHOTO.shape, bool)
    is_seam[55:75] = True
    is_seam[:, 65:85] = True
    assert errors[is_seam].std() < 1.3 * errors[~is_seam].std()


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_signal_and_volume_are_coded_in_chunks(boundary, rng):
    signal = reference.synthesize_recording(rng, 10_000)
    assert_matches_solve_in_memory(signal, reference.WAVELETS, lam=0.1, boundary=boundary, tol=0.01)
    bank = reference.create_random_bank("separable", 2, (3, 2, 3), rng, np.float32)
    volume = rng.standard_normal((30, 41, 9), np.float32)
    assert_matches_solve_in_memory(volume, bank, boundary=boundary, tol=0.01)


def test_blank_channel_is_ignored_and_one_of_another_scale_gets_its_own_lam():
    image = np.stack([PHOTO, PHOTO[::-1], 100 * PHOTO[:, ::-1], 0 * PHOTO], axis=1)
    expected = fs.encode(image, BANK, channel_axis=1)
    result = fs.encode(RecordingStore(image), BANK, channel_axis=1)
    assert_allclose(result.channel_lams, expected.channel_lams, rtol=1e-4)
    assert_reconstructions_agree(result, expected, expected.channel_lams)


def test_bank_with_channels_and_stack_of_small_images_are_coded_in_chunks():
    image = np.stack([PHOTO, PHOTO[::-1], PHOTO[:, ::-1]])
    assert_matches_solve_in_memory(image, fs.pretrained("colour-8"), channel_axis=0)
    patches = PHOTO.reshape(5, 26, 6, 25)
    assert_matches_solve_in_memory(patches, BANK, lam=0.05, channel_axis=(0, 2))


@pytest.mark.parametrize("value", [np.nan, -9999, -3e38])
@pytest.mark.parametrize("width", [75, 90], ids=["up to a seam", "across a seam"])
def test_chunks_of_unknown_pixels_or_of_a_no_data_value_do_not_affect_the_others(value, width):
    image = PHOTO.copy()
    image[:, :width] = value
    assert_matches_solve_in_memory(image, BANK, lam_tolerance=2e-3)


def test_default_lam_ignores_padding_and_hot_pixels():
    padded = np.pad(PHOTO - PHOTO.mean(), [(0, 0), (0, 170)])
    spiked = PHOTO.copy()
    spiked[[10, 100], [20, 140]] = [60, 70]
    for image in padded, spiked:
        result = fs.encode(RecordingStore(image), BANK, tol=0, max_iter=0)
        assert result.lam == pytest.approx(fs.encode(image, BANK, tol=0, max_iter=0).lam, rel=0.1)


@pytest.mark.parametrize("image", [PHOTO * np.float32(1e-24), PHOTO * np.float64(1e100), (PHOTO * 1e9).astype(">i4")])
def test_extreme_units_give_the_same_result(image):
    assert_matches_solve_in_memory(image, BANK)


def test_constant_image_has_no_codes():
    result = fs.encode(RecordingStore(np.full(PHOTO.shape, -5, np.int8)), BANK)
    assert (result.codes.nnz, result.converged) == (0, True)
    assert_array_equal(result.reconstruct(), -5)


def test_warm_start_continues_from_the_codes():
    store = RecordingStore(PHOTO)
    first = fs.encode(store, BANK, 0.05)
    assert fs.encode(store, BANK, 0.05, init=first).n_iter == 0
    for lam in 0.03, 0.08:
        warm = fs.encode(store, BANK, lam, init=first)
        assert warm.objective == pytest.approx(fs.encode(PHOTO, BANK, lam).objective, rel=2e-3)


def test_iteration_limits_and_callback_end_the_passes():
    store = RecordingStore(PHOTO)
    assert fs.encode(store, BANK, tol=0, max_iter=4).history.n_iter.tolist() == [4]
    with pytest.warns(fs.ConvergenceWarning, match="max_iter=2") as warnings:
        assert not fs.encode(store, BANK, tol=1e-4, max_iter=2).converged
    assert len(warnings) == 1

    def stop_solve(step):
        raise StopIteration

    assert len(fs.encode(store, BANK, tol=1e-5, callback=stop_solve).history) == 1


@pytest.mark.parametrize("options", [{"max_l1": 20}, {"solver": "fista", "tol": 0, "max_iter": 1}])
def test_other_problems_and_solvers_load_the_store_whole(options):
    image = PHOTO[:40, :40]
    assert fs.encode(RecordingStore(image), BANK, **options).objective == fs.encode(image, BANK, **options).objective


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.where(PHOTO[-1, -1] == PHOTO, np.inf, PHOTO), {}, "image holds infinity"),
        (PHOTO * np.nan, {}, "no pixel of image is known"),
        (PHOTO + 1j, {}, "real numbers"),
        (np.dstack([PHOTO] * 3), {}, "channel_axis"),
        (PHOTO, {"weights": PHOTO.T}, "weights has shape"),
        (PHOTO, {"weights": -PHOTO}, "weights must not be negative"),
        (PHOTO, {"l1_weights": np.ones(5)}, "l1_weights has shape"),
    ],
)
def test_invalid_input_is_refused_as_in_memory(image, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fs.encode(RecordingStore(image), BANK, **options)


def test_full_temporary_directory_is_reported(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match=r"the smooth part needs.*TMPDIR"):
        fs.encode(RecordingStore(PHOTO), BANK)


def test_memmap_zarr_and_hdf5_give_one_result_that_outlives_the_file(tmp_path):
    image = (255 * PHOTO).astype(np.uint8)
    weights = 1 + PHOTO
    np.save(tmp_path / "image.npy", image)
    memmap = np.load(tmp_path / "image.npy", mmap_mode="r")
    expected, _ = assert_matches_solve_in_memory(image, BANK, memmap, weights=weights)
    from_zarr = fs.encode(zarr.array(image, chunks=(64, 64)), BANK, weights=zarr.array(weights), workers=1)
    assert_allclose(from_zarr.residual, image - expected.reconstruct(), atol=1e-4)
    with h5py.File(tmp_path / "image.h5", "w") as file:
        from_hdf5 = fs.encode(file.create_dataset("image", data=image), BANK, weights=weights)
    from_hdf5.save(tmp_path / "result.npz")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, image.shape)
    for result in from_zarr, from_hdf5, pickle.loads(pickle.dumps(from_hdf5)), fs.load(tmp_path / "result.npz"):
        assert_array_equal(result.codes.to_dense(), expected.codes.to_dense())
        assert_allclose(result.reconstruct(out=out), expected.reconstruct(), atol=1e-4)


def test_dask_array_gives_the_same_result_with_a_lazy_smooth_part(tmp_path):
    image = np.ma.masked_greater(PHOTO, 0.85)
    with dask.config.set(scheduler="synchronous"):
        source = da.from_array(image, (50, 70), asarray=False)
        result, expected = assert_matches_solve_in_memory(image, BANK, source, boundary="wrap")
        assert isinstance(result.low, da.Array)
        result.save(tmp_path / "result.npz")
        assert_allclose(fs.load(tmp_path / "result.npz").low, expected.low, atol=1e-5)
        assert_array_equal(np.isnan(result.residual), image.mask)


def test_dask_array_of_unknown_size_is_refused():
    source = da.from_array(PHOTO, 50)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        fs.encode(source[source[:, 0] > 0.5], BANK)


def test_source_of_a_lazy_smooth_part_is_refused_as_out():
    source = zarr.array(PHOTO, chunks=(80, 80))
    result = fs.encode(da.from_zarr(source), BANK, 0.1, tol=0, max_iter=0)
    with pytest.raises(ValueError, match="out overlaps"):
        result.reconstruct(out=source)


def test_peak_memory_follows_the_chunk_size(monkeypatch):
    monkeypatch.setitem(solve._MAX_CHUNK_SIZES, 2, 130**2)
    store = RecordingStore((255 * np.tile(PHOTO, (5, 5))).astype(np.uint8))
    fs.encode(RecordingStore(PHOTO), BANK, 1.0)  # loads the kernels
    tracemalloc.start()
    result = fs.encode(store, BANK, 200, tol=0, max_iter=2, workers=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.codes.nnz > 0
    assert max(store.read_sizes) < 3 * 130**2
    assert peak_bytes < 5 * np.prod(store.shape)  # in memory it is 28 bytes a pixel
