"""The router's queue: admits streams, and keeps a call open on the replica that runs each."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from headrace.protocol.cluster import Report, Ticket
from headrace.protocol.errors import InvalidRequestError, NotFoundError, QueueFullError, UnavailableError
from headrace.protocol.spec import StreamSpec
from headrace.router.policy import Policy, ReplicaView
from headrace.router.roster import Roster
from headrace.streams.keys import OPEN_TTL_S
from headrace.streams.store import Store
from headrace.streams.subscriber import Subscriber

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3

# Runs a stream (the second id) on a replica (the first). False if the call reached another replica.
Run = Callable[[str, str], Awaitable[bool]]


@dataclass(slots=True)
class _Entry:
    ticket: Ticket
    failures: int = 0


class Dispatcher:
    """`patience_s` is how long queued streams wait while there is no replica at all."""

    def __init__(
        self,
        store: Store,
        cluster_id: str,
        run: Run,
        capacity: int,
        max_queued: int,
        patience_s: float = 300.0,
    ) -> None:
        self.roster = Roster(capacity)
        self.queue: dict[str, _Entry] = {}  # oldest first
        self._store, self._run, self._max_queued, self._patience_s = store, run, max_queued, patience_s
        self._policy = Policy()
        self.open: set[str] = set()  # queued, running, or being stored
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._keep_house(cluster_id))

    async def submit(self, specs: list[StreamSpec], tickets: list[Ticket]) -> None:
        replicas = self.roster.views()
        if not replicas:
            raise UnavailableError("No replica is ready.")
        room = sum(each.capacity for each in replicas) + self._max_queued
        if len(specs) > room:
            raise InvalidRequestError(
                f"The request has {len(specs)} streams; this cluster holds {room}.", "n"
            )
        if len(self.open) + len(specs) > room:
            raise QueueFullError(
                f"The queue has no room for {len(specs)} more: {len(self.open)} streams are open, "
                f"and --max-queued-streams is {self._max_queued}."
            )
        ids = {spec.id for spec in specs}
        self.open |= ids
        try:
            await self._store.create(specs)
        except BaseException:
            self.open -= ids
            raise
        self.queue |= {ticket.stream_id: _Entry(ticket) for ticket in tickets}
        self._dispatch()
        if specs[0].options.timeout_ms:
            self._spawn(self._time_out(specs[0].deadline, ids))

    def withdraw(self, stream_ids: list[str]) -> None:
        """Frees the places of streams that were cancelled while queued."""
        for stream_id in stream_ids:
            if self.queue.pop(stream_id, None):
                self.open.discard(stream_id)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _dispatch(self) -> None:
        replicas = self.roster.views()
        for entry in list(self.queue.values()):
            if all(replica.num_open >= replica.capacity for replica in replicas):
                break
            if replica := self._policy.choose(entry.ticket, replicas):
                self._policy.open(entry.ticket, replica)
                self._spawn(self._watch(self.queue.pop(entry.ticket.stream_id), replica))

    async def _watch(self, entry: _Entry, replica: ReplicaView) -> None:
        stream_id, is_over = entry.ticket.stream_id, False
        try:
            is_over = await self._run(replica.id, stream_id)
        except Exception as error:
            entry.failures += 1
            logger.warning("Replica %s failed stream %s: %s", replica.id, stream_id, type(error).__name__)
        self._policy.close(entry.ticket, replica)
        if is_over:
            self.open.discard(stream_id)
        else:
            self.roster.suspend(replica.id, 0.2)
            if entry.failures < MAX_ATTEMPTS:
                self.queue = {stream_id: entry} | self.queue
            else:
                await self._fail(
                    stream_id, "replica_failed", f"{MAX_ATTEMPTS} replicas failed while running it."
                )
        self._dispatch()

    async def _time_out(self, deadline: float, stream_ids: set[str]) -> None:
        """Ends the streams that are in the queue after their deadline. A replica ends its own."""
        while stream_ids := stream_ids & self.open:
            await asyncio.sleep(min(max(deadline - time.time(), 0.05), 5))
            late = [each for each in stream_ids if each in self.queue and time.time() >= deadline]
            self.withdraw(late)
            for stream_id in late:
                with suppress(UnavailableError, NotFoundError):
                    await self._store.cancel(stream_id, "timeout")

    async def _fail(self, stream_id: str, code: str, message: str) -> None:
        self.open.discard(stream_id)
        with suppress(UnavailableError, NotFoundError):  # then its keys lapse, which its readers notice
            await self._store.fail(stream_id, code, message)

    def _on_report(self, message: bytes | None) -> None:
        if message is not None:
            self.roster.update(Report.from_json(message))
            self._dispatch()

    async def _keep_house(self, cluster_id: str) -> None:
        subscriber = Subscriber(self._store.redis)
        served_at = time.monotonic()
        try:
            with subscriber.listen(self._store.keyspace.reports_channel(cluster_id), self._on_report):
                while True:
                    await asyncio.sleep(min(OPEN_TTL_S, self._patience_s) / 6)
                    self.roster.forget_dead()
                    with suppress(UnavailableError):
                        await self._store.renew(self.open)
                    if self.roster.views():
                        served_at = time.monotonic()
                    elif time.monotonic() - served_at > self._patience_s:
                        self.queue.clear()
                        for stream_id in list(self.open):  # Serve may hold the calls of those not queued
                            await self._fail(stream_id, "unavailable", "No replica has come back to run it.")
        finally:
            await subscriber.close()

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # In a context of its own: Serve would tie the task's calls to the request that happened to start it.
        task = asyncio.create_task(coroutine, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
