"""An output file is its input file with other pixels."""

import io
import itertools
import struct
import tracemalloc
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from image_samples import GREY, RGB, RGB16, load_with_pillow, transform_file
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from fastsep.io.images import image_data, read_image

STACK = np.arange(2 * 3 * 4 * 6 * 7, dtype=np.uint16).reshape(2, 3, 4, 6, 7)
OFFSET_TAGS = {"StripOffsets", "StripByteCounts", "TileOffsets", "TileByteCounts"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_tags(path):
    with tifffile.TiffFile(path) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        return [{tag.name: repr(tag.value) for tag in page.tags if tag.name not in OFFSET_TAGS} for page in pages]


def read_pages(path):
    with tifffile.TiffFile(path) as tiff:
        return [page.asarray() for page in tiff.pages]


def increment_pixels(pixels):
    return pixels + 1


# TIFF


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tile": (16, 32)},
        {"compression": "lzw", "predictor": True, "rowsperstrip": 7},
        {"compression": "zstd", "tile": (16, 16), "bigtiff": True},
        {"compression": "packbits"},
        {"compression": "zlib", "predictor": True, "tile": (16, 16), "planarconfig": "separate"},
        {"planarconfig": "separate", "bigtiff": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["<u2", ">i2", "<f4", ">f8"])
def test_a_tiff_keeps_every_tag_and_its_storage(options, dtype):
    pixels = np.stack([RGB, RGB[::-1]]).astype(dtype)
    if "planarconfig" in options:
        pixels = np.moveaxis(pixels, -1, 1)
    extratags = [(33550, "d", 3, (30, 30, 0), True), (65000, 5, 2, (1, 3, 2, 7), False), (65001, 2, 0, b"\xb5m", False)]
    tifffile.imwrite("a.tif", pixels, photometric="rgb", description="RA=12h", extratags=extratags, **options)
    transform_file("a.tif", "b.tif", increment_pixels)
    assert_array_equal(tifffile.imread("b.tif"), pixels + 1)
    assert read_tags("b.tif") == read_tags("a.tif")


@pytest.mark.parametrize("compression", ["png", "webp", "jpeg2000", "jpeg", "lerc"])
@pytest.mark.parametrize("tile", [None, (16, 16)])
def test_image_codecs_are_kept_or_replaced_without_loss(compression, tile):
    tifffile.imwrite("a.tif", RGB, compression=compression, tile=tile)
    transform_file("a.tif", "b.tif", np.invert)
    assert_array_equal(tifffile.imread("b.tif"), ~tifffile.imread("a.tif"))
    is_kept = read_tags("b.tif")[0]["Compression"] == read_tags("a.tif")[0]["Compression"]
    assert is_kept == (compression not in ("jpeg", "lerc"))


@pytest.mark.parametrize(
    "options", [{"imagej": True}, {"imagej": True, "truncate": True}, {"truncate": True}, {"ome": True}]
)
def test_an_uncompressed_stack_differs_from_its_input_only_in_the_samples(options):
    tifffile.imwrite("a.tif", STACK, photometric="minisblack", metadata={"axes": "TZCYX"}, **options)
    transform_file("a.tif", "b.tif", increment_pixels)
    assert Path("b.tif").read_bytes() == Path("a.tif").read_bytes().replace(STACK.tobytes(), (STACK + 1).tobytes())


@pytest.mark.parametrize("axes", ["TZCYX", "CZTYX", "TZYXC", "YXCZT", "ZYXTC", "CYXTZ"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_pixels_follow_the_axis_names_in_blocks_of_any_size(axes, compression, monkeypatch):
    stored = STACK.transpose(["TZCYX".index(name) for name in axes])
    tifffile.imwrite("a.tif", stored, photometric="minisblack", metadata={"axes": axes}, compression=compression)
    image = read_image("a.tif")
    assert_array_equal(image.pixels, np.moveaxis(STACK, 2, -1))
    assert image.channel_axis == -1
    for value_count, spatial_ndim in itertools.product([1, 100, 400, 10_000], [2, 3]):
        monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", value_count)
        spatial_axes = tuple(range(-1 - spatial_ndim, -1))
        transform_file("a.tif", "b.tif", lambda block, axes=spatial_axes: np.flip(block, axes), spatial_ndim)
        expected = np.flip(stored, [axes.index(name) for name in "ZYX"[-spatial_ndim:]])
        assert_array_equal(tifffile.imread("b.tif"), expected)
    transform_file("a.tif", "b.npy")
    assert_array_equal(np.load("b.npy"), stored)


def test_a_trailing_axis_of_length_one_is_not_the_width():
    tifffile.imwrite("a.tif", GREY[..., None])
    assert_array_equal(read_image("a.tif").pixels, GREY)


@pytest.mark.parametrize("name", ["a.tif", "zlib.tif", "a.npy"])
def test_a_stack_is_never_in_memory_as_a_whole(name, monkeypatch):
    stack = np.ones((64, 256, 256), np.uint16)
    if name == "a.npy":
        np.save(name, stack)
    else:
        tifffile.imwrite(name, stack, compression="zlib" if name == "zlib.tif" else None)
    read_image(name)  # imports the format's module
    monkeypatch.setattr(image_data, "BLOCK_VALUE_COUNT", 2 * stack[0].size)
    tracemalloc.start()
    try:
        transform_file(name, f"out-{name}", increment_pixels)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < stack.nbytes / 3
    assert_array_equal(read_image(f"out-{name}").pixels, stack + 1)


def test_pages_keep_their_order_size_and_interpretation():
    red = np.outer([257, 0, 0], range(256)).astype(np.uint16)
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(GREY, metadata=None, description="first")
        writer.write(GREY[::2, ::2], metadata=None, compression="lzw")
        writer.write(~GREY, metadata=None, photometric="miniswhite")
        writer.write(GREY, metadata=None, colormap=red)
        writer.write(GREY[::-1, ::-1], metadata=None, extratags=[(274, "H", 1, 3)], compression="zlib")
        writer.write(GREY, metadata=None, colormap=red[::-1])
    transform_file("a.tif", "b.tif", lambda pixels: pixels // 2)
    half = GREY // 2
    zero = 0 * GREY
    expected = [
        half,
        half[::2, ::2],
        ~half,
        np.dstack([half, zero, zero]),
        half[::-1, ::-1],
        np.dstack([zero, zero, half]),
    ]
    for page, expected_page in zip(read_pages("b.tif"), expected, strict=True):
        assert_array_equal(page, expected_page)
    assert [read_tags("b.tif")[index] for index in (0, 1, 2, 4)] == [
        read_tags("a.tif")[index] for index in (0, 1, 2, 4)
    ]


@pytest.mark.parametrize("options", [{"photometric": "miniswhite"}, {"colormap": np.outer([0, 257, 0], range(256))}])
def test_an_imagej_lookup_table_does_not_change_the_values(options):
    tifffile.imwrite("a.tif", GREY, imagej=True, **options)
    assert_array_equal(read_image("a.tif").pixels, GREY)
    transform_file("a.tif", "b.tif", increment_pixels)
    assert_array_equal(tifffile.imread("b.tif"), GREY + 1)
    assert read_tags("b.tif") == read_tags("a.tif")


def test_ome_images_are_processed_and_the_thumbnail_is_copied():
    with tifffile.TiffWriter("a.tif", ome=True) as writer:
        for index, stack in enumerate(STACK):
            metadata = {"axes": "ZCYX", "Name": f"macrophage {index}"}
            writer.write(stack, photometric="minisblack", compression="zlib", metadata=metadata)
        writer.write(RGB, metadata={"Name": "thumbnail"})
    assert read_image("a.tif").pixels.shape == (2, 3, 6, 7, 4)
    transform_file("a.tif", "b.tif", increment_pixels)
    for index, expected in enumerate([*(STACK + 1), RGB]):
        assert_array_equal(tifffile.imread("b.tif", series=index), expected)
    assert read_tags("b.tif") == read_tags("a.tif")


def test_ome_metadata_refers_to_the_output_file():
    tifffile.imwrite("a.tif", GREY, ome=True)
    xml = tifffile.tiffcomment("a.tif").replace(
        'Count="1"/>', 'Count="1"><UUID FileName="a.tif">urn:x</UUID></TiffData>'
    )
    tifffile.tiffcomment("a.tif", xml)
    transform_file("a.tif", "é&.tif", increment_pixels)
    assert tifffile.tiffcomment("é&.tif") == xml.replace('"a.tif"', '"é&amp;.tif"') != xml
    assert_array_equal(tifffile.imread("é&.tif"), GREY + 1)


@pytest.mark.parametrize("subifd_count", [0, 2])
def test_reduced_copies_are_omitted(subifd_count):
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(GREY, subifds=subifd_count)
        for step in 2, 4:
            writer.write(GREY[::step, ::step], subfiletype=1)
    transform_file("a.tif", "b.tif", increment_pixels)
    assert_array_equal(read_pages("b.tif"), [GREY + 1])
    assert "SubIFDs" not in read_tags("b.tif")[0]


def test_statistics_are_omitted_only_if_the_pixels_change():
    xml = '<GDALMetadata><Item name="STATISTICS_MEAN" sample="0">3</Item><Item name="UNIT">m</Item></GDALMetadata>'
    tifffile.imwrite("a.tif", GREY, extratags=[(42112, 2, 0, xml), (341, "B", 1, int(GREY.max()))])
    transform_file("a.tif", "b.tif")
    assert read_tags("b.tif") == read_tags("a.tif")
    transform_file("a.tif", "b.tif", increment_pixels)
    (tags,) = read_tags("b.tif")
    assert "SMaxSampleValue" not in tags
    assert tags["GDAL_METADATA"] == repr('<GDALMetadata><Item name="UNIT">m</Item></GDALMetadata>')


def test_exif_and_gps_directories_move_with_a_rebuilt_tiff():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ExposureTime: 0.25, ExifTags.Base.LensModel: "telephoto"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 8.0, 30.5)}
    Image.fromarray(RGB).quantize(16).save("a.tif", exif=exif.tobytes())
    transform_file("a.tif", "b.tif")
    (tags,) = read_tags("b.tif")
    assert "telephoto" in tags["ExifTag"]
    assert all(tags[name] == read_tags("a.tif")[0][name] for name in ("ExifTag", "GPSTag"))


@pytest.mark.parametrize("options", [{"bitspersample": 12}, {"extratags": [(281, "H", 1, 4095)]}])
def test_12_bit_samples_keep_their_range(options):
    pixels = RGB16[:, :43, 0] >> 4
    tifffile.imwrite("a.tif", pixels, **options)
    transform_file("a.tif", "b.tif", lambda pixels: pixels + 3000)
    assert_array_equal(tifffile.imread("b.tif"), np.minimum(pixels + 3000, 4095))
    assert read_tags("b.tif") == read_tags("a.tif")


def test_4_bit_samples_are_read_as_8_bits_and_written_as_4():
    tifffile.imwrite("a.tif", 15 - (GREY >> 4), bitspersample=4, photometric="miniswhite")
    assert_array_equal(read_image("a.tif").pixels, 17 * (GREY >> 4))
    transform_file("a.tif", "b.tif", np.invert)
    assert_array_equal(tifffile.imread("b.tif"), GREY >> 4)


def test_a_fax_stays_bilevel():
    Image.fromarray(GREY > 100).save("a.tif", compression="group4")
    transform_file("a.tif", "b.tif", np.invert)
    assert_array_equal(load_with_pillow("b.tif"), GREY <= 100, strict=True)


@pytest.mark.parametrize(("extrasamples", "alpha_index"), [((2, 0), 3), ((0, 1), 4), ((0, 999), 4)])
def test_alpha_is_copied_wherever_it_is_stored(extrasamples, alpha_index):
    samples = np.dstack([RGB, GREY, ~GREY])
    tifffile.imwrite("a.tif", samples, photometric="rgb", planarconfig="contig", compression="zlib")
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        tiff.pages.first.tags["ExtraSamples"].overwrite(extrasamples)
    assert_array_equal(read_image("a.tif").alpha, samples[..., alpha_index])
    transform_file("a.tif", "b.tif", increment_pixels)
    assert_array_equal(tifffile.imread("b.tif"), samples + (np.arange(5, dtype=np.uint8) != alpha_index))


def test_a_fourth_sample_without_an_extrasamples_tag_is_alpha():
    tifffile.imwrite("a.tif", np.dstack([RGB, GREY]), photometric="rgb", extrasamples=False)
    assert_array_equal(read_image("a.tif").alpha, GREY)


def test_a_mask_page_marks_unknown_pixels_and_is_copied():
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(RGB, metadata=None, compression="zlib")
        writer.write(GREY > 100, metadata=None, subfiletype=4, compression="zlib")
    assert_array_equal(read_image("a.tif").pixels.mask, np.dstack([GREY <= 100] * 3))
    transform_file("a.tif", "b.tif")
    assert_array_equal(read_pages("b.tif")[1], GREY > 100)


@pytest.mark.parametrize(("dtype", "mark"), [("u1", 0), ("u1", 255), ("i2", -9999), ("f4", 0), ("f4", -9999)])
def test_a_pixel_with_data_never_becomes_the_no_data_mark(dtype, mark):
    tifffile.imwrite("a.tif", np.array([[mark, 7, 9]], dtype), extratags=[(42113, 2, 0, str(mark))])
    transform_file("a.tif", "b.tif", lambda pixels: np.full_like(pixels, mark))
    pixels = read_image("b.tif").pixels
    assert pixels.mask.tolist() == [[True, False, False]]
    assert np.abs(pixels.data - float(mark)).max() <= 1


def test_sparse_tiles_are_unknown():
    tiles = iter([np.ones((16, 16), np.int16), None])
    options = {"tile": (16, 16), "compression": "zlib", "extratags": [(42113, 2, 0, "32767")]}
    tifffile.imwrite("a.tif", tiles, shape=(16, 32), dtype=np.int16, **options)
    transform_file("a.tif", "b.tif")
    assert_array_equal(read_image("b.tif").pixels.mask, np.tile(np.arange(32) >= 16, (16, 1)))


def test_a_page_that_was_extracted_from_an_imagej_stack_is_read():
    tifffile.imwrite("a.tif", GREY, description="ImageJ=1.53\nimages=10\nslices=10\n", metadata=None)
    assert_array_equal(read_image("a.tif").pixels, GREY)


# PNG and JPEG


def split_png(path):
    data = Path(path).read_bytes()[8:]
    while data:
        (length,) = struct.unpack_from(">I", data)
        yield data[4:8], data[8 : 8 + length]
        data = data[12 + length :]


def test_png_chunks_are_copied_in_order_without_being_parsed():
    chunks = [(b"gAMA", struct.pack(">I", 100_000)), (b"zTXt", b"a\0\0" + zlib.compress(bytes(20_000_000)))]
    Path("a.png").write_bytes(imagecodecs.png_encode(RGB16))
    header, *pixel_chunks, end = split_png("a.png")
    with open("a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk in header, *chunks, *pixel_chunks, (b"prVt", b"after the pixels"), end:
            PngImagePlugin.putchunk(file, *chunk)
    transform_file("a.png", "b.png", increment_pixels)
    input_chunks, output_chunks = (
        [chunk for chunk in split_png(name) if chunk[0] != b"IDAT"] for name in ("a.png", "b.png")
    )
    assert output_chunks == input_chunks
    assert_array_equal(read_image("b.png").pixels, RGB16 + 1)


def test_a_png_color_key_is_a_no_data_mark():
    key = (5, 6, 7)
    Image.fromarray(np.array([[key, (5, 0, 0)]], np.uint8)).save("a.png", transparency=key)
    assert read_image("a.png").pixels.mask.tolist() == [[[True] * 3, [False] * 3]]
    transform_file("a.png", "b.png", lambda pixels: np.full_like(pixels, key))
    assert load_with_pillow("b.png").info["transparency"] == key
    assert np.asarray(load_with_pillow("b.png")).tolist() == [[[5, 6, 7], [5, 6, 6]]]


@pytest.mark.parametrize("exif", [b"Exif\0\0unreadable", Image.Exif().tobytes()])
@pytest.mark.parametrize(("mode", "progressive"), [("L", False), ("RGB", True), ("CMYK", False)])
def test_jpeg_segments_are_copied(exif, mode, progressive):
    options = {"exif": exif, "xmp": b"<x/>", "comment": "note", "dpi": (600, 600), "progressive": progressive}
    image = Image.fromarray(RGB).convert(mode)
    image.save("a.jpg", quality=98, subsampling=0, **options)
    transform_file("a.jpg", "b.jpg", np.invert)
    output = load_with_pillow("b.jpg")
    assert output.applist == [segment for segment in load_with_pillow("a.jpg").applist if segment[0] != "APP14"]
    expected = ImageOps.invert(load_with_pillow("a.jpg").convert("L" if mode == "L" else "RGB"))
    expected.save("expected.jpg", quality=95, subsampling=0)
    assert_array_equal(output, load_with_pillow("expected.jpg"))


def test_an_exif_thumbnail_of_the_old_pixels_is_erased():
    Image.fromarray(GREY[:8, :8]).save(buffer := io.BytesIO(), "JPEG")
    thumbnail = buffer.getvalue()
    first_directory = struct.pack("<H HHI4s I", 1, ExifTags.Base.Make, 2, 4, b"abc", 26)
    second_directory = struct.pack("<H HHII HHII I", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail), 0)
    Image.fromarray(GREY).save(
        "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + first_directory + second_directory + thumbnail
    )
    transform_file("a.jpg", "b.jpg")
    exif = load_with_pillow("b.jpg").getexif()
    assert (exif[ExifTags.Base.Make], exif.get_ifd(ExifTags.IFD.IFD1)) == ("abc", {})
    assert thumbnail not in Path("b.jpg").read_bytes()
