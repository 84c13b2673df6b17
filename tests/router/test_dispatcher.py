import asyncio

import pytest

from headrace.protocol.cluster import ModelInfo, ReplicaStatus, Report, Ticket
from headrace.protocol.errors import InvalidRequestError, QueueFullError, UnavailableError
from headrace.protocol.spec import StreamOptions
from headrace.router.dispatcher import MAX_ATTEMPTS, Dispatcher
from headrace.streams.store import Store
from tests.serving import make_spec, until

pytestmark = pytest.mark.anyio


class Rig:
    """A dispatcher on real Redis, whose calls to replicas the test answers."""

    def __init__(self, keyspace):
        self.store, self.alive, self.calls = Store(keyspace), [], asyncio.Queue()
        self.dispatcher = Dispatcher(self.store, "c", self.run, capacity=1, max_queued=2, patience_s=0.3)

    async def run(self, replica_id, stream_id):
        answer = asyncio.Future()
        self.calls.put_nowait((replica_id, stream_id, answer))
        return await answer

    async def report_forever(self):
        while True:
            for name in self.alive:
                report = Report(ReplicaStatus(name, "n", 1, "cpu", "v", "d", 1, 16), ModelInfo("f", 9, 9))
                await self.store.redis.publish(self.store.keyspace.reports_channel("c"), report.to_json())
            await asyncio.sleep(0.01)

    async def start(self, *names):
        self.alive += names
        await until(lambda: len(self.dispatcher.roster.views()) == len(self.alive))

    async def submit(self, key="", count=1, **fields):
        specs = [make_spec(**fields) for _ in range(count)]
        await self.dispatcher.submit(specs, [Ticket(spec.id, 3, [], key) for spec in specs])
        return specs[0].id

    async def ending(self, stream_id):
        while not (result := await self.store.result(stream_id)).error:
            await asyncio.sleep(0.01)
        return result.error["code"]


@pytest.fixture
async def rig(keyspace):
    rig = Rig(keyspace)
    reporting = asyncio.create_task(rig.report_forever())
    yield rig
    reporting.cancel()
    await rig.dispatcher.close()


async def test_a_stream_times_out_in_the_queue(rig):
    await rig.start("a")
    options = StreamOptions(timeout_ms=50)
    running, queued = await rig.submit(options=options), await rig.submit(options=options)
    while not (result := await rig.store.result(queued)).finish_reason:
        await asyncio.sleep(0.01)
    assert (result.finish_reason, rig.dispatcher.open) == ("timeout", {running})


async def test_the_queue_is_bounded_and_in_order(rig):
    with pytest.raises(UnavailableError):
        await rig.submit()
    await rig.start("a")
    with pytest.raises(InvalidRequestError, match="holds 3"):
        await rig.submit(count=4)
    first, second, third = [await rig.submit() for _ in range(3)]
    with pytest.raises(QueueFullError):
        await rig.submit()
    rig.dispatcher.withdraw([second])
    with pytest.raises(QueueFullError):
        await rig.submit(count=2)
    fourth = await rig.submit()
    for expected in (first, third, fourth):
        _, stream_id, answer = await rig.calls.get()
        assert stream_id == expected and rig.calls.empty()
        answer.set_result(True)


async def test_a_key_that_waits_for_its_replica_blocks_nobody(rig):
    await rig.start("a", "b")
    ids = [await rig.submit(key) for key in ("alice", "alice", "")]
    calls = [await rig.calls.get(), await rig.calls.get()]
    assert [call[1] for call in calls] == [ids[0], ids[2]]
    calls[0][2].set_result(True)
    assert (await rig.calls.get())[:2] == (calls[0][0], ids[1])


async def test_attempts_are_bounded_but_misdirected_calls_do_not_count(rig):
    await rig.start("a", "b", "c", "d", "e")
    stream_id = await rig.submit()
    (await rig.calls.get())[2].set_result(False)
    for _ in range(MAX_ATTEMPTS):
        (await rig.calls.get())[2].set_exception(RuntimeError("died"))
    assert await rig.ending(stream_id) == "replica_failed"
    assert rig.calls.empty()


async def test_open_streams_fail_when_no_replica_comes_back(rig):
    await rig.start("a")
    ids = [await rig.submit(), await rig.submit()]
    rig.alive.clear()
    await rig.calls.get()  # a call that Serve holds, for want of a replica
    await asyncio.sleep(0.1)
    rig.dispatcher.roster.suspend("a", 0)
    assert [await rig.ending(stream_id) for stream_id in ids] == ["unavailable"] * 2
