"""Filters of mixed sizes, complex filters, and selecting from and concatenating banks."""

import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from test_operators import BANK_KINDS

import fastsep as fs

SIZES = [(3, 3), (3, 3), (4, 7), (24, 21), (1, 2)]
each_method = pytest.mark.parametrize("method", ["auto", "direct", "fft"])


def create_mixed_sizes(kind, rng, *, is_complex=False):
    """A bank, and its filters at their own sizes."""

    def draw_taps(*shape):
        return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if is_complex else 0)

    columns = [draw_taps(height) for height, _ in SIZES]
    rows = [draw_taps(width) for _, width in SIZES]
    filters = list(map(np.outer, columns, rows, strict=True))
    if kind == "separable":
        return fs.SeparableBank(columns, rows), filters
    if kind == "dense":
        return fs.DenseBank(filters), filters
    others = [reference.create_random_bank(other_kind, 2, (6, 5), rng) for other_kind in ("mixed", "chain")]
    bank = fs.concatenate_banks([fs.SeparableBank(columns[:3], rows[:3]), fs.DenseBank(filters[3:]), *others])
    return bank, [*filters, *(taps for other in others for taps in other.to_dense())]


@each_method
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("kind", ["dense", "separable", "concatenated"])
def test_each_filter_keeps_its_origin(kind, is_complex, method, rng):
    bank, filters = create_mixed_sizes(kind, rng, is_complex=is_complex)
    assert bank.kind == kind
    assert bank.size == (24, 21)
    assert bank.sizes == tuple(taps.shape for taps in filters)
    image = rng.standard_normal((90, 100))
    convolved = np.array([ndimage.convolve(image, taps) for taps in filters])
    correlated = np.array([ndimage.correlate(image, taps) for taps in filters])
    assert_allclose(bank.convolve(image, method=method), convolved, atol=1e-10)
    assert_allclose(bank.correlate(image, method=method), correlated, atol=1e-10)
    assert_allclose(
        bank.convolve(image, "valid", stride=2, method=method), convolved[:, 11:-12:2, 10:-10:2], atol=1e-10
    )
    assert_allclose(bank.correlate(image, "valid", method=method), correlated[:, 12:-11, 10:-10], atol=1e-10)


@each_method
@pytest.mark.parametrize("kind", ["dense", "separable", "concatenated"])
def test_filters_of_mixed_sizes_synthesize(kind, method, rng):
    bank, filters = create_mixed_sizes(kind, rng)
    maps = rng.standard_normal((len(bank), 90, 100))
    expected = sum(ndimage.convolve(plane, taps, mode="wrap") for plane, taps in zip(maps, filters, strict=True))
    assert_allclose(bank.synthesize(maps, "wrap", method=method), expected, atol=1e-10)


@pytest.mark.parametrize("kind", ["dense", "separable", "concatenated"])
def test_encode_equals_that_with_the_dense_filters(kind, rng):
    bank, _ = create_mixed_sizes(kind, rng)
    image = rng.standard_normal((30, 32))
    expected = fs.encode(image, fs.DenseBank(bank.to_dense()), 20.0, lowpass=None, tol=1e-5)
    assert fs.encode(image, bank, 20.0, lowpass=None, tol=1e-5).objective == pytest.approx(expected.objective, rel=1e-4)


def test_small_filters_cost_only_their_own_taps(rng):
    small = reference.create_random_bank("dense", 32, (3, 3), rng)
    large = reference.create_random_bank("dense", 1, (65, 65), rng)
    shape = (1024, 1024)
    expected = small.estimate_seconds(shape) + large.estimate_seconds(shape)
    assert fs.concatenate_banks([small, large]).estimate_seconds(shape) == pytest.approx(expected)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("kind", ["dense", "separable", "concatenated"])
def test_sizes_and_parts_survive_files_and_pickles(kind, is_complex, rng, tmp_path):
    bank, _ = create_mixed_sizes(kind, rng, is_complex=is_complex)
    bank.save(tmp_path / "bank.npz")
    for copy in fs.load(tmp_path / "bank.npz"), pickle.loads(pickle.dumps(bank)):
        assert repr(copy) == repr(bank)
        assert copy.sizes == bank.sizes
        assert_array_equal(copy.to_dense(), bank.to_dense())


def test_stored_sizes_are_validated():
    with pytest.raises(ValueError, match="sizes does not describe 2 filters"):
        fs.DenseBank.from_arrays({"filters": np.ones((2, 3)), "sizes": np.array([[3], [4]])})


