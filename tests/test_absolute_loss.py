"""`encode(loss="absolute")`, against a linear program and SPORCO."""

import numpy as np
import pytest
import reference
from scipy import ndimage
from scipy.optimize import linprog
from sporco.admm.cbpdn import ConvL1L1Grd

import fastsep as fs
from fastsep.backends import get_backend
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.penalties.regularizer import Regularizer

ABSOLUTE = {"loss": "absolute", "lowpass": None}


def solve_linear_program(matrix, image, costs, weights=1.0, positive=False):
    """The least `sum(weights * |matrix @ u - image|) + sum(costs * |u|)`."""
    identity = np.eye(image.size)
    costs = np.broadcast_to(costs, matrix.shape[1])
    weights = np.broadcast_to(weights, image.shape).ravel()
    constraints = np.hstack([matrix, -matrix * (not positive), identity, -identity])
    return linprog(np.concatenate([costs, costs, weights, weights]), A_eq=constraints, b_eq=image.ravel()).fun


def add_impulses(image, fraction, values=(0, 1)):
    rng = np.random.default_rng(0)
    return np.where(rng.random(image.shape) < fraction, rng.choice(values, image.shape), image).astype(image.dtype)


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
@pytest.mark.parametrize(
    ("shape", "size", "positive"), [((90,), (9,), False), ((11, 13), (4, 5), True), ((5, 6, 4), (3, 3, 2), False)]
)
def test_the_optimum_with_all_weights_equals_the_linear_program(shape, size, positive, boundary):
    rng = np.random.default_rng(1)
    bank = reference.create_random_bank("dense", 3, size, rng)
    image = rng.standard_normal(shape)
    weights = rng.uniform(0.5, 2, shape)
    l1_weights = rng.uniform(0.5, 2, (3, *shape))
    is_known = rng.random(shape) > 0.1
    options = {"weights": weights, "l1_weights": l1_weights, "positive": positive, "boundary": boundary}
    result = fs.encode(np.where(is_known, image, np.nan), bank, 1.2, tol=5e-4, max_iter=5000, **options, **ABSOLUTE)
    matrix = reference.build_synthesis_matrix(bank, shape, boundary)
    optimum = solve_linear_program(matrix, image, 1.2 * l1_weights.ravel(), weights * is_known, positive)
    reference.assert_certifies_optimum(result, optimum, rel=5e-4)
    maps = result.codes.to_dense()
    loss = np.sum(weights * is_known * np.abs(result.reconstruct() - image))
    assert result.objective == pytest.approx(loss + 1.2 * np.sum(l1_weights * np.abs(maps)))
    assert (maps.min() >= 0) == positive


def test_the_optimum_with_channels_equals_the_linear_program():
    rng = np.random.default_rng(2)
    bank = fs.DenseBank(rng.standard_normal((3, 2, 3, 4)) / 5, multichannel=True)
    images = rng.standard_normal((2, 2, 8, 9))
    result = fs.encode(images, bank, 1.5, channel_axis=(0, 1), tol=5e-4, max_iter=5000, **ABSOLUTE)
    matrix = reference.build_synthesis_matrix(bank, (8, 9), "constant")
    reference.assert_certifies_optimum(
        result, sum(solve_linear_program(matrix, image, 1.5) for image in images), rel=5e-4
    )


@pytest.mark.parametrize("mu", [0.0, 3.0])
def test_the_optimum_equals_that_of_sporco(mu, monkeypatch):
    monkeypatch.setattr("sporco.fft.pyfftw_threads", 1)
    bank = reference.create_random_bank("dense", 4, (5, 5), np.random.default_rng(3))
    image = add_impulses(reference.load_photo(20, 24).astype(float), 0.1) - 0.3
    options = ConvL1L1Grd.Options({"MaxMainIter": 1500, "RelStopTol": 0, "rho": 10.0})
    peer = ConvL1L1Grd(bank.to_sporco(), image, 1.5, mu, opt=options, dimK=0)
    peer.solve()
    result = fs.encode(image, bank, 1.5, penalty=fs.penalties.SmoothMaps(mu), boundary="wrap", tol=5e-4, **ABSOLUTE)
    assert result.objective == pytest.approx(peer.getitstat().ObjFun[-1], rel=5e-4)


@pytest.mark.parametrize("scale", [1.0, 1e-20])
def test_the_joint_and_elastic_net_penalties_reach_the_closed_form_of_a_delta_filter(scale):
    """For equal channels, each code minimises `|b - u| + (lam + joint / sqrt(C)) |u| + mu u^2 / 2`."""
    signals = np.random.default_rng(5).standard_normal((3, 1, 50)).repeat(4, axis=1)
    penalty = [fs.penalties.Joint(0.4), fs.penalties.ElasticNet(0.5 / scale)]
    bank = fs.DenseBank([[1.0]])
    result = fs.encode(scale * signals, bank, 0.3, penalty=penalty, channel_axis=(0, 1), tol=5e-4, **ABSOLUTE)
    codes = signals.clip(-1, 1)
    reference.assert_certifies_optimum(
        result, scale * np.sum(np.abs(signals - codes) + 0.5 * np.abs(codes) + codes**2 / 4), rel=5e-4
    )


