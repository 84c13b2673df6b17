"""Which replica a stream goes to. No clock, no I/O: a simulator can drive it."""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import Ticket

# Costs are in prompt tokens. A token that is not cached counts several times, because computing it
# also delays the replica's other streams and evicts what they might have reused.
UNCACHED_WEIGHT = 4
STREAM_COST = 512


@dataclass(slots=True, eq=False)
class ReplicaView:
    """What the router believes of one replica."""

    id: str
    capacity: int
    num_open: int = 0
    num_keys: int = 0
    pending_tokens: int = 0
    cached: set[bytes] = field(default_factory=set)  # as it reported
    expected: Counter[bytes] = field(default_factory=Counter)  # of its open streams' prompts
    requests: Counter[str] = field(default_factory=Counter)  # the open streams of each

    def has_room(self, ticket: Ticket) -> bool:
        """No request may take the last places, so a large one shuts nobody out."""
        most = max(self.capacity * 7 // 8, 1) if ticket.request_id else self.capacity
        return self.num_open < self.capacity and self.requests[ticket.request_id] < most

    def uncached_tokens(self, ticket: Ticket) -> int:
        num_blocks = 0
        for block_hash in ticket.block_hashes:
            if block_hash not in self.cached and block_hash not in self.expected:
                break
            num_blocks += 1
        return ticket.num_tokens - num_blocks * BLOCK_SIZE

    def cost(self, ticket: Ticket) -> int:
        return (
            UNCACHED_WEIGHT * self.uncached_tokens(ticket) + self.pending_tokens + STREAM_COST * self.num_open
        )


class Policy:
    def __init__(self, max_keys: int = 100_000) -> None:
        self._homes: OrderedDict[str, ReplicaView] = OrderedDict()  # by context key, least recent first
        self._max_keys = max_keys

    def choose(self, ticket: Ticket, replicas: list[ReplicaView]) -> ReplicaView | None:
        """None if the stream has to wait. Changes nothing."""
        home = self._homes.get(ticket.context_key)
        if home in replicas:
            return home if home.has_room(ticket) else None
        free = [replica for replica in replicas if replica.has_room(ticket)]
        if (
            ticket.context_key
        ):  # its later turns will follow, so balance counts for more than this turn's prefix
            return min(free, key=lambda each: (each.num_open, each.num_keys, each.cost(ticket)), default=None)
        return min(free, key=lambda each: (each.cost(ticket), len(each.cached)), default=None)

    def open(self, ticket: Ticket, replica: ReplicaView) -> None:
        replica.num_open += 1
        replica.requests[ticket.request_id] += 1
        replica.pending_tokens += replica.uncached_tokens(ticket)
        replica.expected.update(ticket.block_hashes)
        if ticket.context_key:
            if previous := self._homes.pop(ticket.context_key, None):
                previous.num_keys -= 1
            self._homes[ticket.context_key] = replica
            replica.num_keys += 1
            if len(self._homes) > self._max_keys:
                self._homes.popitem(last=False)[1].num_keys -= 1

    def close(self, ticket: Ticket, replica: ReplicaView) -> None:
        replica.num_open -= 1
        replica.requests -= Counter([ticket.request_id])
        for block_hash in ticket.block_hashes:
            replica.expected[block_hash] -= 1
            if not replica.expected[block_hash]:
                del replica.expected[block_hash]
