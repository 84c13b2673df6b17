"""Replicas with an LRU cache and a prefill queue, behind a real policy. Decoding is not modelled.

The policy knows only what a router does: loads four times a second, and a stream's blocks when it ends.
"""

import heapq
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.routing.trace import TRACE_BLOCK, Arrival
from benchmarks.timing import percentile
from headrace.protocol.cluster import Ticket
from headrace.router.policy import Policy
from headrace.router.view import ReplicaView

_REPORT_S = 0.25


class Setting(NamedTuple):
    replicas: int = 8
    cache_tokens: int = 2000 * TRACE_BLOCK
    tokens_per_s: float = 7000
    block_size: int = TRACE_BLOCK
    keyed: bool = False  # each conversation has a context key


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

    def first_token(self, percent: float) -> float:
        return percentile(self.first_token_s, percent)


class _Cache:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._num_blocks, self._block_size = num_blocks, block_size

    def read(self, ticket: Ticket) -> tuple[int, list[int]]:
        """The tokens that were cached, and the blocks that had to go."""
        hashes, blocks = ticket.block_hashes, self._blocks
        depth = next((place for place, each in enumerate(hashes) if each not in blocks), len(hashes))
        for each in reversed(hashes):
            blocks[each] = None
            blocks.move_to_end(each)
        evicted = [blocks.popitem(last=False)[0] for _ in range(len(blocks) - self._num_blocks)]
        return min(depth * self._block_size, ticket.num_tokens), evicted


def _ticket(arrival: Arrival, block_size: int, keyed: bool = False) -> Ticket:
    parts = TRACE_BLOCK // block_size
    hashes = [hash((arrival.copy, each, part)) for each in arrival.ids for part in range(parts)]
    context = f"{arrival.copy} {arrival.ids[:2]}" if keyed else ""
    return Ticket("", arrival.num_tokens, hashes[: -(-arrival.num_tokens // block_size)], context)


def simulate(arrivals: list[Arrival], rule: type[Policy], setting: Setting) -> Outcome:
    count, cache_tokens, rate, block_size, keyed = setting
    policy, outcome = rule(block_size=block_size), Outcome()
    views = [ReplicaView(str(number), len(arrivals) + 8, rate) for number in range(count)]
    caches = {view: _Cache(cache_tokens // block_size, block_size) for view in views}
    free_at, computed = dict.fromkeys(views, 0.0), dict.fromkeys(views, 0)
    endings: list[tuple[float, int, ReplicaView, Ticket, list[int]]] = []
    reported_at = 0.0

    for number, arrival in enumerate(arrivals):
        now = arrival.time
        while endings and endings[0][0] <= now:
            ended, _, view, ticket, evicted = heapq.heappop(endings)
            view.cached.update(ticket.block_hashes)
            view.cached.difference_update(evicted)
            view.pending_tokens = round((free_at[view] - ended) * rate)
            view.close(ticket)
        if now >= reported_at + _REPORT_S:
            reported_at = now
            for view in views:
                view.pending_tokens = round(max(free_at[view] - now, 0) * rate)

        ticket, began = _ticket(arrival, block_size, keyed), time.perf_counter()
        view = policy.choose(ticket, views)
        policy.open(ticket, view)
        outcome.decision_s.append(time.perf_counter() - began)

        hit, evicted = caches[view].read(ticket)
        free_at[view] = max(free_at[view], now) + (ticket.num_tokens - hit) / rate
        computed[view] += ticket.num_tokens - hit
        heapq.heappush(endings, (free_at[view], number, view, ticket, evicted))
        _count(outcome, ticket, hit, free_at[view] - now)
    outcome.busiest = max(computed.values()) * count / sum(computed.values())
    return outcome


def simulate_pool(arrivals: list[Arrival], setting: Setting) -> Outcome:
    """The ceiling: one cache and one queue, as large and as fast as all the replicas' together."""
    count, cache_tokens, rate, block_size, _ = setting
    cache, outcome, free_at = _Cache(count * cache_tokens // block_size, block_size), Outcome(), 0.0
    for arrival in arrivals:
        ticket = _ticket(arrival, block_size)
        hit, _ = cache.read(ticket)
        free_at = max(free_at, arrival.time) + (ticket.num_tokens - hit) / (count * rate)
        _count(outcome, ticket, hit, free_at - arrival.time)
    return outcome


def _count(outcome: Outcome, ticket: Ticket, hit: int, first_token_s: float) -> None:
    outcome.prompt_tokens += ticket.num_tokens
    outcome.hit_tokens += hit
    outcome.first_token_s.append(first_token_s)
