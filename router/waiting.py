"""The streams that wait for a replica, and whose turn it is."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter

from headrace.protocol.cluster import Ticket

_OLDEST_EVERY = 4  # turns, so that no priority can starve another


@dataclass(slots=True, eq=False)
class Entry:
    ticket: Ticket
    turn: int = 0  # grows with each call for it, so that a replica can tell a late call from a new one
    failures: int = 0
    since: float = field(default_factory=time.monotonic)


class Queue:
    def __init__(self) -> None:
        self._by_age: OrderedDict[str, Entry] = OrderedDict()
        self._by_priority: dict[int, OrderedDict[str, Entry]] = {}
        self._num_served = 0

    def __len__(self) -> int:
        return len(self._by_age)

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._by_age

    def ids(self) -> list[str]:
        return list(self._by_age)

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
        """Each entry once. Call `served` for those that get a place, and remove them afterwards."""
        by_age = iter(self._by_age.values())
        by_priority = chain.from_iterable(line.values() for _, line in sorted(self._by_priority.items()))
        seen: set[Entry] = set()
        while entry := next(by_priority if (self._num_served + 1) % _OLDEST_EVERY else by_age, None):
            if entry not in seen:
                seen.add(entry)
                yield entry

    def served(self) -> None:
        self._num_served += 1
