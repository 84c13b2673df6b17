"""Deletes streams and responses: those that were refused, and in a full Redis those that finished first."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from headrace.protocol.errors import UnavailableError
from headrace.streams.client import RedisClient, checked
from headrace.streams.errors import FULL
from headrace.streams.exchange import command
from headrace.streams.leases import chunks
from headrace.streams.scripts import STILL_OPEN

_MOST_STREAMS = 20_000  # looked at in one go
_REST_S = 50e-6  # after that for each of them, or a Redis that stays full would do little but be searched
_CHUNK = 500
_GRACE_S = 5  # for a finished stream's readers

Stored = TypeVar("Stored")
Expiring = tuple[int, str]  # the seconds that it has left, and a stream's id


class Room:
    def __init__(self, redis: RedisClient) -> None:
        self._redis = redis
        self._making = asyncio.Lock()
        self._rests_until = 0.0

    async def making_room(self, store: Callable[[], Awaitable[Stored]]) -> Stored:
        """If Redis is too full for `store`, makes room and tries once more."""
        try:
            return await store()
        except UnavailableError as error:
            if error.code != FULL:
                raise
        await self.make()
        return await store()

    async def make(self) -> None:
        """Drops the older half of the finished streams, and of the stored responses if those are more.

        Callers that come meanwhile wait for the same.
        """
        is_first = not self._making.locked()
        async with self._making:
            if is_first and time.monotonic() >= self._rests_until:
                finished, responses, num_streams = await self._find_finished()
                responses += await self._find_responses()
                await self.drop(_older_half(finished), spares_claimed=False)
                if len(responses) > len(finished):
                    await self.drop_responses(_older_half(responses))
                self._rests_until = time.monotonic() + _REST_S * (num_streams - len(finished))

    async def drop_responses(self, stream_ids: list[str]) -> None:
        """Deletes stored responses, with their streams."""
        for some in chunks(stream_ids, _CHUNK):
            await self._redis.execute_all(
                [command("DEL", self._redis.keyspace.response(each)) for each in some]
            )
        await self.drop(stream_ids, spares_claimed=False)

    async def drop(self, stream_ids: list[str], spares_claimed: bool) -> list[str]:
        """Deletes streams, and returns those that are gone. A shared prompt goes with its last open one."""
        gone: dict[str, bytes] = {}
        for some in chunks(stream_ids, _CHUNK):
            replies = checked(await self._redis.run_each("drop", [(each, spares_claimed) for each in some]))
            gone |= {each: prompt for each, prompt in zip(some, replies, strict=True) if prompt is not None}
        keys = [self._redis.keyspace.prompt(name.decode()) for name in set(gone.values()) if name]
        for some in chunks(keys, _CHUNK // 10):
            await self._drop_unused_prompts(some)
        return list(gone)

    async def _drop_unused_prompts(self, keys: list[str]) -> None:
        listed = await self._redis.execute_all([command("HGET", key, "streams") for key in keys])
        users = {key: (ids or b"").decode().split() for key, ids in zip(keys, listed, strict=True)}
        stream_ids = [stream_id for ids in users.values() for stream_id in ids]
        ttls = checked(await self._redis.run_each("finished", [(each,) for each in stream_ids]))
        still_open = {
            stream_id for stream_id, (ttl, _) in zip(stream_ids, ttls, strict=True) if ttl == STILL_OPEN
        }
        await self._redis.execute_all(
            [command("DEL", key) for key in keys if still_open.isdisjoint(users[key])]
        )

    async def _find_finished(self) -> tuple[list[Expiring], list[Expiring], int]:
        """The plain streams, those of background responses, and the number that it looked at."""
        most_ttl, num_streams = self._redis.keyspace.finished_ttl_s - _GRACE_S, 0
        finished, responses = [], []
        async with aclosing(self._redis.scan_streams()) as scan:
            async for stream_ids in scan:
                replies = await self._redis.run_each("finished", [(each,) for each in stream_ids])
                for stream_id, reply in zip(stream_ids, replies, strict=True):
                    match reply:
                        case [ttl, 1] if ttl >= 0:
                            responses.append((ttl, stream_id))
                        case [ttl, 0] if 0 <= ttl <= most_ttl:
                            finished.append((ttl, stream_id))
                if (num_streams := num_streams + len(stream_ids)) >= _MOST_STREAMS:
                    break
        return finished, responses, num_streams

    async def _find_responses(self) -> list[Expiring]:
        key, found = self._redis.keyspace.response, []
        async with aclosing(self._redis.scan_streams(key("*"))) as scan:
            async for stream_ids in scan:
                ttls = await self._redis.execute_all([command("TTL", key(each)) for each in stream_ids])
                found += list(zip(ttls, stream_ids, strict=True))
                if len(found) >= _MOST_STREAMS:
                    break
        return found


def _older_half(found: list[Expiring]) -> list[str]:
    return [stream_id for _, stream_id in sorted(found)[: (len(found) + 1) // 2]]
