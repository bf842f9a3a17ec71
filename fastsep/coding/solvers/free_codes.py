"""A true duality gap for problems in which some codes have an l1 weight of zero.

A dual point must then be orthogonal to the atoms of those free codes, which no scaling of the residual
achieves. So the residual is first projected, by least squares on the free codes. That is expensive, and is
tried only when the solver's own figure, a measure of stationarity, has fallen far enough.

A `Quadratic` stacks rows under the atoms. The projection includes those of the gradient. Those of a ridge make
it unnecessary, since each free code then has a row of its own, whose dual variable can cancel its correlation.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsmr

from fastsep._types import Array
from fastsep.backends.common.duality_gap import Certificate, StoppingCriterion, update_lower_bound
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.code_arrays import concatenate_codes
from fastsep.banks.codes import Codes
from fastsep.banks.dense import DenseBank
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.base import Solver
from fastsep.losses import compute_objective
from fastsep.penalties.quadratic import Quadratic

_MAX_PROJECTION_ITERATIONS = 300
_ITERATIONS_PER_CONDITION = 20  # further ones, for each unit of the condition number that smoothness causes
_PROJECTION_TOLERANCE = 1e-14  # of LSMR
_START_TOLERANCE = 1e-4
_MAX_COSINE = 1e-10  # between a free atom and a residual that counts as orthogonal to it
_MAX_SIGN_ROUNDS = 4  # of adding the free codes that a positivity constraint does not hold at zero
_CHECK_INTERVAL_GROWTH = 1.5
_FILTERS_PER_PASS = 16  # whose dense maps are in memory at once


class _DualPoint(NamedTuple):
    residual: Array
    free_maps: Array  # of the filters that have free codes, from which the stacked rows of those follow


class _HostImage:
    """The problem of one image, in float64 on the host."""

    def __init__(self, problem: CodingProblem) -> None:
        to_host = problem.backend.to_host
        self.problem = problem
        self.image = to_host(problem.images[0]).astype(float)
        self.weights = 1.0 if problem.loss.weights is None else to_host(problem.loss.weights[0]).astype(float)
        self.quadratic = problem.regularizer.quadratic or Quadratic(0.0, np.zeros(len(problem.bank)))
        assert problem.regularizer.l1_weights is not None
        l1_weights = to_host(problem.regularizer.l1_weights)[:, 0]
        self.l1_weights = np.broadcast_to(l1_weights, (len(problem.bank), *problem.spatial_shape))
        has_free_codes = (l1_weights == 0).reshape(len(l1_weights), -1).any(axis=1)
        self.free_filters = np.flatnonzero(np.broadcast_to(has_free_codes, len(problem.bank)))
        self._filters = problem.bank.get_structure().to_dense(np.dtype(float))
        self._channel_axis = None if problem.bank.n_channels is None else 0

    def create_bank(self, filter_indices: Array) -> DenseBank:
        return DenseBank(self._filters[filter_indices], multichannel=self._channel_axis is not None)

    def analyze_image(self, bank: Bank, image: Array) -> Array:
        return bank.analyze(image, self.problem.boundary, channel_axis=self._channel_axis)

    def synthesize_image(self, bank: Bank, maps: Array | Codes) -> Array:
        return bank.synthesize(maps, self.problem.boundary, channel_axis=self._channel_axis)


class _FreeAtoms:
    """The filters that have free codes, as an operator whose rows are the weighted pixels and the maps' gradients."""

    def __init__(self, host: _HostImage) -> None:
        self._host = host
        self._bank = host.create_bank(host.free_filters)
        self._quadratic = host.quadratic.select_filters(host.free_filters)
        self._root_weights = np.sqrt(host.weights)
        self.is_free = host.l1_weights[host.free_filters] == 0
        atom_norm = self._bank.typical_norm * np.max(self._root_weights)
        gradient_norm = math.sqrt(self._quadratic.bound_eigenvalues(self._bank.ndim))
        self._norm = atom_norm + gradient_norm
        condition = min(gradient_norm / atom_norm if atom_norm else math.inf, sum(host.problem.spatial_shape))
        self._max_iterations = _MAX_PROJECTION_ITERATIONS + int(_ITERATIONS_PER_CONDITION * condition)

    def _stack_rows(self, pixels: Array, maps: Array) -> Array:
        rows = np.ravel(self._root_weights * pixels)
        if not self._quadratic.smoothness.any():
            return rows
        return np.append(rows, self._quadratic.compute_differences(maps[:, None], self._host.problem.boundary))

    def _analyze_rows(self, rows: Array) -> Array:
        pixels, differences = np.split(rows, [self._host.image.size])
        maps = self._host.analyze_image(self._bank, self._root_weights * pixels.reshape(self._host.image.shape))
        if differences.size:
            maps += self._quadratic.apply_adjoint_differences(differences.reshape(-1, *maps[:, None].shape))[:, 0]
        return maps

    def fit_codes(self, point: _DualPoint, is_fitted: Array, tolerance: float) -> _DualPoint:
        """The point after least squares on the marked codes. A ridge penalises their change."""

        def expand_values(values: Array) -> Array:
            maps = np.zeros(is_fitted.shape)
            maps[is_fitted] = values
            return maps

        def synthesize_values(values: Array) -> Array:
            maps = expand_values(values)
            return self._stack_rows(self._host.synthesize_image(self._bank, maps), maps)

        def analyze_fitted(rows: Array) -> Array:
            return self._analyze_rows(rows)[is_fitted]

        if not is_fitted.any():
            return point
        rows = self._stack_rows(point.residual, -point.free_maps)
        operator = LinearOperator((rows.size, int(is_fitted.sum())), synthesize_values, analyze_fitted, dtype=float)
        damping = math.sqrt(self._quadratic.ridge)
        values = lsmr(operator, rows, damping, atol=tolerance, btol=0, conlim=0, maxiter=self._max_iterations)[0]
        change = expand_values(values)
        return _DualPoint(point.residual - self._host.synthesize_image(self._bank, change), point.free_maps + change)

    def project_point(self, point: _DualPoint) -> _DualPoint | None:
        """The point that no free code can improve, or None if that cannot be found to rounding."""
        positive = self._host.problem.regularizer.positive
        is_fitted = self.is_free & (point.free_maps != 0) if positive else self.is_free
        for _ in range(_MAX_SIGN_ROUNDS):
            point = self.fit_codes(point, is_fitted, _PROJECTION_TOLERANCE)
            rows = self._stack_rows(point.residual, -point.free_maps)
            correlations = self._analyze_rows(rows)
            tolerance = _MAX_COSINE * self._norm * np.linalg.norm(rows)
            is_violated = self.is_free & ((correlations if positive else np.abs(correlations)) > tolerance)
            if not is_violated.any():
                return point
            if not (is_violated & ~is_fitted).any():
                break
            is_fitted = is_fitted | is_violated
        return None


