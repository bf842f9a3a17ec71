"""The estimated seconds of each direct method on one thread; `blocking` has those of the FFT.

The constants are fits to timings of float32 data on an AMD EPYC with AVX2. They are fixed, so that the choice of a
method, and with it every rounding error, is the same in each run and for any number of threads.
"""

import math
import operator

import numpy as np

from fastsep._types import Shape
from fastsep.backends.common.shapes import round_up
from fastsep.backends.cpu.convolution.correlate import MAX_CACHED_OUTPUT_BYTES
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.convolution.staged_plan import describe_stages, select_group_size, select_tile_shape
from fastsep.backends.cpu.runtime.simd import get_lane_count
from fastsep.backends.filter_structure import ChainFilters, FilterStructure, MixedFilters, SeparableFilters

_CALL_SECONDS = 2e-5  # of the Python code around a kernel
_STAGED_CALL_SECONDS = 1e-5
_COPY_SECONDS = 0.2e-9  # to read or write one value of an image
# Of a multiply-add of one register:
_GROUP_TAP_SECONDS = 0.175e-9
_COLUMN_TAP_SECONDS = 0.18e-9  # where consecutive taps share their loads
_ROW_TAP_SECONDS = 0.4e-9  # where each has its own
_SHARED_TAP_SECONDS = 0.17e-9  # where the two members of a pair share a load
_UNSHARED_TAP_SECONDS = 0.27e-9
_CHAIN_TAP_SECONDS = 0.45e-9
_ATOM_TAP_SECONDS = 1.0e-9
# For each register of outputs:
_STAGE_SECONDS = 0.7e-9  # to start and to store the sums of a stage
_MIXING_SECONDS = 1.2e-9  # the same for the stage that mixes, which writes to many maps at a time
_STENCIL_SECONDS = 2.7e-9
_BUFFERING_SECONDS = 2.8e-9  # to stage a response of a group, and to write it past the cache
_MIXED_BUFFERING_SECONDS = 4.5e-9  # more for a mixed bank, whose tiles are narrow
_VOLUME_FACTOR = 1.3  # the passes of a separable filter over a tile of a volume exceed the second-level cache
_UNCACHED_STORE_SECONDS_PER_BYTE = 0.03e-9  # an ordinary store to a large output first reads the cache line


def _compute_halo_ratios(geometry: Geometry, tile_shape: Shape) -> list[float]:
    """The planes, and the rows, that a tile reads for each one of its outputs."""
    axes = zip(geometry.stride[:2], geometry.size[:2], tile_shape[:2], geometry.output_shape[:2], strict=True)
    return [stride + (taps - 1) / min(tile_length, length) for stride, taps, tile_length, length in axes]


def _count_pass_taps(filters: SeparableFilters, geometry: Geometry, tile_shape: Shape) -> tuple[float, float]:
    """The multiply-adds for each output of the row pass, and of the later passes. Each also filters a halo."""
    depth_ratio, height_ratio = _compute_halo_ratios(geometry, tile_shape)
    channel_count = filters.channel_count or 1
    depth, height, width = geometry.size
    later_taps = (height * depth_ratio if len(filters.factors) > 1 else 0) + (depth if len(filters.factors) > 2 else 0)
    return channel_count * width * depth_ratio * height_ratio, later_taps


def _add_copies(register_seconds: float, map_count: int, geometry: Geometry, dtype: np.dtype) -> float:
    """The total, from the seconds of arithmetic for one register of outputs of all filters."""
    copy_seconds = (map_count + math.prod(geometry.stride)) * _COPY_SECONDS * dtype.itemsize / 4
    return _CALL_SECONDS + geometry.output_count * (register_seconds / get_lane_count(dtype) + copy_seconds)


def _estimate_chain_taps(filters: ChainFilters, geometry: Geometry) -> float:
    tap_count = sum(len(kernel) for chain in filters.chains for kernel in chain.kernels)
    halo_ratio = math.prod(1 + min(taps / 128, 0.25) for taps in geometry.size)
    return (tap_count * halo_ratio + 8 * len(filters.chains)) * _CHAIN_TAP_SECONDS


def estimate_grouped_seconds(filters: FilterStructure, geometry: Geometry, dtype: np.dtype) -> float:
    """Of `correlate_volume`."""
    padded_count = round_up(filters.filter_count, GROUP_SIZE)
    match filters:
        case SeparableFilters() | MixedFilters():
            basis = filters.basis if isinstance(filters, MixedFilters) else filters
            padded_rank = round_up(basis.filter_count, GROUP_SIZE)
            tile_height = 64 if padded_count == GROUP_SIZE or basis is filters else 32
            row_taps, later_taps = _count_pass_taps(basis, geometry, (16, tile_height if geometry.size[0] == 1 else 32))
            if len(basis.factors) == 1 and basis.channel_count:
                row_taps = basis.channel_count + 2 * geometry.size[2]
            seconds = padded_rank * (row_taps * _GROUP_TAP_SECONDS + later_taps * _COLUMN_TAP_SECONDS)
            seconds *= _VOLUME_FACTOR if geometry.size[0] > 1 and len(basis.factors) > 1 else 1
            if basis is not filters:
                seconds += padded_count * (basis.filter_count * _GROUP_TAP_SECONDS + _MIXED_BUFFERING_SECONDS)
        case ChainFilters():
            seconds = _estimate_chain_taps(filters, geometry)
        case _:
            seconds = padded_count * (filters.channel_count or 1) * math.prod(geometry.size) * _GROUP_TAP_SECONDS
    seconds += filters.filter_count * _BUFFERING_SECONDS
    return _add_copies(seconds / _measure_lane_use(geometry, dtype), 0, geometry, dtype)


