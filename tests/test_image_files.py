"""Reading image files, and writing arrays in each format."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_samples import GREY, RGB, RGB16, load_with_pillow, transform_file
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps

from fastsep.io.images import ImageData, count_values, find_images, read_image, write_image

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_file_contains(path, pixels, alpha=None):
    image = read_image(path)
    assert_array_equal(image.pixels, pixels, strict=True)
    assert_array_equal(image.alpha, alpha)
    assert count_values(path) == pixels.size


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("pixels", [GREY, RGB, RGB16, RGB16[..., 0]], ids=["grey8", "rgb8", "rgb16", "grey16"])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_depth_and_alpha_survive_writing_and_reading(suffix, pixels, has_alpha):
    alpha = np.atleast_3d(pixels)[::-1, :, 0] if has_alpha else None
    channel_axis = -1 if pixels.ndim == 3 else None
    write_image(path := f"é 1{suffix}", ImageData(pixels, channel_axis, alpha))
    assert_array_equal(imagecodecs.imread(path), np.dstack([pixels, alpha]) if has_alpha else pixels, strict=True)
    assert_file_contains(path, pixels, alpha)
    assert read_image(path).channel_axis == channel_axis


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize(("mode", "read_mode"), [("P", "RGB"), ("1", "L"), ("L", "L"), ("RGB", "RGB")])
def test_every_mode_is_read_and_rewritten_as_displayed(suffix, mode, read_mode):
    image = Image.fromarray(RGB).convert(mode)
    image.save(f"a{suffix}")
    expected = np.asarray(image.convert(read_mode))
    assert_file_contains(f"a{suffix}", expected)
    transform_file(f"a{suffix}", f"b{suffix}", np.invert)
    assert_array_equal(load_with_pillow(f"b{suffix}").convert(read_mode), ~expected)
    assert_file_contains(f"b{suffix}", ~expected)


def test_palette_transparency_becomes_alpha():
    Image.fromarray(RGB).quantize(16).save("a.png", transparency=3)
    expected = np.asarray(load_with_pillow("a.png").convert("RGBA"))
    assert_file_contains("a.png", expected[..., :3], expected[..., 3])
    transform_file("a.png", "b.png")
    assert_array_equal(load_with_pillow("b.png"), expected)


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_are_upright_in_memory_and_in_the_output(suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(f"a{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(load_with_pillow(f"a{suffix}")))
    assert_file_contains(f"a{suffix}", expected)
    for output_suffix in suffix, ".bmp":
        transform_file(f"a{suffix}", f"b{output_suffix}", np.flipud)
        displayed = np.asarray(ImageOps.exif_transpose(load_with_pillow(f"b{output_suffix}")), int)
        assert np.abs(displayed - expected[::-1]).mean() <= (3 if output_suffix == ".JPG" else 0)


@pytest.mark.parametrize("input_suffix", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("output_suffix", [".jpg", ".png", ".tif"])
def test_icc_profile_and_resolution_carry_over_between_formats(input_suffix, output_suffix):
    Image.fromarray(RGB).save(f"a{input_suffix}", icc_profile=ICC_PROFILE, dpi=(600, 300))
    transform_file(f"a{input_suffix}", f"b{output_suffix}")
    info = load_with_pillow(f"b{output_suffix}").info
    assert info["icc_profile"] == ICC_PROFILE
    assert_allclose(np.array(info["dpi"], float), (600, 300), atol=0.02)


def test_bmp_keeps_alpha_and_resolution():
    write_image("a.bmp", ImageData(RGB, -1, GREY, dpi=(600, 600)))
    transform_file("a.bmp", "b.bmp")
    assert_array_equal(load_with_pillow("b.bmp"), np.dstack([RGB, GREY]))
    assert_allclose(load_with_pillow("b.bmp").info["dpi"], 600, atol=0.02)


def test_the_content_and_not_the_suffix_selects_the_decoder():
    Image.fromarray(RGB).save("a.jpg", "PNG")
    assert_file_contains("a.jpg", RGB)
    transform_file("a.jpg", "b.jpg")
    assert load_with_pillow("b.jpg").format == "JPEG"


@pytest.mark.parametrize(
    "name", ["a.png", "a.jpg", "a.bmp", "a.tif", "a.npy", "stack.tif", "pages.tif", "imagej.tif", "one-page.tif"]
)
@pytest.mark.parametrize("fraction", [0, 0.3, 0.6, 0.9])
def test_a_truncated_file_is_reported_as_damaged(name, fraction):
    stack = np.stack([np.tile(GREY, (3, 3))] * 5)
    if name == "pages.tif":
        Image.fromarray(stack[0]).save(name, save_all=True, append_images=list(map(Image.fromarray, stack[1:])))
    elif name in ("imagej.tif", "one-page.tif"):
        tifffile.imwrite(name, stack, imagej=True, truncate=name == "one-page.tif")
    else:
        write_image(name, ImageData(stack if name == "stack.tif" else stack[0]))
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ValueError, match=f"{name} is not an image file" + (", or is damaged" if fraction else "")):
        read_image(name)


def write_tiff_pages(path, *pages):
    for page in pages:
        tifffile.imwrite(path, page, append=True, metadata=None)


def write_old_style_jpeg(path):
    tifffile.imwrite(path, RGB, compression="jpeg")
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["Compression"].overwrite(6)


def write_ome(path, content):
    tifffile.imwrite(path, GREY, description=f"<?xml version='1.0'?><OME>{content}</OME>", metadata=None)


def write_full_size_subifd(path):
    with tifffile.TiffWriter(path) as writer:
        writer.write(GREY[:4, :4], subifds=1)
        writer.write(GREY)


UNSUPPORTED_FILES = {
    "animated": lambda path: Path(path).write_bytes(imagecodecs.apng_encode(np.stack([RGB, ~RGB]))),
    "12-bit": lambda path: Path(path).write_bytes(imagecodecs.jpeg8_encode(RGB16[..., 0] >> 4, bitspersample=12)),
    "CMYK": lambda path: Image.fromarray(RGB).convert("CMYK").save(path),
    "old-style JPEG": write_old_style_jpeg,
    "differ in size": lambda path: write_tiff_pages(path, GREY, GREY[::2, ::2]),
    "differ in depth": lambda path: write_tiff_pages(path, GREY, RGB16[..., 0]),
    "multi-file.*z.tif": lambda path: write_ome(path, '<UUID FileName="a.tif"/><UUID FileName="z.tif"/>'),
    "set.companion.ome": lambda path: write_ome(path, '<BinaryOnly MetadataFile="set.companion.ome"/>'),
    "SubIFDs": write_full_size_subifd,
}


@pytest.mark.parametrize("cause", UNSUPPORTED_FILES)
def test_an_unsupported_form_is_refused_with_its_cause(cause):
    UNSUPPORTED_FILES[cause]("a.tif")
    with pytest.raises(ValueError, match=f"cannot read a.tif.*{cause}") as error:
        read_image("a.tif")
    assert "damaged" not in str(error.value)


def test_an_oversized_image_is_refused_before_it_is_decoded():
    Image.fromarray(GREY).save("a.png")
    data = Path("a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 70_000, 70_000) + data[24:29]
    Path("a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ValueError, match="4,900,000,000 values, and the limit"):
        read_image("a.png")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_the_size_limit_of_pillow_does_not_apply(name, monkeypatch):
    Image.fromarray(GREY).save(name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(name).pixels.shape == GREY.shape
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.jpg", ImageData(RGB16, -1)),
        ("a.jpg", ImageData(GREY, None, GREY)),
        ("a.png", ImageData(GREY / 255)),
        ("a.png", ImageData(np.stack([GREY] * 3))),
        ("a.tif", ImageData(GREY[0])),
    ],
)
def test_a_format_that_would_lose_data_is_refused(name, image):
    with pytest.raises(ValueError, match="cannot hold"):
        write_image(name, image)
    assert not list(Path().iterdir())


def test_premultiplied_alpha_is_refused_for_png_before_any_pixel_is_transformed():
    tifffile.imwrite("a.tif", np.dstack([GREY, GREY]), extrasamples=["assocalpha"])
    with pytest.raises(ValueError, match="premultiplied"):
        transform_file("a.tif", "b.png", lambda pixels: pytest.fail("the work was started"))


def test_find_images_skips_hidden_files_other_suffixes_and_directories():
    for name in "b.JPG", "a.tiff", "Thumbs.db", "notes.txt", "._b.JPG":
        Path(name).touch()
    Path("directory.png").mkdir()
    assert [path.name for path in find_images(".")] == ["a.tiff", "b.JPG"]
