"""Sends commands to whichever nodes hold their keys, from an event loop."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any, Literal

import redis
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.commands import AsyncCoreCommands
from redis.event import EventDispatcher
from redis.exceptions import NoPermissionError

from headrace.streams.errors import ErrorLog, unavailable
from headrace.streams.exchange import (
    TIMEOUT_S,
    Command,
    Exchange,
    Request,
    needs_new_connection,
    pack_commands,
)
from headrace.streams.keys import Keyspace
from headrace.streams.scripts import Scripts
from headrace.streams.topology import Layout, Node, Topology

_MOST_IN_FLIGHT = 8
_REPLICATION_MS = 250  # that a write waits for a replica of Redis
_UNREPLICATED_S = 5.0  # for which writes do not wait again, where none answered


class RedisClient(AsyncCoreCommands):
    """It also has redis-py's methods, for commands whose first argument is their only key."""

    _is_async_client: Literal[True] = True  # which gives those methods their types

    def __init__(self, keyspace: Keyspace) -> None:
        self.keyspace, self.scripts, self.errors = keyspace, Scripts(keyspace), ErrorLog()
        self.topology = Topology(keyspace.url, self.errors.note)
        self._idle: defaultdict[Node, list[AbstractConnection]] = defaultdict(list)
        self._unreplicated_until: dict[Node, float] = {}
        self._in_flight = asyncio.Semaphore(_MOST_IN_FLIGHT)
        self._parsers, self._event_dispatcher = Redis(protocol=2).response_callbacks, EventDispatcher()
        self.new_connection(Node("localhost", 1))  # which checks the URL's options, and opens nothing

    def new_connection(self, node: Node) -> AbstractConnection:
        # No socket timeout: redis-py's is asyncio.wait_for, which on Python 3.11 can swallow a cancellation.
        url = self.topology.url_of(node)
        options: dict[str, Any] = {**parse_url(url), "protocol": 2, "socket_timeout": None}
        connection: AbstractConnection = ConnectionPool(**options).make_connection()
        return connection

    async def layout(self, anew: bool = False) -> Layout:
        layout = self.topology.layout()
        if layout is None or (anew and not self.topology.is_fixed):
            return await asyncio.wrap_future(self.topology.discover())
        return layout

    async def execute(self, commands: Sequence[Command], replicated: bool = False) -> list[Any]:
        """One round trip. Gives an UnavailableError in place of each reply that failed.

        With `replicated`, under Sentinel or Cluster, a failover does not lose what they wrote.
        """
        exchange = Exchange(commands)
        send = self._send_replicated if replicated and not self.topology.is_fixed else self._send
        while exchange.pending:
            if exchange.pause_s:
                await asyncio.sleep(exchange.pause_s)
            try:
                requests = exchange.requests(await self.layout(exchange.doubts_layout))
            except redis.RedisError as error:
                exchange.give_up(error)
                break
            if len(requests) == 1:
                exchange.take(requests[0], await send(requests[0]))
                continue
            for request, replies in zip(requests, await asyncio.gather(*map(send, requests)), strict=True):
                exchange.take(request, replies)
        if loss := exchange.outlived():
            self.errors.note(loss)
        return self._translated(exchange.replies)

    async def execute_all(self, commands: Sequence[Command]) -> list[Any]:
        """Raises the first failure."""
        return checked(await self.execute(commands))

    async def execute_command(self, *words: Any, **options: Any) -> Any:
        name, *arguments = words
        key = arguments[0] if arguments else ""
        key = key.decode() if isinstance(key, bytes) else str(key)
        (reply,) = await self.execute_all([Command(key, (*name.split(), *arguments))])
        options.pop("keys", None)
        return self._parsers[name](reply, **options) if name in self._parsers else reply

    async def run(self, script: str, key: str, *arguments: Any) -> Any:
        return (await self.execute_all([self.scripts.for_key(script, key, *arguments)]))[0]

    async def run_each(
        self,
        script: str,
        calls: Sequence[tuple[Any, ...]],
        beside: Sequence[Command] = (),
        replicated: bool = False,
    ) -> list[Any]:
        """A call is a stream's id and its arguments. Gives an answer for each, then for `beside`."""
        commands = self.scripts.for_streams(script, calls)
        replies = await self.execute([*commands, *beside], replicated)
        own = self.scripts.by_stream(replies[: len(commands)], len(calls))
        return self._translated(own) + replies[len(commands) :]

    async def scan_streams(self, pattern: str = "") -> AsyncGenerator[list[str], None]:
        """The ids of all streams, or of those with a key that matches, some at a time."""
        pattern = pattern or self.keyspace.keys("*")[0]
        try:
            nodes = (await self.layout()).nodes
        except redis.RedisError as error:
            raise self._translated([error])[0] from error
        for node in nodes:
            cursor = None
            while cursor != b"0":
                words = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", 1000)
                replies = await self._send(Request(node, [0], pack_commands([words])))
                ((cursor, keys),) = checked(self._translated(replies))
                if keys:
                    yield [self.keyspace.stream_id(key.decode()) for key in keys]

    async def aclose(self) -> None:
        for node in list(self._idle):
            await self._disconnect(node)

    async def _send_replicated(self, request: Request) -> list[Any]:
        if time.monotonic() < self._unreplicated_until.get(request.node, 0):
            return await self._send(request)
        waiting = pack_commands([("WAIT", 1, _REPLICATION_MS)])
        *replies, num_copies = await self._send(
            Request(request.node, [*request.indices, -1], request.packed + waiting)
        )
        if isinstance(num_copies, redis.ConnectionError | redis.TimeoutError):  # the primary may be lost
            return [num_copies] * len(replies)
        if isinstance(num_copies, Exception) or not num_copies:
            self._unreplicated_until[request.node] = time.monotonic() + _UNREPLICATED_S
        return replies

    async def _send(self, request: Request) -> list[Any]:
        connection, replies = None, []
        try:
            async with asyncio.timeout(TIMEOUT_S), self._in_flight:
                idle = self._idle[request.node]
                is_new, connection = not idle, idle.pop() if idle else self.new_connection(request.node)
                if is_new and not (self.topology.is_fixed or self.topology.is_cluster):
                    await _check_primary(connection)
                await connection.send_packed_command(request.packed, check_health=False)
                for _ in request.indices:
                    try:
                        replies.append(await connection.read_response())
                    except redis.ResponseError as error:
                        replies.append(error)
                self._idle[request.node].append(connection)
                connection = None
        except TimeoutError:
            replies.append(redis.TimeoutError(f"It gave no answer within {TIMEOUT_S} s."))
        except redis.RedisError as error:
            replies.append(error)
        finally:
            if connection:
                await connection.disconnect(nowait=True)
        if connection or any(map(needs_new_connection, replies)):
            await self._disconnect(request.node)
        return replies + replies[-1:] * (len(request.indices) - len(replies))

    async def _disconnect(self, node: Node) -> None:
        for connection in self._idle.pop(node, ()):
            await connection.disconnect(nowait=True)

    def _translated(self, replies: list[Any]) -> list[Any]:
        failed = [place for place, reply in enumerate(replies) if isinstance(reply, redis.RedisError)]
        if failed:
            self.errors.note(replies[failed[0]])
        for place in failed:
            replies[place] = unavailable(replies[place])
        return replies


async def _check_primary(connection: AbstractConnection) -> None:
    """A former primary answers reads, even if it came back empty. A demotion closes its connections."""
    await connection.send_packed_command(pack_commands([("ROLE",)]), check_health=False)
    with suppress(NoPermissionError):
        if (await connection.read_response())[0] != b"master":
            raise redis.ReadOnlyError("It is no longer the primary.")


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
