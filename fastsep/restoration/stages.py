"""The parameters of a stage of the unrolled denoiser, and its fixed filters.

A stage maps the estimate `m` of the high-pass image `b`, and a context `c`, to::

    m - synthesize(shrink(analyze(m), c)) + data_weight * (b - m),    blur(c + energy)

`backends.cpu.denoiser.shrinkage` defines the shrinkage and the energy. Values are in units of sigma.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.convolution.packing import pack_for_synthesis
from fastsep.backends.cpu.denoiser.unrolled import TAP_COUNT, PackedStage, pack_stage
from fastsep.banks.separable import SeparableBank

FEATURE_COUNT = 3  # of `network.Pilot.features`


def create_gaussian(deviation: float, tap_count: int) -> Array:
    taps = np.exp(-0.5 * ((np.arange(tap_count) - tap_count // 2) / deviation) ** 2)
    return taps / taps.sum()


def create_gaussian_bank(deviation: float, tap_count: int) -> SeparableBank:
    return SeparableBank(*[[create_gaussian(deviation, tap_count)]] * 2)


_LOWPASS = create_gaussian_bank(5, 31)
CONTEXT_BLUR_TAPS = create_gaussian(2, TAP_COUNT)
_CONTEXT_BLUR = SeparableBank([CONTEXT_BLUR_TAPS], [CONTEXT_BLUR_TAPS])


def compute_smooth_part(images: Array) -> Array:
    """The part of an image, or of each in a stack, that bypasses the stages."""
    maps = np.ascontiguousarray(images).reshape(1, -1, *images.shape[-2:])
    return _LOWPASS.get_operator(images.dtype).synthesize_maps(maps, "reflect").reshape(images.shape)


class Stage(NamedTuple):
    """The parameters of a stage, or the gradient of a loss with respect to them."""

    analysis: Array  # (2, K, TAP_COUNT): vertical and horizontal factors
    table: Array  # (K / GROUP_SIZE, PARAMETER_COUNT), of the shrinkage
    synthesis: Array  # like `analysis`
    data_weight: Array  # a scalar

    def pack_parameters(self) -> PackedStage:
        context_blur = pack_for_synthesis(_CONTEXT_BLUR.get_structure(), self.table.dtype)
        return pack_stage(self.analysis, self.table, self.synthesis, float(self.data_weight), context_blur)


class Refinement(NamedTuple):
    """The stages that follow the pilot estimate, and the weights with which its features enter their estimate."""

    stages: tuple[Stage, ...]
    feature_weights: Array  # (len(stages) + 1, FEATURE_COUNT): before the first stage, and after each
