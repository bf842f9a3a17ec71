import tracemalloc

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import fastsep as fs
from fastsep.approximation.linalg import compute_principal_components
from fastsep.experiments.filter_banks import create_gabor_filters, create_gaussian_derivatives

each_method = pytest.mark.parametrize("method", ["tensor", "svd", "nuclear"])
each_method_and_ndim = pytest.mark.parametrize(
    ("method", "ndim"), [("nuclear", 2), *((method, ndim) for method in ("tensor", "svd") for ndim in (1, 2, 3))]
)


@each_method
def test_a_planted_low_rank_bank_is_recovered(method, rng):
    for _ in range(4):
        planted = reference.create_random_bank("mixed", 20, (9, 8), rng)
        result = fs.approximate(fs.DenseBank(planted.to_dense()), 5, method=method)
        assert result.error < 1e-3
        assert reference.match_filters(planted.basis, result.bank.basis).min() > 0.999


@pytest.mark.parametrize("size", [(12,), (4, 5, 6)])
def test_signals_and_volumes_are_recovered_and_refuse_the_nuclear_method(size, rng):
    planted = reference.create_random_bank("mixed", 12, size, rng)
    assert fs.approximate(planted, 5).error < 1e-3
    with pytest.raises(ValueError, match='method="tensor"'):
        fs.approximate(planted, 5, method="nuclear")


@pytest.mark.parametrize(
    ("method", "size"), [("nuclear", (9,)), ("svd", (5, 6)), ("auto", (9,)), ("auto", (5, 6)), ("auto", (3, 4, 5))]
)
def test_the_channel_axis_is_one_more_factor(method, size, rng):
    factors = [rng.standard_normal((3, taps)) for taps in size]
    planted = fs.MixedBank(fs.SeparableBank(*factors, channels=rng.standard_normal((3, 4))), rng.random((8, 3)) - 0.5)
    result = fs.approximate(fs.DenseBank(planted.to_dense(), multichannel=True), 3, method=method)
    assert (result.bank.n_channels, result.bank.size, result.bank.basis.channels.shape) == (4, size, (3, 4))
    assert_allclose(result.bank.to_dense(), planted.to_dense(), atol=1e-2)


@each_method
def test_the_error_is_the_relative_frobenius_norm_and_decreases_with_the_rank(method):
    bank = fs.pretrained("dense-8")
    low_rank = fs.approximate(bank, 10, method=method, max_iter=60)
    high_rank = fs.approximate(bank, 40, method=method, max_iter=60)
    assert high_rank.error < 0.5 * low_rank.error < 0.5
    expected = np.linalg.norm(low_rank.bank.to_dense() - bank.to_dense()) / np.linalg.norm(bank.to_dense())
    assert low_rank.error == pytest.approx(expected, rel=1e-4)


@each_method
@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.float64, 1e-170), (np.float64, 1e170), (np.float32, 1e-30), (np.float32, 1e30)]
)
def test_the_approximation_is_scale_invariant(method, dtype, scale, rng):
    filters = rng.standard_normal((6, 4, 5)).astype(dtype)
    expected = fs.approximate(fs.DenseBank(filters), 3, method=method, max_iter=40)
    actual = fs.approximate(fs.DenseBank(scale * filters), 3, method=method, max_iter=40)
    assert actual.bank.dtype == dtype
    assert actual.error == pytest.approx(expected.error, rel=1e-5)
    assert_allclose(actual.bank.to_dense() / scale, expected.bank.to_dense(), atol=1e-4)


def split_complex_filters(filters):
    return np.concatenate([filters.real, filters.imag])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "filters",
    [
        fs.pretrained("separable-12").to_dense(),
        create_gaussian_derivatives((1, 2, 4, 8)),
        create_gaussian_derivatives((1, 1.2, 2), ndim=3),
        split_complex_filters(create_gabor_filters()),
    ],
    ids=["learned", "derivatives", "volume derivatives", "Gabor"],
)
def test_an_exact_decomposition_is_found_at_its_rank_and_above(filters, dtype):
    bank = fs.DenseBank(filters.astype(dtype))
    for rank in len(bank), len(bank) + 4:
        result = fs.approximate(bank, rank)
        assert len(result.bank.basis) == rank
        assert result.errors.max() < 1e-5


@pytest.mark.parametrize("options", [{"rank": 36}, {"rank": 38}, {"tol": 1e-4}], ids=str)
def test_mixtures_of_correlated_separable_filters_are_exact(options, rng):
    result = fs.approximate(fs.MixedBank(fs.pretrained("separable-12"), rng.standard_normal((50, 36))), **options)
    assert len(result.bank.basis) == options.get("rank", 36)
    assert result.errors.max() < 1e-4


def test_a_tolerance_of_zero_finds_the_exact_rank(rng):
    filters = reference.create_random_bank("separable", 7, (6, 5, 4), rng).to_dense()
    result = fs.approximate(fs.DenseBank(filters[[*range(7), 2, 2]]), tol=0)
    assert len(result.bank.basis) == 7
    assert result.errors.max() <= 1e-6


def test_each_error_is_relative_and_independent_of_the_filters_norms(rng):
    filters = rng.standard_normal((6, 5, 5))
    filters[4] = 0
    scales = np.reshape([1e-200, 1e-3, 1, 7, 1, 1e200], (6, 1, 1))
    expected = fs.approximate(fs.DenseBank(filters), 6, max_iter=30)
    actual = fs.approximate(fs.DenseBank(scales * filters), 6, max_iter=30)
    differences = np.linalg.norm(actual.bank.to_dense() / scales - filters, axis=(1, 2))
    assert_allclose(actual.errors * np.linalg.norm(filters, axis=(1, 2)), differences, atol=1e-12)
    assert_allclose(actual.errors, expected.errors, atol=1e-5)
    assert actual.errors[4] == 0
    assert actual.error == pytest.approx(actual.errors[5])
    assert f"worst error {actual.errors.max():.6g} in filter {actual.errors.argmax()})" in repr(actual)


