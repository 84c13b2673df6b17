"""Which replicas hold an adapter: those that reported it, and those with an open stream that has it."""

from collections import Counter, defaultdict

from headrace.router.view import ReplicaView


class AdapterIndex:
    def __init__(self) -> None:
        self._holders: dict[str, int] = {}  # a mask for each adapter
        self._reported: dict[ReplicaView, list[str]] = {}
        self._reasons: defaultdict[ReplicaView, Counter[str]] = defaultdict(Counter)  # a report counts as one

    def holders(self, adapter: str) -> int:
        return self._holders.get(adapter, 0)

    def update(self, view: ReplicaView, adapters: list[str]) -> None:
        if view.bit and adapters != (before := self._reported.get(view, [])):
            self._reported[view] = adapters
            for change, changed in ((1, adapters), (-1, before)):
                for adapter in changed:
                    self.count(view, adapter, change)

    def count(self, view: ReplicaView, adapter: str, change: int) -> None:
        if not (view.bit and adapter):
            return
        reasons, holders = self._reasons[view], self._holders.pop(adapter, 0) & ~view.bit
        if count := reasons.pop(adapter, 0) + change:
            reasons[adapter], holders = count, holders | view.bit
        if holders:
            self._holders[adapter] = holders

    def drop(self, view: ReplicaView) -> None:
        for adapter, count in list(self._reasons[view].items()):
            self.count(view, adapter, -count)
        del self._reasons[view]
        self._reported.pop(view, None)
