"""Merges the codes into which noise splits one event.

A smooth or oscillating waveform is nearly equal to a shifted copy of itself, so the exact minimum spreads an event over
a few nearby codes to fit the noise. One code instead of them is almost as good. Among the solutions that are certified
within `tol`, `MergingSolver` returns such a one.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.duality_gap import CONVERGENCE, Certificate, StoppingCriterion, certify_images
from fastsep.backends.common.penalty_methods import get_kernel_parameters
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.banks.base import Bank
from fastsep.banks.code_arrays import select_codes
from fastsep.coding.problem import CodingProblem
from fastsep.coding.solvers.base import Solver
from fastsep.coding.target import has_waveforms
from fastsep.penalties.l1 import L1

_MIN_TOL = 0.01  # below which hardly any merge keeps the certificate
_MAX_CODES_PER_FILTER_LENGTH = 2  # times the root of the channel count; denser codes do not resolve events
_OBJECTIVE_BUDGET = 1 / 50  # of `tol`: the fraction by which the merges may raise the objective
_MAX_ERROR_PER_LAM = 0.7  # the norm of what one merge changes in the reconstruction, for unit-norm filters
_MERGE_PASS_COUNT = 6
_MAX_SCAN_COUNT = 6
_REPAIR_EXCESS = 0.8  # of the violation that the gap allows, from which a code is listed again
_SWEEP_SETTINGS = SweepSettings(epoch_count=4, relaxation=1.0)


class _PairFits(NamedTuple):
    """The best single code for each pair of consecutive codes."""

    positions: Array
    values: Array
    squared_errors: Array  # infinity for codes of different filters or signals, or too far apart


def _compute_autocorrelations(bank: Bank) -> Array:
    """`(K, lags)`, for lags of up to half the filters' length."""
    (tap_count,) = bank.size
    spectra = np.fft.rfft(bank.to_dense().reshape(len(bank), -1, tap_count), 2 * tap_count)
    return np.fft.irfft(np.square(np.abs(spectra), dtype=float).sum(axis=1))[:, : tap_count // 2 + 1]


def _fit_pairs(codes: SparseCodes, autocorrelations: Array, signal_length: int) -> _PairFits:
    """For codes that are sorted by filter and position. The fit lies at one of the two, or between them."""
    filters = codes.filters[1:]
    distances = np.diff(codes.positions)
    is_pair = (np.diff(codes.filters) == 0) & (np.diff(codes.positions // signal_length) == 0)
    is_pair &= distances < autocorrelations.shape[1]
    distances *= is_pair
    first = codes.values[:-1].astype(float)
    second = codes.values[1:].astype(float)
    centers = np.rint(distances * np.abs(second) / (np.abs(first) + np.abs(second))).astype(np.int64)
    offsets = np.stack([np.zeros_like(distances), distances, centers])
    products = first * autocorrelations[filters, offsets] + second * autocorrelations[filters, distances - offsets]
    best = np.abs(products).argmax(axis=0), np.arange(len(filters))
    squared_norms = autocorrelations[filters, 0]
    energies = (first**2 + second**2) * squared_norms + 2 * first * second * autocorrelations[filters, distances]
    values = products[best] / squared_norms
    squared_errors = np.where(is_pair, np.maximum(energies - values * products[best], 0), np.inf)
    return _PairFits(codes.positions[:-1] + offsets[best], values, squared_errors)


def merge_codes(codes: SparseCodes, problem: CodingProblem, max_increase: float) -> SparseCodes:
    """Merge the closest pairs first. The objective rises by about half their squared errors, up to `max_increase`."""
    autocorrelations = _compute_autocorrelations(problem.bank)
    max_squared_error = (_MAX_ERROR_PER_LAM * problem.regularizer.lam / problem.bank.typical_norm) ** 2
    codes = select_codes(codes, np.argsort(codes.filters.astype(np.int64) * problem.images.size + codes.positions))
    for _ in range(_MERGE_PASS_COUNT):
        fits = _fit_pairs(codes, autocorrelations, problem.spatial_shape[0])
        errors = np.pad(fits.squared_errors, 1, constant_values=np.inf)
        is_best = (errors[1:-1] < errors[:-2]) & (errors[1:-1] <= errors[2:])  # so that no two pairs share a code
        is_allowed = (fits.values > 0) | ((fits.values < 0) & (not problem.regularizer.positive))
        pairs = np.flatnonzero(is_best & is_allowed & (fits.squared_errors < max_squared_error))
        pairs = pairs[np.argsort(fits.squared_errors[pairs], kind="stable")]
        pairs = pairs[np.cumsum(fits.squared_errors[pairs]) / 2 <= max_increase]
        if not len(pairs):
            break
        max_increase -= fits.squared_errors[pairs].sum() / 2
        codes.positions[pairs] = fits.positions[pairs]
        codes.values[pairs] = fits.values[pairs]
        codes = SparseCodes(*(np.delete(array, pairs + 1) for array in codes))
    return codes


def _compute_max_violations(statistics: Array, tol: float) -> Array:
    """For each signal, the fraction by which a correlation may exceed lam.

    If the dual point is the residual times `1 - x`, the gap is `x * penalty + x^2 * data_term`.
    """
    penalties = statistics["penalty_value"]
    data_terms = statistics["squared_residual"] / 2
    max_gaps = tol * (penalties + data_terms)
    denominators = penalties + np.sqrt(penalties**2 + 4 * data_terms * max_gaps)
    reductions = np.minimum(2 * max_gaps / np.where(denominators > 0, denominators, 1), 0.5)
    return np.asarray(reductions / (1 - reductions))


def may_merge_codes(problem: CodingProblem, tol: float) -> bool:
    regularizer = problem.regularizer
    is_lasso = isinstance(regularizer.penalty, L1) and regularizer.has_dual and not regularizer.has_free_codes
    is_lasso &= regularizer.quadratic is None and regularizer.group_norm is None
    return has_waveforms(problem.bank.size) and tol >= _MIN_TOL and is_lasso and problem.backend.name == "cpu"


class MergingSolver:
    """Runs `solver`. Once that is within `tol`, it reports the merged codes instead, if they are within `tol` too."""

    def __init__(self, solver: Solver, problem: CodingProblem, tol: float) -> None:
        self._solver = solver
        self._problem = problem
        self._criterion = StoppingCriterion(problem.regularizer.lam, float(tol), has_free_codes=False)
        self._final_codes: SparseCodes | None = None

    def _certify_codes(self, codes: SparseCodes) -> Certificate | None:
        """Refit the values of `codes`, and list again only the codes whose violations keep the gap open."""
        problem = self._problem
        criterion = self._criterion
        data = WeightedImages(problem.images, problem.loss.weights)
        working_set = problem.backend.create_working_set(problem.operator, data, problem.boundary, problem.regularizer)
        working_set.set_codes(codes)
        working_set.recompute_residual()
        penalty = get_kernel_parameters(problem.regularizer.penalty, np.dtype(float))
        schedule = create_schedule(len(problem.images), criterion.lam, _SWEEP_SETTINGS)
        working_set.measure_residual()
        schedule["scan_lam"] = criterion.lam * (
            1 + _REPAIR_EXCESS * _compute_max_violations(working_set.get_statistics(), criterion.tol)
        )
        for _ in range(_MAX_SCAN_COUNT):
            working_set.sweep_codes(schedule)
            working_set.scan_residual(schedule)
            statistics = working_set.get_statistics()
            convergence = np.zeros(len(problem.images), CONVERGENCE)
            certificate = Certificate(*certify_images(statistics, criterion, penalty, True, convergence))
            if certificate.gap <= criterion.tol:
                self._final_codes = working_set.get_codes()
                return certificate._replace(is_premature=False)
            schedule["skip_threshold"] = schedule["scan_lam"]
        return None

    def compute_certificate(self, is_final: bool) -> Certificate:
        certificate = self._solver.compute_certificate(is_final)
        if certificate.gap > self._criterion.tol or certificate.is_premature:
            return certificate
        problem = self._problem
        codes = self._solver.get_codes()
        self._final_codes = codes
        filter_length_count = len(problem.images) * problem.spatial_shape[0] / problem.bank.size[0]
        max_count = _MAX_CODES_PER_FILTER_LENGTH * (problem.bank.n_channels or 1) ** 0.5 * filter_length_count
        if not 1 < len(codes.values) <= max_count:
            return certificate
        merged_codes = merge_codes(codes, problem, _OBJECTIVE_BUDGET * self._criterion.tol * certificate.objective)
        if len(merged_codes.values) == len(codes.values):
            return certificate
        return self._certify_codes(merged_codes) or certificate

    def run_iteration(self, min_gap: float) -> None:
        self._final_codes = None
        self._solver.run_iteration(min_gap)

    def get_codes(self) -> SparseCodes:
        return self._final_codes or self._solver.get_codes()
