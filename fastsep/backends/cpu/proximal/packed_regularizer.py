"""A `Regularizer` as the kernels read it."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline
from fastsep.backends.common.penalty_methods import get_kernel_parameters
from fastsep.backends.common.shapes import as_volume
from fastsep.backends.cpu.runtime.buffers import CACHE_LINE
from fastsep.backends.cpu.runtime.simd import make_zeros
from fastsep.backends.cpu.runtime.simd_memory import load_scalar, load_vector
from fastsep.penalties.base import PenaltyParameters
from fastsep.penalties.regularizer import Regularizer


class _WeightStrides(NamedTuple):
    """Zero along an axis that is broadcast."""

    filter: int = 0
    image: int = 0
    z: int = 0
    y: int = 0
    x: int = 0


class PackedRegularizer(NamedTuple):
    lam: float
    penalty: PenaltyParameters  # its type is part of a kernel's signature, so each penalty is compiled and cached apart
    positive: bool
    l1_weights: Array  # flat, and empty if all are one
    strides: _WeightStrides
    ridge: float | None  # None removes its arithmetic from the proximal step


_packed_regularizers: WeakKeyDictionary[Regularizer, dict[np.dtype, PackedRegularizer]] = WeakKeyDictionary()


def pack_regularizer(regularizer: Regularizer, dtype: np.dtype) -> PackedRegularizer:
    """The packed form is kept as long as `regularizer` lives, since each proximal step asks for it."""
    by_dtype = _packed_regularizers.setdefault(regularizer, {})
    if dtype not in by_dtype:
        by_dtype[dtype] = _create_packed_regularizer(regularizer, dtype)
    return by_dtype[dtype]


def _create_packed_regularizer(regularizer: Regularizer, dtype: np.dtype) -> PackedRegularizer:
    weights = regularizer.l1_weights
    flat_weights = np.empty(0, dtype)
    strides = _WeightStrides()
    if weights is not None:
        flat_weights = np.ones(weights.size + CACHE_LINE, dtype)  # a row's last register overhangs
        volume = flat_weights[: weights.size].reshape(*weights.shape[:2], *as_volume(weights.shape[2:]))
        volume[...] = weights.reshape(volume.shape)
        axes = zip(volume.strides, volume.shape, strict=True)
        strides = _WeightStrides(*(stride // dtype.itemsize if length > 1 else 0 for stride, length in axes))
    penalty = get_kernel_parameters(regularizer.penalty, dtype)
    ridge = regularizer.ridge or None
    return PackedRegularizer(float(regularizer.lam), penalty, regularizer.positive, flat_weights, strides, ridge)


@compile_inline
def _get_weight_offset(strides: _WeightStrides, filter_index: int, image_index: int, z: int, y: int, x: int) -> int:
    return filter_index * strides.filter + image_index * strides.image + z * strides.z + y * strides.y + x * strides.x


@compile_inline
def get_l1_weight(regularizer: PackedRegularizer, filter_index: int, image_index: int, z: int, y: int, x: int) -> Any:
    if len(regularizer.l1_weights) == 0:
        return regularizer.l1_weights.dtype.type(1)
    return load_scalar(
        regularizer.l1_weights, _get_weight_offset(regularizer.strides, filter_index, image_index, z, y, x)
    )


@compile_inline
def load_l1_weights(regularizer: PackedRegularizer, filter_index: int, image_index: int, z: int, y: int, x: int) -> Any:
    """The weights of a register of codes, from `x` on. `l1_weights` must not be empty."""
    offset = _get_weight_offset(regularizer.strides, filter_index, image_index, z, y, x)
    if regularizer.strides.x:
        return load_vector(regularizer.l1_weights, offset)
    return make_zeros(regularizer.l1_weights, 1) + load_scalar(regularizer.l1_weights, offset)
