"""A batch outlives its runner, on each kind of Redis."""

import json

import pytest
import redis

from headrace.api.batches import runner
from headrace.storage.ledger import FencedError
from headrace.storage.records import Progress
from headrace.streams.fitness import COMMANDS
from headrace.streams.keys import Keyspace
from tests.api.batches.rig import SLOTS, line
from tests.serving import until
from tests.streams.conftest import redis_cluster, sentinel  # noqa: F401

pytestmark = pytest.mark.anyio
ROWS = [*(line(i) for i in range(20)), *(line(i, f"wait {i}") for i in range(20, 30))]


@pytest.fixture
def keyspace(request, keyspace, redis_url):
    """A single Redis allows only the commands that streams need."""
    if topology := getattr(request, "param", None):
        return Keyspace(request.getfixturevalue(topology).url, keyspace.namespace)
    with redis.Redis.from_url(redis_url) as admin:
        rules = [f"~headrace-control:{keyspace.namespace}:*", *(f"+{name}" for name in COMMANDS)]
        admin.execute_command("ACL", "SETUSER", keyspace.namespace, "on", ">secret", *rules)
    return Keyspace(redis_url.replace("://", f"://{keyspace.namespace}:secret@"), keyspace.namespace)


async def half_done(rig):
    await rig.start()
    batch = await rig.submit(ROWS)
    await rig.watch(batch, lambda now: now.request_counts.completed == 20)
    await until(lambda: rig.waiting[""] == SLOTS)
    await rig.ada.files.delete(batch.input_file_id)
    return batch


async def check_whole(rig, batch):
    batch = await rig.ended(batch)
    assert (batch.status, batch.request_counts.completed, batch.usage.output_tokens) == ("completed", 30, 60)
    assert sorted(await rig.read(batch.output_file_id)) == list(range(30))
    assert sum(each.prompt.startswith("prompt") for each in rig.requests) == 20  # none that was stored again


@pytest.mark.parametrize(
    "keyspace",
    [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("sentinel", "redis_cluster"))],
    indirect=True,
)
async def test_a_runner_that_hangs_loses_its_batch_and_writes_no_more(rig, monkeypatch):
    monkeypatch.setattr(runner, "LEASE_S", 0.3)
    batch = await half_done(rig)
    (stale,) = rig.runner._running.values()
    rig.runner._leasing.cancel()
    rig.add_runner()
    await until(lambda: rig.waiting[""] == 2 * SLOTS)
    rig.open.set()
    await check_whole(rig, batch)
    assert stale.task.done() and not stale.task.exception()


async def test_a_runner_that_drains_hands_over_at_once(rig, monkeypatch):
    monkeypatch.setattr(runner, "LEASE_S", 1000)
    batch = await half_done(rig)
    rig.add_runner()
    await rig.runner.hand_over()
    rig.open.set()
    await check_whole(rig, batch)


async def test_a_write_may_be_repeated_but_not_follow_one_that_was_lost(rig):
    await rig.start(runs=False)
    batch = await rig.submit([line("a")])
    (lease,) = await rig.runner.batches.take({}, 1, 1000)
    journal, repeating = [await rig.runner.batches.open(lease) for _ in range(2)]
    for each in (journal, repeating):
        await each.commit(Progress(), [0], b'{"custom_id": "a"}\n')
    key = f"{rig.keyspace.storage()}:{batch.id}"
    assert await rig.redis.xlen(f"{key}:output") == 1
    await rig.redis.hset(key, "seq", 0)  # as after a failover
    with pytest.raises(FencedError):
        await journal.commit(Progress(), [1], b"\n")
    with pytest.raises(FencedError):
        await journal.finish("completed", [])


async def test_unknown_fields_are_skipped_and_a_later_version_is_left_alone(rig):
    await rig.start(runs=False)
    later, richer = await rig.submit([line("a")]), await rig.submit([line("b")])
    await rig.redis.hset(f"{rig.keyspace.storage()}:{later.id}", "v", 2)
    record = json.loads(await rig.redis.hget(key := f"{rig.keyspace.storage()}:{richer.id}", "record"))
    await rig.redis.hset(key, "record", json.dumps(record | {"colour": "red"}))
    rig.runner.start()
    assert (await rig.ended(richer)).status == "completed" and len(rig.requests) == 1
    assert (await rig.http.get(f"/batches/{later.id}")).json()["error"]["code"] == "newer_record"
    assert [each.id async for each in rig.ada.batches.list()] == [richer.id]
