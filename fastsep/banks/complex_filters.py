"""Complex filters as twice as many real ones: the real part of each, then its imaginary part."""

import itertools

import numpy as np

from fastsep._types import Array
from fastsep.backends.filter_structure import DenseFilters, FilterStructure, MixedFilters, SeparableFilters
from fastsep.backends.protocol import Backend, FilteringJob, PlannedFiltering

_FILTERS_PER_PART = 2  # their four components fill a group of the kernels, and the mixing matrix stays small


def split_dense_filters(filters: FilterStructure) -> DenseFilters:
    taps = filters.to_dense(np.dtype(complex))
    components = np.stack([taps.real, taps.imag], axis=1)
    return DenseFilters(components.reshape(-1, *taps.shape[1:]), filters.channel_count)


def _expand_products(filters: SeparableFilters, selection: slice) -> MixedFilters:
    """A product of complex factors is a sum of products of their components, each with a power of `1j`."""
    has_channels = filters.channel_factor is not None
    factors = [factor[selection] for factor in (*filters.factors, filters.channel_factor) if factor is not None]
    filter_count = len(factors[0])
    terms = []
    weights = []
    for filter_index in range(filter_count):
        rows = [factor[filter_index] for factor in factors]
        for is_imaginary in itertools.product([False, True], repeat=len(rows)):
            term = [row.imag if flag else row.real for row, flag in zip(rows, is_imaginary, strict=True)]
            if not any(is_imaginary) or all(component.any() for component in term):
                coefficient = 1j ** sum(is_imaginary)
                column = np.zeros((filter_count, 2))
                column[filter_index] = coefficient.real, coefficient.imag
                terms.append(term)
                weights.append(column.ravel())
    basis_factors = [np.stack(components) for components in zip(*terms, strict=True)]
    channel_factor = basis_factors.pop() if has_channels else None
    return MixedFilters(SeparableFilters(tuple(basis_factors), channel_factor), np.stack(weights, axis=1))


def split_into_parts(filters: FilterStructure) -> list[FilterStructure]:
    """Real filters that are faster than the dense ones where these are separable, or else none."""
    if not isinstance(filters, SeparableFilters):
        return []
    starts = range(0, filters.filter_count, _FILTERS_PER_PART)
    return [_expand_products(filters, slice(start, start + _FILTERS_PER_PART)) for start in starts]


def filter_complex(plan: PlannedFiltering, stack: Array, maps: Array, job: FilteringJob, backend: Backend) -> None:
    """Fill the complex `maps` by the `plan` of the components."""
    if plan.run_complex is not None and plan.run_complex(stack, maps):
        return
    components = backend.array_namespace.empty((2 * len(maps), *maps.shape[1:]), maps.real.dtype)
    plan.run(stack, components)
    imaginary_sign = 1 if job.flip_filters else -1  # a correlation conjugates the filters

    def combine_components(filter_index: int) -> None:
        maps[filter_index].real[...] = components[2 * filter_index]
        backend.array_namespace.multiply(components[2 * filter_index + 1], imaginary_sign, out=maps[filter_index].imag)

    backend.map_parallel(combine_components, len(maps))
