"""One filter at one position in a tiled layout: its correlation with the residual, and adding it there.

The residual is kept multiplied by the pixel weights, so correlating is the same everywhere and
only adding has to handle weights and edges. An atom is a list of *registers* of taps.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.runtime.buffers import allocate_aligned
from fastsep.backends.cpu.runtime.simd import (
    count_lanes,
    fma,
    get_lane_count,
    make_register,
    make_zeros,
    mask_lanes,
    reduce_sum,
)
from fastsep.backends.cpu.runtime.simd_memory import load_indexed, load_like, load_scalar, store_indexed, store_vector
from fastsep.backends.cpu.working_set.code_lists import unpack_key
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout

UNROLL = 4  # registers in one iteration of a loop over an atom


class Atoms(NamedTuple):
    """Dense filters. Rows are padded to whole registers, and the registers to a multiple of `UNROLL` with zero taps."""

    size: tuple[int, int, int]
    half_width: bool | None  # True for registers of half the width, which straddle fewer cache lines
    register_corners: Array  # (registers, 4): the channel, z, y and x at which each register starts in the filter
    taps: Array  # (K, registers * lanes)
    squared_taps: Array  # (foldings, K, registers * lanes): each tap times the sum of the taps that fold onto it
    squared_norms: Array  # (foldings, K)


class ResidualBuffer(NamedTuple):
    """A weighted residual in a tiled layout. `weights` is empty if all are one."""

    tiles: Array
    neighbors: Array
    wrap: bool
    values: Array
    weights: Array


def _fold_filters(filters: Array, periods: tuple[int, ...]) -> Array:
    for axis, period in enumerate(periods, 2):
        if period < filters.shape[axis]:
            phases = np.arange(filters.shape[axis]) % period
            has_same_phase = (phases[:, None] == phases).astype(filters.dtype)
            filters = np.moveaxis(np.moveaxis(filters, axis, -1) @ has_same_phase, -1, axis)
    return filters


@cache_results(max_bytes=1 << 22)
def _get_register_corners(shape: Shape, lane_count: int) -> Array:
    corners = np.indices((*shape[:3], -(-shape[3] // lane_count))).reshape(4, -1).T * (1, 1, 1, lane_count)
    return np.ascontiguousarray(np.pad(corners, ((0, -len(corners) % UNROLL), (0, 0)), "edge"))


def _view_filters(registers: Array, shape: Shape, lane_count: int) -> Array:
    """A view of `(..., registers * lanes)` as `(..., channels, depth, height, width)`."""
    padded_shape = (*shape[:3], round_up(shape[3], lane_count))
    return registers[..., : math.prod(padded_shape)].reshape(*registers.shape[:-1], *padded_shape)[..., : shape[3]]


def pack_atoms(filters: Array, layout: TiledLayout, *, has_squares: bool = True) -> Atoms:
    """Pack dense filters of the layout's size and channels. Only coordinate steps read the squares."""
    size = layout.size
    shape = (layout.channel_count or 1, *size)
    full_lane_count = get_lane_count(layout.dtype)
    half_width = max(size[2], 4) <= full_lane_count // 2
    lane_count = full_lane_count // 2 if half_width else full_lane_count
    filters = filters.astype(layout.dtype, copy=False).reshape(-1, *shape)
    corners = _get_register_corners(shape, lane_count)
    foldings = layout.foldings if has_squares else []
    packed = allocate_aligned((1 + len(foldings), len(filters), len(corners) * lane_count), layout.dtype)
    squared_norms = np.empty((len(foldings), len(filters)), layout.dtype)
    packed_filters = _view_filters(packed, shape, lane_count)
    taps = packed[0]
    packed_filters[0] = filters
    for index, periods in enumerate(foldings):
        folded_taps = taps
        if periods != size:
            packed_filters[1 + index] = _fold_filters(filters, periods)
            folded_taps = packed[1 + index]
        np.add.reduce(np.multiply(taps, folded_taps, out=packed[1 + index]), 1, out=squared_norms[index])
    return Atoms(size, half_width or None, corners, taps, packed[1:], squared_norms)


