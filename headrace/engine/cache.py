"""The KV cache manager: which blocks each slot holds, and the prefix cache. Integers and hashes only.

An edge is a block boundary, counted in blocks. To publish a block is to add it to the prefix cache.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from headrace.engine.contexts import Contexts
from headrace.engine.groups import FullGroup, Group, Occupant, WindowGroup, last_common_edge
from headrace.engine.history import History, Past
from headrace.engine.prefixes import PrefixTree
from headrace.engine.slots import Counts
from headrace.engine.snapshots import RecurrentGroup
from headrace.protocol.blocks import BLOCK_SIZE

if TYPE_CHECKING:
    from headrace.engine.tiers.tiers import Tiers

# A chat template may end a prompt with a few tokens, such as `<think>`, that the next turn does not repeat.
_REPLY_OPENING_TOKENS = 8
# Blocks before the end of a long prompt, where it can resume with another question or an evicted tail.
_FALLBACKS = (64, 256, 1024, 4096)
_SAVED_AT_ONCE = 32  # blocks of a running sequence. The rest go to the tiers below when it leaves


class Match(NamedTuple):
    """A prefix cache lookup, in blocks."""

    num_cached: int  # the hit: every group can resume after so many
    num_seen: int  # the prefix shared with an earlier sequence, which a window or a state may have lost


class CacheManager:
    def __init__(self, groups: list[Group], context_ttl_s: float, tiers: "Tiers") -> None:
        self.groups, self.contexts = groups, Contexts([group.pool for group in groups], context_ttl_s)
        self.attention = [group for group in groups if isinstance(group, FullGroup | WindowGroup)]
        self.windows = [group for group in groups if isinstance(group, WindowGroup)]
        self.recurrent = next((group for group in groups if isinstance(group, RecurrentGroup)), None)
        self._full = [group for group in groups if isinstance(group, FullGroup)]
        self._partial = [group for group in groups if not isinstance(group, FullGroup)]
        self._prefixes = PrefixTree()  # empty unless there is a partial group
        self._occupants: dict[int, Occupant] = {}
        self.num_published = np.zeros_like(groups[0].num_entries)  # of each slot
        self.capacity = max((group.pool.num_blocks for group in self.attention), default=1) * BLOCK_SIZE
        self.tiers, self.history = tiers, History(max(self.capacity // BLOCK_SIZE, tiers.num_host_blocks))

    @property
    def is_idle(self) -> bool:
        return all(group.pool.num_free == group.pool.num_blocks for group in self.groups)

    def usage(self) -> tuple[int, int]:
        """The tokens of `capacity` that are in use, and those kept for contexts, in the fullest group.

        Snapshots do not count, since no sequence waits for one.
        """
        pools, capacity = [group.pool for group in self.attention], self.capacity
        used = max((capacity - capacity * pool.num_free // pool.num_blocks for pool in pools), default=0)
        kept = max((capacity * pool.num_kept // pool.num_blocks for pool in pools), default=0)
        return used, min(kept, capacity - used)

    def match(self, hashes: list[bytes], limit: int) -> Match:
        """Looks up the longest cached prefix within the first `limit` blocks."""
        for full in self._full:
            limit = full.num_cached(hashes, limit, full.pool)
        num_seen = limit if self._full else min(self._prefixes.depth(hashes), limit)
        pools = [group.pool for group in self._partial]
        return Match(last_common_edge(self._partial, hashes, limit, pools), num_seen)

    def num_needed(self, cached: list[bytes], num_blocks: int) -> list[int]:
        """The free blocks that `admit` needs in each group."""
        return [group.num_needed(cached, num_blocks) for group in self.groups]

    def has_free(self, counts: Iterable[int]) -> bool:
        return self.tiers.has_free(counts)

    def admit(
        self, slot: int, hashes: list[bytes], match: Match, num_blocks: int, prompt_length: int, context: str
    ) -> None:
        """Gives a new sequence its cached and its fresh blocks, and chooses its resume points."""
        next_turn = max(prompt_length - _REPLY_OPENING_TOKENS, 0) // BLOCK_SIZE
        occupant = self._occupants[slot] = Occupant(hashes, next_turn, {match.num_cached, next_turn}, context)
        occupant.num_saved = match.num_cached
        for distance in _FALLBACKS:
            if 4 * distance <= next_turn - match.num_cached:
                occupant.resume_points.add(next_turn - distance)
        for group in self.groups:
            group.admit(slot, occupant, match.num_cached, num_blocks)
        self.num_published[slot] = match.num_cached
        self.add_resume_point(slot, match.num_seen)

    def add_resume_point(self, slot: int, edge: int) -> int:
        """Asks to keep what others need to resume at this edge. Returns the edge where they can."""
        if self.recurrent:
            edge = self.recurrent.nearest_snapshot(slot, edge)
        self._occupants[slot].resume_points.add(edge)
        return edge

    def grow(self, lengths: Counts) -> bool:
        """Allocates the blocks that each slot needs for its length. False if a group has too few."""
        num_blocks = (lengths + (BLOCK_SIZE - 1)) // BLOCK_SIZE
        for group in self.attention:
            missing = group.num_owed(num_blocks) - group.num_entries
            if slots := (missing > 0).nonzero()[0].tolist():
                if sum(counts := missing[slots].tolist()) > group.pool.num_free:
                    return False
                group.grow(slots, counts)
        return True

    def lend(self, slot: int, length: int) -> int:
        """Allocates spare blocks for up to `length` positions. Returns the length that fits.

        It leaves one free block for each running sequence.
        """
        for group in self.attention:
            missing = -(-length // BLOCK_SIZE) - len(group.tables[slot])
            if (count := min(missing, group.pool.num_free - len(self._occupants))) > 0:
                group.grow([slot], [count])
            length = min(length, len(group.tables[slot]) * BLOCK_SIZE)
        return length

    def publish(self, slots: list[int], num_full: list[int]) -> None:
        """Lets other sequences find the blocks that these slots have now computed to their end."""
        computed = list(zip(slots, self.num_published[slots].tolist(), num_full, strict=True))
        self.num_published[slots] = num_full
        for group in self.groups:
            for slot, first, last in computed:
                group.publish(slot, first, last)
        if self._partial:
            for slot, first, last in computed:
                self._announce(self._occupants[slot].hashes, range(first, last))
            self._withdraw_evicted()
        if not self.tiers.saves:
            return
        for slot, _, last in computed:
            occupant = self._occupants[slot]
            if last - occupant.num_saved >= _SAVED_AT_ONCE:
                self.tiers.save_part(occupant.hashes, occupant.num_saved, last)
                occupant.num_saved = last

    def finish_copies(self) -> None:
        """Applies the copies between tiers that have ended."""
        for load in self.tiers.finish_copies():
            if self._partial:
                self._withdraw_evicted()
                if self.match(load.hashes, len(load.hashes)).num_cached == len(load.hashes):
                    self._announce(load.hashes, [len(load.hashes) - 1])

    def adopt(self, past: Past) -> None:
        """Records a sequence whose blocks another replica has handed over, as if it had just run here."""
        if past.context in self.contexts:  # its next turn has run here meanwhile
            return
        if past.context:
            self.contexts.keep(
                past.context, [each.needed_at(past.hashes, past.edges) for each in self.groups]
            )
        self.history.add(past)
        self.tiers.save(past.hashes, past.edges)

    def keep(self, slot: int, context: str) -> None:
        """Marks the blocks that the context's next turn needs, so that they are evicted last."""
        num_published = self.num_published.item(slot)
        self.contexts.keep(context, [group.worth_keeping(slot, num_published) for group in self.groups])

    def release(self, slot: int) -> None:
        """Frees a slot's blocks.

        A step in flight may still write to them, but their next holder runs later.
        """
        occupant, end = self._occupants[slot], self.num_published.item(slot)
        for group in self._partial:  # the end of the prompt may have been let go long ago
            group.pool.touch(group.worth_keeping(slot, end))
        last = self.recurrent.latest(slot) if self.recurrent else end
        if last:
            edges = sorted(
                {last, *(edge for edge in occupant.resume_points if self._partial and 0 < edge < last)}
            )
            self.history.add(Past(occupant.hashes[:last], edges, occupant.context))
            self.tiers.save(occupant.hashes, edges)
        for group in self.groups:
            group.release(slot)
        self.num_published[slot] = 0
        del self._occupants[slot]

    def clear(self) -> None:
        """Forgets every block on the device. No sequence may hold any."""
        self.tiers.settle()
        assert self.is_idle
        for context in self.contexts.keys():  # noqa: SIM118
            self.contexts.release(context)
        for pool in (group.pool for group in self.groups):
            for block_hash in pool.hashes():
                pool.discard(block_hash)

    def take_new_blocks(self, table_width: int) -> tuple[list[int], list[int]]:
        """Indices into the device's block tables, and the blocks that belong there."""
        indices: list[int] = []
        blocks: list[int] = []
        for number, group in enumerate(self.groups):
            for slot, first in group.first_unsent.items():
                row = (number * len(self.num_published) + slot) * table_width
                indices += range(row + first, row + len(group.tables[slot]))
                blocks += group.tables[slot][first:]
            group.first_unsent.clear()
        return indices, blocks

    def take_changes(self, is_whole: bool = False) -> dict[bytes, bool]:
        """For the router: the hashes stored (True) or evicted since the last call, or else all."""
        if self._partial:
            self._withdraw_evicted()
        source = self._prefixes if self._partial else self.groups[0].pool
        changes = source.take_changes()
        return dict.fromkeys(source.hashes(), True) if is_whole else changes

    def _announce(self, hashes: list[bytes], indices: Iterable[int]) -> None:
        for index in indices:
            if all(hashes[index] in group.pool for group in self._partial):
                self._prefixes.add(hashes, index)

    def _withdraw_evicted(self) -> None:
        for group in self.groups:
            for block_hash, stored in group.pool.take_changes().items():
                if not stored:
                    self._prefixes.remove(block_hash)
