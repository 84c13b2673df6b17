"""The scheduler and the cache manager, over a device that checks the contract of `Retention`."""

import math
import random
from collections import Counter
from concurrent.futures import Future
from functools import lru_cache
from unittest.mock import patch

import numpy as np

from headrace.engine.cache import CacheManager
from headrace.engine.groups import FullGroup, WindowGroup
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.slots import Slots
from headrace.engine.snapshots import RecurrentGroup
from headrace.engine.tiers.loads import CopyError
from headrace.engine.tiers.meter import Meter
from headrace.engine.tiers.tiers import Tiers
from headrace.ops.table import FULL, MAX_DRAFTS, NO_SNAPSHOT
from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks

UNSENT = -7  # in the device's tables


def next_token(token_ids):
    return hash(tuple(token_ids)) % 3


def make_sequence(prompt, max_tokens=1, priority=0, **fields):
    return Sequence("", list(prompt), len(prompt), max_tokens, priority=priority, **fields)


def expected_tokens(sequence):
    token_ids = sequence.token_ids[: sequence.num_prompt_tokens]
    for _ in range(sequence.max_tokens):
        token_ids.append(next_token(token_ids))
    return token_ids


@lru_cache(4096)
def last_hash(token_ids):
    return hash_blocks(b"", token_ids)[-1]


class FakeCopier:
    """A chunk is three blocks. It copies in the test's thread, when `rng` says so, and may fail."""

    def __init__(self, memories, num_host_blocks=0, rng=None):
        self.memories, self.host, self.rng, self.queued = memories, [{} for _ in memories], rng, []
        self.block_bytes, self.chunk_blocks = [1] * len(memories), [3] * len(memories)
        self.num_host_blocks, self.num_loaded = [num_host_blocks] * len(memories), 0

    def host_rows(self, group):
        return self.host[group]

    def read(self, group, blocks):
        raise NotImplementedError

    def save(self, group, blocks, rows):
        self._may_fail()
        self.host[group] |= {
            row: list(self.memories[group][block]) for block, row in zip(blocks, rows, strict=True)
        }

    def write(self, group, blocks, rows):
        self._may_fail()
        for block, row in zip(blocks, rows, strict=True):
            self.memories[group][block] = list(self.host[group][row])
        self.num_loaded += len(blocks)

    def submit(self, function, *arguments):
        """As an executor. Waiting for a result runs it."""
        future = Future()
        get = future.result
        future.result = lambda: self.run_until(future) or get()
        self.queued.append((future, function, arguments))
        return future

    def run_until(self, last):
        while not last.done():
            future, function, arguments = self.queued.pop(0)
            future.set_result(function(*arguments))

    def run_some(self):
        if self.queued and not (self.rng and self.rng.random() < 0.5):
            self.run_until((self.rng.choice(self.queued) if self.rng else self.queued[-1])[0])

    def _may_fail(self):
        if self.rng and self.rng.random() < 0.05:
            raise CopyError


def make_cache(groups, copier=None):
    copier = copier or FakeCopier([[] for _ in groups])
    with (
        patch("headrace.engine.tiers.tiers.ThreadPoolExecutor", lambda *_: copier),
        patch("headrace.engine.tiers.host.ThreadPoolExecutor", lambda *_: copier),
    ):
        return CacheManager(groups, 3600, Tiers(groups, copier, Meter(), lambda start, end: math.inf))


