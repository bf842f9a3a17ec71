"""Operations on `Codes`, held to NumPy's on the dense maps; and the residual, regions and files of a result."""

import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import reference
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, sparse

import fastsep as fs
from fastsep.cli.main import main

RELEASED = Path(__file__).with_name("released")
PHOTO = reference.load_photo(40, 50)
COLOR_PHOTO = np.dstack([PHOTO, PHOTO[::-1], PHOTO[:, ::-1]])


def create_maps(seed, shape=(4, 9, 11, 3)):
    rng = np.random.default_rng(seed)
    return (rng.integers(-2, 3, shape) * (rng.random(shape) < 0.4)).astype(np.float32)


MAPS = create_maps(0)
CODES = fs.Codes.from_dense(MAPS, (2,))
OPERATIONS = {
    "sum": lambda first, second: first + second,
    "difference": lambda first, second: first - second,
    "cancellation": lambda first, second: first - first,
    "product": lambda first, second: 2 * first + second * np.float32(0.5) - np.int8(3) * first,
    "zero factor": lambda first, second: 0 * first + 0 * second,
    "quotient": lambda first, second: -first / 4,
    "magnitude": lambda first, second: abs(first),
    "built-in sum": lambda first, second: sum([first, second, first]),
    "slices": lambda first, second: first[1:, 2:7, ::-3] + second[:3, -5:, 1:5],
}


def assert_equals_maps(codes, expected):
    assert type(codes) is fs.Codes
    assert codes.nnz == np.count_nonzero(expected)
    assert_array_equal(codes.to_dense(), expected, strict=True)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_arithmetic_equals_that_of_the_dense_maps(operation):
    other_maps = create_maps(1)
    codes = operation(CODES, fs.Codes.from_dense(other_maps, (2,)))
    assert_equals_maps(codes, operation(MAPS, other_maps))
    assert codes.channel_axis == (2,)
    assert_equals_maps(CODES, MAPS)


def test_dtype_widens_only_with_float64_codes():
    assert (np.float64(2) * CODES).dtype == np.float32
    assert_equals_maps(CODES + fs.Codes.from_dense(MAPS / np.float64(3), (2,)), MAPS + MAPS / np.float64(3))


@pytest.mark.parametrize(
    ("index", "channel_axis"),
    [
        (np.s_[:, 2:7, 3:], (2,)),
        (np.s_[::-1, 7:1:-2, -100:100:3, 1:], (2,)),
        (np.s_[[3, 0]], (2,)),
        (np.s_[np.array([True, False, True, True]), :4], (2,)),
        (np.s_[..., 1], ()),
        (np.s_[:, -1, ..., :2], (1,)),
    ],
)
def test_indexing_equals_that_of_the_dense_maps(index, channel_axis):
    assert_equals_maps(CODES[index], MAPS[index])
    assert CODES[index].channel_axis == channel_axis


def test_an_integer_keeps_the_axis_of_the_filters():
    assert_equals_maps(CODES[-1], MAPS[-1:])


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda: CODES + CODES[:, 1:], ValueError, "differ in shape"),
        (lambda: CODES - fs.Codes.from_dense(MAPS), ValueError, "differ in channel_axis"),
        (lambda: CODES + 1, TypeError, "unsupported operand"),
        (lambda: CODES * CODES, TypeError, "unsupported operand"),
        (lambda: MAPS * CODES, TypeError, "unsupported operand"),
        (lambda: CODES / 0, ValueError, "NaN or infinity"),
        (lambda: 3e38 * CODES, ValueError, "NaN or infinity"),
        (lambda: CODES[[0, 0]], IndexError, "each once"),
        (lambda: CODES[:, 5:5], IndexError, "selects nothing"),
        (lambda: CODES[:, 9], IndexError, "out of range"),
        (lambda: CODES[:, 0, 0], IndexError, "no spatial axis"),
        (lambda: CODES[:, :, :, :, :], IndexError, "4 axes"),
        (lambda: CODES[:, [1, 2]], TypeError, "slices and integers"),
        (lambda: CODES.select_pixels(np.ones((11, 9))), ValueError, "mask has shape"),
        (lambda: CODES.compute_activity(0), ValueError, "window"),
        (lambda: CODES.compute_activity((3, 3, 3)), ValueError, "window"),
        (lambda: np.asarray(CODES), TypeError, "to_dense"),
        (lambda: np.count_nonzero(CODES), TypeError, "to_dense"),
    ],
)
def test_invalid_operation_is_refused_with_its_cause(operation, error, message):
    with pytest.raises(error, match=message):
        operation()


def test_mask_selects_pixels_in_each_channel_or_in_all(rng):
    mask = rng.random(MAPS.shape[1:]) < 0.5
    assert_equals_maps(CODES.select_pixels(mask), MAPS * mask)
    assert_equals_maps(CODES.select_pixels(255 * mask[..., 0]), MAPS * mask[..., :1])


@pytest.mark.parametrize("window", [1, 3, 4, (2, 30)])
def test_activity_is_the_box_sum_of_the_magnitudes(window):
    expected = ndimage.correlate(np.abs(MAPS).sum(axis=0), np.ones((*np.broadcast_to(window, 2), 1)), mode="constant")
    assert_array_equal(CODES.compute_activity(window), expected, strict=True)
    assert_array_equal((0 * CODES).compute_activity(window), 0 * expected, strict=True)


def test_operations_allocate_no_dense_maps():
    codes = fs.Codes((100, 10**6, 10**6), [5, 7], [3, 10**11], [1.0, -2.0])
    tracemalloc.start()
    result = (abs(codes) + 2 * codes)[5:, 10**5 :, :7]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (result.filters.tolist(), result.positions.tolist(), result.values.tolist()) == ([2], [0], [-2.0])
    assert peak_bytes < 100_000


