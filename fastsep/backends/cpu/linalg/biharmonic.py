"""Biharmonic interpolation: conjugate gradients on the squared Laplacian, over the registers near holes only."""

from typing import Any, NamedTuple

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_inline, compile_kernel, compile_subroutine
from fastsep.backends.cpu.convolution.padding import copy_range
from fastsep.backends.cpu.runtime.buffers import compute_row_pitch
from fastsep.backends.cpu.runtime.parallel import ScratchSize, run_kernel
from fastsep.backends.cpu.runtime.simd import compare_greater, count_lanes, fma, make_zeros, reduce_sum, select_greater
from fastsep.backends.cpu.runtime.simd_memory import load_vector, store_vector
from fastsep.backends.cpu.runtime.task_queue import TaskQueue, claim_tasks

_MAX_DEPTH = 16  # the distance from a known pixel beyond which the first iterations need not propagate
_WIDE_HOLE_DEPTH = 12  # from which the initial value is the harmonic interpolation
_MIN_ENERGY_DECREASE = 0.05  # relative, over the latter half of the iterations, for their number to double
_MAX_WORK = 1e9  # pixels times iterations, beyond which the number does not double
_SCRATCH_PLANE_COUNT = 6  # each inside a border of zeros


class _HoleDomain(NamedTuple):
    offsets: Array  # of the registers that hold or touch an unknown pixel
    row_stride: int
    degrees: Array  # each pixel's number of neighbours inside the image; 0 in the border
    holes: Array  # 1 at unknown pixels, else 0


@compile_inline
def _sum_neighbors(plane: Array, offset: int, row_stride: int) -> Any:
    horizontal = load_vector(plane, offset - 1) + load_vector(plane, offset + 1)
    return horizontal + (load_vector(plane, offset - row_stride) + load_vector(plane, offset + row_stride))


@compile_inline
def _compute_laplacian(plane: Array, offset: int, domain: _HoleDomain) -> Any:
    """Edges reflect, since the degree counts only neighbours inside the image."""
    degree = load_vector(domain.degrees, offset)
    laplacian = _sum_neighbors(plane, offset, domain.row_stride) - degree * load_vector(plane, offset)
    return select_greater(degree, 0, laplacian, 0)


@compile_subroutine
def _store_laplacian(plane: Array, domain: _HoleDomain, out: Array) -> Any:
    """Write the Laplacian to `out`, and return its squared norm."""
    squared_norm = make_zeros(out, 1)
    for offset in domain.offsets:
        laplacian = _compute_laplacian(plane, offset, domain)
        store_vector(out, offset, laplacian)
        squared_norm = fma(laplacian, laplacian, squared_norm)
    return reduce_sum(squared_norm)


@compile_subroutine
def _update_residual(plane: Array, step_size: Any, domain: _HoleDomain, residual: Array) -> Any:
    """Subtract `step_size` times the plane's Laplacian from `residual` in the holes, and return its squared norm."""
    squared_norm = make_zeros(plane, 1)
    for offset in domain.offsets:
        factor = load_vector(domain.holes, offset) * -step_size
        updated = fma(factor, _compute_laplacian(plane, offset, domain), load_vector(residual, offset))
        store_vector(residual, offset, updated)
        squared_norm = fma(updated, updated, squared_norm)
    return reduce_sum(squared_norm)


@compile_subroutine
def _measure_depth(domain: _HoleDomain, eroded: Array, laplacian: Array) -> int:
    """The largest distance from a known pixel, up to `_MAX_DEPTH`, by eroding the holes."""
    for offset in domain.offsets:
        store_vector(eroded, offset, load_vector(domain.holes, offset))
    for depth in range(_MAX_DEPTH):
        if _store_laplacian(eroded, domain, laplacian) == 0:
            return depth
        for offset in domain.offsets:
            interior = select_greater(0, load_vector(laplacian, offset), 0, load_vector(eroded, offset))
            store_vector(eroded, offset, interior)
    return _MAX_DEPTH


@compile_inline
def _add_scaled(factor: Any, scaled: Array, addend: Array, domain: _HoleDomain, out: Array) -> None:
    for offset in domain.offsets:
        store_vector(out, offset, fma(factor, load_vector(scaled, offset), load_vector(addend, offset)))


@compile_subroutine
def _compute_dirichlet_energy(plane: Array, domain: _HoleDomain) -> Any:
    """`-<plane, Laplacian(plane)>`, for a plane that is zero outside the holes."""
    product = make_zeros(plane, 1)
    for offset in domain.offsets:
        product = fma(load_vector(plane, offset), _compute_laplacian(plane, offset, domain), product)
    return -reduce_sum(product)


