"""Algorithm 1 of Chabiron et al.: alternating least squares (ALS) over the kernels of a chain.

    (P_0)  minimise |y - weight * h^1 * ... * h^K * x|^2,  with supp(h^k) in S_k and |h^k| = 1

The paper's lambda is `weight`, its h^k is `kernels[k]`, and its S_k is `supports[k]`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fastsep._types import Array
from fastsep.backends.cpu.linalg.chain_systems import ChainSpectra
from fastsep.banks.chain import Chain
from fastsep.banks.factoring import normalize_filters
from fastsep.chains.moments import Moments
from fastsep.chains.normal_equations import Support, build_normal_equations, solve_minimum_norm

type SupportSelector = Callable[[ChainFit, ChainSpectra, int], Support]

_ZERO_SUM = 1e-13  # the rounding error of the sum of a unit-norm kernel


def run_als(
    fit: ChainFit, max_iter: int, tol: float = 0, window: int = 1, select_support: SupportSelector | None = None
) -> None:
    """Algorithm 1: sweep over the kernels until `fit` has converged, or has had `max_iter` sweeps in all.

    The paper's supports are fixed; `select_support` may replace one before its kernel is updated.
    """
    spectra = fit.transform_kernels()
    while fit.sweep_count < max_iter and not fit.has_converged(tol, window):
        for k in range(len(fit.kernels)):
            support = fit.supports[k] if select_support is None else select_support(fit, spectra, k)
            update_kernel(fit, spectra, k, support)
        fit.history.append(fit.relative_error)


def update_kernel(fit: ChainFit, spectra: ChainSpectra, k: int, support: Support) -> None:
    """Update h^k and the weight with a minimiser of (P_k): |y - weight * h * x^k|^2, with h on `support`.

    x^k is x convolved with all the other kernels (equation 5). A `target_sum` is one linear constraint on h.
    """
    normal_matrix, right_hand_side = build_normal_equations(fit.moments, spectra, k, support)
    solution = solve_minimum_norm(normal_matrix, right_hand_side)
    squared_error = fit.moments.energy - solution.dot(right_hand_side)
    if (required_sum := fit.compute_required_sum(k)) is not None:
        direction = solve_minimum_norm(normal_matrix, np.ones(len(solution)))
        deficit = required_sum - solution.sum()
        solution = solution + direction * (deficit / direction.sum())
        squared_error += deficit**2 / direction.sum()
    weight = math.sqrt(solution.dot(solution))
    if squared_error < fit.squared_error and weight > 0:  # a step that lowers nothing, or rounds upwards, is discarded
        fit.kernels[k] = solution / weight
        fit.weight = weight
        fit.supports[k] = support
        fit.squared_error = squared_error
    spectra.set_kernel(k, fit.supports[k].tap_twiddles, fit.kernels[k])


class ChainFit:
    """The variables of (P_0), and the relative error after each sweep. The initial weight is zero."""

    def __init__(self, moments: Moments, supports: Sequence[Support], kernels: Sequence[Array]) -> None:
        self.moments = moments
        self.supports = list(supports)
        self.kernels = [normalize_filters(kernel[None])[0] for kernel in kernels]
        self.weight = 0.0
        self.squared_error = moments.energy
        self.history: list[float] = []
        self.target_sum: float | None = None  # of the chain's taps, which the paper does not constrain

    @property
    def sweep_count(self) -> int:
        return len(self.history)

    @property
    def offsets(self) -> list[Array]:
        return [support.offsets for support in self.supports]

    @property
    def relative_error(self) -> float:
        return math.sqrt(max(self.squared_error, 0) / self.moments.energy) if self.moments.energy else 0.0

    def has_converged(self, tol: float, window: int = 1) -> bool:
        """Whether the last `window` sweeps lowered the error by at most the fraction `tol` each."""
        if tol == 0 or len(self.history) <= window:
            return False
        return self.history[-1 - window] - self.history[-1] <= window * tol * self.history[-1]

    def compute_required_sum(self, k: int) -> float | None:
        """The sum of `weight * h^k` that gives the chain its `target_sum`; None if any does."""
        if self.target_sum is None:
            return None
        other_sums = [float(kernel.sum()) for index, kernel in enumerate(self.kernels) if index != k]
        return None if any(abs(total) < _ZERO_SUM for total in other_sums) else self.target_sum / math.prod(other_sums)

    def transform_kernels(self) -> ChainSpectra:
        """The kernels' spectra. They are large, so a fit does not keep them between runs."""
        return ChainSpectra(self.moments.grid_shape, [support.tap_twiddles for support in self.supports], self.kernels)

    def compute_output_norm(self) -> float:
        """|h^1 * ... * h^K * x|, without the weight."""
        spectra = self.transform_kernels()
        composition = spectra.multiply_other_kernels(0) * spectra.get_kernel_spectrum(0)
        return math.sqrt(np.sum(self.moments.power * np.abs(composition) ** 2))

    def to_chain(self) -> Chain:
        return Chain(self.offsets, self.kernels, self.weight)


def initialize_fit(moments: Moments, supports: Sequence[Support], rng: np.random.Generator) -> ChainFit:
    """The first line of Algorithm 1, with Gaussian kernels."""
    return ChainFit(moments, supports, [rng.standard_normal(len(support.offsets)) for support in supports])


def constrain_sum(fit: ChainFit, target_sum: float, max_iter: int, tol: float) -> ChainFit:
    """A new run from the kernels of `fit`, in which the chain's taps sum to `target_sum`.

    It starts with an update of the kernel at which the constraint costs least. Imposed from a random start,
    the constraint would keep each kernel's sum from changing sign.
    """
    starts = []
    for k, support in enumerate(fit.supports):
        start = ChainFit(fit.moments, fit.supports, fit.kernels)
        start.target_sum = target_sum
        if start.compute_required_sum(k) is not None:
            start.squared_error = math.inf
            update_kernel(start, start.transform_kernels(), k, support)
        if not start.weight:  # the chain of zeros is feasible for a zero sum alone
            start.squared_error = math.inf if target_sum else fit.moments.energy
        starts.append(start)
    (best_start,) = select_best_fits(starts, 1)
    run_als(best_start, max_iter, tol)
    return best_start


def select_best_fits(fits: Sequence[ChainFit], count: int) -> list[ChainFit]:
    """The `count` fits with the lowest error, the best first."""
    return sorted(fits, key=lambda fit: fit.relative_error)[:count]
