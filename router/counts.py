"""What the router counts of one model's open streams."""

from collections import Counter
from dataclasses import dataclass, field

from headrace.protocol.cluster import Ticket


@dataclass(slots=True)
class Counts:
    open: Counter[tuple[str, bool]] = field(default_factory=Counter)  # by tenant, and whether they are bulk
    running: Counter[str] = field(default_factory=Counter)  # by tenant
    users: Counter[str] = field(default_factory=Counter)  # by the key of their weights, and of their adapter
    num_admitted: int = 0

    @property
    def num_open(self) -> int:
        return self.open.total()

    def count(self, ticket: Ticket, change: int) -> None:
        """Counts a stream that opens (`change` is 1) or closes (-1)."""
        self.open[ticket.tenant, ticket.is_bulk] += change
        self.num_admitted += change > 0
        for key in (ticket.weights, ticket.adapter) if ticket.adapter else (ticket.weights,):
            if count := self.users.pop(key, 0) + change:
                self.users[key] = count
