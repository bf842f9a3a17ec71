import numpy as np
import pytest
import reference
import sporco.fft
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, ndimage, optimize
from skimage import data
from sporco.admm.cbpdn import ConvBPDN
from sporco.signal import tikhonov_filter

import fastsep as fs

SOLVERS = ["working-set", "fista", "admm"]
DELTA = fs.DenseBank(np.ones((1, 1, 1)))
each_solver = pytest.mark.parametrize("solver", SOLVERS)


@pytest.mark.kernels
@each_solver
@given(reference.SEEDS)
@settings(max_examples=40)
def test_the_certificate_holds_for_any_shape_and_option(solver, seed):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    shape = tuple(rng.integers(1, rng.choice([5, {1: 2500, 2: 110, 3: 45}[ndim]], ndim, p=[0.25, 0.75])).tolist())
    size = tuple(rng.integers(1, {1: 70, 2: 20, 3: 6}[ndim], ndim).tolist())
    bank = reference.create_random_bank(
        rng.choice(["separable", "dense", "mixed", "chain"]), rng.integers(1, 6), size, rng
    )
    image = rng.standard_normal(shape).astype(rng.choice(["f4", "f8"]))
    boundary = str(rng.choice(["constant", "wrap"]))
    options = {"positive": rng.random() < 0.3}
    if rng.random() < 0.4:
        options["weights"] = rng.choice([0, 0.5, 2], shape)
        options["weights"].flat[0] = 1
    if rng.random() < 0.4:
        options["l1_weights"] = rng.uniform(0.7, 2, [rng.choice([1, length]) for length in (len(bank), *shape)])
    lam = 0.5 * np.abs(reference.analyze(bank.to_dense(), image, boundary)).max()
    result = fs.encode(
        image, bank, lam, solver=solver, boundary=boundary, lowpass=None, tol=1e-3, max_iter=5000, **options
    )
    maps = result.codes.to_dense()
    objective, _ = reference.compute_certificate(bank.to_dense(), image, maps, lam, boundary, **options)
    tight = fs.encode(
        image.astype(float), bank, lam, boundary=boundary, lowpass=None, tol=1e-7, max_iter=20000, **options
    )
    optimum, gap = reference.compute_certificate(
        bank.to_dense(), image, tight.codes.to_dense(), lam, boundary, **options
    )
    assert result.converged
    assert maps.dtype == image.dtype
    assert result.objective == pytest.approx(objective, rel=1e-4)
    assert gap < 1e-5
    assert objective * (1 - result.gap) <= optimum * (1 + 1e-5)
    assert not options["positive"] or maps.min() >= 0
    assert_allclose(result.reconstruct(), reference.synthesize(bank.to_dense(), maps, boundary), atol=1e-4)


@pytest.fixture(scope="module")
def sporco_problem():
    sporco.fft.pyfftw_threads = 1
    image = tikhonov_filter(reference.load_photo(64, 72).astype(float), 5, 16)[1]
    bank = fs.pretrained("separable-8")
    options = ConvBPDN.Options({"MaxMainIter": 1500, "RelStopTol": 1e-5, "AuxVarObj": True})
    solver = ConvBPDN(fs.DenseBank(bank.to_dense()).to_sporco().astype(float), image, 0.05, options, dimK=0)
    solver.solve()
    return image, bank, solver.itstat[-1].ObjFun


@each_solver
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_optimum_is_sporcos(sporco_problem, solver, dtype):
    image, bank, optimum = sporco_problem
    result = fs.encode(
        image.astype(dtype), bank, 0.05, solver=solver, boundary="wrap", lowpass=None, tol=1e-3, max_iter=5000
    )
    assert result.objective == pytest.approx(optimum, rel=5e-5)
    assert (result.history.objective * (1 - result.history.gap) <= optimum * (1 + 1e-5)).all()


@each_solver
def test_the_default_tolerance_is_close_to_the_optimum(sporco_problem, solver):
    image, bank, optimum = sporco_problem
    assert fs.encode(image, bank, 0.05, solver=solver, boundary="wrap", lowpass=None).objective < 1.003 * optimum


