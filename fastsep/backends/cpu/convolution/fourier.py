"""Filtering and synthesis through the FFT, for one bank in one dtype."""

import math
from functools import cached_property

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cpu.convolution.blocking import MAX_CACHED_SPECTRA_BYTES, select_blocking
from fastsep.backends.cpu.convolution.geometry import Geometry
from fastsep.backends.cpu.convolution.magnitude_bands import (
    list_band_limits,
    measure_peak_range,
    split_bands,
)
from fastsep.backends.cpu.convolution.overlap_save import Blocking, FilterSpectra, correlate_blocks, transform_filters
from fastsep.backends.filter_structure import FilterStructure

_BAND_COST = 3  # of each band of magnitude after the first, in correlations of a source with one band


def _find_dependent_outputs(is_marked: Array, geometry: Geometry) -> Array:
    """Whether the box of the filters holds a marked pixel, for each output of each image."""
    dtype = np.dtype(np.float64)
    blocking = select_blocking(geometry, 1, 1, dtype)
    spectra = transform_filters(np.ones((1, 1, *geometry.size)), blocking, dtype)
    counts = np.empty((geometry.image_count, math.prod(geometry.output_shape)), dtype)
    correlate_blocks(is_marked, 1.0, counts, geometry, blocking, spectra, is_synthesis=False)
    return counts > 0.5


def _add_dependent_outputs(
    band: Array, band_output: Array, output: Array, geometry: Geometry, is_synthesis: bool
) -> None:
    """Add `band_output` where it depends on a non-zero of the `band`; elsewhere it is rounding error."""
    if is_synthesis:
        is_nonzero = band.reshape(-1, geometry.image_count, *geometry.shape).any(axis=0)
        is_dependent = _find_dependent_outputs(is_nonzero, geometry)[:, None]
        sums = output.reshape(geometry.image_count, -1, is_dependent.shape[-1])
    else:
        is_nonzero = band.reshape(geometry.image_count, -1, *geometry.shape).any(axis=1)
        is_dependent = _find_dependent_outputs(is_nonzero, geometry)
        sums = output.reshape(-1, *is_dependent.shape)
    with np.errstate(over="ignore", invalid="ignore"):  # a kernel overflows silently too
        np.add(sums, band_output.reshape(sums.shape), out=sums, where=is_dependent)


class FourierFilters:
    def __init__(self, filters: FilterStructure, size: Shape, dtype: np.dtype) -> None:
        self._filters = filters
        self._size = size
        self._dtype = dtype
        # Two entries, since an iterative solver alternates between the operator and its adjoint.
        self._spectra: ByteBoundedCache[object, FilterSpectra] = ByteBoundedCache(MAX_CACHED_SPECTRA_BYTES, 2)

    @cached_property
    def _float64_filters(self) -> FourierFilters:
        return FourierFilters(self._filters, self._size, np.dtype(np.float64))

    def select_blocking(self, geometry: Geometry, *, is_synthesis: bool) -> Blocking:
        counts = (self._filters.channel_count or 1, self._filters.filter_count)
        input_count, output_count = counts[::-1] if is_synthesis else counts
        return select_blocking(geometry, input_count, output_count, self._dtype)

    def _get_spectra(self, blocking: Blocking, flip_filters: bool, is_synthesis: bool) -> FilterSpectra:
        def create_spectra() -> FilterSpectra:
            taps = self._filters.to_dense(np.dtype(float))
            taps = taps.reshape(len(taps), -1, *as_volume(self._size))
            taps = np.flip(taps, (2, 3, 4)) if flip_filters else taps
            return transform_filters(taps.swapaxes(0, 1) if is_synthesis else taps, blocking, self._dtype)

        key = (blocking.fft_shape, blocking.block_shape, blocking.pairs_outputs, flip_filters, is_synthesis)
        return self._spectra.get_or_create(key, create_spectra)

    def correlate(
        self, source: Array, output: Array, geometry: Geometry, max_seconds: float, *, flip: bool, is_synthesis: bool
    ) -> bool:
        """Run `correlate_blocks` on each band of a finite `source`, unless the estimate for all exceeds `max_seconds`.

        Returns whether it did.
        """
        source = np.ascontiguousarray(source, self._dtype)
        blocking = self.select_blocking(geometry, is_synthesis=is_synthesis)
        peaks = measure_peak_range(source, geometry.shape, geometry.size)
        limits = list_band_limits(source, peaks)
        if blocking.seconds * (1 + _BAND_COST * (len(limits) - 1)) > max_seconds:
            return False
        if len(limits) == 1:
            self.correlate_band(source, peaks.highest, output, geometry, flip=flip, is_synthesis=is_synthesis)
            return True
        bands = split_bands(source, limits)
        self.correlate_band(next(bands), limits[0], output, geometry, flip=flip, is_synthesis=is_synthesis)
        _checks.require_memory(8 * output.size, "the FFT of an image with a wide range of magnitudes")
        band_output = np.empty(output.shape, np.float64)
        for band, limit in zip(bands, limits[1:], strict=True):
            self._float64_filters.correlate_band(
                band, limit, band_output, geometry, flip=flip, is_synthesis=is_synthesis
            )
            _add_dependent_outputs(band, band_output, output, geometry, is_synthesis)
        return True

    def correlate_complex(self, source: Array, output: Array, geometry: Geometry, *, flip: bool) -> bool:
        """`PlannedFiltering.run_complex`, for a `source` with one band."""
        source = np.ascontiguousarray(source, self._dtype)
        peaks = measure_peak_range(source, geometry.shape, geometry.size)
        if len(list_band_limits(source, peaks)) > 1:
            return False
        input_count = self._filters.channel_count or 1
        blocking = select_blocking(
            geometry, input_count, self._filters.filter_count, self._dtype, must_pair_outputs=True
        )
        spectra = self._get_spectra(blocking, flip, is_synthesis=False)
        if not flip:  # a correlation conjugates the filters
            spectra = spectra._replace(
                gains=spectra.gains * np.resize(np.array([1, -1], self._dtype), len(spectra.gains))
            )
        correlate_blocks(source, peaks.highest, output, geometry, blocking, spectra, is_synthesis=False)
        return True

    def correlate_band(
        self, band: Array, limit: float, output: Array, geometry: Geometry, *, flip: bool, is_synthesis: bool
    ) -> None:
        blocking = self.select_blocking(geometry, is_synthesis=is_synthesis)
        spectra = self._get_spectra(blocking, flip, is_synthesis)
        correlate_blocks(band, limit, output, geometry, blocking, spectra, is_synthesis=is_synthesis)
