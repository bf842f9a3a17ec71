import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence
from skimage import data, io

import fastsep as fs
from fastsep.learning.initialization import recenter_filters

for_batch_methods = pytest.mark.parametrize("method", ["working-set", "split", "apg"])
for_all_methods = pytest.mark.parametrize("method", ["working-set", "split", "apg", "online"])
for_both_kinds = pytest.mark.parametrize("kind", ["separable", "dense"])
PHOTOS = [reference.load_photo(60, 70), reference.load_photo(200, 50)[130:], reference.load_photo(90, 160)[:, 100:]]


def compute_coding_objective(bank, images, lam):
    return sum(fs.encode(image, bank, lam, tol=0.01).objective for image in images)


def learn_briefly(images, size=5, n_filters=3, **options):
    return fs.learn(images, n_filters, size, tol=0, max_iter=2, **options).bank


def assert_unit_norm(bank):
    assert_allclose(np.linalg.norm(bank.to_dense().reshape(len(bank), -1), axis=1), 1, atol=1e-5)


@for_both_kinds
@pytest.mark.parametrize(("size", "shape"), [((7, 7), (96, 96)), ((24,), (6000,)), ((4, 4, 5), (24, 24, 24))])
def test_planted_filters_are_recovered(kind, size, shape, rng):
    planted = reference.create_random_bank(kind, 3, size, rng)
    images = reference.create_planted_images(planted, [shape] * 6, rng)
    result = fs.learn(images, 5, tuple(length + 2 for length in size), kind=kind, boundary="wrap", lowpass=None)
    assert result.converged
    assert reference.match_filters(planted, result.bank).min() > 0.97


@for_batch_methods
@for_both_kinds
def test_every_method_learns_from_mixed_sizes(method, kind):
    default_result = fs.learn(PHOTOS, 6, (5, 6), 0.1, kind=kind)
    result = fs.learn(PHOTOS, 6, (5, 6), 0.1, kind=kind, method=method)
    initial_bank = fs.learn(PHOTOS, 6, (5, 6), 0.1, kind=kind, tol=0, max_iter=0).bank
    assert (result.bank.kind, result.bank.size, result.bank.dtype) == (kind, (5, 6), np.float32)
    assert_unit_norm(result.bank)
    objective = compute_coding_objective(result.bank, PHOTOS, 0.1)
    assert objective < 1.04 * default_result.objective
    assert objective < 0.9 * compute_coding_objective(initial_bank, PHOTOS, 0.1)
    assert result.objective == pytest.approx(objective, rel=0.02)


def test_mean_over_the_batches_scores_below_the_last_step(tmp_path):
    photo = reference.load_photo(400, 400)
    path = tmp_path / "run.npz"
    result = fs.learn(photo, 6, 6, kind="dense", batch_pixels=30_000, tol=0, max_iter=15, checkpoint=path)
    with np.load(path) as arrays:
        last_bank = fs.DenseBank(arrays["iterate.bank.filters"])
    assert_unit_norm(result.bank)
    objective = compute_coding_objective(result.bank, [photo], result.lam)
    assert objective < compute_coding_objective(last_bank, [photo], result.lam)
    assert result.objective == pytest.approx(objective, rel=0.002)


def test_strict_recentring_never_reverses_a_shift():
    filters = np.float32([[2, 1, 4, 4, 4, 4, 4, 4, 4, 4, 0, 0], [0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4]])
    filters /= np.linalg.norm(filters, axis=1, keepdims=True)
    assert_array_equal(recenter_filters(filters.copy(), 1), [[1], [-1]])
    assert_array_equal(recenter_filters(filters.copy(), 1, is_strict=True), [[0], [-1]])


def test_split_learns_from_a_long_signal(rng):
    planted = reference.create_random_bank("separable", 2, (12,), rng)
    signals = reference.create_planted_images(planted, [(20_000,)], rng)
    bank = fs.learn(signals, 4, 16, method="split", lowpass=None, tol=0, max_iter=60).bank
    assert bank.kind == "separable"
    assert reference.match_filters(planted, bank).max() > 0.99


