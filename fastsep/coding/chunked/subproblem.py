"""The tasks of a chunked solve. Codes come and go with their positions in the whole maps."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import ImageAxes, resize_image_axes
from fastsep._monitor import Monitor, Step
from fastsep._regions import (
    Region,
    compute_margins,
    convert_to_image_region,
    dilate_region,
    get_region_shape,
    locate_region,
)
from fastsep._types import Array
from fastsep.backends import get_backend
from fastsep.backends.common.schedule import SweepSettings, create_schedule
from fastsep.backends.protocol import SparseCodes, WeightedImages
from fastsep.banks.base import Bank
from fastsep.banks.code_arrays import (
    add_codes,
    concatenate_codes,
    convert_to_ranges,
    crop_codes,
    embed_codes,
    find_codes,
    select_codes,
)
from fastsep.coding.chunked.layout import Subdomain, get_image_indices
from fastsep.coding.chunked.target import BlockReader, PixelBlocks
from fastsep.coding.problem import CodingProblem, create_problem
from fastsep.coding.recordings.merging import MergingSolver, may_merge_codes
from fastsep.coding.solvers.base import MIN_COLD_ITERATIONS, Solver, run_solver
from fastsep.coding.solvers.working_set import WorkingSetSolver
from fastsep.coding.target import Target
from fastsep.penalties.regularizer import Regularizer

_MIN_SEAM_ITERATIONS = 5  # a new seam may be within the gap, and still be visibly worse than the chunks
_EXCLUDING_WEIGHT = 2.0**24  # the l1 weight of a code that is no unknown of the subproblem


class Blocks(NamedTuple):
    """What a task needs of its extent."""

    pixels: PixelBlocks
    l1_weights: Array | None  # broadcastable to the extent's maps


class Budget(NamedTuple):
    tol: float
    max_iter: int
    is_first_pass: bool = False


class Update(NamedTuple):
    region: Region
    codes: SparseCodes  # which replace all those of the region
    iteration_count: int


def _mark_codes(codes: SparseCodes, shape: tuple[int, ...], region: Region) -> Array:
    is_inside = np.zeros(len(codes.values), bool)
    is_inside[find_codes(codes.positions, shape, convert_to_ranges(region))] = True
    return is_inside


def _create_solver(problem: CodingProblem, initial_codes: SparseCodes | None, budget: Budget) -> Solver:
    """The whole problem's gap follows its worst code, so a small gap of the subproblem alone would not do."""
    solver = WorkingSetSolver(problem, initial_codes, budget.tol, bounds_violations=True)
    merges_codes = initial_codes is None and may_merge_codes(problem, budget.tol)
    return MergingSolver(solver, problem, budget.tol) if merges_codes else solver


