"""Filling in missing pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import AxisLayout, ChannelAxis
from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.restoration.arrays import InputImage, as_lazy_array, get_result_dtype, is_dask_array, read_input, run_job
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout
from fastsep.restoration.chunks.statistics import PlaneStatistics, compute_plane_statistics, merge_plane_statistics
from fastsep.restoration.denoiser import Denoiser
from fastsep.restoration.inverse.wide_holes import add_boundary_values, compute_cell_means, merge_cell_means
from fastsep.restoration.options import METHODS, create_layout, select_prior
from fastsep.restoration.outliers import extend_outlier_regions, find_outliers
from fastsep.restoration.pipeline import apply_prior
from fastsep.restoration.planes import Planes, read_planes, select_pixels
from fastsep.restoration.priors.biharmonic import BiharmonicPrior
from fastsep.restoration.priors.protocol import InpaintingPrior, PriorInputs
from fastsep.restoration.rounding import convert_estimate, copy_pixels

_HALO_FACTOR = 2  # over the prior's halo width, so that a chunk sees the far side of a wide hole


class _ChunkStatistics(NamedTuple):
    planes: PlaneStatistics
    cell_means: Array | None  # if the planes are split into chunks


class _ImageStatistics(NamedTuple):
    planes: PlaneStatistics
    cells: Planes | None  # if the planes are split into chunks, and have wide holes


@dataclass(frozen=True)
class _InpaintingJob:
    prior: InpaintingPrior[Any]
    lam: float | None
    layout: ChunkLayout
    dtype: np.dtype
    is_local = False

    @property
    def _has_split_planes(self) -> bool:
        return self.prior.ndim == 2 and any(map(self.layout.get_halo_width, (2, 3)))

    def compute_statistics(self, chunk: Chunk, *blocks: Array) -> _ChunkStatistics:
        planes = read_planes(*blocks)
        cell_means = compute_cell_means(planes) if self._has_split_planes else None
        return _ChunkStatistics(compute_plane_statistics(planes, self.layout), cell_means)

    def merge_statistics(self, chunk_statistics: Sequence[Any]) -> _ImageStatistics:
        statistics = merge_plane_statistics([part.planes for part in chunk_statistics], self.layout)
        if not statistics.known_fraction.all():
            plane = f" of plane {statistics.known_fraction.argmin()}" if statistics.known_fraction.any() else ""
            raise ValueError(
                f"mask marks every pixel{plane} as missing, or the others are NaN or masked; "
                "it must be True only where pixels are missing"
            )
        cell_means = [part.cell_means for part in chunk_statistics]
        return _ImageStatistics(
            statistics, merge_cell_means(cell_means, self.layout) if self._has_split_planes else None
        )

    def _inpaint_planes(self, planes: Planes, chunk: Chunk, statistics: _ImageStatistics) -> Array:
        assert planes.known is not None
        inputs = PriorInputs(statistics.planes, None, self.lam).select_images(chunk.core[0], self.layout.shape[1])
        outliers = find_outliers(planes)
        inliers = planes if outliers is None else planes.exclude_pixels(outliers)
        if statistics.cells is not None:
            inliers = add_boundary_values(inliers, statistics.cells, chunk)
        estimate = apply_prior(self.prior, self.prior.inpaint_chunk, inliers, inputs)
        if outliers is not None:
            extend_outlier_regions(planes, outliers, estimate)
        return convert_estimate(estimate, inliers, ~planes.known, self.dtype)

    def restore_chunk(self, chunk: Chunk, statistics: _ImageStatistics, *blocks: Array) -> Array:
        planes = read_planes(*blocks)
        original = copy_pixels(blocks[0], self.dtype)
        if planes.known is None or planes.known[chunk.core_in_extent].all():
            return original
        return select_pixels(planes.known, original, self._inpaint_planes(planes, chunk, statistics))


def _select_inpainting_prior(
    method: str, bank: Bank | None, lam: float | None, model: Denoiser | None
) -> InpaintingPrior[Any]:
    if _checks.check_choice(method, "method", (*METHODS, "biharmonic")) != "biharmonic":
        return select_prior(method, bank, lam, model)
    if not (bank is None and lam is None and model is None):
        raise ValueError('method="biharmonic" takes no bank, lam or model')
    return BiharmonicPrior()


def _broadcast_mask(mask: Any, axes: AxisLayout) -> Any:
    """A mask may omit all stack axes or the channel axis, or have length one along any stack axis."""
    expanded = mask
    if mask.shape == axes.spatial_shape:
        expanded = np.expand_dims(mask, axes.stack_axes)
    elif mask.ndim == len(axes.shape) - 1 and axes.channel_axis is not None:
        expanded = np.expand_dims(mask, axes.channel_axis)
    if expanded.ndim != len(axes.shape) or not all(
        length == axes.shape[axis] or (length == 1 and axis in axes.stack_axes)
        for axis, length in enumerate(expanded.shape)
    ):
        raise ValueError(f"mask has shape {mask.shape}, but the image has shape {axes.shape}")
    return np.broadcast_to(expanded, axes.shape)


def inpaint(
    image: Any,
    mask: Any = None,
    *,
    bank: Bank | None = None,
    method: str = "auto",
    lam: float | None = None,
    model: Denoiser | None = None,
    channel_axis: ChannelAxis = None,
    out: Array | None = None,
    workers: int | None = None,
) -> Array:
    """Fill in scattered pixels, scratches or overlaid text. Known pixels are returned unchanged.

    Parameters
    ----------
    image : array
        As in `denoise`. NaN and masked pixels are missing, in addition to those of `mask`.
    mask : array, optional
        True or non-zero where pixels are missing, for all channels alike or for each.
        Those pixels may hold any value.
    method : {"auto", "unrolled", "l1", "biharmonic"}
        "unrolled" alternates the learned denoiser with restoring the known pixels. "l1" codes
        the known pixels with `encode` and reconstructs the rest. "auto" is "l1" if `bank` or
        `lam` is given, and otherwise "unrolled". "biharmonic" is the smooth interpolation that
        "unrolled" starts from: 1 to 2 dB worse, and many times faster.
    lam : float, optional
        For "l1"; by default a twentieth of the known pixels' standard deviation.
    bank, model, channel_axis, out, workers : optional
        As in `denoise`.

    Examples
    --------
    >>> import fastsep as fs
    >>> from skimage.data import camera
    >>> mask = np.random.default_rng(0).random((512, 512)) < 0.5
    >>> bool(np.std(fs.inpaint(camera() * ~mask, mask) - 1.0 * camera()) < 9)
    True
    """
    prior = _select_inpainting_prior(method, bank, lam, model)
    lam = None if lam is None else _checks.check_number(lam, "lam")
    source = read_input(image)
    layout = create_layout(source.data.shape, prior.ndim, channel_axis, _HALO_FACTOR * prior.halo_width)
    if mask is not None:
        mask = as_lazy_array(mask, "mask") if is_dask_array(source.data) else _checks.as_real_array(mask, "mask")
        source = InputImage(source.data, (*source.masks, _broadcast_mask(mask, layout.axes)))
    return run_job(_InpaintingJob(prior, lam, layout, get_result_dtype(source.data, out)), source, out, workers)
