"""What the router believes of one replica."""

from dataclasses import dataclass, field

from headrace.protocol.cluster import Ticket

MAX_POISON_SCORE = 8  # of all the streams on one replica (see dispatcher.py)


@dataclass(slots=True, eq=False)
class ReplicaView:
    """A replica's load: its last report, plus the streams placed since. Only its policy changes it."""

    id: str
    capacity: int  # slots
    tokens_per_s: float = 1000.0  # its prefill speed
    num_open: int = 0
    num_bulk: int = 0
    num_keys: int = 0
    poison_score: int = 0  # the sum over its open streams
    pending_tokens: int = 0  # prompt tokens that wait for prefill
    placed_tokens: int = 0  # uncached tokens ever sent to it, which break ties
    requests: dict[str, int] = field(default_factory=dict, repr=False)  # open streams, by request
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
        """Whether it can take the stream. Neither bulk work nor one large request may fill all its slots."""
        return (
            (self.has_bulk_room if ticket.is_bulk else self.num_open < self.capacity)
            and self.requests.get(ticket.request_id, 0) < self.request_limit
            and self.poison_score + ticket.poison_score <= MAX_POISON_SCORE
        )

    def request_at_limit(self) -> str:
        """The id of the request that may not use the free slots, or "". Two such would leave none free."""
        limit = self.request_limit
        if self.num_open >= self.capacity or len(self.requests) - 1 > self.num_open - limit:
            return ""
        return next((request_id for request_id, count in self.requests.items() if count >= limit), "")

    def count(self, ticket: Ticket, change: int) -> None:
        """Counts a stream that opens (`change` is 1) or closes (-1)."""
        self.num_open += change
        self.num_bulk += change * ticket.is_bulk
        self.poison_score += change * ticket.poison_score
        if ticket.request_id and (count := self.requests.pop(ticket.request_id, 0) + change):
            self.requests[ticket.request_id] = count
