"""Filter structures in the layouts that the convolution kernels read."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.convolution.cascade import Cascades, pack_box_stages, pack_sparse_stages
from fastsep.backends.cpu.convolution.microkernel import (
    PackedFilters,
    pack_cascades,
    pack_filters,
    pack_rank_one_signals,
)
from fastsep.backends.filter_structure import ChainFilters, FilterStructure, MixedFilters, SeparableFilters


def _pack_factors(
    filters: SeparableFilters, dtype: np.dtype, flip_filters: bool, mixing_matrix: Array | None
) -> PackedFilters:
    step = -1 if flip_filters else 1
    *leading_factors, row_factors = (factor[:, ::step].astype(dtype) for factor in filters.factors)
    if filters.channel_factor is None:
        return pack_filters(row_factors, leading_factors, mixing_matrix)
    channel_factor = filters.channel_factor.astype(dtype)
    if not leading_factors:
        return pack_rank_one_signals(channel_factor, row_factors, mixing_matrix)
    lead_taps = channel_factor[:, :, None] * row_factors[:, None]
    return pack_filters(lead_taps, leading_factors, mixing_matrix, has_channels=True)


def _pack_chains(filters: ChainFilters, dtype: np.dtype, flip_filters: bool) -> Cascades:
    stages = []
    for chain in filters.chains:
        kernels = [chain.weight * chain.kernels[0], *chain.kernels[1:]]
        stages.append([(offsets, taps.astype(dtype)) for offsets, taps in zip(chain.supports, kernels, strict=True)])
    return pack_sparse_stages(stages, filters.size, flip_filters)


def pack_for_correlation(filters: FilterStructure, dtype: np.dtype, flip_filters: bool) -> PackedFilters:
    match filters:
        case SeparableFilters():
            return _pack_factors(filters, dtype, flip_filters, None)
        case MixedFilters():
            return _pack_factors(filters.basis, dtype, flip_filters, filters.mixing_matrix.astype(dtype))
        case ChainFilters():
            return pack_cascades(_pack_chains(filters, dtype, flip_filters))
    taps = filters.to_dense(dtype)
    has_channels = filters.channel_count is not None
    spatial_axes = tuple(range(1 + has_channels, taps.ndim))
    return pack_filters(np.flip(taps, spatial_axes) if flip_filters else taps, has_channels=has_channels)


def pack_for_synthesis(filters: FilterStructure, dtype: np.dtype) -> Cascades:
    """For filters without channels."""
    match filters:
        case SeparableFilters(factors):
            stages = []
            for axis, factor in enumerate(factors):
                stage_size = [-1 if other_axis == axis else 1 for other_axis in range(len(factors))]
                stages.append(factor.astype(dtype).reshape(len(factor), *stage_size))
            return pack_box_stages(stages)
        case ChainFilters():
            return _pack_chains(filters, dtype, flip_filters=True)
    return pack_box_stages([filters.to_dense(dtype)])
