"""Undoing a known blur."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import ChannelAxis, read_axes
from fastsep._types import Array, Shape
from fastsep.restoration.arrays import copy_mask, get_result_dtype, read_input, run_job
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout
from fastsep.restoration.denoiser import Denoiser, check_model
from fastsep.restoration.inverse.blurred_noise import fold_channel_spectrum, revise_noise
from fastsep.restoration.inverse.contrast import (
    DetailStatistics,
    compute_detail_statistics,
    merge_detail_statistics,
    select_block_shape,
)
from fastsep.restoration.inverse.deconvolution import BlurNoise, deconvolve_image
from fastsep.restoration.inverse.images import CenteredImage, iterate_centered_images
from fastsep.restoration.inverse.psf import Psf, read_psf
from fastsep.restoration.local_filters import average_locally
from fastsep.restoration.noise.arguments import read_noise
from fastsep.restoration.noise.defects import repair_defects
from fastsep.restoration.noise.estimate import estimate_from_sample
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.sampling import SamplePart, plan_sample
from fastsep.restoration.noise.whitening import fold_spectrum
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.planes import Planes, read_planes, select_pixels
from fastsep.restoration.priors.unrolled import UnrolledPrior
from fastsep.restoration.rounding import convert_estimate, copy_pixels

_MIN_HALO_WIDTH = {2: 48, 3: 4}  # by the number of spatial axes
_HALO_PER_WIDTH = 8  # of the PSF, in addition
_ROUNDING_SIGMA = 12**-0.5
# Over the contrast. An estimate of zero does not show that there is no rounding or compression.
_MIN_ESTIMATED_SIGMA = 0.04
_MIN_GIVEN_SIGMA = 0.001
_MIN_RELATIVE_SIGMA = 0.1  # of a dark pixel, over that at the mean signal
_SIGNAL_WINDOW_LENGTH = 5


class _ChunkStatistics(NamedTuple):
    details: DetailStatistics
    sample: SamplePart | None  # for the estimate of the noise


class _ImageStatistics(NamedTuple):
    details: DetailStatistics
    noise: Noise


@dataclass(frozen=True)
class _DeblurringJob:
    prior: UnrolledPrior
    psf: Psf
    noise: Noise | None
    min_sigma: float
    layout: ChunkLayout
    dtype: np.dtype
    is_local = False

    @property
    def _block_shape(self) -> Shape:
        return select_block_shape(self.psf, self.layout.axes.spatial_shape)

    def compute_statistics(self, chunk: Chunk, *blocks: Array) -> _ChunkStatistics:
        planes = read_planes(*blocks)
        return _ChunkStatistics(
            compute_detail_statistics(exclude_outliers(planes), self._block_shape),
            plan_sample(self.layout.axes).sample_chunk(chunk, planes) if self.noise is None else None,
        )

    def merge_statistics(self, chunk_statistics: Sequence[Any]) -> _ImageStatistics:
        images = [self.layout.get_chunk(chunk_index).core[0] for chunk_index in self.layout.chunk_indices]
        details = merge_detail_statistics([part.details for part in chunk_statistics], images, self.layout.shape[:2])
        if self.noise is not None:
            return _ImageStatistics(details, self.noise)
        sample = plan_sample(self.layout.axes).merge_parts([part.sample for part in chunk_statistics])
        return _ImageStatistics(details, revise_noise(estimate_from_sample(sample).noise, sample, self.psf))

    def _describe_noise(self, image: CenteredImage, noise: Noise, channel_indices: Array, means: Array) -> BlurNoise:
        """In the units of `image`, whose channels have these indices and these `means` over all chunks."""
        models = [noise.select_channel(index, image.scale) for index in channel_indices]
        sigmas = np.array([model.compute_sigma(mean * image.scale) for model, mean in zip(models, means, strict=True)])
        sigmas = np.maximum(sigmas, self.min_sigma * image.scale)
        relative_sigma = None
        if any(model.gain for model in models) and sigmas.all():
            signal = average_locally(image.planes.values, _SIGNAL_WINDOW_LENGTH) + image.offset
            sigma_maps = [model.compute_sigma(plane) for model, plane in zip(models, signal[0], strict=True)]
            relative_sigma = np.maximum(
                np.stack(sigma_maps) / image.planes.broadcast_per_plane(sigmas[None]), _MIN_RELATIVE_SIGMA
            )
        spectra = [fold_channel_spectrum(noise, index) for index in channel_indices]
        is_opponent = len(models) > 1 and bool(noise.correlation or noise.chroma_spectrum is not None)
        if is_opponent:
            sigmas = np.sqrt(np.square(sigmas).mean() * (1 + noise.correlation * np.array([2, -1, -1])))
            if noise.chroma_spectrum is not None:
                spectra[1:] = [fold_spectrum(noise.chroma_spectrum)] * 2
        min_relative_sigma = _MIN_ESTIMATED_SIGMA if self.noise is None else _MIN_GIVEN_SIGMA
        return BlurNoise(sigmas, spectra, is_opponent, relative_sigma, min_relative_sigma)

    def _deblur_planes(self, planes: Planes, chunk: Chunk, statistics: _ImageStatistics) -> Array:
        channel_indices = self.layout.get_channel_indices(chunk)
        means = statistics.details.mean[chunk.core[0]]
        differences = statistics.details.difference[chunk.core[0]]
        estimate = np.empty_like(planes.values)
        for image in iterate_centered_images(planes):
            noise = self._describe_noise(
                image, statistics.noise, channel_indices[image.region][0], means[image.region][0]
            )
            image_differences = differences[image.region] * image.scale
            sharp = deconvolve_image(self.prior, image.planes, self.psf, self._block_shape, image_differences, noise)
            with np.errstate(over="ignore"):
                estimate[image.region] = image.restore_units(sharp) / self.psf.gain
        return estimate

    def restore_chunk(self, chunk: Chunk, statistics: _ImageStatistics, *blocks: Array) -> Array:
        planes = repair_defects(read_planes(*blocks), statistics.noise, self.layout.get_channel_indices(chunk))
        planes = exclude_outliers(planes)
        result = convert_estimate(self._deblur_planes(planes, chunk, statistics), planes, planes.known, self.dtype)
        if planes.known is None:
            return result
        return select_pixels(planes.known, result, copy_pixels(blocks[0], self.dtype))


def _create_layout(shape: Shape, channel_axis: ChannelAxis, given_shape: Shape, psf: Psf) -> ChunkLayout:
    other_count = len(shape) - (0 if channel_axis is None else np.size(channel_axis))
    if other_count < psf.taps.ndim or (channel_axis is None and other_count > psf.taps.ndim):
        raise ValueError(
            f"psf has {psf.taps.ndim} axes, but image of shape {shape} has {other_count} that are not in channel_axis; "
            "name the axes of colours or of a stack there"
        )
    axes = read_axes(shape, psf.taps.ndim, channel_axis)
    if np.greater(given_shape, axes.spatial_shape).any():
        raise ValueError(f"psf of shape {given_shape} is larger than the image, of shape {axes.spatial_shape}")
    return ChunkLayout(axes, _MIN_HALO_WIDTH[psf.taps.ndim] + int(_HALO_PER_WIDTH * psf.measure_widths().max()))


def deblur(
    image: Any,
    psf: Any,
    sigma: Any = None,
    *,
    noise: Noise | None = None,
    model: Denoiser | None = None,
    channel_axis: ChannelAxis = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Undo ``scipy.ndimage.convolve(sharp, psf)`` and remove the noise. Nothing is assumed about the surroundings.

    Parameters
    ----------
    image : array
        An image or a volume, as in `denoise`.
    psf : array
        The point spread function, with one axis for each spatial axis, and its origin at ``shape // 2``.
        If it does not sum to one, the result is divided by its sum.
    sigma : float, or one for each channel, optional
        The standard deviation of white noise, in the image's units.
    noise, model, channel_axis, out, workers : optional
        As in `denoise`. Without `sigma` and `noise`, the noise is estimated.

    Examples
    --------
    >>> import fastsep as fs
    >>> from scipy.ndimage import convolve
    >>> from skimage.data import camera
    >>> sharp = camera()[64:192, 192:320] / 255
    >>> psf = np.ones((1, 9)) / 9
    >>> blurred = convolve(sharp, psf) + np.random.default_rng(0).normal(0, 0.005, sharp.shape)
    >>> bool(np.std(fs.deblur(blurred, psf) - sharp) < np.std(blurred - sharp) / 3)
    True
    """
    source = read_input(image)
    checked_psf = read_psf(psf)
    prior = UnrolledPrior(check_model(model))
    layout = _create_layout(source.data.shape, channel_axis, np.shape(psf), checked_psf)
    noise, sigma_map = read_noise(sigma, noise, layout.axes)
    if sigma_map is not None:
        raise ValueError("sigma must be a number or one for each channel; deblur takes no map of it")
    min_sigma = 0.0 if source.data.dtype.kind == "f" else _ROUNDING_SIGMA
    job = _DeblurringJob(prior, checked_psf, noise, min_sigma, layout, get_result_dtype(source.data, out))
    return copy_mask(image, source, run_job(job, source, out, workers))
