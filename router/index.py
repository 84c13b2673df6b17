"""Which replicas hold a prefix: those that reported its blocks, and those with an open stream that has it.

Hashes are chained, and a replica evicts a prefix from its tail. So whoever holds a block holds all before
it, and a match is found by bisection. A depth is a prefix's length in blocks. Of the tiers below the device,
it knows only sampled blocks, so a match there seems some eight blocks shorter than it is.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable

from headrace.protocol.blocks import is_sampled
from headrace.router.view import ReplicaView

# An open stream is indexed only at these depths and at its end: 46 entries for 6,250 blocks. Until the
# replica reports the blocks, a match with such a stream can seem up to a fifth shorter than it is.
CHECKPOINTS = [1, 2, 3, *(leading << shift for shift in range(30) for leading in (4, 5, 6, 7))]
TIERS_BELOW = ("host", "disk")  # nearest first
_MOST_UNSAMPLED = 64  # blocks in a row that a search looks through


def checkpoints(hashes: list[bytes], after: int = 0) -> list[bytes]:
    """The hashes at which a prompt is indexed, beyond the depth `after`."""
    if after >= len(hashes):
        return []
    depths = CHECKPOINTS[bisect_right(CHECKPOINTS, after) : bisect_left(CHECKPOINTS, len(hashes))]
    return [*[hashes[depth - 1] for depth in depths], hashes[-1]]


def last_checkpoint(hashes: list[bytes], depth: int) -> bytes:
    """The last hash at which a prompt is indexed within `depth`, which is at least 1."""
    if depth < len(hashes):
        depth = CHECKPOINTS[bisect_right(CHECKPOINTS, depth) - 1]
    return hashes[depth - 1]


class _Holders:
    """A mask of replicas for each hash. In shards, since one dict of millions would pause to resize."""

    def __init__(self) -> None:
        self._shards: list[dict[bytes, int]] = [{} for _ in range(256)]

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def get(self, block_hash: bytes) -> int:
        return self._shards[block_hash[0]].get(block_hash, 0)

    def toggle(self, bit: int, hashes: Iterable[bytes]) -> None:
        shards = self._shards
        for block_hash in hashes:
            shard = shards[block_hash[0]]
            if (mask := shard.get(block_hash)) is None:
                shard[block_hash] = bit  # most blocks have one holder, and share this integer
            elif mask == bit:
                del shard[block_hash]
            else:
                shard[block_hash] = mask ^ bit


class _Tier(_Holders):
    """The blocks that replicas have reported in one tier."""

    def __init__(self) -> None:
        super().__init__()
        # The same by replica. Dicts of bytes, unlike sets, are not walked by the garbage collector.
        self._blocks: defaultdict[ReplicaView, dict[bytes, None]] = defaultdict(dict)

    def update(self, view: ReplicaView, stored: list[bytes], evicted: list[bytes], is_whole: bool) -> None:
        blocks = self._blocks[view]
        lost = blocks.keys() - stored if is_whole else set()
        gained = {each: None for each in stored if each not in blocks}
        blocks.update(gained)
        self.toggle(view.bit, gained)
        lost |= blocks.keys() & evicted
        for each in lost:
            del blocks[each]
        self.toggle(view.bit, lost)

    def drop(self, view: ReplicaView) -> None:
        self.toggle(view.bit, self._blocks.pop(view, ()))

    def sampled_holders(self, hashes: list[bytes], depth: int) -> int:
        """The mask of the replicas that hold the next sampled block, and so all before it."""
        sampled = next(filter(is_sampled, hashes[depth - 1 : depth - 1 + _MOST_UNSAMPLED]), None)
        return self.get(sampled) if sampled else 0


class PrefixIndex:
    def __init__(self) -> None:
        self._cached, self._expected = _Tier(), _Holders()
        self._below: dict[str, _Tier] = {}  # those that any replica has
        self._num_streams: defaultdict[ReplicaView, dict[bytes, int]] = defaultdict(dict)  # by checkpoint

    def __len__(self) -> int:
        return sum(map(len, (self._cached, self._expected, *self._below.values())))

    def holders(self, hashes: list[bytes], depth: int) -> int:
        """The mask of the replicas that hold the prompt's first `depth` blocks, or are computing them."""
        next_checkpoint = min(CHECKPOINTS[bisect_left(CHECKPOINTS, depth)], len(hashes))
        return self.stored_holders(hashes, depth) | self._expected.get(hashes[next_checkpoint - 1])

    def holders_by_tier(self, hashes: list[bytes], depth: int, mask: int) -> list[int]:
        """Divides these holders of a prefix by the nearest tier that has it. Open streams come last."""
        if not self._below or not depth:
            return [mask]
        parts = [self._cached.get(hashes[depth - 1]) & mask]
        for tier in (self._below[name] for name in TIERS_BELOW if name in self._below):
            parts.append(tier.sampled_holders(hashes, depth) & mask & ~sum(parts))
        return [each for each in (*parts, mask & ~sum(parts)) if each]

    def stored_holders(self, hashes: list[bytes], depth: int) -> int:
        """The mask of the replicas that have reported the prefix, in any tier."""
        mask = self._cached.get(hashes[depth - 1])
        for tier in self._below.values():
            mask |= tier.sampled_holders(hashes, depth)
        return mask

    def depth(self, hashes: list[bytes], mask: int, at_most: int | None = None) -> int:
        """The longest prefix that one of these replicas holds."""
        return _longest(self.holders, hashes, mask, at_most)

    def stored_depth(self, hashes: list[bytes], mask: int) -> int:
        """Like `depth`, but without the blocks that open streams have yet to compute."""
        return _longest(self.stored_holders, hashes, mask, None)

    def split_by_tier(self, hashes: list[bytes], depth: int, bit: int) -> dict[str, int]:
        """The blocks of a replica's prefix that each tier below its device would have to give."""
        if not self._below:
            return {}
        counts, reached = {}, _longest(lambda _, at: self._cached.get(hashes[at - 1]), hashes, bit, depth)
        for tier in TIERS_BELOW:
            if reached < depth and tier in self._below:
                own = max(_longest(self._below[tier].sampled_holders, hashes, bit, depth), reached)
                counts[tier], reached = own - reached, own
        return counts

    def num_sharers(self, view: ReplicaView, hashes: list[bytes], depth: int) -> int:
        """Counts a replica's open streams that have this prefix, or nearly all of it."""
        return self._num_streams[view].get(last_checkpoint(hashes, depth), 0)

    def update(self, view: ReplicaView, stored: list[bytes], evicted: list[bytes], is_whole: bool) -> None:
        if view.bit:
            self._cached.update(view, stored, evicted, is_whole)

    def update_below(
        self, view: ReplicaView, tier: str, stored: list[bytes], evicted: list[bytes], is_whole: bool
    ) -> None:
        if view.bit and tier in TIERS_BELOW:
            if tier not in self._below:
                self._below[tier] = _Tier()
            self._below[tier].update(view, stored, evicted, is_whole)

    def open(self, view: ReplicaView, hashes: list[bytes]) -> None:
        if not view.bit:
            return
        counts, gained = self._num_streams[view], []
        for each in checkpoints(hashes):
            count = counts[each] = counts.get(each, 0) + 1
            if count == 1:
                gained.append(each)
        self._expected.toggle(view.bit, gained)

    def close(self, view: ReplicaView, hashes: list[bytes]) -> None:
        if not view.bit:
            return
        counts, lost = self._num_streams[view], []
        for each in checkpoints(hashes):
            if count := counts.pop(each) - 1:
                counts[each] = count
            else:
                lost.append(each)
        self._expected.toggle(view.bit, lost)

    def drop(self, view: ReplicaView) -> None:
        for tier in (self._cached, *self._below.values()):
            tier.drop(view)
        self._expected.toggle(view.bit, self._num_streams.pop(view, ()))


def _longest(
    holders: Callable[[list[bytes], int], int], hashes: list[bytes], mask: int, at_most: int | None
) -> int:
    low, high = 0, len(hashes) if at_most is None else at_most
    middle = 1 if at_most is None else at_most  # the likeliest answers are none, and the bound
    while low < high:
        if holders(hashes, middle) & mask:
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low
