"""How much of a GPU is left for the KV cache, once the largest possible step has had what it needs."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from headrace.ops import probe
from headrace.ops.batch import Batch
from headrace.ops.interface import Forward, Passes
from headrace.ops.table import SlotTable
from headrace.protocol.errors import StartupError

_SPARE = 0.07  # of the replica's share: for fragmentation, an image encoder and a draft model's graphs
_MOST_LOGPROBS = 20
_STEP_BYTES_PER_LOGIT = 3  # two for itself, and an allowance for the rest of the step


def warm_up(forward: Forward, table: SlotTable) -> None:
    """Has Triton compile the sampler for these logits, which would else hold up the first request."""
    _sample_all(forward, table, probe.load(table, [probe.Chunk([0], 0, [0])]))


def worst_step(forward: Forward, table: SlotTable, max_rows: int) -> None:
    """The largest batch, with logprobs for every row."""
    _sample_all(forward, table, _largest_batch(table, max_rows))


def estimate_free_bytes(max_rows: int, vocab_size: int, share: float) -> int:
    """About what `free_bytes` will find, for what must be sized before a step can run."""
    torch.cuda.empty_cache()
    return _left_beside(torch.cuda.memory_reserved() + _STEP_BYTES_PER_LOGIT * max_rows * vocab_size, share)


def free_bytes(
    compile_passes: Callable[[SlotTable], Passes],
    table: SlotTable,
    max_rows: int,
    share: float,
) -> int:
    """`compile_passes` gives each group one block. This replica may use `share` of the GPU."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        # Graphs keep their memory to themselves. Hidden states run beside it, without graphs.
        passes = compile_passes(table)
        passes.hidden_states(_largest_batch(table, max_rows))
        worst_step(passes.logits, table, max_rows)
    except torch.OutOfMemoryError:
        raise StartupError(
            "The GPU has no room for the largest step. Lower --max-num-batched-tokens or --max-model-len, "
            "or raise --tensor-parallel."
        ) from None
    # While the graphs exist: the driver holds memory for them too.
    left = _left_beside(torch.cuda.max_memory_reserved(), share)
    del passes
    gc.collect()
    torch.cuda.empty_cache()
    return left


def _left_beside(peak: int, share: float) -> int:
    free, total = torch.cuda.mem_get_info()
    usable = min(share * total, free + torch.cuda.memory_reserved())
    return int(usable - _SPARE * share * total - peak)


def _sample_all(forward: Forward, table: SlotTable, batch: Batch) -> None:
    logits = forward(batch)
    table.device.sample(logits, table, batch, num_top=min(_MOST_LOGPROBS, logits.shape[1]))
    table.device.synchronize()


def _largest_batch(table: SlotTable, max_rows: int) -> Batch:
    """Every row gives an output, and all blocks are block 0. Memory follows `longest`, not the positions."""
    max_model_len, chunks = table.tokens.shape[1] - 1, list[probe.Chunk]()
    while max_rows and len(chunks) < len(table.tokens):
        max_rows -= (count := min(max_rows, max_model_len))
        chunks.append(probe.Chunk([0] * count, 0, [0] * table.blocks.shape[2], count))
    return replace(probe.load(table, chunks), longest=max_model_len)
