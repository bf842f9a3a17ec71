"""Convolution of each dense map with its own filter, summed over the maps.

A tile of a map goes through its filter's cascade, unless it is nearly all zeros: then its few atoms
are added one by one.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.compilation import compile_kernel, compile_subroutine
from fastsep.backends.common.shapes import as_volume, divide_up
from fastsep.backends.cpu.convolution.cascade import Cascades, compute_copy_strides, run_cascade
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box, copy_range, fill_zeros
from fastsep.backends.cpu.convolution.tiles import TileGrid, create_grid, locate_tile
from fastsep.backends.cpu.runtime.buffers import as_kernel_input
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import count_lanes, count_trailing_zeros, find_nonzero_lanes, fma, get_lane_count
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_vector, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_ATOM_TAP_COST = 6  # of adding one tap of an atom, in multiply-adds of a cascade


class SynthesisPlan(NamedTuple):
    """The tiles, and the layout of a thread's scratch space, which starts with the copy of a map's tile and halo."""

    tiles: TileGrid
    mode: int
    row_stride: int  # of the copy and of the sums
    plane_stride: int
    copy_length: int
    sums_offset: int  # with a margin on both sides, for the atoms that extend past the tile
    max_atom_count: int  # non-zeros in a copy, up to which adding atoms is faster than the cascade
    atoms: Array


@compile_subroutine
def _list_nonzero_offsets(scratch: Array, plan: SynthesisPlan, padded_box: Any, offsets: Array) -> int:
    """Fill `offsets` with those of the copy's non-zeros. Returns their number, or -1 if they do not fit."""
    lane_count = count_lanes(scratch)
    depth, height, width = padded_box
    nonzero_count = 0
    for z in range(depth):
        for y in range(height):
            for x in range(0, width, lane_count):
                offset = z * plan.plane_stride + y * plan.row_stride + x
                valid_lanes = (1 << min(width - x, lane_count)) - 1
                nonzero_lanes = find_nonzero_lanes(load_vector(scratch, offset)) & valid_lanes
                while nonzero_lanes:
                    if nonzero_count == len(offsets):
                        return -1
                    offsets[nonzero_count] = offset + count_trailing_zeros(nonzero_lanes)
                    nonzero_count += 1
                    nonzero_lanes &= nonzero_lanes - 1
    return nonzero_count


@compile_subroutine
def _add_atoms(scratch: Array, plan: SynthesisPlan, size: Any, atom: Array, code_offsets: Array) -> None:
    """Add to the sums the atom of each listed code of the copy."""
    lane_count = count_lanes(scratch)
    halo_offset = (size[0] - 1) * plan.plane_stride + (size[1] - 1) * plan.row_stride + size[2] - 1
    for code_offset in code_offsets:
        value = load_scalar(scratch, code_offset)
        corner_offset = plan.sums_offset - halo_offset + code_offset
        tap_offset = 0
        for z in range(size[0]):
            for y in range(size[1]):
                row_offset = corner_offset + z * plan.plane_stride + y * plan.row_stride
                for offset in range(row_offset, row_offset + size[2], lane_count):
                    store_vector(
                        scratch, offset, fma(value, load_vector(atom, tap_offset), load_vector(scratch, offset))
                    )
                    tap_offset += lane_count


