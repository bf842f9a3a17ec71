"""Banks whose filters span channels, held to single-channel references and to SPORCO."""

import pickle

import numpy as np
import pytest
import reference
import sporco.fft
from click.testing import CliRunner
from hypothesis import given, settings
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data, io
from sporco import util
from sporco.admm.cbpdn import ConvBPDN
from sporco.signal import tikhonov_filter

import fastsep as fs
from fastsep.cli.main import main

KINDS = ["dense", "separable", "mixed"]
each_solver = pytest.mark.parametrize("solver", ["working-set", "fista", "admm"])


def create_bank(kind, filter_count, channel_count, size, rng):
    def draw_array(*shape):
        return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))

    if kind == "dense":
        return fs.DenseBank(draw_array(filter_count, channel_count, *size), multichannel=True)
    if kind == "mixed":
        return fs.MixedBank(create_bank("separable", 5, channel_count, size, rng), draw_array(filter_count, 5))
    factors = [draw_array(filter_count, taps) for taps in size]
    return fs.SeparableBank(*factors, channels=draw_array(filter_count, channel_count))


def synthesize_channels(filters, maps, boundary):
    return np.stack([reference.synthesize(channel, maps, boundary) for channel in filters.swapaxes(0, 1)])


def analyze_channels(filters, image, boundary):
    return sum(reference.analyze(*pair, boundary) for pair in zip(filters.swapaxes(0, 1), image, strict=True))


