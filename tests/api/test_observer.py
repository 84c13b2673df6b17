"""What a gateway records of a request, without a cluster."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.toy_model import save_byte_tokenizer
from headrace.api import log_file
from headrace.api.app import create_app
from headrace.api.embeddings import Embeddings
from headrace.api.gateway import Gateway
from headrace.api.log_file import LogFile
from headrace.deploy.request_log import locate_request_log
from headrace.protocol import tracing
from headrace.protocol.cluster import ClusterState, ModelInfo, ModelLoad
from headrace.protocol.errors import StartupError
from headrace.protocol.tally import Tally
from headrace.settings import Settings, load_settings
from tests.otlp import over_http
from tests.serving import until, user

TRACE, CALLERS_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_byte_tokenizer(folder := tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 256}')
    return folder


@pytest.fixture
async def served(model, keyspace, tmp_path):
    """Its router takes tickets, and fails in any other way than expected when asked for more."""
    tickets, path = [], tmp_path / "requests.jsonl"

    async def call_router(method, *arguments):
        if method == "submit":
            tickets.extend(ticket for request in arguments[0] for ticket in request)
            return [None] * len(arguments[0])
        assert method == "state"
        return ClusterState({}, [], {"": ModelLoad(ModelInfo("f", 257, 64))})

    async def lines(count):
        await until(lambda: path.exists() and path.read_text().count("\n") >= count)
        return [json.loads(line) for line in path.read_text().splitlines()]

    own = {"served_model_name": "a model", "chat_template": "chatml", "namespace": keyspace.namespace}
    settings = Settings(model=str(model), redis_url=keyspace.url, api_key="key", request_log=str(path), **own)
    gateway = Gateway(settings, call_router)
    transport = httpx.ASGITransport(
        create_app(gateway, Embeddings(gateway, None)), raise_app_exceptions=False
    )
    headers = {"authorization": "Bearer key"}
    async with httpx.AsyncClient(transport=transport, base_url="http://gateway", headers=headers) as http:
        yield SimpleNamespace(http=http, gateway=gateway, tickets=tickets, lines=lines)


@asynccontextmanager
async def traced():
    with over_http() as receiver:
        tracing.start_tracing(receiver.endpoint, "gateway")
        try:
            yield receiver
        finally:
            await asyncio.to_thread(tracing._tracer.span_processor.shutdown)
            tracing._tracer = None


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/v1/completions", {"prompt": "Zanzibar", "temperature": -1}, "temperature"),
        ("/v1/completions", {"prompt": "Zanzibar", "maxTokens": 1}, "maxTokens"),
        ("/v1/completions", {"prompt": "Zanzibar", 'Zanzibar"\n': 1}, "*"),
        ("/v1/completions", {"prompt": "Zanzibar" * 20}, "prompt"),
        ("/v1/completions", {"prompt": "a", "model": "Zanzibar"}, "model"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"Zanzibar": 1}}, "logit_bias.*"),
        ("/v1/messages", {"model": "a model", "messages": user("Zanzibar")}, "max_tokens"),
        ("/v1/responses", {"input": [{"role": "Zanzibar", "content": "a"}]}, "input.0.role"),
    ],
)
async def test_the_log_names_a_refused_field_and_holds_no_text(served, route, body, param):
    reply = await served.http.post(route, json=body)
    (line,) = await served.lines(1)
    assert (line["param"], line["status"], line["route"]) == (param, reply.status_code, route)
    assert line["id"] == reply.headers["x-headrace-request-id"] and line["error"]
    assert "Zanzibar" not in f"{line} {served.gateway.tally}"


@pytest.mark.anyio
async def test_a_wrong_key_and_a_crash_are_logged_and_counted_by_route(served):
    await served.http.post("/v1/completions", headers={"authorization": "Bearer Zanzibar"})
    await served.http.delete("/v1/contexts/Zanzibar")
    await served.http.get("/health")
    assert [(line["route"], line["status"], line["error"]) for line in await served.lines(2)] == [
        ("/v1/completions", 401, "invalid_api_key"),
        ("/v1/contexts/{key:path}", 500, "internal_error"),
    ]
    assert {key for key in served.gateway.tally if not key.startswith("http_seconds")} == {
        "http_requests /v1/completions POST 4xx",
        "http_errors /v1/completions 401 invalid_api_key ",
        "http_requests /v1/contexts/{key:path} DELETE 5xx",
        "http_errors /v1/contexts/{key:path} 500 internal_error ",
    }


@pytest.mark.anyio
async def test_a_stream_that_fails_after_the_reply_began_counts_as_an_error(served):
    asking = asyncio.create_task(served.http.post("/v1/completions", json={"prompt": "a", "stream": True}))
    await until(lambda: served.tickets)
    await served.gateway.store.fail(served.tickets[0].stream_id, "replica_failed", "Zanzibar")
    status = (await asking).status_code
    assert served.gateway.tally[f"http_errors /v1/completions {status} replica_failed a model"] == 1


@pytest.mark.anyio
async def test_a_request_joins_its_callers_trace_and_hands_it_on(served):
    async def submit(parent):
        reply = await served.http.post(
            "/v1/streams", json={"prompt": "Zanzibar"}, headers={"traceparent": parent}
        )
        stored = (await served.gateway.store.spec(reply.json()["streams"][0])).traceparent
        assert stored == served.tickets[-1].traceparent
        return stored

    assert await submit(f"00-{TRACE}-{CALLERS_SPAN}-01") == ""  # tracing is off
    async with traced() as receiver:
        joined = await submit(f"00-{TRACE}-{CALLERS_SPAN}-01")
        assert await submit(f"00-{TRACE}-{CALLERS_SPAN}-00") == ""  # the caller does not sample it
        anew = await submit("Zanzibar")
        await served.http.delete("/v1/contexts/Zanzibar")
    first, second, crashed = receiver.spans
    assert (first.name, first.parent, joined) == (
        "POST /v1/streams",
        CALLERS_SPAN,
        f"00-{TRACE}-{first.id}-01",
    )
    assert (second.parent, anew) == ("", f"00-{second.trace_id}-{second.id}-01")
    assert first.attributes["gen_ai.request.model"] == "a model" and not first.has_failed
    assert crashed.has_failed and b"Zanzibar" not in receiver.received
    assert (await served.lines(2))[1]["trace_id"] == TRACE


def test_opentelemetry_is_not_loaded_until_it_is_asked_for():
    program = (
        "import sys, headrace.protocol.tracing as t; t.start_tracing(None, 'router'); print(*sys.modules)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert "opentelemetry" not in loaded


def test_a_wrong_endpoint_or_log_is_refused_at_the_start(tmp_path):
    for endpoint in ("grpc://collector:4317", "collector:4317", "https://collector/v1/traces"):
        assert load_settings(otlp_traces_endpoint=endpoint).otlp_traces_endpoint == endpoint
    with pytest.raises(StartupError, match="`otlp_traces_endpoint` must look like"):
        load_settings(otlp_traces_endpoint="collector")
    with pytest.raises(StartupError, match=r"Cannot write the request log .*: Is a directory"):
        locate_request_log(str(tmp_path))


def test_a_full_file_is_rotated_but_not_through_a_link(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "ROTATE_BYTES", 4)
    (tmp_path / "link").symlink_to(tmp_path / "target")
    for name in ("log", "link"):
        gateways = [LogFile(str(tmp_path / name), Tally()) for _ in range(2)]
        for number in range(3):
            assert gateways[number % 2].append([b"%d" % number])
    contents = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert contents == {"log.1": "0\n1\n", "log": "2\n", "link": "0\n1\n2\n", "target": "0\n1\n2\n"}


def test_a_folder_that_is_missing_on_this_node_is_made(tmp_path):
    file = LogFile(str(tmp_path / "later/log"), Tally())
    assert not file.append([b"first"])
    assert file.append([b"second"]) and (tmp_path / "later/log").read_text() == "first\nsecond\n"


@pytest.mark.anyio
async def test_requests_are_answered_while_the_log_hangs(served, monkeypatch):
    append, is_freed = LogFile.append, threading.Event()
    monkeypatch.setattr(LogFile, "append", lambda *arguments: is_freed.wait(30) and append(*arguments))
    for _ in range(2):
        await served.http.post("/v1/completions", json={})
        await asyncio.sleep(0.1)
    is_freed.set()
    assert [line["status"] for line in await served.lines(2)] == [400, 400]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_output_that_goes_to_a_file_does_not_overwrite_the_log(capfd):
    LogFile(locate_request_log("/dev/stdout"), Tally()).append([b"a request"])
    os.write(1, b"the banner\n")
    assert capfd.readouterr().out == "a request\nthe banner\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_another_processs_output_gets_whole_lines_and_a_slow_reader_blocks_nobody(monkeypatch):
    """As with /proc/1/fd/1 in a pod."""
    monkeypatch.setattr(log_file, "MOST_WAITING_BYTES", 1000)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first_process:
        tally, output = Tally(), first_process.stdout.fileno()
        gateways = {letter: LogFile(f"/proc/{first_process.pid}/fd/1", tally) for letter in (b"a", b"b")}
        for letter, file in gateways.items():
            assert not file.append([letter * 299] * 5000)  # more than a pipe holds
        assert not gateways[b"a"].append([b"lost"]) and tally == {"dropped_log_lines": 1}
        os.set_blocking(output, False)
        read = b""
        while len(read) < 2 * 5000 * 300:
            with suppress(BlockingIOError):
                read += os.read(output, 10_000)
            for file in gateways.values():
                file.append([])
    assert sorted(read.splitlines()) == [b"a" * 299] * 5000 + [b"b" * 299] * 5000
