"""Stands in for Ray Serve: runs an actor in a process, and carries calls to it over a Unix socket.

A deployment is a folder, with a socket for each of its actors that takes calls.
"""

import asyncio
import logging
import os
import pickle
import random
import signal
import time
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import uvloop
from ray.exceptions import RayActorError, RayError

from headrace.actors.gateway import GatewayActor
from headrace.actors.replica import ReplicaActor
from headrace.router import membership
from headrace.router.actor import RouterActor
from headrace.settings import Settings

_DRAIN_S = 20
_UPDATE_S = 0.1


class Handle:
    """`handle.method.remote(...)` goes to the actor named by `target`, or to any if that one is gone."""

    def __init__(self, deployment: Path, method: str = "", target: str = "") -> None:
        self._deployment, self._method, self._target = deployment, method, target

    def __getattr__(self, method: str) -> "Handle":
        return Handle(self._deployment, method, self._target)

    def remote(self, *arguments: Any, **keywords: Any) -> "asyncio.Task[Any]":
        return asyncio.create_task(self._call(arguments, keywords))

    async def _call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        reader, writer = await self._connect(keywords.get("target", self._target))
        with closing(writer):
            try:
                _send(writer, (self._method, arguments, keywords))
                failure, answer = await _receive(reader)
            except (OSError, EOFError):
                raise RayActorError from None
        if failure:
            raise RayError(failure)
        return answer

    async def _connect(self, target: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while True:
            names = os.listdir(self._deployment)
            for name in sorted(names, key=lambda name: (name != target, random.random())):
                with suppress(OSError):
                    return await asyncio.open_unix_connection(self._deployment / name)
            await asyncio.sleep(_UPDATE_S)


def host(socket: Path, settings: Settings) -> None:
    """The life of an actor's process. `socket` is CLUSTER/DEPLOYMENT/ID. SIGTERM drains it."""
    logging.basicConfig(
        filename=socket.parents[2] / "actors.log", format=f"%(asctime)s {socket.name} %(message)s"
    )
    replica = SimpleNamespace(replica_id=SimpleNamespace(unique_id=socket.name), app_name="chaos")
    with (
        patch("ray.serve.get_replica_context", return_value=replica),
        patch("ray.get_runtime_context", return_value=SimpleNamespace(get_node_id=lambda: "local")),
        patch("ray.get_gpu_ids", return_value=[]),
    ):
        uvloop.run(_host(socket, settings))


async def _host(socket: Path, settings: Settings) -> None:
    cluster, calls, is_leaving = socket.parents[1], set(), asyncio.Event()
    kind, *arguments = {
        "replica": (ReplicaActor, cluster.name),
        "router": (RouterActor, cluster.name, Handle(cluster / "replica")),
        "gateway": (GatewayActor.__mro__[1], Handle(cluster / "router"), None, True),  # less Serve's ingress
    }[socket.parent.name]
    actor, parent = kind.__new__(kind), os.getppid()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, is_leaving.set)
    await actor.__init__(settings, *arguments)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        calls.add(writer)
        with closing(writer), suppress(OSError, EOFError):
            await _answer(actor, reader, writer)
        calls.remove(writer)

    with closing(await asyncio.start_unix_server(answer, socket)):
        while not is_leaving.is_set() and os.getppid() == parent:
            membership.serving["chaos"] = set(os.listdir(cluster / "replica"))
            if hasattr(actor, "check_health"):
                await actor.check_health()
            await asyncio.sleep(_UPDATE_S)
        socket.unlink(missing_ok=True)
    deadline = time.monotonic() + _DRAIN_S
    while calls and time.monotonic() < deadline:
        await asyncio.sleep(_UPDATE_S)
    if hasattr(actor, "__del__"):
        await actor.__del__()
    os._exit(0)


async def _answer(actor: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """A caller that hangs up cancels its call."""
    method, arguments, keywords = await _receive(reader)
    call, hang_up = map(asyncio.create_task, (getattr(actor, method)(*arguments, **keywords), reader.read()))
    await asyncio.wait([call, hang_up], return_when=asyncio.FIRST_COMPLETED)
    if call.done():
        if error := call.exception():
            logging.error("A call of %s failed.", method, exc_info=error)
        _send(writer, (repr(error), None) if error else (None, call.result()))
    for task in (call, hang_up):
        task.cancel()
    await asyncio.gather(call, hang_up, return_exceptions=True)


def _send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(4) + data)


async def _receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
