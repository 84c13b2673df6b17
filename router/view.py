"""What the router believes of one replica."""

from dataclasses import dataclass, field

from headrace.protocol.cluster import Ticket

MOST_SUSPICION = 8


@dataclass(slots=True, eq=False)
class ReplicaView:
    """Only its policy changes it."""

    id: str
    capacity: int
    tokens_per_s: float = 1000.0  # at which it reads prompts
    num_open: int = 0
    num_bulk: int = 0
    num_keys: int = 0
    suspicion: int = 0
    pending_tokens: int = 0
    placed_tokens: int = 0  # ever, and not cached; it breaks ties
    requests: dict[str, int] = field(default_factory=dict, repr=False)  # the open streams of each
    bit: int = 0  # stands for it in a mask of replicas; 0 before its policy has seen it, and once dropped
    is_dropped: bool = False
    tier_costs: dict[str, float] = field(default_factory=dict)  # of loading a token, where computing it is 1
    address: str = ""  # where its peers can pull blocks
    least_prefill_tokens: int = 0  # of a prefill replica

    @property
    def has_bulk_room(self) -> bool:
        return self.num_open < self.capacity and self.num_bulk < max(self.capacity * 3 // 4, 1)

    @property
    def request_limit(self) -> int:
        return max(self.capacity * 7 // 8, 1)

    def has_room(self, ticket: Ticket) -> bool:
        """Neither bulk work nor one large request may fill the replica, so they shut nobody out."""
        return (
            (self.has_bulk_room if ticket.is_bulk else self.num_open < self.capacity)
            and self.requests.get(ticket.request_id, 0) < self.request_limit
            and self.suspicion + ticket.suspicion <= MOST_SUSPICION
        )

    def request_at_limit(self) -> str:
        """The request that may not use the room that is left, if any. Two such would leave no room."""
        limit = self.request_limit
        if self.num_open >= self.capacity or len(self.requests) - 1 > self.num_open - limit:
            return ""
        return next((request_id for request_id, count in self.requests.items() if count >= limit), "")

    def count(self, ticket: Ticket, change: int) -> None:
        """1 for a stream that opens, -1 for one that closes."""
        self.num_open += change
        self.num_bulk += change * ticket.is_bulk
        self.suspicion += change * ticket.suspicion
        if ticket.request_id and (count := self.requests.pop(ticket.request_id, 0) + change):
            self.requests[ticket.request_id] = count
