"""The training set in memory, as validated images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import AxisLayout
from fastsep._types import Array, Shape
from fastsep.backends.protocol import Backend
from fastsep.coding.target import Target
from fastsep.learning.communicator import Communicator
from fastsep.learning.data.normalization import Normalization, fit_normalization, normalize_target
from fastsep.learning.data.preprocessing import Preprocessor
from fastsep.learning.data.source import Item, Source, compute_digest

PLACEHOLDER_INDEX = -1  # the global index of the all-zero image of a rank that has none
_MEMORY_ADVICE = '(method="online" needs little)'


@dataclass(frozen=True)
class TrainingSet:
    """This rank's images to code, one for each channel of each item, unless the filters span the channels.

    `global_indices` order the images of all ranks by content, so that results do not depend on their distribution.
    """

    images: list[Array]
    weights: list[Array] | None
    global_indices: list[int]
    array_axes: list[AxisLayout]  # of each of the caller's arrays, whose images are consecutive
    fingerprint: bytes
    # The remaining fields describe the images of all ranks.
    shapes: set[Shape]  # without channels, as is the next field
    pixel_count: int
    channel_counts: set[int]  # the numbers of consecutive images that are the channels of one image of the caller's
    dtype: np.dtype
    max_weight: float
    normalization: Normalization
    has_known_pixels: bool

    @property
    def default_lam(self) -> float:
        """In the units of `images`."""
        return self.normalization.default_lam / self.normalization.scale

    def iterate_weighted_images(self) -> Iterator[tuple[Array, Array | None]]:
        return zip(self.images, self.weights or repeat(None), strict=False)


class _ImageSummary(NamedTuple):
    """What all ranks know of an image. The order of the fields is the sort order of `global_indices`."""

    moments: tuple[float, ...]
    digest: bytes
    shape: Shape
    robust_moments: tuple[float, ...]
    needs_float64: bool
    has_known_pixels: bool
    max_weight: float  # zero without weights
    channel_count: int


def sort_across_ranks[T: Any](local_keys: Sequence[T], communicator: Communicator) -> tuple[list[T], list[int]]:
    """The sorted keys of all ranks, and the index among them of each of `local_keys`."""
    entries = sorted(
        (key, rank, local_index)
        for rank, keys in enumerate(communicator.gather_values(local_keys))
        for local_index, key in enumerate(keys)
    )
    global_indices = [0] * len(local_keys)
    for global_index, (_, rank, local_index) in enumerate(entries):
        if rank == communicator.rank:
            global_indices[local_index] = global_index
    return [key for key, _, _ in entries], global_indices


def concatenate_targets(
    targets: Sequence[Target], dtype: np.dtype, is_weighted: bool
) -> tuple[list[Array], list[Array] | None]:
    """The images of all targets in one list, and their weights if `is_weighted`."""
    images = [image.astype(dtype, copy=False) for target in targets for image in target.high]
    if not is_weighted:
        return images, None
    weight_stacks = (np.ones_like(target.high) if target.weights is None else target.weights for target in targets)
    return images, [weights.astype(dtype, copy=False) for stack in weight_stacks for weights in stack]


def _read_items(source: Source, backend: Backend) -> Iterator[Item]:
    """The items, for as long as they fit in memory."""
    known_count = source.count_known_values()
    backend.require_memory(known_count * 24, f"learning from {known_count:,} pixels {_MEMORY_ADVICE}")
    read_count = 0
    for item in source:
        read_count += item.array.size
        byte_count = read_count * 20 + item.array.size * max(item.array.itemsize, 4)
        backend.require_memory(byte_count, f"learning from {read_count:,} pixels {_MEMORY_ADVICE}")
        yield item


def load_training_set(
    source: Source, preprocessor: Preprocessor, lam: float | None, communicator: Communicator
) -> TrainingSet:
    """Read, split and normalise the images."""
    backend = preprocessor.backend
    splits = []
    array_axes = []
    local_summaries = []
    for item, split in preprocessor.split_items(_read_items(source, backend)):
        splits.append(split)
        array_axes.append(item.axes)
        digest = source.compute_item_digest(item)
        max_weight = 0.0 if split.target.weights is None else float(split.target.weights.max())
        for moments, robust_moments in zip(split.moments.tolist(), split.robust_moments.tolist(), strict=True):
            summary = _ImageSummary(
                moments=tuple(moments),
                digest=digest,
                shape=item.axes.spatial_shape,
                robust_moments=tuple(robust_moments),
                needs_float64=split.needs_float64,
                has_known_pixels=split.has_known_pixels,
                max_weight=max_weight,
                channel_count=item.axes.channel_count // (item.channel_count or 1),
            )
            local_summaries.append(summary)
    summaries, global_indices = sort_across_ranks(local_summaries, communicator)
    normalization = fit_normalization(
        np.array([summary.moments for summary in summaries]),
        np.array([summary.robust_moments for summary in summaries]),
        lam,
        is_robust=preprocessor.is_robust,
    )
    targets = [normalize_target(split, normalization, source.size) for split in splits]
    # Under the absolute loss, lam and the weights of the inner problem are divided by the scale.
    needs_float64 = preprocessor.ignores_impulses and normalization.scale != 1
    dtype = np.dtype(np.float64 if needs_float64 or any(summary.needs_float64 for summary in summaries) else np.float32)
    shapes = [summary.shape for summary in summaries]
    channel_counts = {summary.channel_count for summary in summaries}
    if not targets:  # an all-zero image adds nothing to any sum, and spares the learners a special case
        channel_shape = () if source.channel_count is None else (source.channel_count,)
        targets = [
            Target(np.zeros((min(channel_counts), *channel_shape, *min(shapes, key=math.prod)), dtype), None, None)
        ]
        global_indices = [PLACEHOLDER_INDEX] * min(channel_counts)
    images, weights = concatenate_targets(targets, dtype, any(summary.max_weight for summary in summaries))
    return TrainingSet(
        images=list(map(backend.to_device, images)),
        weights=None if weights is None else list(map(backend.to_device, weights)),
        global_indices=global_indices,
        array_axes=array_axes,
        fingerprint=compute_digest(np.frombuffer(b"".join(summary.digest for summary in local_summaries), "u1")),
        shapes=set(shapes),
        channel_counts=channel_counts,
        pixel_count=sum(map(math.prod, shapes)),
        dtype=dtype,
        max_weight=max((summary.max_weight or 1.0 for summary in summaries if summary.has_known_pixels), default=1.0),
        normalization=normalization,
        has_known_pixels=any(summary.has_known_pixels for summary in summaries),
    )
