"""The non-local step: a ridge regression of each patch on the similar patches around it.

For each reference patch, the 32 nearest patches of a pilot estimate form a group. With the group's centred pilot
patches as the rows of `X`, and those of a signal as the rows of `Z`, the *unexplained part* of the signal is::

    lam (X X^T + lam I)^-1 Z

which is the residual of NL-Ridge (Herbreteau and Kervrann), or of the Wiener filter for the group's covariance.
A patch's weight falls to zero as its distance nears that of the 33rd, so the result is continuous in the pilot:
rounding errors, as between two chunks, cannot switch a patch on or off.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.boundary_modes import REFLECT
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.padding import BoxLayout, copy_padded_box, fill_zeros
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import (
    Block,
    compare_greater,
    count_lanes,
    count_trailing_zeros,
    define_intrinsic,
    fma,
    get_lane_count,
    make_zeros,
    mask_lanes,
    reduce_max,
    reduce_sum,
    select_greater,
)
from fastsep.backends.cpu.runtime.simd_memory import (
    load_indexed,
    load_like,
    load_scalar,
    load_strided,
    load_vector,
    store_strided,
    store_vector,
)
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

PATCH_SIZE = 8
_PATCH_AREA = PATCH_SIZE**2
_MAX_MEMBERS = 32
_GRID_PERIOD = 32
_GRID_ROWS = 6  # of reference patches, in one period
_SEARCH_RADIUS = 16
_SEARCH_SIZE = 2 * _SEARCH_RADIUS  # the displacements are -16 to 15 along each axis
_SEARCH_AREA = _SEARCH_SIZE**2
_SEARCH_ROWS = 8  # vertical displacements whose distances accumulate in registers
_RIDGE = 0.3 * _PATCH_AREA  # lam, for noise of unit variance
_RELATIVE_RIDGE = 1e-4  # of the diagonal; it keeps the Gram matrix positive definite in float32
_WEIGHT_RAMP = 0.03  # the fraction of the cutoff distance over which a weight falls from 1 to 0
_MIN_DISTANCE = 1e-6
_MAX_DISTANCE = 1e12
_EXCLUDED_DISTANCE = 1e30
_MAX_BISECTIONS = 26  # which reach the precision of float32

_LANE_COUNT = get_lane_count(np.dtype(np.float32))
_PATCH_REGISTERS = _PATCH_AREA // _LANE_COUNT
_MEMBER_REGISTERS = _MAX_MEMBERS // _LANE_COUNT
_ROW_REGISTERS = _SEARCH_SIZE // _LANE_COUNT

# A tile is copied with the margin that its groups reach. Two tiles that are not neighbours write no common pixel.
_TILE_SIZE = 48
_MARGIN = _SEARCH_RADIUS + PATCH_SIZE
_BOX_SIZE = _TILE_SIZE + 2 * _MARGIN
_ROW_STRIDE = _BOX_SIZE + 16  # an odd number of cache lines
_PLANE_STRIDE = _BOX_SIZE * _ROW_STRIDE
_PATCH_ROW_OFFSETS = np.arange(PATCH_SIZE, dtype=np.int64) * _ROW_STRIDE

# Offsets in a thread's scratch space.
_DISTANCES = 0
_WEIGHT_ROOTS = _DISTANCES + _SEARCH_AREA
_GRAM = _WEIGHT_ROOTS + _MAX_MEMBERS  # in column-major order
_MATRIX = _GRAM + _MAX_MEMBERS**2  # its Cholesky factor, likewise
_PATCHES = _MATRIX + _MAX_MEMBERS**2
_ZERO_ROWS = _PATCHES + _MAX_MEMBERS * _PATCH_AREA  # which `_spread_weights` reads above the first row
_WEIGHT_SUMS = _ZERO_ROWS + PATCH_SIZE // 2 * _ROW_STRIDE
_CHANNELS = _WEIGHT_SUMS + _PLANE_STRIDE  # three planes for each channel: its pilot, its signal and its output
_SIGNAL_OFFSET = _PLANE_STRIDE
_OUTPUT_OFFSET = 2 * _PLANE_STRIDE
_CHANNEL_STRIDE = 3 * _PLANE_STRIDE


class _Images(NamedTuple):
    pilot: Array  # (images, channels, H, W)
    signal: Array
    output: Array  # the weighted sum of the patches' unexplained parts
    weight_sums: Array  # (images, H, W)


class _Reference(NamedTuple):
    """A reference patch, and the displacements that keep a patch inside the image, as indices of the search window."""

    offset: int  # in a plane of the scratch space
    first_row: int
    end_row: int
    first_column: int
    end_column: int


@define_intrinsic
def _make_patch(_: Any, array: Any) -> Any:
    """A patch of zeros, with one register for each row, whatever the processor's vector width."""
    block = Block(array.dtype, PATCH_SIZE, PATCH_SIZE)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return block.pack_registers(builder, [block.vector_type(None)] * PATCH_SIZE)

    return block(array), emit_ir


