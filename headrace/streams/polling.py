"""Reads many streams' logs in one call, for callers that cannot hold a subscription."""

import json
from typing import NamedTuple

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from headrace.protocol.events import Event
from headrace.streams.keys import Keyspace
from headrace.streams.scripts import script
from headrace.streams.store import PAGE_EVENTS, asking

_OPEN, _UNKNOWN = -1, -2


class News(NamedTuple):
    events: dict[str, list[Event]]
    ended: list[str]  # with nothing after the given seq
    unknown: list[str]


class Polling:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        # Its own pool, since each poll holds a connection while it waits.
        self._redis = Redis.from_url(
            keyspace.url, protocol=2, max_connections=4096, socket_timeout=None, retry=Retry(NoBackoff(), 1)
        )
        self._ends = self._redis.register_script(script("ends"))

    async def poll(self, after: dict[str, int], wait_ms: int) -> News:
        """Returns when there is any news, or after `wait_ms`."""
        keys = {stream_id: self._keyspace.keys(stream_id) for stream_id in after}
        ends = dict(zip(after, await asking(self._ends([each[0] for each in keys.values()])), strict=True))
        unknown = [stream_id for stream_id, end in ends.items() if end == _UNKNOWN]
        ended = [stream_id for stream_id, end in ends.items() if _OPEN < end <= after[stream_id]]
        logs = {keys[stream_id][1]: stream_id for stream_id in after}
        block = None if unknown or ended else wait_ms or None
        positions = {log: f"{after[stream_id] + 1}-0" for log, stream_id in logs.items()}
        found = await asking(self._redis.xread(positions, PAGE_EVENTS, block))  # type: ignore[arg-type]
        events = {
            logs[log.decode()]: [json.loads(fields[b"event"]) for _, fields in entries]
            for log, entries in found
        }
        return News(events, ended, unknown)
