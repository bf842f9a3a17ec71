"""The start of `learn` on recordings: initial filters and a default lam, from an excerpt of the training data."""

from itertools import starmap
from typing import NamedTuple

from fastsep.banks.base import Bank
from fastsep.coding.recordings.detection_lam import compute_detection_lam
from fastsep.coding.recordings.excerpt import Recording, extract_excerpt
from fastsep.learning.data.stream import Stream
from fastsep.learning.data.training_set import TrainingSet
from fastsep.learning.problem import LearningProblem
from fastsep.learning.waveform_search import find_initial_bank


class RecordingStart(NamedTuple):
    bank: Bank | None  # None if the caller gave one, or the recordings are blank
    default_lam: float  # in the caller's units


def _list_recordings(data: TrainingSet | Stream) -> dict[int, Recording]:
    """This rank's, by their index among those of all ranks."""
    if isinstance(data, Stream):
        return {
            index: Recording(target.high[0], None if target.weights is None else target.weights[0])
            for index, target in data.load_sample().items()
        }
    return dict(zip(data.global_indices, starmap(Recording, data.iterate_weighted_images()), strict=True))


def choose_start(
    problem: LearningProblem, data: TrainingSet | Stream, filter_count: int, kind: str, init: Bank | None
) -> RecordingStart:
    """The same on every rank."""
    communicator = problem.communicator
    lam = data.normalization.default_lam
    excerpt = extract_excerpt(
        _list_recordings(data), problem.channel_count or 1, problem.size[0], communicator.gather_values
    )
    if excerpt is None:
        return RecordingStart(None, lam)
    bank = None
    if init is None:
        bank, found_count = find_initial_bank(
            excerpt, problem, filter_count, data.dtype, has_rank_one=kind == "separable"
        )
        waveforms = bank[:found_count] if found_count else None
    else:
        waveforms = problem.project(init.to_dense(), init)
    if waveforms is not None:  # without any, a higher lam would leave the random filters nothing to learn from
        lam = max(lam, compute_detection_lam(excerpt, waveforms) * problem.scale)
    return communicator.broadcast_value(RecordingStart(bank, lam))
