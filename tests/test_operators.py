"""The operators of every kind of bank, against slow references."""

import itertools

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fastsep as fs
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution import correlate, cost_model
from fastsep.backends.cpu.runtime import parallel
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.scratch import Scratch

BANK_KINDS = ["separable", "dense", "mixed", "chain"]
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-constant", "grid-mirror", "grid-wrap"]
MAX_IMAGE_LENGTHS = {1: 5000, 2: 160, 3: 45}  # by the number of dimensions
MAX_FILTER_LENGTHS = {1: 130, 2: 35, 3: 10}


@st.composite
def draw_problem(draw):
    """A bank, an image and a generator. Some axes are tiny, and some filters are larger than the image."""
    rng = np.random.default_rng(draw(reference.SEEDS))
    ndim = rng.integers(1, 4)
    shape = tuple(rng.integers(1, rng.choice([4, MAX_IMAGE_LENGTHS[ndim]], ndim, p=[0.15, 0.85])).tolist())
    size = tuple(rng.integers(1, rng.choice([6, MAX_FILTER_LENGTHS[ndim]], ndim)).tolist())
    dtype = rng.choice([np.float32, np.float64])
    bank = reference.create_random_bank(rng.choice(BANK_KINDS), rng.integers(1, 10), size, rng, dtype)
    return bank, rng.standard_normal(shape).astype(dtype), rng


def assert_equal_to_rounding(actual, expected, expected_dtype):
    assert actual.dtype == expected_dtype
    tolerance = 3e-5 if expected_dtype == np.float32 else 1e-12
    assert_allclose(actual, expected, atol=tolerance * (1 + np.abs(expected).max()))


@pytest.mark.kernels
@given(draw_problem(), st.sampled_from(sorted(reference.PAD_MODES)))
@settings(max_examples=120)
def test_convolve_equals_the_reference(problem, mode):
    bank, image, _ = problem
    expected = [reference.convolve(image, taps, mode) for taps in bank.to_dense()]
    assert_equal_to_rounding(bank.convolve(image, mode), expected, image.dtype)


@pytest.mark.kernels
@given(draw_problem(), st.sampled_from(["constant", "wrap"]), st.sampled_from([0.001, 0.05, 1]))
@settings(max_examples=120)
def test_synthesize_and_analyze_equal_the_reference_and_are_adjoint(problem, boundary, density):
    bank, image, rng = problem
    maps_shape = (len(bank), *image.shape)
    maps = (rng.standard_normal(maps_shape) * (rng.random(maps_shape) < density)).astype(image.dtype)
    expected = reference.synthesize(bank.to_dense(), maps, boundary)
    assert_equal_to_rounding(bank.synthesize(maps, boundary), expected, image.dtype)
    assert_equal_to_rounding(bank.synthesize(fs.Codes.from_dense(maps), boundary), expected, image.dtype)
    correlations = bank.analyze(image, boundary)
    assert_equal_to_rounding(correlations, reference.analyze(bank.to_dense(), image, boundary), image.dtype)
    assert np.sum(expected * image) == pytest.approx(np.sum(maps * correlations, dtype=float), rel=1e-3, abs=1e-2)


@pytest.mark.kernels
@given(draw_problem())
def test_kernels_stay_inside_their_scratch_space(problem):
    bank, image, rng = problem
    float_canaries = []
    int_canaries = []

    def allocate_scratch_with_canaries(size, thread_count):
        length = round_up(max(size.float_count, size.int_count), 16) + 4096
        float_scratch, int_scratch = allocate_aligned((2, thread_count, length), np.dtype(np.int64))
        float_scratch = float_scratch.view(size.dtype)
        float_scratch[:] = 7
        float_scratch[:, : size.float_count] = np.nan  # also reveals a result that depends on uninitialised memory
        int_scratch[:] = -7
        float_canaries.append(float_scratch[:, size.float_count :])
        int_canaries.append(int_scratch[:, size.int_count :])
        return Scratch(float_scratch[0, : size.float_count], int_scratch[0, : size.int_count], int_scratch.strides[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "get_scratch", allocate_scratch_with_canaries)
        assert np.isfinite(bank.synthesize(bank.convolve(image))).all()
        stride = rng.integers(1, 5, bank.ndim)
        assert np.isfinite(bank.convolve(image, stride=stride, method="direct")).all()
        assert np.isfinite(bank.convolve(image, stride=stride, method="fft")).all()
        assert np.isfinite(fs.encode(image, bank, 1.0, lowpass=None, tol=0, max_iter=2).objective)
    assert float_canaries
    assert all((canary == 7).all() for canary in float_canaries)
    assert all((canary == -7).all() for canary in int_canaries)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(3, 5), (4, 4), (1, 1), (11, 14), (64, 33)])
