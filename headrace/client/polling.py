"""Events by a long poll, one for all the streams that are being read."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from itertools import islice
from typing import NamedTuple

from headrace.client.http import HttpTransport
from headrace.protocol.errors import HeadraceError, InvalidRequestError, NotFoundError, UnavailableError
from headrace.protocol.events import Event, is_last, lost_event

_GATHER_S = 0.004  # in which the readers that the last poll served come back
_MOST_STREAMS = 1024


class _Question(NamedTuple):
    stream_id: str
    after: int
    answer: asyncio.Future[list[Event] | None]


class Poller:
    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport
        self._questions: list[_Question] = []  # in no poll yet
        self._polls: set[asyncio.Task[None]] = set()
        self._is_due = False

    async def events(self, stream_id: str, after: int) -> AsyncGenerator[Event, None]:
        # Or the poll would be refused, for all its streams.
        if not re.fullmatch("-1|[0-9]{1,9}", str(after)):
            raise InvalidRequestError("`after` must be an event's seq.", "after")
        if not re.fullmatch("[0-9a-f]{32}", stream_id):
            raise NotFoundError("There is no such stream: an id has 32 hexadecimal digits.")
        after, event, failing_since = int(after), None, None
        while not (event and is_last(event)):
            self._ask([question := _Question(stream_id, after, asyncio.Future())])
            try:
                if (events := await question.answer) is None:
                    return
            except NotFoundError:
                if event is None:
                    raise
                events = [lost_event(after + 1, event["index"])]
            except UnavailableError:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() - failing_since > self._transport.patience_s:
                    raise
                await asyncio.sleep(0.2)
                continue
            failing_since = None
            for event in events:
                after = event["seq"]
                yield event

    async def close(self) -> None:
        for question in self._questions:
            question.answer.cancel()
        for poll in self._polls:
            poll.cancel()
        await asyncio.gather(*self._polls, return_exceptions=True)

    def _ask(self, questions: list[_Question]) -> None:
        """A poll that is under way stays so. Its streams join the others when it returns."""
        self._questions += questions
        if self._questions and not self._is_due:
            self._is_due = True
            self._polls.add(poll := asyncio.create_task(self._poll()))
            poll.add_done_callback(self._polls.discard)

    async def _poll(self) -> None:
        await asyncio.sleep(_GATHER_S)
        waiting = [each for each in self._questions if not each.answer.done()]
        asked = dict(islice({each.stream_id: each for each in waiting}.items(), _MOST_STREAMS))
        self._questions, self._is_due = [], False
        self._ask([each for each in waiting if asked.get(each.stream_id) is not each])
        try:
            if asked:
                await self._answer(asked)
        except HeadraceError as error:
            for question in asked.values():
                if not question.answer.done():
                    question.answer.set_exception(error)
        finally:
            for question in asked.values():
                question.answer.cancel()

    async def _answer(self, asked: dict[str, _Question]) -> None:
        after = {stream_id: question.after for stream_id, question in asked.items()}
        wait_ms = 1050 - round(1000 * time.monotonic()) % 1000  # so that idle polls end together, and merge
        news = await self._transport.post("/v1/events", {"after": after, "wait_ms": wait_ms})
        for stream_id, _, answer in asked.values():
            if answer.done():
                continue
            if stream_id in news["unknown"]:
                answer.set_exception(NotFoundError(f"There is no stream {stream_id}; it may have expired."))
            else:
                answer.set_result(None if stream_id in news["ended"] else news["events"].get(stream_id, []))
