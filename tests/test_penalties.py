"""The added penalties: their optima against SPORCO and SciPy, their gaps, and what they refuse."""

import pickle
import tracemalloc
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import fastsep as fs
from fastsep.penalties import ElasticNet, Garrote, Joint, SmoothMaps
from fastsep.penalties.penalty_sum import read_penalty

BANK = fs.SeparableBank(*(factor[:6].astype(float) for factor in fs.pretrained("separable-8").factors))
COLOR_IMAGE = data.astronaut()[90:122, 200:236] / 255 - 0.5
GREY_IMAGE = COLOR_IMAGE[..., 1]
SPORCO_PROBLEM = {"boundary": "wrap", "lowpass": None}


class Problem(NamedTuple):
    """The objective in plain NumPy, for a stack `(groups, channels, *space)` and maps `(K, *stack.shape)`."""

    stack: np.ndarray
    bank: fs.Bank
    lam: float
    boundary: str = "constant"
    weights: object = 1.0
    l1_weights: object = 1.0
    positive: bool = False
    ridge: float = 0.0
    smoothness: object = 0.0
    joint: float = 0.0

    def encode(self, **options):
        terms = [(ElasticNet, self.ridge), (SmoothMaps, self.smoothness), (Joint, self.joint)]
        penalties = [penalty_class(mu) for penalty_class, mu in terms if np.any(mu)]
        return fs.encode(
            self.stack,
            self.bank,
            self.lam,
            boundary=self.boundary,
            weights=self.weights if np.ndim(self.weights) else None,
            l1_weights=self.l1_weights if np.ndim(self.l1_weights) else None,
            positive=self.positive,
            **{"penalty": penalties, "lowpass": None, "channel_axis": (0, 1), **options},
        )

    def compute_objective(self, maps):
        filters = self.bank.to_dense()
        residual = self.stack.astype(float)
        for index in np.ndindex(self.stack.shape[:2]):
            residual[index] -= reference.synthesize(filters, maps[:, *index], self.boundary)
        objective = np.sum(self.weights * residual**2) / 2 + self.lam * np.sum(self.l1_weights * np.abs(maps))
        objective += self.ridge / 2 * np.sum(maps**2) + self.joint * np.linalg.norm(maps, axis=2).sum()
        for axis in range(3, maps.ndim):
            differences = np.roll(maps, -1, axis) - maps if self.boundary == "wrap" else np.diff(maps, axis=axis)
            objective += np.sum(self.smoothness * np.sum(differences.reshape(len(maps), -1) ** 2, axis=1)) / 2
        return objective


def solve_with_sporco(class_name, image, bank, lam, mu, **options):
    with warnings.catch_warnings(action="ignore"), pytest.MonkeyPatch.context() as patch:
        solver_class = getattr(pytest.importorskip("sporco.admm.cbpdn"), class_name)
        patch.setattr("sporco.fft.pyfftw_threads", 1)  # its threads spin when the cores are shared
        options = solver_class.Options({"MaxMainIter": 400, "RelStopTol": 1e-5, **options})
        solver = solver_class(fs.DenseBank(bank.to_dense()).to_sporco(), image, lam, mu, options, dimK=0)
        solver.solve()
    return solver.itstat[-1].ObjFun


@pytest.mark.parametrize(
    ("penalty", "class_name", "image", "solvers"),
    [
        (ElasticNet(0.3), "ConvElasticNet", GREY_IMAGE, ["working-set", "fista", "admm"]),
        (SmoothMaps(0.3), "ConvBPDNGradReg", GREY_IMAGE, ["working-set", "fista"]),
        (Joint(0.04), "ConvBPDNJoint", COLOR_IMAGE, ["working-set", "fista"]),
    ],
    ids=["ElasticNet", "SmoothMaps", "Joint"],
)
def test_the_optimum_equals_that_of_sporco(penalty, class_name, image, solvers):
    image = image - ndimage.gaussian_filter(image, 2, axes=(0, 1))
    expected = solve_with_sporco(class_name, image, BANK, 0.05, penalty.mu)
    options = {"penalty": penalty, "channel_axis": -1 if image.ndim == 3 else None, **SPORCO_PROBLEM}
    for solver in solvers:
        result = fs.encode(image, BANK, 0.05, solver=solver, tol=1e-3, **options)
        assert result.objective == pytest.approx(expected, rel=1e-4)
    assert fs.encode(image, BANK, 0.05, **options).objective == pytest.approx(expected, rel=2e-3)