@compile_inline
def _read_patch(scratch: Array, offset: int) -> Any:
    return load_indexed(_make_patch(scratch), scratch, offset, _PATCH_ROW_OFFSETS, 0)


@compile_subroutine
def _compute_distances(scratch: Array, reference: _Reference) -> None:
    """The squared distances in the first channel's pilot, over the pixels of one colour of a checkerboard."""
    lane_count = count_lanes(scratch)
    center = _CHANNELS + reference.offset
    corner = center - _SEARCH_RADIUS * _ROW_STRIDE - _SEARCH_RADIUS
    # The lanes are horizontal displacements and the registers vertical ones, so no sum crosses the lanes.
    for first_row in range(0, _SEARCH_SIZE, _SEARCH_ROWS):
        for first_column in range(0, _SEARCH_SIZE, lane_count):
            is_inside = mask_lanes(scratch, reference.first_column - first_column, reference.end_column - first_column)
            sums = make_zeros(scratch, _SEARCH_ROWS) + select_greater(is_inside, 0, 0, _EXCLUDED_DISTANCE)
            candidate = corner + first_row * _ROW_STRIDE + first_column
            for column in range(PATCH_SIZE):
                # The four pixels of a column read 14 distinct registers, not 32, and LLVM merges the loads.
                pixel = (column & 1) * _ROW_STRIDE + column
                for row_offset in range(0, PATCH_SIZE * _ROW_STRIDE, 2 * _ROW_STRIDE):
                    differences = load_strided(scratch, candidate + pixel + row_offset, _ROW_STRIDE, _SEARCH_ROWS)
                    differences -= load_scalar(scratch, center + pixel + row_offset)
                    sums = fma(differences, differences, sums)
            store_strided(scratch, _DISTANCES + first_row * _SEARCH_SIZE + first_column, _SEARCH_SIZE, sums)


@compile_subroutine
def _find_cutoff(scratch: Array, start: int, end: int) -> float:
    """The 33rd smallest of the distances from `start` to `end`, by bisection on the logarithm."""
    block = make_zeros(scratch, _ROW_REGISTERS)
    lower_bound = np.float32(_MIN_DISTANCE)
    upper_bound = np.float32(_MAX_DISTANCE)
    threshold = np.float32(-1)  # at most 32 distances are not above it
    for _ in range(_MAX_BISECTIONS):
        middle = np.sqrt(lower_bound * upper_bound)
        counts = block
        for offset in range(start, end, _SEARCH_SIZE):
            counts += select_greater(load_like(block, scratch, offset), middle, 0, 1)
        count = reduce_sum(counts)
        if count > _MAX_MEMBERS:
            upper_bound = middle
        else:
            lower_bound = middle
            threshold = middle
        if count == _MAX_MEMBERS:
            break
    minima = block + _MAX_DISTANCE
    for offset in range(start, end, _SEARCH_SIZE):
        distances = load_like(block, scratch, offset)
        minima = min(minima, select_greater(distances, threshold, distances, _MAX_DISTANCE))
    return -reduce_max(-minima)


