"""How much of a GPU is left for the KV cache, once the largest possible step has had what it needs."""

import gc
from collections.abc import Callable

import torch

from headrace.ops.batch import Batch
from headrace.ops.interface import Device, Forward
from headrace.ops.sampling import Draw
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.errors import StartupError

_SPARE = 0.07  # of the replica's share: for fragmentation, an image encoder, and the driver's own needs


def worst_step(forward: Forward, device: Device, max_rows: int, max_seqs: int, max_model_len: int) -> None:
    """Every row is at the end of the longest context and wants its logits. All blocks are block 0."""
    batch = Batch()
    while count := min(max_rows - len(batch.token_ids), max_model_len):
        batch.add([0] * count, max_model_len - count, [0] * -(-max_model_len // BLOCK_SIZE), count)
    logits = forward(batch).nan_to_num_()
    device.sample(logits[:max_seqs], [Draw(1, 1.0, 0.9)] * min(max_seqs, max_rows))


def free_bytes(warm_up: Callable[[], None], share: float) -> int:
    """`share` is the part of the GPU that this replica may use."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        warm_up()
    except torch.OutOfMemoryError:
        raise StartupError(
            "The GPU has no room for the largest step. Lower --max-num-batched-tokens or --max-model-len, "
            "or raise --tensor-parallel."
        ) from None
    peak = torch.cuda.max_memory_reserved()
    gc.collect()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(min(share * total, free + torch.cuda.memory_reserved()) - _SPARE * share * total - peak)
