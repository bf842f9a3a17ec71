"""Regular supports: the paper's, and the layouts from which a search starts."""

from collections.abc import Iterator, Sequence

import numpy as np

from fastsep import _checks
from fastsep._types import Array
from fastsep.chains.moments import OffsetBounds

MAX_LAYOUT_DEPTH = 10  # kernels


def list_grid_points(shape: Sequence[int]) -> Array:
    """The `(point_count, ndim)` indices of a grid, in C order."""
    return np.indices(shape).reshape(len(shape), -1).T


def _create_square(side: int, ndim: int) -> Array:
    return list_grid_points((side,) * ndim) - side // 2


def dilated_supports(depth: int, size: int, ndim: int = 2) -> list[Array]:
    """The supports of Chabiron et al.: a centred square, dilated by 1 to `depth`.

    Parameters
    ----------
    depth : int
        The number of kernels.
    size : int
        Taps along each axis of a kernel.
    ndim : int
        1 for signals, 2 for images, 3 for volumes.

    Examples
    --------
    >>> dilated_supports(2, 3, ndim=1)[1].T
    array([[-2,  0,  2]])
    """
    if _checks.check_integer(ndim, "ndim") > 3:
        raise ValueError(f"ndim must be 1, 2 or 3, not {ndim}")
    square = _create_square(_checks.check_integer(size, "size"), ndim)
    return [square * dilation for dilation in range(1, _checks.check_integer(depth, "depth") + 1)]


def _generate_dilations(depth: int, total: float) -> Iterator[Array]:
    """Dilations that grow linearly as in the paper, or geometrically; then both kinds, scaled to sum to `total`."""
    indices = np.arange(depth)
    yield indices + 1
    yield 2**indices
    yield 2 ** (indices // 2)
    for growth in indices + 1, 1.8**indices:
        yield np.ceil(total * growth / growth.sum()).astype(int)


def generate_layouts(tap_budget: int, centre: Array, radius: float, bounds: OffsetBounds) -> Iterator[list[Array]]:
    """Chains of dilated squares around `centre`, within `bounds`, for an atom of this `radius`."""
    ndim = len(centre)
    max_extents = np.minimum(centre - bounds.lowest, bounds.highest - centre)
    seen = set()
    for side in (3, 5, 7) if ndim < 3 else (2, 3):
        square = _create_square(side, ndim)
        depth = min(tap_budget // len(square), MAX_LAYOUT_DEPTH)
        for dilations in _generate_dilations(depth, radius / (side // 2)):
            extents = np.cumsum(dilations) * (side // 2)
            dilations = dilations[extents <= max_extents.max()]
            if len(dilations) == 0 or (side, *dilations) in seen:
                continue
            seen.add((side, *dilations))
            # A kernel is flat along each axis on which the composition would leave its bounds.
            layout = [
                np.unique(square * dilation * (extent <= max_extents), axis=0)
                for dilation, extent in zip(dilations, extents, strict=False)
            ]
            yield [layout[0] + centre, *layout[1:]]
    yield [centre[None]]  # grows into the largest taps of a single kernel
