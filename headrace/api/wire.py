"""Replies, which stop when their caller leaves."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import orjson
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from headrace.api.anthropic.errors import anthropic_error, is_anthropic, request_id
from headrace.api.request_log import note_error
from headrace.protocol.errors import HeadraceError

_KEEP_ALIVE_S = 15
_UNWATCHED_S = 0.25  # a reply that is quicker saves the two tasks that watch its caller
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}


def error_body(error: HeadraceError) -> dict[str, Any]:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def error_response(error: HeadraceError, scope: Scope | None = None) -> Response:
    """In the dialect of the request, whose line in the log it also marks."""
    note_error(error)
    headers = _ERROR_HEADERS.get(error.status, {})
    if scope and is_anthropic(scope):
        name = request_id(scope)
        return JSONResponse(anthropic_error(error, name), error.status, headers | {"request-id": name})
    return JSONResponse(error_body(error), error.status, headers)


def version_header(weight_version: str | None) -> dict[str, str]:
    return {"x-headrace-weight-version": weight_version} if weight_version else {}


def json_response(content: dict[str, Any]) -> Response:
    return Response(orjson.dumps(content), media_type="application/json")


def list_response(data: list[dict[str, Any]], has_more: bool) -> Response:
    """One page of a list, in OpenAI's shape."""
    first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": has_more}
    return json_response(page)


def typed_event(event: dict[str, Any]) -> str:
    """A server-sent event that is named after its `type`."""
    return f"event: {event['type']}\ndata: {orjson.dumps(event).decode()}\n\n"


class Reply:
    """Either one JSON object, or `start` and then server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.headers: dict[str, str] = {}  # beside those that `json` or `start` is given
        self.is_streaming = False
        self.keep_alive = ": keep-alive\n\n"  # what is sent now and then while it streams

    async def json(self, content: dict[str, Any], headers: Mapping[str, str]) -> None:
        response = Response(
            await _encoded(content), headers={**self.headers, **headers}, media_type="application/json"
        )
        await self._send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        await self._send({"type": "http.response.body", "body": response.body})

    async def start(self, headers: Mapping[str, str]) -> None:
        fixed = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        raw = [
            (name.encode(), value.encode()) for name, value in {**fixed, **self.headers, **headers}.items()
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self.is_streaming = True

    async def write(self, text: str, last: bool = False) -> None:
        self.is_streaming = not last
        await self._send({"type": "http.response.body", "body": _on_one_line(text), "more_body": not last})


async def _encoded(content: dict[str, Any]) -> bytes:
    """A list item by item, so that a large reply stalls no stream."""
    fields = dict(content)
    for name, value in content.items():
        if isinstance(value, list) and len(value) > 1:
            fields[name] = []
            for item in value:
                fields[name].append(orjson.Fragment(orjson.dumps(item)))
                await asyncio.sleep(0)
    return orjson.dumps(fields)


def _on_one_line(text: str) -> bytes:
    """Escapes the characters that JSON allows raw, but that `splitlines` takes for line ends."""
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085").encode()


class WhileConnected(Response):
    """Runs `answer`, and cancels it if the caller disconnects."""

    def __init__(self, answer: Callable[[Reply], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, answering = Reply(send), asyncio.current_task()
        assert answering
        watching: asyncio.Task[None] | None = None

        def watch() -> None:
            nonlocal watching
            watching = asyncio.create_task(_cancel_on_disconnect(answering, receive, reply))

        timer = answering.get_loop().call_later(_UNWATCHED_S, watch)
        try:
            await self._answer(reply)
        except asyncio.CancelledError:
            has_left = watching and watching.done()
            if not has_left or answering.uncancel():
                raise
        finally:
            timer.cancel()
            if watching:
                watching.cancel()


async def _cancel_on_disconnect(answering: asyncio.Task[Any], receive: Receive, reply: Reply) -> None:
    """Until then, it keeps a stream's connection from looking idle."""

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_S)
            if reply.is_streaming:
                await reply.write(reply.keep_alive)

    keeping_alive = asyncio.create_task(keep_alive())
    try:
        with suppress(Exception):  # a link that fails has no caller either
            while (await receive())["type"] != "http.disconnect":
                pass
        answering.cancel()
    finally:
        keeping_alive.cancel()
