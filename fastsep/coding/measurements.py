"""An image that is known through a linear operator: its checks, its smooth part and its noise level."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator, aslinearoperator, cg

from fastsep import _checks
from fastsep._axes import AxisLayout
from fastsep._types import Array, Shape
from fastsep.backends.protocol import Backend

_MAX_ADJOINT_ERROR = 1e-3  # of the dot test, relative to the typical size of its products
_LOWPASS_TOLERANCE = 1e-4  # relative, of the conjugate gradients
_MAX_LOWPASS_ITERATIONS = 100
_NOISE_SMOOTHING = 0.3  # the Tikhonov weight of the fit whose residual measures the noise


def check_operator(operator: Any, shape: Shape, measurement_count: int) -> LinearOperator:
    """The argument `operator`, from images of this `shape` to the measurements."""
    try:
        linear_operator = aslinearoperator(operator)
    except TypeError, ValueError:
        raise TypeError(
            f"operator must be a SciPy or PyLops linear operator or a matrix, not {type(operator).__name__}"
        ) from None
    expected_shape = measurement_count, math.prod(shape)
    if tuple(linear_operator.shape) != expected_shape:
        raise ValueError(
            f"operator has shape {tuple(map(int, linear_operator.shape))}, but {measurement_count} measurements "
            f"of an image of shape {shape} need one of shape {expected_shape}"
        )
    if linear_operator.dtype.kind == "c":
        raise TypeError(f"operator must be real, not {linear_operator.dtype}; stack its real and imaginary parts")
    return linear_operator


def solve_positive_system(
    apply_matrix: Callable[[Array], Array],
    right_side: Array,
    rtol: float,
    max_iter: int,
    apply_preconditioner: Callable[[Array], Array] | None = None,
) -> Array:
    """By conjugate gradients from zero. The functions take and return arrays in the shape of `right_side`."""

    def flatten_function(function: Callable[[Array], Array]) -> LinearOperator:
        def apply_flat(vector: Array) -> Array:
            return function(vector.reshape(right_side.shape)).ravel()

        return LinearOperator((right_side.size,) * 2, apply_flat, dtype=right_side.dtype)

    preconditioner = None if apply_preconditioner is None else flatten_function(apply_preconditioner)
    solution = cg(flatten_function(apply_matrix), right_side.ravel(), rtol=rtol, maxiter=max_iter, M=preconditioner)[0]
    return solution.reshape(right_side.shape)


class WeightedOperator(NamedTuple):
    """`diag(row_factors) A`, from the stack of an image to flat measurements, both in the dtype of `row_factors`."""

    operator: LinearOperator
    row_factors: Array
    axes: AxisLayout

    def apply_forward(self, stack: Array) -> Array:
        image = self.axes.from_stack(stack.reshape(self.axes.stack_shape))
        # The operator gets a copy, which it may overwrite or return.
        result = self.operator.matvec(np.array(image, self.row_factors.dtype, order="C").ravel())
        return (self.row_factors * result).astype(self.row_factors.dtype, copy=False)

    def apply_adjoint(self, measurements: Array) -> Array:
        image = self.operator.rmatvec(self.row_factors * measurements).reshape(self.axes.shape)
        return np.array(self.axes.to_stack(image), self.row_factors.dtype, order="C")

    def compute_gain(self, stack: Array) -> float:
        """`|A x| / |x|`."""
        norm = _compute_norm(stack)
        return _compute_norm(self.apply_forward(stack)) / norm if norm else 0.0

    def check_adjoint(self, rng: np.random.Generator) -> None:
        """The duality gap is a bound only if `rmatvec` is the adjoint of `matvec`."""
        stack = rng.standard_normal(self.axes.stack_shape).astype(self.row_factors.dtype)
        measurements = rng.standard_normal(len(self.row_factors)).astype(self.row_factors.dtype)
        try:
            adjoint = self.apply_adjoint(measurements)
        except NotImplementedError:
            raise TypeError("operator has no rmatvec; its adjoint is needed") from None
        forward = self.apply_forward(stack)
        _checks.check_finite(np.append(forward, adjoint), "the output of operator")
        left = float(np.vdot(forward.astype(float), measurements))
        right = float(np.vdot(stack, adjoint.astype(float)))
        if abs(left - right) > _MAX_ADJOINT_ERROR * _compute_norm(forward):
            raise ValueError(
                f"operator's rmatvec is not the adjoint of its matvec: for random x and y, <A x, y> is {left:.6g} "
                f"and <x, A^T y> is {right:.6g}"
            )


def _compute_norm(array: Array) -> float:
    return float(np.linalg.norm(array.astype(float).ravel()))


def weigh_measurements(measurements: Array, weights: ArrayLike | None) -> tuple[Array, Array]:
    """The flat measurements and the roots of their weights, in float64; both are zero where one is unknown."""
    root_weights = np.ones(measurements.shape)
    if weights is not None:
        weights = _checks.as_non_negative_array(weights, "weights")
        root_weights *= np.sqrt(_checks.check_broadcastable(weights, measurements.shape, "weights"), dtype=float)
    root_weights[np.isnan(measurements)] = 0
    values = np.where(root_weights > 0, measurements, 0).astype(float)
    if not _checks.is_finite(values):
        raise ValueError("image holds infinity; mark unknown measurements with NaN")
    if not root_weights.any():
        raise ValueError("no measurement is known: all are NaN or masked, or their weights are zero")
    return values.ravel(), root_weights.ravel()


def _apply_laplacian(stack: Array) -> Array:
    """The gradient of `|grad x|^2 / 2` with reflecting edges."""
    result = np.zeros_like(stack)
    for axis in range(1, stack.ndim):
        differences = np.moveaxis(np.diff(stack, axis=axis), axis, 0)
        lines = np.moveaxis(result, axis, 0)
        lines[:-1] -= differences
        lines[1:] += differences
    return result


class TikhonovFit:
    """Minimises `|A x - y|^2 + gain^2 * smoothing_weight * |grad x|^2`.

    `gain` is that of `A` near the cut-off frequency, so the cut-off is where it is without an operator.
    """

    def __init__(self, operator: WeightedOperator, smoothing_weight: float, backend: Backend) -> None:
        self._operator = operator
        self._smoothing_weight = smoothing_weight
        self._backend = backend
        noise = np.random.default_rng(0).standard_normal(operator.axes.stack_shape).astype(operator.row_factors.dtype)
        smooth_noise = self._apply_lowpass(self._apply_lowpass(noise))
        self.gain = operator.compute_gain(smooth_noise - self._apply_lowpass(smooth_noise))

    def _apply_lowpass(self, stack: Array) -> Array:
        return self._backend.compute_lowpass(stack, self._smoothing_weight, None)

    def _apply_normal_matrix(self, stack: Array) -> Array:
        data_part = self._operator.apply_adjoint(self._operator.apply_forward(stack))
        return data_part + self.gain**2 * self._smoothing_weight * _apply_laplacian(stack)

    def fit_image(self, measurements: Array) -> Array:
        """The best constant is fitted first, so that the tolerance does not depend on an offset."""
        operator = self._operator
        ones = np.ones(operator.axes.stack_shape, measurements.dtype)
        response = operator.apply_forward(ones).astype(float)
        has_response = _compute_norm(response) > _LOWPASS_TOLERANCE * self.gain * _compute_norm(ones)
        offset = float(response @ measurements / (response @ response)) if has_response else 0.0
        right_side = operator.apply_adjoint((measurements - offset * response).astype(measurements.dtype))
        return offset + solve_positive_system(
            self._apply_normal_matrix, right_side, _LOWPASS_TOLERANCE, _MAX_LOWPASS_ITERATIONS, self._apply_lowpass
        )


def estimate_noise_level(operator: WeightedOperator, measurements: Array, backend: Backend) -> float:
    """An upper estimate of the noise's standard deviation: what a close, smooth fit leaves of the measurements,
    over what it leaves of white noise. Medians keep the image's edges out of it.
    """
    fit = TikhonovFit(operator, _NOISE_SMOOTHING, backend)
    is_known = operator.row_factors > 0
    noise = is_known * np.random.default_rng(1).standard_normal(len(measurements)).astype(measurements.dtype)
    data_level, noise_level = (
        float(np.median(np.abs(values - operator.apply_forward(fit.fit_image(values)))[is_known]))
        for values in (measurements, noise)
    )
    return data_level / noise_level if noise_level else 0.0
