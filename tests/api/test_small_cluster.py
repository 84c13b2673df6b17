"""A cluster with every limit low, an API key, its own defaults and a Redis that it did not start."""

import os
import signal

import httpx
import psutil
import pytest

import headrace
from tests.serving import eventually, is_idle

KEY = "s3cret"
ENDLESS = {"max_tokens": 120, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(smollm, redis_url):
    limits = {"max_num_seqs": 1, "max_queued_streams": 1, "kv_cache_tokens": 128, "max_prompt_ratio": 0}
    defaults = {"temperature": 0, "max_tokens": 3}
    with headrace.local(
        smollm,
        api_key=KEY,
        redis_url=redis_url,
        namespace="small",
        override_generation_config=defaults,
        **limits,
    ) as client:
        yield client


@pytest.fixture
def http(client):
    with httpx.Client(
        base_url=client.address, headers={"authorization": f"Bearer {KEY}"}, trust_env=False
    ) as http:
        yield http


def test_the_key_guards_all_but_the_probes(client, http):
    for wrong in (b"", b"Bearer nope", b"Bearer \xff", KEY.encode()):
        statuses = [
            http.get(path, headers={"authorization": wrong}).status_code for path in ("/v1/models", "/ready")
        ]
        assert statuses == [401, 200]
    with pytest.raises(headrace.AuthenticationError):
        headrace.Client(client.address).generate("Hi")
    assert KEY not in http.get("/v1/cluster").text


def test_a_request_overrides_the_servers_defaults(client):
    first, second, longer = (client.generate("The sea", **fields) for fields in ({}, {}, {"max_tokens": 5}))
    assert first.seed != second.seed
    assert first.token_ids == second.token_ids == longer.token_ids[:3]
    assert len(longer.tokens) == 5


def test_a_prompt_above_the_pool_is_refused_at_once(client):
    with pytest.raises(headrace.InvalidRequestError, match=r"200 tokens.*128"):
        client.generate([504] * 200)
    assert client.generate([504] * 127).finish_reason == "length"


def test_a_full_queue_answers_429_and_a_cancel_makes_room(client, http):
    eventually(lambda: is_idle(client))
    replica = psutil.Process(client.cluster()["replicas"][0]["pid"])
    replica.suspend()
    try:
        running, queued = client.submit("Hi", n=2)
        refused = http.post("/v1/completions", json={"prompt": "Hi", "stream": True})
        client.cancel(queued)
        (admitted,) = client.submit("Hi")
    finally:
        replica.resume()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    reasons = [client.attach(each).result().finish_reason for each in (running, queued, admitted)]
    assert reasons == ["length", "cancelled", "length"]


def test_a_disconnect_while_queued_frees_the_place(client, http):
    eventually(lambda: is_idle(client))
    replica = psutil.Process(client.cluster()["replicas"][0]["pid"])
    replica.suspend()
    try:
        client.submit("Hi")
        with pytest.raises(httpx.ReadTimeout):
            http.post("/v1/completions", json={"prompt": "Hi"}, timeout=0.3)
        eventually(lambda: client.cluster()["router"]["open"] == 1, timeout=3)
    finally:
        replica.resume()


def test_a_request_field_among_the_stream_options_is_refused(http):
    reply = http.post("/v1/completions", json={"prompt": "Hi", "stream_options": {"min_confidence": 0.9}})
    assert reply.status_code == 400 and "min_confidence" in reply.text


def test_it_answers_503_while_its_replica_restarts_and_the_open_stream_goes_on(client, http):
    eventually(lambda: is_idle(client))
    expected = client.generate("The sea", **ENDLESS)
    pid = client.cluster()["replicas"][0]["pid"]
    with client.stream("The sea", **ENDLESS) as stream:
        next(stream)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: http.get("/ready").status_code == 503)
        assert http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 503
        result = stream.result()
    assert (result.token_ids, result.text) == (expected.token_ids, expected.text)
    assert result.replica != expected.replica
