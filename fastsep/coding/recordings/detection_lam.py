"""The default lam of a recording, which is the amplitude that an event must exceed to get a code."""

import math

import numpy as np

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.coding.recordings.excerpt import Excerpt, Recording, extract_excerpt
from fastsep.coding.recordings.matches import (
    correlate_excerpt,
    estimate_deviations,
    estimate_noise_share,
    find_peaks,
    sample_typical_values,
)
from fastsep.coding.target import Target

_MIN_EVENT_FRACTION = 0.25  # of the median event: what the filters miss of it is weaker
_MAX_EVENT_FRACTION = 0.5  # of the strong events, for a background that resembles the filters
# Of the excerpt's filter lengths: those that hold the strong events, and more than artefacts are taken to fill.
_STRONG_FRACTION = 1 / 64
_FREQUENT_FRACTION = 1 / 12
_MIN_EVENT_COUNT = 16
_ARTEFACT_RATIO = 8  # over the median peak, from which a peak is no event
_NOISE_QUANTILE = 0.75  # over the filters
_SPECTRUM_LENGTH = 64


def compute_noise_multiple(tap_count: int) -> float:
    """The standard deviations that noise exceeds less than once in `tap_count` filter lengths."""
    return 2 * math.sqrt(math.log(tap_count))


def _estimate_noise_floor(excerpt: Excerpt) -> float:
    """The standard deviation of white noise at the median level of the spectrum, which a rhythm does not raise."""
    values = sample_typical_values(excerpt)
    length = min(_SPECTRUM_LENGTH, values.shape[1])
    if length < 2:
        return 0.0
    window = np.hanning(length + 2)[1:-1]
    frames = values[:, : values.shape[1] // length * length].reshape(-1, length)
    spectra = np.fft.rfft(frames[:: len(frames) // 256 | 1] * (window / np.linalg.norm(window)))
    return math.sqrt(np.median(np.abs(spectra) ** 2) / math.log(2))


def compute_detection_lam(excerpt: Excerpt, bank: Bank) -> float:
    """A lam above the filters' correlations with the noise, and well below those with the events."""
    (tap_count,) = bank.size
    correlations = np.abs(correlate_excerpt(bank, excerpt.values))
    noise_multiple = compute_noise_multiple(tap_count)
    noise_lam = noise_multiple * float(
        np.quantile(estimate_deviations(correlations, excerpt.is_typical), _NOISE_QUANTILE)
    )
    floor_lam = min(noise_multiple * _estimate_noise_floor(excerpt) * bank.typical_norm, noise_lam)

    heights = np.sort(find_peaks(correlations.max(axis=0, keepdims=True), tap_count).heights, axis=None)[::-1]
    strong_height = float(heights[int(_STRONG_FRACTION * len(heights))])
    lam = max(floor_lam, min(noise_lam, _MAX_EVENT_FRACTION * estimate_noise_share(excerpt) * strong_height))
    frequent_height = float(heights[int(_FREQUENT_FRACTION * len(heights))])
    event_heights = heights[heights > max(lam, _MIN_EVENT_FRACTION * frequent_height)]
    if len(event_heights) >= _MIN_EVENT_COUNT:
        event_heights = event_heights[event_heights < _ARTEFACT_RATIO * np.median(event_heights)]
        lam = max(lam, _MIN_EVENT_FRACTION * float(np.median(event_heights)))
    return lam * excerpt.scale


def compute_target_lam(target: Target, bank: Bank, gains: Array) -> float:
    """In the caller's units, for a stack of recordings that are each multiplied by one of `gains`."""
    shape = (len(gains), bank.n_channels or 1, -1)
    weights = [None] * len(gains) if target.weights is None else target.weights.reshape(shape)
    recordings = dict(enumerate(map(Recording, target.high.reshape(shape), weights, gains.tolist(), strict=True)))
    excerpt = extract_excerpt(recordings, bank.n_channels or 1, bank.size[0])
    return 0.0 if excerpt is None else compute_detection_lam(excerpt, bank) * target.scale
