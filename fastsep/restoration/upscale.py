"""Increasing the resolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import AxisLayout, ChannelAxis, read_axes
from fastsep._types import Array, Shape
from fastsep.restoration.arrays import InputImage, copy_mask, get_result_dtype, read_input, run_job
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout
from fastsep.restoration.denoiser import Denoiser, check_model
from fastsep.restoration.inverse.downscaling import repeat_pixels, restore_block_means, subdivide_pixels
from fastsep.restoration.inverse.images import iterate_centered_images
from fastsep.restoration.inverse.splitting import Iteration, run_splitting
from fastsep.restoration.inverse.subdivision_network import predict_subdivision_error
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.options import count_spatial_axes
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.planes import Planes, read_planes, select_pixels
from fastsep.restoration.priors.unrolled import UnrolledPrior
from fastsep.restoration.rounding import convert_estimate, copy_pixels
from fastsep.restoration.volumes.orthogonal_planes import MIN_PLANE_LENGTH, predict_plane_noise

_HALO_WIDTH = {2: 32, 3: 8}  # in pixels of the input, by the number of spatial axes
# Each iteration's sigma, over the local curvature, and its relaxation. Fitted on the Kodak photographs.
_SCHEDULE = ((0.48, 2.0), (0.27, 2.35), (0.185, 2.15), (0.14, 1.25))
_REFINING_SCHEDULE = ((0.35, 1.5), (0.22, 1.5), (0.14, 1.2))  # after the subdivision network
_LOCAL_WINDOW_LENGTH = 7
_REGIONAL_WINDOW_LENGTH = 25
_MIN_ROUGHNESS = 10  # the energy of the Laplacian's Laplacian over its own, in photographs
_MAX_ENERGY_RATIO = 30  # of the regional energy of the Laplacian over the local one


class _Curvature(NamedTuple):
    """`(images, *spatial_shape)` maps on the finer grid."""

    magnitude: Array  # which an interpolation's error follows
    roughness: Array  # up to 1; where the Laplacian is itself smooth, the interpolation is already accurate


def _compute_laplacian(values: Array, factors: Shape) -> Array:
    """Along the axes that are upscaled, and as strong as if they were two."""
    axes = [axis for axis, factor in enumerate(factors, 2) if factor > 1 and values.shape[axis] > 2]
    laplacian = np.zeros_like(values)
    for axis in axes:
        centers = np.arange(values.shape[axis]).clip(1, values.shape[axis] - 2)  # an edge repeats its neighbour's
        laplacian += np.diff(values, 2, axis).take(centers - 1, axis) * (2 / len(axes)) ** 0.5
    return laplacian


def _compute_local_energy(values: Array) -> Array:
    energy = np.square(values).mean(axis=1, keepdims=True)
    return np.maximum(average_locally(average_locally(energy, _LOCAL_WINDOW_LENGTH), _LOCAL_WINDOW_LENGTH), 1e-30)


def _measure_curvature(values: Array, factors: Shape) -> _Curvature:
    laplacian = _compute_laplacian(values, factors)
    local_energy = _compute_local_energy(laplacian)
    regional_energy = average_locally(local_energy, _REGIONAL_WINDOW_LENGTH)
    regional_energy = regional_energy.clip(local_energy / _MAX_ENERGY_RATIO, local_energy * _MAX_ENERGY_RATIO)
    magnitude = local_energy**0.25 * regional_energy**0.25
    roughness = _compute_local_energy(_compute_laplacian(laplacian, factors)) / (_MIN_ROUGHNESS * local_energy)
    return _Curvature(repeat_pixels(magnitude[:, 0], factors), repeat_pixels(roughness[:, 0].clip(max=1), factors))


def _predict_error(prior: UnrolledPrior, factors: Shape, values: Array, sigma: float | Array) -> Array:
    """In a volume, the mean prediction of the families of planes that contain an upscaled axis."""
    if len(factors) == 2:
        return prior.predict_artifacts(values, sigma)
    assert isinstance(sigma, np.ndarray)
    axes = [axis for axis in range(3) if np.delete(factors, axis).max() > 1]
    axes = [axis for axis in axes if np.delete(values.shape[2:], axis).min() >= MIN_PLANE_LENGTH] or axes
    errors = (predict_plane_noise(prior.predict_artifacts, values[0], sigma[0], axis) for axis in axes)
    return np.asarray(sum(errors))[None] / len(axes)


def _upscale_once(prior: UnrolledPrior, values: Array, factors: Shape) -> Array:
    curvature = _measure_curvature(values, factors)
    sigma_map = curvature.magnitude * curvature.roughness
    apply_data_step = partial(restore_block_means, values, factors)

    def refine_estimate(estimate: Array, schedule: Sequence[tuple[float, float]]) -> Array:
        iterations = (Iteration(sigma * sigma_map, apply_data_step, relaxation) for sigma, relaxation in schedule)
        return run_splitting(estimate, partial(_predict_error, prior, factors), iterations)

    estimate = subdivide_pixels(values, factors)
    if factors != (2, 2):
        return refine_estimate(estimate, _SCHEDULE)
    corrections = np.stack([predict_subdivision_error(plane) for plane in values[0]])
    estimate = apply_data_step(estimate + curvature.roughness * corrections)
    # The network and the denoiser err at different pixels, so the mean is better than either.
    return (estimate + refine_estimate(estimate, _REFINING_SCHEDULE)) / 2


def _upscale_image(prior: UnrolledPrior, values: Array, factors: Shape) -> Array:
    """Large even factors are applied in steps of two, since the denoiser's filters span few pixels of a larger step."""
    while max(factors) > 1:
        is_divided = max(factors) > 3 and any(factor % 2 == 0 for factor in factors)
        step = tuple(2 - factor % 2 for factor in factors) if is_divided else factors
        values = _upscale_once(prior, values, step)
        factors = tuple(np.floor_divide(factors, step).tolist())
    return values


