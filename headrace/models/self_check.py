"""Compares a few steps of the Triton kernels with the reference, so that no GPU serves wrong text unseen."""

import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from headrace.models.decoder import Decoder
from headrace.models.lora.packing import pack_adapter
from headrace.models.lora.peft import Update
from headrace.models.lora.sites import Part
from headrace.ops import probe
from headrace.ops.batch import Batch, Ints
from headrace.ops.interface import Device, Ops
from headrace.ops.quantized import dense
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.table import STATE, SlotTable

if TYPE_CHECKING:
    from headrace.ops.cuda.backend import CudaBackend

logger = logging.getLogger(__name__)


class Piece(NamedTuple):
    """A sequence's positions in one step."""

    start: int
    end: int
    first_draft: int | None = None
    is_cache_hit: bool = False  # it starts from blocks and a snapshot, as a new stream does


# Each step has a piece of three sequences. The first passes attention's first split, at 256: by drafts, of
# which some are rejected, and decoding in the one schedule, and within a prefill in the other.
_PIECES = (
    (Piece(0, 252), Piece(0, 3), Piece(0, 1)),
    (Piece(252, 259, first_draft=253), Piece(3, 23), Piece(1, 2)),
    (Piece(256, 257), Piece(16, 18, is_cache_hit=True), Piece(2, 3)),
)
_WHOLE = ((Piece(0, 259), Piece(0, 23), Piece(0, 3)),)
_BLOCKS = (range(18, 1, -1), (0, 19), (1,))
_IMAGE_ROW = (1, 1)  # the sequence and the position that get an embedding and M-RoPE positions
_ADAPTED = 1  # the sequence that has an adapter, where the model takes them
_NUM_DRAWS = 6
_TOLERANCES = {"float32": 0.005, "float16": 0.02, "bfloat16": 0.08}  # of a row's error, over its length
# With 8-bit activations: of a step's median row, and of its worst. Exact FP8 gives SmolLM2-135M 10% and 43%.
_ROUNDED_TOLERANCES = 0.25, 1.0

Steps = tuple[tuple[Piece, ...], ...]
Row = tuple[int, int]  # a sequence and a position


def as_reference(decoder: Decoder) -> Decoder:
    """On the same weights."""
    fast = decoder.backend
    assert isinstance(fast, ReferenceBackend)
    return replace(decoder, backend=ReferenceBackend(str(fast.device.torch), fast.dtype, fast.fp8_cache))


def passes(decoder: Decoder, max_model_len: int) -> bool:
    """With no rounding of inputs, which would hide a small fault."""
    if fault := _try(decoder, max_model_len, rounds_inputs=False):
        logger.error(
            "THE CUDA KERNELS ARE WRONG ON THIS GPU: %s. Using the far slower reference back end.", fault
        )
    return not fault


def settle_rounding(decoder: Decoder, max_model_len: int, least: Callable[[int], int] = int) -> None:
    """Checks the 8-bit products, and turns them off if they fail. `least` is over the ranks."""
    backend = cast("CudaBackend", decoder.backend)
    if backend.rounds_inputs and (fault := _try(decoder, max_model_len, rounds_inputs=True)):
        logger.warning("With 8-bit activations, the kernels fail: %s. Using slower 16-bit ones.", fault)
        backend.rounds_inputs = False
    backend.rounds_inputs = bool(least(int(backend.rounds_inputs)))


def _try(decoder: Decoder, max_model_len: int, rounds_inputs: bool) -> str:
    try:
        return _find_fault(decoder, max_model_len, rounds_inputs)
    except Exception as error:  # a compiler or a driver can fail in any way
        logger.exception("The Triton kernels failed.")
        return f"they raised {type(error).__name__}"


def _find_fault(decoder: Decoder, max_model_len: int, rounds_inputs: bool) -> str:
    from headrace.ops.cuda.ties import Ties

    max_rows = sum(min(piece.end, max_model_len) for piece in _WHOLE[0])
    backend = cast("CudaBackend", decoder.backend).with_max_rows(max_rows)
    backend.rounds_inputs = rounds_inputs
    fast = replace(decoder.sample(), backend=backend)  # in a whole model, rounding would hide a small fault
    reference, ties = as_reference(fast), Ties(max_rows)
    steps = zip(
        _run(fast, ties.recording, _PIECES, max_model_len),
        _run(reference, ties.following, _PIECES, max_model_len),
        strict=True,
    )
    rows, logits = list[Row](), list[Tensor]()
    for (own_rows, actual), (_, expected) in steps:
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        typical, worst = _ROUNDED_TOLERANCES if rounds_inputs else (_TOLERANCES[backend.dtype],) * 2
        if not (errors.median() <= typical and errors.max() <= worst):
            return f"their logits are off by {float(errors.max()):.1%}"
        rows += own_rows
        logits.append(actual)
    actual = torch.cat(logits)
    if backend.repeatable and _has_true_bits(actual):
        ((whole_rows, whole),) = _run(fast, lambda ops: ops, _WHOLE, max_model_len)
        if not actual.equal(whole[[whole_rows.index(row) for row in rows]]):
            return "their logits depend on the batch"
    last = actual[-_NUM_DRAWS:].to(backend.torch_dtype)
    differing = _draw(backend.device, last) != _draw(reference.backend.device, last)
    return "they draw other tokens" if differing.sum() > 1 else ""  # rounding may decide one