@pytest.mark.parametrize("positive", [False, True])
def test_nearly_full_codes_are_certified_soon_after_they_converge(positive):
    image = reference.load_photo(96, 96)
    bank = fs.SeparableBank(*(part[:8] for part in fs.pretrained().factors))
    lam = 0.01 * fs.encode(image, bank, tol=0, max_iter=0).lam
    result = fs.encode(image, bank, lam, positive=positive)
    swept = fs.encode(image, bank, lam, positive=positive, tol=0, max_iter=result.n_iter)

    def compute_gap(codes):
        arguments = bank.to_dense(), image - result.low, codes.to_dense(), lam, "constant"
        return reference.compute_certificate(*arguments, positive=positive)[1]

    assert compute_gap(result.codes) < 0.051
    assert compute_gap(swept.codes) > 0.06  # sweeps alone have not closed the gap
    assert result.objective < 1.002 * fs.encode(image, bank, lam, positive=positive, tol=0, max_iter=300).objective
    assert result.history.objective[-1] <= result.history.objective[-2] * (1 + 1e-6)


def test_codes_of_a_higher_lam_are_improved_though_their_gap_is_small():
    image = data.moon()[40:232, 100:292]
    bank = fs.pretrained()
    lam = 0.2 * fs.encode(image, bank, tol=0, max_iter=0).lam
    start = fs.encode(image, bank, 1.3 * lam, tol=0.01)
    assert fs.encode(image, bank, lam, init=start, max_iter=0).converged
    assert fs.encode(image, bank, lam, init=start).objective < 1.002 * fs.encode(image, bank, lam, tol=1e-3).objective


def test_ista_and_the_fixed_step_descend_more_slowly(sporco_problem):
    image, bank, _ = sporco_problem

    def compute_history(**options):
        return fs.encode(image, bank, 0.05, lowpass=None, tol=0, max_iter=40, **options).history.objective

    fista = compute_history(solver="fista")
    fixed = compute_history(step="fixed")
    ista = compute_history(solver="ista", step="fixed")
    assert fista[-1] < fixed[-1] < ista[-1]
    assert (np.diff(ista) < 0).all()
    assert (np.diff(compute_history(solver="ista")) < 0).all()


def test_the_smooth_part_is_sporcos():
    image = reference.load_photo().astype(float)
    assert_allclose(fs.encode(image, DELTA).low, tikhonov_filter(image, 5, 64)[0], atol=1e-9)


@each_solver
@pytest.mark.parametrize("size", [(3, 5), (4, 4)])
def test_one_atom_is_found_where_ndimage_positions_it(solver, size, rng):
    bank = reference.create_random_bank("dense", 1, size, rng)
    impulse = np.zeros((17, 19))
    impulse[6, 11] = 1
    image = ndimage.convolve(impulse, bank.to_dense()[0], mode="constant")
    assert_allclose(
        fs.encode(image, bank, 1e-3, solver=solver, lowpass=None, tol=1e-4).codes.to_dense()[0], impulse, atol=5e-3
    )


@each_solver
@pytest.mark.parametrize("positive", [False, True])
def test_a_delta_filter_gives_the_soft_threshold(solver, positive, rng):
    image = rng.standard_normal((17, 19))
    expected = np.sign(image) * np.maximum(np.abs(image) - 0.3, 0)
    result = fs.encode(image, DELTA, 0.3, solver=solver, lowpass=None, positive=positive, tol=1e-10)
    assert_allclose(result.codes.to_dense()[0], expected.clip(0) if positive else expected, atol=1e-4)


def compute_garrote_penalty(x, lam, fraction):
    x = np.abs(x)
    tau = fraction * lam
    return (lam - tau) * x + tau**2 * (np.arcsinh(x / (2 * tau)) + x / (x + np.sqrt(x**2 + 4 * tau**2)))


@pytest.mark.kernels
@pytest.mark.parametrize("gain", [1.0, 1.7])
@pytest.mark.parametrize("fraction", [0.4, 1.0])
def test_the_garrote_operator_minimises_its_penalty(gain, fraction):
    # With one tap, a step of 1/L from zero is the proximal operator at step 1 / gain^2.
    values = np.linspace(-3, 3, 41)
    bank = fs.DenseBank([[gain]])
    result = fs.encode(values, bank, 0.8, garrote=fraction, step="fixed", lowpass=None, tol=0, max_iter=1)

    def compute_cost(x, value):
        return 0.5 * (gain * x - value) ** 2 + compute_garrote_penalty(x, 0.8, fraction)

    expected = [
        optimize.minimize_scalar(compute_cost, bounds=(-4, 4), args=(value,), options={"xatol": 1e-9}).x
        for value in values
    ]
    assert_allclose(result.codes.to_dense()[0], expected, atol=1e-6)
    assert result.objective == pytest.approx(compute_cost(np.array(expected), values).sum())


