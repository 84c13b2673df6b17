"""Receives the router's assignments, starts their streams, and reports what became of each."""

import asyncio
import contextvars
import logging
import time
from contextlib import suppress
from functools import partial

from headrace.protocol.cluster import Assignments, Route
from headrace.protocol.errors import HeadraceError, UnavailableError
from headrace.replica.worker import Worker
from headrace.streams.store import Store

logger = logging.getLogger(__name__)

_IDLE_S = 1.0  # a watch ends after this much idling, so that nothing holds up an idle replica's drain
_LONGEST_WATCH_S = 60.0  # a watch ends then in any case, since its router may be dead


class Intake:
    def __init__(self, worker: Worker, store: Store, replica_id: str) -> None:
        self._worker, self._store = worker, store
        self._turns: dict[str, int] = {}  # by stream id, the turn of its latest assignment
        self._claiming: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._busy_at = 0.0
        listening = self._listen(store, store.keyspace.assignments(replica_id))
        self._listening = asyncio.create_task(listening, context=contextvars.Context())

    async def watch(self) -> None:
        """The router's call that detects a failure: it raises if the replica fails.

        Serve lets a replica drain for as long as this call is open.
        """
        began = self._busy_at = time.monotonic()
        while time.monotonic() - began < _LONGEST_WATCH_S:
            await asyncio.wait([self._worker.crashed], timeout=_IDLE_S / 2)
            self.check_health()
            if not self._turns and time.monotonic() - self._busy_at >= _IDLE_S:
                return

    def check_health(self) -> None:
        self._worker.check_health()
        if self._listening.done():
            self._listening.result()

    def close(self) -> None:
        self._listening.cancel()

    async def _listen(self, store: Store, channel: str) -> None:
        subscriber = store.subscriber()
        try:
            with subscriber.listen(channel, self._on_message):
                await asyncio.Future()
        finally:
            await subscriber.close()

    def _on_message(self, message: bytes | None) -> None:
        if message is None:  # messages may have been lost; a whole report makes the router resend them
            return self._worker.report_all()
        if (assignments := Assignments.from_json(message)) is None:
            return logger.warning("An assignment cannot be read, and is skipped: %r", message[:200])
        for stream_id in assignments.pause:
            self._turns.pop(stream_id, None)
            self._worker.pause(stream_id)
        for stream_id, turn in assignments.run.items():
            if turn > (current := self._turns.get(stream_id, -1)):
                self._turns[stream_id] = turn
                taking = self._take(stream_id, turn, assignments.route(stream_id))
                self._claiming[stream_id, turn] = asyncio.create_task(taking)
            elif turn == current and (stream_id, turn) not in self._claiming:  # the router missed the ack
                self._worker.announce("taken", stream_id, turn)

    async def _take(self, stream_id: str, turn: int, route: Route) -> None:
        try:
            over = await self._worker.take(stream_id, turn, route)
        except UnavailableError:  # the router will send it again
            self._forget_turn(stream_id, turn)
            return
        except HeadraceError as error:  # its record cannot be read, which the router finds as it adopts it
            logger.warning("%s", error)
            over = None
        except Exception as error:
            logger.exception("Stream %s could not be started.", stream_id)
            over = None
            with suppress(HeadraceError):
                await self._store.fail(stream_id, "internal_error", f"It failed to start: {error!r}")
        finally:
            self._claiming.pop((stream_id, turn), None)
        if over is None:
            return self._finish(stream_id, turn, None)
        self._worker.announce("taken", stream_id, turn)
        over.add_done_callback(partial(self._finish, stream_id, turn))

    def _finish(self, stream_id: str, turn: int, over: "asyncio.Future[bool] | None") -> None:
        if self._forget_turn(stream_id, turn):
            self._worker.announce("ended" if over and over.result() else "dropped", stream_id, turn)

    def _forget_turn(self, stream_id: str, turn: int) -> bool:
        """Forgets an assignment. Returns False if the stream has had another since."""
        if is_current := self._turns.get(stream_id) == turn:
            del self._turns[stream_id]
            self._busy_at = time.monotonic()
        return is_current
