"""`denoise`, `inpaint`, `learn`, and `encode` followed by `decode`, on files with axes and no-data marks."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from image_samples import GREY, RGB, load_with_pillow
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastsep as fs
from fastsep.cli.main import main
from fastsep.io.images import ImageData, image_data, read_image, write_image

NOISY = (GREY + np.random.default_rng(0).normal(0, 10, GREY.shape)).round()
SCRATCH = np.broadcast_to(np.arange(30)[:, None] == 12, GREY.shape)
NO_DATA = np.broadcast_to(np.arange(44) < 10, GREY.shape)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(SCRATCH).save("mask.png")


def run_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--overwrite"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def process_file(command, input_path, output_path):
    if command == "encode":
        run_command("encode", input_path, "-o", "codes.npz", "--lam", 10)
        run_command("decode", "codes.npz", "-o", output_path)
    else:
        run_command(command, input_path, "-o", output_path, *(["--mask", "mask.png"] if command == "inpaint" else []))


def write_with_no_data(path, mark, dtype):
    pixels = np.where(NO_DATA, mark, NOISY).astype(dtype)
    tifffile.imwrite(path, pixels, extratags=[(42113, 2, 0, str(mark))], compression="zlib")
    return pixels


@pytest.mark.parametrize("command", ["denoise", "inpaint", "encode"])
@pytest.mark.parametrize(("dtype", "marks"), [("i2", (-9999, 32767)), ("f4", (np.nan, -3.4028234663852886e38))])
def test_no_data_marks_are_kept_and_do_not_affect_other_pixels(command, dtype, marks):
    outputs = []
    for mark in marks:
        pixels = write_with_no_data("a.tif", mark, dtype)
        process_file(command, "a.tif", "b.tif")
        with tifffile.TiffFile("b.tif") as tiff:
            assert tiff.pages.first.tags.valueof("GDAL_NODATA") == str(mark)
            outputs.append(tiff.asarray())
        assert_array_equal(outputs[-1][NO_DATA], pixels[NO_DATA], strict=True)
    assert_allclose(outputs[0][~NO_DATA], outputs[1][~NO_DATA], atol=1e-3)
    assert 0 < np.std((outputs[0] - NOISY)[~NO_DATA]) < 15


def test_learn_ignores_no_data_marks():
    for name, mark in ("a", -9999), ("b", 32767):
        write_with_no_data(f"{name}.tif", mark, "i2")
        run_command(
            "learn", f"{name}.tif", "--filters", 3, "--size", 5, "--tol", 0, "--max-iter", 3, "-o", f"{name}.npz"
        )
    assert_array_equal(fs.load("a.npz").to_dense(), fs.load("b.npz").to_dense())


@pytest.mark.parametrize("command", ["denoise", "inpaint", "encode"])
def test_a_page_without_any_data_is_returned_unchanged(command):
    stack = np.stack([NOISY, np.full_like(NOISY, -9999)]).astype(np.int16)
    tifffile.imwrite("a.tif", stack, extratags=[(42113, 2, 0, "-9999", False)])
    process_file(command, "a.tif", "b.tif")
    assert_array_equal(tifffile.imread("b.tif")[1], stack[1])
    assert 0 < np.std(tifffile.imread("b.tif")[0] - NOISY) < 15


@pytest.mark.parametrize("command", ["denoise", "inpaint", "encode"])
def test_the_result_does_not_depend_on_the_order_of_the_axes(command):
    channels = np.stack([NOISY, NOISY[::-1], 255 - NOISY]).astype(np.float32)
    for axes, pixels in ("CYX", channels), ("YXC", np.moveaxis(channels, 0, -1)):
        tifffile.imwrite(f"{axes}.tif", pixels, photometric="minisblack", metadata={"axes": axes, "stain": "DAPI"})
        process_file(command, f"{axes}.tif", f"out-{axes}.tif")
        assert tifffile.tiffcomment(f"out-{axes}.tif") == tifffile.tiffcomment(f"{axes}.tif")
    assert_array_equal(tifffile.imread("out-CYX.tif"), np.moveaxis(tifffile.imread("out-YXC.tif"), -1, 0))


def test_volume_filters_run_along_z_and_not_across_channels(rng):
    volume = np.stack([rng.integers(0, 255, (6, 16, 16)), np.full((6, 16, 16), 100)], axis=1).astype(np.uint8)
    tifffile.imwrite("a.tif", volume, imagej=True, metadata={"axes": "ZCYX"})
    run_command("learn", "a.tif", "--filters", 4, "--size", "3x3x3", "--tol", 0, "--max-iter", 3, "-o", "bank.npz")
    run_command("denoise", "a.tif", "--bank", "bank.npz", "--lam", 30, "-o", "b.tif")
    assert_array_equal(tifffile.imread("b.tif")[:, 1], 100)
    assert_allclose(tifffile.imread("b.tif")[:, 0], fs.denoise(volume[:, 0], bank=fs.load("bank.npz"), lam=30), atol=2)


def test_a_stack_in_blocks_has_one_sigma_which_blank_pages_do_not_lower(monkeypatch):
    stack = np.stack([0 * NOISY] * 9 + [NOISY] * 2).astype(np.float32)
    tifffile.imwrite("a.tif", stack)
    monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", NOISY.size)
    run_command("denoise", "a.tif", "-o", "b.tif")
    assert_allclose(
        tifffile.imread("b.tif"), fs.denoise(stack, fs.estimate_sigma(stack[-1]), channel_axis=0), atol=1e-3
    )


def test_a_mask_stack_is_split_into_the_blocks_of_its_image(monkeypatch):
    masks = np.stack([SCRATCH, SCRATCH[::-1], 0 * SCRATCH, NO_DATA & SCRATCH, SCRATCH]).astype(np.uint8)
    stack = np.stack([GREY] * 5)
    tifffile.imwrite("a.tif", stack)
    tifffile.imwrite("masks.tif", masks)
    monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", 2 * GREY.size)
    run_command("inpaint", "a.tif", "--mask", "masks.tif", "--biharmonic", "-o", "b.tif")
    assert_array_equal(tifffile.imread("b.tif"), [fs.inpaint(GREY, mask, method="biharmonic") for mask in masks])


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif"])
def test_decode_restores_the_format_and_metadata_of_the_encoded_file(suffix):
    exif = Image.Exif()
    exif[274] = 6
    exif[315] = "Ada"
    Image.fromarray(RGB).save(f"a{suffix}", exif=exif)
    run_command("encode", f"a{suffix}", "-o", "a.npz", "--lam", 3, "--tol", 0.2)
    run_command("decode", "a.npz", "-o", "out")
    assert load_with_pillow(Path("out", f"a{suffix}")).getexif()[315] == "Ada"
    decoded = np.asarray(load_with_pillow(Path("out", f"a{suffix}")), int)
    assert np.abs(decoded - load_with_pillow(f"a{suffix}")).mean() < 4


@pytest.mark.parametrize("block_value_count", [NOISY.size, 1 << 23])
def test_each_channel_of_a_file_has_its_own_noise(block_value_count, monkeypatch, rng):
    pixels = rng.normal(100, np.array([2, 20])[:, None, None], (3, 2, *NOISY.shape)).astype(np.float32)
    tifffile.imwrite("a.tif", pixels, imagej=True, metadata={"axes": "TCYX"})
    monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", block_value_count)
    (record,) = json.loads(run_command("denoise", "a.tif", "-o", "b.tif", "--json"))["results"]
    assert_allclose(record["channel_sigmas"], [2, 20], rtol=0.1)
    run_command("denoise", "a.tif", "-o", "c.tif", "--sigma", ",".join(map(str, record["channel_sigmas"])))
    expected = fs.denoise(pixels, record["channel_sigmas"], channel_axis=(0, 1))
    for path in "b.tif", "c.tif":
        assert_allclose(tifffile.imread(path), expected, atol=0.05)


def test_photon_noise_of_a_file_is_printed_or_given(rng):
    pixels = (100 + 4 * rng.poisson(np.linspace(0, 3, 64), (64, 64))).astype(np.float32)
    tifffile.imwrite("a.tif", pixels)
    assert "gain 4, offset 100, read_sigma 0" in run_command("denoise", "a.tif", "-o", "b.tif")
    run_command("denoise", "a.tif", "-o", "c.tif", "--gain", 4, "--offset", 100)
    for path in "b.tif", "c.tif":
        assert_allclose(tifffile.imread(path), fs.denoise(pixels, noise=fs.Noise(0, 4, 100)), atol=0.01)


def test_pages_are_denoised_together_as_a_volume(rng):
    volume = rng.normal(GREY, 10, (8, *GREY.shape)).astype(np.float32)
    tifffile.imwrite("a.tif", volume)
    run_command("denoise", "a.tif", "-o", "b.tif", "--volume")
    assert_allclose(tifffile.imread("b.tif"), fs.denoise(volume), atol=1e-3)


@pytest.mark.parametrize("name", ["a.tif", "a.npy"])
def test_long_volume_is_denoised_in_blocks_of_many_pages(name, rng, monkeypatch):
    volumes = rng.normal(GREY[:12, :12], 10, (2, 35, 12, 12)).astype(np.float32)
    write_image(name, ImageData(volumes))
    monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", 1)
    run_command("denoise", name, "-o", "out", "--volume", "--sigma", 10)
    expected = [np.concatenate([fs.denoise(block, 10) for block in np.split(volume, [32])]) for volume in volumes]
    assert_array_equal(read_image(f"out/{name}").pixels, expected)
