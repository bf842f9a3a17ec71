"""Initial filters for recordings: the waveforms that recur in an excerpt.

Random filters hardly correlate with events that span many channels and taps, so gradient steps from them find only
the strongest. Here each *candidate* starts as a strong window of the excerpt, and is replaced a few times by the
mean of the windows that match it best. The best candidates are kept, their matches are subtracted, and the search
repeats on the rest.
"""

from typing import NamedTuple

import numpy as np

from fastsep._types import Array
from fastsep.backends.common.blas import limit_blas_threads
from fastsep.banks.base import Bank
from fastsep.banks.dense import DenseBank
from fastsep.banks.factoring import fit_rank_one, normalize_filters
from fastsep.banks.separable import SeparableBank
from fastsep.coding.recordings.detection_lam import compute_noise_multiple
from fastsep.coding.recordings.excerpt import Excerpt
from fastsep.coding.recordings.matches import correlate_excerpt, estimate_deviations, estimate_noise_share, find_peaks
from fastsep.learning.initialization import compute_centering_shifts, draw_windowed_noise, find_duplicate_filters
from fastsep.learning.problem import LearningProblem, RandomStream

_MIN_CANDIDATE_COUNT = 12
_MAX_CANDIDATE_COUNT = 24
_MAX_PASS_COUNT = 6
_REFINEMENT_COUNT = 4
_RANK_ONE_REFINEMENT_COUNT = 2  # also of dense filters, since a rank-1 fit removes most of the noise from a mean
_MAX_MATCH_COUNT = 48  # that are averaged
_MIN_MATCH_COUNT = 4  # the height of this one is the candidate's strong height
_MATCH_FRACTION = 0.5  # of the strong height, which the other matches must reach
_MIN_MATCH_DEVIATIONS = 3.0
# A candidate waits for a later pass if it is this weak beside the best of its pass, or this similar to a better one.
_MIN_PASS_SCORE_FRACTION = 0.25
_MAX_PASS_CORRELATION = 0.4
# It is dropped if it is this weak beside the best of all passes, or this similar to a filter of an earlier one.
_MIN_SCORE_FRACTION = 0.01
_MAX_CORRELATION = 0.8


class InitialBank(NamedTuple):
    bank: Bank
    found_count: int  # of its first filters, which recur in the excerpt; the others are random


class _Matches(NamedTuple):
    """Each row is a candidate's, from its strongest match down. An entry that is no match has the amplitude zero."""

    positions: Array
    amplitudes: Array
    scores: Array  # (candidates,): the energy of the matches above the noise


def _create_bank(filters: Array, problem: LearningProblem, *, has_rank_one: bool) -> Bank:
    """Unit-norm filters. A rank-1 fit starts from the strongest channel, which is far faster than from an SVD."""
    if problem.channel_count is None or not has_rank_one:
        return DenseBank(normalize_filters(filters), problem.channel_count is not None)
    waveforms = filters[np.arange(len(filters)), np.einsum("kct,kct->kc", filters, filters).argmax(axis=1)]
    patterns, waveforms = fit_rank_one(filters, fit_rank_one(filters, [filters[:, :, 0], waveforms]))
    return SeparableBank(waveforms, channels=patterns)


