"""Creates, claims, reads and ends streams, from an event loop."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from headrace.protocol.errors import HeadraceError, NotFoundError, UnavailableError
from headrace.protocol.events import Event, Result, Usage, make_event, to_json
from headrace.protocol.spec import RECORD_VERSION, StreamSpec
from headrace.streams.keys import OPEN_TTL_S, Keyspace
from headrace.streams.scripts import Claim, script, unpack_ids

PAGE_EVENTS = 256
_TIMEOUT_S = 5


class Page(NamedTuple):
    events: list[Event]
    ended: bool  # the stream has, though its last event may be on a later page


class Store:
    """Raises UnavailableError where Redis fails."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace = keyspace
        # One retry replaces a connection that was dropped while idle. Every script may run twice.
        # No socket timeout: redis-py's is asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
        pool = BlockingConnectionPool.from_url(
            keyspace.url, protocol=2, max_connections=8, socket_timeout=None, retry=Retry(NoBackoff(), 1)
        )
        self.redis = Redis.from_pool(pool)
        names = ("create", "claim", "end", "read", "renew")
        self._scripts = {name: self.redis.register_script(script(name)) for name in names}

    async def ping(self) -> None:
        await _asking(self.redis.ping())

    async def create(self, specs: list[StreamSpec]) -> None:
        arguments: list[Any] = [OPEN_TTL_S, RECORD_VERSION]
        for spec in specs:
            sizes = {"prompt_tokens": len(spec.prompt_ids), "max_tokens": spec.max_tokens}
            start = make_event("start", 0, spec.index, **sizes, seed=spec.sampling.seed)
            arguments += (self.keyspace.channel(spec.id), spec.to_json(), to_json(start))
        await self._run("create", self._keys(spec.id for spec in specs), arguments)

    async def renew(self, stream_ids: Iterable[str]) -> None:
        await self._run("renew", self._keys(stream_ids), [OPEN_TTL_S])

    async def claim(self, stream_id: str) -> Claim | None:
        """Fences off any earlier writer. None for a stream that has ended or expired."""
        attempt = secrets.token_hex(8)
        reply = await self._run("claim", self._keys([stream_id]), [attempt])
        if reply is None:
            return None
        version, request, last_seq, text_length, ids = reply
        if version != RECORD_VERSION:
            raise HeadraceError(f"Stream {stream_id} has record version {version}, not {RECORD_VERSION}.")
        return Claim(StreamSpec.from_json(request), attempt, last_seq, unpack_ids(ids), text_length)

    async def spec(self, stream_id: str) -> StreamSpec:
        request = await _asking(self.redis.hget(self.keyspace.keys(stream_id)[0], "request"))
        if request is None:
            raise _unknown(stream_id)
        return StreamSpec.from_json(request)

    async def read(self, stream_id: str, after: int, count: int = PAGE_EVENTS) -> Page:
        reply = await self._run("read", self._keys([stream_id]), [f"{after + 2}-0", count])
        if reply is None:
            raise _unknown(stream_id)
        return Page([json.loads(event) for event in reply[1:]], bool(reply[0]))

    async def result(self, stream_id: str) -> Result:
        result = Result(stream_id)
        while True:
            page = await self.read(stream_id, result.seq)
            for event in page.events:
                result.add(event)
            if len(page.events) < PAGE_EVENTS:
                return result

    async def cancel(self, stream_id: str, reason: str = "cancelled") -> None:
        spec, (events, _) = await self.spec(stream_id), await self.read(stream_id, 0, count=1)
        usage = Usage(len(spec.prompt_ids), -1, events[0].get("cached_tokens", 0) if events else 0)
        timing = {"total_ms": round(1000 * (time.time() - spec.created), 2)}
        await self._end(spec, "end", finish_reason=reason, usage=asdict(usage), timing=timing)

    async def fail(self, stream_id: str, code: str, message: str) -> None:
        await self._end(await self.spec(stream_id), "error", code=code, message=message)

    async def _end(self, spec: StreamSpec, type: str, **fields: Any) -> None:
        """Takes the stream from its replica, which learns of it at its next write."""
        event = to_json(make_event(type, -1, spec.index, **fields))
        arguments = [self.keyspace.finished_ttl_s, self.keyspace.channel(spec.id), event]
        await self._run("end", self._keys([spec.id]), arguments)

    def _keys(self, stream_ids: Iterable[str]) -> list[str]:
        return [key for stream_id in stream_ids for key in self.keyspace.keys(stream_id)]

    async def _run(self, name: str, keys: list[str], arguments: list[Any]) -> Any:
        return await _asking(self._scripts[name](keys, arguments))


async def _asking(call: Any) -> Any:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            return await call
    except TimeoutError as error:
        raise UnavailableError(f"Redis gave no answer within {_TIMEOUT_S} s.") from error
    except RedisError as error:
        raise UnavailableError(f"Redis failed: {error}") from error


def _unknown(stream_id: str) -> NotFoundError:
    return NotFoundError(f"There is no stream {stream_id}; it may have expired.")
