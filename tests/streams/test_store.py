import asyncio
import json
from dataclasses import replace

import pytest
import redis

from headrace.protocol.errors import HeadraceError, InvalidRequestError, NotFoundError, UnavailableError
from headrace.streams.keys import OPEN_TTL_S, Keyspace
from headrace.streams.scripts import FENCED
from headrace.streams.store import PAGE_EVENTS, Store
from headrace.streams.writer import Writer
from tests.serving import make_spec
from tests.streams.writing import write

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(keyspace):
    store = Store(keyspace)
    yield store
    await store.redis.aclose()


@pytest.fixture
def writer(keyspace):
    return Writer(keyspace)


async def claimed(store):
    spec = make_spec(stop=["é\n"], context_key="a:b *")
    await store.create([spec])
    claim = await store.claim(spec.id)
    assert claim.spec == spec
    return claim


async def test_a_claim_returns_the_recovery_state_and_fences_the_old_writer(store, writer):
    old = await claimed(store)
    assert writer.append([write(old, 1, 2)]) == [2]
    assert writer.append([write(old, 3, 1)]) == [3]
    new = await store.claim(old.spec.id)
    assert (new.last_seq, new.token_ids, new.text_length) == (3, [1, 2, 3], 3)
    assert writer.append([write(old, 4, 1), write(new, 4, 2)]) == [FENCED, 5]


async def test_repeats_are_harmless_and_a_gap_is_refused_alone(store, writer):
    first, second = await claimed(store), await claimed(store)
    await store.create([first.spec])
    assert writer.append([write(first, 1, 3), write(first, 1, 3), write(first, 2, 3)]) == [3, 3, 4]
    assert writer.append([write(first, 6, 1), write(second, 1, 1)]) == [4, 1]
    assert [event["seq"] for event in (await store.read(first.spec.id, -1)).events] == [0, 1, 2, 3, 4]
    assert (await store.claim(first.spec.id)).token_ids == [1, 2, 3, 4]


async def test_a_stream_ends_once(store, writer):
    claim = await claimed(store)
    writer.append([write(claim, 1, 2)])
    await asyncio.gather(*(store.cancel(claim.spec.id) for _ in range(20)))
    await store.fail(claim.spec.id, "late", "too late")
    assert writer.append([write(claim, 3, 1, ends=True)]) == [FENCED]
    assert await store.claim(claim.spec.id) is None
    result = await store.result(claim.spec.id)
    assert (result.seq, result.finish_reason, result.error) == (3, "cancelled", None)
    assert (result.text, result.usage.completion_tokens) == ("1 2 ", 2)


async def test_a_late_call_cannot_take_a_stream_back(store):
    await store.create([spec := make_spec()])
    held = await store.claim(spec.id, "a", turn=5)
    assert await store.claim(spec.id, "b", turn=4) is None
    assert await store.claim(spec.id, "a", turn=6, held=held) is held
    assert await store.claim(spec.id, "b", turn=7)
    assert (await store.claim(spec.id, "a", turn=8, held=held)).attempt != held.attempt


async def test_a_claim_that_redis_rolled_back_is_taken_again(store, writer, keyspace):
    await store.create([spec := make_spec()])
    old, new = await store.claim(spec.id, "a", turn=1), await store.claim(spec.id, "b", turn=2)
    await store.redis.hset(keyspace.keys(spec.id)[0], mapping={"attempt": old.attempt, "turn": 1})
    assert writer.append([write(new, 1, 1), write(old, 2, 1)]) == [1, FENCED]


async def test_only_open_streams_whose_lease_ran_out_are_handed_over_and_only_once(store, keyspace):
    await store.create(specs := [make_spec() for _ in range(3)])
    lapsed, ended, _ = (spec.id for spec in specs)
    await store.claim(lapsed, "a", turn=7)
    await store.cancel(ended)
    await store.redis.zadd(keyspace.leases(), {lapsed: 0, ended: 0})
    assert [orphan[:3] for orphan in await store.lease([])] == [(lapsed, "a", 7)]
    assert await store.lease([]) == []
    assert await store.redis.zcard(keyspace.leases()) == 2


async def test_an_idempotency_key_keeps_its_first_streams(store):
    assert await store.reserve("é *", "digest", ["a"]) == await store.reserve("é *", "digest", ["b"]) == ["a"]
    with pytest.raises(InvalidRequestError, match="another request"):
        await store.reserve("é *", "other", ["c"])


async def test_a_full_redis_finishes_open_streams_and_drops_old_ones_for_new(store, writer, keyspace):
    running, finished = await claimed(store), await claimed(store)
    await store.cancel(finished.spec.id)
    await store.redis.hset(state := keyspace.keys(finished.spec.id)[0], "ballast", bytes(8 << 20))
    try:
        await store.redis.config_set("maxmemory", (await store.redis.info())["used_memory"] - (4 << 20))
        with pytest.raises(UnavailableError, match="full"):  # its readers may not be done yet
            await store.create([make_spec()])
        assert writer.append([write(running, 1, 2, ends=True)]) == [3]
        await store.redis.expire(state, 500)
        assert await store.create([make_spec()])
    finally:
        await store.redis.config_set("maxmemory", 0)
    assert [await store.exists(each.spec.id) for each in (running, finished)] == [True, False]


async def test_a_record_from_before_leases_goes_on(store, writer, keyspace):
    await store.create([spec := make_spec()])
    request = {name: value for name, value in json.loads(spec.to_json()).items() if name != "priority"}
    fields = {"request": json.dumps(request), "attempt": "5f3a"}
    await store.redis.hset(keyspace.keys(spec.id)[0], mapping=fields)
    claim = await store.claim(spec.id, "a", turn=1)
    assert claim.spec == spec and writer.append([write(claim, 1, 1)]) == [1]


async def test_ids_that_redis_rolled_back_leave_no_hole(store, writer):
    claim = await claimed(store)
    writer.append([replace(write(claim, 1, 0), first_token=5, token_ids=[7])])
    assert (await store.claim(claim.spec.id)).token_ids == []


async def test_a_result_spans_pages(store, writer):
    claim = await claimed(store)
    writer.append([write(claim, 1, 2 * PAGE_EVENTS, ends=True)])
    assert (await store.result(claim.spec.id)).token_ids == list(range(1, 2 * PAGE_EVENTS + 1))


async def test_every_key_expires_and_renewing_spares_finished_streams(store, writer, keyspace):
    running, finished = await claimed(store), await claimed(store)
    writer.append([write(running, 1, 1), write(finished, 1, 1, ends=True)])
    client = redis.Redis.from_url(keyspace.url)
    client.expire(keyspace.keys(running.spec.id)[0], 5)
    await store.lease([running.spec.id, finished.spec.id])
    assert len(client.keys(f"headrace:{keyspace.namespace}:*")) == 6
    assert all(5 < client.ttl(key) <= OPEN_TTL_S for key in keyspace.keys(running.spec.id))
    assert all(OPEN_TTL_S < client.ttl(key) <= 600 for key in keyspace.keys(finished.spec.id))


async def test_a_record_of_another_version_is_refused(store, keyspace):
    claim = await claimed(store)
    await store.redis.hset(keyspace.keys(claim.spec.id)[0], "v", 2)
    with pytest.raises(HeadraceError, match="record version 2"):
        await store.claim(claim.spec.id)


async def test_errors(store, tmp_path):
    with pytest.raises(NotFoundError):
        await store.result("0" * 32)
    with pytest.raises(UnavailableError, match="Redis failed"):
        await Store(Keyspace(f"unix://{tmp_path}/none")).create([make_spec()])
