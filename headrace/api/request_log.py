"""One line of JSON for each request that asks for work. It has nothing that the caller wrote."""

import logging
import secrets
import time
from contextvars import Context, ContextVar
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.tenants import tenant
from headrace.protocol.events import to_json

logger = logging.getLogger("ray.serve.headrace.requests")  # so that it reaches Serve's log of the gateway

_line: ContextVar[dict[str, Any]] = ContextVar("line")


def note(**fields: Any) -> None:
    """Adds to the line of the request that is being answered."""
    _line.get({}).update(fields)


class LogRequests:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") not in ("POST", "DELETE") or scope["path"] == "/v1/events":
            return await self._app(scope, receive, send)
        began = time.monotonic()
        line = {"id": secrets.token_hex(16), "method": scope["method"], "status": None}
        _line.set(line)

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
                MutableHeaders(scope=message)["x-headrace-request-id"] = line["id"]
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            line |= {"route": getattr(scope.get("route"), "path", None), "tenant": tenant.get()[:8]}
            line["ms"] = round(1000 * (time.monotonic() - began), 1)
            Context().run(logger.info, "%s", to_json(line))  # or Serve would add the caller's x-request-id
