import json
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report, rounds, targets
from benchmarks.timing import BenchmarkError
from benchmarks.workloads import Request, Tokens

CALLERS = [[Request([5, 6, 7], 4), Request([5, 6, 7, 8, 9], 2)], [Request([9], 3)]]


@contextmanager
def mock_server(fault=None, prompts=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.1 200 OK\r\n\r\n{"data": [{"id": "mock"}]}')

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if prompts is not None:
                prompts.append(request["prompt"])
            if fault == "busy":
                self.wfile.write(b"HTTP/1.1 429 Too Many Requests\r\n\r\nqueue full")
                return
            usage = {
                "prompt_tokens": len(request["prompt"]) + (fault == "extra prompt token"),
                "completion_tokens": request["max_tokens"] - (fault == "short"),
            }
            events = [{"choices": [{"text": text}]} for text in ["", *"x" * usage["completion_tokens"]]]
            if fault != "cut off":
                events.append({"choices": [], "usage": usage})
            body = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"])
            parts = [body[start : start + 23] for start in range(0, len(body), 23)]  # splits events
            framed = "".join(f"{len(part):x}\r\n{part}\r\n" for part in [*parts, ""])
            self.wfile.write(f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{framed}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with targets.server(f"http://127.0.0.1:{server.server_port}/v1") as target:
                yield target
        finally:
            server.shutdown()


def test_each_chunk_with_text_is_timed():
    with mock_server() as target:
        first, second, other = target.run(CALLERS)
    assert [len(timing.chunks) for timing in (first, second, other)] == [4, 2, 3]
    assert first.sent < first.chunks[0] <= first.ended <= second.sent
    assert target.pid in (os.getpid(), None)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("short", "got 3 in and 3 out"),
        ("extra prompt token", "got 4 in and 4 out"),
        ("cut off", "without its usage"),
        ("busy", "429 Too Many Requests: queue full"),
    ],
)
def test_other_work_than_was_asked_for_is_caught(fault, message):
    with mock_server(fault) as target, pytest.raises(BenchmarkError, match=message):
        target.run(CALLERS)


def test_a_worker_that_cannot_start_is_reported():
    with pytest.raises(BenchmarkError, match="exited with status 1"), targets.worker("missing"):
        pass


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_targets_get_the_same_ids_and_a_failed_one_gets_no_rate(monkeypatch, one_at_a_time):
    monkeypatch.setattr(rounds, "SETTLE_S", 0)
    ours, theirs = [], []
    entrants = [
        rounds.Entrant("headrace", "headrace", partial(mock_server, prompts=ours)),
        rounds.Entrant("honest", "peer", partial(mock_server, prompts=theirs)),
        rounds.Entrant("short", "peer", partial(mock_server, "short")),
    ]
    rounds.run_rounds(entrants, ["solo"], Tokens(1000), 2, one_at_a_time)
    ours, theirs = ([prompt for prompt in prompts if len(prompt) == 64] for prompts in (ours, theirs))
    assert ours == theirs and ours[0] != ours[1]

    results = {"model": "m", "rounds": 2, "scale": 1, "machine": {"cpu": "<cpu>", "cores": 2}}
    results |= report.summarize(entrants, ["solo"])
    rate = {name: results["targets"][name]["workloads"]["solo"]["rate"] for name in ("headrace", "honest")}
    assert results["workloads"]["solo"] == {
        "best_peer": "honest",
        "ratios": {"honest": rate["headrace"] / rate["honest"]},
    }
    assert "short failed on solo" in report.markdown(results)
    ElementTree.fromstring(chart.draw(results))
