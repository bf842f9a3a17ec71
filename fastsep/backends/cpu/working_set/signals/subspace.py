"""Rank-1 atoms on many channels: the codes are solved in the span of the K spatial patterns.

With an orthonormal basis `Q` of that span, `|b - D u|^2 = |Q b - Q D u|^2 + |b|^2 - |Q b|^2`. The first term is the
same problem with K channels, in which a coordinate step costs 2 K T multiply-adds whatever the channel count is.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.backends.common.compilation import compile_kernel
from fastsep.backends.cpu.operator import CpuOperator
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.backends.cpu.working_set.state import CpuWorkingSet
from fastsep.backends.filter_structure import SeparableFilters
from fastsep.backends.protocol import ConvolutionOperator, FilterGradient, SparseCodes, WeightedImages

# Below either, projecting the signals costs as much as the steps save.
_MIN_CHANNEL_COUNT = 16
_MIN_CHANNELS_PER_FILTER = 2
_CHUNK_VALUES = 1 << 20  # of one matrix product, which is one thread's task


class SeparableWeights(NamedTuple):
    """The weight of a sample is the product of its channel's and its time's."""

    channels: Array
    times: list[Array] | None  # for each signal; None if all weights are one


class _Chunk(NamedTuple):
    image_index: int
    samples: slice


def _iterate_chunks(images: Array | Sequence[Array]) -> Iterator[_Chunk]:
    for image_index, image in enumerate(images):
        chunk_length = max(_CHUNK_VALUES // len(image), 1)
        for start in range(0, image.shape[1], chunk_length):
            yield _Chunk(image_index, slice(start, start + chunk_length))


def has_many_channels(operator: CpuOperator) -> bool:
    min_count = max(_MIN_CHANNEL_COUNT, _MIN_CHANNELS_PER_FILTER * operator.filters.filter_count)
    return isinstance(operator.filters, SeparableFilters) and (operator.channel_count or 1) >= min_count


def factor_weights(data: WeightedImages) -> SeparableWeights | None:
    """None, unless the weights are separable, as for gaps in all channels and channels that are wholly unknown."""
    if data.weights is None:
        return SeparableWeights(np.ones(len(data.images[0])), None)
    channel_weights = np.max([weights.max(axis=1) for weights in data.weights], axis=0).astype(float)
    if not channel_weights.any():
        return None
    channel_weights /= channel_weights.max()
    time_weights = [np.array(weights[channel_weights.argmax()]) for weights in data.weights]
    tolerance = 4 * np.finfo(time_weights[0].dtype).eps
    for image_index, samples in _iterate_chunks(data.weights):
        products = np.outer(channel_weights, time_weights[image_index][samples])
        if (np.abs(products - data.weights[image_index][:, samples]) > tolerance * products).any():
            return None
    return SeparableWeights(channel_weights, time_weights)


@compile_kernel
def _add_waveforms(codes: SparseCodes, waveforms: Array, first_samples: Array, wraps: bool, courses: Array) -> None:
    """Add each code's waveform to its filter's row of `courses`, in which signal `i` starts at `first_samples[i]`."""
    tap_count = waveforms.shape[1]
    image_index = 0
    for code_index in range(len(codes.values)):
        position = codes.positions[code_index]
        while position >= first_samples[image_index + 1]:  # the codes come in the order of their signals
            image_index += 1
        course = courses[codes.filters[code_index], first_samples[image_index] : first_samples[image_index + 1]]
        waveform = waveforms[codes.filters[code_index]]
        value = codes.values[code_index]
        start = position - first_samples[image_index] - tap_count // 2
        if 0 <= start <= len(course) - tap_count:
            window = course[start : start + tap_count]
            for tap_index in range(tap_count):
                window[tap_index] += value * waveform[tap_index]
            continue
        for tap_index in range(tap_count):
            if wraps or 0 <= start + tap_index < len(course):
                course[(start + tap_index) % len(course)] += value * waveform[tap_index]


class SubspaceWorkingSet:
    """A `WorkingSet` that projects the signals when it first needs them, so its residual always follows the filters.

    It keeps no copy of the signals. Each change of the filters costs a pass over all of them, so it has one batch.
    """

    def __init__(
        self,
        operator: CpuOperator,
        images: Array | Sequence[Array],
        weights: SeparableWeights,
        boundary: str,
        create_working_set: Callable[[CpuOperator, WeightedImages], CpuWorkingSet],
    ) -> None:
        self._weights = weights
        self._channel_gains = np.sqrt(weights.channels)
        self._wraps = boundary == "wrap"
        self._chunks = list(_iterate_chunks(images))
        self._first_samples = np.cumsum([0, *(image.shape[1] for image in images)])
        filter_count = operator.filters.filter_count
        self._projections = [np.empty((filter_count, image.shape[1]), operator.dtype) for image in images]
        self._set_basis(operator)
        self.set_target(images)
        self._project_images()
        reduced_weights = None
        if weights.times is not None:
            reduced_weights = [np.broadcast_to(times, (filter_count, len(times))) for times in weights.times]
        self._reduced = create_working_set(self._reduced_operator, WeightedImages(self._projections, reduced_weights))
        self._is_current = True
        self.tile_count = self._reduced.tile_count

    def _set_basis(self, operator: CpuOperator) -> None:
        filters = operator.filters
        assert isinstance(filters, SeparableFilters) and filters.channel_factor is not None
        with limit_blas_threads():
            basis, coordinates = np.linalg.qr((filters.channel_factor * self._channel_gains).T)
        self._operator = operator
        self._waveforms = np.array(filters.factors[0], operator.dtype, order="C")
        self._basis = basis.T * self._channel_gains  # (K, C), from a signal to its projection
        reduced_filters = SeparableFilters(filters.factors, coordinates.T)
        self._reduced_operator = CpuOperator(reduced_filters, operator.size, operator.dtype)

    def _compute_energies(self, images: Array | Sequence[Array], row_weights: Array) -> Array:
        """The squared norm of each signal or projection, with these weights and the time weights."""
        row_weights = row_weights.astype(self._operator.dtype)

        def compute_chunk_energy(chunk_index: int) -> float:
            image_index, samples = self._chunks[chunk_index]
            energies = row_weights @ np.square(images[image_index][:, samples])
            if self._weights.times is not None:
                energies *= self._weights.times[image_index][samples]
            return float(energies.sum(dtype=float))

        with limit_blas_threads():
            chunk_energies = map_parallel(compute_chunk_energy, len(self._chunks))
        return np.bincount([chunk.image_index for chunk in self._chunks], chunk_energies)

    def _project_images(self) -> None:
        basis = self._basis.astype(self._operator.dtype)

        def project_chunk(chunk_index: int) -> None:
            image_index, samples = self._chunks[chunk_index]
            np.matmul(basis, self._images[image_index][:, samples], out=self._projections[image_index][:, samples])

        with limit_blas_threads():
            map_parallel(project_chunk, len(self._chunks))
        projected_energies = self._compute_energies(self._projections, np.ones(len(basis)))
        self._outside_energies = np.maximum(self._image_energies - projected_energies, 0)

    def _get_current(self) -> CpuWorkingSet:
        """The working set of the projections, up to date with the filters and the signals."""
        if not self._is_current:
            self._project_images()
            self._reduced.set_operator(self._reduced_operator)
            self._reduced.set_target(self._projections)
            self._reduced.recompute_residual()
            self._is_current = True
        return self._reduced

    def partition_tiles(self, batch_count: int, image_offsets: Sequence[int]) -> list[Array]:
        return self._reduced.partition_tiles(1, image_offsets)

    def estimate_break_even_density(self, epoch_count: int) -> float:
        return self._reduced.estimate_break_even_density(epoch_count)

    def scan_residual(self, schedule: Array, batch: Array | None = None) -> None:
        self._get_current().scan_residual(schedule, batch)

    def measure_residual(self, batch: Array | None = None) -> None:
        self._get_current().measure_residual(batch)

    def sweep_codes(self, schedule: Array, batch: Array | None = None) -> None:
        self._get_current().sweep_codes(schedule, batch)

    def get_statistics(self) -> Array:
        statistics = self._reduced.get_statistics()
        statistics["squared_residual"] += self._outside_energies
        statistics["residual_dot_target"] += self._outside_energies
        return statistics

    def set_operator(self, operator: ConvolutionOperator) -> None:
        assert isinstance(operator, CpuOperator)
        if operator is not self._operator:
            self._set_basis(operator)
            self._is_current = False

    def set_target(self, images: Array | Sequence[Array]) -> None:
        self._images = images
        self._image_energies = self._compute_energies(images, self._weights.channels)
        self._is_current = False

    def recompute_residual(self) -> None:
        if self._is_current:
            self._reduced.recompute_residual()

    def update_residual(self, filter_change: Array, batch: Array | None = None) -> None:
        """`set_operator` has had that effect."""

    def _synthesize_courses(self) -> list[Array]:
        """For each signal, the `(K, samples)` convolutions of each filter's codes with its waveform."""
        courses = np.zeros((len(self._waveforms), self._first_samples[-1]), self._waveforms.dtype)
        _add_waveforms(self.get_codes(), self._waveforms, self._first_samples, self._wraps, courses)
        return np.split(courses, self._first_samples[1:-1], axis=1)

    def _compute_outside_gradient(self) -> Array:
        """The `(K, C)` negative gradient in the spatial patterns of the part of the data term outside their span."""
        courses = self._synthesize_courses()
        for course, times in zip(courses, self._weights.times or (), strict=False):
            course *= times

        def correlate_chunk(chunk_index: int) -> Array:
            image_index, samples = self._chunks[chunk_index]
            return np.asarray(courses[image_index][:, samples] @ self._images[image_index][:, samples].T)

        products = np.sum(map_parallel(correlate_chunk, len(self._chunks)), axis=0, dtype=float)
        return np.asarray(products * self._weights.channels - products @ self._basis.T @ self._basis)

    def compute_filter_gradient(self, batch: Array | None = None) -> FilterGradient:
        """Outside the span, only along each filter's own waveform: no other direction keeps its rank at one."""
        inside = self._get_current().compute_filter_gradient(batch)
        waveforms = self._waveforms.astype(float)
        squared_norms = np.square(waveforms).sum(axis=1, keepdims=True)
        waveforms /= np.where(squared_norms > 0, squared_norms, 1)
        with limit_blas_threads():
            bases = np.broadcast_to(self._basis.T, (len(waveforms), *self._basis.T.shape))
            patterns = np.concatenate([bases, self._compute_outside_gradient()[:, :, None]], axis=2)
            negative_gradient = patterns @ np.concatenate([inside.negative_gradient, waveforms[:, None]], axis=1)
        return FilterGradient(negative_gradient, inside.map_energies)

    def get_codes(self) -> SparseCodes:
        return self._reduced.get_codes()

    def set_codes(self, codes: SparseCodes) -> None:
        self._reduced.set_codes(codes)

    def shift_codes(self, is_dropped: Array, shifts: Array) -> None:
        self._reduced.shift_codes(is_dropped, shifts)

    def get_residuals(self) -> list[Array]:
        """New arrays."""
        filters = self._operator.filters
        assert isinstance(filters, SeparableFilters) and filters.channel_factor is not None
        patterns = filters.channel_factor.T.astype(self._operator.dtype)
        residuals = []
        for image_index, courses in enumerate(self._synthesize_courses()):
            with limit_blas_threads():
                residual = patterns @ courses
            np.subtract(self._images[image_index], residual, out=residual)
            if self._weights.times is not None:
                residual *= self._weights.channels[:, None]
                residual *= self._weights.times[image_index]
            residuals.append(residual)
        return residuals

    def set_residuals(self, residuals: Sequence[Array]) -> None:
        """They follow from the codes and the filters."""
        self._is_current = False
