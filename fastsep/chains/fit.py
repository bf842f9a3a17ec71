"""`fit_chain`: checks and normalises its arguments, then runs the restarts or the search for supports."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from fastsep import _checks
from fastsep._monitor import warn_convergence
from fastsep._result import Result
from fastsep._types import Array, Seed, Shape
from fastsep.backends.common.periodic import wrap_filters
from fastsep.backends.common.workers import get_worker_count, limit_workers
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.backends.cpu.transforms.fft import get_fft_plan
from fastsep.backends.protocol import MAX_FILTER_SIZE
from fastsep.banks.chain import Chain, check_supports, compute_enclosing_size, compute_extent
from fastsep.chains.als import ChainFit, constrain_sum, initialize_fit, run_als, select_best_fits
from fastsep.chains.memory import estimate_fit_bytes, estimate_search_bytes, estimate_signal_bytes
from fastsep.chains.moments import Moments, OffsetBounds, SignalPair, choose_grid_shape, compute_moments, wrap_offsets
from fastsep.chains.normal_equations import Support
from fastsep.chains.search import search_supports
from fastsep.chains.signals import normalize_pairs, read_pairs, restore_weight

_DEFAULT_TAP_BUDGET = 150
_MAX_PAIR_OFFSET = {1: 1024, 2: 64, 3: 16}  # of chosen supports when x is given, by the number of axes
_MIN_PARALLEL_FREQUENCIES = 10_000  # a smaller sweep mostly holds the GIL
_SUM_TOLERANCE = 1e-9  # relative to the kernel's l1 norm
_SWEEPS_PER_TASK = 20  # of a thread, after which Ctrl-C takes effect


@dataclass(frozen=True, eq=False, repr=False)
class ChainResult(Result):
    """What `fit_chain` returns.

    Attributes
    ----------
    chain : Chain
        With unit-norm kernels.
    error : float
        ``|y - chain * x| / |y|``, over all pairs.
    history : array
        That error after each sweep of the last run of the best start. It never rises, and is exact to about 1e-6.
    """

    chain: Chain
    error: float
    history: Array = field(repr=False)


def _choose_search_bounds(pairs: Sequence[SignalPair], centred: bool) -> OffsetBounds:
    shape = np.min([pair.y.shape for pair in pairs], axis=0)
    max_offsets = 3 * shape // 4 if centred else shape - 1
    if pairs[0].x is not None:
        max_offsets = np.minimum(max_offsets, _MAX_PAIR_OFFSET[len(shape)])
    max_offsets = np.minimum(max_offsets, (np.array(MAX_FILTER_SIZE[-len(shape) :]) - 1) // 2)
    return OffsetBounds(-max_offsets, max_offsets)


def _compute_padded_shape(kernel_shape: Shape, bounds: OffsetBounds) -> Shape:
    """A period on which neither a centred kernel nor a chain within `bounds` wraps around."""
    return tuple(np.maximum(kernel_shape, compute_enclosing_size([np.stack(bounds)])).tolist())


def _run_restarts(
    moments: Moments, offsets: list[Array], restart_count: int, max_iter: int, tol: float, rng: np.random.Generator
) -> ChainFit:
    """The best of several runs of Algorithm 1 on fixed supports."""
    supports = [Support(kernel_offsets, moments.grid_shape) for kernel_offsets in offsets]
    fits = [initialize_fit(moments, supports, rng) for _ in range(restart_count)]

    def is_unfinished(fit: ChainFit) -> bool:
        return fit.sweep_count < max_iter and not fit.has_converged(tol)

    def continue_fit(index: int) -> None:
        fit = fits[index]
        if is_unfinished(fit):
            run_als(fit, min(fit.sweep_count + _SWEEPS_PER_TASK, max_iter), tol)

    if moments.power.size > _MIN_PARALLEL_FREQUENCIES and get_worker_count() > 1:
        while any(map(is_unfinished, fits)):
            map_parallel(continue_fit, restart_count)
    else:
        for fit in fits:
            run_als(fit, max_iter, tol)
    return select_best_fits(fits, 1)[0]


def _preserve_sum(fit: ChainFit, kernel: Array, max_iter: int, tol: float) -> ChainFit:
    chain_sum = fit.weight * math.prod(float(taps.sum()) for taps in fit.kernels)
    if abs(chain_sum - kernel.sum()) <= _SUM_TOLERANCE * np.abs(kernel).sum():
        return fit
    return constrain_sum(fit, float(kernel.sum()), max_iter, tol)


def fit_chain_within_size(kernel: Array, tap_budget: int, rng: np.random.Generator) -> Chain:
    """A short search for a chain that has the sum of a centred, unit-norm `kernel`, and is no larger."""
    size = np.array(kernel.shape)
    bounds = OffsetBounds(-(size // 2), (size - 1) // 2)
    moments = compute_moments([SignalPair(wrap_filters(kernel[None], kernel.shape)[0])], bounds)
    fit = search_supports(moments, tap_budget, bounds, restart_count=2, max_iter=120, tol=1e-3, rng=rng)
    return _preserve_sum(fit, kernel, max_iter=60, tol=1e-4).to_chain()


def _predict_output(chain: Chain, pair: SignalPair) -> Array:
    """The periodic convolution of `chain` with x."""
    shape = pair.y.shape
    if pair.x is None:
        return chain.to_dense(shape)
    if math.prod(np.add(shape, chain.size).tolist()) <= 2 * pair.y.size:
        return chain.convolve(pair.x, "wrap")
    # The padding of a direct convolution would outweigh the signal.
    plan = get_fft_plan(shape, pair.x.dtype)
    spectrum = chain.weight * plan.compute_fft(pair.x)
    for offsets, kernel in zip(chain.supports, chain.kernels, strict=True):
        spectrum *= plan.compute_fft(np.bincount(wrap_offsets(offsets, shape), kernel, pair.y.size).reshape(shape))
    return plan.compute_inverse_fft(spectrum)


def _measure_relative_error(chain: Chain, pairs: Sequence[SignalPair], energy: float) -> float:
    """From the residuals themselves: the normal equations lose half of the digits."""
    squared_error = sum(np.square(pair.y - _predict_output(chain, pair)).sum() for pair in pairs)
    return math.sqrt(squared_error / energy) if energy else 0.0


def fit_chain(
    y: ArrayLike | Sequence[ArrayLike],
    x: ArrayLike | Sequence[ArrayLike] | None = None,
    *,
    supports: Iterable[ArrayLike] | None = None,
    taps: int | None = None,
    centred: bool = False,
    preserve_sum: bool = True,
    restarts: int = 4,
    tol: float = 1e-5,
    max_iter: int = 300,
    rng: Seed = 0,
    workers: int | None = None,
) -> ChainResult:
    """Fit a chain of sparse kernels: minimise ``|y - weight * h_1 * ... * h_K * x|`` under periodic convolution.

    Parameters
    ----------
    y : array, or list of arrays
        The output; without `x`, the kernel itself. Several pairs may differ in shape.
        Every sample must be known: NaN and masked ones are refused.
    x : array, or list of arrays, optional
        The input, of the same shape.
    supports : sequence of integer arrays of shape (taps, ndim), optional
        The offsets of each kernel, such as `dilated_supports` gives.
    taps : int, optional
        Without `supports`, the budget of taps for which they are chosen; by default 150.
    centred : bool
        A kernel is by default periodic, with its origin at index 0. With True it is as ndimage
        takes it, such as a point spread function: its origin is the middle, and it is zero outside.
    preserve_sum : bool
        Without `x`, keep the kernel's response to a constant: the best start gets a second run, under
        that constraint. False gives the paper's unconstrained fit.
    restarts : int
        Random starts, of which the best is kept.
    tol : float
        A start ends when a sweep lowers its error by less than this fraction. With 0, none ends early.
    max_iter : int
        The maximum number of sweeps of a start. It is a budget: reaching it gives no warning.
    rng : int, Generator or None
        The seed of the starts.
    workers : int, optional
        As in `encode`.

    Examples
    --------
    >>> import fastsep as fs
    >>> blur = np.exp(-np.hypot(*np.mgrid[-20:21, -20:21]) ** 2 / 50)
    >>> result = fs.fit_chain(blur, taps=60, centred=True)
    >>> result.error < 0.02, result.chain.n_taps <= 60
    (True, True)
    """
    if supports is not None and taps is not None:
        raise ValueError("pass supports, or taps for which to choose them, but not both")
    if centred and x is not None:
        raise ValueError("centred describes a kernel that is given alone, without x")
    offsets = None if supports is None else check_supports(supports)
    tap_budget = _checks.check_integer(_DEFAULT_TAP_BUDGET if taps is None else taps, "taps")
    restart_count = _checks.check_integer(restarts, "restarts")
    max_iter = _checks.check_integer(max_iter, "max_iter")
    tol = _checks.check_number(tol, "tol", allow_zero=True)
    generator = np.random.default_rng(rng)
    pairs = read_pairs(y, x, None if offsets is None else offsets[0].shape[1])
    bounds = _choose_search_bounds(pairs, centred) if offsets is None else OffsetBounds(*compute_extent(offsets))
    shapes = [_compute_padded_shape(pair.y.shape, bounds) if centred else pair.y.shape for pair in pairs]
    grid_shape = choose_grid_shape(shapes, bounds)

    with limit_workers(workers):
        if offsets is None:
            solver_bytes = estimate_search_bytes(grid_shape, tap_budget)
        else:
            solver_bytes = estimate_fit_bytes(grid_shape, list(map(len, offsets)), restart_count)
        _checks.require_memory(
            estimate_signal_bytes(shapes, has_input=x is not None) + solver_bytes,
            f"fitting a chain to y of shape {max((pair.y.shape for pair in pairs), key=math.prod)}",
        )

        pairs, weight_exponent = normalize_pairs(pairs)
        if centred:
            pairs = [SignalPair(wrap_filters(pairs[0].y[None], shapes[0])[0])]
        moments = compute_moments(pairs, bounds)
        if offsets is None:
            fit = search_supports(moments, tap_budget, bounds, restart_count, max_iter, tol, generator)
        else:
            fit = _run_restarts(moments, offsets, restart_count, max_iter, tol, generator)
        is_uncorrelated = moments.energy and not fit.weight
        if preserve_sum and x is None:
            fit = _preserve_sum(fit, pairs[0].y, max_iter, tol)
        error = _measure_relative_error(fit.to_chain(), pairs, moments.energy)

    if is_uncorrelated:
        warn_convergence(
            "no chain on these supports correlates with y; is the kernel's origin at index 0, or is it centred?"
        )
    chain = Chain(fit.offsets, fit.kernels, restore_weight(fit.weight, weight_exponent))
    return ChainResult(chain, error, np.array(fit.history))
