import matplotlib
import numpy as np
import pytest
import reference
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs

matplotlib.use("agg")

MAGENTA = (1, 0, 1)
each_unknown_marker = pytest.mark.parametrize(
    "mark_unknown",
    [
        lambda image, mask: np.where(mask, np.nan, image),
        lambda image, mask: np.where(mask, -np.inf, image),
        lambda image, mask: np.ma.array(np.where(mask, -9999, image), mask=mask),
    ],
    ids=["nan", "infinity", "masked"],
)


@pytest.fixture
def ax():
    axes = Figure().add_subplot()
    yield axes
    axes.figure.draw_without_rendering()


def get_drawn_rgb(ax):
    (image,) = ax.images
    return image.to_rgba(image.get_array())[..., :3]


def create_single_code(shape, index, channel_axis=()):
    return fs.Codes((4, *shape), [3], [np.ravel_multi_index(index, shape)], [-1.0], channel_axis)


@pytest.mark.parametrize("size", [(9,), (4, 6), (3, 4, 5)])
def test_a_mosaic_shows_every_filter(size, ax, rng):
    bank = reference.create_random_bank("dense", 7, size, rng)
    assert fs.plot.bank(bank, ax) is ax
    if len(size) == 1:
        assert len(ax.lines) == 7
    else:
        plane_count = 1 if len(size) == 2 else 3
        assert np.sum(np.abs(ax.images[0].get_array()) == 1) == 7 * plane_count


@pytest.mark.parametrize(
    ("shape", "channel_axis", "index", "expected_shape"),
    [
        ((9, 12), (), (2, 7), (9, 12)),
        ((9, 12, 2), (2,), (2, 7, 0), (9, 12)),
        ((9, 12, 3), (2,), (2, 7, 0), (9, 12, 3)),
        ((9, 12, 4), (2,), (2, 7, 0), (9, 12, 3)),
        ((9, 12, 7), (2,), (2, 7, 3), (9, 12)),
        ((3, 9, 12), (0,), (1, 2, 7), (9, 12)),
        ((5, 9, 12, 3), (0, 3), (2, 2, 7, 0), (9, 12, 3)),
        ((5, 9, 12), (), (2, 2, 7), (9, 12)),
    ],
)
def test_a_code_is_drawn_at_its_pixel(shape, channel_axis, index, expected_shape, ax, rng):
    assert fs.plot.codes(create_single_code(shape, index, channel_axis), rng.random(shape), ax) is ax
    assert_array_equal(ax.collections[0].get_offsets(), [[7, 2]])
    assert ax.images[0].get_array().shape == expected_shape


def test_a_code_outside_the_middle_frame_is_not_drawn(ax):
    fs.plot.codes(create_single_code((3, 9, 12), (0, 2, 7), (0,)), ax=ax)
    assert ax.get_title() == "1 non-zero codes, of which 0 are drawn"


def test_a_signal_without_codes_is_drawn(ax, rng):
    result = fs.encode(rng.random(200), reference.create_random_bank("dense", 3, (5,), rng), 1e9)
    assert fs.plot.codes(result, ax=ax).get_title() == "0 non-zero codes"


@each_unknown_marker
@pytest.mark.parametrize("channel_shape", [(), (3,)], ids=["grey", "rgb"])
@pytest.mark.parametrize("function", ["codes", "before_after"])
def test_unknown_pixels_are_magenta_and_do_not_set_the_range(function, channel_shape, mark_unknown, ax, rng):
    image = rng.random((9, 12, *channel_shape))
    image.flat[:2] = 0, 1
    mask = np.zeros(image.shape, bool)
    mask[(4, 5, 0)[: image.ndim]] = True
    marked = mark_unknown(image, mask)
    if function == "codes":
        fs.plot.codes(create_single_code(image.shape, (0,) * image.ndim, (2,) * len(channel_shape)), marked, ax)
    else:
        fs.plot.before_after(image, marked, ax)
    expected = np.broadcast_to(np.atleast_3d(image), (9, 12, 3)).copy()
    expected[4, 5] = MAGENTA
    assert_allclose(get_drawn_rgb(ax)[:, -12:], expected, atol=0.005)


@each_unknown_marker
def test_unknown_samples_of_a_signal_are_gaps(mark_unknown, ax, rng):
    signal = rng.random(30)
    mask = signal > 0.8
    fs.plot.before_after(mark_unknown(signal, mask), signal, ax)
    fs.plot.codes(create_single_code((30,), (4,)), mark_unknown(signal, mask), ax)
    assert_array_equal(np.isnan(ax.lines[0].get_ydata()), mask)
    assert_array_equal(np.isnan(ax.lines[2].get_ydata()), mask)


@pytest.mark.parametrize("unknown_index", [0, 1])
def test_before_after_uses_the_range_of_the_known_image(unknown_index, ax):
    image = 100 * reference.load_photo(30, 40)
    images = [image, image]
    images[unknown_index] = image * np.nan
    fs.plot.before_after(*images, ax)
    rgb = get_drawn_rgb(ax)
    panels = [rgb[:, :40], rgb[:, -40:]]
    assert (panels.pop(unknown_index) == MAGENTA).all()
    assert_allclose(panels[0][..., 0], (image - image.min()) / np.ptp(image), atol=0.005)


def test_convergence_draws_the_gap_of_encode(ax):
    result = fs.encode(reference.load_photo(30, 40), fs.pretrained())
    assert_array_equal(fs.plot.convergence(result, ax, y="gap").lines[0].get_ydata(), result.history.gap)
    assert len(repr(result)) < 200


@pytest.mark.parametrize(("scale", "expected_axis_scale"), [(1, "log"), (0, "linear")])
def test_convergence_draws_the_error_of_fit_chain(scale, expected_axis_scale, ax, rng):
    result = fs.fit_chain(scale * rng.random((7, 7)), supports=fs.dilated_supports(2, 3), max_iter=5)
    assert_array_equal(fs.plot.convergence(result, ax).lines[0].get_ydata(), result.history)
    assert ax.get_yscale() == expected_axis_scale
    with pytest.raises(TypeError, match=r"\.chain"):
        fs.plot.chain(result)


def test_a_chain_is_labelled_stage_by_stage_on_new_axes(rng):
    chain = fs.Chain(fs.dilated_supports(2, 3), rng.standard_normal((2, 9)))
    assert [text.get_text() for text in fs.plot.chain(chain).texts] == ["1: 9 taps", "2: 18 taps"]
