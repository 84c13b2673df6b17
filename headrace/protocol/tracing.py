"""OpenTelemetry spans. A stream's record and its ticket have the `traceparent` of its request's span.

It is empty unless the request is traced, and then nothing here runs. OpenTelemetry is imported on demand.
"""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Tracer

Attributes = Mapping[str, str | int | float | None]  # those that are None are left out

_EXPORT_EVERY_MS = 500  # within the second that a draining cluster waits after its last request
_tracer: "Tracer | None" = None


def start_tracing(endpoint: str | None, role: str) -> None:
    """For this process. The provider is not the global one, with which FastAPI would trace callers' URLs."""
    global _tracer
    if not endpoint:
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    service = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "headrace", "headrace.role": role}
    provider = TracerProvider(resource=Resource.create(service))
    provider.add_span_processor(
        BatchSpanProcessor(_exporter(endpoint), schedule_delay_millis=_EXPORT_EVERY_MS)
    )
    _tracer = provider.get_tracer("headrace")


def is_tracing() -> bool:
    return _tracer is not None


def _exporter(endpoint: str) -> "SpanExporter":
    """OTLP over HTTP has a path, and over gRPC none."""
    if endpoint.startswith(("http://", "https://")) and urlsplit(endpoint).path.strip("/"):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(endpoint)


class Span:
    """Times are `time.monotonic()`. Under a `parent` that is empty or malformed, it starts a trace."""

    def __init__(self, name: str, parent: str, began: float, is_server: bool = False) -> None:
        from opentelemetry.context import Context
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        assert _tracer
        context = TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
        kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
        self._span = _tracer.start_span(name, context, kind, start_time=_unix_ns(began))
        ids = self._span.get_span_context()
        self.trace_id = f"{ids.trace_id:032x}"
        # For its children. Empty if the caller or the sampler has left this trace out.
        self.traceparent = f"00-{self.trace_id}-{ids.span_id:016x}-01" if ids.trace_flags.sampled else ""

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def end(self, now: float, attributes: Attributes | None = None, error: str | None = None) -> None:
        """`error` is a code, and never a message, which may quote the request."""
        from opentelemetry.trace import StatusCode

        stated = {**(attributes or {}), "error.type": error}
        self._span.set_attributes({name: value for name, value in stated.items() if value is not None})
        if error:
            self._span.set_status(StatusCode.ERROR)
        self._span.end(_unix_ns(now))


def _unix_ns(monotonic: float) -> int:
    return time.time_ns() - round((time.monotonic() - monotonic) * 1e9)
