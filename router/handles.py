"""Serve's handles to each model's replicas. An added model's are in a Serve application of their own."""

import asyncio

from ray import serve
from ray.serve.handle import DeploymentHandle

from headrace.protocol.cluster import model_application
from headrace.protocol.registry import MAIN_MODEL


class ReplicaHandles:
    """For an actor of the main application."""

    def __init__(self, cluster_id: str, main: DeploymentHandle) -> None:
        self._main_application, self._cluster_id = serve.get_replica_context().app_name, cluster_id
        self._handles, self._applications = {MAIN_MODEL: main}, dict[str, str]()

    def application(self, model: str) -> str:
        if model not in self._applications:
            self._applications[model] = model_application(self._main_application, self._cluster_id, model)
        return self._applications[model]

    async def of(self, model: str) -> DeploymentHandle:
        """Raises KeyError for a model that is not deployed."""
        if model not in self._handles:
            found = await asyncio.to_thread(serve.get_deployment_handle, "replica", self.application(model))
            self._handles.setdefault(model, found)
        return self._handles[model]

    async def await_replica(self, model: str) -> None:
        """Serve starts one for a call that waits, if the model has scaled to zero."""
        call = (await self.of(model)).ping.remote()
        try:
            await call
        except asyncio.CancelledError:
            call.cancel()
            raise
