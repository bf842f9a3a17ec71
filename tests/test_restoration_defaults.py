"""Restoration under its defaults, on data unlike photographs: it adds no content, and extreme values stay local."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from restoration_data import add_noise, compute_rms, create_random_mask, each_denoising_method, each_inpainting_method
from scipy import ndimage
from skimage import data
from skimage.restoration import inpaint_biharmonic

import fastsep as fs
from fastsep.restoration.priors import sparse_coding

CLEAN = reference.load_photo(96, 112)
NOISY = add_noise(CLEAN, 0.06)
MASK = create_random_mask(CLEAN.shape, 0.3)
FRAMES = np.stack([CLEAN, data.brick()[:96, :112] / 255, data.moon()[:96, :112] / 255]).astype(np.float32)
RADIUS = np.hypot(*np.mgrid[-48:48, -56:56])


def create_decaying_atom():
    atom = np.cos(0.9 * np.arange(48)) * np.exp(-np.arange(48) / 9)
    return atom / np.linalg.norm(atom)


# Channels


@each_denoising_method
def test_unrelated_frames_are_denoised_separately_beside_a_color_image(method):
    color_image = data.astronaut()[:96, 150:262].transpose(2, 0, 1) / np.float32(255)
    noisy = add_noise(np.stack([FRAMES, color_image]), 0.06)
    result = fs.denoise(noisy, 0.06, method=method, channel_axis=(0, 1))
    assert compute_rms(result[0] - [fs.denoise(frame, 0.06, method=method) for frame in noisy[0]]) < 1e-3
    assert compute_rms(result[1] - fs.denoise(noisy[1], 0.06, method=method, channel_axis=0)) < 1e-3
    assert compute_rms(result[1] - [fs.denoise(frame, 0.06, method=method) for frame in noisy[1]]) > 5e-3


@each_inpainting_method
@pytest.mark.parametrize("bands", [FRAMES, np.stack([CLEAN] * 3)], ids=["unrelated", "identical"])
def test_bands_in_different_units_are_inpainted_separately(method, bands):
    units = np.float32([1e4, 1, 1e-3])[:, None, None]
    result = fs.inpaint(bands * units, MASK, method=method, channel_axis=0) / units
    for actual, band in zip(result, bands, strict=True):
        assert compute_rms(actual - band) < 1.03 * compute_rms(fs.inpaint(band, MASK, method=method) - band)


def test_unrelated_frames_train_no_color_stages():
    assert not fs.train_denoiser([FRAMES], steps=5, channel_axis=0).colour


# Outliers and scales

each_outlier = pytest.mark.parametrize(
    ("value", "region"),
    [(65535, np.s_[3, 3]), (-9999, np.s_[:, :50]), (np.finfo(np.float32).min, np.s_[:20, :20])],
    ids=["hot pixel", "no-data half", "no-data corner"],
)


@each_denoising_method
@each_outlier
def test_outliers_do_not_affect_denoising(method, value, region):
    image = NOISY.copy()
    image[region] = np.nan
    expected = fs.denoise(image, 0.06, method=method)
    image[region] = value
    expected[region] = value
    assert_allclose(fs.denoise(image, 0.06, method=method), expected, atol=1e-5)


@each_inpainting_method
@each_outlier
def test_outliers_stay_local_in_inpainting(method, value, region):
    image = CLEAN.copy()
    image[region] = value
    is_outlier = image == value
    mask = MASK.copy()
    mask[3, 3] = False
    result = fs.inpaint(image, mask, method=method)
    is_distant = ndimage.distance_transform_edt(~is_outlier) > 6
    expected_error = compute_rms((fs.inpaint(CLEAN, mask, method=method) - CLEAN)[is_distant])
    assert compute_rms((result - CLEAN)[is_distant]) < 1.05 * expected_error
    assert (result[ndimage.distance_transform_edt(is_outlier) > 3] == value).all()


def test_bright_objects_are_not_outliers():
    clean = 100.0 * (RADIUS < 14)
    assert compute_rms((fs.denoise(add_noise(clean, 1), 1) - clean)[RADIUS < 12]) < 0.6


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float32, 2.0**-130), (np.float32, 2.0**126), (float, 2.0**-1030), (float, 2.0**1022)]
)
def test_results_scale_with_the_image(dtype, scale):
    image = NOISY[:48, :56].astype(dtype)
    scaled = image * scale
    assert fs.estimate_sigma(scaled) / scale == pytest.approx(fs.estimate_sigma(image), rel=1e-3)
    for method in "unrolled", "l1":
        assert_allclose(fs.denoise(scaled, method=method) / scale, fs.denoise(image, method=method), atol=5e-3)
    for method in "unrolled", "l1", "biharmonic":
        expected = fs.inpaint(image, MASK[:48, :56], method=method)
        assert_allclose(fs.inpaint(scaled, MASK[:48, :56], method=method) / scale, expected, atol=5e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_overshoot_is_clipped_to_the_range_of_the_dtype(dtype):
    maximum = float(np.finfo(dtype).max)
    image = (np.minimum(1.6 * NOISY, 1) * maximum).astype(dtype)
    for result in fs.denoise(image, 0.1 * maximum), fs.inpaint(image, MASK):
        assert result.dtype == dtype
        assert result.max() == maximum


# Flat regions and flux


@each_denoising_method
@pytest.mark.parametrize("level", [0, 1.5])
def test_constant_region_is_unchanged_by_denoising(method, level):
    image = np.where(RADIUS < 25, NOISY, np.float32(level))
    result = fs.denoise(image, 0.06, method=method)
    assert_array_equal(result[RADIUS > 27], image[RADIUS > 27])
    assert compute_rms((result - CLEAN)[RADIUS < 22]) < 0.045


def test_constant_region_of_a_signal_is_unchanged_by_denoising():
    signal = np.pad(add_noise(10 * create_decaying_atom(), 0.1), 200)
    result = fs.denoise(signal, 0.1, bank=fs.DenseBank([create_decaying_atom()]))
    assert not result[:200].any()
    assert not result[-200:].any()


@pytest.mark.parametrize("true_sigma", [1e-3, 0.05, 0.2])
def test_overstated_sigma_adds_no_pattern(true_sigma):
    assert compute_rms(fs.denoise(add_noise(np.zeros((64, 64)), true_sigma), 1)) < 0.3 * true_sigma


@each_inpainting_method
def test_constant_region_stays_constant_in_inpainting(method):
    image = np.where(RADIUS < 25, NOISY, 0)
    assert np.abs(fs.inpaint(image, MASK, method=method)[RADIUS > 33]).max() < 1e-3


@each_denoising_method
@pytest.mark.parametrize(("rate", "offset"), [(0.02, 0), (0.4, 0), (0.4, 100), (1.3, 0)])
def test_denoising_keeps_the_flux_of_low_counts(method, rate, offset, rng):
    counts = rng.poisson(rate, CLEAN.shape)
    result = fs.denoise((counts + offset).astype(np.uint16), rate**0.5, method=method).astype(int) - offset
    assert result.sum() == pytest.approx(counts.sum(), rel=0.015)
    assert compute_rms(result - rate) <= compute_rms(counts - rate)


@each_inpainting_method
def test_inpainting_keeps_the_flux_of_low_counts(method, rng):
    counts = rng.poisson(0.3, CLEAN.shape).astype(np.uint8)
    assert fs.inpaint(counts, MASK, method=method)[MASK].mean() == pytest.approx(counts[~MASK].mean(), rel=0.06)


# l1 denoising


@pytest.mark.parametrize("sigma", [1e-7, 1e-4, 0.004, 0.02])
def test_l1_denoising_does_not_add_error(sigma):
    clean = data.grass()[:64, :64] / 255
    noisy = add_noise(clean, sigma)
    assert compute_rms(fs.denoise(noisy, sigma, method="l1") - clean) < 1.02 * compute_rms(noisy - clean)


@pytest.mark.parametrize("amplitude", [15, 1e4])
def test_l1_denoising_keeps_a_point_source(amplitude):
    clean = np.zeros((64, 64))
    clean[20, 31] = amplitude
    assert np.abs(fs.denoise(add_noise(clean, 1), 1, method="l1") - clean).max() < 5


def test_events_truncated_by_either_end_are_denoised():
    atom = create_decaying_atom()
    clean = np.concatenate([30 * atom[::-1][-12:], np.zeros(300), 10 * atom[:12]])
    error = fs.denoise(add_noise(clean, 0.1), 0.1, bank=fs.DenseBank([atom, atom[::-1]])) - clean
    assert compute_rms(error[:12]) < 0.12
    assert compute_rms(error[-12:]) < 0.12


def test_hidden_onset_of_an_event_is_inpainted():
    atom = np.cos(0.03 * (np.arange(48) + 10) ** 2) / 5  # a chirp, whose tail determines its onset
    clean = np.pad(10 * atom, 300)
    mask = np.abs(np.arange(len(clean)) - 304) < 9
    assert_allclose(fs.inpaint(clean, mask, bank=fs.DenseBank([atom])), clean, atol=0.1 * clean.max())


def test_l1_method_warns_if_it_does_not_converge(monkeypatch):
    monkeypatch.setattr(sparse_coding, "_MAX_ITERATIONS", 4)
    with pytest.warns(fs.ConvergenceWarning, match="duality gap"):
        fs.inpaint(CLEAN, MASK, lam=1e-3)
    with pytest.warns(fs.ConvergenceWarning, match="duality gap"):
        fs.denoise(NOISY, lam=1e-3)


def test_l1_inpainting_converges_at_a_small_lam():
    image = CLEAN[:48, :48]
    mask = MASK[:48, :48]
    expected = fs.encode(image, fs.pretrained(), 1e-3, weights=~mask, tol=1e-3, max_iter=5000).reconstruct()
    assert_allclose(fs.inpaint(image, mask, lam=1e-3)[mask], expected[mask], atol=0.005)


# Smooth fields


@each_inpainting_method
def test_wide_hole_in_a_ramp_is_filled_with_the_ramp(method):
    ramp = np.tensordot([0.3, 0.7], np.indices(CLEAN.shape), 1).astype(np.float32)
    assert_allclose(fs.inpaint(ramp, RADIUS < 40, method=method), ramp, atol=1)


def test_long_gap_in_a_signal_follows_its_trend():
    ramp = np.linspace(0, 100, 2000)
    mask = np.abs(np.arange(2000) - 900) < 400
    assert_allclose(fs.inpaint(ramp, mask, bank=fs.DenseBank([create_decaying_atom()])), ramp, atol=1.5)


@pytest.mark.kernels
@pytest.mark.parametrize("method", ["unrolled", "biharmonic"])
def test_scattered_samples_of_a_smooth_field_match_the_exact_solution(method):
    field = np.exp(-((RADIUS / 25) ** 2))
    mask = create_random_mask(field.shape, 0.96)
    expected_error = compute_rms((inpaint_biharmonic(field * ~mask, mask) - field)[RADIUS < 35])
    assert compute_rms((fs.inpaint(field, mask, method=method) - field)[RADIUS < 35]) < 1.3 * expected_error


@pytest.mark.parametrize("method", ["unrolled", "l1"])
def test_a_defective_column_of_varying_values_affects_no_other_pixel(method, rng):
    image = NOISY.copy()
    image[:, 5] = np.nan
    expected = fs.denoise(image, 0.06, method=method)
    image[:, 5] = expected[:, 5] = rng.uniform(100, 250, len(image))
    assert_allclose(fs.denoise(image, 0.06, method=method), expected, atol=1e-5)
