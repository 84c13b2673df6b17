from concurrent.futures import ThreadPoolExecutor

import pytest

from headrace.api.wire import _on_one_line
from tests.serving import MODEL, eventually, is_idle, sse_data


def submit(http, **fields):
    return http.post("/v1/streams", json={"prompt": "The river", "ignore_eos": True, **fields}).json()[
        "streams"
    ]


def test_a_late_reader_misses_nothing_and_can_resume(http):
    _, second = submit(http, n=2, seed=3, max_tokens=6, batch_size=1)
    path = f"/v1/streams/{second}"
    eventually(lambda: http.get(path).json()["state"] == "finished")
    text = http.get(f"{path}/events").text
    events = sse_data(text)
    assert [line for line in text.splitlines() if line.startswith("id:")] == [
        f"id: {seq}" for seq in range(9)
    ]
    assert [event["type"] for event in events] == ["start", "placed", *["tokens"] * 6, "end"]
    assert {(event["v"], event["index"]) for event in events} == {(1, 1)}
    assert (events[0]["seed"], events[0]["max_tokens"]) == (4, 6)
    assert events[2]["tokens"][0]["elapsed_ms"] > 0
    assert http.get(path).json()["text"] == "".join(event.get("text", "") for event in events)

    assert sse_data(http.get(f"{path}/events?after=4").text) == events[5:]
    assert sse_data(http.get(f"{path}/events?after=1", headers={"Last-Event-ID": "6"}).text) == events[7:]
    assert sse_data(http.get(f"{path}/events?after=8").text) == []
    assert http.get(f"{path}/events?after=x").status_code == 400


def test_a_stream_outlives_its_reader_until_it_is_cancelled(cluster, http):
    path = f"/v1/streams/{submit(http)[0]}"
    with http.stream("GET", f"{path}/events") as reply:
        next(line for line in reply.iter_lines() if '"tokens"' in line)
    seen = http.get(path).json()["seq"]
    eventually(lambda: http.get(path).json()["seq"] > seen + 2)
    result = http.delete(path).json()
    assert (result["finish_reason"], result["usage"]["completion_tokens"]) == (
        "cancelled",
        len(result["tokens"]),
    )
    eventually(lambda: is_idle(cluster.client))
    assert http.delete(path).json() == result


def test_one_poll_reads_many_streams(cluster, http):
    first, second = submit(http, n=2, max_tokens=1)
    last = [cluster.client.attach(each).result().seq for each in (first, second)][1]
    news = http.post("/v1/events", json={"after": {first: 1, second: last, "a:b *": -1}}).json()
    assert [event["type"] for event in news["events"][first]] == ["tokens", "end"]
    assert (len(news["events"]), news["ended"], news["unknown"]) == (1, [second], ["a:b *"])
    assert http.post("/v1/events", json={"after": {}}).status_code == 400


def test_line_separators_do_not_break_an_event():
    text = "a\u2028b\x85c\u2029"
    assert sse_data(_on_one_line(f'data: "{text}"\n\n').decode()) == [text]


def test_a_hot_prefix_is_served_by_both_replicas(cluster, http):
    eventually(lambda: is_idle(cluster.client))
    ids = submit(http, prompt=list(range(600, 900)), n=24, max_tokens=2)
    results = [cluster.client.attach(stream_id).result() for stream_id in ids]
    assert len({result.replica for result in results}) == 2
    assert sum(result.usage.cached_tokens < 288 for result in results) == 2  # once on each


def test_a_repeated_submission_starts_nothing_twice(http):
    def post(key, **fields):
        body = {"prompt": "The river", "n": 2, "max_tokens": 2, **fields}
        return http.post("/v1/streams", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor(8) as pool:
        first, *others = (reply.json() for reply in pool.map(post, ["once"] * 8))
    assert others == [first] * 7 and post("other").json() != first
    assert post("once", max_tokens=3).json()["error"]["code"] == "idempotency_conflict"


@pytest.mark.parametrize("key", ["a/b c?é", ".."])
def test_a_context_is_kept_until_it_is_released(cluster, key):
    def kept():
        return sum(each["kv_kept_tokens"] for each in cluster.client.cluster()["replicas"])

    eventually(lambda: is_idle(cluster.client))
    before = kept()
    cluster.client.generate([777] * 64, context_key=key, max_tokens=1)
    eventually(lambda: kept() == before + 64)
    cluster.client.release(key)
    eventually(lambda: kept() == before)


def test_probes_and_the_cluster_route(http):
    assert (http.get("/health").status_code, http.get("/ready").status_code) == (200, 200)
    state = http.get("/v1/cluster").json()
    assert (state["model"]["name"], state["model"]["max_model_len"]) == (MODEL, 1024)
    assert [replica["backend"] for replica in state["replicas"]] == ["cpu", "cpu"]
    assert len({state["router"]["pid"], *(replica["pid"] for replica in state["replicas"])}) == 3
