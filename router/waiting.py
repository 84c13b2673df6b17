"""The streams that wait for a replica, and whose turn it is."""

import heapq
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

from headrace.protocol.blocks import distinct_tokens
from headrace.protocol.cluster import Ticket
from headrace.router.sources import OWN, Supply
from headrace.router.view import ReplicaView

_OLDEST_EVERY = 4  # turns, so that no priority can starve another
_MOST_MISSES = 64  # of a tenant's streams that find no place, before a pass gives up on it
_SAMPLE = 128  # streams


@dataclass(slots=True, eq=False)
class Entry:
    """An open stream."""

    ticket: Ticket
    turn: int = 0  # grows with each placement, so that a late assignment or report can be told from a new one
    failures: int = 0
    since: float = field(default_factory=time.monotonic)
    replica: str | None = None  # where it is placed
    queued_at: float = field(default_factory=time.monotonic)  # the last time
    tokens_at_start: int | None = None  # of a suspect's output there
    supply: Supply = OWN  # of its prompt there
    previous: ReplicaView | None = None  # where it has run before


class Misses:
    """The streams that have found no place in one pass."""

    def __init__(self) -> None:
        self.given_up: set[str] = set()  # tenants
        self._counts: Counter[str] = Counter()  # by tenant
        self._kinds: set[tuple[object, ...]] = set()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, ticket: Ticket) -> None:
        self._kinds.add(self._kind(ticket))
        self._counts[ticket.tenant] += 1
        if self._counts[ticket.tenant] >= _MOST_MISSES:
            self.given_up.add(ticket.tenant)

    def foretell(self, ticket: Ticket) -> bool:
        """Whether one like it has missed, so that it would fare no better."""
        return self._kind(ticket) in self._kinds

    def _kind(self, ticket: Ticket) -> tuple[object, ...]:
        return (
            (ticket.suspicion,) if ticket.suspicion else (ticket.context or ticket.request_id, ticket.is_bulk)
        )


class _Line:
    """One tenant's."""

    def __init__(self) -> None:
        self.by_priority: dict[int, OrderedDict[str, Entry]] = {}
        self.num_served = 0

    def add(self, entry: Entry, first: bool) -> None:
        entries = self.by_priority.setdefault(entry.ticket.priority, OrderedDict())
        entries[entry.ticket.stream_id] = entry
        entries.move_to_end(entry.ticket.stream_id, last=not first)

    def remove(self, ticket: Ticket) -> None:
        del self.by_priority[ticket.priority][ticket.stream_id]
        if not self.by_priority[ticket.priority]:
            del self.by_priority[ticket.priority]

    def in_turn(self, with_bulk: bool) -> Iterator[Entry]:
        lines = [each.values() for rank, each in sorted(self.by_priority.items()) if with_bulk or rank <= 0]
        by_priority, by_age = chain(*lines), heapq.merge(*lines, key=attrgetter("since"))
        seen: set[Entry] = set()
        while entry := next(by_priority if (self.num_served + 1) % _OLDEST_EVERY else by_age, None):
            if entry not in seen:
                seen.add(entry)
                yield entry


class Queue:
    """The tenant with the fewest streams running goes first, and equals take turns."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, _Line] = OrderedDict()  # by tenant, least recently served first
        self._requests: dict[str, dict[str, Entry]] = {}  # by request, then by stream
        self._count = 0
        self.model = ""  # the key of its streams' model

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        return chain.from_iterable(map(dict.values, self._requests.values()))

    @property
    def num_tokens(self) -> int:
        """Roughly. Those beyond a sample are taken to add as much each as its second half did."""
        sample = [entry.ticket.block_hashes for entry in islice(self, _SAMPLE)]
        half, whole = distinct_tokens(sample[: _SAMPLE // 2]), distinct_tokens(sample)
        return whole + (whole - half) * (len(self) - len(sample)) // (_SAMPLE // 2)

    def twins(self, entry: Entry) -> list[Entry]:
        """Those with its request and its prompt."""
        prompt, others = (
            attrgetter("num_tokens", "block_hashes"),
            self._requests.get(entry.ticket.request_id, {}),
        )
        return [each for each in others.values() if prompt(each.ticket) == prompt(entry.ticket)]

    def add(self, entry: Entry, first: bool = False) -> None:
        ticket = entry.ticket
        self._requests.setdefault(ticket.request_id, {})[ticket.stream_id] = entry
        self._count, self.model = self._count + 1, ticket.model
        if ticket.tenant not in self._lines:
            self._lines[ticket.tenant] = _Line()
        self._lines[ticket.tenant].add(entry, first)

    def remove(self, entry: Entry) -> bool:
        ticket, request = entry.ticket, self._requests.get(entry.ticket.request_id, {})
        if request.pop(ticket.stream_id, None) is None:
            return False
        self._count -= 1
        if not request:
            del self._requests[ticket.request_id]
        self._lines[ticket.tenant].remove(ticket)
        if not self._lines[ticket.tenant].by_priority:
            del self._lines[ticket.tenant]
        return True

    def by_tenant(self) -> dict[str, Iterator[Entry]]:
        return {tenant: line.in_turn(with_bulk=True) for tenant, line in self._lines.items()}

    def in_turn(self, num_running: Counter[str], with_bulk: bool, skipped: Container[str]) -> Iterator[Entry]:
        """Each entry once. Call `served` for those that get a place, and remove them afterwards."""
        turns = [
            (num_running[tenant], number, tenant, line.in_turn(with_bulk))
            for number, (tenant, line) in enumerate(self._lines.items())
        ]
        heapq.heapify(turns)
        number = len(turns)
        while turns:
            _, _, tenant, entries = heapq.heappop(turns)
            if tenant not in skipped and (entry := next(entries, None)):
                yield entry
                heapq.heappush(turns, (num_running[tenant], number := number + 1, tenant, entries))

    def served(self, entry: Entry) -> None:
        self._lines[entry.ticket.tenant].num_served += 1
        self._lines.move_to_end(entry.ticket.tenant)
