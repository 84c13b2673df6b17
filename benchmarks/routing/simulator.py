"""Simulated replicas behind a real policy, and the bounds to compare it with.

The policy knows only what a router does: loads four times a second, and a stream's blocks when it ends.
"""

import heapq
import math
import struct
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.routing.replica import Cache, Prefill, Replica
from benchmarks.routing.trace import TRACE_BLOCK, Arrival
from benchmarks.timing import percentile
from headrace.protocol.blocks import is_sampled
from headrace.protocol.cluster import Ticket
from headrace.router.policy import Policy
from headrace.router.view import ReplicaView

_REPORT_S = 0.25
_pack = struct.Struct("<q").pack


class Setting(NamedTuple):
    replicas: int = 8
    cache_tokens: int = 2000 * TRACE_BLOCK
    tokens_per_s: float = 7000
    block_size: int = TRACE_BLOCK
    keyed: bool = False  # each conversation has a context key
    scheduler: str = "fifo"
    host_tokens: int = 0
    # How many times as fast as computing a load is.
    host_speedup: float = 10
    peer_speedup: float = 0  # 0: replicas do not pull


class _Load(NamedTuple):
    ticket: Ticket
    arrived: float
    ends: float
    depth: int


@dataclass(slots=True)
class Outcome:
    prompt_tokens: int = 0
    hit_tokens: int = 0
    first_token_s: list[float] = field(default_factory=list)
    decision_s: list[float] = field(default_factory=list)
    busiest: float = 1.0  # its computed tokens over the mean

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens

    def count(self, num_tokens: int, hit_tokens: int, first_token_s: float) -> None:
        self.prompt_tokens += num_tokens
        self.hit_tokens += hit_tokens
        self.first_token_s.append(first_token_s)

    def first_token(self, percent: float) -> float:
        return percentile(self.first_token_s, percent)


