"""Blocks between replicas: what this one answers its peers, and a peer as a tier to load from."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Container, Generator
from concurrent.futures import Future
from itertools import islice
from typing import Any, Protocol

from headrace.engine.engine import Engine
from headrace.engine.tiers.loads import Chunk, Content, CopyError, Rows
from headrace.protocol.errors import UnavailableError

_CHUNKS_AHEAD = 3

Answer = Callable[..., Awaitable[Any]]


class Carrier(Protocol):
    """Takes calls from one replica to another, also while that one drains."""

    address: str  # empty if it reaches nobody

    def serve(self, answer: Answer) -> None:
        """It gets each call's arguments. A call that its caller cancels is cancelled."""

    async def call(self, address: str, *arguments: Any) -> Any:
        """Raises UnavailableError if the peer fails, hangs or refuses."""

    async def siblings(self) -> list[str]:
        """The addresses of the other replicas of its deployment."""


class Peers:
    """A peer with another layout is refused, so no block is ever read as what it is not."""

    def __init__(self, engine: Engine, carrier: Carrier) -> None:
        self.carrier, self._tiers, self._groups = carrier, engine.tiers, engine.cache.groups
        self.methods: dict[str, Answer] = {"depth": self._depth, "read": self._read}
        self.refused: set[str] = set()  # methods, once it is leaving
        self.num_reads = 0
        carrier.serve(self._answer)

    async def call(self, address: str, method: str, *arguments: Any) -> Any:
        """Raises UnavailableError."""
        return await self.carrier.call(address, self._tiers.layout, method, *arguments)

    async def find(self, address: str, hashes: list[bytes], name: str = "peer") -> "PeerTier":
        """With as much of this prefix as that replica has. Raises UnavailableError."""
        edge = await self.call(address, "depth", hashes)
        return PeerTier(self, address, [set(each.needed_at(hashes, [edge])) for each in self._groups], name)

    async def _answer(self, layout: bytes, method: str, *arguments: Any) -> Any:
        if layout != self._tiers.layout or method not in self.methods.keys() - self.refused:
            raise UnavailableError("This replica lays its blocks out otherwise, or takes no such call.")
        return await self.methods[method](*arguments)

    async def _depth(self, hashes: list[bytes]) -> int:
        return self._tiers.reader.depth(hashes)

    async def _read(self, group: int, hashes: list[bytes]) -> Rows:
        self.num_reads += 1
        return await asyncio.to_thread(self._tiers.reader.read, group, hashes)


class PeerTier:
    """For one sequence. It is made on the event loop, and fetched from in another thread."""

    def __init__(self, peers: Peers, address: str, stored: list[set[bytes]], name: str) -> None:
        self.name, self.is_optional = name, True
        self.closed: Future[None] = Future()
        self._peers, self._address, self._stored = peers, address, stored
        self._loop = asyncio.get_running_loop()

    def stored(self, group: int) -> Container[bytes]:
        return self._stored[group]

    def fetch(self, chunks: list[Chunk]) -> Generator[Content, None, None]:
        calls = (
            asyncio.run_coroutine_threadsafe(
                self._peers.call(self._address, "read", each.group, each.hashes), self._loop
            )
            for each in chunks
        )
        underway = deque(islice(calls, _CHUNKS_AHEAD))
        try:
            for chunk in chunks:
                rows = underway.popleft().result()
                if len(rows) < len(chunk.hashes):
                    self._forget()
                underway += islice(calls, 1)
                yield rows
        except UnavailableError as error:
            self._forget()
            raise CopyError(error.message) from None
        finally:
            for call in underway:
                call.cancel()

    def close(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def _forget(self) -> None:
        self._stored = [set() for _ in self._stored]