@dataclass(frozen=True)
class _UpscalingJob:
    prior: UnrolledPrior
    layout: ChunkLayout
    dtype: np.dtype
    is_local = True

    def compute_statistics(self, chunk: Chunk, *blocks: Array) -> None:
        read_planes(*blocks)  # refuses infinity before any output is written

    def merge_statistics(self, chunk_statistics: Sequence[None]) -> None:
        return None

    def _upscale_planes(self, planes: Planes) -> Array:
        factors = self.layout.scale_factors
        estimate = repeat_pixels(planes.values, factors)
        for image in iterate_centered_images(planes):
            if magnitude := np.abs(image.planes.values).max():
                upscaled = _upscale_image(self.prior, image.planes.values / magnitude, factors)
                estimate[image.region] = image.restore_units(magnitude * upscaled)
        return estimate

    def restore_chunk(self, chunk: Chunk, statistics: None, *blocks: Array) -> Array:
        factors = self.layout.scale_factors
        planes = exclude_outliers(read_planes(*blocks))
        if max(factors) == 1:
            return copy_pixels(blocks[0], self.dtype)
        known = None if planes.known is None else repeat_pixels(planes.known, factors)
        result = convert_estimate(self._upscale_planes(planes), planes, known, self.dtype)
        if known is None:
            return result
        return select_pixels(known, result, repeat_pixels(copy_pixels(blocks[0], self.dtype), factors))


def _read_factors(factor: Any, axes: AxisLayout) -> Shape:
    """One for each spatial axis."""
    spatial_ndim = len(axes.spatial_axes)
    factors = [_checks.check_integer(value, "factor") for value in np.ravel(np.array(factor, object))]
    if np.ndim(factor) == 0:
        return tuple(factors * spatial_ndim)
    if len(factors) == len(axes.shape) and all(factors[axis] == 1 for axis in axes.stack_axes):
        return tuple(factors[axis] for axis in axes.spatial_axes)
    if len(factors) != spatial_ndim:
        raise ValueError(f"factor must be an integer, or one for each of the {spatial_ndim} spatial axes, not {factor}")
    return tuple(factors)


def upscale(
    image: Any,
    factor: int | Sequence[int],
    *,
    model: Denoiser | None = None,
    channel_axis: ChannelAxis = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Undo ``skimage.transform.downscale_local_mean``: each pixel becomes a block with the same mean.

    Parameters
    ----------
    image : array
        An image or a volume, as in `denoise`. An unknown pixel becomes a block of unknown pixels.
    factor : int, or one for each spatial axis
        How many times as long the result is. ``(4, 1, 1)`` divides only the slices of a volume.
    model, channel_axis, out, workers : optional
        As in `denoise`; `out` has the shape of the result.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> small = camera()[:128, 200:328].reshape(64, 2, 64, 2).mean(axis=(1, 3))
    >>> fs.upscale(small, 2).shape
    (128, 128)
    """
    source = read_input(image)
    shape = source.data.shape
    if len(shape) < 2:
        raise ValueError(f"image has shape {shape}, but upscale takes an image or a volume")
    axes = read_axes(shape, count_spatial_axes(shape, channel_axis), channel_axis)
    layout = ChunkLayout(axes, _HALO_WIDTH[len(axes.spatial_axes)], _read_factors(factor, axes))
    result_shape = layout.output_layout.axes.shape
    job = _UpscalingJob(UnrolledPrior(check_model(model)), layout, get_result_dtype(source.data, out, result_shape))
    result = run_job(job, source, out, workers)
    masks = tuple(repeat_pixels(mask, tuple(np.floor_divide(result_shape, shape).tolist())) for mask in source.masks)
    return copy_mask(image, InputImage(source.data, masks), result)
