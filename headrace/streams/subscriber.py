"""One pub/sub connection for all of a process's channels."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

# Gets a message, or None each time the subscription begins: what came before that may have been missed.
Listener = Callable[[bytes | None], None]


class Subscriber:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._listeners: dict[bytes, list[Listener]] = {}
        self._changed: set[bytes] = set()
        self._has_changes = asyncio.Event()
        self._closed = False
        self._task = asyncio.create_task(self._stay_connected())

    @contextmanager
    def listen(self, channel: str, listener: Listener) -> Iterator[None]:
        name = channel.encode()
        self._listeners.setdefault(name, []).append(listener)
        self._change(name)
        try:
            yield
        finally:
            self._listeners[name].remove(listener)
            if not self._listeners[name]:
                del self._listeners[name]
                self._change(name)

    async def close(self) -> None:
        self._closed = True  # a TaskGroup drops a cancellation that comes together with an error
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    def _change(self, name: bytes) -> None:
        self._changed.add(name)
        self._has_changes.set()

    async def _stay_connected(self) -> None:
        # Not redis-py's PubSub, whose own list of channels and silent reconnects would race with these.
        while not self._closed:
            self._changed = set(self._listeners)
            self._has_changes.set()
            connection = self._redis.connection_pool.make_connection()
            try:
                await connection.connect()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._send_changes(connection))
                    await self._deliver(connection)
            except* (RedisError, OSError):
                await asyncio.sleep(0.2)
            finally:
                await connection.disconnect(nowait=True)

    async def _send_changes(self, connection: AbstractConnection) -> None:
        while await self._has_changes.wait():
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            wanted = {name for name in changed if name in self._listeners}
            for command, names in (("SUBSCRIBE", wanted), ("UNSUBSCRIBE", changed - wanted)):
                if names:
                    await connection.send_command(command, *names, check_health=False)

    async def _deliver(self, connection: AbstractConnection) -> None:
        while True:
            kind, name, data = await connection.read_response(timeout=math.inf, push_request=True)
            if kind != b"unsubscribe":
                for listener in self._listeners.get(name, ()):
                    listener(data if kind == b"message" else None)
