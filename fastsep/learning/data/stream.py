"""The training set as an endless sequence of mini-batches, of which only one is in memory.

The *catalog* holds the items that can be read again: all of a list, or a sample of an iterator. The
first pass reads an iterator's head and then its tail; later passes read only the catalog.
Every rank computes the same sequence, and prepares its own part of each batch.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from fastsep._axes import AxisLayout, read_axes
from fastsep.coding.target import Target
from fastsep.learning.communicator import Communicator
from fastsep.learning.data.normalization import fit_normalization, normalize_target
from fastsep.learning.data.preprocessing import SMALL_ITEM_PIXELS, Preprocessor
from fastsep.learning.data.source import Item, Source, compute_digest
from fastsep.learning.data.training_set import sort_across_ranks

_CROP_LENGTH_BY_NDIM = {1: 1 << 17, 2: 384, 3: 64}  # unless the filters are large
_HEAD_PIXELS = 1 << 22  # of an iterator, which the catalog holds
# A batch is drawn from at least this many items, unless they have this many pixels.
_MIN_GROUP_ITEMS = 4
_MAX_GROUP_PIXELS = 1 << 24
_SMALL_ITEMS_PER_TASK = 32

type ItemLoader = Callable[[], Item]


class _ItemMetadata(NamedTuple):
    """An item as all ranks know it. Only the rank that owns it has a `loader`."""

    pixel_count: int
    crop_count: int
    loader: ItemLoader | None = None
    is_blank: bool = False
    may_have_events: bool = True  # that `normalize_target` attenuates


class _ItemSummary(NamedTuple):
    """The result of the first reading of an item. The order of the fields is the sort order of the catalog."""

    moments: list[float]
    digest: bytes
    pixel_count: int
    crop_count: int
    robust_moments: list[float]
    needs_float64: bool
    has_known_pixels: bool


class Batch(NamedTuple):
    """`load_targets()` gives this rank's crops by their index in the batch."""

    load_targets: Callable[[], dict[int, Target]]
    is_first_pass: bool


