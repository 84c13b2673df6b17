"""The middleware that gives each request its metrics, its line in the log and its span."""

import random
import time
from collections.abc import Container
from contextvars import ContextVar
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.api.request_log import Line, RequestLog, current_line
from headrace.api.tenants import PROBES, tenant
from headrace.protocol.errors import HeadraceError
from headrace.protocol.tally import Tally
from headrace.protocol.tracing import Span, is_tracing

_UNCOUNTED = (*PROBES, "/metrics")
_METHODS = ("GET", "POST", "DELETE", "HEAD", "OPTIONS", "PUT", "PATCH")
_CALLER_LEFT = 499  # nginx's status for a request that got no reply

traceparent: ContextVar[str] = ContextVar("traceparent", default="")  # of the request's span, if it has one


class ObserveRequests:
    """`paths` are routes without parameters. They name a request that was refused before it was routed."""

    def __init__(self, app: ASGIApp, tally: Tally, log_path: str | None, paths: Container[str]) -> None:
        self._app, self._tally, self._paths = app, tally, paths
        self._log = RequestLog(log_path, tally)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _UNCOUNTED:
            return await self._app(scope, receive, send)
        began, span = time.monotonic(), None
        line: Line = {"method": scope["method"] if scope["method"] in _METHODS else "other", "status": None}
        if asks_for_work := scope["method"] in ("POST", "DELETE") and scope["path"] != "/v1/events":
            line = scope["log_line"] = {"id": random.randbytes(16).hex()} | line
            if is_tracing():
                parent = Headers(scope=scope).get("traceparent", "")
                span = Span(line["method"], parent, began, is_server=True)
        current_line.set(line)
        traceparent.set(span.traceparent if span else "")

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
                if asks_for_work:
                    header = b"x-headrace-request-id", str(line["id"]).encode()
                    message["headers"] = [*message.get("headers", ()), header]
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:  # which is answered further out
            line["status"] = line["status"] or HeadraceError.status
            line["ended"] = line["error"] = HeadraceError.code
            raise
        finally:
            now, line["route"] = time.monotonic(), self._route(scope)
            self._count(line, now - began)
            if span:
                _end_span(span, line, now)
            if asks_for_work:
                line |= {"tenant": tenant.get()[:8], "ms": round(1000 * (now - began), 1)}
                line["time"] = datetime.now(UTC)
                self._log.add(line)

    def _route(self, scope: Scope) -> str | None:
        """Its template, and never a path that the caller made up."""
        path: str = scope["path"]
        return getattr(scope.get("route"), "path", path if path in self._paths else None)

    def _count(self, line: Line, seconds: float) -> None:
        route, method, status = line["route"] or "none", line["method"], line["status"] or _CALLER_LEFT
        self._tally.add(f"http_requests {route} {method} {status // 100}xx")
        self._tally.observe(f"http_seconds {route} {method}", seconds)
        if code := line.get("error", None if line["status"] else "caller_left"):
            self._tally.add(f"http_errors {route} {status} {code} {line.get('model', '')}")


def _end_span(span: Span, line: Line, now: float) -> None:
    """A refusal is the caller's fault, and so not the span's error."""
    is_refusal = 400 <= (line["status"] or 0) < 500
    attributes = {
        "http.request.method": line["method"],
        "http.route": line["route"],
        "http.response.status_code": line["status"],
        "gen_ai.request.id": line["id"],
        "gen_ai.request.model": line.get("model"),
        "gen_ai.usage.prompt_tokens": line.get("prompt_tokens"),
        "gen_ai.usage.completion_tokens": line.get("completion_tokens"),
        "headrace.ended": line.get("ended"),
    }
    if line["route"]:
        span.rename(f"{line['method']} {line['route']}")
    span.end(now, attributes, None if is_refusal else line.get("error"))
    line["trace_id"] = span.trace_id
