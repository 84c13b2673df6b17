"""One step's input: runs of tokens from several sequences, packed into rows."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch

_ints = partial(array, "i")


@dataclass(slots=True)
class Batch:
    # Id -1 - i stands for row i of `embeddings`.
    token_ids: "array[int]" = field(default_factory=_ints)
    # Four numbers per run: first position, count, first position to write, offset into `blocks`.
    segments: "array[int]" = field(default_factory=_ints)
    blocks: "array[int]" = field(default_factory=_ints)
    # The rows whose logits or hidden states are wanted, ascending.
    output_rows: "array[int]" = field(default_factory=_ints)
    embeddings: torch.Tensor | None = None
    # In place of `token_ids`, where those are still on the device. For the cuda back end only.
    sampled_ids: torch.Tensor | None = None

    def add(
        self,
        token_ids: list[int],
        start: int,
        blocks: Iterable[int],
        num_outputs: int = 1,
        first_unwritten: int = 0,
    ) -> None:
        """Adds a run, with outputs for its last `num_outputs` rows.

        Positions before `first_unwritten` are computed but not stored: their block is shared.
        """
        self.segments.extend((start, len(token_ids), first_unwritten, len(self.blocks)))
        self.token_ids.extend(token_ids)
        self.blocks.extend(blocks)
        self.output_rows.extend(range(len(self.token_ids) - num_outputs, len(self.token_ids)))

    def runs(self) -> Iterator["array[int]"]:
        return (self.segments[i : i + 4] for i in range(0, len(self.segments), 4))
