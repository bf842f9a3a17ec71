"""Learning under the defaults from data with unknown pixels, extreme units, artefacts and uneven amplitudes."""

import json

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from skimage import data

import fastsep as fs
from fastsep import ConvolutionalDictionaryLearning as Estimator

for_all_methods = pytest.mark.parametrize("method", ["working-set", "split", "apg", "online"])
for_main_methods = pytest.mark.parametrize("method", ["working-set", "online"])
PHOTOS = reference.load_photo(192, 128).reshape(3, 64, 2, 64).swapaxes(1, 2).reshape(6, 64, 64)


def learn_briefly(images, **options):
    return fs.learn(images, 4, (5, 5), tol=0, max_iter=6, **options)


def compute_recovery(bank):
    return reference.match_filters(reference.WAVELETS, bank).min()


@for_all_methods
def test_nan_and_masked_pixels_equal_weights_of_zero(method, rng):
    is_unknown = rng.random(PHOTOS.shape) < 0.2
    is_unknown[0, :30] = True
    is_unknown[1] = True
    expected = learn_briefly(PHOTOS, weights=~is_unknown, method=method)
    masked = np.ma.masked_array(np.where(is_unknown, 1e6, PHOTOS), is_unknown)
    for images in masked.filled(np.nan), masked, iter(masked):
        actual = learn_briefly(images, method=method)
        assert_allclose(actual.bank.to_dense(), expected.bank.to_dense(), atol=1e-5)
        assert actual.objective == pytest.approx(expected.objective)
    with pytest.raises(ValueError, match="no pixel of images is known"):
        learn_briefly(PHOTOS * np.nan, method=method)


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_estimator_takes_nan_and_masked_values_as_unknown(method_name, rng):
    epochs = reference.synthesize_recording(rng).reshape(10, 2000)
    is_unknown = np.zeros(epochs.shape, bool)
    is_unknown[::2, 500:700] = True
    masked = np.ma.masked_array(np.where(is_unknown, 1e6, epochs), is_unknown)
    model = Estimator(4, 32)
    for _ in range(40 if method_name == "partial_fit" else 1):
        getattr(model, method_name)(masked)
    assert compute_recovery(model.bank_) > 0.95
    features = model.transform(masked.filled(np.nan))
    assert_array_equal(model.transform(masked).toarray(), features.toarray())
    assert np.std((model.inverse_transform(features) - epochs)[~is_unknown]) < 0.4 * epochs.std()


@for_all_methods
@pytest.mark.parametrize("scale", [2.0**-80, 2.0**66])
@pytest.mark.parametrize("lam", [None, 0.1])
def test_extreme_units_give_the_same_bank(method, scale, lam):
    expected = learn_briefly(PHOTOS, lam=lam, method=method)
    actual = learn_briefly(PHOTOS * np.float32(scale), lam=lam and lam * scale, method=method)
    assert actual.bank.dtype == np.float32
    assert_allclose(actual.bank.to_dense(), expected.bank.to_dense(), atol=1e-3)
    assert actual.lam / scale == pytest.approx(expected.lam, rel=1e-5)
    assert actual.objective / scale**2 == pytest.approx(expected.objective, rel=1e-3)
    assert_allclose(actual.history.objective / scale**2, expected.history.objective, rtol=1e-3)


def test_run_in_extreme_units_resumes(tmp_path):
    images = PHOTOS * np.float32(1e-24)
    fs.learn(images, 4, 5, tol=0, max_iter=3, checkpoint=tmp_path / "run.npz")
    resumed = learn_briefly(images, checkpoint=tmp_path / "run.npz")
    assert_array_equal(resumed.bank.to_dense(), learn_briefly(images).bank.to_dense())


@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
@pytest.mark.parametrize("units", ["tiny", "huge", "wide integers"])
def test_estimator_gives_the_same_filters_in_any_units(method_name, units):
    counts = np.round(PHOTOS * 255)
    converted = {"tiny": counts * 1e-24, "huge": counts * 1e20, "wide integers": counts.astype(np.int64) + 10**10}
    filters = []
    for samples in counts, converted[units]:
        model = Estimator(4, 5, tol=0, max_iter=3)
        for batch in samples[:3], samples[3:]:
            getattr(model, method_name)(batch)
        filters.append(model.components_)
    assert_allclose(filters[1], filters[0], atol=0.01)


@for_all_methods
@pytest.mark.parametrize(("amplitude", "length"), [(10, 30), (1e5, 30), (30, 800)])
def test_artefacts_neither_set_lam_nor_capture_a_filter(method, amplitude, length, rng):
    signal = reference.synthesize_recording(rng)
    expected_lam = fs.learn(signal, 3, 32, tol=0, max_iter=0).lam
    for start in 3000, 12_000:
        signal[start : start + length] += rng.normal(amplitude, amplitude, length)
    result = fs.learn(signal, 3, 32, method=method, tol=0, max_iter=80)
    assert result.lam == pytest.approx(expected_lam, rel=0.25)
    assert compute_recovery(result.bank) > 0.95


