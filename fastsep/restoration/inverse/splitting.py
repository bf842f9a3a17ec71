"""Plug-and-play splitting: the alternation of a denoiser and a data step.

With the denoiser's prediction `N` of the noise and the data step `P`, an iteration is::

    n = N(x, sigma)        x <- P(x - (relaxation + dual_weight) n) + dual_weight n

A `dual_weight` of zero gives half-quadratic splitting (Zhang et al., 2017). A weight of one gives ADMM
(Venkatakrishnan et al., 2013), whose scaled dual variable is `n`.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fastsep._types import Array

# From `(images, channels, *spatial_shape)` values, and a sigma that is a number or an `(images, *spatial_shape)` map.
type NoisePredictor = Callable[[Array, float | Array], Array]


class Iteration(NamedTuple):
    sigma: float | Array
    apply_data_step: Callable[[Array], Array]  # it may overwrite its argument
    relaxation: float = 1.0
    dual_weight: float = 0.0


def _predict_flipped(predict_noise: NoisePredictor, estimate: Array, sigma: float | Array) -> Array:
    axes = (-2, -1)
    flipped_sigma = np.flip(sigma, axes) if np.ndim(sigma) else sigma
    return np.flip(predict_noise(np.flip(estimate, axes), flipped_sigma), axes)


def run_splitting(estimate: Array, predict_noise: NoisePredictor, iterations: Iterable[Iteration]) -> Array:
    """The result of the last data step, as a new array."""
    for index, iteration in enumerate(iterations):
        # The denoiser is not symmetric, so flipping every second input decorrelates its errors at no cost.
        if index % 2:
            noise = _predict_flipped(predict_noise, estimate, iteration.sigma)
        else:
            noise = predict_noise(estimate, iteration.sigma)
        estimate = iteration.apply_data_step(estimate - (iteration.relaxation + iteration.dual_weight) * noise)
        if iteration.dual_weight:
            estimate += iteration.dual_weight * noise
    return estimate
