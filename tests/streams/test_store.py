import asyncio

import pytest
import redis

from headrace.protocol.errors import HeadraceError, NotFoundError, UnavailableError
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


async def test_a_result_spans_pages(store, writer):
    claim = await claimed(store)
    writer.append([write(claim, 1, 2 * PAGE_EVENTS, ends=True)])
    assert (await store.result(claim.spec.id)).token_ids == list(range(1, 2 * PAGE_EVENTS + 1))


async def test_every_key_expires_and_renewing_spares_finished_streams(store, writer, keyspace):
    running, finished = await claimed(store), await claimed(store)
    writer.append([write(running, 1, 1), write(finished, 1, 1, ends=True)])
    client = redis.Redis.from_url(keyspace.url)
    client.expire(keyspace.keys(running.spec.id)[0], 5)
    await store.renew([running.spec.id, finished.spec.id])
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
