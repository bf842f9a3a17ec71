"""Constraints on the filters and on the codes while learning, and `LearnResult.encode`."""

import pickle

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import fastsep as fs
from fastsep.learning.constraints.taps import TapConstraints
from fastsep.learning.constraints.unit_norm import UnitNormProjection

for_all_methods = pytest.mark.parametrize("method", ["working-set", "online", "apg", "split"])
for_both_kinds = pytest.mark.parametrize("kind", ["separable", "dense"])
PHOTO = reference.load_photo(64, 72)
SUPPORT = np.zeros((4, 6, 6), bool)
SUPPORT[0] = True
SUPPORT[1, 1:5, 1:5] = True
SUPPORT[2, :3, :4] = True
SUPPORT[3, 2, :] = True


def learn_briefly(images=PHOTO, **options):
    return fs.learn(images, **{"n_filters": 4, "size": 6, "lam": 0.1, "tol": 0, "max_iter": 40} | options)


def assert_feasible(filters, zero_mean=False, nonnegative=False, support=True):
    assert_allclose(np.linalg.norm(filters.reshape(len(filters), -1), axis=1), 1, atol=1e-5)
    assert not np.where(support, 0, filters).any()
    assert not nonnegative or filters.min() >= 0
    assert not zero_mean or np.abs(filters.sum(axis=(-2, -1))).max() < 1e-5


@for_all_methods
@for_both_kinds
@pytest.mark.parametrize("constraint", ["zero_mean", "nonnegative"])
def test_every_method_descends_within_the_constraints(method, kind, constraint):
    constraints = {constraint: True, "support": SUPPORT}
    options = {"kind": kind, "lowpass": None if constraint == "nonnegative" else 5, **constraints}
    result = learn_briefly(method=method, **options)
    assert_feasible(result.bank.to_dense(), **constraints)
    initial_objective = learn_briefly(max_iter=0, **options).encode(PHOTO).objective
    assert result.encode(PHOTO).objective < 0.97 * initial_objective


@for_both_kinds
def test_each_channel_has_zero_mean_and_the_support(kind):
    image = np.stack([PHOTO, PHOTO**2])
    bank = fs.learn(image, kind=kind, zero_mean=True, support=SUPPORT, channel_axis=0, multichannel=True).bank
    assert bank.to_dense().shape == (4, 2, 6, 6)
    assert_feasible(bank.to_dense(), zero_mean=True, support=SUPPORT[:, None])


@for_both_kinds
@pytest.mark.parametrize("constraint", ["zero_mean", "nonnegative"])
def test_projection_is_as_near_as_a_general_optimizer_gets(kind, constraint, rng):
    filters = reference.create_random_bank("separable", 4, (6, 6), rng).to_dense() + 0.03 * rng.standard_normal(
        (4, 6, 6)
    )
    if constraint == "nonnegative":
        filters = np.abs(filters) / np.abs(filters).mean(axis=(1, 2), where=SUPPORT, keepdims=True) / 6 - 0.05
    constraints = {constraint: True, "support": SUPPORT}
    projected = UnitNormProjection(kind, None, TapConstraints(**constraints))(filters, None).to_dense()
    assert_feasible(projected, **constraints)
    for taps, support, actual in zip(filters, SUPPORT, projected, strict=True):

        def build_filter(x, support=support):
            return support * (np.outer(x[:6], x[6:]) if kind == "separable" else x.reshape(6, 6))

        start = rng.random((4, 12 if kind == "separable" else 36))
        options = {"constraints": {"type": "eq", "fun": lambda x: build_filter(x).sum()}}
        if constraint == "nonnegative":
            options = {"bounds": optimize.Bounds(0)}
        fits = [
            optimize.minimize(
                lambda x, taps=taps: np.square(build_filter(x) - taps).sum(), x, method="SLSQP", **options
            )
            for x in start
        ]
        nearest = build_filter(min((fit for fit in fits if fit.success), key=lambda fit: fit.fun).x)
        assert np.vdot(actual, taps) > np.vdot(nearest, taps) / np.linalg.norm(nearest) - 2e-3


@for_both_kinds
@pytest.mark.parametrize("constraint", ["zero_mean", "nonnegative"])
@pytest.mark.parametrize("value", [0.0, -0.1])
def test_filters_whose_projection_vanishes_become_feasible(kind, constraint, value):
    constraints = {constraint: True, "support": SUPPORT}
    bank = UnitNormProjection(kind, None, TapConstraints(**constraints))(np.full((4, 6, 6), value), None)
    assert_feasible(bank.to_dense(), **constraints)


@for_all_methods
def test_objective_is_that_of_encode_with_positive_weighted_codes(method):
    options = {"boundary": "wrap", "lowpass": 3, "positive": True, "l1_weights": [0.5, 1, 2, 4]}
    result = learn_briefly(method=method, max_iter=150, **options)
    expected = fs.encode(PHOTO, result.bank, 0.1, tol=0.005, **options)
    assert result.objective == pytest.approx(expected.objective, rel=0.02)
    assert_array_equal(result.encode(PHOTO, tol=0.005).codes.to_dense(), expected.codes.to_dense())
    assert result.encode(PHOTO, lam=0.2, positive=False).codes.values.min() < 0


def test_l1_weights_may_vary_in_space():
    l1_weights = np.where(np.arange(72) < 36, 1, 100) * np.ones((1, 64, 1))
    result = learn_briefly(l1_weights=l1_weights)
    assert result.objective == pytest.approx(result.encode(PHOTO, tol=0.005).objective, rel=0.01)
    assert result.objective > 1.1 * learn_briefly().objective


def test_result_without_coding_options_asks_for_them():
    result = learn_briefly(max_iter=2)
    del vars(result)["coding_options"]  # as in a pickle of 0.3.0
    result = pickle.loads(pickle.dumps(result))
    with pytest.raises(ValueError, match="pass boundary and lowpass"):
        result.encode(PHOTO)
    assert result.encode(PHOTO, boundary="wrap", lowpass=None).lam == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zero_mean": True, "nonnegative": True}, "exclude each other"),
        ({"zero_mean": True, "size": 1}, "at least 2 taps"),
        ({"nonnegative": True, "kind": "chain"}, 'nonnegative does not work with kind="chain"'),
        ({"support": SUPPORT[:3]}, r"support has shape \(3, 6, 6\)"),
        ({"support": SUPPORT * 1.0}, "must be a boolean array"),
        ({"support": SUPPORT & ~SUPPORT[3]}, r"support\[3\] holds no tap"),
        ({"support": SUPPORT & np.tri(6, dtype=bool)}, r"support\[0\] is no box"),
        ({"l1_weights": [1, 2]}, r"l1_weights has shape \(2,\)"),
        ({"l1_weights": np.ones((4, 9, 9))}, "l1_weights"),
        ({"l1_weights": np.ones((4, 64, 72)), "method": "online"}, "varies in space"),
    ],
)
def test_invalid_combination_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        learn_briefly(**options)
