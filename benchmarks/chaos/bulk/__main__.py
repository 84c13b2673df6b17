"""Runs many streams under many faults, without Ray, and compares each with its undisturbed run."""

import argparse
import asyncio
import random
import secrets
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from itertools import count, takewhile
from pathlib import Path

import uvloop

from benchmarks import options
from benchmarks.chaos.bulk.cluster import Cluster
from benchmarks.chaos.bulk.faults import FAULTS, Site
from benchmarks.chaos.callers import Seen, call
from benchmarks.chaos.requests import Json, make_requests
from benchmarks.chaos.site import Relay
from benchmarks.chaos.storage import run_storage
from benchmarks.chaos.verdict import Episode, complaint, is_idle, summarize
from benchmarks.toy_model import save_byte_model
from headrace import AsyncClient
from headrace.settings import Settings

_DISTINCT_STREAMS = 300
_PACE = {"min_token_interval_ms": 40}  # so that streams are under way when a fault comes
_PROGRESS_S = 30


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos.bulk", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--streams", type=options.positive(int), default=100_000, help="at least")
    add("--count", type=options.positive(int), default=1000, help="of faults, at least")
    add(
        "--minutes",
        type=options.positive(float),
        default=120,
        help="at most; SIGTERM too ends it with a verdict",
    )
    add("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    add("--interval-s", type=options.positive(float), default=0.5, help="between faults, on average")
    add("--callers", type=options.positive(int), default=48)
    add("--sentinel", action="store_true", help="a Redis that fails over, in place of one that restarts")
    return parser.parse_args()


def short_requests(seed: int) -> list[Json]:
    """Most ask for several streams, and few for long ones."""
    requests = [each for each in make_requests(_DISTINCT_STREAMS, seed) if "images" not in each]
    requests = [each for each in requests if len(each["prompt"]) < 1000]  # no documents
    rng = random.Random(seed)
    for request in requests:
        request["max_tokens"] = rng.randint(4, 16) if rng.random() < 0.95 else 60
        request["n"] = rng.choice([1, 4, 8])
    return requests


async def call_all(
    clients: list[AsyncClient], requests: list[Json], numbers: Iterable[int], note: Callable[[Seen], None]
) -> None:
    """A caller for each client. Every other one reads paced streams."""

    async def caller(client: AsyncClient, fields: Json) -> None:
        for number in numbers:
            number %= len(requests)
            request = requests[number] | fields | {"idempotency_key": secrets.token_hex(8)}
            for seen in await call(client, number, request):
                note(seen)

    await asyncio.gather(*(caller(each, _PACE if i % 2 else {}) for i, each in enumerate(clients)))


async def disturb(
    site: Site, args: argparse.Namespace, episodes: list[Episode], goes_on: Callable[[], bool]
) -> None:
    locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
    names = [name for name in args.faults if site.storage.allows(name)]

    async def run(name: str) -> None:
        episodes.append(episode := Episode(name, time.monotonic()))
        await FAULTS[name].run(site)
        episode.ended = time.monotonic()
        for part in FAULTS[name].parts:
            locks[part].release()

    async with asyncio.TaskGroup() as faults:
        while goes_on():
            (name,) = site.rng.choices(names, [FAULTS[each].weight for each in names])
            parts = FAULTS[name].parts
            if len(parts) == 1 and locks[parts[0]].locked():  # one of several parts waits for them
                await asyncio.sleep(args.interval_s / 2)
                continue
            for part in parts:
                await locks[part].acquire()
            faults.create_task(run(name))
            await asyncio.sleep(site.rng.uniform(0, 2 * args.interval_s))


class Judge:
    """Judges each stream as it ends, and keeps only what the summary needs of it."""

    def __init__(self) -> None:
        self.expected: dict[tuple[int, int], Seen] = {}
        self.streams: list[Seen] = []
        self.episodes: list[Episode] = []
        self.num_broken, self._progress_due = 0, 0.0

    def expect(self, seen: Seen) -> None:
        self.expected[seen.request, seen.index] = seen
        if seen.failure:
            self.complain(f"Undisturbed request {seen.request}: {seen.failure}")

    def judge(self, seen: Seen) -> None:
        if text := complaint(seen, self.expected[seen.request, seen.index], self.episodes):
            during = ", ".join(each.fault for each in self.episodes if each.touches(seen))
            self.complain(f"Request {seen.request}, stream {seen.result.id}, under {during}: {text}")
        seen.result.tokens.clear()
        self.streams.append(seen)
        if time.monotonic() > self._progress_due:
            self._progress_due = time.monotonic() + _PROGRESS_S
            print(self, file=sys.stderr)

    def complain(self, text: str) -> None:
        self.num_broken += 1
        print(text, flush=True)

    def __str__(self) -> str:
        counts = f"{len(self.streams):,} streams under {len(self.episodes):,} faults"
        return f"{counts}: {self.num_broken} broken promises"


async def run(args: argparse.Namespace, folder: Path) -> int:
    requests, judge = short_requests(args.seed), Judge()
    async with AsyncExitStack() as stack:
        storage = stack.enter_context(run_storage(folder, args.sentinel))
        model = str(save_byte_model(folder / "model"))
        limits = {"threads": 1, "kv_cache_tokens": 8192, "max_num_seqs": 48, "replica_timeout_s": 4}
        settings = Settings(model=model, redis_url=storage.url, stream_ttl_s=90, kv_transfer=False, **limits)
        cluster = Cluster(folder, settings)
        site = Site(folder, settings, cluster, Relay(cluster.port), storage, random.Random(args.seed))
        stack.callback(lambda: site.cluster.stop())
        await cluster.start()
        address = await stack.enter_async_context(site.relay.listening())
        # Most read from Redis, since a connection for each stream would cost more than all the rest.
        over_http = await stack.enter_async_context(AsyncClient(address))
        from_redis = await stack.enter_async_context(AsyncClient(address, redis_url=storage.url))
        clients = [over_http if i < args.callers / 8 else from_redis for i in range(args.callers)]
        await call_all(clients, requests, iter(range(len(requests))), judge.expect)

        loop, is_over = asyncio.get_running_loop(), asyncio.Event()
        loop.call_later(60 * args.minutes, is_over.set)
        loop.add_signal_handler(signal.SIGTERM, is_over.set)

        def goes_on() -> bool:
            is_short = len(judge.streams) < args.streams or len(judge.episodes) < args.count
            return is_short and not is_over.is_set()

        faults = asyncio.create_task(disturb(site, args, judge.episodes, goes_on))
        numbers = takewhile(lambda _: not faults.done(), count())
        await asyncio.gather(faults, call_all(clients, requests, numbers, judge.judge))
        for text in await leftovers(over_http, site):
            judge.complain(text)
    print(summarize(judge.streams, judge.episodes), f"\n{judge}", sep="\n")
    return int(bool(judge.num_broken))


async def leftovers(client: AsyncClient, site: Site) -> list[str]:
    found = [f"Redis key {key} never expires" for key in await site.storage.lasting_keys()]
    found += [
        f"{each.socket.name} died unasked" for each in site.cluster.actors if not each.process.is_alive()
    ]
    for _ in range(60):
        if is_idle(state := await client.cluster()):
            return found
        await asyncio.sleep(0.5)
    return [*found, f"The cluster is not idle at the end: {state}"]


def main() -> int:
    args = parse_args()
    with tempfile.TemporaryDirectory(prefix="headrace-", dir="/tmp") as folder:  # short, for the sockets
        status = uvloop.run(run(args, Path(folder)))
        if status:
            print(Path(folder, "actors.log").read_text()[-20_000:], file=sys.stderr)
        return status


if __name__ == "__main__":
    options.run_main(main)
