"""Hot and dead pixels: outliers of one pixel. A star or a highlight differs in that it raises its neighbours too."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.noise.model import Noise

MIN_PLANE_LENGTH = 5
_WINDOW_OFFSETS = np.indices((MIN_PLANE_LENGTH, MIN_PLANE_LENGTH)).reshape(2, -1) - MIN_PLANE_LENGTH // 2
_SQUARED_DISTANCES = np.square(_WINDOW_OFFSETS).sum(axis=0)
_SIGNAL_SAMPLE_SIZE = 256
_MIN_PHOTON_SIGMA = 1.5  # in photons; low counts have a longer tail than a Gaussian
_MIN_STEP = 3.5  # in sigmas, from both neighbours in the row
_MIN_DEVIATION = 4.5  # in sigmas
_MIN_SPREAD_RATIO = 3.0  # the deviation over the spread of the eight neighbours
_MAX_LEAKAGE = 0.1  # the deviation of the adjacent pixels over that of the outlier
_MIN_EVIDENT_DEVIATION = 10.0  # in sigmas
_MIN_EVIDENT_SPREAD_RATIO = 4.0  # over the spread of the whole window
_MIN_EVIDENT_COUNT = 3
_MIN_EVIDENT_FRACTION = 0.15  # of the outliers
_MAX_MEDIAN_LEAKAGE = 0.03  # of the evident ones


class HotPixels(NamedTuple):
    indices: tuple[Array, ...]
    replacements: Array
    are_evident: bool  # whether several stand out far from flat surroundings, which they leave unaffected


def _compute_sigma(noise: Noise, signal: Array) -> Array:
    return np.asarray(np.hypot(noise.compute_sigma(signal), _MIN_PHOTON_SIGMA * noise.gain))


def _find_row_extrema(planes: Array, noise: Noise, min_step: float) -> tuple[Array, ...]:
    """The indices of the pixels that are far above, or far below, both neighbours in their row."""
    values = planes.ravel()
    steps = np.diff(values)
    is_rising = steps > min_step
    is_falling = steps < -min_step
    indices = np.flatnonzero((is_rising[:-1] & is_falling[1:]) | (is_falling[:-1] & is_rising[1:]))
    if noise.gain:
        smaller_steps = np.minimum(np.abs(steps[indices]), np.abs(steps[indices + 1]))
        indices = indices[
            smaller_steps > _MIN_STEP * _compute_sigma(noise, values[indices] / 2 + values[indices + 2] / 2)
        ]
    return np.unravel_index(indices + 1, planes.shape)


def _read_windows(planes: Array, indices: tuple[Array, ...]) -> Array:
    """Mirrored at the border, without a repeat of the edge pixel."""
    rows, columns = (
        length - 1 - np.abs(length - 1 - np.abs(centers[:, None] + offsets))
        for length, centers, offsets in zip(planes.shape[1:], indices[1:], _WINDOW_OFFSETS, strict=True)
    )
    return np.asarray(planes[indices[0][:, None], rows, columns], float)


def find_hot_pixels(planes: Array, noise: Noise) -> HotPixels:
    """In `(planes, rows, columns)` of one channel, with NaN at unknown pixels."""
    min_sigma = noise.sigma
    if noise.gain:
        signal = planes.flat[:: max(planes.size // _SIGNAL_SAMPLE_SIZE, 1)]
        min_sigma = np.fmin.reduce(_compute_sigma(noise, signal))
    indices = _find_row_extrema(planes, noise, _MIN_STEP * min_sigma)
    windows = _read_windows(planes, indices)
    neighbors = np.sort(windows[:, (_SQUARED_DISTANCES > 0) & (_SQUARED_DISTANCES <= 2)])
    medians = neighbors[:, 3:5].mean(axis=1)
    deviations = planes[indices] - medians
    sigmas = _compute_sigma(noise, medians)
    # The largest difference is ignored, since that neighbour may be an outlier itself.
    spreads = np.sort(np.abs(neighbors - medians[:, None]))[:, -2]
    is_outlier = np.abs(deviations) > np.maximum(_MIN_DEVIATION * sigmas, _MIN_SPREAD_RATIO * spreads)

    windows = (windows - medians[:, None])[is_outlier] / deviations[is_outlier, None]
    relative_sigmas = sigmas[is_outlier] / np.abs(deviations[is_outlier])
    leakage = np.sort(windows[:, _SQUARED_DISTANCES == 1])[:, 1:3].mean(axis=1)
    leakage -= np.sort(windows[:, _SQUARED_DISTANCES > 2])[:, 7:9].mean(axis=1)
    window_spreads = np.abs(windows[:, _SQUARED_DISTANCES > 0]).max(axis=1)
    is_evident = np.maximum(_MIN_EVIDENT_DEVIATION * relative_sigmas, _MIN_EVIDENT_SPREAD_RATIO * window_spreads) < 1
    are_evident = np.count_nonzero(is_evident) >= max(_MIN_EVIDENT_COUNT, _MIN_EVIDENT_FRACTION * len(windows))
    are_evident = are_evident and np.median(leakage[is_evident]) <= _MAX_MEDIAN_LEAKAGE
    selected = np.flatnonzero(is_outlier)[leakage <= _MAX_LEAKAGE + relative_sigmas]
    return HotPixels(tuple(axis_indices[selected] for axis_indices in indices), medians[selected], bool(are_evident))
