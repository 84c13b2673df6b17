from hypothesis import example, given
from hypothesis import strategies as st

from headrace.ops.table import FULL
from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.fake_engine import FakeEngine, make_sequence


def test_an_evicted_prefix_comes_back_from_the_tier_below():
    engine = FakeEngine({FULL: 3}, host_blocks=9)
    for token_id in (0, 1):
        engine.add([token_id] * 40)
        engine.finish()
    again = engine.add([0] * 40)
    assert [engine.step(), engine.step()] == [{}, {again: 8}] and engine.copier.num_loaded == 2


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
    assert [engine.step(), engine.step()] == [{}, {twin: 8}]


def test_a_huge_prompt_neither_blocks_others_nor_starves():
    engine = FakeEngine(budget=32)
    decoding = engine.add([0], max_tokens=50)
    engine.step()
    huge = engine.add([1] * 500)
    assert engine.step() == {decoding: 1, huge: 31}
    small = [engine.add([2 + i] * 15) for i in range(3)]
    assert engine.step() == {decoding: 1, small[0]: 15, small[1]: 8, huge: 8}


def test_the_newest_sequence_is_preempted_and_keeps_its_place():
    engine = FakeEngine({FULL: 3})
    old, middle, new, late = (engine.add([i] * size, 20) for i, size in enumerate([15, 4, 4, 4]))
    assert engine.step() == {old: 15, middle: 4, new: 4}
    assert engine.step() == {old: 1, middle: 1, new: 1}
    assert engine.step() == {old: 1, middle: 1}
    assert list(engine.scheduler.waiting) == [new, late] and engine.scheduler.num_preemptions == 1
    engine.finish()
    assert len(new.token_ids) == 24


def test_the_least_urgent_is_preempted_and_waits_behind_the_more_urgent():
    engine = FakeEngine({FULL: 3})
    bulk = engine.add([0] * 4, 20, priority=1)
    engine.step()
    growing, newest, waiting = (engine.add([1 + i] * size, 20) for i, size in enumerate([15, 4, 4]))
    assert engine.step() == {bulk: 1, growing: 15, newest: 4}
    assert engine.step() == {bulk: 1, growing: 1, newest: 1}
    assert engine.step() == {growing: 1, newest: 1}
    assert list(engine.scheduler.waiting) == [waiting, bulk]
    engine.finish()


def test_a_request_that_waits_for_blocks_is_not_looked_up_in_each_step(monkeypatch):
    engine, lookups = FakeEngine({FULL: 4}), []
    engine.add([0], max_tokens=12)
    engine.add([1] * 60)
    engine.step()
    monkeypatch.setattr(engine.cache, "match", lambda *arguments: lookups.append(arguments))
    assert all(engine.step() for _ in range(10)) and not lookups


def test_a_large_request_is_not_overtaken_for_blocks():
    engine = FakeEngine({FULL: 3})
    first, large, small = engine.add([0], max_tokens=2), engine.add([1] * 40), engine.add([2])
    assert list(filter(None, (engine.step() for _ in range(6)))) == [
        {first: 1},
        {first: 1},
        {large: 40},
        {small: 1},
    ]


def test_an_urgent_sequence_overtakes_a_waiting_one_only_so_often():
    scheduler, bulk = FakeEngine().scheduler, make_sequence([1])
    bulk.priority = 1
    for sequence in (bulk, *(make_sequence([2]) for _ in range(20))):
        scheduler.add(sequence)
    assert scheduler.waiting.index(bulk) == 8


def test_a_sequence_that_is_preempted_for_its_next_token_waits_until_there_is_room_for_it():
    engine = FakeEngine({FULL: 32}, budget=12)
    engine.add([0] * (30 * BLOCK_SIZE - 8), max_tokens=4)
    engine.add([1] * 30, max_tokens=20)
    engine.finish()
    assert engine.scheduler.num_preemptions == 1