@dataclass(frozen=True)
class Subproblems:
    """It is picklable, so its methods serve as tasks. `lam` is in the solver's units."""

    reader: BlockReader
    axes: ImageAxes
    bank: Bank
    boundary: str
    lam: float
    relative_lams: Array | None  # for each set of maps
    positive: bool

    def add_margins(self, region: Region) -> Region:
        """For a region of codes, the pixels that they reach, or its *extent*; and the other way round."""
        maps = self.axes.maps
        return dilate_region(
            region, compute_margins(self.bank.size, maps), maps.shape, is_periodic=self.boundary == "wrap"
        )

    def _get_block_axes(self, extent: Region) -> ImageAxes:
        return resize_image_axes(self.axes, get_region_shape(extent))

    def _crop_codes(self, codes: SparseCodes, extent: Region) -> SparseCodes:
        """With positions in the extent's stack."""
        codes = crop_codes(codes, self.axes.maps.shape, convert_to_ranges(extent))
        return codes._replace(positions=self._get_block_axes(extent).maps.to_stack_positions(codes.positions))

    def _gather_codes(self, extent: Region, chunk_codes: Sequence[SparseCodes]) -> SparseCodes:
        """Those that reach the extent."""
        reach = self.add_margins(extent)
        shape = self.axes.maps.shape
        return concatenate_codes([select_codes(codes, _mark_codes(codes, shape, reach)) for codes in chunk_codes])

    def _create_target(self, extent: Region, blocks: Blocks) -> Target:
        return self.reader.create_target(convert_to_image_region(extent, self.axes), blocks.pixels)

    def _subtract_codes(self, target: Target, extent: Region, codes: SparseCodes) -> Target:
        if not len(codes.values):
            return target
        reach = self.add_margins(extent)
        stack_shape = self._get_block_axes(reach).maps.stack_shape
        operator = self.bank.get_operator(codes.values.dtype)
        synthesis = operator.synthesize_codes(self._crop_codes(codes, reach), stack_shape, self.boundary)
        synthesis = synthesis[self._locate_in_stack(extent, reach)]
        residual = get_backend().subtract_arrays(target.high.reshape(synthesis.shape), synthesis)
        return target._replace(high=residual.reshape(target.high.shape))

    def _locate_in_stack(self, inner: Region, outer: Region) -> Any:
        """An index into the stack of `outer`."""
        intervals = locate_region(inner, outer)
        return ..., *(intervals[axis] for axis in self.axes.maps.spatial_axes)

    def _create_problem(self, region: Region, extent: Region, target: Target, blocks: Blocks) -> CodingProblem:
        """On the pixels of `extent`, for the codes of `region`."""
        axes = self._get_block_axes(extent)
        l1_weights = None if blocks.l1_weights is None else axes.maps.to_stack(blocks.l1_weights)
        if self.relative_lams is not None:
            lams = self.relative_lams[get_image_indices(self.axes.maps, extent)].reshape(1, -1, *(1,) * self.bank.ndim)
            l1_weights = lams if l1_weights is None else l1_weights * lams
        if region != extent:
            is_unknown = np.zeros((1, 1, *axes.maps.spatial_shape), bool)
            is_unknown[self._locate_in_stack(region, extent)] = True
            real = target.high.dtype.type
            l1_weights = np.where(is_unknown, real(1) if l1_weights is None else l1_weights, real(_EXCLUDING_WEIGHT))
        regularizer = Regularizer(self.lam, l1_weights=l1_weights, positive=self.positive)
        return create_problem(target, axes, self.bank, self.boundary, regularizer, get_backend())

    def _run_solver(
        self, solver: Solver, extent: Region, budget: Budget, min_iterations: int
    ) -> tuple[SparseCodes, int]:
        def stop_at_budget(step: Step) -> None:
            if step.n_iter >= budget.max_iter:
                raise StopIteration

        monitor = Monitor("encode", "gap", budget.tol, sys.maxsize, callback=stop_at_budget)  # only the caller warns
        run_solver(solver, monitor, min_iterations, 1.0)
        codes = solver.get_codes()
        positions = self._get_block_axes(extent).maps.from_stack_positions(codes.positions)
        codes = SparseCodes(codes.filters, positions, codes.values.astype(self.reader.summary.dtype, copy=False))
        return embed_codes(codes, extent, self.axes.maps.shape), len(monitor.steps)

    def solve_chunk(self, chunk: Region, budget: Budget, blocks: Blocks) -> Update:
        """From no codes, and as if the chunk's extent were the whole image. The codes near its seams are not final."""
        extent = self.add_margins(chunk)
        solver = _create_solver(
            self._create_problem(extent, extent, self._create_target(extent, blocks), blocks), None, budget
        )
        codes, iteration_count = self._run_solver(solver, extent, budget, MIN_COLD_ITERATIONS)
        return Update(chunk, select_codes(codes, _mark_codes(codes, self.axes.maps.shape, chunk)), iteration_count)

    def solve_subdomain(
        self, subdomain: Subdomain, budget: Budget, blocks: Blocks, *chunk_codes: SparseCodes
    ) -> Update:
        """Minimise the objective over the free codes, with all others fixed.

        That alone would leave violations of optimality in the codes next to the free ones. So each code `u` of the
        ring gets an increment `v`, at the price `|u| + |v|`, which is at least `|u + v|`: the objective still falls.
        """
        shape = self.axes.maps.shape
        extent = self.add_margins(subdomain.region)
        codes = self._gather_codes(extent, chunk_codes)
        is_free = _mark_codes(codes, shape, subdomain.free)
        fixed_codes = select_codes(codes, ~is_free)
        initial_codes = self._crop_codes(select_codes(codes, is_free), extent)
        target = self._subtract_codes(self._create_target(extent, blocks), extent, fixed_codes)
        solver = _create_solver(self._create_problem(subdomain.region, extent, target, blocks), initial_codes, budget)
        del target  # the working set has its own copy
        min_iterations = _MIN_SEAM_ITERATIONS if budget.is_first_pass else 0
        codes, iteration_count = self._run_solver(solver, extent, budget, min_iterations)
        codes = add_codes(codes, fixed_codes, len(self.bank))
        return Update(
            subdomain.region, select_codes(codes, _mark_codes(codes, shape, subdomain.region)), iteration_count
        )

    def apply_updates(self, chunk: Region, codes: SparseCodes, *updates: Update) -> SparseCodes:
        """The new codes of a chunk."""
        shape = self.axes.maps.shape
        is_replaced = np.zeros(len(codes.values), bool)
        for update in updates:
            is_replaced |= _mark_codes(codes, shape, update.region)
        new_codes = [select_codes(update.codes, _mark_codes(update.codes, shape, chunk)) for update in updates]
        return concatenate_codes([select_codes(codes, ~is_replaced), *new_codes])

    def _sum_residuals(self, chunk: Region, extent: Region, target: Target, residual: Target) -> tuple[Array, Array]:
        """`sum(w r^2)` and `sum(w r b)` over the chunk's own pixels, for each set of maps."""
        backend = get_backend()
        axes = self._get_block_axes(extent)
        core = self._locate_in_stack(chunk, extent)
        images = np.ascontiguousarray(axes.group_channels(target.high)[core])
        residuals = np.ascontiguousarray(axes.group_channels(residual.high)[core])
        weights = None if target.weights is None else np.ascontiguousarray(axes.group_channels(target.weights)[core])
        inner_products = [
            backend.compute_inner_product(residuals[index], images[index], None if weights is None else weights[index])
            for index in range(len(images))
        ]
        return backend.compute_squared_norms(residuals, weights), np.array(inner_products)

    def measure_chunk(self, chunk: Region, blocks: Blocks, *chunk_codes: SparseCodes) -> Array:
        """The `IMAGE_STATISTICS` of the chunk's own pixels and codes."""
        extent = self.add_margins(chunk)
        codes = self._gather_codes(extent, chunk_codes)
        target = self._create_target(extent, blocks)
        residual = self._subtract_codes(target, extent, codes)
        squared_norms, inner_products = self._sum_residuals(chunk, extent, target, residual)
        del target

        problem = self._create_problem(chunk, extent, residual, blocks)
        data = WeightedImages(problem.images, problem.loss.weights)
        working_set = get_backend().create_working_set(problem.operator, data, self.boundary, problem.regularizer)
        schedule = create_schedule(len(problem.images), sys.float_info.max, SweepSettings(0, 1.0))  # it lists no code
        del residual, problem, data  # the working set has its own copy
        own_codes = select_codes(codes, _mark_codes(codes, self.axes.maps.shape, chunk))
        working_set.set_codes(self._crop_codes(own_codes, extent))
        working_set.scan_residual(schedule)
        statistics = working_set.get_statistics()
        statistics["squared_residual"] = squared_norms
        statistics["residual_dot_target"] = inner_products
        return statistics
