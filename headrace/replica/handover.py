"""A replica that leaves has others pull its contexts, and stays up while its moved streams pull theirs."""

import asyncio
import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from headrace.engine.engine import Engine
from headrace.engine.history import Past
from headrace.engine.tiers.loads import Load
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.errors import UnavailableError
from headrace.replica.peers import Peers, PeerTier
from headrace.replica.prefill import Prefills
from headrace.replica.worker import Worker

LONGEST_HANDOVER_S = 15.0
_STREAMS_LEAVE_S = 3.0  # in which the router hears that it is leaving, and moves what still runs here
_QUIET_S = 1.0  # without a pull, after which no more are expected
_MOST_HEIRS = 8
_LEAST_BLOCKS = 4  # of a prefix without a key; a shorter one is computed sooner than it is asked for


class Handover:
    def __init__(self, worker: Worker, engine: Engine, peers: Peers, prefills: Prefills) -> None:
        self._worker, self._engine, self._peers, self._prefills = worker, engine, peers, prefills
        peers.methods |= {"room": self._room, "adopt": self._adopt}

    async def leave(self) -> None:
        self._peers.refused |= {"room", "adopt", "prefill"}
        self._worker.describe(is_leaving=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_HANDOVER_S):
                with suppress(TimeoutError):
                    await asyncio.wait_for(_until(lambda: not self._engine.sequences), _STREAMS_LEAVE_S)
                self._worker.pause_all()
                if await self._hand_over() or self._prefills.has_pins:
                    await self._await_pulls()
                disk = self._engine.tiers.disk
                await _until(lambda: not (disk and disk.is_saving))

    async def _hand_over(self) -> bool:
        """Whether it had anything that a peer could want, and such a peer."""
        if not (pasts := deque(await self._worker.call(self._list_pasts))):
            return False
        siblings = await self._peers.carrier.siblings()
        heirs = random.sample(siblings, min(len(siblings), _MOST_HEIRS))
        return any(await asyncio.gather(*(self._hand_to(address, pasts) for address in heirs)))

    async def _hand_to(self, address: str, pasts: deque[Past]) -> bool:
        try:
            room = await self._peers.call(address, "room")
        except UnavailableError:
            return False
        while pasts and (room > 0 or pasts[0].context):
            past = pasts.popleft()
            try:
                room -= await self._peers.call(address, "adopt", past, self._peers.carrier.address)
            except UnavailableError:
                pasts.appendleft(past)
                break
        return True

    async def _await_pulls(self) -> None:
        num_reads = -1
        while num_reads != self._peers.num_reads or self._prefills.has_pins:
            num_reads = self._peers.num_reads
            await asyncio.sleep(_QUIET_S)

    def _list_pasts(self) -> list[Past]:
        """Those of live context keys first. A conversation's earlier turns are left out."""
        cache, keyed, others, seen = self._engine.cache, [], [], set[bytes]()
        for past in cache.history.newest_first():
            if past.context in cache.contexts:
                keyed.append(past)
            elif len(past.hashes) >= _LEAST_BLOCKS and past.hashes[-1] not in seen:
                others.append(past._replace(context=""))
            seen.update(past.hashes)
        return keyed + others

    async def _room(self) -> int:
        """In tokens: what it has never used, or else half, since its own contexts are as likely to return."""
        cache = self._engine.cache
        num_blank = min((group.pool.num_blank for group in cache.attention), default=0)
        return max(num_blank * BLOCK_SIZE, cache.capacity // 2, cache.tiers.num_host_blocks * BLOCK_SIZE // 2)

    async def _adopt(self, past: Past, address: str) -> int:
        """Returns the tokens that it has pulled."""
        num_tokens = 0
        for edge in past.edges:
            hashes = past.hashes[:edge]
            if self._engine.tiers.reader.depth(hashes) < edge:
                peer = await self._peers.find(address, hashes)
                peer.is_optional = False  # nobody waits for it
                if load := await self._worker.call(self._plan_load, hashes, peer):
                    await asyncio.wrap_future(load.over)
                    num_tokens += load.take_tokens()
        await self._worker.call(self._engine.cache.adopt, past)
        if past.context and any(self._engine.tiers.reader.depth(past.hashes[:edge]) for edge in past.edges):
            self._worker.announce_adopted(past.context)
        return num_tokens

    def _plan_load(self, hashes: list[bytes], peer: PeerTier) -> Load | None:
        engine = self._engine
        if engine.runner.copier.is_asleep:
            return None
        return engine.tiers.plan_load(hashes, engine.cache.match(hashes, len(hashes)).num_cached, 0, peer)


async def _until(holds: Callable[[], bool]) -> None:
    while not holds():
        await asyncio.sleep(0.02)
