"""The attention groups: which blocks a slot holds for the layers that see every position, or a window.

An edge is a count of whole blocks. A sequence that takes so many from the cache resumes at that edge.
"""

import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np

from headrace.engine.block_pool import BlockPool
from headrace.engine.slots import Counts
from headrace.protocol.blocks import BLOCK_SIZE

NO_BLOCK = -1  # in the host's tables, before the first entry that a slot was given


@dataclass(slots=True)
class Occupant:
    """What the groups know of the sequence in a slot."""

    hashes: list[bytes]  # the sequence's own list, which grows
    next_turn: int  # the edge where a chat's next turn resumes if it does not repeat the reply
    resume_points: set[int]  # that edge, and the others where later sequences are likely to resume
    context: str = ""
    num_saved: int = 0  # the edge up to which its full blocks have gone to the tiers below


class Group:
    """The layers that keep one kind of state. To resume at an edge, they need `reach` blocks before it."""

    def __init__(self, num_blocks: int, num_slots: int, reach: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.tables: dict[int, list[int]] = {}  # by slot
        self.num_entries = np.zeros(num_slots, np.int64)  # of each table
        self.first_unsent: dict[int, int] = {}  # by slot, the first entry that the device lacks
        self._occupants: dict[int, Occupant] = {}
        self._reach = reach

    def num_cached(self, hashes: list[bytes], limit: int, stored: Container[bytes]) -> int:
        """The last edge up to `limit` where it can resume from `stored`. An earlier one may not do."""
        edge = index = limit
        while index > self._first_needed(edge):
            index -= 1
            if hashes[index] not in stored:
                edge = index
        return edge

    def needed_at(self, hashes: list[bytes], edges: Iterable[int]) -> list[bytes]:
        """The blocks that it takes to resume at each of these edges, in order."""
        needed, end = list[bytes](), 0
        for edge in sorted(edges):
            needed += hashes[max(self._first_needed(edge), end) : edge]
            end = edge
        return needed

    def num_needed(self, cached: list[bytes], num_blocks: int) -> int:
        """The free blocks without which a sequence of `num_blocks` is not admitted."""
        first = self._first_needed(len(cached))
        return self._num_first_entries(len(cached), num_blocks) - first - self.pool.num_held(cached[first:])

    def admit(self, slot: int, occupant: Occupant, num_cached: int, num_blocks: int) -> None:
        first = self._first_needed(num_cached)
        table = self.tables[slot] = [NO_BLOCK] * first
        table += self.pool.share(occupant.hashes[first:num_cached])
        self._occupants[slot], self.first_unsent[slot] = occupant, first
        self.grow([slot], [self._num_first_entries(num_cached, num_blocks) - num_cached])

    def grow(self, slots: list[int], counts: list[int]) -> None:
        allocate = self.pool.allocate
        for slot, count in zip(slots, counts, strict=True):
            table = self.tables[slot]
            self.first_unsent.setdefault(slot, len(table))
            for _ in range(count):
                table.append(allocate())
            self.num_entries[slot] = len(table)

    def publish(self, slot: int, first: int, last: int) -> None:
        """Adds the slot's blocks `first` to `last` to the prefix cache. No step writes to them again."""
        table, hashes = self.tables[slot], self._occupants[slot].hashes
        for index in range(first, last):
            self.pool.publish(table[index], hashes[index])

    def held(self, slot: int) -> list[int]:
        return self.tables[slot]

    def worth_keeping(self, slot: int, num_published: int) -> list[bytes]:
        """What a chat's next turn needs, whether it repeats the reply or not."""
        occupant = self._occupants[slot]
        return self.needed_at(occupant.hashes, (min(occupant.next_turn, num_published), num_published))

    def release(self, slot: int) -> None:
        self.pool.release(self.held(slot))
        del self.tables[slot], self._occupants[slot]
        self.first_unsent.pop(slot, None)
        self.num_entries[slot] = 0

    def _first_needed(self, edge: int) -> int:
        return max(edge - self._reach, 0)

    def _num_first_entries(self, num_cached: int, num_blocks: int) -> int:
        """The length of a block table on admission."""
        return num_blocks


class FullGroup(Group):
    """Holds every position's block, from admission on."""

    def __init__(self, num_blocks: int, num_slots: int) -> None:
        super().__init__(num_blocks, num_slots, reach=sys.maxsize)

    def num_cached(self, hashes: list[bytes], limit: int, stored: Container[bytes]) -> int:
        return next((index for index in range(limit) if hashes[index] not in stored), limit)

    def num_owed(self, num_blocks: Counts) -> Counts:
        """The entries that each slot must have, for sequences of these lengths."""
        return num_blocks


def window_reach(window: int) -> int:
    """A window's length in blocks.

    It covers the token before an edge, which a fully cached prompt repeats.
    """
    return -(-window // BLOCK_SIZE)


def window_quota(window: int) -> int:
    """The blocks with which a sequence can always go on: its window, and two for the steps under way."""
    return window_reach(window) + 2


class WindowGroup(Group):
    """Holds a quota of blocks that slides along. A chunk or drafts beyond it borrow blocks that are free.

    The window follows the steps that have been read back, so it never counts on a draft.
    """

    def __init__(self, num_blocks: int, num_slots: int, window: int, chunk_blocks: int) -> None:
        super().__init__(num_blocks, num_slots, window_reach(window))
        self._quota = window_quota(window)
        self._chunk_blocks = min(chunk_blocks, max(num_blocks - self._quota, 0) // 2)
        self._first_held = np.zeros(num_slots, np.int64)

    def num_needed(self, cached: list[bytes], num_blocks: int) -> int:
        """Also counts the blocks for a prefill chunk, without which a long prompt would crawl."""
        num_later = num_blocks - self._num_first_entries(len(cached), num_blocks)
        return super().num_needed(cached, num_blocks) + min(num_later, self._chunk_blocks)

    def num_owed(self, num_blocks: Counts) -> Counts:
        return np.minimum(num_blocks, self._first_held + self._quota)

    def admit(self, slot: int, occupant: Occupant, num_cached: int, num_blocks: int) -> None:
        super().admit(slot, occupant, num_cached, num_blocks)
        self._first_held[slot] = self._first_needed(num_cached)

    def publish(self, slot: int, first: int, last: int) -> None:
        """Also releases the blocks that slide out.

        They are evicted first, unless a resume point needs them.
        """
        super().publish(slot, first, last)
        table, points = self.tables[slot], self._occupants[slot].resume_points
        start, end = self._first_needed(first), self._first_needed(last)
        self._first_held[slot] = end
        self.pool.release(table[start:end])
        for index in range(start, end):
            if not any(index < edge <= index + self._reach for edge in points):
                self.pool.demote(table[index])

    def held(self, slot: int) -> list[int]:
        return self.tables[slot][self._first_held.item(slot) :]

    def _num_first_entries(self, num_cached: int, num_blocks: int) -> int:
        return min(num_blocks, self._first_needed(num_cached) + self._quota)


def last_common_edge(
    groups: list[Group], hashes: list[bytes], limit: int, stored: Iterable[Container[bytes]]
) -> int:
    """The last edge up to `limit` where every group can resume, each from its own of `stored`."""
    pairs = list(zip(groups, stored, strict=True))
    while True:
        edge = limit
        for group, own in pairs:
            edge = group.num_cached(hashes, edge, own)
        # One group may be unable to resume where another has had to fall back to.
        if edge == limit:
            return edge
        limit = edge
