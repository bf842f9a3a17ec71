"""`denoise` and `estimate_sigma`."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_psnr
from restoration_data import COLOR_IMAGE, GREY_IMAGE, add_noise, compute_rms, each_denoising_method

import fastsep as fs
from fastsep.restoration.denoiser import check_model


@pytest.mark.parametrize(("sigma", "min_gain"), [(2, 1), (15, 6.5), (50, 12), (100, 14)])
def test_psnr_improves_at_every_sigma_and_at_the_border(sigma, min_gain):
    noisy = add_noise(GREY_IMAGE, sigma / 255)
    result = fs.denoise(noisy, sigma / 255)
    border = np.pad(np.zeros((154, 194), bool), 3, constant_values=True)
    input_psnr = compute_psnr(noisy, GREY_IMAGE)
    assert compute_psnr(result, GREY_IMAGE) > input_psnr + min_gain
    assert compute_psnr(result[border], GREY_IMAGE[border]) > input_psnr + 0.8 * min_gain
    assert (
        compute_psnr(result, GREY_IMAGE)
        > compute_psnr(fs.denoise(noisy, sigma / 255, method="l1"), GREY_IMAGE)
        > input_psnr
    )


@pytest.mark.parametrize("sigma", [0.05, 0.1, 0.3])
def test_sigma_estimate_ignores_constant_padding(sigma):
    noisy = add_noise(reference.load_photo(300, 300), sigma)
    assert fs.estimate_sigma(noisy) == pytest.approx(sigma, rel=0.05)
    assert fs.estimate_sigma(np.pad(noisy, 104)) == pytest.approx(sigma, rel=0.05)


def test_clean_image_is_preserved():
    assert compute_psnr(fs.denoise(GREY_IMAGE), GREY_IMAGE) > 48
    assert_array_equal(fs.denoise(GREY_IMAGE, 0), GREY_IMAGE)


@each_denoising_method
def test_result_is_independent_of_units_and_dtype(method):
    noisy = np.rint(255 * add_noise(GREY_IMAGE, 25 / 255)).clip(0, 255)
    expected = fs.denoise(noisy / 255, 25 / 255, method=method)
    assert_allclose(fs.denoise(noisy * 1e6 - 3e9, 25e6, method=method), 255e6 * expected - 3e9, atol=255e6 * 0.01)
    for dtype, scale in (np.uint8, 1), (np.uint16, 257):
        result = fs.denoise((noisy * scale).astype(dtype), 25 * scale, method=method)
        assert result.dtype == dtype
        assert_allclose(result / (255 * scale), expected.clip(0, 1), atol=0.01)


@each_denoising_method
@pytest.mark.parametrize("value", [0, -5])
def test_constant_image_is_unchanged(method, value):
    image = np.full((20, 30), value, np.float32)
    assert_array_equal(fs.denoise(image, 1.0, method=method), image)


@each_denoising_method
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (5, 3)])
def test_tiny_images_are_denoised(method, shape):
    """The reference is the clean image, a ramp. Zeros, the input and its mean all fail."""
    clean = 5 + 0.06 * np.indices((40, *shape))[1:].sum(axis=0)
    noisy = add_noise(clean, 0.1)
    result = np.stack([fs.denoise(image, 0.1, method=method) for image in noisy])
    if shape == (1, 1):
        assert_array_equal(result, noisy)
    else:
        assert compute_rms(result - clean) < 0.8 * compute_rms(noisy - clean)


@each_denoising_method
def test_colors_are_denoised_jointly(method):
    noisy = add_noise(COLOR_IMAGE, 0.1)
    per_channel = np.dstack([fs.denoise(noisy[..., channel], 0.1, method=method) for channel in range(3)])
    joint = fs.denoise(noisy, 0.1, method=method, channel_axis=-1)
    assert compute_psnr(joint, COLOR_IMAGE) > compute_psnr(per_channel, COLOR_IMAGE) + 0.7
    channels_first = fs.denoise(noisy.transpose(2, 0, 1), 0.1, method=method, channel_axis=0)
    assert_array_equal(channels_first, joint.transpose(2, 0, 1))


def test_signal_is_denoised_with_its_bank(rng):
    bank = reference.create_random_bank("separable", 2, (24,), rng)
    (clean,) = reference.create_planted_images(bank, [(4000,)], rng)
    noisy = clean + 0.02 * rng.standard_normal(4000)
    assert np.std(fs.denoise(noisy, bank=bank) - clean) < 0.014


@pytest.mark.parametrize("value", [-1e8, np.finfo(np.float32).min])
def test_no_data_value_stays_local(value):
    noisy = add_noise(COLOR_IMAGE, 0.1)
    expected = fs.denoise(noisy, 0.1, channel_axis=-1)
    noisy[0, 0] = value
    result = fs.denoise(noisy, 0.1, channel_axis=-1)
    assert np.isfinite(result).all()
    assert_allclose(result[100:, 100:], expected[100:, 100:], atol=1e-3)


def test_wide_integers_and_tiny_sigma_keep_their_precision():
    noisy = np.rint(255 * add_noise(GREY_IMAGE, 0.1)).astype(np.int64)
    assert_allclose(fs.denoise(noisy + 2**40, 25) - 2**40, fs.denoise(noisy, 25), atol=1)
    assert_allclose(fs.denoise(GREY_IMAGE.astype(float), 1e-12), GREY_IMAGE, rtol=0, atol=1e-9)


@each_denoising_method
def test_sigma_beyond_the_range_of_the_dtype_is_safe(method):
    image = GREY_IMAGE[:40, :40]
    assert_array_equal(fs.denoise(image, 1e-60, method=method), image)
    assert compute_rms(fs.denoise(image, 1e60, method=method) - image) < image.std()


def test_repeated_texture_gains_from_the_refinement():
    clean = np.tile(GREY_IMAGE[70:81, 90:101], (8, 8))
    noisy = add_noise(clean, 0.1)
    local_result = fs.denoise(noisy, 0.1, model=fs.Denoiser(check_model(None).grey))
    assert compute_psnr(fs.denoise(noisy, 0.1), clean) > compute_psnr(local_result, clean) + 0.5
