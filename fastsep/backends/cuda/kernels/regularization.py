"""The regularizer as kernels see it. The methods of the penalty's own record are compiled into them."""

from typing import Any, NamedTuple

from fastsep.backends.common.penalty_methods import apply_prox, compute_value
from fastsep.backends.cuda.compilation import device_function, register_host_function, register_method_call
from fastsep.backends.cuda.kernels.intrinsics import ZERO
from fastsep.penalties import base

register_host_function(base.soft_threshold)
register_method_call(apply_prox)
register_method_call(compute_value)


class L1Weights(NamedTuple):
    """A `(K, image_count, depth, height, width)` array whose broadcast axes have the stride zero."""

    values: Any
    filter_stride: int
    image_stride: int
    plane_stride: int
    row_stride: int
    column_stride: int


class Regularization(NamedTuple):
    penalty: base.PenaltyParameters
    lam: Any
    l1_weights: L1Weights


@device_function
def get_magnitude(value: Any, is_positive: bool) -> Any:
    return max(value, ZERO) if is_positive else abs(value)


@device_function
def shrink_code(penalty: base.PenaltyParameters, is_positive: bool, value: Any, lam: Any, step: Any) -> Any:
    """The proximal operator of the penalty and the sign constraint."""
    magnitude = apply_prox(penalty, get_magnitude(value, is_positive), lam, step)
    return magnitude if value >= ZERO else -magnitude


@device_function
def load_l1_weight(weights: L1Weights, filter_index: int, image: int, plane: int, row: int, column: int) -> Any:
    offset = filter_index * weights.filter_stride + image * weights.image_stride + plane * weights.plane_stride
    return weights.values[offset + row * weights.row_stride + column * weights.column_stride]


@device_function
def weigh_correlation(magnitude: Any, l1_weight: Any, lam: Any) -> Any:
    """Rescale a correlation so that `lam` is its threshold, as `IMAGE_STATISTICS` defines the peak."""
    return magnitude / l1_weight if l1_weight > ZERO else lam + magnitude
