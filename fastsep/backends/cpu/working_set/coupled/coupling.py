"""The quadratic term and the group norm as the kernels read them.

A *group* is the codes of one filter and position in the channels that the group norm joins; without that norm it is
one code. The *sibling* tiles of those channels list the same keys in the same order, zeros included, and a kernel
processes them together in the task of the first.

A group's correlations `c` are dual feasible if `|soft_threshold(c, lam w)| <= mu`. When `lam` and `mu` grow by a factor
`t`, that inequality gains at least `(t - 1) (mu + lam min(w))`. So the scan reports the equivalent correlation

    lam (1 + (|soft_threshold(c, lam w)| - mu) / (mu + lam min(w))),

with which the certificate and the schedule of the l1 norm hold. A sweep at `t lam` adds that gain to `mu`.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_subroutine
from fastsep.backends.cpu.working_set.atoms import ResidualBuffer
from fastsep.backends.cpu.working_set.code_lists import CodeLists
from fastsep.backends.cpu.working_set.coupled.tile_maps import TileMaps, plan_tile_maps, write_channel_maps
from fastsep.backends.cpu.working_set.tiled_layout import TiledLayout
from fastsep.penalties.regularizer import GroupNorm, Regularizer


class Coupling(NamedTuple):
    ridge: float
    smoothness: Array  # for each filter; empty if all are zero
    maps: TileMaps  # of length zero without a quadratic term
    group_weight: float
    first_tiles: Array  # the tiles of each group's first channel
    siblings: Array  # (tiles, channels); only the rows of `first_tiles` are valid


def pack_coupling(regularizer: Regularizer, layout: TiledLayout) -> Coupling:
    group_norm = regularizer.group_norm or GroupNorm(0.0, 1)
    image_indices = layout.tiles["image_index"]
    tile_counts = np.diff(layout.index.first_tiles)[image_indices]
    siblings = np.arange(len(layout.tiles))[:, None] + tile_counts[:, None] * np.arange(group_norm.size)
    first_tiles = np.flatnonzero(image_indices % group_norm.size == 0)
    smoothness = np.empty(0, layout.dtype)
    maps = TileMaps(0, 0, 0, 0, 0, 0)
    if (quadratic := regularizer.quadratic) is not None:
        maps = plan_tile_maps(layout, len(quadratic.smoothness), group_norm.size)
        if quadratic.smoothness.any():
            smoothness = quadratic.smoothness.astype(layout.dtype)
    return Coupling(regularizer.ridge, smoothness, maps, group_norm.weight, first_tiles, siblings)


@compile_subroutine
def write_tile_maps(
    buffer: Array, coupling: Coupling, residual: ResidualBuffer, lists: CodeLists, tile_index: int, factor: Any
) -> None:
    """Store `factor` times the codes of all siblings, unless `buffer` is empty."""
    has_halo = len(coupling.smoothness) > 0
    for channel in range(coupling.siblings.shape[1] if len(buffer) else 0):
        sibling = coupling.siblings[tile_index, channel]
        write_channel_maps(buffer, coupling.maps, channel, residual, lists, sibling, has_halo, factor)