def fit_smooth_free_codes(problem: CodingProblem) -> SparseCodes | None:
    """Codes to start from, if some are free and smoothed.

    Such maps are dense and hold the image's low frequencies. From zero, the other filters would take those first,
    and give them back only slowly.
    """
    parts = []
    for image_index in range(len(problem.images)):
        host = _HostImage(problem.select_image(image_index))
        is_smoothed = host.quadratic.smoothness[host.free_filters] > 0
        if is_smoothed.any():
            atoms = _FreeAtoms(host)
            is_fitted = atoms.is_free & is_smoothed.reshape(-1, *(1,) * problem.bank.ndim)
            point = atoms.fit_codes(_DualPoint(host.image, np.zeros(is_fitted.shape)), is_fitted, _START_TOLERANCE)
            maps = point.free_maps.reshape(len(is_fitted), -1)
            rows, positions = np.nonzero(maps > 0 if problem.regularizer.positive else maps)
            filters = host.free_filters[rows].astype(np.int32)
            parts.append(SparseCodes(filters, positions + image_index * maps.shape[1], maps[rows, positions]))
    return concatenate_codes(parts) if parts else None


class _ImageBound:
    """The objective of one image, and a lower bound on its optimum."""

    def __init__(self, problem: CodingProblem) -> None:
        self._host = _HostImage(problem)
        self._problem = problem
        self._penalty = problem.regularizer.penalty.get_parameters(np.dtype(float))
        self.lower_bound = 0.0

    def _expand_codes(self, codes: SparseCodes, filter_indices: Array) -> Array:
        """The dense maps of these filters, whose indices ascend."""
        maps = np.zeros((len(filter_indices), math.prod(self._problem.spatial_shape)))
        is_selected = np.isin(codes.filters, filter_indices)
        rows = np.searchsorted(filter_indices, codes.filters[is_selected])
        maps[rows, codes.positions[is_selected]] = codes.values[is_selected]
        return maps.reshape(-1, *self._problem.spatial_shape)

    def _list_filter_groups(self) -> list[Array]:
        filter_count = len(self._problem.bank)
        return np.split(np.arange(filter_count), range(_FILTERS_PER_PASS, filter_count, _FILTERS_PER_PASS))

    def _compute_quadratic_gradient(self, maps: Array, filter_indices: Array) -> Array:
        quadratic = self._host.quadratic.select_filters(filter_indices)
        return quadratic.compute_gradient(maps[:, None], self._problem.boundary)[:, 0]

    def _raise_bound(self, point: _DualPoint, codes: SparseCodes) -> None:
        regularizer = self._problem.regularizer
        ridge = regularizer.ridge
        squared_norm = float(np.sum(self._host.weights * point.residual**2))
        peak = 0.0  # of the penalised codes, over their l1 weights
        for group in self._list_filter_groups():
            correlations = self._host.analyze_image(self._host.create_bank(group), self._host.weights * point.residual)
            weights = self._host.l1_weights[group[0] : group[-1] + 1]
            if regularizer.quadratic is not None:
                maps = self._expand_codes(codes, group)
                maps[np.isin(group, self._host.free_filters)] = point.free_maps[np.isin(self._host.free_filters, group)]
                gradient = self._compute_quadratic_gradient(maps, group)
                correlations -= gradient
                squared_norm += float(np.sum(maps * gradient))
                if ridge:  # the dual variable of a free code's row becomes the one that leaves it no correlation
                    needed = correlations + ridge * maps
                    needed = np.maximum(needed, 0) if regularizer.positive else needed
                    squared_norm += float(np.sum(needed**2 / ridge - ridge * maps**2, where=weights == 0))
            magnitudes = correlations if regularizer.positive else np.abs(correlations)
            peak = max(peak, float(np.max(magnitudes / np.where(weights > 0, weights, np.inf))))
        criterion = StoppingCriterion(regularizer.lam, 0.0, has_free_codes=False)
        dot_target = float(np.sum(self._host.weights * point.residual * self._host.image))
        self.lower_bound = update_lower_bound(
            self.lower_bound, criterion, self._penalty, squared_norm, dot_target, peak
        )

    def _compute_objective(self, residual: Array, codes: SparseCodes) -> float:
        regularizer = self._problem.regularizer
        weights = self._host.l1_weights[
            codes.filters, *np.unravel_index(codes.positions, self._problem.spatial_shape)
        ].astype(float)
        penalty_value = np.sum(self._penalty.compute_value(np.abs(codes.values), regularizer.lam * weights))
        squared_norm = np.sum(self._host.weights * residual**2)
        for group in [] if regularizer.quadratic is None else self._list_filter_groups():
            maps = self._expand_codes(codes, group)
            squared_norm += np.sum(maps * self._compute_quadratic_gradient(maps, group))
        return compute_objective(float(squared_norm), float(penalty_value))

    def update_bound(self, codes: SparseCodes) -> float:
        """Raise `lower_bound` from these codes if possible, and return their objective."""
        codes = codes._replace(values=codes.values.astype(float))
        maps = Codes(self._host.l1_weights.shape, *codes)
        residual = self._host.image - self._host.synthesize_image(self._problem.bank, maps)
        point = _DualPoint(residual, self._expand_codes(codes, self._host.free_filters))
        needs_projection = len(self._host.free_filters) > 0 and not self._host.quadratic.ridge
        if feasible_point := _FreeAtoms(self._host).project_point(point) if needs_projection else point:
            self._raise_bound(feasible_point, codes)
        return self._compute_objective(residual, codes)


