from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from headrace.engine.block_pool import BlockPool

NUM_BLOCKS = 5
HASHES = [bytes([i]) for i in range(6)]
hash_lists = st.lists(st.sampled_from(HASHES), max_size=3, unique=True)


class PoolMachine(RuleBasedStateMachine):
    """The pool, beside a model of it in plain lists."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(NUM_BLOCKS)
        self.tables = []  # the blocks of each holder
        self.cached = {}  # hash -> block
        self.duplicates = {}  # block -> hash, which another held block had
        self.released = []  # every block ever released, in order
        self.reported = set()

    @property
    def held(self):
        return Counter(block for table in self.tables for block in table)

    def allocate(self):
        free = set(range(NUM_BLOCKS)) - set(self.held)
        blank = free - set(self.cached.values())
        block = self.pool.allocate()
        if blank:
            assert block in blank
        else:
            last_release = {block: time for time, block in enumerate(self.released)}
            assert block == min(free, key=last_release.get)
            self.cached = {key: value for key, value in self.cached.items() if value != block}
        return block

    def publish(self, block, block_hash):
        if self.cached.setdefault(block_hash, block) not in self.held:
            self.cached[block_hash] = block
        if self.cached[block_hash] != block:
            self.duplicates[block] = block_hash

    @rule(hashes=hash_lists, num_partial=st.integers(0, 2))
    def admit(self, hashes, num_partial):
        found = [*map(self.cached.get, hashes), None]
        shared = found[: found.index(None)]
        count = len(hashes) - len(shared) + num_partial
        fits = len({*self.held, *shared}) + count <= NUM_BLOCKS
        assert self.pool.num_held(hashes[: len(shared)]) == len(set(shared) & set(self.held))
        if fits:
            assert self.pool.share(hashes[: len(shared)]) == shared
            self.tables.append(shared)
            for _ in range(count):
                shared.append(self.allocate())
            for block, block_hash in zip(shared, hashes, strict=False):
                self.pool.publish(block, block_hash)
                self.publish(block, block_hash)

    @precondition(lambda self: self.tables)
    @rule(index=st.integers(0, 9))
    def release(self, index):
        table = self.tables[index % len(self.tables)]
        self.pool.release(table)
        while table:
            if table[-1] in self.duplicates:
                self.publish(table[-1], self.duplicates[table[-1]])
                del self.duplicates[table[-1]]
            self.released.append(table.pop())
        del self.tables[index % len(self.tables)]

    @rule()
    def take_changes(self):
        now = set(self.cached)
        assert self.pool.take_changes() == {key: key in now for key in now ^ self.reported}
        self.reported = now

    @invariant()
    def agrees_with_the_model(self):
        assert self.pool.num_free == NUM_BLOCKS - len(self.held)
        assert self.pool._block_of == self.cached


TestPoolAgainstModel = PoolMachine.TestCase


def test_a_prefix_is_evicted_from_its_tail():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block, block_hash in zip(blocks, HASHES, strict=False):
        pool.publish(block, block_hash)
    pool.release(blocks)
    assert pool.allocate() == blocks[2]
    assert pool.share(HASHES[:2]) == blocks[:2] and HASHES[2] not in pool
    assert pool.take_changes() == {HASHES[0]: True, HASHES[1]: True}


def test_demoted_blocks_go_first_unless_they_are_kept_or_touched():
    pool = BlockPool(4)
    blocks = [pool.allocate() for _ in range(4)]
    for block, block_hash in zip(blocks, HASHES, strict=False):
        pool.publish(block, block_hash)
    pool.release(blocks)
    for block in blocks[:3]:
        pool.demote(block)
    pool.keep([HASHES[0]])
    pool.touch([HASHES[1]])
    assert [pool.allocate() for _ in range(4)] == [blocks[2], blocks[3], blocks[1], blocks[0]]
