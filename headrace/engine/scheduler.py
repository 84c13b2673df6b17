"""Decides which sequences run, and how many tokens each computes in a step.

As in vLLM v1, there are no prefill and decode phases. A running sequence has a slot, and a gap: its tokens
that no step has taken as input yet. Decoding is a gap of one. For each step the engine calls:

- `allocate`, which gives out KV blocks, preempts and admits;
- `schedule_tokens`, which divides the token budget among the gaps;
- `advance`, which makes that the step's plan;
- `mark_computed`, once the step has been read back, which adds its full blocks to the prefix cache.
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

_MAX_OVERTAKEN = 8  # after so many have jumped ahead of a waiting sequence, no more may
_MAX_FAILED_LOADS = 2  # after which a sequence computes whatever the device lacks

# The slots that are in prefill, by the index and then the hash of the next block that they will cache.
Prefilling = defaultdict[int, defaultdict[bytes, list[int]]]


class SharedPrefix(NamedTuple):
    """A prefix that a running sequence is computing, and that a waiting one will find in the cache."""

    slot: int
    serial: int
    num_blocks: int


class Scheduler:
    def __init__(self, slots: Slots, cache: CacheManager) -> None:
        self.slots, self.cache = slots, cache
        self.waiting: deque[Sequence] = deque()
        self.num_preemptions = 0
        # What a waiting sequence is blocked on. Until that comes, its cache lookup is not repeated.
        self._awaited_prefixes: dict[Sequence, SharedPrefix] = {}
        self._awaited_blocks: dict[Sequence, list[int]] = {}  # the free blocks it needs in each group
        self._awaited_loads: dict[Sequence, Load] = {}

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence by priority. It does not pass one that has been overtaken too often."""
        index = len(self.waiting)
        for other in reversed(self.waiting):
            if other.priority <= sequence.priority or other.num_overtaken >= _MAX_OVERTAKEN:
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
        """Preempts the newest of the least urgent running sequences, which is recomputed later.

        It goes back into the queue ahead of the others of its priority.
        """
        slots = self.slots
        slot = max(slots.sequences, key=lambda each: (slots.priority[each], slots.serial[each]))
        victim = slots.sequences[slot]
        self.remove(victim)
        behind = (index for index, other in enumerate(self.waiting) if other.priority >= victim.priority)
        self.waiting.insert(next(behind, len(self.waiting)), victim)
        self.num_preemptions += 1

    def allocate(self) -> list[int]:
        """Gives blocks to the running sequences, then admits waiting ones. Returns the admitted slots."""
        slots, cache = self.slots, self.cache
        cache.finish_copies()
        while not cache.grow(np.minimum(slots.num_tokens + slots.num_placeholders, slots.num_to_compute)):
            if not cache.tiers.await_save():  # a save to another tier frees its blocks when it ends
                self.preempt()
        return self._admit() if self.waiting and slots.next_free is not None else []

    def schedule_tokens(self, budget: int, may_run: NDArray[np.bool_] | None = None) -> Counts:
        """Returns the number of tokens that each slot computes in this step.

        A prefill chunk is cut short where a sliding-window group has too few free blocks for it.
        """
        counts = self._divide_budget(budget, may_run)
        for group in self.cache.windows:
            starts = self.slots.starts
            lacks_blocks = starts + counts > group.num_entries * BLOCK_SIZE
            for slot in lacks_blocks.nonzero()[0].tolist():
                end = self.cache.lend(slot, starts.item(slot) + counts.item(slot))
                counts[slot] = end - starts[slot]
        return counts

    def reserve_drafts(self, slot: int, count: int) -> int:
        """Allocates blocks for up to `count` draft tokens, without preempting. Returns how many fit."""
        length = int(self.slots.num_tokens[slot] + self.slots.num_placeholders[slot])
        return self.cache.lend(slot, length + int(count)) - length

    def advance(self, counts: Counts, num_drafts: Counts) -> Plan:
        """Commits these token counts to the next step, and returns its plan."""
        plan = self.slots.advance(counts, num_drafts)
        if self.cache.recurrent:
            self.cache.recurrent.place_snapshots(plan.ends)
        return plan

    def mark_computed(self, num_computed: Counts) -> None:
        """Adds the blocks that have become full to the prefix cache."""
        num_full = num_computed // BLOCK_SIZE
        if filled := (num_full > self.cache.num_published).nonzero()[0].tolist():
            for slot in filled:
                self.slots.sync(slot).block_hashes()  # hashes the new blocks, into a list the cache shares
            self.cache.publish(filled, num_full[filled].tolist())

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """The hashes of the blocks that a sequence may take from the prefix cache."""
        count = sequence.num_reusable_blocks
        if self.cache.recurrent:  # the last token is needed for logits, and a state cannot take it twice
            count = min(count, (len(sequence.token_ids) - 1) // BLOCK_SIZE)
        return sequence.block_hashes()[:count]

    def _divide_budget(self, budget: int, may_run: NDArray[np.bool_] | None) -> Counts:
        """Serves decodes first, then prefills by priority and the shortest gap."""
        slots = self.slots
        gaps: Counts = np.minimum(slots.gap, slots.num_to_compute - slots.starts)
        if may_run is not None:
            gaps *= may_run
        if gaps.sum() <= budget:
            return gaps
        counts = np.zeros_like(gaps)
        is_prefill = gaps > 1
        prefills = np.flatnonzero(is_prefill)
        if len(prefills):  # the oldest gets up to a quarter of the budget first, so that it cannot starve
            oldest = prefills[slots.serial[prefills].argmin()]
            left_by_decodes = budget - np.count_nonzero(gaps == 1)
            counts[oldest] = min(int(gaps[oldest]), budget // 4, max(int(left_by_decodes), 1))
        order = np.lexsort((slots.serial, gaps, slots.priority, is_prefill))  # the last key sorts first
        wanted = (gaps - counts)[order]
        wanted_by_earlier = wanted.cumsum() - wanted
        available = budget - counts.sum() - wanted_by_earlier
        counts[order] += available.clip(0, wanted)
        return counts

    def _admit(self) -> list[int]:
        """Moves waiting sequences into free slots, in order, until one does not fit. Returns those slots.

        A sequence is skipped, and keeps its position in the queue, while another is computing its prefix
        or while its blocks are loading from another tier.
        """
        slots, cache = self.slots, self.cache
        admitted, deferred = [], []
        prefilling = Prefilling(lambda: defaultdict(list))
        is_prefilling = slots.num_first_tokens // BLOCK_SIZE > cache.num_published
        for running in is_prefilling.nonzero()[0].tolist():
            self._note_prefilling(running, prefilling)
        num_loading = 0  # a slot is left free for each sequence that is loading
        while self.waiting and (slot := slots.next_free) is not None and num_loading < slots.num_free:
            sequence = self.waiting[0]
            if (prefix := self._awaited_prefixes.get(sequence)) and self._is_being_computed(prefix):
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
            if prefix := self._find_shared_prefix(reusable, match.num_cached, prefilling):
                self._awaited_prefixes[sequence] = prefix
                deferred.append(self.waiting.popleft())
                continue

            # Counts the next token too, or a sequence that was preempted for it would come straight back.
            num_tokens = min(len(sequence.token_ids) + 1, sequence.num_to_compute)
            num_blocks = (num_tokens + BLOCK_SIZE - 1) // BLOCK_SIZE
            num_needed = cache.num_needed(hashes[: match.num_cached], num_blocks)
            has_room = cache.has_free(num_needed)
            load = cache.tiers.find_load(reusable, match.num_cached)
            if not load and has_room and sequence.num_failed_loads < _MAX_FAILED_LOADS:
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
            self._note_prefilling(slot, prefilling)
        self.waiting.extendleft(reversed(deferred))
        return admitted

    def _is_loading(self, sequence: Sequence) -> bool:
        """Whether a sequence still waits for blocks from another tier. Records a load that has ended."""
        if (load := self._awaited_loads.get(sequence)) and load.over.done():
            del self._awaited_loads[sequence]
            sequence.num_loaded_tokens += load.take_tokens()
            sequence.num_failed_loads += not load.is_whole
        return sequence in self._awaited_loads

    def _note_prefilling(self, slot: int, prefilling: Prefilling) -> None:
        hashes, index = self.slots.sequences[slot].block_hashes(), self.cache.num_published.item(slot)
        if index < len(hashes):
            prefilling[index][hashes[index]].append(slot)

    def _is_being_computed(self, prefix: SharedPrefix) -> bool:
        is_running = self.slots.serial[prefix.slot] == prefix.serial
        return bool(is_running and self.cache.num_published[prefix.slot] < prefix.num_blocks)

    def _find_shared_prefix(
        self, hashes: list[bytes], num_cached: int, prefilling: Prefilling
    ) -> SharedPrefix | None:
        """Finds a running sequence that is about to compute blocks of `hashes` that the cache lacks."""
        for index, by_hash in prefilling.items():
            if not num_cached <= index < len(hashes):
                continue
            for slot in by_hash.get(hashes[index], ()):
                num_shared = _common_length(hashes, self.slots.sequences[slot].block_hashes())
                num_resumable = self.cache.add_resume_point(slot, num_shared)
                if num_resumable > index:
                    return SharedPrefix(slot, self.slots.serial.item(slot), num_resumable)
        return None


def _common_length(hashes: list[bytes], others: list[bytes]) -> int:
    """The length of the common prefix, by bisection: chained hashes that differ once differ from there on."""
    return bisect_left(range(min(len(hashes), len(others))), True, key=lambda at: hashes[at] != others[at])
