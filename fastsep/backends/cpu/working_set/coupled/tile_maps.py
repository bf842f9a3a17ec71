"""The dense maps of one tile, in a thread's scratch space, in which a code finds its neighbours.

They have a halo of one code, and are zero between uses: a kernel clears the entries that it has written.
"""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_subroutine
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.runtime.simd import get_lane_count
from fastsep.backends.cpu.runtime.simd_memory import load_scalar
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer, get_atom_offset
from fastsep.backends.cpu.working_set.code_lists import CodeLists, unpack_key
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout


class TileMaps(NamedTuple):
    """Offsets and strides within a buffer of `length` values."""

    offset: int  # of the tile's corner, for the first channel and filter
    channel_stride: int
    filter_stride: int
    plane_stride: int  # zero for an axis that the data lacks, like `row_stride`
    row_stride: int
    length: int


class _AxisStencil(NamedTuple):
    """The offsets from a code to its two neighbours along one axis; zero where a neighbour does not exist."""

    stride: int
    last_position: int
    before_first: int
    after_last: int


class Stencil(NamedTuple):
    z: _AxisStencil
    y: _AxisStencil
    x: _AxisStencil


def plan_tile_maps(layout: TiledLayout, filter_count: int, channel_count: int) -> TileMaps:
    lane_count = get_lane_count(layout.dtype)
    depth, height, width = layout.max_tile_shape
    ndim = len(layout.shapes[0])
    row_length = round_up(width, lane_count) + lane_count  # the last register holds the halo of two rows
    plane_length = row_length * (height + 2 if ndim > 1 else 1)
    filter_stride = plane_length * (depth + 2 if ndim > 2 else 1)
    row_stride = row_length if ndim > 1 else 0
    plane_stride = plane_length if ndim > 2 else 0
    return TileMaps(
        offset=lane_count + plane_stride + row_stride,
        channel_stride=filter_count * filter_stride,
        filter_stride=filter_stride,
        plane_stride=plane_stride,
        row_stride=row_stride,
        length=lane_count + channel_count * filter_count * filter_stride,
    )


@compile_inline
def get_map_offset(maps: TileMaps, channel: int, key: int) -> int:
    filter_index, z, y, x = unpack_key(key)
    return get_atom_offset(maps, z, y, x) + channel * maps.channel_stride + filter_index * maps.filter_stride


@compile_inline
def _get_adjacent_tile(residual: ResidualBuffer, tile_index: int, axis: int, side: int) -> int:
    """The tile before (`side` -1) or after (1) this one. It is itself at an edge, and along a missing axis."""
    direction_count = residual.neighbors.shape[1]
    direction_stride = (9, 3, 1)[axis]
    if direction_stride >= direction_count:
        return tile_index
    return residual.neighbors[tile_index, direction_count // 2 + side * direction_stride]


@compile_inline
def _get_tile_length(residual: ResidualBuffer, tile_index: int, axis: int) -> int:
    tile = residual.tiles[tile_index]
    return (tile.depth, tile.height, tile.width)[axis]


@compile_subroutine
def write_channel_maps(
    buffer: Array,
    maps: TileMaps,
    channel: int,
    residual: ResidualBuffer,
    lists: CodeLists,
    tile_index: int,
    has_halo: bool,
    factor: Any,
) -> None:
    """Store `factor` times the codes. At an edge that does not wrap, the halo repeats the edge."""
    start = lists.starts[tile_index]
    for slot in range(start, start + lists.lengths[tile_index]):
        buffer[get_map_offset(maps, channel, load_scalar(lists.keys, slot))] = factor * load_scalar(lists.values, slot)
    for axis in range(3 if has_halo else 0):
        stride = (maps.plane_stride, maps.row_stride, 1)[axis]
        for side in range(-1, 2 if stride else -1, 2):
            source = _get_adjacent_tile(residual, tile_index, axis, side)
            is_edge = source == tile_index and not residual.wrap
            source_position = 0 if (side < 0) == is_edge else _get_tile_length(residual, source, axis) - 1
            halo_position = -1 if side < 0 else _get_tile_length(residual, tile_index, axis)
            shift = (halo_position - source_position) * stride
            start = lists.starts[source]
            for slot in range(start, start + lists.lengths[source]):
                key = load_scalar(lists.keys, slot)
                _, z, y, x = unpack_key(key)
                if (z if axis == 0 else y if axis == 1 else x) == source_position:
                    buffer[get_map_offset(maps, channel, key) + shift] = factor * load_scalar(lists.values, slot)


@compile_inline
def _create_axis_stencil(residual: ResidualBuffer, tile_index: int, axis: int, stride: int) -> _AxisStencil:
    """A neighbour in the same tile is read at its own position, since its copy in the halo is not updated."""
    last_position = _get_tile_length(residual, tile_index, axis) - 1
    wrapped = last_position * stride * residual.wrap
    before_first = wrapped if _get_adjacent_tile(residual, tile_index, axis, -1) == tile_index else -stride
    after_last = -wrapped if _get_adjacent_tile(residual, tile_index, axis, 1) == tile_index else stride
    return _AxisStencil(stride, last_position, before_first, after_last)


@compile_subroutine
def create_stencil(maps: TileMaps, residual: ResidualBuffer, tile_index: int) -> Stencil:
    z_stencil = _create_axis_stencil(residual, tile_index, 0, maps.plane_stride)
    y_stencil = _create_axis_stencil(residual, tile_index, 1, maps.row_stride)
    return Stencil(z_stencil, y_stencil, _create_axis_stencil(residual, tile_index, 2, 1))


@compile_inline
def _get_neighbor_offsets(stencil: _AxisStencil, position: int) -> tuple[int, int]:
    before = stencil.before_first if position == 0 else -stencil.stride
    after = stencil.after_last if position == stencil.last_position else stencil.stride
    return before, after


@compile_inline
def _list_neighbor_offsets(stencil: Stencil, key: int) -> tuple[int, ...]:
    _, z, y, x = unpack_key(key)
    return (
        _get_neighbor_offsets(stencil.z, z) + _get_neighbor_offsets(stencil.y, y) + _get_neighbor_offsets(stencil.x, x)
    )


@compile_inline
def count_neighbors(stencil: Stencil, key: int) -> int:
    count = 0
    for neighbor_offset in _list_neighbor_offsets(stencil, key):
        count += neighbor_offset != 0
    return count


@compile_inline
def sum_differences(buffer: Array, offset: int, stencil: Stencil, key: int) -> Any:
    """The code at `offset` less each of its neighbours: the derivative of `sum(|grad u|^2) / 2`."""
    value = load_scalar(buffer, offset)
    total = buffer.dtype.type(0)
    for neighbor_offset in _list_neighbor_offsets(stencil, key):
        total += value - load_scalar(buffer, offset + neighbor_offset)
    return total
