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
    if model.has_places:
        places = sequence.places = _places(sequence.images)
        sequence.rotary_shift = int(places.max()) + 1 - len(places)


def _places(images: list[PromptImage]) -> Ints:
    """Time, height and width of each position up to the last image's end.

    Text advances all three. An image's tokens have one time, and later text goes on from their highest.
    """
    places, end, next_place = np.empty((images[-1].end, 3), np.int32), 0, 0
    for image in images:
        first_place = next_place + image.start - end
        places[end : image.start] = np.arange(next_place, first_place)[:, None]
        places[image.start : image.end] = (
            first_place + np.indices((1, image.rows, image.columns)).reshape(3, -1).T
        )
        end, next_place = image.end, first_place + max(image.rows, image.columns)
    return places


def with_images(batch: Batch, slots: Slots, ends: np.ndarray) -> Batch:
    """`ends` has, for each slot, the position after its last row."""
    owners, counts = batch.runs["slot"], batch.runs["count"]
    starts, first_rows = ends[owners] - counts, counts.cumsum() - counts
    embedded_rows, embeddings, placed_rows, places = [], [], [], []
    for run in np.flatnonzero(starts < slots.num_first_tokens[owners]):  # decoding runs cost nothing
        sequence = slots.sequences[owners[run]]
        start, end = starts[run], starts[run] + counts[run]
        for image in sequence.embedded:
            first, last = image.positions.searchsorted([start, end])
            if first < last:
                embedded_rows.append(image.positions[first:last] - start + first_rows[run])
                embeddings.append(image.embeddings[first:last])
        if sequence.places is not None and start < len(sequence.places):
            places.append(sequence.places[start:end])
            placed_rows.append(first_rows[run] + np.arange(len(places[-1])))
    if embeddings:
        rows = np.concatenate(embedded_rows, dtype=np.int32)
        batch = replace(batch, embedded_rows=rows, embeddings=torch.cat(embeddings).float())
    if places:
        rows = np.concatenate(placed_rows, dtype=np.int32)
        batch = replace(batch, placed_rows=rows, places=np.concatenate(places))
    return batch