@compile_subroutine
def _select_members(scratch: Array, member_offsets: Array, reference: _Reference) -> int:
    """List the offsets of the group's patches and the square roots of their weights, and return their count."""
    start = _DISTANCES + reference.first_row * _SEARCH_SIZE
    end = _DISTANCES + reference.end_row * _SEARCH_SIZE
    cutoff = _find_cutoff(scratch, start, end)
    member_count = 0
    for row in range(reference.first_row, reference.end_row):
        row_offset = _DISTANCES + row * _SEARCH_SIZE
        bitmask = 0
        for column in range(0, _SEARCH_SIZE, count_lanes(scratch)):
            bitmask |= compare_greater(-load_vector(scratch, row_offset + column), -cutoff) << column
        while bitmask and member_count < _MAX_MEMBERS:
            column = count_trailing_zeros(bitmask)
            bitmask &= bitmask - 1
            weight = (1 - load_scalar(scratch, row_offset + column) / cutoff) * (1 / _WEIGHT_RAMP)
            scratch[_WEIGHT_ROOTS + member_count] = math.sqrt(min(max(weight, 1e-12), 1.0))
            displacement = (row - _SEARCH_RADIUS) * _ROW_STRIDE + column - _SEARCH_RADIUS
            member_offsets[member_count] = reference.offset + displacement
            member_count += 1
    return member_count


@compile_subroutine
def _gather_patches(scratch: Array, member_offsets: Array, plane_offset: int) -> None:
    """Copy the group's patches of a plane, less their weighted mean, and times the square roots of their weights."""
    mean = _make_patch(scratch)
    weight_sum = np.float32(0)
    for member_index, offset in enumerate(member_offsets):
        root = load_scalar(scratch, _WEIGHT_ROOTS + member_index)
        mean = fma(root * root, _read_patch(scratch, plane_offset + offset), mean)
        weight_sum += root * root
    mean *= np.float32(1) / weight_sum
    for member_index, offset in enumerate(member_offsets):
        root = load_scalar(scratch, _WEIGHT_ROOTS + member_index)
        centered = _read_patch(scratch, plane_offset + offset) - mean
        store_vector(scratch, _PATCHES + member_index * _PATCH_AREA, centered * root)


@compile_inline
def _load_member(scratch: Array, member_index: int) -> Any:
    return load_strided(scratch, _PATCHES + member_index * _PATCH_AREA, count_lanes(scratch), _PATCH_REGISTERS)


@compile_subroutine
def _accumulate_gram_matrix(scratch: Array, member_count: int) -> None:
    """Only the lower triangle."""
    for column in range(member_count):
        patch = _load_member(scratch, column)
        for row in range(column, member_count):
            offset = _GRAM + column * _MAX_MEMBERS + row
            scratch[offset] = load_scalar(scratch, offset) + reduce_sum(patch * _load_member(scratch, row))


@compile_subroutine
def _factor_matrix(scratch: Array, member_count: int) -> None:
    """The Cholesky factor of the sum of the Gram matrix and the ridge. The diagonal holds reciprocals."""
    lane_count = count_lanes(scratch)
    # A whole column is one block, so the loop has no remainder. The entries above the diagonal are never used.
    for column in range(member_count):
        column_offset = _MATRIX + column * _MAX_MEMBERS
        gram_offset = _GRAM + column * _MAX_MEMBERS
        pivot = load_scalar(scratch, gram_offset + column) * np.float32(1 + _RELATIVE_RIDGE) + np.float32(_RIDGE)
        entries = load_strided(scratch, gram_offset, lane_count, _MEMBER_REGISTERS)
        for previous_offset in range(_MATRIX, column_offset, _MAX_MEMBERS):
            factor = load_scalar(scratch, previous_offset + column)
            entries = fma(-factor, load_strided(scratch, previous_offset, lane_count, _MEMBER_REGISTERS), entries)
            pivot -= factor * factor
        reciprocal = np.float32(1) / np.sqrt(max(pivot, np.float32(_RIDGE)))
        store_vector(scratch, column_offset, entries * reciprocal)
        scratch[column_offset + column] = reciprocal


@compile_subroutine
def _solve_system(scratch: Array, member_count: int) -> None:
    """Forward and back substitution on the gathered patches. The patch that is solved for stays in registers."""
    for row in range(member_count):
        patch = _load_member(scratch, row)
        for column in range(row):
            factor = load_scalar(scratch, _MATRIX + column * _MAX_MEMBERS + row)
            patch = fma(-factor, _load_member(scratch, column), patch)
        reciprocal = load_scalar(scratch, _MATRIX + row * _MAX_MEMBERS + row)
        store_vector(scratch, _PATCHES + row * _PATCH_AREA, patch * reciprocal)
    for column in range(member_count - 1, -1, -1):
        patch = _load_member(scratch, column)
        for row in range(member_count - 1, column, -1):
            factor = load_scalar(scratch, _MATRIX + column * _MAX_MEMBERS + row)
            patch = fma(-factor, _load_member(scratch, row), patch)
        reciprocal = load_scalar(scratch, _MATRIX + column * _MAX_MEMBERS + column)
        store_vector(scratch, _PATCHES + column * _PATCH_AREA, patch * reciprocal)


