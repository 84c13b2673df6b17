"""The headers that every reply gets, whichever part of the gateway sends it: CORS, and the caller's id."""

import re

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.settings import Settings

_REQUEST_ID = b"x-request-id"
_USABLE_ID = re.compile(rb"[^\x00-\x1f\x7f]{1,512}")
_EXPOSED = (
    "x-request-id",
    "request-id",
    "x-headrace-request-id",
    "x-headrace-replica",
    "x-headrace-weight-version",
    "retry-after",
)


def with_headers(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Outside all else, so that errors get them, and a preflight needs no key."""
    return _KeepRequestId(_with_cors(app, settings))


class BehindProxy:
    """The same behind Serve's proxy, which adds the request's id itself, beside any other."""

    def __init__(self, app: FastAPI, settings: Settings) -> None:
        self.routes, self.router = app.routes, app.router  # Serve labels its metrics by them
        self._app = _with_cors(app, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, _replacing_id(send, []))


class _KeepRequestId:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for name, value in scope.get("headers", ()):
            if name == _REQUEST_ID and _USABLE_ID.fullmatch(value):
                send = _replacing_id(send, [(name, value)])
                break
        await self._app(scope, receive, send)


def _replacing_id(send: Send, replacement: list[tuple[bytes, bytes]]) -> Send:
    async def replacing(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [header for header in message.get("headers", ()) if header[0] != _REQUEST_ID]
            message["headers"] = others + replacement
        await send(message)

    return replacing


def _with_cors(app: ASGIApp, settings: Settings) -> ASGIApp:
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=[method.upper() for method in settings.allowed_methods],
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
        expose_headers=_EXPOSED,
    )
