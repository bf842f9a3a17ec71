"""The ranking of blocks by their texture, without a bias in their noise of any spectrum.

Bands of odd and of even order are independent under stationary Gaussian noise. So each half of the bands selects the
blocks in which the other half is measured. The neighbours of a block, which are independent of it, vote as well.
"""

import math

import numpy as np

from fastsep._types import Array
from fastsep.restoration.noise.blocks import BLOCK_SHAPE, Blocks, get_band_orders

BAND_ORDERS = get_band_orders(BLOCK_SHAPE)
# Row h marks the bands that are measured in the blocks which row h of the scores selects.
MEASURED_BANDS = np.array([BAND_ORDERS % 2 == 0, BAND_ORDERS % 2 == 1])
_REFERENCE_QUANTILE = 0.4  # of a band's powers, by which it is normalised
_MAX_REFERENCE_BLOCK_COUNT = 384
_OWN_WEIGHT = 2.0  # of half of a block's bands, against all bands of its mean neighbour


def score_blocks(blocks: Blocks, powers: Array) -> Array:
    """`(2, blocks)` scores from `(bands, blocks)` powers: low in flat blocks, and infinite in unusable ones."""
    is_usable = blocks.is_usable.ravel()
    indices = np.flatnonzero(is_usable)
    reference_powers = np.sort(powers.take(indices[:: math.ceil(len(indices) / _MAX_REFERENCE_BLOCK_COUNT)], 1))
    reference = reference_powers[:, int(_REFERENCE_QUANTILE * reference_powers.shape[1])].astype(float)
    reference += 1e-6 * reference.max() + 1e-30
    weights = MEASURED_BANDS[::-1] / (reference * (1 + BAND_ORDERS))
    scores = (weights / weights.max()).astype(np.float32) @ powers
    totals = scores.sum(axis=0, dtype=float)
    neighbor_counts = blocks.sum_neighbors(is_usable.astype(float))
    neighbor_sums = blocks.sum_neighbors(totals * is_usable)
    votes = np.where(neighbor_counts > 0, neighbor_sums / np.maximum(neighbor_counts, 1), totals)
    return np.where(is_usable, _OWN_WEIGHT * scores + votes, np.inf)
