"""`denoise` of volumes, time-lapses and spectral bands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from restoration_data import COLOR_IMAGE, GREY_IMAGE, add_noise, compute_rms, create_cells, create_random_mask
from scipy import ndimage

import fastsep as fs
from fastsep.restoration.volumes.block_wiener import compute_wiener_correction
from fastsep.restoration.volumes.motion import estimate_displacements, shift_frames

CELLS = create_cells((17, 34, 40))
JITTER = np.random.default_rng(0).normal(0, 1.5, (12, 2))
FILM = np.stack([ndimage.shift(GREY_IMAGE, shift)[50:98, 70:118] for shift in JITTER])
STATIC = np.repeat(GREY_IMAGE[None, 40:104, 60:124], 24, axis=0)
ABUNDANCES = np.stack([GREY_IMAGE[50:90, 70:110], GREY_IMAGE[100:140, 120:160]])
BANDS = np.tensordot(np.random.default_rng(0).random((24, 2), np.float32), ABUNDANCES, 1)


@pytest.mark.parametrize(
    ("clean", "slice_axis", "max_ratio"),
    [(CELLS, 0, 0.87), (FILM, 0, 0.8), (BANDS, 0, 0.55), (BANDS.T, 2, 0.55), (STATIC[:4], 0, 0.8)],
    ids=["cells", "jittering film", "bands first", "bands last", "four frames"],
)
def test_related_slices_are_better_together_than_separately(clean, slice_axis, max_ratio):
    noisy = add_noise(clean, 0.08)
    separate_error = compute_rms(fs.denoise(noisy, 0.08, channel_axis=slice_axis) - clean)
    assert compute_rms(fs.denoise(noisy) - clean) < max_ratio * separate_error


@pytest.mark.parametrize("depth", [1, 8])
def test_unrelated_slices_are_denoised_separately(depth):
    crops = [np.rot90(GREY_IMAGE[10 * index :, 20 * index :][:40, :40], index) for index in range(depth)]
    noisy = add_noise(np.stack(crops), 0.03)
    assert_allclose(fs.denoise(noisy, 0.03), fs.denoise(noisy, 0.03, channel_axis=0), atol=1e-4)


def test_flash_in_one_frame_of_a_static_scene_is_kept():
    clean = STATIC.copy()
    clean[7, 30:33, 30:33] += 0.2
    result = fs.denoise(add_noise(clean, 0.05), 0.05)
    assert (result[7] - result[8])[30:33, 30:33].mean() > 0.14


def test_photon_noise_is_estimated_and_removed(rng):
    counts = rng.poisson(30 * CELLS).astype(np.float32)
    informed_error = compute_rms(fs.denoise(counts, noise=fs.Noise(gain=1), channel_axis=0) - 30 * CELLS)
    assert compute_rms(fs.denoise(counts) - 30 * CELLS) < 0.9 * informed_error


@pytest.mark.parametrize("band_axis", [0, 2])
def test_bands_of_unequal_noise_are_denoised_nearly_as_with_their_sigmas(band_axis):
    sigmas = np.geomspace(0.02, 0.2, len(BANDS), dtype=np.float32)[:, None, None]
    noisy = add_noise(BANDS, sigmas)
    informed_error = compute_rms(fs.denoise(noisy, sigmas) - BANDS)
    blind = np.moveaxis(fs.denoise(np.moveaxis(noisy, 0, band_axis)), band_axis, 0)
    assert compute_rms(blind - BANDS) < 1.2 * informed_error


def test_colour_film_is_denoised_together():
    clean = np.stack([COLOR_IMAGE[50 + index :, 40:][:36, :36] for index in range(8)])
    noisy = add_noise(clean, 0.08)
    separate_error = compute_rms(fs.denoise(noisy, 0.08, channel_axis=(0, 3)) - clean)
    assert compute_rms(fs.denoise(noisy, 0.08, channel_axis=-1) - clean) < 0.9 * separate_error


def test_unknown_voxels_and_slices_are_returned_unchanged():
    is_unknown = create_random_mask(CELLS.shape, 0.05)
    is_unknown[9] = True
    result = fs.denoise(np.where(is_unknown, np.nan, add_noise(CELLS, 0.08)), 0.08)
    assert_array_equal(np.isnan(result), is_unknown)
    assert compute_rms((result - CELLS)[~is_unknown]) < 0.4 * 0.08


@pytest.mark.parametrize("sigma", [1e-3, 1e-6, 1e-40])
def test_tiny_sigma_changes_little(sigma):
    film = FILM[:6, :32, :32]
    assert compute_rms(fs.denoise(film, sigma) - film) < 1.2 * sigma + 1e-8


def test_constant_volume_is_unchanged():
    assert_array_equal(fs.denoise(np.full((6, 32, 32), -5.0), 1), -5)


def test_colours_without_channel_axis_are_refused():
    with pytest.raises(ValueError, match="channel_axis"):
        fs.denoise(COLOR_IMAGE)


def test_displacements_are_found_and_the_shift_is_orthogonal():
    displacements = estimate_displacements(add_noise(FILM, 0.02))
    assert_allclose(displacements, JITTER - JITTER[len(JITTER) // 2], atol=0.3)
    frames = FILM[None, :, :47]
    shifted = shift_frames(frames, JITTER)
    assert_allclose(np.linalg.norm(shifted), np.linalg.norm(frames), rtol=1e-5)
    assert_allclose(shift_frames(shifted, -JITTER), frames, atol=1e-5)


def test_wiener_filter_returns_the_input_where_the_estimate_is_strong(rng):
    estimate = 1e4 * rng.standard_normal((9, 19, 24))
    noise = rng.standard_normal(estimate.shape)
    assert_allclose(compute_wiener_correction(estimate + noise, estimate), noise, atol=0.01)
