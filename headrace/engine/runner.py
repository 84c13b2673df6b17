"""A model with its KV cache and slot table. Each call only queues work on the device."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import torch

from headrace.engine.config import EngineConfig
from headrace.engine.drafter import DRAFT_ROWS
from headrace.engine.sampler import SlotContent
from headrace.models.files import fetch_model, fetch_tokenizer, fingerprint, fingerprint_aliases
from headrace.models.loading import Model, load_model
from headrace.ops.batch import Batch, Masks
from headrace.ops.cuda import sizing
from headrace.ops.table import SlotTable
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks

Writes = tuple[list[int], list[int]]  # indices into a tensor of the slot table, and what belongs there


class StepInput(NamedTuple):
    joined: dict[int, SlotContent]
    new_blocks: Writes
    guesses: Writes
    draft_passes: list[Batch]
    batch: Batch | None  # for logits
    pooled: Batch | None  # for hidden states


class Runner:
    def __init__(self, folder: Path, config: EngineConfig, ranks: "Ranks | None" = None) -> None:
        if config.kv_cache_tokens and config.kv_cache_tokens < BLOCK_SIZE:
            raise StartupError(f"--kv-cache-tokens must be at least {BLOCK_SIZE}, the size of a block.")
        model = self.model = load_model(folder, config, ranks)
        self.draft_model = _load_draft_model(config)
        self.backend, self.device, self._ranks = model.network.backend, model.network.backend.device, ranks
        groups = sorted(
            {group for each in (model, self.draft_model) if each for group in each.network.block_bytes}
        )
        self.table = SlotTable(self.device, config.num_slots, model.max_model_len, model.vocab_size, groups)
        self.num_blocks = ranks.least(self._count_blocks(config)) if ranks else self._count_blocks(config)
        if self.num_blocks < 1:
            raise StartupError("The weights leave no memory for the KV cache. Raise --tensor-parallel.")
        sizes = dict.fromkeys(groups, self.num_blocks)
        self.logits, self.hidden_states, self.drafts = model.network.compile(sizes, self.table)
        if self.draft_model:  # it has a cache of its own, under the same block numbers
            self._draft_logits = self.draft_model.network.compile(sizes, self.table).logits
            self.drafts = self._run_draft_model
        if config.device == "cuda":
            for forward in filter(None, (self.logits, self.drafts)):
                sizing.warm_up(forward, self.table)
        tokenizer = fetch_tokenizer(config.tokenizer) if config.tokenizer else None
        self.info = ModelInfo(
            fingerprint=fingerprint(folder, config.quantize, tokenizer),
            vocab_size=model.vocab_size,
            # A sequence that fits the context can then always run, if need be alone.
            max_model_len=min(model.max_model_len, self.num_blocks * BLOCK_SIZE),
            aliases=fingerprint_aliases(folder, config.quantize, tokenizer),
        )

    def launch(self, step: StepInput) -> None:
        """Brings the slot table up to date, and runs the model."""
        self._tell_ranks("launch", step)
        device, table = self.device, self.table
        for slot, content in step.joined.items():
            for name, values in content.items():
                device.write(getattr(table, name)[slot], values)
        for target, (indices, numbers) in ((table.blocks, step.new_blocks), (table.drafts, step.guesses)):
            if indices:
                device.scatter(target, np.array(indices, np.int32), np.array(numbers, np.int32))
        for batch in step.draft_passes:
            assert self.drafts
            device.sample(self.drafts(batch), table, batch, drafting=True)
        self._hidden = [self.hidden_states(step.pooled).float()] if step.pooled else []
        self._batch, self._logits = step.batch, self.logits(step.batch) if step.batch else None

    def sample(self, masks: Masks | None, num_top: int | None) -> Callable[[], list[np.ndarray]]:
        """Ends the step. What it returns waits for the results, and for hidden states if there are any."""
        self._tell_ranks("sample", masks, num_top)
        if self._batch and self._logits is not None and len(self._logits):
            results = self.device.sample(self._logits, self.table, self._batch, masks, num_top)
        else:
            results = torch.empty(0, 1, dtype=torch.int32)
        self._logits = None
        return self.device.read_back(results, *self._hidden)

    def follow(self) -> NoReturn:
        """The life of every rank but the first."""
        assert self._ranks
        while True:
            method, arguments = self._ranks.broadcast()
            getattr(self, method)(*arguments)

    def _tell_ranks(self, method: str, *arguments: object) -> None:
        if self._ranks and self._ranks.rank == 0:
            self._ranks.broadcast((method, arguments))

    def _run_draft_model(self, batch: Batch) -> torch.Tensor:
        assert self.draft_model
        if self.table.states.is_cuda:
            logits = self._draft_logits(batch)
        else:  # on a CPU, each model has a queue of its own
            self.device.synchronize()
            logits = self._draft_logits(batch)
            self.draft_model.network.backend.device.synchronize()
        return logits[:, : self.model.vocab_size]  # models can pad one vocabulary differently

    def _count_blocks(self, config: EngineConfig) -> int:
        if config.kv_cache_tokens:
            return config.kv_cache_tokens // BLOCK_SIZE
        share = min(config.num_gpus, config.gpu_memory_utilization) if config.device == "cuda" else 1
        if config.device == "cuda" and self.backend.is_triton:
            compile_pass = self.model.network.compile
            room = sizing.free_bytes(compile_pass, self.table, config.max_num_batched_tokens, share)
        else:
            room = int(self.backend.default_cache_bytes() * share)
        block_bytes = sum(
            sum(each.network.block_bytes.values()) for each in (self.model, self.draft_model) if each
        )
        return min(room // block_bytes, 4 * config.max_num_seqs * self.table.blocks.shape[2])


def _load_draft_model(config: EngineConfig) -> Model | None:
    if not config.draft_model:
        return None
    if config.mtp:
        raise StartupError("Pass either --draft-model or --mtp.")
    folder = fetch_model(config.draft_model, code=config.trust_remote_code)
    return load_model(folder, replace(config, max_model_len=None, max_num_batched_tokens=DRAFT_ROWS))
