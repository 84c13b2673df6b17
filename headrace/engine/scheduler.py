"""Decides which tokens a step computes.

There are no phases. A sequence has tokens known and tokens computed, and a step spends one
budget on those gaps. Decoding is a gap of one.
"""

from collections import deque
from typing import NamedTuple

from headrace.engine.block_pool import BlockPool
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import BLOCK_SIZE

_MOST_OVERTAKEN = 8


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Schedule(NamedTuple):
    chunks: list[Chunk]
    admitted: list[Sequence]  # for the first time


class Scheduler:
    def __init__(self, pool: BlockPool, max_running: int) -> None:
        self.pool = pool
        self.max_running = max_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Ahead of those of a later priority, unless they have been overtaken too often."""
        place = len(self.waiting)
        for other in reversed(self.waiting):
            if other.priority <= sequence.priority or other.num_overtaken >= _MOST_OVERTAKEN:
                break
            other.num_overtaken += 1
            place -= 1
        self.waiting.insert(place, sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed = [], 0

    def schedule(self, budget: int) -> Schedule:
        self._grow_running()
        admitted = self._admit_waiting() if self.waiting else []
        return Schedule(self._spend(budget), admitted)

    def mark_computed(self, chunk: Chunk) -> None:
        sequence = chunk.sequence
        sequence.num_computed = chunk.end
        for index in range(chunk.start // BLOCK_SIZE, chunk.end // BLOCK_SIZE):
            self.pool.publish(sequence.blocks[index], sequence.block_hashes()[index])

    def make_room(self, sequence: Sequence, count: int) -> int:
        """How many of `count` tokens beyond its newest a running sequence can hold. Preempts nobody."""
        wanted = len(sequence.token_ids) + count
        while len(sequence.blocks) * BLOCK_SIZE < wanted and self.pool.num_free > len(self.running):
            sequence.blocks.append(self.pool.allocate())
        return min(len(sequence.blocks) * BLOCK_SIZE, wanted) - len(sequence.token_ids)

    def _grow_running(self) -> None:
        """Gives each running sequence room for its newest token, at the cost of the newest sequences."""
        for sequence in list(self.running):
            while 0 < len(sequence.blocks) < sequence.num_blocks_needed:
                if self.pool.num_free:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    newest = self.running[-1]
                    self.remove(newest)
                    self.waiting.appendleft(newest)
                    self.num_preemptions += 1

    def _admit_waiting(self) -> list[Sequence]:
        admitted, deferred = [], []
        underway = {self._next_hash(sequence) for sequence in self.running}
        while self.waiting and len(self.running) < self.max_running:
            sequence = self.waiting[0]
            hashes = sequence.reusable_hashes()
            shared = self.pool.match(hashes)
            if len(shared) < len(hashes) and hashes[len(shared)] in underway:
                deferred.append(self.waiting.popleft())  # it will find this block in the cache
                continue
            num_new = sequence.num_blocks_needed - len(shared)
            if not self.pool.can_allocate(num_new, shared):
                break
            self.pool.share(shared)
            sequence.blocks = shared + [self.pool.allocate() for _ in range(num_new)]
            sequence.num_shared = len(shared) * BLOCK_SIZE
            # The last token is computed even when it is cached, for its logits.
            sequence.num_computed = min(sequence.num_shared, len(sequence.token_ids) - 1)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = min(sequence.num_computed, sequence.num_prompt_tokens)
                admitted.append(sequence)
            self.running.append(self.waiting.popleft())
            underway.add(self._next_hash(sequence))
        self.waiting.extendleft(reversed(deferred))
        return admitted

    def _spend(self, budget: int) -> list[Chunk]:
        """By priority, then small gaps first, so a huge prompt holds nobody up. The oldest cannot starve."""
        oldest = next((sequence for sequence in self.running if sequence.gap > 1), None)
        spare = max(budget - sum(sequence.gap == 1 for sequence in self.running), 1)
        reserved = min(oldest.gap, budget // 4, spare) if oldest else 0
        budget -= reserved
        chunks = []
        for sequence in sorted(self.running, key=lambda each: (each.gap > 1, each.priority, each.gap)):
            if sequence is oldest:
                budget += reserved
            count = min(sequence.gap, budget)
            if count:
                chunks.append(Chunk(sequence, sequence.num_computed, sequence.num_computed + count))
                budget -= count
        return chunks

    @staticmethod
    def _next_hash(sequence: Sequence) -> bytes | None:
        hashes, index = sequence.block_hashes(), sequence.num_computed // BLOCK_SIZE
        return hashes[index] if index < len(hashes) else None