def _has_true_bits(logits: Tensor) -> bool:
    """The interpreter multiplies with numpy, whose rounding says nothing of the kernels."""
    return logits.is_cuda


def _run(
    decoder: Decoder, wrap: Callable[[Any], Ops], steps: Steps, max_model_len: int
) -> Iterator[tuple[list[Row], Tensor]]:
    """Each step's rows and their logits."""
    backend, vocab_size = decoder.backend, len(decoder.embedding.weight)
    lengths = [min(piece.end, max_model_len) for piece in _WHOLE[0]]
    prompts = [random.Random(seed).choices(range(vocab_size), k=size) for seed, size in enumerate(lengths)]
    adapter, groups = _random_adapter(decoder), list(decoder.block_bytes)
    table = SlotTable(backend.device, len(prompts), max(lengths), 1, groups, (1, len(adapter)))
    backend.device.write(table.adapters[0], adapter)
    num_blocks = sum(map(len, _BLOCKS))
    caches = {part: backend.allocate_cache(part, num_blocks, table) for part in decoder.cached_parts}
    forward = backend.compile(lambda ops: decoder.forward(wrap(ops), caches), table, is_hot=True)
    for pieces in steps:
        rows = [(i, at) for i, own in enumerate(pieces) for at in range(own.start, min(own.end, lengths[i]))]
        if rows:
            batch = _load(table, prompts, pieces)
            if _IMAGE_ROW in rows:
                batch = _add_image(batch, rows.index(_IMAGE_ROW), decoder)
            yield rows, forward(batch).float().clone()


def _load(table: SlotTable, prompts: list[list[int]], pieces: tuple[Piece, ...]) -> Batch:
    """Each sequence keeps its slot, and has a snapshot at the end of each block."""
    chunks, drafts = [], []
    for prompt, blocks, (start, end, first_draft, is_cache_hit) in zip(prompts, _BLOCKS, pieces, strict=True):
        known = prompt[start : first_draft or end]
        drafts.append(prompt[first_draft or end : end])
        chunks.append(probe.Chunk(known, min(start, len(prompt)), blocks, len(known), start * is_cache_hit))
    chunks[_ADAPTED] = chunks[_ADAPTED]._replace(adapter=1)
    batch = probe.load(table, chunks)
    for slot, (chunk, own_drafts) in enumerate(zip(chunks, drafts, strict=True)):
        table.device.write(table.drafts[slot], np.array(own_drafts, np.int32))
        for tables in table.blocks:
            table.device.write(tables[slot], np.array(chunk.blocks[: tables.shape[1]], np.int32))
        batch.runs["count"][slot] += len(own_drafts)
    batch.runs["num_outputs"] = batch.runs["count"]
    return replace(batch, runs=batch.runs[batch.runs["count"] > 0], longest=max(map(len, prompts)))


def _random_adapter(decoder: Decoder) -> Ints:
    """For the first layer and the last, and for what lies outside the layers."""
    if not decoder.sites:
        return np.zeros(1, np.int32)
    generator, modules = (
        torch.Generator().manual_seed(0),
        [each.part.module for each in decoder.sites.segments],
    )
    layers = [name.split(".")[1] for name in modules if name.startswith("layers.")]

    def draw(part: Part) -> Update | None:
        if part.module.startswith("layers.") and part.module.split(".")[1] not in (layers[0], layers[-1]):
            return None
        (outputs, inputs), count = part.shape, part.num_experts or 1
        a, b = (torch.randn(count, *shape, generator=generator) for shape in ((1, inputs), (outputs, 1)))
        return Update(a / inputs**0.5, 0.2 * b)

    return pack_adapter(draw, decoder.sites, decoder.backend.adapter_dtype)


def _add_image(batch: Batch, row: int, decoder: Decoder) -> Batch:
    parts = dense(decoder.embedding.weight[: 1 + decoder.num_deep_features]).float() * decoder.embedding_scale
    rows, positions = np.array([row], np.int32), np.array([[0, 1, 0]], np.int32)
    return replace(
        batch, embedded_rows=rows, embeddings=parts.reshape(1, -1), mrope_rows=rows, mrope_positions=positions
    )


def _draw(device: Device, logits: Tensor) -> Tensor:
    """A token for each row: greedy or not, with top-k or not."""
    table = SlotTable(device, len(logits), 2, logits.shape[1])
    batch = probe.load(table, [probe.Chunk([0], 0, [0])] * len(logits))
    states, slots = np.zeros(len(logits), STATE), np.arange(len(logits))
    states["length"], states["repetition_penalty"], states["top_p"] = 1, 1, 0.9
    states["seed"], states["temperature"], states["top_k"] = slots, slots % 3, 50 * (slots % 2)
    device.write(table.states.view(-1), states.view(np.int32))
    return device.sample(logits, table, batch)[:, 0]
