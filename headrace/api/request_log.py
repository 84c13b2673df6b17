"""One line of JSON for each request that asks for work.

Of what the caller wrote, it has only a refused field's name and the trace's id.
"""

import asyncio
import logging
import re
from contextvars import Context, ContextVar
from typing import Any

import orjson

from headrace.api.log_file import LogFile
from headrace.protocol.errors import HeadraceError
from headrace.protocol.tally import Tally

logger = logging.getLogger("ray.serve.headrace.requests")  # so that it reaches Serve's log of the gateway

Line = dict[str, Any]

_GATHER_S = 0.05  # lines cost less in a burst
_RETRY_S = 0.5
_MOST_WAITING_LINES = 20_000  # while one write hangs
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z0-9_]{0,31}|[0-9]{1,6}")  # or an index
_MOST_NAMES = 12
current_line: ContextVar[Line] = ContextVar("line")


def note(**fields: Any) -> None:
    """Adds to the line of the request that is being answered."""
    current_line.get({}).update(fields)


def note_error(error: HeadraceError) -> None:
    """Not its message, which may quote the request."""
    note(ended=error.code, error=error.code)
    if error.param:  # an unknown field's name is the caller's own text
        names = error.param.split(".")[:_MOST_NAMES]
        note(param=".".join(name if _FIELD_NAME.fullmatch(name) else "*" for name in names))


class RequestLog:
    """Writes to Serve's log, and to `path` if there is one."""

    def __init__(self, path: str | None, tally: Tally) -> None:
        self._file = LogFile(path, tally) if path else None
        self._unwritten: list[Line] = []
        self._for_file: list[bytes] = []
        self._appending: asyncio.Task[None] | None = None
        self._tally = tally

    def add(self, line: Line) -> None:
        if not self._unwritten:  # in a new context, or Serve would add the caller's x-request-id
            asyncio.get_running_loop().call_later(_GATHER_S, self._write, context=Context())
        self._unwritten.append(line)

    def _write(self) -> None:
        texts = [orjson.dumps(line, option=orjson.OPT_UTC_Z) for line in self._unwritten]
        self._unwritten = []
        if logger.isEnabledFor(logging.INFO):
            for text in texts:  # not with `logger.info`, which searches the stack for its caller
                record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, text.decode(), (), None)
                record.log_to_stderr = False  # Serve's second copy
                logger.handle(record)
        if not self._file:
            return
        if len(self._for_file) >= _MOST_WAITING_LINES:
            return self._tally.add("dropped_log_lines", len(texts))
        self._for_file += texts
        if not self._appending or self._appending.done():
            self._appending = asyncio.create_task(self._append_all(self._file))

    async def _append_all(self, file: LogFile) -> None:
        """In another thread, so that a slow disk stalls no stream."""
        is_written = True
        while self._for_file or not is_written:
            texts, self._for_file = self._for_file, []
            if not (is_written := await asyncio.to_thread(file.append, texts)):
                await asyncio.sleep(_RETRY_S)
