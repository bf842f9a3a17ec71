"""The back-end protocol, held to references on every back end. Without `--gpu`, CUDA kernels run in the simulator."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

from fastsep.backends import get_backend
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.protocol import Combination, DenseMaps, ProximalStep, SparseCodes, WeightedImages
from fastsep.penalties import L1, Garrote
from fastsep.penalties.regularizer import Regularizer


@pytest.fixture
def backend(device):
    return get_backend(device)


def large_case(*values):
    """A case that is too slow for the simulator."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def assert_close(backend, actual, expected, dtype=np.float32):
    tolerance = 100 * np.finfo(dtype).eps * max(np.abs(expected).max(), 1)
    assert_allclose(backend.to_host(actual), expected, rtol=0, atol=tolerance)


def draw_maps(rng, shape, dtype, density=0.12):
    return ((rng.random(shape) < density) * rng.standard_normal(shape)).astype(dtype)


def create_codes(backend, image_maps, rng):
    """The non-zeros of each image's `(K, *shape)` maps, in a random order."""
    maps = np.hstack([maps.reshape(len(maps), -1) for maps in image_maps])
    filters, positions = rng.permutation(np.argwhere(maps)).T
    arrays = filters.astype(np.int32), positions.copy(), maps[filters, positions]
    return SparseCodes(*map(backend.array_namespace.asarray, arrays))


FILTERING_CASES = [
    ("separable", (3, 4), (2, 5, 8), "reflect", np.float32),
    ("dense", (4, 3), (1, 18, 7), "constant", np.float64),
    ("separable", (5,), (2, 13), "mirror", np.float32),
    ("mixed", (2, 3, 2), (2, 3, 4, 5), "wrap", np.float32),
    ("dense", (18, 2), (1, 4, 3), "nearest", np.float32),
    large_case("separable", (12, 12), (2, 203, 260), "reflect", np.float32),
    large_case("separable", (12, 12), (3, 131, 77), "wrap", np.float32),
    large_case("separable", (32, 31), (1, 150, 300), "mirror", np.float32),
    large_case("separable", (17, 17), (2, 5, 3), "wrap", np.float64),
    large_case("separable", (1, 1), (1, 1, 1), "constant", np.float32),
    large_case("dense", (17, 16), (1, 97, 140), "constant", np.float32),
    large_case("chain", (9, 9), (1, 70, 64), "nearest", np.float32),
    large_case("dense", (100,), (3, 1001), "constant", np.float32),
]


@pytest.mark.parametrize(("kind", "size", "stack_shape", "mode", "dtype"), FILTERING_CASES)
def test_convolution_matches_the_reference(backend, rng, kind, size, stack_shape, mode, dtype):
    xp = backend.array_namespace
    bank = reference.create_random_bank(kind, 5, size, rng, dtype)
    stack = rng.standard_normal(stack_shape).astype(dtype)
    maps = xp.full((len(bank), *stack_shape), np.nan, dtype)
    bank.get_operator(np.dtype(dtype), backend).correlate_images(xp.asarray(stack), mode, maps, flip_filters=True)
    expected = [[reference.convolve(image, taps, mode) for image in stack] for taps in bank.to_dense()]
    assert_close(backend, maps, expected, dtype)


@pytest.mark.parametrize(("kind", "size", "stack_shape", "mode", "dtype"), FILTERING_CASES)
def test_dense_and_sparse_synthesis_match_the_reference(backend, rng, kind, size, stack_shape, mode, dtype):
    boundary = "constant" if mode in ("constant", "nearest") else "wrap"
    bank = reference.create_random_bank(kind, 3, size, rng, dtype)
    operator = bank.get_operator(np.dtype(dtype), backend)
    maps = draw_maps(rng, (len(bank), *stack_shape), dtype, density=0.3)
    expected = [reference.synthesize(bank.to_dense(), image_maps, boundary) for image_maps in maps.swapaxes(0, 1)]
    assert_close(backend, operator.synthesize_maps(backend.array_namespace.asarray(maps), boundary), expected, dtype)
    codes = create_codes(backend, [maps], rng)
    assert_close(backend, operator.synthesize_codes(codes, stack_shape, boundary), expected, dtype)


