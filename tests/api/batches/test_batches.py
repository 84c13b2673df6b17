import asyncio

import openai
import pytest

from headrace.api.batches import runner
from headrace.protocol.errors import QueueFullError, StreamError, UnavailableError
from tests.api.batches.rig import MIB, SLOTS, URL, jsonl, line
from tests.serving import until

pytestmark = pytest.mark.anyio


def counts(batch):
    return batch.request_counts.total, batch.request_counts.completed, batch.request_counts.failed


def faults(batch):
    return [(fault.line, fault.code) for fault in batch.errors.data]


async def test_each_line_is_answered_or_refused_alone_as_bulk_work(rig):
    await rig.start()
    rig.failures = {"busy": [QueueFullError(""), UnavailableError("")], "broken": [StreamError("It broke.")]}
    rows = [line("urgent", priority=-5, stream=True), line(2**70, "밤\u2028", priority=7), line("a", "busy")]
    hour = {"anchor": "created_at", "seconds": 3600}
    rows += [line("b", "broken"), line("c", top_p=3)]
    created = await rig.submit(rows, metadata={"run": "7"}, output_expires_after=hour)
    assert (created.status, created.expires_at - created.created_at) == ("validating", 86_400)

    batch = await rig.ended(created)
    assert (batch.status, counts(batch), batch.metadata) == ("completed", (5, 3, 2), {"run": "7"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.total_tokens, batch.usage.input_tokens_details.cached_tokens) == (15, 3)
    assert {(each.priority, each.stream) for each in rig.requests} == {(1, None), (7, None)}
    texts = {
        id: each["response"]["body"]["text"] for id, each in (await rig.read(batch.output_file_id)).items()
    }
    assert texts == {"urgent": "prompt urgent", 2**70: "밤\u2028", "a": "busy"}
    errors = await rig.read(batch.error_file_id)
    assert {id: each["response"]["status_code"] for id, each in errors.items()} == {"b": 500, "c": 400}
    assert (errors["c"]["response"]["body"]["error"]["param"], errors["c"]["error"]) == ("top_p", None)
    output = await rig.ada.files.retrieve(batch.output_file_id)
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 3600)
    with pytest.raises(openai.ConflictError):
        await rig.ada.batches.cancel(batch.id)


async def test_a_file_as_people_save_it_gives_the_same_answers(rig):
    await rig.start()
    clean = jsonl([line("é", "밤 🦉\u2028"), line("b")])
    ids = []
    for content in (
        clean.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        clean.replace("\n", "\r").rstrip().encode(),
    ):
        batch = await rig.ended(await rig.submit(content))
        texts = {
            id: each["response"]["body"]["text"]
            for id, each in (await rig.read(batch.output_file_id)).items()
        }
        assert (texts, batch.error_file_id) == ({"é": "밤 🦉\u2028", "b": "prompt b"}, None)
        ids.append(batch.id)
    assert [each.id async for each in rig.ada.batches.list(limit=2)] == ids[::-1]


async def test_bad_lines_fail_the_batch_before_any_work(rig):
    await rig.start()
    rows = [line(1), "", line("1"), "{oops", "[]", line(None), line([1]), line("a") | {"method": "GET"}]
    rows += [line("b") | {"url": "/v1/embeddings"}, line("c") | {"body": "x"}]
    batch = await rig.ended(await rig.submit(jsonl(rows).encode() + b'{"custom_id": "caf\xe9"}'))
    assert faults(batch) == [
        (3, "duplicate_custom_id"),
        (4, "invalid_json_line"),
        (5, "invalid_json_line"),
        (6, "missing_required_parameter"),
        (7, "invalid_custom_id"),
        (8, "invalid_method"),
        (9, "mismatched_endpoint"),
        (10, "missing_required_parameter"),
        (11, "invalid_json_line"),
    ]
    assert "Lines 1 and 3" in batch.errors.data[0].message
    assert (batch.status, counts(batch), rig.requests) == ("failed", (0, 0, 0), []) and batch.failed_at


