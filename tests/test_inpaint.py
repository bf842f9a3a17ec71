"""`inpaint`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_psnr
from restoration_data import COLOR_IMAGE, GREY_IMAGE, create_random_mask, each_inpainting_method
from scipy import ndimage
from skimage.restoration import inpaint_biharmonic

import fastsep as fs

MASK = create_random_mask(GREY_IMAGE.shape, 0.5)


@each_inpainting_method
def test_missing_values_are_ignored_and_known_ones_preserved(method):
    result = fs.inpaint(np.where(MASK, np.nan, GREY_IMAGE), MASK, method=method)
    assert compute_psnr(result, GREY_IMAGE) > 29
    assert_array_equal(result[~MASK], GREY_IMAGE[~MASK])
    for fill_value, mask in (0, MASK.astype(int)), (np.inf, MASK.astype(np.uint8) * 255):
        image = np.where(MASK, np.float32(fill_value), GREY_IMAGE)
        assert_array_equal(fs.inpaint(image, mask, method=method), result)


@each_inpainting_method
@pytest.mark.parametrize("value", [0, -5])
def test_constant_image_is_unchanged(method, value):
    image = np.full((20, 30), value, np.float32)
    assert_array_equal(fs.inpaint(image, np.eye(20, 30), method=method), image)


def test_scratches_and_holes_are_filled_in_color():
    image = (255 * COLOR_IMAGE).astype(np.uint8)
    mask = np.zeros(image.shape[:2], bool)
    mask[40:44] = True
    mask[:, 70:73] = True
    mask[100:125, 10:35] = True
    result = fs.inpaint(image * ~mask[..., None], mask, channel_axis=-1)
    assert result.dtype == np.uint8
    biharmonic = 255 * inpaint_biharmonic(image, mask, channel_axis=-1)
    assert compute_psnr(result[mask], image[mask], 255) > compute_psnr(biharmonic[mask], image[mask], 255) - 1


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 9), (9, 1), (5, 15), (16, 16), (33, 47), (3, 112)])
def test_biharmonic_method_equals_least_squares(shape, dtype, rng):
    stack = rng.random((2, *shape)).astype(dtype)
    mask = np.zeros(stack.shape, bool)
    mask[0, ::2, ::3] = True
    mask[1, -1, -1] = True
    laplacian = np.array([ndimage.laplace(impulse.reshape(shape)).ravel() for impulse in np.eye(stack[0].size)])
    result = fs.inpaint(stack, mask, method="biharmonic", channel_axis=0)
    for actual, plane, holes in zip(result, stack, mask, strict=True):
        expected = np.linalg.lstsq(laplacian[:, holes.ravel()], -laplacian @ (plane * ~holes).ravel())[0]
        assert_allclose(actual[holes], expected, atol=0.02)
    assert_array_equal(result[~mask], stack[~mask])


def test_biharmonic_method_matches_scikit_image_in_psnr():
    mask = MASK.copy()
    mask[50:56] = True
    result = fs.inpaint(GREY_IMAGE * ~mask, mask, method="biharmonic")
    assert compute_psnr(result, GREY_IMAGE) > compute_psnr(inpaint_biharmonic(GREY_IMAGE, mask), GREY_IMAGE) - 0.2
    with pytest.raises(ValueError, match="takes no bank"):
        fs.inpaint(GREY_IMAGE, mask, method="biharmonic", lam=0.1)


def test_empty_mask_gives_a_copy():
    result = fs.inpaint(GREY_IMAGE, np.zeros(GREY_IMAGE.shape))
    assert_array_equal(result, GREY_IMAGE)
    assert not np.shares_memory(result, GREY_IMAGE)


def test_full_and_mismatched_masks_are_refused():
    with pytest.raises(ValueError, match="mask marks every pixel"):
        fs.inpaint(GREY_IMAGE, np.ones(GREY_IMAGE.shape))
    with pytest.raises(ValueError, match="mask has shape"):
        fs.inpaint(GREY_IMAGE, np.ones(5))


def test_mask_may_omit_the_channel_axis(rng):
    stack = rng.random((2, 20, 22, 3))
    mask = create_random_mask((2, 20, 22, 1), 0.3)
    expected = fs.inpaint(stack, np.broadcast_to(mask, stack.shape), channel_axis=-1)
    for reduced_mask in mask, mask[..., 0]:
        assert_array_equal(fs.inpaint(stack, reduced_mask, channel_axis=-1), expected)


@pytest.mark.parametrize("value", [1e4, -1e7])
def test_extreme_known_pixel_stays_local(value):
    image = GREY_IMAGE.copy()
    image[0, 0] = value
    mask = MASK.copy()
    mask[0, 0] = False
    expected, actual = (
        compute_psnr(fs.inpaint(source, mask)[90:, 90:], GREY_IMAGE[90:, 90:]) for source in (GREY_IMAGE, image)
    )
    assert actual > expected - 2


@pytest.mark.parametrize("method", ["unrolled", "biharmonic"])
def test_tiny_image_is_interpolated(method):
    assert_allclose(fs.inpaint([[1, np.nan, 3]], method=method), [[1, 2, 3]], atol=0.1)
