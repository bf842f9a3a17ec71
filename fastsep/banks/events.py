"""Groups the non-zeros of sparse codes into events."""

import itertools
import math

import numpy as np

from fastsep._axes import AxisLayout
from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.backends.protocol import SparseCodes


def _label_touching_codes(keys: Array, coordinates: tuple[Array, ...], axes: AxisLayout) -> Array:
    """The connected component of each code. `keys` are the codes' sorted flat indices in the dense maps."""
    sources = []
    targets = []
    for steps in itertools.product((-1, 0, 1), repeat=len(axes.spatial_axes)):
        if steps <= (0,) * len(steps):  # each pair of neighbours is linked once
            continue
        is_inside = np.ones(len(keys), bool)
        neighbor_keys = keys.copy()
        for axis, step in zip(axes.spatial_axes, steps, strict=True):
            is_inside &= (coordinates[axis] + step >= 0) & (coordinates[axis] + step < axes.shape[axis])
            neighbor_keys += step * math.prod(axes.shape[axis + 1 :])
        neighbor_indices = np.minimum(np.searchsorted(keys, neighbor_keys), len(keys) - 1)
        is_linked = is_inside & (keys[neighbor_indices] == neighbor_keys)
        sources.append(np.flatnonzero(is_linked))
        targets.append(neighbor_indices[is_linked])
    links = np.concatenate(sources), np.concatenate(targets)
    graph = load_module("scipy.sparse").coo_array((np.ones(len(links[0]), bool), links), (len(keys), len(keys)))
    return np.asarray(load_module("scipy.sparse.csgraph").connected_components(graph, directed=False)[1])


def find_events(codes: SparseCodes, axes: AxisLayout) -> Array:
    """As `Codes.find_events`, for codes on the host whose maps have these `axes`."""
    axis_names = [f"axis_{axis}" for axis in range(len(axes.shape))]
    dtype = np.dtype([(name, np.int64) for name in ("filter", *axis_names)] + [("amplitude", codes.values.dtype)])
    if not len(codes.values):
        return np.empty(0, dtype)
    keys = codes.filters.astype(np.int64) * math.prod(axes.shape) + codes.positions
    order = np.argsort(keys)
    values = codes.values[order].astype(float)
    coordinates = np.unravel_index(codes.positions[order], axes.shape)
    labels = _label_touching_codes(keys[order], coordinates, axes)

    _, first_indices = np.unique(labels, return_index=True)
    events = np.empty(len(first_indices), dtype)
    events["filter"] = codes.filters[order[first_indices]]
    events["amplitude"] = np.bincount(labels, values)
    shares = np.abs(values) / np.bincount(labels, np.abs(values))[labels]
    for name, coordinate in zip(axis_names, coordinates, strict=True):
        starts = coordinate[first_indices]  # offsets from them stay exact in floating point
        events[name] = starts + np.rint(np.bincount(labels, shares * (coordinate - starts[labels]))).astype(np.int64)
    return events[np.lexsort([events[name] for name in ("filter", *reversed(axis_names))])]