@pytest.mark.parametrize("kind", BANK_KINDS)
@pytest.mark.parametrize("indices", [1, -1, slice(None, None, -2), [3, 0, 0], [True, False, False, True]])
def test_indexing_gives_a_bank_of_the_same_kind(kind, indices, rng):
    bank = reference.create_random_bank(kind, 4, (3, 4), rng)
    assert type(bank[indices]) is type(bank)
    assert_allclose(bank[indices].to_dense(), bank.to_dense()[indices].reshape(-1, 3, 4))


@pytest.mark.parametrize("kind", ["dense", "separable", "concatenated"])
def test_a_selection_has_the_sizes_of_its_filters(kind, rng):
    bank, filters = create_mixed_sizes(kind, rng)
    assert_allclose(bank[2].to_dense()[0], filters[2])
    assert bank[[4, 0, 2]].sizes == ((1, 2), (3, 3), (4, 7))
    image = rng.standard_normal((30, 40))
    assert_allclose(bank[::-1].convolve(image), bank.convolve(image)[::-1], atol=1e-10)
    assert_allclose(fs.concatenate_banks(list(bank)).to_dense(), bank.to_dense(), atol=1e-12)


def test_banks_with_channels_concatenate(rng):
    dense = fs.DenseBank([rng.random((3, 4)), rng.random((3, 9))], multichannel=True)
    separable = fs.SeparableBank([rng.random(2), rng.random(5)], channels=rng.random((2, 3)) * 1j)
    image = rng.standard_normal((3, 50))
    for banks in [dense, dense], [separable, separable], [dense, separable]:
        expected = [sum(map(ndimage.convolve, image, taps, strict=True)) for bank in banks for taps in bank.to_dense()]
        assert_allclose(fs.concatenate_banks(banks).convolve(image, channel_axis=0), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda bank: bank[2], IndexError, "out of bounds"),
        (lambda bank: bank[:0], IndexError, "one or more filters"),
        (np.asarray, TypeError, "to_dense"),
        (fs.concatenate_banks, TypeError, "a list of banks"),
        (lambda bank: fs.concatenate_banks([]), ValueError, "banks is empty"),
        (lambda bank: fs.concatenate_banks([bank, np.ones(3)]), TypeError, r"banks\[1\] must be a bank"),
        (lambda bank: fs.concatenate_banks([bank, fs.DenseBank([[1]])]), ValueError, "agree in ndim"),
        (lambda bank: fs.DenseBank([np.ones(3), np.ones((3, 3))]), ValueError, "one number of axes"),
        (lambda bank: fs.DenseBank([np.ones((2, 3)), np.ones((3, 3))], True), ValueError, "one number of channels"),
    ],
)
def test_invalid_compositions_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(fs.DenseBank(np.ones((2, 3, 3))))


def test_complex_maps_follow_the_precision_of_the_image_and_fill_out(rng):
    bank, filters = create_mixed_sizes("dense", rng, is_complex=True)
    image = rng.standard_normal((30, 40)).astype(np.float32)
    image[5, 6] = np.nan
    maps = bank.convolve(image)
    assert maps.dtype == np.complex64
    assert_array_equal(np.isnan(maps), [np.isnan(ndimage.convolve(image, taps)) for taps in filters])
    for dtype in np.complex64, np.complex128:
        assert_array_equal(bank.convolve(image, out=np.empty(maps.shape, dtype)), maps)
    with pytest.raises(TypeError, match="out must hold complex numbers"):
        bank.convolve(image, out=np.empty(maps.shape))


@pytest.mark.parametrize(
    "call",
    [
        lambda bank, image: bank.analyze(image),
        lambda bank, image: bank.synthesize(image[None]),
        lambda bank, image: bank.operator(image.shape),
        lambda bank, image: fs.encode(image, bank),
        lambda bank, image: fs.denoise(image, 1.0, bank=bank),
        lambda bank, image: fs.learn(image[None], 1, 3, init=bank),
        lambda bank, image: fs.approximate(bank, 1),
        lambda bank, image: fs.MixedBank(bank, [[1]]),
    ],
)
def test_complex_filters_are_refused_elsewhere(call, rng):
    with pytest.raises(TypeError, match="has complex filters, which only convolve and correlate take"):
        call(fs.SeparableBank([[1, 1j, 2]], [[1, 2, 3]]), rng.standard_normal((20, 20)))