class _Search:
    """The residual is the excerpt less the matches of the kept filters, between margins of zeros."""

    def __init__(self, excerpt: Excerpt, problem: LearningProblem, *, has_rank_one: bool) -> None:
        (self._tap_count,) = problem.size
        self._problem = problem
        self._has_rank_one = has_rank_one
        self._rng = problem.create_rng(RandomStream.INITIAL_FILTERS, 1)
        self._noise_share = estimate_noise_share(excerpt)
        margin = 2 * self._tap_count
        self._residual = np.pad(excerpt.values, ((0, 0), (margin, margin)))
        self._is_typical = np.pad(excerpt.is_typical, margin)
        self._windows = np.lib.stride_tricks.sliding_window_view(
            self._residual, self._tap_count, axis=1, writeable=True
        )

    def _locate_windows(self, positions: Array) -> Array:
        """The indices in `_windows` of the filters whose origins are at `positions`."""
        return np.asarray(np.clip(positions - self._tap_count // 2, 0, self._windows.shape[1] - 1))

    def _draw_seeds(self, count: int) -> Array:
        """The positions of windows, drawn by the reciprocal of their energy's rank: rare and frequent events alike."""
        cumulative_energies = np.einsum("ct,ct->t", self._residual, self._residual).cumsum(dtype=float)
        radius = self._tap_count // 4
        peaks = find_peaks(
            (cumulative_energies[2 * radius :] - cumulative_energies[: -2 * radius])[None], self._tap_count
        )
        order = np.argsort(-peaks.heights[0], kind="stable")[: np.count_nonzero(peaks.heights)]
        probabilities = 1 / np.arange(4, 4 + len(order))
        if len(order) > count:
            order = self._rng.choice(order, count, replace=False, p=probabilities / probabilities.sum())
        return np.asarray(peaks.positions[0, order] + radius)

    def _find_matches(self, bank: Bank, excluded_positions: Array | None = None) -> _Matches:
        correlations = correlate_excerpt(bank, self._residual)
        deviations = self._noise_share * estimate_deviations(correlations, self._is_typical)[:, None]
        magnitudes = np.maximum(correlations, 0) if self._problem.regularizer.positive else np.abs(correlations)
        positions, heights = find_peaks(magnitudes, self._tap_count // 2)
        if excluded_positions is not None:
            heights *= np.abs(positions - excluded_positions[:, None]) > self._tap_count // 2
        order = np.argsort(-heights, axis=1)
        heights = np.take_along_axis(heights, order, axis=1)
        positions = np.take_along_axis(positions, order, axis=1)
        strong_heights = heights[:, _MIN_MATCH_COUNT - 1, None]
        thresholds = np.maximum(_MATCH_FRACTION * strong_heights, _MIN_MATCH_DEVIATIONS * deviations)
        is_match = (heights >= np.minimum(thresholds, strong_heights)) & (heights > 0)
        # The heights are clipped, so that an artefact does not count as a recurring waveform.
        excesses = np.minimum(heights, strong_heights) - compute_noise_multiple(self._tap_count) * deviations
        scores = np.square(np.maximum(excesses, 0) * is_match).sum(axis=1)
        return _Matches(positions, np.take_along_axis(correlations, positions, axis=1) * is_match, scores)

    def _average_matches(self, matches: _Matches, shifts: Array) -> Array:
        """Each candidate's weighted mean, delayed by its shift, and with the sign of most of its matches."""
        amplitudes = matches.amplitudes[:, :_MAX_MATCH_COUNT]
        limits = 2 * np.abs(amplitudes[:, _MIN_MATCH_COUNT - 1, None])  # a stronger match adds as much as one at this
        limits[limits == 0] = 1
        weights = amplitudes * (limits / np.maximum(np.abs(amplitudes), limits)) ** 2
        weights[np.sign(weights).sum(axis=1) < 0] *= -1
        window_indices = self._locate_windows(matches.positions[:, :_MAX_MATCH_COUNT] - shifts[:, None])
        means = [
            np.einsum("m,cmt->ct", row[row != 0], self._windows[:, indices[row != 0]])
            for row, indices in zip(weights, window_indices, strict=True)
        ]
        return np.reshape(means, (-1, *self._problem.filter_shape))

    def refine_candidates(self, count: int) -> tuple[Array, _Matches] | None:
        """Dense unit-norm candidates, and their matches. None if the residual is zero."""
        seeds = self._draw_seeds(count)
        if not len(seeds):
            return None
        filters = self._windows[:, self._locate_windows(seeds)].swapaxes(0, 1).reshape(-1, *self._problem.filter_shape)
        bank = _create_bank(filters, self._problem, has_rank_one=True)
        matches = self._find_matches(bank, seeds)
        for refinement_index in range(_REFINEMENT_COUNT):
            filters = self._average_matches(matches, compute_centering_shifts(bank.to_dense()))
            has_rank_one = self._has_rank_one or refinement_index < _RANK_ONE_REFINEMENT_COUNT
            bank = _create_bank(filters, self._problem, has_rank_one=has_rank_one)
            matches = self._find_matches(bank)
        return bank.to_dense(), matches

    def subtract_matches(self, taps: Array, positions: Array) -> None:
        for window_index in self._locate_windows(positions).tolist():
            window = self._windows[:, window_index]
            window -= np.vdot(taps, window) * taps


def _find_waveforms(search: _Search, problem: LearningProblem, filter_count: int) -> Array:
    """At most `filter_count` dense filters."""
    waveforms = np.empty((0, *problem.filter_shape), np.float32)
    ignore_sign = not problem.regularizer.positive
    best_score = 0.0
    for _ in range(_MAX_PASS_COUNT):
        candidate_count = min(max(2 * (filter_count - len(waveforms)), _MIN_CANDIDATE_COUNT), _MAX_CANDIDATE_COUNT)
        if len(waveforms) >= filter_count or not (refined := search.refine_candidates(candidate_count)):
            break
        candidates, matches = refined
        best_score = max(best_score, matches.scores.max())
        min_score = max(_MIN_SCORE_FRACTION * best_score, _MIN_PASS_SCORE_FRACTION * matches.scores.max())
        order = np.argsort(-matches.scores, kind="stable")[: np.count_nonzero(matches.scores > min_score)]
        if not len(order):
            break
        order = order[
            ~find_duplicate_filters(
                candidates[order], 1, ignore_sign=ignore_sign, min_correlation=_MAX_PASS_CORRELATION
            )
        ]
        for index in order:
            search.subtract_matches(candidates[index], matches.positions[index, matches.amplitudes[index] != 0])
        waveforms = np.concatenate([waveforms, candidates[order]])
        waveforms = waveforms[
            ~find_duplicate_filters(waveforms, 1, ignore_sign=ignore_sign, min_correlation=_MAX_CORRELATION)
        ]
    return waveforms[:filter_count]


def find_initial_bank(
    excerpt: Excerpt, problem: LearningProblem, filter_count: int, dtype: np.dtype, *, has_rank_one: bool
) -> InitialBank:
    with limit_blas_threads():
        waveforms = _find_waveforms(_Search(excerpt, problem, has_rank_one=has_rank_one), problem, filter_count)
        rng = problem.create_rng(RandomStream.INITIAL_FILTERS)
        filters = np.concatenate(
            [waveforms, draw_windowed_noise(filter_count - len(waveforms), problem, rng)], dtype=dtype
        )
        bank = problem.project(filters, _create_bank(filters, problem, has_rank_one=has_rank_one))
    return InitialBank(bank, len(waveforms))
