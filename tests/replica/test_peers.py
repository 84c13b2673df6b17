"""Pulls, prefill replicas and handovers, between workers of one process. The chaos run has them on Ray."""

import asyncio
from types import SimpleNamespace

import pytest

from headrace.protocol.blocks import context_of
from headrace.protocol.cluster import Route
from headrace.protocol.errors import UnavailableError
from headrace.protocol.spec import SamplingParams
from headrace.replica import handover
from headrace.replica.peers import Peers
from headrace.replica.prefill import Prefills
from tests.engine.driving import random_ids
from tests.engine.moving import hit_tokens
from tests.models.shapes import SHAPES
from tests.replica.bench import resume, run
from tests.serving import until
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.anyio

REQUEST = {"prompt_ids": random_ids(203), "max_tokens": 12, "sampling": SamplingParams(seed=5, logprobs=2)}
NUM_CACHED = 192


class Carrier:
    """`dies_at` is the number of the call from which it answers no more."""

    def __init__(self, network, address):
        self.network, self.address, self.calls, self.dies_at = network, address, [], 10**9
        network[address] = self

    def serve(self, answer):
        self.answer = answer

    async def call(self, address, *arguments):
        peer = self.network[address]
        peer.calls.append(arguments[1])
        if len(peer.calls) > peer.dies_at:
            raise UnavailableError("dead")
        return await peer.answer(*arguments)

    async def siblings(self):
        return [each for each in self.network if each != self.address]


@pytest.fixture
def start(bench, monkeypatch):
    network = {}
    monkeypatch.setattr(handover, "_QUIET_S", 0.05)

    def start(address, **settings):
        worker, engine = bench.worker(**settings)
        engine.runner.copier.chunk_blocks = [4] * len(engine.cache.groups)
        peers = Peers(engine, carrier := Carrier(network, address))
        worker.prefills = Prefills(worker, engine, peers, bench.store)
        leave = handover.Handover(worker, engine, peers, worker.prefills).leave
        return SimpleNamespace(worker=worker, engine=engine, carrier=carrier, leave=leave)

    return start


async def generate(bench, replica, *route, **fields):
    """Its tokens with their logprobs, and its cached tokens."""
    stream_id = await bench.submit(**REQUEST | fields)
    assert await run(replica.worker, stream_id, route=Route(*route))
    result = await bench.store.result(stream_id)
    return untimed(result.tokens), result.usage.cached_tokens


def untimed(tokens):
    return [{name: each[name] for name in ("id", "logprob", "top_logprobs")} for each in tokens]


async def test_a_prefix_is_pulled_from_the_peer_that_holds_it(bench, start):
    holder, puller = start("holder"), start("puller")
    expected, _ = await generate(bench, holder)
    assert await generate(bench, puller, "holder") == (expected, NUM_CACHED)
    assert hit_tokens(puller.engine) == {"peer": NUM_CACHED}
    assert (await generate(bench, puller, "holder", cache_salt="another tenant"))[1] == 0


async def test_a_peer_with_another_layout_is_not_pulled_from(bench, start):
    holder, puller = (
        start("holder", backend="reference"),
        start("puller", backend="reference", dtype="bfloat16"),
    )
    await generate(bench, holder)
    assert (await generate(bench, puller, "holder"))[1] == 0 and holder.carrier.calls == ["depth"]


@pytest.mark.parametrize("role", ["source", "prefill"])
async def test_a_peer_that_dies_at_any_call_costs_only_time(bench, start, role):
    other, replica = start("other"), start("replica")
    for dies_at in range(5):
        salt, other.carrier.calls, other.carrier.dies_at = {"cache_salt": str(dies_at)}, [], dies_at
        expected, _ = await generate(bench, other, **salt if role == "source" else {})
        tokens, num_cached = await generate(bench, replica, *Route(**{role: "other"}), **salt)
        assert tokens == expected
        assert num_cached == (min(max(dies_at - 1, 0) * 64, NUM_CACHED) if role == "source" else 0)
    await until(lambda: replica.engine.cache.is_idle)


