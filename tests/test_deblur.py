"""`deblur`: its accuracy, its frame, its noise models and its arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from restoration_data import COLOR_IMAGE, GREY_IMAGE, add_noise, compute_rms, create_cells, create_random_mask
from scipy import ndimage, signal
from skimage import data
from skimage.restoration import richardson_lucy, wiener

import fastsep as fs
from fastsep.restoration.inverse import blur
from fastsep.restoration.inverse.blurred_noise import revise_noise
from fastsep.restoration.inverse.psf import read_psf
from fastsep.restoration.planes import Planes

FRAME = np.s_[40:112, 60:140]
SHARP = GREY_IMAGE[FRAME]
GAUSSIAN_TAPS = signal.windows.gaussian(9, 1.3) / signal.windows.gaussian(9, 1.3).sum()
GAUSSIAN = np.outer(GAUSSIAN_TAPS, GAUSSIAN_TAPS)
STREAK = np.eye(6, 8, 1) * np.arange(1, 9) / 27  # asymmetric, and of even lengths


def blur_frame(psf):
    """The frame of a blurred larger image, so that its surroundings are unknown."""
    return ndimage.convolve(GREY_IMAGE, psf)[FRAME]


BLURRED = add_noise(blur_frame(GAUSSIAN), 0.01)


@pytest.mark.parametrize("psf", [GAUSSIAN, STREAK, np.ones((7, 7)) / 49], ids=["gaussian", "streak", "box"])
def test_result_beats_the_best_periodic_wiener_filter_and_does_not_ring_at_the_frame(psf):
    periodic = add_noise(ndimage.convolve(SHARP, psf, mode="wrap"), 0.01)
    wiener_error = min(compute_rms(wiener(periodic, psf, weight) - SHARP) for weight in np.geomspace(1e-3, 1, 10))
    blurred = add_noise(blur_frame(psf), 0.01)
    error = fs.deblur(blurred, psf) - SHARP
    assert compute_rms(error) < 0.85 * wiener_error
    is_border = np.pad(np.zeros(np.subtract(SHARP.shape, 8), bool), 4, constant_values=True)
    assert compute_rms(error[is_border]) < 0.8 * compute_rms((blurred - SHARP)[is_border])


def test_data_step_equals_the_dense_posterior_mean(rng, monkeypatch):
    monkeypatch.setattr(blur, "_TOLERANCE", 1e-16)
    known = ~create_random_mask((1, 1, 7, 9), 0.2)
    observed = rng.standard_normal(known.shape) * known
    psf = rng.random((3, 4))
    psf /= psf.sum()
    operator = blur.BlurOperator(Planes(observed, known), read_psf(psf), np.array([0.3]), [None])
    estimate = rng.standard_normal((1, 1, *operator.grid_shape))
    impulses = np.eye(estimate.size).reshape(-1, *operator.grid_shape)
    matrix = ndimage.convolve(impulses, psf[None], mode="constant")[:, *operator.frame][:, known[0, 0]].T
    residual = observed[known] - matrix @ estimate.ravel()
    step = 4 * matrix.T @ np.linalg.solve(4 * matrix @ matrix.T + 0.09 * np.eye(len(matrix)), residual)
    assert_allclose(operator.apply_data_step(2.0, estimate).ravel(), estimate.ravel() + step, atol=1e-6)


def test_blurred_texture_without_noise_is_not_taken_for_noise():
    texture = data.grass()[:96, :96].astype(float)
    blurred = np.rint(ndimage.convolve(texture, GAUSSIAN))
    informed_error = compute_rms(fs.deblur(blurred, GAUSSIAN, 12**-0.5) - texture)
    assert compute_rms(fs.deblur(blurred, GAUSSIAN) - texture) < 1.1 * informed_error


def test_correlated_noise_under_a_narrow_blur_is_not_taken_for_texture(rng):
    psf = np.outer([1, 3, 1], [1, 3, 1]) / 25
    noisy = blur_frame(psf) + ndimage.gaussian_filter(rng.normal(0, 0.08, SHARP.shape), 0.7)
    assert compute_rms(fs.deblur(noisy, psf) - SHARP) < 0.85 * compute_rms(noisy - SHARP)


def test_underestimate_is_raised_to_the_noise_in_the_stop_band():
    revised = revise_noise(fs.Noise(0.002), BLURRED[None, None], read_psf(GAUSSIAN))
    assert revised.sigma == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("slope", [0, 0.01])
def test_noise_is_removed_from_an_image_without_detail(slope):
    ramp = slope * np.arange(64) + np.zeros((64, 1))
    assert compute_rms((fs.deblur(add_noise(ramp, 0.02), GAUSSIAN) - ramp)[:, 4:-4]) < 0.3 * 0.02


def test_flat_background_of_a_graphic_stays_flat():
    square = np.pad(np.full((24, 24), 200, np.uint8), 28, constant_values=30)
    blurred = np.rint(ndimage.convolve(square.astype(float), GAUSSIAN)).astype(np.uint8)
    result = fs.deblur(blurred, GAUSSIAN)
    assert result.dtype == np.uint8
    assert np.abs(result[:8] - 30.0).max() <= 1
    assert compute_rms(result - 1.0 * square) < 0.6 * compute_rms(blurred - 1.0 * square)


def test_models_of_photon_and_correlated_noise_beat_white_noise_of_their_level(rng):
    blurred = blur_frame(GAUSSIAN)
    counts = rng.poisson(300 * blurred) / 300
    photon_error = compute_rms(fs.deblur(counts, GAUSSIAN, noise=fs.Noise(gain=1 / 300)) - SHARP)
    assert photon_error < compute_rms(fs.deblur(counts, GAUSSIAN, np.std(counts - blurred)) - SHARP)
    noisy = blurred + ndimage.uniform_filter(rng.normal(0, 0.09, blurred.shape), 3)
    noise = fs.Noise(0.03, spectrum=np.abs(np.fft.fft2(np.ones((3, 3)), (32, 32))) ** 2)
    correlated_error = compute_rms(fs.deblur(noisy, GAUSSIAN, noise=noise) - SHARP)
    assert correlated_error < 0.9 * compute_rms(fs.deblur(noisy, GAUSSIAN, 0.03) - SHARP)


def test_colours_are_deblurred_jointly_and_a_stack_separately():
    sharp = COLOR_IMAGE[50:114, 40:104]
    blurred = add_noise(ndimage.convolve(sharp, GAUSSIAN[..., None]), 0.03)
    separate = fs.deblur(blurred[..., None], GAUSSIAN, 0.03, channel_axis=(2, 3))[..., 0]
    assert_allclose(separate[..., 1], fs.deblur(blurred[..., 1], GAUSSIAN, 0.03), atol=1e-5)
    assert compute_rms(fs.deblur(blurred, GAUSSIAN, 0.03, channel_axis=-1) - sharp) < compute_rms(separate - sharp)
    grey_noise = add_noise(np.zeros((64, 64, 1)), 0.03)
    blurred = ndimage.convolve(sharp, GAUSSIAN[..., None]) + grey_noise
    correlated = fs.deblur(blurred, GAUSSIAN, noise=fs.Noise(0.03, correlation=1), channel_axis=-1)
    assert compute_rms(correlated - sharp) < compute_rms(fs.deblur(blurred, GAUSSIAN, 0.03, channel_axis=-1) - sharp)


def test_volume_beats_richardson_lucy():
    sharp = create_cells((16, 28, 28))
    psf = GAUSSIAN_TAPS[:, None, None] * GAUSSIAN
    blurred = add_noise(ndimage.convolve(sharp, psf), 0.02)
    padded = np.pad(blurred, 8, "symmetric").clip(0)
    peer_errors = [compute_rms(richardson_lucy(padded, psf, count)[8:-8, 8:-8, 8:-8] - sharp) for count in (4, 8, 16)]
    assert compute_rms(fs.deblur(blurred, psf) - sharp) < 0.85 * min(peer_errors)


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (1, 1e6)])
def test_units_do_not_matter(scale, offset):
    result = (fs.deblur(BLURRED.astype(float) * scale + offset, GAUSSIAN, 0.01 * scale) - offset) / scale
    assert_allclose(result, fs.deblur(BLURRED, GAUSSIAN, 0.01), atol=1e-3)


def test_sum_and_zero_margins_of_the_psf_are_accounted_for():
    expected = fs.deblur(BLURRED, STREAK, 0.01)
    assert_allclose(-4 * fs.deblur(BLURRED, np.pad(-4 * STREAK, 11), 0.01), expected, atol=1e-4)


def test_unknown_pixels_are_returned_unchanged_and_affect_no_other():
    is_unknown = create_random_mask(BLURRED.shape, 0.1)
    is_unknown[30:40, 30:50] = True
    result = fs.deblur(np.where(is_unknown, np.nan, BLURRED), GAUSSIAN, 0.01)
    assert_array_equal(np.isnan(result), is_unknown)
    assert compute_rms((result - SHARP)[~is_unknown]) < 0.75 * compute_rms((BLURRED - SHARP)[~is_unknown])
    masked = fs.deblur(np.ma.masked_array(np.where(is_unknown, 1e6, BLURRED), is_unknown), GAUSSIAN, 0.01)
    assert_array_equal(masked.filled(np.nan), result)


@pytest.mark.parametrize("value", [0, -5, np.nan])
def test_constant_image_is_unchanged(value):
    assert_array_equal(fs.deblur(np.full((9, 12), value), np.ones((2, 2)) / 4, 1), value)


@pytest.mark.parametrize(
    ("psf", "message"),
    [
        (np.ones((73, 3)), r"psf of shape \(73, 3\) is larger than the image"),
        (np.zeros((3, 3)), "psf sums to zero"),
        ([[0.1, 0.2, -0.3]], "psf sums to zero"),
        ([[1, np.nan]], "psf holds NaN"),
        (np.ones(3), "psf must have two axes"),
        (np.ones((3, 3, 3)), "psf has 3 axes, but image .* has 2"),
    ],
)
def test_invalid_psf_is_refused(psf, message):
    with pytest.raises(ValueError, match=message):
        fs.deblur(BLURRED, psf)


def test_colours_without_channel_axis_and_a_sigma_map_are_refused():
    with pytest.raises(ValueError, match="channel_axis"):
        fs.deblur(COLOR_IMAGE, GAUSSIAN)
    with pytest.raises(ValueError, match="no map"):
        fs.deblur(BLURRED, GAUSSIAN, np.ones(BLURRED.shape))
