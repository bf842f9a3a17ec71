"""Recordings with planted atoms."""

from typing import NamedTuple

import numpy as np

import fastsep as fs


class PlantedRecording(NamedTuple):
    values: np.ndarray  # (channels, samples)
    bank: fs.Bank
    positions: list[np.ndarray]  # of each atom's events


def create_waveforms(tap_count: int) -> np.ndarray:
    """A burst, a spike with a slow wave, and a chirp."""
    times = np.linspace(-1, 1, tap_count)
    burst = np.sin(5 * np.pi * times) * np.exp(-(times**2) / 0.18)
    spike = np.exp(-(((times + 0.15) / 0.08) ** 2)) - 0.45 * np.exp(-(((times - 0.2) / 0.28) ** 2))
    chirp = np.sin(2 * np.pi * (2 * (times + 1) + 1.2 * (times + 1) ** 2)) * np.hanning(tap_count)
    return np.array([burst, spike, chirp])


def plant_events(
    waveforms: np.ndarray, channel_count: int, length: int, *, rate: float, noise: float, drift: float, seed: int
) -> PlantedRecording:
    """Unit-norm rank-1 atoms of amplitudes from 1 to 2 in white noise, on an offset, a sinusoid and a random walk."""
    rng = np.random.default_rng(seed)
    factors = waveforms, rng.standard_normal((len(waveforms), channel_count))
    waveforms, patterns = (np.float32(factor / np.linalg.norm(factor, axis=1, keepdims=True)) for factor in factors)
    bank = fs.SeparableBank(waveforms, channels=patterns)
    maps = (rng.random((len(bank), length)) < rate) * rng.uniform(1, 2, (len(bank), length))
    values = rng.normal(bank.synthesize(fs.Codes.from_dense(np.float32(maps)), channel_axis=0), noise)
    for channel in values if drift else ():
        sinusoid = np.sin(2 * np.pi * np.arange(length) / rng.uniform(3000, 8000) + rng.uniform(0, 6))
        channel += drift * (rng.normal(0, 3) + sinusoid + rng.normal(0, 0.003, length).cumsum())
    return PlantedRecording(values.astype(np.float32, order="C"), bank, list(map(np.flatnonzero, maps)))


def create_large_recording(length: int) -> PlantedRecording:
    """Twenty chirps of 150 taps in 200 channels, at unit variance, in whose units alphacsc states its objective."""
    rng = np.random.default_rng(0)
    times = np.linspace(-1, 1, 150)
    cycles = rng.uniform(1, 8, (20, 1)) * times + rng.uniform(-2, 2, (20, 1)) * times**2 + rng.random((20, 1))
    waveforms = np.sin(2 * np.pi * cycles) * np.hanning(150)
    planted = plant_events(waveforms, 200, length, rate=0.001, noise=0.05, drift=0, seed=0)
    return planted._replace(values=planted.values / np.float32(planted.values.std(dtype=float)))
