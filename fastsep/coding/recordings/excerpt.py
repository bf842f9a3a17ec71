"""A bounded part of some recordings, on which their default lam and initial filters are computed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastsep._arrays import copy_gpu_array_to_host
from fastsep._types import Array

_SEGMENT_LENGTH = 8  # in filter lengths, as are the next two
_MIN_LENGTH = 32
_MAX_LENGTH = 512
_MAX_VALUES = 1 << 22  # this and the next hold down to the least length
_MAX_SAMPLES = 1 << 18
_SEGMENT = np.dtype([("image_index", np.int64), ("start", np.int64), ("length", np.int64), ("power", np.float64)])
_MIN_RELATIVE_POWER = 1e-8  # of a segment over the strong ones, below which it is padding


class Recording(NamedTuple):
    """`(samples,)` or `(C, samples)` arrays of a back end."""

    high: Array
    weights: Array | None = None
    gain: float = 1.0  # by which the excerpt multiplies it


class Excerpt(NamedTuple):
    """Joined segments. Half are spread evenly, and the others are the strongest, which hold the rare events."""

    values: Array  # (C, samples) in float32: the recordings over `scale`, times their weights, as a scan sees them
    is_typical: Array  # (samples,): whether a sample is known, and in one of the evenly spread segments
    scale: float


def _read_segment(recording: Recording, samples: slice) -> Array:
    values = np.atleast_2d(copy_gpu_array_to_host(recording.high[..., samples]))
    if recording.weights is None:
        return values
    return np.asarray(values * copy_gpu_array_to_host(recording.weights[..., samples]))


def _list_segments(image_index: int, recording: Recording, segment_length: int) -> Array:
    values = _read_segment(recording, slice(None))
    starts = np.arange(0, values.shape[1], segment_length)
    segments = np.empty(len(starts), _SEGMENT)
    segments["image_index"] = image_index
    segments["start"] = starts
    segments["length"] = np.diff(starts, append=values.shape[1])
    energies = np.add.reduceat(np.einsum("ct,ct->t", values, values), starts)
    segments["power"] = energies.astype(float) * recording.gain**2 / segments["length"] / len(values)
    return segments


def extract_excerpt(
    recordings: Mapping[int, Recording],
    channel_count: int,
    tap_count: int,
    gather_values: Callable[[Any], list[Any]] = lambda value: [value],
) -> Excerpt | None:
    """None if the recordings are blank.

    Where several processes hold the recordings, each passes its own under their global indices, and all get one result.
    """
    segment_length = _SEGMENT_LENGTH * tap_count
    local_segments = [_list_segments(index, recording, segment_length) for index, recording in recordings.items()]
    segments = np.concatenate(gather_values(np.concatenate([np.empty(0, _SEGMENT), *local_segments])))
    segments = segments[np.lexsort((segments["start"], segments["image_index"]))]
    segments = segments[segments["power"] > 0]
    if not len(segments):
        return None
    segments = segments[segments["power"] >= _MIN_RELATIVE_POWER * np.quantile(segments["power"], 0.9, method="lower")]

    max_length = np.clip(
        min(_MAX_VALUES // channel_count, _MAX_SAMPLES), _MIN_LENGTH * tap_count, _MAX_LENGTH * tap_count
    )
    half_count = max(int(max_length / segments["length"].mean()) // 2, 1)
    is_typical = np.ones(len(segments), bool)
    if len(segments) > 2 * half_count:
        is_typical = np.isin(np.arange(len(segments)), np.arange(half_count) * len(segments) // half_count)
    is_selected = is_typical.copy()
    is_selected[np.argsort(np.where(is_typical, 0, segments["power"]), kind="stable")[-half_count:]] = True
    scale = float(np.sqrt(np.median(segments["power"])))

    local_parts = {}
    for segment_index in np.flatnonzero(is_selected).tolist():
        image_index, start, length, _ = segments[segment_index].tolist()
        if recording := recordings.get(image_index):
            part = _read_segment(recording, slice(start, start + length))
            local_parts[segment_index] = (part * (recording.gain / scale)).astype(np.float32, copy=False)
    parts = {index: part for rank_parts in gather_values(local_parts) for index, part in rank_parts.items()}
    values = np.concatenate([parts[index] for index in sorted(parts)], axis=1)
    return Excerpt(values, is_typical[is_selected].repeat(segments["length"][is_selected]) & values.any(axis=0), scale)