@compile_subroutine
def _add_map(
    maps: Array,
    filter_index: int,
    plan: SynthesisPlan,
    cascades: Cascades,
    corner: Any,
    box: Any,
    scratch: Array,
    int_scratch: Array,
) -> None:
    """Add to the sums the convolution of one map, within a tile."""
    shape = plan.tiles.shape
    size = cascades.size
    padded_corner = (corner[0] - (size[0] - 1) // 2, corner[1] - (size[1] - 1) // 2, corner[2] - (size[2] - 1) // 2)
    padded_box = (box[0] + size[0] - 1, box[1] + size[1] - 1, box[2] + size[2] - 1)
    map_offset = filter_index * shape[0] * shape[1] * shape[2]
    layout = BoxLayout(0, plan.plane_stride, plan.row_stride)
    copy_padded_box(maps, map_offset, shape, plan.mode, padded_corner, padded_box, scratch, layout)
    atom_count = _list_nonzero_offsets(scratch, plan, padded_box, int_scratch[: plan.max_atom_count])
    if atom_count >= 0:
        _add_atoms(scratch, plan, size, plan.atoms[filter_index], int_scratch[:atom_count])
    else:
        run_cascade(cascades, filter_index, box, scratch, layout, plan.sums_offset, int_scratch)


@compile_kernel
def _synthesize_tiles(
    queue: TaskQueue,
    scratch: Array,
    int_scratch: Array,
    maps: Array,
    plan: SynthesisPlan,
    cascades: Cascades,
    output: Array,
) -> None:
    _, height, width = plan.tiles.shape
    # The maps are the inner loop, so that a tile's sums stay in the cache and the output is written once.
    for tile_index in claim_tasks(queue):
        corner, box = locate_tile(plan.tiles, tile_index)
        fill_zeros(scratch, 0, plan.copy_length)
        fill_zeros(scratch, plan.sums_offset, box[0] * plan.plane_stride)
        for filter_index in range(len(cascades.stage_starts) - 1):
            _add_map(maps, filter_index, plan, cascades, corner, box, scratch, int_scratch)
        for z in range(box[0]):
            for y in range(box[1]):
                sums_row = plan.sums_offset + z * plan.plane_stride + y * plan.row_stride
                output_row = ((corner[0] + z) * height + corner[1] + y) * width + corner[2]
                copy_range(scratch, sums_row, output, output_row, box[2])


@lru_cache(maxsize=16)
def _plan_tiles(shape: Shape, size: Shape) -> tuple[TileGrid, int]:
    """Tiles of equal shapes, near a preferred one that fits the second-level cache and at least twice the halo."""
    is_image_stack = len(shape) == 3 and size[0] == 1
    preferred_shapes = {1: (4096,), 2: (64, 512 if size[1] <= 64 else 256), 3: (16, 32, 128)}
    preferred_shape = as_volume(preferred_shapes[2 if is_image_stack else len(shape)])
    tile_shape = []
    for length, preferred_length, tap_count in zip(as_volume(shape), preferred_shape, size, strict=True):
        tile_count = max(round(length / max(preferred_length, 2 * tap_count - 1)), 1)
        tile_shape.append(divide_up(length, tile_count))
    return create_grid(shape, tuple(tile_shape))


def synthesize_maps(maps: Array, cascades: Cascades, atoms: Array, mode: str) -> Array:
    """The sum over `k` of `scipy.ndimage.convolve(maps[k], filter[k], mode=mode)`.

    `atoms` holds the dense filters, with their rows padded to whole registers.
    """
    dtype = cascades.taps.dtype
    output = np.empty(maps.shape[1:], dtype)
    tiles, tile_count = _plan_tiles(output.shape, cascades.size)
    copy_length, plane_stride, row_stride = compute_copy_strides(cascades, tiles.box, get_lane_count(dtype))
    plan = SynthesisPlan(
        tiles=tiles,
        mode=MODES[mode],
        row_stride=row_stride,
        plane_stride=plane_stride,
        copy_length=copy_length,
        sums_offset=2 * copy_length,
        max_atom_count=math.prod(tiles.box) * len(cascades.taps) // (_ATOM_TAP_COST * atoms.size),
        atoms=atoms,
    )
    scratch_size = ScratchSize(dtype, 3 * copy_length, max(plan.max_atom_count, cascades.run_table_length))
    cost = output.size * len(cascades.taps)
    flat_maps = as_kernel_input(maps, dtype)
    run_kernel(_synthesize_tiles, tile_count, cost, scratch_size, flat_maps, plan, cascades, output.ravel())
    return output