@compile_subroutine
def _filter_group(scratch: Array, member_offsets: Array, channel_count: int) -> None:
    """Add the weights of a group's patches, and their weighted unexplained parts, to the planes of the tile."""
    member_count = len(member_offsets)
    fill_zeros(scratch, _GRAM, _MAX_MEMBERS**2)
    for channel in range(channel_count):
        # The luminance has its own matrix, since chrominances with far less noise would explain all of its noise.
        if channel < 2:
            for pilot_channel in range(channel, channel_count if channel else 1):
                _gather_patches(scratch, member_offsets, _CHANNELS + pilot_channel * _CHANNEL_STRIDE)
                _accumulate_gram_matrix(scratch, member_count)
            _factor_matrix(scratch, member_count)
        channel_offset = _CHANNELS + channel * _CHANNEL_STRIDE
        _gather_patches(scratch, member_offsets, channel_offset + _SIGNAL_OFFSET)
        _solve_system(scratch, member_count)
        for member_index, offset in enumerate(member_offsets):
            root = load_scalar(scratch, _WEIGHT_ROOTS + member_index)
            solution = load_like(_make_patch(scratch), scratch, _PATCHES + member_index * _PATCH_AREA)
            output_offset = channel_offset + _OUTPUT_OFFSET + offset
            output = fma(solution, root * np.float32(_RIDGE), _read_patch(scratch, output_offset))
            store_strided(scratch, output_offset, _ROW_STRIDE, output)
    for member_index, offset in enumerate(member_offsets):
        root = load_scalar(scratch, _WEIGHT_ROOTS + member_index)
        scratch[_WEIGHT_SUMS + offset] += root * root


@compile_subroutine
def _spread_weights(scratch: Array) -> None:
    """Spread each weight from the first pixel of its patch over the patch, by doubling along each axis."""
    lane_count = count_lanes(scratch)
    # The loop runs backwards, so that it reads no sum of its own pass.
    for step in 1, _ROW_STRIDE:
        for doubling in range(3):
            shift = step << doubling
            for offset in range(_WEIGHT_SUMS + _PLANE_STRIDE - lane_count, _WEIGHT_SUMS - 1, -lane_count):
                store_vector(scratch, offset, load_vector(scratch, offset) + load_vector(scratch, offset - shift))


