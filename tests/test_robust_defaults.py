"""Unknown pixels, outliers, padding and channels of other scales leave the rest of the result alone."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, signal
from skimage import data

import fastsep as fs

BANK = fs.pretrained("separable-8")
IMAGE = reference.load_photo(96, 112)
WAVEFORM = np.sin(1.1 * np.arange(24)) * np.hanning(24)
WAVEFORM /= np.linalg.norm(WAVEFORM)
SIGNAL_BANK = fs.DenseBank([WAVEFORM])


def compute_rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=float)))


def create_recording(rng, length=6000, noise=0.05):
    events = (rng.random(length) < 0.005) * rng.uniform(1, 2, length)
    return np.convolve(events, WAVEFORM, "same") + rng.normal(0, noise, length)


@pytest.mark.parametrize("solver", ["working-set", "fista", "admm"])
def test_nan_and_masked_pixels_equal_a_weight_of_zero(solver, rng):
    is_unknown = rng.random(IMAGE.shape) < 0.3
    weights = rng.uniform(0.5, 1, IMAGE.shape)
    options = {"solver": solver, "tol": 0, "max_iter": 4}
    expected = fs.encode(IMAGE, BANK, weights=weights * ~is_unknown, **options).reconstruct()
    for image in (
        np.where(is_unknown, np.nan, IMAGE),
        np.ma.masked_array(np.where(is_unknown, np.inf, IMAGE), is_unknown),
    ):
        assert_array_equal(fs.encode(image, BANK, weights=weights, **options).reconstruct(), expected)


def test_an_unknown_channel_leaves_the_others_coded():
    result = fs.encode(np.stack([IMAGE, IMAGE * np.nan]), BANK, channel_axis=0)
    assert_allclose(result.reconstruct()[0], fs.encode(IMAGE, BANK).reconstruct(), atol=0.01)
    with pytest.raises(ValueError, match="no pixel of image is known"):
        fs.encode(IMAGE * np.nan, BANK)


@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
@pytest.mark.parametrize("kind", ["separable", "dense", "chain"])
def test_filtering_spreads_nan_as_ndimage_does(kind, mode, rng):
    bank = reference.create_random_bank(kind, 3, (6, 7), rng)
    image = np.where(rng.random((20, 24)) < 0.01, np.nan, rng.random((20, 24)))
    image[0, 0] = np.nan
    expected = [ndimage.convolve(image, taps, mode=mode) for taps in bank.to_dense()]
    assert_allclose(bank.convolve(image, mode), expected, atol=1e-9)
    assert_allclose(bank.convolve(np.ma.masked_invalid(image), mode), expected, atol=1e-9)
    if kind == "chain":
        assert_allclose(bank.chains[0].convolve(image, mode), expected[0], atol=1e-9)
    if mode != "reflect":
        assert_allclose(
            bank.analyze(image, mode),
            [ndimage.correlate(image, taps, mode=mode) for taps in bank.to_dense()],
            atol=1e-9,
        )


@pytest.mark.parametrize("value", [8, 300, -9999, -(2**31), 1e20, -3.4e38])
@pytest.mark.parametrize("region", [np.s_[3, 3], np.s_[2:20:5, 1:20:7]], ids=["one", "several"])
def test_outliers_stay_local(value, region):
    image = IMAGE.copy()
    image[region] = value
    plain = fs.encode(IMAGE, BANK)
    result = fs.encode(image, BANK)
    assert result.lam == pytest.approx(plain.lam, rel=0.15)
    assert compute_rms((result.reconstruct() - IMAGE)[56:, 56:]) < 1.15 * compute_rms(
        (plain.reconstruct() - IMAGE)[56:, 56:]
    )
    assert_allclose(result.reconstruct()[region], value, rtol=0.1)


@pytest.mark.parametrize("value", [-40, -9999, -3.4e38])
def test_a_no_data_border_does_not_set_lam(value):
    result = fs.encode(np.pad(IMAGE, 20, constant_values=value), BANK, tol=0, max_iter=1)
    assert result.lam == pytest.approx(fs.encode(IMAGE, BANK).lam, rel=0.05)


def test_without_a_smooth_part_a_no_data_value_is_coded_or_refused():
    signal = np.random.default_rng(0).standard_normal(500).astype("f4")
    signal[9] = 1e7
    codes = fs.encode(signal, fs.DenseBank([[1.0]]), lowpass=None, tol=1e-6).codes
    assert codes.dtype == np.float32
    assert 30 < codes.nnz < 120  # 13% of the noise exceeds 1.5 sigma
    signal[9] = -3.4e38
    with pytest.raises(ValueError, match="no-data"):
        fs.encode(signal, fs.DenseBank([[1.0]]), lowpass=None)


@pytest.mark.parametrize("length", [15, 300])
def test_an_artefact_does_not_set_lam(length, rng):
    recording = create_recording(rng)
    contaminated = recording.copy()
    contaminated[900 : 900 + length] += rng.normal(0, 200, length)
    options = {"tol": 0, "max_iter": 0}
    assert fs.encode(contaminated, SIGNAL_BANK, **options).lam == pytest.approx(
        fs.encode(recording, SIGNAL_BANK, **options).lam, rel=0.1
    )


@pytest.mark.parametrize("lowpass", ["auto", None])
def test_padding_does_not_set_lam(lowpass, rng):
    options = {"lowpass": lowpass, "tol": 0, "max_iter": 0}
    for array, bank, padding in (
        (create_recording(rng), SIGNAL_BANK, (3000, 40000)),
        (rng.standard_normal((64, 80)), BANK, 96),
    ):
        expected = fs.encode(array, bank, **options).lam
        assert fs.encode(np.pad(array, padding), bank, **options).lam == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("convolve", [np.convolve, signal.fftconvolve])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_lone_event_without_noise_is_content(convolve, dtype):
    events = np.zeros(20000, dtype)
    events[7001] = 3
    result = fs.encode(convolve(events, WAVEFORM.astype(dtype), "same"), SIGNAL_BANK)
    assert result.codes.nnz < 6
    assert np.abs(result.codes.values).max() > 2.4


@pytest.mark.parametrize("gains", [[1, 1, 80, 1], [1e-6, 1, 1], [1, 2, 4, 8, 16, 32, 64, 128], [1, 0, 50]])
def test_each_channel_is_coded_at_its_own_scale(gains, rng):
    recordings = np.stack([gain * create_recording(rng) for gain in gains], axis=-1)
    result = fs.encode(recordings, SIGNAL_BANK, channel_axis=-1)
    assert result.channel_lams.shape == (1, len(gains))
    for recording, channel_lam, reconstruction in zip(
        recordings.T, result.channel_lams[0], result.reconstruct().T, strict=True
    ):
        if recording.any():
            assert 1 / 3 < channel_lam / fs.encode(recording, SIGNAL_BANK).lam < 3
        expected = fs.encode(recording, SIGNAL_BANK, channel_lam).reconstruct()
        assert compute_rms(reconstruction - expected) <= 0.02 * compute_rms(recording)


@pytest.mark.parametrize("name", ["camera", "astronaut", "coins", "moon", "brick", "chelsea"])
def test_a_photograph_gets_the_plain_root_mean_square(name):
    photograph = getattr(data, name)()
    result = fs.encode(photograph, BANK, channel_axis=-1 if photograph.ndim == 3 else None, tol=0, max_iter=0)
    assert result.channel_lams is None
    assert result.lam == pytest.approx(1.5 * compute_rms(photograph - result.low), rel=1e-5)
    assert_array_equal(
        result.low,
        fs.encode(photograph, BANK, 1, lowpass=5, channel_axis=result.codes.channel_axis, tol=0, max_iter=0).low,
    )


@pytest.mark.parametrize(("size", "period"), [((64,), 32), ((400,), 300), ((48, 48), 32)])
def test_the_smooth_part_leaves_a_slow_atom_to_the_codes(size, period):
    atom = np.ones(size)
    for window in np.ix_(*map(np.hanning, size)):
        atom = atom * window
    atom *= np.sin(2 * np.pi * (np.arange(size[-1]) - size[-1] / 2) / period)
    bank = fs.DenseBank([atom / np.linalg.norm(atom)])
    maps = np.zeros((1, *(4 * taps for taps in size)))
    maps[0, *(2 * taps for taps in size)] = 10
    drift = np.linspace(3, 3.2, maps.shape[-1])
    codes = fs.encode(bank.synthesize(maps) + drift, bank).codes
    assert codes.values.max() > 8 or codes.values[codes.values > 0].sum() > 8


@pytest.mark.parametrize(("dtype", "offset"), [("u4", 4 * 10**9), ("i4", -(2 * 10**9)), ("i8", 10**13)])
def test_wide_integers_are_not_rounded(dtype, offset):
    counts = (255 * IMAGE).astype(dtype)
    shifted, plain = (fs.encode(image, BANK, tol=1e-3).reconstruct() for image in (counts + offset, counts))
    assert_allclose(shifted - offset, plain, atol=0.5)
    difference = fs.DenseBank([[[1, -1]]])
    assert_array_equal(difference.convolve(counts + offset), difference.convolve(counts))


@pytest.mark.parametrize("value", [-4, 5])
@pytest.mark.parametrize("pad_width", [6, ((0, 0), (0, 30)), ((9, 0), (0, 0))])
def test_padding_outside_the_value_range_leaves_the_default_lam_unchanged(value, pad_width):
    padded = np.pad(IMAGE, pad_width, constant_values=value)
    result = fs.encode(padded, BANK)
    assert result.lam == pytest.approx(fs.encode(IMAGE, BANK).lam, rel=0.1)
    assert_allclose(result.reconstruct()[padded == value], value, atol=0.3)


@pytest.mark.parametrize("is_filled", [np.hypot(*np.mgrid[-48:48, -56:56]) > 60, np.indices(IMAGE.shape)[0] == 40])
def test_a_fill_value_in_the_corners_or_a_row_is_left_out_of_the_default_lam(is_filled):
    expected = fs.encode(np.where(is_filled, np.nan, IMAGE), BANK).lam
    assert fs.encode(np.where(is_filled, -4, IMAGE), BANK).lam == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("min_value", [250, 100])
def test_a_defective_column_does_not_slow_convergence(min_value, rng):
    image = IMAGE.copy()
    image[:, 5] = rng.uniform(min_value, 250, len(image))
    result = fs.encode(image, BANK)
    assert result.converged
    assert result.n_iter <= 2 * fs.encode(IMAGE, BANK).n_iter
    assert_allclose(result.reconstruct()[:, 5], image[:, 5], atol=0.3)
