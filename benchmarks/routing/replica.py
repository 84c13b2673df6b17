"""A simulated replica: an LRU cache, and prompts that are read at a fixed rate. Decoding is not modelled."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter

from headrace.protocol.cluster import Ticket

# The share of the rate that the oldest prompt gets. The rest goes to the one with the fewest tokens left.
SCHEDULERS = {"fifo": 1.0, "engine": 0.25}
_ROUNDING = 1e-3  # tokens


class Cache:
    def __init__(self, num_blocks: float) -> None:
        self.blocks: OrderedDict[bytes, None] = OrderedDict()
        self._num_blocks = num_blocks

    def depth(self, hashes: list[bytes]) -> int:
        return next((at for at, each in enumerate(hashes) if each not in self.blocks), len(hashes))

    def read(self, hashes: list[bytes]) -> tuple[int, list[bytes]]:
        """How many blocks were cached, and those that had to go."""
        blocks, evicted, depth = self.blocks, [], self.depth(hashes)
        for each in reversed(hashes):
            blocks[each] = None
            blocks.move_to_end(each)
        while len(blocks) > self._num_blocks:
            evicted.append(blocks.popitem(last=False)[0])
        return depth, evicted


@dataclass(slots=True, eq=False)
class Prefill:
    ticket: Ticket
    arrived: float
    depth: int  # of its cached prefix
    hit_tokens: int
    evicted: list[bytes]
    gap: float  # tokens left
    source: "Prefill | None" = None  # an earlier one that computes the end of that prefix

    @property
    def awaited_tokens(self) -> float:
        """That its source has yet to compute before it can start."""
        if self.source is None:
            return 0
        return self.source.gap - max(self.source.ticket.num_tokens - self.hit_tokens, 0)


class Replica:
    def __init__(self, num_blocks: int, block_size: int, tokens_per_s: float, scheduler: str) -> None:
        self.cache, self.computed_tokens = Cache(num_blocks), 0
        self._block_size, self._rate, self._oldest_share = block_size, tokens_per_s, SCHEDULERS[scheduler]
        self._prefills: list[Prefill] = []  # oldest first
        self._rates: dict[Prefill, float] = {}
        self._now = 0.0
        self.next_change = math.inf  # when one ends, or can start

    def pending_tokens(self, now: float) -> int:
        return max(round(sum(each.gap for each in self._prefills) - (now - self._now) * self._rate), 0)

    def start(self, ticket: Ticket, arrived: float, now: float, num_loaded: int = 0) -> None:
        """`now` is not after `next_change`. The tiers below have given it the first `num_loaded` blocks."""
        self._advance(now)
        depth, evicted = self.cache.read(ticket.block_hashes)
        depth = max(depth, num_loaded)
        hit = min(depth * self._block_size, ticket.num_tokens)
        last = ticket.block_hashes[depth - 1 : depth]
        sources = (
            each
            for each in self._prefills
            if each.depth < depth and each.ticket.block_hashes[depth - 1 : depth] == last
        )
        gap = ticket.num_tokens - hit
        self._prefills.append(Prefill(ticket, arrived, depth, hit, evicted, gap, next(sources, None)))
        self.computed_tokens += gap
        self._schedule()

    def step(self) -> list[Prefill]:
        """Runs until `next_change`. Returns those that end then."""
        self._advance(self.next_change)
        ended = [each for each in self._rates if each.gap < _ROUNDING]
        for each in ended:
            self._prefills.remove(each)
        self._schedule()
        return ended

    def _advance(self, now: float) -> None:
        for prefill, rate in self._rates.items():
            prefill.gap -= rate * (now - self._now)
        self._now = now

    def _schedule(self) -> None:
        self._rates, self.next_change = {}, math.inf
        if not self._prefills:
            return
        rates = self._rates = {self._prefills[0]: self._oldest_share * self._rate}
        waits = []
        if self._oldest_share < 1:
            ready = []
            for each in self._prefills:
                (waits if each.awaited_tokens > _ROUNDING else ready).append(each)
            smallest = min(ready, key=attrgetter("gap"))
            rates[smallest] = rates.get(smallest, 0) + (1 - self._oldest_share) * self._rate
        ends = [each.gap / rate for each, rate in rates.items()]
        starts = [each.awaited_tokens / rates[each.source] for each in waits if each.source in rates]
        self.next_change = self._now + max(min(ends + starts), 0)
