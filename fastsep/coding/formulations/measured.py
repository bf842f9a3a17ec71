"""`operator=`. The operator is divided by its gain on the atoms, which puts the measurements in the image's units."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.protocol import Backend, SparseCodes
from fastsep.coding.formulations.base import EncodeArguments, Lams, OuterLoopFormulation
from fastsep.coding.measurements import (
    TikhonovFit,
    WeightedOperator,
    check_operator,
    estimate_noise_level,
    weigh_measurements,
)
from fastsep.coding.outliers import find_detached_values
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.base import Solver
from fastsep.coding.solvers.operator_term import OperatorTerm
from fastsep.coding.solvers.splitting import SplittingSolver
from fastsep.coding.target import Target, is_safe_in_float32, mark_unrepresentable

_PROBE_CODE_COUNT = 4096  # of the random image on which the operator's gain is measured
_MIN_LAM_PER_NOISE = 0.5  # it grows by up to one as the noise approaches the signal
_MIN_LAM_PER_CORRELATION = 0.01  # below it, noise-free measurements cost more iterations and gain little
_STEP_RANGE = (1.0, 30.0)


def _measure_atom_gain(operator: WeightedOperator, request: EncodeArguments, rng: np.random.Generator) -> float:
    maps = request.axes.maps
    codes = SparseCodes(
        rng.integers(len(request.bank), size=_PROBE_CODE_COUNT, dtype=np.int32),
        rng.integers(math.prod(maps.shape), size=_PROBE_CODE_COUNT),
        rng.standard_normal(_PROBE_CODE_COUNT) / request.bank.typical_norm,
    )
    codes = SparseCodes(*(array[: math.prod(maps.shape)] for array in codes))
    dtype = request.dtype if is_safe_in_float32(request.bank.typical_norm) else np.dtype(float)
    image = request.bank.get_operator(dtype).synthesize_codes(codes, maps.stack_shape, request.boundary)
    return operator.compute_gain(image)


def _estimate_correlation(stack: Array, request: EncodeArguments) -> float:
    """About the root mean square of `D^T stack`, by Parseval's theorem."""
    axes = request.axes.image
    power = request.bank.get_operator(np.dtype(float)).compute_power_spectrum(axes.spatial_shape)
    spectrum = fft.rfftn(stack.astype(float), axes=range(1, stack.ndim), norm="ortho")
    return math.sqrt(float(np.mean(power * np.abs(spectrum) ** 2)) / len(request.bank))


class _Decomposition(NamedTuple):
    low: Array | None
    remainder: Array  # the measurements less those of `low`
    correlation: float  # the typical one of the remainder with an atom


def _decompose_measurements(
    operator: WeightedOperator, measurements: Array, request: EncodeArguments
) -> _Decomposition:
    low = None
    remainder = measurements
    if request.smoothing_weight is not None:
        low = TikhonovFit(operator, request.smoothing_weight, request.backend).fit_image(measurements)
        remainder = measurements - operator.apply_forward(low)
    return _Decomposition(low, remainder, _estimate_correlation(operator.apply_adjoint(remainder), request))


class MeasuredFormulation(OuterLoopFormulation):
    def __init__(self, operator: Any, shape: int | Sequence[int], tol: float) -> None:
        super().__init__("operator", tol)
        self._argument = operator
        self._shape = tuple(_checks.check_integer(length, "shape") for length in np.ravel(np.array(shape, object)))

    def check_inputs(self, image: Array, l1_weights: ArrayLike | None, backend: Backend) -> Shape:
        super().check_inputs(image, l1_weights, backend)
        self._linear_operator = check_operator(self._argument, self._shape, image.size)
        return self._shape

    def prepare_target(self, request: EncodeArguments) -> Target:
        """Its `high` is zero; the measurements less those of the smooth part stay in this object."""
        rng = np.random.default_rng(0)
        values, root_weights = weigh_measurements(request.image, request.weights)
        detached = find_detached_values(values, root_weights > 0)
        self._is_typical = None if detached is None else detached.distances == 0
        if detached is not None and request.smoothing_weight is not None:
            root_weights[mark_unrepresentable(detached)] = 0  # no-data marks
        max_root_weight = float(root_weights.max())
        root_weights /= max_root_weight
        operator = WeightedOperator(self._linear_operator, root_weights.astype(request.dtype), request.axes.image)
        operator.check_adjoint(rng)
        gain = _measure_atom_gain(operator, request, rng)
        if gain == 0:
            raise ValueError("operator maps the filters to zero, so the measurements determine no code")
        self._loss_weight = (gain * max_root_weight) ** 2

        values *= root_weights / gain
        peak = float(np.abs(values).max())
        scale = 1.0 if is_safe_in_float32(peak) else math.ldexp(1, math.frexp(peak)[1])
        self._operator = operator._replace(row_factors=(root_weights / gain).astype(request.dtype))
        self._measurements = (values / scale).astype(request.dtype)
        self._parts = _decompose_measurements(self._operator, self._measurements, request)
        high = np.broadcast_to(request.dtype.type(0), request.axes.image.stack_shape)
        return Target(high, self._parts.low, None, request.smoothing_weight, scale=scale)

    def compute_default_lams(self, request: EncodeArguments, target: Target) -> Lams:
        operator = self._operator
        measurements = self._measurements
        correlation = self._parts.correlation
        if self._is_typical is not None:
            operator = operator._replace(row_factors=operator.row_factors * self._is_typical)
            measurements = measurements * self._is_typical
            correlation = _decompose_measurements(operator, measurements, request).correlation
        if correlation == 0:
            return Lams(1.0)
        noise = estimate_noise_level(operator, measurements, request.backend) * request.bank.typical_norm
        lam = noise * (_MIN_LAM_PER_NOISE + min(noise / correlation, 1))
        return Lams(max(lam, _MIN_LAM_PER_CORRELATION * correlation) * self._loss_weight * target.scale)

    def create_solver(self, problem: CodingProblem, initial_codes: SparseCodes | None, scale: float) -> Solver:
        # The smaller lam is, the more directions that the operator attenuates matter, and the longer the best step.
        step = 2 * math.sqrt(self._parts.correlation * self._loss_weight / problem.regularizer.lam)
        data_term = OperatorTerm(
            self._operator, self._parts.remainder, self._loss_weight, float(np.clip(step, *_STEP_RANGE))
        )
        return SplittingSolver(data_term, problem, initial_codes, self._tol)

    def apply_operator(self, image: Array) -> Array:
        return np.asarray(self._linear_operator.matvec(image.ravel()))
