"""The sequences that have run lately. A replica that drains hands their blocks to others."""

from collections import OrderedDict
from typing import NamedTuple

_MOST_SEQUENCES = 10_000
_HASHES_PER_BLOCK = 16  # sequences share blocks, so together they may name more than the cache holds


class Past(NamedTuple):
    hashes: list[bytes]
    edges: list[int]  # where a later sequence is likely to resume, ascending. The last is its end
    context: str


class History:
    def __init__(self, num_cached_blocks: int) -> None:
        self._pasts: OrderedDict[str | bytes, Past] = OrderedDict()  # by context or last hash, oldest first
        self._num_hashes, self._most_hashes = 0, _HASHES_PER_BLOCK * num_cached_blocks

    def add(self, past: Past) -> None:
        self._remove(key := past.context or past.hashes[-1])
        self._pasts[key] = past
        self._num_hashes += len(past.hashes)
        while len(self._pasts) > _MOST_SEQUENCES or self._num_hashes > self._most_hashes:
            self._remove(next(iter(self._pasts)))

    def newest_first(self) -> list[Past]:
        return list(reversed(self._pasts.values()))

    def _remove(self, key: str | bytes) -> None:
        if past := self._pasts.pop(key, None):
            self._num_hashes -= len(past.hashes)
