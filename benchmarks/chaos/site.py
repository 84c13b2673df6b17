"""The cluster under test, and the ways to reach it."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from benchmarks.chaos.storage import Storage
from benchmarks.timing import BenchmarkError
from headrace import AsyncClient, UnavailableError
from headrace.api.listener import bind
from headrace.deploy.environment import QUIET_RAY, private_ray_environment
from headrace.deploy.processes import end_session
from headrace.settings import Settings

Json = dict[str, Any]
_PATIENCE_S = 180


@dataclass
class Relay:
    """Forwards TCP connections to a port on loopback, and can cut them."""

    port: int
    _writers: set[asyncio.StreamWriter] = field(default_factory=set)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yields its address."""
        with closing(await asyncio.start_server(self._forward, "127.0.0.1", 0)) as server:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    def cut(self) -> None:
        for writer in self._writers:
            writer.transport.abort()

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writers.add(writer)
        with closing(writer), suppress(OSError):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)
        self._writers.discard(writer)


@dataclass
class Site:
    client: AsyncClient  # through the relay
    relay: Relay
    storage: Storage
    settings: Json
    _operator: subprocess.Popen[bytes]
    _answers: IO[str]
    _log: Path

    async def order(self, order: Any) -> Any:
        assert self._operator.stdin
        self._operator.stdin.write(json.dumps(order).encode() + b"\n")
        if not (answer := await asyncio.to_thread(self._answers.readline)):
            raise BenchmarkError(f"the operator failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    async def state(self, holds: Callable[[Json], Any] | None = None) -> Json:
        """`GET /v1/cluster` with the prefill replicas apart, once the condition holds or all are up."""
        state, deadline = None, time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                state = await self.client.cluster()
                state["prefillers"] = [each for each in state["replicas"] if each.get("role") == "prefill"]
                state["replicas"] = [each for each in state["replicas"] if each.get("role") != "prefill"]
                if (holds or self._is_whole)(state):
                    return state
            await asyncio.sleep(0.1)
        raise BenchmarkError(f"the cluster did not recover within {_PATIENCE_S} s: {state}")

    def _is_whole(self, state: Json) -> bool:
        wanted = self.settings["replicas"], self.settings.get("prefill_replicas", 0)
        return (len(state["replicas"]), len(state["prefillers"])) == wanted


@asynccontextmanager
async def run_site(folder: Path, storage: Storage, **settings: Any) -> AsyncIterator[Site]:
    reserved = bind(Settings(port=0), listen=False)
    relay = Relay(reserved.getsockname()[1])
    settings = {"replicas": 2} | settings | {"port": relay.port, "redis_url": storage.url}
    environment = QUIET_RAY | private_ray_environment(folder) | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment["PYTHONPATH"] = str(Path(__file__).resolve().parents[2])

    async with AsyncExitStack() as stack:
        stack.enter_context(reserved)
        reading, writing = os.pipe()
        answers = stack.enter_context(open(reading))  # noqa: SIM115
        with open(writing, "w"), (log := folder / "operator.log").open("w") as output:
            operator = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.chaos.operator", str(writing)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                cwd=folder,
                env=environment,
                pass_fds=[writing],
                start_new_session=True,
            )
        stack.enter_context(operator)
        stack.callback(end_session, operator.pid)
        address = await stack.enter_async_context(relay.listening())
        client = await stack.enter_async_context(AsyncClient(address))
        site = Site(client, relay, storage, settings, operator, answers, log)
        await site.order(settings)
        await site.state()
        yield site