@pytest.mark.parametrize("family", ["grouped", "gpt-oss", "qwen3-next"])
async def test_a_prefill_replica_computes_the_prompt_and_pulls_earlier_turns(bench, start, tmp_path, family):
    bench.folder = save_tiny_model(tmp_path, **SHAPES[family])
    alone, decoder, prefiller = start("alone"), start("decoder"), start("prefiller")
    expected, _ = await generate(bench, alone)
    assert await generate(bench, decoder, "", "prefiller") == (expected, 0)
    assert hit_tokens(decoder.engine) == {"prefill": NUM_CACHED}

    chat = {"prompt_ids": REQUEST["prompt_ids"] + [each["id"] for each in expected] + random_ids(100, seed=1)}
    assert await generate(bench, decoder, "", "prefiller", **chat) == await generate(bench, alone, **chat)
    assert hit_tokens(prefiller.engine)["peer"] == 16  # the block that the reply completed
    await until(lambda: prefiller.engine.cache.is_idle and not prefiller.worker.prefills.has_pins)


async def test_a_prefill_replica_whose_engine_fails_is_not_waited_for(bench, start):
    decoder, prefiller = start("decoder"), start("prefiller", allowance=0)
    generating = asyncio.create_task(generate(bench, decoder, "", "prefiller"))
    await until(lambda: prefiller.engine.sequences)
    prefiller.worker.crash(RuntimeError("lost its device"))
    assert len((await generating)[0]) == 12 and prefiller.worker.crashed.exception()


async def test_a_handover_leaves_a_contexts_later_turn_as_it_is(bench, start):
    leaving, heir = start("leaving"), start("heir")
    await generate(bench, leaving, prompt_ids=REQUEST["prompt_ids"][:100], context_key="chat")
    await generate(bench, heir, context_key="chat")
    await until(lambda: heir.engine.cache.usage() == (0, 208))
    await leaving.leave()
    assert heir.engine.cache.usage() == (0, 208)


async def test_a_cancel_reaches_the_prefill_replica(bench, start):
    decoder, prefiller = start("decoder"), start("prefiller", allowance=0)
    stream_id = await bench.submit(**REQUEST)
    running = asyncio.create_task(run(decoder.worker, stream_id, route=Route(prefill="prefiller")))
    await until(lambda: prefiller.engine.sequences)
    await bench.store.cancel(stream_id)
    await running
    await until(lambda: not prefiller.engine.sequences)


@pytest.mark.parametrize("family", ["grouped", "gpt-oss", "qwen3-next"])
async def test_a_replica_that_leaves_hands_over_its_streams_and_contexts(bench, start, tmp_path, family):
    bench.folder = save_tiny_model(tmp_path, **SHAPES[family])
    leaving, heir = start("leaving"), start("heir")
    keyed = {"prompt_ids": random_ids(100, seed=1), "context_key": "chat"}
    unkeyed = {"prompt_ids": random_ids(100, seed=2)}
    expected = [(await generate(bench, leaving, **each))[0] for each in (keyed, unkeyed)]
    whole, _ = await generate(bench, leaving, cache_salt="undisturbed")

    leaving.engine.allowance, moved = 9, await bench.submit(**REQUEST)
    first_attempt = asyncio.create_task(run(leaving.worker, moved))
    await bench.has_tokens(moved, 9)
    assert await run(heir.worker, moved, 1, Route("leaving")) and not await first_attempt
    assert untimed((await bench.store.result(moved)).tokens) == whole
    assert hit_tokens(heir.engine) == {"peer": NUM_CACHED + 16}

    resume(leaving.worker, leaving.engine)
    await leaving.leave()
    assert context_of("chat") in heir.engine.cache.contexts
    for fields, tokens in zip((keyed, unkeyed), expected, strict=True):
        again, num_cached = await generate(bench, heir, **fields)
        assert again == tokens and num_cached >= 80


async def test_replicas_that_leave_together_do_not_wait_for_each_other(bench, start):
    first, second = start("first"), start("second")
    await generate(bench, first), await generate(bench, second, cache_salt="other")
    await asyncio.gather(first.leave(), second.leave())
    assert first.carrier.calls == second.carrier.calls == ["room"]
