"""A load: one prefix on its way to the device, from whichever tiers hold its blocks."""

import threading
import time
from collections import Counter
from collections.abc import Container, Generator
from concurrent.futures import Future
from contextlib import closing
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.engine.block_pool import BlockPool
from headrace.engine.tiers.meter import Meter

if TYPE_CHECKING:
    from headrace.engine.tiers.copier import Copier

Rows = NDArray[np.uint8]  # [blocks, bytes of a block]
Content = Rows | list[int]  # blocks themselves, or their rows in the host tier


class CopyError(Exception):
    """It costs only time: the blocks are computed again."""


class Source(Protocol):
    """A tier that blocks can be loaded from."""

    name: str
    is_optional: bool  # it is used only when that is quicker than computing

    def stored(self, group: int) -> Container[bytes]: ...

    def fetch(self, chunks: list["Chunk"]) -> Generator[Content, None, None]:
        """In another thread. Each chunk's content, which ends early at a block that it has lost."""


class Peer(Source, Protocol):
    def close(self) -> None:
        """Its sequence needs it no more."""


class Chunk(NamedTuple):
    source: Source
    group: int
    hashes: list[bytes]
    blocks: list[int]  # on the device


class Load:
    """The engine's thread makes and finishes it. In between, `copy` runs in another."""

    def __init__(self, hashes: list[bytes], num_tokens: int) -> None:
        self.hashes = hashes  # of the prefix
        self.chunks: list[Chunk] = []
        self.held: list[tuple[BlockPool, list[int]]] = []
        self.reserved: list[int] = []  # each group's free blocks, for the rest of the sequence that waits
        self.over: Future[None] = Future()
        self.over.set_running_or_notify_cancel()
        self.has_begun, self.progressed_at = False, time.monotonic()
        self._num_planned_tokens, self._num_untaken_tokens = num_tokens, 0
        self._num_copied: list[int] = []  # blocks of each chunk so far
        self._writing = threading.Lock()

    @property
    def is_whole(self) -> bool:
        return self._num_copied == [len(chunk.blocks) for chunk in self.chunks]

    @property
    def present_source(self) -> Source:
        """The one that it waits for, or that has failed it."""
        pairs = zip(self.chunks, [*self._num_copied, 0], strict=False)
        return next((chunk for chunk, count in pairs if count < len(chunk.blocks)), self.chunks[-1]).source

    def copy(self, copier: "Copier", meter: Meter) -> None:
        """Up to the first block that is missing."""
        self.progressed_at, self.has_begun = time.monotonic(), True
        for source, run in groupby(self.chunks, attrgetter("source")):
            chunks, began, num_bytes, seconds = list(run), time.perf_counter(), 0, 0.0
            try:
                with closing(source.fetch(chunks)) as contents:
                    for chunk in chunks:
                        count = self._write(copier, chunk, next(contents))
                        num_bytes += count * copier.block_bytes[chunk.group]
                        seconds = time.perf_counter() - began
                        if count < len(chunk.blocks):
                            return
            except CopyError:
                return
            finally:
                meter.loaded(source.name, num_bytes, seconds)

    def finish(self, pools: list[BlockPool], block_bytes: list[int], meter: Meter) -> None:
        """Publishes what has arrived, and lets go of it. A `copy` that is not over writes no more."""
        with self._writing:
            copied = Counter[str]()
            for chunk, count in zip(self.chunks, self._num_copied, strict=False):
                copied[chunk.source.name] += count * block_bytes[chunk.group]
                for block, block_hash in zip(chunk.blocks[:count], chunk.hashes, strict=False):
                    pools[chunk.group].publish(block, block_hash)
            for pool, blocks in self.held:
                pool.release(blocks)
            planned = max(sum(len(chunk.blocks) * block_bytes[chunk.group] for chunk in self.chunks), 1)
            for tier, num_bytes in copied.items():
                meter.add(tier, "hit_tokens", self._num_planned_tokens * num_bytes // planned)
            if not self.is_whole:
                meter.add(self.present_source.name, "failures")
            self._num_untaken_tokens = self._num_planned_tokens * copied.total() // planned
            self.over.set_result(None)

    def take_tokens(self) -> int:
        """What it has gained, for the first of those that waited for it."""
        num_tokens, self._num_untaken_tokens = self._num_untaken_tokens, 0
        return num_tokens

    def _write(self, copier: "Copier", chunk: Chunk, content: Content) -> int:
        with self._writing:
            if self.over.done():
                raise CopyError("The load was given up.")
            copier.write(chunk.group, chunk.blocks[: len(content)], content)
            self._num_copied.append(len(content))
        self.progressed_at = time.monotonic()
        return len(content)
