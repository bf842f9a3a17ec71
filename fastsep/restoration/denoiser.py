"""The weights of the unrolled denoiser."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.convolution.microkernel import GROUP_SIZE
from fastsep.backends.cpu.denoiser.shrinkage import PARAMETER_COUNT
from fastsep.backends.cpu.denoiser.unrolled import TAP_COUNT, PackedStage
from fastsep.banks.stored import SHIPPED_DIRECTORY, Stored, freeze_array, select_by_prefix
from fastsep.io.archives import read_archive
from fastsep.restoration.stages import FEATURE_COUNT, Refinement, Stage

_ARRAY_NAMES = ("analysis", "table", "synthesis", "pull")  # of the fields of `Stage` in files and pickles
_LOCAL_MODEL_PREFIX = "local_model."
_REFINEMENT_PREFIXES = ("grey_refinement.", "colour_refinement.")


def _freeze_stages(stages: Sequence[Stage]) -> tuple[Stage, ...]:
    return tuple(Stage(*(freeze_array(np.asarray(field, np.float32), "stages") for field in stage)) for stage in stages)


def _check_shapes(stages: Sequence[Stage]) -> None:
    """All `stages` must have the filter count of the first."""
    group_count = max(stages[0].table.size // PARAMETER_COUNT, 1)
    factor_shape = (2, GROUP_SIZE * group_count, TAP_COUNT)
    expected_shapes = (factor_shape, (group_count, PARAMETER_COUNT), factor_shape, ())
    for stage in stages:
        if (shapes := tuple(field.shape for field in stage)) != expected_shapes:
            raise ValueError(f"a stage of the denoiser has arrays of shapes {shapes}, not {expected_shapes}")


def _freeze_refinement(refinement: Refinement) -> Refinement:
    stages = _freeze_stages(refinement.stages)
    if not stages:
        raise ValueError("a refinement of the denoiser needs at least one stage")
    _check_shapes(stages)
    weights = freeze_array(np.asarray(refinement.feature_weights, np.float32), "feature_weights")
    if weights.shape != (expected_shape := (len(stages) + 1, FEATURE_COUNT)):
        raise ValueError(f"feature_weights of the denoiser has shape {weights.shape}, not {expected_shape}")
    return Refinement(stages, weights)


def _pack_stages(stages: Sequence[Stage]) -> tuple[PackedStage, ...]:
    return tuple(stage.pack_parameters() for stage in stages)


def _stack_stages(stages: Sequence[Stage]) -> dict[str, Array]:
    return dict(zip(_ARRAY_NAMES, map(np.stack, zip(*stages, strict=True)), strict=True))


def _unstack_stages(arrays: Mapping[str, Array]) -> tuple[Stage, ...]:
    return tuple(Stage(*fields) for fields in zip(*(arrays[name] for name in _ARRAY_NAMES), strict=True))


class Denoiser(Stored):
    """The weights that `train_denoiser` returns and ``denoise(model=...)`` takes.

    The `grey` stages denoise the luminance. The `colour` stages, of which there may be none, denoise
    each chrominance, starting from the context of the last grey stage. `refinements` holds the stages
    that follow the second scale and the non-local step: those of the luminance and, if there are colour stages,
    those of the chrominances. A model without them ends with a Wiener step. A `local_model`, if there is
    one, replaces this model wherever the refinement does not run: in iterative methods and on very small images.
    """

    kind = "denoiser"
    grey: tuple[Stage, ...]
    colour: tuple[Stage, ...]
    refinements: tuple[Refinement, ...]
    local_model: Denoiser | None
    packed_grey: tuple[PackedStage, ...]
    packed_colour: tuple[PackedStage, ...]
    packed_refinements: tuple[tuple[PackedStage, ...], ...]

    def __init__(
        self,
        grey: Sequence[Stage],
        colour: Sequence[Stage] = (),
        refinements: Sequence[Refinement] = (),
        local_model: Denoiser | None = None,
    ) -> None:
        grey = _freeze_stages(grey)
        colour = _freeze_stages(colour)
        if not grey:
            raise ValueError("a denoiser needs at least one grey stage")
        _check_shapes([*grey, *colour])
        if len(refinements) not in (0, expected_count := 2 if colour else 1):
            raise ValueError(f"the denoiser has {len(refinements)} refinements, not 0 or {expected_count}")
        refinements = tuple(map(_freeze_refinement, refinements))
        self._set_attributes(
            grey=grey,
            colour=colour,
            refinements=refinements,
            local_model=local_model,
            packed_grey=_pack_stages(grey),
            packed_colour=_pack_stages(colour),
            packed_refinements=tuple(_pack_stages(refinement.stages) for refinement in refinements),
        )

    def to_arrays(self) -> dict[str, Any]:
        arrays = {"n_grey": np.array(len(self.grey)), **_stack_stages([*self.grey, *self.colour])}
        for prefix, refinement in zip(_REFINEMENT_PREFIXES, self.refinements, strict=False):
            fields = {"feature_weights": refinement.feature_weights, **_stack_stages(refinement.stages)}
            arrays |= {prefix + name: array for name, array in fields.items()}
        if self.local_model is not None:
            arrays |= {_LOCAL_MODEL_PREFIX + name: array for name, array in self.local_model.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Denoiser:
        stages = _unstack_stages(arrays)
        grey_count = int(arrays["n_grey"])
        refinements = [
            Refinement(_unstack_stages(fields), fields["feature_weights"])
            for prefix in _REFINEMENT_PREFIXES
            if (fields := select_by_prefix(arrays, prefix))
        ]
        local_arrays = select_by_prefix(arrays, _LOCAL_MODEL_PREFIX)
        local_model = cls.from_arrays(local_arrays) if local_arrays else None
        return cls(stages[:grey_count], stages[grey_count:], refinements, local_model)

    def __repr__(self) -> str:
        suffix = ", with refinement" if self.refinements else ""
        return f"Denoiser({len(self.grey)} grey and {len(self.colour)} colour stages{suffix})"


@cache
def _load_shipped_model() -> Denoiser:
    return Denoiser.from_arrays(read_archive(SHIPPED_DIRECTORY / "denoiser.npz")[1])


def check_model(model: Denoiser | None) -> Denoiser:
    """The given model, or the shipped one."""
    if model is not None and not isinstance(model, Denoiser):
        raise TypeError(f"model must be a Denoiser, from train_denoiser or load, not {type(model).__name__}")
    return model or _load_shipped_model()