def test_a_free_smooth_impulse_filter_gives_the_optimum_of_sporco():
    impulse = np.zeros((1, 8, 8))
    impulse[0, 4, 4] = 1
    bank = fs.DenseBank(np.concatenate([impulse, BANK.to_dense()]))
    is_impulse = np.eye(7)[0]
    weights = {"L1Weight": (1 - is_impulse).reshape(1, 1, 1, 1, -1), "GradWeight": is_impulse}
    expected = solve_with_sporco("ConvBPDNGradReg", GREY_IMAGE, bank, 0.02, 2.0, **weights)
    options = {"penalty": SmoothMaps(2 * is_impulse), "l1_weights": 1 - is_impulse, **SPORCO_PROBLEM}
    result = fs.encode(GREY_IMAGE, bank, 0.02, tol=1e-3, **options)
    assert result.converged
    assert result.objective == pytest.approx(expected, rel=1e-4)
    assert fs.encode(GREY_IMAGE + 100, bank, 0.02, tol=0, max_iter=20, **options).objective < 1.01 * expected


def create_random_problem(seed, shape, size, kind):
    """The bits of `seed` choose the boundary, the weights, the l1 weights and the sign constraint."""
    rng = np.random.default_rng(seed)
    stack = rng.standard_normal((1 + seed % 2, 1 + seed % 3, *shape))
    problem = Problem(stack, reference.create_random_bank(kind, 5, size, rng), 0.5, "wrap" if seed & 1 else "constant")
    if seed & 2:
        problem = problem._replace(weights=rng.uniform(0.5, 2, stack.shape) * (rng.random(stack.shape) > 0.2))
    if seed & 4:
        problem = problem._replace(l1_weights=rng.uniform(0.5, 2, (5, *stack.shape)))
    return problem._replace(positive=bool(seed & 8))


TERMS = {
    "ridge": {"ridge": 0.4},
    "smoothness": {"smoothness": np.array([0.3, 0, 0.1, 1, 0.2])},
    "joint": {"joint": 0.4},
    "all": {"ridge": 0.1, "smoothness": 0.2, "joint": 0.3},
}


def assert_is_certified(problem, result, optimum):
    maps = result.codes.to_dense()
    assert result.converged
    assert not problem.positive or maps.min() >= 0
    assert result.objective == pytest.approx(problem.compute_objective(maps), rel=1e-7)
    assert (1 - result.gap) * result.objective <= optimum * (1 + 1e-9)


@pytest.mark.kernels
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize(
    ("seed", "shape", "size", "kind"),
    [
        (0, (70, 133), (3, 4), "separable"),  # several tiles
        (1, (81, 83), (4, 3), "dense"),
        (4, (40, 70), (8, 8), "dense"),  # by Winograd's algorithm
        (2, (2100,), (9,), "dense"),
        (5, (1300,), (6,), "separable"),
        (7, (9, 14), (5, 5), "mixed"),  # one tile that wraps onto itself
        (8, (31, 5, 41), (2, 3, 2), "separable"),
        (11, (31, 2, 7), (3, 3, 3), "dense"),
        (13, (1, 11), (3, 3), "dense"),
        (14, (17, 1), (4, 2), "separable"),
    ],
)
def test_the_working_set_and_fista_certify_each_other(terms, seed, shape, size, kind):
    problem = create_random_problem(seed, shape, size, kind)._replace(**TERMS[terms])
    tight = problem.encode(tol=1e-6)
    dense = problem.encode(solver="fista", tol=1e-3)
    assert_is_certified(problem, tight, dense.objective)
    assert_is_certified(problem, dense, tight.objective)
    assert_is_certified(problem, problem.encode(), tight.objective)


