"""Windows and recurrent states, in the scheduler and the cache manager alone."""

import random

import pytest

from headrace.engine.groups import window_quota
from headrace.ops.table import FULL, RECURRENT, Retention
from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks
from tests.engine.fake_engine import FakeEngine, expected_tokens

WINDOW, SAVED_ROWS = Retention(40), Retention(2)
MODELS = {
    "windowed": {FULL: 200, WINDOW: 40},
    "only windows": {WINDOW: 40},
    "hybrid": {FULL: 200, RECURRENT: 8},
    "hybrid with a head": {FULL: 200, RECURRENT: 8, SAVED_ROWS: 24},
}
every_model = pytest.mark.parametrize("pools", MODELS.values(), ids=MODELS)


def text(seed, length):
    return random.Random(seed).choices(range(3, 300), k=length)


def last_edge(length):
    return length // BLOCK_SIZE * BLOCK_SIZE


def serve_random_traffic(seed):
    """Prompts continue, repeat or leave earlier sequences, at and around the edges of blocks."""
    rng, width = random.Random(seed), 12
    windows = [Retention(window) for window in rng.sample([2, 15, 16, 17, 33, 70], 2)]
    sizes = {window: window_quota(window.window) + rng.choice([0, 1, 5, 30]) for window in windows}
    sizes |= {FULL: width + rng.choice([0, 4, 40]), RECURRENT: rng.choice([0, 1, 2, 4, 12])}
    pools = {group: sizes[group] for group in rng.sample(list(sizes), rng.randint(1, 3))}
    budget, host_blocks = rng.choice([1, 8, 16, 31, 200]), rng.choice([0, 0, 0, 2, 9, 100])
    engine = FakeEngine(pools, budget, rng.randint(1, 8), host_blocks, rng.choice([None, seed]), width, seed)
    sequences, aborted = [], []
    for _ in range(rng.randint(3, 10)):
        earlier = expected_tokens(rng.choice(sequences)) if sequences else []
        prompt = earlier[: rng.choice([0, 16, 33, 64, 200])]
        prompt += [rng.randint(0, 1)] * rng.choice([not prompt, 1, 15, 16, 17, 90])
        context = rng.choice(["", "", "alice", "bob"])
        sequences.append(engine.add(prompt[:150], rng.randint(1, 42), rng.randint(-1, 1), context=context))
        for _ in range(rng.choice([0, 0, 1, 2, 12, 40])):
            assert not any(sequence in aborted for sequence in engine.step())
        if engine.live and rng.random() < 0.15:
            aborted.append(rng.choice(engine.live))
            engine.remove(aborted[-1])
        if engine.slots.sequences and rng.random() < 0.15:
            engine.scheduler.preempt()
        engine.take_report()
    engine.finish()
    for sequence in sequences:
        assert sequence in aborted or sequence.token_ids == expected_tokens(sequence)
    return engine, sequences


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1000), marks=pytest.mark.slow)])
def test_any_traffic_sees_the_right_state_and_is_reported_truthfully(seeds):
    for seed in seeds:
        engine, sequences = serve_random_traffic(seed)
        reported = engine.take_report()
        assert reported == set(engine.cache.take_changes(is_whole=True)), seed
        if list(engine.pools) == [FULL]:
            continue
        leading_to_a_block = set()
        for hashes in (sequence.block_hashes() for sequence in sequences):
            depth = sum(block_hash in reported for block_hash in hashes)
            assert reported.issuperset(hashes[:depth]), seed
            for index, block_hash in enumerate(hashes):
                if all(block_hash in group.pool for group in engine.cache._partial):
                    leading_to_a_block.update(hashes[: index + 1])
        assert reported <= leading_to_a_block, seed
        assert not (engine.cache.recurrent and engine.cache.recurrent._replaceable), seed


def test_a_long_prompt_holds_a_window_and_the_chunks_under_way():
    engine = FakeEngine({Retention(1024): 2000}, budget=512, width=6400)
    engine.run(text(0, 100_000), max_tokens=3)
    assert engine.most_held[Retention(1024)] == (1024 + 2 * 512) // BLOCK_SIZE


def test_long_prompts_share_a_small_window_pool_without_preemption():
    engine = FakeEngine({WINDOW: 24}, budget=128)
    for seed in range(8):
        engine.add(text(seed, 500), max_tokens=40)
    engine.finish()
    assert engine.scheduler.num_preemptions == 0 and engine.num_computed == 8 * 539


@every_model
@pytest.mark.parametrize("length", range(96, 112, 3))
def test_the_next_turn_resumes_at_the_end_of_the_reply(pools, length):
    engine = FakeEngine(pools, draft_seed=length)
    first = engine.run(text(0, length), max_tokens=200)
    assert engine.run(first.token_ids + text(1, 20)).num_cached_tokens == last_edge(length + 199)


@every_model
@pytest.mark.parametrize("length", range(96, 112, 3))
def test_a_turn_that_drops_the_reasoning_resumes_near_the_end_of_the_last_prompt(pools, length):
    """Though the reply was far longer than the pools of windows and snapshots."""
    engine, prompt = FakeEngine(pools, width=80), text(0, length)
    engine.run(prompt, max_tokens=900)
    assert engine.run(prompt[:-4] + text(1, 40)).num_cached_tokens >= last_edge(length - 8)


