"""The scan by overlap-save, held to direct correlation."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs
from fastsep.backends import get_backend
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.cpu.working_set import fourier_scan
from fastsep.backends.protocol import WeightedImages
from fastsep.penalties.regularizer import Regularizer

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def forced_fourier_scan(monkeypatch):
    """Select it whatever it costs, so that small images reach it."""
    monkeypatch.setattr(fourier_scan, "_MAX_COST_FRACTION", np.inf)


def correlate_channels(filters, image, boundary):
    return sum(reference.analyze(filters[:, channel], plane, boundary) for channel, plane in enumerate(image))


@pytest.mark.usefixtures("forced_fourier_scan")
@pytest.mark.parametrize(
    ("filter_shape", "shapes", "boundary", "positive", "length"),
    [
        ((9, 1, 9, 10), [(100, 151), (1, 40), (21, 21)], "constant", False, 32),
        ((6, 3, 4, 9), [(70, 53), (3, 2)], "wrap", True, 32),
        ((1, 1, 18, 20), [(131, 90)], "wrap", False, 64),
        ((3, 1, 35, 40), [(80, 170)], "constant", False, 128),
    ],
)
def test_a_scan_finds_the_peak_and_lists_only_violations(rng, filter_shape, shapes, boundary, positive, length):
    filters = rng.standard_normal(filter_shape, FLOAT32)
    operator = fs.DenseBank(filters, multichannel=True).get_operator(FLOAT32)
    assert operator.scan_blocking.length == length
    images = [rng.standard_normal((filter_shape[1], *shape), FLOAT32) for shape in shapes]
    correlations = [correlate_channels(filters, image, boundary) for image in images]
    magnitudes = correlations if positive else list(map(np.abs, correlations))
    lam = float(0.6 * magnitudes[0].max())
    regularizer = Regularizer(lam, positive=positive)
    working_set = get_backend().create_working_set(operator, WeightedImages(images), boundary, regularizer)

    # Such a short step leaves the residual as it is, and gives each listed code the sign of its correlation.
    schedule = create_schedule(len(images), lam, SweepSettings(epoch_count=1, relaxation=1e-7))
    working_set.scan_residual(schedule)
    statistics = working_set.get_statistics()
    assert_allclose(statistics["peak_correlation"], [maps.max() for maps in magnitudes], rtol=1e-5)
    assert_allclose(statistics["squared_residual"], [np.square(image, dtype=float).sum() for image in images])

    working_set.sweep_codes(schedule)
    codes = working_set.get_codes()
    flat_magnitudes = np.hstack([maps.reshape(len(filters), -1) for maps in magnitudes])
    assert len(codes.values) == statistics["listed_count"].sum()
    assert_array_equal(codes.filters, flat_magnitudes.argmax(axis=0)[codes.positions])
    peaks = np.pad(magnitudes[0].max(axis=0), 1)
    neighbors = np.max([peaks[:-2, 1:-1], peaks[2:, 1:-1], peaks[1:-1, :-2], peaks[1:-1, 2:]], axis=0)
    local_maxima = np.flatnonzero(peaks[1:-1, 1:-1] > 1.001 * np.maximum(neighbors, lam))
    assert len(local_maxima) > 10
    assert np.isin(local_maxima, codes.positions).all()


@pytest.mark.usefixtures("forced_fourier_scan")
@pytest.mark.parametrize("mu", [0, 0.2])
def test_the_result_is_optimal_and_independent_of_the_thread_count(rng, mu):
    bank = reference.create_random_bank("dense", 7, (9, 12), rng, FLOAT32)
    image = rng.standard_normal((90, 140), FLOAT32)
    options = {"lowpass": None, "penalty": fs.penalties.ElasticNet(mu), "tol": 1e-3}
    result = fs.encode(image, bank, 1.0, workers=1, **options)
    maps = result.codes.to_dense()
    assert_array_equal(fs.encode(image, bank, 1.0, workers=2, **options).codes.to_dense(), maps)

    residual = image - reference.synthesize(bank.to_dense(), maps, "constant")
    objective = np.sum(residual**2) / 2 + np.abs(maps).sum() + mu / 2 * np.sum(maps**2)
    assert result.converged
    assert result.objective == pytest.approx(objective, rel=1e-5)
    gradient = reference.analyze(bank.to_dense(), residual, "constant") - mu * maps
    assert np.abs(gradient).max() < 1.01
    assert_allclose(gradient[maps != 0], np.sign(maps[maps != 0]), atol=0.03)


def test_overlap_save_is_selected_for_costly_filters_on_large_images(rng):
    def prefers_fourier_scan(kind, size, shape):
        operator = reference.create_random_bank(kind, 32, size, rng, FLOAT32).get_operator(FLOAT32)
        return operator.prefers_fourier_scan([shape])

    assert prefers_fourier_scan("dense", (12, 12), (512, 512))
    assert not prefers_fourier_scan("dense", (12, 12), (32, 32))
    assert not prefers_fourier_scan("dense", (12, 12), (2, 100_000))
    assert not prefers_fourier_scan("dense", (3, 3), (512, 512))
    assert not prefers_fourier_scan("separable", (12, 12), (512, 512))
