"""Where a stream's prompt comes from, if not from this replica: a peer's cache, or a prefill replica.

The stream itself stays here throughout, so whatever happens to the other side, it is only computed locally.
"""

import asyncio
import secrets
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from headrace.engine.engine import Engine
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import Route
from headrace.protocol.errors import UnavailableError
from headrace.replica.peers import Peers, PeerTier
from headrace.streams.store import Store

if TYPE_CHECKING:
    from headrace.replica.worker import Worker

_PIN_S = 10.0  # for which a prefill replica holds a prompt's blocks, if nobody says that they were pulled


class Prefills:
    def __init__(self, worker: "Worker", engine: Engine, peers: Peers, store: Store) -> None:
        self._worker, self._engine, self._peers, self._store = worker, engine, peers, store
        self._pins: dict[str, asyncio.TimerHandle] = {}  # with when each ends
        self._tasks: set[asyncio.Task[None]] = set()
        peers.methods |= {"prefill": self._prefill, "unpin": self._unpin}

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    async def find_prefix(self, stream_id: str, sequence: Sequence, route: Route) -> None:
        """Gives the sequence a peer to load from, if one has more of it than this replica."""
        hashes = self._engine.scheduler.reusable_hashes(sequence)
        num_held = self._engine.tiers.reader.depth(hashes)
        if route.prefill and not sequence.readout and num_held < sequence.num_prompt_tokens // BLOCK_SIZE - 1:
            source = route.source or (self._peers.carrier.address if num_held else "")
            with self._counting_failure("prefill"):
                pin, num_cached = await self._peers.call(route.prefill, "prefill", stream_id, source)
                sequence.peer = await self._find_prefilled(route.prefill, hashes, pin)
                sequence.most_cached_tokens = max(num_cached, num_held * BLOCK_SIZE)
                return
        if route.source and num_held < len(hashes):
            with self._counting_failure("peer"):
                sequence.peer = await self._peers.find(route.source, hashes)

    @contextmanager
    def _counting_failure(self, tier: str) -> Iterator[None]:
        try:
            yield
        except UnavailableError:
            self._engine.tiers.meter.add(tier, "failures")

    async def _find_prefilled(self, address: str, hashes: list[bytes], pin: str) -> PeerTier:
        async def unpin() -> None:
            with suppress(UnavailableError):
                await self._peers.call(address, "unpin", pin)

        peer = await self._peers.find(address, hashes, "prefill")
        peer.is_optional = False  # computing it here would stall the streams that are decoding
        asyncio.wrap_future(peer.closed).add_done_callback(lambda _: self._spawn(unpin()))
        return peer

    async def _prefill(self, stream_id: str, source: str) -> tuple[str, int]:
        """Returns the name under which the prompt's blocks are pinned, and its cached tokens."""
        spec, name = await self._store.spec(stream_id), f"prefill-{secrets.token_hex(8)}"
        try:
            num_cached = await self._worker.prefill(name, spec, Route(source))
        except BaseException:
            self._worker.post(self._engine.tiers.unpin, name)
            raise
        self._pins[name] = asyncio.get_running_loop().call_later(_PIN_S, self._let_go, name)
        return name, num_cached

    async def _unpin(self, name: str) -> None:
        self._let_go(name)

    def _let_go(self, name: str) -> None:
        if timer := self._pins.pop(name, None):
            timer.cancel()
            self._worker.post(self._engine.tiers.unpin, name)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
