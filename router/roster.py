"""The replicas that the router knows of, from their reports."""

import time
from dataclasses import dataclass

from headrace.protocol.cluster import ModelInfo, ReplicaStatus, Report
from headrace.router.policy import ReplicaView

_SILENCE_S = 5.0  # without a report, after which a replica gets no more streams
_FORGET_S = 600.0


@dataclass(slots=True)
class _Entry:
    view: ReplicaView
    status: ReplicaStatus
    usable_from: float = 0.0
    usable_until: float = 0.0


class Roster:
    def __init__(self, capacity: int) -> None:
        self.model: ModelInfo | None = None
        self._capacity = capacity
        self._entries: dict[str, _Entry] = {}

    def update(self, report: Report) -> None:
        status = report.status
        if status.id not in self._entries:
            self._entries[status.id] = _Entry(ReplicaView(status.id, self._capacity), status)
        entry = self._entries[status.id]
        entry.status, entry.usable_until = status, time.monotonic() + _SILENCE_S
        entry.view.capacity = self._capacity + status.draining
        entry.view.pending_tokens = status.pending_tokens
        entry.view.cached.update(map(bytes.fromhex, report.stored))
        entry.view.cached.difference_update(map(bytes.fromhex, report.evicted))
        self.model = report.model

    def suspend(self, replica_id: str, seconds: float) -> None:
        """Until a report that comes at least `seconds` from now."""
        if entry := self._entries.get(replica_id):
            entry.usable_from, entry.usable_until = time.monotonic() + seconds, 0.0

    def forget_dead(self) -> None:
        cutoff = time.monotonic() - _FORGET_S
        for replica_id, entry in list(self._entries.items()):
            if max(entry.usable_from, entry.usable_until) < cutoff:
                entry.view.cached.clear()  # context keys may point to the view for a long time yet
                del self._entries[replica_id]

    def views(self) -> list[ReplicaView]:
        return [entry.view for entry in self._usable()]

    def statuses(self) -> list[ReplicaStatus]:
        return [entry.status for entry in self._usable()]

    def _usable(self) -> list[_Entry]:
        now = time.monotonic()
        return [entry for entry in self._entries.values() if entry.usable_from <= now < entry.usable_until]
