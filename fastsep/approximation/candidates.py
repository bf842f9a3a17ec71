"""The forms that `optimize_bank` tries for a run of consecutive filters.

Each function takes the run and the seconds to beat, and yields banks; the caller checks their errors and costs.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastsep._types import Array, Shape
from fastsep.approximation.approximate import create_separable_bank
from fastsep.approximation.linalg import flatten_filters
from fastsep.approximation.methods import decompose_tensor
from fastsep.approximation.problem import EXACT_ERROR, ApproximationProblem, FilterScales, compute_sum_tolerances
from fastsep.approximation.rank_search import RankSearch
from fastsep.approximation.trimming import WindowTable, trim_filters
from fastsep.backends.filter_structure import multiply_factors
from fastsep.banks.base import Bank
from fastsep.banks.chain import Chain, ChainBank
from fastsep.banks.dense import DenseBank
from fastsep.banks.mixed import MixedBank
from fastsep.banks.mixed_sizes import view_window
from fastsep.chains.fit import fit_chain_within_size

type CandidateGenerator = Callable[[FilterRun, float], Iterator[Bank]]

_MAX_ALS_ITER = 120  # at each rank
_RANK_RESOLUTION = 0.06
_MAX_SPARSE_TAPS = 256
# A chain takes about a second to fit, so it is tried only where it is likely to win.
_MAX_CHAIN_FILTER_COUNT = 4
_MIN_CHAIN_SIDE = 24
_MAX_CHAIN_KERNEL_TAPS = 40_000
_MIN_CHAIN_ERROR = 1e-3
_MIN_CHAIN_TAPS = (15, 45, 54)  # by the number of axes
_MAX_CHAIN_COST = 0.7  # as a fraction of the best cost so far


@dataclass(frozen=True, eq=False)
class OptimizationProblem:
    bank: Bank
    filters: Array  # of unit norm or zero, in double precision
    scales: FilterScales
    windows: WindowTable
    leading_factors: list[Array]  # of each filter's largest SVD term, with its weight in the first
    max_error: float
    max_trim_error: float
    image_shape: Shape
    seed: int


@dataclass(frozen=True, eq=False)
class FilterRun:
    problem: OptimizationProblem
    indices: slice

    @property
    def filters(self) -> Array:
        return self.problem.filters[self.indices]

    @property
    def has_channels(self) -> bool:
        return self.problem.bank.n_channels is not None

    @cached_property
    def scales(self) -> FilterScales:
        return FilterScales(*(array[self.indices] for array in self.problem.scales))

    def restore_scales(self, values: Array) -> Array:
        return self.scales.restore_units(values, self.problem.bank.dtype)

    def find_window(self, error_fraction: float) -> Shape:
        return self.problem.windows.find_window(self.indices, error_fraction * self.problem.max_trim_error)

    def compute_residuals(self, unit_filters: Array) -> Array:
        """The difference of the filters from others that may be smaller."""
        residuals = self.filters.copy()
        view_window(residuals, unit_filters.shape[1:])[...] -= unit_filters
        return flatten_filters(residuals)

    def is_accurate(self, candidate: Bank) -> bool:
        """Whether each filter of `candidate` is within the tolerance, and has its sum."""
        residuals = self.compute_residuals(self.scales.normalize_units(candidate.to_dense()))
        has_sum = np.abs(residuals.sum(axis=1)) <= 16 * compute_sum_tolerances(self.filters, candidate.dtype)
        return bool(has_sum.all() and np.linalg.norm(residuals, axis=1).max() <= self.problem.max_error)

    def find_max_count(self, create_bank: Callable[[int], Bank], limit: int, max_seconds: float) -> int:
        """The largest count up to `limit` for which `create_bank(count)` costs less than `max_seconds`, or 0."""
        shape = self.problem.image_shape
        return bisect.bisect_left(
            range(1, limit + 1), max_seconds, key=lambda count: create_bank(count).estimate_seconds(shape)
        )


def generate_dense_banks(run: FilterRun, max_seconds: float) -> Iterator[Bank]:
    yield DenseBank(run.restore_scales(trim_filters(run.filters, run.find_window(0.999))), run.has_channels)


def _shift_to_sums(factors: list[Array], filters: Array, dtype: np.dtype) -> None:
    """Give each product of `factors` its filter's sum, by adding a constant to the factor where that costs least."""
    tolerances = compute_sum_tolerances(filters, dtype)
    for index, (taps, tolerance) in enumerate(zip(filters, tolerances, strict=True)):
        rows = [factor[index] for factor in factors]
        deficit = taps.sum() - math.prod(row.sum() for row in rows)
        if abs(deficit) > tolerance:
            rows.sort(key=lambda row: abs(row.sum()) / (math.sqrt(len(row)) * np.linalg.norm(row) or 1))
            if other_sum := math.prod(row.sum() for row in rows[1:]):
                rows[0] += deficit / (other_sum * len(rows[0]))


def generate_separable_banks(run: FilterRun, max_seconds: float) -> Iterator[Bank]:
    problem = run.problem
    full_factors = [factor[run.indices] for factor in problem.leading_factors]
    if np.linalg.norm(run.compute_residuals(multiply_factors(full_factors)), axis=1).max() > problem.max_error:
        return
    for error_fraction in 0.95, 0.7, 0.3, 0:
        shape = (*run.filters.shape[1 : -problem.bank.ndim], *run.find_window(error_fraction))
        factors = [view_window(factor, (taps,)).copy() for factor, taps in zip(full_factors, shape, strict=True)]
        _shift_to_sums(factors, run.filters, problem.bank.dtype)
        factors[0] = run.restore_scales(factors[0])
        yield create_separable_bank(factors, problem.bank.dtype, run.has_channels)


