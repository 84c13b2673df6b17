"""Reads a stream with no gap or repeat: live from pub/sub, and from the log when a message may be lost."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator

from headrace.protocol.errors import NotFoundError, UnavailableError
from headrace.protocol.events import Event, Positions, is_last, lost_event, make_event, parse_event
from headrace.streams.store import PAGE_EVENTS, Page, Store
from headrace.streams.subscriber import Subscriber


class _Inbox:
    """Buffers one reader's pub/sub messages. `put(None)` means that some may have been lost."""

    def __init__(self, size: int, silence_s: float) -> None:
        self.messages: deque[bytes] = deque()
        self.behind = False  # the log may hold events that `messages` does not
        self._size, self._silence_s = size, silence_s
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None
        self._heard = False
        self._timer = self._loop.call_later(silence_s, self._tick)

    def put(self, message: bytes | None) -> None:
        if message is None or len(self.messages) >= self._size:
            self.behind = True
        else:
            self.messages.append(message)
            self._heard = True
        if self._news and not self._news.done():
            self._news.set_result(None)

    def news(self) -> asyncio.Future[None]:
        self._news = self._loop.create_future()
        return self._news

    def close(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if not self._heard:  # check the log: losing the newest message leaves no gap to notice
            self.put(None)
        self._heard = False
        self._timer = self._loop.call_later(self._silence_s, self._tick)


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
        inbox, positions, began_after = _Inbox(buffer_size, self._silence_s), Positions(after), after
        try:
            with self._subscriber.listen(self._store.keyspace.channel(stream_id), inbox.put):
                while True:
                    if inbox.messages:
                        event = parse_event(inbox.messages.popleft())
                        inbox.behind |= event["seq"] > after + 1  # a gap, which the log fills
                        events = [event] if event["seq"] == after + 1 else []
                    elif inbox.behind:
                        events, end = await self._read(stream_id, after, inbox)
                        if not events and end is not None:
                            if after == began_after:  # it asked for what comes after the end
                                return
                            raise NotFoundError("Redis has rolled back events that were read.")
                    else:
                        await inbox.news()
                        continue
                    for event in map(positions.checked, events):
                        after, index = event["seq"], event["index"]
                        is_over = is_last(event)
                        yield event
                        if is_over:
                            return
        except NotFoundError:
            yield lost_event(after + 1, index)
        except UnavailableError as error:  # the stream itself may well go on, with its own event at this seq
            yield make_event(
                "error", after + 1, index, code=error.code, message=error.message, resumable=True
            )
        finally:
            inbox.close()

    async def _read(self, stream_id: str, after: int, inbox: _Inbox) -> Page:
        """Reads a page of the log, and retries for `patience_s` while Redis is down."""
        began = time.monotonic()
        while True:
            inbox.behind = False
            try:
                page = await self._store.read(stream_id, after)
            except UnavailableError:
                if time.monotonic() - began > self._patience_s:
                    raise
                if not inbox.behind:
                    await inbox.news()
                continue
            inbox.behind |= len(page.events) == PAGE_EVENTS
            return page
