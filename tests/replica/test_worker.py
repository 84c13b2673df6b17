import asyncio
import threading
import time
from unittest.mock import Mock

import pytest
import redis

from headrace.protocol.cluster import Assignments, Report
from headrace.replica.intake import Intake
from headrace.replica.publisher import MAX_STEPS_AHEAD
from tests.models.shapes import SHAPES
from tests.replica.bench import resume, run
from tests.serving import until
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("family", ["grouped", "gpt-oss", "qwen3-next"])
async def test_a_second_replica_takes_over_token_for_token(bench, tmp_path, family):
    bench.folder = save_tiny_model(tmp_path, **SHAPES[family])
    (slow, slow_engine), (fast, _) = bench.worker(allowance=7), bench.worker()
    alone, moved = await bench.submit(), await bench.submit()
    await run(fast, alone)
    first_attempt = asyncio.create_task(run(slow, moved))
    await bench.has_tokens(moved, 7)
    await run(fast, moved)
    assert not await first_attempt
    await until(lambda: not slow_engine.sequences)
    expected, result = await bench.store.result(alone), await bench.store.result(moved)
    assert (result.token_ids, result.text, result.replica) == (expected.token_ids, expected.text, "replica1")


async def test_a_cancel_reaches_a_silent_stream_and_frees_its_blocks(bench):
    worker, engine = bench.worker(allowance=3)
    stream_id = await bench.submit()
    running = asyncio.create_task(run(worker, stream_id))
    await bench.has_tokens(stream_id, 3)
    await bench.store.cancel(stream_id)
    await running
    await until(lambda: engine.cache.is_idle)


async def test_events_are_sent_again_after_redis_rolls_back_and_drops_connections(bench, keyspace):
    worker, engine = bench.worker(allowance=3)
    stream_id = await bench.submit()
    client = redis.Redis.from_url(keyspace.url)
    running = asyncio.create_task(run(worker, stream_id))
    await bench.has_tokens(stream_id, 3)
    state, log, ids = keyspace.keys(stream_id)
    kept = client.xrange(log)[:2]
    with client.pipeline() as rollback:
        rollback.delete(log, ids).hset(state, "last", 1)
        for entry_id, fields in kept:
            rollback.xadd(log, fields, entry_id)
        rollback.execute()
    client.client_kill_filter(_type="normal")
    resume(worker, engine)
    await running
    result = await bench.store.result(stream_id)
    assert [token["position"] for token in result.tokens] == list(range(50))
    assert client.strlen(ids) == 4 * 50


async def test_a_second_turn_on_the_same_replica_restarts_nothing(bench):
    worker, engine = bench.worker(allowance=3)
    stream_id = await bench.submit()
    first = asyncio.create_task(run(worker, stream_id, 1))
    await bench.has_tokens(stream_id, 3)
    second = asyncio.create_task(run(worker, stream_id, 2))
    resume(worker, engine)
    await asyncio.gather(first, second)
    assert [event["type"] for event in (await bench.store.read(stream_id, -1)).events].count("placed") == 1


async def test_without_redis_it_runs_only_so_far_ahead_and_loses_nothing(bench, monkeypatch):
    worker, engine = bench.worker(allowance=3)
    stream_id = await bench.submit(max_tokens=400)
    running = asyncio.create_task(run(worker, stream_id))
    await bench.has_tokens(stream_id, 3)
    publisher = worker._publisher
    with monkeypatch.context() as patch:
        patch.setattr(publisher._writer, "send", Mock(side_effect=redis.ConnectionError))
        resume(worker, engine)
        await until(lambda: not publisher._has_room() and publisher._num_read == publisher._num_posted)
        await asyncio.sleep(0.2)
        assert MAX_STEPS_AHEAD // 2 < engine.slots.num_tokens[0] <= 3 + 4 + MAX_STEPS_AHEAD
    await running
    assert [token["position"] for token in (await bench.store.result(stream_id)).tokens] == list(range(400))