def draw_case(seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    shape = tuple(rng.integers(1, rng.choice([5, {1: 2500, 2: 90, 3: 36}[ndim]], ndim, p=[0.25, 0.75])).tolist())
    size = tuple(rng.integers(1, {1: 70, 2: 14, 3: 5}[ndim], ndim).tolist())
    bank = create_bank(rng.choice(KINDS), rng.integers(1, 7), int(rng.integers(1, 6)), size, rng)
    return rng, bank, rng.standard_normal((bank.n_channels, *shape)), str(rng.choice(["constant", "wrap"]))


@pytest.mark.kernels
@given(reference.SEEDS)
def test_the_operators_sum_over_the_channels(seed):
    rng, bank, image, boundary = draw_case(seed)
    image = image.astype(rng.choice(["f4", "f8"]))
    filters = bank.to_dense()
    assert filters.shape == (len(bank), bank.n_channels, *bank.size)
    mode = str(rng.choice(list(reference.PAD_MODES)))
    expected = [sum(map(reference.convolve, image, taps, [mode] * len(image), strict=True)) for taps in filters]
    assert_allclose(bank.convolve(np.moveaxis(image, 0, -1), mode, channel_axis=-1), expected, atol=1e-4)
    maps = bank.analyze(image, boundary, channel_axis=0)
    assert_allclose(maps, analyze_channels(filters, image, boundary), atol=1e-4)
    maps *= rng.random(maps.shape) < 0.1
    for operand in maps, fs.Codes.from_dense(maps):
        assert_allclose(
            bank.synthesize(operand, boundary, channel_axis=0), synthesize_channels(filters, maps, boundary), atol=1e-4
        )


@pytest.mark.kernels
@each_solver
@given(reference.SEEDS)
@settings(max_examples=20)
def test_the_codes_meet_the_optimality_conditions(solver, seed):
    rng, bank, image, boundary = draw_case(seed)
    weights = rng.choice([0.0, 0.5, 2], image.shape) if rng.random() < 0.5 else np.ones(image.shape)
    weights.flat[0] = 1
    filters = bank.to_dense()
    lam = 0.5 * np.abs(analyze_channels(filters, weights * image, boundary)).max()
    options = {"weights": None if (weights == 1).all() else weights, "boundary": boundary, "lowpass": None}
    result = fs.encode(image, bank, lam, solver=solver, channel_axis=0, tol=1e-4, max_iter=5000, **options)
    maps = result.codes.to_dense()
    residual = image - synthesize_channels(filters, maps, boundary)
    assert_allclose(result.reconstruct(), image - residual, atol=1e-9)
    assert result.objective == pytest.approx(np.sum(weights * residual**2) / 2 + lam * np.abs(maps).sum())
    correlations = analyze_channels(filters, weights * residual, boundary)
    assert np.abs(correlations).max() < 1.1 * lam
    assert np.sum(correlations * maps) == pytest.approx(lam * np.abs(maps).sum(), rel=0.05)


@pytest.fixture(scope="module")
def sporco_problem():
    sporco.fft.pyfftw_threads = 1
    image = tikhonov_filter(data.astronaut()[100:140, 200:248] / 255, 5, 16)[1]
    dictionary = util.convdicts()["RGB:8x8x3x64"][..., :16]
    options = ConvBPDN.Options({"MaxMainIter": 600, "RelStopTol": 1e-5, "AuxVarObj": True})
    solver = ConvBPDN(dictionary, image, 0.1, options, dimK=0)
    solver.solve()
    return image, dictionary, solver.itstat[-1].ObjFun


@each_solver
def test_the_colour_optimum_is_sporcos(solver, sporco_problem):
    image, dictionary, optimum = sporco_problem
    bank = fs.DenseBank.from_sporco(dictionary)
    result = fs.encode(
        image.astype("f4"), bank, 0.1, solver=solver, boundary="wrap", lowpass=None, tol=1e-3, channel_axis=-1
    )
    assert result.codes.shape == (16, 40, 48)
    assert result.objective == pytest.approx(optimum, rel=1e-4)
    assert (result.history.objective * (1 - result.history.gap) <= optimum * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("shape", "ndim", "expected_size", "expected_channels"),
    [
        ((8, 7, 5), None, (8, 7), None),
        ((8, 7, 3, 5), None, (8, 7), 3),
        ((8, 7, 3, 5), 3, (8, 7, 3), None),
        ((8, 7, 6, 5), None, (8, 7, 6), None),
        ((8, 7, 6, 5), 2, (8, 7), 6),
        ((8, 7, 3, 1, 5), None, (8, 7), 3),
        ((8, 7, 1, 1, 5), None, (8, 7), None),
        ((8, 1, 1, 5), None, (8,), None),
        ((8, 6, 5), 1, (8,), 6),
        ((8, 7, 6, 2, 5), None, (8, 7, 6), 2),
    ],
)
def test_sporcos_layouts_convert(shape, ndim, expected_size, expected_channels, rng):
    dictionary = rng.standard_normal(shape)
    bank = fs.DenseBank.from_sporco(dictionary, ndim)
    assert (len(bank), bank.size, bank.n_channels) == (5, expected_size, expected_channels)
    assert_array_equal(bank.to_sporco(), dictionary.squeeze())


@pytest.mark.parametrize(
    ("order", "channel_axis"), [((0, 2, 3, 1), -1), ((0, 1, 2, 3), 1), ((1, 2, 3, 0), (3, 0)), ((2, 0, 3, 1), (1, 3))]
)
def test_the_other_axes_are_a_stack(order, channel_axis, rng, tmp_path):
    stack = rng.standard_normal((2, 3, 20, 24))
    bank = create_bank("separable", 4, 3, (4, 5), rng)
    expected = np.stack([fs.encode(image, bank, 1.0, channel_axis=0).reconstruct() for image in stack]).transpose(order)
    result = fs.encode(stack.transpose(order), bank, 1.0, channel_axis=channel_axis)
    assert result.codes.shape == (4, *(stack.shape[axis] for axis in order if axis != 1))
    assert_allclose(result.reconstruct(), expected, atol=1e-9)
    result.codes.save(tmp_path / "codes.npz")
    assert_allclose(bank.synthesize(fs.load(tmp_path / "codes.npz")) + result.low, expected, atol=1e-9)
    assert_allclose(
        bank.synthesize(result.codes.to_dense(), channel_axis=channel_axis) + result.low, expected, atol=1e-9
    )
    restarted = fs.encode(stack.transpose(order), bank, 1.0, channel_axis=channel_axis, init=result, tol=0, max_iter=0)
    assert restarted.objective == pytest.approx(result.objective)


def test_the_linear_operator_has_an_exact_adjoint(rng):
    bank = create_bank("dense", 2, 3, (3, 4), rng)
    for operator in bank.operator((9, 11)), bank.operator((3, 9, 11), "wrap", channel_axis=0):
        maps = rng.standard_normal(2 * 99)
        image = rng.standard_normal(3 * 99)
        assert image @ (operator @ maps) == pytest.approx((operator.H @ image) @ maps)


def test_an_unknown_sample_of_one_channel_stays_local(rng):
    bank = create_bank("separable", 2, 3, (5,), rng)
    image = rng.standard_normal((3, 200))
    image[1, 50] = np.nan
    expected = [sum(map(ndimage.convolve, image, taps, strict=True)) for taps in bank.to_dense()]
    assert_allclose(bank.convolve(image, channel_axis=0), expected)
    assert np.isfinite(fs.encode(image, bank, channel_axis=0).reconstruct()).all()


def test_free_codes_are_certified(rng):
    bank = create_bank("dense", 2, 3, (4,), rng)
    image = rng.standard_normal((3, 40))
    result = fs.encode(image, bank, 100.0, l1_weights=[0, 1], lowpass=None, channel_axis=0, tol=1e-6)
    matrix = bank.operator((40,), channel_axis=0) @ np.eye(80)[:, :40]
    assert result.objective == pytest.approx(np.linalg.lstsq(matrix, image.ravel())[1][0] / 2, rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_files_and_pickles_keep_the_channels(kind, rng, tmp_path):
    bank = create_bank(kind, 2, 3, (4, 5), rng)
    bank.save(tmp_path / "bank.npz")
    for copy in fs.load(tmp_path / "bank.npz"), pickle.loads(pickle.dumps(bank)):
        assert (type(copy), copy.n_channels, copy.size) == (type(bank), 3, (4, 5))
        assert_array_equal(copy.to_dense(), bank.to_dense())


def test_a_mismatch_of_channels_gives_both_counts(rng):
    bank = create_bank("dense", 2, 3, (4, 5), rng)
    for call in bank.convolve, bank.analyze, lambda image, **options: fs.encode(image, bank, **options):
        with pytest.raises(ValueError, match=r"3 channels.* has 4 along channel_axis"):
            call(np.ones((9, 9, 4)), channel_axis=-1)
        with pytest.raises(ValueError, match="3 channels; say with channel_axis"):
            call(np.ones((9, 9, 3)))


@pytest.mark.parametrize(("channel_count", "size"), [(3, (4, 5)), (5, (4, 5)), (6, (20,)), (1, (20,)), (2, (3, 4, 5))])
def test_banks_and_codes_are_plotted(channel_count, size, rng):
    bank = create_bank("dense", 4, channel_count, size, rng)
    ax = fs.plot.bank(bank, Figure().add_subplot())
    assert f"in {channel_count} channels" in ax.get_title()
    assert (ax.images[0].get_array().ndim == 3) == (channel_count == 3)
    result = fs.encode(rng.standard_normal((channel_count, *(3 * taps for taps in size))), bank, 0.5, channel_axis=0)
    assert len(fs.plot.codes(result, ax=Figure().add_subplot()).collections[0].get_offsets()) > 0


@pytest.mark.parametrize(("name", "size", "channel_axis"), [("photo.png", (4, 4), -1), ("recording.npy", (9,), 0)])
def test_the_command_encodes_and_decodes(name, size, channel_axis, rng, tmp_path, monkeypatch):
    def run_command(*arguments):
        return CliRunner().invoke(main, arguments)

    monkeypatch.chdir(tmp_path)
    pixels = data.astronaut()[100:130, 200:236] if name.endswith(".png") else rng.standard_normal((3, 300))
    write_pixels, read_pixels = (io.imsave, io.imread) if name.endswith(".png") else (np.save, np.load)
    write_pixels(name, pixels)
    bank = create_bank("separable", 6, 3, size, rng)
    bank.save("bank.npz")
    assert run_command("encode", name, "-o", "codes.npz", "--bank", "bank.npz").exit_code == 0
    assert run_command("decode", "codes.npz", "-o", f"decoded-{name}").exit_code == 0
    expected = fs.encode(pixels, bank, channel_axis=channel_axis).reconstruct()
    assert_allclose(
        read_pixels(f"decoded-{name}"), expected.clip(0, 255) if pixels.dtype == np.uint8 else expected, atol=0.51
    )
    np.save("grey.npy", np.ones((30, 36)))
    assert "the filters have 3" in run_command("encode", "grey.npy", "-o", "grey.npz", "--bank", "bank.npz").output


def test_restoration_refuses_a_bank_with_channels(rng):
    with pytest.raises(ValueError, match="bank has 3 channels"):
        fs.denoise(np.ones((20, 20, 3)), 1, bank=create_bank("dense", 2, 3, (3, 3), rng), channel_axis=-1)


@pytest.mark.kernels
@given(reference.SEEDS)
@settings(max_examples=25)
def test_the_scan_of_a_large_dense_bank_finds_the_largest_correlation(seed):
    """These banks are large enough for Winograd's algorithm. After no iteration, the gap reveals the scan's peak."""
    rng = np.random.default_rng(seed)
    leading_shape, leading_size = ((), ()) if rng.random() < 0.7 else ((rng.integers(1, 30),), (rng.integers(1, 4),))
    size = (*leading_size, rng.choice([4, 7, 8, 11, 16]), rng.integers(8, 12))
    bank = create_bank("dense", rng.integers(17, 21), int(rng.integers(2, 4)), size, rng)
    image = rng.standard_normal((bank.n_channels, *leading_shape, rng.integers(16, 100), rng.integers(1, 90))).astype(
        "f4"
    )
    boundary = str(rng.choice(["constant", "wrap"]))
    peak = np.abs(bank.analyze(image.astype(float), boundary, channel_axis=0)).max()
    result = fs.encode(image, bank, peak / 2, boundary=boundary, lowpass=None, channel_axis=0, tol=0, max_iter=0)
    assert result.gap == pytest.approx((1 - 1 / 2) ** 2, rel=2e-5)
