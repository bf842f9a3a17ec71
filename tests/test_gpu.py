"""What only a real GPU shows: whole solves, concurrent blocks, streams and PyTorch. These run only with `--gpu`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs

pytestmark = [pytest.mark.gpu, pytest.mark.cuda]


@pytest.fixture
def cupy():
    return __import__("cupy")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def apply_highpass(image):
    return image - fs.encode(image, fs.pretrained(), tol=0, max_iter=0).low


@pytest.mark.parametrize(
    ("bank_name", "dtype", "options"),
    [
        ("separable-12", np.float32, {}),
        ("separable-12", np.float32, {"boundary": "wrap", "lam": 0.02}),
        ("separable-12", np.float32, {"positive": True}),
        ("separable-12", np.float64, {}),
        ("separable-16", np.float32, {}),
        ("dense-8", np.float32, {"boundary": "wrap"}),
        ("separable-12", np.float32, {"weights": np.random.default_rng(0).uniform(-1, 2, (203, 131)).clip(0)}),
        ("separable-12", np.float32, {"l1_weights": np.linspace(0.5, 2, 36)}),
        ("separable-12", np.float32, {"solver": "fista"}),
        ("separable-12", np.float32, {"solver": "admm"}),
    ],
)
def test_optimum_is_that_of_the_cpu_and_repeats_exactly(bank_name, dtype, options):
    bank = fs.pretrained(bank_name)
    image = apply_highpass(reference.load_photo(203, 131)).astype(dtype)
    options = {"lam": 0.05, "lowpass": None, "tol": 1e-3, "max_iter": 5000} | options
    result, repeated = (fs.encode(image, bank, device="cuda", **options) for _ in range(2))
    assert result.objective == pytest.approx(fs.encode(image, bank, **options).objective, rel=5e-5)
    objective, _ = reference.compute_certificate(
        bank.to_dense(),
        image,
        result.codes.to_dense(),
        result.lam,
        result.boundary,
        options.get("weights", 1.0),
        np.reshape(options.get("l1_weights", 1.0), (-1, 1, 1)),
    )
    assert result.objective == pytest.approx(objective, rel=1e-5)
    assert_array_equal(result.history.objective, repeated.history.objective)
    assert_array_equal(result.codes.values, repeated.codes.values)


def test_more_tiles_than_the_gpu_runs_at_once_repeat_exactly(cupy):
    image = cupy.asarray(np.tile(reference.load_photo(400, 300), (5, 7)))
    results = [fs.encode(image, fs.pretrained(), 0.02) for _ in range(4)]
    for result in results[1:]:
        assert_array_equal(result.codes.values.get(), results[0].codes.values.get())
        assert_array_equal(result.reconstruct().get(), results[0].reconstruct().get())
    residual = (image - result.reconstruct()).get().astype(float)
    objective = np.square(residual).sum() / 2 + 0.02 * float(abs(result.codes.values).sum(dtype=float))
    assert result.objective == pytest.approx(objective, rel=1e-5)


def test_dense_codes_outgrow_the_first_lists(rng):
    """More codes than pixels are listed."""
    image = rng.standard_normal((70, 50), np.float32)
    options = {"lowpass": None, "tol": 0, "max_iter": 60}
    result = fs.encode(image, fs.pretrained(), 0.01, device="cuda", **options)
    objective, _ = reference.compute_certificate(
        fs.pretrained().to_dense(), image, result.codes.to_dense(), 0.01, "constant"
    )
    assert result.codes.nnz > image.size
    assert result.objective == pytest.approx(objective, rel=1e-4)
    assert result.objective < 1.2 * fs.encode(image, fs.pretrained(), 0.01, **options).objective


@pytest.mark.parametrize("kind", ["separable", "dense"])
def test_learning_recovers_planted_filters_and_repeats_exactly(cupy, rng, kind):
    planted = reference.create_random_bank("separable", 3, (5, 5), rng, np.float32)
    images = [
        cupy.asarray(image.astype(np.float32))
        for image in reference.create_planted_images(planted, [(200, 150), (90, 210)], rng)
    ]
    options = {"kind": kind, "lowpass": None, "boundary": "wrap", "batch_pixels": 10_000}
    result, repeated = (fs.learn(images, 6, 7, **options) for _ in range(2))
    assert reference.match_filters(planted, result.bank).min() > 0.95
    assert_array_equal(result.bank.to_dense(), repeated.bank.to_dense())


def test_learning_from_tensors_is_as_good_as_on_the_cpu(torch):
    images = np.stack([reference.load_photo(256, 256), reference.load_photo(256, 256).T])
    result = fs.learn(torch.as_tensor(images).cuda(), 16, 8, 0.1)
    assert result.objective == pytest.approx(fs.learn(images, 16, 8, 0.1).objective, rel=0.02)


def test_tensors_come_back_as_tensors(torch):
    image = reference.load_photo()
    bank = fs.pretrained()
    tensor = torch.as_tensor(image.T.copy()).cuda().T.requires_grad_()
    expected = fs.encode(image, bank, device="cuda")
    result = fs.encode(tensor, bank)
    maps = bank.convolve(tensor)
    codes = result.codes
    for array in maps, bank.synthesize(maps), codes.values, codes.filters, codes.to_dense(), result.low:
        assert isinstance(array, torch.Tensor)
        assert array.is_cuda
    assert_allclose(maps.cpu(), bank.convolve(image), atol=1e-5)
    assert_array_equal(result.reconstruct().cpu(), result.reconstruct(out=torch.empty(image.shape).cuda()).cpu())
    assert_allclose(result.reconstruct().cpu(), expected.reconstruct(), atol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(result)).reconstruct(), expected.reconstruct(), atol=1e-5)
    assert isinstance(fs.Codes.from_dense(codes.to_dense()).positions, torch.Tensor)
    assert fs.encode(tensor, bank, init=result, weights=torch.ones_like(tensor)).n_iter <= 1
    assert_allclose(bank.convolve(tensor.bfloat16()).cpu(), bank.convolve(image), atol=0.1)
    assert fs.encode(torch.zeros(20, 20).cuda(), bank).reconstruct().count_nonzero() == 0


def test_tensors_and_cupy_arrays_do_not_mix(cupy, torch):
    with pytest.raises(TypeError, match="not both"):
        fs.encode(cupy.ones((20, 20)), fs.pretrained(), weights=torch.ones(20, 20).cuda())


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_work_is_ordered_on_the_callers_stream(request, library):
    """The input is written only after a long job on a stream that does not synchronise with the default one."""
    module = request.getfixturevalue(library)
    image = reference.load_photo()
    bank = fs.pretrained()
    expected = fs.encode(image, bank, 0.1, device="cuda").objective
    expected_maps = bank.convolve(image, device="cuda")
    options = {"device": "cuda"} if library == "torch" else {}
    stream = module.cuda.Stream() if library == "torch" else module.cuda.Stream(non_blocking=True)
    with stream:
        source = module.asarray(image, **options)
        matrix = module.zeros((8192, 8192), dtype=module.float32, **options)
        for call in bank.convolve, lambda image: fs.encode(image, bank, 0.1):
            late_image = module.zeros_like(source)
            late_image += source + (matrix @ matrix)[0, 0]
            result = call(late_image)
            if call == bank.convolve:
                assert bool((result == module.asarray(expected_maps, **options)).all())
        assert result.objective == expected


def test_threads_on_their_own_streams_give_the_results_of_a_series(cupy):
    images = [np.roll(reference.load_photo(300, 300), 9 * shift) for shift in range(4)]

    def encode_on_new_stream(image):
        with cupy.cuda.Stream(non_blocking=True):
            return fs.encode(cupy.asarray(image), fs.pretrained()).objective

    expected = list(map(encode_on_new_stream, images))
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(encode_on_new_stream, 3 * images)) == 3 * expected
