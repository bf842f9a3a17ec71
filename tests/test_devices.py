"""The public calls on every device, with NumPy input and with arrays that are on the device."""

import json
import pickle
import sys

import numpy as np
import pytest
import reference
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import fastsep as fs
from fastsep._arrays import copy_gpu_array_to_host as to_host
from fastsep.backends import get_backend
from fastsep.cli.main import main


@pytest.fixture
def xp(device):
    return get_backend(device).array_namespace


@pytest.fixture
def cupy(cuda_device):
    return get_backend(cuda_device).array_namespace


@pytest.fixture
def bank(rng):
    return reference.create_random_bank("separable", 2, (3, 4), rng, np.float32)


@pytest.fixture
def image(rng, bank):
    """A few atoms and a little noise."""
    maps = np.zeros((2, 6, 9))
    maps[0, 1, 2] = 3
    maps[1, 4, 6] = -2
    return (bank.synthesize(maps) + 0.02 * rng.standard_normal((6, 9))).astype(np.float32)


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_filtering_matches_ndimage(device, bank, image, name, mode):
    maps = getattr(bank, name)(image, mode, device=device)
    assert type(maps) is np.ndarray
    assert_allclose(maps, [getattr(ndimage, name)(image, taps, mode=mode) for taps in bank.to_dense()], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, ">f4", np.longdouble])
def test_any_dtype_and_strides_are_filtered_like_a_plain_array(device, bank, rng, dtype):
    image = rng.integers(0, 100, (5, 2, 7)).astype(dtype)[::-1]
    expected = bank.analyze(image.astype(float), channel_axis=1)
    assert_allclose(bank.analyze(image, channel_axis=1, device=device), expected, atol=1e-3)


def test_complex_filters_and_mixed_sizes_give_the_maps_of_the_cpu(xp, bank, image):
    for other in fs.DenseBank(bank.to_dense() * (1 + 2j)), fs.DenseBank([np.ones((2, 2)), np.ones((3, 4))]):
        assert_allclose(to_host(other.correlate(xp.asarray(image))), other.correlate(image), atol=1e-5)


def test_out_is_filled_wherever_it_is(xp, device, bank, image):
    expected = bank.convolve(image)
    for out in xp.empty((2, 6, 9), np.float32), xp.empty((9, 6, 2), float).T, np.empty((2, 6, 9), np.float32):
        assert bank.convolve(xp.asarray(image), out=out) is out
        assert_allclose(to_host(out), expected, atol=1e-5)
        assert bank.synthesize(xp.asarray(expected), out=out[0]).shape == image.shape
        assert_allclose(to_host(out[0]), bank.synthesize(expected), atol=1e-5)
    overlapping = xp.asarray(np.stack([image, image]))
    assert_allclose(to_host(bank.convolve(overlapping[0], out=overlapping)), expected, atol=1e-5)


def test_nan_marks_the_outputs_that_depend_on_it_and_infinity_is_refused(xp, bank, image):
    image[2, 3] = np.nan
    expected = [ndimage.correlate(image, taps) for taps in bank.to_dense()]
    assert_allclose(to_host(bank.correlate(xp.asarray(image))), expected, atol=1e-5)
    image[2, 3] = np.inf
    with pytest.raises(ValueError, match="infinity"):
        bank.correlate(xp.asarray(image))


def test_codes_stay_on_the_device_of_their_values(xp, bank, rng):
    maps = ((rng.random((2, 4, 5, 2)) < 0.2) * rng.standard_normal((2, 4, 5, 2))).astype(np.float32)
    codes = fs.Codes.from_dense(xp.asarray(maps), channel_axis=(2,))
    results = codes.values, codes.positions, codes.to_dense(), bank.synthesize(codes)
    assert {type(result) for result in results} == {xp.ndarray}
    assert_array_equal(to_host(codes.to_dense()), maps)
    assert_array_equal(codes.to_dense(np.ones(maps.shape)), maps)
    assert_allclose(to_host(bank.synthesize(codes)), bank.synthesize(maps, channel_axis=2), atol=1e-5)
    assert_array_equal(pickle.loads(pickle.dumps(codes)).to_dense(), maps)
    with pytest.raises(ValueError, match="occurs twice"):
        fs.Codes((2, 4), xp.asarray([1, 1]), xp.asarray([3, 3]), xp.asarray([1.0, 2.0]))


ENCODE_OPTIONS = {
    "plain": {},
    "positive": {"positive": True, "boundary": "wrap"},
    "weights": {"weights": np.linspace(0, 2, 54).reshape(6, 9), "l1_weights": np.array([0.7, 1.5])},
    "fista": {"solver": "fista", "l1_weights": np.array([0.7, 1.5]), "tol": 0.2},
    "admm": {"solver": "admm", "tol": 0.2},
}


