import ipaddress
import os
import re
import signal
import socket
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import redis

from headrace import Client, StartupError, UnavailableError, local
from tests.cli.running import run, serving, survivors, url_in
from tests.serving import eventually, sse_data


def connections(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield from process.net_connections()


def each_gateways_view(url):
    """The cluster and its metrics, by the gateway that a new connection found, once both have been."""
    views = {}
    while len(views) < 2:
        with httpx.Client(base_url=url, trust_env=False) as http:
            state = http.get("/v1/cluster").json()
            views[state["gateway"]["pid"]] = state["router"]["pid"], http.get("/metrics").text
    return views.values()


def test_two_gateways_serve_on_loopback_and_sigterm_drains_them_and_leaves_nothing(served, smollm):
    """It ends that shared cluster, whose other tests are in tests/api and so come before it."""
    server, output = served.process, served.output
    assert "cpu back end" in output and "slow path" not in output
    client = Client(url := url_in(output))
    assert client.generate("Hi", max_tokens=2).finish_reason == "length"
    processes = psutil.Process(server.pid).children(recursive=True)
    for connection in (each for each in connections(processes) if each.raddr):
        address = ipaddress.ip_address(connection.raddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
    counted = r"vllm:generation_tokens_total\S+ [1-9]"
    eventually(lambda: all(re.search(counted, metrics) for _, metrics in each_gateways_view(url)))
    store = redis.Redis(unix_socket_path=re.search(r"-s (\S+)", output)[1], protocol=2)
    with store, client.stream("Hi", ignore_eos=True, max_tokens=99, min_token_interval_ms=900) as stream:
        next(stream)
        store.client_kill_filter(_type="pubsub")  # of the gateways, only the one that relays it has one
    failed = r'redis_errors_total{process="gateways"} [1-9]'
    eventually(lambda: all(re.search(failed, metrics) for _, metrics in each_gateways_view(url)))
    assert len({router for router, _ in each_gateways_view(url)}) == 1
    with (
        pytest.raises(StartupError, match="already in use"),
        local(smollm, port=httpx.URL(url).port, gateways=2),
    ):
        pass

    paced = {"max_tokens": 12, "ignore_eos": True, "min_token_interval_ms": 250}
    streams = client.fan_out("Hi", **paced)
    body = paced | {"prompt": "Hi", "stream": True}
    with streams, httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as reply:
        server.terminate()
        eventually(
            lambda: all(httpx.get(f"{url}/ready", trust_env=False).status_code == 503 for _ in range(8))
        )
        with pytest.raises(UnavailableError, match="shutting down"):
            client.submit("Hi")
        assert streams.results()[0].finish_reason == "length"
        assert sse_data(reply.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
    assert server.wait(20) == 0  # before the limit
    assert len(processes) > 5 and survivors(processes) == []
    assert not Path(re.search(r"-s (\S+)", output)[1]).parent.exists()


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_an_interrupted_start_leaves_nothing(smollm, number):
    with serving("--model", smollm, until="Loading") as (server, _):
        processes = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(number)
        assert "Traceback" not in server.communicate(timeout=120)[0]
    eventually(lambda: survivors(processes) == [])


@pytest.mark.slow
def test_a_replica_that_cannot_start_is_one_line_and_leaves_nothing(smollm):
    with serving("--model", smollm, "--max-model-len", 99999, until="Loading") as (server, _):
        processes = psutil.Process(server.pid).children(recursive=True)
        rest = server.stdout.read()
        assert server.wait() == 1
    assert rest == "headrace: --max-model-len 99999 is above the model's context of 8192.\n"
    assert survivors(processes) == []


def test_the_usual_mistakes_are_one_line_before_ray_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        mistakes = [
            (["--port", taken.getsockname()[1]], "Address already in use"),
            (["--model", "nobody/no-such-model"], "'nobody/no-such-model' is not a folder"),
            (["--model", tmp_path], "has no config.json"),
            (["--redis-url", f"redis://:hunter2@{closed}"], f"Cannot use Redis at {closed}"),
            (["--redis-url", "hunter2"], "must look like redis://"),
            (["--address", closed], "Cannot reach Ray"),
            (["--host", "0.0.0.0"], "needs --api-key"),
            (["--detach"], "needs --address and --redis-url"),
            (["--replicas", "two"], "`replicas` is invalid"),
        ]
        for arguments, cause in mistakes:
            done = run("serve", "--port", 0, *arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"})
            (line,) = [line for line in done.stderr.splitlines() if not line.startswith("Fetching")]
            assert done.returncode == 1 and cause in line and "hunter2" not in line
