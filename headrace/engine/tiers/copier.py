"""Copies blocks between the device and host memory, in its callers' threads and on every rank.

The host's side is a matrix of bytes for each group, with a row for a block: the host tier's rows, then some
for staging what goes to or comes from a disk or a peer. Ranks share that memory, and each has its columns.
"""

import logging
import mmap
import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch

from headrace.engine.tiers.loads import Content, CopyError, Rows
from headrace.ops.interface import Device, Plane
from headrace.ops.memory import host_bytes, map_huge_pages
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 16 << 20
_MOST_CHUNK_BLOCKS = 1024


class Copier:
    """A call takes one chunk at most, and raises CopyError."""

    # For each group, after `allocate`:
    block_bytes: list[int]  # of all ranks together
    plane_bytes: list[list[int]]
    chunk_blocks: list[int]
    num_host_blocks: list[int]

    def __init__(self, device: Device, ranks: "Ranks | None") -> None:
        self._device, self._ranks = device, ranks
        self._rank, self.num_ranks = (ranks.rank, ranks.size) if ranks else (0, 1)
        self._planes: list[list[Plane]] | None = None
        self._lock = threading.Lock()  # of the staging rows and the other ranks

    @property
    def is_asleep(self) -> bool:
        return self._planes is None

    def use(self, planes: list[list[Plane]] | None) -> None:
        """Each group's. With None, which waits for the copy under way, the device's cache may be freed."""
        if planes is None:
            with self._lock:
                self._planes = None
        else:
            self._planes = planes

    def allocate(self, num_tier_bytes: int) -> None:
        """The groups share the host tier as they share the device."""
        assert self._planes is not None
        if num_tier_bytes > (limit := host_bytes()):
            raise StartupError(
                f"--kv-offloading-size is more than this node's {limit / 2**30:.1f} GiB of memory."
            )
        self.plane_bytes = [[each.shape[1] for each in group] for group in self._planes]
        self.block_bytes = [self.num_ranks * sum(group) for group in self.plane_bytes]
        self.chunk_blocks = [
            int(np.clip(_CHUNK_BYTES // max(size, 1), 1, _MOST_CHUNK_BLOCKS)) for size in self.block_bytes
        ]
        device_bytes = self.num_ranks * sum(each.nbytes for group in self._planes for each in group)
        # A group that only a draft model has takes no bytes, and must not be the one that limits a hit.
        most_blocks = max(len(each) for group in self._planes for each in group)
        self.num_host_blocks = [
            (len(group[0]) if group else most_blocks) * num_tier_bytes // max(device_bytes, 1)
            for group in self._planes
        ]
        if num_tier_bytes and not any(self.num_host_blocks):
            raise StartupError("--kv-offloading-size is in GiB, and too small for one block of this model.")
        shapes = [
            (own + staging, size)
            for own, staging, size in zip(
                self.num_host_blocks, self.chunk_blocks, self.block_bytes, strict=True
            )
        ]
        sizes = [count * size for count, size in shapes]
        self._memory = torch.frombuffer(self._map(sum(sizes)), dtype=torch.uint8)
        try:
            self._device.pin(self._memory)
        except RuntimeError as error:
            raise StartupError(
                f"Host memory cannot be pinned ({error}). Lower --kv-offloading-size."
            ) from None
        self._host = [part.view(shape) for part, shape in zip(self._memory.split(sizes), shapes, strict=True)]

    def host_rows(self, group: int) -> Rows:
        rows: Rows = self._host[group].numpy()
        return rows

    def save(self, group: int, blocks: list[int], rows: list[int]) -> None:
        with self._lock:
            self._copy(group, blocks, rows, to_host=True)

    def read(self, group: int, blocks: list[int]) -> Rows:
        with self._lock:
            self._copy(group, blocks, rows := self._staging(group, len(blocks)), to_host=True)
            return self.host_rows(group)[rows]

    def write(self, group: int, blocks: list[int], content: Content) -> None:
        with self._lock:
            rows = content if isinstance(content, list) else self._staging(group, len(blocks))
            if rows and rows is not content:
                self.host_rows(group)[rows[0] : rows[-1] + 1] = content
            self._copy(group, blocks, rows, to_host=False)

    def follow(self) -> None:
        """A thread's life on every rank but the first."""
        assert self._ranks
        with suppress(RuntimeError):  # the first rank is gone, which the main thread learns too
            while copy := self._ranks.broadcast(of_copies=True):
                self._ranks.least(self._copy_own(*copy), of_copies=True)

    def _staging(self, group: int, count: int) -> list[int]:
        assert count <= self.chunk_blocks[group]
        return list(range(self.num_host_blocks[group], self.num_host_blocks[group] + count))

    def _copy(self, group: int, blocks: list[int], rows: list[int], to_host: bool) -> None:
        if self._planes is None:
            raise CopyError("The device is asleep.")
        if not blocks or not self.block_bytes[group]:
            return
        if self._ranks:
            self._ranks.broadcast((group, blocks, rows, to_host), of_copies=True)
        is_done = self._copy_own(group, blocks, rows, to_host)
        if not (self._ranks.least(is_done, of_copies=True) if self._ranks else is_done):
            raise CopyError("The device has failed the copy.")

    def _copy_own(self, group: int, blocks: list[int], rows: list[int], to_host: bool) -> bool:
        assert self._planes is not None
        own = self._host[group].chunk(self.num_ranks, dim=1)[self._rank]
        try:
            self._device.copy_blocks(self._planes[group], blocks, own, rows, to_host)
        except RuntimeError as error:  # as when it is out of memory. A rank must answer all the same
            logger.warning("Blocks could not be copied: %.200s", error)
            return False
        return True

    def _map(self, size: int) -> mmap.mmap:
        if not self._ranks:
            return map_huge_pages(size)
        # Not in /dev/shm, which a container keeps small.
        with open(os.memfd_create("headrace-blocks"), "r+b") as own:
            own.truncate(size)
            with open(self._ranks.broadcast(f"/proc/{os.getpid()}/fd/{own.fileno()}"), "r+b") as first:
                self._ranks.least(0)  # all have opened it
                return mmap.mmap(first.fileno(), size)
