"""Resolves a schedule, which has a record for each image, to the tiles that need the work."""

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.compilation import compile_kernel

TILE_STATISTICS = np.dtype(
    [
        ("squared_residual", np.float64),  # this and the next three as in IMAGE_STATISTICS
        ("residual_dot_target", np.float64),
        ("penalty_value", np.float64),
        ("peak_correlation", np.float64),
        ("scan_lam", np.float64),  # of the tile's last scan
    ],
    align=True,
)


@compile_kernel
def select_sweep_tiles(
    tiles: Array,
    neighbors: Array,
    list_lengths: Array,
    statistics: Array,
    schedule: Array,
    batch: Array,
    sweep_counts: Array,
    has_violation: Array,
    is_stale: Array,
) -> tuple[int, int]:
    """Fill `sweep_counts` and `has_violation`, and mark the tiles that the sweeps will change as stale.

    A tile is swept if it has a violation or, except in a correction, if a neighbour has one. Returns the
    number of coordinate steps, with one for loading each code, and the length of the longest swept list.
    """
    step_count = 0
    max_length = 0
    for tile_index in range(len(tiles)):
        settings = schedule[tiles[tile_index].image_index]
        has_violation[tile_index] = statistics[tile_index].peak_correlation > settings.skip_threshold
        is_needed = has_violation[tile_index]
        for direction in range(0 if settings.is_correction else neighbors.shape[1]):
            is_needed |= statistics[neighbors[tile_index, direction]].peak_correlation > settings.skip_threshold
        sweep_counts[tile_index] = settings.sweep_count * (
            is_needed and batch[tile_index] and list_lengths[tile_index] > 0
        )
        if sweep_counts[tile_index]:
            step_count += settings.sweep_count * (settings.epoch_count + 1) * list_lengths[tile_index]
            max_length = max(max_length, list_lengths[tile_index])
            for direction in range(neighbors.shape[1]):
                is_stale[neighbors[tile_index, direction]] = True
    return step_count, max_length


@compile_kernel
def select_scan_tiles(
    tiles: Array, statistics: Array, schedule: Array, batch: Array, is_stale: Array, is_selected: Array
) -> int:
    """Select the tiles that are stale, or where a lower `scan_lam` would list more codes. Returns their pixel count."""
    pixel_count = 0
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        last_scan = statistics[tile_index]
        scan_lam = schedule[tile.image_index].scan_lam
        has_candidates = scan_lam < min(last_scan.scan_lam, last_scan.peak_correlation)
        is_selected[tile_index] = batch[tile_index] and (is_stale[tile_index] or has_candidates)
        if is_selected[tile_index]:
            is_stale[tile_index] = False
            last_scan.scan_lam = scan_lam
            pixel_count += tile.depth * tile.height * tile.width
    return pixel_count


@compile_kernel
def sum_tile_statistics(tiles: Array, list_lengths: Array, statistics: Array, image_statistics: Array) -> None:
    """Add each tile's statistics to its image's record."""
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        part = statistics[tile_index]
        total = image_statistics[tile.image_index]
        total.squared_residual += part.squared_residual
        total.residual_dot_target += part.residual_dot_target
        total.penalty_value += part.penalty_value
        total.peak_correlation = max(total.peak_correlation, part.peak_correlation)
        total.listed_count += list_lengths[tile_index]
        total.pixel_count += tile.depth * tile.height * tile.width