class Stream:
    """`normalization` describes the initial catalog; `stream_digest` covers the items that an iterator gave so far."""

    def __init__(
        self, source: Source, preprocessor: Preprocessor, lam: float | None, communicator: Communicator
    ) -> None:
        self._size = source.size
        self._channel_count = source.channel_count
        self._preprocessor = preprocessor
        self._communicator = communicator
        self.stream_digest = hashlib.sha256()
        self._tail: Iterator[_ItemMetadata] = iter(())
        if communicator.reduce_any(source.item_count is None):
            self._tail = self._interleave_ranks(iter(source))
            loaders = self._read_head()
        else:
            loaders = [partial(source.load_item, index) for index in range(source.item_count or 0)]
        self._items_per_task = _SMALL_ITEMS_PER_TASK if source.first_item_pixels <= SMALL_ITEM_PIXELS else 1
        local_summaries = self._map_tasks(self._summarize_items, loaders)
        summaries, global_indices = sort_across_ranks(local_summaries, communicator)
        moments = np.array([summary.moments for summary in summaries])
        robust_moments = np.array([summary.robust_moments for summary in summaries])
        self.normalization = fit_normalization(moments, robust_moments, lam, is_robust=preprocessor.is_robust)
        has_events = self.normalization.has_large_events(moments, robust_moments).tolist()
        loader_by_index = dict(zip(global_indices, loaders, strict=True))
        self._catalog = [
            _ItemMetadata(
                summary.pixel_count, summary.crop_count, loader_by_index.get(index), may_have_events=has_events[index]
            )
            for index, summary in enumerate(summaries)
        ]
        self.dtype = np.dtype(np.float64 if any(summary.needs_float64 for summary in summaries) else np.float32)
        self.has_known_pixels = any(summary.has_known_pixels for summary in summaries)
        self.fingerprint = hashlib.sha256(b"".join(summary.digest for summary in local_summaries)).digest()

    @property
    def default_lam(self) -> float:
        """In the units of the batches."""
        return self.normalization.default_lam / self.normalization.scale

    @property
    def squared_norm(self) -> float:
        """Of the initial catalog, in the units of the batches."""
        return self.normalization.squared_norm / self.normalization.scale**2

    def _map_tasks[T, R](self, function: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
        """Apply `function` in parallel to slices of `items`, and concatenate its results."""
        tasks = list(itertools.batched(items, self._items_per_task, strict=False))
        results = self._preprocessor.backend.map_parallel(lambda index: function(tasks[index]), len(tasks))
        return list(itertools.chain.from_iterable(results))

    def _read_head(self) -> list[ItemLoader]:
        """Consume the first items of an iterator, and return the loaders of this rank's."""
        loaders = []
        pixel_count = 0
        while pixel_count < _HEAD_PIXELS and (metadata := next(self._tail, None)):
            if metadata.is_blank and pixel_count:  # it says nothing about lam; one is kept in case all are blank
                continue
            pixel_count += 1 if metadata.is_blank else metadata.pixel_count
            if metadata.loader:
                loaders.append(metadata.loader)
        return loaders

    def _list_crop_regions(self, axes: AxisLayout) -> list[tuple[Any, ...]]:
        """The index of each crop in an item whose stack axes come first."""
        slices_by_axis = []
        for length, filter_length in zip(axes.spatial_shape, self._size, strict=True):
            crop_count = math.ceil(length / max(_CROP_LENGTH_BY_NDIM[len(self._size)], 8 * filter_length))
            bounds = [length * index // crop_count for index in range(crop_count + 1)]
            slices_by_axis.append(list(itertools.starmap(slice, itertools.pairwise(bounds))))
        stack_indices: list[Sequence[Any]] = [range(axes.shape[axis]) for axis in axes.stack_axes]
        if self._channel_count is not None:
            stack_indices[-1] = [slice(None)]
        return list(itertools.product(*stack_indices, *slices_by_axis))

    def _iterate_crops(self, item: Item, selection: slice = slice(None)) -> Iterator[Item]:
        values = item.array.transpose(item.axes.stack_order)
        weights = None if item.weights is None else item.axes.stack_weights(item.weights).reshape(values.shape)
        for region in self._list_crop_regions(item.axes)[selection]:
            crop = values[region]
            axes = read_axes(crop.shape, len(self._size), None if item.channel_count is None else 0)
            yield Item(item.name, crop, None if weights is None else weights[region], axes, item.channel_count)

    def _summarize_items(self, loaders: Sequence[ItemLoader]) -> list[_ItemSummary]:
        extents: list[tuple[int, int]] = []

        def iterate_all_crops() -> Iterator[Item]:  # lazily, so that a task holds one large item at a time
            for load_item in loaders:
                item = load_item()
                extents.append((item.array.size, len(self._list_crop_regions(item.axes))))
                yield from self._iterate_crops(item)

        splits = self._preprocessor.split_items(iterate_all_crops())
        summaries = []
        for item_index, first_split in enumerate(splits):
            pixel_count, crop_count = extents[item_index]
            moments = np.zeros(3)
            robust_moments = np.zeros(3)
            needs_float64 = False
            has_known_pixels = False
            digest = hashlib.sha256()
            for crop, split in itertools.chain([first_split], itertools.islice(splits, crop_count - 1)):
                moments += split.moments[0]
                robust_moments += split.robust_moments[0]
                needs_float64 |= split.needs_float64
                has_known_pixels |= split.has_known_pixels
                digest.update(compute_digest(crop.array, crop.weights))
            summary = _ItemSummary(
                moments=moments.tolist(),
                digest=digest.digest(),
                pixel_count=pixel_count,
                crop_count=crop_count,
                robust_moments=robust_moments.tolist(),
                needs_float64=needs_float64,
                has_known_pixels=has_known_pixels,
            )
            summaries.append(summary)
        return summaries

    def _interleave_ranks(self, items: Iterator[Item]) -> Iterator[_ItemMetadata]:
        """The items of all ranks, in round-robin order."""
        while True:
            item = next(items, None)
            local_metadata = None
            if item is not None:
                for crop in self._iterate_crops(item):
                    self.stream_digest.update(compute_digest(crop.array, crop.weights))
                crop_count = len(self._list_crop_regions(item.axes))
                is_blank = not np.fmin.reduce(item.array, None) < np.fmax.reduce(item.array, None)
                local_metadata = _ItemMetadata(item.array.size, crop_count, is_blank=is_blank)
            metadata_by_rank = self._communicator.gather_values(local_metadata)
            if not any(metadata_by_rank):
                return
            for rank, metadata in enumerate(metadata_by_rank):
                if metadata and item and rank == self._communicator.rank:
                    yield metadata._replace(loader=partial(Item._make, item))
                elif metadata:
                    yield metadata

    def _sample_tail(self, rng: np.random.Generator) -> Iterator[_ItemMetadata]:
        """The tail of the iterator, of which the catalog keeps a uniform sample by reservoir sampling."""
        spare_pixels = _HEAD_PIXELS + max(metadata.pixel_count for metadata in self._catalog)
        for seen_count, metadata in enumerate(self._tail, len(self._catalog) + 1):
            index = int(rng.integers(seen_count))
            if index < len(self._catalog):
                growth = metadata.pixel_count - self._catalog[index].pixel_count
                if growth <= spare_pixels:
                    spare_pixels -= growth
                    self._catalog[index] = metadata
            yield metadata

    @staticmethod
    def _group_items(items: Iterable[_ItemMetadata], batch_pixels: int) -> Iterator[list[_ItemMetadata]]:
        """Consecutive items that fill one batch or several."""
        group: list[_ItemMetadata] = []
        pixel_count = 0
        for metadata in items:
            if pixel_count >= batch_pixels and (len(group) >= _MIN_GROUP_ITEMS or pixel_count >= _MAX_GROUP_PIXELS):
                yield group
                group = []
                pixel_count = 0
            group.append(metadata)
            pixel_count += metadata.pixel_count
        yield group

    def _load_targets(
        self, group: list[_ItemMetadata], loaders: Mapping[int, ItemLoader], batch_index: int, batch_count: int
    ) -> dict[int, Target]:
        """This rank's crops of a group whose index is `batch_index` modulo `batch_count`."""
        crop_offsets = [0, *itertools.accumulate(metadata.crop_count for metadata in group)]

        def load_task_targets(item_indices: Sequence[int]) -> list[tuple[int, Target]]:
            crops: dict[int, Item] = {}
            for item_index in item_indices:
                first_crop = (batch_index - crop_offsets[item_index]) % batch_count
                first_index = (crop_offsets[item_index] + first_crop) // batch_count
                item_crops = self._iterate_crops(loaders[item_index](), slice(first_crop, None, batch_count))
                crops.update(enumerate(item_crops, first_index))
            may_have_events = any(group[item_index].may_have_events for item_index in item_indices)
            splits = self._preprocessor.split_items(crops.values(), finds_outliers=may_have_events)
            targets = [normalize_target(split, self.normalization, self._size) for _, split in splits]
            return list(zip(crops, targets, strict=True))

        return dict(self._map_tasks(load_task_targets, list(loaders)))

    def load_sample(self) -> dict[int, Target]:
        """This rank's crops of a batch from across the catalog, by their index. It does not advance an iterator."""
        group = self._catalog[:: math.ceil(sum(metadata.pixel_count for metadata in self._catalog) / _HEAD_PIXELS)]
        batch_count = math.ceil(sum(metadata.pixel_count for metadata in group) / _HEAD_PIXELS)
        loaders = {index: metadata.loader for index, metadata in enumerate(group) if metadata.loader}
        return self._load_targets(group, loaders, 0, batch_count)

    def iterate_batches(self, batch_pixels: int, rng: np.random.Generator) -> Iterator[Batch]:
        # The catalog counts the pixels of every channel, since they determine the memory.
        batch_pixels = min(batch_pixels * (self._channel_count or 1), max(batch_pixels, _MAX_GROUP_PIXELS))
        for pass_index in itertools.count():
            shuffled = [self._catalog[index] for index in rng.permutation(len(self._catalog))]
            for group in self._group_items(itertools.chain(shuffled, self._sample_tail(rng)), batch_pixels):
                ideal_count = math.floor(sum(metadata.pixel_count for metadata in group) / batch_pixels + 0.5)
                batch_count = max(min(ideal_count, sum(metadata.crop_count for metadata in group)), 1)
                loaders = {index: cache(metadata.loader) for index, metadata in enumerate(group) if metadata.loader}
                for batch_index in range(batch_count):
                    yield Batch(partial(self._load_targets, group, loaders, batch_index, batch_count), pass_index == 0)
