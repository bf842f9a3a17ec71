"""The `sigma` and `noise` arguments of the restoration functions."""

from typing import Any, NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._axes import AxisLayout
from fastsep.restoration.arrays import as_lazy_array
from fastsep.restoration.noise.model import Noise


class GivenNoise(NamedTuple):
    """At most one field is not None."""

    model: Noise | None = None
    sigma_map: Any = None  # in the shape of the image


def _broadcast_sigma_map(sigma: Any, axes: AxisLayout) -> Any:
    expanded = np.expand_dims(sigma, axes.stack_axes) if sigma.shape == axes.spatial_shape else sigma
    if expanded.ndim != len(axes.shape) or any(
        length not in (1, expected) for length, expected in zip(expanded.shape, axes.shape, strict=True)
    ):
        raise ValueError(
            f"sigma has shape {sigma.shape}, but must be a number, one for each of the {axes.channel_count} channels, "
            f"or a map for an image of shape {axes.shape}"
        )
    return np.broadcast_to(expanded, axes.shape)


def read_noise(sigma: Any, noise: Noise | None, axes: AxisLayout, *, is_lazy: bool = False) -> GivenNoise:
    """Check the arguments against the image's axes. With `is_lazy`, a Dask map is not computed."""
    if noise is not None:
        if not isinstance(noise, Noise):
            raise TypeError(f"noise must be a Noise, not {type(noise).__name__}; pass a standard deviation as sigma")
        if sigma is not None:
            raise ValueError("pass sigma or noise, not both")
        noise.check_channel_count(axes.channel_count)
        if len(axes.spatial_axes) < 2 and noise.needs_planes:
            raise ValueError("noise has a spectrum, stripes or hot pixels, which need an image of two spatial axes")
        return GivenNoise(noise)
    if sigma is None:
        return GivenNoise()
    if isinstance(sigma, Noise):
        raise TypeError("sigma must be a number or an array; pass a Noise as noise=")
    if not isinstance(sigma, list | tuple) and np.ndim(sigma) == 0:
        return GivenNoise(Noise(_checks.check_number(sigma, "sigma", allow_zero=True)))
    sigma = as_lazy_array(sigma, "sigma") if is_lazy else _checks.as_real_array(sigma, "sigma")
    if axes.channel_axis is not None and sigma.shape == (axes.channel_count,):
        sigma = np.asarray(sigma)
        return GivenNoise(Noise(sigma[0] if (sigma == sigma[0]).all() else sigma))
    return GivenNoise(sigma_map=_broadcast_sigma_map(sigma, axes))
