"""Stores new streams: many requests in one round trip, and each of them whole or not at all."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from headrace.protocol.batching import Batcher
from headrace.protocol.errors import UnavailableError
from headrace.protocol.spec import RECORD_VERSION
from headrace.streams.client import RedisClient, checked
from headrace.streams.leases import Leases
from headrace.streams.records import Records
from headrace.streams.room import Room

_MOST_BATCHED_BYTES = 64 << 10  # a larger request travels alone, so that it holds up no other


class Creation:
    def __init__(self, redis: RedisClient, leases: Leases, room: Room) -> None:
        self._redis, self._leases, self._room = redis, leases, room
        self._batched = Batcher(self._store, most=128)

    async def create(self, records: Records) -> bool:
        """Stores one request's streams. Returns False if they already exist."""
        if records.size <= _MOST_BATCHED_BYTES:
            replies = await self._batched(records)
        else:
            (replies,) = checked(await self._store([records]))
        stream_ids = [call[0] for call in records.streams]
        new = [stream_id for stream_id, reply in zip(stream_ids, replies, strict=False) if reply == 1]
        if error := _first_error(replies):  # on Redis Cluster, maybe of only one node
            with suppress(UnavailableError):
                await self._room.drop(new, spares_claimed=True)
            raise error
        return bool(new)

    async def _store(self, requests: list[Records]) -> list[list[Any] | Exception]:
        """Returns, for each request, Redis's replies about its streams and then about the leases."""
        failures = await self._share_prompts(requests)  # first, so that no stream is without its prompt
        ready = [records for records, failure in zip(requests, failures, strict=True) if not failure]
        calls = [call for records in ready for call in records.streams]
        replies = await self._redis.run_each(
            "create", calls, self._leases.granting([call[0] for call in calls]), replicated=True
        )
        of_streams, of_leases = iter(replies), replies[len(calls) :]
        return [
            failure or [*islice(of_streams, len(records.streams)), *of_leases]
            for records, failure in zip(requests, failures, strict=True)
        ]

    async def _share_prompts(self, requests: list[Records]) -> list[Exception | None]:
        scripts, key = self._redis.scripts, self._redis.keyspace.prompt
        commands = [
            scripts.for_key("share", key(name), RECORD_VERSION, request, " ".join(stream_ids))
            for records in requests
            for name, request, stream_ids in records.prompts
        ]
        replies = iter(await self._redis.execute(commands, replicated=True))
        return [_first_error(islice(replies, len(records.prompts))) for records in requests]


def _first_error(replies: Iterable[Any]) -> Exception | None:
    errors = [reply for reply in replies if isinstance(reply, Exception)]
    return errors[0] if errors else None
