"""Serve's handles to each model's replicas. An added model's are in a Serve application of their own."""

import asyncio

from ray import serve
from ray.serve.handle import DeploymentHandle

from headrace.protocol.cluster import model_application
from headrace.protocol.errors import StartupError
from headrace.protocol.registry import MAIN_MODEL
from headrace.protocol.tracebacks import own_error

_POLL_S = 2


class ReplicaHandles:
    """For an actor of the main application."""

    def __init__(self, cluster_id: str, main: DeploymentHandle) -> None:
        self._main_application, self._cluster_id = serve.get_replica_context().app_name, cluster_id
        self._handles, self._applications = {MAIN_MODEL: main}, dict[str, str]()
        self._prefillers: dict[str, DeploymentHandle] = {}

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

    async def prefillers_of(self, model: str) -> DeploymentHandle:
        """Raises KeyError for a model that has none."""
        if model not in self._prefillers:
            found = await asyncio.to_thread(serve.get_deployment_handle, "prefill", self.application(model))
            self._prefillers.setdefault(model, found)
        return self._prefillers[model]

    async def await_replica(self, model: str) -> None:
        """Serve starts one for a call that waits, if the model has scaled to zero.

        Raises StartupError if replicas cannot start.
        """
        call = (await self.of(model)).ping.remote()
        answer = asyncio.ensure_future(call)
        try:
            while True:
                await asyncio.wait([answer], timeout=_POLL_S)
                if answer.done() and not answer.exception():
                    return
                if cause := await self._start_fault(model):
                    raise StartupError(f"Its replica cannot start: {cause}")
                if answer.done():
                    answer.result()
        finally:
            if answer.cancel():
                call.cancel()

    async def _start_fault(self, model: str) -> str | None:
        status = (await asyncio.to_thread(serve.status)).applications.get(self.application(model))
        return own_error(status.deployments["replica"].message) if status else None
