"""The host tier: a copy of blocks in host memory, the least recently used evicted first."""

import time
from collections import deque
from collections.abc import Callable, Container, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

from headrace.engine.block_pool import BlockPool
from headrace.engine.tiers.loads import Chunk, Content, CopyError
from headrace.engine.tiers.meter import Meter
from headrace.ops.scheduling import give_way_to_kernels

if TYPE_CHECKING:
    from headrace.engine.tiers.copier import Copier


class _Save(NamedTuple):
    """It holds the blocks that the tier had too, so that both pools get the whole prefix back tail first."""

    group: int
    blocks: list[int]
    rows: list[int]
    new: dict[int, bytes]  # the hash of each row that it writes
    is_copied: Future[bool]


class HostTier:
    """Blocks come here soon after they are computed, so an eviction from the device copies nothing."""

    name, is_optional = "host", False

    def __init__(
        self, device: list[BlockPool], copier: "Copier", meter: Meter, wake: Callable[[], None]
    ) -> None:
        self.pools = [BlockPool(count) for count in copier.num_host_blocks]
        self._device, self._copier, self._meter, self._wake = device, copier, meter, wake
        self._thread = ThreadPoolExecutor(1, "save", give_way_to_kernels)
        self._saves: deque[_Save] = deque()
        self._arriving: list[set[bytes]] = [set() for _ in device]

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    def stored(self, group: int) -> Container[bytes]:
        return self.pools[group]

    def fetch(self, chunks: list[Chunk]) -> Generator[Content, None, None]:
        """The load holds their rows."""
        for chunk in chunks:
            yield [row for row, _ in self.pools[chunk.group].locate(chunk.hashes)]

    def save(self, group: int, hashes: list[bytes]) -> None:
        """Blocks that the device has, in their sequence's order. It takes as many as it has room for."""
        pool, arriving = self.pools[group], self._arriving[group]
        wanted = [each for each in hashes if each not in arriving]
        rows, new = pool.share_or_allocate(wanted)
        if not new and len(wanted) == len(hashes):
            return pool.release(rows)
        blocks = self._device[group].share(hashes)
        block_of = dict(zip(hashes, blocks, strict=True))
        written = {rows[index]: wanted[index] for index in new}
        arriving.update(written.values())
        is_copied = self._thread.submit(
            self._copy, group, [block_of[each] for each in written.values()], list(written)
        )
        is_copied.add_done_callback(lambda _: self._wake())
        self._saves.append(_Save(group, blocks, rows, written, is_copied))

    def await_oldest_save(self) -> None:
        self._saves[0].is_copied.result()
        self.finish_saves()

    def finish_saves(self) -> None:
        while self._saves and self._saves[0].is_copied.done():
            save = self._saves.popleft()
            pool = self.pools[save.group]
            for row, block_hash in save.new.items() if save.is_copied.result() else ():
                pool.publish(row, block_hash)
            self._arriving[save.group].difference_update(save.new.values())
            pool.release(save.rows)
            self._device[save.group].release(save.blocks)

    def _copy(self, group: int, blocks: list[int], rows: list[int]) -> bool:
        copier, began = self._copier, time.perf_counter()
        try:
            for first in range(0, len(blocks), size := copier.chunk_blocks[group]):
                copier.save(group, blocks[first : first + size], rows[first : first + size])
        except CopyError:
            self._meter.add(self.name, "failures")
            return False
        self._meter.saved(self.name, len(blocks) * copier.block_bytes[group], time.perf_counter() - began)
        return True
