"""The conversion of a restored image to the dtype of the result."""

import numpy as np

from fastsep._types import Array
from fastsep.restoration.outliers import sample_planes
from fastsep.restoration.planes import Planes

_MAX_LOW_COUNT = 12  # a plane holds low counts if three quarters of it are within this of its minimum
_MAX_FLUX_ERROR = 0.02  # relative, of rounding to nearest


def convert_dtype(image: Array, dtype: np.dtype) -> Array:
    """Floats as a C-ordered array of `dtype`, clipped to its range. Integers are rounded."""
    if dtype.kind == "b":
        return np.asarray(image > 0.5, order="C")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        maximum = image.dtype.type(limits.max)
        if int(maximum) > limits.max:  # it was rounded up
            maximum = np.nextafter(maximum, 0)
        image = np.clip(np.rint(image), limits.min, maximum)
    else:
        maximum = np.finfo(min(dtype, image.dtype, key=lambda candidate: candidate.itemsize)).max
        image = image.clip(-maximum, maximum)
    return image.astype(dtype.newbyteorder("="), order="C", copy=False)


def copy_pixels(block: Array, dtype: np.dtype) -> Array:
    """Input pixels in the dtype of the result, which is their own or a float. A narrower float is clipped."""
    is_narrower = block.dtype != dtype and not np.can_cast(block.dtype, dtype)
    return convert_dtype(block.astype(float), dtype) if is_narrower else block.astype(dtype)


def _diffuse_rounding_error(values: Array, minimum: float) -> Array:
    """Round each of a sequence of values up or down, to at least `minimum`, so that their sum is preserved."""
    clipped = np.maximum(values, minimum, dtype=float)
    rounded = np.floor(clipped)
    fractions = clipped - rounded
    if (fraction_sum := fractions.sum()) > 0:  # the fractions also absorb the flux that the clipping added
        fractions *= max(1 - (clipped - values).sum() / fraction_sum, 0)
    return rounded + np.diff(np.floor(np.cumsum(fractions) + 0.5), prepend=0)


def convert_reconstruction(image: Array, channel_axes: tuple[int, ...], dtype: np.dtype) -> Array:
    """`convert_dtype`, with error diffusion in each channel whose flux rounding to nearest would change."""
    result = convert_dtype(image, dtype)
    if dtype.kind in "iu":
        leading_axes = range(len(channel_axes))
        planes = np.moveaxis(image, channel_axes, leading_axes)
        rounded_planes = np.moveaxis(result, channel_axes, leading_axes)
        for index in np.ndindex(planes.shape[: len(channel_axes)]):
            plane = planes[index]
            flux_error = abs(rounded_planes[index].sum(dtype=float) - plane.sum(dtype=float))
            if flux_error > _MAX_FLUX_ERROR * np.abs(plane).sum(dtype=float):
                diffused = _diffuse_rounding_error(plane.reshape(-1), np.iinfo(dtype).min)
                rounded_planes[index] = convert_dtype(diffused, dtype).reshape(plane.shape)
    return result


def convert_estimate(estimate: Array, planes: Planes, is_estimated: Array | None, dtype: np.dtype) -> Array:
    """`convert_dtype`, with error diffusion in planes of low counts, where rounding to nearest would change the flux.

    `estimate` may be overwritten. `is_estimated` marks the pixels that the result keeps; None marks all.
    """
    if dtype.kind in "iu":
        sample = sample_planes(planes)
        has_low_counts = sample[..., 3 * sample.shape[2] // 4] - sample[..., 0] <= _MAX_LOW_COUNT
        for plane in map(tuple, np.argwhere(has_low_counts)):
            selected = np.ones(estimate.shape[2:], bool) if is_estimated is None else is_estimated[plane]
            estimate[plane][selected] = _diffuse_rounding_error(estimate[plane][selected], np.iinfo(dtype).min)
    return convert_dtype(estimate, dtype)