def test_convolve_equals_ndimage(mode, size, rng):
    image = rng.standard_normal((70, 41))
    for kind in BANK_KINDS:
        bank = reference.create_random_bank(kind, 2, size, rng)
        expected = [ndimage.convolve(image, taps, mode=mode) for taps in bank.to_dense()]
        assert_equal_to_rounding(bank.convolve(image, mode), expected, np.float64)


@pytest.mark.kernels
@pytest.mark.parametrize("kernel", ["staged", "grouped", "nontemporal"])
@pytest.mark.parametrize("shape", [(5000,), (1, 3), (70, 13), (66, 32), (130, 301), (18, 35, 70)])
def test_out_may_have_any_alignment(shape, kernel, rng, monkeypatch):
    monkeypatch.setattr(correlate, "MAX_CACHED_OUTPUT_BYTES", 0 if kernel == "nontemporal" else np.inf)
    monkeypatch.setattr(cost_model, "estimate_staged_seconds", lambda *_: 0 if kernel == "staged" else np.inf)
    bank = reference.create_random_bank("separable", 9, (3, 5, 6)[-len(shape) :], rng)
    for dtype, margin in itertools.product([np.float32, np.float64], [16, 20, 31]):
        image = rng.standard_normal(shape).astype(dtype)
        buffer = allocate_aligned(9 * image.size + 2 * margin, image.dtype)
        out = bank.convolve(image, out=buffer[margin:-margin].reshape(9, *shape))
        assert_equal_to_rounding(out, [ndimage.convolve(image, taps) for taps in bank.to_dense()], dtype)
        assert not buffer[:margin].any()
        assert not buffer[-margin:].any()


def test_out_may_be_strided_have_another_dtype_or_overlap_the_image(rng):
    bank = reference.create_random_bank("separable", 3, (5, 6), rng)
    image = rng.standard_normal((150, 30))
    expected = bank.convolve(image)
    for out in np.empty((3, 150, 30), order="F"), np.empty((3, 150, 30), np.float32):
        assert bank.convolve(image, out=out) is out
        assert_allclose(out, expected, atol=1e-5)
    out = np.stack([image] * 3)
    assert_array_equal(bank.convolve(out[0], out=out), expected)
    with pytest.raises(ValueError, match="out has shape"):
        bank.convolve(image, out=out[:2])


def test_channels_are_filtered_independently(rng):
    bank = reference.create_random_bank("dense", 4, (3, 4), rng)
    image = rng.standard_normal((20, 30, 3))
    maps = bank.analyze(image, channel_axis=-1)
    assert_array_equal(maps[..., 1], bank.analyze(image[..., 1]))
    assert_array_equal(bank.synthesize(maps, channel_axis=-1)[..., 2], bank.synthesize(maps[..., 2]))


def test_linear_operator_synthesizes_flat_maps_and_has_the_exact_transpose(rng):
    bank = reference.create_random_bank("separable", 2, (3, 4), rng)
    operator = bank.operator((5, 6), "wrap")
    matrix = operator @ np.eye(60)
    assert_allclose(operator.T @ np.eye(30), matrix.T, atol=1e-14)
    maps = rng.standard_normal((2, 5, 6))
    assert_allclose(matrix @ maps.ravel(), reference.synthesize(bank.to_dense(), maps, "wrap").ravel())


def test_sporco_layout_round_trips(rng):
    dictionary = rng.standard_normal((3, 5, 7))
    for sporco_array in dictionary, dictionary[:, :, None, None]:
        bank = fs.DenseBank.from_sporco(sporco_array)
        assert_array_equal(bank.to_dense()[2], dictionary[..., 2])
        assert_array_equal(bank.to_sporco(), dictionary)


def test_banks_are_immutable_and_own_their_data():
    factor = np.ones((2, 3))
    bank = fs.SeparableBank(factor)
    factor[:] = 5
    bank.to_dense()[:] = 5
    assert (bank.to_dense() == 1).all()
    with pytest.raises(ValueError, match="read-only"):
        bank.factors[0][0] = 2
    with pytest.raises(AttributeError, match="immutable"):
        bank.size = (4,)


@pytest.mark.parametrize("kind", ["separable", "dense"])
@pytest.mark.parametrize("tap_count", [8, 12, 16])
def test_pretrained_banks_match_their_names_and_have_unit_norms(kind, tap_count):
    bank = fs.pretrained(f"{kind}-{tap_count}")
    assert bank.kind == kind
    assert bank.size == (tap_count, tap_count)
    assert len(bank) == 36
    assert_allclose(np.linalg.norm(bank.to_dense(), axis=(1, 2)), 1, atol=1e-5)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", BANK_KINDS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("background", [0.0, 1.0])
def test_synthesize_rejects_a_non_finite_value_in_sparse_and_dense_maps(kind, value, background, rng):
    bank = reference.create_random_bank(kind, 3, (5, 6), rng)
    maps = np.full((3, 40, 50), background)
    maps[2, 20, 31] = value
    with pytest.raises(ValueError, match=r"maps .*NaN"):
        bank.synthesize(maps)
