"""Removing noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import ChannelAxis
from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.restoration.arrays import InputImage, copy_mask, get_result_dtype, is_dask_array, read_input, run_job
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout
from fastsep.restoration.chunks.statistics import PlaneStatistics, compute_plane_statistics, merge_plane_statistics
from fastsep.restoration.constant_regions import restore_constant_regions
from fastsep.restoration.denoiser import Denoiser
from fastsep.restoration.noise.arguments import read_noise
from fastsep.restoration.noise.defects import repair_defects
from fastsep.restoration.noise.estimate import estimate_from_sample
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.removal import remove_mapped_noise, remove_noise
from fastsep.restoration.noise.sampling import SamplePart, plan_sample
from fastsep.restoration.options import count_spatial_axes, create_layout, select_prior
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.pipeline import apply_prior
from fastsep.restoration.planes import Planes, read_planes, select_pixels
from fastsep.restoration.priors.protocol import Prior, PriorInputs
from fastsep.restoration.priors.unrolled import UnrolledPrior
from fastsep.restoration.priors.volume import VolumePrior
from fastsep.restoration.rounding import convert_estimate, copy_pixels


class _ChunkStatistics(NamedTuple):
    planes: PlaneStatistics | None
    sample: SamplePart | None  # for the estimate of the noise


class _ImageStatistics(NamedTuple):
    planes: PlaneStatistics | None
    noise: Noise | None


@dataclass(frozen=True)
class _DenoisingJob:
    prior: Prior[Any]
    noise: Noise | None
    has_sigma_map: bool  # which is then the last of the blocks
    lam: float | None
    layout: ChunkLayout
    dtype: np.dtype

    @property
    def _estimates_noise(self) -> bool:
        return self.noise is None and self.lam is None and not self.has_sigma_map

    @property
    def _needs_statistics(self) -> bool:
        return self.prior.needs_statistics and self.lam is None

    @property
    def is_local(self) -> bool:
        return not (self._estimates_noise or self._needs_statistics)

    def _read_planes(self, blocks: Sequence[Array]) -> Planes:
        if self.has_sigma_map:
            _checks.as_non_negative_array(blocks[-1], "sigma")
        return read_planes(*blocks[: len(blocks) - self.has_sigma_map])

    def compute_statistics(self, chunk: Chunk, *blocks: Array) -> _ChunkStatistics:
        planes = self._read_planes(blocks)
        return _ChunkStatistics(
            compute_plane_statistics(planes, self.layout) if self._needs_statistics else None,
            plan_sample(self.layout.axes).sample_chunk(chunk, planes) if self._estimates_noise else None,
        )

    def merge_statistics(self, chunk_statistics: Sequence[Any]) -> _ImageStatistics:
        plane_statistics = None
        if self._needs_statistics:
            plane_statistics = merge_plane_statistics([part.planes for part in chunk_statistics], self.layout)
        noise = self.noise
        if self._estimates_noise:
            sample = plan_sample(self.layout.axes).merge_parts([part.sample for part in chunk_statistics])
            noise = estimate_from_sample(sample, discounts_texture=self.prior.ndim == 2).noise
        return _ImageStatistics(plane_statistics, noise)

    def _denoise_planes(self, planes: Planes, parameters: Any) -> Array:
        return restore_constant_regions(
            planes, self.prior.denoise_chunk(planes, parameters), keeps_graphics=self.lam is None
        )

    def restore_chunk(self, chunk: Chunk, statistics: _ImageStatistics | None, *blocks: Array) -> Array:
        plane_statistics, noise = statistics or _ImageStatistics(None, self.noise)
        sigma = noise.sigma if noise is not None and noise.is_uniform_white else None
        planes = self._read_planes(blocks)
        if noise is not None and sigma is None:
            planes = repair_defects(planes, noise, self.layout.get_channel_indices(chunk))
        planes = exclude_outliers(planes)
        if sigma == 0 or (planes.known is not None and not planes.known.any()):
            return copy_pixels(blocks[0], self.dtype)
        inputs = PriorInputs(plane_statistics, sigma, self.lam).select_images(chunk.core[0], self.layout.shape[1])
        if self.has_sigma_map:
            estimate = remove_mapped_noise(self.prior, planes, blocks[-1], inputs)
        elif noise is not None and sigma is None:
            estimate = remove_noise(self.prior, planes, noise, self.layout.get_channel_indices(chunk), inputs)
        else:
            estimate = apply_prior(self.prior, self._denoise_planes, planes, inputs)
        result = convert_estimate(estimate, planes, planes.known, self.dtype)
        if planes.known is None:
            return result
        return select_pixels(planes.known, result, copy_pixels(blocks[0], self.dtype))


def denoise(
    image: Any,
    sigma: Any = None,
    *,
    noise: Noise | None = None,
    bank: Bank | None = None,
    method: str = "auto",
    lam: float | None = None,
    model: Denoiser | None = None,
    channel_axis: ChannelAxis = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Remove noise. The result has the image's dtype; only integers are rounded and clipped.

    Parameters
    ----------
    image : array
        An image in any units; with a `bank`, also a signal. Three axes that are not channels are a volume, a
        time-lapse or spectral bands, and are denoised together. It is read chunk by chunk,
        so it may be a memmap of any size. A Dask array, also inside an xarray, gives a lazy Dask array.
        NaN and masked pixels are unknown: they affect no other pixel, and are returned unchanged.
    sigma : float or array, optional
        The standard deviation of white noise, in the image's units: a number, one for each channel,
        or a map in the shape of the image or of one channel.
    noise : Noise, optional
        A model of any other noise, in place of `sigma`. Without either, `estimate_noise` finds it.
    bank : Bank, optional
        Filters for ``method="l1"``; by default ``pretrained()``.
    method : {"auto", "unrolled", "l1"}
        "unrolled" runs learned shrinkage stages. "l1" codes the image with `encode` and
        reconstructs it. "auto" is "l1" if `bank` or `lam` is given, and otherwise "unrolled".
    lam : float, optional
        For "l1"; by default it follows from the noise.
    model : Denoiser, optional
        For "unrolled": weights from `train_denoiser`, instead of the shipped ones.
    channel_axis : int or tuple of int, optional
        The axes of colours or of a stack. If the last of them has length three, and those channels share their
        detail as colours do, they are denoised jointly. All other channels are denoised separately.
    out : array, optional
        For the result: of the image's dtype or of floats, and perhaps a memmap.
    workers : int, optional
        As in `encode`; for a Dask array, the threads of each task, by default one.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> noisy = camera() + np.random.default_rng(0).normal(0, 25, (512, 512))
    >>> bool(np.std(fs.denoise(noisy) - camera()) < 9)
    True
    """
    source = read_input(image)
    prior: Prior[Any] = select_prior(method, bank, lam, model)
    if isinstance(prior, UnrolledPrior) and count_spatial_axes(source.data.shape, channel_axis) == 3:
        prior = VolumePrior(prior, is_sigma_estimated=sigma is None and noise is None)
    lam = None if lam is None else _checks.check_number(lam, "lam")
    layout = create_layout(source.data.shape, prior.ndim, channel_axis, prior.halo_width)
    noise, sigma_map = read_noise(sigma, noise, layout.axes, is_lazy=is_dask_array(source.data))
    if lam is not None:  # it replaces the level of the noise
        noise = sigma_map = None
    job = _DenoisingJob(prior, noise, sigma_map is not None, lam, layout, get_result_dtype(source.data, out))
    arrays = source if sigma_map is None else InputImage(source.data, (*source.masks, sigma_map))
    return copy_mask(image, source, run_job(job, arrays, out, workers))