@compile_inline
def compute_register_offsets(tile: Any, atoms: Atoms, register_offsets: Array) -> None:
    """The offset of each register from its atom's start on this tile's image."""
    corners = atoms.register_corners
    for register_index in range(len(corners)):
        plane_offset = corners[register_index, 0] * tile.channel_stride + corners[register_index, 1] * tile.plane_stride
        register_offsets[register_index] = (
            plane_offset + corners[register_index, 2] * tile.row_stride + corners[register_index, 3]
        )


@compile_inline
def get_atom_offset(tile: Any, z: int, y: int, x: int) -> int:
    return tile.offset + z * tile.plane_stride + y * tile.row_stride + x


@compile_inline
def correlate_atom(
    buffer: Array, offset: int, register_offsets: Array, atoms: Atoms, taps: Array, first_tap: int, first_register: int
) -> Any:
    """The product of the patch at `offset` with the atom that starts at `taps[first_tap]`, from `first_register` on."""
    sums = make_zeros(make_register(buffer, atoms.half_width), UNROLL)
    for register_index in range(first_register, len(register_offsets), UNROLL):
        register_taps = load_like(sums, taps, first_tap + register_index * count_lanes(sums))
        sums = fma(register_taps, load_indexed(sums, buffer, offset, register_offsets, register_index), sums)
    return reduce_sum(sums)


@compile_inline
def apply_weights(
    taps: Any, residual: ResidualBuffer, offset: int, register_offsets: Array, first_register: int
) -> Any:
    """Registers of the atom at `offset`, times the weights of their pixels."""
    if len(residual.weights):
        return taps * load_indexed(taps, residual.weights, offset, register_offsets, first_register)
    return taps


@compile_inline
def add_interior_atom(
    residual: ResidualBuffer,
    offset: int,
    register_offsets: Array,
    atoms: Atoms,
    first_tap: int,
    scale: Any,
    first_register: int,
) -> None:
    block = make_zeros(make_register(atoms.taps, atoms.half_width), UNROLL)
    for register_index in range(first_register, len(register_offsets), UNROLL):
        taps = load_like(block, atoms.taps, first_tap + register_index * count_lanes(block))
        taps = apply_weights(taps, residual, offset, register_offsets, register_index)
        patch = load_indexed(block, residual.values, offset, register_offsets, register_index)
        store_indexed(residual.values, offset, register_offsets, register_index, fma(scale, taps, patch))


class _Range(NamedTuple):
    first: int
    last: int


class Interior(NamedTuple):
    """The positions in a tile whose atoms need no handling of an edge, with the tile's offset and strides."""

    z: _Range
    y: _Range
    x: _Range
    offset: int
    plane_stride: int
    row_stride: int


@compile_inline
def _find_interior_range(corner: int, length: int, taps: int, residual: ResidualBuffer) -> _Range:
    if residual.wrap:  # no part of the atom may have a copy in a margin
        return _Range(taps - 1 - corner, length - taps - corner)
    if len(residual.weights):  # the weights are zero outside, which clips the atom
        return _Range(0, length)
    return _Range((taps >> 1) - corner, length - taps + (taps >> 1) - corner)


@compile_inline
def find_interior(residual: ResidualBuffer, tile: Any, size: Any) -> Interior:
    z_range = _find_interior_range(tile.z, tile.image_depth, size[0], residual)
    y_range = _find_interior_range(tile.y, tile.image_height, size[1], residual)
    x_range = _find_interior_range(tile.x, tile.image_width, size[2], residual)
    return Interior(z_range, y_range, x_range, tile.offset, tile.plane_stride, tile.row_stride)


@compile_inline
def locate_atom(interior: Interior, z: int, y: int, x: int) -> int:
    """The atom's *tagged offset*: its offset if it is interior, else the bitwise complement of that."""
    distances = (z - interior.z.first) | (interior.z.last - z)  # negative if any distance is
    distances |= (y - interior.y.first) | (interior.y.last - y)
    distances |= (x - interior.x.first) | (interior.x.last - x)
    return get_atom_offset(interior, z, y, x) ^ (distances >> 63)


