"""The router's span: from when a stream joins its queue until it is placed. One that moves gets another."""

import time

from headrace.protocol.tracing import Span, is_tracing
from headrace.router.waiting import Entry


def trace_placement(entry: Entry, replica_id: str, outcome: str) -> None:
    if entry.ticket.traceparent and is_tracing():
        attributes = {
            "gen_ai.request.id": entry.ticket.stream_id,
            "headrace.replica": replica_id,
            "headrace.routing_outcome": outcome,
            "headrace.previous_replica": entry.previous.id if entry.previous else None,
        }
        Span("route", entry.ticket.traceparent, entry.queued_at).end(time.monotonic(), attributes)
