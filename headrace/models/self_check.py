"""Compares a few steps of the Triton kernels with the reference, so that no GPU serves wrong text unseen."""

import logging
import random
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from headrace.models.decoder import Decoder
from headrace.ops import probe
from headrace.ops.interface import Device
from headrace.ops.reference.backend import ReferenceBackend
from headrace.ops.table import STATE, SlotTable

if TYPE_CHECKING:
    from headrace.ops.cuda.backend import CudaBackend

logger = logging.getLogger(__name__)

# The rows of three sequences in each step. The first passes attention's first split, at 256: by drafts and
# decoding in the one schedule, and within a prefill in the other.
_PIECES = ((252, 3, 1), (6, 20, 1), (1, 1, 1))
_WHOLE = ((259, 24, 3),)
_BLOCKS = (range(18, 1, -1), (0, 19), (1,))
_NUM_DRAWS = 6
_TOLERANCES = {"float32": 0.005, "float16": 0.02, "bfloat16": 0.08}  # of a row's error, over its length


def as_reference(decoder: Decoder) -> Decoder:
    """On the same weights."""
    fast = decoder.backend
    assert isinstance(fast, ReferenceBackend)
    return replace(decoder, backend=ReferenceBackend(str(fast.device.torch), fast.dtype))


def passes(decoder: Decoder, max_model_len: int) -> bool:
    try:
        fault = _find_fault(decoder, max_model_len)
    except Exception as error:  # a compiler or a driver can fail in any way
        logger.exception("The Triton kernels failed.")
        fault = f"they raised {type(error).__name__}"
    if fault:
        logger.error(
            "THE CUDA KERNELS ARE WRONG ON THIS GPU: %s. Using the far slower reference back end.", fault
        )
    return not fault


def _find_fault(decoder: Decoder, max_model_len: int) -> str:
    backend = copy(cast("CudaBackend", decoder.backend))
    backend.max_rows = sum(min(count, max_model_len) for count in _WHOLE[0])
    # The first layer, and the last of each kind. In a whole model, rounding would hide a small fault.
    kinds = {layer.heads.window: layer for layer in decoder.layers[1:]}
    fast = replace(decoder, backend=backend, layers=[decoder.layers[0], *kinds.values()])
    reference = as_reference(fast)
    actual, expected = (_run(each, _PIECES, max_model_len) for each in (fast, reference))
    error = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
    if not error <= _TOLERANCES[backend.dtype]:
        return f"their logits are off by {error:.1%}"
    if backend.repeatable and _has_true_bits(actual) and not actual.equal(_run(fast, _WHOLE, max_model_len)):
        return "their logits depend on the batch"
    logits = actual[-_NUM_DRAWS:].to(backend.torch_dtype)
    differing = _draw(backend.device, logits) != _draw(reference.backend.device, logits)
    return "they draw other tokens" if differing.sum() > 1 else ""  # rounding may decide one


def _has_true_bits(logits: Tensor) -> bool:
    """The interpreter multiplies with numpy, whose rounding says nothing of the kernels."""
    return logits.is_cuda


def _run(decoder: Decoder, steps: tuple[tuple[int, ...], ...], max_model_len: int) -> Tensor:
    """The logits of every position, one sequence after the other."""
    vocab_size, lengths = len(decoder.embedding.weight), [min(each, max_model_len) for each in _WHOLE[0]]
    prompts = [random.Random(length).choices(range(vocab_size), k=length) for length in lengths]
    table = SlotTable(decoder.backend.device, len(prompts), max(lengths), 1)
    forward, _ = decoder.compile(sum(map(len, _BLOCKS)), table)
    starts, logits = [0] * len(prompts), [list[Tensor]() for _ in prompts]
    for counts in steps:
        chunks = {}
        for number, start in enumerate(starts):
            if token_ids := prompts[number][start : start + counts[number]]:
                chunks[number] = probe.Chunk(token_ids, start, _BLOCKS[number], len(token_ids))
                starts[number] += len(token_ids)
        if chunks:
            rows = probe.run(forward, table, list(chunks.values()))
            pieces = rows.split([chunk.num_outputs for chunk in chunks.values()])
            for number, piece in zip(chunks, pieces, strict=True):
                logits[number].append(piece)
    return torch.cat([piece for pieces in logits for piece in pieces])


def _draw(device: Device, logits: Tensor) -> Tensor:
    """A token for each row: greedy or not, with top-k or not."""
    table = SlotTable(device, len(logits), 2, logits.shape[1])
    batch = probe.load(table, [probe.Chunk([0], 0, [0])] * len(logits))
    states, slots = np.zeros(len(logits), STATE), np.arange(len(logits))
    states["length"], states["repetition_penalty"], states["top_p"] = 1, 1, 0.9
    states["seed"], states["temperature"], states["top_k"] = slots, slots % 3, 50 * (slots % 2)
    device.write(table.states.view(-1), states.view(np.int32))
    return device.sample(logits, table, batch)[:, 0]
