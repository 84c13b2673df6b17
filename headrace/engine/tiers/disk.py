"""The disk tier: a file for each block, in a bounded folder that one replica at a time has locked."""

import fcntl
import logging
import os
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, repeat
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from headrace.engine.block_pool import Changes
from headrace.engine.tiers.block_files import HEADER_BYTES, Key, key_of, read_block, write_block
from headrace.engine.tiers.loads import Chunk, Content, Rows
from headrace.engine.tiers.meter import Meter
from headrace.ops.scheduling import give_way_to_kernels

if TYPE_CHECKING:
    from headrace.engine.tiers.copier import Copier

logger = logging.getLogger(__name__)

_MOST_QUEUED = 1024  # saves. A disk that cannot keep up misses the oldest
_PARALLEL_READS = 8
_REST_S = 10.0  # after a write has failed
_PAGE_BYTES = 4096  # in which a file takes its room

Read = Callable[
    [int, list[bytes]], Rows
]  # a group's blocks from the tiers above, up to the first that is gone


class DiskTier:
    """Files of another model count toward the bound, and are evicted like any other. Raises OSError."""

    name, is_optional = "disk", True

    def __init__(
        self, root: Path, most_bytes: int, layout: bytes, fingerprint: str, copier: "Copier", meter: Meter
    ) -> None:
        self._most_bytes, self._layout, self._fingerprint = most_bytes, layout, fingerprint
        self._copier, self._meter = copier, meter
        self.folder, self._lock_file = _claim_folder(root, layout)
        self._lock = threading.Lock()  # of the next four
        self._files: OrderedDict[Key, int] = OrderedDict()  # with their sizes, least recently used first
        self._stored: list[set[bytes]] = [set() for _ in copier.block_bytes]
        self._changes = Changes()  # of the first group
        self.num_bytes = 0
        self._thread = ThreadPoolExecutor(1, "disk", give_way_to_kernels)
        self._readers = ThreadPoolExecutor(_PARALLEL_READS, "disk-read")
        self._queued: deque[tuple[int, list[bytes], Read]] = deque(maxlen=_MOST_QUEUED)
        self._writer = self._thread.submit(lambda: None)
        self._rests_until = 0.0
        with os.scandir(self.folder) as entries:
            found = [(entry.stat(), key) for entry in entries if (key := key_of(entry.name))]
        for facts, key in sorted(found, key=lambda each: each[0].st_mtime_ns):
            self._add(key, _on_disk(facts.st_size))
        self._make_room(0)

    @property
    def is_saving(self) -> bool:
        return not self._writer.done()

    def num_blocks(self, group: int) -> int:
        """That it could hold."""
        return self._most_bytes // self._file_bytes(group)

    def stored(self, group: int) -> Container[bytes]:
        return self._stored[group]

    def take_changes(self, is_whole: bool) -> dict[bytes, bool]:
        with self._lock:
            changes = self._changes.take()
            return dict.fromkeys(self._stored[0], True) if is_whole else changes

    def save(self, group: int, hashes: list[bytes], read: Read) -> None:
        """It holds nothing while it waits, so a slow disk costs the other tiers no room."""
        self._queued.append((group, hashes, read))
        if not self._writer.running() and not self._writer.done():
            return  # one is about to start
        self._writer = self._thread.submit(self._write_queued)

    def read(self, group: int, hashes: list[bytes]) -> Rows:
        """Up to the first that is damaged. From there on all are dropped, and so will be written anew."""
        rows = np.empty((len(hashes), self._copier.block_bytes[group]), np.uint8)
        keys = [Key(self._layout, group, each) for each in hashes]
        is_whole = self._readers.map(read_block, repeat(self.folder), keys, repeat(self._fingerprint), rows)
        num_whole = [*is_whole, False].index(False)
        self._drop(group, hashes[num_whole:])
        return rows[:num_whole]

    def fetch(self, chunks: list[Chunk]) -> Generator[Content, None, None]:
        for number, chunk in enumerate(chunks):
            rows = self.read(chunk.group, chunk.hashes)
            for later in chunks[number + 1 :] if len(rows) < len(chunk.hashes) else ():
                self._drop(later.group, later.hashes)
            yield rows

    def _write_queued(self) -> None:
        while self._queued:
            group, hashes, read = self._queued.popleft()
            keys = [Key(self._layout, group, each) for each in hashes]
            self._touch(keys)  # so that it does not evict its own head
            if time.monotonic() >= self._rests_until:
                self._write(group, [each for each in hashes if each not in self._stored[group]], read)
            self._stamp(self._touch(keys))

    def _write(self, group: int, hashes: list[bytes], read: Read) -> None:
        for first in range(0, len(hashes), size := self._copier.chunk_blocks[group]):
            chunk, began = hashes[first : first + size], time.perf_counter()
            rows = read(group, chunk)
            for block_hash, block in zip(chunk, rows, strict=False):
                key = Key(self._layout, group, block_hash)
                self._make_room(self._file_bytes(group))
                try:
                    write_block(self.folder, key, self._fingerprint, block)
                except OSError as error:
                    return self._rest(key, error)
                self._add(key, self._file_bytes(group))
            self._meter.saved(self.name, rows.nbytes, time.perf_counter() - began)
            if len(rows) < len(chunk):
                return

    def _rest(self, failed: Key, error: OSError) -> None:
        if not self._rests_until:
            logger.warning("Blocks are not saved while %s cannot be written: %s", self.folder, error.strerror)
        self._rests_until = time.monotonic() + _REST_S
        self._meter.add(self.name, "failures")
        self._remove(failed)

    def _touch(self, keys: list[Key]) -> list[Key]:
        """Tail first, since a block is useless once its parent is gone. Returns those that it has."""
        with self._lock:
            present = [key for key in reversed(keys) if key in self._files]
            for key in present:
                self._files.move_to_end(key)
        return present

    def _stamp(self, keys: list[Key]) -> None:
        """The files' times give the next replica the same order."""
        for stamp, key in enumerate(keys, time.time_ns()):
            with suppress(OSError):
                os.utime(self.folder / key.name, ns=(stamp, stamp))

    def _make_room(self, size: int) -> None:
        while True:
            with self._lock:
                if not self._files or self.num_bytes + size <= self._most_bytes:
                    return
                oldest = next(iter(self._files))
            self._remove(oldest)

    def _drop(self, group: int, hashes: list[bytes]) -> None:
        for block_hash in hashes:
            self._remove(Key(self._layout, group, block_hash))

    def _add(self, key: Key, size: int) -> None:
        with self._lock:
            self._files[key] = size
            self.num_bytes += size
            if self._is_own(key):
                self._stored[key.group].add(key.block_hash)
                self._note(key, stored=True)

    def _remove(self, key: Key) -> None:
        with self._lock:
            if key in self._files:
                self.num_bytes -= self._files.pop(key)
                if self._is_own(key):
                    self._stored[key.group].remove(key.block_hash)
                    self._note(key, stored=False)
        with suppress(OSError):
            (self.folder / key.name).unlink()

    def _note(self, key: Key, stored: bool) -> None:
        if key.group == 0:
            self._changes.note(key.block_hash, stored)

    def _is_own(self, key: Key) -> bool:
        return key.layout == self._layout and key.group < len(self._stored)

    def _file_bytes(self, group: int) -> int:
        return _on_disk(HEADER_BYTES + self._copier.block_bytes[group])


def _on_disk(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES


def _claim_folder(root: Path, layout: bytes) -> tuple[Path, IO[bytes]]:
    """One that no replica has, if possible with this model's blocks. The lock ends with the process."""
    root.mkdir(parents=True, exist_ok=True)
    used = sorted(folder for folder in root.glob("replica-*") if any(folder.glob(f"{layout.hex()}-*")))
    numbered = (root / f"replica-{number}" for number in count())
    while True:
        folder = used.pop(0) if used else next(numbered)
        folder.mkdir(mode=0o700, exist_ok=True)  # blocks give their prompts away
        lock_file = (folder / "lock").open("ab")
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock_file.close()
        else:
            return folder, lock_file
