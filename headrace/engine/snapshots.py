"""The recurrent group: at which block edges a sequence's state is copied, for later ones to resume from.

A snapshot can be as large as thousands of tokens' KV. A sequence takes one at each of its resume points, and
a rolling one at the last edge that it has passed. It goes without if none is free.
"""

from headrace.engine.groups import Group, Occupant
from headrace.engine.slots import Counts
from headrace.ops.table import NO_SNAPSHOT
from headrace.protocol.blocks import BLOCK_SIZE

_LEAST_GAIN = 2  # blocks since the last snapshot, for which a shared prefix gets its own
_POOL_PER_ROLLING = 4  # a lost rolling snapshot costs one reply, and a lost resume point a whole history


class RecurrentGroup(Group):
    """A table has an entry for each edge that a launched row may have reached."""

    def __init__(self, num_blocks: int, num_slots: int) -> None:
        super().__init__(num_blocks, num_slots, reach=1)
        # By slot, the edges whose snapshots it holds: the one it resumes from, and those being written.
        self._held: dict[int, list[int]] = {}
        self._latest: dict[int, int] = {}  # by slot, the edge of its last published snapshot
        self._rolling_slots: set[int] = set()
        self._replaceable: dict[bytes, int] = {}  # a rolling snapshot's slot, until another sequence wants it

    def admit(self, slot: int, occupant: Occupant, num_cached: int, num_blocks: int) -> None:
        super().admit(slot, occupant, num_cached, num_blocks)
        self._held[slot], self._latest[slot] = [num_cached] if num_cached else [], num_cached
        if num_cached:
            self._replaceable.pop(occupant.hashes[num_cached - 1], None)

    def nearest_snapshot(self, slot: int, edge: int) -> int:
        """The last edge up to this one where the slot has a snapshot, or can still be asked for one."""
        if not self.pool.num_blocks:
            return 0
        planned = (*self._occupants[slot].resume_points, *self._held[slot])
        nearest = max((each for each in planned if each <= edge), default=0)
        return edge if edge > len(self.tables[slot]) and edge - nearest >= _LEAST_GAIN else nearest

    def place_snapshots(self, ends: Counts) -> None:
        """For a step whose rows end there, if every draft is accepted."""
        edges = ends // BLOCK_SIZE
        crossing = (edges > self.num_entries).nonzero()[0].tolist()
        for slot in crossing:
            table, last = self.tables[slot], edges.item(slot)
            self.first_unsent.setdefault(slot, first := len(table))
            table += [NO_SNAPSHOT] * (last - first)
            self.num_entries[slot] = last
            for edge in sorted(self._occupants[slot].resume_points):
                if first < edge <= last and self.pool.num_free:
                    self._take(slot, edge)
        for slot in crossing:
            if len(self._rolling_slots) < self.pool.num_blocks // _POOL_PER_ROLLING:
                self._rolling_slots.add(slot)
            has_room = slot in self._rolling_slots and self.pool.num_free > self.pool.num_kept
            if has_room and self.tables[slot][-1] == NO_SNAPSHOT:
                self._take(slot, len(self.tables[slot]))

    def publish(self, slot: int, first: int, last: int) -> None:
        """A rejected draft may have written one of these, but the accepted row then wrote it again."""
        table, occupant, held = self.tables[slot], self._occupants[slot], self._held[slot]
        while held and held[0] <= last:
            edge = held.pop(0)
            block, block_hash = table[edge - 1], occupant.hashes[edge - 1]
            if replaced := self._disown_latest(slot):
                self.pool.discard(replaced)
            if edge in occupant.resume_points:
                self._replaceable.pop(block_hash, None)
            elif block_hash not in self.pool:
                self._replaceable[block_hash] = slot
            self.pool.publish(block, block_hash)
            self.pool.release([block])
            self._latest[slot] = edge

    def latest(self, slot: int) -> int:
        """The edge of its last published snapshot."""
        return self._latest[slot]

    def held(self, slot: int) -> list[int]:
        return [self.tables[slot][edge - 1] for edge in self._held[slot]]

    def worth_keeping(self, slot: int, num_published: int) -> list[bytes]:
        return super().worth_keeping(slot, self._latest[slot])

    def release(self, slot: int) -> None:
        self._disown_latest(slot)
        super().release(slot)
        del self._held[slot], self._latest[slot]
        self._rolling_slots.discard(slot)

    def _take(self, slot: int, edge: int) -> None:
        self.tables[slot][edge - 1] = self.pool.allocate()
        self._held[slot].append(edge)

    def _disown_latest(self, slot: int) -> bytes | None:
        """Its hash, if it was a rolling snapshot that nobody else has wanted."""
        if edge := self._latest[slot]:
            block_hash = self._occupants[slot].hashes[edge - 1]
            if self._replaceable.get(block_hash) == slot:
                del self._replaceable[block_hash]
                return block_hash
        return None

    def _num_first_entries(self, num_cached: int, num_blocks: int) -> int:
        return num_cached