def test_the_garrote_converges_and_shrinks_less():
    image = reference.load_photo(48, 48)
    bank = fs.pretrained("separable-8")
    garrote = fs.encode(image, bank, 0.1, garrote=0.5)
    plain = fs.encode(image, bank, 0.1)
    assert garrote.converged
    assert (
        reference.compute_psnr(garrote.reconstruct(), image) > reference.compute_psnr(plain.reconstruct(), image) + 0.5
    )


@each_solver
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_codes_and_defaults_scale_with_the_image(solver, scale):
    image = reference.load_photo(40, 48)
    bank = fs.pretrained("separable-8")
    plain, scaled = (fs.encode(image * np.float32(factor), bank, solver=solver, tol=2e-3) for factor in (1, scale))
    assert scaled.lam == pytest.approx(plain.lam * scale, rel=1e-4)
    assert scaled.objective == pytest.approx(plain.objective * scale**2, rel=1e-4)
    assert_allclose(scaled.reconstruct() / scale, plain.reconstruct(), atol=2e-3)


@each_solver
def test_filters_are_used_as_given(solver, rng):
    filters = reference.create_random_bank("dense", 4, (4, 5), rng).to_dense() * np.array([0, 0.3, 1, 4])[:, None, None]
    image = rng.standard_normal((30, 30))
    result = fs.encode(image, fs.DenseBank(filters), 2.0, solver=solver, lowpass=None, tol=1e-5, max_iter=5000)
    assert reference.compute_certificate(filters, image, result.codes.to_dense(), 2.0, "constant")[1] < 1e-3
    assert fs.encode(image, fs.DenseBank(0 * filters), solver=solver).codes.nnz == 0


@each_solver
def test_an_l1_weight_of_zero_leaves_codes_free(solver, rng):
    image = rng.standard_normal((9, 20))
    weights = np.ones((1, 9, 20))
    weights[0, :4] = 0
    result = fs.encode(image, DELTA, 10.0, solver=solver, lowpass=None, l1_weights=weights, tol=1e-6)
    assert_allclose(result.codes.to_dense()[0], image * (1 - weights[0]), atol=1e-4)


@each_solver
@pytest.mark.parametrize("value", [0, -5, 0.1])
def test_a_constant_comes_back_unchanged(solver, value):
    image = np.full((20, 30), value, float)
    result = fs.encode(image, fs.pretrained(), solver=solver)
    assert (result.codes.nnz, result.converged) == (0, True)
    assert_array_equal(result.reconstruct(), image)


@each_solver
def test_a_stack_of_colour_images_is_six_separate_solves(solver, rng):
    images = rng.standard_normal((2, 20, 24, 3))
    bank = reference.create_random_bank("separable", 3, (4, 3), rng)
    images[1, :, :, 0] = 0
    options = {"solver": solver, "tol": 1e-7, "max_iter": 5000, "l1_weights": [1, 2, 1]}
    together = fs.encode(images, bank, 1.0, channel_axis=-1, **options)
    assert not together.codes.to_dense()[:, 1, :, :, 0].any()
    for index, channel in np.ndindex(2, 3):
        alone = fs.encode(images[index, :, :, channel], bank, 1.0, **options)
        assert_allclose(together.codes.to_dense()[:, index, :, :, channel], alone.codes.to_dense(), atol=2e-3)
        assert_allclose(together.reconstruct()[index, :, :, channel], alone.reconstruct(), atol=2e-3)


def test_unknown_pixels_may_hold_anything(rng):
    image = reference.load_photo(40, 40)
    known = rng.random((40, 40)) < 0.6
    first, *others = (
        fs.encode(np.where(known, image, fill), fs.pretrained(), weights=known) for fill in (0, 1e6, np.nan)
    )
    for other in others:
        assert_array_equal(other.reconstruct(), first.reconstruct())


