"""`encode(operator=, shape=)`, against a dense solve."""

import numpy as np
import pylops
import pytest
import reference
from scipy import ndimage, sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator
from skimage.restoration import inpaint_biharmonic
from threadpoolctl import threadpool_limits

import fastsep as fs

SHAPE = (48, 56)
PIXEL_COUNT = 48 * 56


def solve_dense_lasso(matrix, measurements, costs, positive=False):
    """The least `|matrix @ u - measurements|^2 / 2 + sum(costs * |u|)`, over the positive and negative parts."""
    signed_matrix = np.hstack([matrix, -matrix * (not positive)])
    signed_costs = np.tile(np.broadcast_to(costs, matrix.shape[1]), 2)

    def compute_value_and_gradient(parts):
        residual = signed_matrix @ parts - measurements
        return residual @ residual / 2 + signed_costs @ parts, signed_matrix.T @ residual + signed_costs

    start = np.zeros(len(signed_costs))
    options = {"ftol": 1e-15, "gtol": 1e-10}
    bounds = [(0, None)] * len(start)
    with threadpool_limits(1):  # BLAS's threads spin when the cores are shared
        return minimize(compute_value_and_gradient, start, jac=True, bounds=bounds, options=options).fun


def create_blur(sigma):
    def blur_image(pixels):
        return ndimage.gaussian_filter(pixels.reshape(SHAPE), sigma).ravel()

    return LinearOperator((PIXEL_COUNT, PIXEL_COUNT), blur_image, blur_image)


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize(
    ("shape", "size", "positive"), [((90,), (9,), False), ((9, 11), (4, 5), True), ((5, 6, 4), (3, 3, 2), False)]
)
def test_the_optimum_with_all_weights_equals_a_dense_solve(shape, size, positive, boundary):
    rng = np.random.default_rng(1)
    bank = reference.create_random_bank("dense", 3, size, rng)
    operator = rng.standard_normal((60, np.prod(shape)))
    measurements = np.where(rng.random((6, 10)) < 0.1, np.nan, 10 * rng.standard_normal((6, 10)))
    weights = rng.uniform(0.5, 2, (6, 10))
    l1_weights = rng.uniform(0.5, 2, (3, *shape))
    options = {"weights": weights, "l1_weights": l1_weights, "positive": positive, "boundary": boundary}
    result = fs.encode(measurements, bank, 15.0, operator=operator, shape=shape, tol=1e-4, **options)

    roots = np.sqrt(weights * ~np.isnan(measurements)).ravel()
    values = np.nan_to_num(measurements).ravel()
    matrix = roots[:, None] * operator @ reference.build_synthesis_matrix(bank, shape, boundary)
    remainder = roots * (values - operator @ result.low.ravel())
    reference.assert_certifies_optimum(
        result, solve_dense_lasso(matrix, remainder, 15 * l1_weights.ravel(), positive), rel=1e-4
    )
    loss = np.sum((roots * (operator @ result.reconstruct().ravel() - values)) ** 2) / 2
    assert result.objective == pytest.approx(loss + 15 * np.sum(l1_weights * np.abs(result.codes.to_dense())))


@pytest.mark.parametrize("multichannel", [False, True])
def test_an_operator_may_mix_the_channels(multichannel):
    rng = np.random.default_rng(2)
    filters = rng.standard_normal((3, 2, 3, 4)) / 4
    bank = fs.DenseBank(filters, multichannel=True) if multichannel else fs.DenseBank(filters[:, 0])
    operator = rng.standard_normal((70, 7, 8, 2))
    measurements = 10 * rng.standard_normal(70)
    options = {"operator": operator.reshape(70, -1), "shape": (7, 8, 2), "channel_axis": -1, "lowpass": None}
    result = fs.encode(measurements, bank, 15.0, tol=1e-4, **options)
    matrix = reference.build_synthesis_matrix(bank, (7, 8), "constant")
    matrix = np.moveaxis(operator, -1, 1).reshape(70, -1) @ (matrix if multichannel else np.kron(np.eye(2), matrix))
    reference.assert_certifies_optimum(result, solve_dense_lasso(matrix, measurements, 15.0), rel=1e-4)
    assert result.reconstruct().shape == (7, 8, 2)


@pytest.mark.parametrize(
    "penalty",
    [fs.penalties.ElasticNet(2.0), fs.penalties.Joint(1.0), [fs.penalties.SmoothMaps(1.0), fs.penalties.Joint(0.5)]],
)
def test_a_penalty_under_a_multiple_of_the_identity_is_that_of_weighted_coding(penalty):
    rng = np.random.default_rng(3)
    bank = reference.create_random_bank("dense", 3, (3, 4), rng)
    image = rng.standard_normal((12, 13, 2))
    options = {"penalty": penalty, "channel_axis": -1, "lowpass": None}
    optimum = fs.encode(image, bank, 2.0, weights=9, tol=1e-9, **options).objective
    operator = 3 * sparse.eye_array(image.size)
    result = fs.encode(3 * image, bank, 2.0, operator=operator, shape=image.shape, tol=1e-4, **options)
    reference.assert_certifies_optimum(result, optimum, rel=1e-4)


def test_the_identity_gives_the_smooth_part_and_the_optimum_of_plain_coding():
    image = reference.load_photo(*SHAPE)
    expected = fs.encode(image, fs.pretrained(), 0.1, tol=0.002)
    result = fs.encode(image, fs.pretrained(), 0.1, operator=sparse.eye_array(PIXEL_COUNT), shape=SHAPE, tol=0.002)
    assert result.codes.dtype == result.low.dtype == np.float32
    np.testing.assert_allclose(result.low, expected.low, atol=1e-4)
    assert result.objective == pytest.approx(expected.objective, rel=3e-4)


