"""NaN and masked pixels are unknown in every restoration function."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from restoration_data import (
    COLOR_IMAGE,
    GREY_IMAGE,
    add_noise,
    compute_rms,
    create_random_mask,
    each_denoising_method,
    each_inpainting_method,
)

import fastsep as fs

MASK = create_random_mask(GREY_IMAGE.shape, 0.3)


@each_denoising_method
@pytest.mark.parametrize("sigma", [0.06, None])
def test_nan_border_does_not_affect_denoising(method, sigma):
    noisy = add_noise(GREY_IMAGE, 0.06) + 1000
    padded = np.pad(noisy, ((9, 70), (0, 33)), constant_values=np.nan)
    result = fs.denoise(padded, sigma, method=method)
    assert_array_equal(np.isnan(result), np.isnan(padded))
    expected_error = compute_rms(fs.denoise(noisy, sigma, method=method) - 1000 - GREY_IMAGE)
    assert compute_rms(result[9:-70, :-33] - 1000 - GREY_IMAGE) < 1.03 * expected_error


@each_denoising_method
@pytest.mark.parametrize("mask_channel_count", [1, 3])
def test_color_image_with_scattered_nan_is_denoised(method, mask_channel_count):
    unknown = np.broadcast_to(create_random_mask((150, 160, mask_channel_count), 0.3), COLOR_IMAGE.shape)
    result = fs.denoise(np.where(unknown, np.nan, add_noise(COLOR_IMAGE, 0.1)), method=method, channel_axis=-1)
    assert_array_equal(np.isnan(result), unknown)
    assert compute_rms((result - COLOR_IMAGE)[~unknown]) < 0.05


@each_denoising_method
def test_masked_array_keeps_its_mask_and_masked_values(method):
    noisy = np.rint(255 * add_noise(GREY_IMAGE, 0.1)).astype(np.int16)
    image = np.ma.masked_equal(np.where(MASK, np.int16(-9999), noisy), -9999)
    result = fs.denoise(image, 25, method=method)
    assert (result.dtype, result.fill_value) == (np.int16, -9999)
    assert_array_equal(result.mask, MASK)
    assert not np.shares_memory(result.mask, image.mask)
    expected = np.rint(fs.denoise(np.where(MASK, np.nan, noisy.astype(np.float32)), 25, method=method))
    assert_array_equal(result.data, np.where(MASK, -9999, expected))
    out = np.ma.zeros(image.shape, np.int16)
    assert fs.denoise(image, 25, method=method, out=out) is out
    assert_array_equal(out.mask, MASK)
    assert_array_equal(out.data, result.data)


@each_denoising_method
def test_plane_without_known_pixels_is_returned_as_nan(method):
    noisy = add_noise(GREY_IMAGE, 0.1)
    result = fs.denoise(np.stack([noisy, noisy * np.nan]), 0.1, method=method, channel_axis=0)
    assert compute_rms(result[0] - fs.denoise(noisy, 0.1, method=method)) < 1e-3
    assert np.isnan(result[1]).all()
    assert np.isnan(fs.denoise(noisy * np.nan, 0.1, method=method)).all()


@pytest.mark.parametrize(("shape", "filter_size"), [((4000,), (24,)), ((24, 24, 24), (4, 4, 4))])
def test_signal_and_volume_with_nan_are_denoised(shape, filter_size, rng):
    bank = reference.create_random_bank("separable", 2, filter_size, rng)
    (clean,) = reference.create_planted_images(bank, [shape], rng)
    unknown = create_random_mask(shape, 0.1)
    result = fs.denoise(np.where(unknown, np.nan, add_noise(clean, 0.02)), bank=bank)
    assert_array_equal(np.isnan(result), unknown)
    assert compute_rms((result - clean)[~unknown]) < 0.015


@each_inpainting_method
def test_inpaint_fills_nan_and_masked_pixels(method):
    expected = fs.inpaint(GREY_IMAGE, MASK, method=method)
    assert_array_equal(fs.inpaint(np.where(MASK, np.nan, GREY_IMAGE), method=method), expected)
    third = np.arange(GREY_IMAGE.shape[1]) % 3
    image = np.ma.masked_array(np.where(MASK & (third == 0), np.nan, GREY_IMAGE), MASK & (third == 1))
    assert_array_equal(fs.inpaint(image, MASK & (third == 2), method=method), expected, strict=True)


@pytest.mark.parametrize("fraction", [0.001, 0.02, 0.3, 0.8])
def test_sigma_estimate_ignores_scattered_unknown_pixels(fraction):
    noisy = add_noise(reference.load_photo(300, 300), 0.1)
    unknown = create_random_mask(noisy.shape, fraction)
    sigma = fs.estimate_sigma(np.where(unknown, np.nan, noisy))
    assert sigma == pytest.approx(0.1, rel=0.08)
    assert fs.estimate_sigma(np.ma.masked_array(np.where(unknown, np.inf, noisy), unknown)) == sigma


def test_sigma_estimate_ignores_unknown_rows():
    noisy = add_noise(reference.load_photo(300, 300), 0.1)
    noisy[::2] = np.nan
    assert fs.estimate_sigma(noisy) == pytest.approx(0.1, rel=0.08)
    with pytest.raises(ValueError, match="too few known pixels"):
        fs.estimate_sigma(noisy[::2])


def test_training_ignores_unknown_pixels():
    unknown = np.zeros(GREY_IMAGE.shape, bool)
    unknown[30:90, 50:] = True
    images = np.where(unknown, np.nan, GREY_IMAGE), np.ma.masked_array(np.where(unknown, -9999, GREY_IMAGE), unknown)
    noisy = add_noise(GREY_IMAGE, 0.1)
    first, second = (fs.denoise(noisy, 0.1, model=fs.train_denoiser([image], steps=5)) for image in images)
    assert_array_equal(first, second)
    assert compute_rms(first - GREY_IMAGE) < 0.09


@pytest.mark.parametrize(
    "function", [fs.denoise, fs.inpaint, fs.estimate_sigma, lambda image: fs.train_denoiser([image])]
)
def test_infinity_is_refused(function):
    image = np.where(MASK, np.nan, GREY_IMAGE)
    image[5, 7] = -np.inf
    with pytest.raises(ValueError, match=r"image.* holds infinity"):
        function(image)
