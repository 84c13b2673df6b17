"""From a step's chunks to the batch that a forward pass takes."""

from bisect import bisect_left

import torch

from headrace.engine.scheduler import Chunk
from headrace.ops.batch import Batch


def is_plain(chunk: Chunk) -> bool:
    """Whether all that it needs from the pass is logits to sample one token from."""
    sequence = chunk.sequence
    return (
        bool(sequence.max_tokens)
        and not sequence.drafts
        and (not sequence.readout or sequence.readout.is_done)
    )


def wants_hidden_states(chunk: Chunk) -> bool:
    return chunk.sequence.readout is not None and chunk.sequence.readout.hidden


def pack(chunks: list[Chunk]) -> tuple[Batch, list[int]]:
    """Also each chunk's number of output rows, which are its last."""
    batch, counts = Batch(), []
    embeddings: list[torch.Tensor] = []
    for sequence, start, end in chunks:
        ids = sequence.token_ids[start:end] + sequence.drafts
        first, last = bisect_left(sequence.embedded, start), bisect_left(sequence.embedded, end)
        if sequence.embeddings is not None and first < last:
            for row, position in enumerate(sequence.embedded[first:last], sum(map(len, embeddings))):
                ids[position - start] = -1 - row
            embeddings.append(sequence.embeddings[first:last])
        count = (end == len(sequence.token_ids)) + len(sequence.drafts)
        if sequence.readout and not sequence.readout.is_done:
            count = max(count, end - max(start, sequence.readout.start))
        batch.add(ids, start, sequence.blocks, count, sequence.num_shared)
        counts.append(count)
    if embeddings:
        batch.embeddings = torch.cat(embeddings)
    return batch, counts
