"""A least-recently-used cache that is bounded by the bytes of the arrays in its values."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps
from typing import cast

import numpy as np


def count_bytes(value: object) -> int:
    """The bytes of the buffers that `value` references through containers and attributes, each counted once."""
    byte_count = 0
    visited_ids = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, (int, float, str)) or callable(item) or id(item) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, np.ndarray) and isinstance(item.base, np.ndarray):
            pending.append(item.base)  # a view keeps its whole base alive
        elif hasattr(item, "nbytes"):
            byte_count += item.nbytes
        elif isinstance(item, (tuple, list)):
            pending.extend(item)
        elif isinstance(item, dict):
            pending.extend(item.values())
        else:
            pending.extend(getattr(item, "__dict__", {}).values())
    return byte_count


@dataclass(slots=True)
class _Entry[V]:
    value: V
    byte_count: int
    last_use: int


class ByteBoundedCache[K: Hashable, V]:
    """Retains the most recently used values, up to `max_bytes` in total and `max_entries` in number.

    A value is measured once, when it is created; one above `max_bytes` is not retained. The cache takes no
    lock, so neither a fork nor an interrupt can block it. Concurrent threads may each create a missing value.
    """

    def __init__(self, max_bytes: int, max_entries: int = 64) -> None:
        self._max_bytes = max_bytes
        self._max_entries = max_entries
        self._entries: dict[K, _Entry[V]] = {}
        self._clock = itertools.count()

    def get_or_create(self, key: K, create: Callable[[], V]) -> V:
        entry = self._entries.get(key)
        if entry is not None:
            entry.last_use = next(self._clock)
            return entry.value
        value = create()
        byte_count = count_bytes(value)
        if byte_count <= self._max_bytes:
            self._entries[key] = _Entry(value, byte_count, next(self._clock))
            self._evict_entries()
        return value

    def _evict_entries(self) -> None:
        newest_first = sorted(self._entries.copy().items(), key=lambda item: -item[1].last_use)
        total_bytes = 0
        for rank, (key, entry) in enumerate(newest_first):
            total_bytes += entry.byte_count
            if total_bytes > self._max_bytes or rank >= self._max_entries:
                self._entries.pop(key, None)


def cache_results[F: Callable[..., object]](max_bytes: int, max_entries: int = 64) -> Callable[[F], F]:
    """`functools.lru_cache` on a `ByteBoundedCache`, for a function of hashable positional arguments."""

    def decorate_function(function: F) -> F:
        cache: ByteBoundedCache[Hashable, object] = ByteBoundedCache(max_bytes, max_entries)

        @wraps(function, updated=())
        def get_result(*arguments: Hashable) -> object:
            return cache.get_or_create(arguments, lambda: function(*arguments))

        return cast(F, get_result)

    return decorate_function
