from collections import Counter

from hypothesis import example, given
from hypothesis import strategies as st

from headrace.engine.block_pool import BlockPool
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import BLOCK_SIZE


def next_token(token_ids):
    return hash(tuple(token_ids)) % 3


def make_sequence(prompt, max_tokens=1):
    return Sequence("", list(prompt), len(prompt), max_tokens)


class FakeEngine:
    """Its cache slots hold the prefix that they were computed from, so a wrong block cannot hide."""

    def __init__(self, num_blocks=100, budget=64, max_running=8):
        self.pool, self.budget = BlockPool(num_blocks), budget
        self.scheduler = Scheduler(self.pool, min(max_running, budget))
        self.slots, self.admissions, self.num_computed = {}, Counter(), 0

    @property
    def live(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, prompt, max_tokens=1):
        sequence = make_sequence(prompt, max_tokens)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        chunks, admitted = self.scheduler.schedule(self.budget)
        self.admissions.update(admitted)
        running, spent = self.scheduler.running, sum(end - start for _, start, end in chunks)
        assert spent == min(self.budget, sum(sequence.gap for sequence in running))
        assert spent or not self.live
        assert len({chunk.sequence for chunk in chunks}) == len(chunks)
        assert len(running) <= self.scheduler.max_running
        holders = Counter(block for sequence in running for block in sequence.blocks)
        assert self.pool.num_free == self.pool.num_blocks - len(holders)
        self.num_computed += spent

        for sequence, start, end in chunks:
            assert sequence.num_computed == start < end <= len(sequence.token_ids)
            for position in range(max(start, sequence.num_shared), end):
                slot = self._slot(sequence, position)
                assert holders[slot[0]] == 1, "a shared block is read-only"
                self.slots[slot] = sequence.token_ids[: position + 1]
        for chunk in chunks:
            sequence = chunk.sequence
            for position in range(chunk.end):
                assert self.slots[self._slot(sequence, position)] == sequence.token_ids[: position + 1]
            self.scheduler.mark_computed(chunk)
            if sequence.gap == 0:
                sequence.token_ids.append(next_token(sequence.token_ids))
                if sequence.is_finished:
                    self.scheduler.remove(sequence)
        return {sequence: end - start for sequence, start, end in chunks}

    def finish(self):
        for _ in range(10_000):
            if not self.step():
                break
        assert not self.live and self.pool.num_free == self.pool.num_blocks

    @staticmethod
    def _slot(sequence, position):
        return sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE


# Runs of two tokens, at and around the block size, make shared prefixes and twins common.
runs = st.builds(lambda token, count: [token] * count, st.integers(0, 1), st.sampled_from([1, 15, 16, 17]))
prompts = st.lists(runs, min_size=1, max_size=3).map(lambda parts: [id for part in parts for id in part])
arrivals = st.tuples(prompts, st.integers(1, 29), st.integers(0, 12), st.none() | st.integers(0, 9))


@given(
    arrivals=st.lists(arrivals, min_size=3, max_size=10),
    num_blocks=st.integers(5, 12),
    budget=st.sampled_from([1, 3, 8, 16, 31, 200]),
    max_running=st.integers(1, 8),
)
def test_any_traffic_is_served_within_the_limits(arrivals, num_blocks, budget, max_running):
    engine, sequences, aborted = FakeEngine(num_blocks, budget, max_running), [], []
    for prompt, max_tokens, num_steps, victim in arrivals:
        sequences.append(engine.add(prompt, max_tokens))
        for _ in range(num_steps):
            assert not any(sequence in aborted for sequence in engine.step())
        if victim is not None and victim < len(engine.live):
            aborted.append(engine.live[victim])
            engine.scheduler.remove(aborted[-1])
    engine.finish()
    for sequence in sequences:
        if sequence not in aborted:
            assert sequence.num_generated == sequence.max_tokens
            assert engine.admissions[sequence] == 1
            assert 0 <= sequence.num_cached_tokens < sequence.num_prompt_tokens


@given(
    num_shared=st.integers(1, 5),
    tails=st.lists(st.integers(0, 20), min_size=2, max_size=8),
    budget=st.integers(8, 100),
)
@example(num_shared=2, tails=[0, 5], budget=31)  # the first prompt has one token left after a step
def test_a_prefix_that_arrives_together_is_computed_once(num_shared, tails, budget):
    engine, prefix = FakeEngine(budget=budget), [0] * (num_shared * BLOCK_SIZE)
    for i, tail in enumerate(tails):
        engine.add(prefix + [i + 1] * tail)
    engine.finish()
    # A prompt that is cached whole computes its last token again, for the logits.
    assert engine.num_computed == len(prefix) + tails[0] + sum(max(tail, 1) for tail in tails[1:])


def test_a_request_that_waits_for_a_prefix_holds_nobody_up():
    engine = FakeEngine(budget=100)
    first, twin, other = engine.add([0] * 40), engine.add([0] * 40), engine.add([1] * 5)
    assert engine.step() == {first: 40, other: 5}
    assert engine.step() == {twin: 8}


def test_a_huge_prompt_neither_blocks_others_nor_starves():
    engine = FakeEngine(budget=32)
    decoding = engine.add([0], max_tokens=50)
    engine.step()
    huge = engine.add([1] * 500)
    assert engine.step() == {decoding: 1, huge: 31}
    small = [engine.add([2 + i] * 15) for i in range(3)]
    assert engine.step() == {decoding: 1, small[0]: 15, small[1]: 8, huge: 8}


def test_the_newest_sequence_is_preempted_and_keeps_its_place():
    engine = FakeEngine(num_blocks=3)
    old, middle, new, late = (engine.add([i] * size, 20) for i, size in enumerate([16, 4, 4, 4]))
    assert engine.step() == {old: 16, middle: 4, new: 4}
    assert engine.step() == {old: 1, middle: 1}
    assert list(engine.scheduler.waiting) == [new, late] and engine.scheduler.num_preemptions == 1
    engine.finish()
    assert new.num_generated == 20 and engine.admissions[new] == 1


def test_a_large_request_is_not_overtaken_for_blocks():
    engine = FakeEngine(num_blocks=3)
    first, large, small = engine.add([0], max_tokens=2), engine.add([1] * 40), engine.add([2])
    assert [engine.step() for _ in range(4)] == [{first: 1}, {first: 1}, {large: 40}, {small: 1}]


def test_an_urgent_sequence_overtakes_a_waiting_one_only_so_often():
    scheduler, bulk = FakeEngine().scheduler, make_sequence([1])
    bulk.priority = 1
    for sequence in (bulk, *(make_sequence([2]) for _ in range(20))):
        scheduler.add(sequence)
    assert scheduler.waiting.index(bulk) == 8
