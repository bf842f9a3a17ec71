"""The weighted smoothing spline on a regular grid (Whittaker's smoother), on the host."""

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel


@compile_kernel
def fit_smoothing_splines(values: Array, weights: Array, stiffness: float, splines: Array, factors: Array) -> None:
    """Fill each row of `splines` with the `x` that minimises `sum(w (x - y)^2) + stiffness * sum(diff(x, 2)^2)`.

    The weights `w` must be positive. `factors` is `(2, length)` scratch space, for the two subdiagonals of L in
    the factorisation `L D L^T` of the pentadiagonal normal matrix.
    """
    length = values.shape[1]
    for row in range(len(values)):
        spline = splines[row]
        # The names say how many samples ago each was computed.
        pivot_1 = 0.0
        pivot_2 = 0.0
        near_factor_1 = 0.0
        far_factor_1 = 0.0
        far_factor_2 = 0.0
        solution_1 = 0.0
        solution_2 = 0.0
        for index in range(length):
            # Each of the three second differences that hold this sample adds to the matrix, if it exists.
            as_first = stiffness * (index < length - 2)
            as_middle = stiffness * (0 < index < length - 1)
            as_last = stiffness * (index > 1)
            pivot = weights[row, index] + as_first + 4 * as_middle + as_last
            pivot -= near_factor_1**2 * pivot_1 + far_factor_2**2 * pivot_2
            solution = weights[row, index] * values[row, index] - near_factor_1 * solution_1 - far_factor_2 * solution_2
            near_factor_1 = (-2 * (as_first + as_middle) - near_factor_1 * far_factor_1 * pivot_1) / pivot
            far_factor_2 = far_factor_1
            far_factor_1 = as_first / pivot
            pivot_2 = pivot_1
            pivot_1 = pivot
            solution_2 = solution_1
            solution_1 = solution
            factors[0, index] = near_factor_1
            factors[1, index] = far_factor_1
            spline[index] = solution / pivot
        solution_1 = 0.0
        solution_2 = 0.0
        for index in range(length - 1, -1, -1):
            spline[index] -= factors[0, index] * solution_1 + factors[1, index] * solution_2
            solution_2 = solution_1
            solution_1 = spline[index]
