"""The direct and the FFT method, with strides and `mode="valid"`, against slow references."""

import math

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal
from test_operators import BANK_KINDS, assert_equal_to_rounding, draw_problem

import fastsep as fs
from fastsep.backends.cpu.convolution import fourier, overlap_save
from fastsep.backends.cpu.convolution.overlap_save import Blocking
from fastsep.backends.cpu.transforms.block_fft import FftShape

each_method = pytest.mark.parametrize("method", ["direct", "fft"])
METHODS = st.sampled_from(["direct", "fft"])


def convolve_exactly(image, taps, mode, stride):
    if mode == "valid":
        result = signal.fftconvolve(image.astype(float), taps.astype(float), "valid")
    else:
        result = reference.convolve(image, taps, mode)
    return result[*(slice(None, None, step) for step in stride)]


@pytest.fixture
def fft_calls(monkeypatch):
    """Whether each call of the FFT method ran, or declined in favour of the direct one."""
    calls = []
    correlate = fourier.FourierFilters.correlate

    def record_call(*arguments, **keywords):
        calls.append(correlate(*arguments, **keywords))
        return calls[-1]

    monkeypatch.setattr(fourier.FourierFilters, "correlate", record_call)
    return calls


@pytest.mark.kernels
@given(draw_problem(), st.sampled_from([*sorted(reference.PAD_MODES), "valid", "valid"]), METHODS, st.booleans())
@settings(max_examples=120)
def test_each_method_equals_the_reference_at_any_stride(problem, mode, method, is_strided):
    bank, image, rng = problem
    stride = rng.choice([1, 2, 3, 7], bank.ndim).tolist() if is_strided else [1] * bank.ndim
    if mode == "valid":
        image = np.pad(image, [(0, taps - 1) for taps in bank.size], "wrap")
    expected = [convolve_exactly(image, taps, mode, stride) for taps in bank.to_dense()]
    assert_equal_to_rounding(bank.convolve(image, mode, stride=stride, method=method), expected, image.dtype)


@given(draw_problem(), st.sampled_from(["constant", "wrap"]))
def test_synthesize_and_analyze_by_fft_equal_the_reference(problem, boundary):
    bank, image, rng = problem
    maps = rng.standard_normal((len(bank), *image.shape)).astype(image.dtype)
    expected = reference.synthesize(bank.to_dense(), maps, boundary)
    assert_equal_to_rounding(bank.synthesize(maps, boundary, method="fft"), expected, image.dtype)
    assert_equal_to_rounding(bank.synthesize(fs.Codes.from_dense(maps), boundary, method="fft"), expected, image.dtype)
    expected = reference.analyze(bank.to_dense(), image, boundary)
    assert_equal_to_rounding(bank.analyze(image, boundary, method="fft"), expected, image.dtype)


@each_method
@pytest.mark.parametrize("kind", BANK_KINDS)
@pytest.mark.parametrize(
    ("shape", "size"), [((300,), (8,)), ((1, 40), (3, 4)), ((21, 30), (4, 5)), ((7, 9, 11), (2, 3, 4))]
)
def test_a_stack_is_correlated_image_by_image(method, kind, shape, size, rng):
    bank = reference.create_random_bank(kind, 5, size, rng)
    stack = rng.standard_normal((*shape, 3))
    expected = np.array([ndimage.correlate(stack, taps[..., None]) for taps in bank.to_dense()])
    assert_equal_to_rounding(bank.correlate(stack, channel_axis=-1, method=method), expected, np.float64)
    strided = bank.correlate(stack, stride=2, channel_axis=-1, method=method)
    assert_equal_to_rounding(strided, expected[:, *[slice(None, None, 2)] * len(size)], np.float64)


@each_method
@pytest.mark.parametrize("kind", ["dense", "separable", "mixed"])
@pytest.mark.parametrize("filter_count", [1, 2, 7])
@pytest.mark.parametrize(("shape", "size"), [((500,), (9,)), ((31, 45), (7, 6)), ((8, 9, 20), (2, 3, 4))])
def test_filters_with_channels_sum_over_them(method, kind, filter_count, shape, size, rng):
    factors = [rng.standard_normal((filter_count, taps)) for taps in size]
    bank = fs.SeparableBank(*factors, channels=rng.standard_normal((filter_count, 3)))
    if kind == "mixed":
        bank = fs.MixedBank(bank, rng.standard_normal((filter_count, filter_count)))
    if kind == "dense":
        bank = fs.DenseBank(rng.standard_normal((filter_count, 3, *size)), multichannel=True)
    images = rng.standard_normal((2, 3, *shape))
    expected = np.array([[signal.correlate(image, taps, "valid")[0] for image in images] for taps in bank.to_dense()])
    for step in 1, 2:
        maps = bank.correlate(images, "valid", stride=step, channel_axis=(0, 1), method=method)
        assert_equal_to_rounding(maps, expected[..., *[slice(None, None, step)] * len(size)], np.float64)
    maps = rng.standard_normal((filter_count, 2, *shape))
    expected = [
        [reference.synthesize(bank.to_dense()[:, channel], maps[:, index], "wrap") for channel in range(3)]
        for index in range(2)
    ]
    assert_equal_to_rounding(bank.synthesize(maps, "wrap", channel_axis=(0, 1), method=method), expected, np.float64)