@pytest.mark.parametrize("seed", [0, 3, 13])
def test_admm_certifies_the_elastic_net(seed):
    problem = create_random_problem(seed, (13, 18), (3, 4), "separable")._replace(ridge=0.4)
    assert_is_certified(problem, problem.encode(solver="admm", tol=1e-3), problem.encode(tol=1e-6).objective)


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("seed", [0, 3, 9])
@pytest.mark.parametrize("solver", ["working-set", "fista"])
def test_the_gap_is_a_bound_with_free_codes(terms, seed, solver):
    problem = create_random_problem(seed, (12, 15), (3, 3), "dense")._replace(**TERMS[terms])
    is_free = np.random.default_rng(seed).random((5, *problem.stack.shape)) < 0.03
    problem = problem._replace(l1_weights=1.0 - is_free)
    optimum = problem.encode(tol=0, max_iter=300).objective
    assert_is_certified(problem, problem.encode(solver=solver, tol=1e-3), optimum)
    early = problem.encode(solver=solver, tol=0, max_iter=2)
    assert (1 - early.gap) * early.objective <= optimum < early.objective


@pytest.mark.parametrize("solver", ["working-set", "fista"])
def test_a_warm_start_keeps_its_objective_and_converges(solver):
    problem = create_random_problem(5, (70, 20), (3, 3), "dense")._replace(**TERMS["all"])
    initial = problem.encode(penalty=None)  # its channels have different supports
    unchanged = problem.encode(init=initial, solver=solver, tol=0, max_iter=0)
    assert unchanged.objective == pytest.approx(problem.compute_objective(initial.codes.to_dense()))
    assert_is_certified(problem, problem.encode(init=initial, solver=solver), problem.encode(tol=1e-6).objective)


@pytest.mark.parametrize("solver", ["working-set", "fista"])
def test_the_penalties_act_on_the_one_set_of_maps_of_a_bank_with_channels(solver, rng):
    filters = rng.standard_normal((4, 3, 3, 3)) / 5
    stack = rng.standard_normal((2, 3, 9, 12))
    l1_weights = np.array([0, 1, 1, 1.0])
    options = {"channel_axis": (0, 1), "lowpass": None, "solver": solver, "tol": 1e-4}
    bank = fs.DenseBank(filters, multichannel=True)
    result = fs.encode(stack, bank, 0.3, penalty=[SmoothMaps(0.2), Joint(0.1)], l1_weights=l1_weights, **options)
    expected = fs.encode(stack, bank, 0.3, penalty=SmoothMaps(0.2), l1_weights=l1_weights + 1 / 3, **options)
    assert result.objective == pytest.approx(expected.objective, rel=2e-4)
    free = fs.encode(stack, bank, 0.3, penalty=SmoothMaps(0.2), l1_weights=l1_weights, **options)
    maps = free.codes.to_dense()
    smoothness = sum(np.sum(np.diff(maps, axis=axis) ** 2) for axis in (2, 3))
    objective = np.sum((free.reconstruct() - stack) ** 2) / 2 + 0.3 * np.abs(maps[1:]).sum() + 0.1 * smoothness
    assert free.objective == pytest.approx(objective)


