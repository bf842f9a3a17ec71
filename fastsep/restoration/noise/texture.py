"""The separation of noise from the texture that remains in the flattest blocks.

Noise is stationary and Gaussian, and its spectrum levels off at low frequencies. Texture varies between blocks, has
heavy tails, and its spectrum keeps rising. A small perceptron weighs these cues for each band; they do not depend on
the image's units. `scripts/train_noise_network.py` trains it.
"""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.banks.stored import SHIPPED_DIRECTORY
from fastsep.restoration.noise.blocks import BLOCK_SHAPE, Blocks
from fastsep.restoration.noise.flat_blocks import MEASURED_BANDS
from fastsep.restoration.noise.white import measure_cell_variances

NETWORK_PATH = SHIPPED_DIRECTORY / "noise_network.npz"
SHARE_EXPONENT = 1 / 3  # the network predicts this power of the noise's share, which is cautious when in doubt
WHITENESS_SCALE = 0.2  # its second output is this times the probability of white noise
_FLAT_FRACTION = 0.1  # of the usable blocks
_MIN_FLAT_COUNT = 50
_CELL_QUANTILES = (0.03, 0.15, 0.45)
_DOMINANCE_QUANTILE = 0.85
_MIN_RELATIVE_POWER = 1e-5
_MAX_LOG_RATIO = 8.0
_BAND_INDICES = np.indices(BLOCK_SHAPE).reshape(2, -1)[:, 1:]
_BAND_RADII = np.hypot(*_BAND_INDICES)
# From band powers to the variance that 2x2 cells measure, which is half that of a diagonal difference.
DIAGONAL_BAND_WEIGHTS = np.asarray(
    (1 - np.cos(np.pi * _BAND_INDICES / BLOCK_SHAPE[0]).prod(axis=0)) / len(_BAND_RADII), np.float32
)


class BandCues(NamedTuple):
    flat_powers: Array  # (bands,)
    features: Array  # (bands, features)


class BandNoise(NamedTuple):
    powers: Array  # (bands,)
    white_variance: float  # their mean, weighted to the bands with the least texture
    is_white: bool
    dominance: float  # the noise's share of the power in those bands


class _BandFilters(NamedTuple):
    """Linear maps of a value for each band."""

    smoothing: Array  # (bands, bands)
    slopes: Array  # (2, bands, bands): vertical and horizontal
    fine_rings: Array  # (rings, bands): means over ranges of the frequency
    coarse_rings: Array
    positions: Array  # (features, bands)


def _create_rings(radii: list[float]) -> Array:
    is_member = np.digitize(_BAND_RADII, radii) == np.arange(len(radii) + 1)[:, None]
    return np.asarray(is_member / is_member.sum(axis=1, keepdims=True))


@cache
def _create_band_filters() -> _BandFilters:
    offsets = _BAND_INDICES[:, None] - _BAND_INDICES[:, :, None]
    smoothing = np.exp(-np.square(offsets).sum(axis=0) / (2 * 0.9**2))
    smoothing /= smoothing.sum(axis=1, keepdims=True)
    return _BandFilters(
        smoothing=smoothing,
        slopes=smoothing * (offsets - (smoothing * offsets).sum(axis=2, keepdims=True)),
        fine_rings=_create_rings([1.5, 2.5, 3.5, 4.5, 6, 7.5]),
        coarse_rings=_create_rings([2.5, 4.5, 7]),
        positions=np.array([*_BAND_INDICES / 4 - 1, np.log(_BAND_RADII) - 1, _BAND_INDICES.min(axis=0) == 0]),
    )


