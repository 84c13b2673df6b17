"""Decides which slot gets how many tokens.

There are no phases. A sequence has a gap between its tokens and those that steps have taken, and a step
spends one budget on the gaps. Decoding is a gap of one.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.engine.cache import CacheManager
from headrace.engine.sequence import Sequence
from headrace.engine.slots import Counts, Plan, Slots
from headrace.engine.tiers.loads import Load
from headrace.protocol.blocks import BLOCK_SIZE

_MOST_OVERTAKEN = 8
_MOST_FAILED_LOADS = 2  # after which a sequence computes whatever the device lacks

# The slots that are reading prompts, by the index and then the hash of the next block that they will publish.
Underway = defaultdict[int, defaultdict[bytes, list[int]]]


class SharedPrefix(NamedTuple):
    """One that a running sequence has yet to compute, and a waiting one will find in the cache."""

    slot: int
    serial: int
    num_blocks: int


class Scheduler:
    def __init__(self, slots: Slots, cache: CacheManager) -> None:
        self.slots, self.cache = slots, cache
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0
        # Until these come, it is not worth looking a waiting sequence up again:
        self._awaited_prefixes: dict[Sequence, SharedPrefix] = {}
        self._awaited_blocks: dict[Sequence, list[int]] = {}  # free ones, in each group
        self._awaited_loads: dict[Sequence, Load] = {}

    def add(self, sequence: Sequence) -> None:
        """Ahead of those of a later priority, unless they have been overtaken too often."""
        index = len(self.waiting)
        for other in reversed(self.waiting):
            if other.priority <= sequence.priority or other.num_overtaken >= _MOST_OVERTAKEN:
                break
            other.num_overtaken += 1
            index -= 1
        self.waiting.insert(index, sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
            self._awaited_prefixes.pop(sequence, None)
            self._awaited_blocks.pop(sequence, None)
            self._awaited_loads.pop(sequence, None)
        else:
            self.cache.release(sequence.slot)
            self.slots.vacate(sequence.slot)

    def preempt(self) -> None:
        """The newest of the least urgent. It goes back ahead of its equals, and is computed again later."""
        slots = self.slots
        victim = slots.sequences[max(slots.sequences, key=lambda at: (slots.priority[at], slots.serial[at]))]
        self.remove(victim)
        later = (index for index, other in enumerate(self.waiting) if other.priority >= victim.priority)
        self.waiting.insert(next(later, len(self.waiting)), victim)
        self.num_preemptions += 1

    def allocate(self) -> list[int]:
        """Gives blocks to the running sequences, then to waiting ones. Returns the slots that those got."""
        slots, cache = self.slots, self.cache
        cache.finish_copies()
        while not cache.grow(np.minimum(slots.num_tokens + slots.num_placeholders, slots.num_to_compute)):
            if not cache.tiers.await_save():  # which holds blocks for a moment
                self.preempt()
        return self._admit() if self.waiting and slots.next_free is not None else []

    def spend(self, budget: int, may_run: NDArray[np.bool_] | None = None) -> Counts:
        """Each slot's tokens. A chunk is cut short where a window cannot lend the blocks for it."""
        counts = self._divide(budget, may_run)
        for group in self.cache.windows:
            starts = self.slots.starts
            for slot in (starts + counts > group.num_entries * BLOCK_SIZE).nonzero()[0].tolist():
                counts[slot] = self.cache.lend(slot, starts.item(slot) + counts.item(slot)) - starts[slot]
        return counts

    def make_room(self, slot: int, count: int) -> int:
        """How many of `count` drafts a slot can hold. Preempts nobody."""
        length = int(self.slots.num_tokens[slot] + self.slots.num_placeholders[slot])
        return self.cache.lend(slot, length + int(count)) - length

    def advance(self, counts: Counts, num_drafts: Counts) -> Plan:
        plan = self.slots.advance(counts, num_drafts)
        if self.cache.recurrent:
            self.cache.recurrent.place_snapshots(plan.ends)
        return plan

    def mark_computed(self, num_computed: Counts) -> None:
        num_full = num_computed // BLOCK_SIZE
        if filled := (num_full > self.cache.num_published).nonzero()[0].tolist():
            for slot in filled:
                self.slots.sync(slot).block_hashes()  # extends the list that the cache has
            self.cache.publish(filled, num_full[filled].tolist())

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the blocks that it may take from the cache."""
        count = sequence.num_reusable_blocks
        if self.cache.recurrent:  # a state cannot take its last token again, for the logits
            count = min(count, (len(sequence.token_ids) - 1) // BLOCK_SIZE)
        return sequence.block_hashes()[:count]

    def _divide(self, budget: int, may_run: NDArray[np.bool_] | None) -> Counts:
        """Decoding first, then by priority and small gaps. The oldest cannot starve."""
        slots = self.slots
        gaps: Counts = np.minimum(slots.gap, slots.num_to_compute - slots.starts)
        if may_run is not None:
            gaps *= may_run
        if gaps.sum() <= budget:
            return gaps
        counts, prompts = np.zeros_like(gaps), np.flatnonzero(gaps > 1)
        if len(prompts):
            oldest, spare = prompts[slots.serial[prompts].argmin()], budget - np.count_nonzero(gaps == 1)
            counts[oldest] = min(int(gaps[oldest]), budget // 4, max(int(spare), 1))
        order = np.lexsort((slots.serial, gaps, slots.priority, gaps > 1))
        wanted = (gaps - counts)[order]
        left = budget - counts.sum() - (wanted.cumsum() - wanted)
        counts[order] += left.clip(0, wanted)
        return counts

    def _admit(self) -> list[int]:
        slots, cache = self.slots, self.cache
        admitted, deferred, underway = [], [], Underway(lambda: defaultdict(list))
        for unfinished in (slots.num_first_tokens // BLOCK_SIZE > cache.num_published).nonzero()[0].tolist():
            self._note_underway(unfinished, underway)
        num_loading = 0  # a slot is left free for each
        while self.waiting and (slot := slots.next_free) is not None and num_loading < slots.num_free:
            sequence = self.waiting[0]
            if (prefix := self._awaited_prefixes.get(sequence)) and self._is_underway(prefix):
                deferred.append(self.waiting.popleft())
                continue
            if self._is_loading(sequence):
                num_loading += 1
                deferred.append(self.waiting.popleft())
                continue
            if sequence in self._awaited_blocks and not cache.has_free(self._awaited_blocks[sequence]):
                break
            self._awaited_prefixes.pop(sequence, None)
            self._awaited_blocks.pop(sequence, None)
            hashes, reusable = sequence.block_hashes(), self.reusable_hashes(sequence)
            match = cache.match(hashes, len(reusable))
            if prefix := self._find_shared_prefix(reusable, match.num_cached, underway):
                self._awaited_prefixes[sequence] = prefix
                deferred.append(self.waiting.popleft())
                continue
            # With room for its next token, or one that was preempted for that would come straight back.
            num_blocks = -(-min(len(sequence.token_ids) + 1, sequence.num_to_compute) // BLOCK_SIZE)
            has_room = cache.has_free(num_needed := cache.num_needed(hashes[: match.num_cached], num_blocks))
            load = cache.tiers.find_load(reusable, match.num_cached)
            if not load and has_room and sequence.num_failed_loads < _MOST_FAILED_LOADS:
                load = cache.tiers.plan_load(reusable, match.num_cached, num_blocks, sequence.peer)
            if load:
                self._awaited_loads[sequence] = load
                num_loading += 1
                deferred.append(self.waiting.popleft())
                continue
            if not has_room:
                self._awaited_blocks[sequence] = num_needed
                break
            cache.admit(slot, hashes, match, num_blocks, sequence.num_prompt_tokens, sequence.context)
            slots.occupy(self.waiting.popleft(), match.num_cached * BLOCK_SIZE)
            admitted.append(slot)
            self._note_underway(slot, underway)
        self.waiting.extendleft(reversed(deferred))
        return admitted

    def _is_loading(self, sequence: Sequence) -> bool:
        if (load := self._awaited_loads.get(sequence)) and load.over.done():
            del self._awaited_loads[sequence]
            sequence.num_loaded_tokens += load.take_tokens()
            sequence.num_failed_loads += not load.is_whole
        return sequence in self._awaited_loads

    def _note_underway(self, slot: int, underway: Underway) -> None:
        hashes, index = self.slots.sequences[slot].block_hashes(), self.cache.num_published.item(slot)
        if index < len(hashes):
            underway[index][hashes[index]].append(slot)

    def _is_underway(self, prefix: SharedPrefix) -> bool:
        is_running = self.slots.serial[prefix.slot] == prefix.serial
        return bool(is_running and self.cache.num_published[prefix.slot] < prefix.num_blocks)

    def _find_shared_prefix(
        self, hashes: list[bytes], num_cached: int, underway: Underway
    ) -> SharedPrefix | None:
        """Of a sequence that is no further back than the cache, and will leave a place to resume."""
        for index, by_hash in underway.items():
            for slot in by_hash.get(hashes[index], ()) if num_cached <= index < len(hashes) else ():
                num_shared = _common_length(hashes, self.slots.sequences[slot].block_hashes())
                if (edge := self.cache.add_resume_point(slot, num_shared)) > index:
                    return SharedPrefix(slot, self.slots.serial.item(slot), edge)
        return None


def _common_length(hashes: list[bytes], others: list[bytes]) -> int:
    """Chained hashes that differ once differ from there on."""
    return bisect_left(range(min(len(hashes), len(others))), True, key=lambda at: hashes[at] != others[at])
