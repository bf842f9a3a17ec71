"""`approximate`: checks and normalises its arguments, runs a method and builds the bank."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._result import Result
from fastsep._types import Array, Seed
from fastsep.approximation.linalg import flatten_filters
from fastsep.approximation.methods import (
    Method,
    alternate_rank_one,
    decompose_tensor,
    minimize_nuclear_norm,
    run_cycles,
)
from fastsep.approximation.problem import EXACT_ERROR, ApproximationProblem, Fit, measure_scales
from fastsep.approximation.rank_search import RankSearch, compute_min_rank, require_fit_memory
from fastsep.backends.common.workers import limit_workers
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.mixed import MixedBank
from fastsep.banks.separable import SeparableBank


class _MethodEntry(NamedTuple):
    refine_factors: Method
    default_max_iter: int


_METHODS = {
    "auto": _MethodEntry(decompose_tensor, 180),
    "tensor": _MethodEntry(decompose_tensor, 180),
    "svd": _MethodEntry(partial(run_cycles, alternate_rank_one), 1200),
    "nuclear": _MethodEntry(partial(run_cycles, minimize_nuclear_norm), 1200),
}


@dataclass(frozen=True, eq=False, repr=False)
class ApproximateResult(Result):
    """What `approximate` returns. Its `repr` names the filter with the largest error.

    Attributes
    ----------
    bank : MixedBank
        Its `basis` has unit-norm factors.
    error : float
        The Frobenius norm of the difference from the given filters, over theirs.
    errors : array
        The same for each filter alone, and 0 for a filter of zeros. None in a pickle of version 0.3.
    """

    bank: MixedBank
    error: float
    errors: Array | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        if self.errors is None:
            return super().__repr__()
        return f"{super().__repr__()[:-1]}, worst error {self.errors.max():.6g} in filter {self.errors.argmax()})"


def create_separable_bank(factors: list[Array], dtype: np.dtype, has_channels: bool) -> SeparableBank:
    """With `has_channels`, the first of the `factors` spans the channels."""
    factors = [factor.astype(dtype) for factor in factors]
    return SeparableBank(*factors[1:], channels=factors[0]) if has_channels else SeparableBank(*factors)


def _fit_tolerance(search: RankSearch, tol: float) -> Fit | None:
    """The search's result, at a rank below which `approximate(bank, rank)` does not meet `tol` either."""
    fit = search.find_least_rank(tol, search.problem.tap_count)
    min_rank = compute_min_rank(search.problem, tol)
    if fit and fit.rank > min_rank and (spanning_fit := search.fit_rank(min_rank)).errors.max() <= tol:
        return spanning_fit
    while fit and fit.rank > min_rank and (smaller_fit := search.fit_rank(fit.rank - 1)).errors.max() <= tol:
        fit = smaller_fit
    return fit


def approximate(
    bank: Bank,
    rank: int | None = None,
    *,
    tol: float | None = None,
    preserve_sum: bool = True,
    method: str = "auto",
    max_iter: int | None = None,
    rng: Seed = 0,
) -> ApproximateResult:
    """Approximate any bank by combinations of a few separable filters.

    Each filter's relative error counts alike, whatever its norm. The result is exact if the terms of
    the filters' own SVDs span at most `rank` dimensions.

    Parameters
    ----------
    bank : Bank
        The filters to approximate. If they have channels, each separable filter has one more factor, across them.
    rank : int, optional
        The number of separable filters.
    tol : float, optional
        Instead of `rank`: take the least rank found at which every filter's relative error is at most this.
        0 stands for rounding error, 1e-6.
    preserve_sum : bool
        Keep each filter's response to a constant; from a rank of twice the number of channels, in each
        channel. False gives the thesis's unconstrained fit.
    method : {"auto", "tensor", "svd", "nuclear"}
        Equations 2.12, 2.13 and 2.11 of Quesada's thesis. "auto" is "tensor", the fastest and
        most accurate. "nuclear" takes only filters with 2 axes, counting that of the channels.
    max_iter : int, optional
        At each rank. "tensor" takes at most 180 by default. "svd" and "nuclear" share this many, by default
        1200, among four cycles. More give a slightly smaller error.
    rng : int, Generator or None
        The seed of the start.

    Examples
    --------
    >>> import fastsep as fs
    >>> fs.approximate(fs.pretrained("dense-12"), 48).bank
    MixedBank(36 filters of 12x12, float32, rank 48)
    >>> bool(fs.approximate(fs.pretrained("dense-12"), tol=0.1).errors.max() <= 0.1)
    True
    """
    bank = check_bank(bank)
    if (rank is None) == (tol is None):
        raise TypeError("pass either rank, or tol for which to choose the rank")
    refine_factors, default_max_iter = _METHODS[_checks.check_choice(method, "method", _METHODS)]
    max_iter = default_max_iter if max_iter is None else _checks.check_integer(max_iter, "max_iter")
    shape = bank.size if bank.n_channels is None else (bank.n_channels, *bank.size)
    if method == "nuclear" and len(shape) != 2:
        raise ValueError(f'method="nuclear" needs filters with 2 axes, not of shape {shape}; use method="tensor"')
    tap_count = math.prod(shape)
    if rank is None:
        max_error = _checks.check_number(tol, "tol", allow_zero=True) or EXACT_ERROR
    elif (rank := _checks.check_integer(rank, "rank")) > tap_count:
        raise ValueError(f"rank is {rank}, but {tap_count} separable filters already span all of shape {shape}")
    require_fit_memory(len(bank), tap_count, rank or 1)
    seed = int(np.random.default_rng(rng).integers(1 << 63))

    with limit_workers(None):
        filters = _checks.check_finite(bank.to_dense(), "bank")
        scales = measure_scales(filters)
        problem = ApproximationProblem(scales.normalize_units(filters), bank.dtype, bank.n_channels, preserve_sum)
        search = RankSearch(problem, refine_factors, max_iter, seed)
        # The margin is for the rounding of the weights.
        fit = search.fit_rank(rank) if rank else _fit_tolerance(search, max(max_error * (1 - 1e-4), 0.7 * EXACT_ERROR))
        if fit is None:
            raise ValueError(f"no rank approximates every filter within tol={tol} in {bank.dtype}")
        basis = create_separable_bank(fit.factors, bank.dtype, bank.n_channels is not None)
        mixed = MixedBank(basis, scales.restore_units(fit.weights, bank.dtype))
        errors = np.linalg.norm(flatten_filters(scales.normalize_units(mixed.to_dense()) - problem.filters), axis=1)

    if rank is None and errors.max() > max_error:
        raise ValueError(f"tol={tol} is below the rounding error of this approximation, {errors.max():.2g}")
    return ApproximateResult(mixed, scales.combine_errors(errors), errors)
