"""A model with its KV cache and slot table. Each call only queues work on the device."""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import torch

from headrace.engine.adapters import Adapters, table_shape
from headrace.engine.config import EngineConfig
from headrace.engine.drafter import DRAFT_ROWS
from headrace.engine.residence import InPlace, Residence, SideBySide
from headrace.engine.sampler import SlotContent
from headrace.engine.sizing import CacheShape
from headrace.engine.tiers.copier import Copier
from headrace.engine.weights import Weights
from headrace.models.decoder import Decoder
from headrace.models.files import fetch_model, fetch_tokenizer, fingerprint, fingerprint_aliases
from headrace.models.loading import Model, check_draft_model, load_model, with_rounding
from headrace.ops.batch import Batch, Masks
from headrace.ops.cuda import sizing
from headrace.ops.interface import Forward, Passes
from headrace.ops.table import RECURRENT, Retention, SlotTable
from headrace.protocol.blocks import BLOCK_SIZE
from headrace.protocol.cluster import ModelInfo
from headrace.protocol.errors import StartupError

if TYPE_CHECKING:
    from headrace.engine.ranks import Ranks

logger = logging.getLogger(__name__)

Writes = tuple[list[int], list[int]]  # indices into a tensor of the slot table, and what belongs there


class StepInput(NamedTuple):
    admitted: dict[int, SlotContent]
    new_blocks: Writes  # into the block tables
    guesses: Writes  # draft tokens that the host proposes
    draft_passes: list[Batch]
    batch: Batch | None  # for logits
    pooled: Batch | None  # for hidden states


