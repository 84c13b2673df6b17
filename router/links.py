"""How the router talks to replicas: assignments through Redis, and a Serve call that watches each one."""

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

_RESEND_S = 0.75  # after which an assignment that was not taken is sent again

# Returns when the replica has been idle for a moment, and raises when it dies. False if it was not reached.
Watch = Callable[[str], Awaitable[bool]]


class Links:
    """Calls `on_loss(member, has_failed)` when a replica's watch fails or does not reach it."""

    def __init__(
        self, store: Store, tasks: Tasks, watch: Watch, on_loss: Callable[[Member, bool], None]
    ) -> None:
        self._store, self._tasks, self._watch, self._on_loss = store, tasks, watch, on_loss
        self._outgoing: defaultdict[str, Assignments] = defaultdict(Assignments)  # by replica
        self._unacknowledged: dict[Entry, float] = {}  # with when each was last sent, oldest first
        self._watches: dict[Member, asyncio.Task[None]] = {}
        self._is_sending = False

    def assign(self, member: Member, entry: Entry) -> None:
        """Sends a stream's assignment until the replica acknowledges it, and watches the replica."""
        self._send(entry)
        if member not in self._watches:
            self._watches[member] = self._tasks.spawn(self._keep_watch(member))

    def pause(self, member: Member, entry: Entry) -> None:
        """Tells a replica to stop running a stream. If this is lost, the stream's next claim stops it."""
        self._outgoing[member.view.id].pause.append(entry.ticket.stream_id)
        self._send_soon()

    def stop_resending(self, entry: Entry) -> None:
        """Call it when the replica has taken the stream, or no longer should."""
        self._unacknowledged.pop(entry, None)

    def is_acknowledged(self, entry: Entry) -> bool:
        return entry not in self._unacknowledged

    def resend_all(self, member: Member) -> None:
        """Sends all of a replica's assignments again. Its answers make up for any lost message."""
        for entry in member.entries.values():
            self._send(entry)

    def resend_unacknowledged(self) -> None:
        latest = time.monotonic() - _RESEND_S
        for entry in [entry for entry, sent in self._unacknowledged.items() if sent < latest]:
            self._send(entry)

    def stop_watching(self, member: Member) -> None:
        if watch := self._watches.pop(member, None):
            watch.cancel()

    def _send(self, entry: Entry) -> None:
        assert entry.replica is not None
        self._outgoing[entry.replica].add(entry.ticket.stream_id, entry.turn, entry.prefill_plan.route)
        self._unacknowledged[entry] = time.monotonic()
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
                with suppress(UnavailableError):  # they will be sent again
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
