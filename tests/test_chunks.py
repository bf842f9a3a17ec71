"""Restoration of large arrays: chunks, memmaps, `out` and Dask."""

import mmap
import tracemalloc
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import reference
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from restoration_data import add_noise, compute_rms, create_cells, create_random_mask
from scipy import ndimage

import fastsep as fs
from fastsep.coding.chunked import solve
from fastsep.restoration.chunks import layout

CLEAN = reference.load_photo(290, 270)
NOISY = add_noise(CLEAN, 0.1)
MASK = create_random_mask(CLEAN.shape, 0.4)
MASK[120:140, 110:160] = True
CALLS_AND_TOLERANCES = {
    "denoise": (fs.denoise, 1e-5),
    "denoise, known sigma": (partial(fs.denoise, sigma=0.1), 1e-5),
    "denoise l1": (partial(fs.denoise, method="l1"), 1e-3),
    "inpaint": (partial(fs.inpaint, mask=MASK), 3e-3),
    "inpaint l1": (partial(fs.inpaint, mask=MASK, method="l1"), 5e-3),
}
# Each call with the rows of the image that it restores. The slower ones get a single row of chunks.
STRIP = slice(110, 150)
CALLS_AND_ROWS = {
    "denoise": (fs.denoise, slice(None)),
    "denoise, known sigma": (partial(fs.denoise, sigma=0.1), STRIP),
    "denoise l1": (partial(fs.denoise, method="l1"), STRIP),
    "inpaint": (partial(fs.inpaint, mask=MASK[STRIP]), STRIP),
    "inpaint l1": (partial(fs.inpaint, mask=MASK[STRIP], method="l1"), STRIP),
}
each_call = pytest.mark.parametrize(("call", "rows"), CALLS_AND_ROWS.values(), ids=CALLS_AND_ROWS)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(layout, "_MAX_CORE_LENGTH", {1: 500, 2: 140, 3: 40})
    monkeypatch.setattr(layout, "_HALOS_PER_CORE", 2)


def forbid_computation():
    def raise_error(*args, **options):
        raise AssertionError("the Dask array was computed during the call")

    return dask.config.set(scheduler=raise_error)


@pytest.mark.parametrize(("call", "tolerance"), CALLS_AND_TOLERANCES.values(), ids=CALLS_AND_TOLERANCES)
def test_chunks_leave_no_seams(call, tolerance, request):
    unchunked = call(NOISY)
    request.getfixturevalue("small_chunks")
    chunked = call(NOISY)
    assert 0 < np.std(chunked - unchunked) < tolerance
    assert np.std((chunked - unchunked)[:, 120:136]) < 3 * tolerance


@each_call
def test_chunked_results_do_not_depend_on_workers(call, rows, small_chunks):
    assert_array_equal(call(NOISY[rows], workers=3), call(NOISY[rows], workers=1))


PSF = np.ones((3, 5)) / 15
VOLUME = create_cells((14, 18, 100))
# Each call with its input, and the root mean square that its chunks may change.
INVERSE_CASES = {
    "deblur": (partial(fs.deblur, psf=PSF), add_noise(ndimage.convolve(CLEAN, PSF), 0.01)[100:140], 1e-3),
    "upscale": (partial(fs.upscale, factor=(2, 3)), CLEAN[100:120], 1e-4),
    "upscale volume": (partial(fs.upscale, factor=(2, 1, 1)), VOLUME[::2], 2e-3),
    "denoise volume": (fs.denoise, add_noise(VOLUME, 0.1), 4e-3),
}


@pytest.mark.parametrize(("call", "image", "tolerance"), INVERSE_CASES.values(), ids=INVERSE_CASES)
def test_deblurring_upscaling_and_volumes_leave_no_seams_and_are_lazy(call, image, tolerance, request):
    unchunked = call(image)
    request.getfixturevalue("small_chunks")
    out = np.empty_like(unchunked)
    assert call(image, out=out) is out
    assert 0 < compute_rms(out - unchunked) < tolerance
    with forbid_computation():
        result = call(da.from_array(image, 37))
    assert_array_equal(result.compute(), out)