@pytest.mark.parametrize(("noise_level", "min_gain"), [(0.0, 3.0), (0.01, 1.5), (0.05, 2.5)])
def test_the_defaults_undo_a_blur_at_any_noise_level(noise_level, min_gain):
    clean = reference.load_photo(*SHAPE)
    blurred = np.random.default_rng(0).normal(ndimage.gaussian_filter(clean, 1.5), noise_level).astype(np.float32)
    result = fs.encode(blurred, fs.pretrained(), operator=create_blur(1.5), shape=SHAPE)
    assert result.converged and result.n_iter < 100
    assert reference.compute_psnr(result.reconstruct(), clean) > reference.compute_psnr(blurred, clean) + min_gain


def test_the_defaults_interpolate_the_samples_of_a_pylops_operator():
    clean = reference.load_photo(*SHAPE)
    is_sampled = np.random.default_rng(0).random(SHAPE) < 0.5
    operator = pylops.Restriction(PIXEL_COUNT, np.flatnonzero(is_sampled), dtype="float32")
    result = fs.encode(clean[is_sampled], fs.pretrained(), operator=operator, shape=SHAPE)
    baseline = inpaint_biharmonic(clean * is_sampled, ~is_sampled)
    assert reference.compute_psnr(result.reconstruct(), clean) > reference.compute_psnr(baseline, clean) - 1


@pytest.mark.parametrize(("gain", "scale", "weight"), [(1e-9, 1, 1), (1e6, 1e-25, 1), (1, 1e20, 1e-30)])
def test_the_default_result_does_not_depend_on_units(gain, scale, weight):
    blurred = np.random.default_rng(0).normal(ndimage.gaussian_filter(reference.load_photo(*SHAPE), 1), 0.02)
    expected = fs.encode(blurred.astype(np.float32), fs.pretrained(), operator=create_blur(1), shape=SHAPE)
    options = {"operator": gain * create_blur(1), "shape": SHAPE, "weights": weight}
    result = fs.encode((gain * scale * blurred).astype(np.float32), fs.pretrained(), **options)
    assert result.lam / (gain**2 * scale * weight) == pytest.approx(expected.lam, rel=0.01)
    assert reference.compute_psnr(result.reconstruct().astype(float) / scale, expected.reconstruct()) > 45


def test_a_no_data_mark_is_an_unknown_measurement_and_a_hot_one_does_not_set_lam():
    blurred = np.random.default_rng(0).normal(ndimage.gaussian_filter(reference.load_photo(*SHAPE), 1), 0.02)

    def encode_with_value(value, **options):
        blurred[3, 4] = value
        return fs.encode(blurred, fs.pretrained(), operator=create_blur(1), shape=SHAPE, **options)

    expected = encode_with_value(np.nan)
    np.testing.assert_allclose(encode_with_value(-9999).reconstruct(), expected.reconstruct(), atol=1e-9)
    assert encode_with_value(100, tol=0, max_iter=0).lam == pytest.approx(expected.lam, rel=0.01)


@pytest.mark.parametrize("value", [0.0, 7.0])
def test_flat_measurements_give_a_flat_image(value):
    result = fs.encode(np.full(SHAPE, value, np.float32), fs.pretrained(), operator=create_blur(1), shape=SHAPE)
    assert result.converged and result.codes.nnz == 0
    np.testing.assert_allclose(result.reconstruct(), value, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"operator": np.ones((10, 35))}, ValueError, r"shape \(10, 35\), but 10 .* \(6, 6\) need .* \(10, 36\)"),
        ({"operator": np.ones((9, 36))}, ValueError, r"shape \(9, 36\), but 10 measurements"),
        ({"operator": np.ones((10, 36), complex)}, TypeError, "operator must be real, not complex128"),
        ({"operator": np.zeros((10, 36))}, ValueError, "operator maps the filters to zero"),
        ({"operator": np.full((10, 36), np.nan)}, ValueError, "the output of operator holds NaN"),
        ({"operator": np.fft.fft}, TypeError, "operator must be a SciPy or PyLops linear operator"),
        ({"operator": LinearOperator((10, 36), lambda x: x[:10])}, TypeError, "operator has no rmatvec"),
        (
            {"operator": LinearOperator((10, 36), lambda x: x[:10], lambda y: np.pad(y, (26, 0)))},
            ValueError,
            "rmatvec is not the adjoint",
        ),
        ({"shape": None}, ValueError, "operator and shape, .* must be passed together"),
        ({"shape": (6, 6.0)}, TypeError, "shape must be an integer, not 6.0"),
        ({"weights": np.ones((6, 6))}, ValueError, r"weights has shape \(6, 6\), which does not match \(10,\)"),
        ({"weights": 0}, ValueError, "no measurement is known"),
        ({"loss": "absolute"}, ValueError, 'loss="absolute" does not work with operator'),
        ({"max_residual": 1.0}, ValueError, "max_residual does not work with operator"),
        ({"solver": "admm"}, ValueError, 'operator does not work with solver="admm"'),
    ],
)
def test_a_bad_operator_or_an_unsupported_pair_is_refused_with_its_values(options, error, message):
    with pytest.raises(error, match=message):
        fs.encode(np.arange(10.0), fs.pretrained(), **{"operator": np.eye(10, 36), "shape": (6, 6)} | options)