def _ticket(arrival: Arrival, setting: Setting) -> Ticket:
    parts = TRACE_BLOCK // setting.block_size
    hashes = [_pack(hash((arrival.copy, each, part))) for each in arrival.ids for part in range(parts)]
    if setting.host_tokens and parts == 1:  # so large a block always has a sampled one in it
        hashes = [each[:1] + b"\0" + each[1:] for each in hashes]
    context = f"{arrival.copy} {arrival.ids[:2]}" if setting.keyed else ""
    return Ticket("", arrival.num_tokens, hashes[: -(-arrival.num_tokens // setting.block_size)], context)


class _Cluster:
    """Its replicas are never full, so no stream waits in the router. Each runs one load at a time."""

    def __init__(self, policy: Policy, setting: Setting, capacity: int) -> None:
        count, rate, block_size = setting.replicas, setting.tokens_per_s, setting.block_size
        self.outcome, self._policy, self._setting = Outcome(), policy, setting
        self.replicas = [
            Replica(setting.cache_tokens // block_size, block_size, rate, setting.scheduler)
            for _ in range(count)
        ]
        self._hosts = [Cache(setting.host_tokens // block_size) for _ in range(count)]
        self._views = [ReplicaView(str(number), capacity, rate) for number in range(count)]
        self._changes: list[tuple[float, int]] = []  # a heap of times and replicas, some out of date
        self._loads: list[deque[_Load]] = [deque() for _ in range(count)]
        self._reported_at = 0.0
        rates = {"host": round(setting.host_speedup * rate), "peer": round(setting.peer_speedup * rate)}
        for view in self._views:
            policy.add(view)
            policy.sources.set_roles(view, serves_blocks=bool(setting.peer_speedup), prefills=False)
            policy.sources.set_rates(view, rates)

    def submit(self, ticket: Ticket, now: float) -> None:
        self.run_until(now)
        if now >= self._reported_at + _REPORT_S:
            self._reported_at = now
            for number in range(len(self._views)):
                self._report(number, now, [], [])
        began = time.thread_time()
        view = self._policy.choose(ticket, 0)
        assert view is not None
        plan = self._policy.plan_prefill(ticket, view)
        self._policy.open(ticket, view, plan)
        self.outcome.decision_s.append(time.thread_time() - began)
        self._load_or_start(ticket, int(view.id), plan.source, now)

    def run_until(self, end: float) -> None:
        while self._changes and self._changes[0][0] <= end:
            now, number = heapq.heappop(self._changes)
            replica, loads = self.replicas[number], self._loads[number]
            if now == replica.next_change:
                for prefill in replica.step():
                    self._finish(prefill, number, now)
            elif loads and now == loads[0].ends:
                load = loads.popleft()
                replica.start(load.ticket, load.arrived, now, load.depth)
            else:
                continue
            if math.isfinite(replica.next_change):
                heapq.heappush(self._changes, (replica.next_change, number))

    def _load_or_start(self, ticket: Ticket, number: int, source: ReplicaView | None, now: float) -> None:
        setting, replica, loads = self._setting, self.replicas[number], self._loads[number]
        on_device = replica.cache.depth(ticket.block_hashes)
        own = self._depth(ticket, number)
        depth = max(own, self._depth(ticket, int(source.id))) if source else own
        if depth == on_device:
            replica.start(ticket, now, now)
            return heapq.heappush(self._changes, (replica.next_change, number))
        cost = (own - on_device) / setting.host_speedup + (depth - own) / (setting.peer_speedup or 1)
        ends = (loads[-1].ends if loads else now) + cost * setting.block_size / setting.tokens_per_s
        loads.append(_Load(ticket, now, ends, depth))
        heapq.heappush(self._changes, (ends, number))

    def _depth(self, ticket: Ticket, number: int) -> int:
        return max(
            each.depth(ticket.block_hashes) for each in (self.replicas[number].cache, self._hosts[number])
        )

    def _finish(self, prefill: Prefill, number: int, now: float) -> None:
        ticket, blocks, view = prefill.ticket, self.replicas[number].cache.blocks, self._views[number]
        stored = [each for each in ticket.block_hashes if each in blocks]
        self._report(number, now, stored, [each for each in prefill.evicted if each not in blocks])
        if self._setting.host_tokens:
            _, evicted = self._hosts[number].read(ticket.block_hashes)
            sampled = (list(filter(is_sampled, each)) for each in (ticket.block_hashes, evicted))
            self._policy.update_below(view, "host", *sampled, False)
        self._policy.close(ticket, view)
        self.outcome.count(ticket.num_tokens, prefill.hit_tokens, now - prefill.arrived)

    def _report(self, number: int, now: float, stored: list[bytes], evicted: list[bytes]) -> None:
        view, pending_tokens = self._views[number], self.replicas[number].pending_tokens(now)
        pending_tokens += sum(each.ticket.num_tokens for each in self._loads[number])
        self._policy.update(view, view.capacity, pending_tokens, 0, stored, evicted, False)


def simulate(arrivals: list[Arrival], rule: type[Policy], setting: Setting) -> Outcome:
    cluster = _Cluster(rule(block_size=setting.block_size), setting, capacity=len(arrivals) + 8)
    for arrival in arrivals:
        cluster.submit(_ticket(arrival, setting), arrival.time)
    cluster.run_until(math.inf)
    computed = [each.computed_tokens for each in cluster.replicas]
    cluster.outcome.busiest = max(computed) * len(computed) / sum(computed)
    return cluster.outcome


def simulate_pool(arrivals: list[Arrival], setting: Setting) -> Outcome:
    """The ceiling: one cache and one queue, as large and as fast as all the replicas' together."""
    count, cache_tokens, rate, block_size, _, scheduler, *_ = setting
    pool, outcome = (
        Replica(count * cache_tokens // block_size, block_size, count * rate, scheduler),
        Outcome(),
    )

    def run_until(end: float) -> None:
        while (now := pool.next_change) <= end and math.isfinite(now):
            for prefill in pool.step():
                outcome.count(prefill.ticket.num_tokens, prefill.hit_tokens, now - prefill.arrived)

    for arrival in arrivals:
        run_until(arrival.time)
        pool.start(_ticket(arrival, setting), arrival.time, arrival.time)
    run_until(math.inf)
    return outcome


def simulate_unqueued(arrivals: list[Arrival], setting: Setting, cache_tokens: float) -> Outcome:
    """Each request has an idle replica to itself, and all share one cache.

    With a cache that never evicts, no placement can do better: a prompt is read by one replica.
    """
    cache, outcome = Cache(cache_tokens / setting.block_size), Outcome()
    for arrival in arrivals:
        depth, _ = cache.read(_ticket(arrival, setting).block_hashes)
        hit = min(depth * setting.block_size, arrival.num_tokens)
        outcome.count(arrival.num_tokens, hit, (arrival.num_tokens - hit) / setting.tokens_per_s)
    return outcome
