"""The gateway's operations, which every API dialect and transport shares.

A route calls `admit` to turn a request into streams, then `follow` to submit them and read their events.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any

from headrace.api.models import Models, Served
from headrace.api.observer import traceparent
from headrace.api.offload import offload
from headrace.api.request_log import note, note_error
from headrace.api.tenants import Tenants, scoped
from headrace.protocol.batching import Batcher
from headrace.protocol.blocks import context_of
from headrace.protocol.cluster import ClusterState, Ticket, make_tickets
from headrace.protocol.errors import HeadraceError, NotFoundError, UnavailableError
from headrace.protocol.events import Event, is_last
from headrace.protocol.requests import Request, StreamRequest
from headrace.protocol.spec import StreamSpec
from headrace.protocol.tally import BUCKETS_CHOICES, BUCKETS_TOKENS, Tally
from headrace.settings import Settings
from headrace.streams.reader import Reader
from headrace.streams.records import Kept
from headrace.streams.registry import StoredRegistry
from headrace.streams.store import Store

_FRESH_S = 0.2  # how long a registry lookup is trusted. The manager waits longer than this after a change
_REPORT_EVERY_S = 1


class Gateway:
    """`call_router(method, *arguments)` calls the router actor. `cluster_id` locates the registry."""

    def __init__(
        self, settings: Settings, call_router: Callable[..., Awaitable[Any]], cluster_id: str = ""
    ) -> None:
        self.settings = settings
        self.tenants = Tenants(settings)
        self.tally = Tally()  # what the router has not been told yet
        self.started = int(time.time())
        self.store = Store(settings.keyspace())
        self.reader = Reader(self.store, self.store.subscriber())
        stored = StoredRegistry(self.store.redis, cluster_id) if settings.has_manager else None
        self.models = Models(
            settings, stored, partial(call_router, "state"), partial(call_router, "start_replica")
        )
        self._call_router = call_router
        self._submit: Batcher[list[Ticket], None] = Batcher(partial(call_router, "submit"))
        self._withdraw: Batcher[list[str], None] = Batcher(self._withdraw_all)
        self._cleanups: set[asyncio.Task[None]] = set()

    async def state(self) -> ClusterState:
        state: ClusterState = await self._call_router("state")
        self.models.note(state)
        return state

    async def places(self) -> int:
        """The number of slots of all ready replicas: the streams that they can run at once."""
        return int((await self.state()).router["places"])

    async def tallies(self) -> dict[str, tuple[str, dict[str, float]]]:
        return dict(await self._call_router("tallies"))

    async def report_forever(self) -> None:
        """The router sums the gateways' tallies, so that any of them can give the metrics of all."""
        gateway_id, num_redis_errors = secrets.token_hex(8), 0
        unsent: dict[str, float] = {}
        number = 0  # by which the router knows a report that it has had
        while True:
            await asyncio.sleep(_REPORT_EVERY_S)
            if num_new := self.store.num_errors - num_redis_errors:
                self.tally.add("gateway_redis_errors", num_new)
                num_redis_errors += num_new
            if self.tally and not unsent:
                unsent, number = dict(self.tally), number + 1
                self.tally.clear()
            if unsent:
                with suppress(UnavailableError):
                    await self._call_router("add_gateway_tally", gateway_id, number, unsent)
                    unsent = {}

    async def submit(self, request: StreamRequest, size: int) -> list[str]:
        """Starts a request's streams, which outlive the call, and returns their ids. `size` is in bytes."""
        _, specs, tickets = await self.admit(request, size)
        ids = [spec.id for spec in specs]
        if request.idempotency_key:
            digest = blake2b(request.model_dump_json(exclude_none=True).encode()).hexdigest()
            ids = await self.store.reserve(scoped(request.idempotency_key), digest, ids)
        is_repeat = ids[0] != specs[0].id
        if is_repeat:  # the first submission may have failed before it stored its streams
            note(id=ids[0])
            with suppress(NotFoundError):
                if (await self.store.read(ids[0], after=0, count=1)).events:
                    return ids
            specs = [replace(spec, id=stream_id) for spec, stream_id in zip(specs, ids, strict=True)]
            tickets = await asyncio.to_thread(make_tickets, specs, tickets[0].may_wait)
        await self._store_and_submit(specs, tickets, is_repeat)
        return ids

    async def submit_kept(self, specs: list[StreamSpec], tickets: list[Ticket], kept: Kept) -> None:
        """Starts the stream of a background response, which outlives the call."""
        await self._store_and_submit(specs, tickets, kept=kept)

    async def release(self, context_key: str) -> None:
        await self._call_router("release", context_of(scoped(context_key)))

    @asynccontextmanager
    async def follow(
        self, specs: list[StreamSpec], tickets: list[Ticket]
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Submits the streams and yields their merged events. Leaving the block cancels the open ones."""
        sending = asyncio.create_task(self._store_and_submit(specs, tickets))
        unfinished = {spec.index: spec.id for spec in specs}
        try:
            await asyncio.shield(sending)
            async with aclosing(self._merge(specs, unfinished)) as events:
                yield events
        finally:
            if unfinished:
                cleanup = asyncio.create_task(self._abandon(sending, list(unfinished.values())))
                self._cleanups.add(cleanup)
                cleanup.add_done_callback(self._cleanups.discard)

    async def cancel(self, stream_ids: list[str]) -> None:
        await asyncio.gather(*map(self.store.cancel, stream_ids))
        with suppress(UnavailableError):  # if the router misses this, their replica finds them ended
            await self._withdraw(stream_ids)

    async def admit(self, request: Request, size: int) -> tuple[Served, list[StreamSpec], list[Ticket]]:
        """Checks and tokenizes a request.

        Returns its model, its streams, and their tickets for the router.
        """
        began = time.monotonic()
        served = await self.find_serving(request.model)
        info = await self.models.info(served.model)
        specs = await served.model.admission.admit(request, size, info)
        if time.monotonic() - began > _FRESH_S:  # the registry may have changed meanwhile
            before, served = served.model, await self.find_serving(request.model)
            if served.model is not before:
                raise UnavailableError("The model has just changed. Try again.", code="model_changed")
        specs, tickets = await self.bind(served, specs, size)
        return served, specs, tickets

    async def find_serving(self, name: str | None) -> Served:
        served = await self.models.find(name)
        note(model=served.model.settings.model_name)
        if served.record.state != "serving":
            raise UnavailableError(f"{served.name!r} is asleep until /wake_up.", code="model_asleep")
        return served

    async def bind(
        self, served: Served, specs: list[StreamSpec], size: int
    ) -> tuple[list[StreamSpec], list[Ticket]]:
        """Pins new streams to the present weights and their adapter, and makes their tickets."""
        if served.revision:
            version = served.record.weight_version if self.settings.admin_key else ""
            keys: dict[str, Any] = {
                "model": served.model.key,
                "weights": served.record.weights,
                "adapter": served.adapter,
            }
            specs = [
                replace(each, **keys, revision=served.revision, weight_version=version) for each in specs
            ]
        if parent := traceparent.get():
            specs = [replace(each, traceparent=parent) for each in specs]
        return specs, await offload(size, make_tickets, specs, served.model.settings.scales_to_zero)

    async def _store_and_submit(
        self,
        specs: list[StreamSpec],
        tickets: list[Ticket],
        is_repeat: bool = False,
        kept: Kept | None = None,
    ) -> None:
        """Stores the streams in Redis, then sends the router their tickets. A refusal deletes them again."""
        note(id=specs[0].id, streams=len(specs), prompt_tokens=sum(len(spec.prompt_ids) for spec in specs))
        are_new = await self.store.create(specs, kept)
        try:
            await self._submit(tickets)
        except HeadraceError as refusal:
            if refusal.code == "model_changed":
                self.models.forget_info(specs[0].model)
            if are_new or not is_repeat:
                with suppress(UnavailableError):  # then their leases run out, and a router adopts them
                    await self.store.discard([spec.id for spec in specs])
            raise
        self.tally.observe(f"choices[{specs[0].model}]", len(specs), BUCKETS_CHOICES)

    async def _withdraw_all(self, requests: list[list[str]]) -> list[None]:
        await self._call_router("withdraw", [stream_id for request in requests for stream_id in request])
        return [None] * len(requests)

    async def _abandon(self, sending: asyncio.Task[None], stream_ids: list[str]) -> None:
        """Cancels the streams of a caller that has left, once their submission has ended."""
        await asyncio.wait([sending])
        error = sending.exception()
        if error is None or isinstance(error, UnavailableError):  # which may also have left them stored
            with suppress(UnavailableError, NotFoundError):
                await self.cancel(stream_ids)

    async def _merge(
        self, specs: list[StreamSpec], unfinished: dict[int, str]
    ) -> AsyncGenerator[Event, None]:
        """Yields the streams' events, and removes each from `unfinished` at its last."""
        lengths: list[int] = []  # of the streams that have ended
        events = self._read(specs[0]) if len(specs) == 1 else self._read_all(specs)
        async with aclosing(events):
            while unfinished:
                event = await anext(events)
                if event.get("resumable"):
                    note_error(error := UnavailableError(event["message"]))
                    raise error
                if is_last(event):
                    del unfinished[event["index"]]
                    lengths.append(event.get("usage", {}).get("completion_tokens", 0))
                    note(completion_tokens=sum(lengths), ended=event.get("finish_reason") or event["code"])
                    if event["type"] == "error":
                        note(error=event["code"])
                    if not unfinished:
                        self.tally.observe(f"longest_choice[{specs[0].model}]", max(lengths), BUCKETS_TOKENS)
                yield event

    def _read(self, spec: StreamSpec) -> AsyncGenerator[Event, None]:
        return self.reader.events(spec.id, index=spec.index, buffer_size=spec.options.buffer_size)

    async def _read_all(self, specs: list[StreamSpec]) -> AsyncGenerator[Event, None]:
        merged: asyncio.Queue[Event] = asyncio.Queue(len(specs))

        async def relay(spec: StreamSpec) -> None:
            async with aclosing(self._read(spec)) as events:
                async for event in events:
                    await merged.put(event)

        relays = [asyncio.create_task(relay(spec)) for spec in specs]
        try:
            while True:
                yield await merged.get()
        finally:
            for task in relays:
                task.cancel()
