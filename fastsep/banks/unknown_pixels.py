"""Filtering an image that holds NaN: as in ndimage, exactly the outputs that depend on such a pixel are NaN."""

from types import ModuleType

import numpy as np

from fastsep._types import Array
from fastsep.backends.filter_structure import DenseFilters, FilterStructure, SeparableFilters
from fastsep.backends.protocol import Backend, FilteringJob
from fastsep.banks.operator_tree import OperatorTree

_MAX_FLOAT32_TAP_COUNT = 1 << 17  # up to which the FFT's error in a count of pixels stays far below 0.5


def refuse_infinity(pixels: Array, array_namespace: ModuleType) -> None:
    if array_namespace.isinf(pixels).any():
        raise ValueError("image holds infinity; mark unknown pixels with NaN")


def separate_unknown_pixels(stack: Array, backend: Backend) -> tuple[Array, Array | None]:
    """The stack with zeros instead of NaN, which kernels must not read, and where those were, if anywhere."""
    if backend.is_finite(stack):
        return stack, None
    xp = backend.array_namespace
    refuse_infinity(stack, xp)
    is_unknown = xp.isnan(stack)
    return xp.where(is_unknown, 0, stack), is_unknown


def mark_unknown_outputs(
    maps: Array, is_unknown: Array, filters: Array, channel_count: int | None, job: FilteringJob, backend: Backend
) -> None:
    """Put NaN in the `(K, *stack_shape)` maps wherever a non-zero tap of the dense `filters` met an unknown pixel."""
    size = filters.shape[1 if channel_count is None else 2 :]
    dtype = np.dtype(np.float32 if filters[0].size <= _MAX_FLOAT32_TAP_COUNT else np.float64)
    indicator = is_unknown.astype(dtype)
    counts = backend.array_namespace.empty((1, *maps.shape[1:]), dtype)
    filters_by_support: dict[bytes, list[int]] = {}
    for filter_index, taps in enumerate(filters):
        filters_by_support.setdefault((taps != 0).tobytes(), []).append(filter_index)
    for filter_indices in filters_by_support.values():
        support = filters[filter_indices[0]] != 0
        structure: FilterStructure = DenseFilters(support[None], channel_count)
        if support.all():
            channel_factor = None if channel_count is None else np.ones((1, channel_count))
            structure = SeparableFilters(tuple(np.ones((1, taps)) for taps in size), channel_factor)
        OperatorTree(structure, size).plan_filtering(job._replace(method="auto"), dtype, backend).run(indicator, counts)
        is_affected = counts[0] > 0.5
        for filter_index in filter_indices:
            maps[filter_index][is_affected] = np.nan
