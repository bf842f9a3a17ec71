"""`encode(max_residual=)` and `encode(max_l1=)`, against the penalised problem and SPORCO."""

import re
import tracemalloc

import numpy as np
import pytest
import reference
from scipy import sparse
from sporco.admm.cbpdn import ConvBPDNProjL1, ConvMinL1InL2Ball

import fastsep as fs

SPORCO_PROBLEM = {"boundary": "wrap", "lowpass": None}
each_constraint = pytest.mark.parametrize("name", ["max_residual", "max_l1"])


def measure_norms(result, image, weights=1.0, l1_weights=1.0):
    """The two constrained quantities, by the names of their limits."""
    residual = result.reconstruct().astype(float) - image
    return {
        "max_residual": np.sqrt(np.nansum(weights * residual**2)),
        "max_l1": np.sum(l1_weights * np.abs(result.codes.to_dense()), dtype=float),
    }


def compute_objective(name, norms):
    return norms["max_l1"] if name == "max_residual" else norms["max_residual"] ** 2 / 2


def assert_matches_penalized_solution(name, image, bank, lam, **options):
    """The solution at `lam` is optimal under the limits that it meets with equality."""
    weights = options.get("weights", 1.0), options.get("l1_weights", 1.0)
    expected = measure_norms(fs.encode(image, bank, lam, tol=1e-8, max_iter=5000, **options), image, *weights)
    optimum = compute_objective(name, expected)
    result = fs.encode(image, bank, tol=1e-4, **{name: expected[name]}, **options)
    norms = measure_norms(result, image, *weights)
    assert result.converged and norms[name] <= expected[name]
    assert result.objective == pytest.approx(compute_objective(name, norms))
    assert result.objective == pytest.approx(optimum, rel=1e-4)
    assert result.lam == pytest.approx(lam, rel=0.02)
    steps = result.history[np.isfinite(result.history.gap)]
    assert ((1 - steps.gap) * steps.objective).max() <= optimum * (1 + 1e-7)


@each_constraint
@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize(
    ("shape", "size", "positive"), [((300,), (9,), False), ((70, 23), (4, 5), True), ((9, 8, 7), (3, 3, 2), False)]
)
def test_the_optimum_with_all_weights_is_a_penalized_solution(name, shape, size, positive, boundary):
    rng = np.random.default_rng(1)
    bank = reference.create_random_bank("dense", 3, size, rng)
    image = np.where(rng.random(shape) < 0.1, np.nan, rng.standard_normal(shape))
    weights = {"weights": rng.uniform(0.5, 2, shape), "l1_weights": rng.uniform(0.5, 2, (3, *shape))}
    assert_matches_penalized_solution(name, image, bank, 0.7, positive=positive, boundary=boundary, **weights)


@each_constraint
def test_a_bank_with_channels_has_one_constraint_for_all_channels(name):
    rng = np.random.default_rng(2)
    bank = fs.DenseBank(rng.standard_normal((4, 3, 3, 4)) / 6, multichannel=True)
    assert_matches_penalized_solution(name, rng.standard_normal((20, 21, 3)), bank, 0.5, channel_axis=-1)


@each_constraint
@pytest.mark.parametrize("lam", [0.02, 0.3, 1.0])
def test_the_default_tolerance_gives_a_feasible_and_accurate_result_in_float32(name, lam):
    image = reference.load_photo()
    expected = measure_norms(fs.encode(image, fs.pretrained(), lam, tol=0.003), image)
    result = fs.encode(image, fs.pretrained(), **{name: expected[name]})
    assert result.codes.dtype == np.float32 and result.n_iter < 60
    assert 0.9999 * expected[name] < measure_norms(result, image)[name] <= expected[name]
    assert result.objective == pytest.approx(compute_objective(name, expected), rel=3e-3)


@pytest.mark.parametrize(
    ("name", "peer_class", "limit", "rho"),
    [("max_residual", ConvMinL1InL2Ball, 2.0, 20.0), ("max_l1", ConvBPDNProjL1, 25.0, 2.0)],
)
def test_the_optimum_equals_that_of_sporco(name, peer_class, limit, rho, monkeypatch):
    monkeypatch.setattr("sporco.fft.pyfftw_threads", 1)
    bank = reference.create_random_bank("dense", 4, (5, 5), np.random.default_rng(3))
    image = reference.load_photo(20, 24).astype(float) - 0.3
    options = peer_class.Options({"MaxMainIter": 800, "RelStopTol": 0, "rho": rho, "AutoRho": {"Enabled": False}})
    peer = peer_class(bank.to_sporco(), image, limit, options, dimK=0)
    peer.solve()
    result = fs.encode(image, bank, tol=1e-4, **{name: limit}, **SPORCO_PROBLEM)
    assert result.objective == pytest.approx(peer.getitstat().ObjFun[-1], rel=3e-4)


@each_constraint
def test_each_image_of_a_stack_meets_the_constraint_on_its_own(name):
    images = np.stack(
        [reference.load_photo(40, 48), np.zeros((40, 48), np.float32), 3 * reference.load_photo(40, 48)[::-1]]
    )
    result = fs.encode(images, fs.pretrained(), channel_axis=0, tol=0.01, **{name: 0.8})
    singles = [fs.encode(image, fs.pretrained(), tol=0.01, **{name: 0.8}) for image in images]
    assert result.objective == pytest.approx(sum(single.objective for single in singles), rel=1e-3)
    assert result.channel_lams.shape == (3, 1, 1)
    assert result.channel_lams.ravel()[::2] == pytest.approx([single.lam for single in singles[::2]], rel=0.03)


