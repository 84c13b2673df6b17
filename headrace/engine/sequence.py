"""What the engine is asked to do for one stream."""

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from headrace.protocol.blocks import BLOCK_SIZE, hash_blocks
from headrace.protocol.spec import PromptImage, SamplingParams

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from headrace.engine.constraint import Constraint
    from headrace.engine.readout import Readout
    from headrace.engine.tiers.loads import Peer
    from headrace.ops.batch import Ints


class EmbeddedImage(NamedTuple):
    # The positions, ascending, whose input is a row of `embeddings` and not their token's embedding.
    positions: "np.ndarray"
    embeddings: "Tensor"


@dataclass(slots=True, eq=False)
class Sequence:
    id: str
    token_ids: list[int]  # the prompt, then the output. While it runs, `Slots.sync` adds the newest
    num_prompt_tokens: int
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_token_ids: frozenset[int] = frozenset()
    root_hash: bytes = b""
    context: str = ""
    priority: int = 0  # lower goes first
    constraint: "Constraint | None" = None
    readout: "Readout | None" = None  # collects the prompt's logprobs or embedding; None once done
    images: list[PromptImage] = field(default_factory=list)
    embedded: list[EmbeddedImage] = field(default_factory=list)
    mrope_positions: "Ints | None" = None  # up to its last image: rotary rows for time, height and width
    rotary_shift: int = 0  # added to any other position, it gives that row
    short_context: int = 0  # while it has LongRoPE's short factors, which reach no further
    speculative: bool = False
    weights: str = ""  # the key of the version that it runs on
    adapter: int = 0  # its number on the device, or 0
    peer: "Peer | None" = None  # another replica, which holds a prefix of it
    most_cached_tokens: int = sys.maxsize  # caps the reported hit, so a remote prefill does not count

    slot: int | None = None
    num_cached_tokens: int | None = None  # prompt tokens that the first admission did not compute
    num_overtaken: int = 0  # by more urgent sequences, while it waited
    num_loaded_tokens: int = 0  # that came from the tiers below
    num_failed_loads: int = 0
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def num_to_compute(self) -> int:
        """The positions to compute before it ends, or must restart with LongRoPE's long factors."""
        num_positions = self.num_prompt_tokens + max(self.max_tokens - 1, 0)
        return min(num_positions, self.short_context or num_positions)

    @property
    def min_length(self) -> int:
        """The first position at which an end token may be sampled."""
        return self.num_prompt_tokens + self.sampling.min_tokens

    @property
    def num_reusable_blocks(self) -> int:
        """How many blocks it may take from the cache. The positions that a readout needs must be computed."""
        return (self.readout.start if self.readout else len(self.token_ids)) // BLOCK_SIZE

    def drop_peer(self) -> None:
        if self.peer:
            self.peer.close()
            self.peer = None

    def set_root_hash(self, root_hash: bytes) -> None:
        self.root_hash, self._hashes = root_hash, []

    def block_hashes(self) -> list[bytes]:
        """The hashes of its full blocks. It is always the same list, which each call extends."""
        hashed = len(self._hashes) * BLOCK_SIZE
        if len(self.token_ids) - hashed >= BLOCK_SIZE:
            parent = self._hashes[-1] if hashed else self.root_hash
            self._hashes += hash_blocks(parent, self.token_ids, self.images, hashed)
        return self._hashes