def _estimate_stage_seconds(stage_shape: Shape, stride: Shape, group_size: int, dtype: np.dtype) -> float:
    """For one register of the outputs of a stage of `correlate_stages`."""
    distances = (stride[0], stride[1], stride[2] * get_lane_count(dtype))
    unshared_fraction = (
        0 if group_size == 2 else min(1, *map(operator.truediv, distances, stage_shape[1:], strict=True))
    )
    tap_seconds = _SHARED_TAP_SECONDS + unshared_fraction * (_UNSHARED_TAP_SECONDS - _SHARED_TAP_SECONDS)
    return _STAGE_SECONDS + math.prod(stage_shape) * tap_seconds


def _estimate_uncached_stores(filter_count: int, geometry: Geometry, dtype: np.dtype) -> float:
    byte_count = filter_count * geometry.output_count * dtype.itemsize
    return max(byte_count - MAX_CACHED_OUTPUT_BYTES, 0) * _UNCACHED_STORE_SECONDS_PER_BYTE


def _measure_lane_use(geometry: Geometry, dtype: np.dtype) -> float:
    """The fraction of the lanes of a row's registers that hold outputs."""
    return geometry.output_shape[2] / round_up(geometry.output_shape[2], get_lane_count(dtype))


def estimate_staged_seconds(filters: FilterStructure, geometry: Geometry, dtype: np.dtype) -> float:
    """Of `correlate_stages`."""
    shapes = describe_stages(filters, geometry.size, dtype)
    group_size = select_group_size(shapes.filter_count)
    depth_ratio, height_ratio = _compute_halo_ratios(geometry, select_tile_shape(shapes, geometry))
    first_shape, *later_shapes = shapes.stage_shapes
    seconds = _estimate_stage_seconds(first_shape, geometry.stride, group_size, dtype)
    for stage_shape, halo_ratio in zip(later_shapes, (height_ratio, depth_ratio), strict=False):
        seconds = halo_ratio * seconds + _estimate_stage_seconds(stage_shape, geometry.stride, 1, dtype)
    seconds *= round_up(shapes.filter_count, group_size) * (
        _VOLUME_FACTOR if later_shapes and geometry.size[0] > 1 else 1
    )
    if shapes.is_mixed:
        seconds += round_up(filters.filter_count, 2) * (_MIXING_SECONDS + shapes.filter_count * _SHARED_TAP_SECONDS)
    seconds /= get_lane_count(dtype) * _measure_lane_use(geometry, dtype)
    # A row is copied, and with a stride it is then split a value at a time.
    copy_count = first_shape[0] * depth_ratio * height_ratio * (3 * geometry.stride[2] if geometry.stride[2] > 1 else 1)
    seconds += copy_count * _COPY_SECONDS * dtype.itemsize / 4
    store_seconds = _estimate_uncached_stores(filters.filter_count, geometry, dtype)
    return _STAGED_CALL_SECONDS + geometry.output_count * seconds + store_seconds


def estimate_stencil_seconds(filter_count: int, geometry: Geometry, dtype: np.dtype) -> float:
    """Of `correlate_stencil`."""
    register_count = filter_count * geometry.output_count / get_lane_count(dtype)
    store_seconds = _estimate_uncached_stores(filter_count, geometry, dtype)
    return _STAGED_CALL_SECONDS / 2 + register_count * _STENCIL_SECONDS + store_seconds


def _estimate_mixing_seconds(filters: MixedFilters, geometry: Geometry, dtype: np.dtype) -> float:
    """Of the product of the transposed mixing matrix with whole maps."""
    seconds = filters.mixing_matrix.size * _COLUMN_TAP_SECONDS
    return _add_copies(seconds, 2 * sum(filters.mixing_matrix.shape), geometry, dtype)


def _estimate_filter_taps(filters: FilterStructure, geometry: Geometry) -> float:
    """The seconds for one register of the synthesis of one dense map."""
    if isinstance(filters, SeparableFilters):
        row_taps, later_taps = _count_pass_taps(filters, geometry, (16, max(64, 4 * geometry.size[1])))
        return (row_taps + 4) * _ROW_TAP_SECONDS + later_taps * _COLUMN_TAP_SECONDS
    # Taps share loads along a column, or along a signal if they are whole registers apart.
    run_length = geometry.size[1] / geometry.stride[1] if geometry.size[1] > 1 else geometry.size[2] / 8
    tap_seconds = _COLUMN_TAP_SECONDS + (_ROW_TAP_SECONDS - _COLUMN_TAP_SECONDS) / min(max(run_length, 1), 4) ** 1.5
    return (filters.channel_count or 1) * math.prod(geometry.size) * tap_seconds


def estimate_synthesis_seconds(filters: FilterStructure, geometry: Geometry, dtype: np.dtype, density: float) -> float:
    """Of `synthesize_maps`, for maps with this fraction of non-zeros."""
    channel_count = filters.channel_count or 1
    depth, height, width = geometry.size
    atom_registers = channel_count * depth * height * round_up(width, get_lane_count(dtype))
    atom_seconds = density * filters.filter_count * atom_registers * _ATOM_TAP_SECONDS
    sparse_seconds = _add_copies(atom_seconds, 2 * channel_count * filters.filter_count, geometry, dtype)
    match filters:
        case MixedFilters():
            basis_seconds = estimate_synthesis_seconds(filters.basis, geometry, dtype, 1.0)
            dense_seconds = basis_seconds + channel_count * _estimate_mixing_seconds(filters, geometry, dtype)
        case ChainFilters():
            dense_seconds = estimate_grouped_seconds(filters, geometry, dtype)
        case _:
            seconds = filters.filter_count * _estimate_filter_taps(filters, geometry)
            dense_seconds = _add_copies(seconds, filters.filter_count, geometry, dtype)
    return min(sparse_seconds, dense_seconds)