@compile_inline
def _mask_register(tile: Any, atoms: Atoms, register_index: int, z: int, y: int, x: int) -> Any:
    """One in the lanes of a register that fall on the image, and zero in the others."""
    z += tile.z + load_scalar(atoms.register_corners, 4 * register_index + 1) - (atoms.size[0] >> 1)
    y += tile.y + load_scalar(atoms.register_corners, 4 * register_index + 2) - (atoms.size[1] >> 1)
    x += tile.x + load_scalar(atoms.register_corners, 4 * register_index + 3) - (atoms.size[2] >> 1)
    is_row_inside = (z >= 0) & (z < tile.image_depth) & (y >= 0) & (y < tile.image_height)
    return mask_lanes(make_register(atoms.taps, atoms.half_width), -x, tile.image_width - x if is_row_inside else -x)


@compile_inline
def compute_curvature(residual: ResidualBuffer, tile: Any, atoms: Atoms, register_offsets: Array, key: int) -> Any:
    """The weighted squared norm of an atom that meets an edge or weights."""
    filter_index, z, y, x = unpack_key(key)
    first_tap = (tile.folding_index * len(atoms.taps) + filter_index) * atoms.taps.shape[1]
    if len(residual.weights):
        offset = get_atom_offset(tile, z, y, x)
        return correlate_atom(residual.weights, offset, register_offsets, atoms, atoms.squared_taps, first_tap, 0)
    if residual.wrap:
        return atoms.squared_norms[tile.folding_index, filter_index]
    sums = make_register(atoms.taps, atoms.half_width)
    for register_index in range(len(register_offsets)):
        squared_taps = load_like(sums, atoms.squared_taps, first_tap + register_index * count_lanes(sums))
        sums = fma(squared_taps, _mask_register(tile, atoms, register_index, z, y, x), sums)
    return reduce_sum(sums)


@compile_inline
def _find_periodic_copies(position: int, corner: int, length: int, taps: int) -> _Range:
    """The positions, in steps of `length`, at which a copy of an atom overlaps the part of an axis that is read."""
    while corner + position - length > -taps:
        position -= length
    return _Range(position, length + taps - 2 - corner)


@compile_subroutine
def add_boundary_atom(
    residual: ResidualBuffer, tile: Any, atoms: Atoms, register_offsets: Array, key: int, scale: Any
) -> None:
    """Add a multiple of an atom that is clipped by an edge, or wraps around it."""
    filter_index, z, y, x = unpack_key(key)
    first_tap = filter_index * atoms.taps.shape[1]
    if not residual.wrap:
        register = make_register(atoms.taps, atoms.half_width)
        offset = get_atom_offset(tile, z, y, x)
        for register_index in range(len(register_offsets)):
            register_offset = offset + load_scalar(register_offsets, register_index)
            taps = load_like(register, atoms.taps, first_tap + register_index * count_lanes(register))
            taps = taps * _mask_register(tile, atoms, register_index, z, y, x)
            store_vector(
                residual.values,
                register_offset,
                fma(scale, taps, load_like(register, residual.values, register_offset)),
            )
        return
    z_range = _find_periodic_copies(z, tile.z, tile.image_depth, atoms.size[0])
    y_range = _find_periodic_copies(y, tile.y, tile.image_height, atoms.size[1])
    x_range = _find_periodic_copies(x, tile.x, tile.image_width, atoms.size[2])
    z = z_range.first
    while z <= z_range.last:  # a `range` with a variable step would divide
        y = y_range.first
        while y <= y_range.last:
            x = x_range.first
            while x <= x_range.last:
                add_interior_atom(
                    residual, get_atom_offset(tile, z, y, x), register_offsets, atoms, first_tap, scale, 0
                )
                x += tile.image_width
            y += tile.image_height
        z += tile.image_depth


@compile_inline
def add_atom(
    residual: ResidualBuffer, tile: Any, atoms: Atoms, register_offsets: Array, key: int, tagged_offset: int, scale: Any
) -> None:
    if tagged_offset >= 0:
        first_tap = unpack_key(key)[0] * atoms.taps.shape[1]
        add_interior_atom(residual, tagged_offset, register_offsets, atoms, first_tap, scale, 0)
    else:
        add_boundary_atom(residual, tile, atoms, register_offsets, key, scale)
