"""`fit_chain`, and the experiment of Chabiron et al."""

import tracemalloc

import numpy as np
import pytest
import reference
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fastsep as fs
from fastsep import _checks
from fastsep.cli.main import main
from fastsep.experiments.chains import (
    DilatedLayout,
    compare_supports,
    compute_atom_psnr,
    create_atoms,
    create_cosine_problem,
)

SUPPORTS = fs.dilated_supports(2, 3)
NOISE = np.random.default_rng(1).standard_normal((8, 8))
RGB_NOISE = np.dstack([NOISE] * 3)
each_support_option = pytest.mark.parametrize(
    "options", [{"supports": SUPPORTS}, {"taps": 12}], ids=["given", "chosen"]
)


@pytest.mark.parametrize("frequency", [(2, 5), (6, 1)])
def test_the_papers_cosine_is_recovered(frequency):
    psnrs = []
    for seed in range(5):
        atom, code, image = create_cosine_problem(frequency, seed)
        result = fs.fit_chain(image, code, supports=fs.dilated_supports(7, 5))
        psnrs.append(compute_atom_psnr(result, atom))
        assert (np.diff(result.history) <= 0).all()
        assert result.error == pytest.approx(result.history[-1])
        assert_allclose([np.linalg.norm(kernel) for kernel in result.chain.kernels], 1)
    assert np.median(psnrs) > 41


@pytest.mark.parametrize("name", create_atoms())
def test_chosen_supports_are_more_accurate_than_dilated_ones(name):
    comparison = compare_supports(create_atoms()[name], DilatedLayout(5, 3))
    assert comparison.chosen_psnr > comparison.dilated_psnr + 3


def test_reproduce_chains_writes_three_figures(tmp_path):
    assert CliRunner().invoke(main, ["reproduce-chains", "-o", str(tmp_path), "--quick"]).exit_code == 0
    assert len(list(tmp_path.glob("*.png"))) == 3


@pytest.mark.parametrize("shape", [(200,), (24, 31), (9, 10, 11)])
def test_a_centred_kernel_convolves_as_in_ndimage(shape, rng):
    coordinates = [6 * (index / length - 0.45) for index, length in zip(np.indices(shape), shape, strict=True)]
    kernel = np.exp(-np.square(coordinates).sum(axis=0))
    result = fs.fit_chain(kernel, taps=60, centred=True, max_iter=60)
    image = rng.standard_normal(np.multiply(shape, 3))
    expected = reference.convolve(image, kernel, "wrap")
    assert result.chain.n_taps <= 60
    assert result.error < 0.1
    assert np.std(result.chain.convolve(image, "wrap") - expected) < 2 * result.error * np.std(expected)


def test_a_list_and_a_stack_of_pairs_recover_the_same_planted_chain(rng):
    planted = fs.Chain(SUPPORTS, rng.standard_normal((2, 9)))
    inputs = list(rng.standard_normal((2, 20, 25)))
    outputs = [planted.convolve(x, "wrap") for x in inputs]
    from_list = fs.fit_chain(outputs, inputs, supports=SUPPORTS, restarts=8)
    from_stack = fs.fit_chain(np.stack(outputs), np.stack(inputs), supports=SUPPORTS, restarts=8)
    assert_allclose(from_list.chain.to_dense(), planted.to_dense(), atol=1e-3)
    assert_array_equal(from_stack.chain.to_dense(), from_list.chain.to_dense())


@pytest.mark.parametrize("shape", [(3,), (200,), (5, 4), (40, 41)], ids=str)
def test_the_error_is_that_of_the_returned_chain(shape, rng):
    y, x = rng.standard_normal((2, *shape))
    result = fs.fit_chain(y, x, supports=fs.dilated_supports(2, 2, len(shape)), max_iter=3)
    residual = y - reference.convolve(x, result.chain.to_dense(), "wrap")
    assert result.error == pytest.approx(np.linalg.norm(residual) / np.linalg.norm(y), abs=1e-12)


