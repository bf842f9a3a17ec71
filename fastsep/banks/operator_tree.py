"""The operators of a bank and of its parts, and the choice between applying it whole and part by part."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np

from fastsep._types import Array, Shape
from fastsep.backends.common.byte_cache import ByteBoundedCache
from fastsep.backends.filter_structure import FilterStructure
from fastsep.backends.protocol import (
    Backend,
    ConvolutionOperator,
    FilteringJob,
    PlannedFiltering,
    PlannedSynthesis,
    PlanningOperator,
)
from fastsep.banks.complex_filters import filter_complex

MAX_CACHED_PLANS = 4


def _refuse_options(backend: Backend, method: str, *, is_partial: bool = False) -> None:
    if method == "fft" or is_partial:
        option = 'method="fft"' if method == "fft" else 'stride and no mode="valid"'
        raise NotImplementedError(f'device="{backend.name}" takes no {option}; use device="cpu"')


class OperatorTree:
    """Real `filters`, which may also be given as consecutive `parts` of smaller sizes or faster structures."""

    def __init__(self, filters: FilterStructure, size: Shape, parts: Sequence[OperatorTree] = ()) -> None:
        self.filters = filters
        self._size = size
        self._parts = parts
        self._operators: dict[tuple[Backend, np.dtype], ConvolutionOperator] = {}
        self._plans: ByteBoundedCache[tuple[FilteringJob, np.dtype], PlannedFiltering] = ByteBoundedCache(
            0, MAX_CACHED_PLANS
        )

    def get_operator(self, dtype: np.dtype, backend: Backend) -> ConvolutionOperator:
        if (backend, dtype) not in self._operators:
            self._operators[backend, dtype] = backend.create_operator(self.filters, self._size, dtype)
        return self._operators[backend, dtype]

    @cached_property
    def _part_slices(self) -> list[slice]:
        ends = np.cumsum([part.filters.filter_count for part in self._parts]).tolist()
        return [slice(end - part.filters.filter_count, end) for part, end in zip(self._parts, ends, strict=True)]

    def plan_filtering(self, job: FilteringJob, dtype: np.dtype, backend: Backend) -> PlannedFiltering:
        if backend.name == "cpu":
            return self._plans.get_or_create((job, dtype), partial(self._select_filtering, job, dtype, backend))
        _refuse_options(backend, job.method, is_partial=job.output_shape != job.stack_shape[1:])
        operator = self.get_operator(dtype, backend)
        return PlannedFiltering(
            0.0, lambda stack, out: operator.correlate_images(stack, job.mode, out, flip_filters=job.flip_filters)
        )

    def _select_filtering(self, job: FilteringJob, dtype: np.dtype, backend: Backend) -> PlannedFiltering:
        whole_plan = cast(PlanningOperator, self.get_operator(dtype, backend)).plan_filtering(job)
        part_plans = [part.plan_filtering(job, dtype, backend) for part in self._parts]
        seconds = sum(plan.seconds for plan in part_plans)
        if not part_plans or whole_plan.seconds <= seconds:
            return whole_plan
        part_slices = self._part_slices

        def run_parts(stack: Array, out: Array) -> None:
            stack = np.ascontiguousarray(stack, dtype)
            for plan, part_slice in zip(part_plans, part_slices, strict=True):
                plan.run(stack, out[part_slice])

        def run_complex_parts(stack: Array, out: Array) -> bool:
            stack = np.ascontiguousarray(stack, dtype)
            for plan, part_slice in zip(part_plans, part_slices, strict=True):
                filter_complex(plan, stack, out[part_slice.start // 2 : part_slice.stop // 2], job, backend)
            return True

        return PlannedFiltering(seconds, run_parts, run_complex=run_complex_parts)

    def plan_synthesis(
        self, maps: Array, mode: str, method: str, dtype: np.dtype, backend: Backend
    ) -> PlannedSynthesis:
        operator = self.get_operator(dtype, backend)
        if backend.name != "cpu":
            _refuse_options(backend, method)
            return PlannedSynthesis(0.0, partial(operator.synthesize_maps, maps, mode))
        whole_plan = cast(PlanningOperator, operator).plan_synthesis(maps, mode, method)
        if not self._parts:
            return whole_plan
        part_plans = [
            part.plan_synthesis(maps[part_slice], mode, method, dtype, backend)
            for part, part_slice in zip(self._parts, self._part_slices, strict=True)
        ]

        def run_parts() -> Array:
            stack = part_plans[0].run()
            with np.errstate(over="ignore", invalid="ignore"):  # the caller checks that the result is finite
                for plan in part_plans[1:]:
                    stack += plan.run()
            return stack

        seconds = sum(plan.seconds for plan in part_plans)
        return whole_plan if whole_plan.seconds <= seconds else PlannedSynthesis(seconds, run_parts)
