"""A `Regularizer` as the argument of a kernel."""

import numpy as np

from fastsep.backends.common.penalty_methods import get_kernel_parameters
from fastsep.backends.cuda.kernels.regularization import L1Weights, Regularization
from fastsep.backends.cuda.runtime import Runtime
from fastsep.penalties.regularizer import Regularizer


def pack_regularizer(runtime: Runtime, regularizer: Regularizer, dtype: np.dtype) -> Regularization:
    xp = runtime.array_namespace
    if regularizer.l1_weights is None:
        l1_weights = L1Weights(xp.empty(0, dtype), 0, 0, 0, 0, 0)
    else:
        values = xp.ascontiguousarray(regularizer.l1_weights, dtype)
        values = values.reshape(*values.shape[:2], *(1,) * (5 - values.ndim), *values.shape[2:])
        axes = zip(values.shape, values.strides, strict=True)
        l1_weights = L1Weights(values, *(stride // dtype.itemsize if length > 1 else 0 for length, stride in axes))
    return Regularization(get_kernel_parameters(regularizer.penalty, dtype), dtype.type(regularizer.lam), l1_weights)
