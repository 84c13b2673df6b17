"""The streams that wait for a replica, and whose turn it is."""

import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from headrace.protocol.blocks import distinct_tokens
from headrace.protocol.cluster import Ticket

_OLDEST_EVERY = 4  # turns, so that no priority can starve another


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    turn: int = 0  # grows with each call for it, so that a replica can tell a late call from a new one
    failures: int = 0
    since: float = field(default_factory=time.monotonic)


class _Line:
    """One tenant's."""

    def __init__(self) -> None:
        self._by_age: OrderedDict[str, Entry] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[str, Entry]] = {}
        self._num_served = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def twins(self, entry: Entry) -> list[Entry]:
        """Those with its request and its prompt."""
        prompt = attrgetter("request_id", "num_tokens", "block_hashes")
        own = prompt(entry.ticket)
        return [each for each in self._by_age.values() if prompt(each.ticket) == own]

    def add(self, entry: Entry, first: bool = False) -> None:
        for line in (self._by_age, self._by_priority.setdefault(entry.ticket.priority, OrderedDict())):
            line[entry.ticket.stream_id] = entry
            line.move_to_end(entry.ticket.stream_id, last=not first)

    def remove(self, stream_id: str) -> Entry | None:
        if entry := self._by_age.pop(stream_id, None):
            del self._by_priority[entry.ticket.priority][stream_id]
            if not self._by_priority[entry.ticket.priority]:
                del self._by_priority[entry.ticket.priority]
        return entry

    def in_turn(self) -> Iterator[Entry]:
        by_age = iter(self._by_age.values())
        by_priority = chain.from_iterable(line.values() for _, line in sorted(self._by_priority.items()))
        seen: set[Entry] = set()
        while entry := next(by_priority if (self._num_served + 1) % _OLDEST_EVERY else by_age, None):
            if entry not in seen:
                seen.add(entry)
                yield entry

    def served(self) -> None:
        self._num_served += 1


class Queue:
    """The tenants take turns."""

    def __init__(self) -> None:
        self._lines: OrderedDict[str, _Line] = OrderedDict()  # by tenant, least recently served first
        self._entries: dict[str, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._entries

    @property
    def num_tokens(self) -> int:
        return distinct_tokens(entry.ticket.block_hashes for entry in self._entries.values())

    def ids(self) -> list[str]:
        return list(self._entries)

    def twins(self, entry: Entry) -> list[Entry]:
        return self._line(entry).twins(entry)

    def add(self, entry: Entry, first: bool = False) -> None:
        self._entries[entry.ticket.stream_id] = entry
        self._line(entry).add(entry, first)

    def remove(self, stream_id: str) -> Entry | None:
        entry = self._entries.pop(stream_id, None)
        return entry and self._line(entry).remove(stream_id)

    def in_turn(self) -> Iterator[Entry]:
        """Each entry once. Call `served` for those that get a place, and remove them afterwards."""
        lines = deque(line.in_turn() for line in self._lines.values() if line)
        while lines:
            if entry := next(line := lines.popleft(), None):
                lines.append(line)
                yield entry

    def served(self, entry: Entry) -> None:
        self._line(entry).served()
        self._lines.move_to_end(entry.ticket.tenant)

    def _line(self, entry: Entry) -> _Line:
        if entry.ticket.tenant not in self._lines:
            self._lines[entry.ticket.tenant] = _Line()
        return self._lines[entry.ticket.tenant]
