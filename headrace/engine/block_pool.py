"""One group's blocks: their reference counts, the prefix cache's hash table, and the eviction order."""

from collections import Counter, OrderedDict

Queue = OrderedDict[int, None]  # of blocks, the first to be evicted first


class Changes:
    """The hashes stored (True) or evicted since the last `take`."""

    def __init__(self) -> None:
        self._notes: dict[bytes, bool] = {}

    def note(self, block_hash: bytes, stored: bool) -> None:
        # Opposite changes cancel, which bounds the notes even if nobody takes them.
        if self._notes.pop(block_hash, None) is None:
            self._notes[block_hash] = stored

    def take(self) -> dict[bytes, bool]:
        notes, self._notes = self._notes, {}
        return notes


class BlockPool:
    """One thread changes it. Others may call `in` and `locate`."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks  # reference counts
        self._generations = [0] * num_blocks  # how often each has been allocated
        self._blank = list(reversed(range(num_blocks)))  # a stack, so untouched memory is used last
        self._evictable = Queue()  # cached and unheld, least recent first
        self._demoted = Queue()  # the same, but evicted first
        self._kept = Queue()  # the same, but evicted last
        self._keepers: Counter[bytes] = Counter()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._duplicates: dict[int, bytes] = {}  # held blocks whose hash already names another held block
        self._changes = Changes()

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self._block_of

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._demoted) + len(self._evictable) + len(self._kept)

    @property
    def num_kept(self) -> int:
        return len(self._kept)

    @property
    def num_blank(self) -> int:
        return len(self._blank)

    def locate(self, hashes: list[bytes]) -> list[tuple[int, int]]:
        """The block and its generation for each, up to the first that it lacks.

        If they are the same after a copy as before it, the copy is right, although nobody held the block.
        """
        found = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            generation = self._generations[block]
            if self._hash_of.get(block) != block_hash:  # it was evicted just now
                break
            found.append((block, generation))
        return found

    def hashes(self) -> list[bytes]:
        return list(self._block_of)

    def num_held(self, hashes: list[bytes]) -> int:
        return sum(
            block is not None and self._holders[block] > 0 for block in map(self._block_of.get, hashes)
        )

    def share(self, hashes: list[bytes]) -> list[int]:
        """Takes a reference to the block of each hash. All must be cached."""
        blocks = [self._block_of[each] for each in hashes]
        for block in blocks:
            if not self._holders[block]:
                del self._queue_of(block)[block]
            self._holders[block] += 1
        return blocks

    def share_or_allocate(self, hashes: list[bytes]) -> tuple[list[int], list[int]]:
        """Takes a cached or a new block for each hash, while any are free. Also returns which are new."""
        cached = [each for each in hashes if each in self._block_of]
        shared = dict(zip(cached, self.share(cached), strict=True))  # first, so that none is evicted
        blocks, new = list[int](), list[int]()
        for block_hash in hashes:
            if block_hash in shared:
                blocks.append(shared.pop(block_hash))
            elif self.num_free:
                new.append(len(blocks))
                blocks.append(self.allocate())
            else:
                break
        self.release(list(shared.values()))
        return blocks, new

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = (self._demoted or self._evictable or self._kept).popitem(last=False)
            block_hash = self._hash_of.pop(block)
            del self._block_of[block_hash]
            self._changes.note(block_hash, stored=False)
        self._holders[block] = 1
        self._generations[block] += 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Adds a full, computed block to the prefix cache.

        It replaces an unheld block with the same hash, which could be evicted while the blocks that follow it
        are still cached.
        """
        if block_hash in self._block_of:
            self.discard(block_hash)
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._changes.note(block_hash, stored=True)
        elif block not in self._hash_of:
            self._duplicates[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        # Tail first: a block is useless once its parent has been evicted.
        for block in reversed(blocks):
            if block in self._duplicates:
                self.publish(block, self._duplicates[block])
                del self._duplicates[block]
            self._holders[block] -= 1
            assert self._holders[block] >= 0
            if self._holders[block] == 0:
                if block in self._hash_of:
                    (self._kept if self._hash_of[block] in self._keepers else self._evictable)[block] = None
                else:
                    self._blank.append(block)

    def discard(self, block_hash: bytes) -> None:
        """Removes a hash from the cache, unless its block is held."""
        block = self._block_of.get(block_hash)
        if block is not None and not self._holders[block]:
            del self._queue_of(block)[block], self._block_of[block_hash], self._hash_of[block]
            self._changes.note(block_hash, stored=False)
            self._blank.append(block)

    def demote(self, block: int) -> None:
        """Makes a block one of the first to be evicted, unless it is held or kept."""
        self._move(block, self._evictable, self._demoted)

    def touch(self, hashes: list[bytes]) -> None:
        """Marks these hashes' blocks as recently used."""
        for block_hash in reversed(hashes):
            for source in (self._demoted, self._evictable):
                self._move(self._block_of.get(block_hash), source, self._evictable)

    def keep(self, hashes: list[bytes]) -> None:
        """These blocks are evicted last, until as many calls of `let_go` have named them."""
        self._keepers.update(hashes)
        for block in map(self._block_of.get, reversed(hashes)):
            if block is not None and not self._holders[block] and block not in self._kept:
                self._move(block, self._queue_of(block), self._kept)

    def let_go(self, hashes: list[bytes]) -> None:
        for block_hash in reversed(hashes):
            if (count := self._keepers.pop(block_hash)) > 1:
                self._keepers[block_hash] = count - 1
            else:
                self._move(self._block_of.get(block_hash), self._kept, self._evictable)

    def take_changes(self) -> dict[bytes, bool]:
        return self._changes.take()

    def _queue_of(self, block: int) -> Queue:
        if block in self._evictable:
            return self._evictable
        return self._kept if block in self._kept else self._demoted

    def _move(self, block: int | None, source: Queue, to: Queue) -> None:
        if block is not None and block in source:
            to[block] = source.pop(block)