@pytest.mark.parametrize("name", ENCODE_OPTIONS)
def test_objective_and_gap_match_the_reference(device, bank, image, name):
    options = {"tol": 0.01} | ENCODE_OPTIONS[name]
    result = fs.encode(image, bank, 0.2, lowpass=None, device=device, **options)
    objective, gap = reference.compute_certificate(
        bank.to_dense(),
        image,
        result.codes.to_dense(),
        0.2,
        result.boundary,
        options.get("weights", 1.0),
        np.reshape(options.get("l1_weights", 1.0), (-1, 1, 1)),
        options.get("positive", False),
    )
    optimum = fs.encode(image, bank, 0.2, lowpass=None, **options | {"tol": 1e-4}).objective
    assert result.converged
    assert result.objective == pytest.approx(objective, rel=1e-5)
    assert (1 - result.gap) * objective <= optimum * (1 + 1e-5)
    assert "solver" in options or gap < 2 * options["tol"]


def test_garrote_takes_the_same_steps_as_on_the_cpu(device, bank, image):
    options = {"lowpass": None, "boundary": "wrap", "garrote": 0.5, "tol": 0, "max_iter": 3}
    result = fs.encode(image, bank, 0.2, device=device, **options)
    assert_allclose(result.codes.to_dense(), fs.encode(image, bank, 0.2, **options).codes.to_dense(), atol=1e-4)


def test_defaults_match_the_cpu_and_results_stay_on_the_device(xp, bank, image):
    colors = np.stack([image + 7, 100 * image], axis=-1)
    colors[3, 3, 0] = np.nan
    expected = fs.encode(colors, bank, channel_axis=-1, tol=0, max_iter=1)
    result = fs.encode(xp.asarray(colors), bank, channel_axis=-1, tol=0, max_iter=1)
    assert {type(array) for array in (result.codes.values, result.low, result.reconstruct())} == {xp.ndarray}
    assert result.lam == pytest.approx(expected.lam, rel=1e-4)
    assert_allclose(result.channel_lams, expected.channel_lams, rtol=1e-4)
    assert_allclose(to_host(result.low), expected.low, atol=1e-3)
    copied = pickle.loads(pickle.dumps(result))
    assert type(copied.low) is np.ndarray
    assert_allclose(result.reconstruct(out=np.empty(colors.shape)), copied.reconstruct(), atol=1e-3)


def test_outlier_and_tiny_scale_are_handled_as_on_the_cpu(xp, bank, rng):
    image = 1e-24 * rng.standard_normal((6, 9), np.float32)
    image[0, 0] = -9999e-20
    expected = fs.encode(image, bank, tol=0, max_iter=0)
    result = fs.encode(xp.asarray(image), bank, tol=0, max_iter=0)
    assert (result.lam, result.objective) == pytest.approx((expected.lam, expected.objective), rel=1e-4, abs=0)
    assert_allclose(to_host(result.reconstruct()), expected.reconstruct(), rtol=1e-4, atol=1e-29)


def test_constant_image_is_returned_unchanged(xp, bank):
    result = fs.encode(xp.full((5, 6), -5, np.float32), bank)
    assert result.codes.nnz == 0
    assert_array_equal(to_host(result.reconstruct()), -5)


def test_warm_start_from_the_optimum_needs_no_iteration(xp, bank, image):
    optimum = fs.encode(image, bank, 0.2, tol=1e-4)
    for init in optimum, xp.asarray(optimum.codes.to_dense()):
        result = fs.encode(xp.asarray(image), bank, 0.2, init=init)
        assert result.n_iter == 0
        assert result.objective == pytest.approx(optimum.objective, rel=1e-4)


LEARN_OPTIONS = {"n_filters": 2, "size": (3, 4), "lam": 0.3, "tol": 0}


def test_learning_resumes_from_a_checkpoint_and_reduces_the_objective(xp, image, tmp_path):
    images = [xp.asarray(image), image[:4, :6]]
    options = LEARN_OPTIONS | {"lowpass": None, "checkpoint": tmp_path / "run.npz"}
    first = fs.learn(images, max_iter=1, **options)
    resumed = fs.learn(images, max_iter=3, **options)
    uninterrupted = fs.learn(images, max_iter=3, **options | {"checkpoint": None})
    assert resumed.objective < first.objective
    assert_array_equal(resumed.bank.to_dense(), uninterrupted.bank.to_dense())


def test_training_images_are_prepared_as_on_the_cpu(xp, rng):
    """With an unknown pixel, a hot pixel and a strong image."""
    images = rng.standard_normal((4, 6, 9), np.float32)
    images[0, 1, 1] = np.nan
    images[1, 2, 2] = 1e6
    images[2] *= 1e3
    options = {"n_filters": 1, "size": 2, "tol": 0, "max_iter": 0}
    for weights in None, rng.random((6, 9)):
        expected = fs.learn(images, weights=weights, **options)
        result = fs.learn(xp.asarray(images), weights=weights, **options)
        assert result.lam == pytest.approx(expected.lam, rel=1e-4)
        assert result.objective == pytest.approx(expected.objective, rel=0.02)


