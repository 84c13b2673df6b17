"""Runs streams under faults, on real processes, and compares each with its undisturbed run."""

import argparse
import asyncio
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path

import httpx

from benchmarks import options
from benchmarks.chaos.callers import Seen, call, call_openai
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.requests import make_requests
from benchmarks.chaos.site import Json, Site, run_site
from benchmarks.chaos.verdict import Episode, complaint, delay, summarize
from benchmarks.toy_model import save_toy_model

CALLERS = 10
PACE = {"min_token_interval_ms": 50}  # so that streams are under way when a fault comes


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--streams", type=options.positive(int), default=1000, help="distinct ones; they repeat as needed")
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    add("--rounds", type=options.positive(int), default=3, help="each has every fault once")
    add("--replica-timeout-s", type=options.positive(float), default=10)
    add("--busy", action="store_true", help="for a busy machine: paces every stream, and judges no pause")
    add("--model", help="a SmolVLM; by default a random one of two layers")
    return parser.parse_args()


async def call_all(
    site: Site, requests: list[Json], numbers: Iterable[int], pace: Json, unpaced: int = 0
) -> list[Seen]:
    """Paced streams mostly wait in their outbox. An `unpaced` caller keeps the engines at work."""
    streams, numbers = [], (each % len(requests) for each in numbers)

    async def caller(fields: Json) -> None:
        for number in numbers:
            request = requests[number] | fields | {"idempotency_key": secrets.token_hex(8)}
            streams.extend(await call(site.client, number, request))

    async def openai_caller() -> None:
        async with httpx.AsyncClient(base_url=site.client.address, timeout=None, trust_env=False) as http:
            for _ in numbers if pace else ():
                streams.extend(await call_openai(http, 0, requests[0] | pace))  # a long one

    await asyncio.gather(openai_caller(), *map(caller, [pace] * CALLERS + [{}] * unpaced))
    return streams


async def disturb(site: Site, args: argparse.Namespace) -> list[Episode]:
    rng, episodes = random.Random(args.seed), []
    for _ in range(args.rounds):
        for fault in rng.sample(args.faults, len(args.faults)):
            await asyncio.sleep(rng.uniform(1, 2))
            began = time.monotonic()
            most_pause_s = await FAULTS[fault](site, rng)
            if fault == "kill_node" and most_pause_s is None:
                fault = "kill_routers_node"
            await site.state()
            await asyncio.sleep(1)
            episodes.append(Episode(fault, began, time.monotonic(), most_pause_s))
            print(f"{fault}: whole again after {time.monotonic() - began - 1:.1f} s", file=sys.stderr)
    return episodes


def is_idle(state: Json) -> bool:
    return not state["router"]["open"] and not any(each["kv_used_tokens"] for each in state["replicas"])


async def run(args: argparse.Namespace, folder: Path) -> int:
    (folder / "model").mkdir()
    model = args.model or str(save_toy_model(folder / "model"))
    requests = make_requests(args.streams, args.seed)
    async with run_site(
        folder, model=model, replica_timeout_s=args.replica_timeout_s, max_num_seqs=16
    ) as site:
        undisturbed = await call_all(site, requests, range(len(requests)), {})
        faults = asyncio.create_task(disturb(site, args))
        numbers = takewhile(lambda number: number < len(requests) or not faults.done(), count())
        episodes, streams = await asyncio.gather(
            faults, call_all(site, requests, numbers, PACE, int(not args.busy))
        )
        await site.state(is_idle)
        lasting = [key async for key in site.redis.scan_iter() if await site.redis.ttl(key) == -1]

    expected = {(each.request, each.index): each for each in undisturbed}
    complaints = [f"Redis key {key} never expires" for key in lasting]
    complaints += [
        f"Undisturbed request {each.request}: {each.failure}" for each in undisturbed if each.failure
    ]
    for seen in streams:
        late = "" if args.busy else delay(seen, episodes)
        if text := complaint(seen, expected[seen.request, seen.index], episodes) or late:
            during = ", ".join(each.fault for each in episodes if each.touches(seen))
            complaints.append(f"Request {seen.request}, stream {seen.result.id}, under {during}: {text}")
    print(summarize(streams, episodes), *complaints, sep="\n")
    print(f"\n{len(streams):,} streams under {len(episodes)} faults: {len(complaints)} broken promises")
    return int(bool(complaints))


def main() -> int:
    args = parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp") as folder:  # short, for Ray's sockets
        return asyncio.run(run(args, Path(folder)))


if __name__ == "__main__":
    options.run_main(main)
