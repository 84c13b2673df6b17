"""The router's ways to its replicas: assignments through Redis, and one call on each that watches it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from headrace.protocol.cluster import Assignments
from headrace.protocol.errors import UnavailableError
from headrace.router.roster import Member
from headrace.router.tasks import Tasks
from headrace.router.waiting import Entry
from headrace.streams.store import Store

logger = logging.getLogger(__name__)

_REPEAT_S = 0.75  # after which an assignment that was not taken is sent again

# Returns when the replica has been idle for a moment, and raises when it dies. False if it was not reached.
Watch = Callable[[str], Awaitable[bool]]


class Links:
    """`on_loss` gets a replica that its watch has lost, and whether it failed."""

    def __init__(
        self, store: Store, tasks: Tasks, watch: Watch, on_loss: Callable[[Member, bool], None]
    ) -> None:
        self._store, self._tasks, self._watch, self._on_loss = store, tasks, watch, on_loss
        self._outgoing: defaultdict[str, Assignments] = defaultdict(Assignments)  # by replica
        self._untaken: dict[Entry, float] = {}  # with when each was last sent, oldest first
        self._watches: dict[Member, asyncio.Task[None]] = {}
        self._is_sending = False

    def assign(self, member: Member, entry: Entry) -> None:
        self._send(entry)
        if member not in self._watches:
            self._watches[member] = self._tasks.spawn(self._keep_watch(member))

    def pause(self, member: Member, entry: Entry) -> None:
        """Should it not arrive, the stream's next claim ends this attempt."""
        self._outgoing[member.view.id].pause.append(entry.ticket.stream_id)
        self._send_soon()

    def settle(self, entry: Entry) -> None:
        """Its replica has taken it, or no longer should."""
        self._untaken.pop(entry, None)

    def is_settled(self, entry: Entry) -> bool:
        return entry not in self._untaken

    def repeat_all(self, member: Member) -> None:
        """A replica answers a repeat with the stream's state, which makes up for any lost message."""
        for entry in member.entries.values():
            self._send(entry)

    def repeat_untaken(self) -> None:
        latest = time.monotonic() - _REPEAT_S
        for entry in [entry for entry, sent in self._untaken.items() if sent < latest]:
            self._send(entry)

    def hang_up(self, member: Member) -> None:
        if watch := self._watches.pop(member, None):
            watch.cancel()

    def _send(self, entry: Entry) -> None:
        assert entry.replica is not None
        self._outgoing[entry.replica].add(entry.ticket.stream_id, entry.turn, entry.supply.route)
        self._untaken[entry] = time.monotonic()
        self._send_soon()

    def _send_soon(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self._tasks.spawn(self._send_all())

    async def _send_all(self) -> None:
        channel = self._store.keyspace.assignments
        try:
            while self._outgoing:
                messages = {channel(name): each.to_json() for name, each in self._outgoing.items()}
                self._outgoing.clear()
                with suppress(UnavailableError):  # they are repeated
                    await self._store.publish(messages)
        finally:
            self._is_sending = False

    async def _keep_watch(self, member: Member) -> None:
        is_well, has_failed = True, False
        try:
            while is_well and member.entries:
                is_well = await self._watch(member.view.id)
        except Exception as error:
            is_well, has_failed = False, True
            count, kind = len(member.entries), type(error).__name__
            logger.warning("Replica %s failed with %d streams: %s", member.view.id, count, kind)
        if self._watches.get(member) is asyncio.current_task():
            del self._watches[member]
            if not is_well:
                self._on_loss(member, has_failed)
