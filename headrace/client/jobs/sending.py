"""Gets one row its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from headrace.client.connection import Connection
from headrace.client.fan_out import AsyncFanOut, plan
from headrace.client.jobs import records
from headrace.client.jobs.rows import Json, Row
from headrace.client.patience import Patience, Value
from headrace.protocol.errors import (
    AuthenticationError,
    HeadraceError,
    InvalidRequestError,
    StreamError,
    UnavailableError,
)
from headrace.protocol.events import Result

_REPLY_TIMEOUT_S = 24 * 3600
_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
# No fault of the row's.
_TRANSIENT_ERRORS = ("unavailable", "stream_lost", "model_changed", "model_asleep", "not_found")
_MAX_RETRIES = 3


async def with_retries(patience: Patience, attempt: Callable[[], Awaitable[Value]]) -> Value:
    """Waits out a 429 or a 503, and sends a row again whose stream was lost."""
    retries = 0
    while True:
        try:
            return await patience.call(attempt)
        except UnavailableError:
            raise
        except HeadraceError as error:
            retries += 1
            if error.code not in _TRANSIENT_ERRORS or retries > _MAX_RETRIES:
                raise
        await asyncio.sleep(1)


def read_call(row: Row, urls: Sequence[str]) -> tuple[str, Json]:
    """The `url` and the `body` of a row in OpenAI's batch format."""
    url, body = row.fields.get("url"), row.fields.get("body")
    if row.fields.get("method") not in ("POST", None):
        raise InvalidRequestError("Its `method` must be POST.", "method")
    if not isinstance(url, str) or url not in urls:
        raise InvalidRequestError(f"Its `url` must be {' or '.join(urls)}.", "url")
    if not isinstance(body, dict):
        raise InvalidRequestError("Its `body` must be a JSON object.", "body")
    return url, body


@dataclass(frozen=True, slots=True)
class Sender:
    connection: Connection
    patience: Patience
    defaults: Json
    is_openai_batch: bool
    chat: bool
    system: str | None

    async def answer(self, row: Row) -> Json:
        """Its record. Raises only what would stop every other row too."""
        try:
            return await with_retries(self.patience, partial(self._attempt, row))
        except (AuthenticationError, UnavailableError):
            raise
        except HeadraceError as error:
            return (records.openai_batch if self.is_openai_batch else records.native)(row, error)

    async def _attempt(self, row: Row) -> Json:
        if row.fault:
            raise InvalidRequestError(row.fault)
        if self.is_openai_batch:
            return records.openai_batch(row, await self._call(row))
        return records.native(row, await self._generate(row))

    def _with_defaults(self, row: Row, fields: Json) -> Json:
        defaults = {"priority": 1} | self.defaults
        if "seed" in defaults:
            defaults["seed"] += row.number
        return defaults | {name: value for name, value in fields.items() if value is not None}

    async def _generate(self, row: Row) -> list[Result]:
        fields = {"include_timing": False} | self._with_defaults(row, row.fields) | {"emit_tokens": False}
        prompt, messages, n = fields.pop("prompt", None), fields.pop("messages", None), fields.pop("n", 1)
        if (prompt is None) == (messages is None):
            raise InvalidRequestError("It needs either `prompt` or `messages`.")
        system = fields.pop("system", self.system)
        if isinstance(prompt, str) and prompt and (self.chat or system):
            prompt, messages = None, prompt
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        if system and isinstance(messages, list) and messages and not _is_system(messages[0]):
            messages = [{"role": "system", "content": system}, *messages]

        requests = plan(prompt, None if messages is None else [messages], None, None, n, fields)
        async with AsyncFanOut(self.connection, requests, waits=False) as streams:
            results = await streams.results()
        for result in results:
            if result.error or result.finish_reason == "cancelled":
                raise StreamError(**result.error or {"message": "It was cancelled.", "code": "cancelled"})
        return results

    async def _call(self, row: Row) -> Json:
        url, body = read_call(row, _URLS)
        if url == "/v1/embeddings":
            body = {"priority": self.defaults.get("priority", 1)} | body
        else:
            body = self._with_defaults(row, body) | {"stream": False, "emit_tokens": False}
        reply = await self.connection.transport.post(url, body, _REPLY_TIMEOUT_S)
        if any(choice["finish_detail"] == "cancelled" for choice in reply.get("choices", ())):
            raise StreamError("It was cancelled.", code="cancelled")
        return reply


def _is_system(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") == "system"
