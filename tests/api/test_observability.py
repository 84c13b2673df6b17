"""Whole clusters under a real Prometheus and an OTLP receiver, and where their request logs go."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from benchmarks.like_kuberay import like_kuberay
from benchmarks.ray_head import free_ports
from benchmarks.toy_model import save_byte_model
from headrace import Client
from tests.api.queries import ALERTS, alert_rules, dashboard_queries
from tests.cli.running import serving, url_in
from tests.otlp import over_grpc
from tests.serving import eventually

pytestmark = pytest.mark.slow
needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="it needs prometheus and promtool"
)
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
MODEL, CALLERS_SPAN = 'a "toy" 1', "b7ad6b7169203331"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model") / "bytes")


@pytest.fixture(scope="module")
def served(model):
    flags = ["--model", model, "--served-model-name", MODEL, "--replicas", 2, "--gateways", 2]
    flags += ["--kv-cache-tokens", 1024, "--kv-offloading-size", 0.05, "--request-log", os.devnull]
    with (
        over_grpc() as receiver,
        serving(*flags, "--otlp-traces-endpoint", receiver.endpoint) as (_, output),
        Client(url := url_in(output)) as client,
    ):
        yield SimpleNamespace(url=url, client=client, receiver=receiver)


def post(url, **options):
    """On a new connection, so that any gateway may get it."""
    return httpx.post(url, trust_env=False, timeout=120, **options)


def metrics(served):
    return httpx.get(f"{served.url}/metrics", trust_env=False).raise_for_status().text


def test_any_gateway_counts_the_requests_of_all(served):
    for _ in range(40):
        post(f"{served.url}/detokenize", json={"tokens": "none"})
    counted = 'http_requests_total{handler="/detokenize",method="POST",status="4xx"} 40.0'
    eventually(lambda: all(counted in metrics(served) for _ in range(8)))


@contextmanager
def prometheus(folder, target):
    job = {"job_name": "headrace", "static_configs": [{"targets": [target]}]}
    timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": timing, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with (
        subprocess.Popen(
            ["prometheus", *flags, f"--web.listen-address={address}"], stderr=subprocess.PIPE
        ) as server,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60) as api,
    ):
        try:
            assert any(b"ready to receive web requests" in line for line in server.stderr)
            yield lambda route, **query: api.get(route, params=query).raise_for_status().json()["data"]
        finally:
            server.terminate()


@needs_prometheus
def test_prometheus_answers_every_query_of_the_dashboard_and_runs_every_rule(served, tmp_path):
    variables = {"$__rate_interval": "5m", "$model_name": MODEL.replace('"', r"\""), "$instance": ".*"}
    queries = [re.sub(r"\$\w+", lambda name: variables[name[0]], each) for each in dashboard_queries()]

    def without_data():
        """The prompts overflow the device's cache, so they come back from host memory."""
        for letter in "abcdefgh":
            body = {"prompt": letter * 400, "max_tokens": 8, "ignore_eos": True, "speculative": True}
            post(f"{served.url}/v1/completions", json=body | {"temperature": 0}).raise_for_status()
        post(f"{served.url}/v1/completions", json={})
        return [each for each in queries if not ask("/query", query=each)["result"]]

    with prometheus(tmp_path, served.url.removeprefix("http://")) as ask:
        eventually(lambda: all("kv_tier_failures" in each for each in without_data()), timeout=120)
        assert ask("/label/model_name/values", **{"match[]": "headrace:model_replicas"}) == [MODEL]
        (group,) = ask("/rules")["groups"]
        assert [rule["health"] for rule in group["rules"]] == ["ok"] * len(alert_rules())
        assert "firing" not in [rule["state"] for rule in group["rules"]]
    lint = subprocess.run(
        ["promtool", "check", "metrics"], input=metrics(served), capture_output=True, text=True
    )
    of_vllms_names = r"should not contain ':'|vllm:iteration_tokens_total .*_total"
    assert [line for line in lint.stderr.splitlines() if not re.search(of_vllms_names, line)] == []