async def test_the_engine_goes_on_while_redis_is_slow_to_answer(bench, monkeypatch):
    worker, engine = bench.worker()
    answer, send = threading.Event(), worker._publisher._writer.send
    monkeypatch.setattr(worker._publisher._writer, "send", lambda *given: answer.wait() and send(*given))
    running = asyncio.create_task(run(worker, await bench.submit(max_tokens=400)))
    try:
        await until(lambda: engine.slots.num_tokens[0] > MAX_STEPS_AHEAD // 2)
    finally:
        answer.set()
    assert await running


async def test_a_stop_string_ends_the_sequence_and_the_surplus_is_neither_sent_nor_counted(bench):
    worker, engine = bench.worker()
    await run(worker, whole := await bench.submit(max_tokens=20))
    ids = (await bench.store.result(whole)).token_ids
    stop = next(text for at in range(8, 20) if (text := bench.tokenizer.decode(ids[at : at + 1])).isalpha())
    count = next(at for at in range(21) if stop in bench.tokenizer.decode(ids[:at]))
    steps, launch = [], engine.runner.launch

    def launch_between_writes(step):
        while worker._publisher._awaits_redis:  # the engine may run far ahead of a slow write
            time.sleep(0.001)
        steps.append(step.batch)
        launch(step)

    engine.runner.launch = launch_between_writes
    await run(worker, stopped := await bench.submit(max_tokens=400, stop=[stop]))
    await until(lambda: not engine.has_work)
    result = await bench.store.result(stopped)
    assert (result.finish_reason, result.token_ids, result.usage.completion_tokens) == (
        "stop",
        ids[:count],
        count,
    )
    assert worker._reporter.tally["output_tokens"] == 20 + count
    assert len(list(filter(None, steps))) <= count + 12


async def test_a_stream_that_cannot_run_fails_alone(bench):
    worker, _ = bench.worker()
    ids = [await bench.submit(**fields) for fields in ({"fingerprint": "other"}, {"prompt_ids": [9999]}, {})]
    await asyncio.gather(*(run(worker, each) for each in ids))
    results = [await bench.store.result(stream_id) for stream_id in ids]
    assert [result.error and result.error["code"] for result in results] == [
        "model_changed",
        "invalid_request",
        None,
    ]


async def test_a_crash_fails_the_health_check(bench):
    worker, engine = bench.worker()
    engine.runner.launch = lambda step: 1 / 0
    with pytest.raises(ZeroDivisionError):
        await run(worker, await bench.submit())
    with pytest.raises(ZeroDivisionError):
        worker.check_health()


async def test_a_step_that_hangs_fails_the_health_check(bench, monkeypatch):
    worker, engine = bench.worker()
    entered, release, launch = threading.Event(), threading.Event(), engine.runner.launch
    engine.runner.launch = lambda step: (entered.set(), release.wait(), launch(step))[2]
    running = asyncio.create_task(run(worker, await bench.submit()))
    await until(entered.is_set)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr("headrace.replica.worker._LONGEST_STEP_S", 0)
        worker.check_health()
    release.set()
    await running


@pytest.fixture
async def routed(bench, keyspace):
    """A worker that gives 3 tokens, its intake, a way to assign to it, and its reports' news."""
    worker, engine = bench.worker(allowance=3)
    subscriber, news, wholes = bench.store.subscriber(), [], []

    def hear(message):
        if report := message and Report.from_json(message):
            wholes.extend([report] * (report.contexts is not None))
            news.extend(
                (kind, *each)
                for kind in ("taken", "ended", "dropped")
                for each in getattr(report, kind).items()
            )
        wholes.extend([None] * (message is None))

    async def assign(**fields):
        await bench.store.publish({keyspace.assignments("replica0"): Assignments(**fields).to_json()})

    with subscriber.listen(keyspace.reports_channel("cluster"), hear):
        await until(lambda: wholes)
        intake = Intake(worker, bench.store, "replica0")
        await until(lambda: any(wholes))  # which says that it listens
        yield worker, engine, intake, assign, news
    intake.close()
    await subscriber.close()


async def test_reports_say_what_became_of_each_assignment_however_often_it_is_sent(
    bench, routed, monkeypatch
):
    monkeypatch.setattr("headrace.replica.intake._IDLE_S", 0.05)
    worker, engine, intake, assign, news = routed
    stream_id = await bench.submit()
    for _ in range(3):
        await assign(run={stream_id: 5, "unknown": 6})
    await until(lambda: ("taken", stream_id, 5) in news and ("dropped", "unknown", 6) in news)
    watch = asyncio.create_task(intake.watch())
    await asyncio.sleep(0.15)
    assert not watch.done()
    resume(worker, engine)
    await watch
    await until(lambda: ("ended", stream_id, 5) in news)
    assert [event["type"] for event in (await bench.store.read(stream_id, -1)).events].count("placed") == 1
    await assign(run={stream_id: 5})
    await until(lambda: ("dropped", stream_id, 5) in news)


async def test_a_paused_stream_frees_its_place_and_goes_on_token_for_token(bench, routed):
    worker, engine, _, assign, news = routed
    paused, alone = await bench.submit(), await bench.submit()
    await assign(run={paused: 1})
    await bench.has_tokens(paused, 3)
    await assign(pause=[paused])
    await until(lambda: not engine.sequences)
    resume(worker, engine)
    await assign(run={paused: 2, alone: 2})
    await until(lambda: {("ended", paused, 2), ("ended", alone, 2)} <= set(news))
    assert (await bench.store.result(paused)).token_ids == (await bench.store.result(alone)).token_ids
    assert not [each for each in news if each[0] == "dropped"]


async def test_a_crash_fails_the_watch(bench, routed):
    _, engine, intake, assign, _ = routed
    engine.runner.launch = lambda step: 1 / 0
    await assign(run={await bench.submit(): 1})
    with pytest.raises(ZeroDivisionError):
        await intake.watch()


async def test_a_stream_that_fails_to_start_ends_with_an_error(bench, routed, monkeypatch):
    *_, assign, news = routed
    monkeypatch.setattr("headrace.replica.worker.make_sequence", lambda generation: 1 / 0)
    await assign(run={(stream_id := await bench.submit()): 1})
    await until(lambda: ("dropped", stream_id, 1) in news)
    assert (await bench.store.result(stream_id)).error["code"] == "internal_error"
