"""The noise of an image in a file: its estimate from a few blocks, its removal from each, and its report."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from fastsep._axes import read_axes
from fastsep._types import Array
from fastsep.cli.report import Record
from fastsep.cli.stacks import arrange_axes, find_unknown_pixels
from fastsep.io.images import ImageFile, Selection, StoredImage
from fastsep.restoration.arrays import read_input
from fastsep.restoration.noise.estimate import NoiseEstimate, estimate_from_sample
from fastsep.restoration.noise.model import Noise
from fastsep.restoration.noise.sampling import plan_sample

_MAX_BLOCK_COUNT = 5  # of a large stack, from which its noise is estimated
_NO_NOISE = NoiseEstimate(Noise(), np.zeros(1))
_REPORTED_FIELDS = ("gain", "offset", "correlation", "row_sigma", "column_sigma", "hot_fraction")

# A *band* is all of a grey or colour image, or one channel of any other. Each has a `Noise` of its own.


def _count_bands(image: StoredImage) -> int:
    return 1 if image.channel_axis is None or image.is_color else image.shape[-1]


def _get_band_indices(image: StoredImage, selection: Selection) -> range:
    return range(image.shape[-1])[selection[-1]] if _count_bands(image) > 1 else range(1)


def _split_bands(image: StoredImage, block: Array) -> list[Array]:
    return np.split(block, block.shape[-1], axis=-1) if _count_bands(image) > 1 else [block]


def _estimate_band(image: StoredImage, band: Array, spatial_ndim: int, discounts_texture: bool) -> NoiseEstimate:
    if find_unknown_pixels(band).all():
        return _NO_NOISE
    pixels, channel_axis = arrange_axes(image, band, spatial_ndim)
    plan = plan_sample(read_axes(pixels.shape, spatial_ndim, channel_axis))
    return estimate_from_sample(plan.read_sample(read_input(pixels)), discounts_texture=discounts_texture)


def estimate_file_noise(
    file: ImageFile, image: StoredImage, spatial_ndim: int, *, discounts_texture: bool
) -> list[NoiseEstimate]:
    """For each band, the median estimate of a few evenly spaced blocks. Blank blocks do not count."""
    estimates: list[list[NoiseEstimate]] = [[] for _ in range(_count_bands(image))]
    all_selections = sorted(
        image.split_into_blocks(spatial_ndim), key=lambda item: _get_band_indices(image, item).start
    )
    for band_indices, group in itertools.groupby(all_selections, lambda item: _get_band_indices(image, item)):
        selections = list(group)
        for run in np.array_split(range(len(selections)), min(len(selections), _MAX_BLOCK_COUNT)):
            for index in np.roll(run, len(run) // 2):
                bands = _split_bands(image, file.read_block(image, selections[index]))
                block_estimates = [_estimate_band(image, band, spatial_ndim, discounts_texture) for band in bands]
                for band_index, estimate in zip(band_indices, block_estimates, strict=True):
                    estimates[band_index] += [estimate] if estimate.pooled_sigma else []
                if any(estimate.pooled_sigma for estimate in block_estimates):
                    break
    return [
        sorted(band, key=lambda estimate: estimate.pooled_sigma)[(len(band) - 1) // 2] if band else _NO_NOISE
        for band in estimates
    ]


def split_given_noise(image: StoredImage, noise: Noise) -> list[Noise]:
    """For each band."""
    noise.check_channel_count(1 if image.channel_axis is None else image.shape[-1])
    return [noise.select_channel(index) for index in range(_count_bands(image))] if _count_bands(image) > 1 else [noise]


def restore_bands[T](
    image: StoredImage, selection: Selection, block: Array, noises: Sequence[T], restore: Callable[[Array, T], Array]
) -> Array:
    """Apply `restore` to each band of a block, with that band's item of `noises`."""
    bands = zip(_split_bands(image, block), _get_band_indices(image, selection), strict=True)
    results = [restore(band, noises[index]) for band, index in bands]
    return results[0] if len(results) == 1 else np.concatenate(results, axis=-1)


def _round_values(values: Array) -> float | list[float]:
    rounded = [float(f"{value:.5g}") for value in values]
    return rounded if len(set(rounded)) > 1 else rounded[0]


def describe_noise(estimates: Sequence[NoiseEstimate]) -> Record:
    """`sigma` is pooled, at the mean signal. Of the other fields, only those that apply are present."""
    noises = [estimate.noise for estimate in estimates]
    sigmas = np.concatenate([estimate.mean_sigmas for estimate in estimates])
    record: Record = {"sigma": NoiseEstimate(noises[0], sigmas).pooled_sigma}
    if np.ptp(sigmas):
        record["channel_sigmas"] = _round_values(sigmas)
    if any(noise.spectrum is not None or noise.chroma_spectrum is not None for noise in noises):
        record["spectrum"] = "correlated"
    for name in _REPORTED_FIELDS:
        if (values := np.hstack([getattr(noise, name) for noise in noises])).any():
            record[name] = _round_values(values)
    if "gain" in record:
        record["read_sigma"] = _round_values(np.hstack([noise.sigma for noise in noises]))
    return record
