"""One stream's tokens, and how far the engine has got with them."""

from dataclasses import dataclass, field

from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks
from headrace.protocol.spec import SamplingParams


@dataclass(slots=True, eq=False)
class Sequence:
    id: str
    token_ids: list[int]  # the prompt, then what was generated
    num_prompt_tokens: int
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_token_ids: frozenset[int] = frozenset()
    root_hash: bytes = b""

    num_computed: int = 0  # tokens whose keys and values are in `blocks`; lowering it takes tokens back
    num_shared: int = 0  # tokens in blocks that came from the cache, which are read-only
    num_cached_tokens: int | None = None  # prompt tokens that the first admission did not compute
    blocks: list[int] = field(default_factory=list)
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_blocks_needed(self) -> int:
        return -(-len(self.token_ids) // BLOCK_SIZE)

    @property
    def is_finished(self) -> bool:
        generated = self.num_generated
        return generated >= self.max_tokens or (generated > 0 and self.token_ids[-1] in self.end_token_ids)

    def block_hashes(self) -> list[bytes]:
        hashed = len(self._hashes) * BLOCK_SIZE
        if len(self.token_ids) - hashed >= BLOCK_SIZE:
            self._hashes += hash_blocks(
                self._hashes[-1] if hashed else self.root_hash, self.token_ids[hashed:]
            )
        return self._hashes
