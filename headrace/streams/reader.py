"""Reads a stream whole: live from pub/sub, and from the log whenever that may have lost something."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing

from headrace.protocol.errors import NotFoundError, UnavailableError
from headrace.protocol.events import Event, Positions, is_last, lost_event, make_event
from headrace.streams.store import PAGE_EVENTS, Store
from headrace.streams.subscriber import Subscriber


class _Inbox:
    def __init__(self, size: int, silence_s: float) -> None:
        self.messages: deque[bytes] = deque()
        self.behind = False  # the log may hold events that `messages` does not
        self._size, self._silence_s = size, silence_s
        self._news = asyncio.Event()
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(silence_s, self._tick)

    def put(self, message: bytes | None) -> None:
        if message is None or len(self.messages) >= self._size:
            self.behind = True
        else:
            self.messages.append(message)
            self._heard = True
        self._news.set()

    async def wait(self) -> None:
        self._news.clear()
        await self._news.wait()

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if not self._heard:  # a lost last message leaves no gap to notice
            self.put(None)
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(self._silence_s, self._tick)


class Reader:
    def __init__(
        self, store: Store, subscriber: Subscriber, silence_s: float = 1.0, patience_s: float = 30.0
    ) -> None:
        self._store, self._subscriber = store, subscriber
        self._silence_s, self._patience_s = silence_s, patience_s

    async def events(
        self, stream_id: str, after: int = -1, index: int = 0, buffer_size: int = 100
    ) -> AsyncGenerator[Event, None]:
        """Every event after seq `after`, once and in order. A stream that is lost ends with an error."""
        positions = Positions()
        try:
            async with aclosing(self._follow(stream_id, after, buffer_size)) as events:
                async for event in events:
                    after, index = event["seq"], event["index"]
                    yield (checked := positions.checked(event))
                    if checked is not event:
                        return
        except NotFoundError:
            yield lost_event(after + 1, index)
        except UnavailableError as error:  # the stream itself may well go on, with its own event at this seq
            yield make_event(
                "error", after + 1, index, code=error.code, message=error.message, resumable=True
            )

    async def _follow(self, stream_id: str, after: int, buffer_size: int) -> AsyncGenerator[Event, None]:
        inbox = _Inbox(buffer_size, self._silence_s)
        failing_since, began_after = None, after
        try:
            with self._subscriber.listen(self._store.keyspace.channel(stream_id), inbox.put):
                while True:
                    if inbox.messages:
                        event = json.loads(inbox.messages.popleft())
                        inbox.behind |= event["seq"] > after + 1
                        events, end = [event] if event["seq"] == after + 1 else [], None
                    elif inbox.behind:
                        inbox.behind = False
                        try:
                            events, end = await self._store.read(stream_id, after)
                        except UnavailableError:
                            failing_since = failing_since or time.monotonic()
                            if time.monotonic() - failing_since > self._patience_s:
                                raise
                            continue
                        failing_since = None
                        inbox.behind |= len(events) == PAGE_EVENTS
                    else:
                        await inbox.wait()
                        continue
                    for event in events:
                        after = event["seq"]
                        yield event
                    if events and is_last(events[-1]):
                        return
                    if not events and end is not None:
                        if after == began_after:  # it asked for what comes after the end
                            return
                        raise NotFoundError("Redis has rolled back events that were read.")
        finally:
            inbox.close()
