"""Applying chains, and the steps of fitting them."""

import math

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import ndimage

import fastsep as fs
from fastsep.backends.cpu.linalg.stepwise_regression import select_taps
from fastsep.banks.chain import compute_extent
from fastsep.chains.als import ChainFit, run_als
from fastsep.chains.moments import OffsetBounds, SignalPair, compute_moments
from fastsep.chains.normal_equations import Support


def shift_periodic(image, offset):
    return np.roll(image, tuple(offset), tuple(range(image.ndim)))


def convolve_sparse(offsets, values, image):
    return sum(value * shift_periodic(image, offset) for offset, value in zip(offsets, values, strict=True))


def build_design_matrix(offsets, images):
    """One column for each offset: the shifted images, concatenated."""
    columns = [np.concatenate([shift_periodic(image, offset).ravel() for image in images]) for offset in offsets]
    return np.stack(columns, axis=1)


def assert_sweep_matches_lstsq(supports, shapes, rng):
    """Run one sweep on random pairs, hold each step to `lstsq`, and return the fit."""
    pairs = [SignalPair(*rng.standard_normal((2, *shape))) for shape in shapes]
    kernels = [rng.standard_normal(len(offsets)) for offsets in supports]
    moments = compute_moments(pairs, OffsetBounds(*compute_extent(supports)))
    fit = ChainFit(moments, [Support(offsets, moments.grid_shape) for offsets in supports], kernels)
    run_als(fit, max_iter=1)

    target = np.concatenate([pair.y.ravel() for pair in pairs])
    kernels = [kernel / np.linalg.norm(kernel) for kernel in kernels]
    for k, offsets in enumerate(supports):
        inputs = [pair.x for pair in pairs]
        for other in set(range(len(supports))) - {k}:
            inputs = [convolve_sparse(supports[other], kernels[other], x) for x in inputs]
        matrix = build_design_matrix(offsets, inputs)
        solution = np.linalg.lstsq(matrix, target)[0]
        kernels[k] = solution / np.linalg.norm(solution)
        assert_allclose(fit.kernels[k], kernels[k], atol=1e-7)
    assert fit.weight == pytest.approx(np.linalg.norm(solution))
    assert fit.history == [pytest.approx(np.linalg.norm(matrix @ solution - target) / np.linalg.norm(target))]
    return fit


@pytest.mark.kernels
@given(reference.SEEDS, st.sampled_from(sorted(reference.PAD_MODES)))
def test_convolve_and_adjoint_match_the_reference_in_every_mode(seed, mode):
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    chain = reference.create_random_chain(rng.integers(1, {1: 300, 2: 60, 3: 12}[ndim], ndim), rng)
    image, dual_image = rng.standard_normal((2, *rng.integers(1, {1: 9000, 2: 200, 3: 40}[ndim], ndim)))
    result = chain.convolve(image, mode)
    assert_allclose(result, reference.convolve(image, chain.to_dense(), mode), atol=1e-10)
    assert np.sum(result * dual_image) == pytest.approx(np.sum(image * chain.adjoint(dual_image, mode)), abs=1e-8)


def test_centred_and_periodic_dense_forms_equal_the_composition(rng):
    supports = [[[0, 0], [1, -2], [1, -2]], [[-3, 1], [0, 4]]]
    image = rng.standard_normal((20, 21))
    chain = fs.Chain(supports, [[1, 2, 3], [4, 5]], 0.5)
    expected = 0.5 * convolve_sparse(supports[0], [1, 2, 3], convolve_sparse(supports[1], [4, 5], image))
    assert_allclose(ndimage.convolve(image, chain.to_dense(), mode="wrap"), expected, atol=1e-12)
    spectrum = np.fft.fft2(chain.to_dense(image.shape)) * np.fft.fft2(image)
    assert_allclose(np.fft.ifft2(spectrum).real, expected, atol=1e-12)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shapes", [[(300,)], [(40, 150)], [(9, 8), (40, 7), (12, 30)], [(3, 4)], [(5, 6, 7)], [(30, 3, 31)]], ids=str
)
def test_als_steps_equal_lstsq_on_the_explicit_matrix(shapes, rng):
    # The small grids alias the supports, and a repeated offset makes the second system rank-deficient.
    ndim = len(shapes[0])
    supports = [rng.integers(-limit, limit + 1, (6, ndim)) for limit in (1, 3, 40 if ndim == 1 else 2)]
    supports[1][0] = supports[1][1]
    assert_sweep_matches_lstsq(supports, shapes, rng)


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(254,), (256,), (901,), (5, 600)], ids=str)
def test_als_steps_equal_lstsq_across_column_blocks(shape, rng):
    supports = [rng.integers(-np.array(shape), shape, (6, len(shape))) for _ in range(2)]
    assert assert_sweep_matches_lstsq(supports, [shape], rng).moments.grid_shape == shape


