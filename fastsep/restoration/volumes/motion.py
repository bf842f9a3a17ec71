"""The translation of each frame of a time-lapse: a pan, a drift or jitter."""

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.restoration.local_filters import average_locally

EXTENSION_LENGTH = 8
_SMOOTHING_LENGTH = 3  # this window and the next bound the band that is correlated
_DETAIL_LENGTH = 7
_DETAIL_LIMIT = 1.0  # over the median magnitude
# By the distance of two frames. The longer one separates the peaks of objects that move differently.
_LAG_WEIGHTS = {1: 0.3, 4: 1.0}
_MAX_RELATIVE_STEP = 0.25  # from one frame to another, over the frame's length


def _locate_peaks(correlations: Array) -> Array:
    """The `(frames, 2)` lags of the maxima of periodic correlations, refined by a parabola along each axis."""
    frame_shape = np.array(correlations.shape[1:])
    frames = np.arange(len(correlations))
    peaks = np.array(np.unravel_index(correlations.reshape(len(frames), -1).argmax(axis=1), frame_shape)).T
    lags = (peaks + frame_shape // 2) % frame_shape - frame_shape // 2.0
    for axis, direction in enumerate(np.eye(2, dtype=int)):
        before, center, after = (
            correlations[frames, *((peaks + step * direction) % frame_shape).T] for step in (-1, 0, 1)
        )
        curvature = 2 * center - before - after
        lags[:, axis] += np.divide(after - before, 2 * curvature, out=np.zeros_like(curvature), where=curvature > 0)
    return lags * (np.abs(lags) <= _MAX_RELATIVE_STEP * frame_shape).all(axis=1, keepdims=True)


def estimate_displacements(frames: Array) -> Array:
    """The `(D, 2)` displacement of each of at least five `(D, H, W)` frames, fitted to the correlations of pairs."""
    scipy_fft = load_module("scipy.fft")
    _, height, width = frames.shape
    smooth = average_locally(average_locally(frames[None], _SMOOTHING_LENGTH), _SMOOTHING_LENGTH)
    detail = (smooth - average_locally(smooth, _DETAIL_LENGTH))[0]
    # Clipping lets the motion of the largest area decide, and not that of the strongest contrast.
    limit = _DETAIL_LIMIT * float(np.median(np.abs(detail[:, ::4, ::4]))) or float(np.abs(detail).max()) or 1.0
    window = np.sqrt(np.outer(np.hanning(height), np.hanning(width))).astype(frames.dtype)
    spectra = scipy_fft.rfft2(detail.clip(-limit, limit) * (window / limit))
    identity = np.eye(len(frames))
    differences = []
    steps = []
    for lag, weight in _LAG_WEIGHTS.items():
        correlations = scipy_fft.irfft2(spectra[lag:] * spectra[:-lag].conj(), (height, width))
        differences.append(weight * (identity[lag:] - identity[:-lag]))
        steps.append(weight * _locate_peaks(correlations))
    displacements = np.linalg.lstsq(np.vstack(differences), np.vstack(steps))[0]
    return np.asarray(displacements - displacements[len(frames) // 2])


def _compute_phase_ramps(shifts: Array, frequencies: Array) -> Array:
    """The `(frames, frequencies)` factors of a translation. That of the Nyquist frequency must be real."""
    distances = np.where(np.abs(frequencies) == 0.5, np.rint(shifts)[:, None], shifts[:, None])
    return np.exp(-2j * np.pi * distances * frequencies).astype(np.complex64)


def shift_frames(volume: Array, shifts: Array) -> Array:
    """Translate each frame of `(channels, D, H, W)` periodically by its row of `shifts`.

    The map is orthogonal, so white noise stays white, and the opposite shifts invert it.
    """
    scipy_fft = load_module("scipy.fft")
    height, width = volume.shape[2:]
    spectra = scipy_fft.rfft2(volume)
    spectra *= _compute_phase_ramps(shifts[:, 0], np.fft.fftfreq(height))[:, :, None]
    spectra *= _compute_phase_ramps(shifts[:, 1], np.fft.rfftfreq(width))[:, None]
    return np.asarray(scipy_fft.irfft2(spectra, (height, width)))


def extend_periodically(volume: Array) -> Array:
    """Append rows and columns that fade from the mirror image of one edge to that of the opposite edge.

    A jump at the periodic boundary would ring under a fractional shift.
    """
    ramp = (np.arange(1, EXTENSION_LENGTH + 1) / (EXTENSION_LENGTH + 1)).astype(volume.dtype)
    fade = ramp * ramp * (3 - 2 * ramp)
    for axis in 2, 3:
        lines = volume.swapaxes(axis, -1)
        extension = (
            lines[..., : -EXTENSION_LENGTH - 1 : -1] * (1 - fade) + lines[..., EXTENSION_LENGTH - 1 :: -1] * fade
        )
        volume = np.concatenate([volume, extension.swapaxes(axis, -1)], axis)
    return volume
