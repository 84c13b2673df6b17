"""Which router answers for an open stream: a sorted set of stream ids, by when their lease ends."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from headrace.streams.client import RedisClient
from headrace.streams.exchange import Command, command
from headrace.streams.keys import OPEN_TTL_S
from headrace.streams.scripts import STILL_OPEN, Orphan, pack

# Streams in one round trip, so that neither Redis nor the event loop is held for long.
_MOST_LEASED = 1000
_MOST_EXAMINED = 250
_ROUND_S = OPEN_TTL_S / 10  # in which each open stream's keys are renewed once
_CALLS_IN_ROUND = 20


class Leases:
    def __init__(self, redis: RedisClient) -> None:
        self._redis, self._key = redis, redis.keyspace.leases()
        self._unrenewed: list[str] = []  # in this round
        self._next_round = 0.0

    def granting(self, stream_ids: list[str]) -> list[Command]:
        """For new streams."""
        return [self._leasing("new", some) for some in chunks(stream_ids, _MOST_LEASED)]

    async def renew(self, stream_ids: list[str]) -> None:
        for some in chunks(stream_ids, _MOST_LEASED):
            await self._redis.execute_all([self._leasing("all", some)])
        if stream_ids and not self._unrenewed and time.monotonic() >= self._next_round:
            self._unrenewed, self._next_round = stream_ids, time.monotonic() + _ROUND_S
        if stream_ids:
            count = max(len(stream_ids) // _CALLS_IN_ROUND, _MOST_EXAMINED)
            for some in chunks(self._unrenewed[:count], _MOST_EXAMINED):
                await self._renew_keys(some)
            self._unrenewed = self._unrenewed[count:]

    async def remove(self, stream_ids: list[str]) -> None:
        for some in chunks(stream_ids, _MOST_LEASED):
            await self._redis.execute_all([command("ZREM", self._key, *some)])

    async def remove_ended(self, stream_ids: list[str]) -> None:
        """Removes the leases of ended streams. One whose end a Redis failover lost stays, to be adopted."""
        for some in chunks(stream_ids, _MOST_EXAMINED):
            still_open = await self._open_among(some)
            await self.remove([each for each in some if each not in still_open])

    async def take_lapsed(self) -> list[Orphan]:
        """Takes the leases that have run out, and returns their open streams. The others are removed."""
        orphans: list[Orphan] = []
        cutoff = b""
        while True:
            cutoff, lapsed = await self._redis.run("lapsed", self._key, _MOST_EXAMINED, cutoff)
            stream_ids = [each.decode(errors="replace") for each in lapsed]
            found = await self._renew_keys(stream_ids)
            await self.remove(list(set(stream_ids).difference(each.stream_id for each in found)))
            orphans += found
            if len(lapsed) < _MOST_EXAMINED:
                return orphans

    async def add_missing(self) -> None:
        async for stream_ids in self._redis.scan_streams():
            if still_open := await self._open_among(stream_ids):
                await self._redis.zadd(self._key, dict.fromkeys(still_open, 0), nx=True)

    async def _open_among(self, stream_ids: list[str]) -> set[str]:
        replies = await self._redis.run_each("finished", [(each,) for each in stream_ids])
        _check_all_but_damaged(replies)
        pairs = zip(stream_ids, replies, strict=True)
        return {stream_id for stream_id, reply in pairs if isinstance(reply, list) and reply[0] == STILL_OPEN}

    def _leasing(self, which: str, stream_ids: list[str]) -> Command:
        return self._redis.scripts.for_key("lease", self._key, which, pack(stream_ids))

    async def _renew_keys(self, stream_ids: list[str]) -> list[Orphan]:
        """Extends the expiry of the streams' keys. Returns an `Orphan` for each that is open."""
        replies = await self._redis.run_each("renew", [(each,) for each in stream_ids])
        _check_all_but_damaged(replies)
        found, prompts = [], set()
        for stream_id, reply in zip(stream_ids, replies, strict=True):
            if isinstance(reply, list):
                replica, turn, silent_ms, prompt = reply
                found.append(Orphan(stream_id, replica.decode(errors="replace"), turn, silent_ms / 1000))
                prompts.add(prompt)
        keys = [self._redis.keyspace.prompt(name.decode()) for name in prompts if name]
        await self._redis.execute_all([command("EXPIRE", key, OPEN_TTL_S) for key in keys])
        return found


def _check_all_but_damaged(replies: list[Any]) -> None:
    """A key of another type is no stream, and must not hide those that are."""
    for reply in replies:
        if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
            raise reply


def chunks(stream_ids: Iterable[str], size: int) -> Iterator[list[str]]:
    every = list(stream_ids)
    return (every[at : at + size] for at in range(0, len(every), size))
