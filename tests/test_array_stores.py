"""Filtering and synthesis from and into memmaps, and Zarr, HDF5 and Dask arrays."""

import tracemalloc

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import reference
import xarray
import zarr
from numpy.testing import assert_allclose

import fastsep as fs
from fastsep import _stores

BANK = reference.create_random_bank("separable", 3, (4, 5), np.random.default_rng(0), np.float32)
PHOTO = reference.load_photo(45, 61)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_stores, "_MAX_LOADED_SIZE", 1000)
    monkeypatch.setattr(_stores, "_MAX_OUTPUT_CHUNK_SIZE", 1500)


@pytest.fixture
def create_memmap(tmp_path):
    def create_memmap(array, name="image"):
        np.save(tmp_path / f"{name}.npy", array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r+")

    return create_memmap


@pytest.fixture(params=["memmap", "zarr", "hdf5"])
def create_store(request, create_memmap, tmp_path):
    def create_zarr(array, name="image"):
        chunks = (*array.shape[:-2], 24, 32)
        return zarr.create_array(tmp_path / f"{name}.zarr", data=array, chunks=chunks)

    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        factories = {
            "memmap": create_memmap,
            "zarr": create_zarr,
            "hdf5": lambda array, name="image": file.create_dataset(name, data=array),
        }
        yield factories[request.param]


@pytest.mark.parametrize("mode", [*reference.PAD_MODES, "valid"])
@pytest.mark.parametrize("stride", [1, (4, 3)])
@pytest.mark.parametrize("image", [PHOTO, np.tile(PHOTO[:1], 30)], ids=["image", "one row"])
def test_chunks_equal_the_whole_in_every_mode(mode, stride, image, create_memmap):
    bank = BANK if mode != "valid" or len(image) > 1 else fs.DenseBank(BANK.to_dense()[:, :1])
    for filter_image in bank.convolve, bank.correlate:
        expected = filter_image(image, mode, stride=stride)
        out = np.zeros_like(expected)
        assert filter_image(create_memmap(image), mode, out, stride=stride) is out
        assert_allclose(out, expected, atol=1e-5)


def test_stores_are_read_and_written(create_store):
    image = (255 * PHOTO).astype(np.uint8)
    source = create_store(image)
    expected = BANK.convolve(image)
    for index, argument in enumerate([source, image]):
        out = create_store(np.zeros_like(expected), f"maps{index}")
        assert BANK.convolve(argument, out=out) is out
        assert_allclose(out[...], expected, atol=1e-3)
    assert_allclose(BANK.convolve(source), expected, atol=1e-3, strict=True)
    assert_allclose(BANK.convolve(source, stride=2), expected[:, ::2, ::2], atol=1e-3, strict=True)


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_codes_and_dense_maps_are_synthesized_into_a_store(boundary, create_store, rng):
    maps = rng.standard_normal((3, *PHOTO.shape), np.float32) * (rng.random((3, *PHOTO.shape)) < 0.1)
    codes = fs.Codes.from_dense(maps)
    stored_maps = create_store(np.ones_like(maps), "maps")
    assert codes.to_dense(stored_maps) is stored_maps
    expected = reference.synthesize(BANK.to_dense(), maps, boundary)
    for index, argument in enumerate([codes, stored_maps]):
        out = create_store(np.ones_like(PHOTO), f"image{index}")
        assert BANK.synthesize(argument, boundary, out=out) is out
        assert_allclose(out[...], expected, atol=1e-5)
    assert_allclose(BANK.synthesize(stored_maps, boundary), expected, atol=1e-5)
    assert fs.EncodedImage(codes, BANK, boundary, PHOTO, 1.0).reconstruct(out=out) is out
    assert_allclose(out[...], expected + PHOTO, atol=1e-5)


@pytest.mark.parametrize("kind", ["stack", "multichannel", "complex"])
def test_dask_array_gives_lazy_maps(kind):
    image = np.ma.masked_greater(np.stack([PHOTO, PHOTO[::-1]], axis=1), 0.8)
    filters = BANK.to_dense()
    banks = {
        "stack": BANK,
        "multichannel": fs.DenseBank(np.stack([filters, filters[::-1]], axis=1), multichannel=True),
        "complex": fs.DenseBank(filters + 1j * filters[::-1]),
    }
    source = da.from_array(image, (20, 1, 33), asarray=False)
    with dask.config.set(scheduler=lambda *arguments, **options: pytest.fail("the array was computed in the call")):
        lazy_maps = banks[kind].convolve(source, "wrap", channel_axis=1)
    expected = banks[kind].convolve(image, "wrap", channel_axis=1)
    assert lazy_maps.npartitions > 4
    assert_allclose(lazy_maps.compute(), expected, atol=1e-5, strict=True)
    assert_allclose(banks[kind].convolve(source, "wrap", np.empty_like(expected), channel_axis=1), expected, atol=1e-5)


def test_xarray_over_dask_gives_lazy_maps():
    lazy_maps = BANK.convolve(xarray.DataArray(da.from_array(PHOTO, 30)))
    assert_allclose(lazy_maps.compute(), BANK.convolve(PHOTO), atol=1e-5)


def test_restoration_reads_and_writes_stores(create_store):
    image = (255 * PHOTO).astype(np.uint8)
    out = create_store(np.zeros_like(image), "out")
    assert fs.denoise(create_store(image), bank=BANK, lam=20, out=out) is out
    assert_allclose(out[...], fs.denoise(image, bank=BANK, lam=20), strict=True)


def test_out_may_overlap_a_memmap_input(create_memmap):
    out = create_memmap(np.stack([PHOTO] * 3))
    assert_allclose(BANK.convolve(out[0], out=out), BANK.convolve(PHOTO), atol=1e-5)


def test_invalid_out_is_refused(create_store):
    source = create_store(PHOTO)
    with pytest.raises(ValueError, match="out has shape"):
        BANK.convolve(source, out=create_store(PHOTO, "flat"))
    with pytest.raises(TypeError, match="out must hold floats"):
        BANK.convolve(source, out=create_store(np.zeros((3, *PHOTO.shape), np.uint8), "integers"))
    with pytest.raises(TypeError, match="a Dask array is not"):
        BANK.convolve(source, out=da.zeros((3, *PHOTO.shape)))


def test_peak_memory_of_filtering_follows_the_chunk_size(create_memmap, monkeypatch):
    monkeypatch.setattr(_stores, "_MAX_OUTPUT_CHUNK_SIZE", 30_000)
    source = create_memmap(np.zeros((800, 800), np.uint8))
    out = BANK.convolve(source, out=create_memmap(np.zeros((3, 800, 800), np.float32), "maps"))
    tracemalloc.start()
    BANK.convolve(source, out=out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < source.nbytes


def test_infinity_in_the_last_chunk_is_refused_before_out_is_written(create_store):
    image = PHOTO.copy()
    image[-1, -1] = np.inf
    out = create_store(np.full((len(BANK), *image.shape), 7, image.dtype), "out")
    with pytest.raises(ValueError, match="image holds infinity"):
        BANK.convolve(create_store(image), out=out)
    assert (out[...] == 7).all()
