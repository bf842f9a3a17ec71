"""Learning by split updates (Quesada's thesis, section 3), and its non-separable baseline (2.10).

One iteration of the ADMM coder alternates with one ADMM iteration for each factor of the filters.
They exchange their auxiliary variables: the sparse maps `y`, and the projected factors `g`.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import iadd

import numpy as np

from fastsep import _checks
from fastsep._types import Array, Shape
from fastsep.backends.common.periodic import index_support, wrap_filters
from fastsep.backends.cpu.linalg.normal_equations import (
    accumulate_gram,
    complete_hermitian,
    pad_column_count,
    scatter_codes,
    solve_conjugate_gradients,
)
from fastsep.backends.cpu.runtime.parallel import map_parallel
from fastsep.backends.cpu.transforms.fft import FftPlan, get_fft_plan
from fastsep.backends.filter_structure import multiply_factors
from fastsep.backends.protocol import SparseCodes
from fastsep.banks.base import Bank
from fastsep.banks.factoring import normalize_filters
from fastsep.banks.registry import select_by_prefix
from fastsep.banks.separable import SeparableBank
from fastsep.coding.solvers.admm import Admm, compute_periodic_grid
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.methods.dense_codes import DenseCodesLearner, create_coding_problems, require_map_memory
from fastsep.learning.methods.iterate import FilterIterate
from fastsep.learning.problem import LearningProblem
from fastsep.learning.state import State, add_prefix

# The rho of a filter update, over the mean energy of a map.
_SEPARABLE_RHO = 2.0
_DENSE_RHO = 1.0
# The rho of the coder is an affine function of lam over its default.
_CODER_RHO_SLOPE = 3.3
_CODER_RHO_OFFSET = 0.5
_PARTIAL_SUM_COUNT = 4  # over the images; it is fixed, so that results do not depend on the thread count


class FactorUpdate:
    """ADMM for filters that are free on a periodic grid, and split from their projection (3.3).

    In the thesis's symbols, `projected` is g, `_dual` is f, and `spectra` is the DFT of v, as `(frequencies, K)`.
    Filters with channels put that axis first in `spectra`, since each channel has a system of its own.
    """

    def __init__(self, filters: Array, grid_shape: Shape, cg_tol: float) -> None:
        self.projected = filters.copy()
        self._cg_tol = cg_tol
        self._rho = 0.0
        self._ndim = len(grid_shape)
        self._support = (..., *index_support(filters.shape[-self._ndim :], grid_shape)[1:])
        wrapped = wrap_filters(filters.reshape(-1, *filters.shape[-self._ndim :]), grid_shape)
        self._dual = np.zeros((*filters.shape[: -self._ndim], *grid_shape), filters.dtype)
        self.spectra = self._compute_spectra(wrapped.reshape(self._dual.shape))  # the warm start of each solve

    def _get_fft_plan(self) -> FftPlan:
        return get_fft_plan(self._dual.shape, self._dual.dtype, tuple(range(self._dual.ndim)[-self._ndim :]))

    def _compute_spectra(self, filters: Array) -> Array:
        spectra = self._get_fft_plan().compute_fft(filters).reshape(*filters.shape[: -self._ndim], -1)
        return np.moveaxis(spectra, 0, -1).copy()

    def update_free_filters(self, systems: Array, right_sides: Array, rho: float, *, is_gram: bool) -> Array:
        """Given, for each frequency, `U^H U` (or `U`, unless `is_gram`) and `U^H b`. Returns v + f, to be projected."""
        self._dual *= self._rho / rho
        self._rho = rho
        # 3.17: the least-squares update of v, towards g - f.
        anchor = -self._dual
        anchor[self._support] += self.projected
        right_sides = right_sides + rho * self._compute_spectra(anchor)
        for channel in np.ndindex(self.spectra.shape[:-2]):
            solve_conjugate_gradients(
                systems, rho, right_sides[channel], self.spectra[channel], self._cg_tol, is_gram=is_gram
            )
        fft_plan = self._get_fft_plan()
        self._dual += fft_plan.compute_inverse_fft(np.moveaxis(self.spectra, -1, 0).reshape(fft_plan.spectrum.shape))
        return self._dual[self._support]

    def set_projection(self, projected: Array) -> None:
        """3.8 and 3.6: g is the projection of v + f, and f becomes f + v - g."""
        self.projected = projected
        self._dual[self._support] -= projected

    def replace_filters(self, filters: Array, is_changed: Array) -> None:
        self.projected = filters.copy()
        self._dual[is_changed] = 0

    def get_state(self) -> State:
        return {"g": self.projected, "v": self.spectra, "f": self._dual, "rho": self._rho}

    def load_state(self, state: State) -> None:
        self.projected[...] = state["g"]
        self.spectra[...] = state["v"]
        self._dual[...] = state["f"]
        self._rho = state["rho"]


def compute_line_grams(
    codes: Sequence[SparseCodes], targets: Sequence[Array], factors: Sequence[Array], axis: int
) -> Array:
    """3.10 to 3.15: for each frequency along `axis`, the upper triangle of `[U b]^H [U b]`, summed over all lines.

    `U` holds the maps, convolved with the other factors (u' in 3.3). The positions of `codes` index the `targets`.
    """
    grid_shape = targets[0].shape
    dtype = targets[0].dtype
    ndim = len(grid_shape)
    filter_count = len(factors[0])
    identity = np.ones((filter_count, 1), dtype)
    other_factors = multiply_factors([identity if index == axis else factor for index, factor in enumerate(factors)])
    # The buffer holds whole lines along `axis`, with the K maps and the target of a pixel side by side.
    column_count = pad_column_count(filter_count + 1, dtype)
    buffer_axes = [*range(axis), *range(axis + 1, ndim), axis]
    buffer_shape = (*(grid_shape[index] for index in buffer_axes), column_count)
    image_order = (*np.argsort(buffer_axes).tolist(), ndim)

    def compute_partial_sum(first_image: int) -> Array:
        fft_plan = get_fft_plan(buffer_shape, dtype, (ndim - 1,))
        frequency_count = fft_plan.spectrum.shape[-2]
        image_view = fft_plan.signal.transpose(image_order)
        grams = np.zeros((frequency_count, filter_count + 1, filter_count + 1), complex)
        for image_index in range(first_image, len(targets), _PARTIAL_SUM_COUNT):
            fft_plan.memory[...] = 0
            image_view[..., filter_count] = targets[image_index]
            scatter_codes(fft_plan.memory, image_view, other_factors, codes[image_index])
            accumulate_gram(fft_plan.compute_fft().reshape(-1, frequency_count, column_count), grams)
        return grams

    return reduce(iadd, map_parallel(compute_partial_sum, min(_PARTIAL_SUM_COUNT, len(targets))))


def _compute_common_grid(problem: LearningProblem, data: TrainingSet) -> Shape:
    max_shape = np.max(list(data.shapes), axis=0)
    if problem.boundary == "wrap" and (len(data.shapes) > 1 or (max_shape < problem.size).any()):
        raise ValueError(
            'method="split" with boundary="wrap" needs images of one shape, no smaller than the filters; '
            'use boundary="constant" or method="apg"'
        )
    min_grid_shape = tuple(np.maximum(max_shape, problem.size).tolist())
    return compute_periodic_grid(min_grid_shape, problem.size, problem.boundary, problem.backend)


class SplitLearner(DenseCodesLearner[Admm]):
    """Unknown pixels, and those outside an image, enter the filter update at their current estimate.

    Separable filters with channels or constraints, whose factors are coupled, get the dense update with their
    projection. So do those of signals, which have only one line.
    """

    def __init__(self, problem: LearningProblem, data: TrainingSet, bank: Bank) -> None:
        self._grid_shape = _compute_common_grid(problem, data)
        has_independent_factors = bank.ndim > 1 and bank.n_channels is None and not problem.constraints.get_names()
        self._is_separable = isinstance(bank, SeparableBank) and has_independent_factors
        if self._is_separable:
            gram_bytes = (_PARTIAL_SUM_COUNT + 2) * max(self._grid_shape) // 2 * (len(bank) + 1) ** 2 * 16
            _checks.require_memory(gram_bytes, f'keeping the Gram matrices of method="split" for {len(bank)} filters')
        grid_pixel_count = len(data.images) * math.prod(self._grid_shape)
        require_map_memory(data, bank, grid_pixel_count, 2.2 if self._is_separable else 3.3)

        coder_rho = (_CODER_RHO_SLOPE * problem.lam / data.default_lam + _CODER_RHO_OFFSET) * data.max_weight
        solvers = [
            Admm(coding_problem, None, rho=coder_rho, grid_shape=self._grid_shape)
            for coding_problem in create_coding_problems(problem, data, bank)
        ]
        super().__init__(problem, data, solvers, bank)
        factor_grids = [(length,) for length in self._grid_shape] if self._is_separable else [self._grid_shape]
        self._factor_updates = [
            FactorUpdate(factor, grid_shape, problem.cg_tol)
            for factor, grid_shape in zip(self._get_factors(bank), factor_grids, strict=True)
        ]
        filter_spectra = self._factor_updates[0].spectra
        spectrum_count = 0 if self._is_separable else len(data.images)
        self._map_spectra = np.empty((spectrum_count, len(bank), filter_spectra.shape[-2]), filter_spectra.dtype)

    def _get_factors(self, bank: Bank) -> tuple[Array, ...]:
        """For the dense update, the filters count as one factor."""
        return bank.factors if self._is_separable and isinstance(bank, SeparableBank) else (bank.to_dense(),)

    def _compute_target(self, image_index: int) -> Array:
        solver = self._solvers[image_index]
        if solver.loss.weights is None:
            return solver.image
        return solver.synthesis + solver.compute_weighted_residual() / self._data.max_weight

    def _get_grid_codes(self, image_index: int) -> SparseCodes:
        codes = self._codes[image_index]
        image_shape = self._solvers[image_index].support
        if image_shape == self._grid_shape:
            return codes
        positions = np.ravel_multi_index(np.unravel_index(codes.positions, image_shape), self._grid_shape)
        return codes._replace(positions=np.asarray(positions))

    def _update_separable_filters(self, targets: list[Array]) -> Bank:
        """3.3: the factors in turn, each with the latest values of the others."""
        codes = map_parallel(self._get_grid_codes, len(targets))
        rho = _SEPARABLE_RHO * float(self.map_energies.mean())
        for axis, factor_update in enumerate(self._factor_updates):
            factors = [update.projected for update in self._factor_updates]
            upper_triangles = self._problem.communicator.reduce_sum(compute_line_grams(codes, targets, factors, axis))
            grams = complete_hermitian(upper_triangles, self._data.dtype)
            free_factor = factor_update.update_free_filters(grams[:, :-1, :-1], grams[:, :-1, -1], rho, is_gram=True)
            factor_update.set_projection(normalize_filters(free_factor))
        return SeparableBank(*(update.projected for update in self._factor_updates))

    def _update_dense_filters(self, targets: list[Array]) -> Bank:
        """2.10. A frequency has one row for each image, so only ranks that must share them form Gram matrices."""
        communicator = self._problem.communicator
        systems = self._map_spectra.transpose(2, 0, 1)
        sum_dtype = np.dtype(complex) if communicator.uses_mpi else systems.dtype

        (update,) = self._factor_updates
        filter_count, frequency_count = self._map_spectra.shape[1:]

        def compute_partial_sum(first_image: int) -> Array:
            """Fill `_map_spectra`, and return the conjugate of `U^H b`."""
            fft_plan = get_fft_plan(self._grid_shape, self._data.dtype)
            products = np.zeros((filter_count, self.bank.n_channels or 1, frequency_count), sum_dtype)
            for image_index in range(first_image, len(targets), _PARTIAL_SUM_COUNT):
                channels = targets[image_index].reshape(-1, *self._grid_shape)
                conjugate_target = np.stack([fft_plan.compute_fft(channel).ravel().conj() for channel in channels])
                for filter_index, spectrum in enumerate(self._map_spectra[image_index]):
                    spectrum[...] = fft_plan.compute_fft(self._solvers[image_index].maps[filter_index]).ravel()
                    products[filter_index] += spectrum * conjugate_target
            return products

        products = reduce(iadd, map_parallel(compute_partial_sum, min(_PARTIAL_SUM_COUNT, len(targets))))
        right_sides = np.moveaxis(communicator.reduce_sum(products).conj(), 0, -1).reshape(update.spectra.shape)
        right_sides = right_sides.astype(systems.dtype)
        if communicator.uses_mpi:
            gram_bytes = 3 * frequency_count * filter_count**2 * 16
            _checks.require_memory(gram_bytes, 'keeping the Gram matrices of method="split" for dense filters')
            rows = systems.astype(sum_dtype)
            systems = communicator.reduce_sum(rows.conj().swapaxes(1, 2) @ rows).astype(systems.dtype)
        rho = _DENSE_RHO * float(self.map_energies.mean())
        free_filters = update.update_free_filters(systems, right_sides, rho, is_gram=communicator.uses_mpi)
        bank = self._problem.project(free_filters, self.bank)
        update.set_projection(bank.to_dense())
        return bank

    def run_iteration(self) -> float:
        """Section 3.2: the interleaving of the coder and the filter update."""
        self._update_codes()
        if not self.map_energies.any():
            return self._set_bank(self.bank)
        targets = map_parallel(self._compute_target, len(self._solvers))
        bank = self._update_separable_filters(targets) if self._is_separable else self._update_dense_filters(targets)
        return self._set_bank(bank)

    def replace_filters(self, iterate: FilterIterate, is_changed: Array, shifts: Array) -> None:
        for update, factor in zip(self._factor_updates, self._get_factors(iterate.bank), strict=True):
            update.replace_filters(factor, is_changed)
        super().replace_filters(iterate, is_changed, shifts)

    def get_state(self) -> State:
        state = dict(super().get_state())
        for axis, update in enumerate(self._factor_updates):
            state |= add_prefix(update.get_state(), f"update_{axis}.")
        return state

    def load_state(self, state: State) -> None:
        super().load_state(state)
        for axis, update in enumerate(self._factor_updates):
            update.load_state(select_by_prefix(state, f"update_{axis}."))