class Runner:
    # The active version's passes, while it is awake.
    logits: Forward
    hidden_states: Forward
    drafts: Forward | None

    def __init__(self, folder: Path, config: EngineConfig, ranks: "Ranks | None" = None) -> None:
        if config.kv_cache_tokens and config.kv_cache_tokens < BLOCK_SIZE:
            raise StartupError(f"--kv-cache-tokens must be at least {BLOCK_SIZE}, the size of a block.")
        config = with_rounding(folder, config)
        self.quantize = config.quantize
        model = self.model = load_model(folder, config, ranks)
        self.draft_model = _load_draft_model(config)
        self.backend, self.device, self._ranks = model.network.backend, model.network.backend.device, ranks
        shape = self.cache_shape = _cache_shape(config, model, self.draft_model)
        self.num_slots, self.num_blocks = config.num_slots, dict[Retention, int]()
        if RECURRENT in shape.block_bytes:
            counts = shape.count_states(self._estimate_room(config))
            self.num_slots, self.num_blocks[RECURRENT] = map(self._min_over_ranks, counts)
            if self.num_slots < config.num_slots:
                logger.warning(
                    "Memory holds the recurrent states of only %d streams at once.", self.num_slots
                )
        self._make_table(config)
        room = shape.given_bytes if config.kv_cache_tokens else self._room_for_attention(config)
        for group, count in shape.count_blocks(room, self.num_slots).items():
            self.num_blocks[group] = self._min_over_ranks(count)
        if not (max_model_len := shape.longest_sequence(self.num_blocks)):
            raise StartupError(
                "The weights leave no memory for the KV cache. "
                "Lower --max-num-batched-tokens or raise --tensor-parallel."
            )
        self.copier = Copier(self.device, ranks)
        self.weights = Weights(
            config.weights_key, self._allocate(), self._use, self._min_over_ranks, self._tell_ranks
        )
        self.copier.allocate(round(config.kv_offloading_size * 2**30))
        if config.device == "cuda":
            for forward in filter(None, (self.logits, self.drafts)):
                sizing.warm_up(forward, self.table)
        tokenizer = fetch_tokenizer(config.tokenizer) if config.tokenizer else None
        self.info = ModelInfo(
            fingerprint=config.fingerprint or fingerprint(folder, config.rounding, tokenizer),
            vocab_size=model.vocab_size,
            max_model_len=max_model_len,
            aliases=() if config.fingerprint else fingerprint_aliases(folder, config.rounding, tokenizer),
            short_context=model.short_context,
        )

    def launch(self, step: StepInput) -> None:
        """Brings the slot table up to date, and runs the model."""
        self._tell_ranks("launch", step)
        device, table = self.device, self.table
        for slot, content in step.admitted.items():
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
        """Queues the sampling. Returns a function that waits for the results and any hidden states."""
        self._tell_ranks("sample", masks, num_top)
        if self._batch and self._logits is not None and len(self._logits):
            results = self.device.sample(self._logits, self.table, self._batch, masks, num_top)
        else:
            results = torch.empty(0, 1, dtype=torch.int32)
        self._logits = None
        return self.device.read_back(results, *self._hidden)

    def follow(self) -> NoReturn:
        """The main loop of every rank but the first: it repeats the calls that rank 0 broadcasts."""
        assert self._ranks
        threading.Thread(target=self.copier.follow, name="copier", daemon=True).start()
        while True:
            method, arguments = self._ranks.broadcast()
            attrgetter(method)(self)(*arguments)

    def _tell_ranks(self, method: str, *arguments: object) -> None:
        if self._ranks and self._ranks.rank == 0:
            self._ranks.broadcast((method, arguments))

    def _make_table(self, config: EngineConfig) -> None:
        model, groups = self.model, list(self.cache_shape.block_bytes)
        sizes = self.num_slots, model.max_model_len, model.vocab_size
        self.adapters: Adapters | None = None
        if not (isinstance(model.network, Decoder) and model.network.sites):
            self.table = SlotTable(self.device, *sizes, groups)
            return
        count, words = table_shape(model.network, config)
        try:
            self.table = SlotTable(self.device, *sizes, groups, (self._min_over_ranks(count), words))
        except (torch.OutOfMemoryError, OSError):
            raise StartupError("The adapters do not fit. Lower --max-loras or --max-lora-rank.") from None
        self.adapters = Adapters(model.network, self.table, self._min_over_ranks, self._tell_ranks)

    def _allocate(self) -> Residence:
        """Allocates the KV cache, and compiles the forward passes over it."""
        network = self.model.network
        if not (isinstance(network, Decoder) and self.backend.name == "cpu"):
            self._use(self._compile())
            return InPlace(self.model, self.draft_model, self.table, self._compile)
        caches = network.allocate_caches(self.num_blocks, self.table)
        self._compile_draft_model()
        self._use(passes := network.compile_over(caches, self.table))
        return SideBySide(self.model, self.draft_model, caches, self.table, passes)

    def _compile(self) -> Passes:
        self._compile_draft_model()
        return self.model.network.compile(self.num_blocks, self.table)

    def _compile_draft_model(self) -> None:
        """The draft model has a cache of its own, under the same block numbers."""
        if self.draft_model:
            self._draft_logits = self.draft_model.network.compile(self.num_blocks, self.table).logits

    def _use(self, passes: Passes | None) -> None:
        """Switches to these forward passes. None drops them, which frees their caches."""
        self.logits, self.hidden_states, planes, drafts = passes or Passes(_asleep, _asleep, {})
        # A draft model reads every sequence from its start, so its cache need not be moved.
        self.copier.use([planes.get(group, []) for group in self.table.groups] if passes else None)
        self.drafts = self._run_draft_model if self.draft_model else drafts
        if not passes and self.backend.name != "cpu":
            self._draft_logits, self._hidden = _asleep, []

    def _run_draft_model(self, batch: Batch) -> torch.Tensor:
        assert self.draft_model
        if self.table.states.is_cuda:
            logits = self._draft_logits(batch)
        else:  # on a CPU, each model has a queue of its own
            self.device.synchronize()
            logits = self._draft_logits(batch)
            self.draft_model.network.backend.device.synchronize()
        return logits[:, : self.model.vocab_size]  # models can pad one vocabulary differently

    def _min_over_ranks(self, count: int) -> int:
        return self._ranks.least(count) if self._ranks else count

    def _estimate_room(self, config: EngineConfig) -> int:
        share = _memory_share(config)
        if self._measures_room(config):
            return sizing.estimate_free_bytes(config.max_num_batched_tokens, self.model.vocab_size, share)
        return int(self.backend.default_cache_bytes() * share)

    def _measures_room(self, config: EngineConfig) -> bool:
        return config.device == "cuda" and self.backend.is_triton

    def _room_for_attention(self, config: EngineConfig) -> int:
        """The bytes that running states and snapshots leave."""
        shape = self.cache_shape
        if self._measures_room(config):  # with the running states in place
            compile_passes = partial(self.model.network.compile, dict.fromkeys(shape.block_bytes, 1))
            rows, share = config.max_num_batched_tokens, _memory_share(config)
            room = sizing.free_bytes(compile_passes, self.table, rows, share)
        else:
            room = self._estimate_room(config) - self.num_slots * shape.slot_bytes
        return room - shape.bytes_of(self.num_blocks)


def _asleep(batch: Batch) -> NoReturn:
    raise RuntimeError("The runner is asleep.")


def _memory_share(config: EngineConfig) -> float:
    return min(config.num_gpus, config.gpu_memory_utilization) if config.device == "cuda" else 1


def _cache_shape(config: EngineConfig, model: Model, draft_model: Model | None) -> CacheShape:
    of_draft_model = draft_model.network.block_bytes if draft_model else {}
    block_bytes = dict(sorted((Counter(model.network.block_bytes) + Counter(of_draft_model)).items()))
    slot_bytes = model.network.slot_bytes
    return CacheShape(config, model.max_model_len, block_bytes, slot_bytes, frozenset(of_draft_model))


def _load_draft_model(config: EngineConfig) -> Model | None:
    if not config.draft_model:
        return None
    folder = fetch_model(config.draft_model, code=config.trust_remote_code)
    check_draft_model(folder, config)
    own = replace(config, max_model_len=None, max_num_batched_tokens=DRAFT_ROWS, enable_lora=False)
    return load_model(folder, own)
