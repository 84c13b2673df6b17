import asyncio

import pytest

from headrace.protocol.errors import InvalidRequestError, QueueFullError, UnavailableError
from headrace.protocol.spec import StreamOptions
from headrace.router.dispatcher import MAX_ATTEMPTS

pytestmark = pytest.mark.anyio


async def test_a_stream_times_out_in_the_queue(rig):
    await rig.start("a")
    options = StreamOptions(timeout_ms=50)
    running, queued = await rig.submit(options=options), await rig.submit(options=options)
    assert (await rig.ending(queued), rig.dispatcher.open) == ("timeout", {running})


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
        call.answer.set_result(True)


async def test_neither_bulk_nor_interactive_streams_starve_or_crowd_out_the_other(rig):
    await rig.start("a", max_queued=19)
    bulk = {await rig.submit(priority=1) for _ in range(20)}
    with pytest.raises(QueueFullError):
        await rig.submit(priority=1)
    await rig.submit(count=20)
    served = []
    for _ in range(17):
        served.append((call := await rig.call()).stream_id in bulk)
        call.answer.set_result(True)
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
        call.answer.set_result(True)
    assert served[1:7] in ([True, False] * 3, [False, True] * 3)


async def test_a_key_that_waits_for_its_replica_blocks_nobody(rig):
    await rig.start("a", "b")
    ids = [await rig.submit(context_key=key, prompt_ids=[1] * 8000) for key in ("alice", "alice", "")]
    calls = [await rig.call(), await rig.call()]
    assert [call.stream_id for call in calls] == [ids[0], ids[2]]
    calls[0].answer.set_result(True)
    assert (await rig.call())[:2] == (calls[0].replica, ids[1])


async def test_attempts_are_bounded_but_declined_calls_do_not_count(rig):
    await rig.start("a", "b")
    stream_id = await rig.submit()
    (await rig.call()).answer.set_result(False)
    for _ in range(MAX_ATTEMPTS):
        (await rig.call()).answer.set_exception(RuntimeError("died"))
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
        for call in batch:
            call.answer.set_exception(RuntimeError("died")) if dies else call.answer.set_result(True)
    assert await rig.ending(poison) == "replica_failed" and deaths <= MAX_ATTEMPTS + 1
    assert not any([(await rig.store.result(each)).error for each in mates])


async def test_a_request_for_a_model_that_is_gone_is_refused(rig):
    await rig.start("a")
    with pytest.raises(UnavailableError, match="changed"):
        await rig.submit(fingerprint="old")