@pytest.mark.cuda
def test_learning_refuses_what_cuda_lacks(cupy, image, tmp_path):
    with pytest.raises(NotImplementedError, match='device="cuda" lacks method="online"'):
        fs.learn(image, method="online", device="cuda", **LEARN_OPTIONS)
    with pytest.raises(TypeError, match="iterator over arrays on a GPU"):
        fs.learn(iter([cupy.asarray(image)]), **LEARN_OPTIONS)
    options = LEARN_OPTIONS | {"max_iter": 1, "checkpoint": tmp_path / "run.npz"}
    fs.learn(image, **options)
    with pytest.raises(ValueError, match="device was 'cpu'"):
        fs.learn(image, device="cuda", **options)


def test_command_takes_the_device(device, image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("image.npy", image)
    for command in (
        "learn image.npy -o bank.npz --filters 2 --size 3x4 --lam 0.3 --tol 0 --max-iter 1 --checkpoint run.npz",
        "encode image.npy -o codes.npz --bank bank.npz --lam 1",
    ):
        result = CliRunner().invoke(main, [*command.split(), "--device", device], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert json.loads(str(np.load("run.npz")["options"]))["device"] == device


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("size", "shape", "boundary", "cause"),
    [
        ((18, 3), (20, 20), "constant", "at most 17 taps"),
        ((2, 2, 2), (4, 4, 4), "constant", "one or two axes"),
        ((5, 5), (4, 20), "wrap", "smaller than the filters"),
    ],
)
def test_cuda_refuses_what_its_working_set_lacks(cuda_device, size, shape, boundary, cause):
    with pytest.raises(NotImplementedError, match=f'device="cuda".*{cause}.*solver="fista"'):
        fs.encode(np.ones(shape), fs.DenseBank(np.ones((1, *size))), 1.0, boundary=boundary, device=cuda_device)


@pytest.mark.cuda
def test_result_does_not_depend_on_the_capacity_of_the_lists(cuda_device, monkeypatch, bank, image):
    options = {"lowpass": None, "tol": 0, "max_iter": 2, "device": cuda_device}
    expected = fs.encode(image, bank, 0.2, **options)
    monkeypatch.setattr("fastsep.backends.cuda.working_set._INITIAL_CAPACITY", 128)  # the second scan needs more
    assert_array_equal(fs.encode(image, bank, 0.2, **options).codes.to_dense(), expected.codes.to_dense())


@pytest.mark.cuda
def test_no_image_is_copied_to_the_host(cupy, monkeypatch, rng):
    backend = get_backend("cuda")
    copied_sizes = []
    to_host = backend.to_host
    monkeypatch.setattr(backend, "to_host", lambda array: copied_sizes.append(array.size) or to_host(array))
    image = rng.standard_normal((6, 9), np.float32)
    bank = fs.DenseBank(np.ones((1, 2, 2)))
    for argument, expects_copy in (cupy.asarray(image), False), (image, True):
        bank.synthesize(bank.convolve(argument, device="cuda"), device="cuda")
        fs.encode(argument, bank, tol=0, max_iter=1, device="cuda").reconstruct()
        assert (image.size in copied_sizes) == expects_copy


@pytest.mark.cuda
def test_cuda_refuses_filters_with_channels(cuda_device):
    bank = fs.DenseBank(np.ones((1, 3, 2, 2)), multichannel=True)
    with pytest.raises(NotImplementedError, match='device="cuda" takes no filters with channels'):
        bank.convolve(np.ones((5, 5, 3)), channel_axis=-1, device=cuda_device)


@pytest.mark.cuda
def test_job_that_exceeds_the_gpu_memory_is_refused(cuda_device, bank):
    huge_image = np.broadcast_to(np.float32(1), (1 << 20, 1 << 20))
    with pytest.raises(MemoryError, match="GB of GPU memory"):
        bank.convolve(huge_image, device=cuda_device)
    with pytest.raises(MemoryError, match="GB of GPU memory"):
        fs.encode(huge_image, bank, device=cuda_device)


@pytest.mark.cuda
def test_gpu_array_is_never_moved_to_the_cpu_silently(cupy, bank, image):
    with pytest.raises(ValueError, match='device="cpu" takes no arrays that are on a GPU'):
        bank.convolve(cupy.asarray(image), device="cpu")
    with pytest.raises(TypeError, match="is on a GPU"):
        fs.DenseBank(cupy.ones((1, 3, 3)))


def test_unusable_device_is_refused(monkeypatch, bank, image):
    with pytest.raises(ValueError, match="device must be one of 'cpu', 'cuda'"):
        bank.convolve(image, device="gpu")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "fastsep.backends.cuda.cupy_runtime", raising=False)
    monkeypatch.setattr("fastsep._loading._loaded_modules", {})
    monkeypatch.setattr("fastsep.backends._create_cuda_backend", fs.backends._create_cuda_backend.__wrapped__)
    with pytest.raises(ImportError, match=r"fastsep\[cuda\]"):
        fs.encode(image, bank, device="cuda")
