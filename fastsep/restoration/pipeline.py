"""The steps around a prior that `denoise` and `inpaint` share: scaling, and the separation of unrelated channels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.restoration.color import find_color_images
from fastsep.restoration.planes import Planes, compute_safe_scale
from fastsep.restoration.priors.protocol import BasePrior, PriorInputs

# Beyond these, sigma is negligible or overwhelming beside scaled pixels, and float32 arithmetic with it is unsafe.
_MIN_SIGMA = 1e-30
_MAX_SIGMA = 1e18


def apply_prior(
    prior: BasePrior[Any], restore_chunk: Callable[[Planes, Any], Array], planes: Planes, inputs: PriorInputs
) -> Array:
    """The result of the prior's method `restore_chunk`. It is infinite where it exceeds the range of the dtype."""
    scale = compute_safe_scale(planes.values)
    if scale != 1:
        scaled_planes = Planes(planes.values * scale, planes.known)
        result = apply_prior(prior, restore_chunk, scaled_planes, inputs.scale_inputs(scale))
        with np.errstate(over="ignore"):
            return result / scale
    if inputs.sigma is not None:
        inputs = inputs._replace(sigma=min(max(inputs.sigma, _MIN_SIGMA), _MAX_SIGMA))
    if planes.values.shape[1] == 1 or (is_color := find_color_images(planes)).all():
        return restore_chunk(planes, prior.estimate_parameters(inputs))

    result = np.empty_like(planes.values)
    for selected, channel_count in (is_color, result.shape[1]), (~is_color, 1):
        if selected.any():
            parameters = prior.estimate_parameters(inputs.select_images(selected, channel_count))
            restored = restore_chunk(planes.select_images(selected, channel_count), parameters)
            result[selected] = restored.reshape(-1, *result.shape[1:])
    return result
