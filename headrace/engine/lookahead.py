"""Starts the next decode step before this one's tokens have reached the host.

A pass needs only the tokens, which are on the device. Masks and penalties come later, with sampling. If a
stream turns out to have ended, its row is dropped; it wrote only to a block of the stream's own.
"""

import torch

from headrace.engine.scheduler import Chunk, Scheduler
from headrace.engine.sequence import Sequence
from headrace.ops.batch import Batch
from headrace.ops.interface import Forward
from headrace.protocol.blocks import BLOCK_SIZE


class Lookahead:
    def __init__(self, scheduler: Scheduler, forward: Forward) -> None:
        self._scheduler, self._forward = scheduler, forward
        self._rows: dict[tuple[Chunk, int], int] = {}  # by the chunk that is expected, and its block
        self._logits = torch.empty(0, 0)
        self.num_rows_used = 0

    def start(self, sequences: list[Sequence], token_ids: torch.Tensor) -> None:
        """Not if the next step has other work, since it would then read the weights twice."""
        scheduler, self._rows = self._scheduler, {}
        if len(sequences) < len(scheduler.running):
            return
        if scheduler.waiting and len(scheduler.running) < scheduler.max_running:
            return
        batch, rows = Batch(sampled_ids=token_ids), {}
        for row, sequence in enumerate(sequences):
            is_last = sequence.num_generated + 1 >= sequence.max_tokens
            if is_last or sequence.speculative or not scheduler.make_room(sequence, 1):
                return
            position = len(sequence.token_ids)
            batch.add([0], position, sequence.blocks)
            rows[_key(Chunk(sequence, position, position + 1))] = row
        self._logits, self._rows = self._forward(batch), rows

    def take(self, chunks: list[Chunk]) -> tuple[list[Chunk], torch.Tensor]:
        """Those of a step's chunks that are under way, and their logits."""
        rows, self._rows = self._rows, {}
        found = {chunk: rows[key] for chunk in chunks if rows and (key := _key(chunk)) in rows}
        self.num_rows_used += len(found)
        ordered = sorted(found, key=found.__getitem__)
        if ordered and len(ordered) < len(rows):
            return ordered, torch.stack([self._logits[found[chunk]] for chunk in ordered])
        return ordered, self._logits


def _key(chunk: Chunk) -> tuple[Chunk, int]:
    return chunk, chunk.sequence.blocks[chunk.start // BLOCK_SIZE]