def test_split_refuses_to_wrap_mixed_sizes():
    with pytest.raises(ValueError, match='method="apg"'):
        fs.learn(PHOTOS, method="split", boundary="wrap")


def test_first_iteration_learns_if_no_correlation_exceeds_the_continuation_start(rng):
    images = rng.uniform(-1, 1, (3, 20, 20))
    initial, updated = (fs.learn(images, 2, 3, lowpass=None, tol=0, max_iter=count).objective for count in (0, 1))
    assert updated < initial


@for_batch_methods
def test_huge_lam_warns_and_leaves_finite_filters(method):
    with pytest.warns(fs.ConvergenceWarning, match="no code is non-zero"):
        assert_unit_norm(fs.learn(PHOTOS, 3, 4, 1e6, method=method).bank)


@for_batch_methods
def test_unused_filter_is_reseeded(method, rng):
    # The rows are constant, so a filter that sums to zero along them never correlates.
    images = [np.repeat(rng.standard_normal((40, 1)) * (rng.random((40, 1)) < 0.3), 30, axis=1) for _ in range(3)]
    init = fs.SeparableBank(np.ones((2, 4)), [[1, 1, 1, 1], [1, -1, 1, -1]])
    options = {"init": init, "method": method, "boundary": "wrap", "lowpass": None, "tol": 0}
    assert fs.learn(images, max_iter=1, **options).bank.factors[1][1].sum() == pytest.approx(0, abs=1e-6)
    assert abs(fs.learn(images, max_iter=8, **options).bank.factors[1][1].sum()) > 1


@for_all_methods
@pytest.mark.parametrize("variant", ["equal", "negated and perturbed", "shifted"])
def test_duplicate_filters_are_separated(method, variant, rng):
    first = np.pad(reference.WAVELETS.to_dense()[0], 4)
    second = {
        "equal": first,
        "negated and perturbed": rng.normal(-first, 0.003),
        "shifted": np.roll(first, 1),
    }[variant]
    signal = reference.synthesize_recording(rng)
    bank = fs.learn(signal, init=fs.DenseBank([first, second]), method=method, tol=0, max_iter=80).bank
    assert reference.match_filters(reference.WAVELETS, bank).min() > 0.9


@for_batch_methods
@for_both_kinds
def test_bank_depends_on_the_seed_and_not_on_workers_or_units(method, kind):
    images = [reference.load_photo(200, 160)[start : start + 130].astype(float) for start in range(0, 60, 12)]

    def learn_filters(scale=1, **options):
        scaled_images = [image * scale for image in images]
        return fs.learn(scaled_images, 8, 6, kind=kind, method=method, tol=0, max_iter=3, **options).bank.to_dense()

    expected = learn_filters(workers=1)
    assert_array_equal(learn_filters(workers=2), expected)
    assert_allclose(learn_filters(scale=2**-20), expected, atol=1e-6)
    assert not np.allclose(learn_filters(rng=1), expected, atol=0.01)


@for_batch_methods
def test_pixels_of_weight_zero_do_not_affect_the_bank(method, rng):
    masks = [rng.random(image.shape) < 0.7 for image in PHOTOS]

    def learn_with_fill(value):
        images = [np.where(mask, image, np.float32(value)) for image, mask in zip(PHOTOS, masks, strict=True)]
        return fs.learn(images, 4, 5, weights=masks, method=method, tol=0, max_iter=12)

    result = learn_with_fill(1e6)
    assert_array_equal(learn_with_fill(np.nan).bank.to_dense(), result.bank.to_dense())
    assert result.history.objective[-1] < result.history.objective[0]


@pytest.mark.parametrize(
    ("init_kind", "kind", "expected_kind"),
    [
        ("dense", None, "dense"),
        ("mixed", None, "dense"),
        ("separable", None, "separable"),
        ("chain", None, "chains"),
        ("dense", "separable", "separable"),
    ],
)
def test_kind_follows_init_unless_given(init_kind, kind, expected_kind, rng):
    init = reference.create_random_bank(init_kind, 3, (5, 5), rng)
    assert learn_briefly(PHOTOS, init=init, kind=kind).kind == expected_kind