def test_the_result_does_not_depend_on_the_workers():
    problem = create_random_problem(2, (200, 200), (5, 5), "dense")._replace(**TERMS["all"])
    assert_array_equal(problem.encode(workers=1).codes.to_dense(), problem.encode(workers=4).codes.to_dense())


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_the_penalties_follow_the_units_in_float32(scale):
    def encode_scaled(image, scale):
        penalty = [ElasticNet(0.1), SmoothMaps(0.1), Joint(0.03 * scale)]
        return fs.encode(image, BANK, 0.02 * scale, penalty=penalty, channel_axis=-1, tol=1e-3)

    expected = encode_scaled(COLOR_IMAGE, 1.0)
    result = encode_scaled((COLOR_IMAGE * scale).astype(np.float32), scale)
    assert result.objective / scale**2 == pytest.approx(expected.objective, rel=1e-4)
    assert result.reconstruct().dtype == np.float32


def test_blank_images_and_an_initial_guess_of_zeros_are_solved():
    problem = create_random_problem(5, (9, 12), (3, 3), "dense")._replace(**TERMS["all"])
    blank = problem._replace(stack=0 * problem.stack).encode()
    assert blank.converged
    assert blank.objective == 0
    assert_is_certified(problem, problem.encode(init=blank), problem.encode(tol=1e-6).objective)


def test_a_list_is_the_sum_of_its_terms():
    def compute_objective(penalty):
        return fs.encode(COLOR_IMAGE, BANK, 0.05, penalty=penalty, channel_axis=-1).objective

    halves = [
        ElasticNet(0.25),
        Joint(1 / 64),
        SmoothMaps(0.125),
        SmoothMaps([0.125] * 6),
        Joint(1 / 64),
        ElasticNet(0.25),
    ]
    assert compute_objective(halves) == compute_objective((ElasticNet(0.5), Joint(1 / 32), SmoothMaps(0.25)))
    assert (
        compute_objective([ElasticNet(0), Joint(0), SmoothMaps(0)]) == compute_objective([]) == compute_objective(None)
    )


def test_the_garrote_combines_with_the_elastic_net():
    values = np.linspace(-3, 3, 41)
    options = {"lowpass": None, "tol": 1e-9}
    result = fs.encode(values, fs.DenseBank([[1.0]]), 0.5, penalty=[Garrote(0.5), ElasticNet(0.7)], **options)
    stacked_gain = 1.7**0.5  # the ridge as a second row under the one tap
    expected = fs.encode(values / stacked_gain, fs.DenseBank([[stacked_gain]]), 0.5, garrote=0.5, **options)
    assert_allclose(result.codes.to_dense(), expected.codes.to_dense(), atol=1e-7)


def test_the_working_set_keeps_no_dense_maps():
    image = data.astronaut()[:384, :384].astype(np.float32) / 255
    bank = fs.pretrained()
    options = {"penalty": [ElasticNet(0.1), Joint(0.1)], "channel_axis": -1, "workers": 1}
    fs.encode(image[:32, :32], bank, 0.2, **options)  # compiles
    tracemalloc.start()
    fs.encode(image, bank, 0.2, **options)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(bank) / 2 * image.nbytes


class Ridge:
    def __init__(self, mu):
        self.mu = mu

    def compute_value(self, maps):
        return self.mu / 2 * np.sum(maps**2)

    def apply_prox(self, maps, step):
        maps /= 1 + step * self.mu
        return maps


class NormOfLastAxis(Ridge):
    def compute_value(self, maps):
        return self.mu * np.linalg.norm(maps, axis=-1).sum()

    def apply_prox(self, maps, step):
        norms = np.linalg.norm(maps, axis=-1, keepdims=True)
        return maps * (1 - step * self.mu / np.maximum(norms, step * self.mu))


class Box(Ridge):
    def compute_value(self, maps):
        return 0

    def apply_prox(self, maps, step):
        return maps.clip(-self.mu, self.mu)


