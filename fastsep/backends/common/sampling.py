"""Which pixels a summary of an image holds."""

from functools import lru_cache

import numpy as np

from fastsep._types import Array

SAMPLE_COUNT = 512
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@lru_cache(maxsize=64)
def get_sample_positions(pixel_count: int) -> Array:
    """Flat indices that are spread evenly, and alias with no width of a row."""
    if pixel_count <= SAMPLE_COUNT:
        return np.arange(pixel_count)
    return np.sort((np.arange(SAMPLE_COUNT) * _GOLDEN_RATIO % 1 * pixel_count).astype(np.int64))
