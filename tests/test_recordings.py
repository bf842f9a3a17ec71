"""With default options, the waveforms and events of a recording are found in spite of noise, drift and defects."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import fastsep as fs
from fastsep.backends.common.smoothing_spline import fit_smoothing_splines

TAP_COUNT = 40
PHASES = np.linspace(-1, 1, TAP_COUNT)
WAVEFORMS = np.array([np.sin(8 * PHASES) * np.exp(-8 * PHASES**2), np.exp(-20 * PHASES**2)])
WAVEFORMS /= np.linalg.norm(WAVEFORMS, axis=1, keepdims=True)
MULTICHANNEL = {"channel_axis": 0, "multichannel": True}


class Planted(NamedTuple):
    recording: np.ndarray
    bank: fs.Bank
    maps: np.ndarray


def plant_events(rng, channel_count=8, length=8000, noise=0.08, drift=2.0):
    patterns = rng.standard_normal((2, channel_count))
    patterns[:, -1] = 0
    patterns /= np.linalg.norm(patterns, axis=1, keepdims=True)
    bank = fs.SeparableBank(WAVEFORMS.astype("f4"), channels=patterns.astype("f4"))
    maps = np.zeros((2, length), "f4")
    for codes in maps:
        positions = np.arange(50, length - 200, 200)
        codes[positions + rng.integers(150, size=len(positions))] = rng.uniform(1, 2, len(positions))
    recording = rng.normal(bank.synthesize(maps, channel_axis=0), noise)
    recording += drift * np.sin(np.arange(length) / 400 + rng.uniform(0, 6, (channel_count, 1)))
    return Planted(recording.astype("f4"), bank, maps)


def compute_correlation(first, second):
    """At the best shift in time."""
    return np.abs(
        sum(map(np.correlate, np.atleast_2d(first), np.atleast_2d(second), itertools.repeat("full"), strict=False))
    ).max()


def measure_recovery(planted, learned):
    """The correlation of the planted atom that is found worst."""
    return min(max(compute_correlation(atom, taps) for taps in learned.to_dense()) for atom in planted.to_dense())


def compute_f1_score(events, maps):
    filters, positions = maps.nonzero()
    is_match = (events["filter"] == filters[:, None]) & (np.abs(events["axis_0"] - positions[:, None]) <= 2)
    return 2 * is_match.any(axis=1).sum() / (len(events) + len(positions))


@pytest.mark.parametrize(
    "options", [{}, {"positive": True}, {"kind": "dense"}, {"method": "online"}, {"lam": 0.4}], ids=str
)
def test_planted_atoms_are_found_centred(options, rng):
    planted = plant_events(rng, noise=0.05)
    bank = fs.learn(planted.recording, 2, TAP_COUNT, **MULTICHANNEL, **options).bank
    assert measure_recovery(planted.bank, bank) > 0.98
    centroids = np.square(bank.to_dense()).sum(axis=1) @ np.arange(TAP_COUNT)
    assert_allclose(centroids, TAP_COUNT / 2, atol=3)


def test_atoms_are_found_in_drifting_epochs_of_many_channels(rng):
    planted = plant_events(rng, channel_count=24)
    epochs = planted.recording.reshape(24, 20, -1).swapaxes(0, 1)
    result = fs.learn(epochs, 2, TAP_COUNT, channel_axis=1, multichannel=True)
    assert measure_recovery(planted.bank, result.bank) > 0.98
    assert len(result.encode(epochs, channel_axis=(0, 1)).codes.find_events()) == pytest.approx(78, abs=6)


@pytest.mark.parametrize(("noise", "is_optimum_split"), [(0.003, False), (0.08, True)])
def test_each_planted_event_gives_one_event_within_the_certificate(noise, is_optimum_split, rng):
    planted = plant_events(rng, noise=noise)
    result = fs.encode(planted.recording, planted.bank, channel_axis=0)
    assert compute_f1_score(result.codes.find_events(), planted.maps) > 0.97
    residual = planted.recording - result.reconstruct().astype(float)
    objective = np.sum(residual**2) / 2 + result.lam * np.abs(result.codes.values).sum()
    assert result.objective == pytest.approx(objective, rel=1e-4)
    filters = planted.bank.to_dense().swapaxes(0, 1)
    correlations = sum(reference.analyze(taps, row, "constant") for taps, row in zip(filters, residual, strict=True))
    dual_point = residual * min(result.lam / np.abs(correlations).max(), 1)
    assert np.sum(dual_point * (planted.recording - result.low - dual_point / 2)) > 0.949 * objective
    optimum = fs.encode(planted.recording, planted.bank, result.lam, channel_axis=0, tol=1e-5)
    assert result.objective < 1.002 * optimum.objective
    max_code_count = 1.03 * np.count_nonzero(planted.maps)
    assert result.codes.nnz < max_code_count
    assert (optimum.codes.nnz > max_code_count) == is_optimum_split


@pytest.mark.parametrize(("noise", "pole"), [(1.0, 0.0), (0.012, 0.9)], ids=["white alone", "coloured with events"])
def test_noise_gives_few_events(noise, pole, rng):
    planted = plant_events(rng, noise=0.03, drift=0)
    background = signal.lfilter([1], [1, -pole], rng.normal(0, noise, planted.recording.shape)).astype("f4")
    recording = background + (planted.recording if pole else 0)
    events = fs.encode(recording, planted.bank, channel_axis=0).codes.find_events()
    assert len(events) == pytest.approx(78 if pole else 0, abs=6)


@pytest.mark.parametrize("defect", ["noisy channel", "dead channel", "bursts", "steps", "gap"])
def test_a_defect_changes_neither_the_atoms_nor_lam(defect, rng):
    planted = plant_events(rng)
    recording = planted.recording.copy()
    if defect == "noisy channel":
        recording[-1] = rng.normal(0, 50, recording.shape[1])
    elif defect == "dead channel":
        recording[-1] = np.nan
    elif defect == "gap":
        recording[:, 3000:4000] = np.nan
    else:
        for start in 1000, 5100:
            recording[:, start : start + 60] += rng.normal(0, 20, (len(recording), 60 if defect == "bursts" else 1))
    result = fs.learn(recording, 2, TAP_COUNT, **MULTICHANNEL)
    assert measure_recovery(planted.bank, result.bank) > 0.97
    expected_lam = fs.encode(planted.recording, planted.bank, channel_axis=0).lam
    assert result.lam == pytest.approx(expected_lam, rel=0.25)
    assert fs.encode(recording, planted.bank, channel_axis=0).lam == pytest.approx(expected_lam, rel=0.25)


def test_a_strong_channel_that_holds_events_is_coded(rng):
    planted = plant_events(rng, drift=0)
    gains = np.where(np.arange(8) == np.abs(planted.bank.channels[0]).argmax(), 30, 1).astype("f4")
    recording = gains[:, None] * rng.normal(planted.bank.synthesize(planted.maps, channel_axis=0), 0.002).astype("f4")
    result = fs.encode(recording, planted.bank, channel_axis=0)
    assert np.std((recording - result.low)[gains.argmax()]) > 0.9 * recording[gains.argmax()].std()


@pytest.mark.parametrize("noise", [0.002, 0.08])
def test_spare_filters_are_no_shifted_copies(noise, rng):
    planted = plant_events(rng, noise=noise)
    bank = fs.learn(planted.recording, 5, 60, **MULTICHANNEL).bank
    assert measure_recovery(planted.bank, bank) > 0.97
    assert max(itertools.starmap(compute_correlation, itertools.combinations(bank.to_dense(), 2))) < 0.9


def test_the_baseline_follows_the_drift_to_the_ends_and_leaves_a_slow_waveform(rng):
    bank = fs.DenseBank([np.hanning(80).astype("f4")])
    maps = np.zeros((1, 3005), "f4")
    maps[0, 300::600] = 1
    drift = 3 + np.linspace(0, 10, 3005) + np.sin(np.arange(3005) / 1000)
    recording = rng.normal(bank.synthesize(maps) + drift, 0.02).astype("f4")
    assert_allclose(fs.encode(recording, bank).low, drift, atol=0.03)
    assert np.abs(fs.encode(recording, bank, lowpass=80**2).low - drift).max() > 0.15


@pytest.mark.parametrize("length", [1, 2, 3, 4, 30])
def test_the_smoothing_spline_solves_its_normal_equations(length, rng):
    values = rng.standard_normal((2, length))
    weights = rng.uniform(0.01, 1, values.shape)
    splines = np.empty_like(values)
    fit_smoothing_splines(values, weights, 7.0, splines, np.empty((2, length)))
    differences = np.diff(np.eye(length), 2, axis=0)
    assert_allclose(weights * splines + 7 * splines @ differences.T @ differences, weights * values, atol=1e-10)


@pytest.mark.parametrize("length", [1, 7, 45, 500])
def test_short_and_constant_recordings_give_finite_results(length, rng):
    bank = fs.DenseBank(WAVEFORMS.astype("f4"))
    constant = np.full(length, -5.1, "f4")
    assert_array_equal(fs.encode(constant, bank).reconstruct(), constant)
    recording = rng.standard_normal((3, length + 30)).astype("f4")
    assert np.isfinite(fs.encode(recording[0, :length], bank).reconstruct()).all()
    assert np.isfinite(fs.learn(recording, 2, (TAP_COUNT,), tol=0, max_iter=5, **MULTICHANNEL).objective)


@pytest.mark.parametrize("unit", [1e-13, 1e9])
def test_the_defaults_scale_with_the_units(unit, rng):
    planted = plant_events(rng, length=3000)
    expected = fs.learn(planted.recording, 2, TAP_COUNT, **MULTICHANNEL)
    result = fs.learn(planted.recording * np.float32(unit), 2, TAP_COUNT, **MULTICHANNEL)
    assert result.lam == pytest.approx(expected.lam * unit, rel=0.01, abs=0)
    assert measure_recovery(expected.bank, result.bank) > 0.999
    lam = fs.encode(planted.recording, planted.bank, channel_axis=0).lam
    scaled_lam = fs.encode(planted.recording * np.float32(unit), planted.bank, channel_axis=0).lam
    assert scaled_lam == pytest.approx(lam * unit, rel=0.01, abs=0)


@pytest.mark.parametrize("weight", [1e-3, 50])
def test_the_default_lam_scales_with_the_weights(weight, rng):
    recording, bank, _ = plant_events(rng, length=3000)
    weights = np.full(3000, weight, "f4")
    for run_job in (
        partial(fs.encode, recording, bank, channel_axis=0),
        partial(fs.learn, recording, 2, TAP_COUNT, **MULTICHANNEL),
    ):
        assert run_job(weights=weights).lam == pytest.approx(weight * run_job().lam, rel=0.01)


def test_a_run_on_many_channels_resumes_from_its_checkpoint(tmp_path, rng):
    recording = plant_events(rng, channel_count=17, length=3000).recording
    options = {"tol": 0, **MULTICHANNEL}
    expected = fs.learn(recording, 3, TAP_COUNT, max_iter=7, **options)
    for max_iter in 3, 7:
        result = fs.learn(recording, 3, TAP_COUNT, max_iter=max_iter, checkpoint=tmp_path / "run.npz", **options)
    assert_array_equal(result.bank.to_dense(), expected.bank.to_dense())


def create_labelled_epochs(rng):
    """Each epoch holds one event at a random time, whose filter is its label."""
    labels = np.arange(60) % 2
    maps = np.zeros((2, 60, 200), "f4")
    maps[labels, np.arange(60), rng.integers(30, 170, 60)] = rng.uniform(1, 2, 60)
    return rng.normal(plant_events(rng).bank.synthesize(maps, channel_axis=(0, 1)), 0.08).astype("f4"), labels


@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_pooled_features_are_statistics_of_the_codes_magnitudes(pooling, rng):
    epochs, _ = create_labelled_epochs(rng)
    model = fs.ConvolutionalDictionaryLearning(2, TAP_COUNT, multichannel=True).partial_fit(epochs)
    maps = model.transform(epochs)[:, :400].toarray().reshape(60, 2, 200)
    assert np.abs(maps).max(axis=(1, 2)).min() > 0
    model.set_params(pooling=pooling)
    assert_allclose(model.transform(epochs), getattr(np, pooling)(np.abs(maps), axis=2), rtol=1e-6)
    assert len(model.get_feature_names_out()) == 2
    assert not hasattr(model, "inverse_transform")
    with pytest.raises(ValueError, match="pooling"):
        model.set_params(pooling="sum").fit(epochs)


def test_pooled_features_separate_epochs_by_their_waveform(rng):
    epochs, labels = create_labelled_epochs(rng)
    model = fs.ConvolutionalDictionaryLearning(2, TAP_COUNT, multichannel=True, positive=True, pooling="max")
    pipeline = make_pipeline(model, LogisticRegression()).fit(epochs[:40], labels[:40])
    assert pipeline.score(epochs[40:], labels[40:]) == 1


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_recording_that_is_coded_in_chunks_gets_the_same_defaults(has_gap, tmp_path, rng, monkeypatch):
    monkeypatch.setattr("fastsep._stores._MAX_LOADED_SIZE", 1000)
    monkeypatch.setattr("fastsep.coding.chunked.solve._MAX_CHUNK_SIZES", {1: 8 * 7000})
    planted = plant_events(rng, length=20_000)
    planted.recording[-1] *= 100
    if has_gap:
        planted.recording[:, 6600:6700] = np.nan
    np.save(tmp_path / "recording.npy", planted.recording)
    store = np.load(tmp_path / "recording.npy", mmap_mode="r")
    result = fs.encode(store, planted.bank, channel_axis=0)
    expected = fs.encode(planted.recording, planted.bank, channel_axis=0)
    assert result.image is store
    assert result.lam == pytest.approx(expected.lam, rel=0.08)
    assert_allclose(result.low, expected.low, atol=2e-3)
    assert result.codes.nnz < 1.1 * np.count_nonzero(planted.maps)
    assert compute_f1_score(result.codes.find_events(), planted.maps) > 0.97
