"""Adopts the open streams that no router tracks: their router died, or their ticket was lost."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

from headrace.protocol.cluster import Ticket, make_tickets
from headrace.protocol.errors import HeadraceError, NotFoundError, UnavailableError
from headrace.router.dispatcher import Dispatcher
from headrace.router.roster import Member
from headrace.router.waiting import Entry
from headrace.streams.records import NEWER_RECORD
from headrace.streams.scripts import Orphan
from headrace.streams.store import Store

logger = logging.getLogger(__name__)

_WRITER_SILENCE_S = 1.5
_READ_AT_ONCE = 64


class Adoption:
    def __init__(self, dispatcher: Dispatcher, store: Store) -> None:
        self._dispatcher, self._store = dispatcher, store
        self.underway: set[str] = set()  # streams being adopted, whose leases must be renewed too

    def begin(self, orphans: list[Orphan]) -> None:
        found: list[tuple[Orphan, Member | None]] = []
        for orphan in orphans:
            member = self._dispatcher.roster.members.get(orphan.replica)
            is_written = orphan.replica != "" and orphan.silent_s < _WRITER_SILENCE_S
            is_known = orphan.stream_id in self._dispatcher.open or orphan.stream_id in self.underway
            # One that another cluster's replica is writing may well be finished by it.
            if not is_known and (member or not is_written):
                found.append((orphan, member if is_written else None))
        if found:
            self.underway.update(orphan.stream_id for orphan, _ in found)
            self._dispatcher.tasks.spawn(self._adopt(found))

    async def _adopt(self, found: list[tuple[Orphan, Member | None]]) -> None:
        """Admits them together, oldest first, so that slots are counted and the queue keeps its order."""
        try:
            records: list[tuple[float, int, Ticket] | None] = []
            for first in range(0, len(found), _READ_AT_ONCE):
                part = found[first : first + _READ_AT_ONCE]
                records += await asyncio.gather(*(self._read(orphan.stream_id) for orphan, _ in part))
            readable = [(record, *each) for record, each in zip(records, found, strict=True) if record]
            for (_, _, ticket), orphan, member in sorted(readable, key=lambda each: each[0][:2]):
                if ticket.stream_id not in self._dispatcher.open:
                    self._dispatcher.admit(Entry(ticket, orphan.turn), member)
        finally:
            self.underway.difference_update(orphan.stream_id for orphan, _ in found)

    async def _read(self, stream_id: str) -> tuple[float, int, Ticket] | None:
        try:
            spec = await self._store.spec(stream_id)
        except (NotFoundError, UnavailableError):
            return None
        except HeadraceError as error:
            logger.warning("%s", error)
            if error.code != NEWER_RECORD:  # which is left to the release that wrote it
                with suppress(NotFoundError, UnavailableError):
                    await self._store.fail(stream_id, "stream_lost", error.message)
            return None
        # The streams of one prompt were made at one time.
        return spec.created, spec.index, replace(make_tickets([spec])[0], request_id=str(spec.created))