def _create_sparse_chain(taps: Array, scale: float, max_error: float) -> Chain | None:
    """The largest taps as a chain of one kernel, if few enough are within `max_error`."""
    order = np.argsort(-np.abs(taps), axis=None, kind="stable")
    values = np.append(taps.flat[order], 0)
    lost_energies = np.cumsum(np.square(values[::-1]))[-2::-1]
    lost_sums = np.cumsum(values[::-1])[-2::-1]
    tap_counts = np.arange(1, taps.size + 1)
    last = int(np.argmax(lost_energies + np.square(lost_sums) / tap_counts <= max_error**2))
    if last >= _MAX_SPARSE_TAPS:
        return None
    offsets = np.stack(np.unravel_index(order[: last + 1], taps.shape), axis=1) - np.array(taps.shape) // 2
    return Chain([offsets], [values[: last + 1] + lost_sums[last] / tap_counts[last]], scale)


def _create_chain_bank(chains: list[Chain], dtype: np.dtype) -> ChainBank:
    return ChainBank(
        Chain(chain.supports, [kernel.astype(dtype) for kernel in chain.kernels], chain.weight) for chain in chains
    )


def generate_sparse_banks(run: FilterRun, max_seconds: float) -> Iterator[Bank]:
    chains = []
    for taps, norm in zip(run.filters, run.restore_scales(np.ones(len(run.filters))), strict=True):
        if (chain := _create_sparse_chain(taps, norm, 0.999 * run.problem.max_trim_error)) is None:
            return
        chains.append(chain)
    yield _create_chain_bank(chains, run.problem.bank.dtype)


def generate_mixed_banks(run: FilterRun, max_seconds: float) -> Iterator[Bank]:
    """Quesada's approximation, of the filters trimmed by a part of the tolerance."""
    problem = run.problem
    dtype = problem.bank.dtype
    filters = trim_filters(run.filters, run.find_window(0.5))
    trim_error = np.linalg.norm(run.compute_residuals(filters), axis=1).max()
    # The two errors are nearly orthogonal: one lies mostly outside the window, and the other inside.
    fit_error = max(0.99 * math.sqrt(max(problem.max_error**2 - trim_error**2, 0)), 0.7 * EXACT_ERROR)

    def create_placeholder(rank: int) -> Bank:
        factors = [np.ones((rank, taps)) for taps in filters.shape[1:]]
        return MixedBank(create_separable_bank(factors, dtype, run.has_channels), np.ones((len(filters), rank)))

    tap_count = filters[0].size
    max_rank = run.find_max_count(create_placeholder, min(tap_count, 8 * len(filters) + 16), max_seconds)
    approximation = ApproximationProblem(filters, dtype, problem.bank.n_channels, preserve_sum=True)
    search = RankSearch(approximation, decompose_tensor, _MAX_ALS_ITER, problem.seed)
    if fit := search.find_least_rank(fit_error, max_rank, _RANK_RESOLUTION):
        yield MixedBank(create_separable_bank(fit.factors, dtype, run.has_channels), run.restore_scales(fit.weights))


def generate_chain_banks(run: FilterRun, max_seconds: float) -> Iterator[Bank]:
    """Chabiron's chains, for one large filter: with the most taps that beat `max_seconds`, then with fewer."""
    problem = run.problem
    window = run.find_window(0.3)
    if len(run.filters) > 1 or len(problem.bank) > _MAX_CHAIN_FILTER_COUNT or problem.max_error < _MIN_CHAIN_ERROR:
        return
    if max(window) < _MIN_CHAIN_SIDE or math.prod(window) > _MAX_CHAIN_KERNEL_TAPS:
        return

    def create_placeholder(tap_count: int) -> Bank:
        return ChainBank([Chain([np.zeros((tap_count, len(window)))], [np.ones(tap_count)])], window)

    (kernel,) = trim_filters(run.filters, window)
    (norm,) = run.restore_scales(np.ones(1))
    tap_count = run.find_max_count(create_placeholder, _MAX_SPARSE_TAPS, _MAX_CHAIN_COST * max_seconds)
    while tap_count >= _MIN_CHAIN_TAPS[len(window) - 1]:
        chain = fit_chain_within_size(kernel, tap_count, np.random.default_rng(problem.seed))
        bank = _create_chain_bank(
            [Chain(chain.supports, chain.kernels, chain.weight * float(norm))], problem.bank.dtype
        )
        if not run.is_accurate(bank):
            return
        yield bank
        tap_count = 2 * tap_count // 3


def list_generators(bank: Bank) -> list[CandidateGenerator]:
    """The forms that can hold the filters of `bank`, from the cheapest to find to the most expensive."""
    if bank.dtype.kind == "c":
        return [generate_dense_banks]  # complex factors take four real products a tap, and lose to the FFT
    if bank.n_channels is not None:
        return [generate_dense_banks, generate_separable_banks, generate_mixed_banks]
    return [
        generate_dense_banks,
        generate_separable_banks,
        generate_sparse_banks,
        generate_mixed_banks,
        generate_chain_banks,
    ]