class FreeCodeSolver:
    """Wraps a `Solver`, and replaces its gap. Between the checks the gap is 1, the bound that always holds."""

    def __init__(self, solver: Solver, problem: CodingProblem, tol: float, max_iter: int) -> None:
        self._solver = solver
        self._problem = problem
        self._tol = tol
        self._max_iter = max_iter
        self._bounds = [_ImageBound(problem.select_image(index)) for index in range(len(problem.images))]
        self._iteration = 0
        self._next_check = 0.0

    def compute_certificate(self, is_final: bool) -> Certificate:
        certificate = self._solver.compute_certificate(is_final)
        is_due = certificate.gap <= self._tol and self._iteration >= self._next_check
        if not (is_due or self._iteration >= self._max_iter):
            return Certificate(certificate.objective, 1.0)
        self._next_check = _CHECK_INTERVAL_GROWTH * self._iteration
        max_gap = 0.0
        for bound, codes in zip(self._bounds, self._problem.split_codes(self.get_codes()), strict=True):
            objective = bound.update_bound(SparseCodes(*map(self._problem.backend.to_host, codes)))
            if objective > 0:
                max_gap = max(max_gap, 1 - bound.lower_bound / objective)
        return Certificate(certificate.objective, max_gap)

    def run_iteration(self, min_gap: float) -> None:
        self._solver.run_iteration(0.0)
        self._iteration += 1

    def get_codes(self) -> SparseCodes:
        return self._solver.get_codes()
