"""The training loss of a sequence of stages, with its reverse-mode derivative."""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.denoiser.backpropagation import FilterParameters, run_backward_pass, run_forward_pass
from fastsep.restoration.stages import CONTEXT_BLUR_TAPS, Refinement, Stage

_BORDER_WIDTH = 3  # of a crop, which the loss ignores, since the stages wrap around there
_ERROR_OFFSET = 0.03  # added to a crop's mean squared error, so that flat crops do not dominate


class Batch(NamedTuple):
    """Crops of high-pass images in units of sigma. The fields have the shape `(crops, planes, H, W)`."""

    clean: Array  # one plane
    known: Array  # one plane
    noisy: Array  # one plane
    state: Array  # the estimate and the context maps that the first stage reads
    features: Array  # none before the refinement


def _compute_loss(estimate: Array, batch: Batch) -> tuple[float, Array]:
    """The mean logarithm of the crops' squared errors, which weights them as PSNR does, and its gradient."""
    interior = np.s_[..., _BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH]
    errors = ((estimate - batch.clean) * batch.known)[interior]
    crop_errors = np.square(errors).mean(axis=(2, 3), keepdims=True) + _ERROR_OFFSET
    gradient = np.zeros_like(estimate)
    gradient[interior] = 2 * errors / crop_errors / errors.size
    return float(np.log(crop_errors).mean()), gradient


def _get_filter_parameters(stage: Stage) -> FilterParameters:
    return FilterParameters(stage.analysis, stage.table, stage.synthesis)


def backpropagate_loss(parameters: Refinement, batch: Batch) -> tuple[float, Refinement]:
    """The loss of the stages' estimate, and its gradient with respect to the `parameters`."""
    blur_taps = CONTEXT_BLUR_TAPS.astype(batch.noisy.dtype)
    increments = np.einsum("sf,nfyx->snyx", parameters.feature_weights, batch.features)
    state = batch.state.copy()
    state[:, 0] += increments[0]
    stage_inputs = []
    for stage, increment in zip(parameters.stages, increments[1:], strict=True):
        stage_inputs.append(state)
        estimate = state[:, 0]
        state = run_forward_pass(_get_filter_parameters(stage), blur_taps, state)
        state[:, 0] = estimate - state[:, 0] + stage.data_weight * (batch.noisy[:, 0] - estimate) + increment

    gradient = np.zeros_like(state)
    loss, gradient[:, :1] = _compute_loss(state[:, :1], batch)
    increment_gradients = [gradient[:, 0].copy()]
    stage_gradients = []
    for stage, state in zip(parameters.stages[::-1], stage_inputs[::-1], strict=True):
        estimate_gradient = increment_gradients[-1]
        gradient[:, 0] = -estimate_gradient  # with respect to the synthesized noise
        filter_gradients, gradient = run_backward_pass(_get_filter_parameters(stage), blur_taps, state, gradient)
        weight_gradient = np.sum(estimate_gradient * (batch.noisy[:, 0] - state[:, 0]))
        stage_gradients.append(Stage(*filter_gradients, weight_gradient))
        increment_gradients.append(gradient[:, 0] + (1 - stage.data_weight) * estimate_gradient)
    feature_gradients = np.einsum("snyx,nfyx->sf", increment_gradients[::-1], batch.features)
    return loss, Refinement(tuple(stage_gradients[::-1]), feature_gradients)