def _measure_coarse_power(blocks: Blocks, indices: Array, relative_variances: Array) -> float:
    """The power just below the lowest band: of the means of the blocks at `indices`, against their neighbours'."""
    is_usable = blocks.is_usable.ravel()
    means = np.where(is_usable, blocks.means.ravel(), 0)
    counts = blocks.sum_neighbors(is_usable.astype(float))[indices]
    differences = counts * means[indices] - blocks.sum_neighbors(means)[indices]
    powers = np.sort((np.square(differences) / relative_variances[indices] / np.maximum(counts, 1) ** 2)[counts > 0])
    return float(powers[len(powers) // 2]) * BLOCK_SHAPE[0] * BLOCK_SHAPE[1] if len(powers) else 0.0


def measure_band_cues(blocks: Blocks, powers: Array, scores: Array, relative_variances: Array) -> BandCues:
    """For `(bands, blocks)` powers that have been divided by `relative_variances`, and `score_blocks` of these."""
    usable_count = int(np.count_nonzero(blocks.is_usable))
    flat_count = min(
        max(int(_FLAT_FRACTION * usable_count), _MIN_FLAT_COUNT * blocks.overlap_factor), usable_count // 3
    )
    bounds = flat_count + (np.array([0, 0.22, 0.55, 0.95]) * (usable_count - flat_count)).astype(int)
    # The groups of blocks, by rank: the flat ones, their flattest third, and three of increasing texture.
    ranges = [(0, flat_count), (0, flat_count // 3), *itertools.pairwise(bounds)]
    order = scores.argsort()
    weights = np.zeros((len(order), len(ranges), powers.shape[1]), np.float32)
    for group_index, (start, stop) in enumerate(ranges):
        weights[[[0], [1]], group_index, order[:, start:stop]] = 1 / (stop - start)
    group_powers = np.where(MEASURED_BANDS[0], *(weights @ powers.T)).astype(float)
    group_magnitudes = np.where(MEASURED_BANDS[0], *(weights[:, :3:2] @ np.sqrt(powers).T)).astype(float)

    unit = group_powers[0].mean() + 1e-30
    logarithms = np.log(group_powers / unit + _MIN_RELATIVE_POWER)
    level = logarithms[0]
    growth = np.arcsinh(3 * (logarithms[1:] - level))
    # Zero for a Gaussian, and positive for heavier tails.
    tails = np.arcsinh(8 * (logarithms[:3:2] - np.log(np.pi / 2 * group_magnitudes**2 / unit + _MIN_RELATIVE_POWER)))
    stationarity = np.vstack([growth, tails])
    filters = _create_band_filters()
    local_features = [
        level / 2,
        4 * (filters.smoothing @ level - level),
        *(2 * filters.slopes @ level),
        *(stationarity @ filters.smoothing.T),
        *growth[:2],
        *filters.positions,
    ]
    profile = filters.fine_rings @ level
    cell_variances = measure_cell_variances(blocks, _CELL_QUANTILES, relative_variances)
    cell_ratios = cell_variances / (DIAGONAL_BAND_WEIGHTS @ group_powers[0] + 1e-30)
    coarse_ratio = _measure_coarse_power(blocks, order[:, :flat_count].ravel(), relative_variances) / unit
    global_features = np.r_[
        profile[::3] / 2,
        2 * np.diff(profile),
        (stationarity @ filters.coarse_rings.T).ravel(),
        np.log(cell_ratios + 0.01),
        np.log(coarse_ratio + _MIN_RELATIVE_POWER) - profile[0],
        np.log(min(flat_count / blocks.overlap_factor**2, 400) / 60),
    ]
    features = np.column_stack([*local_features, np.tile(global_features, (len(level), 1))])
    return BandCues(group_powers[0], features.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))


@cache
def _load_layers() -> list[Array]:
    """The last row of each matrix holds the biases."""
    with np.load(NETWORK_PATH) as archive:
        return [archive[name].astype(float) for name in archive.files]


def separate_noise(cues: BandCues) -> BandNoise:
    *hidden_layers, output_layer = _load_layers()
    activations = cues.features
    for layer in hidden_layers:
        activations = np.maximum(activations @ layer[:-1] + layer[-1], 0)
    share_roots, whiteness = (activations @ output_layer[:-1] + output_layer[-1]).T
    shares = share_roots.clip(0.03, 1.15) ** (1 / SHARE_EXPONENT)
    powers = shares * cues.flat_powers
    white_variance = float(powers @ shares**4 / np.sum(shares**4))
    is_white = bool(whiteness.mean() > WHITENESS_SCALE / 2)
    dominance = float(np.sort(shares)[int(_DOMINANCE_QUANTILE * len(shares))])
    return BandNoise(np.full(len(powers), white_variance) if is_white else powers, white_variance, is_white, dominance)
