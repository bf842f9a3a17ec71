"""`fastsep deblur` and `fastsep upscale`."""

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from image_samples import GREY, RGB
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from restoration_data import create_cells
from scipy import ndimage

import fastsep as fs
from fastsep.cli.main import main

VOLUME = create_cells((8, 16, 18))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("rgb.png")


def run_command(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


def test_deblur_scales_a_psf_file_to_a_sum_of_one():
    psf = np.eye(3, 4, dtype=np.uint8) * 200
    Image.fromarray(np.dstack([psf] * 3)).save("psf.png")
    assert run_command("deblur rgb.png --psf psf.png --sigma 2 -o sharp.png").exit_code == 0
    assert_array_equal(Image.open("sharp.png"), fs.deblur(RGB, psf / 600, 2, channel_axis=-1))


def test_deblur_with_three_widths_runs_along_z_and_not_across_channels():
    tifffile.imwrite("a.tif", np.stack([VOLUME, 0 * VOLUME], axis=1), imagej=True, metadata={"axes": "ZCYX"})
    assert run_command("deblur a.tif --gaussian 0.7x0x1 --sigma 0.01 -o b.tif").exit_code == 0
    psf = ndimage.gaussian_filter(np.pad([[[1.0]]], [(3, 3), (0, 0), (4, 4)]), (0.7, 0, 1), mode="constant")
    assert_allclose(tifffile.imread("b.tif")[:, 0], fs.deblur(VOLUME, psf, 0.01), atol=1e-4)
    assert_array_equal(tifffile.imread("b.tif")[:, 1], 0)


def test_upscale_enlarges_the_alpha_and_the_resolution():
    Image.fromarray(np.dstack([RGB, GREY])).save("a.png", dpi=(100, 50))
    assert run_command("upscale a.png --factor 1x2 -o b.png").exit_code == 0
    with Image.open("b.png") as result:
        assert_array_equal(result, np.dstack([fs.upscale(RGB, (1, 2), channel_axis=-1), fs.upscale(GREY, (1, 2))]))
        assert_allclose(result.info["dpi"], (200, 50), atol=0.1)


@pytest.mark.parametrize(("options", "arguments"), [("", {"channel_axis": 0}), ("--factor 2x2x2", {})])
def test_upscale_divides_pages_only_with_three_factors(options, arguments):
    tifffile.imwrite("a.tif", VOLUME)
    assert run_command(f"upscale a.tif {options} -o b.tif").exit_code == 0
    assert_array_equal(tifffile.imread("b.tif"), fs.upscale(VOLUME, 2, **arguments))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("deblur", "either --psf or --gaussian"),
        ("deblur --psf zero.npy", "psf sums to zero"),
        ("deblur --gaussian 20", "larger than the image"),
        ("deblur --gaussian nan", "standard deviations"),
        ("upscale --factor 0", "positive integers"),
        ("upscale --factor 2x2x2", "the image has 2 axes"),
    ],
)
def test_invalid_options_are_reported(command_line, message):
    np.save("zero.npy", np.zeros((3, 3)))
    result = run_command(f"{command_line} rgb.png -o out.png")
    assert result.exit_code != 0
    assert message in result.stderr
