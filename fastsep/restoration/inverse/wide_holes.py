"""Holes that are wider than a chunk's halo, and whose far side the chunk therefore does not see.

A first pass averages each cell of a coarse grid, and the cells without a known pixel get the harmonic interpolation of
the whole plane. Where a chunk's extent cuts through such cells, their values are its boundary condition.
"""

from collections.abc import Sequence

import numpy as np

from fastsep._loading import load_module
from fastsep._types import Array
from fastsep.restoration.chunks.layout import Chunk, ChunkLayout
from fastsep.restoration.outliers import exclude_outliers
from fastsep.restoration.planes import Planes, compute_safe_scale

_CELL_LENGTH = 32  # it divides the alignment of chunks
_SAMPLE_STEP = 4  # between the pixels that are averaged
_MAX_ITERATIONS = 5000


def compute_cell_means(planes: Planes) -> Array:
    """Of a sample of the known pixels in each cell of a chunk's core; NaN if it has none."""
    sample = np.s_[..., ::_SAMPLE_STEP, ::_SAMPLE_STEP]
    cell_shape = -(-np.array(planes.values.shape[2:]) // _CELL_LENGTH)
    sample_length = _CELL_LENGTH // _SAMPLE_STEP

    def average_cells(values: Array) -> Array:
        padding = [(0, 0), (0, 0), *((0, length) for length in sample_length * cell_shape - values.shape[2:])]
        cells = np.pad(values.astype(float) / sample_length**2, padding)
        return np.asarray(cells.reshape(*values.shape[:2], cell_shape[0], sample_length, -1, sample_length).sum((3, 5)))

    values, known = exclude_outliers(
        Planes(planes.values[sample], None if planes.known is None else planes.known[sample])
    )
    fractions = average_cells(np.ones(values.shape) if known is None else known)
    return average_cells(values) / np.where(fractions > 0, fractions, np.nan)


def _interpolate_harmonic(means: Array) -> Array:
    """The solution of Laplace's equation at the NaN of one plane, which has other values too."""
    sparse = load_module("scipy.sparse")
    is_unknown = np.isnan(means).ravel()
    rows, columns = (
        sparse.eye_array(length - 1, length, k=1) - sparse.eye_array(length - 1, length) for length in means.shape
    )
    laplacian = sparse.kronsum(columns.T @ columns, rows.T @ rows, "csr")[is_unknown]
    scale = compute_safe_scale(means.ravel()[~is_unknown])
    values = means.ravel() * scale
    offset = np.median(values[~is_unknown])
    right_side = laplacian[:, ~is_unknown] @ (offset - values[~is_unknown])
    solver = load_module("scipy.sparse.linalg").cg
    values[is_unknown] = offset + solver(laplacian[:, is_unknown], right_side, maxiter=_MAX_ITERATIONS)[0]
    return values.reshape(means.shape) / scale


def merge_cell_means(parts: Sequence[Array], layout: ChunkLayout) -> Planes | None:
    """The interpolated `(images, channels, rows, columns)` cells, and which were known. None if all were."""
    if not any(np.isnan(part).any() for part in parts):
        return None
    means = np.empty((*layout.shape[:2], *(-(-length // _CELL_LENGTH) for length in layout.shape[2:])))
    for chunk_index, part in zip(layout.chunk_indices, parts, strict=True):
        core = layout.get_chunk(chunk_index).core
        top, left = (bounds.start // _CELL_LENGTH for bounds in core[2:])
        means[core[0], :, top : top + part.shape[2], left : left + part.shape[3]] = part
    known = ~np.isnan(means)
    for index in np.ndindex(means.shape[:2]):
        if known[index].any() and not known[index].all():
            means[index] = _interpolate_harmonic(means[index])
    return Planes(means, known)


def add_boundary_values(planes: Planes, cells: Planes, chunk: Chunk) -> Planes:
    """The planes of a chunk's extent, in which the outermost pixels of the halo are known inside wide holes."""
    assert planes.known is not None and cells.known is not None
    is_boundary = np.zeros(planes.values.shape[2:], bool)
    for view, core in zip((is_boundary, is_boundary.T), chunk.core_in_extent[2:], strict=True):
        view[:2] |= core.start > 0
        view[-2:] |= core.stop < len(view)
    pixels = np.nonzero(is_boundary)
    positions = np.add(pixels, [[bounds.start] for bounds in chunk.extent[2:]])
    coordinates = (positions - (_CELL_LENGTH - _SAMPLE_STEP) / 2) / _CELL_LENGTH
    values = planes.values.copy()
    known = planes.known.copy()
    cell_planes = cells.select_images(np.arange(len(cells.values))[chunk.core[0]], values.shape[1])
    assert cell_planes.known is not None
    for index in np.ndindex(values.shape[:2]):
        interpolated = load_module("scipy.ndimage").map_coordinates(
            cell_planes.values[index], coordinates, order=1, mode="nearest"
        )
        is_added = (
            ~cell_planes.known[index][*positions // _CELL_LENGTH] & ~known[index][pixels] & ~np.isnan(interpolated)
        )
        added = (pixels[0][is_added], pixels[1][is_added])
        values[index][added] = interpolated[is_added]
        known[index][added] = True
    return Planes(values, known)
