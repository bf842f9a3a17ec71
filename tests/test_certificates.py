"""A reported gap is a bound, at any scale and with any l1 weights."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import optimize

import fastsep as fs

IMAGE = reference.load_photo(40, 48)
BANK = fs.SeparableBank(*(factor[:8] for factor in fs.pretrained("separable-8").factors))
each_solver = pytest.mark.parametrize("solver", ["working-set", "fista", "admm"])


@pytest.fixture(scope="module")
def optimum():
    return fs.encode(IMAGE.astype(float), BANK, 0.05, tol=1e-6)


def assert_is_certified(result, optimum, objective_scale=1.0):
    assert result.converged
    objective = result.objective / objective_scale
    assert optimum.objective * (1 - 1e-5) <= objective
    assert (1 - result.gap) * objective <= optimum.objective * (1 + 1e-5)


@each_solver
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 1e-30), ("f4", 1e-12), ("f4", 1e30), ("f8", 1e-120), ("f8", 1e120)]
)
def test_the_gap_is_a_bound_at_any_scale_of_the_image(solver, dtype, scale, optimum):
    result = fs.encode((IMAGE.astype(float) * scale).astype(dtype), BANK, 0.05 * scale, solver=solver, tol=0.01)
    assert_is_certified(result, optimum, scale**2)
    assert result.history.objective[-1] == result.objective
    assert result.reconstruct().dtype == dtype
    assert_allclose(result.reconstruct().astype(float) / scale, optimum.reconstruct(), atol=0.01)


@pytest.mark.parametrize("scale", [1e-300, 1e-170])
def test_codes_are_right_where_the_objective_underflows(scale, optimum):
    result = fs.encode(IMAGE.astype(float) * scale, BANK, 0.05 * scale, tol=1e-3)
    assert_allclose(result.reconstruct() / scale, optimum.reconstruct(), atol=3e-3)
    assert fs.encode(IMAGE.astype(float) * scale, BANK).lam / scale == pytest.approx(
        fs.encode(IMAGE, BANK).lam, rel=1e-4
    )


@each_solver
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_gap_is_a_bound_at_any_scale_of_the_filters_and_weights(solver, scale, optimum):
    options = {"solver": solver, "tol": 0.01}
    scaled_bank = fs.DenseBank(BANK.to_dense() * np.float32(scale))
    assert_is_certified(fs.encode(IMAGE, scaled_bank, 0.05 * scale, **options), optimum)
    assert_is_certified(fs.encode(IMAGE, BANK, 0.05 * scale, weights=scale, **options), optimum, scale)
    assert_is_certified(fs.encode(IMAGE, BANK, 0.05 / scale, l1_weights=scale, **options), optimum)


def test_a_warm_start_follows_the_scale(optimum):
    image = IMAGE * np.float32(1e-20)
    first = fs.encode(image, BANK, 0.05e-20)
    assert fs.encode(image, BANK, 0.05e-20, init=first, tol=0, max_iter=0).objective == pytest.approx(
        first.objective, rel=1e-4, abs=0
    )


@each_solver
def test_a_faint_channel_is_certified_beside_a_strong_one(solver, optimum):
    result = fs.encode(np.stack([IMAGE, IMAGE * np.float32(1e-25)]), BANK, solver=solver, channel_axis=0, tol=0.01)
    strong, faint = result.reconstruct()
    assert_allclose(faint * 1e25, strong, atol=0.01)


@each_solver
def test_a_huge_lam_gives_no_codes(solver):
    result = fs.encode(IMAGE, BANK, 1e60, solver=solver)
    assert (result.codes.nnz, result.converged) == (0, True)
    assert result.objective == pytest.approx(np.square(IMAGE - result.low).sum() / 2, rel=1e-5)


def test_an_objective_that_overflows_is_refused():
    with pytest.raises(ValueError, match="too large"):
        fs.encode(IMAGE.astype(float) * 1e200, BANK)
    with pytest.raises(ValueError, match="overflows"):
        fs.encode(IMAGE.astype(float), BANK, 0.05, init=np.full((len(BANK), *IMAGE.shape), 1e200))


def solve_by_bounded_descent(signal, filters, lam, l1_weights, weights, positive):
    """The optimum, with the codes split into their positive and negative parts."""
    matrix = np.stack(
        [reference.synthesize(filters, unit.reshape(len(filters), -1), "constant") for unit in np.eye(l1_weights.size)],
        1,
    )
    matrix = matrix if positive else np.hstack([matrix, -matrix])
    costs = np.resize(lam * l1_weights.ravel(), matrix.shape[1])

    def compute_objective_and_gradient(codes):
        residual = matrix @ codes - signal
        return np.sum(weights * residual**2) / 2 + costs @ codes, matrix.T @ (weights * residual) + costs

    options = {"ftol": 0, "gtol": 1e-10, "maxiter": 20000, "maxfun": 50000}
    bounds = optimize.Bounds(0, np.inf)
    return optimize.minimize(
        compute_objective_and_gradient, np.zeros(len(costs)), jac=True, bounds=bounds, options=options
    ).fun


@each_solver
@pytest.mark.parametrize("positive", [False, True])
def test_a_few_free_codes_are_certified(solver, positive, rng):
    signal = rng.standard_normal(60)
    bank = reference.create_random_bank("dense", 3, (5,), rng)
    l1_weights = np.ones((3, 60))
    l1_weights[0, ::6] = l1_weights[2, 3::15] = 0
    weights = rng.choice([0, 0.5, 2], 60, p=[0.1, 0.45, 0.45])
    options = {"l1_weights": l1_weights, "weights": weights, "positive": positive}
    result = fs.encode(signal, bank, 0.5, solver=solver, lowpass=None, tol=1e-3, max_iter=5000, **options)
    expected = solve_by_bounded_descent(signal, bank.to_dense(), 0.5, **options)
    assert result.converged
    assert result.objective == pytest.approx(expected, rel=1e-3)
    assert (result.history.objective * (1 - result.history.gap) <= expected * (1 + 1e-9)).all()


@each_solver
def test_a_free_smooth_filter_gets_no_false_certificate(solver):
    """Its map can fit the signal exactly, but only with large codes, which descent approaches slowly."""
    signal = IMAGE[0].astype(float)
    taps = np.exp(-(np.arange(-4, 5) ** 2) / 4)
    bank = fs.DenseBank([taps / np.linalg.norm(taps), np.eye(9)[4]])
    with pytest.warns(fs.ConvergenceWarning):
        result = fs.encode(signal, bank, 0.1, solver=solver, l1_weights=[0, 1], lowpass=None, max_iter=40)
    assert result.gap == pytest.approx(1)