@pytest.mark.parametrize(("penalty", "positive", "is_weighted"), [(L1(), False, False), (Garrote(0.5), True, True)])
def test_proximal_step_matches_the_penalty(backend, rng, penalty, positive, is_weighted):
    xp = backend.array_namespace
    dtype = np.dtype(np.float32)
    bank = reference.create_random_bank("separable", 2, (3, 4), rng, dtype)
    image = rng.standard_normal((6, 8), dtype)
    current, auxiliary = rng.standard_normal((2, 2, 6, 8), dtype)
    support = (5, 7) if is_weighted else (6, 8)
    box = (slice(None), *map(slice, support))
    l1_weights = rng.uniform(0.5, 2, (2, 1, 1, 7)) if is_weighted else None
    maps = DenseMaps(*(backend.allocate_maps(current.shape, dtype) for _ in range(3)))
    maps.current[...] = xp.asarray(current)
    maps.auxiliary[...] = xp.asarray(auxiliary)
    step = ProximalStep(Combination(1.5, -0.5, 0.7), Combination(1.0, 0.3, 0.1), 0.7, 2.0, stores_argument=True)
    regularizer = Regularizer(0.6, penalty, backend.to_device(l1_weights) if is_weighted else None, positive)
    operator = bank.get_operator(dtype, backend)
    statistics = operator.apply_proximal_step(xp.asarray(image), "constant", maps, step, regularizer, support)

    operands = np.stack([current, auxiliary, reference.analyze(bank.to_dense(), image, "constant")], axis=-1)
    argument = operands @ step.argument
    target = operands @ step.reference
    weights = l1_weights[:, 0] if is_weighted else 1.0
    parameters = penalty.get_parameters(np.dtype(float))
    get_magnitude = (lambda values: values.clip(0)) if positive else np.abs
    output = np.zeros(current.shape)
    magnitudes = np.vectorize(parameters.apply_prox)(get_magnitude(argument[box]), 0.6 * weights, 0.7)
    output[box] = np.copysign(magnitudes, argument[box])
    assert_close(backend, maps.output, output)
    assert_close(backend, maps.auxiliary, argument)
    sums = [np.square(output - other).sum() for other in (target, current, argument, output - target, 0)]
    penalty_value = np.vectorize(parameters.compute_value)(magnitudes, 0.6 * weights).sum()
    peak = 2 * (get_magnitude(operands[..., 2][box]) / weights).max()
    assert_allclose(statistics, [*sums, penalty_value, peak, np.abs(output - target).max()], rtol=1e-5)


class WorkingSetCase:
    """A working set with random codes, and the reference for its state."""

    def __init__(self, backend, rng, kind, size, shapes, boundary, dtype, options):
        xp = backend.array_namespace
        self.backend = backend
        self.boundary = boundary
        self.dtype = np.dtype(dtype)
        self.bank = reference.create_random_bank(kind, 50 if "many filters" in options else 3, size, rng, dtype)
        self.filters = self.bank.to_dense()
        self.images = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        self.weights = [np.ones(shape) for shape in shapes]
        device_weights = None
        if "weights" in options:
            self.weights = [rng.uniform(-0.5, 2, shape).clip(0).astype(dtype) for shape in shapes]
            device_weights = [xp.asarray(weights) for weights in self.weights]
        self.l1_weights = np.ones((1, len(shapes), *(1,) * len(size)))
        if "l1_weights" in options:
            self.l1_weights = rng.uniform(0.5, 2, (len(self.bank), len(shapes), *shapes[0])).astype(dtype)
        self.positive = "positive" in options
        self.lam = 0.8
        regularizer = Regularizer(
            self.lam, L1(), xp.asarray(self.l1_weights) if "l1_weights" in options else None, self.positive
        )
        data = WeightedImages([xp.asarray(image) for image in self.images], device_weights)
        operator = self.bank.get_operator(self.dtype, backend)
        self.working_set = backend.create_working_set(operator, data, boundary, regularizer)
        self.maps = [draw_maps(rng, (len(self.bank), *shape), dtype) for shape in shapes]
        self.maps[0][(slice(None), *(1,) * len(size))] = 1  # every filter has a code
        if self.positive:
            self.maps = [np.abs(maps) for maps in self.maps]
        self.working_set.set_codes(create_codes(backend, self.maps, rng))
        self.working_set.recompute_residual()

    def get_maps(self):
        filters, positions, values = map(self.backend.to_host, self.working_set.get_codes())
        ends = np.cumsum([image.size for image in self.images])
        maps = np.zeros((len(self.bank), ends[-1]))
        maps[filters, positions] = values
        assert np.count_nonzero(maps) == len(values), "a code is zero, or occurs twice"
        parts = np.split(maps, ends[:-1], axis=1)
        return [part.reshape(-1, *image.shape) for part, image in zip(parts, self.images, strict=True)]

    def compute_residuals(self):
        parts = zip(self.images, self.get_maps(), strict=True)
        return [image - reference.synthesize(self.filters, maps, self.boundary) for image, maps in parts]

    def compute_statistics(self):
        rows = []
        for index, (residual, maps) in enumerate(zip(self.compute_residuals(), self.get_maps(), strict=True)):
            weighted = self.weights[index] * residual
            correlations = reference.analyze(self.filters, weighted, self.boundary) / self.l1_weights[:, index]
            peak = (correlations if self.positive else np.abs(correlations)).max(initial=0)
            penalty_value = self.lam * np.sum(self.l1_weights[:, index] * np.abs(maps))
            rows.append([np.sum(weighted * residual), np.sum(weighted * self.images[index]), penalty_value, peak])
        return np.array(rows)

    def assert_residuals_match(self):
        parts = zip(self.working_set.get_residuals(), self.compute_residuals(), self.weights, strict=True)
        for actual, residual, weights in parts:
            assert_close(self.backend, actual, weights * residual, self.dtype)

    def assert_statistics_match(self):
        names = ["squared_residual", "residual_dot_target", "penalty_value", "peak_correlation"]
        actual = self.working_set.get_statistics()[names].tolist()
        assert_allclose(actual, self.compute_statistics(), rtol=300 * np.finfo(self.dtype).eps)