@compile_subroutine
def _solve_harmonic(solution: Array, domain: _HoleDomain, residual: Array, direction: Array, max_iter: int) -> None:
    """Conjugate gradients on Laplace's equation. Its solution continues a ramp, and never overshoots."""
    real = solution.dtype.type
    initial_squared_norm = _update_residual(solution, real(-1), domain, residual)
    squared_norm = initial_squared_norm
    conjugation = real(0)
    for _ in range(max_iter):
        if squared_norm <= 1e-7 * initial_squared_norm:
            break
        _add_scaled(conjugation, direction, residual, domain, direction)
        step_size = squared_norm / max(_compute_dirichlet_energy(direction, domain), real(1e-37))
        _add_scaled(step_size, direction, solution, domain, solution)
        previous_squared_norm = squared_norm
        squared_norm = _update_residual(direction, -step_size, domain, residual)
        conjugation = squared_norm / max(previous_squared_norm, real(1e-37))
    for offset in domain.offsets:
        store_vector(residual, offset, make_zeros(residual, 1))


@compile_subroutine
def _solve_biharmonic(
    solution: Array, domain: _HoleDomain, residual: Array, direction: Array, laplacian: Array, min_iter: int
) -> None:
    """Conjugate gradients on the energy of the Laplacian.

    In a photograph that energy soon levels off, and the exact solution would only overshoot. In a smooth field it
    keeps falling, so the number of iterations doubles for as long as it does.
    """
    real = solution.dtype.type
    energy = _store_laplacian(solution, domain, laplacian)
    initial_squared_norm = _update_residual(laplacian, real(1), domain, residual)
    squared_norm = initial_squared_norm
    conjugation = real(0)
    iteration = 0
    max_iter = min_iter
    halfway_energy = energy
    pixel_count = len(domain.offsets) * count_lanes(solution)
    while iteration < max_iter and squared_norm > 1e-12 * initial_squared_norm:
        _add_scaled(conjugation, direction, residual, domain, direction)
        step_size = squared_norm / max(_store_laplacian(direction, domain, laplacian), real(1e-37))
        _add_scaled(step_size, direction, solution, domain, solution)
        previous_squared_norm = squared_norm
        squared_norm = _update_residual(laplacian, step_size, domain, residual)
        conjugation = squared_norm / max(previous_squared_norm, real(1e-37))
        energy -= step_size * previous_squared_norm
        iteration += 1
        if iteration == max_iter // 2:
            halfway_energy = energy
        is_falling = halfway_energy - energy > _MIN_ENERGY_DECREASE * abs(energy)
        if iteration == max_iter and is_falling and 2 * iteration * pixel_count < _MAX_WORK:
            max_iter *= 2
            halfway_energy = energy


@compile_kernel
def _interpolate_planes(
    queue: TaskQueue, float_scratch: Array, int_scratch: Array, planes: Array, known: Array, row_stride: int
) -> None:
    _, height, width = planes.shape
    plane_size = (height + 2) * row_stride
    solution = float_scratch
    holes = float_scratch[plane_size:]
    degrees = float_scratch[2 * plane_size :]
    residual = float_scratch[3 * plane_size :]
    direction = float_scratch[4 * plane_size :]
    laplacian = float_scratch[5 * plane_size :]
    inside = laplacian  # 1 inside the image; it is needed only before the solve
    for plane_index in claim_tasks(queue):
        float_scratch[:] = 0
        for row in range(height):
            row_offset = (row + 1) * row_stride
            copy_range(planes[plane_index, row], 0, solution, row_offset, width)
            hole_row = holes[row_offset:]
            inside_row = inside[row_offset:]
            for column in range(width):
                hole_row[column] = not known[plane_index, row, column]
                inside_row[column] = 1
        register_count = 0
        for offset in range(row_stride, plane_size - row_stride, count_lanes(float_scratch)):
            store_vector(degrees, offset, load_vector(inside, offset) * _sum_neighbors(inside, offset, row_stride))
            nearby_holes = load_vector(holes, offset) + _sum_neighbors(holes, offset, row_stride)
            int_scratch[register_count] = offset
            register_count += compare_greater(nearby_holes, 0) != 0
        inside[:] = 0
        domain = _HoleDomain(int_scratch[:register_count], row_stride, degrees, holes)
        depth = _measure_depth(domain, direction, laplacian)
        if depth >= _WIDE_HOLE_DEPTH:
            _solve_harmonic(solution, domain, residual, direction, 2 * (height + width))
        _solve_biharmonic(solution, domain, residual, direction, laplacian, depth**2 + 3)
        for row in range(height):
            copy_range(solution, (row + 1) * row_stride, planes[plane_index, row], 0, width)


def interpolate_biharmonic(planes: Array, known: Array) -> None:
    """Improve, in place, the initial values of the unknown pixels of the contiguous `(planes, H, W)`."""
    row_stride = compute_row_pitch(planes.shape[2] + 1, planes.dtype)
    plane_size = (planes.shape[1] + 2) * row_stride
    scratch_size = ScratchSize(planes.dtype, _SCRATCH_PLANE_COUNT * plane_size, plane_size // 2)
    run_kernel(_interpolate_planes, len(planes), 500 * planes.size, scratch_size, planes, known, row_stride)
