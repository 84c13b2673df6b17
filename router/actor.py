"""The router as a Serve deployment."""

import os
from typing import Any

import ray
from ray.serve.handle import DeploymentHandle

from headrace.protocol.cluster import ClusterState, Ticket
from headrace.protocol.errors import HeadraceError
from headrace.protocol.spec import StreamSpec
from headrace.router.dispatcher import Dispatcher
from headrace.settings import Settings
from headrace.streams.store import Store


class RouterActor:
    async def __init__(self, settings: Settings, cluster_id: str, replicas: DeploymentHandle) -> None:  # type: ignore[misc]
        run = replicas.run

        async def run_on(replica_id: str, stream_id: str) -> Any:
            return await run.remote(stream_id, target=replica_id)

        store = Store(settings.keyspace())
        self._dispatcher = Dispatcher(
            store, cluster_id, run_on, settings.max_num_seqs, settings.max_queued_streams
        )

    async def submit(self, specs: list[StreamSpec], tickets: list[Ticket]) -> HeadraceError | None:
        """A refusal is returned, since Serve would log a raised one with its traceback."""
        try:
            await self._dispatcher.submit(specs, tickets)
        except HeadraceError as refusal:
            return refusal
        return None

    async def withdraw(self, stream_ids: list[str]) -> None:
        self._dispatcher.withdraw(stream_ids)

    async def state(self) -> ClusterState:
        roster = self._dispatcher.roster
        node = ray.get_runtime_context().get_node_id()
        router = {
            "pid": os.getpid(),
            "node": node,
            "queued": len(self._dispatcher.queue),
            "open": len(self._dispatcher.open),
        }
        return ClusterState(router, roster.statuses(), roster.model)
