"""The working sets for many channels and for long filters solve the same problem as the slow references."""

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import fastsep as fs
from fastsep.backends import get_backend
from fastsep.backends.cpu.working_set.signals import fourier_scan, subspace
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.penalties.regularizer import Regularizer

CHANNEL_COUNT = 17


def draw_rank_one_bank(rng, tap_count=10):
    patterns = rng.standard_normal((3, CHANNEL_COUNT)) / 4
    return fs.SeparableBank(rng.standard_normal((3, tap_count)).astype("f4") / 3, channels=patterns.astype("f4"))


def draw_weights(rng, kind, shape):
    if kind == "none":
        return None
    if kind == "arbitrary":
        return rng.uniform(-0.3, 2, shape).clip(0).astype("f4")
    return np.outer(np.arange(shape[0]) % 3 / 2, rng.uniform(-0.3, 2, shape[1]).clip(0)).astype("f4")


def create_working_set(bank, images, weights=None, boundary="constant"):
    operator = bank.get_operator(np.dtype("f4"))
    return get_backend().create_working_set(operator, WeightedImages(images, weights), boundary, Regularizer(1.0))


def synthesize_channels(bank, maps, boundary):
    return np.stack([reference.synthesize(filters, maps, boundary) for filters in bank.to_dense().swapaxes(0, 1)])


@pytest.mark.parametrize("weight_kind", ["none", "separable", "arbitrary"])
@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_codes_on_many_channels_meet_the_optimality_conditions(boundary, weight_kind, rng, monkeypatch):
    monkeypatch.setattr(subspace, "_CHUNK_VALUES", 500)
    bank = draw_rank_one_bank(rng)
    signal = rng.standard_normal((CHANNEL_COUNT, 70)).astype("f4")
    weights = draw_weights(rng, weight_kind, signal.shape)
    working_set = create_working_set(bank, [signal], None if weights is None else [weights])
    assert isinstance(working_set, subspace.SubspaceWorkingSet) == (weight_kind != "arbitrary")

    result = fs.encode(signal, bank, 0.6, boundary=boundary, lowpass=None, weights=weights, tol=1e-6, channel_axis=0)
    maps = result.codes.to_dense()
    residual = signal - synthesize_channels(bank, maps, boundary)
    weighted = residual if weights is None else weights * residual
    filters_by_channel = bank.to_dense().swapaxes(0, 1)
    correlations = sum(map(reference.analyze, filters_by_channel, weighted, [boundary] * CHANNEL_COUNT, strict=True))
    assert result.objective == pytest.approx(np.sum(weighted * residual) / 2 + 0.6 * np.abs(maps).sum(), rel=1e-5)
    assert np.abs(correlations).max() < 0.605
    assert_allclose(correlations[maps != 0], 0.6 * np.sign(maps[maps != 0]), atol=0.01)


@pytest.mark.parametrize("weight_kind", ["none", "separable"])
@pytest.mark.parametrize("boundary", ["constant", "wrap"])
def test_gradient_in_the_factors_equals_finite_differences(boundary, weight_kind, rng):
    lengths = [50, 7, 31]
    signals = [rng.standard_normal((CHANNEL_COUNT, length)).astype("f4") for length in lengths]
    weights = [draw_weights(rng, weight_kind, signal.shape) for signal in signals]
    flat_maps = ((rng.random((3, sum(lengths))) < 0.2) * rng.standard_normal((3, sum(lengths)))).astype("f4")
    maps_by_signal = np.split(flat_maps, np.cumsum(lengths)[:-1], axis=1)
    working_set = create_working_set(
        draw_rank_one_bank(rng), signals, None if weight_kind == "none" else weights, boundary
    )
    filters, positions = flat_maps.nonzero()
    working_set.set_codes(SparseCodes(filters.astype("i4"), positions, flat_maps[filters, positions]))
    bank = draw_rank_one_bank(rng)
    working_set.set_operator(bank.get_operator(np.dtype("f4")))
    working_set.recompute_residual()
    negative_gradient = working_set.compute_filter_gradient().negative_gradient

    residuals = [
        signal - synthesize_channels(bank, maps, boundary) for signal, maps in zip(signals, maps_by_signal, strict=True)
    ]
    if weight_kind != "none":
        residuals = list(map(np.multiply, residuals, weights, strict=True))
    assert_allclose(np.hstack(working_set.get_residuals()), np.hstack(residuals), atol=1e-5)
    other = draw_rank_one_bank(rng)
    for direction in (
        fs.SeparableBank(*other.factors, channels=bank.channels),
        fs.SeparableBank(*bank.factors, channels=other.channels),
    ):
        changes = [synthesize_channels(direction, maps, boundary) for maps in maps_by_signal]
        expected = np.sum(np.hstack(changes) * np.hstack(residuals))
        assert np.sum(negative_gradient * direction.to_dense()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("boundary", "positive"), [("constant", False), ("wrap", True)])
def test_long_filters_are_certified_across_runs_of_tiles(boundary, positive, rng, monkeypatch):
    monkeypatch.setattr(fourier_scan, "_MAX_RUN_VALUES", 7000)
    bank = reference.create_random_bank("dense", 3, (700,), rng, np.float32)
    signals = rng.standard_normal((2, 7001)).astype("f4")
    assert isinstance(create_working_set(bank, signals), fourier_scan.FourierScanWorkingSet)
    l1_weights = rng.uniform(1, 1.3, (3, *signals.shape))
    options = {"boundary": boundary, "positive": positive, "l1_weights": l1_weights, "lowpass": None, "tol": 1e-3}
    result = fs.encode(signals, bank, 2.2, channel_axis=0, **options)
    maps = result.codes.to_dense()
    objectives, gaps = np.transpose(
        [
            reference.compute_certificate(
                bank.to_dense(), signal, maps[:, index], 2.2, boundary, 1.0, l1_weights[:, index], positive
            )
            for index, signal in enumerate(signals)
        ]
    )
    assert result.objective == pytest.approx(objectives.sum(), rel=1e-5)
    assert gaps.max() < 1.01e-3
    assert_array_equal(fs.encode(signals, bank, 2.2, channel_axis=0, workers=1, **options).codes.to_dense(), maps)


def test_fourier_scan_of_channels_grows_the_lists_and_matches_the_direct_scan(rng, monkeypatch):
    bank = fs.DenseBank(rng.standard_normal((3, 4, 9)).astype("f4") / 6, multichannel=True)
    signal = rng.standard_normal((4, 2500)).astype("f4")
    options = {"lowpass": None, "channel_axis": 0, "tol": 1e-4}
    expected = fs.encode(signal, bank, 0.2, **options)
    monkeypatch.setattr(fourier_scan, "_TRANSFORM_COST", 1)
    monkeypatch.setattr(fourier_scan, "_PRODUCT_COST", 0)
    monkeypatch.setattr(fourier_scan, "_CALL_COST", 0)
    assert isinstance(create_working_set(bank, [signal]), fourier_scan.FourierScanWorkingSet)
    result = fs.encode(signal, bank, 0.2, **options)
    assert result.codes.nnz > signal.shape[1]
    assert result.objective == pytest.approx(expected.objective, rel=1e-4)
