"""`Noise`, `estimate_noise`, and `denoise` on noise that is not white and uniform."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw, ImageFont
from restoration_data import add_noise, compute_rms, create_random_mask
from scipy import ndimage
from skimage import data

import fastsep as fs
from fastsep.restoration.chunks import layout

PHOTO = data.camera()[60:220, 150:310].astype(np.float32)
COLORS = data.astronaut()[30:158, 150:278].astype(np.float32)
BOX_SPECTRUM = np.abs(np.fft.fft2(np.ones((2, 2)), (16, 16))) ** 2


def draw_box_noise(shape, sigma, rng):
    """The sum of 2x2 white pixels, whose spectrum is `BOX_SPECTRUM`."""
    return 2 * ndimage.uniform_filter(rng.normal(0, sigma, shape).astype(np.float32), 2, mode="wrap", axes=(0, 1))


def draw_text(size, background=255, length=160):
    page = Image.new("L", (length, length), background)
    words = "Pack my box with five dozen liquor jugs. " * 9
    for line_index, top in enumerate(range(0, length, size)):
        ImageDraw.Draw(page).text((0, top), words[7 * line_index :][:70], 20, ImageFont.load_default(size))
    return np.asarray(page, np.float32)


def compute_error(noisy, clean, *arguments, **options):
    return compute_rms(fs.denoise(noisy.astype(np.float32), *arguments, **options) - clean)


def assert_model_is_effective(noisy, clean, noise, max_ratio, **options):
    """The true model beats white noise of the same power by `max_ratio`, and the estimate is within 0.3 dB of it."""
    informed_error = compute_error(noisy, clean, noise=noise, **options)
    assert informed_error < max_ratio * compute_error(noisy, clean, compute_rms(noisy - clean), **options)
    assert compute_error(noisy, clean, **options) < 1.035 * informed_error


# The model


def test_white_noise_is_estimated_as_white_and_equals_a_given_sigma():
    noisy = add_noise(PHOTO, 20)
    noise = fs.estimate_noise(noisy)
    assert noise.is_uniform_white
    assert noise.sigma == pytest.approx(20, rel=0.04)
    assert_array_equal(fs.denoise(noisy), fs.denoise(noisy, noise.sigma))


@pytest.mark.parametrize("contrast", [0.1, 0.3])
def test_speckle_is_removed_better_than_as_white_noise(contrast, rng):
    clean = data.camera()[64:320, 128:384].astype(np.float32)
    noisy = clean * rng.normal(1, contrast, clean.shape)
    assert compute_error(noisy, clean) < 0.85 * compute_error(noisy, clean, compute_rms(noisy - clean))


@pytest.mark.parametrize(("gain", "offset"), [(6, 0), (2, 500), (-6, 255)])
def test_photon_noise_is_estimated_and_removed(gain, offset, rng):
    clean = offset + np.sign(gain) * PHOTO
    noisy = offset + gain * rng.poisson(PHOTO / abs(gain)) + rng.normal(0, 2, PHOTO.shape)
    noise = fs.Noise(2, gain, offset)
    signal = np.quantile(clean, [0.3, 0.7])
    assert_allclose(fs.estimate_noise(noisy).compute_sigma(signal), noise.compute_sigma(signal), rtol=0.1)
    assert_model_is_effective(noisy, clean, noise, 0.98)


@pytest.mark.parametrize("rate", [0.1, 0.5, 3])
def test_low_counts_have_a_gain_of_one_and_keep_their_flux(rate, rng):
    clean = rate * PHOTO / PHOTO.mean()
    counts = rng.poisson(clean).astype(np.float32)
    assert fs.estimate_noise(counts).gain == pytest.approx(1, rel=0.05)
    result = fs.denoise(counts)
    assert result.sum() == pytest.approx(counts.sum(), rel=0.03)
    assert compute_rms(result - clean) < 0.3 * compute_rms(counts - clean)


def test_correlated_noise_is_estimated_and_removed(rng):
    noisy = PHOTO + draw_box_noise(PHOTO.shape, 15, rng)
    noise = fs.estimate_noise(noisy)
    assert noise.sigma == pytest.approx(15, rel=0.08)
    assert_allclose(np.fft.ifft2(noise.spectrum).real[:3, :3], np.outer([1, 0.5, 0], [1, 0.5, 0]), atol=0.08)
    assert_model_is_effective(noisy, PHOTO, fs.Noise(15, spectrum=BOX_SPECTRUM), 0.85)


def test_spectrum_follows_the_axes_on_any_grid(rng):
    noisy = PHOTO + 3**0.5 * ndimage.uniform_filter1d(rng.normal(0, 15, PHOTO.shape), 3, axis=1)
    coarse, fine = (np.abs(np.fft.fft2(np.ones((1, 3)), shape)) ** 2 for shape in ((1, 25), (160, 300)))
    error = compute_error(noisy, PHOTO, noise=fs.Noise(15, spectrum=coarse))
    assert compute_error(noisy, PHOTO, noise=fs.Noise(15, spectrum=1e9 * fine)) == pytest.approx(error, rel=0.02)
    assert error < 0.75 * compute_error(noisy, PHOTO, noise=fs.Noise(15, spectrum=coarse.T))


def test_correlated_photon_noise_is_removed_beside_unknown_pixels(rng):
    noisy = PHOTO + np.sqrt(2 * PHOTO) * draw_box_noise(PHOTO.shape, 1, rng)
    unknown = create_random_mask(PHOTO.shape, 0.003)
    unknown[:, :20] = True
    result = fs.denoise(np.where(unknown, np.nan, noisy))
    assert_array_equal(np.isnan(result), unknown)
    expected = fs.denoise(noisy, noise=fs.Noise(gain=2, spectrum=BOX_SPECTRUM))
    assert compute_rms((result - PHOTO)[~unknown]) < 1.06 * compute_rms((expected - PHOTO)[~unknown])


@pytest.mark.parametrize(("name", "shape"), [("row_sigma", (160, 1)), ("column_sigma", (160,))])
def test_stripes_are_estimated_and_removed(name, shape, rng):
    noisy = add_noise(PHOTO, 10) + rng.normal(0, 10, shape)
    noise = fs.estimate_noise(noisy)
    assert getattr(noise, name) == noise.row_sigma + noise.column_sigma == pytest.approx(10, rel=0.2)
    assert_model_is_effective(noisy, PHOTO, fs.Noise(10, **{name: 10}), 0.8)


def test_hot_and_dead_pixels_are_replaced(rng):
    noisy = add_noise(PHOTO, 8)
    defective = noisy + create_random_mask(PHOTO.shape, 0.003) * rng.choice([-200, 200, 6e4], PHOTO.shape)
    assert fs.estimate_noise(defective).hot_fraction == pytest.approx(0.003, rel=0.5)
    assert compute_error(defective, PHOTO) < 1.3 * compute_error(noisy, PHOTO)


def test_stars_are_not_hot_pixels(rng):
    stars = ndimage.gaussian_filter(create_random_mask(PHOTO.shape, 0.002) * rng.uniform(50, 900, PHOTO.shape), 0.55)
    noisy = add_noise(stars, 3)
    assert not fs.estimate_noise(noisy).hot_fraction
    assert compute_error(noisy, stars) < 2


# Channels


def test_colors_of_unequal_noise_are_denoised_jointly():
    sigmas = np.float32([8, 15, 30])
    noisy = add_noise(COLORS, sigmas)
    assert_allclose(fs.estimate_noise(noisy, -1).sigma, sigmas, atol=1.5)
    error = compute_error(noisy, COLORS, sigmas, channel_axis=-1)
    separate = np.dstack([fs.denoise(noisy[..., channel], sigma) for channel, sigma in enumerate(sigmas)])
    assert error < 0.85 * compute_rms(separate - COLORS)
    assert compute_error(noisy, COLORS, channel_axis=-1) < 1.03 * error


def test_luminance_noise_is_estimated_and_removed(rng):
    noisy = COLORS + rng.normal(0, 15, (*COLORS.shape[:2], 1))
    assert fs.estimate_noise(noisy, -1).correlation > 0.98
    assert_model_is_effective(noisy, COLORS, fs.Noise(15, correlation=1), 0.7, channel_axis=-1)


def test_chrominance_noise_has_a_spectrum_of_its_own(rng):
    blotches = draw_box_noise(COLORS.shape, 8, rng)
    noisy = COLORS + rng.normal(0, 12, (*COLORS.shape[:2], 1)) + blotches - blotches.mean(axis=2, keepdims=True)
    noise = fs.estimate_noise(noisy, -1)
    assert noise.spectrum is None
    assert np.fft.ifft2(noise.chroma_spectrum).real[0, 1] == pytest.approx(0.5, abs=0.1)
    true_noise = fs.Noise(
        (144 + 128 / 3) ** 0.5, correlation=(144 - 64 / 3) / (144 + 128 / 3), chroma_spectrum=BOX_SPECTRUM
    )
    assert_model_is_effective(noisy, COLORS, true_noise, 0.85, channel_axis=-1)


def test_grey_image_in_three_channels_stays_grey():
    noisy = add_noise(PHOTO, 20)
    result = fs.denoise(np.dstack([noisy] * 3), channel_axis=-1)
    assert np.ptp(result, axis=2).max() < 0.01
    assert compute_rms(result[..., 0] - PHOTO) < 1.02 * compute_error(noisy, PHOTO)


def test_each_band_of_a_stack_has_its_own_noise():
    sigmas = np.float32([3, 30, 0, 30])
    clean = np.tile(
        np.stack([PHOTO[:96, :96], PHOTO[64:, 64:], draw_text(12, length=96), PHOTO[:96, 64:]]), (2, 1, 1, 1)
    )
    noisy = add_noise(clean, sigmas[:, None, None])
    assert_allclose(fs.estimate_noise(noisy, (0, 1)).sigma, sigmas, rtol=0.15)
    result = fs.denoise(noisy, sigmas, channel_axis=(0, 1))
    for channel, sigma in enumerate(sigmas):
        assert_allclose(result[1, channel], fs.denoise(noisy[1, channel], sigma), atol=0.01)


def test_small_unrelated_frames_in_strong_noise_are_not_colors():
    frames = np.stack([PHOTO[:48, :48], PHOTO[60:108, 60:108], data.coins()[30:78, 20:68]]).astype(np.float32)
    noisy = add_noise(frames, 50)
    assert_allclose(fs.denoise(noisy, 50, channel_axis=0), [fs.denoise(frame, 50) for frame in noisy], atol=0.01)


@pytest.mark.parametrize("method", ["unrolled", "l1"])
def test_map_of_sigma_matches_each_level_in_its_region(method):
    sigma = np.tile(np.repeat(np.float32([0, 5, 30]), [16, 64, 80]), (64, 1))
    clean = PHOTO[:64]
    noisy = add_noise(clean, sigma)
    result = fs.denoise(noisy, sigma, method=method)
    assert_array_equal(result[:, :16], clean[:, :16])
    for region, level in (np.s_[:, 16:80], 5), (np.s_[:, 80:], 30):
        expected_error = compute_error(noisy[region], clean[region], level, method=method)
        assert compute_rms((result - clean)[region]) < 1.08 * expected_error


# Images without noise


@pytest.mark.parametrize(
    "image",
    [
        draw_text(7),
        draw_text(16),
        draw_text(9, 200),
        data.shepp_logan_phantom(),
        data.horse(),
        data.logo()[..., 0],
        data.checkerboard(),
        np.random.default_rng(0).integers(2, size=(64, 64)),
        np.kron(np.random.default_rng(0).integers(256, size=(48, 48)), np.ones((2, 2))),
    ],
    ids=[
        "small text",
        "large text",
        "text on grey",
        "phantom",
        "silhouette",
        "logo",
        "checkerboard",
        "binary code",
        "pixel art",
    ],
)
def test_clean_text_and_graphics_are_unchanged(image):
    assert fs.estimate_sigma(image) == 0
    assert_array_equal(fs.denoise(image), image)


@pytest.mark.parametrize("size", [7, 9, 14])
def test_noisy_text_is_denoised(size):
    assert compute_error(add_noise(draw_text(size), 10), draw_text(size)) < 9


def test_clean_wave_is_not_taken_for_noisy_text():
    wave = 100 * np.sin(np.tensordot([1.3, 0.9], np.indices((200, 200)), 1))
    assert compute_error(wave, wave) < 1


def test_chirp_is_not_taken_for_stripes():
    clean = np.tile(100 * np.sin(np.arange(200) ** 2 / 130), (64, 1))
    noisy = add_noise(clean, 5)
    assert compute_error(noisy, clean) < 1.01 * compute_rms(noisy - clean)


def test_caption_beside_a_noisy_image_is_unchanged():
    caption = np.pad(draw_text(14, length=128)[:28], 16, constant_values=255)
    result = fs.denoise(np.vstack([add_noise(PHOTO, 15), caption]))
    assert_array_equal(result[len(PHOTO) + 8 :], caption[8:])
    assert compute_rms(result[: len(PHOTO)] - PHOTO) < 8


@pytest.mark.parametrize("name", ["grass", "gravel", "brick", "smooth field"])
def test_texture_is_not_taken_for_noise(name, rng):
    if name == "smooth field":
        clean = ndimage.gaussian_filter(rng.normal(0, 300, PHOTO.shape), 2.2)
    else:
        clean = getattr(data, name)()[:160, :160]
    noisy = add_noise(clean, 8)
    assert compute_error(noisy, clean) < compute_rms(noisy - clean)


@pytest.mark.parametrize("name", ["grass", "gravel"])
def test_texture_without_a_flat_block_is_not_harmed_by_faint_noise(name):
    clean = getattr(data, name)()[:256, :256].astype(np.float32)
    noisy = add_noise(clean, 3)
    assert compute_error(noisy, clean) < compute_rms(noisy - clean)
    assert compute_error(clean, clean) < 1


# Chunks, units and arguments


def test_model_is_applied_in_chunks_and_on_dask(monkeypatch, rng):
    clean = data.camera()[120:184, 50:450].astype(np.float32)
    noisy = clean + np.sqrt(2 * clean + 9) * draw_box_noise(clean.shape, 1, rng)
    sigma = np.linspace(10, 20, 400, dtype=np.float32)[None]
    expected = [fs.denoise(noisy), fs.denoise(noisy, sigma)]
    monkeypatch.setattr(layout, "_HALOS_PER_CORE", 1)
    monkeypatch.setitem(layout._MAX_CORE_LENGTH, 2, 200)
    lazy = da.from_array(noisy, 150)
    assert repr(fs.estimate_noise(lazy)) == repr(fs.estimate_noise(noisy))
    for whole, given_sigma in zip(expected, [None, sigma], strict=True):
        chunked = fs.denoise(noisy, given_sigma)
        assert 0 < compute_rms(chunked - whole) < 0.2
        assert_array_equal(fs.denoise(lazy, given_sigma).compute(), chunked)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 2.0**-120), (np.float32, 2.0**100), (float, 2.0**900)])
def test_model_scales_with_the_image(dtype, scale, rng):
    clean = PHOTO[:96, :96]
    noisy = clean + np.sqrt(3 * clean) * draw_box_noise(clean.shape, 1, rng) + rng.normal(0, 20, (96, 1))
    assert_allclose(fs.denoise(noisy.astype(dtype) * scale) / scale, fs.denoise(noisy.astype(dtype)), atol=0.5)


def test_noise_has_a_variance_a_short_repr_and_pickles():
    noise = pickle.loads(pickle.dumps(fs.Noise([3, 4], 2, 100, BOX_SPECTRUM)))
    assert_allclose(noise.compute_sigma([[108], [98], [0]]) ** 2, [[25, 32], [5, 12], [0, 0]])
    assert repr(noise) == "Noise(sigma=[3, 4], gain=2, offset=100, spectrum=<16 x 16>)"


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"sigma": -1}, "sigma must not be negative"),
        ({"gain": np.nan}, "gain"),
        ({"sigma": np.ones((2, 2))}, "one for each channel"),
        ({"sigma": [1, 2], "gain": [1, 2, 3]}, "channel count"),
        ({"spectrum": np.ones(8)}, "spectrum must have the shape"),
        ({"spectrum": np.zeros((8, 8))}, "zero at every frequency"),
        ({"correlation": 2}, "correlation"),
    ],
)
def test_invalid_noise_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        fs.Noise(**parameters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigma": 1, "noise": fs.Noise(1)}, "not both"),
        ({"noise": 1}, "must be a Noise"),
        ({"sigma": fs.Noise(1)}, "as noise="),
        ({"sigma": [1, 2]}, "sigma has shape"),
        ({"sigma": -np.ones((128, 128))}, "sigma must not be negative"),
        ({"noise": fs.Noise([1, 2])}, "sigma is for 2 channels"),
    ],
)
def test_noise_that_does_not_fit_the_image_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.denoise(COLORS, channel_axis=-1, **arguments)
