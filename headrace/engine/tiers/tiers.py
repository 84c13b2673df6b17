"""Moves blocks between the device and the tiers below it. The copies run in other threads, beside the steps.

A sequence whose prefix lies below waits until a load has brought it up, and then hits the cache as usual.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import TYPE_CHECKING

from headrace.engine.groups import FullGroup, Group, last_common_edge
from headrace.engine.tiers.disk import DiskTier
from headrace.engine.tiers.host import HostTier
from headrace.engine.tiers.loads import Chunk, Load, Source
from headrace.engine.tiers.meter import Meter
from headrace.engine.tiers.reader import AnyOf, Reader
from headrace.protocol.blocks import BLOCK_SIZE, is_sampled

if TYPE_CHECKING:
    from headrace.engine.tiers.copier import Copier

_STALL_S = 10.0  # without progress, after which a load is given up
_IDLE_WAIT_S = 0.002
_SLOW_LOADS = 4  # from a disk or a peer, at once

# For each group, the blocks that a load needs, each with its source, or None if the device has it.
Origins = list[dict[bytes, Source | None]]


class Tiers:
    """For the engine's thread. Blocks of one `layout` mean the same on any replica."""

    def __init__(
        self,
        groups: list[Group],
        copier: "Copier",
        meter: Meter,
        seconds_to_compute: Callable[[int, int], float],
        disk: DiskTier | None = None,
        layout: bytes = b"",
    ) -> None:
        self.layout, self.meter, self.copier, self.disk = layout, meter, copier, disk
        self._groups, self._pools = groups, [group.pool for group in groups]
        self._seconds_to_compute, self._woken = seconds_to_compute, threading.Event()
        has_host = any(copier.num_host_blocks)
        self.host = HostTier(self._pools, copier, meter, self._woken.set) if has_host else None
        self.reader = Reader(groups, copier, self.host, disk)
        self._below: list[Source] = [tier for tier in (self.host, disk) if tier]
        self.saves, self.num_host_blocks = bool(self._below), copier.num_host_blocks[0]
        self._loads: dict[Load, Future[None] | None] = {}  # with its copy, once that has started
        self._pins: dict[str, list[list[int]]] = {}
        # Apart, so that a peer that hangs delays no load from host memory.
        self._host_loader, self._slow_loaders = (
            ThreadPoolExecutor(1, "load"),
            ThreadPoolExecutor(_SLOW_LOADS, "pull"),
        )

    @property
    def is_copying(self) -> bool:
        """Whether a copy holds blocks of the device."""
        return bool(self._loads or (self.host and self.host.is_saving))

    def has_free(self, counts: Iterable[int]) -> bool:
        """In each group, beside the blocks that are reserved for the sequences which wait for loads."""
        return all(
            count + sum(load.reserved[number] for load in self._loads) <= pool.num_free
            for number, (count, pool) in enumerate(zip(counts, self._pools, strict=True))
        )

    def save_part(self, hashes: list[bytes], first: int, last: int) -> None:
        """Of a running sequence. Windows and snapshots wait for its end, which tells which are needed."""
        for number, group in enumerate(self._groups):
            if isinstance(group, FullGroup):
                self._save(number, hashes[first:last], first)

    def save(self, hashes: list[bytes], edges: list[int]) -> None:
        """What it takes to resume a sequence at these edges."""
        for number, group in enumerate(self._groups) if self.saves else ():
            self._save(number, group.needed_at(hashes, edges))

    def find_load(self, hashes: list[bytes], num_cached: int) -> Load | None:
        """One under way that brings more of this prefix than the device has."""
        following = hashes[num_cached : num_cached + 1]
        matching = (load for load in self._loads if load.hashes[num_cached : num_cached + 1] == following)
        return next(matching, None) if following else None

    def plan_load(
        self, hashes: list[bytes], num_cached: int, num_blocks: int, peer: Source | None
    ) -> Load | None:
        """If one gains anything, and there is room for it and for the whole sequence of `num_blocks`."""
        sources = [*self._below, peer] if peer else list(self._below)
        while sources:
            stored = (
                AnyOf(pool, *(each.stored(number) for each in sources))
                for number, pool in enumerate(self._pools)
            )
            if (edge := last_common_edge(self._groups, hashes, len(hashes), stored)) <= num_cached:
                return None
            origins = self._find_origins(hashes, edge, sources)
            if origins is None:
                return None
            if slowest := self._too_slow(origins, num_cached, edge):
                sources.remove(slowest)
                continue
            needed = [group.num_needed(hashes[:edge], max(num_blocks, edge)) for group in self._groups]
            if not self.has_free(needed):
                return None
            return self._make_load(Load(hashes[:edge], (edge - num_cached) * BLOCK_SIZE), origins, needed)
        return None

    def start_loads(self) -> None:
        for load in [load for load, copy in self._loads.items() if copy is None]:
            is_quick = all(chunk.source is self.host for chunk in load.chunks)
            copy = (self._host_loader if is_quick else self._slow_loaders).submit(
                load.copy, self.copier, self.meter
            )
            copy.add_done_callback(lambda _: self._woken.set())
            self._loads[load], load.progressed_at = copy, time.monotonic()

    def finish_copies(self) -> list[Load]:
        """Returns the loads that have ended."""
        if not self.is_copying:
            return []
        self._woken.clear()
        if self.host:
            self.host.finish_saves()
        ended = [
            load for load, copy in self._loads.items() if copy and (copy.done() or self._has_stalled(load))
        ]
        for load in ended:
            copy = self._loads[load]
            assert copy
            if copy.done():
                copy.result()
            elif not copy.cancel():
                self.meter.stalled(load.present_source.name)
            self._finish(load)
        return ended

    def await_save(self) -> bool:
        """The oldest. False if there is none."""
        if not (self.host and self.host.is_saving):
            return False
        self.host.await_oldest_save()
        return True

    def wait(self) -> None:
        """Until a copy ends, but so briefly that the engine's commands do not pile up."""
        self._woken.wait(_IDLE_WAIT_S)
        self._woken.clear()

    def pin(self, name: str, hashes: list[bytes]) -> None:
        """Holds the device's blocks of this prefix, until a peer has pulled them."""
        edge = last_common_edge(self._groups, hashes, len(hashes), self._pools)
        self._pins[name] = [group.pool.share(group.needed_at(hashes, [edge])) for group in self._groups]

    def unpin(self, name: str) -> None:
        for pool, blocks in zip(self._pools, self._pins.pop(name, ()), strict=False):
            pool.release(blocks)

    def settle(self) -> None:
        """Lets go of every block of the device."""
        while self.await_save():
            pass
        for load in list(self._loads):
            self._finish(load)
        for name in list(self._pins):
            self.unpin(name)

    def tokens_per_s(self) -> dict[str, int]:
        """At which each tier has lately been loaded from."""
        pairs = zip(self._groups, self.copier.block_bytes, strict=True)
        block_bytes = sum(size for group, size in pairs if isinstance(group, FullGroup)) or sum(
            self.copier.block_bytes
        )
        return {tier: round(rate * BLOCK_SIZE / block_bytes) for tier, rate in self.meter.rates().items()}

    def take_host_changes(self, is_whole: bool) -> dict[str, dict[bytes, bool]]:
        """For the router, under the tier's name, as `CacheManager.take_changes` gives the device's."""
        if not self.host:
            return {}
        changes = self.host.pools[0].take_changes()
        return self._for_router(
            "host", dict.fromkeys(self.host.pools[0].hashes(), True) if is_whole else changes
        )

    def take_disk_changes(self, is_whole: bool) -> dict[str, dict[bytes, bool]]:
        """The same, in any thread, since the disk changes while the engine is idle too."""
        return self._for_router("disk", self.disk.take_changes(is_whole)) if self.disk else {}

    def _for_router(self, tier: str, changes: dict[bytes, bool]) -> dict[str, dict[bytes, bool]]:
        """It takes a block to imply all before it, as only a full group's does."""
        if not isinstance(self._groups[0], FullGroup):
            return {}
        return {
            tier: {block_hash: stored for block_hash, stored in changes.items() if is_sampled(block_hash)}
        }

    def _save(self, group: int, hashes: list[bytes], first: int = 0) -> None:
        """`first` is their index in the sequence. One that is longer than a tier keeps its head there."""
        cached = [each for each in hashes if each in self._pools[group]]
        if self.host and (head := cached[: max(self.host.pools[group].num_blocks - first, 0)]):
            self.host.save(group, head)
        if self.disk and (head := cached[: max(self.disk.num_blocks(group) - first, 0)]):
            self.disk.save(group, head, self.reader.read_from_memory)

    def _find_origins(self, hashes: list[bytes], edge: int, sources: list[Source]) -> Origins | None:
        """None if the disk has evicted one meanwhile."""
        origins: Origins = []
        for number, group in enumerate(self._groups):
            locations: list[tuple[Source | None, Container[bytes]]] = [(None, group.pool)]
            locations += [(source, source.stored(number)) for source in sources]
            origins.append(own := {})
            for block_hash in group.needed_at(hashes, [edge]):
                for source, stored in locations:
                    if block_hash in stored:
                        own[block_hash] = source
                        break
                else:
                    return None
        return origins

    def _too_slow(self, origins: Origins, first: int, last: int) -> Source | None:
        """The slowest optional source, if computing the blocks between these edges would be quicker."""
        seconds: dict[Source, float] = {}
        for size, own in zip(self.copier.block_bytes, origins, strict=True):
            for source, count in Counter(own.values()).items():
                if source and source.is_optional:
                    seconds[source] = seconds.get(source, 0) + count * size / self.meter.bytes_per_s(
                        source.name
                    )
        if sum(seconds.values()) <= self._seconds_to_compute(first * BLOCK_SIZE, last * BLOCK_SIZE):
            return None
        return min(seconds, key=lambda source: self.meter.bytes_per_s(source.name))

    def _make_load(self, load: Load, origins: Origins, needed: list[int]) -> Load:
        for number, (pool, own) in enumerate(zip(self._pools, origins, strict=True)):
            num_free = pool.num_free
            blocks, new = pool.share_or_allocate(hashes := list(own))
            load.held.append((pool, blocks))
            load.reserved.append(needed[number] - (num_free - pool.num_free))
            for source, run in groupby(new, [own[each] for each in hashes].__getitem__):
                assert source
                indices, size = list(run), self.copier.chunk_blocks[number]
                for part in (indices[first : first + size] for first in range(0, len(indices), size)):
                    load.chunks.append(
                        Chunk(source, number, [hashes[at] for at in part], [blocks[at] for at in part])
                    )
            if self.host:
                rows = self.host.pools[number].share([each for each in hashes if own[each] is self.host])
                load.held.append((self.host.pools[number], rows))
        self._loads[load] = None
        return load

    def _has_stalled(self, load: Load) -> bool:
        """One that waits for a thread has not, for as long as any other gets on."""
        loads = [load] if load.has_begun else self._loads
        return time.monotonic() - max(each.progressed_at for each in loads) >= _STALL_S

    def _finish(self, load: Load) -> None:
        del self._loads[load]
        load.finish(self._pools, self.copier.block_bytes, self.meter)