def test_volume_is_denoised_in_chunks(small_chunks, rng):
    bank = reference.create_random_bank("separable", 2, (3, 3, 3), rng)
    volume = rng.standard_normal((100, 20, 90))
    expected = fs.encode(volume, bank, 2.0, tol=1e-3).reconstruct()
    assert np.std(fs.denoise(volume, bank=bank, lam=2.0) - expected) < 0.01


@pytest.mark.parametrize("channel_shape", [(), (3,)])
def test_stack_equals_separate_calls(channel_shape, rng):
    stack = rng.random((150, 30, 33, *channel_shape), np.float32)
    mask = create_random_mask((30, 33), 0.3)
    stack_axis = -1 if channel_shape else 0
    image_axis = -1 if channel_shape else None
    denoised = fs.denoise(stack, 0.1, channel_axis=stack_axis)
    inpainted = fs.inpaint(stack, mask, channel_axis=stack_axis)
    for index in 0, 77, 149:
        assert_allclose(denoised[index], fs.denoise(stack[index], 0.1, channel_axis=image_axis), atol=1e-5)
        assert_allclose(inpainted[index], fs.inpaint(stack[index], mask, channel_axis=image_axis), atol=1e-4)


@each_call
def test_out_may_be_a_memmap_or_the_input(call, rows, small_chunks, tmp_path):
    noisy = NOISY[rows]
    expected = call(noisy)
    np.save(tmp_path / "in.npy", noisy)
    image = np.load(tmp_path / "in.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, noisy.shape, fortran_order=True)
    assert call(image, out=out) is out
    assert_array_equal(out, expected)
    assert_array_equal(call(image, out=np.load(tmp_path / "in.npy", mmap_mode="r+")), expected)
    in_place = noisy.copy()
    assert_array_equal(call(in_place, out=in_place), expected)


def test_out_may_be_an_unnamed_second_map_of_the_input(small_chunks, tmp_path):
    NOISY.tofile(tmp_path / "pixels")
    with open(tmp_path / "pixels", "r+b") as file:
        image = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float32).reshape(NOISY.shape)
        out = np.memmap(tmp_path / "pixels", np.float32, shape=NOISY.shape)
        assert_array_equal(fs.denoise(image, 0.1, out=out, workers=1), fs.denoise(NOISY, 0.1))


@pytest.mark.parametrize("name", ["denoise l1", "inpaint", "inpaint l1"])
def test_chunks_of_a_no_data_value_do_not_affect_the_others(name, small_chunks):
    call, _ = CALLS_AND_TOLERANCES[name]
    image = NOISY.copy()
    image[:, :135] = -9999
    expected_error = compute_rms((call(NOISY) - CLEAN)[:, 150:])
    result = call(image)
    assert compute_rms((result - CLEAN)[:, 150:]) < 1.05 * expected_error
    assert (result[:, :100] == -9999).all()


def test_invalid_image_or_out_is_refused_before_writing(small_chunks):
    out = np.zeros_like(NOISY)
    invalid_image = NOISY.copy()
    invalid_image[-1, -1] = np.inf
    with pytest.raises(ValueError, match="image holds infinity"):
        fs.denoise(invalid_image, 0.1, out=out)
    assert not out.any()
    for invalid_out in out[1:], out.astype(np.uint8), out.tolist():
        with pytest.raises((TypeError, ValueError), match="out"):
            fs.denoise(NOISY, out=invalid_out)


def test_peak_memory_follows_the_chunk_size(small_chunks):
    image = np.tile(NOISY, (4, 4))
    out = np.empty_like(image)
    fs.denoise(NOISY, 0.1, workers=1)  # loads the kernels
    tracemalloc.start()
    fs.denoise(image, 0.1, out=out, workers=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 1.5 * image.nbytes  # a single chunk needs eleven times the image


def test_codes_and_reconstruction_are_written_to_out(tmp_path):
    result = fs.encode(np.dstack([CLEAN[:70, :80]] * 2), fs.pretrained(), channel_axis=-1)
    for create_array in result.reconstruct, result.codes.to_dense:
        expected = create_array()
        out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, expected.shape, fortran_order=True)
        out[...] = 7
        assert create_array(out=out) is out
        assert_array_equal(out, expected)


