import asyncio
import json

import pytest

from headrace.protocol.blocks import context_of
from headrace.protocol.cluster import Order, make_tickets
from headrace.router.roster import Roster
from headrace.streams.writer import Writer
from tests.router.rig import report
from tests.serving import make_spec, until
from tests.streams.writing import write

pytestmark = pytest.mark.anyio


async def test_a_new_router_watches_what_runs_and_queues_what_waited(rig):
    await rig.start("a", "b")
    ids = [await rig.submit() for _ in range(3)]
    old = {call.stream_id: call for call in (await rig.call(), await rig.call())}
    for call in old.values():
        await rig.store.claim(call.stream_id, call.replica, call.turn)
    await rig.start()
    await asyncio.sleep(0.1)
    assert rig.calls.empty()  # the leases still hold, and their router may be alive
    await rig.lapse(*ids)
    for call in (await rig.call(), await rig.call()):
        assert call.replica == old[call.stream_id].replica and call.turn > old[call.stream_id].turn
    rig.end(call)
    assert (await rig.call()).stream_id == ids[2]


async def test_streams_from_before_leases_are_adopted_oldest_first(rig):
    await rig.store.create(specs := [make_spec(created=number) for number in range(6)])
    await rig.store.redis.delete(rig.store.keyspace.leases())
    await rig.start("a")
    for spec in specs:
        call = await rig.call()
        assert call.stream_id == spec.id
        rig.end(call)


async def test_a_submission_that_is_repeated_to_a_new_router_starts_nothing_twice(rig):
    await rig.store.create(specs := [make_spec(), make_spec()])
    await rig.store.cancel(specs[0].id)
    await rig.lapse(specs[1].id)
    await rig.start("a", capacity=4)
    await rig.call()
    rig.dispatcher.submit(make_tickets(specs))
    assert (await rig.call()).stream_id == specs[0].id  # which its replica will find ended
    await asyncio.sleep(0.05)
    assert rig.calls.empty()


async def test_a_lost_report_is_made_up_for(rig):
    await rig.start("a", "b", capacity=2)
    await rig.submit()
    call, orders = await rig.call(), rig.store.keyspace.orders
    await until(lambda: rig.dispatcher.links.is_acknowledged(rig.dispatcher.open[call.stream_id]))
    rig.numbers[call.replica] += 1
    assert Order.from_json((await rig.store.redis.blpop([orders(call.replica)], 30))[1]) == Order("report")
    rig.held.clear()
    await rig.publish(report(call.replica, 2, contexts=[context_of("alice")]).to_json())
    assert await rig.call() == call  # so that the replica says whether it has ended
    await rig.submit(context_key="alice")
    assert (await rig.call()).replica == call.replica


async def test_reports_are_read_despite_unknown_fields_and_unreadable_ones_are_skipped(rig):
    await rig.start("b")
    fields = json.loads(report("a").to_json())
    newer = {
        **fields,
        "new": 1,
        "status": fields["status"] | {"new": 1},
        "model": fields["model"] | {"new": 1},
    }
    wrong = [
        [],
        {},
        fields | {"v": 3},
        fields | {"status": 1},
        fields | {"stored": ["x"]},
        fields | {"ended": 1},
        fields | {"status": fields["status"] | {"max_num_seqs": "8"}},
    ]
    for message in (b"\xff", *map(json.dumps, wrong), json.dumps(newer | {"number": 7})):
        await rig.publish(message)
    members = rig.dispatcher.roster.members
    await until(lambda: "a" in members and members["a"].next_report == 8)
    assert rig.dispatcher.tally["unreadable"] == 8


async def test_a_record_that_cannot_be_read_stops_no_other_from_being_adopted(rig):
    specs = [make_spec(created=number) for number in range(3)]
    for spec in specs:
        await rig.store.create([spec])
    states = [rig.store.keyspace.keys(spec.id)[0] for spec in specs]
    await rig.store.redis.hset(states[0], "request", "{")
    await rig.store.redis.hset(states[1], "request", json.dumps(json.loads(specs[1].to_json()) | {"new": 1}))
    await rig.lapse(*(spec.id for spec in specs))
    await rig.start("a", capacity=4)
    assert [(await rig.call()).stream_id for _ in range(2)] == [specs[1].id, specs[2].id]
    assert await rig.ending(specs[0].id) == "stream_lost"


