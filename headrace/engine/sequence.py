"""One stream's tokens, and how far the engine has got with them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks
from headrace.protocol.spec import PromptImage, SamplingParams

if TYPE_CHECKING:
    from torch import Tensor

    from headrace.engine.constraint import Constraint
    from headrace.engine.readout import Readout


@dataclass(slots=True, eq=False)
class Sequence:
    id: str
    token_ids: list[int]  # the prompt, then what was generated
    num_prompt_tokens: int
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_token_ids: frozenset[int] = frozenset()
    root_hash: bytes = b""
    context: str = ""
    priority: int = 0  # lower goes first
    constraint: "Constraint | None" = None
    readout: "Readout | None" = None
    images: list[PromptImage] = field(default_factory=list)
    # The positions, ascending, whose input is a row of `embeddings` and not their token's embedding.
    embedded: list[int] = field(default_factory=list)
    embeddings: "Tensor | None" = None
    speculative: bool = False
    drafts: list[int] = field(default_factory=list)  # guesses at the next tokens, during one step

    num_computed: int = 0  # tokens whose keys and values are in `blocks`; lowering it takes tokens back
    num_shared: int = 0  # tokens in blocks that came from the cache, which are read-only
    num_cached_tokens: int | None = None  # prompt tokens that the first admission did not compute
    num_overtaken: int = 0  # times, while it waited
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

    def reusable_hashes(self) -> list[bytes]:
        """Of the blocks that it may take from the cache: a readout must see its rows computed."""
        hashes = self.block_hashes()
        return (
            hashes
            if self.readout is None or self.readout.is_done
            else hashes[: self.readout.start // BLOCK_SIZE]
        )

    def block_hashes(self) -> list[bytes]:
        hashed = len(self._hashes) * BLOCK_SIZE
        if len(self.token_ids) - hashed >= BLOCK_SIZE:
            parent = self._hashes[-1] if hashed else self.root_hash
            self._hashes += hash_blocks(parent, self.token_ids, self.images, hashed)
        return self._hashes
