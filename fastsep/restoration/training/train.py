"""Training the unrolled denoiser on clean images: first the stages of the pilot estimate, then its refinement."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._axes import ChannelAxis
from fastsep._monitor import Callback, Monitor
from fastsep._types import Array, PathLike, Seed
from fastsep.backends.common.workers import limit_workers
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.restoration.denoiser import Denoiser
from fastsep.restoration.network import RESIDUAL_FRACTION, Pilot, compute_local_estimate, compute_pilot
from fastsep.restoration.stages import FEATURE_COUNT, Refinement, Stage
from fastsep.restoration.training.gradients import backpropagate_loss
from fastsep.restoration.training.initialization import create_initial_stage
from fastsep.restoration.training.optimizer import Optimizer
from fastsep.restoration.training.sampling import CropSampler, TrainingImage, compute_scaled_copies, read_training_image

_GREY_STAGE_COUNT = 5
_COLOR_STAGE_COUNT = 2
_REFINEMENT_STAGE_COUNTS = (2, 1)  # grey and colour
_INITIAL_LEARNING_RATE = 0.008  # of stages that start from `create_initial_stage`
_WARM_UP_STEPS = 100
_INITIAL_NONLOCAL_WEIGHT = 0.9


class TrainingOptions(NamedTuple):
    step_count: int
    fine_tuning_rate: float = 0.004  # the peak learning rate of stages that start from trained ones
    low_noise_fraction: float = 0.1  # as in `CropSampler`


class Phase(NamedTuple):
    """The training of one sequence of stages, while the earlier ones are fixed."""

    is_color: bool
    is_refinement: bool
    step_fraction: float  # of `TrainingOptions.step_count`
    steps_per_window: int

    def count_steps(self, options: TrainingOptions) -> int:
        return math.ceil(self.step_fraction * options.step_count)


PHASES = (
    Phase(is_color=False, is_refinement=False, step_fraction=1, steps_per_window=1),
    Phase(is_color=True, is_refinement=False, step_fraction=0.2, steps_per_window=6),
    Phase(is_color=False, is_refinement=True, step_fraction=1, steps_per_window=6),
    Phase(is_color=True, is_refinement=True, step_fraction=0.2, steps_per_window=12),
)


def create_initial_refinement(stages: Sequence[Stage]) -> Refinement:
    """A refinement whose `stages` start from the pilot estimate, corrected by the non-local step."""
    feature_weights = np.zeros((len(stages) + 1, FEATURE_COUNT), np.float32)
    feature_weights[0] = _INITIAL_NONLOCAL_WEIGHT * np.array([RESIDUAL_FRACTION, 0, -1])
    return Refinement(tuple(stages), feature_weights)


def _compute_first_inputs(grey_model: Denoiser | None, highpass: Array, smooth: Array) -> Pilot:
    """The input of the first grey stage, or that of the first colour stage, which reads the context of `grey_model`."""
    context = np.zeros((GROUP_SIZE, *highpass[:, 0].shape), highpass.dtype)
    if grey_model is not None:
        (context,) = compute_local_estimate(grey_model, highpass[:, :1]).contexts
    return Pilot(highpass, [context] * highpass.shape[1], np.zeros((0, *highpass.shape), highpass.dtype))


def _get_initial_parameters(phase: Phase, trained: Sequence[Refinement], init: Denoiser | None) -> Refinement:
    """The part of `init` that the phase trains, or a substitute. `trained` holds the results of the earlier phases."""
    index = int(phase.is_color)
    if phase.is_refinement and init is not None and index < len(init.refinements):
        return init.refinements[index]
    if phase.is_refinement:
        return create_initial_refinement(trained[index].stages[-_REFINEMENT_STAGE_COUNTS[index] :])
    if init is None:
        stages = (create_initial_stage(),) * (_GREY_STAGE_COUNT, _COLOR_STAGE_COUNT)[index]
    else:
        stages = (init.grey, init.colour or init.grey[:_COLOR_STAGE_COUNT])[index]
    return Refinement(stages, np.zeros((len(stages) + 1, 0), np.float32))


def assemble_model(trained: Sequence[Refinement]) -> Denoiser:
    """The model of the phases so far. It has refinements only once all of them are trained."""
    pilots = [parameters.stages for parameters in trained if not parameters.feature_weights.size]
    refinements = trained[len(pilots) :]
    return Denoiser(
        pilots[0], pilots[1] if len(pilots) > 1 else (), refinements if len(refinements) == len(pilots) else ()
    )


class PhaseTrainer:
    """Optimises a copy of the initial parameters, at a learning rate that falls linearly to zero."""

    def __init__(
        self,
        phase: Phase,
        options: TrainingOptions,
        images: Sequence[TrainingImage],
        rng: np.random.Generator,
        trained: Sequence[Refinement],
        init: Denoiser | None,
    ) -> None:
        stages, feature_weights = _get_initial_parameters(phase, trained, init)
        self.parameters = Refinement(tuple(Stage(*map(np.array, stage)) for stage in stages), feature_weights.copy())
        self.step_count = phase.count_steps(options)
        model = assemble_model(trained) if trained else None
        compute_inputs = partial(_compute_first_inputs, model)
        if model is not None and phase.is_refinement:
            compute_inputs = partial(compute_pilot, model)
        self._sampler = CropSampler(
            images, rng, compute_inputs, phase.steps_per_window, phase.is_color, options.low_noise_fraction
        )
        self._optimizer = Optimizer(self.parameters)
        self._peak_rate = (
            _INITIAL_LEARNING_RATE if init is None and not phase.is_refinement else options.fine_tuning_rate
        )

    def run_step(self, step: int) -> float:
        """The loss before the update. `step` counts from 1."""
        loss, gradients = backpropagate_loss(self.parameters, self._sampler.sample_batch())
        learning_rate = self._peak_rate * min(1, step / _WARM_UP_STEPS) * (1 - step / (self.step_count + 1))
        self._optimizer.update_parameters(gradients, learning_rate)
        return loss


def _compute_default_sigma(stacks: Sequence[Array]) -> float:
    """A tenth of the largest range of luminance, in the units of a channel."""
    value_range = max(float(np.nanmax(stack[0]) - np.nanmin(stack[0])) / len(stack) ** 0.5 for stack in stacks)
    if value_range == 0:
        raise ValueError("images are all constant, so there is nothing to train on")
    return 0.1 * value_range


def load_training_images(
    images: Iterable[ArrayLike | PathLike], sigma: float | None, channel_axis: ChannelAxis
) -> list[TrainingImage]:
    stacks = [
        stack
        for index, image in enumerate(images)
        for stack in read_training_image(image, f"images[{index}]", channel_axis)
    ]
    if not stacks:
        raise ValueError("images is empty")
    sigma = sigma or _compute_default_sigma(stacks)
    return [copy for stack in stacks for copy in compute_scaled_copies(stack, sigma)]


def run_training(
    images: Sequence[TrainingImage],
    options: TrainingOptions,
    init: Denoiser | None,
    rng: Seed,
    progress: bool = False,
    callback: Callback | None = None,
) -> Denoiser:
    has_color = any(len(image.values) > 1 for image in images)
    phases = [phase for phase in PHASES if has_color or not phase.is_color]
    generators = np.random.default_rng(rng).spawn(len(phases))
    trained: list[Refinement] = []
    with Monitor(
        "train", "loss", 0, sum(phase.count_steps(options) for phase in phases), progress, callback
    ) as monitor:
        for phase, generator in zip(phases, generators, strict=True):
            trainer = PhaseTrainer(phase, options, images, generator, trained, init)
            trained.append(trainer.parameters)
            for step in range(1, trainer.step_count + 1):
                if monitor.should_stop(len(monitor.steps) + 1, trainer.run_step(step), np.inf):
                    return assemble_model(trained)
    return assemble_model(trained)


def train_denoiser(
    images: Iterable[ArrayLike | PathLike],
    sigma: float | None = None,
    *,
    steps: int = 44000,
    init: Denoiser | None = None,
    rng: Seed = 0,
    channel_axis: ChannelAxis = None,
    workers: int | None = None,
    progress: bool = False,
    callback: Callback | None = None,
) -> Denoiser:
    """Train the default denoiser's model on your own kind of image.

    Parameters
    ----------
    images : iterable of arrays or paths
        Clean images, grey or with three channels, all in the same units. Colour stages are
        trained if any has colour. NaN and masked pixels are left out of the loss.
    sigma : float, optional
        The median of the noise levels to train for, which mostly lie within a factor of three of
        it. By default a tenth of the images' range.
    steps : int
        Steps for the grey stages, and again for their refinement; those for colour take a fifth as many.
    init : Denoiser, optional
        A model to fine-tune, which needs far fewer `steps`. The result has its numbers of stages and filters.
    rng : int, Generator or None
        The seed of the crops and the noise.
    channel_axis, workers, progress, callback : optional
        As in `learn`.
    """
    steps = _checks.check_integer(steps, "steps")
    sigma = None if sigma is None else _checks.check_number(sigma, "sigma")
    if init is not None and not isinstance(init, Denoiser):
        raise TypeError(f"init must be a Denoiser, from train_denoiser or load, not {type(init).__name__}")
    with limit_workers(workers):
        copies = load_training_images(images, sigma, channel_axis)
        return run_training(copies, TrainingOptions(steps), init, rng, progress, callback)