@pytest.mark.parametrize("shape", [(6000,), (30, 40, 4)], ids=str)
def test_als_steps_equal_lstsq_for_a_kernel_with_many_lags(shape, rng):
    supports = [rng.integers(0, shape, (tap_count, len(shape))) for tap_count in (5, 120, 5)]
    fit = assert_sweep_matches_lstsq(supports, [shape], rng)
    assert [support.lag_twiddles is None for support in fit.supports] == [False, True, False]


@pytest.mark.kernels
@given(reference.SEEDS)
def test_stepwise_regression_equals_refitting_every_choice(seed):
    rng = np.random.default_rng(seed)
    grid_shape = tuple(rng.integers(2, 7, rng.integers(1, 4)).tolist())
    x = rng.standard_normal(grid_shape)
    y = rng.standard_normal(math.prod(grid_shape))
    grid_points = np.indices(grid_shape).reshape(x.ndim, -1).T
    autocorrelation = (x.ravel() @ build_design_matrix(grid_points, [x])).reshape(grid_shape)
    offsets = rng.permutation(grid_points)[: rng.integers(1, min(x.size, 15))]
    matrix = build_design_matrix(offsets, [x])
    forced_count = rng.integers(1, len(offsets) + 1)
    target_count = forced_count + rng.integers(3)
    max_count = target_count + rng.integers(4)

    def compute_error(indices):
        return np.linalg.norm(y - matrix[:, indices] @ np.linalg.lstsq(matrix[:, indices], y)[0])

    expected = list(range(forced_count))
    while len(expected) < min(max_count, len(offsets)):
        extensions = ([*expected, index] for index in range(len(offsets)) if index not in expected)
        expected = min(extensions, key=compute_error)
    while len(expected) > target_count:
        reductions = (expected[:index] + expected[index + 1 :] for index in range(len(expected)))
        expected = min(reductions, key=compute_error)

    # The last candidate repeats the first, and each is moved by whole periods.
    candidates = np.vstack([offsets, offsets[:1]]) + rng.integers(-2, 3, (len(offsets) + 1, x.ndim)) * grid_shape
    correlations = np.append(y @ matrix, y @ matrix[:, 0])
    selected = select_taps(autocorrelation, candidates, correlations, forced_count, max_count, target_count)
    assert selected.tolist() == expected


def test_learn_recovers_planted_chains(rng):
    supports = fs.dilated_supports(5, 3)
    kernel_sets = rng.standard_normal((2, 5, 9))
    planted = fs.ChainBank(
        fs.Chain(supports, kernels, 1 / np.linalg.norm(fs.Chain(supports, kernels).to_dense()))
        for kernels in kernel_sets
    )
    images = [
        image.astype(np.float32) for image in reference.create_planted_images(planted, [(160, 160)] * 6, rng, 0.0005)
    ]
    bank = fs.learn(images, 2, 32, kind="chain", lowpass=None, boundary="wrap").bank
    assert isinstance(bank, fs.ChainBank)
    assert max(chain.n_taps for chain in bank.chains) <= 192
    assert_allclose(np.linalg.norm(bank.to_dense(), axis=(1, 2)), 1, atol=1e-5)
    assert reference.match_filters(planted, bank).min() > 0.95