@compile_subroutine
def _filter_tile(scratch: Array, member_offsets: Array, tile_top: int, tile_left: int, shape: Any) -> None:
    """Filter the groups of a tile's reference patches, which cover it.

    They lie side by side in rows that overlap. Every second row is shifted by half a patch, so that the grid repeats
    after 32 pixels, to which chunks are aligned. A patch that would cross an edge of the image is moved inside.
    """
    _, channel_count, height, width = shape
    first_grid_row = tile_top * _GRID_ROWS // _GRID_PERIOD
    end_grid_row = (min(tile_top + _TILE_SIZE, height) * _GRID_ROWS + _GRID_PERIOD - 1) // _GRID_PERIOD
    for grid_row in range(first_grid_row, end_grid_row):
        top = min(grid_row * _GRID_PERIOD // _GRID_ROWS, height - PATCH_SIZE)
        first_left = tile_left - grid_row % 2 * (PATCH_SIZE // 2)
        end_left = first_left + _TILE_SIZE if tile_left + _TILE_SIZE < width else width
        for grid_left in range(first_left, end_left, PATCH_SIZE):
            left = min(max(grid_left, 0), width - PATCH_SIZE)
            reference = _Reference(
                offset=(top - tile_top + _MARGIN) * _ROW_STRIDE + left - tile_left + _MARGIN,
                first_row=max(_SEARCH_RADIUS - top, 0),
                end_row=min(_SEARCH_RADIUS + height - PATCH_SIZE + 1 - top, _SEARCH_SIZE),
                first_column=_SEARCH_RADIUS - left,
                end_column=_SEARCH_RADIUS + width - PATCH_SIZE + 1 - left,
            )
            _compute_distances(scratch, reference)
            member_count = _select_members(scratch, member_offsets, reference)
            if member_count > 0:
                _filter_group(scratch, member_offsets[:member_count], channel_count)


@compile_subroutine
def _add_box(scratch: Array, plane_offset: int, top: int, left: int, plane: Array) -> None:
    """Add a plane of the scratch space, whose corner is at `(top, left)`, to the pixels of `plane` that it covers."""
    first_column = max(left, 0)
    for row in range(max(top, 0), min(top + _BOX_SIZE, len(plane))):
        target = plane[row, first_column : left + _BOX_SIZE]
        source_offset = plane_offset + (row - top) * _ROW_STRIDE + first_column - left
        for column in range(len(target)):
            target[column] += load_scalar(scratch, source_offset + column)


@compile_kernel
def _filter_tiles(queue: TaskQueue, scratch: Array, member_offsets: Array, images: _Images, corners: Array) -> None:
    image_count, channel_count, height, width = images.pilot.shape
    shape = (image_count * channel_count, height, width)
    box = (1, _BOX_SIZE, _BOX_SIZE)
    for task_index in claim_tasks(queue):
        image_index, corner_index = divmod(task_index, len(corners))
        tile_top = corners[corner_index, 0]
        tile_left = corners[corner_index, 1]
        box_top = tile_top - _MARGIN
        box_left = tile_left - _MARGIN
        fill_zeros(scratch, _ZERO_ROWS, _CHANNELS - _ZERO_ROWS)
        for channel in range(channel_count):
            offset = _CHANNELS + channel * _CHANNEL_STRIDE
            corner = (image_index * channel_count + channel, box_top, box_left)
            copy_padded_box(images.pilot, 0, shape, REFLECT, corner, box, scratch, BoxLayout(offset, 0, _ROW_STRIDE))
            signal_layout = BoxLayout(offset + _SIGNAL_OFFSET, 0, _ROW_STRIDE)
            copy_padded_box(images.signal, 0, shape, REFLECT, corner, box, scratch, signal_layout)
            fill_zeros(scratch, offset + _OUTPUT_OFFSET, _PLANE_STRIDE)

        _filter_tile(scratch, member_offsets, tile_top, tile_left, images.pilot.shape)
        _spread_weights(scratch)
        _add_box(scratch, _WEIGHT_SUMS, box_top, box_left, images.weight_sums[image_index])
        for channel in range(channel_count):
            offset = _CHANNELS + channel * _CHANNEL_STRIDE + _OUTPUT_OFFSET
            _add_box(scratch, offset, box_top, box_left, images.output[image_index, channel])


def compute_unexplained_part(pilot: Array, signal: Array) -> Array:
    """The weighted mean, at each pixel, of the unexplained parts of the patches that cover it.

    Both arguments are contiguous float32 `(images, channels, H, W)`, in units of the noise's standard deviation,
    with at least `PATCH_SIZE` pixels a side. The first channel selects the groups and is regressed on its own
    pilot. The others are regressed on the pilots of all channels.
    """
    image_count, channel_count, height, width = pilot.shape
    weight_sums = np.full((image_count, height, width), 1e-6, np.float32)
    images = _Images(pilot, signal, np.zeros_like(signal), weight_sums)
    scratch_size = ScratchSize(pilot.dtype, _CHANNELS + channel_count * _CHANNEL_STRIDE, _MAX_MEMBERS)
    # A call takes every second tile along each axis, so that no two tasks write the same pixel.
    for first_top, first_left in itertools.product((0, _TILE_SIZE), repeat=2):
        tops = range(first_top, height, 2 * _TILE_SIZE)
        lefts = range(first_left, width, 2 * _TILE_SIZE)
        if tops and lefts:
            corners = np.array(list(itertools.product(tops, lefts)), np.int64)
            task_count = image_count * len(corners)
            cost = task_count * channel_count * _TILE_SIZE**2 * 4 * _MAX_MEMBERS**2
            run_kernel(_filter_tiles, task_count, cost, scratch_size, images, corners)
    return np.divide(images.output, weight_sums[:, None], out=images.output)
