"""The manager as a Serve deployment. A cluster has one if it has an admin key, adapters or several models."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from headrace.actors.depot import Depot, Pieces
from headrace.manager.manager import Manager
from headrace.manager.records import Records
from headrace.manager.upkeep import Upkeep
from headrace.protocol.errors import HeadraceError, StartupError, UnavailableError
from headrace.protocol.registry import Files
from headrace.router.calling import RouterCaller
from headrace.router.handles import ReplicaHandles
from headrace.settings import Settings
from headrace.streams.registry import StoredRegistry
from headrace.streams.store import Store


class Launcher(Protocol):
    """Deploys added models' replicas. Each call blocks."""

    directory: Path

    def locate(self, entry: dict[str, Any]) -> dict[str, Any]: ...

    def start(self, application: str, model: str, settings: Settings, is_configured: bool) -> None: ...

    def stop(self, application: str) -> None: ...

    def stop_all_but(self, main: str, applications: Collection[str]) -> None: ...

    def is_being_deleted(self, application: str) -> bool: ...


class ManagerActor:
    async def __init__(  # type: ignore[misc]
        self,
        settings: Settings,
        cluster_id: str,
        launcher: Launcher,
        router: DeploymentHandle,
        replicas: DeploymentHandle,
    ) -> None:
        self._depot, self._launcher, call_router = Depot(), launcher, RouterCaller(router, is_patient=True)
        self._application = serve.get_replica_context().app_name
        self._records = Records(settings, StoredRegistry(Store(settings.keyspace()).redis, cluster_id))
        reached = _Replicas(
            self._application, ReplicaHandles(cluster_id, replicas), launcher, self._depot, call_router
        )
        self._manager = Manager(
            settings, self._records, reached, self._depot, call_router, launcher.directory
        )
        self._tasks: set[asyncio.Task[Any]] = set()
        while True:
            with suppress(UnavailableError):  # Redis or the router may be starting too
                await self._spawn(self._manager.begin())
                break
            await asyncio.sleep(1)
        self._upkeep = Upkeep(self._manager, self._records, self._depot, call_router)
        self._keeping = self._spawn(self._upkeep.run())

    async def call(self, method: str, *arguments: Any) -> Any:
        """A change goes on if its caller leaves. An error is returned, since Serve would log a raised one."""
        return await asyncio.shield(self._spawn(self._answer(method, arguments)))

    async def pieces(self, key: str) -> Pieces | None:
        return await self._depot.pieces(key)

    async def check_health(self) -> None:
        if self._keeping.done():
            self._keeping.result()

    async def __del__(self) -> None:
        """Serve awaits this in a drain. The added models go with the application, and outlive a restart."""
        if await asyncio.to_thread(self._launcher.is_being_deleted, self._application):
            for task in self._tasks:
                task.cancel()
            await asyncio.to_thread(self._launcher.stop_all_but, self._application, ())
            with suppress(UnavailableError):
                await self._records.stored.delete()

    async def _answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            if method == "open_upload":
                return self._depot.open_upload()
            if method == "add_piece":
                return await self._depot.add_piece(*arguments)
            try:
                return await getattr(self._manager, method)(*arguments)
            finally:
                with suppress(HeadraceError):
                    await self._upkeep.undo_unfinished()
        except HeadraceError as error:
            return error

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        # In a context of its own: Serve would tie the task's calls to the request that happened to start it.
        self._tasks.add(task := asyncio.create_task(coroutine, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)
        return task


class _Replicas:
    def __init__(
        self,
        main: str,
        handles: ReplicaHandles,
        launcher: Launcher,
        depot: Depot,
        call_router: Callable[..., Any],
    ) -> None:
        self._main, self._handles, self._launcher = main, handles, launcher
        self._depot, self._call_router = depot, call_router

    async def await_one(self, model: str) -> None:
        try:
            await self._handles.await_replica(model)
        except (RayError, RayServeException) as error:
            raise UnavailableError("The model's replicas are not answering. Try again.") from error

    async def follow(self, model: str) -> list[str | None]:
        """One that dies meanwhile is replaced by one that reads the registry as it starts."""
        state = await self._call_router("state")
        # Serve's broadcast would wait for a deployment that has no replica.
        roles = {
            each.role for each in (*state.replicas, *state.prefilling, *state.resting) if each.model == model
        }
        handles = {"decode": self._handles.of, "prefill": self._handles.prefillers_of}
        answers = await asyncio.gather(*(_follow(handles[role](model)) for role in roles))
        return [answer for own in answers for answer in own]

    async def check_adapter(self, model: str, files: Files) -> None:
        """The copy goes with the call, since a manager that is still starting cannot be asked for it."""
        try:
            replicas = await self._handles.of(model)
            fault = await replicas.check_adapter.remote(files, await self._depot.pieces(files.key))
        except (RayError, RayServeException) as error:
            raise UnavailableError(
                "The replica that was to check the adapter has failed. Try again."
            ) from error
        if fault:
            raise StartupError(fault)

    async def start(self, model: str, settings: Settings, is_configured: bool) -> None:
        await asyncio.to_thread(
            self._launcher.start, self._handles.application(model), model, settings, is_configured
        )

    async def stop(self, model: str) -> None:
        await asyncio.to_thread(self._launcher.stop, self._handles.application(model))

    async def stop_all_but(self, models: Collection[str]) -> None:
        await asyncio.to_thread(
            self._launcher.stop_all_but, self._main, list(map(self._handles.application, models))
        )

    async def locate(self, entry: dict[str, Any]) -> dict[str, Any]:
        return await asyncio.to_thread(self._launcher.locate, entry)


async def _follow(replicas: Awaitable[DeploymentHandle]) -> list[str | None]:
    try:
        answers = await (await replicas).broadcast("follow").results_async(return_exceptions=True)
    except (RayError, RayServeException):
        return []
    return [answer for answer in answers if not isinstance(answer, BaseException)]
