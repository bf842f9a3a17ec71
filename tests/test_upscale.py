"""`upscale`: its accuracy, its consistency with the input, and its arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from restoration_data import COLOR_IMAGE, GREY_IMAGE, compute_rms, create_cells, create_random_mask
from skimage.transform import downscale_local_mean, resize

import fastsep as fs
from fastsep.restoration.inverse.downscaling import subdivide_pixels

SHARP = GREY_IMAGE[40:112, 60:144]
SMALL = downscale_local_mean(SHARP, 2)


@pytest.mark.parametrize("factor", [2, 3, 4, (1, 2), (6, 3)])
def test_result_has_the_input_as_block_means_and_beats_lanczos(factor):
    small = downscale_local_mean(SHARP, factor)
    result = fs.upscale(small, factor)
    assert_allclose(downscale_local_mean(result, factor), small, atol=1e-5)
    lanczos = np.asarray(Image.fromarray(small).resize(SHARP.shape[::-1], Image.Resampling.LANCZOS))
    assert compute_rms(result - SHARP) < (0.9 if np.max(factor) == 2 else 0.96) * compute_rms(lanczos - SHARP)


@pytest.mark.parametrize("factor", [2, (4, 1, 1)])
def test_volume_beats_a_cubic_spline(factor):
    sharp = create_cells((16, 28, 28))
    small = downscale_local_mean(sharp, factor)
    result = fs.upscale(small, factor)
    assert_allclose(downscale_local_mean(result, factor), small, atol=1e-5)
    assert compute_rms(result - sharp) < 0.95 * compute_rms(resize(small, sharp.shape, 3, "symmetric") - sharp)


def test_subdivision_and_upscaling_reproduce_a_smooth_field():
    rows, columns = np.mgrid[-1:1:60j, -1:1:60j]
    field = rows**3 * columns + columns**4
    small = downscale_local_mean(field, 3)
    assert_allclose(subdivide_pixels(small[None, None], (3, 3))[0, 0, 9:-9, 9:-9], field[9:-9, 9:-9], atol=1e-10)
    assert_allclose(fs.upscale(small, 3)[21:-21, 21:-21], field[21:-21, 21:-21], atol=2e-3)


def test_colours_keep_their_axis_and_dtype():
    sharp = (255 * COLOR_IMAGE[50:98, 40:88]).transpose(2, 0, 1)
    small = np.rint(downscale_local_mean(sharp, (1, 2, 2))).astype(np.uint8)
    result = fs.upscale(small, 2, channel_axis=0)
    assert result.dtype == np.uint8
    assert compute_rms(result - sharp) < 0.95 * compute_rms(resize(1.0 * small, sharp.shape, 3, "symmetric") - sharp)
    assert_array_equal(fs.upscale(small, (1, 2, 2), channel_axis=0), result)


def test_unknown_pixel_becomes_a_block_of_unknown_pixels():
    is_unknown = create_random_mask(SMALL.shape, 0.05)
    result = fs.upscale(np.where(is_unknown, np.nan, SMALL), 2)
    assert_array_equal(np.isnan(result), np.kron(is_unknown, np.ones((2, 2), bool)))
    masked = fs.upscale(np.ma.masked_array(np.where(is_unknown, 1e6, SMALL), is_unknown), 2)
    assert_array_equal(masked.filled(np.nan), result)
    assert compute_rms((masked - SHARP).compressed()) < 1.4 * compute_rms(fs.upscale(SMALL, 2) - SHARP)


def test_units_do_not_matter():
    for scale in 1e-30, 1e30:
        assert_allclose(fs.upscale(SMALL * scale, 2) / scale, fs.upscale(SMALL, 2), atol=1e-3)


def test_constants_single_pixels_and_a_factor_of_one_are_exact():
    assert_array_equal(fs.upscale(np.full((3, 5), -5), 2), np.full((6, 10), -5), strict=True)
    assert_array_equal(fs.upscale([[7.0]], 3), np.full((3, 3), 7.0), strict=True)
    assert_array_equal(fs.upscale(SMALL, 1), SMALL)


def test_invalid_arguments_are_refused():
    for factor in 0, 1.5, (2, 2, 2):
        with pytest.raises((TypeError, ValueError), match="factor must be"):
            fs.upscale(SMALL, factor)
    with pytest.raises(ValueError, match="channel_axis"):
        fs.upscale(COLOR_IMAGE, 2)
    with pytest.raises(ValueError, match="out"):
        fs.upscale(SMALL, 2, out=np.empty_like(SMALL))
    with pytest.raises(ValueError, match="an image or a volume"):
        fs.upscale(SMALL[0], 2)
