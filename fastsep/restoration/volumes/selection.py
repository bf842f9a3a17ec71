"""Selecting how to denoise a volume, from the risk that each strategy is predicted to have."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.restoration.volumes.components import compute_components
from fastsep.restoration.volumes.motion import (
    EXTENSION_LENGTH,
    estimate_displacements,
    extend_periodically,
    shift_frames,
)
from fastsep.restoration.volumes.orthogonal_planes import MIN_PLANE_LENGTH
from fastsep.restoration.volumes.risk import estimate_local_risk, estimate_risk, sample_coefficients

# The ratio of each strategy's error to its predicted risk, relative to that of separate slices. Measured on
# cells, MRI, spectral bands and films, at two noise levels.
_ORTHOGONAL_FACTOR = 1.08
_BOUNDARY_FACTOR = 0.9  # added to it, divided by the number of slices
_ALIGNMENT_FACTOR = 1.12  # times those two
_COMPONENT_FACTOR = 1.5
_LAST_AXIS_FACTOR = 1.15  # a margin, since the risks along two axes come from different samples
_MIN_STEP = 0.1  # the mean displacement between frames, in pixels, from which an alignment is tried
_MIN_PIXELS_PER_SLICE = 8  # of a slice, for each slice; with fewer, the principal components fit the noise
_MIN_RISK_SCORE = 1.5  # in standard errors; lower risks cannot be told apart


class Strategy(NamedTuple):
    kind: Literal["slices", "orthogonal planes", "components"]
    slice_axis: int  # the spatial axis that enumerates the slices
    displacements: Array | None = None  # of the slices, if they are aligned first


class _Candidate(NamedTuple):
    risk: float
    strategy: Strategy


def _weigh_risk(risk: float, factor: float, coefficients: Array) -> float:
    standard_error = 0.4 / np.sqrt(coefficients.size)
    return float(factor * max(risk, _MIN_RISK_SCORE * standard_error))


def _list_candidates(volume: Array, slice_axis: int) -> Iterator[_Candidate]:
    slices = np.moveaxis(volume, slice_axis, 0)
    slices = slices - slices.mean(axis=(1, 2), keepdims=True)
    depth, height, width = slices.shape
    coefficients = sample_coefficients(slices)
    yield _Candidate(_weigh_risk(estimate_risk(coefficients), 1, coefficients), Strategy("slices", slice_axis))
    if height * width >= _MIN_PIXELS_PER_SLICE * depth:
        risk = estimate_risk(compute_components(slices).basis.T @ coefficients)
        yield _Candidate(_weigh_risk(risk, _COMPONENT_FACTOR, coefficients), Strategy("components", slice_axis))
    if slice_axis or min(slices.shape) < MIN_PLANE_LENGTH:
        return
    factor = _ORTHOGONAL_FACTOR + _BOUNDARY_FACTOR / depth
    yield _Candidate(
        _weigh_risk(estimate_local_risk(coefficients), factor, coefficients), Strategy("orthogonal planes", 0)
    )
    if min(height, width) < 4 * EXTENSION_LENGTH:
        return
    displacements = estimate_displacements(slices)
    if np.linalg.norm(np.diff(displacements, axis=0), axis=1).mean() >= _MIN_STEP:
        aligned = shift_frames(extend_periodically(slices[None]), -displacements)[0]
        risk = estimate_local_risk(sample_coefficients(aligned[:, :height, :width]))
        strategy = Strategy("orthogonal planes", 0, displacements)
        yield _Candidate(_weigh_risk(risk, _ALIGNMENT_FACTOR * factor, coefficients), strategy)


def select_strategy(volume: Array) -> Strategy:
    """For `(D, H, W)` with unit noise. Frames or bands may lie along the first axis or the last."""
    first_axis_best = min(_list_candidates(volume, 0), key=attrgetter("risk"))
    last_axis_best = min(_list_candidates(volume, 2), key=attrgetter("risk"))
    is_last_axis_better = _LAST_AXIS_FACTOR * last_axis_best.risk < first_axis_best.risk
    return (last_axis_best if is_last_axis_better else first_axis_best).strategy
