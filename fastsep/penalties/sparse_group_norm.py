"""The weighted l1 norm, the sign constraint and the group norm of a `Regularizer`, in NumPy."""

import numpy as np

from fastsep._types import Array
from fastsep.penalties.regularizer import Regularizer


class SparseGroupNorm:
    """A `ProximalTerm` on maps of shape `(K, image_count, *spatial_shape)`."""

    def __init__(self, regularizer: Regularizer, dtype: np.dtype) -> None:
        self._lam = regularizer.lam
        self._positive = regularizer.positive
        self._group_norm = regularizer.group_norm
        weights = 1.0 if regularizer.l1_weights is None else regularizer.l1_weights
        self._thresholds = np.asarray(regularizer.lam * np.asarray(weights, float), dtype)

    def _view_groups(self, maps: Array) -> Array:
        """With the channels of a group along axis 2."""
        assert self._group_norm is not None
        return maps.reshape(len(maps), -1, self._group_norm.size, *maps.shape[2:])

    def _compute_group_norms(self, maps: Array) -> Array:
        return np.sqrt(np.square(self._view_groups(maps), dtype=float).sum(axis=2, keepdims=True))

    def _apply_soft_threshold(self, maps: Array, step: float) -> Array:
        thresholds = step * self._thresholds
        return maps - np.clip(maps, None if self._positive else -thresholds, thresholds)

    def compute_value(self, maps: Array) -> float:
        value = np.sum(self._thresholds * np.abs(maps), dtype=float)
        if self._group_norm is not None:
            value += self._group_norm.weight * self._compute_group_norms(maps).sum()
        return float(value)

    def apply_prox(self, maps: Array, step: float) -> Array:
        """The soft threshold of each code, and then that of each group's norm (Simon et al., 2013)."""
        maps = self._apply_soft_threshold(maps, step)
        if self._group_norm is None:
            return maps
        threshold = step * self._group_norm.weight
        factors = 1 - threshold / np.maximum(self._compute_group_norms(maps), threshold)
        return (self._view_groups(maps) * factors.astype(maps.dtype)).reshape(maps.shape)

    def compute_peak_correlation(self, correlations: Array) -> float:
        """As in `IMAGE_STATISTICS`: the correlations times `lam / max(peak, lam)` are dual feasible."""
        if self._group_norm is None:
            magnitudes = correlations if self._positive else np.abs(correlations)
            is_free = self._thresholds == 0
            ratios = magnitudes / np.where(is_free, self._lam, self._thresholds) + is_free
        else:  # scaling all thresholds by t lowers a group's excess by at least (t - 1) times the denominator
            weight = self._group_norm.weight
            excess = self._compute_group_norms(self._apply_soft_threshold(correlations, 1.0)) - weight
            thresholds = self._view_groups(np.broadcast_to(self._thresholds, correlations.shape))
            ratios = 1 + excess / (weight + thresholds.min(axis=2, keepdims=True))
        return self._lam * float(ratios.max())
