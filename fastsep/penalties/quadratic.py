"""The quadratic part of the penalties, in NumPy."""

from dataclasses import dataclass, replace

import numpy as np

from fastsep._types import Array

_MIN_STRENGTH = 0.04


@dataclass(frozen=True, eq=False)
class Quadratic:
    """`1/2 u^T Q u = ridge/2 sum(u^2) + 1/2 sum_k smoothness[k] sum(|grad u_k|^2)`.

    With `Q = R^T R`, this is the squared loss of `R u` against zeros. So the problem is a lasso on stacked data, whose
    squared residual has the additional `u^T Q u`, and whose correlations are `D^T w r - Q u`.
    The methods take maps of shape `(K, image_count, *spatial_shape)`.
    """

    ridge: float
    smoothness: Array  # (K,)

    def select_filters(self, filters: Array | slice) -> Quadratic:
        return replace(self, smoothness=self.smoothness[filters])

    def bound_eigenvalues(self, spatial_ndim: int) -> float:
        return self.ridge + 4 * spatial_ndim * float(self.smoothness.max())

    def is_strong(self, curvature: float) -> bool:
        """Whether it spreads every filter's codes over adjacent pixels, given a code's `curvature` in the data term."""
        return self.ridge + 4 * float(self.smoothness.min()) > _MIN_STRENGTH * curvature

    def _get_root_smoothness(self, maps: Array) -> Array:
        return np.sqrt(self.smoothness).astype(maps.dtype).reshape(-1, *(1,) * (maps.ndim - 1))

    def compute_differences(self, maps: Array, boundary: str) -> Array:
        """The rows of `R u` that belong to the gradient, with a leading axis for the spatial axes."""
        differences = np.stack([np.roll(maps, -1, axis) - maps for axis in range(2, maps.ndim)])
        if boundary != "wrap":
            for axis, difference in enumerate(differences, 2):
                np.moveaxis(difference, axis, 0)[-1] = 0
        differences *= self._get_root_smoothness(maps)
        return differences

    def apply_adjoint_differences(self, differences: Array) -> Array:
        """The adjoint of `compute_differences`, for an array that is zero wherever its results always are."""
        maps = sum(np.roll(difference, 1, axis) - difference for axis, difference in enumerate(differences, 2))
        return maps * self._get_root_smoothness(differences[0])

    def compute_gradient(self, maps: Array, boundary: str) -> Array:
        """`Q u`."""
        gradient = self.ridge * maps
        for filter_index in np.flatnonzero(self.smoothness).tolist():  # one map at a time stays in the cache
            selection = slice(filter_index, filter_index + 1)
            part = self.select_filters(selection)
            gradient[selection] += part.apply_adjoint_differences(part.compute_differences(maps[selection], boundary))
        return gradient