async def test_a_stream_that_ends_gives_up_its_lease(rig):
    await rig.start("a")
    stream_id, leases = await rig.submit(), rig.store.keyspace.leases()
    call = await rig.call()
    await rig.store.cancel(stream_id)
    rig.end(call)
    async with asyncio.timeout(30):
        while await rig.store.redis.zscore(leases, stream_id) is not None:
            await asyncio.sleep(0.01)
    assert not rig.dispatcher.open


async def test_a_standby_adopts_nothing_until_the_leader_is_silent(rig, monkeypatch):
    monkeypatch.setattr("headrace.router.supervisor.LEAD_MS", 500)
    await rig.start("a")
    await asyncio.sleep(0.05)
    standby, supervisor = rig.router("standby")
    await until(lambda: supervisor.leader == "router" and standby.roster.ready())
    stream_id = await rig.submit()
    first = await rig.call()
    await rig.stop()
    await rig.lapse(stream_id)
    rig.dispatcher = standby
    second = await rig.call()
    assert (second.stream_id, supervisor.leader) == (stream_id, "standby") and second.turn > first.turn


async def test_a_stream_whose_weights_are_gone_fails(rig):
    await rig.store.create([spec := make_spec(fingerprint="gone")])
    await rig.lapse(spec.id)
    await rig.start("a", patience_s=0.3)
    assert await rig.ending(spec.id) == "model_changed" and rig.calls.empty()


@pytest.mark.parametrize("fault", ["hangs", "leaves"])
async def test_streams_move_off_a_replica_that(rig, fault, monkeypatch):
    monkeypatch.setattr("headrace.router.roster._DRAIN_S", 0.1)
    await rig.start("a", "b", timeout_s=0.5)
    await rig.submit()
    first = await rig.call()
    (rig.alive.remove if fault == "hangs" else rig.leaving.add)(first.replica)
    second = await rig.call()
    assert second.replica != first.replica and second.turn > first.turn
    assert rig.watches[first.replica].cancelled()


async def test_a_retried_stream_that_makes_progress_loses_its_poison_score(rig):
    await rig.start("a")
    stream_id = await rig.submit()
    for _ in range(3):
        rig.kill((await rig.call()).replica)
    await rig.call()
    entry, view = rig.dispatcher.open[stream_id], rig.dispatcher.roster.members["a"].view
    await until(lambda: entry.tokens_at_start is not None)
    Writer(rig.store.keyspace).append([write(await rig.store.claim(stream_id), 1, 16)])
    await until(lambda: entry.failures == view.poison_score == 0)


async def test_open_streams_fail_when_no_replica_comes_back(rig):
    await rig.start("a", timeout_s=0.5, patience_s=0.5)
    ids = [await rig.submit(), await rig.submit()]
    rig.alive.clear()
    assert [await rig.ending(stream_id) for stream_id in ids] == ["unavailable"] * 2


async def test_the_model_is_known_as_soon_as_a_replica_takes_streams():
    serving = set()
    roster = Roster(10, serving.__contains__)
    roster.update(report("a"))
    assert not roster.models()
    serving.add("a")
    assert roster.models()[""].fingerprint == "f"


async def test_a_router_lets_go_of_a_stream_that_another_has_adopted(rig):
    await rig.start("a")
    await rig.submit()
    call = await rig.call()
    rig.end(call._replace(turn=call.turn + 1))
    await until(lambda: not rig.dispatcher.open)


async def test_streams_under_an_older_fingerprint_share_the_queue(rig):
    await rig.store.create([early := make_spec(fingerprint="old f")])
    await rig.lapse(early.id)
    await rig.start()
    await until(lambda: rig.dispatcher.open)
    await rig.join("a")
    call = await rig.call()
    ids = [await rig.submit(fingerprint=name) for name in ("old f", "f")]
    assert call.stream_id == early.id
    for expected in ids:
        rig.end(call)
        call = await rig.call()
        assert call.stream_id == expected