async def test_a_file_past_a_limit_fails(rig):
    await rig.start(max_batch_requests=2)
    for rows, expected in [
        ([line(0), line(1), line(2)], (3, "request_limit_exceeded")),
        (b"\n" * 1000, (17, "request_limit_exceeded")),
        (b"\r\n", (None, "empty_file")),
        ([line(0), line(1, "x" * 8 * MIB)], (2, "request_too_large")),
        ([line(0, [[]] * 60_000)], (1, "request_too_large")),
        (jsonl([line(0)]).encode("utf-16"), (None, "invalid_file")),
    ]:
        assert faults(await rig.ended(await rig.submit(rows))) == [expected]


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_an_early_end_keeps_the_answers_and_lists_the_other_lines(rig, ending):
    await rig.start()
    batch = await rig.submit([line("done"), *(line(i, "wait") for i in range(9))])
    await rig.watch(batch, lambda now: now.request_counts.completed)
    await until(lambda: rig.waiting[""] == SLOTS)
    await rig.ada.files.delete(batch.input_file_id)
    if ending == "cancelled":
        assert (await rig.ada.batches.cancel(batch.id)).cancelling_at
    else:
        await rig.redis.hset(f"{rig.keyspace.storage()}:{batch.id}", "deadline", 1)
    batch = await rig.ended(batch)
    assert (batch.status, counts(batch)) == (ending, (10, 1, 9)) and getattr(batch, f"{ending}_at")
    assert (len(rig.requests), rig.waiting[""]) == (1 + SLOTS, 0)
    assert list(await rig.read(batch.output_file_id)) == ["done"]
    errors = await rig.read(batch.error_file_id)
    assert {id: each["error"]["code"] for id, each in errors.items()} == dict.fromkeys(
        range(9), f"batch_{ending}"
    )


async def test_a_tenants_batches_queue_behind_its_own_only_and_can_end_there(rig, monkeypatch):
    monkeypatch.setattr(runner, "MOST_BATCHES", 1)
    await rig.start()
    await rig.submit([line("a", "wait")])
    short = await rig.submit([line("b")], completion_window="1s")
    unwanted, last = await rig.submit([line("c")]), await rig.submit([line("d")])
    assert counts(await rig.ended(await rig.submit([line("e")], rig.bob), rig.bob)) == (1, 1, 0)
    await rig.ada.batches.cancel(unwanted.id)
    assert [(await rig.ended(each)).status for each in (unwanted, short)] == ["cancelled", "expired"]
    assert (await rig.ada.batches.retrieve(last.id)).status == "validating"
    rig.open.set()
    assert counts(await rig.ended(last)) == (1, 1, 0)


async def test_output_counts_against_the_storage_and_what_fitted_is_kept(rig):
    await rig.start(tenant_storage_mib=1)
    batch = await rig.ended(await rig.submit([line(i, "x" * 40_000) for i in range(16)]))
    assert (batch.status, faults(batch)) == ("failed", [(None, "storage_full")])
    assert 0 < len(await rig.read(batch.output_file_id)) == batch.request_counts.completed < 16
    assert await rig.used() <= MIB


async def test_everything_expires_and_an_input_lasts_for_its_batch(rig):
    await rig.start(runs=False, file_ttl_s=1)
    await rig.ada.batches.list()  # the SDK's first call can take longer than that
    batch = await rig.submit([line("a"), line("b", top_p=3)])
    async with asyncio.timeout(30):
        while (await rig.ada.files.list()).data:
            await asyncio.sleep(0.05)
        with pytest.raises(openai.NotFoundError):
            await rig.ada.batches.create(
                input_file_id=batch.input_file_id, endpoint=URL, completion_window="1h"
            )
        rig.runner.start()
        while await rig.redis.keys(f"{rig.keyspace.storage()}*"):
            await asyncio.sleep(0.05)
    assert [request.prompt for request in rig.requests] == ["prompt a"]