@for_main_methods
@pytest.mark.parametrize(
    "defect", ["hot pixels", "no-data patch", "strong patch", "strong image", "padding", "constant images"]
)
def test_defects_change_neither_lam_nor_the_quality_of_the_bank(method, defect, rng):
    images = list(PHOTOS.copy())
    if defect == "hot pixels":
        for image in images:
            image.flat[rng.integers(image.size, size=3)] = rng.uniform(200, 300, 3)
    elif defect == "no-data patch":
        images[0][5:15, 7:17] = 1e20
    elif defect == "strong patch":
        images[0][20:32, 20:32] += rng.normal(0, 50, (12, 12))
    elif defect == "strong image":
        images.append(rng.normal(0, 100, (64, 64)).astype(np.float32))
    elif defect == "padding":
        images = [np.pad(image - image.mean(), (0, 100)) for image in images]
    else:
        images += [np.full((64, 64), value, np.float32) for value in np.linspace(0.1, 0.9, 10)]
    expected, actual = (fs.learn(part, 8, 6, method=method, tol=0, max_iter=40) for part in (PHOTOS, images))
    assert actual.lam == pytest.approx(expected.lam, rel=0.25)
    expected_objective, objective = (
        fs.encode(PHOTOS, result.bank, expected.lam, channel_axis=0).objective for result in (expected, actual)
    )
    assert objective < 1.04 * expected_objective


@pytest.mark.parametrize("lam", [None, 0.3])
def test_rare_large_events_are_learned(lam, rng):
    maps = np.zeros((2, 60_000))
    maps[0, 1000::6000] = maps[1, 4000::6000] = 3
    signal = rng.normal(reference.WAVELETS.synthesize(maps), 0.01)
    assert compute_recovery(fs.learn(signal, 4, 32, lam, tol=0, max_iter=60).bank) > 0.95


def test_active_stretch_of_a_quiet_recording_is_learned(rng):
    signal = rng.normal(0, 0.002, 40_000)
    signal[10_000:16_000] += reference.synthesize_recording(rng, 6000, sigma=0)
    assert compute_recovery(fs.learn(signal, 4, 32, tol=0, max_iter=60).bank) > 0.95


def test_artefact_in_noise_with_rare_events_is_attenuated(rng):
    maps = np.zeros((2, 100_000))
    maps[0, 1000::6000] = maps[1, 4000::6000] = 1
    signal = rng.normal(reference.WAVELETS.synthesize(maps), 0.02)
    signal[50_000:50_020] += rng.normal(0, 30, 20)
    assert compute_recovery(fs.learn(signal, 4, 32, tol=0, max_iter=60).bank) > 0.95


def test_photographs_of_different_contrast_are_pooled_as_they_are():
    images = [getattr(data, name)()[:200, :200] for name in ("clock", "moon", "brick", "grass")]
    bank = fs.pretrained("separable-8")
    high_parts = [image - fs.encode(image, bank, 1e6).low for image in images]
    expected = 1.5 * np.sqrt(np.mean(np.square(high_parts)))
    assert fs.learn(images, 2, 8, tol=0, max_iter=0).lam == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("noise_calls", "sigma"),
    [([0], 0.001), (range(40), 0.001), ([0], 100), ([20, 30, 45], 100), (range(20, 40), 0.001)],
    ids=["weak first", "long weak start", "strong first", "strong later", "weak later"],
)
def test_partial_fit_follows_the_batches_with_content(noise_calls, sigma, rng):
    model = Estimator(4, 32)
    for call_index in range(50 + len(noise_calls)):
        signal = rng.normal(0, sigma, 8000) if call_index in noise_calls else reference.synthesize_recording(rng, 8000)
        model.partial_fit(signal.astype(np.float32).reshape(4, 2000))
    expected_lam = fs.learn(reference.synthesize_recording(rng), 4, 32, tol=0, max_iter=0).lam
    assert model.lam_ == pytest.approx(expected_lam, rel=0.3)
    assert compute_recovery(model.bank_) > 0.95


def test_checkpoint_without_robust_defaults_keeps_its_lam_and_lowpass(tmp_path, rng):
    path = tmp_path / "run.npz"
    signal = reference.synthesize_recording(rng, 4000)
    signal[2000:2020] += rng.normal(0, 30, 20)
    init = fs.DenseBank(rng.standard_normal((2, 32)))
    fs.learn(signal, init=init, kind="separable", lowpass=5, method="online", tol=0, max_iter=0, checkpoint=path)
    with np.load(path) as archive:
        arrays = dict(archive)
    options = json.loads(str(arrays["options"]))
    del options["robust"], options["recording"], options["baseline"]
    np.savez(path, **arrays | {"options": json.dumps(options)})
    expected_lam = 1.5 * np.sqrt(np.mean(np.square(signal - fs.encode(signal, init, 1e6, lowpass=5).low)))
    for max_iter in 1, 2:
        result = fs.learn(signal, init=init, method="online", tol=0, max_iter=max_iter, checkpoint=path)
        assert (result.bank.kind, result.n_iter) == ("separable", max_iter)
        assert result.lam == pytest.approx(expected_lam, rel=1e-4)