@each_call
def test_dask_array_gives_the_same_result_lazily(call, rows, small_chunks):
    image = da.from_array(np.dstack([NOISY, NOISY[::-1], CLEAN])[rows], (37, 200, 1))
    with forbid_computation():
        result = call(image, channel_axis=-1)
    assert (result.chunks, result.dtype) == (image.chunks, image.dtype)
    assert_array_equal(result.compute(), call(image.compute(), channel_axis=-1))


@each_call
def test_masked_dask_array_with_nan_gives_the_same_result_lazily(call, rows, small_chunks):
    image = np.ma.masked_array(NOISY.copy(), create_random_mask(NOISY.shape, 0.1))[rows]
    image.data[:140, :130] = np.nan
    with forbid_computation():
        result = call(da.from_array(image, 100, asarray=False))
    actual = result.compute()
    expected = call(image)
    assert type(actual) is type(expected)
    assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    assert_array_equal(np.ma.getdata(actual), np.ma.getdata(expected))


def test_xarray_over_dask_stays_lazy():
    import xarray

    image = xarray.DataArray(da.from_array(NOISY, 100))
    with forbid_computation():
        denoised = fs.denoise(image)
        inpainted = fs.inpaint(image, xarray.DataArray(da.from_array(MASK, 64)), method="biharmonic")
    assert_array_equal(denoised.compute(), fs.denoise(NOISY))
    assert_array_equal(inpainted.compute(), fs.inpaint(NOISY, MASK, method="biharmonic"))


def test_local_cluster_gives_the_same_result(small_chunks, monkeypatch):
    monkeypatch.setitem(solve._MIN_DASK_CHUNK_SIZES, 2, 150**2)
    stack = (255 * np.stack([NOISY, NOISY[::-1]]).clip(0, 1)).astype(np.uint8)
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster):
        image = da.from_array(stack, 100).persist()
        mask = da.from_array(MASK, 64)
        denoised, inpainted = dask.compute(fs.denoise(image, channel_axis=0), fs.inpaint(image, mask, channel_axis=0))
        with get_task_stream() as task_stream:
            encoded = fs.encode(image[0], fs.pretrained())
        reconstruction = encoded.reconstruct()
        with pytest.raises(ValueError, match="infinity"):
            fs.denoise(image[0] + np.inf, 0.1).compute()
    assert sum("solve_subdomain" in str(task["key"]) for task in task_stream.data) >= 5
    assert encoded.converged
    assert_array_equal(reconstruction, fs.encode(da.from_array(stack[0], 100), fs.pretrained()).reconstruct())
    assert_array_equal(denoised, fs.denoise(stack, channel_axis=0), strict=True)
    assert_array_equal(inpainted, fs.inpaint(stack, MASK, channel_axis=0), strict=True)


def test_wide_hole_across_a_seam_has_no_step():
    ramp = np.tile(np.linspace(0, 255, 2900), (24, 1))
    mask = np.zeros(ramp.shape, bool)
    mask[:, 900:1010] = True
    assert np.abs(np.diff(fs.inpaint(ramp, mask))).max() < 1.5


def test_hole_wider_than_the_halo_is_filled_from_both_sides(small_chunks):
    ramp = np.tile(np.linspace(0, 255, 800), (3, 1))
    mask = np.zeros(ramp.shape, bool)
    mask[:, 256:544] = True  # the seams are at 192, 384 and 608, and the halo is 128
    filled = fs.inpaint(ramp, mask, method="biharmonic")
    assert_allclose(filled, ramp, atol=0.5)
    assert_array_equal(fs.inpaint(da.from_array(ramp, 100), mask, method="biharmonic").compute(), filled)