@pytest.mark.parametrize("scale", [1.0, 1e-30])
@pytest.mark.parametrize("positive", [False, True])
def test_objects_of_the_user_reach_the_optimum_of_their_built_in_equals(scale, positive):
    def encode_with(*penalty):
        image = COLOR_IMAGE * scale
        return fs.encode(image, BANK, 0.02 * scale, penalty=penalty, channel_axis=-1, positive=positive, tol=0.01)

    result = encode_with(Ridge(0.2), SmoothMaps(0.1), NormOfLastAxis(0.03 * scale))
    expected = encode_with(ElasticNet(0.2), SmoothMaps(0.1), Joint(0.03 * scale))
    assert result.objective == pytest.approx(expected.objective, rel=2e-4, abs=0)
    maps = result.codes.to_dense()
    assert np.count_nonzero(maps) == pytest.approx(np.count_nonzero(expected.codes.to_dense()), rel=0.05)
    assert not positive or maps.min() >= 0


def test_an_object_of_the_user_converges_where_it_outweighs_lam():
    result = fs.encode(COLOR_IMAGE, BANK, 1e-9, penalty=NormOfLastAxis(0.05), channel_axis=-1)
    expected = fs.encode(COLOR_IMAGE, BANK, 1e-9, penalty=Joint(0.05), channel_axis=-1, tol=1e-4)
    assert result.objective == pytest.approx(expected.objective, rel=2e-3)


def test_a_constraint_of_the_user_holds_exactly():
    values = np.linspace(-3, 3, 41)
    result = fs.encode(values, fs.DenseBank([[1.0]]), 0.5, penalty=Box(1.0), lowpass=None, tol=1e-9)
    maps = result.codes.to_dense()[0]
    assert np.abs(maps).max() == 1
    assert_allclose(maps, (values - values.clip(-0.5, 0.5)).clip(-1, 1), atol=1e-8)


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("apply_prox", lambda maps, step: maps[0], r"Ridge.apply_prox has shape \(32, 36\), but .* \(6, 32, 36\)"),
        ("apply_prox", lambda maps, step: maps * np.nan, "Ridge.apply_prox holds NaN"),
        ("apply_prox", lambda maps, step: None, "Ridge.apply_prox must be an array"),
        ("compute_value", np.abs, "Ridge.compute_value must be one finite number"),
        ("compute_value", lambda maps: np.inf, "for a constraint, return 0"),
    ],
)
def test_a_wrong_result_of_the_users_object_is_named(method, function, message):
    penalty = Ridge(1.0)
    setattr(penalty, method, function)
    with pytest.raises((TypeError, ValueError), match=message):
        fs.encode(GREY_IMAGE, BANK, penalty=penalty)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": Joint(1), "solver": "admm"}, 'Joint penalty does not work with solver="admm"; use .*working-set'),
        ({"penalty": SmoothMaps(1), "rho": 2}, "no solver takes the SmoothMaps penalty together with rho"),
        ({"penalty": Ridge(1), "solver": "working-set"}, 'Ridge penalty does not work .* use solver="fista"'),
        ({"penalty": Joint(1), "garrote": 0.5}, "the garrote penalty together with the Joint penalty"),
        ({"penalty": [Garrote(1), fs.penalties.L1()]}, "each replace the l1 term"),
        ({"penalty": SmoothMaps([1, 2])}, "has 2 values, but the bank has 6 filters"),
        ({"penalty": [ElasticNet(1), "l2"]}, "not 'l2'"),
        ({"penalty": Ridge}, "penalty must be an object"),
    ],
)
def test_an_unsupported_combination_is_refused_by_name(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fs.encode(GREY_IMAGE, BANK, **options)


def test_another_back_end_is_refused_by_name():
    with pytest.raises(ValueError, match='ElasticNet penalty does not work with device="cuda"'):
        read_penalty(ElasticNet(1)).check_problem(6, "cuda")


@pytest.mark.parametrize("penalty_class", [ElasticNet, Joint, SmoothMaps])
def test_mu_is_validated_and_a_penalty_is_a_value(penalty_class):
    for mu in -1, np.nan, np.inf, "1", np.ones((2, 2)):
        with pytest.raises((TypeError, ValueError), match="mu"):
            penalty_class(mu)
    assert pickle.loads(pickle.dumps(penalty_class(np.float32(2)))) == penalty_class(2)