def test_parallel_restarts_equal_serial_ones(rng):
    y, x = rng.standard_normal((2, 150, 150))
    options = {"supports": [20 * offsets for offsets in SUPPORTS], "tol": 0, "max_iter": 25}
    serial = fs.fit_chain(y, x, workers=1, **options)
    parallel = fs.fit_chain(y, x, workers=2, **options)
    assert len(serial.history) == 25
    assert_array_equal(parallel.history, serial.history)
    assert_array_equal(parallel.chain.kernels, serial.chain.kernels)


@pytest.mark.parametrize(("side", "blur_sigma"), [(40, 6), (200, 12)])
def test_a_very_smooth_input_is_fitted(side, blur_sigma, rng):
    x = ndimage.gaussian_filter(rng.standard_normal((side, side)), blur_sigma, mode="wrap")
    result = fs.fit_chain(ndimage.convolve(x, rng.standard_normal((5, 5)), mode="wrap"), x, taps=60)
    assert result.error < 1e-4
    assert result.history[-1] == pytest.approx(result.error, abs=1e-5)


@each_support_option
@pytest.mark.parametrize(
    ("dtype", "y_scale", "x_scale"),
    [
        (np.float64, 1e170, None),
        (np.float64, 1e-170, None),
        (np.float64, 1e170, 1e170),
        (np.float64, 1e-170, 1e-170),
        (np.float64, 1, 1e-170),
        (np.float64, 1e-100, 1e170),
        (np.float32, 1e30, None),
        (np.float32, 1e-30, 1e30),
    ],
)
def test_the_fit_is_scale_invariant(options, dtype, y_scale, x_scale, rng):
    y, x = rng.standard_normal((2, 9, 10)).astype(dtype)
    options = {"max_iter": 15, **options}
    expected = fs.fit_chain(y, x_scale and x, **options)
    actual = fs.fit_chain(y_scale * y, x_scale and x_scale * x, **options)
    assert actual.error == pytest.approx(expected.error, rel=1e-5)
    assert actual.history[-1] == pytest.approx(expected.error, rel=1e-5)
    rescaled_atom = actual.chain.to_dense(y.shape) * (x_scale or 1) / y_scale
    assert_allclose(rescaled_atom, expected.chain.to_dense(y.shape), atol=1e-5)


@each_support_option
def test_a_zero_output_gives_a_zero_weight_and_error(options):
    result = fs.fit_chain(0 * NOISE, NOISE, **options)
    assert result.error == 0
    assert result.chain.weight == 0


@pytest.mark.parametrize("options", [{"supports": fs.dilated_supports(3, 3)}, {"taps": 30}], ids=["given", "chosen"])
@pytest.mark.parametrize("has_zero_sum", [False, True])
def test_a_kernel_keeps_its_sum_at_little_cost(options, has_zero_sum):
    radii = np.hypot(*np.mgrid[-12:13, -12:13])
    kernel = np.exp(-radii / 3) * (np.cos(radii / 2) if has_zero_sum else 1)
    kernel -= has_zero_sum * np.exp(-radii / 2) * kernel.sum() / np.exp(-radii / 2).sum()
    plain = fs.fit_chain(kernel, centred=True, max_iter=60, preserve_sum=False, **options)
    result = fs.fit_chain(kernel, centred=True, max_iter=60, **options)
    assert abs(plain.chain.to_dense().sum() - kernel.sum()) > 1e-2
    assert result.chain.to_dense().sum() == pytest.approx(kernel.sum(), abs=1e-9)
    assert result.error < 1.7 * plain.error
    assert (np.diff(result.history) <= 0).all()
    assert result.error == pytest.approx(result.history[-1], abs=1e-6)


@pytest.mark.parametrize("kernel", [[3.0, 1.0], [1.0, -1.0]])
def test_a_single_tap_equals_the_sum(kernel):
    assert fs.fit_chain(kernel, taps=1).chain.to_dense().sum() == pytest.approx(sum(kernel))


