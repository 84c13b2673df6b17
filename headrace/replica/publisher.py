"""Sends the generations' events and the replica's reports to Redis, off the engine's thread."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from redis import RedisError

from headrace.protocol.cluster import Order, Report
from headrace.replica.generation import Generation
from headrace.streams.scripts import FENCED, Write
from headrace.streams.writer import Writer

logger = logging.getLogger(__name__)

# Each heartbeat sends a report and checks every stream's fence, which is how a cancel reaches a silent one.
_HEARTBEAT_S = 0.25
_RETRY_S = 0.2
MOST_STEPS_AHEAD = 256  # of what Redis has taken


class Publisher:
    """`report` is called with the lock held. `drop` gets each generation that is over, `obey` each order."""

    def __init__(
        self,
        writer: Writer,
        cluster_id: str,
        report: Callable[[set[Generation]], Report],
        drop: Callable[[Generation], None],
        obey: Callable[[Order], None],
    ) -> None:
        self._writer, self._cluster_id, self._report, self._drop = writer, cluster_id, report, drop
        self._obey = obey
        self._steps_ahead = 0
        self._generations: set[Generation] = set()
        self._lock = threading.Condition()
        self._wakes_at = 0.0
        self._next_heartbeat = 0.0
        self._stopping = False

    @contextmanager
    def updating(self) -> Iterator[set[Generation]]:
        """The generations, to add to or change. Wakes the publisher only if something is due sooner."""
        with self._lock:
            yield self._generations
            if self._first_due() < self._wakes_at:
                self._lock.notify_all()

    def await_room(self) -> None:
        """Call it before each step. It blocks while Redis is too far behind."""
        with self._lock:
            self._steps_ahead += 1
            if self._steps_ahead > MOST_STEPS_AHEAD:
                self._next_heartbeat = 0.0
                self._lock.notify_all()
                self._lock.wait_for(lambda: self._steps_ahead <= MOST_STEPS_AHEAD or self._stopping)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
            self._lock.notify_all()

    def run(self) -> None:
        while True:
            with self._lock:
                while not self._stopping and (due := self._first_due()) > (now := time.monotonic()):
                    self._wakes_at = due
                    self._lock.wait(due - now)
                if self._stopping:
                    return
                self._wakes_at = 0.0
                if beats := now >= self._next_heartbeat:
                    self._next_heartbeat = now + _HEARTBEAT_S
                writes = {
                    each: each.take_write(now) for each in self._generations if beats or each.due <= now
                }
                # Also with an end, so that the router knows a turn's blocks before the next turn comes.
                reports = beats or any(write.ends for write in writes.values())
                report = self._report(self._generations) if reports else None
            self._send(writes, report)

    def _first_due(self) -> float:
        return min([self._next_heartbeat, *(generation.due for generation in self._generations)])

    def _send(self, writes: dict[Generation, Write], report: Report | None) -> None:
        try:
            for order in self._writer.report(self._cluster_id, report) if report else ():
                self._obey(order)
            lasts = self._writer.append(list(writes.values())) if writes else []
        except RedisError as error:
            logger.warning("Redis failed, trying again: %s", error)
            with self._lock:
                for generation, write in writes.items():
                    generation.rewind(write.first_seq - 1)
            time.sleep(_RETRY_S)
            return
        with self._lock:
            self._steps_ahead = 0
            self._lock.notify_all()
            for (generation, write), last in zip(writes.items(), lasts, strict=True):
                if last != FENCED and last < write.first_seq + len(write.events) - 1:
                    generation.rewind(last)
                elif last == FENCED or write.ends:
                    self._generations.remove(generation)
                    generation.over.set_result(None)
                    self._drop(generation)
