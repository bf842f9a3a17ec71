"""Learning under the absolute loss: ADMM on the residual, around the iterations of the working-set learner."""

from dataclasses import replace

import numpy as np

from fastsep._types import Array
from fastsep.banks.base import Bank
from fastsep.coding.formulations.absolute import compute_absolute_lam
from fastsep.coding.solvers.absolute_term import estimate_step
from fastsep.learning.communicator import Communicator
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.methods.working_set import LocalSums, WorkingSetLearner
from fastsep.learning.problem import LearningProblem
from fastsep.learning.state import State
from fastsep.losses import AbsoluteLoss

_STEP_FRACTION = 0.5  # of the coder's first step, since this one stays fixed
_REFINEMENT_ITERATIONS = 8


def _compute_global_median(local_values: list[float], communicator: Communicator, default: float) -> float:
    values = [value for rank_values in communicator.gather_values(local_values) for value in rank_values]
    return float(np.median(values)) if values else default


def compute_default_absolute_lam(bank: Bank, data: TrainingSet, communicator: Communicator) -> float:
    """The median over the images of the default lam of `encode`."""
    lams = [
        compute_absolute_lam(bank, weights.reshape(-1, *weights.shape[-bank.ndim :]))
        for image, weights in data.iterate_weighted_images()
        if weights is not None and image.any()
    ]
    return _compute_global_median(lams, communicator, compute_absolute_lam(bank, None))


class AbsoluteLossLearner(WorkingSetLearner):
    """Minimises `sum(w |b - D u|) / scale + regularizer(u)`.

    Before each iteration, `AbsoluteLoss.compute_next_residual` moves the *inner targets*, which the base class
    then fits under the squared loss with a weight of `1 / step`.
    """

    def __init__(self, problem: LearningProblem, data: TrainingSet, bank: Bank) -> None:
        steps = [estimate_step(image, weights) for image, weights in data.iterate_weighted_images() if image.any()]
        self._residual_limit = _STEP_FRACTION * _compute_global_median(steps, problem.communicator, 1.0)
        self._step = self._residual_limit * problem.scale
        self._images = data.images
        self._losses = [AbsoluteLoss(weights) for _, weights in data.iterate_weighted_images()]
        self._inner_targets = [np.zeros_like(image) for image in data.images]
        inner_data = replace(
            data,
            images=self._inner_targets,
            weights=[np.broadcast_to(data.dtype.type(1 / self._step), image.shape) for image in data.images],
            max_weight=1 / self._step,
            normalization=data.normalization._replace(default_lam=problem.lam * problem.scale / 2),
        )
        super().__init__(problem, inner_data, bank)

    def _get_inner_residuals(self) -> list[Array]:
        return [self._step * residual for residual in self._working_set.get_residuals()]

    def _update_inner_targets(self) -> None:
        for index, inner_residual in enumerate(self._get_inner_residuals()):
            synthesis = self._inner_targets[index] - inner_residual
            residual = self._images[index] - synthesis
            next_residual = self._losses[index].compute_next_residual(residual, inner_residual, self._residual_limit)
            self._inner_targets[index] = synthesis + next_residual
        self._working_set.set_target(self._inner_targets)

    def _sum_statistics(self) -> LocalSums:
        """The inner objective, with the absolute loss instead of its data term."""
        self._working_set.measure_residual()
        difference = 0.0
        for index, inner_residual in enumerate(self._get_inner_residuals()):
            residual = self._images[index] - self._inner_targets[index] + inner_residual
            difference += float(self._losses[index].compute_terms(residual).sum(dtype=float)) / self._problem.scale
            difference -= self._problem.backend.compute_inner_product(inner_residual, inner_residual) / (2 * self._step)
        sums = super()._sum_statistics()
        return sums._replace(objective=sums.objective + difference)

    def run_iteration(self) -> float:
        self._update_inner_targets()
        return super().run_iteration()

    def refine_codes(self) -> None:
        for _ in range(_REFINEMENT_ITERATIONS):
            self._update_inner_targets()
            super().refine_codes()

    def get_state(self) -> State:
        return {**super().get_state(), "targets": np.concatenate([target.ravel() for target in self._inner_targets])}

    def load_state(self, state: State) -> None:
        self._inner_targets[:] = self._split_images(state["targets"])  # the list is the base class's images too
        self._working_set.set_target(self._inner_targets)
        super().load_state(state)
