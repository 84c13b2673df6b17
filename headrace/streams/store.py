"""Creates, claims, reads and ends streams, from an event loop."""

import json
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from headrace.protocol.batching import Batcher
from headrace.protocol.cluster import Order
from headrace.protocol.errors import HeadraceError, InvalidRequestError, NotFoundError
from headrace.protocol.events import Event, Positions, Result, lost_event, make_event, parse_event, to_json
from headrace.protocol.spec import StreamSpec
from headrace.streams.client import RedisClient, checked
from headrace.streams.creation import Creation
from headrace.streams.exchange import command
from headrace.streams.keys import Keyspace
from headrace.streams.leases import Leases
from headrace.streams.records import Kept, make_records, parse_record, with_prompt
from headrace.streams.room import Room
from headrace.streams.scripts import Claim, Orphan, unpack_ids
from headrace.streams.subscriber import Subscriber

PAGE_EVENTS = 256
_NUM_PROMPTS_KEPT = 8
_SUBMISSION_VERSION = 1
_FILLED_IN = -1  # by end.lua


class Page(NamedTuple):
    events: list[Event]
    end: int | None  # the seq of the stream's last event, which may be on a later page


class Store:
    """The streams in Redis. Raises UnavailableError if Redis fails. Concurrent calls share a round trip."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace, self.redis = keyspace, RedisClient(keyspace)
        self._leases, self.room = Leases(self.redis), Room(self.redis)
        self._creation = Creation(self.redis, self._leases, self.room)
        self._discard = Batcher(self._discard_all)
        self._claim = self._batcher("claim", most=64)
        self._record = self._batcher("record", most=64)
        self._read = self._batcher("read", most=256)
        self._end = self._batcher("end", most=256)
        self._prompt = Batcher(self._fetch_prompts)
        self._prompts: dict[bytes, StreamSpec] = {}  # the shared ones that were last parsed, by name

    @property
    def num_errors(self) -> int:
        """The number of round trips that failed, and of connections that its subscribers lost."""
        return self.redis.errors.count

    def subscriber(self) -> Subscriber:
        """Makes a pub/sub subscriber, which the caller must close."""
        return Subscriber(self.redis)

    async def ping(self) -> None:
        await self.redis.ping()

    async def create(self, specs: list[StreamSpec], kept: Kept | None = None) -> bool:
        """Stores a request's streams, each with a lease. False if they exist."""
        return bool(await self.room.making_room(partial(self._creation.create, make_records(specs, kept))))

    async def discard(self, stream_ids: Iterable[str]) -> None:
        """Deletes those of the streams that no replica has claimed, with their leases."""
        await self._discard(list(stream_ids))

    async def reserve(self, idempotency_key: str, digest: str, stream_ids: list[str]) -> list[str]:
        """Records stream ids under an idempotency key. Returns the ids that were first recorded under it.

        `digest` is the request's hash, which must equal the first one.
        """
        record = to_json({"v": _SUBMISSION_VERSION, "digest": digest, "streams": stream_ids})
        key, ttl_s = self.keyspace.submission(idempotency_key), self.keyspace.finished_ttl_s
        first = json.loads(
            await self.room.making_room(partial(self.redis.run, "reserve", key, record, ttl_s))
        )
        if first["digest"] != digest:
            message = "This idempotency key was used for another request."
            raise InvalidRequestError(message, "idempotency_key", "idempotency_conflict")
        return list(first["streams"])

    async def exists(self, stream_id: str) -> bool:
        return bool(await self.redis.exists(self.keyspace.keys(stream_id)[0]))

    async def lease(self, stream_ids: Iterable[str], ended_ids: Iterable[str] = ()) -> list[Orphan]:
        """Renews open streams' leases and removes ended ones'. Takes and returns those that have run out."""
        open_ids, ended_ids = list(stream_ids), list(ended_ids)
        await self._leases.renew(open_ids)
        await self._leases.remove_ended(ended_ids)
        return await self._leases.take_lapsed()

    async def lease_older_records(self) -> None:
        """Gives an expired lease to each open stream that has none, so that it is adopted."""
        await self._leases.add_missing()

    async def lead(self, cluster_id: str, router_id: str, ttl_ms: int) -> str:
        """Takes or renews the lead, unless another router has it. Returns the leader's id."""
        leader: bytes = await self.redis.run("lead", self.keyspace.leader(cluster_id), router_id, int(ttl_ms))
        return leader.decode()

    async def resign(self, cluster_id: str, router_id: str) -> None:
        await self.redis.run("resign", self.keyspace.leader(cluster_id), router_id)

    async def publish(self, messages: Mapping[str, bytes]) -> None:
        """Publishes each message on the channel that is its key."""
        await self.redis.execute_all([command(self.keyspace.publish, *each) for each in messages.items()])

    async def set_demands(self, replicas: Mapping[str, float]) -> None:
        """Stores the number of replicas that each model's load would fill, by `pool_id`."""
        keys = {self.keyspace.demand(pool): count for pool, count in replicas.items()}
        await self.redis.execute_all([command("SET", key, count, "EX", 5) for key, count in keys.items()])

    async def demand(self, pool: str) -> float | None:
        """Reads what `set_demands` stored. None while there is no router."""
        stored = await self.redis.get(self.keyspace.demand(pool))
        return None if stored is None else float(stored)

    async def order(self, replica_ids: list[str], order: Order) -> None:
        """Queues an order for these replicas. Each takes it with its next report."""
        keys, text = map(self.keyspace.orders, replica_ids), order.to_json()
        await self.redis.execute_all([self.redis.scripts.for_key("order", key, text) for key in keys])

    async def claim(
        self, stream_id: str, replica: str = "", turn: int = 0, held: Claim | None = None
    ) -> Claim | None:
        """Makes a replica the stream's only writer, and returns the stream's request and progress.

        Returns `held` if that claim is still current, and None if the stream is over or has had a later turn.
        A stream that lacks a part is ended with an error. An unreadable one raises HeadraceError.
        """
        attempt = f"{turn} {secrets.token_hex(8)} {replica}"
        reply = await self._claim((stream_id, attempt, replica, str(turn), held.attempt if held else "none"))
        if reply is None or reply == b"held":
            return held if reply else None
        if reply == b"lost":
            await self._fail_as_lost(stream_id)
            return None
        own = parse_record(stream_id, *reply[:2])
        prompt, last_seq, text_length, ids, first_token_ms = reply[2:]
        if (spec := await self._with_shared_prompt(own, prompt) if prompt else own) is None:
            return None
        first_token_ms = float(first_token_ms) if first_token_ms else None
        return Claim(spec, attempt, last_seq, unpack_ids(ids), text_length, first_token_ms)

    async def spec(self, stream_id: str) -> StreamSpec:
        """Reads a stream's request. A finished stream lacks a shared prompt, which only open ones keep."""
        version, request, prompt, is_done = await self._record((stream_id,))
        if version is None:
            raise _unknown(stream_id)
        own = parse_record(stream_id, version, request)
        if (spec := await self._with_shared_prompt(own, prompt) if prompt and not is_done else own) is None:
            raise NotFoundError(f"Redis has lost the prompt of stream {stream_id}.")
        return spec

    async def num_tokens(self, stream_id: str) -> int:
        return int(await self.redis.strlen(self.keyspace.keys(stream_id)[2])) // 4

    async def read(self, stream_id: str, after: int, count: int = PAGE_EVENTS) -> Page:
        """The events that follow seq `after` with no gap, or else a `stream_lost` error in their place."""
        if (page := _page(await self._read((stream_id, after, count)), after)) is None:
            raise _unknown(stream_id)
        return page

    async def read_many(self, after: Mapping[str, int]) -> dict[str, Page | None]:
        """Reads a page of each stream after its seq in `after`. An unknown stream gets None."""
        calls = [(stream_id, seq, PAGE_EVENTS) for stream_id, seq in after.items()]
        replies = checked(await self.redis.run_each("read", calls))
        return {call[0]: _page(reply, call[1]) for call, reply in zip(calls, replies, strict=True)}

    async def result(self, stream_id: str) -> Result:
        result, positions = Result(stream_id), Positions(after=-1)
        while True:
            page = await self.read(stream_id, result.seq)
            for event in page.events:
                result.add(positions.checked(event))
                if result.error:
                    return result
            if len(page.events) < PAGE_EVENTS:
                return result

    async def cancel(self, stream_id: str, reason: str = "cancelled") -> None:
        usage = dict.fromkeys(("prompt_tokens", "completion_tokens", "cached_tokens"), _FILLED_IN)
        await self._finish(
            stream_id, "end", finish_reason=reason, usage=usage, timing={"total_ms": _FILLED_IN}
        )

    async def fail(self, stream_id: str, code: str, message: str) -> None:
        await self._finish(stream_id, "error", code=code, message=message)

    async def _finish(self, stream_id: str, type: str, **fields: Any) -> None:
        """Appends the last event and fences off the replica, which learns of it at its next write."""
        event = to_json(make_event(type, _FILLED_IN, _FILLED_IN, **fields))
        if await self._end((stream_id, event, time.time())) is None:
            raise _unknown(stream_id)

    async def _fail_as_lost(self, stream_id: str) -> None:
        lost = lost_event(0, 0)
        with suppress(NotFoundError):
            await self.fail(stream_id, lost["code"], lost["message"])

    async def _with_shared_prompt(self, own: StreamSpec, prompt: bytes) -> StreamSpec | None:
        """Adds the prompt that a stream shares with other choices. If that is gone, ends the stream."""
        if (shared := self._prompts.get(prompt) or await self._prompt(prompt)) is None:
            await self._fail_as_lost(own.id)
            return None
        return with_prompt(own, shared)

    async def _fetch_prompts(self, names: list[bytes]) -> list[StreamSpec | Exception | None]:
        found: dict[bytes, Any] = {name: self._prompts.get(name) for name in names}
        missing = [name for name, shared in found.items() if shared is None]
        keys = [self.keyspace.prompt(name.decode()) for name in missing]
        replies = await self.redis.execute([command("HGET", key, "request") for key in keys])
        for name, reply in zip(missing, replies, strict=True):
            found[name] = reply
            if isinstance(reply, bytes):
                try:
                    found[name] = self._prompts[name] = StreamSpec.from_json(reply)
                except HeadraceError as error:
                    found[name] = error
        self._prompts = dict(list(self._prompts.items())[-_NUM_PROMPTS_KEPT:])
        return [found[name] for name in names]

    async def _discard_all(self, requests: list[list[str]]) -> list[None]:
        stream_ids = [stream_id for each in requests for stream_id in each]
        await self._leases.remove(await self.room.drop(stream_ids, spares_claimed=True))
        return [None] * len(requests)

    def _batcher(self, script: str, most: int) -> Batcher[tuple[Any, ...], Any]:
        return Batcher(partial(self.redis.run_each, script), most)


def _page(reply: list[Any] | int | None, after: int) -> Page | None:
    if reply is None:
        return None
    if isinstance(reply, int):
        return Page([lost_event(after + 1, index=reply)], after + 1)
    return Page(list(map(parse_event, reply[1:])), reply[0] if reply[0] >= 0 else None)


def _unknown(stream_id: str) -> NotFoundError:
    return NotFoundError(f"There is no stream {stream_id}; it may have expired.")