class FakeEngine:
    """It reads a step after the next is planned, and its device knows only what it was sent.

    Each place in its cache stands for the prefix that it was computed from, so a wrong block cannot hide.
    `pools` has each group's number of blocks.
    """

    def __init__(
        self, pools=None, budget=64, max_running=8, host_blocks=0, draft_seed=None, width=40, copy_seed=None
    ):
        self.pools, self.budget, self.width = pools or {FULL: 100}, budget, width
        size, groups = min(max_running, budget), []
        self.memories = [[[None] * BLOCK_SIZE for _ in range(count)] for count in self.pools.values()]
        self.copier = FakeCopier(
            self.memories, host_blocks, None if copy_seed is None else random.Random(copy_seed)
        )
        for retention, count in self.pools.items():
            if retention.is_recurrent:
                groups.append(RecurrentGroup(count, size))
            elif retention.window:
                groups.append(WindowGroup(count, size, retention.window, -(-budget // BLOCK_SIZE)))
            else:
                groups.append(FullGroup(count, size))
        self.cache, self.slots = make_cache(groups, self.copier), Slots(size, width * BLOCK_SIZE, 300)
        self.scheduler = Scheduler(self.slots, self.cache)
        self.tables = np.full((len(groups), size, width), UNSENT)
        self.tokens, self.prefixes, self.running_states = {}, {}, {}  # by slot
        self.drafting = None if draft_seed is None else random.Random(draft_seed)
        self.in_flight, self.num_computed, self.most_held, self.reported = None, 0, Counter(), set()

    @property
    def live(self):
        return [*self.slots.sequences.values(), *self.scheduler.waiting]

    def add(self, prompt, max_tokens=1, priority=0, **fields):
        self.scheduler.add(sequence := make_sequence(prompt, max_tokens, priority, **fields))
        return sequence

    def run(self, prompt, max_tokens=1, **fields):
        sequence = self.add(prompt, max_tokens, **fields)
        self.finish()
        assert sequence.token_ids == expected_tokens(sequence)
        return sequence

    def remove(self, sequence):
        if sequence.context and sequence.slot is not None:
            self.cache.keep(sequence.slot, sequence.context)
        self.scheduler.remove(sequence)

    def step(self):
        slots = self.slots
        for slot in self.scheduler.allocate():
            sequence = slots.sequences[slot]
            self.tokens[slot], self.prefixes[slot] = list(sequence.token_ids), [0]
            self.running_states[slot] = {}
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = slots.starts.item(slot)
        wanted = (slots.gap * (slots.starts < slots.num_to_compute)).sum()
        counts = self.scheduler.schedule_tokens(self.budget)
        assert (counts >= 0).all() and (counts <= slots.gap).all() and counts.sum() <= self.budget
        assert self.cache.windows or counts.sum() == min(self.budget, wanted)
        assert counts.any() or self.in_flight or not self.live or self.cache.tiers.is_copying, "it is stuck"
        plan = self.scheduler.advance(counts, self._count_drafts(counts))
        indices, blocks = self.cache.take_new_blocks(self.width)
        assert len(set(indices)) == len(indices)
        self.tables.put(indices, blocks)
        self.num_computed += counts.sum()
        spent = {slots.sequences[slot]: counts[slot] for slot in counts.nonzero()[0]}
        sampled = self._forward(plan)
        previous, self.in_flight = self.in_flight, (plan, sampled) if counts.any() else None
        if previous:
            self._update(*previous)
        self.cache.tiers.start_loads()
        self.copier.run_some()
        return spent

    def finish(self):
        for _ in range(10_000):
            if self.live or self.cache.tiers.is_copying:
                self.step()
        assert not self.live and self.cache.is_idle
        host = self.cache.tiers.host
        assert not host or all(pool.num_free == pool.num_blocks for pool in host.pools)

    def take_report(self):
        """The hashes that a router would now believe to be cached."""
        for block_hash, stored in self.cache.take_changes().items():
            assert stored != (block_hash in self.reported)
            self.reported ^= {block_hash}
        return self.reported

    def _count_drafts(self, counts):
        slots, num_drafts = self.slots, 0 * counts
        for slot, sequence in slots.sequences.items() if self.drafting else ():
            start = slots.starts[slot]
            if counts[slot] == slots.gap[slot] == 1 and start >= sequence.num_prompt_tokens:
                count = min(self.drafting.choice([0, 1, 4, MAX_DRAFTS]), sequence.num_to_compute - start - 1)
                num_drafts[slot] = self.scheduler.reserve_drafts(slot, count)
                assert 0 <= num_drafts[slot] <= count
        return num_drafts

    def _forward(self, plan):
        runs, sampled = [], {}
        for slot, offset, count, _, first_unwritten in plan.runs[plan.has_rows].tolist():
            ids, prefixes = self.tokens[slot], self.prefixes[slot]
            length, start, inputs, is_accepted = len(ids), len(ids) + offset, list(ids), True
            assert start + count <= plan.ends[slot]
            for row in range(plan.num_sampled[slot]):
                token_id = next_token(inputs)
                ids += [token_id] * is_accepted
                if row + 1 < plan.num_sampled[slot]:
                    inputs.append(token_id + (self.drafting.random() < 0.2))
                    is_accepted &= inputs[-1] == token_id
            del prefixes[start + 1 :]
            for token_id in inputs[len(prefixes) - 1 : start + count]:
                prefixes.append(hash((prefixes[-1], token_id)))
            sampled[slot] = ids[length:]
            runs.append((slot, start, start + count, first_unwritten, inputs))
        for number, (retention, group) in enumerate(zip(self.pools, self.cache.groups, strict=True)):
            holders = Counter(block for slot in group.tables for block in group.held(slot))
            num_held = group.pool.num_blocks - group.pool.num_free
            assert num_held == len(holders) or (num_held > len(holders) and self.cache.tiers.is_copying)
            self.most_held[retention] = max(self.most_held[retention], len(holders))
            check = self._recur if retention.is_recurrent else self._attend
            check(runs, retention.window, self.memories[number], self.tables[number], group, holders)
        return sampled

    def _attend(self, runs, window, memory, tables, group, holders):
        for slot, start, end, first_unwritten, _ in runs:
            table, held = tables[slot].tolist(), set(group.held(slot))
            for position in range(max(start, first_unwritten), end):
                block = table[position // BLOCK_SIZE]
                assert block in held and holders[block] == 1, "a shared block is read-only"
                memory[block][position % BLOCK_SIZE] = self.prefixes[slot][position + 1]
        for slot, start, end, *_ in runs:
            first = max(start + 1 - window, 0) if window else 0
            blocks = tables[slot, first // BLOCK_SIZE : -(-end // BLOCK_SIZE)].tolist()
            seen = [place for block in blocks for place in memory[block]][first % BLOCK_SIZE :]
            assert min(blocks) >= 0 and seen[: end - first] == self.prefixes[slot][first + 1 : end + 1]

    def _recur(self, runs, _, memory, tables, group, holders):
        """A snapshot is its prefix's tokens. All are written before any is read, as runs have no order."""
        for slot, start, end, _, inputs in runs:
            for edge in range(start // BLOCK_SIZE + 1, end // BLOCK_SIZE + 1):
                if (block := tables[slot, edge - 1]) != NO_SNAPSHOT:
                    assert block in group.held(slot) and holders[block] == 1
                    memory[block] = inputs[: edge * BLOCK_SIZE]
        for slot, start, end, first_unwritten, inputs in runs:
            assert start >= first_unwritten
            if start and start == first_unwritten:
                block = tables[slot, start // BLOCK_SIZE - 1]
                assert block >= 0 and memory[block] == inputs[:start]
            elif start:
                assert self.running_states[slot][start] == self.prefixes[slot][start]
            self.running_states[slot] = {at: self.prefixes[slot][at] for at in range(start + 1, end + 1)}
        for block_hash, block in group.pool._block_of.items():
            assert last_hash(tuple(memory[block])) == block_hash

    def _update(self, plan, sampled):
        slots = self.slots
        is_live = (plan.serials == slots.serial) & plan.has_rows
        for slot in is_live.nonzero()[0]:
            slots.tokens[slot, slots.num_tokens[slot] :][: len(sampled[slot])] = sampled[slot]
            slots.num_tokens[slot] += len(sampled[slot])
            slots.num_placeholders[slot] -= plan.num_sampled[slot]
        num_computed = is_live * np.where(plan.num_sampled, slots.num_tokens - 1, plan.ends)
        self.scheduler.mark_computed(num_computed)
        for slot in (is_live & (num_computed >= slots.num_to_compute)).nonzero()[0]:
            self.remove(slots.sequences[slot])
