import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.events import to_json
from headrace.streams.keys import Keyspace
from headrace.streams.reader import Reader
from headrace.streams.store import PAGE_EVENTS, Store
from headrace.streams.subscriber import Subscriber
from headrace.streams.writer import Writer
from tests.serving import make_spec, until
from tests.streams.writing import token_event, write


class MuteKeyspace(Keyspace):
    """Its writer logs events, but publishes them where nobody listens."""

    def keys(self, stream_id):
        return Keyspace(self.url, self.namespace).keys(stream_id)

    def channel(self, stream_id):
        return "nowhere"


@asynccontextmanager
async def reading(keyspace):
    store = Store(keyspace)
    subscriber = Subscriber(store.redis)
    spec = make_spec()
    await store.create([spec])
    try:
        async with asyncio.timeout(30):
            yield Reader(store, subscriber, silence_s=0.02, patience_s=0.1), await store.claim(spec.id)
    finally:
        await subscriber.close()
        await store.redis.aclose()


async def collect(events):
    return [event async for event in events]


@given(
    actions=st.lists(st.sampled_from(["write", "burst", "lose", "repeat", "cut", "pause"]), max_size=12),
    joins_at=st.integers(0, 12),
    after=st.integers(-1, 0),
    buffer_size=st.integers(1, 5),
    end_is_lost=st.booleans(),
)
def test_a_reader_gets_each_event_once_whatever_pub_sub_does(
    redis_url, actions, joins_at, after, buffer_size, end_is_lost
):
    keyspace, client = Keyspace(redis_url), redis.Redis.from_url(redis_url)
    writer, mute = Writer(keyspace), Writer(MuteKeyspace(redis_url))

    async def scenario():
        async with reading(keyspace) as (reader, claim):
            events = collect(reader.events(claim.spec.id, after, buffer_size=buffer_size))
            task, last = None, 0
            for step, action in enumerate(actions):
                if step == joins_at:
                    task = asyncio.create_task(events)
                if action in ("write", "burst", "lose"):
                    count = 9 if action == "burst" else 1
                    (last,) = (mute if action == "lose" else writer).append([write(claim, last + 1, count)])
                elif action == "repeat" and last:
                    client.publish(keyspace.channel(claim.spec.id), to_json(token_event(last)))
                elif action == "cut":
                    client.client_kill_filter(_type="pubsub")
                await asyncio.sleep(0.004 if action == "pause" else 0)
            (last,) = (mute if end_is_lost else writer).append([write(claim, last + 1, 0, ends=True)])
            return await (task or events), last

    events, last = asyncio.run(scenario())
    assert [event["seq"] for event in events] == list(range(after + 1, last + 1))
    assert events[-1]["type"] == "end"


@pytest.mark.anyio
async def test_live_events_need_no_polling_even_after_a_reconnect(keyspace):
    client, writer = redis.Redis.from_url(keyspace.url), Writer(keyspace)
    async with reading(keyspace) as (reader, claim):
        reader._silence_s = 3600
        events = reader.events(claim.spec.id)
        assert (await anext(events))["type"] == "start"
        for seq in (1, 2, 3):
            if seq == 2:
                client.client_kill_filter(_type="pubsub")
            writer.append([write(claim, seq, 1)])
            assert (await anext(events))["seq"] == seq
        await events.aclose()
        await until(lambda: not client.pubsub_channels(f"headrace:{keyspace.namespace}:*"))


@pytest.mark.anyio
async def test_late_readers_share_a_channel_and_read_long_logs(keyspace):
    async with reading(keyspace) as (reader, claim):
        (last,) = Writer(keyspace).append([write(claim, 1, 2 * PAGE_EVENTS + 7, ends=True)])
        whole, tail, nothing = await asyncio.gather(
            *(collect(reader.events(claim.spec.id, after)) for after in (-1, last - 2, last))
        )
    assert [event["seq"] for event in whole] == list(range(last + 1))
    assert (tail, nothing) == (whole[-2:], [])


@pytest.mark.anyio
async def test_a_reader_that_redis_cuts_off_for_being_slow_misses_nothing(keyspace):
    client, writer = redis.Redis.from_url(keyspace.url), Writer(keyspace)
    async with reading(keyspace) as (reader, claim):
        events = reader.events(claim.spec.id)
        await anext(events)
        client.config_set("client-output-buffer-limit", "pubsub 1kb 0 0")
        try:
            (last,) = writer.append([write(claim, 1, 3000, ends=True)])
            assert client.pubsub_numsub(keyspace.channel(claim.spec.id))[0][1] == 0
        finally:
            client.config_set("client-output-buffer-limit", "pubsub 32mb 8mb 60")
        assert [event["seq"] for event in await collect(events)] == list(range(1, last + 1))


@pytest.mark.anyio
async def test_a_stream_that_ran_again_after_a_rollback_is_not_spliced(keyspace):
    async with reading(keyspace) as (reader, claim):
        again = replace(write(claim, 3, 1), events=[to_json(token_event(2) | {"seq": 3})])
        Writer(keyspace).append([write(claim, 1, 2), again])
        events = await collect(reader.events(claim.spec.id))
    assert [event.get("code") for event in events] == [None, None, None, "stream_lost"]


@pytest.mark.anyio
async def test_a_stream_whose_keys_vanish_ends_with_an_error(keyspace):
    async with reading(keyspace) as (reader, claim):
        events = reader.events(claim.spec.id)
        await anext(events)
        redis.Redis.from_url(keyspace.url).delete(*keyspace.keys(claim.spec.id))
        (error,) = await collect(events)
    assert (error["type"], error["seq"], error["code"]) == ("error", 1, "stream_lost")


@pytest.mark.anyio
async def test_nobody_waits_for_ever_on_a_dead_redis(tmp_path):
    store = Store(Keyspace(f"unix://{tmp_path}/none"))
    subscriber = Subscriber(store.redis)
    (error,) = await collect(Reader(store, subscriber, 0.01, 0.05).events("0" * 32, index=3))
    await subscriber.close()
    assert (error["code"], error["index"], error["resumable"]) == ("unavailable", 3, True)


@pytest.mark.anyio
@pytest.mark.parametrize("turns", range(10))
async def test_a_subscriber_closes_just_as_its_connection_fails(keyspace, turns):
    store, subscribed = Store(keyspace), asyncio.Event()
    subscriber = Subscriber(store.redis)
    with subscriber.listen(keyspace.channel("a"), lambda message: subscribed.set()):
        await subscribed.wait()
        redis.Redis.from_url(keyspace.url).client_kill_filter(_type="pubsub")
        for _ in range(turns):
            await asyncio.sleep(0)
        closed, _ = await asyncio.wait([asyncio.create_task(subscriber.close())], timeout=5)
    await store.redis.aclose()
    assert closed
