"""Request bodies in, and replies out that stop when their caller leaves."""

import asyncio
import codecs
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

import fastapi
from pydantic import ValidationError
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from headrace.protocol.errors import HeadraceError, InvalidRequestError, TooLargeError
from headrace.protocol.events import to_json
from headrace.protocol.fields import MAX_KEY_LENGTH, Body, explain
from headrace.protocol.queries import EmbeddingRequest
from headrace.protocol.requests import Request

MAX_BODY_BYTES = 8 << 20
_KEEP_ALIVE_S = 15
AnyBody = TypeVar("AnyBody", bound=Body)
Routed = TypeVar("Routed", bound=Request | EmbeddingRequest)


async def read_body(http: fastapi.Request, kind: type[AnyBody]) -> tuple[AnyBody, int]:
    """The request and its size in bytes."""
    body = bytearray()
    async for chunk in http.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLargeError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.")
    try:
        return kind.model_validate_json(body.removeprefix(codecs.BOM_UTF8)), len(body)
    except ValidationError as error:
        raise InvalidRequestError(*explain(error, "The request body")) from None


async def read_request(http: fastapi.Request, kind: type[Routed]) -> tuple[Routed, int]:
    """The same, with the context key from the header if the body has none."""
    request, size = await read_body(http, kind)
    if not (request.context_key or request.prompt_cache_key):
        request.context_key = key_in_header(http, "x-session-id")
    return request, size


def key_in_header(http: fastapi.Request, name: str) -> str:
    key = http.headers.get(name, "").encode("latin-1").decode(errors="backslashreplace")
    if len(key) > MAX_KEY_LENGTH:
        raise InvalidRequestError(f"The header {name} is over {MAX_KEY_LENGTH} characters.")
    return key


def error_body(error: HeadraceError) -> dict[str, Any]:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: HeadraceError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "2"}}
    return JSONResponse(error_body(error), error.status, headers.get(error.status))


class Reply:
    """Either one JSON object, or `start` and then server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.is_streaming = False

    async def json(self, content: dict[str, Any], headers: Mapping[str, str]) -> None:
        response = Response(await _encoded(content), headers=headers, media_type="application/json")
        await self._send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await self._send({"type": "http.response.body", "body": response.body})

    async def start(self, headers: Mapping[str, str]) -> None:
        fixed = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [(name.encode(), value.encode()) for name, value in {**fixed, **headers}.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self.is_streaming = True

    async def write(self, text: str, last: bool = False) -> None:
        self.is_streaming = not last
        await self._send({"type": "http.response.body", "body": _on_one_line(text), "more_body": not last})


async def _encoded(content: dict[str, Any]) -> str:
    """A list item by item, so that a large reply stalls no stream."""
    fields = []
    for name, value in content.items():
        items = []
        for item in value if isinstance(value, list) else [value]:
            items.append(to_json(item))
            if len(items) > 1:
                await asyncio.sleep(0)
        fields.append(f'"{name}":' + (f"[{','.join(items)}]" if isinstance(value, list) else items[0]))
    return f"{{{','.join(fields)}}}"


def _on_one_line(text: str) -> bytes:
    """Escapes the characters that JSON allows raw, but that `splitlines` takes for line ends."""
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085").encode()


class WhileConnected(Response):
    """Runs `answer`, and cancels it if the caller disconnects."""

    def __init__(self, answer: Callable[[Reply], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        reply = Reply(send)
        answering = asyncio.create_task(self._answer(reply))
        tasks = [answering, asyncio.create_task(disconnect())]
        try:
            while not (await asyncio.wait(tasks, timeout=_KEEP_ALIVE_S, return_when=asyncio.FIRST_COMPLETED))[
                0
            ]:
                if reply.is_streaming:
                    await reply.write(": keep-alive\n\n")
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()
