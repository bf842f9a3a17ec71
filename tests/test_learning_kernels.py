"""The compiled parts of the filter updates, against explicit matrices and finite differences."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs
from fastsep.backends import get_backend
from fastsep.backends.cpu.linalg.normal_equations import complete_hermitian, solve_conjugate_gradients
from fastsep.backends.cpu.runtime.parallel import copy_array
from fastsep.backends.protocol import FilterGradient, SparseCodes, WeightedImages
from fastsep.learning.constraints.unit_norm import UnitNormProjection
from fastsep.learning.methods.iterate import FilterIterate, project_iterate
from fastsep.learning.methods.momentum import MomentumUpdate
from fastsep.learning.methods.split import compute_line_grams
from fastsep.penalties.regularizer import Regularizer

pytestmark = pytest.mark.kernels


def draw_sparse_maps(shape, rng):
    return rng.standard_normal(shape) * (rng.random(shape) < 0.2)


def to_sparse_codes(maps_by_image):
    flat_maps = np.hstack([maps.reshape(len(maps), -1) for maps in maps_by_image])
    filters, positions = np.divmod(np.flatnonzero(flat_maps), flat_maps.shape[1])
    return SparseCodes(filters.astype(np.int32), positions, flat_maps[filters, positions])


def create_working_set(bank, images, weights, boundary, maps_by_image):
    operator = bank.get_operator(np.dtype(float))
    working_set = get_backend().create_working_set(operator, WeightedImages(images, weights), boundary, Regularizer(1))
    working_set.set_codes(to_sparse_codes(maps_by_image))
    return working_set


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize("size", [(21,), (3, 18), (2, 3, 4)])
def test_filter_gradient_equals_finite_differences(boundary, size, rng):
    bank = reference.create_random_bank("dense", 3, size, rng)
    images = [rng.standard_normal(shape[-len(size) :]) for shape in [(5, 90, 100), (2, 2, 7)]]
    weights = [rng.random(image.shape) for image in images]
    maps_by_image = [draw_sparse_maps((3, *image.shape), rng) for image in images]
    working_set = create_working_set(bank, images, weights, boundary, maps_by_image)
    working_set.recompute_residual()
    gradient = working_set.compute_filter_gradient()

    def compute_data_term(filters):
        return sum(
            np.sum(image_weights * (image - reference.synthesize(filters, maps, boundary)) ** 2) / 2
            for image, maps, image_weights in zip(images, maps_by_image, weights, strict=True)
        )

    filters = bank.to_dense()
    direction = rng.standard_normal(filters.shape)
    expected = (compute_data_term(filters - direction) - compute_data_term(filters + direction)) / 2
    assert np.sum(gradient.negative_gradient * direction) == pytest.approx(expected, rel=1e-9)
    assert_allclose(gradient.map_energies, sum(np.square(maps).reshape(3, -1).sum(axis=1) for maps in maps_by_image))


@pytest.mark.parametrize("kind", ["separable", "dense"])
@pytest.mark.parametrize(
    ("shape", "channel_count"), [((19,), None), ((5, 18), None), ((1, 7), None), ((3, 9), 3), ((2, 3, 4, 5), 2)]
)
def test_compiled_projection_equals_that_in_numpy(kind, shape, channel_count, rng):
    project = UnitNormProjection(kind, channel_count)
    previous, nearby = rng.standard_normal((2, 3, *shape), np.float32)
    bank = project(previous, None)
    filters = bank.to_dense() + nearby / 20
    expected = project(filters, bank).to_dense()
    expected[2] = bank.to_dense()[2]
    filters[2] = 0  # it has no nearest filter, and keeps its taps
    iterate = project_iterate(project, filters, FilterIterate.from_bank(bank))
    assert_allclose(iterate.taps, expected, atol=1e-6)
    assert (iterate.bank.kind, iterate.bank.n_channels) == (kind, channel_count)
    assert_array_equal(iterate.bank.to_dense(), iterate.taps)  # a resumed run starts from the bank


def test_momentum_step_divides_by_the_larger_of_the_batch_and_mean_energies(rng):
    project = UnitNormProjection("dense")
    bank = project(rng.standard_normal((3, 11), np.float32), None)
    update = MomentumUpdate(bank, project, 2)
    update.batch_energies[0] = [2, 14, 0]
    velocity, gradient = rng.standard_normal((2, 3, 11)) / 10
    update.previous_filters -= velocity
    update.update_filters(1, FilterGradient(gradient, np.array([3.0, 1.0, 0.0])), max_weight=2.0)
    expected = bank.to_dense() + 0.4 * gradient * [[1 / 6], [1 / 8], [0]] + 0.88 * velocity
    assert_allclose(update.iterate.taps, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-6)


def test_copy_in_chunks_covers_the_remainder():
    source = np.arange(300_001, dtype=np.float32)
    target = np.zeros(len(source) + 1, np.float32)
    copy_array(source, target[:-1])
    assert_array_equal(target, [*source, 0])


def test_codes_follow_a_shifted_filter(rng):
    filters = np.pad(rng.random((3, 2, 2)), ((0, 0), (1, 1), (1, 1)))
    bank = fs.DenseBank(filters)
    maps = np.zeros((3, 100, 100))
    maps[0, 10, 63] = 1
    maps[1, 70, 5] = 2
    expected = bank.synthesize(maps)
    maps[1, 64, 9] = 3  # its shift leaves its tile
    maps[2, 3, 3] = 4  # its filter is dropped
    working_set = create_working_set(bank, [expected], None, "constant", [maps])
    shifts = np.array([[0, 1], [1, -1], [0, 0]])
    working_set.shift_codes(np.array([False, False, True]), shifts)
    shifted_bank = fs.DenseBank([np.roll(taps, shift, (0, 1)) for taps, shift in zip(filters, shifts, strict=True)])
    assert_allclose(shifted_bank.synthesize(fs.Codes(maps.shape, *working_set.get_codes())), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_equation_3_17_equals_a_dense_direct_solve(axis, rng):
    images = rng.standard_normal((5, 9, 12))
    maps_by_image = draw_sparse_maps((5, 3, 9, 12), rng)
    factors = [rng.standard_normal((3, 3)), rng.standard_normal((3, 4))]
    length = images.shape[1 + axis]
    anchor = rng.standard_normal((3, length))
    rho = 0.7

    codes = [to_sparse_codes([maps]) for maps in maps_by_image]
    grams = complete_hermitian(compute_line_grams(codes, list(images), factors, axis), images.dtype)
    spectra = np.zeros((len(grams), 3), complex)
    right_sides = grams[:, :-1, -1] + rho * np.fft.rfft(anchor).T
    solve_conjugate_gradients(grams[:, :-1, :-1], rho, right_sides, spectra, 1e-12, is_gram=True)

    # Column (k, shift) of the explicit matrix is map k, convolved with the other factor and shifted along the axis.
    columns = []
    for filter_index, other_factor in enumerate(factors[1 - axis]):
        kernel = np.expand_dims(other_factor, axis)
        filtered = np.stack([reference.convolve(maps[filter_index], kernel, "wrap") for maps in maps_by_image])
        columns += [np.roll(filtered, shift, 1 + axis).ravel() for shift in range(length)]
    matrix = np.transpose(columns)
    expected = np.linalg.solve(
        matrix.T @ matrix + rho * np.eye(3 * length), matrix.T @ images.ravel() + rho * anchor.ravel()
    )
    assert_allclose(np.fft.irfft(spectra.T, length).ravel(), expected, atol=1e-9)


@pytest.mark.parametrize(("row_count", "width"), [(1, 1), (5, 17), (20, 36)])
def test_conjugate_gradients_on_rows_equal_a_direct_solve(row_count, width, rng):
    systems = rng.standard_normal((70, row_count, width, 2)).view(complex)[..., 0]
    right_sides, solutions = rng.standard_normal((2, 70, width, 2)).view(complex)[..., 0].copy()
    solve_conjugate_gradients(systems, 2.0, right_sides, solutions, 1e-12, is_gram=False)
    expected = np.linalg.solve(systems.conj().swapaxes(1, 2) @ systems + 2 * np.eye(width), right_sides[..., None])
    assert_allclose(solutions, expected[..., 0], atol=1e-9)