@each_method
@pytest.mark.parametrize("rank", [1, 2, 12])
@pytest.mark.parametrize("kind", ["learned", "zero sums", "odd but one"])
def test_each_filter_keeps_its_sum_at_little_cost(kind, rank, method):
    filters = fs.pretrained("dense-8").to_dense()
    if kind == "zero sums":
        filters -= filters.mean(axis=(1, 2), keepdims=True)
    if kind == "odd but one":
        filters -= filters[:, ::-1]
        filters[0] = 1e-3
    result = fs.approximate(fs.DenseBank(filters), rank, method=method, max_iter=60)
    plain = fs.approximate(fs.DenseBank(filters), rank, method=method, max_iter=60, preserve_sum=False)
    assert_allclose(result.bank.to_dense().sum(axis=(1, 2)), filters.sum(axis=(1, 2)), atol=1e-5)
    if (kind, rank) == ("odd but one", 1):  # the only term has a non-zero sum, so the odd filters cannot use it
        assert_allclose(result.errors, [0] + [1] * 35, atol=1e-5)
    else:
        assert np.mean(result.errors**2) < np.mean(plain.errors**2) + 0.12


def test_the_plain_fit_of_one_filter_is_its_truncated_svd(rng):
    kernel = rng.standard_normal((7, 6))
    singular_values = np.linalg.svd(kernel, compute_uv=False)
    result = fs.approximate(fs.DenseBank(kernel[None]), 2, preserve_sum=False)
    assert result.error == pytest.approx(np.linalg.norm(singular_values[2:]) / np.linalg.norm(kernel))


@pytest.mark.parametrize(("rank", "summed_axes"), [(2, (1, 2, 3)), (6, (2, 3))])
def test_the_sum_of_each_channel_is_kept_if_the_rank_allows(rank, summed_axes, rng):
    filters = rng.standard_normal((8, 3, 4, 5))
    result = fs.approximate(fs.DenseBank(filters, multichannel=True), rank)
    assert_allclose(result.bank.to_dense().sum(axis=summed_axes), filters.sum(axis=summed_axes), atol=1e-9)


@pytest.mark.parametrize("tol", [0.3, 0.05])
def test_a_tolerance_gives_the_least_rank_at_which_every_filter_meets_it(tol):
    bank = fs.pretrained("dense-8")
    result = fs.approximate(bank, tol=tol)
    assert np.linalg.norm(result.bank.to_dense() - bank.to_dense(), axis=(1, 2)).max() <= tol  # of unit-norm filters
    assert fs.approximate(bank, len(result.bank.basis) - 1).errors.max() > tol


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({}, TypeError, "either rank, or tol"),
        ({"rank": 2, "tol": 0.1}, TypeError, "either rank, or tol"),
        ({"rank": 0.1}, TypeError, "rank must be an integer"),
        ({"tol": -0.1}, ValueError, "tol must be"),
        ({"tol": 1e-12}, ValueError, "below the rounding error"),
    ],
)
def test_a_bad_rank_or_tolerance_is_refused(options, error_type, message, rng):
    with pytest.raises(error_type, match=message):
        fs.approximate(fs.DenseBank(rng.random((3, 4, 4), np.float32)), **options)


def test_weights_that_overflow_the_dtype_are_refused():
    with pytest.raises(ValueError, match=r"too large.*float32"):
        fs.approximate(fs.DenseBank(np.full((1, 4, 4), 3e38, np.float32)), 1)


@each_method_and_ndim
@pytest.mark.parametrize("kind", ["box", "zero", "impulse", "duplicate"])
def test_a_degenerate_bank_is_exact_at_every_rank(method, ndim, kind, rng):
    size = {1: (9,), 2: (3, 4), 3: (3, 3, 3)}[ndim]
    separable = reference.create_random_bank("separable", 1, size, rng).to_dense()
    filters = {
        "box": np.ones((2, *size)),
        "zero": np.zeros((2, *size)),
        "impulse": np.eye(1, np.prod(size)).reshape(1, *size),
        "duplicate": separable[[0, 0, 0, 0]] * np.reshape([1, 1, 0, -2], (4, *[1] * ndim)),
    }[kind]
    for rank in range(1, 9):
        assert fs.approximate(fs.DenseBank(filters), rank, method=method, max_iter=40).error < 1e-4


@each_method
def test_a_rank_above_that_of_the_bank_is_exact(method, rng):
    filters = reference.create_random_bank("separable", 2, (5, 5), rng).to_dense()
    assert fs.approximate(fs.DenseBank(filters), 7, method=method).error < 1e-4


@each_method_and_ndim
def test_memory_is_linear_in_the_filter_count(method, ndim, rng):
    filters = rng.standard_normal((2000, *[3] * ndim))
    bank = fs.DenseBank(filters)
    fs.approximate(fs.DenseBank(filters[:2]), 2, max_iter=1)  # loads the modules
    tracemalloc.start()
    try:
        fs.approximate(bank, 2, method=method, max_iter=4)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 12 * filters.nbytes


@pytest.mark.parametrize("shape", [(5, 40), (40, 5), (300, 220), (220, 300)], ids=str)
def test_principal_components_match_the_svd(shape, rng):
    matrix = rng.standard_normal(shape) * 0.9 ** np.arange(shape[1])
    _, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    expected = singular_values[:3, None] * right[:3]
    actual = compute_principal_components(matrix, 3)
    assert_allclose(actual.T @ actual, expected.T @ expected, atol=1e-6)