@every_model
def test_a_long_prompt_does_not_evict_what_other_chats_resume_from(pools):
    engine = FakeEngine(pools, width=160)
    chat = engine.run(text(0, 100), max_tokens=30)
    engine.run(text(1, 2500))
    assert engine.run(chat.token_ids + text(2, 20)).num_cached_tokens == 128


@every_model
def test_a_kept_context_outlasts_other_traffic(pools):
    engine = FakeEngine(pools)
    kept, other = engine.run(text(0, 100), 30, context="alice"), engine.run(text(1, 100), 30)
    for seed in range(2, 32):
        engine.run(text(seed, 100), max_tokens=30)
    assert engine.run(other.token_ids + text(40, 20)).num_cached_tokens == 0
    assert engine.run(kept.token_ids + text(40, 20)).num_cached_tokens == 128
    assert engine.run(kept.token_ids[:96] + text(41, 20)).num_cached_tokens >= 80


@every_model
def test_a_shared_prefix_is_a_place_to_resume_once_it_has_been_seen_twice(pools):
    engine = FakeEngine(pools, width=80)
    hits = [engine.run(text(0, 100) + text(seed, 700)).num_cached_tokens for seed in range(1, 5)]
    assert hits == [0, 0, 96, 96]


@every_model
def test_another_question_about_a_long_document_hits_at_once(pools):
    engine, document = FakeEngine(pools | {FULL: 700}, budget=256, width=330), text(0, 5000)
    engine.run(document + text(1, 200))
    assert engine.run(document + text(2, 200)).num_cached_tokens > 4000


@every_model
@pytest.mark.parametrize("budget", [16, 50, 400])
def test_a_prefix_that_arrives_together_is_computed_once(pools, budget):
    engine = FakeEngine(pools, budget)
    sequences = [engine.add(text(0, 160) + text(seed, 70)) for seed in range(1, 5)]
    engine.finish()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 160, 160, 160]


@every_model
@pytest.mark.parametrize("length", [160, 161, 170])
@pytest.mark.parametrize("delay", [0, 1])
def test_choices_share_their_prompt(pools, length, delay):
    engine = FakeEngine(pools, budget=200)
    engine.add(text(0, length), max_tokens=40)
    for _ in range(delay):
        engine.step()
    others = [engine.add(text(0, length), max_tokens=40) for _ in range(5)]
    engine.finish()
    assert min(sequence.num_cached_tokens for sequence in others) >= last_edge(length - 8)


def test_nobody_waits_for_a_prefix_that_can_have_no_snapshot():
    engine = FakeEngine({FULL: 100, RECURRENT: 0}, budget=200)
    first, second = engine.add(text(0, 80)), engine.add(text(0, 80))
    assert engine.step() == {first: 80, second: 80}


@every_model
@pytest.mark.parametrize("num_steps", [4, 100])  # within the prompt, and within the reply
def test_preemption_loses_only_the_step_in_flight_and_part_of_a_block(pools, num_steps):
    engine = FakeEngine(pools)
    sequence = engine.add(text(0, 400), max_tokens=150)
    for _ in range(num_steps):
        in_flight = engine.step()[sequence]
    engine.scheduler.preempt()
    engine.finish()
    assert engine.num_computed < 549 + in_flight + BLOCK_SIZE


@pytest.mark.parametrize("pools", [{WINDOW: 60}, {RECURRENT: 8}], ids=["windowed", "hybrid"])
def test_a_long_prompt_whose_tail_is_evicted_after_preemption_resumes_near_it(pools):
    engine = FakeEngine({FULL: 305} | pools, budget=256, width=305)
    engine.add(text(0, 10), max_tokens=200)
    engine.add(text(1, 4800), max_tokens=70)
    engine.finish()
    assert engine.scheduler.num_preemptions == 1 and engine.num_computed < 209 + 4869 + 1100


def test_decoding_holds_a_snapshot_only_while_it_is_written_and_leaves_two():
    engine = FakeEngine({FULL: 100, RECURRENT: 40})
    engine.run(text(0, 40), max_tokens=500)
    assert engine.most_held[RECURRENT] == 1 and len(engine.cache.recurrent.pool.hashes()) == 2


def test_a_hit_is_the_longest_that_every_group_can_serve():
    engine, token_ids = FakeEngine({FULL: 20, Retention(32): 20, RECURRENT: 20}), text(0, 200)
    hashes = hash_blocks(b"", token_ids)
    # The window can resume at the edges 1 to 3 and 8, and the states at 2, 6 and 9.
    for group, indices in zip(engine.cache.groups, [range(12), [0, 1, 2, 6, 7], [1, 5, 8]], strict=True):
        for index in indices:
            group.pool.publish(group.pool.allocate(), hashes[index])
    assert engine.cache.match(hashes, 12) == (2, 12)


@every_model
def test_the_router_hears_of_a_prefix_until_the_last_place_to_resume_in_it_is_gone(pools):
    engine = FakeEngine(pools)
    hashes = engine.run(text(0, 100), max_tokens=30).block_hashes()
    assert engine.take_report() == set(hashes)
    pool = engine.cache.groups[-1].pool
    pool.release([pool.allocate() for _ in range(pool.num_blocks)])
    assert engine.take_report() == set()
