"""Runs streams under faults, on real processes, and compares each with its undisturbed run."""

import argparse
import asyncio
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from itertools import count, takewhile
from pathlib import Path

import httpx

from benchmarks import options, report
from benchmarks.chaos.baseline import run_baseline, upgrade
from benchmarks.chaos.callers import Seen, call, call_in_background, call_openai
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.requests import make_requests
from benchmarks.chaos.site import Json, Site, run_site
from benchmarks.chaos.storage import run_storage
from benchmarks.chaos.transfers import tier_counts
from benchmarks.chaos.verdict import Episode, complaint, delay, is_idle, summarize
from benchmarks.toy_model import save_toy_model

CALLERS = 10
TIER_NAMES = ("host", "disk", "peer", "prefill")
PACE = {"min_token_interval_ms": 50}  # so that streams are under way when a fault comes
# So small that blocks go all the way down, and the disk's bound is reached.
TIERS = {
    "kv_cache_tokens": 6144,
    "kv_offloading_size": 0.004,
    "kv_offloading_dir_size": 0.03,
    "prefill_replicas": 1,
}
CHAT = {"messages": [{"role": "user", "content": "Count."}], "seed": 1, "max_tokens": 200, "ignore_eos": True}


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
    either = parser.add_mutually_exclusive_group().add_argument
    either("--sentinel", action="store_true", help="a Redis that fails over, in place of one that restarts")
    either(
        "--baseline", type=Path, metavar="CHECKOUT", help="begins with an upgrade from it; build its kernels"
    )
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

    async def openai_caller(send: Callable[..., Awaitable[list[Seen]]], number: int) -> None:
        async with httpx.AsyncClient(base_url=site.client.address, timeout=None, trust_env=False) as http:
            for _ in numbers if pace else ():
                streams.extend(await send(http, number, requests[number] | pace))

    long_ones = openai_caller(call_openai, 0), openai_caller(call_in_background, len(requests) - 1)
    await asyncio.gather(*long_ones, *map(caller, [pace] * CALLERS + [{}] * unpaced))
    return streams


async def disturb(
    site: Site, args: argparse.Namespace, baseline: asyncio.subprocess.Process | None
) -> list[Episode]:
    rng, episodes = random.Random(args.seed), []

    async def suffer(name: str, fault: Awaitable[float | None]) -> None:
        began = time.monotonic()
        most_pause_s = await fault
        await site.state()
        await asyncio.sleep(1)
        episodes.append(Episode(name, began, time.monotonic(), most_pause_s))
        print(f"{name}: whole again after {time.monotonic() - began - 1:.1f} s", file=sys.stderr)

    if baseline:
        await suffer("upgrade", upgrade(site, baseline))
    names = [name for name in args.faults if site.storage.allows(name)]
    for _ in range(args.rounds):
        for name in rng.sample(names, len(names)):
            await asyncio.sleep(rng.uniform(1, 2))
            await suffer(name, FAULTS[name](site, rng))
    return episodes


async def run(args: argparse.Namespace, folder: Path) -> int:
    (folder / "model").mkdir()
    model = args.model or str(save_toy_model(folder / "model"))
    requests = [*make_requests(args.streams, args.seed), CHAT]
    async with AsyncExitStack() as stack:
        storage = stack.enter_context(run_storage(folder, args.sentinel))
        settings = {"model": model, "replica_timeout_s": args.replica_timeout_s, "max_num_seqs": 16}
        settings |= TIERS | {"kv_offloading_dir": str(folder / "blocks")}
        site = await stack.enter_async_context(run_site(folder, storage, **settings))
        undisturbed = await call_all(site, requests, range(len(requests)), {})
        baseline = args.baseline and await stack.enter_async_context(run_baseline(site, args.baseline))
        faults = asyncio.create_task(disturb(site, args, baseline))
        numbers = takewhile(lambda number: number < len(requests) or not faults.done(), count())
        episodes, streams = await asyncio.gather(
            faults, call_all(site, requests, numbers, PACE, int(not args.busy))
        )
        await site.state(is_idle)
        lasting, counts = await storage.lasting_keys(), await tier_counts(site)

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
    rows = ([tier, str(counts["hit_tokens", tier]), str(counts["failures", tier])] for tier in TIER_NAMES)
    print(report.table(["Tier", "Tokens given", "Copies that failed"], rows), end="\n\n")
    print(summarize(streams, episodes), *complaints, sep="\n")
    print(f"\n{len(streams):,} streams under {len(episodes)} faults: {len(complaints)} broken promises")
    return int(bool(complaints))


def main() -> int:
    args = parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp") as folder:  # short, for Ray's sockets
        return asyncio.run(run(args, Path(folder)))


if __name__ == "__main__":
    options.run_main(main)
