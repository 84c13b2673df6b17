import asyncio
import math

import pytest

from headrace.protocol.cluster import Ticket
from headrace.protocol.errors import InvalidRequestError, QueueFullError, UnavailableError
from headrace.protocol.spec import StreamOptions
from headrace.router.dispatcher import MAX_ATTEMPTS
from headrace.router.fairness import choose_preemptions
from headrace.router.waiting import Entry
from tests.serving import make_spec, until

pytestmark = pytest.mark.anyio


async def test_a_stream_times_out_in_the_queue(rig):
    await rig.start("a")
    options = StreamOptions(timeout_ms=50)
    running, queued = await rig.submit(options=options), await rig.submit(options=options)
    assert (await rig.ending(queued), set(rig.dispatcher.open)) == ("timeout", {running})


async def test_the_queue_is_bounded_and_in_order(rig):
    await rig.start()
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
        call = await rig.call()
        assert call.stream_id == expected and rig.calls.empty()
        rig.end(call)


async def test_neither_bulk_nor_interactive_streams_starve_or_crowd_out_the_other(rig):
    await rig.start("a", max_queued=19)
    bulk = {await rig.submit(priority=1) for _ in range(20)}
    with pytest.raises(QueueFullError):
        await rig.submit(priority=1)
    await rig.submit(count=20)
    served = []
    for _ in range(17):
        served.append((call := await rig.call()).stream_id in bulk)
        rig.end(call)
    assert sum(served[1:]) == 4


async def test_tenants_take_turns_and_none_fills_anothers_queue(rig):
    await rig.start("a", max_queued=19)
    await rig.submit(count=20, tenant="greedy", priority=-5)
    with pytest.raises(QueueFullError):
        await rig.submit(tenant="greedy")
    modest = {await rig.submit(tenant="modest") for _ in range(3)}
    served = []
    for _ in range(8):
        served.append((call := await rig.call()).stream_id in modest)
        rig.end(call)
    assert served[1:7] in ([True, False] * 3, [False, True] * 3)


async def test_a_key_that_waits_for_its_replica_blocks_nobody(rig):
    await rig.start("a", "b")
    ids = [await rig.submit(context_key=key, prompt_ids=[1] * 8000) for key in ("alice", "alice", "")]
    calls = [await rig.call(), await rig.call()]
    assert [call.stream_id for call in calls] == [ids[0], ids[2]]
    rig.end(calls[0])
    assert (await rig.call())[:2] == (calls[0].replica, ids[1])


async def test_attempts_are_bounded_but_declined_watches_do_not_count(rig):
    await rig.start("a", "b")
    stream_id = await rig.submit()
    rig.watches[(await rig.call()).replica].set_result(False)
    for _ in range(MAX_ATTEMPTS):
        rig.kill((await rig.call()).replica)
    assert await rig.ending(stream_id) == "replica_failed"
    assert rig.calls.empty()


@pytest.mark.parametrize(("place", "n"), [(0, 1), (5, 1), (11, 1), (5, 60)])
async def test_a_request_that_kills_its_replica_fails_alone_and_soon(rig, place, n):
    await rig.start("a", capacity=16, max_queued=100)
    mates = {await rig.submit() for _ in range(place)}
    poison = await rig.submit(count=n)
    mates |= {await rig.submit() for _ in range(11 - place)}
    deaths = 0
    while rig.dispatcher.open:
        await asyncio.sleep(0.05)
        batch = [rig.calls.get_nowait() for _ in range(rig.calls.qsize())]
        deaths += (dies := any(call.stream_id not in mates for call in batch))
        for call in batch[:1] if dies else batch:
            rig.kill("a") if dies else rig.end(call)
    assert await rig.ending(poison) == "replica_failed" and deaths <= MAX_ATTEMPTS + 1
    assert not any([(await rig.store.result(each)).error for each in mates])


async def test_a_request_for_a_model_that_is_gone_is_refused(rig):
    await rig.start("a")
    with pytest.raises(UnavailableError, match="changed"):
        await rig.submit(fingerprint="old")


async def test_a_stream_goes_only_to_a_replica_with_its_weights(rig):
    rig.fingerprints["b"] = "g"
    await rig.start("a", "b", capacity=4)
    for fingerprint, replica in (("g", "b"), ("f", "a"), ("g", "b"), ("old g", "b"), ("old f", "a")):
        await rig.submit(fingerprint=fingerprint)
        assert (await rig.call()).replica == replica