@pytest.fixture(
    params=[
        ("separable", (3, 4), [(7, 19)], "constant", np.float32, ()),
        ("dense", (4, 3), [(6, 5), (4, 3)], "wrap", np.float32, ("weights",)),
        ("separable", (5,), [(21,), (21,)], "wrap", np.float64, ("l1_weights", "positive")),
        large_case(("separable", (12, 12), [(203, 131), (13, 37), (64, 300)], "constant", np.float32, ())),
        large_case(("separable", (12, 12), [(203, 131), (12, 12), (28, 47)], "wrap", np.float32, ("many filters",))),
        large_case(("separable", (17, 17), [(100, 70), (3, 2)], "constant", np.float32, ("positive",))),
        large_case(("dense", (17, 17), [(64, 49)], "wrap", np.float64, ("weights",))),
        large_case(("separable", (7, 15), [(45, 77)] * 2, "constant", np.float32, ("weights", "l1_weights"))),
        large_case(("mixed", (1, 2), [(50, 33)], "wrap", np.float32, ())),
    ],
    ids=lambda case: f"{case[0]}-{'x'.join(map(str, case[1]))}-{case[3]}",
)
def case(request, backend, rng):
    return WorkingSetCase(backend, rng, *request.param)


def test_codes_round_trip_and_give_the_residual_and_statistics(case):
    for actual, expected in zip(case.get_maps(), case.maps, strict=True):
        assert_array_equal(actual, expected)
    case.working_set.scan_residual(create_schedule(len(case.images), case.lam, SweepSettings(1, 1.0)))
    case.assert_residuals_match()
    case.assert_statistics_match()
    statistics = case.working_set.get_statistics()
    assert statistics["pixel_count"].tolist() == [image.size for image in case.images]
    assert statistics["listed_count"].sum() > sum(map(np.count_nonzero, case.maps))


def test_sweeps_reduce_the_objective_and_keep_the_residual_consistent(case):
    schedule = create_schedule(len(case.images), case.lam, SweepSettings(2, 1.2, momentum=0.3))
    schedule["sweep_count"][0] = 2
    objectives = [(case.compute_statistics() @ [0.5, 0, 1, 0]).sum()]
    for is_correction in False, False, True:
        case.working_set.scan_residual(schedule)
        schedule["is_correction"] = is_correction
        schedule["momentum"] *= not is_correction
        case.working_set.sweep_codes(schedule)
        objectives.append((case.compute_statistics() @ [0.5, 0, 1, 0]).sum())
    assert objectives[2] < objectives[1] < objectives[0]
    case.working_set.scan_residual(schedule)
    case.assert_residuals_match()
    case.assert_statistics_match()
    assert not case.positive or all((maps >= 0).all() for maps in case.get_maps())


def test_batches_sum_to_the_filter_gradient(case):
    expected = np.zeros(case.filters.shape)
    for residual, weights, maps in zip(case.compute_residuals(), case.weights, case.maps, strict=True):
        padded = np.pad(weights * residual, [(taps // 2, (taps - 1) // 2) for taps in case.bank.size], case.boundary)
        expected += np.tensordot(maps, np.lib.stride_tricks.sliding_window_view(padded, case.bank.size), residual.ndim)
    batches = case.working_set.partition_tiles(2, range(len(case.images)))
    gradients = [case.working_set.compute_filter_gradient(batch) for batch in batches]
    assert_close(case.backend, sum(gradient.negative_gradient for gradient in gradients), expected, case.dtype)
    energies = sum(np.square(maps, dtype=float).reshape(len(maps), -1).sum(axis=1) for maps in case.maps)
    assert_allclose(sum(gradient.map_energies for gradient in gradients), energies, rtol=1e-5)


def test_residual_follows_a_change_of_the_filters(case, rng):
    change = rng.standard_normal(case.filters.shape).astype(case.dtype) / 10
    for batch in case.working_set.partition_tiles(2, range(len(case.images))):
        case.working_set.update_residual(change, batch)
    case.filters = case.filters + change
    case.assert_residuals_match()


def test_shifted_codes_move_or_are_dropped(case):
    shifts = np.zeros((len(case.bank), case.bank.ndim), np.int64)
    shifts[1, -1] = 1
    case.working_set.shift_codes(np.arange(len(case.bank)) == 0, shifts)
    moved_count = 0
    for actual, previous in zip(case.get_maps(), case.maps, strict=True):
        assert not actual[0].any()
        is_kept = actual[1] != 0
        assert_array_equal(actual[1][is_kept], np.roll(previous[1], -1, axis=-1)[is_kept])
        assert_array_equal(actual[2:], previous[2:])
        moved_count += is_kept.sum()
    assert moved_count > 0  # a code at the edge of its tile may be dropped