@needs_prometheus
def test_each_alert_fires_on_its_fault_and_none_on_a_healthy_cluster():
    cases = Path(__file__).with_name("alert_cases.yaml")
    done = subprocess.run(["promtool", "test", "rules", cases], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(re.findall(r'alertname="(\w+)"', cases.read_text())) == {
        each["alert"] for each in alert_rules()
    }


def test_a_trace_runs_from_the_caller_through_gateway_router_and_replica(served):
    trace, receiver = "1" * 32, served.receiver
    body = {"prompt": "Zanzibar", "max_tokens": 5, "ignore_eos": True, "n": 2, "context_key": "Zanzibar"}
    headers = {"traceparent": f"00-{trace}-{CALLERS_SPAN}-01", "tracestate": "a=Zanzibar"}
    post(f"{served.url}/v1/completions?Zanzibar", json=body, headers=headers).raise_for_status()
    eventually(lambda: sum(span.trace_id == trace for span in receiver.spans) == 11)
    (request,) = receiver.named("POST /v1/completions", trace)
    routes, attempts = receiver.named("route", trace), receiver.named("llm_request", trace)
    assert (request.role, request.parent) == ("gateway", CALLERS_SPAN)
    assert [(span.role, span.parent) for span in routes] == [("router", request.id)] * 2
    assert [(span.role, span.parent) for span in attempts] == [("replica", request.id)] * 2
    for phase in ("queue", "prefill", "decode"):
        assert {span.parent for span in receiver.named(phase, trace)} == {span.id for span in attempts}
    usage = [span.attributes["gen_ai.usage.completion_tokens"] for span in (request, *attempts)]
    assert usage == [10, 5, 5] and b"Zanzibar" not in receiver.received


def test_a_trace_survives_its_router_and_then_its_replica(served):
    trace, receiver, client = "2" * 32, served.receiver, served.client
    body = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "min_token_interval_ms": 1000}
    headers = {"traceparent": f"00-{trace}-{CALLERS_SPAN}-01"}
    (stream_id,) = post(f"{served.url}/v1/streams", json=body, headers=headers).json()["streams"]
    stream = client.attach(stream_id)
    next(stream)
    first = eventually(lambda: receiver.named("route", trace))[0].attributes["headrace.replica"]
    state = client.cluster()
    os.kill(state["router"]["pid"], signal.SIGKILL)
    eventually(lambda: len(receiver.named("route", trace)) == 2, timeout=120)  # adopted, from its record
    os.kill(next(each["pid"] for each in state["replicas"] if each["id"] == first), signal.SIGKILL)

    def moves():
        return [
            span for span in receiver.named("route", trace) if span.attributes["headrace.replica"] != first
        ]

    (moved,) = eventually(moves)
    url = f"{served.url}/v1/streams/{stream_id}"
    eventually(lambda: httpx.get(url, trust_env=False).json()["replica"] != first)
    stream.cancel()
    (attempt,) = eventually(lambda: receiver.named("llm_request", trace))
    (request,) = receiver.named("POST /v1/streams", trace)
    assert attempt.parent == moved.parent == request.id and attempt.attributes["headrace.resumed"]
    assert attempt.attributes["headrace.replica"] == moved.attributes["headrace.replica"]


@pytest.mark.parametrize("to_stdout", [False, pytest.param(True, marks=needs_proc)])
def test_the_request_log_outlives_the_command_and_no_collector_is_needed(model, tmp_path, to_stdout):
    flags, environment = ["--request-log", "/dev/stdout"] * to_stdout, {"XDG_STATE_HOME": str(tmp_path)}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags += ["--otlp-traces-endpoint", f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        with serving("--model", model, *flags, env=os.environ | environment) as (server, banner):
            for top_p in (1, 7):
                post(f"{url_in(banner)}/v1/completions", json={"prompt": "a", "top_p": top_p})
            server.terminate()
            output = server.stdout.read()
    path = tmp_path / "headrace/requests-default.jsonl"
    assert server.returncode == 0 and (str(path) in banner) == path.exists() != to_stdout
    lines = map(json.loads, re.findall(r"^\{.*", output if to_stdout else path.read_text(), re.M))
    assert [(line["status"], line.get("param")) for line in lines] == [(200, None), (400, "top_p")]


@needs_proc
def test_behind_serves_proxy_an_added_model_has_its_log_metrics_and_spans(model):
    """`cat` stands in for a pod's first process."""
    settings = {"model": str(model), "replicas": 1, "max_replicas": 1, "threads": 1, "routers": 1}
    settings |= {"api_key": "key", "models": [{"model": str(model), "served_model_name": "added"}]}
    trace, body = "3" * 32, {"model": "added", "prompt": "a", "max_tokens": 3, "ignore_eos": True}
    headers = {"authorization": "Bearer key", "traceparent": f"00-{trace}-{CALLERS_SPAN}-01"}
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first_process,
        over_grpc() as receiver,
        like_kuberay(
            settings,
            HEADRACE_REQUEST_LOG=f"/proc/{first_process.pid}/fd/1",
            HEADRACE_OTLP_TRACES_ENDPOINT=receiver.endpoint,
        ) as client,
        httpx.Client(base_url=client.address, headers=headers, trust_env=False, timeout=120) as http,
    ):
        eventually(lambda: "added" in [each["model"] for each in client.cluster()["replicas"]], timeout=180)
        eventually(lambda: "added" in client.models())
        http.post("/v1/completions", json=body).raise_for_status()
        line = json.loads(first_process.stdout.readline())
        assert (line["route"], line["model"], line["trace_id"]) == ("/v1/completions", "added", trace)
        eventually(lambda: receiver.named("llm_request", trace))
        for counted in (
            r'vllm:request_max_num_generation_tokens_sum{model_name="added"} 3.0',
            r'vllm:request_generation_tokens_sum{model_name="added",\S+ 3.0',
        ):
            eventually(lambda counted=counted: re.search(counted, http.get("/metrics").text))
