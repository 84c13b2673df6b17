"""A gateway's share of the batches. It holds a lease on each, and adopts those whose lease has run out."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import NamedTuple

from fastapi import APIRouter

from headrace.api.batches.run import Run
from headrace.api.batches.sending import Sender
from headrace.api.tenants import tenant
from headrace.protocol.errors import HeadraceError, UnavailableError
from headrace.settings import Settings
from headrace.storage.batches import Batches
from headrace.storage.files import Files
from headrace.storage.ledger import FencedError, Ledger, Limits
from headrace.storage.records import Lease
from headrace.streams.client import RedisClient

logger = logging.getLogger("ray.serve.headrace.batches")

LEASE_S = 10.0
RENEWAL_S = 1.0
IDLE_POLL_S = 2.0
MOST_BATCHES = 4  # of one tenant, that a gateway starts
_RESIZE_S = 5  # since replicas come and go
_ROUTER_PATIENCE_S = 2
# An embedder or a reranker knows no priority: its callers take turns, and each line is one.
_ENCODER_CONCURRENCY = 8


class _Running(NamedTuple):
    lease: Lease
    run: Run
    task: asyncio.Task[None]


class Runner:
    """`routers` have the routes that answer the lines. `count_slots` asks for the cluster's slots."""

    def __init__(
        self,
        settings: Settings,
        redis: RedisClient,
        routers: Iterable[APIRouter],
        count_slots: Callable[[], Awaitable[int]],
    ) -> None:
        own_bytes = (settings.tenant_storage_mib or 0) << 20
        ledger = Ledger(redis, Limits(settings.storage_mib << 20, own_bytes, len(settings.all_keys) or 1))
        self.files, self.batches = Files(ledger), Batches(ledger, settings.file_ttl_s)
        self._sender = Sender(routers, settings.request_memory_mib << 20)
        self.endpoints = self._sender.endpoints
        self._settings, self._count_slots = settings, count_slots
        self._num_slots, self._counted = 1, -math.inf
        self._running: dict[str, _Running] = {}
        self._woken = asyncio.Event()
        self._leasing: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._leasing = asyncio.create_task(self._keep_leases(), context=Context())

    def wake(self) -> None:
        self._woken.set()

    async def hand_over(self) -> None:
        """Stops for good. The lines in flight are cancelled, and the next gateway sends them again."""
        held, tasks = self._held(), [each.task for each in self._running.values()]
        tasks += [self._leasing] if self._leasing else []
        self._running, self._leasing = {}, None
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if held:
            with suppress(UnavailableError):  # then the leases run out
                await self.batches.resign(held)

    async def _keep_leases(self) -> None:
        while True:
            self._woken.clear()
            with suppress(UnavailableError):
                self._follow(await self.batches.take(self._held(), MOST_BATCHES, LEASE_S))
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEWAL_S if self._running else IDLE_POLL_S):
                    await self._woken.wait()

    def _held(self) -> dict[str, str]:
        return {id: each.lease.token for id, each in self._running.items() if not each.task.done()}

    def _follow(self, leases: list[Lease]) -> None:
        """Makes the runs agree with the leases that it has now."""
        tokens = {lease.id: lease.token for lease in leases}
        for id, each in list(self._running.items()):
            if tokens.get(id) != each.lease.token:
                self._running.pop(id).task.cancel()
        for lease in leases:
            if lease.id not in self._running:
                concurrency = partial(self._concurrency, lease.tenant)
                run = Run(self.files, self._sender, self._settings.max_batch_requests, concurrency)
                self._running[lease.id] = _Running(lease, run, asyncio.create_task(self._run(lease, run)))
            self._running[lease.id].run.update(lease.ending)

    async def _run(self, lease: Lease, run: Run) -> None:
        tenant.set(lease.tenant)
        try:
            await run.complete(partial(self.batches.open, lease))
        except FencedError:
            logger.warning("The batch %s is left to its next runner.", lease.id)
        self.wake()

    async def _concurrency(self, owner: str, endpoint: str) -> int:
        """A tenant's batches divide the slots among them. The router divides them among tenants."""
        if time.monotonic() > self._counted + _RESIZE_S:
            self._counted = time.monotonic()
            with suppress(HeadraceError, TimeoutError):
                async with asyncio.timeout(_ROUTER_PATIENCE_S):
                    self._num_slots = await self._count_slots()
        has_embedder = endpoint == "/v1/embeddings" and self._settings.embedding_model
        num_slots = (
            _ENCODER_CONCURRENCY
            if has_embedder or endpoint in ("/v1/rerank", "/v1/score")
            else self._num_slots
        )
        num_batches = sum(each.lease.tenant == owner for each in self._running.values())
        return max(num_slots // max(num_batches, 1), 1)
