"""Adam in the eigenbasis of the covariance of the gradients, as in SOAP, with a full matrix for each block.

The gradients of neighbouring taps are strongly correlated, which a learning rate for each parameter cannot correct.
"""

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.denoiser import shrinkage
from fastsep.backends.cpu.denoiser.unrolled import TAP_COUNT
from fastsep.restoration.stages import Refinement, Stage

_FIRST_MOMENT_DECAY = 0.9
_SECOND_MOMENT_DECAY = 0.99
_COVARIANCE_DECAY = 0.6  # at each update of the basis
_DIAGONAL_SHRINKAGE = 0.1  # of the covariance, which is estimated from few gradients
_FIRST_BASIS_STEP = 50
_MAX_BASIS_INTERVAL = 400  # steps
_FACTOR_COUNT = 2 * GROUP_SIZE * TAP_COUNT  # of a group's analysis filters
_WEIGHT_SCALE = 0.3  # the typical magnitude of data weights and feature weights


class _RotatedAdam:
    """For parameters of shape `(blocks, block_size)`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._step = 0
        self._first_moment = np.zeros(shape, np.float32)
        self._second_moment: Array = np.zeros(shape, np.float32)  # in the eigenbasis
        self._basis: Array | None = None
        self._covariance: Array | None = None
        self._next_basis_step = _FIRST_BASIS_STEP
        self._recent_gradients: list[Array] = []

    def _update_basis(self) -> None:
        gradients = np.stack(self._recent_gradients, axis=1)
        covariance = gradients.mT @ gradients / len(self._recent_gradients)
        self._recent_gradients.clear()
        if self._covariance is not None:
            covariance += _COVARIANCE_DECAY * (self._covariance - covariance)
        self._covariance = covariance
        shrinkage_factors = np.where(np.eye(covariance.shape[1]), 1, 1 - _DIAGONAL_SHRINKAGE).astype(np.float32)
        variances, self._basis = np.linalg.eigh(covariance * shrinkage_factors)
        self._second_moment = np.abs(variances) * (1 - _SECOND_MOMENT_DECAY**self._step)
        self._next_basis_step += min(self._step, _MAX_BASIS_INTERVAL)

    def compute_direction(self, gradient: Array) -> Array:
        self._step += 1
        self._first_moment += (1 - _FIRST_MOMENT_DECAY) * (gradient - self._first_moment)
        self._recent_gradients.append(gradient)
        if self._step == self._next_basis_step:
            self._update_basis()
        first_moment = self._first_moment
        if self._basis is not None:
            gradient, first_moment = (np.stack([gradient, first_moment], axis=1) @ self._basis).swapaxes(0, 1)
        self._second_moment += (1 - _SECOND_MOMENT_DECAY) * (gradient * gradient - self._second_moment)
        direction = first_moment / (np.sqrt(self._second_moment / (1 - _SECOND_MOMENT_DECAY**self._step)) + 1e-9)
        return np.asarray(direction if self._basis is None else np.matvec(self._basis, direction))


def _create_group_scales() -> Array:
    """The typical magnitude of each parameter of a group, which its learning rate follows."""
    table = np.ones(shrinkage.PARAMETER_COUNT, np.float32)
    table[shrinkage.CONTEXT_OFFSET : shrinkage.UNMIX_OFFSET] = 2
    table[shrinkage.UNMIX_OFFSET : shrinkage.ENERGY_OFFSET] = 0.04
    table[shrinkage.ENERGY_OFFSET : shrinkage.BIAS_OFFSET] = 0.3
    return np.pad(table, _FACTOR_COUNT, constant_values=1)


def _get_group_views(stage: Stage) -> list[Array]:
    """Views of a stage's arrays with one row for each group of filters."""
    group_count = len(stage.table)
    return [*stage.analysis.reshape(2, group_count, -1), stage.table, *stage.synthesis.reshape(2, group_count, -1)]


class Optimizer:
    """Updates contiguous parameters in place. A block is one group of filters, or all data and feature weights."""

    def __init__(self, parameters: Refinement) -> None:
        self._parameters = parameters
        self._group_scales = _create_group_scales()
        group_shape = (len(parameters.stages[0].table), len(self._group_scales))
        self._stage_optimizers = [_RotatedAdam(group_shape) for _ in parameters.stages]
        self._weight_optimizer = _RotatedAdam((1, len(parameters.stages) + parameters.feature_weights.size))

    def update_parameters(self, gradients: Refinement, learning_rate: float) -> None:
        stages = self._parameters.stages
        for stage, gradient, optimizer in zip(stages, gradients.stages, self._stage_optimizers, strict=True):
            direction = optimizer.compute_direction(np.hstack(_get_group_views(gradient)) * self._group_scales)
            update = learning_rate * self._group_scales * direction
            for view in _get_group_views(stage):
                view -= update[:, : view.shape[1]]
                update = update[:, view.shape[1] :]

        weight_gradient = np.append([stage.data_weight for stage in gradients.stages], gradients.feature_weights)
        update = learning_rate * _WEIGHT_SCALE * self._weight_optimizer.compute_direction(weight_gradient[None])[0]
        for stage, weight_update in zip(stages, update, strict=False):
            stage.data_weight[...] -= weight_update
        feature_weights = self._parameters.feature_weights
        feature_weights -= update[len(stages) :].reshape(feature_weights.shape)
