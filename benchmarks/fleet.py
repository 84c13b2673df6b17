"""Measures the router, on real Redis, among hundreds of stand-in replicas that only report."""

import argparse
import asyncio
import gc
import heapq
import multiprocessing
import random
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import quantiles

from benchmarks import options, report
from headrace.deploy.redis_server import redis_socket, start_redis
from headrace.protocol.cluster import Assignments, ModelInfo, ReplicaStatus, Report, Ticket
from headrace.router.dispatcher import Dispatcher
from headrace.router.policy import Policy
from headrace.router.roster import Member, Roster
from headrace.router.supervisor import Supervisor
from headrace.router.view import ReplicaView
from headrace.router.waiting import Entry
from headrace.streams.exchange import command
from headrace.streams.keys import Keyspace
from headrace.streams.store import Store

TICK_S, HEARTBEAT_TICKS = 0.01, 25
NUM_SYSTEM_PROMPTS, SYSTEM_BLOCKS, OWN_BLOCKS = 20, 32, 32


async def play_replicas(keyspace: Keyspace, count: int, num_slots: int, lifetime_s: float) -> None:
    store, model = Store(keyspace), ModelInfo("weights", 1, 1)
    statuses = [
        ReplicaStatus(str(i), "", 0, "", "", "", 1, 1 << 20, max_num_seqs=num_slots) for i in range(count)
    ]
    news: defaultdict[int, defaultdict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    ends: list[tuple[float, int, str, int]] = []
    numbers = [0] * count

    def take(replica: int, message: bytes | None) -> None:
        if assignments := message and Assignments.from_json(message):
            news[replica]["taken"] |= assignments.run
            for stream in assignments.run.items():
                heapq.heappush(
                    ends, (time.monotonic() + lifetime_s * random.uniform(0.5, 1.5), replica, *stream)
                )

    subscriber, tick = store.subscriber(), 0
    with ExitStack() as listening:
        for replica in range(count):
            listening.enter_context(
                subscriber.listen(keyspace.assignments(str(replica)), partial(take, replica))
            )
        while True:
            await asyncio.sleep(TICK_S - time.monotonic() % TICK_S)
            due = set(range((tick := tick + 1) % HEARTBEAT_TICKS, count, HEARTBEAT_TICKS))
            while ends and ends[0][0] < time.monotonic():
                _, replica, stream_id, turn = heapq.heappop(ends)
                news[replica]["ended"][stream_id] = turn
                due.add(replica)
            reports = []
            for replica in due:
                told = Report(statuses[replica], model, number=numbers[replica], **news.pop(replica, {}))
                reports.append(command(keyspace.publish, keyspace.reports_channel("bench"), told.to_json()))
                numbers[replica] += 1
            await store.redis.execute_all(reports)


def run_replicas(keyspace: Keyspace, count: int, num_slots: int, lifetime_s: float) -> None:
    asyncio.run(play_replicas(keyspace, count, num_slots, lifetime_s))


class TimedPolicy(Policy):
    began = 0.0

    def choose(self, ticket: Ticket, waited_s: float = 0) -> ReplicaView | None:
        self.began = time.perf_counter()
        return super().choose(ticket, waited_s)


class TimedDispatcher(Dispatcher):
    placements: list[float]  # from choosing to the assignment
    waits: list[float]  # from the submission

    def _place(self, entry: Entry, member: Member) -> None:
        super()._place(entry, member)
        self.placements.append(time.perf_counter() - member.policy.began)
        self.waits.append(time.monotonic() - entry.since)


async def measure(
    keyspace: Keyspace, count: int, num_open: int, args: argparse.Namespace
) -> dict[str, float]:
    store, roster = Store(keyspace), Roster(10, lambda _: True, TimedPolicy)
    dispatcher = TimedDispatcher(store, roster, lambda _: asyncio.Future(), max_queued=num_open)
    dispatcher.placements, dispatcher.waits = [], []
    Supervisor(dispatcher, store, "bench", "router", beat_s=0.5)
    async with asyncio.timeout(60):
        while len(roster.ready()) < count:
            await asyncio.sleep(0.1)
    prefixes = [[random.randbytes(16) for _ in range(SYSTEM_BLOCKS)] for _ in range(NUM_SYSTEM_PROMPTS)]

    async def offer(seconds: float) -> None:
        began, sent = time.monotonic(), 0
        while (elapsed := time.monotonic() - began) < seconds:
            for _ in range(int(elapsed * args.rate) - sent):
                name, sent = random.randbytes(16).hex(), sent + 1
                hashes = random.choice(prefixes) + [random.randbytes(16) for _ in range(OWN_BLOCKS)]
                dispatcher.submit([Ticket(name, 16 * len(hashes), hashes, "", name, fingerprint="weights")])
            await asyncio.sleep(TICK_S / 2)

    await offer(1.5 * num_open / args.rate)
    gc.freeze()
    dispatcher.placements, dispatcher.waits, cpu_s = [], [], time.process_time()
    await offer(args.seconds)
    figures = {"Open streams": len(dispatcher.open), "Requests/s": len(dispatcher.waits) / args.seconds}
    figures["Router CPU, µs a request"] = 1e6 * (time.process_time() - cpu_s) / len(dispatcher.waits)
    for name, samples in (("Placement", dispatcher.placements), ("In the router", dispatcher.waits)):
        cuts = quantiles(samples, n=100)
        figures |= {f"{name}, µs: p50": 1e6 * cuts[49], f"{name}, µs: p99": 1e6 * cuts[98]}
    await dispatcher.tasks.close()
    gc.unfreeze()
    return figures


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--replicas", nargs="+", type=options.positive(int), default=[8, 64, 512])
    add("--streams", type=options.positive(int), default=40, help="open on each replica, of 64 slots")
    add("--rate", type=options.positive(float), default=1500, help="requests a second")
    add("--seconds", type=options.positive(float), default=10)
    args = parser.parse_args()
    columns = []
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, start_redis(Path(directory)) as server:
        try:
            for count in args.replicas:
                keyspace = Keyspace(f"unix://{redis_socket(Path(directory))}", f"fleet-{count}")
                facts = keyspace, count, 64, count * args.streams / args.rate
                replicas = multiprocessing.get_context("spawn").Process(target=run_replicas, args=facts)
                replicas.start()
                try:
                    columns.append(asyncio.run(measure(keyspace, count, count * args.streams, args)))
                finally:
                    replicas.kill()
        finally:
            server.kill()
    rows = ([name, *(f"{each[name]:,.0f}" for each in columns)] for name in columns[0])
    print(report.table(["Replicas", *map(str, args.replicas)], rows))
    return 0


if __name__ == "__main__":
    options.run_main(main)
