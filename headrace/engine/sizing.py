"""Divides the cache's memory among running states, snapshots and the attention groups."""

from bisect import bisect_right
from dataclasses import dataclass

from headrace.engine.config import EngineConfig
from headrace.engine.groups import FullGroup, Group, WindowGroup, window_quota
from headrace.engine.snapshots import RecurrentGroup
from headrace.ops.table import RECURRENT, Retention
from headrace.protocol.blocks import BLOCK_SIZE

_CONTEXTS_PER_SLOT = 4  # running or cached, beyond which memory is left alone
_SPARE_SNAPSHOTS = 16  # besides those, for shared prefixes
# Windows get a block for so many of a full group's. Fewer would suit long streams, and more short ones.
_FULL_PER_WINDOW = 4
_LEAST_CHUNK_BLOCKS = 64  # that a window can lend, where memory is short


@dataclass(frozen=True, slots=True)
class CacheShape:
    """What a model and its draft model need of the cache."""

    config: EngineConfig
    max_model_len: int
    block_bytes: dict[Retention, int]  # in the order of the slot table's groups
    slot_bytes: int
    # A draft model reads a sequence long after the model has, so its groups free nothing.
    of_draft_model: frozenset[Retention] = frozenset()

    @property
    def given_bytes(self) -> int:
        """What `kv_cache_tokens` would take if every attention layer kept them all."""
        num_blocks = (self.config.kv_cache_tokens or 0) // BLOCK_SIZE
        return self.bytes_of(dict.fromkeys(self._attention, num_blocks))

    def bytes_of(self, num_blocks: dict[Retention, int]) -> int:
        return sum(count * self.block_bytes[group] for group, count in num_blocks.items())

    def count_states(self, room: int) -> tuple[int, int]:
        """Slots and snapshots. They take half of the room at most, and running states two thirds of that."""
        if self.config.device == "cuda":
            budget = min(room // 2, room - self.given_bytes)
        else:  # the room is only a default, which a larger given cache raises
            budget = max(room // 2, self.given_bytes)
        num_slots = min(self.config.num_slots, max(budget * 2 // 3 // self.slot_bytes, 1))
        num_snapshots = max(budget - num_slots * self.slot_bytes, 0) // self.block_bytes[RECURRENT]
        return num_slots, min(num_snapshots, _CONTEXTS_PER_SLOT * num_slots + _SPARE_SNAPSHOTS)

    def count_blocks(self, room: int, num_slots: int) -> dict[Retention, int]:
        """Of each attention group: as many as fit."""
        given_blocks = (self.config.kv_cache_tokens or 0) // BLOCK_SIZE
        most = max(_CONTEXTS_PER_SLOT * num_slots * self._context_blocks, _FULL_PER_WINDOW * given_blocks)
        num_full = bisect_right(
            range(1, most + 1), room, key=lambda count: self.bytes_of(self._beside(count, num_slots))
        )
        return self._beside(num_full, num_slots)

    def longest_sequence(self, num_blocks: dict[Retention, int]) -> int:
        """A sequence of so many tokens can always run, if need be alone."""
        limiting = [
            num_blocks[group]
            for group in self._attention
            if not self._slides(group) or num_blocks[group] < window_quota(group.window)
        ]
        return min([self.max_model_len, *(count * BLOCK_SIZE for count in limiting)])

    def make_groups(self, num_blocks: dict[Retention, int], num_slots: int) -> list[Group]:
        def make(group: Retention) -> Group:
            if group.is_recurrent:
                return RecurrentGroup(num_blocks[group], num_slots)
            if self._slides(group):
                return WindowGroup(num_blocks[group], num_slots, group.window, self._chunk_blocks)
            return FullGroup(num_blocks[group], num_slots)

        return list(map(make, self.block_bytes))

    @property
    def _attention(self) -> list[Retention]:
        return [group for group in self.block_bytes if not group.is_recurrent]

    @property
    def _context_blocks(self) -> int:
        return -(-self.max_model_len // BLOCK_SIZE)

    @property
    def _chunk_blocks(self) -> int:
        return -(-self.config.max_num_batched_tokens // BLOCK_SIZE)

    def _slides(self, group: Retention) -> bool:
        return 0 < group.window < self.max_model_len and group not in self.of_draft_model

    def _beside(self, num_full: int, num_slots: int) -> dict[Retention, int]:
        """Each attention group's blocks, where a full one has `num_full`."""
        num_blocks = dict.fromkeys(self._attention, num_full)
        for group in filter(self._slides, self._attention):
            quota, chunks = window_quota(group.window), 2 * self._chunk_blocks  # two steps are under way
            share = num_full * quota // min(_FULL_PER_WINDOW * quota, self._context_blocks)
            least, most = quota + min(chunks, _LEAST_CHUNK_BLOCKS), _CONTEXTS_PER_SLOT * num_slots * quota
            num_blocks[group] = min(max(share, least), most + chunks, num_full)
        return num_blocks
