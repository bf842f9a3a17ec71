"""The data step of `upscale`: each pixel is the mean of a block of the result."""

import math
from functools import lru_cache

import numpy as np

from fastsep._types import Array, Shape

_RADIUS = 3  # of the interpolation, in pixels of the input


@lru_cache(maxsize=8)
def _compute_subdivision_weights(factor: int) -> Array:
    """The `(pixels, factor)` weights that divide a pixel as the polynomial with its neighbours' means does."""

    def average_monomials(edges: Array) -> Array:
        exponents = np.arange(1, 2 * _RADIUS + 2)
        return np.asarray(np.diff(edges[:, None] ** exponents / exponents, axis=0) / np.diff(edges)[:, None])

    pixel_means = average_monomials(np.arange(-_RADIUS, _RADIUS + 2) - 0.5)
    subpixel_means = average_monomials(np.linspace(-0.5, 0.5, factor + 1))
    return np.linalg.solve(pixel_means.T, subpixel_means.T)


def subdivide_pixels(values: Array, factors: Shape) -> Array:
    """A smooth interpolation of `(images, channels, *spatial_shape)` whose blocks have these values as their means."""
    for axis, factor in enumerate(factors, 2):
        if factor > 1:
            lines = np.moveaxis(values, axis, -1)
            padded = np.pad(lines, [(0, 0)] * (lines.ndim - 1) + [(_RADIUS, _RADIUS)], "symmetric")
            windows = np.lib.stride_tricks.sliding_window_view(padded, 2 * _RADIUS + 1, -1)
            subpixels = windows @ _compute_subdivision_weights(factor).astype(values.dtype)
            values = np.moveaxis(subpixels.reshape(*lines.shape[:-1], -1), -1, axis)
    return np.ascontiguousarray(values)


def repeat_pixels(values: Array, factors: Shape) -> Array:
    """Repeat along the last axes, one for each factor."""
    for axis, factor in enumerate(factors, values.ndim - len(factors)):
        values = np.repeat(values, factor, axis)
    return values


def restore_block_means(means: Array, factors: Shape, estimate: Array) -> Array:
    """The orthogonal projection of `estimate` on the images whose blocks have these `means`."""
    sums = estimate
    for axis, factor in enumerate(factors, 2):
        phases = [sums[(slice(None),) * axis + (slice(phase, None, factor),)] for phase in range(factor)]
        sums = sum(phases[1:], phases[0])
    return estimate + repeat_pixels(means - sums / math.prod(factors), factors)
