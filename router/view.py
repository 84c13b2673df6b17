"""What the router believes of one replica."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from headrace.protocol.cluster import Ticket

MOST_SUSPICION = 8
T = TypeVar("T")


@dataclass(slots=True, eq=False)
class ReplicaView:
    id: str
    capacity: int
    tokens_per_s: float = 1000.0  # at which it reads prompts
    num_open: int = 0
    num_bulk: int = 0
    num_keys: int = 0
    suspicion: int = 0
    pending_tokens: int = 0
    placed_tokens: int = 0  # ever, and not cached; it breaks ties
    cached: set[bytes] = field(default_factory=set)  # as it reported
    expected: Counter[bytes] = field(default_factory=Counter)  # of its open streams' prompts
    requests: Counter[str] = field(default_factory=Counter)  # the open streams of each

    @property
    def has_bulk_room(self) -> bool:
        return self.num_open < self.capacity and self.num_bulk < max(self.capacity * 3 // 4, 1)

    def has_room(self, ticket: Ticket) -> bool:
        """Neither bulk work nor one large request may take the last places, so they shut nobody out."""
        most = max(self.capacity * 7 // 8, 1) if ticket.request_id else self.capacity
        return (
            (self.has_bulk_room if ticket.is_bulk else self.num_open < self.capacity)
            and self.requests.get(ticket.request_id, 0) < most
            and self.suspicion + ticket.suspicion <= MOST_SUSPICION
        )

    def holds(self, block_hash: bytes) -> bool:
        return block_hash in self.cached or block_hash in self.expected

    def depth(self, hashes: list[bytes], least: int = 0) -> int:
        """How many of the blocks it holds. A replica evicts a prefix from its tail, so bisection works."""
        if least == len(hashes) or not self.holds(hashes[least]):
            return least
        return bisect_left(hashes, True, least + 1, key=lambda each: not self.holds(each))

    def open(self, ticket: Ticket, uncached_tokens: int) -> None:
        self._count(ticket, 1)
        self.pending_tokens += uncached_tokens
        self.placed_tokens += uncached_tokens
        self.requests[ticket.request_id] += 1
        self.expected.update(ticket.block_hashes)

    def close(self, ticket: Ticket) -> None:
        self._count(ticket, -1)
        _take(self.requests, [ticket.request_id])
        _take(self.expected, ticket.block_hashes)

    def _count(self, ticket: Ticket, sign: int) -> None:
        self.num_open += sign
        self.num_bulk += sign * ticket.is_bulk
        self.suspicion += sign * ticket.suspicion


def _take(counts: Counter[T], keys: Iterable[T]) -> None:
    for key in keys:
        if (count := counts.pop(key)) > 1:
            counts[key] = count - 1
