"""The problem that a solver is given."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastsep._axes import ImageAxes
from fastsep._types import Array, Shape
from fastsep.backends.protocol import Backend, ConvolutionOperator, SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.singleton_axes import find_singleton_axes, remove_filter_axes
from fastsep.coding.target import Target, is_safe_in_float32
from fastsep.losses import SquaredLoss
from fastsep.penalties.regularizer import Regularizer


@dataclass(frozen=True, eq=False)
class CodingProblem:
    """For each image ``b`` of a stack, minimise ``loss(b - sum_k d_k * u_k) + regularizer(u)`` over the maps ``u``.

    With the l1 penalty, this is equation 2.1 of Quesada's thesis; with a `MixedBank` and the garrote, 2.14.
    For a bank with channels, each image and its weights are `(C, *spatial_shape)`.
    """

    images: Array
    bank: Bank
    boundary: str
    loss: SquaredLoss
    regularizer: Regularizer
    backend: Backend

    @property
    def operator(self) -> ConvolutionOperator:
        return self.bank.get_operator(self.images.dtype, self.backend)

    @property
    def spatial_shape(self) -> Shape:
        return self.images.shape[-self.bank.ndim :]

    @property
    def group_count(self) -> int:
        """The number of independent problems, each of which is a run of consecutive images."""
        group_norm = self.regularizer.group_norm
        return len(self.images) // (1 if group_norm is None else group_norm.size)

    def select_image(self, image_index: int) -> CodingProblem:
        """The problem of a stack of one image."""
        selection = slice(image_index, image_index + 1)
        loss = self.loss.select_image(selection)
        return replace(
            self, images=self.images[selection], loss=loss, regularizer=self.regularizer.select_image(image_index)
        )

    def remove_singleton_axes(self) -> CodingProblem:
        """The same problem without its spatial axes of length one. The positions of the codes do not change."""
        axes = find_singleton_axes((len(self.images), *self.spatial_shape))
        regularizer = self.regularizer
        if not axes or regularizer.proximal_terms:  # a user's penalty gets maps of the image's shape
            return self
        if regularizer.l1_weights is not None:
            regularizer = replace(regularizer, l1_weights=regularizer.l1_weights.squeeze(axes))
        return replace(
            self,
            images=self.images.squeeze(axes),
            bank=remove_filter_axes(self.bank, axes, self.boundary),
            loss=self.loss if self.loss.weights is None else SquaredLoss(self.loss.weights.squeeze(axes)),
            regularizer=regularizer,
        )

    def split_codes(self, codes: SparseCodes) -> list[SparseCodes]:
        """The codes of each image."""
        xp = self.backend.array_namespace
        image_indices, positions = xp.divmod(codes.positions, math.prod(self.spatial_shape))
        order = xp.argsort(image_indices)
        boundaries = xp.searchsorted(image_indices[order], xp.arange(1, len(self.images))).tolist()
        return [
            SparseCodes(codes.filters[part], positions[part], codes.values[part])
            for part in xp.split(order, boundaries)
        ]


def create_problem(
    target: Target, axes: ImageAxes, bank: Bank, boundary: str, regularizer: Regularizer, backend: Backend
) -> CodingProblem:
    """In the target's precision, or in float64 if the filters or the thresholds are too large or small for float32."""
    images = axes.group_channels(target.high)
    weights = None if target.weights is None else axes.group_channels(target.weights)
    magnitudes = *bank.norm_range, *regularizer.get_magnitudes()
    if images.dtype == np.float32 and not all(map(is_safe_in_float32, magnitudes)):
        images = images.astype(np.float64)
        weights = None if weights is None else weights.astype(np.float64)
    return CodingProblem(images, bank, boundary, SquaredLoss(weights), regularizer, backend)
