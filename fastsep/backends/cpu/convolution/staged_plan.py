"""The layout of the tiles, buffers and taps of `staged`."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.boundary_modes import MODES
from fastsep.backends.common.byte_cache import cache_results
from fastsep.backends.common.shapes import divide_up, round_up
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.padding import BoxLayout
from fastsep.backends.cpu.convolution.tiles import create_grid
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize
from fastsep.backends.cpu.runtime.simd import get_lane_count
from fastsep.backends.filter_structure import FilterStructure, MixedFilters, SeparableFilters

BLOCK_REGISTERS = 6  # of each member of a pair: 12 sums, two taps and a register of pixels fit AVX2's 16 registers
PREFETCH_DISTANCE = 6 * BLOCK_REGISTERS  # pairs from a prefetch of the output to its store
# Ends a list of tap offsets. LLVM would unroll a counted loop, which costs more than it saves with few taps.
END_OF_TAPS = -1
_TILE_BYTES = 1 << 18  # of the pixels of a tile, without its halo
_MAX_TILE_WIDTH = 4096
_BASIS_BYTES = 1 << 19  # of the responses of the basis of a mixed bank to a tile
_FILTERS_PER_TASK = 4
_MIN_ODD_PAIRED_COUNT = 9  # an odd number of filters repeats one, so fewer than this are not paired
_TRIPLE = (np.int64, 3)  # (z, y, x)

# Numba dispatches records several times faster than named tuples.
TILING = np.dtype(
    [
        ("output_shape", _TRIPLE),
        ("tile_shape", _TRIPLE),
        ("tile_counts", _TRIPLE),
        ("min_box", _TRIPLE),  # that holds a pair of registers of every stage
        ("source_shape", _TRIPLE),
        ("size", _TRIPLE),
        ("origin", _TRIPLE),
        ("stride", _TRIPLE),
        ("mode", np.int64),
        ("channel_count", np.int64),
        ("group_size", np.int64),  # 2 if the first stage pairs filters, else 1
        ("filters_per_task", np.int64),
        ("channel_stride", np.int64),  # of the phases, which start the scratch space
        ("plane_stride", np.int64),
        ("row_stride", np.int64),
        ("phase_stride", np.int64),
        ("row_offset", np.int64),  # of a row of the source, before it is split into phases
        ("table_length", np.int64),  # of each table of register offsets
    ]
)
STAGE = np.dtype(
    [
        ("first_tap", np.int64),
        ("filter_distance", np.int64),  # from the first member of a pair to the second
        ("distance", _TRIPLE),
        ("is_depth_pending", np.int64),  # whether a later stage filters this axis, so that the output has its halo
        ("is_height_pending", np.int64),
        ("source_filter_step", np.int64),  # between the sources of consecutive outputs
        ("source_plane_step", np.int64),
        ("source_row_step", np.int64),
        ("buffer_offset", np.int64),  # of the stage's output in the scratch space
        ("buffer_filter_stride", np.int64),
        ("buffer_plane_stride", np.int64),
        ("buffer_row_stride", np.int64),
    ]
)


class StagedLayout(NamedTuple):
    """The part of a plan that does not depend on the values of the taps."""

    tilings: Array  # one TILING record
    stages: Array  # STAGE records
    # (2, taps of all stages): in the scratch space, for each member of a pair. A stage has two lists of taps: those
    # that read the same pixels for both members, and the others.
    tap_offsets: Array
    tap_indices: Array  # the same shape: in a filter's stages in turn
    task_count: int
    scratch_size: ScratchSize


class StagedPlan(NamedTuple):
    layout: StagedLayout
    taps: Array  # (filters or rank, 2, taps of all stages)
    mixing_matrix: Array  # (K, rank), or empty
    cost: int


class StagedShapes(NamedTuple):
    filter_count: int  # or the rank of a mixed bank
    stage_shapes: tuple[Shape, ...]  # (channels, z, y, x) of the taps of each stage
    is_mixed: bool
    dtype: np.dtype


def get_basis(filters: FilterStructure) -> FilterStructure:
    """The filters that the stages apply to the image."""
    return filters.basis if isinstance(filters, MixedFilters) else filters


def describe_stages(filters: FilterStructure, size: Shape, dtype: np.dtype) -> StagedShapes:
    """For a `(z, y, x)` size. The first stage filters the rows and sums the channels."""
    basis = get_basis(filters)
    channel_count = filters.channel_count or 1
    stage_shapes: tuple[Shape, ...] = ((channel_count, *size),)
    if isinstance(basis, SeparableFilters):
        stage_shapes = ((channel_count, 1, 1, size[2]), (1, 1, size[1], 1), (1, size[0], 1, 1))[: len(basis.factors)]
    return StagedShapes(basis.filter_count, stage_shapes, basis is not filters, dtype)


def _join_stage_taps(basis: FilterStructure, shapes: StagedShapes, flip_filters: bool) -> Array:
    """A row for each filter, with its stages in turn."""
    if isinstance(basis, SeparableFilters):
        row_factor, *later_factors = basis.factors[::-1]
        channel_factor = np.ones((1, 1)) if basis.channel_factor is None else basis.channel_factor
        stages = [channel_factor[:, :, None] * row_factor[:, None], *(factor[:, None] for factor in later_factors)]
    else:
        stages = [basis.to_dense(shapes.dtype).reshape(basis.filter_count, basis.channel_count or 1, -1)]
    step = -1 if flip_filters else 1
    return np.concatenate([taps[..., ::step].reshape(len(taps), -1) for taps in stages], axis=1, dtype=shapes.dtype)


def select_group_size(filter_count: int) -> int:
    return 2 if filter_count % 2 == 0 or filter_count >= _MIN_ODD_PAIRED_COUNT else 1


def _divide_evenly(length: int, max_part_length: int) -> int:
    return divide_up(length, divide_up(length, max_part_length))


def select_tile_shape(shapes: StagedShapes, geometry: Geometry) -> Shape:
    """Tiles have long rows, which the processor prefetches. Those of a separable filter are high beside their halo."""
    lane_count = get_lane_count(shapes.dtype)
    size = geometry.size
    stride = geometry.stride
    halo_ratio = 8 if len(shapes.stage_shapes) > 1 and size[0] == 1 and not shapes.is_mixed else 4
    depth = _divide_evenly(geometry.output_shape[0], min(max(halo_ratio * (size[0] - 1) // stride[0], 1), 16))
    height = _divide_evenly(geometry.output_shape[1], min(max(halo_ratio * (size[1] - 1) // stride[1], 16), 256))
    column_bytes = shapes.dtype.itemsize * depth * height
    max_width = min(_TILE_BYTES // (column_bytes * shapes.stage_shapes[0][0] * math.prod(stride)), _MAX_TILE_WIDTH)
    min_width = lane_count * max(16 // stride[2], 2)
    if shapes.is_mixed:
        max_width = min(_BASIS_BYTES // (column_bytes * shapes.filter_count), max_width)
    width = _divide_evenly(geometry.output_shape[2], max(max_width, min_width))
    return depth, round_up(height, 2), round_up(width, 2 * lane_count)


def _pair_taps(offsets: Array, distance: int) -> tuple[Array, int]:
    """An order of the taps for each of two outputs `distance` apart, and how many of the first read equal pixels."""
    _, *shared = np.intersect1d(offsets, offsets + distance, assume_unique=True, return_indices=True)
    is_unshared = np.ones((2, len(offsets)), bool)
    is_unshared[[[0], [1]], shared] = False
    return np.concatenate([shared, is_unshared.nonzero()[1].reshape(2, -1)], axis=1), len(shared[0])


def _create_tiling(shapes: StagedShapes, geometry: Geometry) -> Array:
    lane_count = get_lane_count(shapes.dtype)
    tiles, _ = create_grid(geometry.output_shape, select_tile_shape(shapes, geometry))
    depth, height, width = tiles.box
    is_wide = width >= 2 * lane_count or depth == height == 1
    tiling = np.zeros(1, TILING)
    record = tiling[0]
    record["output_shape"] = tiles.shape
    record["tile_shape"] = tiles.box
    record["tile_counts"] = tiles.counts
    record["min_box"] = min(depth, 2), min(height, 2), lane_count * (1 + is_wide)
    record["source_shape"] = geometry.shape
    record["size"] = geometry.size
    record["origin"] = geometry.origin
    record["stride"] = geometry.stride
    record["mode"] = MODES[geometry.mode]
    record["channel_count"] = shapes.stage_shapes[0][0]
    record["group_size"] = select_group_size(shapes.filter_count)
    record["filters_per_task"] = shapes.filter_count if shapes.is_mixed else _FILTERS_PER_TASK
    return tiling


def _lay_out_phases(tiling: Any, source_box: Shape, width: int, dtype: np.dtype) -> int:
    """Fill in the strides of the phases, and return the length that they and a row of the source take."""
    stride = tiling["stride"][2]
    tap_count = tiling["size"][2]
    tiling["phase_stride"] = round_up(width + (tap_count - 1) // stride, get_lane_count(dtype))
    tiling["row_stride"] = compute_row_pitch(min(stride, tap_count) * tiling["phase_stride"], dtype)
    tiling["plane_stride"] = (source_box[1] | 1) * tiling["row_stride"]
    tiling["channel_stride"] = source_box[0] * tiling["plane_stride"]
    tiling["row_offset"] = tiling["channel_count"] * tiling["channel_stride"]
    return int(tiling["row_offset"]) + compute_row_pitch(source_box[2], dtype)


def _list_tap_offsets(tiling: Any, source: BoxLayout, stage_shape: Shape) -> Array:
    """Only the first stage has channels and taps along the rows, and so phases."""
    channel, z, y, x = np.indices(stage_shape).reshape(4, -1)
    column, phase = np.divmod(x, tiling["stride"][2])
    row_offsets = source.offset + channel * tiling["channel_stride"] + z * source.plane_stride + y * source.row_stride
    return np.asarray(row_offsets + phase * tiling["phase_stride"] + column)


def _select_pairing(stage: Any, offsets: Array, distances: Array) -> tuple[Array, Array]:
    """Give the `stage` the one of the `distances` that shares the most loads; return its tap offsets and indices."""
    shifts = distances @ (stage["source_plane_step"], stage["source_row_step"], 1)
    pairings = [_pair_taps(offsets, shift) for shift in shifts]
    best_index = np.argmax([shared_count for _, shared_count in pairings])
    stage["distance"] = distances[best_index]
    orders, shared_count = pairings[best_index]
    list_ends = [shared_count, len(offsets)]
    member_offsets = offsets[orders] + [[0], [shifts[best_index]]]
    return np.insert(member_offsets, list_ends, END_OF_TAPS, axis=1), np.insert(orders, list_ends, 0, axis=1)


def _lay_out_buffer(stage: Any, offset: int, box: Shape, dtype: np.dtype) -> BoxLayout:
    row_stride = compute_row_pitch(box[2], dtype)
    plane_stride = (box[1] | 1) * row_stride
    stage["buffer_offset"] = offset
    stage["buffer_filter_stride"] = compute_row_pitch(box[0] * plane_stride, dtype)
    stage["buffer_plane_stride"] = plane_stride
    stage["buffer_row_stride"] = row_stride
    return BoxLayout(offset, plane_stride, row_stride)


@cache_results(max_bytes=1 << 22)
def _lay_out_stages(shapes: StagedShapes, geometry: Geometry) -> StagedLayout:
    """A thread's scratch space holds the phases of a tile, one row of the source, and the buffer of each stage."""
    lane_count = get_lane_count(shapes.dtype)
    tilings = _create_tiling(shapes, geometry)
    tiling = tilings[0]
    box = np.maximum(tiling["tile_shape"], tiling["min_box"])
    depth, height, width = box.tolist()
    source_box = ((box - 1) * geometry.stride + geometry.size).tolist()
    float_count = _lay_out_phases(tiling, source_box, width, shapes.dtype)
    distances = np.diag([1, 1, lane_count])[tiling["min_box"] > (1, 1, lane_count)][::-1]
    no_distance = np.zeros((1, 3), int)

    stages = np.zeros(len(shapes.stage_shapes) + shapes.is_mixed, STAGE)
    last_index = len(shapes.stage_shapes) - 1
    tap_offsets: list[Array] = []
    tap_indices = []
    source = BoxLayout(0, tiling["plane_stride"], tiling["row_stride"])
    filter_stride = 0
    for stage_index, (stage, stage_shape) in enumerate(zip(stages, shapes.stage_shapes, strict=False)):
        is_last = stage_index == last_index
        stage["first_tap"] = sum(earlier.shape[1] for earlier in tap_offsets)
        stage["filter_distance"] = stage_index == 0 and tiling["group_size"] == 2
        stage["is_depth_pending"] = not is_last
        stage["is_height_pending"] = stage_index == 0 and not is_last
        stage["source_filter_step"] = filter_stride
        stage["source_plane_step"] = source.plane_stride * (geometry.stride[0] if is_last else 1)
        stage["source_row_step"] = source.row_stride * (geometry.stride[1] if stage_index == min(1, last_index) else 1)
        offsets = _list_tap_offsets(tiling, source, stage_shape)
        offsets, indices = _select_pairing(stage, offsets, no_distance if stage["filter_distance"] else distances)
        tap_offsets.append(offsets)
        tap_indices.append(indices + sum(map(math.prod, shapes.stage_shapes[:stage_index])))
        buffer_box = (
            depth if is_last else source_box[0],
            source_box[1] if stage["is_height_pending"] else height,
            width,
        )
        source = _lay_out_buffer(stage, float_count, buffer_box, shapes.dtype)
        filter_stride = int(stage["buffer_filter_stride"])
        float_count += filter_stride * (
            shapes.filter_count if is_last and shapes.is_mixed else int(tiling["group_size"])
        )
    if shapes.is_mixed:
        stage = stages[-1]
        stage["first_tap"] = sum(earlier.shape[1] for earlier in tap_offsets)
        stage["source_plane_step"] = source.plane_stride
        stage["source_row_step"] = source.row_stride
        offsets = source.offset + filter_stride * np.arange(shapes.filter_count)
        tap_offsets.append(_select_pairing(stage, offsets, no_distance)[0])
        _lay_out_buffer(stage, float_count, (depth, height, width), shapes.dtype)
        float_count += 2 * filter_stride

    max_pair_count = source_box[0] * source_box[1] * divide_up(width, lane_count)
    table_length = max_pair_count + BLOCK_REGISTERS + PREFETCH_DISTANCE
    tiling["table_length"] = table_length
    return StagedLayout(
        tilings=tilings,
        stages=stages,
        tap_offsets=np.ascontiguousarray(np.concatenate(tap_offsets, axis=1)),
        tap_indices=np.concatenate(tap_indices, axis=1),
        task_count=int(tiling["tile_counts"].prod() * divide_up(shapes.filter_count, tiling["filters_per_task"])),
        scratch_size=ScratchSize(shapes.dtype, float_count, len(stages) * (1 + 2 * table_length)),
    )


def plan_stages(filters: FilterStructure, geometry: Geometry, dtype: np.dtype, flip_filters: bool) -> StagedPlan:
    shapes = describe_stages(filters, geometry.size, dtype)
    layout = _lay_out_stages(shapes, geometry)
    taps = _join_stage_taps(get_basis(filters), shapes, flip_filters).take(layout.tap_indices, axis=1)
    mixing_matrix = np.array(
        filters.mixing_matrix if isinstance(filters, MixedFilters) else np.empty((0, 0)), dtype, order="C"
    )
    pixel_cost = taps.size // 2 + mixing_matrix.size + 16 * filters.filter_count
    return StagedPlan(layout, taps, mixing_matrix, math.prod(geometry.output_shape) * pixel_cost)