@pytest.mark.parametrize("mode", ["constant", "wrap"])
@pytest.mark.parametrize("size", [(20, 21), (64, 33)])
@pytest.mark.parametrize("length", [47, 48, 49, 53, 54, 55, 64])
def test_one_block_wraps_around_only_where_that_equals_the_mode(mode, size, length, rng):
    bank = reference.create_random_bank("dense", 2, size, rng)
    image = rng.standard_normal((length, length))
    for filter_image in bank.convolve, bank.correlate:
        assert_allclose(filter_image(image, mode, method="fft"), filter_image(image, mode, method="direct"), atol=1e-10)


@pytest.mark.kernels
@pytest.mark.parametrize("column_lengths", [(), (3,), (4, 5)])
@pytest.mark.parametrize("packing", ["two blocks", "folded", "two outputs"])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("stride", [1, 2])
def test_every_layout_of_the_block_fft_equals_ndimage(column_lengths, packing, batch_size, stride, monkeypatch, rng):
    fft_shape = FftShape(column_lengths, 64, is_folded=packing == "folded")
    block_shape = (1, 5, fft_shape.length * (1 + fft_shape.is_folded) // 5)
    kept_counts = (1, 1 // stride + 1, (block_shape[2] - 3) // stride + 1)
    blocking = Blocking(fft_shape, batch_size, block_shape, kept_counts, packing == "two outputs", seconds=1.0)
    monkeypatch.setattr(fourier, "select_blocking", lambda *arguments: blocking)
    bank = reference.create_random_bank("dense", 3, (4, 3), rng)
    image = rng.standard_normal((9, 601), np.float32)
    expected = np.array([ndimage.convolve(image, taps) for taps in bank.to_dense()])
    maps = bank.convolve(image, stride=stride, method="fft", workers=1)
    assert_equal_to_rounding(maps, expected[:, ::stride, ::stride], np.float32)
    assert_array_equal(bank.convolve(image, stride=stride, method="fft", workers=2), maps)


@pytest.mark.kernels
@pytest.mark.parametrize("width", [3, 8, 77])
def test_non_temporal_stores_of_the_fft_equal_ndimage_at_every_alignment(width, monkeypatch, rng):
    monkeypatch.setattr(overlap_save, "MAX_CACHED_OUTPUT_BYTES", 0)
    bank = reference.create_random_bank("dense", 3, (6, 5), rng)
    image = rng.standard_normal((43, width), np.float32)
    expected = [ndimage.convolve(image, taps) for taps in bank.to_dense()]
    assert_equal_to_rounding(bank.convolve(image, method="fft"), expected, np.float32)


@pytest.mark.parametrize(("side", "method"), [(3, "auto"), (5, "direct"), (5, "fft")])
def test_an_image_with_infinity_is_refused_before_out_is_written(side, method):
    bank = fs.DenseBank(np.ones((1, side, side)))
    image = np.ones((40, 50), np.float32)
    image[-1, -1] = np.inf
    out = np.full((1, *image.shape), 7, np.float32)
    for filter_image in bank.convolve, bank.correlate:
        with pytest.raises(ValueError, match="image holds infinity"):
            filter_image(image, out=out, method=method)
        assert_array_equal(out, 7)


@pytest.mark.kernels
@pytest.mark.parametrize("mode", sorted(reference.PAD_MODES))
@pytest.mark.parametrize("shape", [(2, 34), (3, 35), (3, 7, 50), (301, 67)])
def test_3x3_filters_equal_ndimage_at_every_edge(mode, shape, rng):
    bank = reference.create_random_bank("dense", 1, (3, 3), rng)
    images = rng.standard_normal(shape, np.float32)
    taps = bank.to_dense().reshape((1, 3, 3)[-len(shape) :])
    options = {"mode": mode, "channel_axis": 0 if len(shape) == 3 else None}
    assert_allclose(bank.convolve(images, **options)[0], ndimage.convolve(images, taps, mode=mode), atol=1e-5)
    assert_allclose(bank.correlate(images, **options)[0], ndimage.correlate(images, taps, mode=mode), atol=1e-5)


@pytest.mark.kernels
def test_a_3x3_filter_finds_a_non_finite_value_at_every_pixel(rng):
    bank = fs.DenseBank([[[0, 0, 0], [0, 2, 0], [0, 0, 0]]])
    for index in np.ndindex(5, 37):
        image = np.ones((5, 37), np.float32)
        image[index] = np.nan
        assert_array_equal(bank.convolve(image)[0], 2 * image)
        image[index] = -np.inf
        with pytest.raises(ValueError, match="image holds infinity"):
            bank.convolve(image)


@pytest.mark.kernels
@pytest.mark.parametrize("hot_pixel", [1, 1e9])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("method", ["auto", "fft"])
def test_complex_filters_of_mixed_sizes_equal_ndimage(method, stride, hot_pixel, rng):
    filters = [rng.standard_normal((side, side)) + 100j * rng.standard_normal((side, side)) for side in (3, 3, 24)]
    images = rng.standard_normal((2, 50, 70))
    images[1, 0, 0] = hot_pixel
    for name in "convolve", "correlate":
        maps = getattr(fs.DenseBank(filters), name)(images, stride=stride, method=method, channel_axis=0)
        expected = np.array([getattr(ndimage, name)(images, taps[None]) for taps in filters])
        assert_allclose(maps, expected[..., ::stride, ::stride], atol=1e-14 * np.abs(expected).max())
        assert_allclose(maps[:, 0], expected[:, 0, ::stride, ::stride], atol=1e-10)


@pytest.mark.kernels
@pytest.mark.parametrize(("filter_count", "rank"), [(1, 1), (6, 3), (17, 2), (12, 9)])
@pytest.mark.parametrize("shape", [(1, 5), (33, 2), (97, 530)])
def test_a_strided_mixed_bank_equals_its_dense_filters(filter_count, rank, shape, rng):
    basis = reference.create_random_bank("separable", rank, (9, 12), rng)
    bank = fs.MixedBank(basis, rng.standard_normal((filter_count, rank)))
    image = rng.standard_normal(shape, np.float32)
    expected = [convolve_exactly(image, taps, "reflect", (1, 2)) for taps in bank.to_dense()]
    assert_equal_to_rounding(bank.convolve(image, stride=(1, 2), method="direct"), expected, np.float32)


def test_a_repeated_call_still_checks_its_arguments(rng):
    bank = reference.create_random_bank("dense", 2, (3, 4), rng)
    image = rng.standard_normal((2, 20, 30))
    out = bank.convolve(image, stride=1, channel_axis=0)
    with pytest.raises(TypeError, match="stride must be an integer"):
        bank.convolve(image, stride=1.0, channel_axis=0)
    with pytest.raises(TypeError, match="channel_axis must be an integer"):
        bank.convolve(image, channel_axis=0.0)
    out.flags.writeable = False
    with pytest.raises(TypeError, match="out must be a writeable"):
        bank.convolve(image, out=out, channel_axis=0)


def test_auto_takes_the_fft_for_large_dense_filters_only(fft_calls, rng):
    image = rng.standard_normal((300, 300))
    reference.create_random_bank("dense", 4, (3, 3), rng).convolve(image)
    large_bank = reference.create_random_bank("dense", 4, (41, 41), rng)
    sparse_maps = np.zeros((4, 300, 300))
    sparse_maps[:, 100, 100] = 1
    large_bank.synthesize(sparse_maps)
    large_bank.convolve(image[:50, :50], method="direct")
    assert fft_calls == []
    large_bank.synthesize(large_bank.analyze(image))
    assert fft_calls == [True, True]


def test_estimated_seconds_follow_the_structure(rng):
    separable = reference.create_random_bank("separable", 8, (15, 15), rng)
    dense = fs.DenseBank(separable.to_dense())
    assert 0 < separable.estimate_seconds((512, 512)) < dense.estimate_seconds((512, 512))
    assert dense.estimate_seconds((512, 512)) < dense.estimate_seconds((2048, 2048)) / 8


@pytest.mark.parametrize(("filter_count", "shape"), [(1, (700, 600)), (5, (200, 200)), (6, (700, 600))])
def test_the_fft_does_not_depend_on_workers(filter_count, shape, rng):
    bank = reference.create_random_bank("dense", filter_count, (33, 40), rng)
    image = rng.standard_normal(shape).astype(np.float32)
    maps = bank.convolve(image, method="fft", workers=1)
    synthesis = bank.synthesize(maps, method="fft", workers=1)
    for workers in 2, 3:
        assert_array_equal(bank.convolve(image, method="fft", workers=workers), maps)
        assert_array_equal(bank.synthesize(maps, method="fft", workers=workers), synthesis)


@each_method
@pytest.mark.parametrize(("mode", "stride"), [("reflect", (1, 1)), ("valid", (2, 3))])
def test_nan_reaches_only_the_outputs_that_depend_on_it(method, mode, stride, rng):
    filters = rng.standard_normal((2, 21, 20))
    filters[1, :8] = 0
    image = rng.standard_normal((120, 130))
    is_unknown = np.zeros(image.shape, bool)
    is_unknown[[2, 70], [50, 90]] = True
    expected = np.array([convolve_exactly(image, taps, mode, stride) for taps in filters])
    counts = np.array([convolve_exactly(is_unknown * 1.0, (taps != 0) * 1.0, mode, stride) for taps in filters])
    expected[counts > 0.5] = np.nan
    maps = fs.DenseBank(filters).convolve(np.where(is_unknown, np.nan, image), mode, stride=stride, method=method)
    assert_allclose(maps, expected, atol=1e-10)


@pytest.mark.parametrize("method", ["auto", "fft"])
@pytest.mark.parametrize("region", [np.s_[40, 50], np.s_[:, :150]])
@pytest.mark.parametrize("value", [1e6, -1e30])
def test_an_extreme_value_does_not_spoil_distant_outputs(method, region, value, fft_calls, rng):
    bank = fs.DenseBank(rng.random((3, 45, 45)) / 1000)
    image = (1 + rng.random((200, 300))).astype(np.float32)
    image[region] = value
    image[190, 290] = 3e4
    assert_allclose(bank.convolve(image, method=method), bank.convolve(image.astype(float), method="direct"), rtol=1e-5)
    maps = np.stack([image, np.ones_like(image), np.ones_like(image)])
    expected = bank.synthesize(maps.astype(float), method="direct")
    is_distant = np.abs(expected) < 10
    assert is_distant.mean() > 0.3
    assert_allclose(bank.synthesize(maps, method=method)[is_distant], expected[is_distant], rtol=1e-4)
    assert method == "auto" or all(fft_calls)


@pytest.mark.parametrize("image_scale", [1e-30, 1e36])
def test_the_fft_works_at_any_scale_of_the_image_and_of_each_filter(image_scale, rng):
    filter_scales = np.array([1e-6, 1, 0, 1e-3])[:, None, None]
    filters = rng.random((4, 9, 9)) / 81
    image = 1 + rng.random((90, 100))
    maps = fs.DenseBank(filters * filter_scales).convolve((image * image_scale).astype(np.float32), method="fft")
    expected = np.array([ndimage.convolve(image, taps) for taps in filters]) * filter_scales * image_scale
    assert_allclose(maps, expected, rtol=1e-5)


def test_the_fft_of_zeros_is_zero_and_that_of_non_finite_maps_is_refused(rng):
    bank = reference.create_random_bank("dense", 2, (5, 5), rng)
    maps = bank.convolve(np.zeros((20, 30)), method="fft")
    assert not maps.any()
    maps[1, 3, 4] = math.inf
    with pytest.raises(ValueError, match="maps holds NaN or infinity"):
        bank.synthesize(maps, method="fft")


@each_method
def test_out_has_the_shape_of_the_kept_outputs(method, rng):
    bank = reference.create_random_bank("dense", 2, (3, 4), rng)
    image = rng.standard_normal((20, 30))
    out = np.empty((2, 9, 1))
    assert bank.convolve(image, "valid", out, stride=(2, 10**12), method=method) is out
    assert_allclose(out, [convolve_exactly(image, taps, "valid", (2, 99)) for taps in bank.to_dense()])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "fast"}, ValueError, "method must be one of"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": (1, 2, 3)}, ValueError, "one for each of the filters' 2 axes"),
        ({"mode": "valid"}, ValueError, r"at least the filters' size \(3, 9\), not \(8, 8\)"),
    ],
)
def test_invalid_options_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        fs.DenseBank(np.ones((1, 3, 9))).convolve(np.ones((8, 8)), **options)


def test_a_kernel_without_the_axis_of_filters_gets_a_hint():
    with pytest.raises(ValueError, match=r"DenseBank\(kernel\[None\]\)"):
        fs.DenseBank(np.ones((5, 5))).convolve(np.ones((20, 30)))