async def test_long_streams_give_up_slots_until_the_tenants_have_equal_shares(rig):
    await rig.start("a", capacity=6, max_queued=20)
    for _ in range(8):
        await rig.submit(tenant="greedy")
    greedy = [await rig.call() for _ in range(6)]
    modest = [await rig.submit(tenant="modest") for _ in range(5)]
    calls = [await rig.call() for _ in range(3)]
    assert [call.stream_id for call in calls] == modest[:3]
    await asyncio.sleep(0.2)
    assert rig.calls.empty() and set(rig.paused) == {call.stream_id for call in greedy[3:]}
    rig.end(calls[0])
    assert (await rig.call()).stream_id == modest[3]
    rig.end(greedy[0])
    assert (await rig.call()).stream_id == greedy[3].stream_id


async def test_one_watch_serves_all_of_a_replicas_streams_and_is_renewed_only_while_it_has_any(rig):
    await rig.start("a", capacity=4)
    await rig.submit(count=3)
    calls, first = [await rig.call() for _ in range(3)], rig.watches["a"]
    first.set_result(True)
    await until(lambda: rig.watches["a"] is not first)
    for call in calls:
        rig.end(call)
    await until(lambda: not rig.dispatcher.open)
    rig.watches["a"].set_result(True)
    await asyncio.sleep(0.05)
    assert rig.watches["a"].done() and rig.calls.empty()


async def test_an_assignment_that_is_lost_is_sent_again(rig, monkeypatch):
    monkeypatch.setattr("headrace.router.links._RESEND_S", 0.05)
    await rig.start("a")
    rig.deaf.add("a")
    stream_id = await rig.submit()
    await asyncio.sleep(0.1)
    rig.deaf.clear()
    assert (await rig.call()).stream_id == stream_id


async def test_the_end_of_an_earlier_turn_frees_no_place(rig):
    await rig.start("a")
    stream_id = await rig.submit()
    rig.kill((first := await rig.call()).replica)
    second = await rig.call()
    rig.end(first)
    await asyncio.sleep(0.05)
    assert stream_id in rig.dispatcher.open
    rig.end(second)
    await until(lambda: not rig.dispatcher.open)


async def test_a_tenant_whose_streams_find_no_place_blocks_no_other(rig, monkeypatch):
    monkeypatch.setattr("headrace.router.waiting._MAX_MISSES", 2)
    await rig.start("a", capacity=8)
    await rig.submit(tenant="other")
    await rig.call()
    policy = rig.dispatcher.roster.policies["f"]
    choose = policy.choose
    policy.choose = lambda ticket, waited_s: None if ticket.tenant == "stuck" else choose(ticket, waited_s)
    for _ in range(3):
        await rig.submit(tenant="stuck")
    assert await rig.submit(tenant="other") == (await rig.call()).stream_id


async def test_a_stream_takes_the_place_that_was_freed_for_it_though_its_context_is_elsewhere(rig):
    await rig.start("a", "b", capacity=3)
    sticky = {"tenant": "modest", "context_key": "key", "prompt_ids": [1] * 8000}
    await rig.submit(**sticky)
    home = (await rig.call()).replica
    for _ in range(6):
        await rig.submit(tenant="greedy")
    rig.end(next(call for call in [await rig.call() for _ in range(5)] if call.replica != home))
    last = await rig.call()
    assert last.replica != home
    assert await rig.submit(**sticky) == (await rig.call()).stream_id and rig.paused == [last.stream_id]


def test_a_bulk_stream_displaces_the_bulk_of_a_tenant_that_is_not_the_largest():
    def entries(tenant, count, priority):
        return [Entry(Ticket(f"{tenant}{i}", 1, [], priority=priority, tenant=tenant)) for i in range(count)]

    running, (waiter,) = entries("a", 9, 0) + entries("b", 7, 1), entries("c", 1, 1)
    assert choose_preemptions({"c": iter([waiter])}, running, math.inf) == [(waiter, running[-1])]


async def test_a_new_key_goes_to_the_replica_that_ran_its_last_turn(rig):
    await rig.start("a", "b", capacity=8)
    for name in "bbaab":
        await rig.store.create([spec := make_spec()])
        rig.dispatcher.submit([Ticket(spec.id, 3, [], context=spec.id, fingerprint="f", home=name)])
        assert (await rig.call()).replica == name