def test_all_forms_of_a_training_set_give_one_bank(tmp_path):
    planes = [(reference.load_photo(40, 150)[:, start : start + 50] * 255).astype("u1") for start in (0, 50, 100)]
    color_image = np.dstack(planes)
    color_forms = [color_image, [color_image], color_image[None]]
    io.imsave(tmp_path / "é 1.PNG", color_image)
    expected = learn_briefly(planes).to_dense()
    for images in np.stack(planes), iter(planes), [tmp_path / "é 1.PNG"], tmp_path:
        assert_allclose(learn_briefly(images).to_dense(), expected, atol=1e-4)
    for images in color_forms:
        assert_allclose(learn_briefly(images, channel_axis=-1).to_dense(), expected, atol=1e-4)
        with pytest.raises(ValueError, match="channel_axis"):
            learn_briefly(images)
    assert learn_briefly(planes[0]).size == (5, 5)
    assert learn_briefly(planes[0], (5,)).size == (5,)
    assert learn_briefly(planes[0][:2]).size == (5,)


def test_iterator_may_reuse_its_buffer(rng):
    images = rng.standard_normal((3, 20, 20))
    buffer = np.empty((20, 20))
    iterator = (np.positive(image, out=buffer) for image in images)
    assert_array_equal(learn_briefly(iterator, lowpass=None).to_dense(), learn_briefly(images, lowpass=None).to_dense())


def test_frames_of_an_open_file_share_one_weight_array(tmp_path, rng):
    stack = rng.integers(0, 255, (5, 20, 22), np.uint8)
    weights = rng.random((20, 22))
    io.imsave(tmp_path / "stack.tif", stack)
    expected = learn_briefly(list(stack), (3, 3), weights=weights).to_dense()
    with Image.open(tmp_path / "stack.tif") as file:
        for images in ImageSequence.Iterator(file), [tmp_path / "stack.tif"]:
            assert_allclose(learn_briefly(images, (3, 3), weights=weights).to_dense(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [((40, 500), None), ((125, 160), None), ((10, 8, 250), None), ((4, 40, 125), None), ((40, 4, 125), 1)],
)
@pytest.mark.parametrize("has_drift", [False, True])
def test_epochs_are_not_taken_for_images(shape, channel_axis, has_drift, rng):
    epochs = (reference.synthesize_recording(rng) + has_drift * np.linspace(0, 50, 20_000)).reshape(shape)
    with pytest.raises(ValueError, match=r"may hold signals; pass size=\(16,\)"):
        learn_briefly(epochs, 16, channel_axis=channel_axis)
    assert learn_briefly(epochs, (16,), channel_axis=0).size == (16,)
    assert learn_briefly(epochs, (16, 16), channel_axis=channel_axis).size == (16, 16)


@pytest.mark.parametrize("name", ["camera", "brick", "grass", "text", "page", "moon", "clock"])
def test_photographs_are_taken_for_images(name, rng):
    image = getattr(data, name)()
    for images in image, image[:60], rng.normal(image, 50), np.stack([image[:64, :64], image[1:65, :64]] * 3):
        assert fs.learn(images, 2, 8, tol=0, max_iter=0).bank.size == (8, 8)


@pytest.mark.parametrize(("image_count", "step"), [(6, 60), (24, 17), (12, 1)])
@pytest.mark.parametrize("size", [5, (5, 5)])
def test_stack_along_the_last_axis_needs_channel_axis(image_count, step, size):
    images = [data.camera()[200:264, step * index :][:, :64] for index in range(image_count)]
    with pytest.raises(ValueError, match="channel_axis=-1"):
        learn_briefly(np.dstack(images), size)
    actual = learn_briefly(np.dstack(images), size, channel_axis=-1)
    assert_allclose(actual.to_dense(), learn_briefly(images, size).to_dense(), atol=1e-4)
