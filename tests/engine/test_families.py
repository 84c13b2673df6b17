"""Each family keeps the engine's guarantees, to the bit, on the cpu back end."""

import pytest
import torch

from headrace.ops.cpu import native
from headrace.ops.table import FULL
from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.driving import (
    Trace,
    assert_same,
    make_engine,
    make_sequence,
    random_ids,
    run,
    was_preempted,
    with_planted_drafts,
)
from tests.engine.moving import assert_same_from_every_tier
from tests.models.shapes import FAMILIES
from tests.tiny_models import load_with_transformers, save_tiny_model

pytestmark = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")

PROMPT = random_ids(112)  # 7 whole blocks. The output crosses the edge of attention's first span


def make_request(prompt=PROMPT):
    return make_sequence("request", prompt, 40, seed=7, logprobs=3)


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES[request.param])


@pytest.fixture(scope="module")
def alone(model):
    trace = run(make_engine(model, backend="cpu"), make_request())
    assert len(set(trace.tokens("request"))) > 20
    return trace


@torch.no_grad()
def test_its_logprobs_are_those_of_transformers(model, alone):
    ids = torch.tensor([PROMPT + alone.tokens("request")])
    logprobs = load_with_transformers(model)(ids[:, :-1]).logits[0, len(PROMPT) - 1 :].log_softmax(1)
    expected = logprobs.gather(1, ids[0, len(PROMPT) :, None])[:, 0].tolist()
    assert [each.chosen for _, each in alone.outputs["request"]] == pytest.approx(expected, abs=0.02)


def test_in_a_batch(model, alone):
    others = [
        make_sequence(str(i), PROMPT[: 16 * i] + random_ids(1 + 5 * i, i + 1), 20 + i, seed=i)
        for i in range(7)
    ]
    trace = run(make_engine(model, threads=2), *others[:3], make_request(), *others[3:])
    assert trace.widest_step == 8
    assert_same(trace, alone)


@pytest.mark.parametrize("chunk_size", [1, 23])
def test_with_chunked_prefill(model, alone, chunk_size):
    trace = run(make_engine(model, max_num_batched_tokens=chunk_size), make_request())
    assert max(map(len, trace.chunks["request"])) == chunk_size
    assert_same(trace, alone)


def test_from_the_cache(model, alone):
    engine, sequence = make_engine(model), make_request()
    run(engine, make_request())
    assert_same(run(engine, sequence), alone)
    assert sequence.num_cached_tokens >= len(PROMPT) - BLOCK_SIZE


def test_from_every_tier(model, tmp_path):
    assert_same_from_every_tier(model, tmp_path)


def test_after_preemption(model, alone):
    engine = make_engine(model)
    engine.add(make_request())
    trace = Trace(engine)
    for _ in range(25):
        trace.step()
    engine.scheduler.preempt()
    assert was_preempted(trace.finish())
    assert_same(trace, alone)


def test_when_memory_runs_out(model, alone):
    engine = make_engine(model, kv_cache_tokens=11 * BLOCK_SIZE)
    trace = run(engine, make_sequence("older", random_ids(20, seed=1), max_tokens=150), make_request())
    has_only_windows = FULL not in engine.runner.table.groups  # which need no more as they go on
    assert (engine.scheduler.num_preemptions == 0) == has_only_windows
    assert_same(trace, alone)


def test_after_a_failover(model, alone):
    """Another replica gets the prompt and the tokens so far, and nothing else."""
    sequence = make_request()
    sequence.token_ids += alone.tokens("request")[:19]
    assert_same(run(make_engine(model), sequence), alone, skip=19)


def test_with_drafts(model, alone):
    engine = with_planted_drafts(make_engine(model), PROMPT, alone.tokens("request"))
    trace = run(engine, make_request())
    assert 5 < engine.speculator.num_accepted < sum(map(len, trace.chunks["request"][1:])) - trace.num_steps
    assert_same(trace, alone)


def test_the_next_turn_hits_the_cache(model, alone):
    engine, chat = make_engine(model), PROMPT + alone.tokens("request") + random_ids(9, seed=1)
    run(engine, make_request())
    assert_same(run(engine, turn := make_request(chat)), run(make_engine(model), make_request(chat)))
    assert turn.num_cached_tokens == 9 * BLOCK_SIZE