def test_a_constant_input_fits_the_mean():
    result = fs.fit_chain(NOISE, np.ones((8, 8)), supports=SUPPORTS)
    assert result.error == pytest.approx(NOISE.std() / np.sqrt(np.mean(NOISE**2)))


def test_a_budget_of_one_tap_selects_the_peak():
    result = fs.fit_chain(NOISE, taps=1, preserve_sum=False)
    assert result.chain.n_taps == 1
    assert result.chain.weight == pytest.approx(np.abs(NOISE).max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 0 * NOISE}, "x is all zero"),
        ({"x": NOISE[1:]}, "must match"),
        ({"supports": [[[0, 0]], []]}, r"supports\[1\] is empty"),
        ({"supports": [[[0.5, 0]]]}, "integer offsets"),
        ({"supports": fs.dilated_supports(1, 3, 3)}, "axes"),
        ({"supports": SUPPORTS, "taps": 5}, "not both"),
        ({"y": RGB_NOISE, "x": RGB_NOISE}, "colour image.*list of pairs"),
        ({"y": [RGB_NOISE], "x": [RGB_NOISE]}, "colour image"),
        ({"y": RGB_NOISE, "x": RGB_NOISE, "supports": SUPPORTS}, "colour image"),
        ({"y": np.where(NOISE > 1, np.nan, NOISE)}, "y has NaN samples.*inpaint"),
        ({"y": [NOISE, NOISE], "x": [NOISE, NOISE * np.nan]}, "x has NaN samples.*inpaint"),
        ({"y": np.ma.masked_greater(NOISE, 1)}, "y has masked samples.*inpaint"),
        ({"y": [NOISE, NOISE], "x": [NOISE, np.ma.masked_greater(NOISE, 1)]}, "x has masked samples"),
        ({"y": np.where(NOISE > 1, -np.inf, NOISE)}, "y holds infinity"),
        ({"y": 1e170 * NOISE, "x": 1e-170 * NOISE, "supports": SUPPORTS}, "about 1e34.*rescale"),
        ({"y": 1e-170 * NOISE, "x": 1e170 * NOISE, "supports": SUPPORTS}, "about 1e-3.*rescale"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        fs.fit_chain(**{"y": NOISE, **arguments})


def test_a_job_that_exceeds_the_memory_is_refused_before_its_data_is_read():
    with pytest.raises(MemoryError, match="GB"):
        fs.fit_chain(np.broadcast_to(np.nan, (10**6, 10**6)))


@pytest.mark.parametrize(
    ("shape", "has_input", "options"),
    [
        ((10_000,), False, {"taps": 100, "centred": True}),
        ((150, 150), False, {"taps": 30}),
        ((20, 20, 20), False, {"taps": 60, "centred": True}),
        ((300, 300), False, {"supports": [8 * offsets for offsets in fs.dilated_supports(4, 3)], "restarts": 20}),
        ((700, 700), True, {"supports": SUPPORTS}),
        ((20, 20, 20), True, {"supports": [20 * offsets for offsets in fs.dilated_supports(2, 3, 3)]}),
    ],
    ids=["signal", "image", "volume", "restarts", "pair", "chain larger than the pair"],
)
def test_the_memory_estimate_bounds_the_peak(shape, has_input, options, rng, monkeypatch):
    y = rng.standard_normal(shape)
    x = y if has_input else None
    fs.fit_chain(NOISE, NOISE, taps=12, max_iter=1)  # loads the kernels
    estimates = []
    monkeypatch.setattr(_checks, "require_memory", lambda size, job: estimates.append(size))
    tracemalloc.start()
    try:
        fs.fit_chain(y, x, max_iter=2, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < estimates[0] < 6 * peak_bytes + 16e6  # lag tables count at their limit, 4 MB each
    assert peak_bytes < 50e6
