"""Operations on the coordinate arrays of sparse codes, in NumPy or CuPy. None of them builds a dense map."""

import math
from collections.abc import Sequence

import numpy as np

from fastsep._arrays import get_namespace
from fastsep._regions import Region
from fastsep._types import Array, Shape
from fastsep.backends.protocol import SparseCodes


def select_codes(codes: SparseCodes, selection: Array) -> SparseCodes:
    """`selection` is a boolean mask, or indices."""
    return SparseCodes(*(array[selection] for array in codes))


def concatenate_codes(parts: Sequence[SparseCodes]) -> SparseCodes:
    xp = get_namespace(parts[0].values)
    return SparseCodes(*(xp.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def concatenate_image_codes(supports: Sequence[Shape], codes: Sequence[SparseCodes]) -> SparseCodes:
    """The `codes` of maps of each of these `supports`, as those of all their images."""
    offset = 0
    shifted_codes = []
    for support, image_codes in zip(supports, codes, strict=True):
        shifted_codes.append(image_codes._replace(positions=image_codes.positions + offset))
        offset += math.prod(support)
    return concatenate_codes(shifted_codes)


def add_codes(first: SparseCodes, second: SparseCodes, filter_count: int) -> SparseCodes:
    """The non-zeros of the sum. Neither operand holds a pair of a filter and a position twice."""
    codes = concatenate_codes([first, second])
    keys = codes.positions * filter_count + codes.filters
    order = get_namespace(keys).argsort(keys)
    codes = select_codes(codes, order)
    repeated_indices = np.flatnonzero(np.diff(keys[order]) == 0)
    codes.values[repeated_indices] += codes.values[repeated_indices + 1]
    codes.values[repeated_indices + 1] = 0
    return select_codes(codes, codes.values != 0)


def convert_to_ranges(region: Region) -> list[range]:
    return [range(interval.start, interval.stop) for interval in region]


def _compute_offsets(positions: Array, shape: Shape, axis: int, selected: range) -> Array:
    """Along an axis, the distance of each flat position from the start of a range, in the range's direction."""
    length = shape[axis]
    offsets = positions // math.prod(shape[axis + 1 :]) - selected.start
    if selected.step < 0:
        offsets *= -1
    offsets -= offsets // length * length  # NumPy vectorises the division by a scalar, but not the remainder
    return offsets


def find_codes(positions: Array, shape: Shape, ranges: Sequence[range]) -> Array:
    """The indices of the flat `positions` that lie in a range on each axis.

    A range may extend beyond its axis, which is then periodic.
    """
    indices = None
    # The shortest range goes first, since each axis examines only the codes that the earlier ones kept.
    for axis in sorted(range(len(shape)), key=lambda axis: len(ranges[axis])):
        selected = ranges[axis]
        if len(selected) < shape[axis]:
            offsets = _compute_offsets(positions, shape, axis, selected)
            is_inside = offsets < len(selected) * abs(selected.step)
            if abs(selected.step) > 1:
                is_inside &= offsets % abs(selected.step) == 0
            kept = np.flatnonzero(is_inside)
            indices = kept if indices is None else indices[kept]
            positions = positions[kept]
    return get_namespace(positions).arange(len(positions)) if indices is None else indices


def crop_codes(codes: SparseCodes, shape: Shape, ranges: Sequence[range]) -> SparseCodes:
    """The codes in a box, as in `find_codes`, with their positions in it."""
    codes = select_codes(codes, find_codes(codes.positions, shape, ranges))
    box_positions = get_namespace(codes.positions).zeros(len(codes.positions), np.int64)
    for axis, selected in enumerate(ranges):
        box_positions *= len(selected)
        box_positions += _compute_offsets(codes.positions, shape, axis, selected) // abs(selected.step)
    return codes._replace(positions=box_positions)


def embed_codes(codes: SparseCodes, region: Region, shape: Shape) -> SparseCodes:
    """The inverse of `crop_codes`: the codes of a region, with their positions in an array of this `shape`."""
    box_positions = codes.positions
    positions = get_namespace(box_positions).zeros(len(box_positions), np.int64)
    for axis, interval in reversed(list(enumerate(region))):
        length = interval.stop - interval.start
        quotients = box_positions // length
        coordinates = box_positions - quotients * length + interval.start
        if interval.start < 0 or interval.stop > shape[axis]:
            coordinates %= shape[axis]
        positions += coordinates * math.prod(shape[axis + 1 :])
        box_positions = quotients
    return codes._replace(positions=positions)