@each_constraint
@pytest.mark.parametrize("scale", [1e-30, 1e25])
def test_the_result_scales_with_the_image_and_the_limit(name, scale):
    image = reference.load_photo(40, 48)
    expected = fs.encode(image, fs.pretrained(), tol=0.01, **{name: 0.8})
    result = fs.encode(image * np.float32(scale), fs.pretrained(), tol=0.01, **{name: 0.8 * scale})
    degree = 1 if name == "max_residual" else 2
    assert result.objective / scale**degree == pytest.approx(expected.objective, rel=1e-3)
    assert result.lam / scale == pytest.approx(expected.lam, rel=0.03)


@each_constraint
def test_a_warm_start_saves_iterations(name):
    image = reference.load_photo()
    limit = {"max_residual": 1.5, "max_l1": 60.0}[name]
    cold = fs.encode(image, fs.pretrained(), **{name: limit})
    warm = fs.encode(image, fs.pretrained(), init=cold, **{name: limit})
    assert warm.n_iter < cold.n_iter / 2
    assert warm.objective == pytest.approx(cold.objective, rel=2e-3)


@pytest.mark.parametrize("limit", [1e3, 1e300])
def test_a_max_residual_above_the_norm_of_the_image_gives_no_codes(limit):
    result = fs.encode(reference.load_photo(), fs.pretrained(), max_residual=limit)
    assert (result.codes.nnz, result.objective, result.gap) == (0, 0, 0)


def test_a_tiny_max_l1_goes_to_the_best_correlated_atom():
    image = reference.load_photo(40, 48).astype(float) - 0.4
    correlations = fs.pretrained().analyze(image)
    result = fs.encode(image, fs.pretrained(), max_l1=1e-3, lowpass=None, tol=1e-9)
    assert np.abs(result.codes.to_dense()).argmax() == np.abs(correlations).argmax()
    assert result.objective == pytest.approx(np.sum(image**2) / 2 - 1e-3 * np.abs(correlations).max())


def test_a_max_l1_that_allows_an_exact_fit_converges():
    image = reference.load_photo(6, 7)
    result = fs.encode(image, fs.pretrained(), max_l1=100.0)
    assert result.converged and result.objective == 0
    np.testing.assert_allclose(result.reconstruct(), image, atol=1e-5)


def test_an_inactive_max_l1_gives_the_least_squares_fit():
    bank = fs.DenseBank([[1.0, -2.0, 1.0]])
    signal = np.tile([3.0, 1.0], 20)
    result = fs.encode(signal, bank, max_l1=100.0, tol=1e-4, **SPORCO_PROBLEM)
    assert result.objective == pytest.approx(40 * 2**2 / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("filters", "positive", "least_norm"), [([[1.0, -1.0]], False, 2 * 40**0.5), ([[-1.0, -1.0]], True, 200**0.5)]
)
def test_an_infeasible_max_residual_is_refused_with_the_least_norm(filters, positive, least_norm):
    signal = np.tile(np.float32([3, 1]), 20)
    with pytest.raises(ValueError, match=r"max_residual=5 is infeasible") as error:
        fs.encode(signal, fs.DenseBank(filters), max_residual=5, positive=positive, **SPORCO_PROBLEM)
    assert float(re.findall(r"about (\S+)", str(error.value))[0]) == pytest.approx(least_norm, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"max_residual": 4.0},
        {"loss": "absolute", "lam": 3.5},
        {"operator": sparse.eye_array(128 * 128), "shape": (128, 128)},
    ],
)
def test_no_outer_loop_stores_dense_maps(options):
    image = reference.load_photo(128, 128)
    bank = reference.create_random_bank("separable", 256, (5, 5), np.random.default_rng(4), np.float32)
    fs.encode(image, bank, tol=0, max_iter=2, **options)  # loads the kernels
    tracemalloc.start()
    fs.encode(image, bank, tol=0, max_iter=10, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(bank) / 4 * image.nbytes


def test_a_solve_that_stops_before_it_is_feasible_warns_and_has_no_gap():
    with pytest.warns(fs.ConvergenceWarning, match="raise max_iter"):
        result = fs.encode(reference.load_photo(), fs.pretrained(), max_residual=0.1, max_iter=2)
    assert result.gap == np.inf and not result.converged


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_residual": 1.0, "lam": 0.1}, "max_residual does not work with lam"),
        ({"max_residual": 1.0, "max_l1": 1.0}, "max_residual does not work with max_l1"),
        ({"max_l1": 1.0, "solver": "fista"}, 'max_l1 does not work with solver="fista"'),
        ({"max_l1": 1.0, "garrote": 1.0}, "max_l1 does not work with the garrote penalty"),
        ({"max_l1": 1.0, "penalty": fs.penalties.ElasticNet(1)}, "max_l1 does not work with the ElasticNet penalty"),
        ({"max_l1": 1.0, "l1_weights": np.arange(36)}, "max_l1 does not work with l1_weights of zero"),
        ({"max_residual": -1.0}, "max_residual must be finite and positive, not -1"),
        ({"max_l1": np.nan}, "max_l1 must be finite and positive, not nan"),
    ],
)
def test_an_unsupported_pair_or_a_bad_limit_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fs.encode(reference.load_photo(), fs.pretrained(), **options)