@pytest.mark.cuda
def test_codes_on_a_gpu_stay_there(cuda_device):
    backend = fs.backends.get_backend(cuda_device)
    xp = backend.array_namespace
    codes = fs.Codes.from_dense(xp.asarray(MAPS), (2,))
    mask = MAPS[0] > 0
    for operation in *OPERATIONS.values(), lambda first, second: first.select_pixels(mask)[[2, 1], ..., 0]:
        result = operation(codes, CODES)
        assert isinstance(result.values, xp.ndarray)
        assert_array_equal(backend.to_host(result.to_dense()), operation(CODES, CODES).to_dense())
    activity = codes.compute_activity(3)
    assert isinstance(activity, xp.ndarray)
    assert_array_equal(backend.to_host(activity), CODES.compute_activity(3))


@pytest.fixture(scope="module", params=["grey", "wrap", "colour bank"])
def result(request):
    if request.param == "colour bank":
        return fs.encode(np.moveaxis(COLOR_PHOTO, 2, 1), fs.pretrained("colour-8"), channel_axis=1)
    options = {"boundary": "wrap", "lowpass": None} if request.param == "wrap" else {}
    return fs.encode(COLOR_PHOTO, fs.pretrained(), channel_axis=-1, **options)


@pytest.mark.parametrize(
    "region", [np.s_[14:22], np.s_[:3, :2], np.s_[-1, ..., 2], np.s_[30:2:-3, 1::2, 1:], np.s_[2:, -2:], ()]
)
def test_region_equals_that_part_of_the_reconstruction(result, region):
    expected = result.reconstruct()[region]
    assert_allclose(result.reconstruct(region=region), expected, atol=1e-5, strict=True)
    out = np.zeros(expected.shape)
    assert result.reconstruct(region=region, out=out) is out
    assert_allclose(out, expected, atol=1e-5)


def test_region_of_an_image_beyond_memory_is_reconstructed():
    bank = fs.pretrained()
    codes = fs.Codes((len(bank), 10**6, 10**6), [5], [500 * 10**6 + 700], np.float32([2]))
    patch = fs.EncodedImage(codes, bank, "constant", None, 1.0).reconstruct(region=np.s_[494:506, 694:706])
    assert_allclose(patch, 2 * bank.to_dense()[5], atol=1e-6)


def test_residual_is_that_of_the_image_as_it_was_coded():
    image = (255 * PHOTO).astype(np.uint8)
    result = fs.encode(image, fs.pretrained(), 10)
    expected = image - result.reconstruct()
    image[:] = 0
    assert_array_equal(result.residual, expected, strict=True)
    assert_array_equal(pickle.loads(pickle.dumps(result)).residual, expected)
    assert np.square(expected).sum() / 2 + 10 * np.abs(result.codes.values).sum() == pytest.approx(result.objective)


def test_residual_is_nan_at_unknown_pixels():
    image = np.ma.masked_greater(PHOTO, 0.6)
    assert_array_equal(np.isnan(fs.encode(image, fs.pretrained()).residual), image.mask)


def test_residual_with_an_operator_is_that_of_the_measurements():
    operator = sparse.eye_array(PHOTO.size, format="csr")[::2]
    measurements = PHOTO[:, ::2]
    result = fs.encode(measurements, fs.pretrained(), 0.05, operator=operator, shape=PHOTO.shape, tol=0, max_iter=2)
    assert_allclose(result.residual, measurements - result.reconstruct()[:, ::2], atol=1e-6, strict=True)


def test_residual_of_a_released_pickle_names_the_alternative():
    with pytest.raises(AttributeError, match="subtract reconstruct"):
        _ = pickle.loads((RELEASED / "objects.pickle").read_bytes())["encode_result"].residual


def test_saved_result_reconstructs_the_image_in_python_and_in_the_command(result, tmp_path):
    result.save(tmp_path / "result.npz")
    loaded = fs.load(tmp_path / "result.npz")
    for encoded in loaded, pickle.loads(pickle.dumps(loaded)):
        assert_equals_maps(encoded.codes, result.codes.to_dense())
        assert_array_equal(encoded.reconstruct(), result.reconstruct(), strict=True)
        assert (encoded.lam, encoded.boundary) == (result.lam, result.boundary)
    run = CliRunner().invoke(main, ["decode", str(tmp_path / "result.npz"), "-o", str(tmp_path / "decoded.npy")])
    assert run.exit_code == 0, run.output
    assert_array_equal(np.load(tmp_path / "decoded.npy"), result.reconstruct())


def test_file_of_the_command_is_codes_and_reconstructs():
    loaded = fs.load(RELEASED / "encoded-tif.npz")
    assert isinstance(loaded, fs.Codes)
    assert_equals_maps(2 * loaded, 2 * loaded.codes.to_dense())
    expected = np.load(RELEASED / "expected.npz")["encoded-tif"]
    assert_allclose(loaded.reconstruct().reshape(expected.shape).clip(0), expected, atol=1)


@pytest.mark.parametrize(
    ("name", "value"), [("low", np.zeros(3)), ("low", np.array("text")), ("boundary", "mirror"), ("lam", None)]
)
def test_damaged_result_file_is_refused(name, value, tmp_path):
    arrays = dict(np.load(RELEASED / "encoded-tif.npz")) | {name: value}
    np.savez(tmp_path / "bad.npz", **{key: array for key, array in arrays.items() if array is not None})
    with pytest.raises(ValueError, match=f"bad.npz is damaged.*{name}"):
        fs.load(tmp_path / "bad.npz")
