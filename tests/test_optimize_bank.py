"""`optimize_bank`: its guarantees, and the forms that the cost model must choose."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import fastsep as fs
from fastsep.approximation.trimming import WindowTable, trim_filters
from fastsep.banks.mixed_sizes import view_window
from fastsep.experiments.filter_banks import (
    create_airy_psf,
    create_gabor_filters,
    create_gaussian_derivatives,
    create_leung_malik_filters,
)


def check_optimized_bank(bank, optimized, tol):
    filters = bank.to_dense().reshape(len(bank), -1).astype(complex)
    assert (optimized.size, optimized.n_channels, optimized.dtype) == (bank.size, bank.n_channels, bank.dtype)
    residuals = optimized.to_dense().reshape(len(bank), -1) - filters
    assert (np.linalg.norm(residuals, axis=1) <= tol * np.linalg.norm(filters, axis=1)).all()
    assert (np.abs(residuals.sum(axis=1)) <= 1e-5 * np.abs(filters).sum(axis=1)).all()


def estimate_speedup(bank, optimized):
    shape = [(1 << 18,), (1024, 1024), (128, 128, 128)][bank.ndim - 1]
    return bank.estimate_seconds(shape) / optimized.estimate_seconds(shape)


@pytest.mark.parametrize(
    "filters",
    [
        create_leung_malik_filters()[[0, 1, 2, 3, 18, 19, 36, 37, 44, 45]],
        create_gabor_filters()[10:],
        create_airy_psf()[None],
        create_gaussian_derivatives((1, 2), ndim=3),
        create_gaussian_derivatives((1, 8), ndim=1),
    ],
    ids=["Leung-Malik", "complex Gabor", "Airy", "volume", "signal"],
)
def test_a_classical_bank_becomes_faster_within_the_tolerance(filters):
    bank = fs.DenseBank(filters)
    optimized = fs.optimize_bank(bank, tol=0.02)
    check_optimized_bank(bank, optimized, 0.02)
    assert estimate_speedup(bank, optimized) > 1.15


@pytest.mark.parametrize("size", [(31, 31), (30, 27)], ids=str)
def test_trimmed_filters_convolve_with_their_origin_and_valid_region(size, rng, tmp_path):
    filters = np.zeros((3, *size))
    filters[0, 14:17, 12:15] = rng.random((3, 3))
    filters[2, 12:17, 13:17] = 1e-9
    fs.optimize_bank(fs.DenseBank(filters), tol=0).save(tmp_path / "bank.npz")
    optimized = fs.load(tmp_path / "bank.npz")
    assert np.max(optimized.sizes) <= 7
    image = rng.standard_normal((40, 50))
    for mode in "reflect", "valid":
        for name in "convolve", "correlate":
            expected = getattr(fs.DenseBank(filters), name)(image, mode, method="direct")
            assert_allclose(getattr(optimized, name)(image, mode), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_tolerance_of_zero_finds_separable_filters(dtype, rng):
    factors = rng.standard_normal((3, 8, 9))
    bank = fs.DenseBank(fs.SeparableBank(*factors).to_dense().astype(dtype))
    optimized = fs.optimize_bank(bank, tol=0)
    assert repr(optimized).startswith("SeparableBank(8 filters of 9x9")
    check_optimized_bank(bank, optimized, 1e-6 if dtype == np.float32 else 1e-12)


def test_a_tolerance_of_zero_finds_a_shared_basis(rng):
    basis = reference.create_random_bank("separable", 4, (15, 15), rng)
    bank = fs.DenseBank(fs.MixedBank(basis, rng.standard_normal((24, 4))).to_dense().astype(np.float32))
    optimized = fs.optimize_bank(bank, tol=0)
    assert "rank 4" in repr(optimized)
    check_optimized_bank(bank, optimized, 1e-6)


def test_a_dilated_filter_becomes_a_chain(rng):
    kernel = np.zeros((1, 41, 41))
    kernel[0, ::20, ::20] = rng.standard_normal((3, 3))
    optimized = fs.optimize_bank(fs.DenseBank(kernel), tol=0)
    assert optimized[0].chains[0].n_taps == 9
    assert_allclose(optimized.to_dense(), kernel, atol=1e-14)


def test_a_long_diagonal_blur_becomes_a_chain_of_several_kernels():
    planes, rows, columns = np.mgrid[-13:14, -13:14, -13:14]
    squared_distances = np.square(planes - rows) + np.square(rows - columns) + np.square(columns - planes)
    bank = fs.DenseBank(np.exp(-np.square(planes + rows + columns) / 900 - squared_distances / 8)[None])
    optimized = fs.optimize_bank(bank, tol=0.1, shape=(32, 32, 32))
    assert len(optimized[0].chains[0].kernels) > 1
    check_optimized_bank(bank, optimized, 0.1)


def test_each_run_of_filters_gets_its_own_form(rng):
    separable = reference.create_random_bank("separable", 4, (13, 13), rng).to_dense()
    bank = fs.DenseBank(np.concatenate([separable, rng.standard_normal((4, 13, 13))]))
    optimized = fs.optimize_bank(bank)
    assert [part.kind for part in optimized.parts] == ["separable", "dense"]
    assert "SeparableBank(4 filters of 13x13" in repr(optimized)
    check_optimized_bank(bank, optimized, 1e-12)


def test_filters_with_channels_become_separable(rng):
    planted = fs.SeparableBank(*rng.standard_normal((2, 4, 11)), channels=rng.standard_normal((4, 3)))
    bank = fs.DenseBank(planted.to_dense() + 1e-3 * rng.standard_normal((4, 3, 11, 11)), multichannel=True)
    optimized = fs.optimize_bank(bank)
    assert optimized.kind == "separable"
    check_optimized_bank(bank, optimized, 0.01)


@pytest.mark.parametrize("shape", [(5, 1), (3, 2, 2), (6, 7, 7), (2, 3, 3, 3)], ids=str)
def test_a_bank_without_a_faster_form_is_returned_itself(shape, rng):
    bank = fs.DenseBank(rng.standard_normal(shape))
    assert fs.optimize_bank(bank, tol=0) is bank


def test_the_choice_does_not_depend_on_the_filters_norms():
    filters = create_gaussian_derivatives((1, 3))
    scales = np.geomspace(1e-200, 1e200, len(filters))[:, None, None]
    expected = fs.optimize_bank(fs.DenseBank(filters))
    actual = fs.optimize_bank(fs.DenseBank(scales * filters))
    assert repr(actual) == repr(expected)
    check_optimized_bank(fs.DenseBank(filters), fs.DenseBank(actual.to_dense() / scales), 0.01)


@pytest.mark.parametrize("shape", [(2, 1, 9), (2, 3, 6, 7), (1, 1, 4, 1, 5)], ids=str)
def test_the_window_is_the_smallest_within_the_error(shape, rng):
    size = shape[2:]
    filters = rng.standard_normal(shape)
    windows = {tuple(np.minimum(2 * np.array(radii) + 1, size).tolist()) for radii in np.ndindex(size)}
    errors = {}
    for window in windows:
        residuals = filters.copy()
        view_window(residuals, window)[...] -= trim_filters(filters, window)
        assert_allclose(residuals.reshape(*shape[:2], -1).sum(axis=2), 0, atol=1e-12)
        errors[window] = np.linalg.norm(residuals.reshape(len(filters), -1), axis=1).max()
    table = WindowTable(filters, size)
    for max_error in np.add(list(errors.values()), 1e-9):
        window = table.find_window(slice(None), max_error)
        assert errors[window] <= max_error
        assert np.prod(window) == min(np.prod(other) for other in windows if errors[other] <= max_error)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"tol": -1}, ValueError, "tol must be"),
        ({"tol": np.nan}, ValueError, "tol must be"),
        ({"shape": (64,)}, ValueError, "the filters have 2"),
        ({"bank": np.ones((1, 3, 3))}, TypeError, "DenseBank"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        fs.optimize_bank(**{"bank": fs.pretrained(), **arguments})
