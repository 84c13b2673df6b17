"""On the cpu back end, nothing but the request decides a bit of its logits."""

import os

import pytest

from headrace.ops.cpu import native
from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.driving import (
    CPU_KERNELS,
    assert_same,
    make_engine,
    make_sequence,
    random_ids,
    run,
    was_preempted,
    with_planted_drafts,
)
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.skipif(not native.runnable_variants(), reason="the cpu back end was not built")

# 15 whole blocks. The output crosses position 256, where attention starts its third span.
PROMPT = random_ids(240)
SAMPLING = {
    "seed": 7,
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 100,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.2,
    "logprobs": 3,
}


def make_request(prompt=PROMPT, max_tokens=40):
    return make_sequence("request", prompt, max_tokens, **SAMPLING)


def others(count=31):
    """Some unrelated, and some that leave the prompt before, at and after the edge of a span."""
    shared = [0, 0, 16, 127, 128, 150, 240]
    return [
        make_sequence(f"other-{i}", PROMPT[: shared[i % 7]] + random_ids(1 + 3 * i, i + 1), 20 + i, seed=i)
        for i in range(count)
    ]


GEMMA = {"kind": "gemma2", "head_dim": 24, "sliding_window": 100, "attn_logit_softcapping": 5.0}


@pytest.fixture(scope="module", params=[{}, GEMMA], ids=["llama", "gemma2"])
def model(request, tmp_path_factory):
    """Three heads to a group and odd sizes, so that tiles straddle rows and end ragged."""
    sizes = {"hidden_size": 144, "intermediate_size": 200, "num_attention_heads": 6, "attention_bias": True}
    return save_tiny_model(tmp_path_factory.mktemp("model"), dtype="bfloat16", **sizes, **request.param)


@pytest.fixture(scope="module", params=CPU_KERNELS)
def kernels(request):
    return request.param


@pytest.fixture(scope="module")
def alone(model, kernels):
    trace = run(make_engine(model, **kernels), make_request())
    assert len(set(trace.tokens("request"))) > 20
    return trace


@pytest.mark.parametrize("place", [0, 13, 31])
def test_among_31_others(model, kernels, alone, place):
    sequences = others()
    sequences.insert(place, make_request())
    engine = make_engine(model, **kernels, threads=1 + place % 2, kv_cache_tokens=16384)
    trace = run(engine, *sequences)
    assert trace.widest_step == 32
    assert (sequences[place].num_cached_tokens > 128) == (place > 0)
    assert_same(trace, alone)


@pytest.mark.parametrize(("num_shared", "num_cached"), [(20, 16), (150, 144), (240, 239)])
def test_from_cache(model, kernels, alone, num_shared, num_cached):
    engine, sequence = make_engine(model, **kernels), make_request()
    run(engine, make_sequence("earlier", PROMPT[:num_shared] + [201] * 9, max_tokens=2))
    trace = run(engine, sequence)
    assert sequence.num_cached_tokens == trace.chunks["request"][0].start == num_cached
    assert_same(trace, alone)


@pytest.mark.parametrize("chunk_size", [1, 7, 129])
def test_with_another_chunk_size(model, kernels, alone, chunk_size):
    trace = run(make_engine(model, **kernels, max_num_batched_tokens=chunk_size), make_request())
    assert max(map(len, trace.chunks["request"])) == chunk_size
    assert_same(trace, alone)


@pytest.mark.parametrize("threads", [2, 5])
def test_with_another_thread_count(model, kernels, alone, threads):
    assert_same(run(make_engine(model, **kernels, threads=threads), make_request()), alone)


def test_with_threads_that_fall_behind(model):
    """There are more threads than cores, so some join a pass late, or miss many of its jobs."""
    single, crowded = [
        run(make_engine(model, backend="cpu", threads=threads), *others(), make_request())
        for threads in (1, min(4 * os.cpu_count(), 64))
    ]
    for name in single.logits:
        assert_same(crowded, single, name=name)


def test_after_preemption(model, kernels, alone):
    # Both prompts fit, with two blocks to spare. The older sequence then grows into the request's.
    engine = make_engine(model, **kernels, kv_cache_tokens=19 * BLOCK_SIZE)
    trace = run(engine, make_sequence("older", random_ids(20, seed=1), max_tokens=150), make_request())
    assert engine.scheduler.num_preemptions > 0 and was_preempted(trace)
    assert_same(trace, alone)


def test_resumed_on_another_engine(model, kernels, alone):
    sequence = make_request()
    sequence.token_ids += alone.tokens("request")[:19]
    assert_same(run(make_engine(model, **kernels), sequence), alone, skip=19)


def test_in_blocks_that_others_have_used(model, kernels, alone):
    engine = make_engine(model, **kernels, kv_cache_tokens=18 * BLOCK_SIZE)
    run(engine, make_sequence("earlier", random_ids(18 * BLOCK_SIZE - 1, seed=1), max_tokens=1))
    assert_same(run(engine, make_request()), alone)


def test_with_drafts(model, kernels, alone):
    engine = with_planted_drafts(make_engine(model, **kernels), PROMPT, alone.tokens("request"))
    trace = run(engine, make_request())
    assert 5 < engine.speculator.num_accepted < sum(map(len, trace.chunks["request"][1:])) - trace.num_steps
    assert_same(trace, alone)


def test_on_smollm(smollm):
    def smollm_request():
        return make_request(PROMPT[:140], max_tokens=12)

    engine = make_engine(smollm, backend="cpu", threads=2, max_model_len=256)
    alone = run(engine, smollm_request())

    cached = smollm_request()
    assert_same(run(engine, cached), alone)
    assert cached.num_cached_tokens == 128

    crowd = [
        make_sequence(f"other-{i}", PROMPT[: 128 * (i % 2)] + random_ids(3, i), 6, seed=i) for i in range(31)
    ]
    trace = run(engine, *crowd, smollm_request())
    assert trace.widest_step == 32
    assert_same(trace, alone)

    # One thread, small chunks, and 11 blocks: the request needs its tenth when the older one has two.
    engine = make_engine(smollm, backend="cpu", max_num_batched_tokens=37, kv_cache_tokens=11 * BLOCK_SIZE)
    trace = run(engine, make_sequence("older", random_ids(22, seed=1), max_tokens=14), smollm_request())
    assert engine.scheduler.num_preemptions > 0 and was_preempted(trace)
    assert_same(trace, alone)
