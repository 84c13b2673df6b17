"""The router as a Serve deployment."""

import asyncio
import gc
import os
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from headrace.protocol.cluster import START_PATIENCE_S, ClusterState, Elsewhere, Ticket
from headrace.protocol.errors import HeadraceError, NotFoundError, StartupError, UnavailableError
from headrace.protocol.tracing import start_tracing
from headrace.router.demand import model_loads
from headrace.router.dispatcher import Dispatcher
from headrace.router.handles import ReplicaHandles
from headrace.router.membership import is_serving
from headrace.router.policy import Policy, RoundRobin
from headrace.router.roster import Roster
from headrace.router.supervisor import SETTLING_S, Supervisor
from headrace.settings import Settings
from headrace.streams.store import Store

_FAULT_S = 5  # for which callers hear of a failed start, before it is tried again


class RouterActor:
    async def __init__(self, settings: Settings, cluster_id: str, replicas: DeploymentHandle) -> None:  # type: ignore[misc]
        start_tracing(settings.otlp_traces_endpoint, "router")
        self._handles, self._starting = ReplicaHandles(cluster_id, replicas), set[str]()
        self._start_faults: dict[str, str] = {}  # by model
        self._last_tallies: dict[str, int] = {}  # the number of each gateway's
        self._id, self._store = serve.get_replica_context().replica_id.unique_id, Store(settings.keyspace())
        make_policy = RoundRobin if settings.routing == "round_robin" else Policy
        roster = self._roster = Roster(settings.replica_timeout_s, self._is_serving, make_policy)
        self._dispatcher = Dispatcher(self._store, roster, self._watch, settings.max_queued_streams)
        beat_s = min(settings.replica_timeout_s / 10, 0.5)
        self._supervisor = Supervisor(
            self._dispatcher, self._store, cluster_id, self._id, beat_s, start_replica=self._start_replica
        )
        await asyncio.sleep(SETTLING_S)
        gc.freeze()

    async def call(self, method: str, arguments: tuple[Any, ...], *, target: str | None = None) -> Any:
        """Runs one of the methods below. Returns an error, since Serve would log a raised one's traceback."""
        if self._supervisor.leader != self._id:
            return Elsewhere(self._supervisor.leader)
        try:
            return await getattr(self, method)(*arguments)
        except HeadraceError as error:
            return error

    async def submit(self, requests: list[list[Ticket]]) -> list[HeadraceError | None]:
        """Queues each request's tickets. Returns, for each request, its refusal or None."""
        return list(map(self._refusal, requests))

    async def withdraw(self, stream_ids: list[str]) -> None:
        self._dispatcher.withdraw(stream_ids)

    async def release(self, context: str) -> None:
        await self._dispatcher.release(context)

    async def start_replica(self, model: str) -> None:
        if fault := self._start_faults.get(model):
            raise UnavailableError(fault, code="start_failed")
        self._start_replica(model)

    async def abort(self, model: str) -> None:
        """Cancels a model's open streams."""
        stream_ids = [name for name, entry in self._dispatcher.open.items() if entry.ticket.model == model]
        for ended in await asyncio.gather(*map(self._store.cancel, stream_ids), return_exceptions=True):
            if isinstance(ended, BaseException) and not isinstance(ended, NotFoundError):
                raise ended
        self._dispatcher.withdraw(stream_ids)

    async def forget(self, model: str) -> None:
        self._roster.forget(model)

    async def state(self) -> ClusterState:
        dispatcher, roster, loads = self._dispatcher, self._roster, model_loads(self._dispatcher)
        router: dict[str, float | str] = {
            "pid": os.getpid(),
            "node": ray.get_runtime_context().get_node_id(),
            "queued": dispatcher.num_queued,
            "open": len(dispatcher.open),
            "places": roster.num_slots.total(),
            "demand": round(sum(each.demand for each in loads.values()), 3),
        }
        ready, resting = ([each.status for each in members] for members in (roster.ready(), roster.resting()))
        return ClusterState(router, ready, loads, resting, [each.status for each in roster.prefilling()])

    async def tallies(self) -> dict[str, tuple[str, dict[str, float]]]:
        """Each replica's model and tally, and under "" its own tally."""
        own = self._dispatcher.tally | {"redis_errors": self._store.num_errors}
        return {"": ("", own)} | {
            name: (each.status.model, each.tally) for name, each in self._roster.members.items()
        }

    async def add_gateway_tally(self, gateway_id: str, number: int, counts: dict[str, float]) -> None:
        """Here, so that whichever gateway is scraped gives those of all."""
        if number > self._last_tallies.get(gateway_id, 0):  # a call may come twice
            self._last_tallies[gateway_id] = number
            self._dispatcher.tally.merge(counts)

    async def check_health(self) -> None:
        self._supervisor.check_health()

    async def __del__(self) -> None:
        """Serve awaits this in a drain."""
        if hasattr(self, "_supervisor"):
            await self._supervisor.resign()

    def _is_serving(self, replica_id: str) -> bool:
        return is_serving(
            self._handles.application(self._roster.members[replica_id].status.model), replica_id
        )

    async def _watch(self, replica_id: str) -> Any:
        replicas = await self._handles.of(self._roster.members[replica_id].status.model)
        call = replicas.watch.remote(target=replica_id)
        try:
            return await call
        except asyncio.CancelledError:
            call.cancel()  # or it would hold up the replica's drain
            raise

    def _start_replica(self, model: str) -> None:
        async def call() -> None:
            with suppress(Exception):  # Ray raises many kinds, and whoever still waits asks again
                try:
                    await asyncio.wait_for(self._handles.await_replica(model), START_PATIENCE_S)
                except StartupError as error:
                    self._start_faults[model] = error.message
                    await asyncio.sleep(_FAULT_S)
            self._start_faults.pop(model, None)
            self._starting.remove(model)

        if model not in self._starting:
            self._starting.add(model)
            self._dispatcher.tasks.spawn(call())

    def _refusal(self, tickets: list[Ticket]) -> HeadraceError | None:
        try:
            self._dispatcher.submit(tickets)
        except HeadraceError as refusal:
            return refusal
        return None
