"""`optimize_bank`: splits a bank into runs of similar filters, and gives each run its fastest form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Seed, Shape
from fastsep.approximation.candidates import FilterRun, OptimizationProblem, list_generators
from fastsep.approximation.problem import EXACT_ERROR, measure_scales
from fastsep.approximation.rank_search import require_fit_memory
from fastsep.approximation.terms import SvdTerms, compute_svd_terms
from fastsep.approximation.trimming import WindowTable
from fastsep.backends.common.workers import limit_workers
from fastsep.banks.base import Bank, check_bank
from fastsep.banks.concatenated import ConcatenatedBank, concatenate_banks

_DEFAULT_IMAGE_SIDES = (1 << 18, 1024, 128)  # by the number of axes
_EXACT_DOUBLE_ERROR = 1e-12
_MIN_GAIN = 0.97  # a candidate replaces a simpler one only below this fraction of its cost
_MAX_LEAF_COUNT = 32
_MAX_UNIFORM_RUN = 8  # more filters are split even if they are alike, since mixing costs filters times rank
_UNIFORM_SPREAD = math.log(1.4)
_GROUP_SIZE = 4  # the direct kernels compute this many filters at once


class _Choice(NamedTuple):
    parts: list[Bank]
    seconds: float


def _get_leading_factors(terms: SvdTerms, filter_count: int) -> list[Array]:
    """Each filter's largest term, with its weight in the first factor; zeros for a filter without terms."""
    order = np.lexsort((-terms.weights, terms.filter_indices))
    filter_indices, first_positions = np.unique(terms.filter_indices[order], return_index=True)
    leading = terms.select_terms(order[first_positions])
    factors = [np.zeros((filter_count, factor.shape[1]), factor.dtype) for factor in terms.factors]
    for factor, rows in zip(factors, leading.factors, strict=True):
        factor[filter_indices] = rows
    factors[0][filter_indices] *= leading.weights[:, None]
    return factors


def _describe_filters(problem: OptimizationProblem, terms: SvdTerms) -> Array:
    """`(K, 2)` logarithms of what sets each filter's cost: its trimmed side, and whether it is separable."""
    filter_count = len(problem.bank)
    windows = [problem.windows.find_window(slice(k, k + 1), problem.max_trim_error) for k in range(filter_count)]
    ranks = np.bincount(terms.filter_indices[terms.weights > problem.max_error], minlength=filter_count)
    return np.log(np.stack([np.max(windows, axis=1) + 2, np.sqrt(ranks.clip(1, 2))], axis=1))


def _find_split(descriptors: Array, min_length: int) -> int | None:
    """The index at which a run is divided: the change point of its descriptors, or else its middle."""
    count = len(descriptors)
    if count < 2 * min_length:
        return None
    if np.ptp(descriptors, axis=0).max() < _UNIFORM_SPREAD:
        return _GROUP_SIZE * round(count / 2 / _GROUP_SIZE) if count > _MAX_UNIFORM_RUN else None
    lengths = np.arange(min_length, count - min_length + 1)
    partial_sums = np.cumsum(descriptors - descriptors.mean(axis=0), axis=0)[lengths - 1]
    variance_reductions = np.square(partial_sums).sum(axis=1) / (lengths * (count - lengths))
    return int(lengths[variance_reductions.argmax()])


def _optimize_run(problem: OptimizationProblem, descriptors: Array, start: int, stop: int) -> _Choice:
    """The fastest of the filters as they are, their two halves optimised apart, and each form of them together."""
    run = FilterRun(problem, slice(start, stop))
    original = problem.bank[run.indices]
    best = _Choice([original], original.estimate_seconds(problem.image_shape))
    if split := _find_split(descriptors[run.indices], math.ceil(len(problem.bank) / (2 * _MAX_LEAF_COUNT))):
        first = _optimize_run(problem, descriptors, start, start + split)
        second = _optimize_run(problem, descriptors, start + split, stop)
        if first.seconds + second.seconds < _MIN_GAIN * best.seconds:
            best = _Choice(first.parts + second.parts, first.seconds + second.seconds)
    for generate_banks in list_generators(problem.bank):
        max_seconds = best.seconds if len(best.parts) > 1 else _MIN_GAIN * best.seconds
        for candidate in generate_banks(run, max_seconds):
            seconds = candidate.estimate_seconds(problem.image_shape)
            if seconds < min(max_seconds, best.seconds) and run.is_accurate(candidate):
                best = _Choice([candidate], seconds)
    return best


def _check_image_shape(shape: Sequence[int] | None, bank: Bank) -> Shape:
    if shape is None:
        return tuple(max(_DEFAULT_IMAGE_SIDES[bank.ndim - 1], 2 * taps) for taps in bank.size)
    lengths = tuple(_checks.check_integer(length, "shape") for length in np.atleast_1d(shape).tolist())
    if len(lengths) != bank.ndim:
        raise ValueError(f"shape {lengths} has {len(lengths)} axes, but the filters have {bank.ndim}")
    return lengths


def optimize_bank(bank: Bank, tol: float = 0.01, *, shape: Sequence[int] | None = None, rng: Seed = 0) -> Bank:
    """The form of a bank that is fastest to apply on the CPU, with every filter within a tolerance.

    Each run of similar filters loses its negligible borders and becomes dense, separable, mixed or chains,
    whichever a fixed cost model ranks first; the result's `repr` says which. It has the filters' order, their
    sums and the `size` of `bank`, which is itself returned if no form is faster.

    Parameters
    ----------
    bank : Bank
        Complex filters stay dense.
    tol : float
        The largest error of any filter, in the l2 norm and relative to that filter's. 0 finds exact
        structure only, to 1e-6 in single precision and 1e-12 in double.
    shape : tuple of int, optional
        Of the images to filter, without channels; by default 262,144 samples, 1024x1024 or 128x128x128.
    rng : int, Generator or None
        The seed of the fits.

    Examples
    --------
    >>> import fastsep as fs
    >>> fs.optimize_bank(fs.DenseBank(fs.pretrained("separable-12").to_dense()), tol=0)
    SeparableBank(36 filters of 12x12, float32)
    """
    bank = check_bank(bank, allow_complex=True)
    tol = _checks.check_number(tol, "tol", allow_zero=True)
    image_shape = _check_image_shape(shape, bank)
    require_fit_memory(len(bank), (bank.n_channels or 1) * math.prod(bank.size), 1)
    rounding_error = EXACT_ERROR if np.finfo(bank.dtype).bits == 32 else _EXACT_DOUBLE_ERROR
    seed = int(np.random.default_rng(rng).integers(1 << 63))

    with limit_workers(None):
        dense_filters = _checks.check_finite(bank.to_dense(), "bank")
        scales = measure_scales(dense_filters)
        filters = scales.normalize_units(dense_filters)
        terms = compute_svd_terms(filters, 0.1 * EXACT_ERROR)
        problem = OptimizationProblem(
            bank=bank,
            filters=filters,
            scales=scales,
            windows=WindowTable(filters, bank.size),
            leading_factors=_get_leading_factors(terms, len(bank)),
            max_error=tol * (1 - 1e-4) or rounding_error,
            max_trim_error=tol or 0.01 * rounding_error,
            image_shape=image_shape,
            seed=seed,
        )
        optimized = concatenate_banks(_optimize_run(problem, _describe_filters(problem, terms), 0, len(bank)).parts)
    if optimized.estimate_seconds(image_shape) >= _MIN_GAIN * bank.estimate_seconds(image_shape):
        return bank
    return optimized if optimized.size == bank.size else ConcatenatedBank([optimized], bank.size)
