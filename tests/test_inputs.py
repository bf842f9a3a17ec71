"""Arrays in every layout and dtype, and invalid arguments, through every public call."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from PIL import Image

import fastsep as fs

BANK = fs.pretrained("separable-8")
IMAGE = reference.load_photo(33, 40)
MASK = np.random.default_rng(0).random(IMAGE.shape) < 0.3
HUGE = np.broadcast_to(np.float32(1), (10**6, 10**6))
CALLS = {
    "convolve": BANK.convolve,
    "analyze": BANK.analyze,
    "encode": lambda image: fs.encode(image, BANK).reconstruct(),
    "encode all": lambda image: fs.encode(image, BANK, 2.0, lowpass=None, tol=0, max_iter=2).reconstruct(),
    "admm": lambda image: fs.encode(image, BANK, lowpass=None, solver="admm", tol=0, max_iter=2).reconstruct(),
    "fista": lambda image: fs.encode(image, BANK, lowpass=None, solver="fista", tol=0, max_iter=2).reconstruct(),
    "learn": lambda image: fs.learn([image], 2, 5, tol=0, max_iter=2).bank.to_dense(),
    "denoise": fs.denoise,
    "denoise l1": lambda image: fs.denoise(image, 0.1, method="l1"),
    "inpaint": lambda image: fs.inpaint(image, np.broadcast_to(False, image.shape) if image is HUGE else MASK),
}
RESTORING_CALLS = {"denoise", "denoise l1", "inpaint"}  # these keep the dtype of the image
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
def test_any_layout_gives_the_plain_result(call, tmp_path):
    image = IMAGE.copy()
    before = IMAGE.copy()
    expected = call(image)
    assert_array_equal(image, before)
    assert image.flags.writeable
    assert not np.shares_memory(expected, image)
    np.save(tmp_path / "image.npy", image)
    forms = [
        np.asfortranarray(image),
        image[::-1, ::-1].copy()[::-1, ::-1],
        image.astype(">f4"),
        np.frombuffer(b"x" + image.tobytes(), np.float32, offset=1).reshape(image.shape),
        np.load(tmp_path / "image.npy", mmap_mode="r"),
        Image.fromarray(image),
    ]
    for form in forms:
        assert_array_equal(call(form), expected, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_precision_follows_the_image(name):
    call = CALLS[name]
    assert call(IMAGE).dtype == np.float32
    assert call(IMAGE.astype(float)).dtype == np.float64
    expected_dtype = np.uint8 if name in RESTORING_CALLS else np.float32
    assert call((IMAGE * 255).astype(np.uint8)).dtype == expected_dtype


@each_call
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.where(MASK, IMAGE, -np.inf), "image.* infinity"),
        (IMAGE.astype(complex), "image.* real numbers"),
        (IMAGE[:0], "image.* empty"),
        ([[1, 2], [3]], "image.* rectangular"),
        (np.dstack([IMAGE] * 3), "channel_axis"),
    ],
)
def test_an_invalid_image_is_named(call, image, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(image)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_invalid_value_in_a_large_array_is_found(dtype):
    signal = np.full(2**20 + 77, -np.finfo(dtype).max, dtype)
    delta = fs.DenseBank([[1.0]])
    assert_array_equal(delta.convolve(signal)[0], signal)
    for index, value in (0, np.inf), (70000, np.inf), (-1, -np.inf):
        modified = signal.copy()
        modified[index] = value
        with pytest.raises(ValueError, match="infinity"):
            delta.convolve(modified)
        modified[index] = np.nan
        assert_array_equal(delta.convolve(modified)[0], modified)


@each_call
def test_a_job_that_cannot_fit_is_refused_with_its_size(call):
    with pytest.raises(MemoryError, match=r"[\d,.]+ GB"):
        call(HUGE)


@pytest.mark.parametrize(
    "options",
    [
        {"lam": -1},
        {"lam": np.nan},
        {"lam": "0.1"},
        {"bank": np.ones((2, 3, 3))},
        {"solver": "cg"},
        {"boundary": "reflect"},
        {"lowpass": -1},
        {"lowpass": "high"},
        {"penalty": "l2"},
        {"tol": -1},
        {"max_iter": 1.5},
        {"weights": np.ones((3, 3))},
        {"weights": -np.ones(IMAGE.shape)},
        {"weights": np.zeros(IMAGE.shape)},
        {"l1_weights": np.ones(5)},
        {"init": np.zeros((36, 3, 3))},
        {"garrote": 2},
        {"relaxation": 2},
        {"channel_axis": 5},
        {"workers": 0},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_invalid_option_of_encode_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fs.encode(IMAGE, **{"bank": BANK, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"images": []},
        {"images": [IMAGE, IMAGE[0]]},
        {"n_filters": 0},
        {"size": (3, 0)},
        {"kind": "round"},
        {"method": "ksvd"},
        {"init": BANK, "size": 5},
        {"weights": [MASK, MASK]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_invalid_option_of_learn_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fs.learn(**{"images": [IMAGE], **options})
