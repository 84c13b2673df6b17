"""Decode steps as CUDA graphs, one for each of a few batch sizes. Off a GPU, the same pass runs eagerly."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.cuda.layout import Layout, flatten, staged
from headrace.protocol.blocks import BLOCK_SIZE

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Graphs:
    def __init__(
        self, run: Callable[[Layout], Tensor], device: torch.device, max_rows: int, max_model_len: int
    ) -> None:
        most = next((size for size in _SIZES if size >= max_rows), _SIZES[-1])
        self._most_blocks = 4 * -(-most * (max_model_len // BLOCK_SIZE + 2) // 4)
        room = len(flatten(Batch(), 1, most).numbers) + self._most_blocks
        self._numbers = torch.zeros(room, dtype=torch.int32, device=device)  # what every graph reads
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays: dict[int, Callable[[], Tensor]] = {}
        for size in _SIZES[_SIZES.index(most) :: -1]:  # so that the smaller reuse the memory of the larger
            layout = self._load(Batch(), size)
            blocks = self._numbers[int(layout.blocks.storage_offset()) :]
            self._replays[size] = self._capture(
                partial(run, layout._replace(blocks=blocks, longest=max_model_len))
            )

    def takes(self, batch: Batch) -> bool:
        num_rows = len(batch.token_ids)
        is_decode = num_rows == len(batch.output_rows) == len(batch.segments) // 4
        return (
            is_decode
            and batch.embeddings is None
            and num_rows <= max(self._replays)
            and len(batch.blocks) <= self._most_blocks
        )

    def run(self, batch: Batch) -> Tensor:
        """The result is valid until the next run."""
        num_rows = len(batch.token_ids)
        size = min(size for size in self._replays if size >= num_rows)
        layout = self._load(batch, size)
        if batch.sampled_ids is not None:
            layout.token_ids[:num_rows] = batch.sampled_ids
        return self._replays[size]()[:num_rows]

    def _load(self, batch: Batch, size: int) -> Layout:
        flat = flatten(batch, 1, size)
        self._numbers[: len(flat.numbers)].copy_(
            staged(flat.numbers, self._numbers.device), non_blocking=True
        )
        return flat.layout(self._numbers)

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self._pool is None:
            return run
        run()  # compiles the kernels, which a capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            out = run()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay
