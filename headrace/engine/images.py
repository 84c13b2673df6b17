"""What images change in a prompt's rows: their input embeddings, and for some models their positions."""

from dataclasses import replace

import numpy as np
import torch

from headrace.engine.sequence import EmbeddedImage, Sequence
from headrace.engine.slots import Slots
from headrace.models.images.interface import ImageModel
from headrace.ops.batch import Batch, Ints
from headrace.protocol.spec import PromptImage


def attach(sequence: Sequence, model: ImageModel, embeddings: list[torch.Tensor]) -> None:
    """Before the engine has the sequence. `embeddings` are those of each of its images."""
    for image, rows in zip(sequence.images, embeddings, strict=True):
        is_embedded = np.array(sequence.token_ids[image.start : image.end]) == model.token_id
        positions = image.start + np.flatnonzero(is_embedded)
        assert len(positions) == len(rows)
        sequence.embedded.append(EmbeddedImage(positions, rows))
    if model.has_mrope:
        mrope_positions = sequence.mrope_positions = _mrope_positions(sequence.images)
        sequence.rotary_shift = int(mrope_positions.max()) + 1 - len(mrope_positions)


def _mrope_positions(images: list[PromptImage]) -> Ints:
    """Time, height and width of each position up to the last image's end.

    Text advances all three. An image's tokens have one time, and later text goes on from their highest.
    """
    mrope_positions, end, next_position = np.empty((images[-1].end, 3), np.int32), 0, 0
    for image in images:
        first_position = next_position + image.start - end
        mrope_positions[end : image.start] = np.arange(next_position, first_position)[:, None]
        mrope_positions[image.start : image.end] = (
            first_position + np.indices((1, image.rows, image.columns)).reshape(3, -1).T
        )
        end, next_position = image.end, first_position + max(image.rows, image.columns)
    return mrope_positions


def with_images(batch: Batch, slots: Slots, ends: np.ndarray) -> Batch:
    """`ends` has, for each slot, the position after its last row."""
    owners, counts = batch.runs["slot"], batch.runs["count"]
    starts, first_rows = ends[owners] - counts, counts.cumsum() - counts
    embedded_rows, embeddings, mrope_rows, mrope_positions = [], [], [], []
    for run in np.flatnonzero(starts < slots.num_first_tokens[owners]):  # decoding runs cost nothing
        sequence = slots.sequences[owners[run]]
        start, end = starts[run], starts[run] + counts[run]
        for image in sequence.embedded:
            first, last = image.positions.searchsorted([start, end])
            if first < last:
                embedded_rows.append(image.positions[first:last] - start + first_rows[run])
                embeddings.append(image.embeddings[first:last])
        if sequence.mrope_positions is not None and start < len(sequence.mrope_positions):
            mrope_positions.append(sequence.mrope_positions[start:end])
            mrope_rows.append(first_rows[run] + np.arange(len(mrope_positions[-1])))
    if embeddings:
        rows = np.concatenate(embedded_rows, dtype=np.int32)
        batch = replace(batch, embedded_rows=rows, embeddings=torch.cat(embeddings).float())
    if mrope_positions:
        rows = np.concatenate(mrope_rows, dtype=np.int32)
        batch = replace(batch, mrope_rows=rows, mrope_positions=np.concatenate(mrope_positions))
    return batch
