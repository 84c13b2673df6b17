"""A worker's side of the protocol, one JSON value to a line. Standard library only.

The worker writes "ready" once its model is loaded. Then it reads a workload's callers, runs them and
writes their timings, until its input closes. In between it blocks on that read and uses no CPU.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import NamedTuple, Protocol

from benchmarks.timing import Timing
from benchmarks.workloads import Callers, Request

Run = Callable[[Callers], list[Timing]]
_request_ids = itertools.count()


class Progress(NamedTuple):
    request_id: int
    num_tokens: int
    finished: bool


class Stepper(Protocol):
    """An engine with continuous batching."""

    def add(self, request_id: int, request: Request) -> None: ...

    def step(self) -> list[Progress]: ...


def serve(load: Callable[[], Run]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not reach the replies
    run = load()
    print(json.dumps("ready"), file=replies, flush=True)
    for line in sys.stdin:
        callers = [[Request(**fields) for fields in caller] for caller in json.loads(line)]
        print(json.dumps(run(callers), default=asdict), file=replies, flush=True)


def run_steps(stepper: Stepper, callers: Callers) -> list[Timing]:
    timings: list[list[Timing]] = [[] for _ in callers]
    running: dict[int, tuple[Iterator[Request], list[Timing]]] = {}

    def send_next(turns: Iterator[Request], history: list[Timing]) -> None:
        if request := next(turns, None):
            request_id = next(_request_ids)
            running[request_id] = turns, history
            history.append(Timing(time.perf_counter(), len(request.prompt)))
            stepper.add(request_id, request)

    for caller, history in zip(callers, timings, strict=True):
        send_next(iter(caller), history)
    while running:
        progress = stepper.step()
        now = time.perf_counter()
        for request_id, num_tokens, finished in progress:
            _, history = running[request_id]
            if num_tokens:
                history[-1].add_tokens(num_tokens, now)
            if finished:
                send_next(*running.pop(request_id))
    return [timing for history in timings for timing in history]