@each_solver
def test_a_warm_start_begins_at_its_codes(solver):
    image = np.dstack([reference.load_photo(70, 90), reference.load_photo(70, 90)[::-1]])
    bank = fs.pretrained("separable-8")
    first = fs.encode(image, bank, 0.1, channel_axis=-1, tol=1e-3)
    maps = first.codes.to_dense()
    for init in first, first.codes, maps:
        again = fs.encode(image, bank, 0.1, channel_axis=-1, solver=solver, init=init, tol=0, max_iter=0)
        assert again.objective == pytest.approx(first.objective, rel=1e-5)
    assert_array_equal(maps, first.codes.to_dense())


@each_solver
def test_stopping(solver):
    image = reference.load_photo()
    bank = fs.pretrained()
    steps = []
    with pytest.warns(fs.ConvergenceWarning, match=r"gap of 0\.\d+|gap of 1,") as caught:
        assert not fs.encode(image, bank, solver=solver, tol=1e-6, max_iter=2).converged
    assert caught[0].filename == __file__
    result = fs.encode(image, bank, solver=solver, tol=0, max_iter=7, callback=steps.append)
    assert result.n_iter == len(result.history) == len(steps) == 7
    assert steps[-1].objective == result.objective

    def raise_stop(step):
        raise StopIteration

    assert fs.encode(image, bank, solver=solver, callback=raise_stop).n_iter == 1


@each_solver
@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_the_result_does_not_depend_on_workers(solver, boundary):
    image = reference.load_photo(330, 300)
    options = {"solver": solver, "boundary": boundary, "tol": 0, "max_iter": 5}
    one, many = (fs.encode(image, fs.pretrained(), workers=workers, **options) for workers in (1, 5))
    assert one.objective == many.objective
    assert_array_equal(one.codes.to_dense(), many.codes.to_dense())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"solver": "admm", "garrote": 0.5}, "fista"),
        ({"solver": "working-set", "garrote": 1}, "fista"),
        ({"solver": "fista", "rho": 1}, "admm"),
    ],
)
def test_a_combination_that_cannot_work_names_one_that_can(options, advice):
    with pytest.raises(ValueError, match=f'use solver="{advice}"'):
        fs.encode(reference.load_photo(), DELTA, **options)


@each_solver
def test_a_lone_weak_code_is_found_at_the_default_tolerance(solver, rng):
    image = rng.uniform(-1, 1, (40, 40))
    image[7, 9] = 1.5
    assert fs.encode(image, DELTA, 1.3, solver=solver, lowpass=None).codes.positions.tolist() == [7 * 40 + 9]


def test_the_default_lam_follows_the_weights(rng):
    image = reference.load_photo(40, 40)
    known = rng.random((40, 40)) < 0.6
    ones, bytes_ = (fs.encode(image, fs.pretrained(), weights=known * maximum, tol=1e-3) for maximum in (1, 255))
    assert_allclose(bytes_.reconstruct(), ones.reconstruct(), atol=3e-3)


def test_an_images_codes_do_not_depend_on_the_rest_of_its_stack(rng):
    stack = np.stack(
        [reference.load_photo(90, 150), 3 * rng.random((90, 150), np.float32), reference.load_photo(90, 150) / 4]
    )
    together = fs.encode(stack, fs.pretrained(), 0.1, channel_axis=0, tol=0.1).codes.to_dense()
    for index, image in enumerate(stack):
        assert_array_equal(together[:, index], fs.encode(image, fs.pretrained(), 0.1, tol=0.1).codes.to_dense())


@pytest.mark.kernels
@pytest.mark.parametrize("weight", [1e-3, 5, 1e4, 1e30])
@pytest.mark.parametrize("shape", [(1,), (700,), (1, 9), (9, 1), (3, 257), (261, 40), (2, 64), (2, 128), (5, 6, 70)])
def test_the_smooth_part_equals_its_spectral_form(shape, weight, rng):
    image = rng.random((2, *shape))
    bank = fs.DenseBank(np.ones((1,) * (len(shape) + 1)))
    image[1, 1:] = 0
    axes = range(1, image.ndim)
    sides = (4 * np.sin(np.pi / 2 * np.arange(n) / n) ** 2 for n in shape)
    expected = fft.idctn(fft.dctn(image, axes=axes) / (1 + weight * sum(np.ix_(*sides))), axes=axes)
    for dtype, tolerance in (np.float64, 1e-12), (np.float32, 1e-5):
        low = fs.encode(image.astype(dtype), bank, 1.0, lowpass=weight, channel_axis=0, tol=0, max_iter=0).low
        assert_allclose(low, expected, atol=tolerance)
