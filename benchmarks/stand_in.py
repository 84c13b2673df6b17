"""A device that computes nothing: each step takes a set time, and gives tokens from a text."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from headrace.engine.config import EngineConfig
from headrace.engine.engine import Engine
from headrace.models.loading import Model
from headrace.ops.batch import Batch, Ints, Masks, result_width
from headrace.ops.interface import Passes
from headrace.ops.table import FULL, Retention, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE

VOCAB_SIZE = 128_256  # Llama 3's
_BUS_BYTES_PER_S = 25e9


class StandIn:
    """Model, back end and device in one. Like a GPU it works through a queue, while the host goes on."""

    name = variant = dtype = "stand-in"
    is_triton, is_queued, slot_bytes = False, True, 0

    def __init__(self, step_s: float, token_ids: list[int], row_s: float = 0, token_bytes: int = 4) -> None:
        """A step takes `step_s`, and `row_s` more for each of its rows."""
        self.backend = self.device = self
        self.block_bytes, self._row_s = {FULL: BLOCK_SIZE * token_bytes}, row_s
        self.busy_s, self.num_steps, self.num_tokens = 0.0, 0, 0
        self._step_s, self._free_at, self._token_ids = step_s, 0.0, np.array(token_ids, np.int32)

    def compile(self, num_blocks: dict[Retention, int], table: SlotTable) -> Passes:
        planes = [torch.empty(num_blocks[FULL], self.block_bytes[FULL], dtype=torch.uint8, device="meta")]
        return Passes(self._forward, self._forward, {FULL: planes})

    def pin(self, host: Tensor) -> None:
        pass

    def copy_blocks(self, planes: list[Tensor], blocks: list[int], *arguments: Any) -> None:
        time.sleep(len(blocks) * self.block_bytes[FULL] / _BUS_BYTES_PER_S)

    def zeros(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32)

    def write(self, target: Tensor, values: Ints) -> None:
        values.copy()  # as into pinned memory

    def scatter(self, target: Tensor, indices: Ints, values: Ints) -> None:
        np.stack([indices, values])

    def sample(
        self, logits: Tensor, table: SlotTable, batch: Batch, masks: Masks | None, num_top: int | None
    ) -> Tensor:
        self._queue(0)  # the step cannot end before the host has asked for this
        results = np.zeros((len(logits), result_width(num_top)), np.int32)
        slots = batch.runs["slot"].repeat(batch.runs["num_outputs"])
        results[:, 0] = self._token_ids[(97 * slots + self.num_steps) % len(self._token_ids)]
        self.num_tokens += len(results)
        return torch.from_numpy(results)

    def read_back(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        ready_at = self._free_at

        def wait() -> list[Any]:
            time.sleep(max(ready_at - time.perf_counter(), 0))
            return [each.numpy() for each in tensors]

        return wait

    def _forward(self, batch: Batch) -> Tensor:
        self._queue(self._step_s + self._row_s * batch.num_rows)
        self.num_steps += 1
        return torch.empty(batch.num_outputs, 0)

    def _queue(self, seconds: float) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        self.busy_s += seconds


def as_model(device: StandIn, max_model_len: int) -> Model:
    return Model(
        device, VOCAB_SIZE, max_model_len, even_position=1e9, weight_bytes=1, read_other_weights=None
    )


def make_engine(folder: Path, config: EngineConfig, device: StandIn) -> Engine:
    """`folder` gives only the fingerprint."""
    assert config.max_model_len
    with patch("headrace.engine.runner.load_model", return_value=as_model(device, config.max_model_len)):
        return Engine(folder, config)
