"""Measures a step's host time and the device's idle share: a replica and Redis, on a stand-in device."""

import argparse
import asyncio
import gc
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import options, report
from benchmarks.stand_in import StandIn, make_engine
from benchmarks.timing import BenchmarkError
from benchmarks.workloads import Tokens
from headrace.deploy.redis_server import redis_socket, start_redis
from headrace.engine.config import EngineConfig
from headrace.models.files import fetch_model
from headrace.protocol.spec import SamplingParams, StreamSpec
from headrace.replica.preparation import Preparation
from headrace.replica.worker import Worker
from headrace.streams.keys import Keyspace
from headrace.streams.store import Store
from headrace.text.tokenizer import Tokenizer

SAMPLING = SamplingParams(temperature=0.8, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2)
TEXT = Path(__file__).parents[1] / "LICENSE"


class Case(NamedTuple):
    prompt_tokens: int
    output_tokens: int | None  # then the next request takes its place; None outlasts the measurement


CASES = {"256": Case(256, None), "8k": Case(8192, None), "mixed": Case(256, 256)}


class Reading(NamedTuple):
    clock_s: float
    engine_s: float
    process_s: float
    busy_s: float
    num_steps: int
    num_tokens: int


async def measure(
    case: Case, step_ms: float, args: argparse.Namespace, folder: Path, url: str
) -> dict[str, float]:
    tokenizer, store = Tokenizer(folder), Store(Keyspace(url, secrets.token_hex(4)))
    device = StandIn(step_ms / 1000, tokenizer.encode(TEXT.read_text()))
    longest = case.output_tokens or 2 * (args.steps + args.streams) + 2000
    config = EngineConfig(
        max_model_len=case.prompt_tokens + longest,
        kv_cache_tokens=args.streams * (case.prompt_tokens + longest + 16),
        max_num_seqs=args.streams,
        max_num_batched_tokens=8192,
    )
    engine = make_engine(folder, config, device)
    others = set(threading.enumerate())
    worker = Worker(engine, tokenizer, Preparation(engine, tokenizer, [2]), store, "bench", "replica", "node")
    (thread,) = (each for each in set(threading.enumerate()) - others if each.name == "engine")

    # All are stored beforehand, so that the process does only a replica's work. First replies end in turn.
    lengths = [
        longest * (1 + i) // args.streams if case.output_tokens else longest for i in range(args.streams)
    ]
    lengths += [longest] * (args.streams * (args.steps + 300) // longest if case.output_tokens else 0)
    fingerprint, tokens, stream_ids = engine.runner.info.fingerprint, Tokens(tokenizer.num_ids), []
    for length in lengths:
        stream_ids.append(secrets.token_hex(16))
        prompt = tokens.draw(case.prompt_tokens)
        await store.create(
            [StreamSpec(stream_ids[-1], 0, fingerprint, time.time(), prompt, length, SAMPLING)]
        )
    gc.collect()
    gc.freeze()  # as the replica's actor does

    async def call(queue: Iterator[str]) -> None:
        for stream_id in queue:
            if over := await worker.take(stream_id):
                await asyncio.shield(over)

    async def read_after(num_steps: int) -> Reading:
        last = device.num_steps + num_steps
        while device.num_steps < last:
            if not engine.has_work:
                raise BenchmarkError("the streams ended before the measurement did")
            await asyncio.sleep(0.05)
        engine_s = time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))
        return Reading(
            time.perf_counter(),
            engine_s,
            time.process_time(),
            device.busy_s,
            device.num_steps,
            device.num_tokens,
        )

    queue = iter(stream_ids)
    callers = [asyncio.create_task(call(queue)) for _ in range(args.streams)]
    while (engine.slots.gap == 1).sum() < (0.9 if case.output_tokens else 1) * args.streams:
        await asyncio.sleep(0.02)
        worker.check_health()
        if any(caller.done() for caller in callers):
            raise BenchmarkError("the streams ended before all could run at once")
    first, last = await read_after(20), await read_after(args.steps)
    worker.stop()
    for caller in callers:
        caller.cancel()
    await store.redis.flushdb()
    gc.unfreeze()
    spent = Reading(*(after - before for before, after in zip(first, last, strict=True)))
    return {
        "Tokens a step": spent.num_tokens / spent.num_steps,
        "Engine, ms a step": 1000 * spent.engine_s / spent.num_steps,
        "Replica, µs a token": 1e6 * spent.process_s / spent.num_tokens,
        "Device idle, %": 100 * max(1 - spent.busy_s / spent.clock_s, 0),
    }


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.step", description=__doc__)
    add = parser.add_argument
    add("--step-ms", nargs="+", type=options.positive(float), default=[6, 10, 20])
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(CASES),
        help="a context's length, or requests that come and go",
    )
    add("--streams", type=options.positive(int), default=256)
    add("--steps", type=options.positive(int), default=500)
    add("--rounds", type=options.positive(int), default=3)
    args = parser.parse_args()
    folder, rows = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct"), []
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, start_redis(Path(directory)) as server:
        url = f"unix://{redis_socket(Path(directory))}"
        try:
            for name, step_ms in ((name, each) for name in args.cases for each in args.step_ms):
                rounds = [
                    asyncio.run(measure(CASES[name], step_ms, args, folder, url)) for _ in range(args.rounds)
                ]
                rows.append(
                    [
                        name,
                        f"{step_ms:g}",
                        *(f"{median(each[key] for each in rounds):.2f}" for key in rounds[0]),
                    ]
                )
        finally:
            server.kill()
    print(report.table(["Case", "Step, ms", *rounds[0]], rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
