"""The streams that wait for a replica, and the order in which they are served."""

import heapq
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter

from headrace.protocol.blocks import distinct_tokens
from headrace.protocol.cluster import Ticket
from headrace.router.sources import LOCAL_PREFILL, PrefillPlan
from headrace.router.view import ReplicaView

_OLDEST_EVERY = 4  # every fourth slot goes to the oldest stream, so that no priority starves
_MAX_MISSES = 64  # a pass skips a tenant once so many of its streams have found no replica
_SAMPLE = 128  # the streams from which the queue's tokens are estimated


@dataclass(slots=True, eq=False)
class Entry:
    """The router's record of an open stream, queued or placed."""

    ticket: Ticket
    turn: int = 0  # grows with each placement, so that a late assignment or report can be told from a new one
    failures: int = 0  # replicas that have failed while running it
    since: float = field(default_factory=time.monotonic)
    replica: str | None = None  # where it is placed
    queued_at: float = field(default_factory=time.monotonic)  # when it last joined the queue
    tokens_at_start: int | None = None  # with a poison score: its output's length early in this attempt
    prefill_plan: PrefillPlan = LOCAL_PREFILL
    previous: ReplicaView | None = None  # where it has run before


class Misses:
    """The streams that have found no replica in one pass, so that the pass can skip similar ones."""

    def __init__(self) -> None:
        self.given_up: set[str] = set()  # tenants
        self._counts: Counter[str] = Counter()  # by tenant
        self._kinds: set[tuple[object, ...]] = set()

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, ticket: Ticket) -> None:
        self._kinds.add(self._kind(ticket))
        self._counts[ticket.tenant] += 1
        if self._counts[ticket.tenant] >= _MAX_MISSES:
            self.given_up.add(ticket.tenant)

    def has_similar(self, ticket: Ticket) -> bool:
        """Whether a stream that is routed alike has missed, so that this one would miss too."""
        return self._kind(ticket) in self._kinds

    def _kind(self, ticket: Ticket) -> tuple[object, ...]:
        if ticket.poison_score:
            return (ticket.poison_score,)
        return (ticket.context or ticket.request_id, ticket.is_bulk)


class _TenantQueue:
    """One tenant's waiting streams: first in, first out within each priority."""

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

    def in_order(self, with_bulk: bool) -> Iterator[Entry]:
        """Yields each stream once: by priority, except when the oldest is due."""
        levels = [
            entries.values()
            for priority, entries in sorted(self.by_priority.items())
            if with_bulk or priority <= 0
        ]
        by_priority, by_age = chain(*levels), heapq.merge(*levels, key=attrgetter("since"))
        seen: set[Entry] = set()
        while True:
            is_oldest_due = (self.num_served + 1) % _OLDEST_EVERY == 0
            entry = next(by_age if is_oldest_due else by_priority, None)
            if entry is None:
                return
            if entry not in seen:
                seen.add(entry)
                yield entry


class Queue:
    """One model's waiting streams. The tenant with the fewest running goes first, and equals take turns."""

    def __init__(self) -> None:
        self._by_tenant: OrderedDict[str, _TenantQueue] = OrderedDict()  # least recently served first
        self._requests: dict[str, dict[str, Entry]] = {}  # by request, then by stream
        self._count = 0
        self.model = ""  # the key of its streams' model

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        return chain.from_iterable(map(dict.values, self._requests.values()))

    @property
    def num_tokens(self) -> int:
        """Estimates the queued prompt tokens, with a shared prefix counted once.

        Each stream beyond the sample is taken to add as much as one in the sample's second half did.
        """
        sample = [entry.ticket.block_hashes for entry in islice(self, _SAMPLE)]
        half, whole = distinct_tokens(sample[: _SAMPLE // 2]), distinct_tokens(sample)
        return whole + (whole - half) * (len(self) - len(sample)) // (_SAMPLE // 2)

    def siblings(self, entry: Entry) -> list[Entry]:
        """The queued streams with the same request and prompt as `entry`: its other `n` choices."""
        prompt_of = attrgetter("num_tokens", "block_hashes")
        same_request = self._requests.get(entry.ticket.request_id, {}).values()
        return [each for each in same_request if prompt_of(each.ticket) == prompt_of(entry.ticket)]

    def add(self, entry: Entry, first: bool = False) -> None:
        ticket = entry.ticket
        self._requests.setdefault(ticket.request_id, {})[ticket.stream_id] = entry
        self._count, self.model = self._count + 1, ticket.model
        if ticket.tenant not in self._by_tenant:
            self._by_tenant[ticket.tenant] = _TenantQueue()
        self._by_tenant[ticket.tenant].add(entry, first)

    def remove(self, entry: Entry) -> bool:
        """Returns False if the stream was not queued."""
        ticket, request = entry.ticket, self._requests.get(entry.ticket.request_id, {})
        if request.pop(ticket.stream_id, None) is None:
            return False
        self._count -= 1
        if not request:
            del self._requests[ticket.request_id]
        self._by_tenant[ticket.tenant].remove(ticket)
        if not self._by_tenant[ticket.tenant].by_priority:
            del self._by_tenant[ticket.tenant]
        return True

    def by_tenant(self) -> dict[str, Iterator[Entry]]:
        return {tenant: queue.in_order(with_bulk=True) for tenant, queue in self._by_tenant.items()}

    def in_order(
        self, num_running: Counter[str], with_bulk: bool, skipped: Container[str]
    ) -> Iterator[Entry]:
        """Yields each stream once. Call `served` for each that is placed, and remove those afterwards."""
        heap = [
            (num_running[tenant], tie_breaker, tenant, queue.in_order(with_bulk))
            for tie_breaker, (tenant, queue) in enumerate(self._by_tenant.items())
        ]
        heapq.heapify(heap)
        tie_breaker = len(heap)
        while heap:
            _, _, tenant, entries = heapq.heappop(heap)
            if tenant not in skipped and (entry := next(entries, None)):
                yield entry
                tie_breaker += 1
                heapq.heappush(heap, (num_running[tenant], tie_breaker, tenant, entries))

    def served(self, entry: Entry) -> None:
        self._by_tenant[entry.ticket.tenant].num_served += 1
        self._by_tenant.move_to_end(entry.ticket.tenant)