@pytest.mark.parametrize(("fraction", "values"), [(0.1, (0, 1)), (0.3, (0, 1)), (0.03, (-9999, 1e6))])
def test_the_defaults_remove_impulses_better_than_a_median_filter(fraction, values):
    clean = reference.load_photo()
    noisy = add_impulses(clean, fraction, values)
    noisy[20:24, 30:40] = np.nan
    result = fs.encode(noisy, fs.pretrained(), loss="absolute")
    filled = np.where(np.isnan(noisy), clean, noisy)
    median_psnr = max(reference.compute_psnr(ndimage.median_filter(filled, size), clean) for size in (3, 5))
    assert result.converged and result.n_iter < 80
    assert reference.compute_psnr(result.reconstruct(), clean) > median_psnr + 1


def test_the_defaults_separate_spikes_from_the_events_of_a_signal():
    clean = reference.synthesize_recording(np.random.default_rng(0), 4000, sigma=0.002)
    result = fs.encode(add_impulses(clean, 0.05, (-20, 20)), reference.WAVELETS, loss="absolute")
    errors = np.abs(result.reconstruct() - clean)
    assert errors.max() < clean.max() and np.quantile(errors, 0.98) < 0.02


@pytest.mark.parametrize("scale", [1e-30, 255, 1e25])
def test_the_codes_and_the_objective_scale_with_the_image(scale):
    image = add_impulses(reference.load_photo(40, 40), 0.1)
    expected = fs.encode(image, fs.pretrained(), loss="absolute", tol=0.01)
    result = fs.encode(image * np.float32(scale), fs.pretrained(), loss="absolute", tol=0.01)
    assert result.lam == expected.lam
    assert result.objective / scale == pytest.approx(expected.objective, rel=1e-3)
    assert reference.compute_psnr(result.reconstruct().astype(float) / scale, expected.reconstruct()) > 45


def test_a_float64_image_whose_square_underflows_is_solved():
    image = reference.load_photo(20, 20).astype(float)
    expected = fs.encode(image, fs.pretrained(), loss="absolute").objective
    assert fs.encode(1e-200 * image, fs.pretrained(), loss="absolute").objective * 1e200 == pytest.approx(
        expected, 3e-3
    )


def test_each_image_of_a_stack_is_solved_in_its_own_units():
    image = add_impulses(reference.load_photo(40, 40), 0.1)
    expected = fs.encode(image, fs.pretrained(), loss="absolute")
    result = fs.encode(
        np.stack([image, 0 * image, 1024 * image], -1), fs.pretrained(), loss="absolute", channel_axis=-1
    )
    channels = np.moveaxis(result.reconstruct(), -1, 0)
    assert result.converged and not channels[1].any()
    np.testing.assert_allclose([channels[0], channels[2] / 1024], [expected.reconstruct()] * 2, atol=0.01)


def test_a_warm_start_begins_at_the_objective_of_its_codes():
    image = add_impulses(reference.load_photo(40, 40), 0.1)
    first = fs.encode(image, fs.pretrained(), loss="absolute")
    start = fs.encode(image, fs.pretrained(), loss="absolute", init=first, tol=0, max_iter=0)
    assert start.objective == pytest.approx(first.objective, rel=1e-5)
    resumed = fs.encode(image, fs.pretrained(), loss="absolute", init=first)
    assert resumed.objective == pytest.approx(first.objective, rel=3e-3)


@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_set_target_keeps_the_codes_and_updates_the_weighted_residual(boundary, device):
    rng = np.random.default_rng(4)
    backend = get_backend(device)
    bank = reference.create_random_bank("dense", 2, (4, 5), rng)
    first, second, weights = rng.random((3, 1, 20, 90))
    maps = (rng.random((2, 20, 90)) < 0.01) * 1.5
    codes = fs.Codes.from_dense(maps)
    data = WeightedImages(backend.to_device(first), backend.to_device(weights))
    working_set = backend.create_working_set(bank.get_operator(first.dtype, backend), data, boundary, Regularizer(1.0))
    working_set.set_codes(SparseCodes(*map(backend.to_device, (codes.filters, codes.positions, codes.values))))
    working_set.recompute_residual()
    working_set.set_target(backend.to_device(second))
    expected = weights[0] * (second[0] - reference.synthesize(bank.to_dense(), maps, boundary))
    np.testing.assert_allclose(backend.to_host(working_set.get_residuals()[0]), expected, atol=1e-12)
    working_set.recompute_residual()
    np.testing.assert_allclose(backend.to_host(working_set.get_residuals()[0]), expected, atol=1e-12)


@pytest.mark.cuda
def test_another_device_is_refused_by_name(cuda_device):
    with pytest.raises(ValueError, match='loss="absolute" does not work with device="cuda"'):
        fs.encode(reference.load_photo(), fs.pretrained(), loss="absolute", device=cuda_device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "huber"}, "loss must be one of 'squared', 'absolute', not 'huber'"),
        ({"solver": "admm"}, 'loss="absolute" does not work with solver="admm"'),
        ({"rho": 2}, 'loss="absolute" does not work with rho'),
        ({"garrote": 1.0}, 'loss="absolute" does not work with the garrote penalty'),
        ({"l1_weights": np.arange(36)}, 'loss="absolute" does not work with l1_weights of zero'),
        ({"max_l1": 1.0}, 'max_l1 does not work with loss="absolute"'),
    ],
)
def test_an_unsupported_pair_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fs.encode(reference.load_photo(), fs.pretrained(), **{"loss": "absolute"} | options)
